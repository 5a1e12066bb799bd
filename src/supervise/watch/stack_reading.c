#include "supervise/watch/stack_reading.h"

#include "base/json.h"
#include "base/thread.h"
#include "observe/stacks/stacks.h"

#include <stdatomic.h>
#include <stdlib.h>

enum {
    MAX_THREADS = 16,
    LOOK_INTERVAL = 2,
    SLOW_LOOK_INTERVAL = 50,
    READING_TIME = QUERY_NODE_TIMEOUT - 1500,
};

struct target {
    pid_t *processes;
    int count;
    struct source_location printed;
};

static atomic_int live_threads;
/* By local rank, the worker whose periodic reading has not returned, as on a hung file system. */
static _Atomic pid_t blocked_pids[MAX_WORKERS];

struct reading {
    pthread_cond_t progress;
    pthread_mutex_t lock; /* for the next four, and for all that is in `answer` */
    int holders;
    int next;
    int finished;
    json_t *answer; /* NULL once it has been given */

    bool main_only, is_periodic;
    struct arena arena;
    struct target *targets;
    int count;
    struct timer *timer;
    millis deadline, interval;
    json_callback *reply;
    void *context;
};

/* Call it with the lock held. */
static void let_go(struct reading *reading)
{
    bool is_last = --reading->holders == 0;
    pthread_mutex_unlock(&reading->lock);
    if (!is_last)
        return;
    pthread_mutex_destroy(&reading->lock);
    pthread_cond_destroy(&reading->progress);
    arena_free(&reading->arena);
    free(reading);
}

static json_t *rank_at(const struct reading *reading, int index)
{
    return json_array_get(json_object_get(reading->answer, "ranks"), (size_t)index);
}

static void *read_stacks(void *argument)
{
    struct reading *reading = argument;
    pthread_mutex_lock(&reading->lock);
    while (reading->answer && reading->next < reading->count) {
        int index = reading->next++;
        /* That is what it must be, if the read never returns. */
        json_object_set_new(rank_at(reading, index), "state", json_string("uninterruptible"));
        const struct target *target = &reading->targets[index];
        if (reading->is_periodic && target->count > 0 &&
            atomic_exchange(&blocked_pids[index], target->processes[0]) == target->processes[0]) {
            reading->finished++;
            continue;
        }
        pthread_mutex_unlock(&reading->lock);
        json_t *stacks =
            reading->main_only
                ? stacks_dump_main_thread(target->processes, target->count, target->printed)
                : stacks_dump_worker(target->processes, target->count);
        if (reading->is_periodic)
            blocked_pids[index] = 0;
        pthread_mutex_lock(&reading->lock);
        json_t *rank = rank_at(reading, index);
        json_object_del(rank, "problem");
        if (target->count == 0)
            json_object_del(stacks, "pid");
        json_object_update_new(rank, stacks);
        reading->finished++;
    }
    pthread_cond_signal(&reading->progress);
    let_go(reading);
    live_threads--;
    return NULL;
}

/* A node with very many workers gives up the least telling parts first. */
static void make_fit(json_t *answer)
{
    json_t *ranks = json_object_get(answer, "ranks");
    for (int round = 0; round < 3 && json_dumpb(answer, NULL, 0, JSON_COMPACT) >
                                         MAX_QUERY_REPLY_BYTES - MAX_QUERY_REPLY_BYTES / 8;
         round++) {
        for (size_t i = 0; i < json_array_size(ranks); i++) {
            json_t *rank = json_array_get(ranks, i);
            json_t *threads = json_object_get(rank, "threads");
            json_object_del(rank, "children");
            while (round > 0 && json_array_size(threads) > (round == 1 ? 1 : 0))
                json_array_remove(threads, json_array_size(threads) - 1);
        }
    }
}

/* Call it with the lock held. */
static json_t *take_answer(struct reading *reading)
{
    json_t *answer = reading->answer;
    bool is_whole = !reading->main_only;
    reading->answer = NULL;
    timer_free(reading->timer);
    let_go(reading);
    if (is_whole) {
        make_fit(answer);
        return answer;
    }
    json_t *ranks = json_incref(json_object_get(answer, "ranks"));
    json_decref(answer);
    return ranks;
}

static void look(void *context)
{
    struct reading *reading = context;
    pthread_mutex_lock(&reading->lock);
    if (reading->finished < reading->count && clock_now() < reading->deadline) {
        pthread_mutex_unlock(&reading->lock);
        timer_set(reading->timer, clock_now() + reading->interval);
        return;
    }
    json_callback *reply = reading->reply;
    context = reading->context;
    reply(context, take_answer(reading));
}

