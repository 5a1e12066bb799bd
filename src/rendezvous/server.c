#include "rendezvous/server.h"

#include "base/net/connection.h"
#include "base/net/ip.h"
#include "base/say.h"
#include "rendezvous/beacons.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    HANDSHAKE_TIMEOUT = 10000,
    /* Beyond this, or a quarter of the open files, each newcomer pushes the oldest stranger out. */
    MOST_STRANGERS = 4096,
    /* So that members get their turn in a flood. */
    ACCEPTED_AT_ONCE = 64,
    PAUSE_WITHOUT_FILES = 100,
    COMPLAINT_INTERVAL = 10000,
};

struct link {
    TAILQ_ENTRY(link) neighbours;
    struct server *server;
    struct connection *connection; /* NULL for the host's link */
    struct peer *peer;             /* NULL for a stranger, which has not shown the token yet */
    millis deadline;
};

TAILQ_HEAD(links, link);

struct server {
    struct server_setup setup;
    struct coordinator_effects effects;
    struct coordinator *coordinator;
    struct beacons *beacons;
    struct watch *watch;
    struct timer *timer;
    millis listen_again_at;

    struct links members, strangers;
    int stranger_count;
    int most_strangers;
    millis complain_at;

    struct link host;
    struct mailbox *to_host, *from_host;
};

static void settle(struct server *server)
{
    bool over = coordinator_ruling(server->coordinator).outcome != OUTCOME_OPEN;
    millis at = clock_earlier(coordinator_wake_at(server->coordinator), server->listen_again_at);
    if (!TAILQ_EMPTY(&server->strangers))
        at = clock_earlier(at, TAILQ_FIRST(&server->strangers)->deadline);
    timer_set(server->timer, at);
    if (over && TAILQ_EMPTY(&server->members))
        server->setup.finished(server->setup.context);
}

static void close_link(struct link *link)
{
    struct server *server = link->server;
    struct links *list = link->peer ? &server->members : &server->strangers;
    TAILQ_REMOVE(list, link, neighbours);
    server->stranger_count -= !link->peer;
    connection_close(link->connection);
    free(link);
}

static void close_all(struct links *list)
{
    for (struct link *link = TAILQ_FIRST(list), *next; link; link = next) {
        next = TAILQ_NEXT(link, neighbours);
        close_link(link);
    }
}

static void send_on(void *opaque, const struct message *message)
{
    struct link *link = opaque;
    if (link->connection)
        message_send(link->connection, message);
    else
        mailbox_post(link->server->to_host, message);
}

static void hang_up_on(void *opaque)
{
    struct link *link = opaque;
    if (link->connection) {
        close_link(link);
        return;
    }
    link->peer = NULL;
    mailbox_post(link->server->to_host, NULL);
}

static void lose(struct link *link)
{
    struct server *server = link->server;
    if (link->peer)
        coordinator_disconnect(server->coordinator, link->peer, clock_now());
    close_link(link);
    settle(server);
}

static void on_frame(void *context, struct frame frame)
{
    struct link *link = context;
    struct server *server = link->server;
    struct message message;
    if (!message_decode(frame, &message)) {
        lose(link);
        return;
    }
    if (!link->peer) {
        TAILQ_REMOVE(&server->strangers, link, neighbours);
        TAILQ_INSERT_TAIL(&server->members, link, neighbours);
        server->stranger_count--;
        link->peer = coordinator_connect(server->coordinator, link,
                                         socket_own_ip(connection_socket(link->connection)).text,
                                         clock_now());
    }
    coordinator_receive(server->coordinator, link->peer, &message, clock_now());
    settle(server);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    struct link *link = context;
    struct arena arena = {0};
    const char *objection = session_objection(&arena, reason, their_version);
    if (objection && clock_now() >= link->server->complain_at) {
        link->server->complain_at = clock_now() + COMPLAINT_INTERVAL;
        say(SAY_WARNING, "refused a connection from %s: %s",
            socket_peer_ip(connection_socket(link->connection)).text, objection);
    }
    arena_free(&arena);
    lose(link);
}

static void take_connection(struct server *server, int fd)
{
    static const struct connection_handlers handlers = {NULL, on_frame, on_end};
    if (server->stranger_count >= server->most_strangers)
        close_link(TAILQ_FIRST(&server->strangers));
    struct link *link = xcalloc(1, sizeof *link);
    *link = (struct link){.server = server, .deadline = clock_now() + HANDSHAKE_TIMEOUT};
    link->connection =
        connection_open(server->setup.loop,
                        (struct connection_request){fd, true, server->setup.token,
                                                    LARGEST_FRAME_TO_COORDINATOR, &handlers, link});
    TAILQ_INSERT_TAIL(&server->strangers, link, neighbours);
    server->stranger_count++;
}

