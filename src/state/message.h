/* The messages of the training state, each a JSON object. docs/internals/training-state.md has the
 * protocol. A worker talks to its launcher's holder, which merges what its workers say and passes
 * that on to the leader, so most kinds travel on both legs:
 *
 *   worker, holder   OPEN       VERDICT        OFFER        OFFER ...
 *   leader                PLAN          ROUND        ROUND        ROUND ... */
#pragma once

#include "state/holding.h"
#include "state/offer.h"

enum state_message_kind {
    STATE_HELLO,   /* a worker's first: its `part` as a rank, its `generation`, and its `dir` */
    STATE_WELCOME, /* the job in `identity`, the local rank in `part`, and the progress file */
    STATE_OPEN,   /* `holdings`, `run`, `identity`, `keep`, `save_interval`, and damage in `text` */
    STATE_PLAN,   /* what to restore, or why nothing can be; and the new `run` and `nonce` */
    STATE_LOCATE, /* where is `part`? */
    STATE_LOCATION, /* in the file that comes with it, or at `source`, which has `text` as its
                       address */
    STATE_VERDICT,  /* a `text` says what is wrong with `part` at `source` */
    STATE_ACQUIRE,  /* memory of `bytes` for each of a rank's parts */
    STATE_SLOTS,    /* their files and `slots`, or else why not in `offer` */
    STATE_OFFER,
    STATE_ROUND, /* the merged `offer`; an empty one says that all ranks have restored */
    STATE_SAVE,  /* from a worker or from the leader */
    STATE_SAVED, /* to a worker, with a failure in `text`; or from one that has saved `id` itself */
    STATE_STOPPING, /* the job is stopping, so keep one more step */
    STATE_RESUME,   /* to a worker: what it waits for is done */
    STATE_GOODBYE,
    /* On a connection between nodes, where the bytes follow. */
    STATE_READ,  /* `bytes[0]` from `at`; the reply has the image's size there, or else a `text` */
    STATE_WRITE, /* a replica of `bytes[0]` */
    STATE_KIND_COUNT,
};

enum {
    /* Between a worker and its launcher, and on a connection between nodes. */
    MAX_STATE_PACKET_BYTES = 64 * 1024,
};

struct state_message {
    enum state_message_kind kind;
    uint64_t key; /* of the checkpoint directory, since a script may have several */
    int node;     /* the sender, among the nodes that have trainers */
    int generation;
    int source; /* a node, or IN_DIRECTORY */
    const char *text, *dir;

    struct snapshot_id id;
    struct part_id part;
    struct offer offer;
    struct holdings holdings;
    struct strlist addresses; /* at which the nodes serve their memory */
    uint64_t identity;        /* of the directory */
    int64_t run;
    uint64_t nonce;
    int keep;
    millis save_interval, save_in;

    uint64_t bytes[PART_KIND_COUNT], at;
    int slots[PART_KIND_COUNT];
    const char *live_slots; /* the numbers of all that the worker may be given again */
    const char *token;      /* its digest, in hex */
    millis sent_at;

    bool is_extra;         /* ACQUIRE and OFFER: outside any round */
    bool is_fatal;         /* PLAN */
    bool shares_directory; /* PLAN: all nodes do */
    bool has_token;
};

const char *state_message_format(const struct state_message *message, struct arena *arena);
/* Checks every number. Texts are NULL where there is none. */
bool state_message_parse(struct state_message *message, struct arena *arena, const char *text,
                         size_t length);

/* On a packet socket, with up to two descriptors. Neither blocks. */
bool state_message_send(int socket, const struct state_message *message, const int *fds, int count);
/* Returns 1, or 0 if none is waiting, or -1 at the end or for a bad one. Unused `fds` are -1. */
int state_message_receive(int socket, struct state_message *message, struct arena *arena,
                          int fds[PART_KIND_COUNT]);

/* What a worker writes at each commit, in a file that its launcher reads when it needs to. */
struct state_progress {
    _Atomic int64_t first_step, step;       /* the restored one, and the last commit */
    _Atomic int64_t began_at, committed_at; /* in microseconds, on the monotonic clock */
    _Atomic int64_t has_left_loop;          /* so a failure is not the restored step's */
};
