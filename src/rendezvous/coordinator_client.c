#include "rendezvous/coordinator_client.h"

#include "base/log.h"
#include "base/net/connection.h"
#include "base/net/dial.h"
#include "base/text.h"
#include "rendezvous/etcd/election.h"
#include "rendezvous/server.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    DIAL_TIMEOUT = 3000,
    HANDSHAKE_TIMEOUT = 5000,
    /* A pause between tries is this share of the time spent so far, so it adds little to a wait. */
    PAUSE_SHARE = 8,
    MAX_PAUSE = 1000,
    /* A coordinator may be too busy to answer, but not for this long. */
    MAX_MUTENESS = 5000,
};

struct coordinator_client {
    uv_loop_t *loop;
    const struct job_spec *spec;
    const struct coordinator_client_handlers *handlers;
    void *context;
    struct token token;
    struct timer *timer;
    millis seeking_since;
    bool is_veteran;
    bool only_dials;
    bool closing;

    int beacon; /* with etcd, this is also where the node takes connections when it is elected */
    int liveness_port;

    struct dial *dial;
    struct connection *connection;
    struct ip peer; /* of that */
    bool opened;
    bool has_met;        /* any coordinator */
    bool met_a_lone_one; /* which is to be waited for, and not replaced */
    bool port_is_taken;  /* by whatever listens at the coordinator's address on this machine */

    millis mute_since; /* of that, or NEVER */

    int listener;
    int port;
    struct server *server;
    struct holder_file *holder_file; /* goes with the listener */
    struct election *election;
    int64_t last_revision; /* of the office whose holder was last dialled */
};

static void seek_later(struct coordinator_client *coordinator_client)
{
    millis now = clock_now();
    timer_set(
        coordinator_client->timer,
        now + clock_earlier((now - coordinator_client->seeking_since) / PAUSE_SHARE, MAX_PAUSE));
}

static void hindered(struct coordinator_client *coordinator_client, enum obstacle obstacle,
                     const char *text)
{
    seek_later(coordinator_client);
    coordinator_client->handlers->hindered(coordinator_client->context, obstacle, text);
}

static void give_up(struct coordinator_client *coordinator_client, const struct error *error)
{
    timer_set(coordinator_client->timer, NEVER);
    coordinator_client->handlers->failed(
        coordinator_client->context, (struct decision){OUTCOME_REFUSED, error_exit_status(error)},
        error->message);
}

/* For a connection that was made, and on which no coordinator has greeted us. */
static void give_up_or_go_on(struct coordinator_client *coordinator_client, bool is_foreign)
{
    struct error error;
    coordinator_client->mute_since = clock_earlier(coordinator_client->mute_since, clock_now());
    if (!coordinator_client->port_is_taken || coordinator_client->has_met) {
        hindered(coordinator_client, OBSTACLE_OTHER,
                 is_foreign ? "what listens there is not Longboat"
                            : "what listens there does not answer");
        return;
    }
    error_set(&error, ERROR_INVALID,
              "the coordinator cannot listen on port %d, which another program has; choose another",
              coordinator_client->port);
    if (is_foreign || clock_now() - coordinator_client->mute_since >= MAX_MUTENESS)
        give_up(coordinator_client, &error);
    else
        hindered(coordinator_client, OBSTACLE_OTHER, "another program seems to have that port");
}

static bool light_beacon(struct coordinator_client *coordinator_client)
{
    struct port_range range = coordinator_client->spec->ports.range;
    struct error error;
    if (coordinator_client->beacon >= 0 || coordinator_client->spec->rdzv.mode == RDZV_NONE)
        return true;
    coordinator_client->liveness_port = 0;
    if ((coordinator_client->beacon = port_listen(range, &coordinator_client->liveness_port)) >= 0)
        return true;
    error_set(&error, ERROR_INVALID, "cannot listen on a port%s: %s",
              coordinator_client->spec->ports.restricted ? " within --port-range" : "",
              strerror(errno));
    give_up(coordinator_client, &error);
    return false;
}

/* The beacon is lit last, so that it cannot take the port of a coordinator on this machine. */
static void announce_connection(struct coordinator_client *coordinator_client, const char *address)
{
    timer_set(coordinator_client->timer, NEVER);
    if (light_beacon(coordinator_client))
        coordinator_client->handlers->connected(coordinator_client->context, address,
                                                coordinator_client->liveness_port);
}

static void on_message(void *context, const struct message *message)
{
    struct coordinator_client *coordinator_client = context;
    if (coordinator_client->closing)
        return;
    if (!message) {
        coordinator_client->handlers->disconnected(coordinator_client->context);
        return;
    }
    if (message->kind == MESSAGE_LEASE) {
        coordinator_client->has_met = true;
        coordinator_client->met_a_lone_one |= !message->lease.hosted;
        coordinator_client->seeking_since = NEVER;
    }
    coordinator_client->handlers->received(coordinator_client->context, message);
}

