#include "ps/server/server.h"

#include "base/log.h"
#include "base/loop.h"
#include "base/net/connection.h"
#include "base/net/ip.h"
#include "base/net/listener.h"
#include "base/proc_stat.h"
#include "base/range.h"
#include "base/thread.h"
#include "base/work_queue.h"
#include "ps/client/admin_client.h"
#include "ps/client/barrier_client.h"
#include "ps/server/barrier.h"
#include "ps/server/startup_restore.h"
#include "ps/wire/shm.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
    /* Workers with no signal handler have exited within this, and one save then has all their
     * pushes. */
    WORKER_EXIT_MS = 1000,
    DEFAULT_GRACE_MS = 30000, /* under a launcher that does not report its own */
    SAVE_HEAD_START_MS = 1000,
    LAUNCHER_TIMEOUT_MS = 2000,
    CLIENT_POLL_INTERVAL_MS = 5,
    STATS_INTERVAL_MS = 1000,
    LAUNCHER_POLL_INTERVAL_MS = 200,
};

/* A control connection. One that brings an admin request is handed on with it. */
struct control_peer {
    LIST_ENTRY(control_peer) entry;
    struct ps_server *server;
    struct connection *connection;
    int member; /* its number in the barriers, or -1 */
};

struct ps_server {
    struct ps_server_setup setup;
    struct arena arena;
    struct token token;
    struct path_policy paths;
    struct save_tracker tracker;
    struct shard *shards;
    struct buffer *records; /* by shard: the predecessor's, for the I/O threads to start with */
    struct io_thread *io_threads[MAX_SHARDS];
    struct thread stats_thread;

    struct admin_coordinator coordinator;
    struct admin_participant participant;
    /* Two queues, since the coordinator waits for its own server's participant. */
    struct work_queue *coordinator_queue, *participant_queue;
    atomic_int urgent_saves;   /* in the queue */
    atomic_bool skips_retries; /* while there are any */
    atomic_bool has_periodic_save, is_stopping;
    pthread_mutex_t last_save_lock;

    /* The accept thread, and what belongs to its loop. */
    struct thread thread;
    uv_loop_t loop;
    struct io_watcher *stop_watcher;
    _Atomic millis grace;
    struct listener *listener;
    struct timer *save_timer, *barrier_timer, *drain_timer;
    struct barrier_set *barriers;
    LIST_HEAD(, control_peer) peers;
    struct control_peer **members; /* by member number */
    bool has_sync_worker;

    /* From the launcher, on their way from the stats thread to the accept thread. */
    uv_async_t job_info_ready;
    char *_Atomic finished_workers;
    atomic_bool job_is_stopping;
};

/* ---- Admin requests ---- */

/* A request on its way through a queue. */
struct admin_task {
    struct ps_server *server;
    struct admin_request request;
    struct control_conn conn; /* to the requester; closed for a periodic save */
    struct arena arena;
};

static struct admin_task *admin_task_new(struct ps_server *server)
{
    struct admin_task *task = xcalloc(1, sizeof *task);
    *task = (struct admin_task){.server = server, .conn = NO_CONTROL_CONN};
    return task;
}

static void admin_task_free(struct admin_task *task)
{
    control_conn_close(&task->conn);
    arena_free(&task->arena);
    free(task);
}

/* Such a save waits for no server that cannot be reached, and nor do the requests before it. */
static bool is_urgent(const struct admin_request *request)
{
    return request->cause == CAUSE_STOP || request->cause == CAUSE_FINISH;
}

static void run_participant(void *context)
{
    struct admin_task *task = context;
    wait_set_cancel_flag(&task->server->is_stopping);
    admin_participate(&task->server->participant, &task->request, &task->conn);
    admin_task_free(task);
}

static void run_coordinator(void *context)
{
    struct admin_task *task = context;
    struct ps_server *server = task->server;
    struct error error = {0};
    bool is_periodic = task->conn.fd < 0;
    wait_set_cancel_flag(&server->is_stopping);
    bool ok = admin_coordinate(&server->coordinator, &task->request, &task->conn, &error);
    if (is_periodic) {
        if (!ok && !server->is_stopping && !server->skips_retries)
            save_tracker_note_failed_save(&server->tracker, &error);
        server->has_periodic_save = false;
    } else {
        control_conn_send(&task->conn, result_to_json(ok ? NULL : &error));
    }
    if (is_urgent(&task->request))
        server->skips_retries = --server->urgent_saves > 0;
    admin_task_free(task);
}

