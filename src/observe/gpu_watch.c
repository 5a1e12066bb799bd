#include "observe/gpu_watch.h"

#include "base/log.h"
#include "base/thread.h"

#include <stdlib.h>

enum {
    SAMPLE_INTERVAL = 2000,
    LOG_WAIT_AFTER = 2000,
    STOP_TIMEOUT = 200,
};

/* It is never freed if the thread hangs. */
struct gpu_watch {
    struct gpu_request request;
    struct thread thread;
    uv_async_t async;

    /* Used by the loop's thread. */
    bool has_reported_fault, has_logged_wait;
    millis timeout;
    void (*on_fault)(void *context, const char *text);
    void *context;
    loop_callback *on_checked; /* NULL unless a check is awaited */
    void *checked_context;
    millis requested_at;
    struct timer *timer;

    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t has_request;
    struct arena arena;
    bool is_stopped;
    uint64_t requested, completed;   /* checks; all count as completed once the thread ends */
    const struct gpu_health *health; /* while it is open */
    bool has_gpu_error;
    const char *fault;
    const char *warning;        /* that the loop has yet to print */
    struct gpu_sample *samples; /* valid while `health` is open */
    int sample_count;
};

/* ---- The thread ---- */

/* With the lock held. The loop is woken only for what it waits for. */
static void complete_check(struct gpu_watch *watch, uint64_t check, const char *fault)
{
    bool is_awaited = watch->completed < watch->requested;
    watch->completed = check;
    if (fault && !watch->fault)
        watch->fault = arena_strdup(&watch->arena, fault);
    if (!watch->is_stopped && (is_awaited || fault || watch->warning))
        uv_async_send(&watch->async);
}

static void check_until_stopped(struct gpu_watch *watch, struct gpu_health *health)
{
    while (!watch->is_stopped && !watch->fault) {
        uint64_t check = watch->requested;
        bool before_start = watch->completed < check;
        bool is_gpu_job = watch->has_gpu_error;
        pthread_mutex_unlock(&watch->lock);
        struct gpu_check result = gpu_health_check(health, before_start, is_gpu_job);
        pthread_mutex_lock(&watch->lock);
        free(watch->samples);
        watch->samples = result.samples;
        watch->sample_count = result.sample_count;
        if (result.warning)
            watch->warning = arena_strdup(&watch->arena, result.warning);
        complete_check(watch, check, result.fault);
        if (!watch->is_stopped && !watch->fault && watch->requested == check)
            condition_wait(&watch->has_request, &watch->lock, SAMPLE_INTERVAL);
    }
}

static void *watch_thread(void *argument)
{
    struct gpu_watch *watch = argument;
    struct gpu_health *health = gpu_health_open(&watch->request);
    pthread_mutex_lock(&watch->lock);
    watch->health = health;
    if (health)
        check_until_stopped(watch, health);
    watch->health = NULL;
    complete_check(watch, UINT64_MAX, NULL);
    pthread_mutex_unlock(&watch->lock);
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
    pthread_mutex_lock(&watch->lock);
    bool is_completed = watch->completed >= watch->requested;
    bool has_fault = watch->fault != NULL;
    pthread_mutex_unlock(&watch->lock);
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
    pthread_mutex_lock(&watch->lock);
    const char *warning = watch->warning;
    watch->warning = NULL;
    pthread_mutex_unlock(&watch->lock);
    if (warning)
        log_warning("%s", warning);
    run_callbacks(watch, false);
}

/* A healthy driver too holds calls up for many seconds: while it frees the memory of workers that
 * were killed, and while it sets up the GPUs for its first user. */
static void on_timer(void *context)
{
    struct gpu_watch *watch = context;
    millis left = watch->requested_at + watch->timeout - clock_now();
    pthread_mutex_lock(&watch->lock);
    bool must_wait = watch->completed < watch->requested && !watch->fault &&
                     !(watch->health && gpu_health_is_querying_unused(watch->health));
    if (must_wait && left <= 0)
        watch->fault = "the GPUs' driver does not answer";
    pthread_mutex_unlock(&watch->lock);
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

struct gpu_watch *gpu_watch_start(uv_loop_t *loop, const struct gpu_request *request,
                                  millis timeout, void (*on_fault)(void *context, const char *text),
                                  void *context)
{
    struct gpu_watch *watch = xcalloc(1, sizeof *watch);
    *watch = (struct gpu_watch){.timeout = timeout, .on_fault = on_fault, .context = context};
    uv_async_init(loop, &watch->async, on_async);
    watch->async.data = watch;
    watch->timer = timer_new(loop, on_timer, watch);
    watch->request = *request;
    watch->request.visible = strlist_copy(&watch->arena, &request->visible);
    watch->request.assigned = strlist_copy(&watch->arena, &request->assigned);
    pthread_mutex_init(&watch->lock, NULL);
    condition_init(&watch->has_request);
    if (!thread_start(&watch->thread, watch_thread, watch))
        watch->completed = UINT64_MAX;
    return watch;
}

const char *gpu_watch_fault(struct gpu_watch *watch)
{
    pthread_mutex_lock(&watch->lock);
    const char *fault = watch->fault;
    pthread_mutex_unlock(&watch->lock);
    return fault;
}

void gpu_watch_note_gpu_error(struct gpu_watch *watch)
{
    pthread_mutex_lock(&watch->lock);
    watch->has_gpu_error = true;
    pthread_mutex_unlock(&watch->lock);
}

void gpu_watch_check(struct gpu_watch *watch, loop_callback *on_checked, void *context)
{
    if (!watch->on_checked) { /* or a run of requests would put the deadline off for ever */
        watch->requested_at = clock_now();
        watch->has_logged_wait = false;
        timer_set(watch->timer,
                  watch->requested_at + clock_earlier(LOG_WAIT_AFTER, watch->timeout));
    }
    watch->on_checked = on_checked;
    watch->checked_context = context;
    pthread_mutex_lock(&watch->lock);
    if (++watch->requested <= watch->completed || watch->fault)
        uv_async_send(&watch->async);
    pthread_cond_signal(&watch->has_request);
    pthread_mutex_unlock(&watch->lock);
}

struct gpu_sample *gpu_watch_usage(struct gpu_watch *watch, struct arena *arena, int *count)
{
    pthread_mutex_lock(&watch->lock);
    *count = watch->health && !watch->fault ? watch->sample_count : 0;
    struct gpu_sample *samples = arena_alloc(arena, (size_t)*count, sizeof *samples);
    for (int i = 0; i < *count; i++) {
        samples[i] = watch->samples[i];
        samples[i].uuid = arena_strdup(arena, samples[i].uuid);
        samples[i].name = arena_strdup(arena, samples[i].name);
    }
    pthread_mutex_unlock(&watch->lock);
    return samples;
}

static void free_watch(uv_handle_t *async)
{
    struct gpu_watch *watch = async->data;
    free(watch->samples);
    pthread_cond_destroy(&watch->has_request);
    pthread_mutex_destroy(&watch->lock);
    arena_free(&watch->arena);
    free(watch);
}

void gpu_watch_stop(struct gpu_watch *watch)
{
    if (!watch)
        return;
    pthread_mutex_lock(&watch->lock);
    watch->is_stopped = true;
    pthread_cond_signal(&watch->has_request);
    pthread_mutex_unlock(&watch->lock);
    timer_free(watch->timer);
    bool has_ended = thread_stop_within(&watch->thread, STOP_TIMEOUT);
    uv_close((uv_handle_t *)&watch->async, has_ended ? free_watch : NULL);
}
