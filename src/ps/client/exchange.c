#include "ps/client/exchange.h"

#include "base/say.h"
#include "ps/client/greeting.h"

#include <sodium.h>
#include <stdlib.h>

enum {
    NOTICE_AFTER = 5000,
    LONGEST_PAUSE = 500,
    MOST_SHARDS_ON_A_SERVER = 4096,
};

struct run {
    struct exchange *exchange;
    const struct call *call;
    struct error *error; /* with a status after the first refusal */
    millis quiet_since;
    bool has_told;
};

static bool blame(const struct exchange *exchange, size_t server, struct error *error, int status,
                  const char *problem)
{
    struct arena arena = {0};
    struct endpoint at = exchange->setup.servers[server];
    error_set(error, status, "server %zu at %s: %s", server,
              endpoint_format(&arena, at.host, at.port), arena_strdup(&arena, problem));
    arena_free(&arena);
    return false;
}

static bool check_welcome(struct exchange *exchange, size_t server,
                          const struct wire_welcome *welcome, struct error *error)
{
    if (!exchange->shards_on_each && welcome->shards <= MOST_SHARDS_ON_A_SERVER)
        exchange->shards_on_each = welcome->shards;
    if (welcome->index != server || welcome->servers != (uint32_t)exchange->setup.server_count)
        return refuse(error, "it is server %u of %u, and this worker's list has %d", welcome->index,
                      welcome->servers, exchange->setup.server_count);
    if (welcome->shards != exchange->shards_on_each || welcome->shards == 0)
        return refuse(error, "it has %u threads, and server 0 has %zu; all must have as many",
                      welcome->shards, exchange->shards_on_each);
    return welcome->encrypted || !exchange->setup.encrypted || refuse(error, "it does not encrypt");
}

static bool connect_to(struct exchange *exchange, size_t shard, struct link *link, millis since,
                       struct error *error)
{
    size_t each = exchange->shards_on_each ? exchange->shards_on_each : 1;
    size_t server = shard / each;
    struct wire_hello hello = {WIRE_NAME, WIRE_VERSION, (uint32_t)(shard % each),
                               exchange->identity, exchange->setup.encrypted};
    struct wire_welcome welcome;
    for (bool has_told = false;;) {
        if (greet_shard(link, exchange->setup.servers[server], &exchange->token, hello, &welcome,
                        error) &&
            check_welcome(exchange, server, &welcome, error))
            return true;
        link_close(link);
        millis waited = clock_now() - since;
        blame(exchange, server, error, error->status, error->message);
        if (error->status != STATUS_TIMED_OUT || waited >= exchange->setup.patience)
            return false;
        if (waited >= NOTICE_AFTER && !has_told)
            say(SAY_INFO, "waiting for %s", error->message);
        has_told = waited >= NOTICE_AFTER;
        poll(NULL, 0, (int)clock_earlier(1 + waited / 8, LONGEST_PAUSE));
    }
}

bool exchange_open(struct exchange *exchange, const struct exchange_setup *setup,
                   struct error *error)
{
    struct link first = {.fd = -1};
    millis since = clock_now();
    *exchange = (struct exchange){.setup = *setup};
    token_make(&exchange->token, setup->token);
    randombytes_buf(&exchange->identity, sizeof exchange->identity);
    if (!connect_to(exchange, 0, &first, since, error))
        return false;
    exchange->shards = exchange->shards_on_each * (size_t)setup->server_count;
    exchange->routes = xcalloc(exchange->shards, sizeof *exchange->routes);
    exchange->polls = xcalloc(exchange->shards, sizeof *exchange->polls);
    for (size_t shard = 0; shard < exchange->shards; shard++)
        exchange->routes[shard].link = shard ? (struct link){.fd = -1} : first;
    for (size_t shard = 1; shard < exchange->shards; shard++) {
        if (!connect_to(exchange, shard, &exchange->routes[shard].link, since, error)) {
            exchange_close(exchange);
            return false;
        }
    }
    return true;
}

