#include "ps/client/pipeline.h"

#include "base/log.h"

#include <sodium.h>
#include <stdlib.h>

struct pipeline_run {
    struct pipeline *pipeline;
    const struct pipeline_call *call;
    struct error *error; /* has a kind after the first refusal */
    struct long_wait silence;
    bool has_response; /* since `silence` began */
};

static bool open_conn(struct pipeline *pipeline, struct connect_options options,
                      struct shard_route *route, uint32_t *shards, struct error *error)
{
    struct control_conn control;
    struct wire_welcome welcome;
    struct pages shared = {0};
    options.client = pipeline->identity;
    options.shared = pipeline->servers.is_tcp_only ? NULL : &shared;
    if (!server_connect(&pipeline->servers, options, &control, &welcome, error))
        return false;
    *shards = welcome.shards;
    session_free(&control.session);
    struct data_conn_setup setup = {.fd = control.fd,
                                    .cipher = &control.session.cipher,
                                    .encrypted = welcome.encrypted,
                                    .shared = shared,
                                    .is_client = true,
                                    .suite = (enum cipher_suite)welcome.suite};
    if (!data_conn_open(&route->conn, setup))
        return fail(error, ERROR_FAILED, "out of memory");
    if (!server_check_for_loss(&pipeline->servers, route->server, route->seen, &welcome, error)) {
        data_conn_close(&route->conn);
        return false;
    }
    route->seen =
        (struct table_version){.run = welcome.on_loss == LOSS_UNCHECKED ? 0 : welcome.run};
    pipeline->can_be_full |= welcome.can_be_full != 0;
    return true;
}

static bool connect_to(struct pipeline *pipeline, size_t shard, struct long_wait wait,
                       struct error *error)
{
    struct shard_route *route = &pipeline->routes[shard];
    struct connect_options options = {.server = route->server,
                                      .shard =
                                          (uint32_t)shard - pipeline->first_shard[route->server],
                                      .wait = wait};
    uint32_t shards;
    if (!open_conn(pipeline, options, route, &shards, error))
        return false;
    if (shards != pipeline->first_shard[route->server + 1] - pipeline->first_shard[route->server])
        return fail_for_server(&pipeline->servers, route->server, error, ERROR_INVALID,
                               "it has started again with another number of threads");
    return true;
}

/* The welcome from its first shard says how many it has. */
static bool add_server(struct pipeline *pipeline, size_t server, struct long_wait wait,
                       struct error *error)
{
    struct shard_route route = {.server = server};
    uint32_t shards;
    if (!open_conn(pipeline, (struct connect_options){.server = server, .wait = wait}, &route,
                   &shards, error))
        return false;
    size_t first = pipeline->shards;
    pipeline->shards += shards;
    pipeline->first_shard[server + 1] = (uint32_t)pipeline->shards;
    pipeline->routes = xrealloc(pipeline->routes, pipeline->shards * sizeof *pipeline->routes);
    for (size_t i = 0; i < shards; i++) {
        route.partition =
            (struct partition){server * shards + i, (size_t)pipeline->servers.count * shards};
        pipeline->routes[first + i] = route;
        route = (struct shard_route){.conn.fd = -1, .server = server};
    }
    for (size_t i = 1; i < shards; i++)
        if (!connect_to(pipeline, first + i, wait, error))
            return false;
    return true;
}

bool pipeline_open(struct pipeline *pipeline, const struct server_list *servers,
                   struct error *error)
{
    struct long_wait wait = wait_begin(servers->timeout);
    *pipeline = (struct pipeline){.servers = *servers};
    pipeline->first_shard = xcalloc((size_t)servers->count + 1, sizeof *pipeline->first_shard);
    randombytes_buf(&pipeline->identity, sizeof pipeline->identity);
    for (size_t server = 0; server < (size_t)servers->count; server++) {
        if (!add_server(pipeline, server, wait, error)) {
            pipeline_close(pipeline);
            return false;
        }
    }
    pipeline->polls = xcalloc(pipeline->shards, sizeof *pipeline->polls);
    return true;
}

void pipeline_close(struct pipeline *pipeline)
{
    for (size_t shard = 0; shard < pipeline->shards; shard++)
        data_conn_close(&pipeline->routes[shard].conn);
    free(pipeline->first_shard);
    free(pipeline->routes);
    free(pipeline->polls);
}

static bool has_more_to_send(const struct shard_route *route)
{
    return route->sent < route->chunks &&
           route->sent - route->answered < data_conn_max_in_flight(&route->conn);
}

/* One chunk at a time, so that every shard has work while the next ones are built. */
static enum transfer_status send_chunk(const struct pipeline_run *run, size_t shard)
{
    struct shard_route *route = &run->pipeline->routes[shard];
    enum transfer_status status = data_conn_flush(&route->conn);
    if (status != TRANSFER_DONE || !has_more_to_send(route))
        return status;
    uint64_t sequence = route->sequence + route->sent + 1;
    struct data_header header = run->call->build(run->call->context, shard, route->sent++,
                                                 data_conn_payload_to_send(&route->conn, sequence));
    header.sequence = sequence;
    header.ends_call = route->sent == route->chunks;
    route->ever_sent = route->sent > route->ever_sent ? route->sent : route->ever_sent;
    data_conn_queue(&route->conn, header);
    return data_conn_flush(&route->conn);
}

