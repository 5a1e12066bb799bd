#include "ps/client/exchange.h"

#include "base/log.h"

#include <sodium.h>
#include <stdlib.h>

struct run {
    struct exchange *exchange;
    const struct call *call;
    struct error *error; /* with a status after the first refusal */
    struct wait silence;
    bool has_heard; /* since that began */
};

static size_t shards_on(const struct exchange *exchange, size_t server)
{
    return exchange->firsts[server + 1] - exchange->firsts[server];
}

static bool open_link(struct exchange *exchange, struct approach approach, struct route *route,
                      uint32_t *shards, struct error *error)
{
    struct line line;
    struct wire_welcome welcome;
    struct pages shared = {0};
    approach.client = exchange->identity;
    approach.shared = exchange->servers.keeps_to_tcp ? NULL : &shared;
    if (!server_reach(&exchange->servers, approach, &line, &welcome, error))
        return false;
    *shards = welcome.shards;
    session_free(&line.session);
    struct link_setup setup = {.fd = line.fd,
                               .cipher = &line.session.cipher,
                               .encrypted = welcome.encrypted,
                               .shared = shared,
                               .is_client = true,
                               .suite = (enum cipher_suite)welcome.suite};
    if (!link_open(&route->link, setup))
        return fail(error, ERROR_FAILED, "out of memory");
    if (!server_check_for_loss(&exchange->servers, route->server, route->seen, &welcome, error)) {
        link_close(&route->link);
        return false;
    }
    route->seen =
        (struct table_version){.run = welcome.on_loss == LOSS_UNCHECKED ? 0 : welcome.run};
    exchange->can_be_full |= welcome.can_be_full != 0;
    return true;
}

static bool connect_to(struct exchange *exchange, size_t shard, struct wait wait,
                       struct error *error)
{
    struct route *route = &exchange->routes[shard];
    struct approach approach = {route->server, (uint32_t)shard - exchange->firsts[route->server],
                                .wait = wait};
    uint32_t shards;
    return open_link(exchange, approach, route, &shards, error) &&
           (shards == shards_on(exchange, route->server) ||
            server_blame(&exchange->servers, route->server, error, ERROR_INVALID,
                         "it has started again with another number of threads"));
}

/* The link to its first shard tells how many it has. */
static bool add_server(struct exchange *exchange, size_t server, struct wait wait,
                       struct error *error)
{
    struct route route = {.server = server};
    uint32_t shards;
    if (!open_link(exchange, (struct approach){server, .wait = wait}, &route, &shards, error))
        return false;
    size_t first = exchange->shards;
    exchange->shards += shards;
    exchange->firsts[server + 1] = (uint32_t)exchange->shards;
    exchange->routes = xrealloc(exchange->routes, exchange->shards * sizeof *exchange->routes);
    for (size_t i = 0; i < shards; i++) {
        route.share = (struct share){server * shards + i, (size_t)exchange->servers.count * shards};
        exchange->routes[first + i] = route;
        route = (struct route){.link.fd = -1, .server = server};
    }
    for (size_t i = 1; i < shards; i++)
        if (!connect_to(exchange, first + i, wait, error))
            return false;
    return true;
}

bool exchange_open(struct exchange *exchange, const struct server_list *servers,
                   struct error *error)
{
    struct wait wait = wait_begin(servers->patience);
    *exchange = (struct exchange){.servers = *servers};
    exchange->firsts = xcalloc((size_t)servers->count + 1, sizeof *exchange->firsts);
    randombytes_buf(&exchange->identity, sizeof exchange->identity);
    for (size_t server = 0; server < (size_t)servers->count; server++) {
        if (!add_server(exchange, server, wait, error)) {
            exchange_close(exchange);
            return false;
        }
    }
    exchange->polls = xcalloc(exchange->shards, sizeof *exchange->polls);
    return true;
}

void exchange_close(struct exchange *exchange)
{
    for (size_t shard = 0; shard < exchange->shards; shard++)
        link_close(&exchange->routes[shard].link);
    free(exchange->firsts);
    free(exchange->routes);
    free(exchange->polls);
}

static bool has_more_to_send(const struct route *route)
{
    return route->sent < route->pieces &&
           route->sent - route->answered < link_most_in_flight(&route->link);
}

/* One piece at a time, so that every shard has work while the next ones are built. */
static enum transfer send_piece(const struct run *run, size_t shard)
{
    struct route *route = &run->exchange->routes[shard];
    enum transfer transfer = link_flush(&route->link);
    if (transfer != TRANSFER_DONE || !has_more_to_send(route))
        return transfer;
    uint64_t sequence = route->sequence + route->sent + 1;
    struct header header = run->call->build(run->call->context, shard, route->sent++,
                                            link_payload_to_send(&route->link, sequence));
    header.sequence = sequence;
    header.ends_call = route->sent == route->pieces;
    route->ever_sent = route->sent > route->ever_sent ? route->sent : route->ever_sent;
    link_post(&route->link, header);
    return link_flush(&route->link);
}

