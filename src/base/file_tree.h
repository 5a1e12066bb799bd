/* Walking a directory tree: depth first, each directory before its entries, and those in the byte
 * order of their names. */
#pragma once

#include "base/error.h"
#include "base/strlist.h"

#include <sys/stat.h>

struct walk_entry {
    const char *path;     /* in the walk's arena */
    const char *relative; /* the part of it below the root; empty for the root */
    const char *name;     /* the last part of that */
    int depth;            /* 0 for the root */
    int stat_error;       /* an error number if there is no `status`, as for a broken link */
    struct stat status;
    const struct walk_entry *parent;
    /* The directory above that a followed link leads back to, or NULL. It is not entered again. */
    const struct walk_entry *loops_to;
};

enum walk_action {
    WALK_CONTINUE,
    WALK_SKIP, /* do not enter this directory */
    WALK_STOP, /* fail; the visitor sets the error if one is wanted */
};

struct dir_walk {
    struct arena *arena;
    bool follows_links;
    enum walk_action (*visit)(void *context, const struct walk_entry *entry, struct error *error);
    void *context;
};

/* Visits `root`, which need not be a directory, and all below it. False if the visitor stops it or
 * a directory cannot be read. */
bool dir_walk(const struct dir_walk *walk, const char *root, struct error *error);

/* The files of a data set, as PaddleRec finds them: `path` itself if it is no directory, or else
 * the files at any depth without names that start with a dot, sorted by the bytes of their paths.
 * Links are followed, and there may be no files. */
bool file_tree_list(struct strlist *files, struct arena *arena, const char *path,
                    struct error *error);
