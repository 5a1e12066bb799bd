#include "rendezvous/coordinator/peers.h"

#include <stdlib.h>

struct peer *peer_table_add(struct peer_table *table, struct peer peer)
{
    if (table->count == table->capacity) {
        table->capacity = table->capacity * 2 + 4;
        table->items = xrealloc(table->items, (size_t)table->capacity * sizeof(struct peer *));
    }
    struct peer *added = xcalloc(1, sizeof *added);
    *added = peer;
    added->index = table->count++;
    added->arrival = table->arrivals++;
    table->items[added->index] = added;
    return added;
}

static void peer_free(struct peer *peer)
{
    free((char *)peer->hello.host);
    free((char *)peer->hello.address);
    free((char *)peer->hello.devices);
    free((char *)peer->ports.worker_ports);
    free(peer->name);
    free(peer->local_address);
    free(peer->quarantine_reason);
    free(peer);
}

void peer_table_remove(struct peer_table *table, struct peer *peer)
{
    struct peer *last = table->items[--table->count];
    last->index = peer->index;
    table->items[last->index] = last;
    peer_free(peer);
}

void peer_table_free(struct peer_table *table)
{
    for (int i = 0; i < table->count; i++)
        peer_free(table->items[i]);
    free(table->items);
}

void peer_set_state(struct peer_table *table, struct peer *peer, enum peer_state state)
{
    int change = (state == PEER_ADMITTED) - (peer->state == PEER_ADMITTED);
    peer->state = state;
    if (change == 0)
        return;
    table->admitted += change;
    table->ready += change * peer->is_ready;
    for (int role = 0; role < ROLE_COUNT; role++)
        table->nodes_with.of[role] += peer->hello.counts.of[role] > 0 ? change : 0;
    if (peer->hello.rank >= 0)
        table->by_rank[peer->hello.rank] = change > 0 ? peer : NULL;
}

void peer_set_ready(struct peer_table *table, struct peer *peer, bool is_ready)
{
    if (peer->state == PEER_ADMITTED)
        table->ready += is_ready - peer->is_ready;
    peer->is_ready = is_ready;
}

void peer_set_hello(struct peer *peer, const struct hello *hello)
{
    struct arena arena = {0};
    peer->hello = *hello;
    peer->hello.config = (struct job_config){0};
    peer->hello.host = xstrdup(hello->host);
    peer->hello.address = xstrdup(hello->address);
    peer->hello.devices = xstrdup(hello->devices ? hello->devices : "");
    peer->name = xstrdup(arena_printf(&arena, "%s (%s)", hello->host, hello->address));
    arena_free(&arena);
}

void peer_set_ports(struct peer *peer, const struct reserved_ports *ports)
{
    free((char *)peer->ports.worker_ports);
    peer->ports = *ports;
    peer->ports.worker_ports = xstrdup(ports->worker_ports);
}

void peer_send(const struct peer *peer, const struct message *message)
{
    peer->send(peer->link, message);
}

void peer_send_notice(const struct peer *peer, const char *text)
{
    peer_send(peer, &(struct message){.kind = MESSAGE_NOTICE, .text = text});
}

void peer_table_send_to_admitted(const struct peer_table *table, const struct message *message)
{
    for (int i = 0; i < table->count; i++)
        if (table->items[i]->state == PEER_ADMITTED)
            peer_send(table->items[i], message);
}