static void queue_admin_task(struct ps_server *server, struct admin_task *task)
{
    if (task->request.is_prepare) {
        work_queue_add(server->participant_queue, run_participant, task);
        return;
    }
    if (is_urgent(&task->request))
        server->skips_retries = ++server->urgent_saves > 0;
    work_queue_add(server->coordinator_queue, run_coordinator, task);
}

static void set_save_timer(struct ps_server *server)
{
    millis interval = server->setup.settings->checkpoints.interval;
    if (interval && server->setup.index == 0)
        timer_set(server->save_timer, clock_now() + interval);
}

static void on_save_timer(void *context)
{
    struct ps_server *server = context;
    set_save_timer(server);
    bool is_ending = server->tracker.close_id ||
                     (server->setup.kind != ROLE_EMBEDDED && server->tracker.signalled_at != NEVER);
    if (is_ending || server->skips_retries || atomic_exchange(&server->has_periodic_save, true))
        return;
    struct admin_task *task = admin_task_new(server);
    task->request =
        (struct admin_request){.kind = ADMIN_SAVE, .table = ALL_TABLES, .cause = CAUSE_INTERVAL};
    queue_admin_task(server, task);
}

/* ---- Control connections ---- */

/* Takes over `message`. */
static void send_json(const struct control_peer *peer, json_t *message)
{
    struct arena arena = {0};
    const char *text = json_finish(message, &arena);
    connection_send(peer->connection, (struct frame){text, strlen(text)});
    arena_free(&arena);
}

static void on_reply(void *context, int member, const struct barrier_reply *reply)
{
    send_json(((struct ps_server *)context)->members[member], barrier_reply_to_json(*reply));
}

/* A zombie has ended too, and a pid that is in use again only makes the others wait. */
static bool process_has_ended(int pid)
{
    struct process process;
    return process_read(pid, &process) ? process.state == 'Z' : kill(pid, 0) != 0 && errno == ESRCH;
}

/* A lost connection does not prove that the worker has ended, and a sync step that leaves out a
 * live worker is wrong. */
static bool has_ended(void *context, const struct barrier_request *last)
{
    const struct ps_server *server = context;
    /* Such a launcher reports the workers that have succeeded, and ends the job for any other. */
    if (server->tracker.job_info.watches_workers)
        return false;
    if (!last)
        return !server->has_sync_worker;
    if (last->has_closed)
        return true;
    if (last->pid_namespace && last->pid_namespace == pid_namespace_id())
        return process_has_ended(last->pid);
    return !last->is_sync;
}

static void on_give_up(void *context, int worker)
{
    (void)context;
    log_warning("worker %d has gone without stopping, and no barrier waits for it now", worker);
}

static void advance_barriers(void *context)
{
    struct ps_server *server = context;
    /* The process may end at any moment now, when only some workers would have learned that a step
     * is over. */
    if (server->setup.kind == ROLE_STANDALONE && server->tracker.close_id)
        return;
    timer_set(server->barrier_timer, barrier_set_advance(server->barriers, clock_now()));
}

static void on_job_info(uv_async_t *info_ready)
{
    struct ps_server *server = info_ready->data;
    char *list = atomic_exchange(&server->finished_workers, NULL);
    if (!list)
        return;
    struct arena arena = {0};
    struct strlist finished = strlist_split(&arena, list, ',');
    for (int i = 0, first, last; i < finished.count; i++)
        if (range_parse(finished.items[i], '-', 0, MAX_TRAINERS, &first, &last))
            barrier_set_on_exits(server->barriers, first, last);
    /* For a server whose script has taken the signal for itself, and waits in stop(). */
    if (server->job_is_stopping && server->tracker.signalled_at == NEVER &&
        !barrier_set_has_connected_worker(server->barriers))
        barrier_set_on_exits(server->barriers, 0, MAX_TRAINERS);
    advance_barriers(server);
    arena_free(&arena);
    free(list);
}

/* Frees the peer, and returns its connection. */
static struct connection *detach(struct control_peer *peer)
{
    struct ps_server *server = peer->server;
    struct connection *connection = peer->connection;
    if (peer->member >= 0)
        server->members[peer->member] = NULL;
    LIST_REMOVE(peer, entry);
    free(peer);
    if (server->drain_timer && LIST_EMPTY(&server->peers))
        timer_set(server->drain_timer, clock_now());
    return connection;
}

