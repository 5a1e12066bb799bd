/* Every input ends in advance(), near the end of this file, which takes the steps that are due.
 * The sections, in order:
 *
 *   Deadlines                  when each step is due; they change nothing
 *   Notices                    what the users are told while the job waits
 *   Stopping the workers
 *   Admitting a node           and inheriting the generation of a previous coordinator
 *   Removing a node            dismissal, quarantine and loss
 *   Transitions                restarting, and ending the job
 *   Joining and leaving        the messages with which nodes ask for that
 *   Starting a generation
 *   A running generation       messages from its nodes, and the decision that ends it
 *   Inputs */
#include "rendezvous/coordinator/coordinator.h"

#include "base/range.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/query.h"
#include "job/root_cause.h"
#include "rendezvous/coordinator/fencing.h"
#include "rendezvous/coordinator/membership.h"
#include "rendezvous/coordinator/query.h"

#include <signal.h>
#include <stdlib.h>

enum {
    MAX_SPARES = 4096,
    /* For a peer to send its hello, and to disconnect when it has been dismissed. */
    HANDSHAKE_TIMEOUT = 2000,
    CLIENT_IDLE_TIMEOUT = 30000,
    /* A node that has been waiting for a coordinator finds a new one within this time. */
    RECONNECT_TIME = 2500,
    /* Nodes whose leases are known to have ended still get this part of a time-out to come back. */
    EXPIRED_WAIT_DIVISOR = 3,
    /* A job with no restart left could end at once, but a spare may be starting just then. */
    SPARE_TIMEOUT = 10000,
    PAUSE_AFTER_BLOCKED_PORT = 1000,

    /* Most waits are shorter than this, and are not worth a notice. */
    FIRST_NOTICE_AFTER = 300,
    FIRST_NOTICE_WHILE_RUNNING = 5000,
    /* A notice goes to every node, so a large job waits longer for it. */
    NODES_PER_NOTICE_MILLISECOND = 4,
    MIN_NOTICE_INTERVAL = 30000,
    MAX_NOTICE_INTERVAL = 600000,
    MAX_NODES_NAMED = 3,
};

enum coordinator_stage {
    STAGE_GATHERING,
    STAGE_RECORDING,
    STAGE_CHECKING,
    STAGE_RELEASING,
    STAGE_RUNNING,
    STAGE_OVER,
};

enum disconnect_reason {
    DISCONNECT_CLOSED, /* by the peer */
    DISCONNECT_TIMED_OUT,
    DISCONNECT_REPLACED, /* by a new connection of the same launcher */
    DISCONNECT_DISMISSED,
};

struct coordinator {
    struct coordinator_setup setup;
    struct arena scratch; /* freed after each input */
    millis created_at;
    enum coordinator_stage stage;

    bool has_config;
    struct job_config config;
    struct arena config_arena;

    struct peer_table peers;
    struct membership latest; /* the generation with the highest number that is known */
    struct fencing fencing;
    struct query_relay queries;

    bool has_planned; /* this coordinator has */
    bool has_run;     /* the job has, under any coordinator */
    struct restart_count count;
    struct early_history early;
    struct role_counts needed; /* above 0 for the roles that the job has run with */
    struct resume_info resume;
    char *modules; /* that workers import, for spares; or NULL */

    millis lease_limit;
    millis short_lease_at; /* when it last granted one, or 0 */

    /* Of previous coordinators. */
    bool has_predecessor;
    enum {
        HOLDERS_KNOWN,
        HOLDERS_UNREAD,
        HOLDERS_MISSING,
    } previous_holders;
    char *previous_job_id; /* as recorded, or NULL */
    int64_t previous_run_id;
    millis previous_node_timeout; /* the longest that a node has reported */
    bool etcd_failed;             /* as a node has reported, since the last generation began */

    /* Waiting for nodes. */
    millis waiting_since; /* for them to join, or for those that have joined to start */
    bool was_blocked;     /* by a port since then, so that a retry does not put the deadline off */
    millis last_joined_at;
    millis enough_until;     /* when it last had enough nodes, if it lacks some */
    millis not_before;       /* for the next plan */
    millis max_join_timeout; /* the longest that any node looks for a lost coordinator */
    millis unlisted_until;   /* nodes that found no room in the fencing list may come back */
    int quarantined;         /* ever */
    char *shortage;          /* why a job that waits for no replacement lacks a node, or NULL */
    millis shortage_since;

    /* Ending the job. */
    bool host_is_leaving;       /* so nothing more is planned */
    struct decision last_leave; /* of the last node to go, if it left of its own accord */
    struct decision ending;     /* may be decided while workers run, and is final in STAGE_OVER */
    char *ending_text;

    millis check_at; /* no time-out of any peer, absent node or wait is earlier */
    millis notice_at, notice_interval;
    millis signal_relayed_at[2]; /* SIGUSR1 and SIGUSR2 */
};

static const struct decision INTERNAL_FAILURE = {OUTCOME_FAILED, STATUS_INTERNAL};

static bool is_elastic(const struct coordinator *coordinator)
{
    return coordinator->config.min_nodes < coordinator->config.max_nodes;
}

static int size_for(const struct coordinator *coordinator, int nodes)
{
    return node_count_fit(NODE_COUNT_OF(&coordinator->config), nodes);
}

static int restarts_used_at(const struct coordinator *coordinator, millis now)
{
    return restarts_used(&coordinator->count, &coordinator->config.restarts, now);
}

/* A role that the job has run with and no admitted node has, or ROLE_COUNT. */
static enum role missing_role(const struct coordinator *coordinator)
{
    enum role role = ROLE_TRAINER;
    while (role < ROLE_COUNT &&
           (coordinator->peers.nodes_with.of[role] || !coordinator->needed.of[role]))
        role++;
    return role;
}

static bool has_enough_nodes(const struct coordinator *coordinator)
{
    int admitted = coordinator->peers.admitted;
    return admitted > 0 && admitted >= coordinator->config.min_nodes &&
           missing_role(coordinator) == ROLE_COUNT;
}

/* A new coordinator may hear from a quarantined node before it hears from any other. */
static bool has_no_node_left(const struct coordinator *coordinator)
{
    return coordinator->peers.admitted == 0 && coordinator->has_planned;
}

static bool all_have_left(const struct coordinator *coordinator)
{
    return coordinator->stage == STAGE_GATHERING && coordinator->peers.admitted == 0 &&
           coordinator->last_leave.outcome;
}

/* A lost node that is back on a new connection is no spare, nor is a new coordinator's host. */
static bool has_replacement(const struct coordinator *coordinator)
{
    int spares = 0;
    for (int i = 0; i < coordinator->peers.count; i++) {
        const struct peer *peer = coordinator->peers.items[i];
        spares += peer->state == PEER_ADMITTED && !peer->is_previous_member &&
                  (!coordinator->latest.is_inherited || peer->hello.last.generation >= 0);
    }
    return spares > 0 && coordinator->peers.admitted >= coordinator->config.max_nodes;
}

static bool loss_costs_restart(const struct coordinator *coordinator)
{
    return !is_elastic(coordinator) && !coordinator->config.replaceable &&
           !has_replacement(coordinator);
}

/* Of the slots whose loss counts against the job, the first to be certain; or NULL. */
static const struct node_slot *first_loss(const struct coordinator *coordinator)
{
    const struct node_slot *first = NULL;
    for (int rank = 0; rank < coordinator->latest.size; rank++) {
        const struct node_slot *slot = &coordinator->latest.slots[rank];
        /* A node needs etcd to find its way back, so an outage at about that time excuses it. */
        bool is_excused =
            slot->due_back && coordinator->short_lease_at &&
            coordinator->short_lease_at > slot->loss.at - coordinator->config.node_timeout / 2;
        if (slot->loss.kind && !is_excused && (!first || slot->due_back < first->due_back))
            first = slot;
    }
    return first;
}

static struct last_generation describe_generation(const struct coordinator *coordinator)
{
    return (struct last_generation){.generation = coordinator->latest.generation,
                                    .restarts = coordinator->count.restarts,
                                    .nodes = coordinator->latest.size,
                                    .node_rank = -1,
                                    .host_rank = coordinator->latest.host_rank,
                                    .node_timeout = coordinator->config.node_timeout};
}

static struct liveness_address liveness_address_of(const struct hello *hello)
{
    return (struct liveness_address){
        .identity = hello->identity, .address = hello->address, .port = hello->liveness_port};
}

/* Deadlines. Each is NEVER while its step is not possible. */

static void check_by(struct coordinator *coordinator, millis at)
{
    coordinator->check_at = clock_earlier(coordinator->check_at, at);
}

/* Until when workers may be running that nothing has told this coordinator of.
 *
 * With no record, the nodes that have come may all have missed the last generation. A job that is
 * full lacks none of its nodes, and a new one that is not full has its last call. */
static millis unknown_leases_end_at(const struct coordinator *coordinator)
{
    bool may_lack_nodes =
        coordinator->has_run && coordinator->peers.admitted < coordinator->config.max_nodes;
    if (coordinator->has_planned || coordinator->previous_holders == HOLDERS_KNOWN ||
        (coordinator->previous_holders == HOLDERS_MISSING && !may_lack_nodes))
        return 0;
    return coordinator->created_at + 1 +
           clock_later(coordinator->config.node_timeout, coordinator->previous_node_timeout);
}

static millis last_call_ends_at(const struct coordinator *coordinator, int nodes)
{
    if (nodes >= coordinator->config.max_nodes)
        return 0;
    return coordinator->last_joined_at + coordinator->config.last_call;
}

static millis plan_due_at(const struct coordinator *coordinator)
{
    const struct peer_table *peers = &coordinator->peers;
    /* All must be ready, or a spare could replace a node that is a moment behind. */
    if (coordinator->stage != STAGE_GATHERING || coordinator->host_is_leaving ||
        !has_enough_nodes(coordinator) || peers->ready < peers->admitted ||
        coordinator->fencing.unfenced > 0 || coordinator->latest.is_inherited)
        return NEVER;
    millis at = clock_later(coordinator->not_before, unknown_leases_end_at(coordinator));
    if (coordinator->has_run)
        return at;
    return clock_later(at, last_call_ends_at(coordinator, peers->ready + coordinator->quarantined));
}

/* When the running generation is stopped, so that the nodes that wait can join the next. */
static millis growth_due_at(const struct coordinator *coordinator)
{
    const struct membership *latest = &coordinator->latest;
    bool is_ending = latest->stop_signal || latest->failure || latest->is_finishing ||
                     latest->awaited < latest->size;
    if (coordinator->stage != STAGE_RUNNING || coordinator->host_is_leaving || is_ending ||
        size_for(coordinator, latest->size + coordinator->peers.ready) <= latest->size)
        return NEVER;
    return last_call_ends_at(coordinator, latest->size + coordinator->peers.ready);
}

static millis decision_due_at(const struct coordinator *coordinator)
{
    const struct membership *latest = &coordinator->latest;
    if (coordinator->stage != STAGE_RUNNING || latest->awaited > 0)
        return NEVER;
    const struct node_slot *lost = first_loss(coordinator);
    if (lost && !coordinator->ending.outcome && membership_ended_for_change(latest) &&
        loss_costs_restart(coordinator))
        return lost->due_back;
    /* A shutdown signals every process, and the worker may be quicker than its launcher. */
    bool can_lose_nodes = is_elastic(coordinator) || coordinator->config.replaceable;
    int failed = can_lose_nodes && !latest->change.kind ? membership_failed_node(latest) : -1;
    bool may_be_leaving =
        failed >= 0 && latest->failures[failed].failure.status == STATUS_SIGNAL_BASE + SIGTERM;
    return may_be_leaving ? latest->failure_at + CLEARLY_EARLIER : 0;
}

