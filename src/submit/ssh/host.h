/* `longboat ssh-host`: the host's end of an ssh session, which serves packets on its standard input
 * and output. For a new job it is the node agent: it takes in the files, runs the launcher, keeps
 * and relays its console, and stops it if the session is lost. Or it serves one request about a job
 * that is there already. */
#pragma once

#include "base/alloc.h"
#include "base/clock.h"

#include <stdbool.h>

/* From the boot script. */
struct ssh_host_options {
    struct arena *arena;
    const char *root, *release, *id;
    int node;
    millis link_timeout;
    bool made_root;
};

int ssh_host_run(struct ssh_host_options *options);
