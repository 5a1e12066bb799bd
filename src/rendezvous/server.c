#include "rendezvous/server.h"

#include "base/net/ip.h"
#include "base/net/listener.h"

#include <stdlib.h>
#include <sys/queue.h>

struct link {
    LIST_ENTRY(link) neighbours;
    struct server *server;
    struct connection *connection; /* NULL for the host's link */
    struct peer *peer;
};

struct server {
    struct server_setup setup;
    struct coordinator_effects effects;
    struct coordinator *coordinator;
    struct beacons *beacons;
    struct listener *gate;
    struct timer *timer;
    int recording; /* the generation */
    LIST_HEAD(, link) members;

    struct link host;
    struct mailbox *to_host, *from_host;
};

static void settle(struct server *server)
{
    bool over = coordinator_decision(server->coordinator).outcome != OUTCOME_OPEN;
    timer_set(server->timer, coordinator_wake_at(server->coordinator));
    if (over && LIST_EMPTY(&server->members))
        server->setup.finished(server->setup.context);
}

static void close_link(struct link *link)
{
    LIST_REMOVE(link, neighbours);
    connection_close(link->connection);
    free(link);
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
    coordinator_disconnect(server->coordinator, link->peer, clock_now());
    close_link(link);
    settle(server);
}

static void on_frame(void *context, struct frame frame)
{
    struct link *link = context;
    struct server *server = link->server;
    struct message message;
    struct arena arena = {0};
    if (message_decode(frame, &arena, &message)) {
        coordinator_receive(server->coordinator, link->peer, &message, clock_now());
        settle(server);
    } else {
        lose(link);
    }
    arena_free(&arena);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    (void)reason, (void)their_version;
    lose(context);
}

static void admit(void *context, struct connection *connection, struct frame first)
{
    static const struct connection_handlers handlers = {NULL, on_frame, on_end};
    struct server *server = context;
    struct link *link = xcalloc(1, sizeof *link);
    *link = (struct link){.server = server, .connection = connection};
    LIST_INSERT_HEAD(&server->members, link, neighbours);
    link->peer = coordinator_connect(
        server->coordinator, link, socket_own_ip(connection_socket(connection)).text, clock_now());
    connection_redirect(connection, &handlers, link);
    on_frame(link, first);
}

static void on_timer(void *context)
{
    struct server *server = context;
    coordinator_tick(server->coordinator, clock_now());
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

static void on_dead_node(void *context, int64_t identity)
{
    struct server *server = context;
    coordinator_node_is_dead(server->coordinator, identity, clock_now());
    settle(server);
}

static void look_for(void *context, const struct beacon *beacon, millis until)
{
    beacons_watch(((struct server *)context)->beacons, beacon, until);
}

static void on_holders_read(void *context, const struct lease_holders *holders)
{
    struct server *server = context;
    coordinator_take_holders(server->coordinator, holders, clock_now());
    settle(server);
}

static void on_holders_written(void *context)
{
    struct server *server = context;
    server_recorded(server, server->recording);
}

static void record(void *context, const struct last_generation *history,
                   const struct lease_holders *holders)
{
    struct server *server = context;
    server->recording = history->generation;
    if (server->setup.holder_file)
        holder_file_write(server->setup.holder_file, holders);
    else
        server->setup.record(server->setup.context, history);
}

/* Before any node hears of the end, so that none can come back for its next job and find this one.
 */
static void stop_listening(struct server *server)
{
    listener_close(server->gate);
    server->gate = NULL;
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

struct server *server_open(const struct server_setup *setup)
{
    struct server *server = xcalloc(1, sizeof *server);
    *server = (struct server){
        .setup = *setup,
        .effects = {send_on, hang_up_on, look_for,
                    setup->record || setup->holder_file ? record : NULL, report},
        .beacons = beacons_new(setup->loop, on_dead_node, server),
        .timer = timer_new(setup->loop, on_timer, server),
        .host.server = server,
    };

    server->setup.coordinator.effects = &server->effects;
    server->setup.coordinator.context = server;
    server->setup.coordinator.hosted = setup->host != NULL;
    server->setup.coordinator.has_token = setup->token->given;
    server->setup.coordinator.awaits_holders = setup->holder_file != NULL;
    server->coordinator = coordinator_new(&server->setup.coordinator, clock_now());
    if (setup->holder_file)
        holder_file_attach(setup->holder_file, on_holders_read, on_holders_written, server);
    if (setup->host) {
        server->to_host = mailbox_new(setup->loop, setup->host, setup->context);
        server->from_host = mailbox_new(setup->loop, on_host_message, server);
        server->host.peer =
            coordinator_connect(server->coordinator, &server->host, "", clock_now());
    }
    if (setup->listener >= 0)
        server->gate = listener_open((struct listener_config){
            setup->loop, setup->listener, setup->token, MAX_FRAME_TO_COORDINATOR, admit, server});
    settle(server);
    return server;
}

void server_close(struct server *server)
{
    if (!server)
        return;
    listener_close(server->gate);
    timer_free(server->timer);
    for (struct link *link = LIST_FIRST(&server->members), *next; link; link = next) {
        next = LIST_NEXT(link, neighbours);
        close_link(link);
    }
    mailbox_free(server->to_host);
    mailbox_free(server->from_host);
    beacons_free(server->beacons);
    if (server->setup.holder_file)
        holder_file_detach(server->setup.holder_file, coordinator_is_idle(server->coordinator),
                           coordinator_decision(server->coordinator).outcome != OUTCOME_OPEN);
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
