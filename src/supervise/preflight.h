/* What a node does before each start of its workers: it checks its GPUs, writes the files that go
 * with the plan, runs the user's health check, and runs Paddle's pre-hook. */
#pragma once

#include "base/loop.h"
#include "job/generation.h"
#include "observe/gpu_watch.h"
#include "supervise/output/stream.h"
#include "supervise/supervisor_state.h"

/* `fault` says why the node is unhealthy, or is NULL. */
typedef void preflight_callback(void *context, const char *fault);

struct preflight {
    const struct supervisor_state *supervisor;
    preflight_callback *on_done;
    void *context;
    const struct generation *generation;
    int64_t earlier_attempts;
    struct gpu_watch *gpus;
    struct plan *plan;
    struct file_waiter files;
    int earlier_failures; /* of the file queue */
    enum {
        PREFLIGHT_IDLE,
        PREFLIGHT_GPUS,
        PREFLIGHT_FILES,
        PREFLIGHT_CHECK,
        PREFLIGHT_HOOK,
    } step;
    pid_t pid; /* of the command that is running, or 0 */
    bool has_run_commands;
    /* The commands' output is relayed, so that a console that blocks cannot fail them. */
    struct stream *output;
    int output_fd;
    struct timer *timer;
    millis deadline;
};

void preflight_init(struct preflight *preflight, const struct supervisor_state *supervisor,
                    preflight_callback *on_done, void *context);
void preflight_close(struct preflight *preflight);

/* Does nothing while one is under way. The callback may come at once. `gpus` may be NULL. */
void preflight_begin(struct preflight *preflight, const struct generation *generation,
                     int64_t earlier_attempts, struct gpu_watch *gpus);
/* After a callback with no fault. The caller frees it. */
struct plan *preflight_take_plan(struct preflight *preflight);
/* Call it when some child has exited. */
void preflight_reap(struct preflight *preflight);
void preflight_cancel(struct preflight *preflight);