/* When it is known which nodes of an inherited generation are left. */
static millis takeover_due_at(const struct coordinator *coordinator)
{
    if (coordinator->stage != STAGE_GATHERING || !coordinator->latest.is_inherited ||
        coordinator->fencing.unfenced > 0)
        return NEVER;
    bool needs_spare =
        !is_elastic(coordinator) && coordinator->peers.admitted < coordinator->config.max_nodes;
    return needs_spare ? coordinator->created_at + RECONNECT_TIME : 0;
}

/* When a node that was lost at `lost_at` stops looking. One that cannot reach etcd never does. */
static millis search_ends_at(const struct coordinator *coordinator, millis lost_at)
{
    if (coordinator->setup.elected)
        return NEVER;
    return lost_at + coordinator->config.node_timeout + coordinator->max_join_timeout;
}

/* The job ends with its last node, but not while others that are cut off may come back. */
static millis last_leave_due_at(const struct coordinator *coordinator)
{
    if (!all_have_left(coordinator) || coordinator->fencing.count > 0)
        return NEVER;
    /* Nothing says which nodes a previous coordinator had lost. */
    return clock_later(
        coordinator->unlisted_until,
        coordinator->has_predecessor ? search_ends_at(coordinator, coordinator->created_at) : 0);
}

/* The limits on a wait for nodes. */
enum wait_limit {
    LIMIT_JOIN,
    LIMIT_REJOIN,
    LIMIT_SPARE, /* for one that replaces a quarantined node */
};

struct wait_deadline {
    millis at;
    enum wait_limit limit;
};

static void limit_wait(struct wait_deadline *deadline, enum wait_limit limit, millis at)
{
    if (at < deadline->at)
        *deadline = (struct wait_deadline){at, limit};
}

static struct wait_deadline wait_deadline_of(const struct coordinator *coordinator)
{
    struct wait_deadline deadline = {.at = NEVER};
    bool is_gathering = coordinator->stage == STAGE_GATHERING;
    bool lacks_nodes = is_gathering && !has_enough_nodes(coordinator);
    /* With enough nodes, what is left to wait for has an end of its own, or is etcd. */
    if (coordinator->stage >= STAGE_RUNNING || coordinator->stage == STAGE_RECORDING ||
        (is_gathering && !lacks_nodes && !coordinator->was_blocked))
        return deadline;
    if (lacks_nodes && coordinator->shortage) {
        bool may_get_spare = coordinator->config.node_timeout && !has_no_node_left(coordinator);
        limit_wait(&deadline, LIMIT_SPARE,
                   coordinator->shortage_since + (may_get_spare ? SPARE_TIMEOUT : 0));
    }
    if (coordinator->setup.join_timeout)
        limit_wait(&deadline, LIMIT_JOIN,
                   coordinator->waiting_since + coordinator->setup.join_timeout);
    for (int i = 0; i < coordinator->peers.count; i++) {
        const struct peer *peer = coordinator->peers.items[i];
        millis since = clock_later(coordinator->waiting_since, peer->joined_at);
        if (peer_is_node(peer) && peer->hello.join_timeout)
            limit_wait(&deadline, LIMIT_JOIN, since + peer->hello.join_timeout);
        /* A node may be lost late in a back-off or a port check. */
        since = clock_later(since, coordinator->enough_until);
        if (peer_is_node(peer) && peer->hello.rejoin_timeout && lacks_nodes && coordinator->has_run)
            limit_wait(&deadline, LIMIT_REJOIN, since + peer->hello.rejoin_timeout);
    }
    return deadline;
}

static millis peer_times_out_at(const struct coordinator *coordinator, const struct peer *peer)
{
    if (peer->state == PEER_NEW || peer->state == PEER_DISMISSED)
        return peer->last_seen_at + HANDSHAKE_TIMEOUT;
    if (peer->state == PEER_CLIENT)
        return peer->last_seen_at + CLIENT_IDLE_TIMEOUT;
    millis timeout = coordinator->config.node_timeout;
    return timeout ? peer->last_seen_at + timeout : NEVER;
}

/* Notices */

/* To one node, so that --on-event runs once for the job: the earliest that has such a command. */
static void send_to_event_runner(const struct coordinator *coordinator,
                                 const struct message *message)
{
    const struct peer *chosen = NULL;
    for (int i = 0; i < coordinator->peers.count; i++) {
        const struct peer *peer = coordinator->peers.items[i];
        if (peer_is_node(peer) && peer->hello.runs_events &&
            (!chosen || peer->arrival < chosen->arrival))
            chosen = peer;
    }
    if (chosen)
        peer_send(chosen, message);
}

static void report(struct coordinator *coordinator, const struct message *message)
{
    if (coordinator->setup.effects->report)
        coordinator->setup.effects->report(coordinator->setup.context, message);
    enum message_kind kind = message->kind;
    bool is_change = kind == MESSAGE_NOTICE
                         ? message->value
                         : message->stop_cause != STOP_ON_REQUEST && !message->decision.outcome;
    if (is_change || kind == MESSAGE_END)
        send_to_event_runner(coordinator, &(struct message){.kind = MESSAGE_DECISION,
                                                            .text = message->text,
                                                            .decision = message->decision});
}

/* It goes to the nodes that have nothing to do but wait. */
static void broadcast_notice(struct coordinator *coordinator, const char *text)
{
    report(coordinator, &(struct message){.kind = MESSAGE_NOTICE, .text = text});
    for (int i = 0; i < coordinator->peers.count; i++) {
        const struct peer *peer = coordinator->peers.items[i];
        bool waits = coordinator->stage != STAGE_RUNNING || (peer->slot && !peer->slot->is_awaited);
        if (peer_is_node(peer) && waits)
            peer_send_notice(peer, text);
    }
}

static void schedule_wait_notice(struct coordinator *coordinator, millis now)
{
    if (coordinator->has_config && !coordinator->config.node_timeout)
        return;
    millis delay =
        coordinator->stage == STAGE_RUNNING ? FIRST_NOTICE_WHILE_RUNNING : FIRST_NOTICE_AFTER;
    delay += coordinator->peers.admitted / NODES_PER_NOTICE_MILLISECOND;
    coordinator->notice_at = clock_earlier(coordinator->notice_at, now + delay);
    coordinator->notice_interval = MIN_NOTICE_INTERVAL;
}

static const char *name_a_few(struct arena *arena, struct strlist names)
{
    int more = names.count - MAX_NODES_NAMED;
    names.count = more > 0 ? MAX_NODES_NAMED : names.count;
    const char *list = strlist_join(arena, &names, ", ");
    return more > 0 ? arena_printf(arena, "%s and %d more", list, more) : list;
}

/* Those that are lost, or else those that are awaited. */
static const char *name_slots(struct coordinator *coordinator, bool lost)
{
    struct strlist names = {0};
    for (int rank = 0; rank < coordinator->latest.size; rank++) {
        const struct node_slot *slot = &coordinator->latest.slots[rank];
        if (lost ? slot->is_lost : slot->is_awaited)
            strlist_add(&coordinator->scratch, &names, slot->name);
    }
    return name_a_few(&coordinator->scratch, names);
}

static const char *name_unfenced_nodes(struct coordinator *coordinator)
{
    struct strlist names = {0};
    for (int i = 0; i < coordinator->fencing.count; i++)
        if (coordinator->fencing.nodes[i].lease_end)
            strlist_add(&coordinator->scratch, &names, coordinator->fencing.nodes[i].name);
    return name_a_few(&coordinator->scratch, names);
}

/* The missing ranks are known only if every node that has joined has asked for one. */
static const char *name_missing_nodes(struct coordinator *coordinator)
{
    struct arena *arena = &coordinator->scratch;
    const struct job_config *config = &coordinator->config;
    struct strlist names = strlist_split(arena, config->node_names, ',');
    struct strlist missing = {0};
    bool has_names = names.count == config->max_nodes;
    for (int rank = 0; rank < config->max_nodes; rank++)
        if (!coordinator->peers.by_rank[rank])
            strlist_add(arena, &missing,
                        has_names ? names.items[rank] : arena_printf(arena, "%d", rank));
    if (is_elastic(coordinator) || config->max_nodes - missing.count < coordinator->peers.admitted)
        return name_slots(coordinator, true);
    if (has_names)
        return strlist_join(arena, &missing, ", ");
    return arena_printf(arena, "node rank%s %.200s", plural(missing.count),
                        ranges_normalize(arena, strlist_join(arena, &missing, ",")));
}

static const char *describe_shortfall(struct coordinator *coordinator)
{
    struct arena *arena = &coordinator->scratch;
    const struct job_config *config = &coordinator->config;
    int admitted = coordinator->peers.admitted;
    if (admitted == 0 && coordinator->last_leave.outcome)
        return "all nodes that were in touch have left, but others may be cut off";
    if (admitted == 0)
        return "no node has joined";
    if (admitted >= config->min_nodes)
        return arena_printf(arena, "no node with a %s is left",
                            role_name(missing_role(coordinator)));
    const char *missing = name_missing_nodes(coordinator);
    const char *most = "";
    if (!text_is_blank(config->node_sizes))
        most = arena_printf(arena, " (--nnodes %.200s)", config->node_sizes);
    else if (is_elastic(coordinator))
        most = arena_printf(arena, " (and up to %d may)", config->max_nodes);
    return arena_printf(arena, "%d of %d nodes joined%s%s%s", admitted, config->min_nodes, most,
                        *missing ? "; missing " : "", missing);
}

static const char *describe_gathering(struct coordinator *coordinator, millis now)
{
    struct arena *arena = &coordinator->scratch;
    int admitted = coordinator->peers.admitted;
    int max_nodes = coordinator->config.max_nodes;
    if (!has_enough_nodes(coordinator))
        return describe_shortfall(coordinator);
    if (coordinator->fencing.unfenced > 0)
        return arena_printf(arena, "waiting until %s can no longer be training (--node-timeout)",
                            name_unfenced_nodes(coordinator));
    if (now < unknown_leases_end_at(coordinator))
        return "no record of an earlier coordinator could be read, so waiting until none of its "
               "nodes can be training (--node-timeout)";
    if (coordinator->latest.blocked)
        return coordinator->latest.blocked;
    if (admitted < max_nodes && size_for(coordinator, admitted) < admitted)
        return arena_printf(arena, "%d of %d nodes joined, of which %d can run (--nnodes %.200s)",
                            admitted, max_nodes, size_for(coordinator, admitted),
                            coordinator->config.node_sizes);
    return arena_printf(arena, "%d of %d nodes joined", admitted,
                        admitted > max_nodes ? admitted : max_nodes);
}

