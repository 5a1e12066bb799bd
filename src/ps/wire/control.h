/* What travels on a control line, as JSON objects. docs/ps-protocol.md has the format. */
#pragma once

#include "ps/config/fields.h"
#include "ps/table/ctr.h"

enum {
    MAX_SERVERS = 4096,
    MAX_CONTROL_REQUEST = 1024 * 1024,
    MAX_CONTROL_ANSWER = 256 * 1024 * 1024,
    ALL_TABLES = -1,
    MAX_CALL = 256,
};

enum barrier {
    BARRIER_WORKERS,
    BARRIER_ALL,
    COUNTED_BARRIERS, /* every process passes the same number of those above */
    BARRIER_STEP = COUNTED_BARRIERS,
    BARRIER_TRAINED, /* all workers have left */
    BARRIER_END,     /* and all servers are here */
    BARRIER_NONE,
};

/* All that server 0 needs to know of a process, so that a new server 0 can carry on from it. */
struct standing {
    uint64_t identity;
    bool is_server;
    int index;
    int workers; /* in the job; a server may not know */
    int passed[COUNTED_BARRIERS];
    enum barrier at;
    uint64_t ticket;     /* counts its waits */
    bool is_leaving;     /* so that no barrier need wait for it */
    bool stands_alone;   /* a server that outlives its jobs, and is at none of their barriers */
    bool asks;           /* whom it is waiting for */
    struct error news;   /* for all at the barrier, if it has a status */
    char call[MAX_CALL]; /* that it is making, which must be the same for all; or empty */
    int job, step;       /* the last that it was told, or 0 */

    bool is_unfinished; /* it is leaving, and may have been cut short */
    /* For telling a worker that has ended from one whose connection is down. */
    bool is_sync;
    bool has_closed;    /* its fleet */
    uint64_t pid_space; /* the same for all processes that can see each other's pids */
    int pid;
};

/* The answer to a standing. */
struct passage {
    uint64_t ticket;
    bool is_open;
    const char *missing; /* if it is not, in words */
    int leader;          /* the first of the workers that pass together, or -1 */
    int job;             /* tells the jobs apart that come to the same servers one after another */
    int step;            /* the number of this step, or else of the last */
    int takers;          /* the workers that are in this step */
    bool is_unfinished;  /* some worker has left so, or has gone without a word */
    const uint32_t *absent;
    int absent_count;
    struct error news;
};

enum errand_kind {
    /* To server 0, which has all servers do their parts. */
    ERRAND_SAVE,
    ERRAND_LOAD,
    ERRAND_SHRINK,
    ERRAND_CLEAR,
    /* To any server, which answers at once with a `struct resume_report`. */
    ERRAND_DESCRIBE,
};

enum save_cause {
    CAUSE_SCRIPT,
    CAUSE_INTERVAL,
    CAUSE_STOP,
    CAUSE_FINISH,
};

struct errand {
    enum errand_kind kind;
    bool is_part;     /* from server 0 */
    const char *path; /* NULL for the checkpoint directory */
    int table;
    enum save_mode mode;
    bool is_incremental, is_export, merges;
    int keep;
    const char *metadata; /* or NULL */
    enum save_cause cause;

    /* Of a last save, which a server asks for once it has closed its tables. */
    int asker;
    uint64_t closing;  /* tells that closing from any other; 0 for any other errand */
    bool closes_all;   /* the job is over, so the other servers close theirs too */
    bool is_confirmed; /* the job is sure to have finished */
    bool is_alone;     /* it is of the asker's share only, and the asker leads it */

    const char *dir;   /* of a part of a save, within the path */
    uint64_t checksum; /* of the manifest, for a part of a load */
};

/* Where the tables have come from, and where they would after a restart. Server 0 also sends one as
 * its order to go ahead with an errand. */
struct resume_report {
    const char *state;           /* the text of a `struct resume_state` */
    uint64_t serial;             /* of that */
    const char *path, *metadata; /* of the save that they were last equal to; each may be NULL */
    bool has_updates;            /* since then */
    bool stands_alone;
    double time; /* of the errand */
};

json_t *standing_to_json(struct standing standing);
json_t *passage_to_json(struct passage passage);
json_t *errand_to_json(struct errand errand);
json_t *resume_report_to_json(struct resume_report report);

bool standing_from_json(json_t *json, struct standing *standing, struct arena *arena);
bool passage_from_json(json_t *json, struct passage *passage, struct arena *arena);
bool errand_from_json(json_t *json, struct errand *errand, struct arena *arena);
bool resume_report_from_json(json_t *json, struct resume_report *report, struct arena *arena);

/* How an errand went. `error` is NULL for well. */
json_t *result_to_json(const struct error *error);
bool result_from_json(const json_t *json, struct error *error);
