#include "rendezvous/member.h"

#include <signal.h>
#include <stdio.h>

/* In tenths of the node time-out: between pings, and before the end of a lease. */
enum {
    PING_INTERVAL = 1,
    STOP_MARGIN = 4,
    KILL_MARGIN = 2,
    FENCE_MARGIN = 1,
};

enum {
    FIRST_NOTICE_AFTER = 2000,
    NOTICE_INTERVAL = 30000,
    /* For the coordinator's last word, which gives all nodes the same status. */
    HURRIED_WAIT = 1000,
    FAREWELL_WAIT = 10000, /* beyond the workers' grace time */
};

static millis tenths(const struct member *member, int count)
{
    return member->node_timeout * count / 10;
}

static millis before(const struct member *member, millis lease_end, int margin)
{
    return lease_end == NEVER ? NEVER : lease_end - tenths(member, margin);
}

static void tell(struct member *member, struct message message)
{
    message.generation = member->last.generation;
    if (member->connected)
        member->setup.effects->send(member->setup.context, &message);
}

static void act(struct member *member, struct message message)
{
    member->setup.effects->act(member->setup.context, &message);
}

void member_begin(struct member *member, const struct member_setup *setup, millis now)
{
    *member = (struct member){
        .setup = *setup,
        .last = NO_LAST_GENERATION,
        .node_timeout = setup->hello.config.node_timeout,
        .gives_up_at = now + setup->hello.join_timeout,
        .fails_at = NEVER,
        .notice_at = now + FIRST_NOTICE_AFTER,
        .finish_at = NEVER,
    };
}

static void finish(struct member *member, const struct message *end)
{
    member->state = MEMBER_FINISHED;
    member->connected = member->is_admitted = false;
    member->setup.effects->hang_up(member->setup.context);
    struct message last = *end;
    /* To a scheduler that starts the node again, any other status would fail the whole job. */
    bool is_replaced = member->setup.is_started_again && end->decision.outcome == OUTCOME_SIGNALLED;
    if (*member->lost_save && decision_implies_save(&end->decision) && !is_replaced) {
        last.decision = (struct decision){.outcome = OUTCOME_FAILED, .status = STATUS_INTERNAL};
        last.text = member->lost_save;
    }
    act(member, last);
}

/* The first reason stands. */
static void resolve_to_end(struct member *member, struct decision decision, const char *text,
                           millis at)
{
    if (!member->ending.outcome) {
        member->ending = (struct decision){decision.outcome, decision.status};
        snprintf(member->ending_text, sizeof member->ending_text, "%s", text ? text : "");
    }
    member->finish_at = clock_earlier(member->finish_at, at);
}

static void ask_for_offer(struct member *member, struct message again)
{
    member->state = MEMBER_RESERVING;
    member->in_generation = false;
    act(member, again);
}

void member_connected(struct member *member, const char *address, millis now)
{
    struct message message = {.kind = MESSAGE_HELLO, .sent_at = now, .hello = member->setup.hello};
    message.hello.last = member->last;
    message.hello.is_reconnect = member->said_hello;
    message.hello.address = message.hello.address_is_given ? message.hello.address : address;
    member->connected = member->said_hello = true;
    member->lease_end = member->node_timeout ? now + member->node_timeout : NEVER;
    member->ping_at = member->node_timeout ? now + tenths(member, PING_INTERVAL) : NEVER;
    tell(member, message);
    if (member->state == MEMBER_IDLE && !member->ending.outcome)
        ask_for_offer(member, (struct message){MESSAGE_RESTART});
}

static const char *describe_loss(const struct member *member, bool silent)
{
    if (member->has_short_lease)
        return "it cannot renew its lease in etcd";
    return silent ? "it stopped answering (--node-timeout)" : "the connection closed";
}

static void fail_with_coordinator(struct member *member, millis now)
{
    bool silent = member->lost_to_silence;
    char text[sizeof member->ending_text];
    snprintf(text, sizeof text, "job failed: node %d was lost, with the coordinator at %s: %s",
             member->last.host_rank, member->setup.meets_at, describe_loss(member, silent));
    member->fails_at = NEVER;
    resolve_to_end(member,
                   (struct decision){OUTCOME_FAILED, silent ? STATUS_TIMED_OUT : STATUS_INTERNAL},
                   text, now);
}

