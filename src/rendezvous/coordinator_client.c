#include "rendezvous/coordinator_client.h"

#include "base/log.h"
#include "base/net/connection.h"
#include "base/net/dial.h"
#include "base/text.h"
#include "rendezvous/coordinator_server.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    DIAL_TIMEOUT = 3000,
    HANDSHAKE_TIMEOUT = 5000,
    /* A pause between tries is this part of the time spent so far, so it adds little to a wait. */
    PAUSE_DIVISOR = 8,
    MAX_PAUSE = 1000,
    /* A coordinator may be too busy to answer, but not for this long. */
    MAX_UNRESPONSIVE = 5000,
};

#define PORT_SEEMS_TAKEN "another program seems to have that port"

struct coordinator_client {
    uv_loop_t *loop;
    const struct job_spec *spec;
    struct member *member;
    loop_callback *on_input, *on_closed;
    void *context;
    struct token token;
    struct timer *timer; /* for the next try, or for the handshake */
    bool is_closing;

    /* With etcd, this is also where the node takes connections when it is elected. */
    int liveness_listener;

    millis searching_since; /* or NEVER */
    bool must_not_host;     /* in place of the lost launcher, whose loss is to fail the job */
    bool was_admitted;      /* by any coordinator */
    bool met_standalone;    /* which is to be waited for, and not replaced */
    bool port_is_taken;     /* by whatever listens at the coordinator's address on this machine */
    millis unresponsive_since; /* of that, or NEVER */

    /* To a coordinator in another process. */
    struct dial *dial;
    struct connection *connection;
    struct ip peer;
    bool is_open; /* the handshake is done */

    /* For one in this process. */
    int listener;
    int port;
    struct coordinator_server *server;
    struct fencing_record *fencing_record; /* goes with the listener */

    struct election *election;
    int64_t last_revision; /* of the leader key whose holder was last dialled */
};

static void schedule_retry(struct coordinator_client *client)
{
    millis now = clock_now();
    millis pause = clock_earlier((now - client->searching_since) / PAUSE_DIVISOR, MAX_PAUSE);
    timer_set(client->timer, now + pause);
}

static void report_failure(struct coordinator_client *client, enum connect_failure failure,
                           const char *text)
{
    member_connect_failed(client->member, failure, text, clock_now());
    client->on_input(client->context);
}

static void report_disconnected(struct coordinator_client *client)
{
    member_disconnected(client->member, clock_now());
    client->on_input(client->context);
}

static void retry_later(struct coordinator_client *client, enum connect_failure failure,
                        const char *text)
{
    schedule_retry(client);
    report_failure(client, failure, text);
}

static void quit(struct coordinator_client *client, struct decision decision, const char *text)
{
    timer_set(client->timer, NEVER);
    member_quit(client->member, decision, text, clock_now());
    client->on_input(client->context);
}

/* For a mistake in the command, which no retry can mend. */
static void give_up(struct coordinator_client *client, const char *format, ...) PRINTF_LIKE(2);

static void give_up(struct coordinator_client *client, const char *format, ...)
{
    struct arena arena = {0};
    va_list arguments;
    va_start(arguments, format);
    quit(client, (struct decision){OUTCOME_REFUSED, STATUS_USAGE},
         arena_vprintf(&arena, format, arguments));
    va_end(arguments);
    arena_free(&arena);
}

static bool open_liveness_port(struct coordinator_client *client)
{
    const struct job_spec *spec = client->spec;
    if (client->liveness_listener >= 0 || spec->rdzv.mode == RDZV_NONE)
        return true;
    int *port = &client->member->setup.hello.liveness_port;
    *port = 0;
    client->liveness_listener = port_listen(spec->ports.range, port);
    if (client->liveness_listener >= 0)
        return true;
    give_up(client, "cannot listen on a port%s: %s",
            spec->ports.restricted ? " within --port-range" : "", strerror(errno));
    return false;
}

/* The liveness port is opened last, so that it cannot take a local coordinator's port. */
static void report_connected(struct coordinator_client *client, const char *address)
{
    timer_set(client->timer, NEVER);
    if (!open_liveness_port(client))
        return;
    member_connected(client->member, address, clock_now());
    client->on_input(client->context);
}