void exchange_close(struct exchange *exchange)
{
    for (size_t shard = 0; shard < exchange->shards; shard++)
        link_close(&exchange->routes[shard].link);
    free(exchange->routes);
    free(exchange->polls);
}

static bool has_more_to_send(const struct route *route)
{
    return route->sent < route->pieces && route->sent - route->answered < MOST_IN_FLIGHT;
}

/* One piece at a time, so that every shard has work while the next ones are built. */
static enum transfer send_piece(const struct run *run, size_t shard)
{
    struct route *route = &run->exchange->routes[shard];
    enum transfer transfer = link_flush(&route->link);
    if (transfer != TRANSFER_DONE || !has_more_to_send(route))
        return transfer;
    struct header header = run->call->build(run->call->context, shard, route->sent,
                                            link_payload_to_send(&route->link));
    header.sequence = route->sequence + ++route->sent;
    route->ever_sent = route->sent > route->ever_sent ? route->sent : route->ever_sent;
    link_post(&route->link, header);
    return link_flush(&route->link);
}

static void take_refusal(struct run *run, size_t shard)
{
    const struct link *link = &run->exchange->routes[shard].link;
    struct error reason;
    error_set(&reason, link->header.count == STATUS_USAGE ? STATUS_USAGE : STATUS_INTERNAL, "%.*s",
              (int)link->header.length, (const char *)link_payload(link));
    if (!run->error->status)
        blame(run->exchange, shard / run->exchange->shards_on_each, run->error, reason.status,
              reason.message);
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
        if (header->operation == OPERATION_REFUSED)
            take_refusal(run, shard);
        else if (!run->call->take(run->call->context, shard, route->answered,
                                  link_payload(&route->link), header->length))
            return TRANSFER_BROKEN;
        run->quiet_since = NEVER;
    }
    return TRANSFER_DONE;
}

static bool give_up(struct run *run, size_t shard)
{
    return blame(run->exchange, shard / run->exchange->shards_on_each, run->error, STATUS_TIMED_OUT,
                 "it has not answered in time");
}

static bool mend(struct run *run, size_t shard)
{
    struct route *route = &run->exchange->routes[shard];
    struct error error;
    link_close(&route->link);
    route->sent = route->answered;
    run->quiet_since = clock_earlier(run->quiet_since, clock_now());
    if (clock_now() - run->quiet_since >= run->exchange->setup.patience)
        return give_up(run, shard);
    if (connect_to(run->exchange, shard, &route->link, run->quiet_since, &error))
        return true;
    *run->error = error;
    return false;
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
    millis now = clock_now();
    run->quiet_since = clock_earlier(run->quiet_since, now);
    millis left = run->quiet_since + exchange->setup.patience - now;
    if (left <= 0)
        return give_up(run, awaited);
    if (now - run->quiet_since >= NOTICE_AFTER && !run->has_told) {
        run->has_told = true;
        say(SAY_INFO, "waiting for server %zu to answer", awaited / exchange->shards_on_each);
    }
    poll(exchange->polls, exchange->shards, (int)clock_earlier(left, NOTICE_AFTER));
    return true;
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

bool exchange_is_usable(const struct exchange *exchange, struct error *error)
{
    return !exchange->is_spent ||
           fail(error, STATUS_INTERNAL, "this client has lost a server, and cannot go on");
}

bool exchange_run(struct exchange *exchange, const struct call *call, struct error *error)
{
    if (!exchange_is_usable(exchange, error))
        return false;
    for (size_t shard = 0; shard < exchange->shards; shard++) {
        struct route *route = &exchange->routes[shard];
        route->sequence += route->ever_sent;
        route->sent = route->ever_sent = route->answered = 0;
        route->pieces = call->count_pieces(call->context, shard);
        exchange->polls[shard].revents = POLLOUT;
    }
    error->status = 0;
    exchange->is_spent = !carry_out(&(struct run){exchange, call, error, NEVER});
    return error->status == 0;
}