static void drop_peer(struct control_peer *peer)
{
    struct ps_server *server = peer->server;
    if (peer->member >= 0)
        barrier_set_on_disconnect(server->barriers, peer->member, clock_now());
    connection_close(detach(peer));
    advance_barriers(server);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    (void)reason, (void)their_version;
    drop_peer(context);
}

static void on_barrier_request(struct control_peer *peer, const struct barrier_request *request)
{
    struct ps_server *server = peer->server;
    struct barrier_reply refusal = {.leader = -1};
    int claimed = request->index + (request->is_server ? 0 : server->setup.servers.count);
    if (peer->member >= 0 && peer->member != claimed) {
        drop_peer(peer);
        return;
    }
    int member = barrier_set_on_request(server->barriers, request, clock_now(), &refusal.failure);
    if (member < 0) {
        send_json(peer, barrier_reply_to_json(refusal));
        return;
    }
    /* It has reconnected before we have seen its earlier connection close. */
    if (server->members[member] && server->members[member] != peer)
        connection_close(detach(server->members[member]));
    peer->member = member;
    server->members[member] = peer;
    if (!request->is_server)
        server->has_sync_worker = request->is_sync;
    advance_barriers(server);
}

/* Takes over the task. */
static void on_admin_request(struct control_peer *peer, struct admin_task *task)
{
    struct ps_server *server = peer->server;
    if (task->request.kind == ADMIN_DESCRIBE) {
        send_json(peer,
                  resume_report_to_json(save_tracker_describe(&server->tracker, &task->arena)));
        admin_task_free(task);
        return;
    }
    struct cipher cipher;
    int fd = connection_release(detach(peer), &cipher);
    task->conn = control_conn_adopt(fd, &cipher);
    queue_admin_task(server, task);
}

static void on_frame(void *context, struct frame frame)
{
    struct control_peer *peer = context;
    struct admin_task *task = admin_task_new(peer->server);
    struct barrier_request request;
    json_t *message = json_loadb(frame.data, frame.length, 0, NULL);
    if (peer->member < 0 && admin_request_from_json(message, &task->request, &task->arena)) {
        on_admin_request(peer, task);
    } else {
        if (barrier_request_from_json(message, &request, &task->arena))
            on_barrier_request(peer, &request);
        else
            drop_peer(peer);
        admin_task_free(task);
    }
    json_decref(message);
}

static void accept_control_conn(struct ps_server *server, struct connection *connection)
{
    static const struct connection_handlers handlers = {.received = on_frame, .ended = on_end};
    struct control_peer *peer = xcalloc(1, sizeof *peer);
    *peer = (struct control_peer){.server = server, .connection = connection, .member = -1};
    LIST_INSERT_HEAD(&server->peers, peer, entry);
    connection_redirect(connection, &handlers, peer);
}

/* ---- Statistics for the launcher ---- */

struct stats_sample {
    uint64_t rows, bytes, pulled, pushed, pull_rate, push_rate;
};

static struct stats_sample take_sample(struct ps_server *server)
{
    struct stats_sample sum = {0};
    for (int index = 0; index < server->setup.shards; index++) {
        struct shard *shard = &server->shards[index];
        pthread_mutex_lock(&shard->lock);
        for (int i = 0; i < shard->setup.config->table_count; i++) {
            sum.rows += shard->sparse[i].rows.count;
            sum.bytes += sparse_table_bytes(&shard->sparse[i]) + shard->dense[i].memory.size;
        }
        sum.pulled += shard->pulled_keys;
        sum.pushed += shard->pushed_keys;
        pthread_mutex_unlock(&shard->lock);
    }
    return sum;
}

static void report_sample(struct ps_server *server, const struct stats_sample *sample)
{
    save_tracker_report(&server->tracker,
                        json_pack("{s{sI sI sI sI sI sI}}", "stats", "rows",
                                  (json_int_t)sample->rows, "bytes", (json_int_t)sample->bytes,
                                  "pulled_keys", (json_int_t)sample->pulled, "pushed_keys",
                                  (json_int_t)sample->pushed, "pulled_keys_per_second",
                                  (json_int_t)sample->pull_rate, "pushed_keys_per_second",
                                  (json_int_t)sample->push_rate));
}

/* Rounded up, so that only an idle server has none. */
static uint64_t per_second(uint64_t keys, millis span)
{
    uint64_t divisor = (uint64_t)clock_later(span, 1);
    return (keys * 1000 + divisor - 1) / divisor;
}

