/* Models of a coordinator's surroundings: finding it, its file, liveness probes, and etcd. */
#include "cluster.h"

#include <stdlib.h>

enum {
    PAUSE_BETWEEN_TRIES = 300,
    MAX_WRITE_TIME = 50,
};

static void send_to_node(void *link, const struct message *message)
{
    struct wire *wire = link;
    if (message->kind == MESSAGE_PLAN)
        check_announcement(wire->ends[COORDINATOR_SIDE], &message->placement);
    wire_send(wire, NODE_SIDE, message);
}

static void disconnect_peer(void *link)
{
    wire_close(link, COORDINATOR_SIDE, false);
}

static struct machine *machine_at(struct cluster *cluster, const char *address)
{
    return &cluster->machines[strtol(address + sizeof "10.0.0", NULL, 10)];
}

static void probe_launcher(void *context, const struct liveness_address *launcher, millis until)
{
    struct machine *machine = context;
    machine->probes[machine->probe_count++ % (int)COUNT_OF(machine->probes)] =
        (struct probe){.incarnation = launcher->port,
                       .machine = machine_at(machine->cluster, launcher->address),
                       .until = until};
}

static void record(void *context, const struct last_generation *history,
                   const struct lease_holders *holders)
{
    struct machine *machine = context;
    machine->to_record = *history;
    machine->record_at = machine->cluster->now + cluster_random(machine->cluster, MAX_WRITE_TIME);
    machine->has_recorded = machine->has_file = true;
    machine->holders = *holders;
    machine->holders.job_id = NULL;
    machine->holders.launchers = machine->launchers;
    for (int i = 0; i < holders->count; i++) {
        machine->launchers[i] = holders->launchers[i];
        machine->launchers[i].address =
            machine_at(machine->cluster, holders->launchers[i].address)->address;
    }
}

static void report(void *context, const struct message *message)
{
    if (message->kind == MESSAGE_END)
        check_ending(context, message->decision);
}

void machine_serve(struct machine *machine, struct coordinator_setup setup)
{
    static const struct coordinator_effects effects = {.send = send_to_node,
                                                       .disconnect = disconnect_peer,
                                                       .probe = probe_launcher,
                                                       .record = record,
                                                       .report = report};
    struct cluster *cluster = machine->cluster;
    setup.effects = &effects;
    setup.elected = cluster->topology == COORDINATOR_ELECTED;
    setup.awaits_holders = !setup.elected;
    setup.context = machine;
    setup.hosted = machine->index != STANDALONE;
    machine->coordinator = coordinator_new(&setup, cluster->now);
    machine->serial = ++cluster->serials;
    machine->knows_latest = setup.has_record;
    machine->has_recorded = false;
    machine->probe_count = 0;
    machine->read_at =
        setup.elected ? NEVER : cluster->now + cluster_random(cluster, MAX_WRITE_TIME);
    machine->record_at = NEVER;
    machine->renew_at = setup.elected ? cluster->now : NEVER;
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
                                int incarnation)
{
    return machines_can_talk(asking, machine) &&
           (!machine->alive || machine->incarnation != incarnation);
}

static bool reaches_etcd(const struct machine *machine)
{
    return !machine->cut_off && !machine->cut_off_etcd;
}

static struct machine *campaign(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    struct machine *leader = cluster->now < cluster->etcd.expires_at ? cluster->etcd.leader : NULL;
    bool is_dead =
        !leader || (machine->closed_revision == cluster->etcd.revision &&
                    refuses_connections(machine, leader, cluster->etcd.leader_incarnation));
    if (is_dead && cluster->etcd.ending.outcome && machine->member.last.generation >= 0) {
        member_quit(&machine->member, cluster->etcd.ending, NULL, cluster->now);
        return NULL;
    }
    if (!is_dead && cluster->etcd.leader_incarnation != machine->incarnation)
        return leader->incarnation == cluster->etcd.leader_incarnation ? leader : NULL;
    cluster->etcd.leader = machine;
    cluster->etcd.leader_incarnation = machine->incarnation;
    cluster->etcd.lease_length = clock_later(
        machine_timeout(machine), cluster->etcd.has_record ? cluster->etcd.record.node_timeout : 0);
    cluster->etcd.expires_at = cluster->now + cluster->etcd.lease_length;
    machine->revision = ++cluster->etcd.revision;
    machine_serve(machine, (struct coordinator_setup){.has_record = cluster->etcd.has_record,
                                                      .record = cluster->etcd.record,
                                                      .host_is_dead = is_dead,
                                                      .leases_expired = !leader});
    coordinator_limit_leases(machine->coordinator, cluster->now + machine_timeout(machine));
    return machine;
}