static const char *describe_wait(struct coordinator *coordinator, millis now)
{
    static const char *const tasks[] = {[STAGE_CHECKING] = "reach the other nodes' ports",
                                        [STAGE_RELEASING] = "get ready to start",
                                        [STAGE_RUNNING] = "finish"};
    if (coordinator->stage == STAGE_GATHERING)
        return describe_gathering(coordinator, now);
    if (coordinator->stage == STAGE_RECORDING)
        return coordinator->setup.elected ? "waiting for etcd to record the next generation"
                                          : "recording the next generation";
    if (coordinator->stage == STAGE_RUNNING && coordinator->latest.awaited == 0)
        return arena_printf(&coordinator->scratch, "waiting for %s to come back (--node-timeout)",
                            name_slots(coordinator, true));
    return arena_printf(&coordinator->scratch, "waiting for %s to %s",
                        name_slots(coordinator, false), tasks[coordinator->stage]);
}

static const char *describe_end_of_wait(struct coordinator *coordinator, millis now)
{
    static const char *const limits[] = {[LIMIT_JOIN] = "(--join-timeout)",
                                         [LIMIT_REJOIN] = "(--rejoin-timeout)",
                                         [LIMIT_SPARE] = "for a spare"};
    millis starts_at = plan_due_at(coordinator);
    bool is_last_call = !coordinator->has_run && now >= unknown_leases_end_at(coordinator);
    if (starts_at != NEVER)
        return arena_printf(&coordinator->scratch, "; starting in %.0f s%s",
                            clock_seconds(starts_at - now),
                            is_last_call ? " unless more come" : "");
    struct wait_deadline deadline = wait_deadline_of(coordinator);
    if (deadline.at == NEVER)
        return "";
    return arena_printf(&coordinator->scratch, "; waiting %.0f s more %s",
                        clock_seconds(deadline.at - now), limits[deadline.limit]);
}

static void send_wait_notice(struct coordinator *coordinator, millis now)
{
    coordinator->notice_at = now + coordinator->notice_interval;
    coordinator->notice_interval =
        clock_earlier(coordinator->notice_interval * 2, MAX_NOTICE_INTERVAL);
    /* The failure report has announced the back-off. */
    bool is_backing_off = coordinator->stage == STAGE_GATHERING && has_enough_nodes(coordinator) &&
                          now < coordinator->not_before;
    bool is_closing = coordinator->host_is_leaving && coordinator->stage != STAGE_RUNNING;
    bool is_about_to_decide = decision_due_at(coordinator) != NEVER && !first_loss(coordinator);
    if (!is_backing_off && !is_closing && !is_about_to_decide)
        broadcast_notice(coordinator, arena_printf(&coordinator->scratch, "%s%s",
                                                   describe_wait(coordinator, now),
                                                   describe_end_of_wait(coordinator, now)));
}

/* So that a spare can prepare standbys. */
static void send_modules(const struct coordinator *coordinator, struct peer *peer)
{
    if (!coordinator->modules || peer->has_modules)
        return;
    peer->has_modules = true;
    peer_send(peer, &(struct message){.kind = MESSAGE_MODULES, .payload = coordinator->modules});
}

static const char *describe_spare(struct coordinator *coordinator)
{
    struct node_count count = NODE_COUNT_OF(&coordinator->config);
    int admitted = coordinator->peers.admitted;
    if (admitted > count.max)
        return "the job is full, so this node waits as a spare";
    if (node_count_fit(count, admitted) == admitted || admitted < count.min)
        return "the job is running, and this node waits to be taken in";
    return arena_printf(&coordinator->scratch,
                        "the job cannot run on %d nodes (--nnodes %.200s), so this node waits as a "
                        "spare until there are %d",
                        admitted, count.sizes, node_count_next(count, admitted));
}

static void notify_spare(struct coordinator *coordinator, struct peer *peer, bool with_text,
                         millis now)
{
    /* With the job's ids, a spare can pass them on to a new coordinator. */
    struct resume_info ids = coordinator->resume;
    ids.serial = 0;
    ids.state = NULL;
    peer_send(peer,
              &(struct message){.kind = MESSAGE_SPARE,
                                .value = coordinator->latest.saves_first,
                                .text = with_text ? describe_spare(coordinator) : NULL,
                                .resume = ids,
                                .recent = recent_restarts_export(&coordinator->count.recent, now),
                                .last = describe_generation(coordinator)});
    send_modules(coordinator, peer);
}

/* Stopping the workers */

/* `except` is stopping its workers itself, or is NULL. */
static void stop_workers(struct coordinator *coordinator, const struct node_slot *except,
                         int signal, enum stop_cause cause, const char *text)
{
    struct message stop = {.kind = MESSAGE_STOP,
                           .value = signal,
                           .text = text,
                           .stop_cause = cause,
                           .decision = coordinator->ending};
    coordinator->latest.stop_signal = signal;
    membership_send(&coordinator->latest, except, &stop);
    report(coordinator, &stop);
}

static void stop_for_change(struct coordinator *coordinator, const struct node_slot *except,
                            struct membership_change change)
{
    static const enum stop_cause causes[] = {[CHANGE_REQUEST] = STOP_ON_REQUEST,
                                             [CHANGE_GROWTH] = STOP_ORDINARY,
                                             [CHANGE_DEPARTURE] = STOP_ORDINARY,
                                             [CHANGE_LOSS] = STOP_AFTER_CRASH};
    if (membership_add_change(&coordinator->latest, change) && !coordinator->latest.stop_signal)
        stop_workers(coordinator, except, SIGTERM, causes[change.kind],
                     arena_printf(&coordinator->scratch, "%s; stopping the workers", change.text));
}

/* Admitting a node */

/* Whether a recorded generation may be running, and is yet to be inherited. That waits for the
 * first node, which brings the job's config. */
static bool has_uninherited_record(const struct coordinator *coordinator)
{
    return !coordinator->has_planned && coordinator->latest.size == 0 &&
           coordinator->setup.has_record && !coordinator->setup.leases_expired;
}

/* Makes it the latest generation, with all of its nodes absent. */
static void inherit(struct coordinator *coordinator, const struct last_generation *last, millis now)
{
    const struct coordinator_setup *setup = &coordinator->setup;
    struct membership *latest = &coordinator->latest;
    millis wait = last->node_timeout ? last->node_timeout : coordinator->config.node_timeout;
    /* An etcd that has lost its record has lost its leases too, and before their time. */
    if (setup->has_record && setup->leases_expired)
        wait /= EXPIRED_WAIT_DIVISOR;
    /* The first node may have come late, and the others be just behind it. */
    millis lease_end =
        clock_later(coordinator->created_at + wait + 1, now + clock_earlier(wait, RECONNECT_TIME));
    fencing_forget_ranks(&coordinator->fencing);
    membership_reset(latest, last->generation, last->nodes);
    latest->is_inherited = true;
    for (int rank = 0; rank < latest->size; rank++) {
        struct node_slot *slot = &latest->slots[rank];
        slot->name = arena_printf(&latest->arena, "node %d", rank);
        slot->is_lost = true;
        struct absent_node node = {.rank = rank, .name = slot->name, .lease_end = lease_end};
        if (rank != last->host_rank || !setup->host_is_dead)
            check_by(coordinator, fencing_add(&coordinator->fencing, node, 0));
    }
}

/* Before its first plan, a coordinator learns of the job's past from the nodes that join. */
static void learn_from_node(struct coordinator *coordinator, const struct hello *hello, millis now)
{
    const struct last_generation *last = &hello->last;
    struct membership *latest = &coordinator->latest;
    if (has_uninherited_record(coordinator))
        inherit(coordinator, &coordinator->setup.record, now);
    if (last->generation < 0)
        return;
    if (last->generation > latest->generation ||
        (last->generation == latest->generation && latest->size == 0))
        inherit(coordinator, last, now);
    coordinator->has_run = coordinator->has_predecessor = true;
    coordinator->previous_node_timeout =
        clock_later(coordinator->previous_node_timeout, last->node_timeout);
    latest->was_running |= last->generation == latest->generation && last->running;
    if (last->restarts > coordinator->count.restarts) {
        coordinator->count.restarts = last->restarts;
        coordinator->count.recent.count = 0;
        recent_restarts_import(&coordinator->count.recent, &hello->recent, now);
    }
    if (last->etcd_failed) { /* the other nodes need some time to see that it is back */
        coordinator->etcd_failed = true;
        coordinator->waiting_since = coordinator->created_at + coordinator->config.node_timeout;
    }
}

/* For a node that has been admitted, and again when it is ready: it may be an absent one. */
static void check_for_return(struct coordinator *coordinator, const struct peer *peer, millis now)
{
    struct membership *latest = &coordinator->latest;
    const struct hello *hello = &peer->hello;
    int rank = hello->last.node_rank;
    /* An earlier job at this address may have had a generation of the same number. */
    bool had_slot = hello->last.generation == latest->generation && rank >= 0 &&
                    rank < latest->size &&
                    (!coordinator->has_planned || latest->slots[rank].identity == hello->identity);
    if (had_slot) {
        latest->slots[rank].is_lost = false;
        if (latest->slots[rank].due_back)
            latest->slots[rank].loss.kind = CHANGE_NONE;
    }
    fencing_on_return(&coordinator->fencing, hello, peer->is_ready, had_slot ? rank : -1, now);
}

static void admit(struct coordinator *coordinator, struct peer *peer, millis now)
{
    const struct hello *hello = &peer->hello;
    peer_set_state(&coordinator->peers, peer, PEER_ADMITTED);
    peer->joined_at = coordinator->last_joined_at = now;
    peer->is_previous_member =
        hello->last.node_rank >= 0 &&
        (!coordinator->has_planned || hello->last.generation == coordinator->latest.generation);
    coordinator->max_join_timeout = clock_later(coordinator->max_join_timeout, hello->join_timeout);
    if (!coordinator->has_planned)
        learn_from_node(coordinator, hello, now);
    check_for_return(coordinator, peer, now);
    if (hello->join_timeout)
        check_by(coordinator, now + hello->join_timeout);
    if (hello->rejoin_timeout)
        check_by(coordinator, now + hello->rejoin_timeout);
    if (coordinator->stage == STAGE_GATHERING)
        schedule_wait_notice(coordinator, now);
    else
        notify_spare(coordinator, peer, true, now);
}

/* Removing a node */

/* A closed connection does not prove that the node is dead, and its lease may still be valid. */
static void add_absent(struct coordinator *coordinator, const struct peer *peer,
                       enum disconnect_reason reason, millis now)
{
    millis timeout = coordinator->config.node_timeout;
    bool has_workers = coordinator->stage == STAGE_RUNNING && peer->slot && peer->slot->is_awaited;
    bool has_lease = has_workers && peer->last_seen_at + timeout > now;
    bool may_return = reason != DISCONNECT_DISMISSED && !peer->leave.outcome;
    struct absent_node node = {
        .launcher = liveness_address_of(&peer->hello),
        .rank = -1,
        .name = peer_name(peer),
        .lease_end = has_lease ? peer->last_seen_at + timeout : 0,
        .expected_until = may_return ? search_ends_at(coordinator, now) : 0,
    };
    if (!has_lease && (!may_return || coordinator->fencing.count >= MAX_NODES)) {
        coordinator->unlisted_until = clock_later(coordinator->unlisted_until, node.expected_until);
        return;
    }
    millis probe_until = peer->slot && reason != DISCONNECT_TIMED_OUT ? now + timeout : 0;
    check_by(coordinator, fencing_add(&coordinator->fencing, node, probe_until));
}