static void on_message(void *context, const struct message *message)
{
    struct coordinator_client *client = context;
    if (client->is_closing)
        return;
    if (!message) {
        report_disconnected(client);
        return;
    }
    if (message->kind == MESSAGE_LEASE) {
        client->was_admitted = true;
        client->met_standalone |= !message->lease.hosted;
        client->searching_since = NEVER;
    }
    member_receive(client->member, message, clock_now());
    client->on_input(client->context);
}

/* Closing */

static void finish_closing(void *context)
{
    struct coordinator_client *client = context;
    loop_callback *on_closed = client->on_closed;
    void *owner = client->context;
    timer_free(client->timer);
    free(client);
    on_closed(owner);
}

/* The ports go first: whoever finds the connection closed then finds this node dead too. */
static void close_sockets(struct coordinator_client *client)
{
    struct coordinator *coordinator = client->server ? coordinator_of(client->server) : NULL;
    struct decision decision =
        coordinator ? coordinator_decision(coordinator) : (struct decision){0};
    bool is_idle = coordinator && coordinator_is_idle(coordinator);
    if (client->listener >= 0)
        shutdown(client->listener, SHUT_RD);
    if (client->liveness_listener >= 0)
        shutdown(client->liveness_listener, SHUT_RD);
    coordinator_server_close(client->server);
    connection_close(client->connection);
    if (client->listener >= 0)
        close(client->listener);
    if (client->liveness_listener >= 0)
        close(client->liveness_listener);
    fencing_record_close(client->fencing_record);
    if (client->election)
        election_close(client->election, decision, is_idle, finish_closing);
    else
        finish_closing(client);
}

void coordinator_client_close(struct coordinator_client *client)
{
    client->is_closing = true;
    timer_set(client->timer, NEVER);
    dial_cancel(client->dial);
    if (client->server && coordinator_decision(coordinator_of(client->server)).outcome)
        coordinator_server_send(client->server, NULL);
    else
        close_sockets(client);
}

/* Hosting the coordinator */

static void on_server_finished(void *context)
{
    struct coordinator_client *client = context;
    if (client->is_closing)
        close_sockets(client);
}

static void open_server(struct coordinator_client *client, int listener,
                        struct coordinator_setup setup)
{
    client->server = coordinator_server_open(&(struct coordinator_server_setup){
        .loop = client->loop,
        .listener = listener,
        .token = &client->token,
        .fencing_record = client->fencing_record,
        .election = client->election,
        .coordinator = setup,
        .context = client,
        .on_host_message = on_message,
        .on_finished = on_server_finished,
    });
}

static bool open_listener(struct coordinator_client *client)
{
    const struct job_spec *spec = client->spec;
    client->listener = port_listen(spec->ports.range, &client->port);
    if (client->listener < 0)
        return false;
    if (spec->rdzv.coordinator.port == 0) {
        struct arena arena = {0};
        log_warning("this node coordinates; start the others with the same command and %s %s",
                    spec->rdzv.endpoint_option,
                    endpoint_format(&arena, rdzv_guess_address(&arena, &spec->rdzv), client->port));
        arena_free(&arena);
    }
    client->fencing_record = fencing_record_open(client->loop, spec->host, client->port);
    return true;
}

/* Returns false if the port is taken, so that the search goes on. `address` is the coordinator's,
 * as this machine knows it. */
static bool try_to_host(struct coordinator_client *client, const char *address)
{
    bool is_new = client->listener < 0;
    if (is_new && !open_listener(client)) {
        client->port_is_taken = errno == EADDRINUSE && client->spec->rdzv.coordinator.port;
        if (client->port_is_taken)
            return false;
        give_up(client, "the coordinator cannot listen on port %d: %s", client->port,
                strerror(errno));
        return true;
    }
    /* A launcher keeps the port for life, so one that had it before is dead. */
    open_server(client, client->listener, (struct coordinator_setup){.host_is_dead = is_new});
    if (ip_is_loopback(address))
        address = strchr(address, ':') ? "::1" : "127.0.0.1";
    report_connected(client, address);
    return true;
}

/* Connecting to it */

static void close_connection(struct coordinator_client *client)
{
    connection_close(client->connection);
    client->connection = NULL;
    client->is_open = false;
}

