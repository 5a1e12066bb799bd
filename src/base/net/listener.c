#include "base/net/listener.h"

#include "base/log.h"
#include "base/net/ip.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/resource.h>

enum {
    HANDSHAKE_TIMEOUT = 10000,
    /* Beyond this, or a quarter of the open files, each newcomer pushes the oldest stranger out. */
    MAX_STRANGERS = 4096,
    /* So that those who are in get their turn in a flood. */
    ACCEPTED_AT_ONCE = 64,
    PAUSE_WITHOUT_FILES = 100,
    COMPLAINT_INTERVAL = 10000,
};

struct stranger {
    TAILQ_ENTRY(stranger) neighbours;
    struct listener *gate;
    struct connection *connection;
    struct ip from; /* which the socket no longer tells once it has been reset */
    millis deadline;
};

struct listener {
    struct listener_config setup;
    struct io_watcher *watch; /* NULL during a pause */
    struct timer *timer;
    TAILQ_HEAD(, stranger) strangers;
    int room;
    millis complain_at;
};

static struct connection *forget(struct stranger *stranger)
{
    struct connection *connection = stranger->connection;
    TAILQ_REMOVE(&stranger->gate->strangers, stranger, neighbours);
    stranger->gate->room++;
    free(stranger);
    return connection;
}

static void turn_away_until(struct listener *gate, millis deadline)
{
    for (struct stranger *stranger = TAILQ_FIRST(&gate->strangers), *next; stranger;
         stranger = next) {
        next = TAILQ_NEXT(stranger, neighbours);
        if (stranger->deadline > deadline) {
            timer_set(gate->timer, stranger->deadline);
            return;
        }
        connection_close(forget(stranger));
    }
}

static void on_frame(void *context, struct frame frame)
{
    struct listener_config setup = ((struct stranger *)context)->gate->setup;
    setup.admit(setup.context, forget(context), frame);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    struct stranger *stranger = context;
    struct arena arena = {0};
    const char *objection = session_explain_error(&arena, reason,
                                                  (struct session_peer){.host = stranger->from.text,
                                                                        .is_client = true,
                                                                        .version = their_version});
    if (objection && clock_now() >= stranger->gate->complain_at) {
        stranger->gate->complain_at = clock_now() + COMPLAINT_INTERVAL;
        log_warning("refused a connection from %s: %s", stranger->from.text, objection);
    }
    arena_free(&arena);
    connection_close(forget(stranger));
}

static void take_connection(struct listener *gate, int fd)
{
    static const struct connection_handlers handlers = {NULL, on_frame, on_end};
    struct stranger *stranger = xcalloc(1, sizeof *stranger);
    *stranger = (struct stranger){
        .gate = gate, .from = socket_peer_ip(fd), .deadline = clock_now() + HANDSHAKE_TIMEOUT};
    stranger->connection =
        connection_open(gate->setup.loop, (struct connection_request){fd, true, gate->setup.token,
                                                                      gate->setup.largest_frame,
                                                                      &handlers, stranger});
    TAILQ_INSERT_TAIL(&gate->strangers, stranger, neighbours);
    if (--gate->room < 0)
        connection_close(forget(TAILQ_FIRST(&gate->strangers)));
}

static void on_listener(void *context)
{
    struct listener *gate = context;
    int fd = 0;
    for (int i = 0; i < ACCEPTED_AT_ONCE && fd >= 0; i++)
        if ((fd = accept4(gate->setup.listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK)) >= 0)
            take_connection(gate, fd);
    bool must_pause = fd < 0 && errno != EAGAIN && errno != ECONNABORTED;
    turn_away_until(gate, clock_now());
    if (must_pause) {
        io_watcher_free(gate->watch);
        gate->watch = NULL;
        timer_set(gate->timer, clock_now() + PAUSE_WITHOUT_FILES);
    }
}

static void on_timer(void *context)
{
    struct listener *gate = context;
    turn_away_until(gate, clock_now());
    if (!gate->watch)
        gate->watch =
            io_watcher_new(gate->setup.loop, gate->setup.listener, UV_READABLE, on_listener, gate);
}

struct listener *listener_open(struct listener_config setup)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    struct listener *gate = xcalloc(1, sizeof *gate);
    *gate = (struct listener){.setup = setup, .timer = timer_new(setup.loop, on_timer, gate)};
    gate->room = files.rlim_cur / 4 < MAX_STRANGERS ? (int)(files.rlim_cur / 4) + 1 : MAX_STRANGERS;
    TAILQ_INIT(&gate->strangers);
    on_timer(gate);
    return gate;
}

void listener_close(struct listener *gate)
{
    if (!gate)
        return;
    turn_away_until(gate, NEVER);
    io_watcher_free(gate->watch);
    timer_free(gate->timer);
    free(gate);
}
