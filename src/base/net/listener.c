#include "base/net/listener.h"

#include "base/log.h"
#include "base/net/ip.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/resource.h>

enum {
    HANDSHAKE_TIMEOUT = 10000,
    /* Beyond this, or a quarter of the open files, a new connection evicts the oldest pending one.
     */
    MAX_PENDING = 4096,
    /* So that a flood does not starve established connections. */
    ACCEPT_BATCH = 64,
    ACCEPT_RETRY_DELAY = 100,
    WARNING_INTERVAL = 10000,
};

struct pending_connection {
    TAILQ_ENTRY(pending_connection) link;
    struct listener *listener;
    struct connection *connection;
    struct ip from; /* getpeername() fails once the socket has been reset */
    millis deadline;
};

struct listener {
    struct listener_config config;
    struct io_watcher *watcher; /* NULL during a pause */
    struct timer *timer;
    TAILQ_HEAD(, pending_connection) pending_list;
    int free_slots;
    millis next_warning_at;
};

static struct connection *remove_pending(struct pending_connection *pending)
{
    struct connection *connection = pending->connection;
    TAILQ_REMOVE(&pending->listener->pending_list, pending, link);
    pending->listener->free_slots++;
    free(pending);
    return connection;
}

static void close_expired(struct listener *listener, millis deadline)
{
    for (struct pending_connection *pending = TAILQ_FIRST(&listener->pending_list), *next; pending;
         pending = next) {
        next = TAILQ_NEXT(pending, link);
        if (pending->deadline > deadline) {
            timer_set(listener->timer, pending->deadline);
            return;
        }
        connection_close(remove_pending(pending));
    }
}

static void on_frame(void *context, struct frame frame)
{
    struct listener_config config = ((struct pending_connection *)context)->listener->config;
    config.admit(config.context, remove_pending(context), frame);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    struct pending_connection *pending = context;
    struct arena arena = {0};
    const char *problem = session_explain_error(&arena, reason,
                                                (struct session_peer){.host = pending->from.text,
                                                                      .is_client = true,
                                                                      .version = their_version});
    if (problem && clock_now() >= pending->listener->next_warning_at) {
        pending->listener->next_warning_at = clock_now() + WARNING_INTERVAL;
        log_warning("refused a connection from %s: %s", pending->from.text, problem);
    }
    arena_free(&arena);
    connection_close(remove_pending(pending));
}

static void add_pending(struct listener *listener, int fd)
{
    static const struct connection_handlers handlers = {.received = on_frame, .ended = on_end};
    struct pending_connection *pending = xcalloc(1, sizeof *pending);
    *pending = (struct pending_connection){.listener = listener,
                                           .from = socket_peer_ip(fd),
                                           .deadline = clock_now() + HANDSHAKE_TIMEOUT};
    pending->connection = connection_open(
        listener->config.loop,
        (struct connection_request){.fd = fd,
                                    .is_server = true,
                                    .token = listener->config.token,
                                    .max_frame_bytes = listener->config.max_frame_bytes,
                                    .handlers = &handlers,
                                    .context = pending});
    TAILQ_INSERT_TAIL(&listener->pending_list, pending, link);
    if (--listener->free_slots < 0)
        connection_close(remove_pending(TAILQ_FIRST(&listener->pending_list)));
}

static void on_readable(void *context)
{
    struct listener *listener = context;
    int fd = 0;
    for (int i = 0; i < ACCEPT_BATCH && fd >= 0; i++)
        if ((fd = accept4(listener->config.listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >=
            0)
            add_pending(listener, fd);
    bool must_pause = fd < 0 && errno != EAGAIN && errno != ECONNABORTED;
    close_expired(listener, clock_now());
    if (must_pause) {
        io_watcher_free(listener->watcher);
        listener->watcher = NULL;
        timer_set(listener->timer, clock_now() + ACCEPT_RETRY_DELAY);
    }
}

static void on_timer(void *context)
{
    struct listener *listener = context;
    close_expired(listener, clock_now());
    if (!listener->watcher)
        listener->watcher = io_watcher_new(listener->config.loop, listener->config.listener,
                                           UV_READABLE, on_readable, listener);
}

struct listener *listener_open(struct listener_config config)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    struct listener *listener = xcalloc(1, sizeof *listener);
    *listener =
        (struct listener){.config = config, .timer = timer_new(config.loop, on_timer, listener)};
    listener->free_slots =
        files.rlim_cur / 4 < MAX_PENDING ? (int)(files.rlim_cur / 4) + 1 : MAX_PENDING;
    TAILQ_INIT(&listener->pending_list);
    on_timer(listener);
    return listener;
}

void listener_close(struct listener *listener)
{
    if (!listener)
        return;
    close_expired(listener, NEVER);
    io_watcher_free(listener->watcher);
    timer_free(listener->timer);
    free(listener);
}