static void on_refusal(struct pipeline_run *run, size_t shard)
{
    const struct data_conn *conn = &run->pipeline->routes[shard].conn;
    struct error reason;
    uint32_t kind = conn->header.count;
    error_set(&reason,
              kind == ERROR_INVALID || kind == ERROR_TABLE_FULL ? (enum error_kind)kind
                                                                : ERROR_FAILED,
              "%.*s", (int)conn->header.length, (const char *)data_conn_payload(conn));
    if (!run->error->kind)
        fail_for_server(&run->pipeline->servers, run->pipeline->routes[shard].server, run->error,
                        reason.kind, reason.message);
    for (size_t i = 0; i < run->pipeline->shards; i++)
        run->pipeline->routes[i].chunks = run->pipeline->routes[i].ever_sent;
}

static enum transfer_status receive_responses(struct pipeline_run *run, size_t shard)
{
    struct shard_route *route = &run->pipeline->routes[shard];
    const struct data_header *header = &route->conn.header;
    for (; route->answered < route->sent; route->answered++) {
        enum transfer_status status = data_conn_receive(&route->conn);
        if (status != TRANSFER_DONE)
            return status;
        if (header->sequence != route->sequence + route->answered + 1)
            return TRANSFER_BROKEN;
        route->seen.version = header->version;
        if (route->seen.run && run->pipeline->servers.seen)
            seen_versions_note(run->pipeline->servers.seen, route->server, route->seen);
        if (header->operation == OPERATION_REFUSED)
            on_refusal(run, shard);
        else if (!run->call->consume(run->call->context, shard, route->answered,
                                     data_conn_payload(&route->conn), header->length))
            return TRANSFER_BROKEN;
        run->has_response = true;
    }
    return TRANSFER_DONE;
}

static bool check_timeout(struct pipeline_run *run, size_t shard)
{
    const struct server_list *servers = &run->pipeline->servers;
    if (run->has_response)
        run->silence = wait_begin(servers->timeout);
    run->has_response = false;
    if (wait_timed_out(&run->silence))
        return fail_for_server(servers, run->pipeline->routes[shard].server, run->error,
                               ERROR_UNAVAILABLE, "it has not answered in time (timeout)");
    return true;
}

static bool reconnect(struct pipeline_run *run, size_t shard)
{
    struct shard_route *route = &run->pipeline->routes[shard];
    data_conn_close(&route->conn);
    route->sent = route->answered;
    if (!check_timeout(run, shard))
        return false;
    return connect_to(run->pipeline, shard, run->silence, run->error);
}

static bool advance(struct pipeline_run *run, size_t shard)
{
    const struct shard_route *route = &run->pipeline->routes[shard];
    struct pollfd *wanted = &run->pipeline->polls[shard];
    enum transfer_status status = wanted->revents ? send_chunk(run, shard) : TRANSFER_WAITING;
    if (status != TRANSFER_BROKEN && (wanted->revents & ~POLLOUT))
        status = receive_responses(run, shard);
    if (status == TRANSFER_BROKEN && !reconnect(run, shard))
        return false;
    bool sends = route->conn.sent < route->conn.to_send || has_more_to_send(route);
    *wanted = (struct pollfd){route->answered < route->chunks ? route->conn.fd : -1,
                              (short)(POLLIN | (sends ? POLLOUT : 0))};
    return true;
}

static bool poll_shards(struct pipeline_run *run, size_t awaited)
{
    struct pipeline *pipeline = run->pipeline;
    if (!check_timeout(run, awaited))
        return false;
    if (wait_should_log(&run->silence))
        log_info("waiting for server %zu to answer", pipeline->routes[awaited].server);
    if (poll(pipeline->polls, pipeline->shards, WAIT_SLICE_MS) > 0)
        return true;
    return wait_may_continue(run->error);
}

static bool run_to_completion(struct pipeline_run *run)
{
    struct pipeline *pipeline = run->pipeline;
    for (;;) {
        size_t awaited = pipeline->shards;
        for (size_t shard = 0; shard < pipeline->shards; shard++)
            if (!advance(run, shard))
                return false;
        for (size_t shard = 0; shard < pipeline->shards; shard++)
            if (pipeline->routes[shard].answered < pipeline->routes[shard].chunks)
                awaited = shard;
        if (awaited == pipeline->shards)
            return true;
        if (!poll_shards(run, awaited))
            return false;
    }
}

bool pipeline_execute(struct pipeline *pipeline, const struct pipeline_call *call,
                      struct error *error)
{
    for (size_t shard = 0; shard < pipeline->shards; shard++) {
        struct shard_route *route = &pipeline->routes[shard];
        route->sequence += route->ever_sent;
        route->sent = route->ever_sent = route->answered = 0;
        route->chunks = call->count_chunks(call->context, shard);
        pipeline->polls[shard].revents = POLLOUT;
    }
    error->kind = 0;
    pipeline->is_broken = !run_to_completion(&(struct pipeline_run){
        .pipeline = pipeline, .call = call, .error = error, .has_response = true});
    return error->kind == 0;
}
