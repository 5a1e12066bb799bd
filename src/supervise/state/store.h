/* All that a launcher does for one checkpoint directory. It is the driver of state/holder.h and,
 * on the first node, of state/leader.h: it has their sockets, memory files and timer, starts the
 * saves, and tells the user what happens. */
#pragma once

#include "observe/node_status.h"
#include "state/leader.h"
#include "supervise/state/peers.h"
#include "supervise/state/saver.h"
#include "supervise/supervisor_state.h"

/* What the stores of a launcher share. */
struct store_context {
    const struct supervisor_state *supervisor;
    struct inbox *inbox;
    struct memory_peers *peers; /* NULL in a job on one node */
    uint64_t job;
    /* Through the coordinator, to the leader's node or to all. */
    void (*relay)(void *context, const struct state_message *message, bool is_to_all);
    /* A round or a save has ended. */
    loop_callback *on_change;
    uint64_t (*untouched_bytes)(void *context);
    void *context;
};

/* From the least pressing up. */
enum save_reason {
    SAVE_NONE,
    SAVE_PERIODIC,
    SAVE_IN_CASE,   /* the job may be ending, on this node or on another */
    SAVE_REQUESTED, /* by the script */
    SAVE_FINAL,
};

struct store_worker {
    int socket;   /* or -1 */
    int progress; /* the file with its struct state_progress, or -1 */
    bool awaits_save;
};

struct state_store {
    LIST_ENTRY(state_store) link;
    const struct store_context *context;
    uint64_t key;
    char *dir; /* NULL until a worker on this node has named it */
    int keep;
    struct lock_thread *lock; /* or NULL */
    uint64_t locked_job;
    struct holder holder;
    struct leader leader; /* with no `nodes` on the other nodes */
    struct timer *timer;
    struct store_worker *workers; /* by local rank; NULL between attempts */

    int64_t reached;     /* the last step that all ranks on this node have committed, or -1 */
    millis opened_at;    /* when the current restore began */
    bool is_in_run;      /* whose steps are yet to be recorded */
    bool is_final_round; /* the round is the last before a stop */
    bool has_kept_last;  /* and it has ended */
    bool has_warned_of_memory;

    struct saver *saver; /* or NULL */
    enum save_reason save_reason, next_save;
    millis save_began_at;
    bool is_needed;               /* for the final save; if not, it does not wait long for others */
    struct error save_error;      /* of the final save */
    struct error last_save_error; /* of any, until one succeeds */
};

struct state_store *store_new(const struct store_context *context, uint64_t key);
/* False if a save is stuck, and so nothing could be freed. */
bool store_free(struct state_store *store);

void store_begin_attempt(struct state_store *store, struct holder_placement placement);
/* `script_failed`: a worker has failed for a reason of its own. */
void store_end_attempt(struct state_store *store, bool script_failed);

/* The socket stays its caller's. */
void store_add_worker(struct state_store *store, int local_rank, int socket, const char *dir);
/* That worker has exited with 0, so those that wait for it to open this state are told. */
void store_note_finished(struct state_store *store, int local_rank);
void store_remove_worker(struct state_store *store, int local_rank);
bool store_has_workers(const struct state_store *store);
void store_receive_from_worker(struct state_store *store, int local_rank,
                               const struct state_message *message);
void store_receive_from_node(struct state_store *store, const struct state_message *message,
                             bool is_to_all);

/* Asks the ranks to keep one more step. Returns how long that may take, or 0 if it is of no use. */
millis store_request_final_snapshot(struct state_store *store, millis limit);
bool store_has_caught_up(const struct state_store *store);
/* Lets the ranks go on from that step. */
void store_resume(struct state_store *store);

/* It does nothing if the directory has the newest step. */
void store_save(struct state_store *store, enum save_reason reason);
bool store_has_unsaved(const struct state_store *store);
bool store_is_saving(const struct state_store *store);
void store_cancel_save(struct state_store *store);
/* After the final save: why the last step is not in the directory, or NULL. */
const char *store_failure(struct state_store *store);

struct state_status store_status(const struct state_store *store);
