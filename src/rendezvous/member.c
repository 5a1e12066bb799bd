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
    /* How long a node that leaves waits for END, which gives all nodes the same status. */
    LEAVE_TIMEOUT = 10000, /* beyond the workers' grace period */
    FORCED_LEAVE_TIMEOUT = 1000,
};

static millis tenths(const struct member *member, int count)
{
    return member->node_timeout * count / 10;
}

static millis before(const struct member *member, millis lease_end, int margin)
{
    return lease_end == NEVER ? NEVER : lease_end - tenths(member, margin);
}

static void send_message(struct member *member, struct message message)
{
    message.generation = member->last.generation;
    if (member->is_connected)
        member->setup.effects->send(member->setup.context, &message);
}

static void act(struct member *member, struct message message)
{
    member->setup.effects->on_action(member->setup.context, &message);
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

static void reserve_ports(struct member *member, struct message restart)
{
    member->state = MEMBER_RESERVING;
    member->in_generation = false;
    act(member, restart);
}

/* Restarts */

static void learn_recent_restarts(struct member *member, const struct message *message, millis now)
{
    member->recent.count = member->recent_server_restarts.count = member->server_restarts = 0;
    recent_restarts_import(&member->recent, &message->recent, now);
}

static int job_restarts_used(const struct member *member, millis now)
{
    return member->restart_window ? recent_restarts_count(&member->recent, now)
                                  : member->last.restarts;
}

int member_restarts_used(const struct member *member, millis now)
{
    return job_restarts_used(member, now) +
           (member->restart_window ? recent_restarts_count(&member->recent_server_restarts, now)
                                   : member->server_restarts);
}

void member_count_server_restart(struct member *member, millis now)
{
    member->server_restarts++;
    recent_restarts_add(&member->recent_server_restarts,
                        (struct restart_group){1, now + member->restart_window}, now);
}

/* Ending */

static void finish(struct member *member, struct message end)
{
    member->state = MEMBER_FINISHED;
    member->is_connected = member->is_admitted = false;
    member->setup.effects->disconnect(member->setup.context);
    /* To a scheduler that starts the node again, any other status would fail the whole job. */
    bool is_respawned = member->setup.is_respawned && end.decision.outcome == OUTCOME_SIGNALLED;
    if (*member->lost_save && decision_implies_save(&end.decision) && !is_respawned) {
        end.decision = (struct decision){OUTCOME_FAILED, STATUS_INTERNAL};
        end.text = member->lost_save;
    }
    act(member, end);
}

static void finish_without_coordinator(struct member *member)
{
    struct message end = {
        .kind = MESSAGE_END, .text = member->ending_text, .decision = member->ending};
    if (member->can_end_alone && end.decision.status == 0 && member->own_status) {
        end.decision = (struct decision){OUTCOME_FAILED, member->own_status};
        end.text = "job failed: the coordinator was lost after the trainers had finished, and a "
                   "server on this node failed or had to be killed; its last save may be missing";
    }
    finish(member, end);
}

/* The node finishes by `at`, or when its workers are gone after that. The first reason stands. */
static void set_ending(struct member *member, struct decision decision, const char *text, millis at)
{
    if (!member->ending.outcome) {
        member->ending = (struct decision){decision.outcome, decision.status};
        snprintf(member->ending_text, sizeof member->ending_text, "%s", text ? text : "");
    }
    member->finish_at = clock_earlier(member->finish_at, at);
}

void member_leave(struct member *member, struct decision decision, const char *text, millis now)
{
    if (member->state == MEMBER_FINISHED)
        return;
    set_ending(member, decision, text,
               member->is_connected ? now + member->setup.grace + LEAVE_TIMEOUT : now);
    bool is_respawned = member->setup.is_respawned && decision.outcome == OUTCOME_SIGNALLED;
    send_message(member, (struct message){.kind = MESSAGE_LEAVING,
                                          .value = is_respawned,
                                          .text = text,
                                          .decision = decision});
    if (!member->in_generation && member->state == MEMBER_RUNNING)
        member->finish_at = now;
}

void member_note_saving(struct member *member, millis now)
{
    if (member->in_generation && !member->is_forced)
        member->finish_at =
            clock_later(member->finish_at, now + member->setup.grace + LEAVE_TIMEOUT);
}

void member_force_leave(struct member *member, millis now)
{
    member->is_forced = true;
    member->finish_at = clock_earlier(member->finish_at, now + FORCED_LEAVE_TIMEOUT);
    member_report(member, MESSAGE_SIGNAL, SIGKILL);
}

void member_quit(struct member *member, struct decision decision, const char *text, millis now)
{
    set_ending(member, decision, text, now);
    member->in_generation = false;
    if (member->state == MEMBER_RUNNING && decision.status != STATUS_SIGNAL_BASE + SIGKILL)
        act(member, (struct message){.kind = MESSAGE_STOP, .value = SIGTERM});
}

/* Finding the coordinator, and losing it */

void member_connected(struct member *member, const char *address, millis now)
{
    struct message message = {.kind = MESSAGE_HELLO, .sent_at = now, .hello = member->setup.hello};
    message.hello.last = member->last;
    message.hello.recent = recent_restarts_export(&member->recent, now);
    message.hello.is_reconnect = member->has_connected;
    if (!message.hello.address_is_given)
        message.hello.address = address;
    member->is_connected = member->has_connected = true;
    member->lease_end = member->node_timeout ? now + member->node_timeout : NEVER;
    member->ping_at = member->node_timeout ? now + tenths(member, PING_INTERVAL) : NEVER;
    send_message(member, message);
    if (member->state == MEMBER_IDLE && !member->ending.outcome)
        reserve_ports(member, (struct message){.kind = MESSAGE_RESTART});
}

static const char *describe_loss(const struct member *member, bool silent)
{
    if (member->has_short_lease)
        return "it cannot renew its lease in etcd";
    return silent ? "it stopped answering (--node-timeout)" : "the connection closed";
}

static void fail_for_lost_host(struct member *member, millis now)
{
    bool silent = member->lost_to_silence;
    char text[sizeof member->ending_text];
    snprintf(text, sizeof text, "job failed: node %d was lost, with the coordinator at %s: %s",
             member->last.host_rank, member->setup.endpoint, describe_loss(member, silent));
    member->fails_at = NEVER;
    set_ending(member,
               (struct decision){OUTCOME_FAILED, silent ? STATUS_TIMED_OUT : STATUS_INTERNAL}, text,
               now);
}

/* For when etcd has answered. It may name a lost coordinator for another node time-out. */
static void limit_search(struct member *member, millis now)
{
    if (member->gives_up_at == NEVER)
        member->gives_up_at = now + member->node_timeout + member->setup.hello.join_timeout;
}

void member_connect_failed(struct member *member, enum connect_failure failure, const char *text,
                           millis now)
{
    snprintf(member->connect_error, sizeof member->connect_error, "%s", text);
    if (failure == CONNECT_REFUSED && member->fails_at != NEVER)
        fail_for_lost_host(member, now);
    if (failure != CONNECT_NO_ETCD) {
        limit_search(member, now);
    } else if (member->has_connected) { /* or else etcd's address may simply be wrong */
        member->gives_up_at = NEVER;
        member->last.etcd_failed = true;
    }
}

/* Whether losing the coordinator means that a node is lost which the job cannot do without. */
static bool loss_fails_job(const struct member *member, bool silent, millis now)
{
    const struct job_config *config = &member->setup.hello.config;
    /* The job can do without an idle node, so silence may only mean that this one is cut off. */
    bool is_idle = member->last.node_rank < 0 ||
                   (member->state == MEMBER_ENDED && member->local_trainers_done);
    bool is_sure = is_idle ? member->is_admitted && !silent : member->in_generation;
    return is_sure && member->last.host_rank >= 0 && !member->setup.can_elect &&
           config->min_nodes == config->max_nodes && !member->replaceable &&
           job_restarts_used(member, now) >= member->max_restarts;
}

static void begin_search(struct member *member, millis now)
{
    const struct hello *hello = &member->setup.hello;
    member->notice_at = now + FIRST_NOTICE_AFTER;
    bool job_has_begun = member->last.generation >= 0;
    member->is_rejoining = job_has_begun && !member->setup.can_elect && hello->rejoin_timeout &&
                           hello->rejoin_timeout < hello->join_timeout;
    if (member->setup.can_elect)
        member->gives_up_at = NEVER;
    else
        member->gives_up_at =
            now + (member->is_rejoining ? hello->rejoin_timeout : hello->join_timeout);
}

static void lose_coordinator(struct member *member, bool silent, millis now)
{
    bool is_running = member->state == MEMBER_RUNNING;
    bool was_admitted = member->is_admitted;
    const char *how = describe_loss(member, silent);
    if (member->can_end_alone) {
        set_ending(member, (struct decision){OUTCOME_SUCCEEDED}, NULL, now);
    } else if (loss_fails_job(member, silent, now)) {
        /* Perhaps only the connection broke. The coordinator waits as long for this node. */
        member->fails_at = silent ? member->lease_end : now + member->node_timeout;
        member->lost_to_silence = silent;
    }
    if (now >= member->fails_at)
        fail_for_lost_host(member, now);
    member->last.etcd_failed |= member->has_short_lease;
    member->has_short_lease = false;
    member->finish_at = member->ending.outcome ? now : NEVER;
    member->is_connected = member->is_admitted = member->in_generation = false;
    member->state = is_running ? MEMBER_RUNNING : MEMBER_IDLE;
    snprintf(member->connect_error, sizeof member->connect_error, "%s", how);
    member->setup.effects->disconnect(member->setup.context);
    if (!was_admitted) {
        limit_search(member, now);
        return;
    }
    begin_search(member, now);
    char text[sizeof member->ending_text];
    snprintf(text, sizeof text, "lost the coordinator at %s: %s%s", member->setup.endpoint, how,
             is_running ? "; stopping the workers" : "");
    enum stop_cause cause = member->last.host_rank >= 0 ? STOP_AFTER_CRASH : STOP_ORDINARY;
    act(member, (struct message){
                    .kind = MESSAGE_STOP, .value = SIGTERM, .text = text, .stop_cause = cause});
}

void member_disconnected(struct member *member, millis now)
{
    if (member->is_connected)
        lose_coordinator(member, false, now);
}

static void give_up_search(struct member *member, const char *reason, millis now)
{
    const struct member_setup *setup = &member->setup;
    char text[sizeof member->ending_text];
    if (member->is_rejoining) {
        snprintf(text, sizeof text,
                 "job failed: the coordinator at %s was lost, and has not come back in %g s "
                 "(--rejoin-timeout): %s",
                 setup->endpoint, clock_seconds(setup->hello.rejoin_timeout), reason);
        member_quit(member, (struct decision){OUTCOME_FAILED, STATUS_INTERNAL}, text, now);
    } else {
        snprintf(text, sizeof text,
                 "timed out after %g s (--join-timeout): cannot reach the coordinator at %s: %s",
                 clock_seconds(setup->hello.join_timeout), setup->endpoint, reason);
        member_quit(member, (struct decision){OUTCOME_TIMED_OUT, STATUS_TIMED_OUT}, text, now);
    }
}

static void review_search(struct member *member, millis now)
{
    const char *reason = *member->connect_error ? member->connect_error : "no answer";
    const char *endpoint = member->setup.endpoint;
    member->notice_at = now + NOTICE_INTERVAL;
    if (now >= member->gives_up_at) {
        give_up_search(member, reason, now);
        return;
    }
    const char *option = member->is_rejoining ? "--rejoin-timeout" : "--join-timeout";
    if (member->fails_at < member->gives_up_at)
        option = "--node-timeout";
    char text[sizeof member->ending_text];
    if (member->gives_up_at == NEVER)
        snprintf(text, sizeof text, "paused until %s answers, however long that takes: %s",
                 endpoint, reason);
    else
        snprintf(text, sizeof text, "waiting %.0f s more for the coordinator at %s (%s): %s",
                 clock_seconds(clock_earlier(member->fails_at, member->gives_up_at) - now),
                 endpoint, option, reason);
    act(member, (struct message){.kind = MESSAGE_NOTICE, .text = text});
}

/* Messages from the coordinator */

static void on_lease(struct member *member, const struct message *message, millis now)
{
    member->is_admitted = true;
    member->fails_at = NEVER;
    member->has_short_lease = lease_is_short(&message->lease);
    member->replaceable = message->lease.replaceable;
    member->max_restarts = message->lease.max_restarts;
    member->restart_window = message->lease.restart_window;
    member->node_timeout = message->lease.node_timeout;
    if (!member->node_timeout)
        return;
    member->lease_end = clock_earlier(message->sent_at, now) + message->lease.length;
    member->ping_at = clock_earlier(member->ping_at, now + tenths(member, PING_INTERVAL));
    if (member->in_generation)
        member->workers_lease_end = member->lease_end;
}

static void on_plan(struct member *member, const struct message *plan, millis now)
{
    const struct placement *placement = &plan->placement;
    if (member->state != MEMBER_READY || !member->is_admitted)
        return;
    member->last = (struct last_generation){.generation = placement->generation,
                                            .restarts = placement->restarts,
                                            .nodes = placement->nodes,
                                            .node_rank = placement->node_rank,
                                            .host_rank = plan->host_rank,
                                            .node_timeout = member->node_timeout};
    learn_recent_restarts(member, plan, now);
    member->state = MEMBER_CHECKING;
    member->is_spare = false;
    *member->lost_save = '\0';
    act(member, *plan);
}

static void on_start(struct member *member, const struct message *start)
{
    if (member->state != MEMBER_RELEASED)
        return;
    member->in_generation = true;
    if (member->ending.outcome) { /* it crossed our LEAVING */
        member->state = MEMBER_ENDED;
        send_message(member, (struct message){.kind = MESSAGE_ENDED});
        return;
    }
    member->state = MEMBER_RUNNING;
    member->last.running = true;
    member->killed = member->local_trainers_done = member->training_is_done = false;
    member->workers_lease_end = member->lease_end;
    act(member, *start);
}

static void on_spare(struct member *member, const struct message *message, millis now)
{
    member->is_spare = true;
    member->own_status = 0;
    *member->lost_save = '\0';
    /* A node that is back from the same generation keeps its rank in it. */
    if (message->last.generation > member->last.generation && member->state != MEMBER_RUNNING) {
        member->last = message->last;
        learn_recent_restarts(member, message, now);
        act(member, (struct message){
                        .kind = MESSAGE_SPARE, .value = message->value, .resume = message->resume});
    }
    if (*message->text)
        act(member, (struct message){.kind = MESSAGE_NOTICE, .text = message->text});
}

static void set_quarantine_reason(struct member *member, const char *reason)
{
    if (!*member->quarantine_reason)
        snprintf(member->quarantine_reason, sizeof member->quarantine_reason, "%s", reason);
}

static void on_restart(struct member *member, const struct message *restart, millis now)
{
    if (member->state == MEMBER_RUNNING)
        return;
    member->last.restarts = restart->decision.restarts;
    learn_recent_restarts(member, restart, now);
    member->last.running = false;
    if (member->ending.outcome)
        member->state = MEMBER_IDLE;
    else
        reserve_ports(member, *restart);
}

static void on_end(struct member *member, struct message end, millis now)
{
    if (member->state == MEMBER_RUNNING) {
        member_quit(member, end.decision, end.text, now);
        return;
    }
    bool has_failed_since =
        member->ending.outcome == OUTCOME_SIGNALLED && end.decision.outcome == OUTCOME_FAILED;
    /* The job may have succeeded meanwhile, but a scheduler must see that this node was stopped. */
    if (member->ending.outcome && end.decision.status == 0)
        end.decision = member->ending;
    if (*member->ending_text && !has_failed_since)
        end.text = member->ending_text;
    finish(member, end);
}

/* A signal may reach this node both directly and through the coordinator. Returns false if it has
 * just come the other way. */
static bool is_new_signal(millis *this_way, millis *other_way, millis now)
{
    if (*other_way && now - *other_way < SIGNAL_ECHO_TIME) {
        *other_way = 0;
        return false;
    }
    *this_way = now;
    return true;
}

static void receive_in_generation(struct member *member, const struct message *message, millis now)
{
    int signal = message->value;
    if (message->kind == MESSAGE_SIGNAL && signal != SIGKILL) {
        int which = signal == SIGUSR2;
        if (signal != SIGUSR1 && signal != SIGUSR2)
            return;
        if (!is_new_signal(&member->relayed_signal_at[which], &member->own_signal_at[which], now))
            return;
    }
    /* So that the job ends as it was told to, even if the coordinator is killed first. */
    if (message->kind == MESSAGE_STOP && message->decision.outcome)
        set_ending(member, message->decision, message->text, NEVER);
    act(member, *message);
}

static void dispatch(struct member *member, const struct message *message, millis now)
{
    if (message->kind == MESSAGE_PROGRESS) { /* which spares get too */
        member->training_is_done = true;
        member->can_end_alone |= !message->needs_coordinator;
    }
    switch (message->kind) {
    case MESSAGE_LEASE:
        on_lease(member, message, now);
        break;
    case MESSAGE_PING_REQUEST:
        send_message(member, (struct message){.kind = MESSAGE_PING, .sent_at = now});
        break;
    case MESSAGE_SPARE:
        on_spare(member, message, now);
        break;
    case MESSAGE_PLAN:
        on_plan(member, message, now);
        break;
    case MESSAGE_RELEASE:
        if (member->state == MEMBER_CHECKED) {
            member->state = MEMBER_RELEASING;
            act(member, *message);
        }
        break;
    case MESSAGE_START:
        on_start(member, message);
        break;
    case MESSAGE_RESTART:
        on_restart(member, message, now);
        break;
    case MESSAGE_END:
        on_end(member, *message, now);
        break;
    case MESSAGE_QUARANTINE:
        set_quarantine_reason(member, message->text);
        member->is_spare = false;
        act(member, *message);
        break;
    case MESSAGE_FAILURE:
    case MESSAGE_PROGRESS:
    case MESSAGE_SIGNAL:
    case MESSAGE_STOP:
    case MESSAGE_TABLE_EVENT:
    case MESSAGE_STATE:
        if (member->in_generation)
            receive_in_generation(member, message, now);
        break;
    case MESSAGE_NOTICE:
    case MESSAGE_MODULES:
    case MESSAGE_EVENT:
    case MESSAGE_DECISION:
    case MESSAGE_QUERY:
    case MESSAGE_QUERY_REPLY:
    case MESSAGE_DONE:
        act(member, *message);
        break;
    default:
        break;
    }
}

/* When the coordinator counts as lost, unless a new lease comes. */
static millis silent_at(const struct member *member)
{
    return member->is_connected ? before(member, member->lease_end, STOP_MARGIN) : NEVER;
}

void member_receive(struct member *member, const struct message *message, millis now)
{
    /* After a long stall, what was waiting to be read is out of date, unless it is the end. */
    if (now >= silent_at(member) && message->kind != MESSAGE_END)
        lose_coordinator(member, true, now);
    else if (member->is_connected)
        dispatch(member, message, now);
}

/* Calls from the node */

/* Goes to the next state, unless the member has left `state` while the node was at work. */
static void complete(struct member *member, enum member_state state, struct message message)
{
    if (member->state != state)
        return;
    member->state++;
    send_message(member, message);
}

void member_ready(struct member *member, struct reserved_ports ports, struct resume_info resume)
{
    complete(member, MEMBER_RESERVING,
             (struct message){.kind = MESSAGE_READY,
                              .value = member->holds_state,
                              .text = member->quarantine_reason,
                              .ports = ports,
                              .resume = resume});
}

void member_checked(struct member *member, const char *blocked, const char *reason)
{
    complete(member, MEMBER_CHECKING,
             (struct message){.kind = MESSAGE_CHECKED, .blocked = blocked, .text = reason});
}

void member_released(struct member *member)
{
    complete(member, MEMBER_RELEASING, (struct message){.kind = MESSAGE_RELEASED});
}

void member_report(struct member *member, enum message_kind kind, int value)
{
    member->local_trainers_done |= kind == MESSAGE_PROGRESS && value == COMPLETION_TRAINED;
    if (member->in_generation)
        send_message(member, (struct message){.kind = kind, .value = value});
}

void member_ended(struct member *member, struct node_report node_report)
{
    bool killed_servers = member->killed && member->setup.hello.counts.of[ROLE_SERVER] > 0;
    member->own_status = node_report.failure ? node_report.failure->failure.status : 0;
    member->holds_state = node_report.holds_state;
    if (killed_servers && !member->own_status)
        member->own_status = STATUS_INTERNAL;
    snprintf(member->lost_save, sizeof member->lost_save, "%s",
             node_report.lost_save ? node_report.lost_save : "");
    if (member->in_generation)
        complete(member, MEMBER_RUNNING,
                 (struct message){.kind = MESSAGE_ENDED, .node_report = node_report});
    else if (member->is_connected && !member->ending.outcome)
        reserve_ports(member, (struct message){.kind = MESSAGE_RESTART});
    else
        member->state = MEMBER_IDLE;
}

void member_report_unhealthy(struct member *member, const char *reason)
{
    set_quarantine_reason(member, reason);
    send_message(member,
                 (struct message){.kind = MESSAGE_UNHEALTHY, .text = member->quarantine_reason});
}

bool member_send(struct member *member, struct message message)
{
    if (member->is_admitted)
        send_message(member, message);
    return member->is_admitted;
}

bool member_share_signal(struct member *member, int signal, millis now)
{
    int which = signal == SIGUSR2;
    if (!is_new_signal(&member->own_signal_at[which], &member->relayed_signal_at[which], now))
        return false;
    member_report(member, MESSAGE_SIGNAL, signal);
    return true;
}

/* Time */

millis member_kill_at(const struct member *member)
{
    if (member->state != MEMBER_RUNNING || member->killed)
        return NEVER;
    return before(member, member->workers_lease_end, KILL_MARGIN);
}

millis member_fence_at(const struct member *member)
{
    if (member->state != MEMBER_RUNNING)
        return NEVER;
    return before(member, member->workers_lease_end, FENCE_MARGIN);
}

static millis search_due_at(const struct member *member)
{
    bool is_searching = !member->is_admitted && !member->ending.outcome && member->node_timeout;
    return is_searching ? clock_earlier(member->notice_at, member->gives_up_at) : NEVER;
}

static millis finish_due_at(const struct member *member)
{
    return member->state == MEMBER_RUNNING ? NEVER : member->finish_at;
}

void member_tick(struct member *member, millis now)
{
    if (member->state == MEMBER_FINISHED)
        return;
    if (now >= silent_at(member))
        lose_coordinator(member, true, now);
    if (member->is_connected && now >= member->ping_at) {
        member->ping_at = now + tenths(member, PING_INTERVAL);
        send_message(member, (struct message){.kind = MESSAGE_PING, .sent_at = now});
    }
    if (now >= member_kill_at(member)) {
        member->killed = true;
        act(member, (struct message){.kind = MESSAGE_SIGNAL, .value = SIGKILL});
    }
    if (now >= member->fails_at)
        fail_for_lost_host(member, now);
    if (now >= search_due_at(member))
        review_search(member, now);
    if (now >= finish_due_at(member))
        finish_without_coordinator(member);
}

millis member_wake_at(const struct member *member)
{
    if (member->state == MEMBER_FINISHED)
        return NEVER;
    millis at = clock_earlier(silent_at(member), member->is_connected ? member->ping_at : NEVER);
    at = clock_earlier(at, clock_earlier(member_kill_at(member), member->fails_at));
    return clock_earlier(at, clock_earlier(search_due_at(member), finish_due_at(member)));
}
