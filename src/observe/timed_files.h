/* File reads with a timeout, for a command that must finish even while a file system hangs.
 *
 * A child process does the I/O, since a blocked thread could keep the command from exiting. A call
 * that takes too long fails with ETIMEDOUT and a warning. So do all later ones on the same mount,
 * at once, until that call has returned. Use it from one thread only. */
#pragma once

#include "base/clock.h"
#include "base/error.h"
#include "base/strlist.h"

#include <stdbool.h>
#include <sys/types.h>

/* As pread(), for a regular file. `size`, which is optional, gets the whole file's. */
ssize_t timed_read(const char *path, char *bytes, size_t length, off_t offset, off_t *size);

/* As dir_list(). */
struct strlist timed_dir_list(struct arena *arena, const char *path);
/* Fails if an I/O error has made one of those lists empty, so that an answer may lack something. */
bool timed_check_listings(struct error *error);

/* As realpath(). */
char *timed_real_path(struct arena *arena, const char *path, bool *is_dir);

/* Whether `path` is on a mount where a call is still blocked; with NULL, whether any is. */
bool timed_is_blocked(const char *path);

/* Waits for the blocked calls for a while, and returns whether all have returned. */
bool timed_await_blocked(void);