static void finish_closing(void *context)
{
    struct coordinator_client *coordinator_client = context;
    const struct coordinator_client_handlers *handlers = coordinator_client->handlers;
    context = coordinator_client->context;
    timer_free(coordinator_client->timer);
    free(coordinator_client);
    handlers->closed(context);
}

/* The ports go first: whoever finds the connection closed then finds this node dead too. */
static void close_ports(struct coordinator_client *coordinator_client)
{
    struct coordinator *coordinator =
        coordinator_client->server ? server_coordinator(coordinator_client->server) : NULL;
    struct decision decision =
        coordinator ? coordinator_decision(coordinator) : (struct decision){0};
    bool idle = coordinator && coordinator_is_idle(coordinator);
    if (coordinator_client->listener >= 0)
        shutdown(coordinator_client->listener, SHUT_RD);
    if (coordinator_client->beacon >= 0)
        shutdown(coordinator_client->beacon, SHUT_RD);
    server_close(coordinator_client->server);
    connection_close(coordinator_client->connection);
    if (coordinator_client->listener >= 0)
        close(coordinator_client->listener);
    if (coordinator_client->beacon >= 0)
        close(coordinator_client->beacon);
    holder_file_close(coordinator_client->holder_file);
    if (coordinator_client->election)
        election_close(coordinator_client->election, decision, idle, finish_closing);
    else
        finish_closing(coordinator_client);
}

static void on_server_finished(void *context)
{
    struct coordinator_client *coordinator_client = context;
    if (coordinator_client->closing)
        close_ports(coordinator_client);
}

static void record(void *context, const struct last_generation *history)
{
    election_record(((struct coordinator_client *)context)->election, history);
}

static void serve(struct coordinator_client *coordinator_client, int listener,
                  struct coordinator_setup predecessor)
{
    coordinator_client->server = server_open(&(struct server_setup){
        .loop = coordinator_client->loop,
        .listener = listener,
        .token = &coordinator_client->token,
        .holder_file = coordinator_client->holder_file,
        .coordinator = predecessor,
        .context = coordinator_client,
        .host = on_message,
        .record = coordinator_client->election ? record : NULL,
        .finished = on_server_finished,
    });
}

static void tell_of_chosen_port(const struct coordinator_client *coordinator_client)
{
    struct arena arena = {0};
    log_warning("this node coordinates; start the others with the same command and %s %s",
                coordinator_client->spec->rdzv.endpoint_option,
                endpoint_format(&arena, rdzv_guess_address(&arena, &coordinator_client->spec->rdzv),
                                coordinator_client->port));
    arena_free(&arena);
}

/* Returns whether the search is over. `address` is the coordinator's, as this machine knows it. */
static bool try_to_host(struct coordinator_client *coordinator_client, const char *address)
{
    bool is_new = coordinator_client->listener < 0;
    if (is_new && (coordinator_client->listener = port_listen(coordinator_client->spec->ports.range,
                                                              &coordinator_client->port)) < 0) {
        struct error error;
        if ((coordinator_client->port_is_taken =
                 errno == EADDRINUSE && coordinator_client->spec->rdzv.coordinator.port))
            return false;
        error_set(&error, ERROR_INVALID, "the coordinator cannot listen on port %d: %s",
                  coordinator_client->port, strerror(errno));
        give_up(coordinator_client, &error);
        return true;
    }
    if (is_new && coordinator_client->spec->rdzv.coordinator.port == 0)
        tell_of_chosen_port(coordinator_client);
    if (is_new)
        coordinator_client->holder_file = holder_file_open(
            coordinator_client->loop, coordinator_client->spec->host, coordinator_client->port);
    /* A launcher keeps the port for life, so one that had it before is dead. */
    serve(coordinator_client, coordinator_client->listener,
          (struct coordinator_setup){.host_is_dead = is_new});
    announce_connection(coordinator_client, !ip_is_loopback(address) ? address
                                            : strchr(address, ':')   ? "::1"
                                                                     : "127.0.0.1");
    return true;
}

