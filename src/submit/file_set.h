/* A list of files to upload, for back ends whose nodes cannot see this machine's. */
#pragma once

#include "base/error.h"
#include "base/strlist.h"

#include <stdint.h>
#include <sys/stat.h>

/* A regular file. Links have been followed. */
struct file_entry {
    const char *name;   /* at the destination: relative, and with no ".." */
    const char *source; /* its path here; or NULL, and then it has `bytes` */
    const char *bytes;
    off_t size;
    mode_t mode;
    int64_t modified; /* in nanoseconds since the epoch, and not in the future */
};

struct file_set {
    struct file_entry *items;
    int count;
    off_t size;
    struct strlist hidden; /* the names of the hidden files and directories that were left out */
};

/* Adds a file, or all that a directory holds but for hidden entries. What is below the current
 * directory keeps its path, and anything else goes by its last name. */
bool file_set_add(struct arena *arena, struct file_set *set, const char *path, struct error *error);
/* The same for each match of a shell pattern. `matches` counts them. */
bool file_set_add_matches(struct arena *arena, struct file_set *set, const char *pattern,
                          int *matches, struct error *error);
/* Adds a file that only its owner can read. It keeps the pointers. */
void file_set_add_bytes(struct arena *arena, struct file_set *set, const char *name,
                        const char *bytes, size_t size);
/* Takes a file out again, under any of its names. False if it was not there. */
bool file_set_remove(struct file_set *set, const char *path);
/* Sorts it by name, and keeps each file once. */
bool file_set_finish(struct file_set *set, struct error *error);
/* Lists the hidden entries that were left out, and not added by their own names. */
void file_set_log_hidden(struct arena *arena, const struct file_set *set);

/* The name under which `path` arrives. */
const char *file_set_name_of(struct arena *arena, const char *path);
/* Such as "a, b and 3 more". */
const char *file_names_summary(struct arena *arena, const struct strlist *names);

int64_t modification_time(const struct stat *status);
/* Where the file system allows it. */
void modification_time_set(const char *path, int64_t modified);
