/* The files of a data set, as PaddleRec finds them. */
#pragma once

#include "base/error.h"
#include "base/strlist.h"

/* `path` itself if it is no directory. Else the files at any depth, without names that start with a
 * dot, sorted by the bytes of their paths. Links are followed, and there may be no files. */
bool file_tree_list(struct strlist *files, struct arena *arena, const char *path,
                    struct error *error);
