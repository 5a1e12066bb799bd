/* What lies around a coordinator: finding it, beacons, and etcd. */
#include "cluster.h"

#include <stdlib.h>

enum {
    PAUSE_BETWEEN_TRIES = 300,
    LONGEST_WRITE = 50,
};

static void send_down(void *link, const struct message *message)
{
    struct wire *wire = link;
    struct machine *machine = wire->ends[COORDINATOR_SIDE];
    struct cluster *cluster = machine->cluster;
    if (message->kind == MESSAGE_PLAN) {
        cluster->forgot |= !machine->knows_latest && cluster->highest_planned >= 0;
        machine->knows_latest = true;
        if (message->placement.generation > cluster->highest_planned)
            cluster->highest_planned = message->placement.generation;
    }
    wire_send(wire, NODE_SIDE, message);
}

static void hang_up_on(void *link)
{
    wire_close(link, COORDINATOR_SIDE, false);
}

static void look_for(void *context, const struct stray *stray)
{
    struct machine *machine = context;
    struct stray *kept = &machine->strays[machine->stray_count++ % (int)COUNT_OF(machine->strays)];
    *kept = *stray;
    kept->address =
        machine->cluster->machines[strtol(stray->address + sizeof "10.0.0", NULL, 10)].address;
}

static void record(void *context, const struct history *history)
{
    struct machine *machine = context;
    machine->to_record = *history;
    machine->record_at = machine->cluster->now + cluster_chance(machine->cluster, LONGEST_WRITE);
}

void machine_serve(struct machine *machine, struct coordinator_setup setup)
{
    static const struct coordinator_effects plain = {send_down, hang_up_on, look_for};
    static const struct coordinator_effects elected = {send_down, hang_up_on, look_for, record};
    struct cluster *cluster = machine->cluster;
    setup.effects = cluster->topology == COORDINATOR_ELECTED ? &elected : &plain;
    setup.context = machine;
    setup.hosted = machine->index != HEAD;
    machine->coordinator = coordinator_new(&setup, cluster->now);
    machine->knows_latest = cluster->topology == COORDINATOR_ELECTED;
    machine->stray_count = 0;
    machine->record_at = NEVER;
    machine->renew_at = cluster->topology == COORDINATOR_ELECTED ? cluster->now : NEVER;
    machine->has_served = true;
}

void machine_stop_serving(struct machine *machine)
{
    for (struct wire *wire = machine->cluster->wires; wire; wire = wire->next)
        if (wire->ends[COORDINATOR_SIDE] == machine)
            wire_close(wire, COORDINATOR_SIDE, !machine->powered);
    coordinator_free(machine->coordinator);
    machine->coordinator = NULL;
}

static bool refuses_connections(const struct machine *asking, const struct machine *machine,
                                int life)
{
    return machines_can_talk(asking, machine) && (!machine->alive || machine->life != life);
}

static bool reaches_etcd(const struct machine *machine)
{
    return !machine->cut_off && !machine->cut_off_etcd;
}

static struct machine *campaign(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    if (!reaches_etcd(machine))
        return NULL;
    struct machine *holder = cluster->now < cluster->etcd.expires_at ? cluster->etcd.holder : NULL;
    bool is_dead = !holder || (machine->hung_up_revision == cluster->etcd.revision &&
                               refuses_connections(machine, holder, cluster->etcd.holder_life));
    if (!is_dead && cluster->etcd.holder_life != machine->life)
        return holder->life == cluster->etcd.holder_life ? holder : NULL;
    cluster->etcd.holder = machine;
    cluster->etcd.holder_life = machine->life;
    cluster->etcd.expires_at = cluster->now + NODE_TIMEOUT;
    machine->revision = ++cluster->etcd.revision;
    machine_serve(machine, (struct coordinator_setup){.has_record = cluster->etcd.has_record,
                                                      .record = cluster->etcd.record,
                                                      .host_is_dead = is_dead,
                                                      .leases_are_out = !holder});
    coordinator_limit_authority(machine->coordinator, cluster->etcd.expires_at);
    return machine;
}

void machine_seek(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    struct machine *target = &cluster->machines[cluster->topology == COORDINATOR_ALONE ? HEAD : 0];
    if (cluster->topology == COORDINATOR_ELECTED)
        target = campaign(machine);
    else if (target == machine)
        machine_serve(machine, (struct coordinator_setup){.host_is_dead = !machine->has_served});
    machine->seek_at = cluster->now + 1 + cluster_chance(cluster, PAUSE_BETWEEN_TRIES);
    if (!target || !target->coordinator || !machines_can_talk(machine, target) ||
        cluster->now < target->stalled_until || coordinator_ruling(target->coordinator).outcome) {
        member_note_obstacle(&machine->member, "no way through", cluster->now);
        return;
    }
    machine->seek_at = NEVER;
    machine->wire = wire_connect(machine, target);
    machine->wire->revision = target->revision;
    member_connected(&machine->member, machine->address, cluster->now);
}

static bool holds_office(const struct machine *machine)
{
    const struct cluster *cluster = machine->cluster;
    return cluster->etcd.revision == machine->revision && cluster->now < cluster->etcd.expires_at;
}

static void call_etcd(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    bool recording = cluster->now >= machine->record_at;
    machine->renew_at = cluster->now + NODE_TIMEOUT / 10;
    machine->record_at = recording ? machine->renew_at : machine->record_at;
    if (!reaches_etcd(machine))
        return;
    if (!holds_office(machine)) {
        member_disconnected(&machine->member, cluster->now);
        return;
    }
    cluster->etcd.expires_at = cluster->now + NODE_TIMEOUT;
    coordinator_limit_authority(machine->coordinator, cluster->etcd.expires_at);
    if (recording) {
        cluster->etcd.has_record = true;
        cluster->etcd.record = machine->to_record;
        machine->record_at = NEVER;
        coordinator_recorded(machine->coordinator, machine->to_record.generation, cluster->now);
    }
}

static void try_beacons(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    for (int i = 0; i < machine->stray_count && i < (int)COUNT_OF(machine->strays); i++) {
        struct stray *stray = &machine->strays[i];
        const struct machine *owner =
            &cluster->machines[strtol(stray->address + sizeof "10.0.0", NULL, 10)];
        if (cluster->now >= stray->until ||
            !refuses_connections(machine, owner, stray->beacon_port))
            continue;
        stray->until = 0;
        coordinator_stray_is_dead(machine->coordinator, stray->generation, stray->node_rank,
                                  cluster->now);
    }
}

static bool has_peers(const struct machine *machine)
{
    for (const struct wire *wire = machine->cluster->wires; wire; wire = wire->next)
        if (wire->ends[COORDINATOR_SIDE] == machine && wire->open[COORDINATOR_SIDE])
            return true;
    return false;
}

millis coordinator_step(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    if (machine->coordinator &&
        cluster->now >= clock_earlier(machine->renew_at, machine->record_at))
        call_etcd(machine);
    if (!machine->coordinator)
        return NEVER;
    try_beacons(machine);
    if (cluster->now >= coordinator_wake_at(machine->coordinator))
        coordinator_tick(machine->coordinator, cluster->now);
    if (coordinator_ruling(machine->coordinator).outcome && !has_peers(machine) &&
        machine->index == HEAD) {
        machine->status = coordinator_ruling(machine->coordinator).status;
        machine_kill(machine, false);
        return cluster->now;
    }
    return clock_earlier(coordinator_wake_at(machine->coordinator),
                         clock_earlier(machine->renew_at, machine->record_at));
}
