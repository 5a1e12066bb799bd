/* A job's lock on a directory that it saves to, which keeps any other job from saving there.
 *
 * Server 0 locks a file in the directory, and writes the job's id and a fencing token into it. A
 * later server 0 of the same job replaces the file, so an earlier one that was only cut off saves
 * no more. The file also names the launcher, so that on its host the lock lasts between
 * attempts. */
#pragma once

#include "base/clock.h"
#include "base/error.h"

#include <stdatomic.h>

struct dir_lock {
    char *dir; /* NULL for none */
    atomic_int fd;
    char text[256]; /* of the file */
};

struct dir_lock_request {
    const char *dir;
    uint64_t job;
    const char *launcher; /* its directory, or NULL */
    bool takes_over;      /* from a server of the same job */
    millis timeout;
};

#define NO_DIR_LOCK ((struct dir_lock){.fd = -1})

bool dir_lock_acquire(struct dir_lock *lock, struct dir_lock_request request, struct error *error);
/* Fails if another server has taken the directory since. A lock whose file is gone is taken
 * again. */
bool dir_lock_check(struct dir_lock *lock, struct dir_lock_request request, struct error *error);
void dir_lock_release(struct dir_lock *lock, bool removes_file);
/* Only closes the file, as a forked child must. */
void dir_lock_close(struct dir_lock *lock);

/* For a user of the directory that does not lock it: fails if another job keeps holding it. */
bool dir_lock_await_others(struct dir_lock_request request, struct error *error);
/* Removes the file that a killed server has left. */
void dir_lock_remove_stale(const char *dir);
