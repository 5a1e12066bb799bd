#include "supervise/watch/stack_reading.h"

#include "base/json.h"
#include "observe/stacks/stacks.h"
#include "supervise/background_read.h"

enum {
    READ_TIMEOUT = QUERY_NODE_TIMEOUT - 1500
};

enum reading_kind {
    READING_ALL_THREADS,
    READING_MAIN_THREAD,
    READING_MAIN_THREAD_PERIODIC,
};

/* One worker. */
struct reading_target {
    pid_t *pids; /* its session, the leader first; none if it has exited */
    int pid_count;
    struct source_location printed;
    json_t *dump; /* NULL until it has been read */
};

/* In the arena of its batch. */
struct stack_reading {
    struct background_read *batch;
    enum reading_kind kind;
    struct reading_target *targets;
    int count;

    /* Only the loop uses these. */
    json_t *reply;
    json_callback *on_reply;
    void *context;
};

/* By local rank, the worker whose periodic reading has not returned, as on a hung file system. It
 * is not given a second thread. */
static _Atomic pid_t blocked_pids[MAX_WORKERS];

static void read_target(void *data, int local_rank)
{
    const struct stack_reading *reading = data;
    struct reading_target *target = &reading->targets[local_rank];
    bool is_periodic = reading->kind == READING_MAIN_THREAD_PERIODIC && target->pid_count > 0;
    if (is_periodic &&
        atomic_exchange(&blocked_pids[local_rank], target->pids[0]) == target->pids[0])
        return;
    if (reading->kind == READING_ALL_THREADS)
        target->dump = stacks_dump_worker(target->pids, target->pid_count);
    else
        target->dump = stacks_dump_main_thread(target->pids, target->pid_count, target->printed);
    if (is_periodic)
        blocked_pids[local_rank] = 0;
}

static void free_late_dumps(void *data)
{
    const struct stack_reading *reading = data;
    for (int i = 0; i < reading->count; i++)
        json_decref(reading->targets[i].dump);
}

/* A node with very many workers drops the least useful parts first. */
static void trim_to_fit(json_t *reply)
{
    json_t *ranks = json_object_get(reply, "ranks");
    for (int round = 0; round < 3 && json_dumpb(reply, NULL, 0, JSON_COMPACT) >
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

/* Puts what has been read into the reply, and releases the reading. */
static json_t *finish_reading(struct stack_reading *reading)
{
    json_t *reply = reading->reply, *ranks = json_object_get(reply, "ranks");
    for (int i = 0; i < reading->count; i++) {
        struct reading_target *target = &reading->targets[i];
        json_t *rank = json_array_get(ranks, (size_t)i);
        enum read_state state = reading->batch->states[i];
        if (state == READ_DONE && target->dump) {
            json_object_del(rank, "problem");
            if (target->pid_count == 0)
                json_object_del(target->dump, "pid");
            json_object_update_new(rank, target->dump);
            target->dump = NULL;
        } else if (state != READ_PENDING) { /* that is what it must be, if a read never returns */
            json_object_set_new(rank, "state", json_string("uninterruptible"));
        }
    }
    bool is_whole = reading->kind == READING_ALL_THREADS;
    background_read_release(reading->batch);
    if (is_whole) {
        trim_to_fit(reply);
        return reply;
    }
    json_incref(ranks);
    json_decref(reply);
    return ranks;
}

/* The dump is merged into this, if it comes in time. */
static json_t *unread_rank_to_json(const struct attempt *attempt, int local_rank)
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

static void list_targets(struct stack_reading *reading, const struct attempt *attempt)
{
    struct arena *arena = &reading->batch->arena;
    struct process_list tree = attempt_processes(attempt, arena);
    pid_t *pids = arena_alloc(arena, (size_t)tree.count + (size_t)attempt->started, sizeof *pids);
    reading->count = attempt->started;
    reading->targets = arena_alloc(arena, (size_t)attempt->started, sizeof *reading->targets);
    for (int i = 0; i < attempt->started; i++) {
        struct reading_target *target = &reading->targets[i];
        const struct traceback *printed = worker_traceback(&attempt->workers[i]);
        if (printed && !printed->survived_at && printed->top_file.length > 0)
            target->printed = (struct source_location){
                .file = arena_strdup(arena, printed->top_file.data), .line = printed->top_line};
        target->pids = pids;
        /* One that has exited is still listed, since it may be what the others wait for. */
        if (!attempt_is_running(attempt, i))
            continue;
        pids[target->pid_count++] = attempt->workers[i].pid;
        for (int j = 0; j < tree.count; j++)
            if (tree.items[j].session == pids[0] && tree.items[j].pid != pids[0])
                pids[target->pid_count++] = tree.items[j].pid;
        pids += target->pid_count;
    }
}

static void on_reading_done(void *data)
{
    struct stack_reading *reading = data;
    json_callback *on_reply = reading->on_reply;
    void *context = reading->context;
    on_reply(context, finish_reading(reading));
}

/* With no `on_reply`, the caller waits for the batch and finishes the reading. */
static struct stack_reading *start_reading(const struct attempt *attempt, enum reading_kind kind,
                                           json_callback *on_reply, void *context)
{
    const struct job_spec *spec = attempt->supervisor->spec;
    const struct generation *generation = attempt->generation;
    struct background_read *batch = background_read_new();
    struct stack_reading *reading = arena_alloc(&batch->arena, 1, sizeof *reading);
    *reading = (struct stack_reading){
        .batch = batch, .kind = kind, .on_reply = on_reply, .context = context};
    list_targets(reading, attempt);
    json_t *ranks = json_array();
    for (int i = 0; i < attempt->started; i++)
        json_array_append_new(ranks, unread_rank_to_json(attempt, i));
    reading->reply =
        json_pack("{ss so si so? so}", "name", spec->name, "host", json_text(spec->host),
                  "node_rank", generation ? generation->node_rank : -1, "roles",
                  generation ? roles_to_json(&generation->roles) : NULL, "ranks", ranks);
    batch->data = reading;
    batch->read_item = read_target;
    batch->free_data = free_late_dumps;
    background_read_start(batch, reading->count,
                          kind == READING_MAIN_THREAD_PERIODIC ? 1 : MAX_READ_THREADS);
    if (on_reply)
        background_read_notify(batch, attempt->supervisor->loop, READ_TIMEOUT, on_reading_done,
                               reading);
    return reading;
}

void stack_reading_start(const struct attempt *attempt, json_callback *reply, void *context)
{
    start_reading(attempt, READING_ALL_THREADS, reply, context);
}

bool stack_reading_start_main(const struct attempt *attempt, json_callback *reply, void *context)
{
    if (background_read_thread_count() >= MAX_READ_THREADS)
        return false;
    start_reading(attempt, READING_MAIN_THREAD_PERIODIC, reply, context);
    return true;
}

json_t *stack_reading_await_main(const struct attempt *attempt, millis timeout)
{
    struct stack_reading *reading = start_reading(attempt, READING_MAIN_THREAD, NULL, NULL);
    background_read_wait(reading->batch, timeout);
    return finish_reading(reading);
}