/* For when etcd has answered. It may name a lost coordinator for another node time-out. */
static void limit_search(struct member *member, millis now)
{
    if (member->gives_up_at == NEVER)
        member->gives_up_at = now + member->node_timeout + member->setup.hello.join_timeout;
}

void member_note_obstacle(struct member *member, enum obstacle obstacle, const char *text,
                          millis now)
{
    snprintf(member->connect_error, sizeof member->connect_error, "%s", text);
    if (obstacle == OBSTACLE_REFUSED && member->fails_at != NEVER)
        fail_with_coordinator(member, now);
    if (obstacle != OBSTACLE_ETCD) {
        limit_search(member, now);
    } else if (member->said_hello) { /* or else etcd's address may simply be wrong */
        member->gives_up_at = NEVER;
        member->last.etcd_failed = true;
    }
}

/* The job can do without such a node, so its being cut off would prove nothing. */
static bool is_idle(const struct member *member)
{
    return member->last.node_rank < 0 || (member->state == MEMBER_ENDED && member->is_trained);
}

/* Whether losing the coordinator means that a node is lost which the job cannot do without. */
static bool is_doomed(const struct member *member, bool silent)
{
    const struct job_config *terms = &member->setup.hello.config;
    return (is_idle(member) ? member->is_admitted && !silent : member->in_generation) &&
           member->last.host_rank >= 0 && !member->setup.can_elect &&
           terms->min_nodes == terms->max_nodes && !member->replaceable &&
           member->last.restarts >= member->max_restarts;
}

static void lose_coordinator(struct member *member, bool silent, millis now)
{
    bool running = member->state == MEMBER_RUNNING;
    bool was_welcomed = member->is_admitted;
    char text[sizeof member->ending_text];
    const char *how = describe_loss(member, silent);
    if (member->ends_without_coordinator) {
        resolve_to_end(member, (struct decision){OUTCOME_SUCCEEDED}, NULL, now);
    } else if (is_doomed(member, silent)) {
        /* Perhaps only the connection broke. The coordinator waits as long for this node. */
        member->fails_at = silent ? member->lease_end : now + member->node_timeout;
        member->lost_to_silence = silent;
    }
    if (now >= member->fails_at)
        fail_with_coordinator(member, now);
    member->last.etcd_failed |= member->has_short_lease;
    member->has_short_lease = false;
    member->finish_at = member->ending.outcome ? now : NEVER;
    member->connected = member->is_admitted = member->in_generation = false;
    member->state = running ? MEMBER_RUNNING : MEMBER_IDLE;
    snprintf(member->connect_error, sizeof member->connect_error, "%s", how);
    member->setup.effects->hang_up(member->setup.context);
    if (!was_welcomed) {
        limit_search(member, now);
        return;
    }
    member->gives_up_at = member->setup.can_elect ? NEVER : now + member->setup.hello.join_timeout;
    member->notice_at = now + FIRST_NOTICE_AFTER;
    snprintf(text, sizeof text, "lost the coordinator at %s: %s%s", member->setup.meets_at, how,
             running ? "; stopping the workers" : "");
    act(member, (struct message){.kind = MESSAGE_STOP,
                                 .value = SIGTERM,
                                 .text = text,
                                 .stop_cause = member->last.host_rank >= 0 ? STOP_AFTER_CRASH
                                                                           : STOP_ORDINARY});
}

void member_disconnected(struct member *member, millis now)
{
    if (member->connected)
        lose_coordinator(member, false, now);
}

static void take_lease(struct member *member, const struct message *message, millis now)
{
    member->is_admitted = true;
    member->fails_at = NEVER;
    member->has_short_lease = lease_is_short(&message->lease);
    member->replaceable = message->lease.replaceable;
    member->max_restarts = message->lease.max_restarts;

    member->node_timeout = message->lease.node_timeout;
    if (!member->node_timeout)
        return;
    member->lease_end = clock_earlier(message->sent_at, now) + message->lease.length;
    member->ping_at = clock_earlier(member->ping_at, now + tenths(member, PING_INTERVAL));
    if (member->in_generation)
        member->workers_lease_end = member->lease_end;
}

static void take_plan(struct member *member, const struct message *plan)
{
    const struct placement *placement = &plan->placement;
    member->last = (struct last_generation){.generation = placement->generation,
                                            .restarts = placement->restarts,
                                            .nodes = placement->nodes,
                                            .node_rank = placement->node_rank,
                                            .host_rank = plan->host_rank,
                                            .node_timeout = member->node_timeout};
    member->state = MEMBER_CHECKING;
    member->is_spare = false;
    *member->lost_save = '\0';
    act(member, *plan);
}

