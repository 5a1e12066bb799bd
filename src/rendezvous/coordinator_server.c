#include "rendezvous/coordinator_server.h"

#include "base/net/dial.h"
#include "base/net/ip.h"
#include "base/net/listener.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>

enum {
    /* A dying process closes its sockets one after another, so the first try may be too early. */
    FIRST_PROBE_PAUSE = 2,
    MAX_PROBE_PAUSE = 1000,
    PROBE_TIMEOUT = 2000,
};

struct coordinator_link {
    LIST_ENTRY(coordinator_link) in_server;
    struct coordinator_server *server;
    struct connection *connection; /* NULL for the host's link */
    struct peer *peer;
};

/* Messages to and from the host travel as on a connection: encoded, in order, and never from inside
 * the call that sends them. */
struct host_message {
    STAILQ_ENTRY(host_message) in_server;
    bool is_for_host;
    struct buffer bytes; /* empty for a disconnection */
};

/* Finds out that a lost node is dead, so that the job need not wait for its lease to end. A
 * launcher listens on its liveness port for as long as it lives, and its workers do not outlive it.
 * So if its connection has closed and that port then refuses one, nothing of it is running. */
struct liveness_probe {
    LIST_ENTRY(liveness_probe) in_server;
    struct coordinator_server *server;
    struct liveness_address launcher;
    millis until;
    struct dial *dial;
    struct timer *timer;
    millis pause; /* which doubles after each try */
};

struct coordinator_server {
    struct coordinator_server_setup setup;
    struct coordinator_effects effects;
    struct coordinator *coordinator;
    struct listener *listener;
    struct timer *timer;
    int recording; /* the generation */
    LIST_HEAD(, coordinator_link) links;
    LIST_HEAD(, liveness_probe) probes;