void machine_connect(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    struct machine *target =
        &cluster->machines[cluster->topology == COORDINATOR_STANDALONE ? STANDALONE : 0];
    bool is_elected = cluster->topology == COORDINATOR_ELECTED;
    machine->connect_at = cluster->now + 1 + cluster_random(cluster, PAUSE_BETWEEN_TRIES);
    if (is_elected && !reaches_etcd(machine)) {
        member_connect_failed(&machine->member, CONNECT_NO_ETCD, "no etcd", cluster->now);
        return;
    }
    if (is_elected)
        target = campaign(machine);
    else if (target == machine)
        machine_serve(machine, (struct coordinator_setup){.host_is_dead = !machine->has_served});
    bool is_in_reach = target && machines_can_talk(machine, target);
    bool refuses =
        is_in_reach && (!target->alive ||
                        (target->coordinator && coordinator_decision(target->coordinator).outcome));
    if (!is_in_reach || refuses || !target->coordinator || cluster->now < target->stalled_until) {
        member_connect_failed(&machine->member, refuses ? CONNECT_REFUSED : CONNECT_FAILED,
                              "no way through", cluster->now);
        return;
    }
    machine->connect_at = NEVER;
    machine->wire = wire_connect(machine, target);
    machine->wire->revision = target->revision;
    member_connected(&machine->member, machine->address, cluster->now);
}

static bool is_leader(const struct machine *machine)
{
    const struct cluster *cluster = machine->cluster;
    return cluster->etcd.revision == machine->revision && cluster->now < cluster->etcd.expires_at;
}

void machine_resign(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    struct decision decision = coordinator_decision(machine->coordinator);
    bool is_idle = coordinator_is_idle(machine->coordinator);
    if (is_idle) {
        machine->has_file &= !decision.outcome;
        machine->holders.count = 0;
    }
    if (!reaches_etcd(machine) || !is_leader(machine))
        return;
    if (decision.outcome) {
        cluster->etcd.ending = decision;
        cluster->etcd.has_record = false;
        cluster->highest_planned = -1;
    }
    if (is_idle)
        cluster->etcd.expires_at = cluster->now;
}

static void call_etcd(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    bool recording = cluster->now >= machine->record_at;
    machine->renew_at = cluster->now + machine_timeout(machine) / 10;
    machine->record_at = recording ? machine->renew_at : machine->record_at;
    if (!reaches_etcd(machine))
        return;
    if (!is_leader(machine)) {
        member_disconnected(&machine->member, cluster->now);
        return;
    }
    cluster->etcd.expires_at = cluster->now + cluster->etcd.lease_length;
    coordinator_limit_leases(machine->coordinator, cluster->now + machine_timeout(machine));
    if (recording && !cluster->etcd.is_full) {
        cluster->etcd.has_record = true;
        cluster->etcd.ending = (struct decision){0};
        cluster->etcd.record = machine->to_record;
        machine->record_at = NEVER;
        coordinator_recorded(machine->coordinator, machine->to_record.generation, cluster->now);
    }
}

static void use_file(struct machine *machine)
{
    millis now = machine->cluster->now;
    if (now >= machine->read_at) {
        machine->read_at = NEVER;
        coordinator_set_holders(machine->coordinator, machine->has_file ? &machine->holders : NULL,
                                now);
    }
    if (now >= machine->record_at) {
        machine->record_at = NEVER;
        coordinator_recorded(machine->coordinator, machine->to_record.generation, now);
    }
}

static void run_probes(struct machine *machine)
{
    millis now = machine->cluster->now;
    for (int i = 0; i < machine->probe_count && i < (int)COUNT_OF(machine->probes); i++) {
        struct probe *probe = &machine->probes[i];
        if (now > probe->until || !refuses_connections(machine, probe->machine, probe->incarnation))
            continue;
        probe->until = 0;
        coordinator_node_is_dead(machine->coordinator, probe->incarnation, now);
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
    if (machine->coordinator && cluster->topology != COORDINATOR_ELECTED)
        use_file(machine);
    else if (machine->coordinator &&
             cluster->now >= clock_earlier(machine->renew_at, machine->record_at))
        call_etcd(machine);
    if (!machine->coordinator)
        return NEVER;
    run_probes(machine);
    if (cluster->now >= coordinator_wake_at(machine->coordinator))
        coordinator_tick(machine->coordinator, cluster->now);
    if (coordinator_decision(machine->coordinator).outcome && !has_peers(machine) &&
        machine->index == STANDALONE) {
        machine->status = coordinator_decision(machine->coordinator).status;
        machine_resign(machine);
        machine_kill(machine, false);
        return cluster->now;
    }
    return clock_earlier(clock_earlier(coordinator_wake_at(machine->coordinator), machine->read_at),
                         clock_earlier(machine->renew_at, machine->record_at));
}