static void take_go(struct member *member, const struct message *go)
{
    if (member->ending.outcome) { /* it crossed our farewell */
        member->state = MEMBER_ENDED;
        member->in_generation = true;
        tell(member, (struct message){.kind = MESSAGE_ENDED});
        return;
    }
    member->state = MEMBER_RUNNING;
    member->in_generation = member->last.running = true;
    member->killed = member->is_trained = member->training_is_done = false;
    member->workers_lease_end = member->lease_end;
    act(member, *go);
}

static void take_spare(struct member *member, const struct message *message)
{
    member->is_spare = true;
    member->own_status = 0;
    *member->lost_save = '\0';
    /* A node that is back from the same generation keeps its place in it. */
    if (message->last.generation > member->last.generation && member->state != MEMBER_RUNNING)
        member->last = message->last;
    if (*message->text)
        act(member, (struct message){.kind = MESSAGE_NOTICE, .text = message->text});
}

static void note_unfitness(struct member *member, const char *reason)
{
    if (!*member->quarantine_reason)
        snprintf(member->quarantine_reason, sizeof member->quarantine_reason, "%s", reason);
}

static void take_again(struct member *member, const struct message *again)
{
    member->last.restarts = again->decision.restarts;
    member->last.running = false;
    if (member->ending.outcome)
        member->state = MEMBER_IDLE;
    else
        ask_for_offer(member, *again);
}

static void take_end(struct member *member, const struct message *end, millis now)
{
    if (member->state == MEMBER_RUNNING) {
        member_quit(member, end->decision, end->text, now);
        return;
    }
    struct message last = *end;
    /* The job may have succeeded meanwhile, but a scheduler must see that this node was stopped. */
    if (member->ending.outcome && end->decision.status == 0)
        last.decision = member->ending;
    bool has_failed_since =
        member->ending.outcome == OUTCOME_SIGNALLED && end->decision.outcome == OUTCOME_FAILED;
    if (*member->ending_text && !has_failed_since)
        last.text = member->ending_text;
    finish(member, &last);
}

/* Whether a signal that has come one way has not just come the other way too. */
static bool is_news(millis *this_way, millis *other_way, millis now)
{
    bool echo = *other_way && now - *other_way < SIGNAL_ECHO_TIME;
    *(echo ? other_way : this_way) = echo ? 0 : now;
    return !echo;
}

static void take_while_seated(struct member *member, const struct message *message, millis now)
{
    /* So that the job ends as it was told to, even if the coordinator is killed first. */
    if (message->kind == MESSAGE_STOP && message->decision.outcome)
        resolve_to_end(member, message->decision, message->text, NEVER);
    int which = message->value == SIGUSR2;
    bool shared = message->value == SIGUSR1 || message->value == SIGUSR2;
    if (message->kind == MESSAGE_SIGNAL && message->value != SIGKILL &&
        !(shared && is_news(&member->relayed_signal_at[which], &member->own_signal_at[which], now)))
        return;
    act(member, *message);
}

static void take(struct member *member, const struct message *message, millis now)
{
    enum message_kind kind = message->kind;
    member->training_is_done |= kind == MESSAGE_PROGRESS;
    member->ends_without_coordinator |= kind == MESSAGE_PROGRESS && !message->needs_coordinator;
    if (kind == MESSAGE_LEASE) {
        take_lease(member, message, now);
    } else if (kind == MESSAGE_PING_REQUEST) {
        tell(member, (struct message){.kind = MESSAGE_PING, .sent_at = now});
    } else if (kind == MESSAGE_NOTICE || kind == MESSAGE_MODULES || kind >= MESSAGE_QUERY) {
        act(member, *message);
    } else if (kind == MESSAGE_QUARANTINE) {
        note_unfitness(member, message->text);
        member->is_spare = false;
        act(member, *message);
    } else if (kind == MESSAGE_SPARE) {
        take_spare(member, message);
    } else if (kind == MESSAGE_END) {
        take_end(member, message, now);
    } else if (kind == MESSAGE_PLAN && member->state == MEMBER_READY && member->is_admitted) {
        take_plan(member, message);
    } else if (kind == MESSAGE_RELEASE && member->state == MEMBER_CHECKED) {
        member->state = MEMBER_RELEASING;
        act(member, *message);
    } else if (kind == MESSAGE_START && member->state == MEMBER_RELEASED) {
        take_go(member, message);
    } else if (kind == MESSAGE_RESTART && member->state != MEMBER_RUNNING) {
        take_again(member, message);
    } else if (member->in_generation &&
               (kind == MESSAGE_FAILURE || kind == MESSAGE_PROGRESS || kind == MESSAGE_SIGNAL ||
                kind == MESSAGE_STOP || kind == MESSAGE_TABLE_EVENT)) {
        take_while_seated(member, message, now);
    }
}

