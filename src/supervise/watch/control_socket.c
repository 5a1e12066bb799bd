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
    MAX_CALLERS = 16,
    READ_SIZE = 16 * 1024,
    MAX_REQUEST = MAX_QUERY_BYTES + 1024,
    /* To send a request, and to take the reply. */
    CALLER_TIME = 10000,
    PAUSE_WITHOUT_FILES = 100,
};

struct caller {
    LIST_ENTRY(caller) neighbours;
    struct control_socket *control;
    int fd;
    struct io_watcher *watch; /* NULL while the job is being asked */
    struct timer *timer;
    struct buffer bytes; /* the request, and then the reply */
    size_t sent;
    enum control_action order;
};

struct control_socket {
    struct runner *runner;
    uv_loop_t *loop;
    int listener;
    struct io_watcher *watch;
    struct timer *pause;
    LIST_HEAD(, caller) callers;
    int count;
};

static void listen_again(void *context)
{
    io_watcher_set_events(((struct control_socket *)context)->watch, UV_READABLE);
}

static void hang_up(void *context)
{
    struct caller *caller = context;
    LIST_REMOVE(caller, neighbours);
    caller->control->count--;
    listen_again(caller->control);
    io_watcher_free(caller->watch);
    timer_free(caller->timer);
    close(caller->fd);
    buffer_free(&caller->bytes);
    free(caller);
}

static void on_writable(void *context)
{
    struct caller *caller = context;
    ssize_t sent = send(caller->fd, caller->bytes.data + caller->sent,
                        caller->bytes.length - caller->sent, MSG_NOSIGNAL);
    caller->sent += sent > 0 ? (size_t)sent : 0;
    if (caller->sent == caller->bytes.length || (sent < 0 && errno != EAGAIN))
        hang_up(caller);
}

static void reply(void *context, json_t *result)
{
    struct caller *caller = context;
    struct arena arena = {0};
    buffer_printf(&caller->bytes, "%s\n", json_finish(result, &arena));
    arena_free(&arena);
    caller->watch =
        io_watcher_new(caller->control->loop, caller->fd, UV_WRITABLE, on_writable, caller);
    timer_set(caller->timer, clock_now() + CALLER_TIME);
    on_writable(caller);
}

/* If the job cannot be stopped, its owner can still stop this launcher. */
static void on_order_taken(void *context, json_t *result)
{
    struct caller *caller = context;
    struct runner *runner = caller->control->runner;
    enum control_action order = caller->order;
    bool stops_alone = order != CONTROL_RESTART && json_object_del(result, "error") == 0;
    reply(caller, result);
    if (stops_alone)
        runner_stop(runner, SIGTERM);
    if (stops_alone && order == CONTROL_KILL)
        runner_stop(runner, SIGINT);
}

static void take_order(struct caller *caller, enum control_action order)
{
    caller->order = order;
    if (!query_client_send_action(caller->control->runner->query_client, order, on_order_taken,
                                  caller))
        on_order_taken(caller,
                       json_pack("{ss}", "error", "the job is waiting for its coordinator"));
}

static bool has_choice(const json_t *request, const char *key, int count)
{
    const json_t *value = json_object_get(request, key);
    return json_is_integer(value) && json_integer_value(value) >= 0 &&
           json_integer_value(value) < count;
}

static void take_request(struct caller *caller, const json_t *request)
{
    struct runner *runner = caller->control->runner;
    if (json_object_get(request, "heartbeat")) {
        attempt_note_heartbeat(&runner->attempt);
        watchdog_note_heartbeats(&runner->watchdog);
        hang_up(caller);
    } else if (json_object_get(request, "section")) {
        if (runner->attempt.started > 0)
            watchdog_note_section(&runner->watchdog, progress_shortest_timeout(&runner->attempt));
        hang_up(caller);
    } else if (json_object_get(request, "tables")) {
        reply(caller,
              server_monitor_handle_request(&runner->servers, json_object_get(request, "tables")));
    } else if (has_choice(request, "order", CONTROL_ACTION_COUNT)) {
        take_order(caller, (enum control_action)json_get_int(request, "order"));
    } else if (has_choice(request, "topic", QUERY_KIND_COUNT)) {
        query_client_send(runner->query_client, (enum query_kind)json_get_int(request, "topic"),
                          json_object_get(request, "question"),
                          json_is_true(json_object_get(request, "alone")), reply, caller);
    } else {
        reply(caller, json_pack("{ss}", "error",
                                "the job's launcher, Longboat " LONGBOAT_VERSION
                                ", does not know that request"));
    }
}

static void on_readable(void *context)
{
    struct caller *caller = context;
    char bytes[READ_SIZE];
    ssize_t length = recv(caller->fd, bytes, sizeof bytes, 0);
    if (length < 0 && errno == EAGAIN)
        return;
    if (length <= 0 || caller->bytes.length > MAX_REQUEST) {
        hang_up(caller);
        return;
    }
    buffer_append(&caller->bytes, bytes, (size_t)length);
    if (bytes[length - 1] != '\n')
        return;
    json_t *request = json_loadb(caller->bytes.data, caller->bytes.length, 0, NULL);
    buffer_free(&caller->bytes);
    io_watcher_free(caller->watch);
    caller->watch = NULL;
    timer_set(caller->timer, NEVER);
    take_request(caller, request);
    json_decref(request);
}

static void on_call(void *context)
{
    struct control_socket *control = context;
    int fd = unix_socket_accept(control->listener);
    if (fd < 0 && errno != EAGAIN) {
        io_watcher_set_events(control->watch, 0);
        timer_set(control->pause, clock_now() + PAUSE_WITHOUT_FILES);
    }
    if (fd < 0)
        return;
    struct caller *caller = xcalloc(1, sizeof *caller);
    *caller = (struct caller){
        .control = control,
        .fd = fd,
        .watch = io_watcher_new(control->loop, fd, UV_READABLE, on_readable, caller),
        .timer = timer_new(control->loop, hang_up, caller)};
    timer_set(caller->timer, clock_now() + CALLER_TIME);
    LIST_INSERT_HEAD(&control->callers, caller, neighbours);
    if (++control->count == MAX_CALLERS)
        io_watcher_set_events(control->watch, 0);
}

struct control_socket *control_socket_open(struct runner *runner,
                                           const struct supervisor_state *context)
{
    if (!context->dirs->has_temp)
        return NULL;
    int listener = unix_socket_listen(context->spec->temp_dir);
    if (listener < 0) {
        log_warning(
            "cannot make a socket in %s (%s), so 'longboat status' cannot reach this job; set "
            "TMPDIR to a local directory",
            context->spec->temp_dir, strerror(errno));
        return NULL;
    }
    struct control_socket *control = xcalloc(1, sizeof *control);
    *control = (struct control_socket){
        runner, context->loop, listener,
        io_watcher_new(context->loop, listener, UV_READABLE, on_call, control),
        timer_new(context->loop, listen_again, control)};
    return control;
}

void control_socket_close(struct control_socket *control)
{
    if (!control)
        return;
    for (struct caller *caller = LIST_FIRST(&control->callers), *next; caller; caller = next) {
        next = LIST_NEXT(caller, neighbours);
        hang_up(caller);
    }
    io_watcher_free(control->watch);
    timer_free(control->pause);
    close(control->listener);
    free(control);
}
