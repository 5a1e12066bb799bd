#include "ps/server/control.h"

#include "base/files.h"
#include "base/log.h"
#include "base/range.h"
#include "base/strlist.h"
#include "ps/client/barrier_client.h"
#include "ps/server/barrier.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

struct control_peer {
    LIST_ENTRY(control_peer) entry;
    struct control_service *service;
    struct connection *connection;
    int member; /* its number in the barriers, or -1 */
};

struct control_service {
    struct control_service_config config;
    struct barrier_set *barriers;
    LIST_HEAD(, control_peer) peers;
    struct control_peer **members; /* by member number */
    struct timer *barrier_timer, *drain_timer;
    bool has_sync_worker;

    /* The launcher's latest job info, on its way from the stats thread. */
    uv_async_t info_ready;
    pthread_mutex_t info_lock;
    char *finished;
    bool is_stopping;
};

struct admin_task *admin_task_new(void)
{
    struct admin_task *task = xcalloc(1, sizeof *task);
    task->conn = NO_CONTROL_CONN;
    return task;
}

void admin_task_free(struct admin_task *task)
{
    control_conn_close(&task->conn);
    arena_free(&task->arena);
    free(task);
}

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
    send_json(((struct control_service *)context)->members[member], barrier_reply_to_json(*reply));
}

/* A zombie has ended too, and a pid that is in use again only makes the others wait. */
static bool process_has_ended(int pid)
{
    struct arena arena = {0};
    const char *stat = file_read(&arena, arena_printf(&arena, "/proc/%d/stat", pid), BUFSIZ);
    const char *name_end = stat ? strrchr(stat, ')') : NULL;
    bool has_ended =
        name_end ? name_end[1] && name_end[2] == 'Z' : kill(pid, 0) != 0 && errno == ESRCH;
    arena_free(&arena);
    return has_ended;
}

/* A lost connection does not prove that the worker has ended, and a sync step that leaves out a
 * live worker is wrong. */
static bool has_ended(void *context, const struct barrier_request *last)
{
    const struct control_service *service = context;
    /* Such a launcher reports the workers that have succeeded, and ends the job for any other. */
    if (service->config.tracker->job_info.watches_workers)
        return false;
    if (!last)
        return !service->has_sync_worker;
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
    struct control_service *service = context;
    /* The process may end at any moment now, when only some workers would have learned that a step
     * is over. */
    if (service->config.tracker->setup->kind == SERVER_STANDALONE &&
        service->config.tracker->close_id)
        return;
    timer_set(service->barrier_timer, barrier_set_advance(service->barriers, clock_now()));
}

void control_service_on_job_info(void *context, const struct launcher_job_info *job_info)
{
    struct control_service *service = context;
    pthread_mutex_lock(&service->info_lock);
    free(service->finished);
    service->finished = xstrdup(job_info->finished ? job_info->finished : "");
    service->is_stopping = job_info->is_stopping;
    pthread_mutex_unlock(&service->info_lock);
    uv_async_send(&service->info_ready);
}

static void on_job_info(uv_async_t *info_ready)
{
    struct control_service *service = info_ready->data;
    struct arena arena = {0};
    pthread_mutex_lock(&service->info_lock);
    struct strlist finished = strlist_split(&arena, service->finished, ',');
    bool is_stopping = service->is_stopping;
    pthread_mutex_unlock(&service->info_lock);
    for (int i = 0, first, last; i < finished.count; i++)
        if (range_parse(finished.items[i], '-', 0, MAX_TRAINERS, &first, &last))
            barrier_set_on_exits(service->barriers, first, last);
    /* For a server whose script has taken the signal for itself, and waits in stop(). */
    if (is_stopping && service->config.tracker->signalled_at == NEVER &&
        !barrier_set_has_connected_worker(service->barriers))
        barrier_set_on_exits(service->barriers, 0, MAX_TRAINERS);
    advance_barriers(service);
    arena_free(&arena);
}

/* Frees the peer, and returns its connection. */
static struct connection *detach(struct control_peer *peer)
{
    struct control_service *service = peer->service;
    struct connection *connection = peer->connection;
    if (peer->member >= 0)
        service->members[peer->member] = NULL;
    LIST_REMOVE(peer, entry);
    free(peer);
    if (service->drain_timer && LIST_EMPTY(&service->peers))
        timer_set(service->drain_timer, clock_now());
    return connection;
}

