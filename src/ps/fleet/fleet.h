/* The object behind the public API of longboat/fleet.h, and its life cycle: opening, starting a
 * server or a worker, stopping, and what happens at exit and fork. pull_push.c and collectives.c
 * build the rest of the API on it. */
#pragma once

#include "base/api_status.h"
#include "base/work_queue.h"
#include "longboat/fleet.h"
#include "ps/fleet/role.h"
#include "ps/fleet/training.h"
#include "ps/server/server.h"

#include <sys/queue.h>
#include <sys/types.h>

enum fleet_stage {
    STAGE_NEW,
    STAGE_RUNNING,
    STAGE_STOPPED,
};

struct lb_fleet {
    LIST_ENTRY(lb_fleet) entry;
    struct arena arena;
    pid_t process;
    uint64_t identity;
    struct fleet_role role;
    const char *opt_info;
    struct ps_settings settings;
    struct server_list servers;
    _Atomic enum fleet_stage stage;
    bool has_passed_init; /* the barrier at its initialisation */
    atomic_bool is_finishing;
    atomic_bool is_unfinished; /* training may have been cut short */
    atomic_bool is_cancelled;  /* so that no call waits for servers that have stopped */

    struct ps_server *_Atomic server;
    const char *resumed_path, *resumed_metadata; /* each may be NULL */
    struct barrier_client *_Atomic barrier_client;

    /* A worker's. */
    struct client_pool pool;
    struct training *training;
    struct work_queue *tickets;  /* runs the asynchronous calls, in order */
    _Atomic size_t *dense_sizes; /* by table; 0 until the servers have reported it */
};

/* For `longboat serve`, which fills in the role and the settings between these two. */
lb_fleet *fleet_new(void);
bool fleet_start_serving(lb_fleet *fleet, struct error *error);

/* Fails unless this is an initialised worker that has not stopped. */
bool fleet_check_worker(const lb_fleet *fleet, struct error *error);
/* The same, and NULL too if there is no such table. */
const struct table_config *fleet_find_table(const lb_fleet *fleet, int id, struct error *error);

/* Waits for the ticket with this number in the queue, or for all tickets so far. */
bool fleet_await_ticket(lb_fleet *fleet, uint64_t number, struct error *error);
bool fleet_await_tickets(lb_fleet *fleet, struct error *error);
/* Waits for all tickets, and sends the pushes that the training mode has buffered. */
bool fleet_flush(lb_fleet *fleet, enum training_flush_kind flush, struct error *error);

/* Waits at a barrier. `*leader` gets the first of the workers that pass it together. */
bool fleet_wait_at(lb_fleet *fleet, struct barrier_args args, int *leader, struct error *error);
/* A barrier of the API, with this worker's pushes sent first. */
bool fleet_barrier(lb_fleet *fleet, enum barrier_kind barrier, const char *call,
                   struct error *error);

/* After an admin request, passes the new resume state to this worker's launcher, since the servers'
 * nodes may be lost. With `is_loaded`, lb_resumed() gives the loaded save from then on. */
bool fleet_sync_resume_state(lb_fleet *fleet, bool is_loaded, struct error *error);
