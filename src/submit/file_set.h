/* The user's files that travel with a job, to back ends whose nodes cannot see them. */
#pragma once

#include "base/error.h"
#include "base/strlist.h"

#include <stdint.h>
#include <sys/stat.h>

/* A regular file. Links have been followed. */
struct file_entry {
    const char *source;
    const char *name; /* below the job's working directory: relative, and with no ".." */
    off_t size;
    mode_t mode;
    int64_t modified; /* in nanoseconds since the epoch, and not in the future */
};

struct file_set {
    struct file_entry *items;
    int count, capacity;
    off_t size;
    struct strlist hidden; /* the names of the hidden files and directories that were left out */
};

/* Adds a file, or all that a directory holds but for hidden entries. What is below the current
 * directory keeps its path, and anything else goes by its last name. */
bool file_set_add(struct arena *arena, struct file_set *file_set, const char *path,
                  struct error *error);
/* The same for each match of a shell pattern. `matches` counts them. */
bool file_set_add_matches(struct arena *arena, struct file_set *file_set, const char *pattern,
                          int *matches, struct error *error);
/* Takes a file out again, under any of its names. False if it was not there. */
bool file_set_remove(struct file_set *file_set, const char *path);
/* Sorts it by name, keeps each file once, and sums the sizes. */
bool file_set_finish(struct file_set *file_set, struct error *error);
/* Names the hidden entries that were left out, and not added by their own names. */
void file_set_tell_of_hidden(struct arena *arena, const struct file_set *file_set);

/* The name under which `path` arrives. */
const char *file_set_name_of(struct arena *arena, const char *path);
/* Whether a name that has arrived is that of a file below the directory that it is for. */
bool file_set_name_is_safe(const char *name);

int64_t modification_time(const struct stat *status);
/* Where the file system allows it. */
void modification_time_set(const char *path, int64_t modified);

/* Renames `draft`, the copy of a file last `modified` then, to `path`. If what is there is newer,
 * or is the same file already, it removes `draft` instead. A newer file with other contents is
 * added to `newer`. False leaves the reason in errno. */
bool file_set_install(struct arena *arena, const char *draft, const char *path, int64_t modified,
                      struct strlist *newer);
/* A warning that names those, or NULL if there are none. */
const char *file_set_describe_newer(struct arena *arena, const struct strlist *newer);
