#include "observe/gpu_watch.h"

#include "base/log.h"
#include "base/thread.h"
#include "observe/gpu_health.h"

#include <stdlib.h>

enum {
    SAMPLE_INTERVAL = 2000,
    MENTION_AFTER = 2000,
    STOP_TIMEOUT = 200,
};

/* What the thread and the loop share. It outlives the watch if the thread hangs. */
struct post {
    struct arena arena;
    struct gpu_request request;
    pthread_mutex_t lock; /* of all below */
    pthread_cond_t wanted;
    uv_async_t *bell;                /* NULL once the watch has stopped */
    uint64_t asked, answered;        /* looks; all are answered once the thread has ended */
    const struct gpu_health *health; /* while it is open */
    bool has_gpu_error;
    const char *fault;
    const char *warning; /* that the loop has yet to print */
    json_t *usage;
};

struct gpu_watch {
    uv_async_t bell;
    struct post *post;
    pthread_t thread;
    bool has_thread, has_told_fault, has_mentioned_wait, is_stopped;
    millis timeout;
    void (*on_fault)(void *context, const char *text);
    void *context;

    loop_callback *done; /* NULL unless a look is awaited */
    void *done_context;
    millis asked_at;
    struct timer *timer;
};

/* ---- The thread ---- */

/* With the lock held. The loop is woken only for what it waits for. */
static void answer(struct post *post, uint64_t look, const char *fault)
{
    bool is_awaited = post->answered < post->asked;
    post->answered = look;
    if (fault && !post->fault)
        post->fault = arena_strdup(&post->arena, fault);
    if (post->bell && (is_awaited || fault || post->warning))
        uv_async_send(post->bell);
}

static void look_until_stopped(struct post *post, struct gpu_health *health)
{
    while (post->bell && !post->fault) {
        uint64_t look = post->asked;
        bool before_start = post->answered < look;
        if (post->has_gpu_error)
            gpu_health_assume_gpu_job(health);
        pthread_mutex_unlock(&post->lock);
        const char *fault = gpu_health_find_fault(health, before_start);
        const char *warning = gpu_health_take_warning(health);
        json_t *usage = fault ? NULL : gpu_health_sample(health);
        pthread_mutex_lock(&post->lock);
        json_decref(post->usage);
        post->usage = usage;
        if (warning)
            post->warning = arena_strdup(&post->arena, warning);
        answer(post, look, fault);
        if (post->bell && !post->fault && post->asked == look)
            condition_wait(&post->wanted, &post->lock, SAMPLE_INTERVAL);
    }
}

static void *keep_watch(void *argument)
{
    struct post *post = argument;
    struct gpu_health *health = gpu_health_open(&post->request);
    pthread_mutex_lock(&post->lock);
    post->health = health;
    if (health)
        look_until_stopped(post, health);
    post->health = NULL;
    answer(post, UINT64_MAX, NULL);
    pthread_mutex_unlock(&post->lock);
    gpu_health_close(health);
    return NULL;
}

/* ---- The loop ---- */

static void report(struct gpu_watch *watch, bool is_overdue)
{
    const char *fault = gpu_watch_fault(watch);
    if (fault && !watch->has_told_fault) {
        watch->has_told_fault = true;
        watch->on_fault(watch->context, fault);
    }
    if (watch->is_stopped || !watch->done)
        return;
    pthread_mutex_lock(&watch->post->lock);
    bool is_answered = watch->post->answered >= watch->post->asked;
    bool has_fault = watch->post->fault != NULL;
    pthread_mutex_unlock(&watch->post->lock);
    /* A fault that has only just come rings again. */
    if (has_fault ? !watch->has_told_fault : !(is_answered || is_overdue))
        return;
    loop_callback *done = watch->done;
    watch->done = NULL;
    timer_set(watch->timer, NEVER);
    done(watch->done_context);
}

static void on_bell(uv_async_t *bell)
{
    struct gpu_watch *watch = bell->data;
    pthread_mutex_lock(&watch->post->lock);
    const char *warning = watch->post->warning;
    watch->post->warning = NULL;
    pthread_mutex_unlock(&watch->post->lock);
    if (warning)
        log_warning("%s", warning);
    report(watch, false);
}

/* A sound driver too holds calls up for many seconds: while it frees the memory of workers that
 * were killed, and while it sets up the GPUs for its first user. */