static struct membership_change describe_loss(struct coordinator *coordinator,
                                              const struct peer *peer,
                                              enum disconnect_reason reason)
{
    struct arena *arena = &coordinator->latest.arena;
    const char *how = "its connection broke, and it stopped its workers";
    if (reason == DISCONNECT_CLOSED)
        how = "its connection closed";
    else if (reason == DISCONNECT_TIMED_OUT)
        how = arena_printf(arena, "nothing came from it for %g s (--node-timeout)",
                           clock_seconds(coordinator->config.node_timeout));
    return (struct membership_change){
        .kind = CHANGE_LOSS,
        .at = peer->last_seen_at,
        .status = reason == DISCONNECT_CLOSED ? STATUS_INTERNAL : STATUS_TIMED_OUT,
        .text = arena_printf(arena, "%s was lost: %s", peer->slot->name, how),
    };
}

/* For a node whose workers have all exited. */
static bool has_work_left(const struct node_slot *slot)
{
    return slot->failure != FAILURE_NONE || (slot->trainers > 0 && !slot->is_trained);
}

static void lose_running_node(struct coordinator *coordinator, const struct peer *peer,
                              enum disconnect_reason reason, millis now)
{
    struct node_slot *slot = peer->slot;
    bool had_workers = membership_acknowledge(&coordinator->latest, slot);
    coordinator->latest.lost_servers |= had_workers && peer->hello.counts.of[ROLE_SERVER] > 0;
    if (reason == DISCONNECT_DISMISSED || (!had_workers && !has_work_left(slot)))
        return;
    struct membership_change loss = describe_loss(coordinator, peer, reason);
    if (!slot->loss.kind) {
        slot->loss = loss;
        /* A node that lives costs the job no restart, so it gets the node time-out to reconnect. */
        if (reason != DISCONNECT_TIMED_OUT && slot->failure != FAILURE_OWN)
            slot->due_back = now + coordinator->config.node_timeout;
    }
    stop_for_change(coordinator, slot, loss);
    schedule_wait_notice(coordinator, now);
}

/* Takes a peer out of the job, and leaves it connected. If it has a slot in a generation that is
 * starting, the caller must have restarted that. */
static void withdraw(struct coordinator *coordinator, struct peer *peer,
                     enum disconnect_reason reason, millis now)
{
    bool was_admitted = peer->state == PEER_ADMITTED;
    struct peer *conflict = peer->conflict;
    if (has_enough_nodes(coordinator))
        coordinator->enough_until = now;
    peer_set_ready(&coordinator->peers, peer, false);
    peer_set_state(&coordinator->peers, peer, PEER_DISMISSED);
    if (conflict)
        peer->conflict = conflict->conflict = NULL;
    if (!was_admitted)
        return;
    coordinator->last_leave = peer->is_previous_member ? peer->leave : (struct decision){0};
    add_absent(coordinator, peer, reason, now);
    if (peer->slot) {
        peer->slot->peer = NULL;
        peer->slot->is_lost = reason != DISCONNECT_DISMISSED;
        if (coordinator->stage == STAGE_RUNNING)
            lose_running_node(coordinator, peer, reason, now);
        peer->slot = NULL;
    }
    if (coordinator->stage == STAGE_OVER)
        return;
    if (conflict)
        admit(coordinator, conflict, now);
    if (coordinator->stage == STAGE_GATHERING)
        schedule_wait_notice(coordinator, now);
    check_by(coordinator, now); /* the job may lack nodes, and so have a deadline again */
}

/* Takes a peer out of the job, and has it end with that decision. */
static void dismiss(struct coordinator *coordinator, struct peer *peer, struct decision decision,
                    const char *text, millis now)
{
    /* The job ends with its last node, and end_job() would find nobody to tell. */
    if (coordinator->stage != STAGE_OVER && peer->state == PEER_ADMITTED &&
        coordinator->peers.admitted == 1 && coordinator->fencing.unfenced == 0)
        send_to_event_runner(coordinator,
                             &(struct message){.kind = MESSAGE_DECISION, .decision = decision});
    peer_send(peer, &(struct message){.kind = MESSAGE_END, .text = text, .decision = decision});
    withdraw(coordinator, peer, DISCONNECT_DISMISSED, now);
    peer->last_seen_at = now;
    check_by(coordinator, now);
}

/* For a node that has a quarantine_reason and no slot. Messages and events call it "set aside". */
static void quarantine(struct coordinator *coordinator, struct peer *peer, millis now)
{
    struct arena *arena = &coordinator->scratch;
    const struct job_config *config = &coordinator->config;
    const char *reason = peer->quarantine_reason;
    struct message notice = {
        .kind = MESSAGE_NOTICE,
        .value = 1,
        .text = arena_printf(arena, "%s is set aside: %s", peer_name(peer), reason)};
    peer_send(peer, &(struct message){.kind = MESSAGE_QUARANTINE, .text = reason});
    withdraw(coordinator, peer, DISCONNECT_DISMISSED, now);
    peer_set_state(&coordinator->peers, peer, PEER_QUARANTINED);
    peer->is_previous_member = false;
    coordinator->quarantined++;
    report(coordinator, &notice);
    peer_table_send_to_admitted(&coordinator->peers, &notice);

    bool waits_for_replacement =
        is_elastic(coordinator) || config->replaceable || config->restarts.max_restarts > 0;
    if (waits_for_replacement && !has_no_node_left(coordinator))
        return;
    free(coordinator->shortage);
    coordinator->shortage = xstrdup(
        config->node_timeout ? notice.text : arena_printf(arena, "this node is unfit: %s", reason));
    coordinator->shortage_since = now;
}

/* Transitions */

static void end_job(struct coordinator *coordinator, struct decision decision, const char *text,
                    millis now)
{
    coordinator->stage = STAGE_OVER;
    coordinator->notice_at = NEVER;
    coordinator->ending = (struct decision){decision.outcome, decision.status};
    decision.restarts = coordinator->count.restarts;
    report(coordinator, &(struct message){.kind = MESSAGE_END, .text = text, .decision = decision});
    for (int i = 0; i < coordinator->peers.count; i++)
        if (coordinator->peers.items[i]->state != PEER_DISMISSED)
            dismiss(coordinator, coordinator->peers.items[i], decision, text, now);
}

/* Goes back to gathering, with fresh ports. `text` and `failure` may be NULL. */
static void restart(struct coordinator *coordinator, const char *text,
                    const struct failure *failure, millis now)
{
    struct membership *latest = &coordinator->latest;
    struct message message = {
        .kind = MESSAGE_RESTART,
        .text = text,
        .recent = recent_restarts_export(&coordinator->count.recent, now),
        .decision = {.restarts = coordinator->count.restarts, .failure = failure}};
    if (!failure && coordinator->stage == STAGE_RUNNING)
        coordinator->early = (struct early_history){0};
    bool was_announced = coordinator->stage != STAGE_RECORDING;
    if (coordinator->stage == STAGE_RUNNING || !was_announced)
        coordinator->waiting_since = now;
    coordinator->stage = STAGE_GATHERING;
    report(coordinator, &message);
    for (int rank = 0; rank < latest->size; rank++) {
        struct peer *peer = latest->slots[rank].peer;
        if (!peer)
            continue;
        latest->slots[rank].peer = NULL;
        peer->slot = NULL;
        if (peer->leave.outcome)
            dismiss(coordinator, peer, peer->leave, NULL, now);
        else if (was_announced)
            peer_send(peer, &message);
    }
    for (int i = 0; i < coordinator->peers.count; i++) {
        struct peer *peer = coordinator->peers.items[i];
        if (peer->quarantine_reason && peer->state == PEER_ADMITTED)
            quarantine(coordinator, peer, now);
    }
    schedule_wait_notice(coordinator, now);
    check_by(coordinator, now);
}

/* The signal that a decision stands for, or 0. */
static int signal_of(const struct decision *decision)
{
    int signal = decision->status - STATUS_SIGNAL_BASE;
    return decision->outcome == OUTCOME_SIGNALLED && signal > 0 && signal < NSIG ? signal : 0;
}

/* Ends the job once its workers are gone. The first reason stands, but each new signal is sent. */
static void stop_job(struct coordinator *coordinator, const struct node_slot *except,
                     struct decision decision, const char *text, millis now)
{
    int signal = signal_of(&decision) ? signal_of(&decision) : SIGTERM;
    bool is_first = !coordinator->ending.outcome;
    if (is_first) {
        coordinator->ending = (struct decision){decision.outcome, decision.status};
        coordinator->ending_text = xstrdup(text);
    }
    if (coordinator->stage != STAGE_RUNNING)
        end_job(coordinator, coordinator->ending, coordinator->ending_text, now);
    else if (is_first || signal != coordinator->latest.stop_signal)
        stop_workers(coordinator, except, signal, STOP_ORDINARY, text);
}

/* Counts the restart, if there is to be one, and sets the back-off. */
static struct restart_decision apply_restart_policy(struct coordinator *coordinator, int status,
                                                    bool is_repeated, millis now)
{
    struct failed_attempt attempt = {.status = status,
                                     .duration = now - coordinator->latest.started_at,
                                     .ended_at = now,
                                     .trained = membership_is_complete(&coordinator->latest),
                                     .is_repeated = is_repeated};
    struct restart_decision decision =
        restart_decide(&coordinator->count, &coordinator->config.restarts, attempt);
    coordinator->not_before = now + decision.delay;
    return decision;
}

/* A standalone coordinator from which all nodes fell silent was the one that was cut off. */
static bool was_cut_off_itself(const struct coordinator *coordinator,
                               const struct membership_change *loss)
{
    if (coordinator->setup.hosted || loss->status != STATUS_TIMED_OUT)
        return false;
    for (int rank = 0; rank < coordinator->latest.size; rank++)
        if (coordinator->latest.slots[rank].peer)
            return false;
    return true;
}

/* What is left of an earlier job must not take a new job at the same address down with it. If
 * there is one, this ends the earlier job for its own nodes only. */
static bool end_earlier_job_only(struct coordinator *coordinator, struct decision decision,
                                 const char *text, millis now)
{
    const struct peer_table *peers = &coordinator->peers;
    bool has_new_nodes = false;
    for (int i = 0; i < peers->count; i++)
        has_new_nodes |=
            peers->items[i]->state == PEER_ADMITTED && peers->items[i]->hello.last.generation < 0;
    /* The host cannot be dismissed. */
    if (!coordinator->latest.is_inherited || !has_new_nodes ||
        (coordinator->setup.hosted && peers->items[0]->hello.last.generation >= 0))
        return false;
    for (int i = 0; i < peers->count; i++)
        if (peers->items[i]->state == PEER_ADMITTED && peers->items[i]->hello.last.generation >= 0)
            dismiss(coordinator, peers->items[i], decision, text, now);
    coordinator->has_run = false;
    coordinator->count = (struct restart_count){0};
    resume_info_clear(&coordinator->resume);
    return true;
}

