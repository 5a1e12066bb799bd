#include "observe/gpu_watch.h"

#include "base/log.h"
#include "base/thread.h"
#include "observe/gpu_health.h"

#include <stdlib.h>

enum {
    SAMPLE_INTERVAL = 2000,
    LOG_WAIT_AFTER = 2000,
    STOP_TIMEOUT = 200,
};

/* What the thread and the loop share. It outlives the watch if the thread hangs. */
struct gpu_watch_shared {
    struct arena arena;
    struct gpu_request request;
    struct thread thread;
    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t has_request;
    uv_async_t *async;               /* NULL once the watch has stopped */
    uint64_t requested, completed;   /* checks; all count as completed once the thread ends */
    const struct gpu_health *health; /* while it is open */
    bool has_gpu_error;
    const char *fault;
    const char *warning;        /* that the loop has yet to print */
    struct gpu_sample *samples; /* valid while `health` is open */
    int sample_count;
};

struct gpu_watch {
    uv_async_t async;
    struct gpu_watch_shared *shared;
    bool has_reported_fault, has_logged_wait, is_stopped;
    millis timeout;
    void (*on_fault)(void *context, const char *text);
    void *context;

    loop_callback *on_checked; /* NULL unless a check is awaited */
    void *checked_context;
    millis requested_at;
    struct timer *timer;
};

/* ---- The thread ---- */

/* With the lock held. The loop is woken only for what it waits for. */
static void complete_check(struct gpu_watch_shared *shared, uint64_t check, const char *fault)
{
    bool is_awaited = shared->completed < shared->requested;
    shared->completed = check;
    if (fault && !shared->fault)
        shared->fault = arena_strdup(&shared->arena, fault);
    if (shared->async && (is_awaited || fault || shared->warning))
        uv_async_send(shared->async);
}

static void check_until_stopped(struct gpu_watch_shared *shared, struct gpu_health *health)
{
    while (shared->async && !shared->fault) {
        uint64_t check = shared->requested;
        bool before_start = shared->completed < check;
        if (shared->has_gpu_error)
            gpu_health_assume_gpu_job(health);
        pthread_mutex_unlock(&shared->lock);
        const char *fault = gpu_health_find_fault(health, before_start);
        const char *warning = gpu_health_take_warning(health);
        int count = 0;
        struct gpu_sample *samples = fault ? NULL : gpu_health_sample(health, &count);
        pthread_mutex_lock(&shared->lock);
        free(shared->samples);
        shared->samples = samples;
        shared->sample_count = count;
        if (warning)
            shared->warning = arena_strdup(&shared->arena, warning);
        complete_check(shared, check, fault);
        if (shared->async && !shared->fault && shared->requested == check)
            condition_wait(&shared->has_request, &shared->lock, SAMPLE_INTERVAL);
    }
}

static void *watch_thread(void *argument)
{
    struct gpu_watch_shared *shared = argument;
    struct gpu_health *health = gpu_health_open(&shared->request);
    pthread_mutex_lock(&shared->lock);
    shared->health = health;
    if (health)
        check_until_stopped(shared, health);
    shared->health = NULL;
    complete_check(shared, UINT64_MAX, NULL);
    pthread_mutex_unlock(&shared->lock);
    gpu_health_close(health);
    return NULL;
}

/* ---- The loop ---- */

static void run_callbacks(struct gpu_watch *watch, bool is_overdue)
{
    const char *fault = gpu_watch_fault(watch);
    if (fault && !watch->has_reported_fault) {
        watch->has_reported_fault = true;
        watch->on_fault(watch->context, fault);
    }
    if (watch->is_stopped || !watch->on_checked)
        return;
    pthread_mutex_lock(&watch->shared->lock);
    bool is_completed = watch->shared->completed >= watch->shared->requested;
    bool has_fault = watch->shared->fault != NULL;
    pthread_mutex_unlock(&watch->shared->lock);
    /* A fault that has only just been found wakes the loop again, and is reported first. */
    if (has_fault ? !watch->has_reported_fault : !(is_completed || is_overdue))
        return;
    loop_callback *on_checked = watch->on_checked;
    watch->on_checked = NULL;
    timer_set(watch->timer, NEVER);
    on_checked(watch->checked_context);
}

static void on_async(uv_async_t *async)
{
    struct gpu_watch *watch = async->data;
    pthread_mutex_lock(&watch->shared->lock);
    const char *warning = watch->shared->warning;
    watch->shared->warning = NULL;
    pthread_mutex_unlock(&watch->shared->lock);
    if (warning)
        log_warning("%s", warning);
    run_callbacks(watch, false);
}

/* A healthy driver too holds calls up for many seconds: while it frees the memory of workers that
 * were killed, and while it sets up the GPUs for its first user. */
