/* A job's lock on a directory that it saves to, which keeps any other job from saving there.
 *
 * Server 0 locks a file in the directory, and writes the job's id and a number of its own into it.
 * A later server 0 of the same job replaces the file, so one that was only cut off saves no more.
 * The file also names the launcher, so that on its host the claim lasts between two attempts. */
#pragma once

#include "base/clock.h"
#include "base/error.h"

#include <stdatomic.h>

struct claim {
    char *dir; /* NULL for none */
    atomic_int fd;
    char text[256]; /* of the file */
};

struct claim_request {
    const char *dir;
    uint64_t job;
    const char *launcher; /* its directory, or NULL */
    bool takes_over;      /* from a server of the same job */
    millis patience;
};

#define NO_CLAIM ((struct claim){.fd = -1})

bool claim_take(struct claim *claim, struct claim_request request, struct error *error);
/* Fails if another server has taken the directory since. A claim whose file is gone is made again.
 */
bool claim_check(struct claim *claim, struct claim_request request, struct error *error);
void claim_release(struct claim *claim, bool removes_file);
void claim_close_after_fork(struct claim *claim);

/* For whoever uses the directory without claiming it: fails if another job keeps it. */
bool claim_await_others(struct claim_request request, struct error *error);
/* Removes the file that a killed server has left. */
void claim_remove_stale(const char *dir);
