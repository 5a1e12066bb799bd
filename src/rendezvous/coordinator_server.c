#include "rendezvous/coordinator_server.h"

#include "base/net/ip.h"
#include "base/net/listener.h"
#include "rendezvous/liveness_probe.h"

#include <stdlib.h>
#include <sys/queue.h>

struct peer_link {
    LIST_ENTRY(peer_link) in_server;
    struct coordinator_server *server;
    struct connection *connection; /* NULL for the host's link */
    struct peer *peer;
};

struct coordinator_server {
    struct coordinator_server_setup setup;
    struct coordinator_effects effects;
    struct coordinator *coordinator;
    struct liveness_prober *prober;
    struct listener *listener;
    struct timer *timer;
    int recording; /* the generation */
    LIST_HEAD(, peer_link) links;

    struct peer_link host;
    struct message_queue *to_host, *from_host;
};

static bool is_over(const struct coordinator_server *server)
{
    return coordinator_decision(server->coordinator).outcome != OUTCOME_OPEN;
}

/* Follows each call to the coordinator. It may close the server. */
static void after_input(struct coordinator_server *server)
{
    timer_set(server->timer, coordinator_wake_at(server->coordinator));
    if (is_over(server) && LIST_EMPTY(&server->links))
        server->setup.on_finished(server->setup.context);
}

static void close_link(struct peer_link *link)
{
    LIST_REMOVE(link, in_server);
    connection_close(link->connection);
    free(link);
}

/* The coordinator's effects */

static void send_to_peer(void *opaque, const struct message *message)
{
    struct peer_link *link = opaque;
    if (link->connection)
        message_send(link->connection, message);
    else
        message_queue_send(link->server->to_host, message);
}

static void disconnect_peer(void *opaque)
{
    struct peer_link *link = opaque;
    if (link->connection) {
        close_link(link);
        return;
    }
    link->peer = NULL;
    message_queue_send(link->server->to_host, NULL);
}

static void probe(void *context, const struct liveness_address *launcher, millis until)
{
    struct coordinator_server *server = context;
    liveness_probe(server->prober, launcher, until);
}

static void record(void *context, const struct last_generation *generation,
                   const struct lease_holders *holders)
{
    struct coordinator_server *server = context;
    server->recording = generation->generation;
    if (server->setup.holder_file)
        holder_file_write(server->setup.holder_file, holders);
    else
        server->setup.record(server->setup.context, generation);
}

static void report(void *context, const struct message *message)
{
    struct coordinator_server *server = context;
    /* Before any node learns of the end, so that none can come for its next job and find this one.
     */
    if (message->kind == MESSAGE_END && server->setup.listener >= 0) {
        listener_close(server->listener);
        server->listener = NULL;
        shutdown(server->setup.listener, SHUT_RD);
    }
    if (server->setup.report)
        server->setup.report(server->setup.context, message);
}

/* Its inputs */

static void lose_link(struct peer_link *link)
{
    struct coordinator_server *server = link->server;
    coordinator_disconnect(server->coordinator, link->peer, clock_now());
    close_link(link);
    after_input(server);
}

static void on_frame(void *context, struct frame frame)
{
    struct peer_link *link = context;
    struct coordinator_server *server = link->server;
    struct arena arena = {0};
    struct message message;
    if (message_decode(frame, &arena, &message)) {
        coordinator_receive(server->coordinator, link->peer, &message, clock_now());
        after_input(server);
    } else {
        lose_link(link);
    }
    arena_free(&arena);
}

static void on_connection_ended(void *context, enum session_step reason, int their_version)
{
    (void)reason;
    (void)their_version;
    lose_link(context);
}

static void on_accepted(void *context, struct connection *connection, struct frame first)
{
    static const struct connection_handlers handlers = {.received = on_frame,
                                                        .ended = on_connection_ended};
    struct coordinator_server *server = context;
    struct peer_link *link = xcalloc(1, sizeof *link);
    *link = (struct peer_link){.server = server, .connection = connection};
    LIST_INSERT_HEAD(&server->links, link, in_server);
    link->peer = coordinator_connect(
        server->coordinator, link, socket_own_ip(connection_socket(connection)).text, clock_now());
    connection_redirect(connection, &handlers, link);
    on_frame(link, first);
}