/* For the barriers, which must not wait for a worker that has exited. */
static void poll_launcher(struct ps_server *server)
{
    struct arena arena = {0};
    struct launcher_job_info job_info =
        launcher_get_job_info(&server->setup.launcher, &arena, STATS_INTERVAL_MS);
    if (job_info.is_known) {
        char *finished = xstrdup(job_info.finished ? job_info.finished : "");
        server->job_is_stopping = job_info.is_stopping;
        free(atomic_exchange(&server->finished_workers, finished));
        uv_async_send(&server->job_info_ready);
    }
    arena_free(&arena);
}

static void *run_stats_thread(void *context)
{
    struct ps_server *server = context;
    bool polls = server->setup.index == 0 && server->tracker.job_info.watches_workers;
    struct stats_sample last = take_sample(server);
    millis last_at = clock_now();
    report_sample(server, &last);
    while (thread_sleep(&server->stats_thread,
                        polls ? LAUNCHER_POLL_INTERVAL_MS : STATS_INTERVAL_MS)) {
        if (polls)
            poll_launcher(server);
        millis now = clock_now();
        if (now - last_at < STATS_INTERVAL_MS - LAUNCHER_POLL_INTERVAL_MS / 2)
            continue;
        struct stats_sample sample = take_sample(server);
        sample.pull_rate = per_second(sample.pulled - last.pulled, now - last_at);
        sample.push_rate = per_second(sample.pushed - last.pushed, now - last_at);
        if (memcmp(&sample, &last, sizeof last) != 0)
            report_sample(server, &sample);
        last = sample;
        last_at = now;
    }
    return NULL;
}

/* ---- Accepting connections ---- */

static enum loss_policy loss_policy_of(const struct ps_server *server)
{
    if (server->tracker.job_info.watches_workers || server->setup.kind == ROLE_EMBEDDED)
        return LOSS_UNCHECKED;
    return server->setup.settings->checkpoints.interval ? LOSS_WARNS : LOSS_FAILS;
}

static struct wire_welcome make_welcome(const struct ps_server *server,
                                        const struct wire_hello *hello, int fd)
{
    const struct ps_server_setup *setup = &server->setup;
    const struct ps_settings *settings = setup->settings;
    struct wire_welcome welcome = {
        .name = WIRE_NAME,
        .version = WIRE_VERSION,
        .shards = (uint32_t)setup->shards,
        .encrypted =
            hello->encrypted || encryption_applies(settings->encryption, socket_is_local(fd)),
        .index = (uint32_t)setup->index,
        .servers = (uint32_t)setup->servers.count,
        .suite = cipher_choose((uint32_t)hello->suites),
        .can_be_full = settings->memory_limit && !settings->evicts,
        .on_loss = loss_policy_of(server),
        .ancestor_count = server->tracker.ancestor_count,
        .run = server->tracker.run};
    memcpy(welcome.ancestors, server->tracker.ancestors, sizeof welcome.ancestors);
    return welcome;
}

static void send_welcome(struct connection *connection, const struct wire_welcome *welcome)
{
    size_t unused = (MAX_ANCESTORS - welcome->ancestor_count) * sizeof *welcome->ancestors;
    connection_send(connection, (struct frame){(const char *)welcome, sizeof *welcome - unused});
}

static void accept_data_conn(struct ps_server *server, struct connection *connection,
                             const struct wire_hello *hello, struct wire_welcome *welcome)
{
    struct io_thread *io = server->io_threads[hello->shard];
    struct cipher cipher;
    struct data_conn conn;
    struct data_conn_setup setup = {.cipher = &cipher,
                                    .encrypted = welcome->encrypted,
                                    .suite = (enum cipher_suite)welcome->suite};
    if (hello->shm_name && !setup.encrypted && !server->setup.servers.is_tcp_only)
        shm_send(hello->shm_name, SHM_BYTES, &setup.shared);
    welcome->shares_memory = setup.shared.start != NULL;
    save_tracker_set_flag(&server->tracker, &server->tracker.has_had_client);
    if (hello->has_steps) /* whatever mode this server was given */
        save_tracker_set_flag(&server->tracker, &server->tracker.ends_job);
    io_thread_count_client(io, 1);
    send_welcome(connection, welcome);
    setup.fd = connection_release(connection, &cipher);
    if (data_conn_open(&conn, setup))
        io_thread_add_conn(io, hello->client, &conn);
    else
        io_thread_count_client(io, -1);
}

