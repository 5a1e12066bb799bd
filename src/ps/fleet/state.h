/* What the files behind the public API share. */
#pragma once

#include "base/api_status.h"
#include "base/work_queue.h"
#include "longboat/fleet.h"
#include "ps/fleet/role.h"
#include "ps/fleet/training.h"
#include "ps/server/server.h"

#include <sys/queue.h>
#include <sys/types.h>

enum stage {
    STAGE_NEW,
    STAGE_RUNNING,
    STAGE_STOPPED,
};

struct lb_fleet {
    LIST_ENTRY(lb_fleet) others;
    struct arena arena;
    pid_t process;
    uint64_t identity;
    struct fleet_role casting;
    const char *opt_info;
    struct ps_settings settings;
    struct server_list servers;
    _Atomic enum stage stage;
    bool has_met; /* the other workers, at its initialisation */
    atomic_bool is_finishing;
    atomic_bool is_unfinished; /* training may have been cut short */
    atomic_bool is_over;       /* so that no call waits for servers that have stopped */

    struct ps_server *_Atomic server;
    const char *resumed_path, *resumed_metadata; /* each may be NULL */
    struct presence *_Atomic presence;

    /* A worker's. */
    struct pool pool;
    struct training *training;
    struct work_queue *tickets;
    _Atomic size_t *dense_sizes; /* by table, once the servers have told */
};

/* lifecycle.c */
lb_fleet *fleet_new(void);
bool fleet_start_serving(lb_fleet *fleet, struct error *error);
bool fleet_become_present(lb_fleet *fleet, struct error *error);
bool fleet_is_working(const lb_fleet *fleet, struct error *error);

/* ending.c */
void fleet_stop_serving(lb_fleet *fleet, millis grace);

/* calls.c */
const struct table_config *fleet_find_table(const lb_fleet *fleet, int id, struct error *error);
bool fleet_flush(lb_fleet *fleet, enum flush flush, struct error *error);

/* resumed.c. After a load, `is_loaded` has lb_resumed() give that save. */
bool fleet_learn_resume_state(lb_fleet *fleet, bool is_loaded, struct error *error);
bool fleet_learn_start(lb_fleet *fleet, struct error *error);

/* collectives.c: a barrier, with this worker's pushes sent first. */
bool fleet_meet(lb_fleet *fleet, enum barrier barrier, const char *call, struct error *error);
