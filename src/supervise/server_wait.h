/* Has the trainers of a parameter-server job wait until its servers listen.
 *
 * Each node watches its own servers' ports, and tells the others. A trainer's process is there from
 * the attempt's start, so it can be named, signalled and reaped like any other, but it runs the
 * job's command only once a file in the temporary directory is gone.
 *
 * Under Paddle's gloo barrier, server 0 listens only after all trainers have come to it. So they
 * start when the barrier listens, and python/startup/_longboat_servers.py has them wait for a
 * second file, just before they connect. They also start at once if the servers are Longboat's,
 * whose clients wait, or did not listen in an earlier attempt. */
#pragma once

#include "rendezvous/message.h"
#include "supervise/attempt.h"
#include "supervise/spawn.h"

/* The name under which a trainer runs this program while it waits. */
#define WAITING_TRAINER "lb-waiting"

struct server_wait {
    struct attempt *attempt;
    struct timer *timer;
    int awaited;         /* the job's servers that do not listen yet */
    bool watches_own;    /* this node has some of them */
    bool holds_trainers; /* on this node */
    bool may_start;      /* the trainers of all nodes, though not all servers listen */
    bool is_needless;    /* to hold the trainers, as an earlier attempt has shown */
    millis log_at, gives_up_at;
};

void server_wait_init(struct server_wait *wait, struct attempt *attempt);
void server_wait_close(struct server_wait *wait);

/* Before the attempt's workers are started. */
void server_wait_begin(struct server_wait *wait, const struct generation *generation);
/* When they are stopped. Trainers that still wait never start. */
void server_wait_end(struct server_wait *wait);
/* For table events. */
void server_wait_receive(struct server_wait *wait, const struct message *message);

/* Whether the job may have servers that this node's trainers wait for. */
bool server_wait_applies(const struct job_spec *spec);

/* Makes a trainer's request one for a process that waits first, if it has to. */
void server_wait_hold(struct arena *arena, const struct job_spec *spec,
                      struct spawn_request *request);
/* That process. It returns only if the command cannot be executed. */
int server_wait_run_trainer(char **argv);
