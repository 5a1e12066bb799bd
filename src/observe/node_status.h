/* One node and its workers at one moment: a launcher's answer to QUERY_STATUS, from which
 * `longboat status` and the metrics are made.
 *
 * Any text or number may be unknown, and is then NULL, -1 or NAN. Ages are in seconds. Texts may
 * come from another host, and must be escaped for display. */
#pragma once

#include "base/fields.h"
#include "observe/straggler.h"

#include <limits.h>

/* Of a node, and of a whole job. */
enum run_state {
    RUN_WAITING,
    RUN_SPARE,
    RUN_STARTING,
    RUN_RUNNING,
    RUN_SUSPENDED,
    RUN_STOPPING,
    RUN_FINISHED,
    RUN_SET_ASIDE,
    /* No launcher answers with the rest. */
    RUN_UNRESPONSIVE,
    RUN_ENDED,
    RUN_KILLED,    /* its launcher is gone, and recorded no end */
    RUN_ELSEWHERE, /* it was started on another host, and has recorded no end */
    RUN_QUEUED,
    RUN_STATE_COUNT,
};

enum rank_state {
    RANK_UNKNOWN,
    RANK_RUNNING,
    RANK_STOPPED,         /* by a signal */
    RANK_UNINTERRUPTIBLE, /* in the kernel */
    RANK_EXITED,
    RANK_STATE_COUNT,
};

extern const char *const run_state_names[RUN_STATE_COUNT];
extern const char *const rank_state_names[RANK_STATE_COUNT];

/* Of one of Longboat's parameter servers. */
struct server_status {
    int64_t rows, bytes, pulled_keys, pushed_keys, pulled_keys_per_second, pushed_keys_per_second;
    double last_save_age;
    int failed_saves;
    const char *save_error;
};

struct rank_status {
    int rank, local_rank;
    const char *role; /* as role_name() */
    int index;        /* within its role */
    int pid;
    enum rank_state state;
    int exit_code, signal;
    double cpu_seconds; /* of the worker's whole session, as is its memory */
    int64_t memory_bytes;
    int64_t step;
    double steps_per_second, heartbeat_age, output_age;
    const char *standby; /* as standbys_state() */
    const char *section; /* the innermost that it is in */
    double section_age, section_timeout;
    struct server_status *server;

    /* Set only in a job's status. */
    const char *host;
    int node_rank;
    double cpu_percent, late_seconds;
};

struct gpu_sample {
    int index;
    const char *uuid, *name;
    int busy_percent;
    int64_t memory_used_bytes, memory_total_bytes;
};

/* Of the training state in a launcher. A step is -1 if there is none. */
struct state_status {
    const char *dir;     /* NULL if the script has made no State */
    int64_t step;        /* the last that all ranks on this node have committed */
    int64_t memory_step; /* the newest that is whole on all ranks */
    int64_t disk_step;
    int64_t memory_bytes;
    const char *save_error; /* of the last save, if that failed */
};

struct node_status {
    const char *name, *host;
    int pid, node_rank;
    enum run_state state;
    const char *why;    /* it is waiting or set aside */
    const char *dir;    /* the launcher's own, which holds its events */
    int standbys_ready; /* a spare has standbys too, though it has no ranks */
    int64_t standby_memory_bytes;
    struct gpu_sample *gpus;
    int gpu_count;
    struct state_status training_state;

    const char *job_name, *job_id, *script;
    double started;
    int generation, nodes, restarts, max_restarts;
    double progress_age, section_change_age;
    bool has_servers;           /* on any node of the generation */
    bool restart_drops_updates; /* of a parameter server on this one */
    struct rank_status *ranks;
    int rank_count;
    /* Of all nodes, from the one that detects them. They have no text. */
    const struct straggler *stragglers;
    int straggler_count;
};

/* All nodes' answers to one query. */
struct status_reply {
    struct node_status *nodes;
    int node_count;
    struct strlist missing; /* descriptions of the nodes that gave none */
};

/* Every member is unknown. */
struct rank_status rank_status_unknown(struct arena *arena);

struct state_status state_status_none(void);
/* Of a whole job: what the nodes of its latest generation say, or else `recorded`. `reply` may be
 * NULL. */
struct state_status state_status_of_job(const struct status_reply *reply,
                                        struct state_status recorded);

json_t *node_status_to_json(const struct node_status *node);
/* Takes any JSON: a member that is missing, negative or of the wrong type is unknown. */
struct status_reply *status_reply_from_json(struct arena *arena, json_t *json);

/* The parts of that, for `status --json`. Each reads or writes, as base/fields.h describes. */

void optional_text(struct fields *fields, const char *name, const char **value);
void optional_int(struct fields *fields, const char *name, int *value);
void optional_int64(struct fields *fields, const char *name, int64_t *value);
void optional_double(struct fields *fields, const char *name, double *value);
/* Whether there is such an object. When writing and there is none, it writes null. */
bool optional_object(struct fields *fields, const char *name, const void *object);

void server_status_fields(struct fields *fields, struct server_status *server);
void rank_status_fields(struct fields *fields, struct rank_status *rank);
/* As the member "training_state". */
void state_status_fields(struct fields *fields, struct state_status *state);
/* Those up to `training_state`. */
void node_status_public_fields(struct fields *fields, struct node_status *node);

/* A list of structs that `item_fields` describes. */
#define STATUS_LIST(parent, name, items, count, item_fields)                          \
    do {                                                                              \
        (count) = field_list((parent), (name), (count), INT_MAX);                     \
        if (!(parent)->writing)                                                       \
            (items) = arena_alloc((parent)->arena, (size_t)(count), sizeof *(items)); \
        for (int item = 0; item < (count); item++) {                                  \
            struct fields nested = field_item((parent), (name), (size_t)item);        \
            item_fields(&nested, &(items)[item]);                                     \
        }                                                                             \
    } while (0)