/* A client that cannot be served still gets a welcome, from which it learns what is wrong. One that
 * finds the tables closed gets none, and retries until this server's successor is up. */
static void on_connection(void *context, struct connection *connection, struct frame first)
{
    struct ps_server *server = context;
    struct wire_hello hello;
    bool can_serve = hello_read(&hello, first, (uint32_t)server->setup.shards);
    struct wire_welcome welcome = make_welcome(server, &hello, connection_socket(connection));
    socket_keep_alive(connection_socket(connection));
    if (!can_serve) {
        send_welcome(connection, &welcome);
        connection_close(connection);
    } else if (hello.shard == NO_SHARD) {
        send_welcome(connection, &welcome);
        accept_control_conn(server, connection);
    } else if (server->tracker.close_id) {
        connection_close(connection);
    } else {
        accept_data_conn(server, connection, &hello, &welcome);
    }
}

static void close_loop_handles(void *context)
{
    struct ps_server *server = context;
    listener_close(server->listener);
    for (struct control_peer *peer = LIST_FIRST(&server->peers), *next; peer; peer = next) {
        next = LIST_NEXT(peer, entry);
        connection_close(detach(peer));
    }
    timer_free(server->save_timer);
    timer_free(server->barrier_timer);
    timer_free(server->drain_timer);
    barrier_set_free(server->barriers);
    free(server->members);
    free(server->finished_workers);
    uv_close((uv_handle_t *)&server->job_info_ready, NULL);
}

static void on_stop(void *context)
{
    struct ps_server *server = context;
    io_watcher_free(server->stop_watcher);
    timer_set(server->save_timer, NEVER);
    server->drain_timer = timer_new(&server->loop, close_loop_handles, server);
    timer_set(server->drain_timer, clock_now() + (LIST_EMPTY(&server->peers) ? 0 : server->grace));
}

static void *run_accept_loop(void *context)
{
    struct ps_server *server = context;
    server->stop_watcher =
        io_watcher_new(&server->loop, server->thread.stop_fd, UV_READABLE, on_stop, server);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    return NULL;
}

static bool start_accepting(struct ps_server *server)
{
    if (uv_loop_init(&server->loop) < 0)
        return false;
    int servers = server->setup.servers.count;
    struct barrier_handlers handlers = {
        .reply = on_reply, .has_ended = has_ended, .give_up = on_give_up, .context = server};
    server->barriers = barrier_set_new(servers, handlers);
    server->members = xcalloc((size_t)servers + MAX_TRAINERS, sizeof(struct control_peer *));
    uv_async_init(&server->loop, &server->job_info_ready, on_job_info);
    server->job_info_ready.data = server;
    server->barrier_timer = timer_new(&server->loop, advance_barriers, server);
    server->save_timer = timer_new(&server->loop, on_save_timer, server);
    set_save_timer(server);
    server->listener =
        listener_open((struct listener_config){.loop = &server->loop,
                                               .listener = server->setup.listener,
                                               .token = &server->token,
                                               .max_frame_bytes = MAX_CONTROL_REQUEST_BYTES,
                                               .admit = on_connection,
                                               .context = server});
    if (thread_start(&server->thread, run_accept_loop, server))
        return true;
    close_loop_handles(server);
    uv_run(&server->loop, UV_RUN_DEFAULT);
    uv_loop_close(&server->loop);
    return false;
}

/* ---- Starting and stopping ---- */

static struct table_limit limit_per_table(const struct ps_server_setup *setup)
{
    const struct ps_config *config = &setup->settings->config;
    struct table_limit limit = {.bytes = setup->settings->memory_limit,
                                .evicts = setup->settings->evicts};
    size_t parts = 0;
    for (int i = 0; i < config->table_count; i++)
        parts += config->tables[i].kind == TABLE_DENSE ? 0 : (size_t)setup->shards;
    if (limit.bytes && parts)
        limit.bytes = limit.bytes / parts + 1; /* never 0, which is no limit */
    return limit;
}

