#include "supervise/watch/control_socket.h"

#include "base/buffer.h"
#include "base/json.h"
#include "base/log.h"
#include "base/net/unix_socket.h"
#include "supervise/watch/progress.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    MAX_CLIENTS = 16,
    READ_BYTES = 16 * 1024,
    MAX_REQUEST_BYTES = MAX_QUERY_BYTES + 1024,
    /* To send a request, and again to read the reply. */
    CLIENT_TIMEOUT = 10000,
    ACCEPT_RETRY_DELAY = 100, /* after running out of descriptors */
};

struct control_socket_client {
    LIST_ENTRY(control_socket_client) link;
    struct control_socket *control;
    int fd;
    struct io_watcher *watcher; /* NULL while the request is being handled */
    struct timer *timer;
    struct buffer bytes; /* the request, and then the reply */
    size_t sent;
    enum control_action action;
};

struct control_socket {
    struct runner *runner;
    uv_loop_t *loop;
    int listener;
    struct io_watcher *watcher;
    struct timer *retry_timer;
    LIST_HEAD(, control_socket_client) clients;
    int count;
};

static void resume_accepting(void *context)
{
    io_watcher_set_events(((struct control_socket *)context)->watcher, UV_READABLE);
}

static void close_client(void *context)
{
    struct control_socket_client *client = context;
    LIST_REMOVE(client, link);
    client->control->count--;
    resume_accepting(client->control);
    io_watcher_free(client->watcher);
    timer_free(client->timer);
    close(client->fd);
    buffer_free(&client->bytes);
    free(client);
}

static void on_writable(void *context)
{
    struct control_socket_client *client = context;
    ssize_t sent = send(client->fd, client->bytes.data + client->sent,
                        client->bytes.length - client->sent, MSG_NOSIGNAL);
    client->sent += sent > 0 ? (size_t)sent : 0;
    if (client->sent == client->bytes.length || (sent < 0 && errno != EAGAIN))
        close_client(client);
}

static void reply(void *context, json_t *result)
{
    struct control_socket_client *client = context;
    struct arena arena = {0};
    buffer_printf(&client->bytes, "%s\n", json_finish(result, &arena));
    arena_free(&arena);
    client->watcher =
        io_watcher_new(client->control->loop, client->fd, UV_WRITABLE, on_writable, client);
    timer_set(client->timer, clock_now() + CLIENT_TIMEOUT);
    on_writable(client);
}

/* If the job cannot be stopped, its owner can still stop this launcher. */
static void on_action_result(void *context, json_t *result)
{
    struct control_socket_client *client = context;
    struct runner *runner = client->control->runner;
    enum control_action action = client->action;
    bool stops_alone = action != CONTROL_RESTART && json_object_get(result, "error");
    if (stops_alone)
        json_object_del(result, "error");
    reply(client, result);
    if (stops_alone)
        runner_stop(runner, SIGTERM);
    if (stops_alone && action == CONTROL_KILL)
        runner_stop(runner, SIGINT); /* a second signal kills */
}

static bool has_enum(const json_t *request, const char *key, int count)
{
    const json_t *value = json_object_get(request, key);
    return json_is_integer(value) && json_integer_value(value) >= 0 &&
           json_integer_value(value) < count;
}

static void handle_request(struct control_socket_client *client, const json_t *request)
{
    struct runner *runner = client->control->runner;
    if (json_object_get(request, "heartbeat")) {
        attempt_note_heartbeat(&runner->attempt);
        watchdog_note_heartbeats(&runner->watchdog);
        setback_watch_note_heartbeats(&runner->setbacks);
        close_client(client);
    } else if (json_object_get(request, "section")) {
        if (runner->attempt.started > 0)
            watchdog_note_section(&runner->watchdog, progress_shortest_timeout(&runner->attempt));
        close_client(client);
    } else if (json_object_get(request, "state")) {
        state_service_connect(runner->states, client->fd);
        close_client(client);
    } else if (json_object_get(request, "tables")) {
        reply(client,
              server_monitor_handle_request(&runner->servers, json_object_get(request, "tables")));
    } else if (has_enum(request, "action", CONTROL_ACTION_COUNT)) {
        client->action = (enum control_action)json_get_int(request, "action");
        query_client_send_action(runner->query_client, client->action, on_action_result, client);
    } else if (has_enum(request, "query", QUERY_KIND_COUNT)) {
        query_client_send(runner->query_client, (enum query_kind)json_get_int(request, "query"),
                          json_object_get(request, "params"),
                          json_is_true(json_object_get(request, "local_only")), reply, client);
    } else {
        reply(client, json_pack("{ss}", "error",
                                "the job's launcher, Longboat " LONGBOAT_VERSION
                                ", does not know that request"));
    }
}

static void on_readable(void *context)
{
    struct control_socket_client *client = context;
    char bytes[READ_BYTES];
    ssize_t length = recv(client->fd, bytes, sizeof bytes, 0);
    if (length < 0 && errno == EAGAIN)
        return;
    if (length <= 0 || client->bytes.length > MAX_REQUEST_BYTES) {
        close_client(client);
        return;
    }
    buffer_append(&client->bytes, bytes, (size_t)length);
    if (bytes[length - 1] != '\n')
        return;
    json_t *request = json_loadb(client->bytes.data, client->bytes.length, 0, NULL);
    buffer_free(&client->bytes);
    io_watcher_free(client->watcher);
    client->watcher = NULL;
    timer_set(client->timer, NEVER);
    handle_request(client, request);
    json_decref(request);
}

static void on_connection(void *context)
{
    struct control_socket *control = context;
    int fd = unix_socket_accept(control->listener);
    if (fd < 0 && errno != EAGAIN) {
        io_watcher_set_events(control->watcher, 0);
        timer_set(control->retry_timer, clock_now() + ACCEPT_RETRY_DELAY);
    }
    if (fd < 0)
        return;
    struct control_socket_client *client = xcalloc(1, sizeof *client);
    *client = (struct control_socket_client){
        .control = control,
        .fd = fd,
        .watcher = io_watcher_new(control->loop, fd, UV_READABLE, on_readable, client),
        .timer = timer_new(control->loop, close_client, client)};
    timer_set(client->timer, clock_now() + CLIENT_TIMEOUT);
    LIST_INSERT_HEAD(&control->clients, client, link);
    if (++control->count == MAX_CLIENTS)
        io_watcher_set_events(control->watcher, 0);
}

struct control_socket *control_socket_open(struct runner *runner,
                                           const struct supervisor_state *supervisor)
{
    if (!supervisor->dirs->has_temp)
        return NULL;
    int listener = unix_socket_listen(supervisor->spec->temp_dir);
    if (listener < 0) {
        log_warning(
            "cannot make a socket in %s (%s), so 'longboat status' cannot reach this job; set "
            "TMPDIR to a local directory",
            supervisor->spec->temp_dir, strerror(errno));
        return NULL;
    }
    struct control_socket *control = xcalloc(1, sizeof *control);
    *control = (struct control_socket){
        .runner = runner,
        .loop = supervisor->loop,
        .listener = listener,
        .watcher = io_watcher_new(supervisor->loop, listener, UV_READABLE, on_connection, control),
        .retry_timer = timer_new(supervisor->loop, resume_accepting, control)};
    return control;
}

void control_socket_close(struct control_socket *control)
{
    if (!control)
        return;
    for (struct control_socket_client *client = LIST_FIRST(&control->clients), *next; client;
         client = next) {
        next = LIST_NEXT(client, link);
        close_client(client);
    }
    io_watcher_free(control->watcher);
    timer_free(control->retry_timer);
    close(control->listener);
    free(control);
}
