/* The launchers' consoles and the batch script's log, read from the job's directory as they grow.
 */
#pragma once

#include "submit/slurm/locker.h"

struct consoles {
    const char *dir;
    int nodes;
    int errors_to; /* where standard error is shown */
    struct chorus *chorus;
    json_t *shown; /* how much of each file has been */
    bool is_closing;
    bool is_unlisted; /* the last listing has failed */
    int run;          /* the latest that has been shown */
};

struct consoles consoles_open(const char *dir, int nodes, int errors_to);
/* Shows what is new, up to a limit for each file. Returns whether there was any. `has_news` is set
 * if the batch script's log was among it. */
bool consoles_show(struct consoles *consoles, bool *has_news);
/* Shows the rest first. */
void consoles_close(struct consoles *consoles);