static void create_shards(struct ps_server *server)
{
    const struct ps_server_setup *setup = &server->setup;
    size_t shards = (size_t)setup->shards;
    server->records = arena_alloc(&server->arena, shards, sizeof *server->records);
    server->shards = arena_alloc(&server->arena, shards, sizeof *server->shards);
    for (size_t i = 0; i < shards; i++) {
        struct partition partition = {(size_t)setup->index * shards + i,
                                      (size_t)setup->servers.count * shards};
        shard_init(&server->shards[i],
                   (struct shard_setup){.config = &setup->settings->config,
                                        .partition = partition,
                                        .limit = limit_per_table(setup),
                                        .outlives_jobs = setup->kind == ROLE_STANDALONE});
    }
}

static bool fail_no_thread(struct error *error)
{
    return fail(error, ERROR_FAILED, "cannot start the server's threads");
}

static bool start_threads(struct ps_server *server, struct error *error)
{
    for (int i = 0; i < server->setup.shards; i++) {
        server->io_threads[i] =
            io_thread_start(&server->shards[i], &server->tracker, &server->records[i]);
        if (!server->io_threads[i])
            return fail_no_thread(error);
    }
    server->coordinator_queue = work_queue_start();
    server->participant_queue = work_queue_start();
    if (!server->coordinator_queue || !server->participant_queue)
        return fail_no_thread(error);
    return true;
}

static void destroy(struct ps_server *server)
{
    close(server->setup.listener);
    server->is_stopping = true;
    work_queue_stop(server->coordinator_queue);
    work_queue_stop(server->participant_queue);
    for (int i = 0; i < server->setup.shards; i++) {
        if (server->io_threads[i])
            io_thread_stop(server->io_threads[i]);
        shard_free(&server->shards[i]);
        buffer_free(&server->records[i]);
    }
    save_tracker_free(&server->tracker);
    dir_lock_release(&server->coordinator.save_dir_lock, true);
    dir_lock_release(&server->coordinator.checkpoint_dir_lock, false);
    pthread_mutex_destroy(&server->last_save_lock);
    arena_free(&server->arena);
    free(server);
}

struct ps_server *ps_server_new(const struct ps_server_setup *setup, struct error *error)
{
    struct ps_server *server = xcalloc(1, sizeof *server);
    server->setup = *setup;
    server->setup.servers.skips_retries = &server->skips_retries;
    pthread_mutex_init(&server->last_save_lock, NULL);
    token_make(&server->token, setup->servers.token);
    save_tracker_init(&server->tracker, &server->setup, &server->arena);
    create_shards(server);
    server->coordinator = (struct admin_coordinator){
        .setup = &server->setup,
        .paths = &server->paths,
        .tracker = &server->tracker,
        .checkpoint_dir_lock = NO_DIR_LOCK,
        .save_dir_lock = NO_DIR_LOCK,
        .saved_close_ids =
            arena_alloc(&server->arena, (size_t)setup->servers.count, sizeof(uint64_t)),
    };
    server->participant = (struct admin_participant){
        .setup = &server->setup,
        .paths = &server->paths,
        .tracker = &server->tracker,
        .shards = server->shards,
        .io_threads = server->io_threads,
        .is_stopping = &server->is_stopping,
    };
    if (!path_policy_init(&server->paths, &server->arena, setup->settings, error) ||
        !restore_at_startup(&server->participant, &server->coordinator, server->records,
                            &server->arena, error) ||
        !start_threads(server, error)) {
        destroy(server);
        return NULL;
    }
    return server;
}

bool ps_server_open(struct ps_server *server, struct error *error)
{
    if (!start_accepting(server) ||
        (server->tracker.job_info.is_known &&
         !thread_start(&server->stats_thread, run_stats_thread, server)))
        return fail_no_thread(error);
    return true;
}

void ps_server_stop(struct ps_server *server, millis grace)
{
    if (!server)
        return;
    thread_stop(&server->stats_thread);
    if (server->thread.is_running) {
        server->grace = grace;
        thread_stop(&server->thread);
        uv_loop_close(&server->loop);
    }
    destroy(server);
}

void ps_server_close_after_fork(struct ps_server *server)
{
    if (!server)
        return;
    dir_lock_close(&server->coordinator.checkpoint_dir_lock);
    dir_lock_close(&server->coordinator.save_dir_lock);
}

struct save_tracker *ps_server_tracker(struct ps_server *server)
{
    return &server->tracker;
}

/* ---- The last save ---- */

/* Every client is connected to every shard. */
static bool has_clients(const struct ps_server *server)
{
    return io_thread_has_clients(server->io_threads[0]);
}