static void decide_after_loss(struct coordinator *coordinator, const struct membership_change *loss,
                              millis now)
{
    struct arena *arena = &coordinator->scratch;
    if (!loss_costs_restart(coordinator) || was_cut_off_itself(coordinator, loss)) {
        restart(coordinator, NULL, NULL, now);
        return;
    }
    struct restart_decision decision = apply_restart_policy(coordinator, loss->status, false, now);
    if (decision.outcome) {
        struct decision failed = {decision.outcome, decision.status};
        const char *text = arena_printf(arena, "job failed: %s", loss->text);
        if (!end_earlier_job_only(coordinator, failed, text, now))
            end_job(coordinator, failed, text, now);
        return;
    }
    restart(coordinator, NULL, NULL, now);
    broadcast_notice(
        coordinator,
        arena_printf(arena,
                     "attempt failed: %s; restart %d of %d%s follows once all nodes are there",
                     loss->text, restarts_used_at(coordinator, now),
                     coordinator->config.restarts.max_restarts,
                     restart_window_text(arena, coordinator->config.restarts.window)));
}

static void complete_takeover(struct coordinator *coordinator, millis now)
{
    struct arena *arena = &coordinator->scratch;
    struct membership *latest = &coordinator->latest;
    if (coordinator->has_run)
        broadcast_notice(coordinator,
                         arena_printf(arena,
                                      "a new coordinator carries on after generation %d, with the "
                                      "nodes that were waiting for one",
                                      latest->generation));
    int lost = 0;
    while (lost < latest->size && !latest->slots[lost].is_lost)
        lost++;
    /* After an outage of etcd a node that is missing may be alive, and is simply waited for. */
    if (lost < latest->size && latest->was_running && !coordinator->etcd_failed) {
        struct membership_change loss = {
            .kind = CHANGE_LOSS,
            .at = now,
            .status = STATUS_INTERNAL,
            .text = arena_printf(arena, "node %d was lost along with the coordinator", lost)};
        decide_after_loss(coordinator, &loss, now);
    }
    latest->is_inherited = false;
}

/* Joining and leaving */

/* Takes a peer out of the job, and frees it. */
static void drop(struct coordinator *coordinator, struct peer *peer, enum disconnect_reason reason,
                 millis now)
{
    void *link = peer->link;
    if (peer->slot && coordinator->stage < STAGE_RUNNING) {
        peer->slot->peer = NULL;
        restart(coordinator, describe_loss(coordinator, peer, reason).text, NULL, now);
    }
    withdraw(coordinator, peer, reason, now);
    query_relay_forget(&coordinator->queries, peer);
    peer_table_remove(&coordinator->peers, peer);
    if (reason != DISCONNECT_CLOSED)
        coordinator->setup.effects->disconnect(link);
}

static void refuse(struct coordinator *coordinator, struct peer *peer, const char *reason,
                   millis now)
{
    struct arena *arena = &coordinator->scratch;
    const struct peer *first = coordinator->peers.items[0];
    /* Only the host is told, or anybody could fill every node's console. */
    struct message notice = {.kind = MESSAGE_NOTICE,
                             .text =
                                 arena_printf(arena, "refused %s: %s", peer_name(peer), reason)};
    report(coordinator, &notice);
    if (coordinator->setup.hosted && first->state == PEER_ADMITTED)
        peer_send(first, &notice);
    dismiss(coordinator, peer, (struct decision){OUTCOME_REFUSED, STATUS_USAGE},
            arena_printf(arena, "the coordinator refused this node: %s", reason), now);
}

static void refuse_duplicate_rank(struct coordinator *coordinator, struct peer *peer,
                                  const struct peer *holder, millis now)
{
    refuse(coordinator, peer,
           arena_printf(&coordinator->scratch, "duplicate node rank %d, which %s has already",
                        peer->hello.rank, peer_name(holder)),
           now);
}

/* Why the node cannot join, or NULL. */
static const char *check_hello(struct coordinator *coordinator, const struct hello *hello)
{
    struct arena *arena = &coordinator->scratch;
    const struct coordinator_setup *setup = &coordinator->setup;
    const struct job_config *theirs = &hello->config;
    struct job_config ours = coordinator->config;
    if (!coordinator->has_config) { /* so only a standalone coordinator's own options bind */
        ours = *theirs;
        ours.job_id = setup->job_id ? setup->job_id : theirs->job_id;
    }
    struct node_count count = setup->nodes.max ? setup->nodes : NODE_COUNT_OF(&ours);
    const char *our_sizes = node_count_format(arena, count);
    const char *their_sizes = node_count_format(arena, NODE_COUNT_OF(theirs));
    if (!text_equal(theirs->job_id, ours.job_id))
        return arena_printf(arena, "its job id is '%s', and the coordinator's job is '%s'",
                            theirs->job_id, ours.job_id);
    if (theirs->min_nodes != count.min || theirs->max_nodes != count.max ||
        !text_equal(their_sizes, our_sizes))
        return arena_printf(arena, "its node count (--nnodes) is %s, and the job's is %s",
                            their_sizes, our_sizes);
    if (!text_equal(theirs->dialect, ours.dialect))
        return arena_printf(arena, "its launcher and mode are %s, and the job's are %s",
                            theirs->dialect, ours.dialect);
    if (!text_equal(theirs->scope, ours.scope))
        return arena_printf(
            arena,
            "it was started with %s, and the job with %s; two jobs need different ports to meet at",
            *theirs->scope ? theirs->scope : "a plain node count",
            *ours.scope ? ours.scope : "a plain node count");
    if (!host_is_valid_or_ipv6(hello->address) && theirs->node_timeout)
        return arena_printf(arena, "'%s' is no address", hello->address);
    if (coordinator->peers.admitted >= ours.max_nodes + MAX_SPARES)
        return arena_printf(arena, "the job has %d spares already", MAX_SPARES);
    return coordinator->stage == STAGE_OVER ? "the job is over" : NULL;
}

static void adopt_config(struct coordinator *coordinator, const struct job_config *theirs)
{
    struct arena *arena = &coordinator->config_arena;
    struct job_config *config = &coordinator->config;
    arena_free(arena);
    *config = *theirs;
    const char **texts[] = {&config->job_id,     &config->dialect,
                            &config->scope,      &config->node_names,
                            &config->node_sizes, &config->restarts.fatal_statuses};
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        *texts[i] = arena_strdup(arena, *texts[i]);
    coordinator->peers.by_rank =
        arena_alloc(arena, (size_t)config->max_nodes, sizeof(struct peer *));
    coordinator->has_config = true;
}

/* The holder of a rank may have died unnoticed, and this be its replacement. So the newcomer is
 * refused at the holder's next message, or admitted when the holder is dropped. */
static void claim_rank(struct coordinator *coordinator, struct peer *peer, millis now)
{
    int rank = peer->hello.rank;
    struct peer *holder = rank < 0 ? NULL : coordinator->peers.by_rank[rank];
    if (!holder) {
        admit(coordinator, peer, now);
    } else if (holder->conflict) {
        refuse_duplicate_rank(coordinator, peer, holder, now);
    } else {
        peer_set_state(&coordinator->peers, peer, PEER_RANK_CONFLICT);
        peer->conflict = holder;
        holder->conflict = peer;
        peer_send(holder, &(struct message){.kind = MESSAGE_PING_REQUEST});
        peer_send_notice(peer,
                         "another node has this rank; waiting to see whether it is still there");
    }
}

static void on_hello(struct coordinator *coordinator, struct peer *peer, const struct hello *hello,
                     millis now)
{
    const struct job_config *config = &coordinator->config;
    peer_set_hello(peer, hello);
    /* A node that came first with a mistake in its command, and left, binds nobody. */
    if (coordinator->peers.admitted == 0 && !coordinator->has_planned &&
        coordinator->latest.size == 0)
        coordinator->has_config = false;
    const char *reason = check_hello(coordinator, hello);
    if (reason) {
        refuse(coordinator, peer, reason, now);
        return;
    }
    if (!coordinator->has_config)
        adopt_config(coordinator, &hello->config);
    if (config->node_timeout)
        check_by(coordinator, now + config->node_timeout);
    for (int i = coordinator->peers.count - 1; hello->is_reconnect && i >= 0; i--) {
        struct peer *other = coordinator->peers.items[i];
        if (other->state != PEER_NEW && other->state != PEER_CLIENT &&
            other->hello.identity == hello->identity)
            drop(coordinator, other, DISCONNECT_REPLACED, now);
    }
    if (!hello->is_reconnect &&
        (hello->config.restarts.max_restarts != config->restarts.max_restarts ||
         hello->config.restarts.window != config->restarts.window ||
         hello->config.node_timeout != config->node_timeout))
        peer_send_notice(
            peer, arena_printf(
                      &coordinator->scratch,
                      "the first node's settings count: --max-restarts %d%s and --node-timeout %g",
                      config->restarts.max_restarts,
                      restart_window_text(&coordinator->scratch, config->restarts.window),
                      clock_seconds(config->node_timeout)));
    claim_rank(coordinator, peer, now);
}

static void on_unhealthy(struct coordinator *coordinator, struct peer *peer, const char *reason,
                         millis now)
{
    if (peer->state != PEER_ADMITTED || peer->quarantine_reason)
        return;
    peer->quarantine_reason = xstrdup(reason);
    struct node_slot *slot = peer->slot;
    if (!slot) {
        quarantine(coordinator, peer, now);
    } else if (coordinator->stage != STAGE_RUNNING) {
        restart(coordinator, NULL, NULL, now);
    } else if (slot->is_awaited) {
        slot->loss = (struct membership_change){.kind = CHANGE_LOSS,
                                                .at = now,
                                                .status = STATUS_INTERNAL,
                                                .text = arena_printf(&coordinator->latest.arena,
                                                                     "%s cannot go on: %s",
                                                                     slot->name, reason)};
        stop_for_change(coordinator, NULL, slot->loss);
    }
}

/* A node that is left over from an earlier job may bring that job's resume info. */
static void update_resume_info(struct coordinator *coordinator, const struct resume_info *info)
{
    if (!coordinator->has_planned || info->job == coordinator->resume.job)
        resume_info_update(&coordinator->resume, info);
}

static void on_ready(struct coordinator *coordinator, struct peer *peer,
                     const struct message *message, millis now)
{
    update_resume_info(coordinator, &message->resume);
    if (peer->state != PEER_QUARANTINED && !peer->slot) {
        int workers = role_first_rank(&peer->hello.counts, ROLE_COUNT);
        if (!node_list_ports_fit(message->ports.worker_ports, workers)) {
            refuse(coordinator, peer, "its ports do not fit its workers", now);
            return;
        }
        peer_set_ports(peer, &message->ports);
        peer->run = message->resume.run;
        peer->run_id = message->resume.run_id;
        peer->holds_state = message->value;
        peer_set_ready(&coordinator->peers, peer, true);
        check_for_return(coordinator, peer, now);
    }
    if (*message->text)
        on_unhealthy(coordinator, peer, message->text, now);
}

static const char *describe_leave(struct coordinator *coordinator, const struct peer *peer,
                                  const struct message *message)
{
    struct arena *arena = &coordinator->scratch;
    int signal = signal_of(&message->decision);
    if (signal)
        return arena_printf(arena, "%s received %s", peer_name(peer), signal_name(signal));
    return arena_printf(arena, "%s failed: %s", peer_name(peer), message->text);
}