/* What stands for a rank whose memory is never read. */
static json_t *describe_rank(const struct attempt *attempt, int local_rank)
{
    const struct worker *worker = &attempt->workers[local_rank];
    const struct stream *errors =
        worker->streams[worker->streams[CHANNEL_STDERR] ? CHANNEL_STDERR : CHANNEL_STDOUT];
    return json_pack("{si si si so so si ss ss}", "rank", attempt->generation->ranks[local_rank],
                     "local_rank", local_rank, "node_rank", attempt->generation->node_rank, "host",
                     json_text(attempt->supervisor->spec->host), "log",
                     json_text(errors ? logfile_path(errors->log) : NULL), "pid", (int)worker->pid,
                     "state", "running", "problem", "its memory could not be read in time");
}

static void choose_targets(struct reading *reading, const struct attempt *attempt, json_t *ranks)
{
    struct process_list tree = attempt_processes(attempt, &reading->arena);
    pid_t *pids =
        arena_alloc(&reading->arena, (size_t)tree.count + (size_t)attempt->started, sizeof *pids);
    reading->targets =
        arena_alloc(&reading->arena, (size_t)attempt->started, sizeof *reading->targets);
    for (int i = 0; i < attempt->started; i++) {
        struct target *target = &reading->targets[reading->count++];
        /* One that has ended may be what the others wait for. */
        *target = (struct target){pids, attempt_is_running(attempt, i)};
        const struct traceback *printed = worker_traceback(&attempt->workers[i]);
        if (printed && !printed->survived_at && printed->top_file.length > 0)
            target->printed = (struct source_location){
                .file = arena_strdup(&reading->arena, printed->top_file.data),
                .line = printed->top_line};
        pids[0] = attempt->workers[i].pid;
        for (int at = 0; at < tree.count && target->count > 0; at++)
            if (tree.items[at].session == pids[0] && tree.items[at].pid != pids[0])
                pids[target->count++] = tree.items[at].pid;
        pids += target->count;
        json_array_append_new(ranks, describe_rank(attempt, i));
    }
}

static struct reading *begin(const struct attempt *attempt, bool main_only, int threads)
{
    const struct job_spec *spec = attempt->supervisor->spec;
    const struct generation *generation = attempt->generation;
    struct reading *reading = xcalloc(1, sizeof *reading);
    json_t *ranks = json_array();
    *reading = (struct reading){.holders = 1, .main_only = main_only, .is_periodic = threads == 1};
    pthread_mutex_init(&reading->lock, NULL);
    condition_init(&reading->progress);
    choose_targets(reading, attempt, ranks);
    reading->answer =
        json_pack("{ss so si so? so}", "name", spec->name, "host", json_text(spec->host),
                  "node_rank", generation ? generation->node_rank : -1, "roles",
                  generation ? roles_to_json(&generation->roles) : NULL, "ranks", ranks);
    pthread_mutex_lock(&reading->lock);
    for (int i = 0; i < reading->count && i < threads; i++) {
        pthread_t thread;
        if (thread_create(&thread, read_stacks, reading) && pthread_detach(thread) == 0) {
            reading->holders++;
            live_threads++;
        }
    }
    pthread_mutex_unlock(&reading->lock);
    return reading;
}

static void reply_later(struct reading *reading, uv_loop_t *loop, millis interval,
                        json_callback *reply, void *context)
{
    reading->deadline = clock_now() + READING_TIME;
    reading->interval = interval;
    reading->reply = reply;
    reading->context = context;
    reading->timer = timer_new(loop, look, reading);
    timer_set(reading->timer, clock_now() + interval);
}

void stack_reading_start(const struct attempt *attempt, json_callback *reply, void *context)
{
    reply_later(begin(attempt, false, MAX_THREADS), attempt->supervisor->loop, LOOK_INTERVAL, reply,
                context);
}

bool stack_reading_start_main(const struct attempt *attempt, json_callback *reply, void *context)
{
    if (live_threads >= MAX_THREADS)
        return false;
    reply_later(begin(attempt, true, 1), attempt->supervisor->loop, SLOW_LOOK_INTERVAL, reply,
                context);
    return true;
}

json_t *stack_reading_await_main(const struct attempt *attempt, millis patience)
{
    millis deadline = clock_now() + patience;
    struct reading *reading = begin(attempt, true, MAX_THREADS);
    pthread_mutex_lock(&reading->lock);
    while (reading->finished < reading->count && clock_now() < deadline)
        condition_wait(&reading->progress, &reading->lock, deadline - clock_now());
    return take_answer(reading);
}