void member_receive(struct member *member, const struct message *message, millis now)
{
    /* After a long stall, what was waiting to be read is no longer to be trusted. But the end is.
     */
    if (member->connected && now >= before(member, member->lease_end, STOP_MARGIN) &&
        message->kind != MESSAGE_END)
        lose_coordinator(member, true, now);
    else if (member->connected)
        take(member, message, now);
}

/* An answer counts only while its question stands. */
static void answer(struct member *member, unsigned question, struct message message)
{
    if (member->state != question)
        return;
    member->state++;
    tell(member, message);
}

void member_ready(struct member *member, struct reserved_ports ports, struct resume_info resume)
{
    answer(member, MEMBER_RESERVING,
           (struct message){.kind = MESSAGE_READY,
                            .text = member->quarantine_reason,
                            .ports = ports,
                            .resume = resume});
}

void member_checked(struct member *member, const char *blocked, const char *reason)
{
    answer(member, MEMBER_CHECKING,
           (struct message){.kind = MESSAGE_CHECKED, .blocked = blocked, .text = reason});
}

void member_released(struct member *member)
{
    answer(member, MEMBER_RELEASING, (struct message){.kind = MESSAGE_RELEASED});
}

void member_report(struct member *member, enum message_kind kind, int value)
{
    member->is_trained |= kind == MESSAGE_PROGRESS && value == COMPLETION_TRAINED;
    if (member->in_generation)
        tell(member, (struct message){.kind = kind, .value = value});
}

void member_ended(struct member *member, struct node_report node_report)
{
    bool killed_servers = member->killed && member->setup.hello.counts.of[ROLE_SERVER] > 0;
    member->own_status = node_report.failure ? node_report.failure->failure.status : 0;
    if (killed_servers && !member->own_status)
        member->own_status = STATUS_INTERNAL;
    snprintf(member->lost_save, sizeof member->lost_save, "%s",
             node_report.lost_save ? node_report.lost_save : "");
    if (member->in_generation)
        answer(member, MEMBER_RUNNING,
               (struct message){.kind = MESSAGE_ENDED, .node_report = node_report});
    else if (member->connected && !member->ending.outcome)
        ask_for_offer(member, (struct message){MESSAGE_RESTART});
    else
        member->state = MEMBER_IDLE;
}

void member_report_unhealthy(struct member *member, const char *reason)
{
    note_unfitness(member, reason);
    tell(member, (struct message){.kind = MESSAGE_UNHEALTHY, .text = member->quarantine_reason});
}

bool member_send(struct member *member, struct message message)
{
    if (member->is_admitted)
        tell(member, message);
    return member->is_admitted;
}

bool member_share_signal(struct member *member, int signal, millis now)
{
    int which = signal == SIGUSR2;
    if (!is_news(&member->own_signal_at[which], &member->relayed_signal_at[which], now))
        return false;
    member_report(member, MESSAGE_SIGNAL, signal);
    return true;
}

void member_leave(struct member *member, struct decision decision, const char *text, millis now)
{
    if (member->state == MEMBER_FINISHED)
        return;
    resolve_to_end(member, decision, text,
                   member->connected ? now + member->setup.grace + FAREWELL_WAIT : now);
    bool is_replaced = member->setup.is_started_again && decision.outcome == OUTCOME_SIGNALLED;
    tell(member,
         (struct message){
             .kind = MESSAGE_LEAVING, .value = is_replaced, .text = text, .decision = decision});
    if (!member->in_generation && member->state == MEMBER_RUNNING)
        member->finish_at = now;
}

void member_note_saving(struct member *member, millis now)
{
    if (member->in_generation && !member->is_hurried)
        member->finish_at =
            clock_later(member->finish_at, now + member->setup.grace + FAREWELL_WAIT);
}

