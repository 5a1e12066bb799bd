/* Deciding what follows a generation: another one, or the end of the job. */
#include "rendezvous/coordinator/state.h"

#include "job/root_cause.h"

#include <signal.h>
#include <stdlib.h>

enum {
    /* A dying node takes its workers and their peers with it, and their failures may be heard of
     * first. One that came this long before the node's last sign of life was none of those. */
    CLEARLY_EARLIER = 1000
};

void rule_end(struct coordinator *coordinator, struct decision decision, const char *text,
              millis now)
{
    coordinator->stage = STAGE_OVER;
    coordinator->notice_at = NEVER;
    coordinator->ending = (struct decision){decision.outcome, decision.status};
    decision.restarts = coordinator->count.restarts;
    notices_report(coordinator,
                   &(struct message){.kind = MESSAGE_END, .text = text, .decision = decision});
    for (int i = 0; i < coordinator->peer_count; i++)
        if (coordinator->peers[i]->standing != PEER_DISMISSED)
            peer_dismiss(coordinator, coordinator->peers[i], decision, text, now);
}

void rule_again(struct coordinator *coordinator, const char *text, const struct failure *failure,
                millis now)
{
    struct round *round = &coordinator->round;
    struct message again = {
        .kind = MESSAGE_RESTART,
        .text = text,
        .decision = {.restarts = coordinator->count.restarts, .failure = failure}};
    bool was_announced = coordinator->stage != STAGE_RECORDING;
    if (coordinator->stage == STAGE_RUNNING || !was_announced)
        coordinator->waiting_since = now;
    coordinator->stage = STAGE_GATHERING;
    notices_report(coordinator, &again);
    for (int rank = 0; rank < round->size; rank++) {
        struct peer *peer = round->seats[rank].peer;
        if (!peer)
            continue;
        round->seats[rank].peer = NULL;
        peer->seat = NULL;
        if (peer->farewell.outcome)
            peer_dismiss(coordinator, peer, peer->farewell, NULL, now);
        else if (was_announced)
            peer_send(coordinator, peer, &again);
    }
    for (int i = 0; i < coordinator->peer_count; i++)
        if (coordinator->peers[i]->quarantine_reason &&
            coordinator->peers[i]->standing == PEER_ADMITTED)
            fitness_set_aside(coordinator, coordinator->peers[i], now);
    notices_expect(coordinator, now);
    sweep_by(coordinator, now);
}

static bool is_trained(const struct round *round)
{
    return round->has_trainers && round->untrained == 0 && !round->lost_servers;
}

static struct restart_decision decide(struct coordinator *coordinator, int status, millis now)
{
    const struct round *round = &coordinator->round;
    struct failed_attempt attempt = {status, now - round->started_at, is_trained(round)};
    struct restart_decision decision =
        restart_decide(&coordinator->count, &coordinator->config.restarts, attempt);
    coordinator->not_before = now + decision.delay;
    return decision;
}

/* A lost node that is back on a new connection is no spare, nor is the host of a new coordinator.
 */
static bool is_replaced(const struct coordinator *coordinator)
{
    int spares = 0;
    for (int i = 0; i < coordinator->peer_count; i++) {
        const struct peer *peer = coordinator->peers[i];
        spares += peer->standing == PEER_ADMITTED && !peer->is_veteran &&
                  (!coordinator->round.recalled || peer->hello.last.generation >= 0);
    }
    return spares > 0 && coordinator->admitted >= coordinator->config.max_nodes;
}

static bool pays_for_losses(const struct coordinator *coordinator)
{
    return !is_elastic(coordinator) && !coordinator->config.replaceable &&
           !is_replaced(coordinator);
}

/* A coordinator that runs alone, and that all nodes gave up on, was the one that was lost. */
static bool was_cut_off_itself(const struct coordinator *coordinator, const struct change *loss)
{
    bool all = !coordinator->setup.hosted && loss->status == STATUS_TIMED_OUT;
    for (int rank = 0; all && rank < coordinator->round.size; rank++)
        all = coordinator->round.seats[rank].peer == NULL;
    return all;
}

