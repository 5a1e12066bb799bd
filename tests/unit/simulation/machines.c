/* Models of a member's surroundings: its launcher, its guardian and its workers. */
#include "cluster.h"

#include <signal.h>
#include <stdio.h>

enum {
    MAX_TASK_TIME = 30,
    QUICK_EXIT = 100,
    /* Longer than a lease, so that some workers must be killed. */
    SLOW_EXIT = 2 * NODE_TIMEOUT,
};

static int workers_of(const struct machine *machine)
{
    return 1 + machine->index % 3;
}

static void send_to_coordinator(void *context, const struct message *message)
{
    wire_send(((struct machine *)context)->wire, COORDINATOR_SIDE, message);
}

static void disconnect(void *context)
{
    struct machine *machine = context;
    if (machine->wire)
        wire_close(machine->wire, NODE_SIDE, !machine->powered);
    machine->wire = NULL;
    machine->connect_at = machine->cluster->now + 1;
    if (machine->coordinator && machine->member.state == MEMBER_FINISHED)
        machine_resign(machine);
    if (machine->coordinator)
        machine_stop_serving(machine);
}

static void stop_workers(struct machine *machine, bool at_once)
{
    struct cluster *cluster = machine->cluster;
    millis delay = cluster_random(
        cluster, cluster_random(cluster, 5) || cluster->exits_are_quick ? QUICK_EXIT : SLOW_EXIT);
    if (machine->member.state == MEMBER_RUNNING && (at_once || !cluster->ignores_stops))
        machine->workers_exit_at =
            clock_earlier(machine->workers_exit_at, cluster->now + (at_once ? 0 : delay));
}

static void on_action(void *context, const struct message *message)
{
    struct machine *machine = context;
    struct cluster *cluster = machine->cluster;
    if (message->kind == MESSAGE_RESTART) {
        member_ready(&machine->member, (struct reserved_ports){.store_port = machine->incarnation},
                     (struct resume_info){0});
    } else if (message->kind == MESSAGE_PLAN || message->kind == MESSAGE_RELEASE) {
        machine->task_done_at = cluster->now + cluster_random(cluster, MAX_TASK_TIME);
        if (message->kind == MESSAGE_PLAN) {
            machine->placement = message->placement;
            machine->saves_first = message->value;
            check_plan(machine);
        }
    } else if (message->kind == MESSAGE_START) {
        check_start(machine);
        CHECK(cluster, !machine->is_quarantined);
        machine->is_left_over = false;
        machine->working = true;
        machine->failure = (struct node_failure){0};
    } else if (message->kind == MESSAGE_QUARANTINE) {
        machine->is_quarantined = true;
    } else if (message->kind == MESSAGE_END) {
        CHECK(cluster, !machine->working);
        machine->status = message->decision.status;
        snprintf(machine->end_text, sizeof machine->end_text, "%s", message->text);
        machine->alive = false;
    } else if (message->kind == MESSAGE_FAILURE || message->kind == MESSAGE_PROGRESS ||
               message->kind == MESSAGE_SIGNAL || message->kind == MESSAGE_STOP) {
        stop_workers(machine, message->kind == MESSAGE_SIGNAL);
    }
}

millis machine_timeout(const struct machine *machine)
{
    return machine->node_timeout ? machine->node_timeout : machine->cluster->config.node_timeout;
}

void machine_boot(struct machine *machine)
{
    static const struct member_effects effects = {
        .send = send_to_coordinator, .disconnect = disconnect, .on_action = on_action};
    struct cluster *cluster = machine->cluster;
    if (machine->alive)
        return;
    machine->alive = machine->powered = true;
    machine->has_served = machine->is_quarantined = machine->is_left_over = false;
    machine->incarnation = ++cluster->incarnations;
    machine->closed_revision = machine->status = -1;
    machine->stalled_until = 0;
    machine->connect_at = cluster->now;
    machine->task_done_at = machine->workers_exit_at = NEVER;
    if (machine->index == STANDALONE) {
        machine_serve(machine, (struct coordinator_setup){.host_is_dead = true});
        return;
    }
    struct hello hello = {.config = cluster->config,
                          .identity = machine->incarnation,
                          .host = machine->host,
                          .liveness_port = machine->incarnation,
                          .counts.of[ROLE_TRAINER] = workers_of(machine),
                          .counts.of[ROLE_SERVER] = cluster->has_servers,
                          .rank = cluster->ranks_are_given ? machine->index : -1,
                          .join_timeout = cluster->join_timeout,
                          .rejoin_timeout = cluster->rejoin_timeout};
    if (cluster->timeouts_differ)
        machine->node_timeout = cluster_random(cluster, 2) ? NODE_TIMEOUT : NODE_TIMEOUT / 4;
    hello.config.node_timeout = machine_timeout(machine);
    struct member_setup setup = {.effects = &effects,
                                 .context = machine,
                                 .hello = hello,
                                 .endpoint = "there",
                                 .can_elect = cluster->topology == COORDINATOR_ELECTED,
                                 .grace = SLOW_EXIT,
                                 .is_respawned = cluster->config.replaceable};
    member_begin(&machine->member, &setup, cluster->now);
}