static void pause_listening(struct server *server, millis until)
{
    watch_free(server->watch);
    server->watch = NULL;
    server->listen_again_at = until;
}

static void on_listener(void *context)
{
    struct server *server = context;
    for (int i = 0; i < ACCEPTED_AT_ONCE; i++) {
        int fd = accept4(server->setup.listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd < 0 && errno != EAGAIN && errno != ECONNABORTED)
            pause_listening(server, clock_now() + PAUSE_WITHOUT_FILES);
        if (fd < 0)
            break;
        take_connection(server, fd);
    }
    settle(server);
}

static void listen_now(struct server *server)
{
    server->listen_again_at = NEVER;
    if (server->setup.listener >= 0)
        server->watch =
            watch_new(server->setup.loop, server->setup.listener, UV_READABLE, on_listener, server);
}

static void on_timer(void *context)
{
    struct server *server = context;
    millis now = clock_now();
    for (struct link *link = TAILQ_FIRST(&server->strangers), *next; link && now >= link->deadline;
         link = next) {
        next = TAILQ_NEXT(link, neighbours);
        close_link(link);
    }
    if (now >= server->listen_again_at)
        listen_now(server);
    coordinator_tick(server->coordinator, now);
    settle(server);
}

static void on_host_message(void *context, const struct message *message)
{
    struct server *server = context;
    struct peer *peer = server->host.peer;
    if (peer && message) {
        coordinator_receive(server->coordinator, peer, message, clock_now());
    } else if (peer) {
        server->host.peer = NULL;
        coordinator_disconnect(server->coordinator, peer, clock_now());
    }
    settle(server);
}

static void on_dead_stray(void *context, const struct stray *stray)
{
    struct server *server = context;
    coordinator_stray_is_dead(server->coordinator, stray->generation, stray->node_rank,
                              clock_now());
    settle(server);
}

static void look_for(void *context, const struct stray *stray)
{
    beacons_watch(((struct server *)context)->beacons, stray);
}

static void record(void *context, const struct history *history)
{
    struct server *server = context;
    server->setup.record(server->setup.context, history);
}

/* Before any node hears of the end, so that none can come back for its next job and find this one.
 */
static void stop_listening(struct server *server)
{
    pause_listening(server, NEVER);
    close_all(&server->strangers);
    if (server->setup.listener >= 0)
        shutdown(server->setup.listener, SHUT_RD);
}

static void report(void *context, const struct message *message)
{
    struct server *server = context;
    if (message->kind == MESSAGE_END)
        stop_listening(server);
    if (server->setup.report)
        server->setup.report(server->setup.context, message);
}

static int most_strangers(void)
{
    struct rlimit files = {0};
    getrlimit(RLIMIT_NOFILE, &files);
    return files.rlim_cur / 4 < MOST_STRANGERS ? (int)(files.rlim_cur / 4) + 1 : MOST_STRANGERS;
}

struct server *server_open(const struct server_setup *setup)
{
    struct server *server = xcalloc(1, sizeof *server);
    *server = (struct server){
        .setup = *setup,
        .effects = {send_on, hang_up_on, look_for, setup->record ? record : NULL, report},
        .beacons = beacons_new(setup->loop, on_dead_stray, server),
        .timer = timer_new(setup->loop, on_timer, server),
        .most_strangers = most_strangers(),
        .host.server = server,
    };
    TAILQ_INIT(&server->members);
    TAILQ_INIT(&server->strangers);
    server->setup.coordinator.effects = &server->effects;
    server->setup.coordinator.context = server;
    server->setup.coordinator.hosted = setup->host != NULL;
    server->coordinator = coordinator_new(&server->setup.coordinator, clock_now());
    if (setup->host) {
        server->to_host = mailbox_new(setup->loop, setup->host, setup->context);
        server->from_host = mailbox_new(setup->loop, on_host_message, server);
        server->host.peer =
            coordinator_connect(server->coordinator, &server->host, "", clock_now());
    }
    listen_now(server);
    settle(server);
    return server;
}

void server_close(struct server *server)
{
    if (!server)
        return;
    watch_free(server->watch);
    timer_free(server->timer);
    close_all(&server->members);
    close_all(&server->strangers);
    mailbox_free(server->to_host);
    mailbox_free(server->from_host);
    beacons_free(server->beacons);
    coordinator_free(server->coordinator);
    free(server);
}

void server_post(struct server *server, const struct message *message)
{
    mailbox_post(server->from_host, message);
}

void server_recorded(struct server *server, int generation)
{
    coordinator_recorded(server->coordinator, generation, clock_now());
    settle(server);
}

struct coordinator *server_coordinator(const struct server *server)
{
    return server->coordinator;
}
