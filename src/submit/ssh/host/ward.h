/* The process that `longboat ssh-host` runs: a launcher, or a visit's command. It leads a session
 * of its own, and is killed if its steward is. */
#pragma once

#include "base/env.h"
#include "base/error.h"

#include <signal.h>
#include <sys/resource.h>

enum {
    WARD_STREAMS = 2
};

struct ward {
    pid_t pid;                 /* 0 before it starts and after it has ended */
    int streams[WARD_STREAMS]; /* its output and its errors, which do not block; or -1 */
    int status;

    /* As this process found them. */
    sigset_t mask;
    struct rlimit open_files;
};

/* `dir` may be NULL. */
bool ward_start(struct ward *ward, const struct strlist *words, const struct env *env,
                const char *dir, struct error *error);
void ward_signal(const struct ward *ward, int number);
/* True if it has just ended. What it left in its process group is killed. */
bool ward_reap(struct ward *ward);