/* The job goes on without the node. */
static void let_leave(struct coordinator *coordinator, struct peer *peer,
                      const struct message *message, millis now)
{
    struct node_slot *slot = coordinator->stage == STAGE_RUNNING ? peer->slot : NULL;
    if (peer->leave.outcome)
        return;
    peer->leave = (struct decision){message->decision.outcome, message->decision.status};
    coordinator->host_is_leaving |= peer->is_host;
    bool leaves_others = coordinator->peers.admitted > 1 || coordinator->fencing.count > 0;
    if (peer->is_host && leaves_others && !coordinator->setup.elected && !message->value)
        peer_send_notice(peer, "this node coordinates, so the others will wait for a launcher at "
                               "its address; to end the job, stop them too");
    if (slot && (slot->is_awaited || has_work_left(slot))) {
        const char *text = arena_printf(&coordinator->scratch, "%s, and leaves the job",
                                        describe_leave(coordinator, peer, message));
        stop_for_change(
            coordinator, slot,
            (struct membership_change){.kind = CHANGE_DEPARTURE, .at = now, .text = text});
    }
    /* The host stays until the generation is over, which cannot end well without a coordinator. */
    if (slot && (slot->is_awaited || peer->is_host))
        schedule_wait_notice(coordinator, now);
    else if (peer->slot && coordinator->stage < STAGE_RUNNING)
        restart(coordinator, NULL, NULL, now); /* which dismisses it */
    else
        dismiss(coordinator, peer, peer->leave, NULL, now);
}

static void on_leaving(struct coordinator *coordinator, struct peer *peer,
                       const struct message *message, millis now)
{
    if (message->decision.outcome == OUTCOME_OPEN || message->decision.status == 0)
        return;
    /* Before a job has run, one node can be interrupted and corrected while the others wait. */
    bool is_needed = peer->is_previous_member || (peer->slot && coordinator->has_run);
    bool is_spare =
        !peer->slot && coordinator->stage != STAGE_GATHERING && coordinator->stage != STAGE_RUNNING;
    bool is_respawned = message->value;
    if (is_needed && !is_spare && !is_elastic(coordinator) && !is_respawned)
        stop_job(coordinator, peer->slot, message->decision,
                 describe_leave(coordinator, peer, message), now);
    else
        let_leave(coordinator, peer, message, now);
}

/* Starting a generation */

/* Expects an answer from every node. */
static void enter_stage(struct coordinator *coordinator, enum coordinator_stage stage)
{
    coordinator->stage = stage;
    coordinator->latest.awaited = coordinator->latest.size;
    for (int rank = 0; rank < coordinator->latest.size; rank++)
        coordinator->latest.slots[rank].is_awaited = true;
}

static void announce_generation(struct coordinator *coordinator, millis now)
{
    struct membership *latest = &coordinator->latest;
    if (!coordinator->was_blocked)
        coordinator->waiting_since = now;
    check_by(coordinator, now);
    enter_stage(coordinator, STAGE_CHECKING);
    struct message plan = {
        .kind = MESSAGE_PLAN,
        .resume = coordinator->resume,
        .recent = recent_restarts_export(&coordinator->count.recent, now),
        .placement = {.restarts = coordinator->count.restarts,
                      .max_restarts = coordinator->config.restarts.max_restarts}};
    const struct restart_config *restarts = &coordinator->config.restarts;
    if (!restarts->always && !coordinator->early.is_partial &&
        restarts_used_at(coordinator, now) < restarts->max_restarts)
        plan.last_error = coordinator->early.error;
    plan.has_run = coordinator->has_run;
    membership_send_plans(latest, plan);
    for (int i = 0; i < coordinator->peers.count; i++) {
        struct peer *peer = coordinator->peers.items[i];
        if (peer->slot)
            peer_set_ready(&coordinator->peers, peer, false);
        else if (peer->state == PEER_ADMITTED)
            notify_spare(coordinator, peer, !coordinator->has_run || peer->is_previous_member, now);
    }
}

/* For a job that none of its nodes has run in. Those of an earlier one that were never seen to be
 * dead may only be late, and would then join this one as their own. */
static void choose_ids(struct coordinator *coordinator)
{
    const struct peer *first = coordinator->latest.slots[0].peer;
    int64_t run_id = 0;
    for (int rank = 0; rank < coordinator->latest.size && !run_id; rank++)
        run_id = coordinator->latest.slots[rank].peer->run_id;
    if (!run_id && coordinator->fencing.has_expired_lease &&
        text_equal(coordinator->previous_job_id, coordinator->config.job_id))
        run_id = coordinator->previous_run_id;
    coordinator->resume = (struct resume_info){.job = first->hello.identity,
                                               .run = first->run,
                                               .run_id = run_id ? run_id : first->hello.identity};
}

static void plan_generation(struct coordinator *coordinator, millis now)
{
    struct membership *latest = &coordinator->latest;
    membership_assign(latest, &coordinator->peers, &coordinator->config, &coordinator->needed);
    if (!coordinator->resume.job)
        choose_ids(coordinator);
    coordinator->has_planned = true;
    coordinator->stage = STAGE_RECORDING;
    if (!coordinator->setup.effects->record) {
        announce_generation(coordinator, now);
        return;
    }
    struct last_generation generation = describe_generation(coordinator);
    struct lease_holders holders = {.node_timeout = generation.node_timeout,
                                    .job_id = coordinator->config.job_id,
                                    .run_id = coordinator->resume.run_id};
    holders.launchers =
        arena_alloc(&coordinator->scratch, (size_t)latest->size, sizeof *holders.launchers);
    for (int rank = 0; rank < latest->size; rank++)
        if (rank != latest->host_rank)
            holders.launchers[holders.count++] =
                liveness_address_of(&latest->slots[rank].peer->hello);
    coordinator->setup.effects->record(coordinator->setup.context, &generation, &holders);
}

/* Of a blocked connection's two ends, the one that joined later, if the job has run without it or,
 * at a second try, can; or NULL. */
static struct peer *blocked_end_to_dismiss(const struct coordinator *coordinator)
{
    bool can_spare_one =
        coordinator->was_blocked && coordinator->peers.admitted > coordinator->config.min_nodes;
    struct peer *later = NULL;
    for (size_t i = 0; i < COUNT_OF(coordinator->latest.blocked_ends); i++) {
        const struct node_slot *end = coordinator->latest.blocked_ends[i];
        if (end && (!end->peer->is_previous_member || can_spare_one) && !end->peer->is_host &&
            (!later || end->peer->arrival > later->arrival))
            later = end->peer;
    }
    return later;
}

/* Both ends have answered since the check, so neither was simply lost. */
static void decide_after_blocked_port(struct coordinator *coordinator, millis now)
{
    struct decision blocked = {OUTCOME_PORT_BLOCKED, STATUS_USAGE};
    const char *text = coordinator->latest.blocked;
    if (!coordinator->has_run) {
        end_job(coordinator, blocked, text, now);
        return;
    }
    struct peer *dismissed = blocked_end_to_dismiss(coordinator);
    restart(coordinator, text, NULL, now);
    coordinator->was_blocked = !dismissed;
    if (dismissed)
        dismiss(coordinator, dismissed, blocked, text, now);
    else
        coordinator->not_before = now + PAUSE_AFTER_BLOCKED_PORT;
}

static void start_generation(struct coordinator *coordinator, millis now)
{
    struct membership *latest = &coordinator->latest;
    enter_stage(coordinator, STAGE_RUNNING);
    latest->started_at = now;
    coordinator->has_run = true;
    coordinator->was_blocked = false;
    coordinator->needed = latest->totals;
    free(coordinator->shortage);
    coordinator->shortage = NULL;
    coordinator->notice_at = NEVER;
    if (!coordinator->config.node_timeout) /* so a job on one node never wakes for it */
        coordinator->check_at = NEVER;
    for (int i = 0; i < coordinator->peers.count; i++) {
        struct peer *peer = coordinator->peers.items[i];
        peer->is_previous_member = peer->slot != NULL;
        peer->has_run_workers |= peer->slot != NULL;
    }
    membership_send(latest, NULL, &(struct message){.kind = MESSAGE_START});
    const char *text = arena_printf(&coordinator->scratch, "generation %d starts on %d node%s",
                                    latest->generation, latest->size, plural(latest->size));
    report(coordinator, &(struct message){.kind = MESSAGE_NOTICE, .text = text});
}

/* A running generation */

static void grow(struct coordinator *coordinator, millis now)
{
    int size = coordinator->latest.size;
    int count = size_for(coordinator, size + coordinator->peers.ready) - size;
    const char *text =
        arena_printf(&coordinator->scratch, "%d more node%s joined", count, plural(count));
    stop_for_change(coordinator, NULL,
                    (struct membership_change){.kind = CHANGE_GROWTH, .at = now, .text = text});
}

static void on_hang(struct coordinator *coordinator, const struct failure *hang)
{
    struct membership *latest = &coordinator->latest;
    /* Any of these explains a lack of progress better. */
    if (latest->stop_signal || latest->failure || membership_trainers_finished(latest))
        return;
    latest->hang = failure_copy(&latest->arena, hang);
    stop_workers(coordinator, NULL, SIGTERM, STOP_AFTER_HANG, NULL);
}

static void on_progress(struct coordinator *coordinator, struct node_slot *slot,
                        const struct message *message)
{
    struct membership *latest = &coordinator->latest;
    latest->is_finishing = true;
    if (message->value != COMPLETION_TRAINED || slot->is_trained || slot->trainers == 0)
        return;
    slot->is_trained = true;
    if (--latest->untrained > 0)
        return;
    struct message trained = *message;
    trained.needs_coordinator = coordinator->setup.hosted && latest->totals.of[ROLE_SERVER] > 0;
    peer_table_send_to_admitted(&coordinator->peers, &trained);
}

static void on_signal(struct coordinator *coordinator, const struct node_slot *slot,
                      const struct message *message, millis now)
{
    struct membership *latest = &coordinator->latest;
    millis *relayed_at = &coordinator->signal_relayed_at[message->value == SIGUSR2];
    bool is_echo = slot != latest->signalled_by && now - *relayed_at < SIGNAL_ECHO_TIME;
    if (message->value == SIGKILL && coordinator->ending.outcome) {
        membership_send(latest, slot, message);
    } else if ((message->value == SIGUSR1 || message->value == SIGUSR2) && !is_echo) {
        *relayed_at = now;
        latest->signalled_by = slot;
        membership_send(latest, slot, message);
    }
}

static void on_modules(struct coordinator *coordinator, const char *modules)
{
    free(coordinator->modules);
    coordinator->modules = xstrdup(modules);
    for (int i = 0; i < coordinator->peers.count; i++) {
        struct peer *peer = coordinator->peers.items[i];
        peer->has_modules = false;
        if (peer->state == PEER_ADMITTED && !peer->slot)
            send_modules(coordinator, peer);
    }
}

static void on_table_event(struct coordinator *coordinator, const struct node_slot *sender,
                           const struct message *message)
{
    if (message->value == TABLE_EVENT_RESUME_INFO) {
        update_resume_info(coordinator, &message->resume);
        return;
    }
    bool is_for_servers = message->value == TABLE_EVENT_TRAINER_FINISHED;
    for (int rank = 0; rank < coordinator->latest.size; rank++) {
        const struct node_slot *slot = &coordinator->latest.slots[rank];
        if (slot != sender && slot->peer &&
            (!is_for_servers || slot->peer->hello.counts.of[ROLE_SERVER] > 0))
            peer_send(slot->peer, message);
    }
}