static void drop_peer(struct control_peer *peer)
{
    struct control_service *service = peer->service;
    if (peer->member >= 0)
        barrier_set_on_disconnect(service->barriers, peer->member, clock_now());
    connection_close(detach(peer));
    advance_barriers(service);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    (void)reason, (void)their_version;
    drop_peer(context);
}

static void on_barrier_request(struct control_peer *peer, const struct barrier_request *request)
{
    struct control_service *service = peer->service;
    struct barrier_reply refusal = {.leader = -1};
    int claimed =
        request->index + (request->is_server ? 0 : service->config.tracker->setup->servers.count);
    if (peer->member >= 0 && peer->member != claimed) {
        drop_peer(peer);
        return;
    }
    int member = barrier_set_on_request(service->barriers, request, clock_now(), &refusal.failure);
    if (member < 0) {
        send_json(peer, barrier_reply_to_json(refusal));
        return;
    }
    /* It has reconnected before we have seen its earlier connection close. */
    if (service->members[member] && service->members[member] != peer)
        connection_close(detach(service->members[member]));
    peer->member = member;
    service->members[member] = peer;
    if (!request->is_server)
        service->has_sync_worker = request->is_sync;
    advance_barriers(service);
}

/* Takes over the task. */
static void on_admin_request(struct control_peer *peer, struct admin_task *task)
{
    const struct control_service_config *config = &peer->service->config;
    if (task->request.kind == ADMIN_DESCRIBE) {
        send_json(peer,
                  resume_report_to_json(save_tracker_describe(config->tracker, &task->arena)));
        admin_task_free(task);
        return;
    }
    struct cipher cipher;
    int fd = connection_release(detach(peer), &cipher);
    task->conn = control_conn_adopt(fd, &cipher);
    config->on_admin_task(config->context, task);
}

static void on_frame(void *context, struct frame frame)
{
    struct control_peer *peer = context;
    struct admin_task *task = admin_task_new();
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

void control_service_add(struct control_service *service, struct connection *connection)
{
    static const struct connection_handlers handlers = {NULL, on_frame, on_end};
    struct control_peer *peer = xcalloc(1, sizeof *peer);
    *peer = (struct control_peer){.service = service, .connection = connection, .member = -1};
    LIST_INSERT_HEAD(&service->peers, peer, entry);
    connection_redirect(connection, &handlers, peer);
}

struct control_service *control_service_open(struct control_service_config config)
{
    int servers = config.tracker->setup->servers.count;
    struct control_service *service = xcalloc(1, sizeof *service);
    service->config = config;
    service->barriers = barrier_set_new(servers, (struct barrier_handlers){.reply = on_reply,
                                                                           .has_ended = has_ended,
                                                                           .give_up = on_give_up,
                                                                           .context = service});
    pthread_mutex_init(&service->info_lock, NULL);
    uv_async_init(config.loop, &service->info_ready, on_job_info);
    service->info_ready.data = service;
    service->members = xcalloc((size_t)servers + MAX_TRAINERS, sizeof(struct control_peer *));
    service->barrier_timer = timer_new(config.loop, advance_barriers, service);
    return service;
}

void control_service_drain(struct control_service *service, millis grace, loop_callback *done,
                           void *context)
{
    service->drain_timer = timer_new(service->config.loop, done, context);
    timer_set(service->drain_timer, clock_now() + (LIST_EMPTY(&service->peers) ? 0 : grace));
}

static void free_service(uv_handle_t *info_ready)
{
    struct control_service *service = info_ready->data;
    pthread_mutex_destroy(&service->info_lock);
    free(service->finished);
    free(service);
}

void control_service_close(struct control_service *service)
{
    for (struct control_peer *peer = LIST_FIRST(&service->peers), *next; peer; peer = next) {
        next = LIST_NEXT(peer, entry);
        connection_close(detach(peer));
    }
    timer_free(service->barrier_timer);
    timer_free(service->drain_timer);
    barrier_set_free(service->barriers);
    free(service->members);
    uv_close((uv_handle_t *)&service->info_ready, free_service);
}