/* What is left of an earlier job must not take a new one at the same address down with it. */
static bool make_way_for_new_job(struct coordinator *coordinator, struct decision decision,
                                 const char *text, millis now)
{
    int newcomers = 0;
    for (int i = 0; coordinator->round.recalled && i < coordinator->peer_count; i++)
        newcomers += coordinator->peers[i]->standing == PEER_ADMITTED &&
                     coordinator->peers[i]->hello.last.generation < 0;
    /* A host cannot be sent away. */
    if (newcomers == 0 ||
        (coordinator->setup.hosted && coordinator->peers[0]->hello.last.generation >= 0))
        return false;
    for (int i = 0; i < coordinator->peer_count; i++)
        if (coordinator->peers[i]->standing == PEER_ADMITTED &&
            coordinator->peers[i]->hello.last.generation >= 0)
            peer_dismiss(coordinator, coordinator->peers[i], decision, text, now);
    coordinator->has_run = false;
    coordinator->count = (struct restart_count){0};
    resume_info_clear(&coordinator->resume);
    return true;
}

void rule_on_loss(struct coordinator *coordinator, const struct change *loss, millis now)
{
    const struct job_config *terms = &coordinator->config;
    struct arena *arena = &coordinator->scratch;
    if (!pays_for_losses(coordinator) || was_cut_off_itself(coordinator, loss)) {
        rule_again(coordinator, NULL, NULL, now);
        return;
    }
    struct restart_decision decision = decide(coordinator, loss->status, now);
    if (decision.outcome) {
        struct decision failed = {decision.outcome, decision.status};
        const char *text = arena_printf(arena, "job failed: %s", loss->text);
        if (!make_way_for_new_job(coordinator, failed, text, now))
            rule_end(coordinator, failed, text, now);
        return;
    }
    rule_again(coordinator, NULL, NULL, now);
    notices_tell_all(
        coordinator,
        arena_printf(arena, "attempt failed: %s; restart %d of %d follows once all nodes are there",
                     loss->text, coordinator->count.restarts, terms->restarts.max_restarts));
}

static int best_claimant(const struct round *round)
{
    return root_cause_choose_node(round->failures, round->size);
}

static struct failure_next next_step(const struct coordinator *coordinator, int restarts,
                                     struct restart_decision decision)
{
    return (struct failure_next){.action = decision.outcome,
                                 .restarts = restarts,
                                 .max_restarts = coordinator->config.restarts.max_restarts,
                                 .delay = clock_seconds(decision.delay),
                                 .asked_for = decision.is_rerun};
}

/* With a server dead there can be no last save, and the job goes back to the one before. With all
 * alive, to go on without it would drop updates for no reason that the user has accepted. */
static const char *find_failed_save(const struct round *round)
{
    const char *text = NULL;
    for (int rank = 0; rank < round->size; rank++) {
        const struct node_report *node_report = &round->testimonies[rank];
        if (!node_report->servers_lived)
            return NULL;
        if (node_report->needs_lost_save)
            text = node_report->lost_save;
    }
    return text;
}

static void rule_on_failure(struct coordinator *coordinator, millis now)
{
    const struct round *round = &coordinator->round;
    struct root_cause root =
        root_cause_merge(&coordinator->scratch, round->failures, round->size, round->hang);
    struct failure failure = root.failure;
    for (int rank = 0; rank < round->size; rank++)
        if (round->testimonies[rank].server_restarts <= MAX_RESTARTS - coordinator->count.restarts)
            coordinator->count.restarts += round->testimonies[rank].server_restarts;
    int restarts = coordinator->count.restarts;
    struct restart_decision decision = decide(coordinator, failure.status, now);
    const char *failed_save = find_failed_save(round);
    if (failed_save && !decision.outcome) {
        coordinator->count.restarts = restarts;
        decision = (struct restart_decision){.outcome = OUTCOME_FAILED, .status = STATUS_INTERNAL};
    }
    failure.next = next_step(coordinator, restarts, decision);
    if (decision.outcome) {
        rule_end(coordinator,
                 (struct decision){decision.outcome, round->hang ? failure.status : decision.status,
                                   .failure = &failure},
                 failed_save, now);
        return;
    }
    if (!decision.is_rerun)
        fitness_blame(coordinator, root.blamed_node);
    rule_again(coordinator, NULL, &failure, now);
}