static bool on_resolved(void *context, const struct addresses *addresses)
{
    struct coordinator_client *coordinator_client = context;
    const struct rdzv_config *rdzv = &coordinator_client->spec->rdzv;
    struct dial *dial = coordinator_client->dial;
    bool is_ours = rdzv->host_policy == RDZV_HOST_ALWAYS || coordinator_client->listener >= 0 ||
                   text_equal(rdzv->coordinator.host, coordinator_client->spec->host);
    const char *local = is_ours ? "localhost" : NULL;
    for (int i = addresses->count - 1; i >= 0; i--)
        local = ip_is_local(addresses->items[i].text) ? addresses->items[i].text : local;
    if (!local || rdzv->host_policy == RDZV_HOST_NEVER || coordinator_client->met_a_lone_one ||
        (coordinator_client->only_dials && coordinator_client->listener < 0))
        return true;
    coordinator_client->dial = NULL;
    if (try_to_host(coordinator_client, local))
        return false;
    coordinator_client->dial = dial;
    return true;
}

static void drop_connection(struct coordinator_client *coordinator_client)
{
    connection_close(coordinator_client->connection);
    coordinator_client->connection = NULL;
    coordinator_client->opened = false;
}

static void on_opened(void *context)
{
    struct coordinator_client *coordinator_client = context;
    coordinator_client->opened = true;
    announce_connection(coordinator_client,
                        socket_own_ip(connection_socket(coordinator_client->connection)).text);
}

static void on_frame(void *context, struct frame frame)
{
    struct message message;
    struct arena arena = {0};
    on_message(context, message_decode(frame, &arena, &message) ? &message : NULL);
    arena_free(&arena);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    struct coordinator_client *coordinator_client = context;
    struct arena arena = {0};
    const char *objection = session_explain_error(
        &arena, reason,
        (struct session_peer){.host = coordinator_client->peer.text, .version = their_version});
    bool was_open = coordinator_client->opened;
    struct error error = {0};
    /* A greeting proves nothing, so it must not end a node that has a job to go back to. */
    if (objection && !coordinator_client->has_met)
        error_set(&error, ERROR_INVALID, "cannot join the coordinator at %s: %s",
                  rdzv_endpoint_text(&arena, &coordinator_client->spec->rdzv), objection);
    drop_connection(coordinator_client);
    if (was_open && coordinator_client->election)
        election_note_hang_up(coordinator_client->election);
    if (error.kind)
        give_up(coordinator_client, &error);
    else if (was_open)
        coordinator_client->handlers->disconnected(coordinator_client->context);
    else if (!objection)
        give_up_or_go_on(coordinator_client, reason == SESSION_FOREIGN);
    /* Another token shows only once the connection is open. */
    if (objection && !error.kind)
        hindered(coordinator_client, OBSTACLE_OTHER, objection);
    arena_free(&arena);
}

static void on_dialled(void *context, int fd, int reason)
{
    static const struct connection_handlers handlers = {on_opened, on_frame, on_end};
    struct coordinator_client *coordinator_client = context;
    coordinator_client->dial = NULL;
    if (fd < 0 && reason != DIAL_UNKNOWN_NAME &&
        coordinator_client->spec->rdzv.host_policy == RDZV_HOST_IF_UNREACHABLE &&
        !coordinator_client->has_met && try_to_host(coordinator_client, "localhost"))
        return;
    if (fd < 0) {
        hindered(coordinator_client, reason == ECONNREFUSED ? OBSTACLE_REFUSED : OBSTACLE_OTHER,
                 coordinator_client->election
                     ? election_note_obstacle(coordinator_client->election, reason)
                     : dial_explain(reason));
        return;
    }
    coordinator_client->peer = socket_peer_ip(fd);
    coordinator_client->connection = connection_open(
        coordinator_client->loop,
        (struct connection_request){fd, false, &coordinator_client->token, MAX_FRAME_TO_NODE,
                                    &handlers, coordinator_client});
    timer_set(coordinator_client->timer, clock_now() + HANDSHAKE_TIMEOUT);
    if (coordinator_client->port_is_taken && !coordinator_client->has_met)
        coordinator_client->handlers->hindered(coordinator_client->context, OBSTACLE_OTHER,
                                               "another program seems to have that port");
}

static void dial(struct coordinator_client *coordinator_client, struct endpoint endpoint)
{
    coordinator_client->dial = dial_start(
        coordinator_client->loop,
        (struct dial_request){endpoint.host, endpoint.port, DIAL_TIMEOUT, coordinator_client,
                              coordinator_client->election ? NULL : on_resolved, on_dialled});
}