void member_force_leave(struct member *member, millis now)
{
    member->is_hurried = true;
    member->finish_at = clock_earlier(member->finish_at, now + HURRIED_WAIT);
    member_report(member, MESSAGE_SIGNAL, SIGKILL);
}

void member_quit(struct member *member, struct decision decision, const char *text, millis now)
{
    resolve_to_end(member, decision, text, now);
    member->in_generation = false;
    if (member->state == MEMBER_RUNNING && decision.status != STATUS_SIGNAL_BASE + SIGKILL)
        act(member, (struct message){.kind = MESSAGE_STOP, .value = SIGTERM});
}

millis member_kill_at(const struct member *member)
{
    return member->state == MEMBER_RUNNING && !member->killed
               ? before(member, member->workers_lease_end, KILL_MARGIN)
               : NEVER;
}

static bool is_searching(const struct member *member)
{
    return !member->is_admitted && !member->ending.outcome && member->node_timeout;
}

static void tell_of_search(struct member *member, millis now)
{
    const char *obstacle = *member->connect_error ? member->connect_error : "no answer";
    const char *place = member->setup.meets_at;
    char text[sizeof member->ending_text];
    member->notice_at = now + NOTICE_INTERVAL;
    if (now >= member->gives_up_at) {
        snprintf(text, sizeof text,
                 "timed out after %g s (--join-timeout): cannot reach the coordinator at %s: %s",
                 clock_seconds(member->setup.hello.join_timeout), place, obstacle);
        member_quit(member, (struct decision){OUTCOME_TIMED_OUT, STATUS_TIMED_OUT}, text, now);
        return;
    }
    bool fails_first = member->fails_at < member->gives_up_at;
    if (member->gives_up_at == NEVER)
        snprintf(text, sizeof text, "paused until %s answers, however long that takes: %s", place,
                 obstacle);
    else
        snprintf(text, sizeof text, "waiting %.0f s more for the coordinator at %s (%s): %s",
                 clock_seconds((fails_first ? member->fails_at : member->gives_up_at) - now), place,
                 fails_first ? "--node-timeout" : "--join-timeout", obstacle);
    act(member, (struct message){.kind = MESSAGE_NOTICE, .text = text});
}

static millis search_wakes_at(const struct member *member)
{
    return is_searching(member) ? clock_earlier(member->notice_at, member->gives_up_at) : NEVER;
}

static millis finish_at(const struct member *member)
{
    return member->state == MEMBER_RUNNING ? NEVER : member->finish_at;
}

static void finish_alone(struct member *member)
{
    struct message end = {
        .kind = MESSAGE_END, .text = member->ending_text, .decision = member->ending};
    if (member->ends_without_coordinator && end.decision.status == 0 && member->own_status) {
        end.decision = (struct decision){.outcome = OUTCOME_FAILED, .status = member->own_status};
        end.text = "job failed: the coordinator was lost after the trainers had finished, and a "
                   "server on this node failed or had to be killed; its last save may be missing";
    }
    finish(member, &end);
}

void member_tick(struct member *member, millis now)
{
    if (member->state == MEMBER_FINISHED)
        return;
    if (member->connected && now >= before(member, member->lease_end, STOP_MARGIN))
        lose_coordinator(member, true, now);
    if (member->connected && now >= member->ping_at) {
        member->ping_at = now + tenths(member, PING_INTERVAL);
        tell(member, (struct message){.kind = MESSAGE_PING, .sent_at = now});
    }
    if (now >= member_kill_at(member)) {
        member->killed = true;
        act(member, (struct message){.kind = MESSAGE_SIGNAL, .value = SIGKILL});
    }
    if (now >= member->fails_at)
        fail_with_coordinator(member, now);
    if (now >= search_wakes_at(member))
        tell_of_search(member, now);
    if (now >= finish_at(member))
        finish_alone(member);
}

millis member_wake_at(const struct member *member)
{
    if (member->state == MEMBER_FINISHED)
        return NEVER;
    millis at = clock_earlier(clock_earlier(member_kill_at(member), finish_at(member)),
                              clock_earlier(search_wakes_at(member), member->fails_at));
    if (member->connected)
        at = clock_earlier(clock_earlier(at, member->ping_at),
                           before(member, member->lease_end, STOP_MARGIN));
    return at;
}

millis member_fence_at(const struct member *member)
{
    return member->state == MEMBER_RUNNING ? before(member, member->workers_lease_end, FENCE_MARGIN)
                                           : NEVER;
}