void machine_kill(struct machine *machine, bool loses_power)
{
    if (!machine->alive)
        return;
    machine->powered = !loses_power;
    machine->has_file &= !(loses_power && machine->cluster->loses_disks);
    machine->alive = machine->working = false;
    disconnect(machine);
}

static bool is_at_work(const struct machine *machine)
{
    return machine->alive && machine->working && machine->workers_exit_at == NEVER &&
           machine->cluster->now >= machine->stalled_until;
}

void machine_terminate(struct machine *machine)
{
    if (!machine->alive || machine->index == STANDALONE ||
        machine->cluster->now < machine->stalled_until)
        return;
    member_leave(&machine->member,
                 (struct decision){OUTCOME_SIGNALLED, STATUS_SIGNAL_BASE + SIGTERM}, NULL,
                 machine->cluster->now);
    stop_workers(machine, false);
}

void machine_fail_worker(struct machine *machine)
{
    if (!is_at_work(machine))
        return;
    machine->failure =
        (struct node_failure){.evidence.priority = CAUSE_OWN_ERROR, .failure.status = 1};
    member_report(&machine->member, MESSAGE_FAILURE, FAILURE_OWN);
    stop_workers(machine, false);
}

static bool is_awake_node(const struct machine *machine)
{
    return machine->alive && machine->index != STANDALONE &&
           machine->cluster->now >= machine->stalled_until;
}

void machine_send(struct machine *machine, struct message message)
{
    if (is_awake_node(machine))
        member_send(&machine->member, message);
}

void machine_break_gpu(struct machine *machine)
{
    if (is_awake_node(machine))
        member_report_unhealthy(&machine->member, "its GPU is lost");
}

void machine_finish_workers(struct machine *machine)
{
    if (!is_at_work(machine))
        return;
    member_report(&machine->member, MESSAGE_PROGRESS, COMPLETION_TRAINED);
    stop_workers(machine, true);
}

/* The guardian's part, which goes on while the launcher is stalled. */
static millis step_guardian(struct machine *machine)
{
    millis end = clock_earlier(machine->workers_exit_at, member_fence_at(&machine->member));
    if (!machine->working || machine->cluster->now < end)
        return machine->working ? end : NEVER;
    machine->working = false;
    machine->workers_exit_at = machine->cluster->now;
    return NEVER;
}

static void step_launcher(struct machine *machine)
{
    struct member *member = &machine->member;
    millis now = machine->cluster->now;
    if (now >= member_wake_at(member))
        member_tick(member, now);
    if (machine->alive && !machine->working && now >= machine->workers_exit_at) {
        machine->workers_exit_at = NEVER;
        bool has_failed = machine->failure.evidence.priority != CAUSE_NONE;
        member_ended(member, (struct node_report){.failure = has_failed ? &machine->failure : NULL,
                                                  .holds_state = machine->cluster->holds_state});
    }
    if (machine->alive && now >= machine->task_done_at) {
        machine->task_done_at = NEVER;
        member_checked(member, NULL, NULL);
        member_released(member);
    }
    if (machine->alive && now >= machine->connect_at)
        machine_connect(machine);
}

millis machine_step(struct machine *machine)
{
    if (!machine->alive)
        return NEVER;
    bool is_node = machine->index != STANDALONE;
    millis next = is_node ? step_guardian(machine) : NEVER;
    if (machine->cluster->now < machine->stalled_until)
        return clock_earlier(next, machine->stalled_until);
    if (is_node)
        step_launcher(machine);
    next = clock_earlier(next, coordinator_step(machine));
    if (!is_node || !machine->alive)
        return next;
    return clock_earlier(clock_earlier(next, member_wake_at(&machine->member)),
                         clock_earlier(clock_earlier(machine->connect_at, machine->task_done_at),
                                       machine->workers_exit_at));
}
