/* Calls to the Longboat launcher that started this process, over its control socket: one JSON line
 * each way on a new connection. */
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

/* What the launcher knows of the job. Zeroed if there is no launcher. */
struct launcher_job_info {
    bool is_known;
    bool is_unreachable;
    uint64_t job;         /* the same on all nodes and in all generations */
    const char *resume;   /* the newest resume state that any node has, or NULL */
    bool restarted_alone; /* this server was restarted while the rest of the job ran on */
    millis grace;         /* that workers have after a stop signal */
    const char *run_name; /* that lasts if a scheduler starts the whole job again, or NULL */
    bool may_be_rerun;    /* the scheduler may have done so */
    bool watches_workers; /* the launchers run them, and so know how each has ended */
    const char *finished; /* those that have exited with 0, as in "0,2-5" */
    bool is_trained;      /* all have, without being told to stop */
    bool is_stopping;
};

/* Takes over `message`, and returns when the launcher has acknowledged it, or after a timeout. */
void launcher_notify(const struct launcher_address *launcher, json_t *message);

struct launcher_job_info launcher_get_job_info(const struct launcher_address *launcher,
                                               struct arena *arena, millis timeout);