static bool run_save(struct ps_server *server, struct admin_request request, struct error *error)
{
    static const atomic_bool always = true;
    struct server_list servers = server->setup.servers;
    servers.skips_retries = &always;
    request.kind = ADMIN_SAVE;
    request.table = ALL_TABLES;
    request.requester = server->setup.index;
    return admin_run(&servers, request, server->setup.settings->wait_timeout, error);
}

/* Returns whether any client is still connected. */
static bool await_clients(const struct ps_server *server, millis timeout,
                          const atomic_bool *is_cancelled)
{
    struct long_wait wait = {.since = server->tracker.signalled_at, .timeout = timeout};
    for (; has_clients(server) && !*is_cancelled; poll(NULL, 0, CLIENT_POLL_INTERVAL_MS)) {
        if (wait_timed_out(&wait))
            return true;
        if (wait_should_log(&wait))
            log_info("server %d was told to end, and waits for its workers to end first",
                     server->setup.index);
    }
    return false;
}

void ps_server_await_workers(struct ps_server *server, const atomic_bool *is_cancelled)
{
    struct save_tracker *tracker = &server->tracker;
    struct arena arena = {0};
    if (server->setup.kind != ROLE_IN_JOB)
        return;
    millis grace = tracker->job_info.is_known ? tracker->job_info.grace : DEFAULT_GRACE_MS;
    /* The launcher then sees the last save under way, and waits for it. */
    millis timeout = grace - clock_earlier(SAVE_HEAD_START_MS, grace / 2);
    if (!await_clients(server, clock_earlier(WORKER_EXIT_MS, timeout), is_cancelled))
        return;
    /* A scheduler may kill everything before a worker that keeps running has ended. */
    if (server->setup.index == 0 && timeout > WORKER_EXIT_MS &&
        save_tracker_counts_last_save(tracker))
        run_save(server, (struct admin_request){.cause = CAUSE_STOP}, &(struct error){0});
    if (!server->paths.checkpoints &&
        launcher_get_job_info(&server->setup.launcher, &arena, LAUNCHER_TIMEOUT_MS).is_stopping)
        timeout = NEVER;
    arena_free(&arena);
    await_clients(server, timeout, is_cancelled);
}

void ps_server_reopen_tables(struct ps_server *server)
{
    pthread_mutex_lock(&server->last_save_lock);
    server->tracker.has_last_save = false;
    server->tracker.close_id = 0;
    pthread_mutex_unlock(&server->last_save_lock);
}

/* Only a launcher that runs the workers knows whether they have finished, or were stopped. */
static struct admin_request last_save_request(struct ps_server *server, bool is_unfinished)
{
    struct save_tracker *tracker = &server->tracker;
    struct arena arena = {0};
    struct launcher_job_info now = {0};
    if (tracker->job_info.is_known)
        now = launcher_get_job_info(&server->setup.launcher, &arena, LAUNCHER_TIMEOUT_MS);
    arena_free(&arena);
    bool is_finished = now.is_trained || (tracker->signalled_at == NEVER && !now.is_stopping);
    bool is_job_over = is_finished || now.is_stopping || !has_clients(server) ||
                       (tracker->job_info.is_known && !save_tracker_allows_restart_alone(tracker));
    return (struct admin_request){.cause = is_finished ? CAUSE_FINISH : CAUSE_STOP,
                                  .closes_all = server->setup.kind == ROLE_IN_JOB && is_job_over,
                                  .is_confirmed =
                                      !is_unfinished && !tracker->job_info.watches_workers};
}

bool ps_server_save_last(struct ps_server *server, bool is_unfinished, struct error *error)
{
    struct save_tracker *tracker = &server->tracker;
    pthread_mutex_lock(&server->last_save_lock);
    struct admin_request request = last_save_request(server, is_unfinished);
    if (request.closes_all)
        save_tracker_set_flag(tracker, &tracker->ends_job);
    save_tracker_close_tables(tracker);
    request.close_id = tracker->close_id;
    error_set(error, ERROR_FAILED, "server 0 was lost before it had confirmed the save");
    struct error problem;
    if (!tracker->has_last_save && !run_save(server, request, &problem))
        *error = problem;
    /* The other servers may have stopped before this one. */
    request.is_solo = server->setup.kind == ROLE_STANDALONE && server->setup.servers.count > 1;
    if (!tracker->has_last_save && request.is_solo)
        run_save(server, request, &problem);
    pthread_mutex_unlock(&server->last_save_lock);
    return tracker->has_last_save;
}
