/* Calls to the Longboat launcher that has started this process, on its control socket.
 * docs/ps-protocol.md has the messages. */
#pragma once

#include "base/alloc.h"
#include "base/clock.h"
#include "base/json.h"

#include <stdbool.h>

struct launcher_address {
    const char *dir; /* NULL for no launcher */
    int generation;
    int server; /* this process's index, or -1 for a worker */
};

/* What a launcher tells a server. Zeroed if there is none. */
struct job_facts {
    bool is_known;
    bool is_unreachable;
    uint64_t job;         /* the same on all nodes and in all generations */
    const char *resume;   /* the newest resume state that any node has, or NULL */
    bool is_alone;        /* this server has started again while the rest went on */
    millis grace;         /* that workers have after a stop signal */
    const char *run_name; /* that lasts if a scheduler starts the whole job again, or NULL */
    bool may_be_rerun;    /* it may have done so */
    bool watches_workers; /* the launchers run them, and so know how each has ended */
    const char *finished; /* those that have exited with 0, as in "0,2-5" */
    bool is_trained;      /* all have, unasked */
    bool is_stopping;
};

/* Takes over `message`, and returns when the launcher has taken it in, or is too slow. */
void launcher_tell(const struct launcher_address *launcher, json_t *message);

struct job_facts launcher_ask(const struct launcher_address *launcher, struct arena *arena,
                              millis patience);