static void relay_state(const struct coordinator *coordinator, const struct message *message)
{
    for (int rank = 0; rank < coordinator->latest.size; rank++) {
        const struct node_slot *slot = &coordinator->latest.slots[rank];
        if (slot->trainers > 0 && slot->peer)
            peer_send(slot->peer, message);
        if (slot->trainers > 0 && !message->value)
            return;
    }
}

static void on_ended(struct coordinator *coordinator, struct peer *peer,
                     const struct node_report *node_report, millis now)
{
    struct membership *latest = &coordinator->latest;
    if (!membership_acknowledge(latest, peer->slot))
        return;
    membership_add_report(latest, peer->slot, node_report, now);
    recent_restarts_import(&latest->recent_server_restarts, &node_report->recent_server_restarts,
                           now);
    if (peer->leave.outcome && !peer->is_host && latest->awaited > 0)
        dismiss(coordinator, peer, peer->leave, NULL, now);
    else
        schedule_wait_notice(coordinator, now);
}

static void receive_while_running(struct coordinator *coordinator, struct peer *peer,
                                  const struct message *message, millis now)
{
    struct node_slot *slot = peer->slot;
    switch (message->kind) {
    case MESSAGE_FAILURE:
        if (message->value <= FAILURE_OWN &&
            membership_add_failure(&coordinator->latest, slot, (enum failure_kind)message->value,
                                   now))
            membership_send(&coordinator->latest, slot, message);
        break;
    case MESSAGE_HUNG:
        on_hang(coordinator, message->hang);
        break;
    case MESSAGE_PROGRESS:
        on_progress(coordinator, slot, message);
        break;
    case MESSAGE_SIGNAL:
        on_signal(coordinator, slot, message, now);
        break;
    case MESSAGE_MODULES:
        on_modules(coordinator, message->payload);
        break;
    case MESSAGE_TABLE_EVENT:
        on_table_event(coordinator, slot, message);
        break;
    case MESSAGE_STATE:
        relay_state(coordinator, message);
        break;
    case MESSAGE_ENDED:
        on_ended(coordinator, peer, &message->node_report, now);
        break;
    default:
        break;
    }
}

static bool can_run_without(const struct coordinator *coordinator, const struct peer *peer)
{
    for (int role = 0; role < ROLE_COUNT; role++)
        if (peer->hello.counts.of[role] > 0 && coordinator->peers.nodes_with.of[role] == 1)
            return false;
    int others = 0;
    for (int i = 0; i < coordinator->peers.count; i++) {
        const struct peer *other = coordinator->peers.items[i];
        others += other != peer && other->state == PEER_ADMITTED && !other->quarantine_reason &&
                  !other->leave.outcome;
    }
    return others >= coordinator->config.min_nodes;
}

/* Counts a failure against a node, and marks one that has caused too many for quarantine. */
static void blame_node(struct coordinator *coordinator, int rank)
{
    int limit = coordinator->config.max_node_failures;
    if (!limit || rank < 0 || rank >= coordinator->latest.size)
        return;
    struct peer *peer = coordinator->latest.slots[rank].peer;
    if (!peer)
        return;
    peer->failures++;
    if (peer->failures < limit || peer->quarantine_reason || !can_run_without(coordinator, peer))
        return;
    peer->quarantine_reason = xstrdup(
        arena_printf(&coordinator->scratch, "it has caused %d failure%s (--max-node-failures)",
                     peer->failures, plural(peer->failures)));
    /* With that node gone, there is no crash loop to slow down. */
    coordinator->count.crashes_in_a_row = 0;
    coordinator->not_before = 0;
}

static struct root_cause find_root_cause(struct coordinator *coordinator,
                                         const struct failure *hang, millis now)
{
    const struct membership *latest = &coordinator->latest;
    struct root_cause root =
        root_cause_merge(&coordinator->scratch, latest->failures, latest->size, hang);
    root.failure.next = (struct failure_next){
        .restarts = coordinator->count.restarts,
        .max_restarts = coordinator->config.restarts.max_restarts,
        .window = clock_seconds(coordinator->config.restarts.window),
        .used = restarts_used_at(coordinator, now),
    };
    return root;
}

static bool has_repeated_error(struct coordinator *coordinator)
{
    const struct membership *latest = &coordinator->latest;
    struct early_failures all = {.is_ruled_out = latest->hang || latest->change.kind};
    for (int rank = 0; rank < latest->size; rank++)
        early_failures_add(&all, &latest->slots[rank].report.early);
    return early_history_add(&coordinator->early, &all, &latest->totals);
}

static void decide_after_failure(struct coordinator *coordinator, millis now)
{
    const struct membership *latest = &coordinator->latest;
    for (int rank = 0; rank < latest->size; rank++) {
        int server_restarts = latest->slots[rank].report.server_restarts;
        if (server_restarts <= MAX_RESTARTS - coordinator->count.restarts)
            coordinator->count.restarts += server_restarts;
    }
    for (int i = 0; i < latest->recent_server_restarts.count; i++)
        recent_restarts_add(&coordinator->count.recent, latest->recent_server_restarts.groups[i],
                            now);
    struct root_cause root = find_root_cause(coordinator, latest->hang, now);
    struct failure *failure = &root.failure;
    struct restart_decision decision =
        apply_restart_policy(coordinator, failure->status, has_repeated_error(coordinator), now);
    const char *failed_save = membership_failed_save(latest);
    if (failed_save && !decision.outcome) {
        coordinator->count.restarts = failure->next.restarts;
        decision = (struct restart_decision){.outcome = OUTCOME_FAILED, .status = STATUS_INTERNAL};
    }
    failure->next.action = decision.outcome;
    failure->next.delay = clock_seconds(decision.delay);
    failure->next.asked_for = decision.is_rerun;
    failure->next.is_repeated = decision.is_repeated;
    if (decision.outcome) {
        struct decision failed = {.outcome = decision.outcome,
                                  .status = latest->hang ? failure->status : decision.status,
                                  .failure = failure};
        end_job(coordinator, failed, failed_save, now);
        return;
    }
    if (!decision.is_rerun)
        blame_node(coordinator, root.blamed_node);
    restart(coordinator, NULL, failure, now);
}

/* Neither a success nor a clean stop is reported without the servers' last save. */
static void end_job_if_saved(struct coordinator *coordinator, struct decision decision,
                             const char *text, millis now)
{
    const struct membership *latest = &coordinator->latest;
    for (int rank = 0; rank < latest->size && decision_implies_save(&decision); rank++) {
        if (latest->slots[rank].report.lost_save) {
            decision = INTERNAL_FAILURE;
            text = latest->slots[rank].report.lost_save;
        }
    }
    end_job(coordinator, decision, text, now);
}

/* A failure that came before the job was stopped is still worth a report, unless it only shows that
 * a scheduler's signal reached a worker before it reached the launcher. */
static void end_stopped_job(struct coordinator *coordinator, millis now)
{
    const struct membership *latest = &coordinator->latest;
    struct decision decision = coordinator->ending;
    struct failure failure;
    int failed = membership_failed_node(latest);
    if (failed >= 0 && latest->failed_before_stop && decision.outcome != OUTCOME_START_FAILED &&
        latest->failures[failed].failure.status != decision.status) {
        failure = find_root_cause(coordinator, NULL, now).failure;
        failure.next.action = decision.outcome;
        decision.failure = &failure;
    }
    end_job_if_saved(coordinator, decision, coordinator->ending_text, now);
}

/* Every node has reported or is lost. */
static void decide(struct coordinator *coordinator, millis now)
{
    const struct membership *latest = &coordinator->latest;
    bool has_changed = membership_ended_for_change(latest);
    const struct node_slot *lost = first_loss(coordinator);
    const char *failed_save = membership_failed_save(latest);
    if (coordinator->ending.outcome)
        end_stopped_job(coordinator, now);
    else if (has_changed && failed_save)
        end_job(coordinator, INTERNAL_FAILURE, failed_save, now);
    else if (has_changed && lost)
        decide_after_loss(coordinator, &lost->loss, now);
    else if (has_changed)
        restart(coordinator, NULL, NULL, now);
    else if (latest->hang || membership_failed_node(latest) >= 0)
        decide_after_failure(coordinator, now);
    else
        end_job_if_saved(coordinator, (struct decision){OUTCOME_SUCCEEDED}, NULL, now);
}

/* Inputs */

/* Takes whichever steps the last input has made possible. */
static void advance(struct coordinator *coordinator, millis now)
{
    struct membership *latest = &coordinator->latest;
    if (now >= decision_due_at(coordinator))
        decide(coordinator, now);
    if (now >= takeover_due_at(coordinator))
        complete_takeover(coordinator, now);
    if (now >= last_leave_due_at(coordinator))
        end_job(coordinator, coordinator->last_leave, NULL, now);
    if (now >= growth_due_at(coordinator))
        grow(coordinator, now);
    if (now >= plan_due_at(coordinator))
        plan_generation(coordinator, now);
    if (coordinator->stage == STAGE_CHECKING && latest->awaited == 0) {
        /* No worker may meet a listener that was only there for the check. */
        enter_stage(coordinator, STAGE_RELEASING);
        membership_send(latest, NULL, &(struct message){.kind = MESSAGE_RELEASE});
    }
    if (coordinator->stage == STAGE_RELEASING && latest->awaited == 0) {
        if (latest->blocked)
            decide_after_blocked_port(coordinator, now);
        else
            start_generation(coordinator, now);
    }
    arena_free(&coordinator->scratch);
}

static void grant_lease(struct coordinator *coordinator, const struct peer *peer, millis sent_at,
                        millis now)
{
    const struct job_config *config = &coordinator->config;
    struct lease lease = {
        .length =
            clock_earlier(config->node_timeout, clock_later(coordinator->lease_limit - now, 1)),
        .node_timeout = config->node_timeout,
        .hosted = coordinator->setup.hosted,
        .replaceable = config->replaceable,
        .max_restarts = config->restarts.max_restarts,
        .restart_window = config->restarts.window,
    };
    if (lease_is_short(&lease))
        coordinator->short_lease_at = now;
    peer_send(peer, &(struct message){.kind = MESSAGE_LEASE, .sent_at = sent_at, .lease = lease});
}

/* Returns why it cannot be done, or NULL. */
static const char *restart_on_request(struct coordinator *coordinator, millis now)
{
    bool is_running = coordinator->stage == STAGE_RUNNING;
    if (coordinator->ending.outcome ||
        (is_running && membership_trainers_finished(&coordinator->latest)))
        return "the job is ending";
    /* Whoever asks has probably fixed the script, so a crash loop is over. */
    coordinator->count.crashes_in_a_row = 0;
    coordinator->early = (struct early_history){0};
    coordinator->not_before = now;
    /* This text and that of a stop are part of the events' format: the history goes by them. */
    if (is_running)
        stop_for_change(coordinator, NULL,
                        (struct membership_change){
                            .kind = CHANGE_REQUEST, .at = now, .text = "a restart was asked for"});
    return NULL;
}