static void on_message_from_host(void *context, const struct message *message)
{
    struct coordinator_server *server = context;
    struct peer *peer = server->host.peer;
    if (peer && message) {
        coordinator_receive(server->coordinator, peer, message, clock_now());
    } else if (peer) {
        server->host.peer = NULL;
        coordinator_disconnect(server->coordinator, peer, clock_now());
    }
    after_input(server);
}

static void on_timer(void *context)
{
    struct coordinator_server *server = context;
    coordinator_tick(server->coordinator, clock_now());
    after_input(server);
}

static void on_dead_node(void *context, int64_t identity)
{
    struct coordinator_server *server = context;
    coordinator_node_is_dead(server->coordinator, identity, clock_now());
    after_input(server);
}

static void on_holders_read(void *context, const struct lease_holders *holders)
{
    struct coordinator_server *server = context;
    coordinator_set_holders(server->coordinator, holders, clock_now());
    after_input(server);
}

void coordinator_server_recorded(struct coordinator_server *server, int generation)
{
    coordinator_recorded(server->coordinator, generation, clock_now());
    after_input(server);
}

static void on_holders_written(void *context)
{
    struct coordinator_server *server = context;
    coordinator_server_recorded(server, server->recording);
}

struct coordinator_server *coordinator_server_open(const struct coordinator_server_setup *setup)
{
    struct coordinator_server *server = xcalloc(1, sizeof *server);
    *server = (struct coordinator_server){
        .setup = *setup,
        .effects = {.send = send_to_peer,
                    .disconnect = disconnect_peer,
                    .probe = probe,
                    .record = setup->record || setup->holder_file ? record : NULL,
                    .report = report},
        .prober = liveness_prober_new(setup->loop, on_dead_node, server),
        .timer = timer_new(setup->loop, on_timer, server),
        .host.server = server,
    };

    struct coordinator_setup coordinator = setup->coordinator;
    coordinator.effects = &server->effects;
    coordinator.context = server;
    coordinator.hosted = setup->on_host_message != NULL;
    coordinator.has_token = setup->token->given;
    coordinator.awaits_holders = setup->holder_file != NULL;
    server->coordinator = coordinator_new(&coordinator, clock_now());

    if (setup->holder_file)
        holder_file_attach(setup->holder_file, on_holders_read, on_holders_written, server);
    if (coordinator.hosted) {
        server->to_host = message_queue_new(setup->loop, setup->on_host_message, setup->context);
        server->from_host = message_queue_new(setup->loop, on_message_from_host, server);
        server->host.peer =
            coordinator_connect(server->coordinator, &server->host, "", clock_now());
    }
    if (setup->listener >= 0)
        server->listener =
            listener_open((struct listener_config){.loop = setup->loop,
                                                   .listener = setup->listener,
                                                   .token = setup->token,
                                                   .largest_frame = MAX_FRAME_TO_COORDINATOR,
                                                   .admit = on_accepted,
                                                   .context = server});
    after_input(server);
    return server;
}

void coordinator_server_close(struct coordinator_server *server)
{
    if (!server)
        return;
    listener_close(server->listener);
    timer_free(server->timer);
    for (struct peer_link *link = LIST_FIRST(&server->links), *next; link; link = next) {
        next = LIST_NEXT(link, in_server);
        close_link(link);
    }
    message_queue_free(server->to_host);
    message_queue_free(server->from_host);
    liveness_prober_free(server->prober);
    if (server->setup.holder_file)
        holder_file_detach(server->setup.holder_file, coordinator_is_idle(server->coordinator),
                           is_over(server));
    coordinator_free(server->coordinator);
    free(server);
}

void coordinator_server_send(struct coordinator_server *server, const struct message *message)
{
    message_queue_send(server->from_host, message);
}

struct coordinator *coordinator_of(const struct coordinator_server *server)
{
    return server->coordinator;
}