    struct coordinator_link host;
    STAILQ_HEAD(, host_message) host_messages;
    uv_idle_t delivery; /* active while there are any */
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

static void close_link(struct coordinator_link *link)
{
    LIST_REMOVE(link, in_server);
    connection_close(link->connection);
    free(link);
}

/* The host's link */

static void receive_from_host(struct coordinator_server *server, const struct message *message)
{
    struct peer *peer = server->host.peer;
    if (peer && message) {
        coordinator_receive(server->coordinator, peer, message, clock_now());
    } else if (peer) {
        server->host.peer = NULL;
        coordinator_disconnect(server->coordinator, peer, clock_now());
    }
    after_input(server);
}

static void deliver_host_message(uv_idle_t *delivery)
{
    struct coordinator_server *server = delivery->data;
    struct host_message *first = STAILQ_FIRST(&server->host_messages);
    STAILQ_REMOVE_HEAD(&server->host_messages, in_server);
    if (STAILQ_EMPTY(&server->host_messages))
        uv_idle_stop(delivery);
    struct arena arena = {0};
    struct message message;
    struct frame frame = {buffer_text(&first->bytes), first->bytes.length};
    const struct message *decoded = message_decode(frame, &arena, &message) ? &message : NULL;
    if (first->is_for_host)
        server->setup.on_host_message(server->setup.context, decoded);
    else
        receive_from_host(server, decoded);
    arena_free(&arena);
    buffer_free(&first->bytes);
    free(first);
}

static void queue_host_message(struct coordinator_server *server, const struct message *message,
                               bool is_for_host)
{
    struct host_message *queued = xcalloc(1, sizeof *queued);
    queued->is_for_host = is_for_host;
    if (message)
        message_encode(message, &queued->bytes);
    STAILQ_INSERT_TAIL(&server->host_messages, queued, in_server);
    uv_idle_start(&server->delivery, deliver_host_message);
}

void coordinator_server_send(struct coordinator_server *server, const struct message *message)
{
    queue_host_message(server, message, false);
}

/* Liveness probes */

static void probe_free(struct liveness_probe *probe)
{
    LIST_REMOVE(probe, in_server);
    dial_cancel(probe->dial);
    timer_free(probe->timer);
    free((char *)probe->launcher.address);
    free(probe);
}

static void on_probe_dialled(void *context, int fd, int reason)
{
    struct liveness_probe *probe = context;
    struct coordinator_server *server = probe->server;
    int64_t identity = probe->launcher.identity;
    millis next_try = clock_now() + probe->pause;
    probe->dial = NULL;
    probe->pause = clock_earlier(probe->pause * 2, MAX_PROBE_PAUSE);
    if (fd >= 0)
        socket_abort(fd);
    if (reason == ECONNREFUSED || next_try >= probe->until)
        probe_free(probe);
    else
        timer_set(probe->timer, next_try);
    if (reason == ECONNREFUSED) {
        coordinator_node_is_dead(server->coordinator, identity, clock_now());
        after_input(server);
    }
}

static void dial_probe(void *context)
{
    struct liveness_probe *probe = context;
    struct dial_request request = {.host = probe->launcher.address,
                                   .port = probe->launcher.port,
                                   .timeout = PROBE_TIMEOUT,
                                   .context = probe,
                                   .done = on_probe_dialled};
    probe->dial = dial_start(probe->server->setup.loop, request);
}

static void start_probe(void *context, const struct liveness_address *launcher, millis until)
{
    struct coordinator_server *server = context;
    struct liveness_probe *probe = xcalloc(1, sizeof *probe);
    *probe = (struct liveness_probe){
        .server = server, .launcher = *launcher, .until = until, .pause = FIRST_PROBE_PAUSE};
    probe->launcher.address = xstrdup(launcher->address);
    probe->timer = timer_new(server->setup.loop, dial_probe, probe);
    LIST_INSERT_HEAD(&server->probes, probe, in_server);
    dial_probe(probe);
}

/* The coordinator's other effects */

static void send_to_peer(void *opaque, const struct message *message)
{
    struct coordinator_link *link = opaque;
    if (link->connection)
        message_send(link->connection, message);
    else
        queue_host_message(link->server, message, true);
}

static void disconnect_peer(void *opaque)
{
    struct coordinator_link *link = opaque;
    if (link->connection) {
        close_link(link);
        return;
    }
    link->peer = NULL;
    queue_host_message(link->server, NULL, true);
}

static void record(void *context, const struct last_generation *generation,
                   const struct lease_holders *holders)
{
    struct coordinator_server *server = context;
    server->recording = generation->generation;
    if (server->setup.fencing_record)
        fencing_record_write(server->setup.fencing_record, holders);
    else
        election_record(server->setup.election, generation);
}

static void report(void *context, const struct message *message)
{
    struct coordinator_server *server = context;
    /* Before any node learns of the end, so that none finds this job when it starts its next. */
    if (message->kind == MESSAGE_END && server->setup.listener >= 0) {
        listener_close(server->listener);
        server->listener = NULL;
        shutdown(server->setup.listener, SHUT_RD);
    }
    if (server->setup.report)
        server->setup.report(server->setup.context, message);
}

/* Its inputs */

static void lose_link(struct coordinator_link *link)
{
    struct coordinator_server *server = link->server;
    coordinator_disconnect(server->coordinator, link->peer, clock_now());
    close_link(link);
    after_input(server);
}

static void on_frame(void *context, struct frame frame)
{
    struct coordinator_link *link = context;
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
    struct coordinator_link *link = xcalloc(1, sizeof *link);
    *link = (struct coordinator_link){.server = server, .connection = connection};
    LIST_INSERT_HEAD(&server->links, link, in_server);
    link->peer = coordinator_connect(
        server->coordinator, link, socket_own_ip(connection_socket(connection)).text, clock_now());
    connection_redirect(connection, &handlers, link);
    on_frame(link, first);
}

static void on_timer(void *context)
{
    struct coordinator_server *server = context;
    coordinator_tick(server->coordinator, clock_now());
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
                    .probe = start_probe,
                    .record = setup->election || setup->fencing_record ? record : NULL,
                    .report = report},
        .timer = timer_new(setup->loop, on_timer, server),
        .host.server = server,
        .host_messages = STAILQ_HEAD_INITIALIZER(server->host_messages),
    };
    uv_idle_init(setup->loop, &server->delivery);
    server->delivery.data = server;

    struct coordinator_setup coordinator = setup->coordinator;
    coordinator.effects = &server->effects;
    coordinator.context = server;
    coordinator.hosted = setup->on_host_message != NULL;
    coordinator.has_token = setup->token->given;
    coordinator.awaits_holders = setup->fencing_record != NULL;
    server->coordinator = coordinator_new(&coordinator, clock_now());

    if (setup->fencing_record)
        fencing_record_attach(setup->fencing_record, on_holders_read, on_holders_written, server);
    if (coordinator.hosted)
        server->host.peer =
            coordinator_connect(server->coordinator, &server->host, "", clock_now());
    if (setup->listener >= 0)
        server->listener =
            listener_open((struct listener_config){.loop = setup->loop,
                                                   .listener = setup->listener,
                                                   .token = setup->token,
                                                   .max_frame_bytes = MAX_FRAME_TO_COORDINATOR,
                                                   .admit = on_accepted,
                                                   .context = server});
    after_input(server);
    return server;
}

static void on_closed(uv_handle_t *delivery)
{
    struct coordinator_server *server = delivery->data;
    for (struct host_message *each = STAILQ_FIRST(&server->host_messages), *next; each;
         each = next) {
        next = STAILQ_NEXT(each, in_server);
        buffer_free(&each->bytes);
        free(each);
    }
    free(server);
}

void coordinator_server_close(struct coordinator_server *server)
{
    if (!server)
        return;
    listener_close(server->listener);
    timer_free(server->timer);
    for (struct coordinator_link *link = LIST_FIRST(&server->links), *next; link; link = next) {
        next = LIST_NEXT(link, in_server);
        close_link(link);
    }
    for (struct liveness_probe *probe = LIST_FIRST(&server->probes), *next; probe; probe = next) {
        next = LIST_NEXT(probe, in_server);
        probe_free(probe);
    }
    if (server->setup.fencing_record)
        fencing_record_detach(server->setup.fencing_record,
                              coordinator_is_idle(server->coordinator), is_over(server));
    coordinator_free(server->coordinator);
    uv_close((uv_handle_t *)&server->delivery, on_closed);
}

struct coordinator *coordinator_of(const struct coordinator_server *server)
{
    return server->coordinator;
}