/* Something has accepted the connection, and has not greeted us as a coordinator would. */
static void on_handshake_failed(struct coordinator_client *client, bool is_foreign)
{
    client->unresponsive_since = clock_earlier(client->unresponsive_since, clock_now());
    if (!client->port_is_taken || client->was_admitted) {
        retry_later(client, CONNECT_FAILED,
                    is_foreign ? "what listens there is not Longboat"
                               : "what listens there does not answer");
    } else if (is_foreign || clock_now() - client->unresponsive_since >= MAX_UNRESPONSIVE) {
        give_up(
            client,
            "the coordinator cannot listen on port %d, which another program has; choose another",
            client->port);
    } else {
        retry_later(client, CONNECT_FAILED, PORT_SEEMS_TAKEN);
    }
}

static void on_opened(void *context)
{
    struct coordinator_client *client = context;
    client->is_open = true;
    report_connected(client, socket_own_ip(connection_socket(client->connection)).text);
}

static void on_frame(void *context, struct frame frame)
{
    struct arena arena = {0};
    struct message message;
    on_message(context, message_decode(frame, &arena, &message) ? &message : NULL);
    arena_free(&arena);
}

static void on_connection_ended(void *context, enum session_step reason, int their_version)
{
    struct coordinator_client *client = context;
    struct arena arena = {0};
    const char *mismatch = session_explain_error(
        &arena, reason, (struct session_peer){.host = client->peer.text, .version = their_version});
    bool was_open = client->is_open;
    close_connection(client);
    if (was_open && client->election)
        election_on_leader_closed(client->election);
    /* A greeting proves nothing, so it must not end a node that has a job to go back to. */
    if (mismatch && !client->was_admitted) {
        give_up(client, "cannot join the coordinator at %s: %s",
                rdzv_endpoint_text(&arena, &client->spec->rdzv), mismatch);
    } else {
        if (was_open)
            report_disconnected(client);
        if (mismatch) /* that of a token shows only once the connection is open */
            retry_later(client, CONNECT_FAILED, mismatch);
        else if (!was_open)
            on_handshake_failed(client, reason == SESSION_FOREIGN);
    }
    arena_free(&arena);
}

static void on_dial_failed(struct coordinator_client *client, int reason)
{
    bool may_host = client->spec->rdzv.host_policy == RDZV_HOST_IF_UNREACHABLE &&
                    reason != DIAL_UNKNOWN_NAME && !client->was_admitted;
    if (may_host && try_to_host(client, "localhost"))
        return;
    retry_later(client, reason == ECONNREFUSED ? CONNECT_REFUSED : CONNECT_FAILED,
                client->election ? election_on_dial_failed(client->election, reason)
                                 : dial_explain(reason));
}

static void on_dialled(void *context, int fd, int reason)
{
    static const struct connection_handlers handlers = {
        .opened = on_opened, .received = on_frame, .ended = on_connection_ended};
    struct coordinator_client *client = context;
    client->dial = NULL;
    if (fd < 0) {
        on_dial_failed(client, reason);
        return;
    }
    client->peer = socket_peer_ip(fd);
    client->connection = connection_open(
        client->loop, (struct connection_request){.fd = fd,
                                                  .token = &client->token,
                                                  .max_frame_bytes = MAX_FRAME_TO_NODE,
                                                  .handlers = &handlers,
                                                  .context = client});
    timer_set(client->timer, clock_now() + HANDSHAKE_TIMEOUT);
    if (client->port_is_taken && !client->was_admitted)
        report_failure(client, CONNECT_FAILED, PORT_SEEMS_TAKEN);
}

/* Hosts the coordinator if its address is this machine's. False cancels the dial. */
static bool on_resolved(void *context, const struct addresses *addresses)
{
    struct coordinator_client *client = context;
    const struct rdzv_config *rdzv = &client->spec->rdzv;
    if (rdzv->host_policy == RDZV_HOST_NEVER || client->met_standalone ||
        (client->must_not_host && client->listener < 0))
        return true;
    bool is_ours = rdzv->host_policy == RDZV_HOST_ALWAYS || client->listener >= 0 ||
                   text_equal(rdzv->coordinator.host, client->spec->host);
    const char *local = is_ours ? "localhost" : NULL;
    for (int i = addresses->count - 1; i >= 0; i--)
        if (ip_is_local(addresses->items[i].text))
            local = addresses->items[i].text;
    if (!local)
        return true;
    struct dial *dial = client->dial;
    client->dial = NULL;
    if (try_to_host(client, local))
        return false;
    client->dial = dial;
    return true;
}

