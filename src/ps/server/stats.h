/* A thread that reports a server's size and traffic to its launcher once a second. On server 0 it
 * also polls the launcher, to learn which workers have exited. */
#pragma once

#include "base/thread.h"
#include "ps/server/save_tracker.h"
#include "ps/server/shard.h"

/* Set all but `thread`. What it points to must outlive the thread. */
struct stats_reporter {
    struct save_tracker *tracker;
    struct shard *shards;
    /* Optional. It gets each response of the launcher, on this thread. */
    void (*on_job_info)(void *context, const struct launcher_job_info *job_info);
    void *context;
    struct thread thread; /* for thread_stop() */
};

bool stats_reporter_start(struct stats_reporter *reporter);
