/* What travels on a control line, as JSON objects. docs/ps-protocol.md has the format. */
#pragma once

#include "ps/config/fields.h"
#include "ps/table/ctr.h"

enum {
    MOST_SERVERS = 4096,
    LARGEST_CONTROL_REQUEST = 64 * 1024,
    LARGEST_CONTROL_ANSWER = 256 * 1024 * 1024,
    ALL_TABLES = -1,
    LONGEST_CALL = 256,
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
    uint64_t ticket;         /* counts its waits */
    bool is_leaving;         /* so that no barrier need wait for it */
    bool stands_alone;       /* a server that outlives its jobs, and is at none of their barriers */
    bool asks;               /* whom it is waiting for */
    struct error news;       /* for all at the barrier, if it has a status */
    char call[LONGEST_CALL]; /* that it is making, which must be the same for all; or empty */
    int job, step;           /* the last that it was told, or 0 */
};

/* The answer to a standing. */
struct passage {
    uint64_t ticket;
    bool is_open;
    const char *missing; /* if it is not, in words */
    int leader;          /* the first of the workers that pass together, or -1 */
    int job;             /* tells the jobs apart that come to the same servers one after another */
    int step, takers;    /* of a step: its number, and how many workers are in it */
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
};

struct errand {
    enum errand_kind kind;
    bool is_part;     /* from server 0 */
    const char *path; /* NULL for the checkpoint folder */
    int table;
    enum save_mode mode;
    bool is_incremental, merges;
    bool is_last;   /* the servers are about to end */
    bool is_echoed; /* other servers ask for the same save */
    int keep;
    const char *folder; /* of a part of a save, within the path */
    uint64_t checksum;  /* of the manifest, for a part of a load */
};

json_t *standing_to_json(struct standing standing);
json_t *passage_to_json(struct passage passage);
json_t *errand_to_json(struct errand errand);

bool standing_from_json(json_t *json, struct standing *standing, struct arena *arena);
bool passage_from_json(json_t *json, struct passage *passage, struct arena *arena);
bool errand_from_json(json_t *json, struct errand *errand, struct arena *arena);

/* How an errand went. `error` is NULL for well. */
json_t *result_to_json(const struct error *error);
bool result_from_json(const json_t *json, struct error *error);