static void on_request(struct coordinator *coordinator, struct peer *peer,
                       const struct message *request, millis now)
{
    /* With no token, anybody could connect as a client or a spare. */
    bool is_trusted = coordinator->setup.has_token || peer->is_host || peer->has_run_workers;
    if (coordinator->stage == STAGE_OVER) {
        query_send_done(peer, request, "the job is over");
    } else if (!is_trusted) {
        query_send_done(peer, request,
                        "the job has no token, so it answers only to its owner on a node that runs "
                        "its workers");
    } else if (request->kind == MESSAGE_QUERY) {
        query_relay_begin(&coordinator->queries, peer, request, now);
    } else if (request->value == CONTROL_RESTART) {
        query_send_done(peer, request, restart_on_request(coordinator, now));
    } else if (request->value == CONTROL_STOP || request->value == CONTROL_KILL) {
        query_send_done(peer, request, NULL); /* first, since a stop may dismiss everybody */
        stop_job(coordinator, NULL,
                 (struct decision){OUTCOME_SIGNALLED, STATUS_SIGNAL_BASE + SIGTERM},
                 "'longboat stop' was run", now);
        if (request->value == CONTROL_KILL && coordinator->stage == STAGE_RUNNING)
            membership_send(&coordinator->latest, NULL,
                            &(struct message){.kind = MESSAGE_SIGNAL, .value = SIGKILL});
    }
}

static void receive_from_slot(struct coordinator *coordinator, struct peer *peer,
                              const struct message *message, millis now)
{
    struct membership *latest = &coordinator->latest;
    if (coordinator->stage == STAGE_RUNNING) {
        receive_while_running(coordinator, peer, message, now);
    } else if (coordinator->stage == STAGE_CHECKING && message->kind == MESSAGE_CHECKED) {
        if (membership_acknowledge(latest, peer->slot))
            membership_add_port_check(latest, peer->slot, message);
    } else if (coordinator->stage == STAGE_RELEASING && message->kind == MESSAGE_RELEASED) {
        membership_acknowledge(latest, peer->slot);
    }
}

static void receive_from_node(struct coordinator *coordinator, struct peer *peer,
                              const struct message *message, millis now)
{
    peer->last_seen_at = now;
    if (peer->state == PEER_ADMITTED && peer->conflict)
        refuse_duplicate_rank(coordinator, peer->conflict, peer, now);
    switch (message->kind) {
    case MESSAGE_PING:
        grant_lease(coordinator, peer, message->sent_at, now);
        break;
    case MESSAGE_READY:
        on_ready(coordinator, peer, message, now);
        break;
    case MESSAGE_UNHEALTHY:
        on_unhealthy(coordinator, peer, message->text, now);
        break;
    case MESSAGE_LEAVING:
        on_leaving(coordinator, peer, message, now);
        break;
    case MESSAGE_QUERY:
    case MESSAGE_CONTROL:
        on_request(coordinator, peer, message, now);
        break;
    case MESSAGE_EVENT:
        if (peer->has_run_workers || peer->slot)
            send_to_event_runner(coordinator, message);
        break;
    case MESSAGE_QUERY_REPLY:
        query_relay_reply(&coordinator->queries, peer, message);
        break;
    default:
        if (peer->slot && message->generation == coordinator->latest.generation)
            receive_from_slot(coordinator, peer, message, now);
    }
}

void coordinator_receive(struct coordinator *coordinator, struct peer *peer,
                         const struct message *message, millis now)
{
    if (peer->state == PEER_NEW && message->kind == MESSAGE_CLIENT_HELLO)
        peer_set_state(&coordinator->peers, peer, PEER_CLIENT);
    if (peer->state == PEER_CLIENT) {
        peer->last_seen_at = now;
        check_by(coordinator, now + CLIENT_IDLE_TIMEOUT);
        if (message->kind == MESSAGE_QUERY || message->kind == MESSAGE_CONTROL)
            on_request(coordinator, peer, message, now);
    } else if (peer->state == PEER_NEW && message->kind != MESSAGE_HELLO) {
        drop(coordinator, peer, DISCONNECT_DISMISSED, now);
    } else if (peer->state == PEER_NEW) {
        on_hello(coordinator, peer, &message->hello, now);
        if (peer->state != PEER_DISMISSED)
            grant_lease(coordinator, peer, message->sent_at, now);
    } else if (peer->state != PEER_DISMISSED) {
        receive_from_node(coordinator, peer, message, now);
    }
    advance(coordinator, now);
}

struct peer *coordinator_connect(struct coordinator *coordinator, void *link,
                                 const char *local_address, millis now)
{
    return peer_table_add(
        &coordinator->peers,
        (struct peer){.send = coordinator->setup.effects->send,
                      .link = link,
                      .last_seen_at = now,
                      .local_address = xstrdup(local_address),
                      .is_host = coordinator->setup.hosted && coordinator->peers.arrivals == 0});
}

void coordinator_disconnect(struct coordinator *coordinator, struct peer *peer, millis now)
{
    drop(coordinator, peer, DISCONNECT_CLOSED, now);
    advance(coordinator, now);
}

void coordinator_set_holders(struct coordinator *coordinator, const struct lease_holders *holders,
                             millis now)
{
    coordinator->previous_holders = holders ? HOLDERS_KNOWN : HOLDERS_MISSING;
    if (holders && !coordinator->has_planned) {
        coordinator->has_predecessor = true;
        coordinator->previous_job_id = xstrdup(holders->job_id ? holders->job_id : "");
        coordinator->previous_run_id = holders->run_id;
        for (int i = 0; i < holders->count; i++) {
            struct absent_node node = {
                .launcher = holders->launchers[i],
                .rank = -1,
                .name = arena_printf(&coordinator->scratch, "the last coordinator's node at %s",
                                     holders->launchers[i].address),
                .lease_end = coordinator->created_at + holders->node_timeout + 1};
            check_by(coordinator, fencing_add(&coordinator->fencing, node, 0));
        }
        for (int i = 0; i < coordinator->peers.count; i++)
            if (peer_is_node(coordinator->peers.items[i]))
                check_for_return(coordinator, coordinator->peers.items[i], now);
    }
    advance(coordinator, now);
}

void coordinator_node_is_dead(struct coordinator *coordinator, int64_t identity, millis now)
{
    fencing_on_death(&coordinator->fencing, identity);
    for (int rank = 0; rank < coordinator->latest.size; rank++)
        if (coordinator->latest.slots[rank].identity == identity)
            coordinator->latest.slots[rank].due_back = 0;
    advance(coordinator, now);
}

void coordinator_recorded(struct coordinator *coordinator, int generation, millis now)
{
    if (coordinator->stage == STAGE_RECORDING && generation == coordinator->latest.generation)
        announce_generation(coordinator, now);
    advance(coordinator, now);
}

void coordinator_limit_leases(struct coordinator *coordinator, millis until)
{
    coordinator->lease_limit = until;
}

static void give_up_waiting(struct coordinator *coordinator, struct wait_deadline deadline,
                            millis now)
{
    struct arena *arena = &coordinator->scratch;
    millis waited = deadline.at - coordinator->waiting_since;
    double seconds = clock_seconds(waited - waited % 100);
    if (all_have_left(coordinator))
        end_job(coordinator, coordinator->last_leave, NULL, now);
    else if (deadline.limit == LIMIT_SPARE)
        end_job(coordinator, (struct decision){OUTCOME_UNHEALTHY, STATUS_INTERNAL},
                arena_printf(arena, "job failed: %s", coordinator->shortage), now);
    else if (deadline.limit == LIMIT_REJOIN)
        end_job(coordinator, INTERNAL_FAILURE,
                arena_printf(arena,
                             "job failed: too few nodes are left after %g s (--rejoin-timeout): %s",
                             seconds, describe_wait(coordinator, now)),
                now);
    else
        end_job(coordinator, (struct decision){OUTCOME_TIMED_OUT, STATUS_TIMED_OUT},
                arena_printf(arena, "timed out after %g s (--join-timeout): %s", seconds,
                             describe_wait(coordinator, now)),
                now);
}

/* Messages only move these deadlines later, so they need not look at any. */
static void check_timeouts(struct coordinator *coordinator, millis now)
{
    coordinator->check_at = NEVER;
    for (int i = coordinator->peers.count - 1; i >= 0; i--) {
        struct peer *peer = coordinator->peers.items[i];
        millis at = peer_times_out_at(coordinator, peer);
        if (now >= at)
            drop(coordinator, peer, DISCONNECT_TIMED_OUT, now);
        else
            check_by(coordinator, at);
    }
    check_by(coordinator, fencing_expire(&coordinator->fencing, now));
    struct wait_deadline deadline = wait_deadline_of(coordinator);
    if (now >= deadline.at)
        give_up_waiting(coordinator, deadline, now);
    else
        check_by(coordinator, deadline.at);
}

void coordinator_tick(struct coordinator *coordinator, millis now)
{
    if (now >= coordinator->check_at)
        check_timeouts(coordinator, now);
    if (now >= coordinator->notice_at)
        send_wait_notice(coordinator, now);
    query_relay_expire(&coordinator->queries, now);
    advance(coordinator, now);
}

millis coordinator_wake_at(const struct coordinator *coordinator)
{
    const millis deadlines[] = {
        decision_due_at(coordinator),   takeover_due_at(coordinator),
        last_leave_due_at(coordinator), growth_due_at(coordinator),
        plan_due_at(coordinator),       query_relay_due_at(&coordinator->queries),
        coordinator->check_at,          coordinator->notice_at,
    };
    millis at = NEVER;
    for (size_t i = 0; i < COUNT_OF(deadlines); i++)
        at = clock_earlier(at, deadlines[i]);
    return at;
}

struct decision coordinator_decision(const struct coordinator *coordinator)
{
    return coordinator->stage == STAGE_OVER ? coordinator->ending : (struct decision){0};
}

bool coordinator_is_idle(const struct coordinator *coordinator)
{
    return coordinator->stage != STAGE_RUNNING && coordinator->fencing.unfenced == 0 &&
           !has_uninherited_record(coordinator) &&
           (coordinator->has_planned || coordinator->previous_holders != HOLDERS_UNREAD);
}

struct coordinator *coordinator_new(const struct coordinator_setup *setup, millis now)
{
    struct coordinator *coordinator = xcalloc(1, sizeof *coordinator);
    *coordinator = (struct coordinator){
        .setup = *setup,
        .created_at = now,
        .latest.generation = setup->has_record ? setup->record.generation : -1,
        .fencing.setup = &coordinator->setup,
        .queries.peers = &coordinator->peers,
        .lease_limit = NEVER,
        .has_predecessor = setup->has_record,
        .previous_holders = setup->awaits_holders ? HOLDERS_UNREAD : HOLDERS_KNOWN,
        .waiting_since = now,
        .check_at = setup->join_timeout ? now + setup->join_timeout : NEVER,
        .notice_at = NEVER,
    };
    if (!setup->hosted)
        schedule_wait_notice(coordinator, now);
    return coordinator;
}

void coordinator_free(struct coordinator *coordinator)
{
    if (!coordinator)
        return;
    peer_table_free(&coordinator->peers);
    fencing_free(&coordinator->fencing);
    query_relay_free(&coordinator->queries);
    resume_info_clear(&coordinator->resume);
    free(coordinator->ending_text);
    free(coordinator->shortage);
    free(coordinator->modules);
    free(coordinator->previous_job_id);
    arena_free(&coordinator->latest.arena);
    arena_free(&coordinator->config_arena);
    arena_free(&coordinator->scratch);
    free(coordinator);
}
