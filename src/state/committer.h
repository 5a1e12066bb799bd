/* A worker's commits: which are kept, the thread that copies them, and its part in the rounds of
 * offer.h. A snapshot goes to the launcher's memory, or else straight to the directory. */
#pragma once

#include "base/work_queue.h"
#include "state/launcher_link.h"
#include "state/pacer.h"
#include "state/slot_maps.h"
#include "state/staging.h"
#include "state/writer.h"

#include <pthread.h>

/* One snapshot, from its commit to its offer. */
struct copy_job {
    struct arena arena;
    struct offer offer;
    bool is_extra, is_in_background, is_to_directory;
    struct staged_file files[PART_KIND_COUNT];
    double cpu_time, mapping_time;
    struct error error;
};

struct committer {
    const struct launcher_link *link;
    const char *dir;
    lb_state_options options; /* with the defaults filled in */
    struct snapshot_writer writer;
    int (*is_unchanged)(void *context);
    void *check_context;

    struct snapshot_id current; /* this run, at the last commit */
    struct snapshot_id sealed;  /* the newest that this rank has sealed or restored */
    bool is_staged;             /* `sealed` is in files, and not in the launcher's memory */
    bool is_to_directory;
    bool must_keep;  /* committer_keep() was the last to see the tensors */
    bool may_verify; /* the last commit was a snapshot, and no wait has followed */
    bool has_warned;

    /* The round. */
    int64_t due_step;
    struct snapshot_id offered; /* with no `run` if the outcome has come */
    struct snapshot_id failed;  /* the last in the directory that was not whole */
    bool is_over;
    bool is_stopping, is_final_round; /* the job is stopping, and this round is its last */
    bool is_resumed;                  /* its signal has been sent */
    bool awaits_replicas, awaits_save;
    struct error save_error;

    struct pacer pacer;
    struct pacer_sample sample; /* since the last snapshot */
    double sample_began_at, sample_cpu_at, due_at;
    int snapshots;

    struct slot_map *maps;
    struct work_queue *thread;
    struct copy_job job; /* which is the thread's unless it is idle */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    enum copy_phase {
        COPY_IDLE,
        COPY_SEALING,
        COPY_READING, /* the script's tensors */
    } phase;
    bool is_awaited;
};

bool committer_init(struct committer *committer, const struct launcher_link *link, const char *dir,
                    lb_state_options options, struct error *error);
/* False if the copy has not ended, so that the committer must never be freed. */
bool committer_free(struct committer *committer, struct error *error);

/* Starts the rounds. `restored` is zeroed after a fresh start. */
void committer_begin(struct committer *committer, struct snapshot_id run,
                     struct snapshot_id restored);
/* Call it before any change to the writer. It fails if the last copy has. */
bool committer_await_idle(struct committer *committer, struct error *error);

/* As the functions of longboat/state.h. */
bool committer_is_due(struct committer *committer, bool *is_due, struct error *error);
bool committer_commit(struct committer *committer, struct error *error);
bool committer_wait(struct committer *committer, struct error *error);
bool committer_keep(struct committer *committer, struct error *error);
bool committer_save(struct committer *committer, struct error *error);
