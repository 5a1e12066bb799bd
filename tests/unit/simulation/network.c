/* Connections as TCP has them: in order, late where packets are lost, and still under a partition.
 */
#include "cluster.h"

#include <stdlib.h>

enum {
    MAX_LATENCY = 20,
    FIRST_RETRANSMISSION = 200,
};

bool machines_can_talk(const struct machine *a, const struct machine *b)
{
    return a == b || (a->powered && b->powered && !a->cut_off && !b->cut_off);
}

struct wire *wire_connect(struct machine *node, struct machine *coordinator)
{
    struct wire *wire = xcalloc(1, sizeof *wire);
    *wire = (struct wire){
        .next = node->cluster->wires, .ends = {node, coordinator}, .open = {true, true}};
    wire->serial = coordinator->serial;
    wire->peer = coordinator_connect(coordinator->coordinator, wire, coordinator->address,
                                     node->cluster->now);
    return node->cluster->wires = wire;
}

void wire_send(struct wire *wire, enum side to, const struct message *message)
{
    struct cluster *cluster = wire->ends[to]->cluster;
    struct packet *packet = xcalloc(1, sizeof *packet);
    packet->arrives_at = cluster->now;
    if (wire->ends[0] != wire->ends[1]) {
        packet->arrives_at += cluster_random(cluster, MAX_LATENCY);
        for (millis wait = FIRST_RETRANSMISSION;
             cluster_random(cluster, 100) < cluster->loss_percent; wait *= 2)
            packet->arrives_at += clock_earlier(wait, NODE_TIMEOUT);
    }
    if (message)
        message_encode(message, &packet->bytes);
    struct packet **last = &wire->towards[to];
    while (*last)
        last = &(*last)->next;
    *last = packet;
}

void wire_close(struct wire *wire, enum side side, bool silently)
{
    if (wire->open[side] && !silently)
        wire_send(wire, side == NODE_SIDE ? COORDINATOR_SIDE : NODE_SIDE, NULL);
    wire->open[side] = false;
}

static void deliver(struct wire *wire, enum side side, const struct message *message)
{
    struct machine *machine = wire->ends[side];
    struct cluster *cluster = machine->cluster;
    if (side == NODE_SIDE && message) {
        member_receive(&machine->member, message, cluster->now);
    } else if (side == NODE_SIDE) {
        machine->closed_revision = wire->revision;
        member_disconnected(&machine->member, cluster->now);
    } else if (message) {
        machine->knows_latest |= message->kind == MESSAGE_HELLO && !machine->has_recorded &&
                                 message->hello.last.generation >= cluster->highest_planned;
        coordinator_receive(machine->coordinator, wire->peer, message, cluster->now);
    } else {
        wire_close(wire, side, false);
        coordinator_disconnect(machine->coordinator, wire->peer, cluster->now);
    }
}

void machine_reset_connection(struct machine *machine, enum side side)
{
    struct wire *wire = machine->wire;
    if (!wire || !wire->open[side] || wire->ends[0] == wire->ends[1] ||
        machine->cluster->now < wire->ends[side]->stalled_until)
        return;
    wire_close(wire, side, true);
    deliver(wire, side, NULL);
}

static struct buffer take_packet(struct wire *wire, enum side side)
{
    struct packet *packet = wire->towards[side];
    struct buffer bytes = packet->bytes;
    wire->towards[side] = packet->next;
    free(packet);
    return bytes;
}

static millis step_side(struct wire *wire, enum side side)
{
    struct machine *machine = wire->ends[side];
    struct cluster *cluster = machine->cluster;
    if (!wire->towards[side] || !wire->open[side] ||
        !machines_can_talk(wire->ends[0], wire->ends[1]))
        return NEVER;
    millis at = clock_later(wire->towards[side]->arrives_at, machine->stalled_until);
    if (cluster->now < at)
        return at;
    struct buffer bytes = take_packet(wire, side);
    struct message message;
    struct arena arena = {0};
    CHECK(cluster, !bytes.length ||
                       message_decode((struct frame){bytes.data, bytes.length}, &arena, &message));
    deliver(wire, side, bytes.length ? &message : NULL);
    arena_free(&arena);
    buffer_free(&bytes);
    return cluster->now;
}

static void wire_free(struct wire *wire)
{
    for (enum side side = NODE_SIDE; side <= COORDINATOR_SIDE; side++) {
        while (wire->towards[side]) {
            struct buffer bytes = take_packet(wire, side);
            buffer_free(&bytes);
        }
    }
    free(wire);
}

millis wires_step(struct cluster *cluster)
{
    millis next = NEVER;
    for (struct wire **at = &cluster->wires, *wire; (wire = *at);) {
        if (!wire->open[NODE_SIDE] && !wire->open[COORDINATOR_SIDE]) {
            *at = wire->next;
            wire_free(wire);
            continue;
        }
        next = clock_earlier(next, step_side(wire, COORDINATOR_SIDE));
        next = clock_earlier(next, step_side(wire, NODE_SIDE));
        at = &wire->next;
    }
    return next;
}

void wires_free(struct cluster *cluster)
{
    for (struct wire *wire; (wire = cluster->wires); wire_free(wire))
        cluster->wires = wire->next;
}
