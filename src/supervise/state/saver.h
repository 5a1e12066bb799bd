/* Writes snapshots from a launcher's memory to the checkpoint directory, on a thread of its own.
 *
 * Each node stages its own parts, as state/staging.h describes. It stages those that it holds for
 * other nodes only once nobody is making progress, which means that their owner is lost. */
#pragma once

#include "base/inbox.h"
#include "base/thread.h"
#include "state/slots.h"
#include "state/staging.h"

#include <stdatomic.h>

struct saver_part {
    struct slot *slot; /* which is pinned; the thread reads only the copies below */
    struct snapshot_id id;
    struct part_id part;
    char *memory;
    uint64_t bytes;
    bool is_own;
};

struct saver {
    struct arena arena;
    const char *dir;
    uint64_t job;
    struct save_policy policy;
    /* The newest first. Another node may lack the newest, so the older are written meanwhile. */
    struct saver_part *parts;
    int part_count;
    struct snapshot_id wanted; /* it is done once the directory has this, or a newer one */
    millis takeover_after;     /* with no progress */
    millis timeout;            /* likewise */

    struct inbox *inbox;
    loop_callback *on_done;
    void *context;

    struct thread thread;
    atomic_bool is_cancelled;
    _Atomic millis progress_at;

    /* The result. ERROR_TIMED_OUT means that another node's parts are missing. */
    struct snapshot_id saved;
    struct error error;
};

/* Maps the parts, and starts the thread. `on_done` follows even if that fails. */
void saver_start(struct saver *saver);
