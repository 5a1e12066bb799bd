/* Files and directories. A function that returns false leaves the reason in errno. */
#pragma once

#include "base/strlist.h"

#include <limits.h>
#include <stdbool.h>
#include <sys/resource.h>
#include <sys/types.h>

/* Closes `fd` on an error path: errno stays as it was. Returns -1. */
int close_and_fail(int fd);

/* Returns how much was written, which is less than `length` after an error. */
size_t write_all(int fd, const void *data, size_t length);
/* All that is left to read of `from`. */
bool copy_bytes(int from, int to);

/* Opens `path` for writing at its end, creating it if need be. */
int file_open_log(const char *path, bool truncate, mode_t mode);

bool file_write(const char *path, const char *text, bool truncate, mode_t mode);

/* Replaces a file atomically: a reader sees the old contents or the new. Write to `fd`, then commit
 * or abort. The temporary file is a hidden one beside `path`. */
struct file_replacement {
    const char *path; /* which must outlive it */
    char temporary_path[PATH_MAX];
    int fd;
};

enum file_sync {
    FILE_UNSYNCED,
    FILE_SYNCED, /* it survives a power cut */
};

bool file_replacement_open(struct file_replacement *file, const char *path, mode_t mode);
/* Removes the temporary file if it fails. */
bool file_replacement_commit(struct file_replacement *file, enum file_sync sync);
/* Keeps errno. */
void file_replacement_abort(struct file_replacement *file);

/* All three in one. */
bool file_replace(const char *path, const void *data, size_t length, mode_t mode,
                  enum file_sync sync);

/* The whole of a regular file, or NULL when it cannot be read or is longer than `limit`. */
char *file_read(struct arena *arena, const char *path, size_t limit);
/* In one of the kernel's small files, the number on the line that starts with `name`; or -1. */
long long proc_file_number(const char *path, const char *name);

/* Puts /dev/null in its place. */
void file_replace_with_null(int fd);

/* Allows as many open files as the hard limit does. Returns the limit as it was. */
struct rlimit file_limit_raise(void);

/* Whether an error number means that the disk, or the user's share of it, is full. */
bool error_is_full_disk(int number);

/* The names in a directory, sorted by their bytes. */
bool dir_read(struct strlist *names, struct arena *arena, const char *path);
/* The same where a directory that cannot be read may count as empty, as in /proc. */
struct strlist dir_list(struct arena *arena, const char *path);

/* Makes changes to its entries survive a power cut. */
bool dir_fsync(const char *path);

/* Creates `path` and any missing parents. */
bool dir_make(const char *path, mode_t mode);

/* Removes `path` and all that it holds, following no link and entering no other file system. */
void dir_remove(const char *path);

/* `path` from the root, without "." components or repeated and trailing slashes. */
const char *path_absolute(struct arena *arena, const char *path);
/* `path`, which may be NULL, with this node's home directory for a leading "~". */
const char *path_expand_home(struct arena *arena, const char *path);
