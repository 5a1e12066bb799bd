#include "rendezvous/coordinator/query.h"

#include "job/query.h"
#include "rendezvous/coordinator/membership.h"

#include <string.h>

enum {
    /* For one requester at a time. With more, its connection would take it for a stalled reader. */
    MAX_RELAYED_BYTES = 24 * 1024 * 1024,
    MAX_MISSING_NAMED = 1000,
};

void query_send_done(const struct peer *requester, const struct message *request,
                     const char *refusal)
{
    peer_send(requester, &(struct message){.kind = MESSAGE_DONE,
                                           .request_id = request->request_id,
                                           .text = refusal});
}

static uint32_t bit_of(const struct query_relay *relay, const struct relayed_query *query)
{
    return UINT32_C(1) << (query - relay->queries);
}

static void add_missing(struct relayed_query *query, const struct peer *node)
{
    if (query->missing.count < MAX_MISSING_NAMED)
        strlist_add(&query->arena, &query->missing, arena_strdup(&query->arena, peer_name(node)));
}

static void finish(struct query_relay *relay, struct relayed_query *query, bool sends_done)
{
    uint32_t bit = bit_of(relay, query);
    for (int i = 0; i < relay->peers->count; i++) {
        struct peer *peer = relay->peers->items[i];
        if (peer->owed_replies & bit)
            add_missing(query, peer);
        peer->owed_replies &= ~bit;
    }
    const char *missing = json_finish(json_texts(&query->missing), &query->arena);
    if (sends_done)
        peer_send(query->requester, &(struct message){.kind = MESSAGE_DONE,
                                                      .request_id = query->requester_id,
                                                      .payload = missing});
    arena_free(&query->arena);
    *query = (struct relayed_query){0};
}

static void stop_awaiting(struct query_relay *relay, struct relayed_query *query, struct peer *node)
{
    node->owed_replies &= ~bit_of(relay, query);
    if (--query->awaited == 0)
        finish(relay, query, true);
}

void query_relay_begin(struct query_relay *relay, struct peer *requester,
                       const struct message *message, millis now)
{
    struct relayed_query *query = relay->queries;
    while (query < relay->queries + MAX_RELAYED_QUERIES && query->requester)
        query++;
    if (query == relay->queries + MAX_RELAYED_QUERIES) {
        query_send_done(requester, message, "the job has too many queries at once");
        return;
    }
    *query = (struct relayed_query){.requester = requester,
                                    .requester_id = message->request_id,
                                    .id = ++relay->last_id,
                                    .deadline = now + QUERY_NODE_TIMEOUT};
    struct message relayed = *message;
    relayed.request_id = query->id;
    for (int i = 0; i < relay->peers->count; i++) {
        struct peer *peer = relay->peers->items[i];
        if (!peer_is_node(peer))
            continue;
        peer->owed_replies |= bit_of(relay, query);
        query->awaited++;
        peer_send(peer, &relayed);
    }
    if (query->awaited == 0)
        finish(relay, query, true);
}

static size_t bytes_relayed_to(const struct query_relay *relay, const struct peer *requester)
{
    size_t bytes = 0;
    for (int i = 0; i < MAX_RELAYED_QUERIES; i++)
        if (relay->queries[i].requester == requester)
            bytes += relay->queries[i].relayed_bytes;
    return bytes;
}

void query_relay_reply(struct query_relay *relay, struct peer *node, const struct message *reply)
{
    for (int i = 0; i < MAX_RELAYED_QUERIES; i++) {
        struct relayed_query *query = &relay->queries[i];
        if (query->id != reply->request_id || !(node->owed_replies & bit_of(relay, query)))
            continue;
        struct message relayed = *reply;
        relayed.request_id = query->requester_id;
        query->relayed_bytes += strlen(reply->payload);
        if (bytes_relayed_to(relay, query->requester) <= MAX_RELAYED_BYTES)
            peer_send(query->requester, &relayed);
        else
            add_missing(query, node);
        stop_awaiting(relay, query, node);
        return;
    }
}

void query_relay_forget(struct query_relay *relay, struct peer *peer)
{
    for (int i = 0; i < MAX_RELAYED_QUERIES; i++) {
        struct relayed_query *query = &relay->queries[i];
        if (query->requester == peer) {
            finish(relay, query, false);
        } else if (peer->owed_replies & bit_of(relay, query)) {
            add_missing(query, peer);
            stop_awaiting(relay, query, peer);
        }
    }
}

void query_relay_expire(struct query_relay *relay, millis now)
{
    for (int i = 0; i < MAX_RELAYED_QUERIES; i++)
        if (relay->queries[i].requester && now >= relay->queries[i].deadline)
            finish(relay, &relay->queries[i], true);
}

millis query_relay_due_at(const struct query_relay *relay)
{
    millis at = NEVER;
    for (int i = 0; i < MAX_RELAYED_QUERIES; i++)
        if (relay->queries[i].requester)
            at = clock_earlier(at, relay->queries[i].deadline);
    return at;
}

void query_relay_free(struct query_relay *relay)
{
    for (int i = 0; i < MAX_RELAYED_QUERIES; i++)
        arena_free(&relay->queries[i].arena);
}