static void take_refusal(struct run *run, size_t shard)
{
    const struct link *link = &run->exchange->routes[shard].link;
    struct error reason;
    uint32_t status = link->header.count;
    error_set(&reason,
              status == ERROR_INVALID || status == ERROR_TABLE_FULL ? (enum error_kind)status
                                                                    : ERROR_FAILED,
              "%.*s", (int)link->header.length, (const char *)link_payload(link));
    if (!run->error->kind)
        server_blame(&run->exchange->servers, run->exchange->routes[shard].server, run->error,
                     reason.kind, reason.message);
    for (size_t i = 0; i < run->exchange->shards; i++)
        run->exchange->routes[i].pieces = run->exchange->routes[i].ever_sent;
}

static enum transfer take_answers(struct run *run, size_t shard)
{
    struct route *route = &run->exchange->routes[shard];
    const struct header *header = &route->link.header;
    for (; route->answered < route->sent; route->answered++) {
        enum transfer transfer = link_receive(&route->link);
        if (transfer != TRANSFER_DONE)
            return transfer;
        if (header->sequence != route->sequence + route->answered + 1)
            return TRANSFER_BROKEN;
        route->seen.version = header->version;
        if (route->seen.run && run->exchange->servers.seen)
            seen_versions_note(run->exchange->servers.seen, route->server, route->seen);
        if (header->operation == OPERATION_REFUSED)
            take_refusal(run, shard);
        else if (!run->call->take(run->call->context, shard, route->answered,
                                  link_payload(&route->link), header->length))
            return TRANSFER_BROKEN;
        run->has_heard = true;
    }
    return TRANSFER_DONE;
}

static bool has_patience(struct run *run, size_t shard)
{
    const struct server_list *servers = &run->exchange->servers;
    if (run->has_heard)
        run->silence = wait_begin(servers->patience);
    run->has_heard = false;
    return !wait_is_over(&run->silence) ||
           server_blame(servers, run->exchange->routes[shard].server, run->error, ERROR_TIMED_OUT,
                        "it has not answered in time (timeout)");
}

static bool mend(struct run *run, size_t shard)
{
    struct route *route = &run->exchange->routes[shard];
    link_close(&route->link);
    route->sent = route->answered;
    return has_patience(run, shard) && connect_to(run->exchange, shard, run->silence, run->error);
}

static bool advance(struct run *run, size_t shard)
{
    const struct route *route = &run->exchange->routes[shard];
    struct pollfd *wanted = &run->exchange->polls[shard];
    bool broken = wanted->revents &&
                  (send_piece(run, shard) == TRANSFER_BROKEN ||
                   ((wanted->revents & ~POLLOUT) && take_answers(run, shard) == TRANSFER_BROKEN));
    if (broken && !mend(run, shard))
        return false;
    bool sends = route->link.sent < route->link.to_send || has_more_to_send(route);
    *wanted = (struct pollfd){route->answered < route->pieces ? route->link.fd : -1,
                              (short)(POLLIN | (sends ? POLLOUT : 0))};
    return true;
}

static bool await_shards(struct run *run, size_t awaited)
{
    struct exchange *exchange = run->exchange;
    if (!has_patience(run, awaited))
        return false;
    if (wait_is_news(&run->silence))
        log_info("waiting for server %zu to answer", exchange->routes[awaited].server);
    return poll(exchange->polls, exchange->shards, WAIT_SLICE) > 0 || waiting_goes_on(run->error);
}

static bool carry_out(struct run *run)
{
    struct exchange *exchange = run->exchange;
    for (;;) {
        size_t awaited = exchange->shards;
        for (size_t shard = 0; shard < exchange->shards; shard++)
            if (!advance(run, shard))
                return false;
        for (size_t shard = 0; shard < exchange->shards; shard++)
            if (exchange->routes[shard].answered < exchange->routes[shard].pieces)
                awaited = shard;
        if (awaited == exchange->shards)
            return true;
        if (!await_shards(run, awaited))
            return false;
    }
}

bool exchange_run(struct exchange *exchange, const struct call *call, struct error *error)
{
    for (size_t shard = 0; shard < exchange->shards; shard++) {
        struct route *route = &exchange->routes[shard];
        route->sequence += route->ever_sent;
        route->sent = route->ever_sent = route->answered = 0;
        route->pieces = call->count_pieces(call->context, shard);
        exchange->polls[shard].revents = POLLOUT;
    }
    error->kind = 0;
    exchange->is_spent = !carry_out(&(struct run){exchange, call, error, .has_heard = true});
    return error->kind == 0;
}
