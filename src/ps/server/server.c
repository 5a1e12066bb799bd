#include "ps/server/server.h"

#include "base/log.h"
#include "base/net/ip.h"
#include "base/net/listener.h"
#include "base/thread.h"
#include "base/work_queue.h"
#include "ps/client/admin_client.h"
#include "ps/server/control.h"
#include "ps/server/startup_restore.h"
#include "ps/server/stats.h"
#include "ps/wire/shm.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Workers with no signal handler have exited within this, and one save then has all their
     * pushes. */
    WORKER_EXIT_MS = 1000,
    DEFAULT_GRACE_MS = 30000, /* under a launcher that does not report its own */
    SAVE_HEAD_START_MS = 1000,
    LAUNCHER_TIMEOUT_MS = 2000,
    POLL_INTERVAL_MS = 5,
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
    struct stats_reporter stats;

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
    struct control_service *service;
    struct timer *save_timer;
};

/* ---- Admin requests ---- */

/* Such a save waits for no server that cannot be reached, and nor do the requests before it. */
static bool is_urgent(const struct admin_request *request)
{
    return request->cause == CAUSE_STOP || request->cause == CAUSE_FINISH;
}

static void run_participant(void *context)
{
    struct admin_task *task = context;
    struct ps_server *server = task->context;
    wait_set_cancel_flag(&server->is_stopping);
    admin_participate(&server->participant, &task->request, &task->conn);
    admin_task_free(task);
}

static void run_coordinator(void *context)
{
    struct admin_task *task = context;
    struct ps_server *server = task->context;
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

static void queue_admin_task(void *context, struct admin_task *task)
{
    struct ps_server *server = context;
    task->context = server;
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
    bool is_ending = server->tracker.close_id || (server->setup.kind != SERVER_EMBEDDED &&
                                                  server->tracker.signalled_at != NEVER);
    if (is_ending || server->skips_retries || atomic_exchange(&server->has_periodic_save, true))
        return;
    struct admin_task *task = admin_task_new();
    task->request =
        (struct admin_request){.kind = ADMIN_SAVE, .table = ALL_TABLES, .cause = CAUSE_INTERVAL};
    queue_admin_task(server, task);
}

/* ---- Accepting connections ---- */

static enum loss_policy loss_policy_of(const struct ps_server *server)
{
    if (server->tracker.job_info.watches_workers || server->setup.kind == SERVER_EMBEDDED)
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
    save_tracker_note_client(&server->tracker, hello->has_steps);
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
        control_service_add(server->service, connection);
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
    control_service_close(server->service);
    timer_free(server->save_timer);
}

static void on_stop(void *context)
{
    struct ps_server *server = context;
    io_watcher_free(server->stop_watcher);
    timer_set(server->save_timer, NEVER);
    control_service_drain(server->service, server->grace, close_loop_handles, server);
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
    server->service =
        control_service_open((struct control_service_config){.loop = &server->loop,
                                                             .tracker = &server->tracker,
                                                             .on_admin_task = queue_admin_task,
                                                             .context = server});
    server->save_timer = timer_new(&server->loop, on_save_timer, server);
    set_save_timer(server);
    server->listener =
        listener_open((struct listener_config){.loop = &server->loop,
                                               .listener = server->setup.listener,
                                               .token = &server->token,
                                               .largest_frame = MAX_CONTROL_REQUEST_BYTES,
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
                                        .outlives_jobs = setup->kind == SERVER_STANDALONE});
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
    const struct launcher_job_info *job_info = &server->tracker.job_info;
    if (!start_accepting(server))
        return fail_no_thread(error);
    server->stats = (struct stats_reporter){
        .tracker = &server->tracker,
        .shards = server->shards,
        .on_job_info = server->setup.index == 0 && job_info->watches_workers
                           ? control_service_on_job_info
                           : NULL,
        .context = server->service,
    };
    if (job_info->is_known && !stats_reporter_start(&server->stats))
        return fail_no_thread(error);
    return true;
}

void ps_server_stop(struct ps_server *server, millis grace)
{
    if (!server)
        return;
    thread_stop(&server->stats.thread);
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
    dir_lock_close_after_fork(&server->coordinator.checkpoint_dir_lock);
    dir_lock_close_after_fork(&server->coordinator.save_dir_lock);
}

struct resume_report ps_server_describe(struct ps_server *server, struct arena *arena)
{
    return save_tracker_describe(&server->tracker, arena);
}

/* ---- The last save ---- */

void ps_server_note_signal(struct ps_server *server)
{
    atomic_compare_exchange_strong(&server->tracker.signalled_at, &(millis){NEVER}, clock_now());
}

bool ps_server_has_changed_since_signal(struct ps_server *server)
{
    struct save_tracker *tracker = &server->tracker;
    pthread_mutex_lock(&tracker->lock);
    bool has_changed = tracker->version > tracker->saved_version;
    pthread_mutex_unlock(&tracker->lock);
    return has_changed && tracker->signalled_at != NEVER;
}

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
    for (; has_clients(server) && !*is_cancelled; poll(NULL, 0, POLL_INTERVAL_MS)) {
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
    if (server->setup.kind != SERVER_OF_JOB)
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

void ps_server_close_tables(struct ps_server *server)
{
    save_tracker_close_tables(&server->tracker);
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
                                  .closes_all = server->setup.kind == SERVER_OF_JOB && is_job_over,
                                  .is_confirmed =
                                      !is_unfinished && !tracker->job_info.watches_workers};
}

bool ps_server_save_last(struct ps_server *server, bool is_unfinished, struct error *error)
{
    struct save_tracker *tracker = &server->tracker;
    pthread_mutex_lock(&server->last_save_lock);
    struct admin_request request = last_save_request(server, is_unfinished);
    if (request.closes_all)
        save_tracker_note_end_of_job(tracker);
    ps_server_close_tables(server);
    request.close_id = tracker->close_id;
    error_set(error, ERROR_FAILED, "server 0 was lost before it had confirmed the save");
    struct error problem;
    if (!tracker->has_last_save && !run_save(server, request, &problem))
        *error = problem;
    /* The other servers may have stopped before this one. */
    request.is_solo = server->setup.kind == SERVER_STANDALONE && server->setup.servers.count > 1;
    if (!tracker->has_last_save && request.is_solo)
        run_save(server, request, &problem);
    pthread_mutex_unlock(&server->last_save_lock);
    return tracker->has_last_save;
}

const char *ps_server_unconfirmed_file(struct ps_server *server)
{
    struct save_tracker *tracker = &server->tracker;
    pthread_mutex_lock(&tracker->lock);
    bool is_unconfirmed = tracker->is_unconfirmed;
    pthread_mutex_unlock(&tracker->lock);
    return is_unconfirmed ? tracker->resume_file : NULL;
}