/* Neither a success nor a clean stop is reported without the servers' last save. */
static void end_after_last_save(struct coordinator *coordinator, struct decision decision,
                                const char *text, millis now)
{
    const struct round *round = &coordinator->round;
    for (int rank = 0; rank < round->size && decision_implies_save(&decision); rank++) {
        if (round->testimonies[rank].lost_save) {
            decision = (struct decision){.outcome = OUTCOME_FAILED, .status = STATUS_INTERNAL};
            text = round->testimonies[rank].lost_save;
        }
    }
    rule_end(coordinator, decision, text, now);
}

/* A failure that came before the reason to end is still worth a report. But a scheduler's signal
 * may have reached a worker before it reached the launcher. */
static void carry_out_ending(struct coordinator *coordinator, int best, millis now)
{
    struct decision decision = coordinator->ending;
    struct failure failure;
    if (best >= 0 && decision.outcome != OUTCOME_START_FAILED &&
        coordinator->round.failures[best].failure.status != decision.status &&
        coordinator->round.troubles_before_stop > 0) {
        failure = root_cause_merge(&coordinator->scratch, coordinator->round.failures,
                                   coordinator->round.size, NULL)
                      .failure;
        failure.next = next_step(coordinator, coordinator->count.restarts,
                                 (struct restart_decision){.outcome = decision.outcome});
        decision.failure = &failure;
    }
    end_after_last_save(coordinator, decision, coordinator->ending_text, now);
}

/* Whether a change in the membership, and no worker, is why the generation has ended. */
static bool ended_for_change(const struct round *round)
{
    return round->change.kind != CHANGE_NONE && !is_trained(round) && !round->hang &&
           (round->trouble != FAILURE_OWN ||
            round->trouble_at + CLEARLY_EARLIER > round->change.at || best_claimant(round) < 0);
}

/* A node needs etcd to find its way back, so an outage at about the time of its loss excuses it. */
static bool is_excused(const struct coordinator *coordinator, const struct seat *seat)
{
    return seat->due_back && coordinator->short_lease_at &&
           coordinator->short_lease_at > seat->loss.at - coordinator->config.node_timeout / 2;
}

const struct seat *first_lost_seat(const struct coordinator *coordinator)
{
    const struct seat *first = NULL;
    for (int rank = 0; rank < coordinator->round.size; rank++) {
        const struct seat *seat = &coordinator->round.seats[rank];
        if (seat->loss.kind && !is_excused(coordinator, seat) &&
            (!first || seat->due_back < first->due_back))
            first = seat;
    }
    return first;
}

millis decision_due_at(const struct coordinator *coordinator)
{
    const struct round *round = &coordinator->round;
    if (coordinator->stage != STAGE_RUNNING || round->awaited > 0)
        return NEVER;
    const struct seat *lost = first_lost_seat(coordinator);
    if (lost && !coordinator->ending.outcome && ended_for_change(round) &&
        pays_for_losses(coordinator))
        return lost->due_back;
    /* A shutdown signals every process, and the worker may be quicker than its launcher. */
    bool can_lose_nodes = is_elastic(coordinator) || coordinator->config.replaceable;
    int best = can_lose_nodes && !round->change.kind ? best_claimant(round) : -1;
    bool may_be_leaving =
        best >= 0 && round->failures[best].failure.status == STATUS_SIGNAL_BASE + SIGTERM;
    return may_be_leaving ? round->trouble_at + CLEARLY_EARLIER : 0;
}

void rule_on_generation(struct coordinator *coordinator, millis now)
{
    const struct round *round = &coordinator->round;
    int best = best_claimant(round);
    bool changed = ended_for_change(round);
    const struct seat *lost = first_lost_seat(coordinator);
    const char *failed_save = find_failed_save(round);
    if (coordinator->ending.outcome)
        carry_out_ending(coordinator, best, now);
    else if (changed && failed_save)
        rule_end(coordinator,
                 (struct decision){.outcome = OUTCOME_FAILED, .status = STATUS_INTERNAL},
                 failed_save, now);
    else if (round->hang)
        rule_on_failure(coordinator, now);
    else if (changed && lost)
        rule_on_loss(coordinator, &lost->loss, now);
    else if (changed)
        rule_again(coordinator, NULL, NULL, now);
    else if (best >= 0)
        rule_on_failure(coordinator, now);
    else
        end_after_last_save(coordinator, (struct decision){OUTCOME_SUCCEEDED}, NULL, now);
}