static void on_timer(void *context)
{
    struct gpu_watch *watch = context;
    struct post *post = watch->post;
    millis left = watch->asked_at + watch->timeout - clock_now();
    pthread_mutex_lock(&post->lock);
    bool must_wait = post->answered < post->asked && !post->fault &&
                     !(post->health && gpu_health_is_asking_unused(post->health));
    if (must_wait && left <= 0)
        post->fault = "the GPUs' driver does not answer";
    pthread_mutex_unlock(&post->lock);
    if (must_wait && left > 0) {
        if (!watch->has_mentioned_wait)
            log_info("waiting %.0f s more for the GPUs' driver to answer (--gpu-check-timeout)",
                     clock_seconds(left));
        watch->has_mentioned_wait = true;
        timer_set(watch->timer, watch->asked_at + watch->timeout);
        return;
    }
    report(watch, true);
}

static struct post *post_new(const struct gpu_request *request, uv_async_t *bell)
{
    struct post *post = xcalloc(1, sizeof *post);
    post->request = *request;
    post->request.visible = strlist_copy(&post->arena, &request->visible);
    post->request.assigned = strlist_copy(&post->arena, &request->assigned);
    pthread_mutex_init(&post->lock, NULL);
    condition_init(&post->wanted);
    post->bell = bell;
    return post;
}

static void post_free(struct post *post)
{
    json_decref(post->usage);
    pthread_cond_destroy(&post->wanted);
    pthread_mutex_destroy(&post->lock);
    arena_free(&post->arena);
    free(post);
}

struct gpu_watch *gpu_watch_start(uv_loop_t *loop, const struct gpu_request *request,
                                  millis timeout, void (*on_fault)(void *context, const char *text),
                                  void *context)
{
    struct gpu_watch *watch = xcalloc(1, sizeof *watch);
    *watch = (struct gpu_watch){.timeout = timeout, .on_fault = on_fault, .context = context};
    uv_async_init(loop, &watch->bell, on_bell);
    watch->bell.data = watch;
    watch->timer = timer_new(loop, on_timer, watch);
    watch->post = post_new(request, &watch->bell);
    watch->has_thread = thread_create(&watch->thread, keep_watch, watch->post);
    if (!watch->has_thread)
        watch->post->answered = UINT64_MAX;
    return watch;
}

const char *gpu_watch_fault(struct gpu_watch *watch)
{
    pthread_mutex_lock(&watch->post->lock);
    const char *fault = watch->post->fault;
    pthread_mutex_unlock(&watch->post->lock);
    return fault;
}

void gpu_watch_note_gpu_error(struct gpu_watch *watch)
{
    pthread_mutex_lock(&watch->post->lock);
    watch->post->has_gpu_error = true;
    pthread_mutex_unlock(&watch->post->lock);
}

void gpu_watch_check(struct gpu_watch *watch, loop_callback *done, void *context)
{
    struct post *post = watch->post;
    if (!watch->done) { /* or a run of requests would put the deadline off for ever */
        watch->asked_at = clock_now();
        watch->has_mentioned_wait = false;
        timer_set(watch->timer, watch->asked_at + clock_earlier(MENTION_AFTER, watch->timeout));
    }
    watch->done = done;
    watch->done_context = context;
    pthread_mutex_lock(&post->lock);
    if (++post->asked <= post->answered || post->fault)
        uv_async_send(&watch->bell);
    pthread_cond_signal(&post->wanted);
    pthread_mutex_unlock(&post->lock);
}

json_t *gpu_watch_usage(struct gpu_watch *watch)
{
    struct post *post = watch->post;
    pthread_mutex_lock(&post->lock);
    json_t *usage = post->usage && !post->fault ? json_deep_copy(post->usage) : json_array();
    pthread_mutex_unlock(&post->lock);
    return usage;
}

static void free_watch(uv_handle_t *bell)
{
    free(bell->data);
}

void gpu_watch_stop(struct gpu_watch *watch)
{
    if (!watch)
        return;
    pthread_mutex_lock(&watch->post->lock);
    watch->post->bell = NULL;
    pthread_cond_signal(&watch->post->wanted);
    pthread_mutex_unlock(&watch->post->lock);
    struct timespec deadline = clock_after(CLOCK_REALTIME, STOP_TIMEOUT);
    if (!watch->has_thread || pthread_timedjoin_np(watch->thread, NULL, &deadline) == 0)
        post_free(watch->post);
    else
        pthread_detach(watch->thread);
    watch->is_stopped = true;
    timer_free(watch->timer);
    uv_close((uv_handle_t *)&watch->bell, free_watch);
}
