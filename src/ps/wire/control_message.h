/* The messages on a control connection, and their JSON form: barriers and admin requests. */
#pragma once

#include "base/fields.h"
#include "ps/table/ctr.h"

enum {
    MAX_SERVERS = 4096,
    MAX_CONTROL_REQUEST_BYTES = 1024 * 1024,
    MAX_CONTROL_RESPONSE_BYTES = 256 * 1024 * 1024,
    ALL_TABLES = -1,
    MAX_CALL_LENGTH = 256,
};

enum barrier_kind {
    BARRIER_WORKERS,
    BARRIER_ALL,
    COUNTED_BARRIERS, /* every process passes the same number of those above */
    BARRIER_STEP = COUNTED_BARRIERS,
    BARRIER_TRAINED, /* all workers have left */
    BARRIER_END,     /* and all servers are here */
    BARRIER_NONE,
};

/* A process's whole barrier state. It is sent on each change, so that a new server 0 can continue
 * from it. */
struct barrier_request {
    uint64_t identity;
    bool is_server;
    int index;
    int workers; /* in the job; a server may not know */
    int passed[COUNTED_BARRIERS];
    enum barrier_kind at;
    uint64_t sequence;    /* counts its requests, and is echoed in the reply */
    bool is_leaving;      /* so that no barrier need wait for it */
    bool is_standalone;   /* a server that outlives its jobs, and joins none of their barriers */
    bool wants_missing;   /* it wants a reply at once, to learn whom it waits for */
    struct error failure; /* if it has a kind, it is passed to all at the barrier */
    char call[MAX_CALL_LENGTH]; /* the collective call, which must be the same for all; or empty */
    int job, step;              /* as in its last reply, or 0 */

    bool is_unfinished; /* it is leaving, and may have been cut short */
    /* For telling a worker that has ended from one whose connection is down. */
    bool is_sync;
    bool has_closed;        /* its fleet */
    uint64_t pid_namespace; /* the same for all processes that can see each other's pids */
    int pid;
};

/* The reply to a barrier request. */
struct barrier_reply {
    uint64_t sequence;
    bool is_open;
    const char *missing; /* if it is not open: who has not arrived, as text */
    int leader;          /* the first of the workers that pass together, or -1 */
    int job;             /* tells the jobs apart that come to the same servers one after another */
    int step;            /* the number of this step, or else of the last */
    int participants;    /* the workers that are in this step */
    bool is_unfinished;  /* some worker has left unfinished, or has vanished */
    const uint32_t *absent;
    int absent_count;
    struct error failure;
};

enum admin_kind {
    /* To server 0, which coordinates a two-phase commit on all servers. */
    ADMIN_SAVE,
    ADMIN_LOAD,
    ADMIN_SHRINK,
    ADMIN_CLEAR,
    /* To any server, which replies at once with a `struct resume_report`. */
    ADMIN_DESCRIBE,
};

enum save_cause {
    CAUSE_SCRIPT,
    CAUSE_INTERVAL,
    CAUSE_STOP,
    CAUSE_FINISH,
};

/* An operation on whole tables. */
struct admin_request {
    enum admin_kind kind;
    bool is_prepare;  /* phase 1, from the coordinator to a participant */
    const char *path; /* NULL for the checkpoint directory */
    int table;
    enum save_mode mode;
    bool is_incremental, is_export, merges;
    int keep;
    const char *metadata; /* or NULL */
    enum save_cause cause;

    /* Of a last save, which a server requests once it has closed its tables. */
    int requester;
    uint64_t close_id; /* identifies that closing; 0 for any other request */
    bool closes_all;   /* the job is over, so the other servers close theirs too */
    bool is_confirmed; /* the job is sure to have finished */
    bool is_solo;      /* only the requester's partitions are saved, and it coordinates */

    const char *dir;   /* for preparing a save: its directory within the path */
    uint64_t checksum; /* for preparing a load: that of the manifest */
};

static inline bool admin_request_covers(const struct admin_request *request,
                                        const struct table_config *table)
{
    return request->table == ALL_TABLES || request->table == table->id;
}

/* Where the tables were loaded from, and where they would be after a restart. The coordinator also
 * sends one as the commit message of phase 2. */
struct resume_report {
    const char *state;           /* the text of a `struct resume_state` */
    uint64_t serial;             /* of that */
    const char *path, *metadata; /* of the save that they were last equal to; each may be NULL */
    bool has_updates;            /* since then */
    bool is_standalone;
    double time; /* of the admin request */
};

json_t *barrier_request_to_json(struct barrier_request message);
json_t *barrier_reply_to_json(struct barrier_reply message);
json_t *admin_request_to_json(struct admin_request message);
json_t *resume_report_to_json(struct resume_report message);

bool barrier_request_from_json(json_t *json, struct barrier_request *message, struct arena *arena);
bool barrier_reply_from_json(json_t *json, struct barrier_reply *message, struct arena *arena);
bool admin_request_from_json(json_t *json, struct admin_request *message, struct arena *arena);
bool resume_report_from_json(json_t *json, struct resume_report *message, struct arena *arena);

/* The result of an admin request. `error` is NULL for success. */
json_t *result_to_json(const struct error *error);
bool result_from_json(const json_t *json, struct error *error);