static void on_timer(void *context)
{
    struct gpu_watch *watch = context;
    struct gpu_watch_shared *shared = watch->shared;
    millis left = watch->requested_at + watch->timeout - clock_now();
    pthread_mutex_lock(&shared->lock);
    bool must_wait = shared->completed < shared->requested && !shared->fault &&
                     !(shared->health && gpu_health_is_querying_unused(shared->health));
    if (must_wait && left <= 0)
        shared->fault = "the GPUs' driver does not answer";
    pthread_mutex_unlock(&shared->lock);
    if (must_wait && left > 0) {
        if (!watch->has_logged_wait)
            log_info("waiting %.0f s more for the GPUs' driver to answer (--gpu-check-timeout)",
                     clock_seconds(left));
        watch->has_logged_wait = true;
        timer_set(watch->timer, watch->requested_at + watch->timeout);
        return;
    }
    run_callbacks(watch, true);
}

static struct gpu_watch_shared *shared_new(const struct gpu_request *request, uv_async_t *async)
{
    struct gpu_watch_shared *shared = xcalloc(1, sizeof *shared);
    shared->request = *request;
    shared->request.visible = strlist_copy(&shared->arena, &request->visible);
    shared->request.assigned = strlist_copy(&shared->arena, &request->assigned);
    pthread_mutex_init(&shared->lock, NULL);
    condition_init(&shared->has_request);
    shared->async = async;
    return shared;
}

static void shared_free(struct gpu_watch_shared *shared)
{
    free(shared->samples);
    pthread_cond_destroy(&shared->has_request);
    pthread_mutex_destroy(&shared->lock);
    arena_free(&shared->arena);
    free(shared);
}

struct gpu_watch *gpu_watch_start(uv_loop_t *loop, const struct gpu_request *request,
                                  millis timeout, void (*on_fault)(void *context, const char *text),
                                  void *context)
{
    struct gpu_watch *watch = xcalloc(1, sizeof *watch);
    *watch = (struct gpu_watch){.timeout = timeout, .on_fault = on_fault, .context = context};
    uv_async_init(loop, &watch->async, on_async);
    watch->async.data = watch;
    watch->timer = timer_new(loop, on_timer, watch);
    watch->shared = shared_new(request, &watch->async);
    if (!thread_start(&watch->shared->thread, watch_thread, watch->shared))
        watch->shared->completed = UINT64_MAX;
    return watch;
}

const char *gpu_watch_fault(struct gpu_watch *watch)
{
    pthread_mutex_lock(&watch->shared->lock);
    const char *fault = watch->shared->fault;
    pthread_mutex_unlock(&watch->shared->lock);
    return fault;
}

void gpu_watch_note_gpu_error(struct gpu_watch *watch)
{
    pthread_mutex_lock(&watch->shared->lock);
    watch->shared->has_gpu_error = true;
    pthread_mutex_unlock(&watch->shared->lock);
}

void gpu_watch_check(struct gpu_watch *watch, loop_callback *on_checked, void *context)
{
    struct gpu_watch_shared *shared = watch->shared;
    if (!watch->on_checked) { /* or a run of requests would put the deadline off for ever */
        watch->requested_at = clock_now();
        watch->has_logged_wait = false;
        timer_set(watch->timer,
                  watch->requested_at + clock_earlier(LOG_WAIT_AFTER, watch->timeout));
    }
    watch->on_checked = on_checked;
    watch->checked_context = context;
    pthread_mutex_lock(&shared->lock);
    if (++shared->requested <= shared->completed || shared->fault)
        uv_async_send(&watch->async);
    pthread_cond_signal(&shared->has_request);
    pthread_mutex_unlock(&shared->lock);
}

struct gpu_sample *gpu_watch_usage(struct gpu_watch *watch, struct arena *arena, int *count)
{
    struct gpu_watch_shared *shared = watch->shared;
    pthread_mutex_lock(&shared->lock);
    *count = shared->health && !shared->fault ? shared->sample_count : 0;
    struct gpu_sample *samples = arena_alloc(arena, (size_t)*count, sizeof *samples);
    for (int i = 0; i < *count; i++) {
        samples[i] = shared->samples[i];
        samples[i].uuid = arena_strdup(arena, samples[i].uuid);
        samples[i].name = arena_strdup(arena, samples[i].name);
    }
    pthread_mutex_unlock(&shared->lock);
    return samples;
}

static void free_watch(uv_handle_t *async)
{
    free(async->data);
}

void gpu_watch_stop(struct gpu_watch *watch)
{
    if (!watch)
        return;
    pthread_mutex_lock(&watch->shared->lock);
    watch->shared->async = NULL;
    pthread_cond_signal(&watch->shared->has_request);
    pthread_mutex_unlock(&watch->shared->lock);
    if (thread_stop_within(&watch->shared->thread, STOP_TIMEOUT))
        shared_free(watch->shared);
    watch->is_stopped = true;
    timer_free(watch->timer);
    uv_close((uv_handle_t *)&watch->async, free_watch);
}