static void on_ballot(void *context, const struct ballot *ballot)
{
    struct coordinator_client *coordinator_client = context;
    if (ballot->result == BALLOT_WON) {
        serve(coordinator_client, coordinator_client->beacon, ballot->predecessor);
        coordinator_limit_authority(server_coordinator(coordinator_client->server),
                                    ballot->authority_until);
        announce_connection(coordinator_client, ballot->host);
    } else if (ballot->result == BALLOT_LOST) {
        if (ballot->revision != coordinator_client->last_revision)
            coordinator_client->handlers->hindered(
                coordinator_client->context, OBSTACLE_OTHER,
                election_note_obstacle(coordinator_client->election, 0));
        coordinator_client->last_revision = ballot->revision;
        dial(coordinator_client, (struct endpoint){ballot->host, ballot->port});
    } else if (ballot->result == BALLOT_HINDERED ||
               (ballot->decision.outcome == OUTCOME_REFUSED && coordinator_client->has_met)) {
        /* What has worked before is no mistake in the command: a proxy may answer for etcd. */
        hindered(coordinator_client, OBSTACLE_ETCD, ballot->error.message);
    } else {
        coordinator_client->handlers->failed(coordinator_client->context, ballot->decision,
                                             ballot->error.message);
    }
}

static void on_authority(void *context, millis until)
{
    struct coordinator_client *coordinator_client = context;
    coordinator_limit_authority(server_coordinator(coordinator_client->server), until);
    if (until == 0 && !coordinator_client->closing)
        coordinator_client->handlers->disconnected(coordinator_client->context);
}

static void on_recorded(void *context, int generation)
{
    server_recorded(((struct coordinator_client *)context)->server, generation);
}

static void seek(void *context)
{
    struct coordinator_client *coordinator_client = context;
    const struct rdzv_config *rdzv = &coordinator_client->spec->rdzv;
    if (coordinator_client->connection) {
        drop_connection(coordinator_client);
        give_up_or_go_on(coordinator_client, false);
    } else if (rdzv->mode == RDZV_NONE) {
        serve(coordinator_client, -1, (struct coordinator_setup){0});
        announce_connection(coordinator_client, "");
    } else if (rdzv->mode == RDZV_ADDRESS) {
        dial(coordinator_client,
             (struct endpoint){rdzv->coordinator.host, coordinator_client->port});
    } else if (light_beacon(coordinator_client)) {
        election_campaign(coordinator_client->election, coordinator_client->liveness_port,
                          coordinator_client->is_veteran,
                          clock_now() - coordinator_client->seeking_since);
    }
}

struct coordinator_client *
coordinator_client_open(uv_loop_t *loop, const struct job_spec *spec, int64_t identity,
                        const struct coordinator_client_handlers *handlers, void *context)
{
    static const struct election_handlers election_handlers = {on_ballot, on_authority,
                                                               on_recorded};
    struct coordinator_client *coordinator_client = xcalloc(1, sizeof *coordinator_client);
    *coordinator_client = (struct coordinator_client){
        .loop = loop,
        .spec = spec,
        .handlers = handlers,
        .context = context,
        .timer = timer_new(loop, seek, coordinator_client),
        .seeking_since = clock_now(),
        .mute_since = NEVER,
        .beacon = -1,
        .listener = -1,
        .port = spec->rdzv.coordinator.port,
    };
    if (spec->rdzv.mode != RDZV_NONE)
        token_make(&coordinator_client->token, spec->rdzv.token);
    if (spec->rdzv.mode == RDZV_ETCD)
        coordinator_client->election =
            election_open(loop, spec, identity, &election_handlers, coordinator_client);
    return coordinator_client;
}

void coordinator_client_start(struct coordinator_client *coordinator_client)
{
    seek(coordinator_client);
}

void coordinator_client_send(struct coordinator_client *coordinator_client,
                             const struct message *message)
{
    if (coordinator_client->server)
        server_post(coordinator_client->server, message);
    else if (coordinator_client->opened)
        message_send(coordinator_client->connection, message);
}

void coordinator_client_hang_up(struct coordinator_client *coordinator_client, bool is_veteran,
                                bool only_dials)
{
    coordinator_client->is_veteran = is_veteran;
    coordinator_client->only_dials = only_dials;
    coordinator_client->seeking_since =
        clock_earlier(coordinator_client->seeking_since, clock_now());
    /* A coordinator that its own node has lost is no better for the others. */
    if (coordinator_client->server && coordinator_client->election)
        election_step_down(coordinator_client->election);
    server_close(coordinator_client->server);
    coordinator_client->server = NULL;
    drop_connection(coordinator_client);
    seek_later(coordinator_client);
}

void coordinator_client_close(struct coordinator_client *coordinator_client)
{
    coordinator_client->closing = true;
    timer_set(coordinator_client->timer, NEVER);
    dial_cancel(coordinator_client->dial);
    if (coordinator_client->server &&
        coordinator_decision(server_coordinator(coordinator_client->server)).outcome)
        server_post(coordinator_client->server, NULL);
    else
        close_ports(coordinator_client);
}