static void dial(struct coordinator_client *client, const char *host, int port)
{
    struct dial_request request = {.host = host,
                                   .port = port,
                                   .timeout = DIAL_TIMEOUT,
                                   .context = client,
                                   .resolved = client->election ? NULL : on_resolved,
                                   .done = on_dialled};
    client->dial = dial_start(client->loop, request);
}

/* Electing it */

static void on_election_result(void *context, const struct campaign_result *result)
{
    struct coordinator_client *client = context;
    if (result->kind == CAMPAIGN_WON) {
        open_server(client, client->liveness_listener, result->predecessor);
        coordinator_limit_leases(coordinator_of(client->server), result->lease_end);
        report_connected(client, result->host);
    } else if (result->kind == CAMPAIGN_LOST) {
        if (result->revision != client->last_revision)
            report_failure(client, CONNECT_FAILED, election_on_dial_failed(client->election, 0));
        client->last_revision = result->revision;
        dial(client, result->host, result->port);
    } else if (result->kind == CAMPAIGN_UNDECIDED ||
               (result->decision.outcome == OUTCOME_REFUSED && client->was_admitted)) {
        /* What has worked before is no mistake in the command: a proxy may answer for etcd. */
        retry_later(client, CONNECT_NO_ETCD, result->error.message);
    } else {
        quit(client, result->decision, result->error.message);
    }
}

static void on_leader_lease(void *context, millis until)
{
    struct coordinator_client *client = context;
    coordinator_limit_leases(coordinator_of(client->server), until);
    if (until == 0 && !client->is_closing)
        report_disconnected(client);
}

static void on_recorded(void *context, int generation)
{
    struct coordinator_client *client = context;
    coordinator_server_recorded(client->server, generation);
}

void coordinator_client_start(struct coordinator_client *client)
{
    const struct rdzv_config *rdzv = &client->spec->rdzv;
    if (rdzv->mode == RDZV_NONE) {
        open_server(client, -1, (struct coordinator_setup){0});
        report_connected(client, "");
    } else if (rdzv->mode == RDZV_ADDRESS) {
        dial(client, rdzv->coordinator.host, client->port);
    } else if (open_liveness_port(client)) {
        election_campaign(client->election, client->member->setup.hello.liveness_port,
                          client->member->last.generation >= 0,
                          clock_now() - client->searching_since);
    }
}

static void on_timer(void *context)
{
    struct coordinator_client *client = context;
    if (client->connection) {
        close_connection(client);
        on_handshake_failed(client, false);
    } else {
        coordinator_client_start(client);
    }
}

struct coordinator_client *coordinator_client_open(uv_loop_t *loop, const struct job_spec *spec,
                                                   struct member *member, loop_callback *on_input,
                                                   loop_callback *on_closed, void *context)
{
    static const struct election_handlers election_handlers = {
        .on_result = on_election_result, .on_lease = on_leader_lease, .on_recorded = on_recorded};
    struct coordinator_client *client = xcalloc(1, sizeof *client);
    *client = (struct coordinator_client){
        .loop = loop,
        .spec = spec,
        .member = member,
        .on_input = on_input,
        .on_closed = on_closed,
        .context = context,
        .timer = timer_new(loop, on_timer, client),
        .searching_since = clock_now(),
        .unresponsive_since = NEVER,
        .liveness_listener = -1,
        .listener = -1,
        .port = spec->rdzv.coordinator.port,
    };
    if (spec->rdzv.mode != RDZV_NONE)
        token_make(&client->token, spec->rdzv.token);
    if (spec->rdzv.mode == RDZV_ETCD)
        client->election =
            election_open(loop, spec, member->setup.hello.identity, &election_handlers, client);
    return client;
}

void coordinator_client_send(struct coordinator_client *client, const struct message *message)
{
    if (client->server)
        coordinator_server_send(client->server, message);
    else if (client->is_open)
        message_send(client->connection, message);
}

void coordinator_client_reconnect(struct coordinator_client *client)
{
    if (client->member->state == MEMBER_FINISHED)
        return;
    client->must_not_host = client->member->fails_at != NEVER;
    client->searching_since = clock_earlier(client->searching_since, clock_now());
    /* A coordinator that its own node has lost is of no more use to the others. */
    if (client->server && client->election)
        election_step_down(client->election);
    coordinator_server_close(client->server);
    client->server = NULL;
    close_connection(client);
    schedule_retry(client);
}
