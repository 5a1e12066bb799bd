/* What happens to a generation while it runs: failures, signals, and nodes that come and go. */
#include "rendezvous/coordinator/state.h"

#include "base/signals.h"
#include "base/text.h"
#include "job/query.h"

#include <signal.h>
#include <stdlib.h>

static void stop_others(struct coordinator *coordinator, const struct seat *sender, int signal,
                        enum stop_cause cause, const char *text)
{
    struct message stop = {.kind = MESSAGE_STOP,
                           .value = signal,
                           .text = text,
                           .stop_cause = cause,
                           .decision = coordinator->ending};
    coordinator->round.stop_signal = signal;
    send_to_seats(coordinator, sender, &stop);
    notices_report(coordinator, &stop);
}

/* A loss explains more than a departure does, and that more than growth. */
static void note_change(struct coordinator *coordinator, const struct seat *seat,
                        struct change change)
{
    struct round *round = &coordinator->round;
    change.at = round->change.kind ? clock_earlier(change.at, round->change.at) : change.at;
    round->change.at = change.at;
    if (change.kind <= round->change.kind)
        return;
    round->change = change;
    round->change.text = arena_strdup(&round->arena, change.text);
    if (!round->stop_signal)
        stop_others(coordinator, seat, SIGTERM,
                    change.kind == CHANGE_LOSS      ? STOP_AFTER_CRASH
                    : change.kind == CHANGE_REQUEST ? STOP_ON_REQUEST
                                                    : STOP_ORDINARY,
                    arena_printf(&coordinator->scratch, "%s; stopping the workers", change.text));
}

void running_make_way(struct coordinator *coordinator, millis now)
{
    int room = coordinator->config.max_nodes - coordinator->round.size;
    int count = coordinator->ready < room ? coordinator->ready : room;
    note_change(coordinator, NULL,
                (struct change){CHANGE_GROWTH, now,
                                .text = arena_printf(&coordinator->scratch, "%d more node%s joined",
                                                     count, plural(count))});
}

void running_lose_unfit(struct coordinator *coordinator, const struct peer *peer, millis now)
{
    struct seat *seat = peer->seat;
    seat->loss = (struct change){CHANGE_LOSS, now, STATUS_INTERNAL,
                                 arena_printf(&coordinator->round.arena, "%s cannot go on: %s",
                                              seat->name, peer->quarantine_reason)};
    note_change(coordinator, NULL, seat->loss);
}

/* Any other trouble explains a standstill better. */
static void take_hang(struct coordinator *coordinator, const struct failure *hang)
{
    struct round *round = &coordinator->round;
    if (round->stop_signal || round->trouble || (round->has_trainers && round->untrained == 0))
        return;
    round->hang = failure_copy(&round->arena, hang);
    stop_others(coordinator, NULL, SIGTERM, STOP_AFTER_HANG, NULL);
}

static void take_trouble(struct coordinator *coordinator, struct seat *seat,
                         const struct message *message, millis now)
{
    struct round *round = &coordinator->round;
    if (message->value <= (int)seat->trouble || message->value > FAILURE_OWN)
        return;
    seat->trouble = (enum failure_kind)message->value;
    seat->trouble_order = ++round->troubles;
    round->troubles_before_stop += !round->stop_signal;
    if (seat->trouble <= round->trouble)
        return;
    round->trouble = seat->trouble;
    round->trouble_at = now;
    send_to_seats(coordinator, seat, message);
}

static void take_progress(struct coordinator *coordinator, struct seat *seat,
                          const struct message *message)
{
    struct round *round = &coordinator->round;
    round->finishing = true;
    if (message->value != COMPLETION_TRAINED || seat->trained || seat->trainers == 0)
        return;
    seat->trained = true;
    round->untrained--;
    struct message trained = *message;
    trained.needs_coordinator = coordinator->setup.hosted && round->totals.of[ROLE_SERVER] > 0;
    for (int i = 0; round->untrained == 0 && i < coordinator->peer_count; i++)
        if (coordinator->peers[i]->standing == PEER_ADMITTED)
            peer_send(coordinator, coordinator->peers[i], &trained);
}

static void take_signal(struct coordinator *coordinator, const struct seat *seat,
                        const struct message *message, millis now)
{
    millis *relayed_at = &coordinator->relayed_at[message->value == SIGUSR2];
    if (message->value == SIGKILL && coordinator->ending.outcome) {
        send_to_seats(coordinator, seat, message);
    } else if ((message->value == SIGUSR1 || message->value == SIGUSR2) &&
               (seat == coordinator->round.signalled_by || now - *relayed_at >= SIGNAL_ECHO_TIME)) {
        *relayed_at = now;
        coordinator->round.signalled_by = seat;
        send_to_seats(coordinator, seat, message);
    }
}

static void take_testimony(struct coordinator *coordinator, struct seat *seat,
                           const struct node_report *node_report, millis now)
{
    struct round *round = &coordinator->round;
    struct peer *peer = seat->peer;
    if (!seat_answer(coordinator, seat))
        return;
    struct node_report *kept = &round->testimonies[seat_rank(coordinator, seat)];
    *kept = *node_report;
    if (node_report->failure) {
        struct node_failure *failure = &round->failures[seat_rank(coordinator, seat)];
        *failure = node_failure_copy(&round->arena, node_report->failure);
        failure->evidence.began_after += now;
        failure->evidence.began_by += now;
        failure->evidence.order = seat->trouble_order ? seat->trouble_order : INT_MAX;
    }
    kept->lost_save = text_is_blank(node_report->lost_save)
                          ? NULL
                          : arena_strdup(&round->arena, node_report->lost_save);
    if (peer->farewell.outcome && !peer->hosts && round->awaited > 0)
        peer_dismiss(coordinator, peer, peer->farewell, NULL, now);
    else
        notices_expect(coordinator, now);
}

void running_receive(struct coordinator *coordinator, struct seat *seat,
                     const struct message *message, millis now)
{
    if (message->kind == MESSAGE_FAILURE)
        take_trouble(coordinator, seat, message, now);
    else if (message->kind == MESSAGE_PROGRESS)
        take_progress(coordinator, seat, message);
    else if (message->kind == MESSAGE_SIGNAL)
        take_signal(coordinator, seat, message, now);
    else if (message->kind == MESSAGE_ENDED)
        take_testimony(coordinator, seat, &message->node_report, now);
    else if (message->kind == MESSAGE_HUNG)
        take_hang(coordinator, message->hang);
    else if (message->kind == MESSAGE_MODULES)
        modules_take(coordinator, message->payload);
    else if (message->kind == MESSAGE_TABLE_EVENT)
        tables_take_news(coordinator, seat, message);
}

static int signal_in(const struct decision *farewell)
{
    int signal = farewell->status - STATUS_SIGNAL_BASE;
    return farewell->outcome == OUTCOME_SIGNALLED && signal > 0 && signal < NSIG ? signal : 0;
}

static const char *why_it_leaves(struct coordinator *coordinator, const struct peer *peer,
                                 const struct message *message)
{
    const char *name = peer_name(coordinator, peer);
    int signal = signal_in(&message->decision);
    return signal ? arena_printf(&coordinator->scratch, "%s received %s", name, signal_name(signal))
                  : arena_printf(&coordinator->scratch, "%s failed: %s", name, message->text);
}

/* The first reason to end the job stands, but the workers are told of each new signal. */
static void end_job(struct coordinator *coordinator, const struct seat *sender,
                    struct decision decision, const char *why, millis now)
{
    int signal = signal_in(&decision) ? signal_in(&decision) : SIGTERM;
    bool is_news = !coordinator->ending.outcome;
    if (is_news) {
        coordinator->ending = (struct decision){decision.outcome, decision.status};
        coordinator->ending_text = xstrdup(why);
    }
    if (coordinator->stage != STAGE_RUNNING)
        rule_end(coordinator, coordinator->ending, coordinator->ending_text, now);
    else if (is_news || signal != coordinator->round.stop_signal)
        stop_others(coordinator, sender, signal, STOP_ORDINARY, why);
}

static const char *restart_on_request(struct coordinator *coordinator, millis now)
{
    const struct round *round = &coordinator->round;
    if (coordinator->ending.outcome ||
        (coordinator->stage == STAGE_RUNNING && round->has_trainers && round->untrained == 0))
        return "the job is ending";
    /* Whoever asks has probably mended the script, so a crash loop is over. */
    coordinator->count.crashes_in_a_row = 0;
    coordinator->not_before = now;
    if (coordinator->stage == STAGE_RUNNING)
        note_change(coordinator, NULL,
                    (struct change){CHANGE_REQUEST, now, .text = "a restart was asked for"});
    return NULL;
}

const char *running_take_order(struct coordinator *coordinator, int order, millis now)
{
    if (order == CONTROL_RESTART)
        return restart_on_request(coordinator, now);
    end_job(coordinator, NULL, (struct decision){OUTCOME_SIGNALLED, STATUS_SIGNAL_BASE + SIGTERM},
            "'longboat stop' was run", now);
    if (order == CONTROL_KILL && coordinator->stage == STAGE_RUNNING)
        send_to_seats(coordinator, NULL,
                      &(struct message){.kind = MESSAGE_SIGNAL, .value = SIGKILL});
    return NULL;
}

/* For a node whose workers have all exited. */
static bool has_work_left(const struct seat *seat)
{
    return seat->trouble != FAILURE_NONE || (seat->trainers > 0 && !seat->trained);
}

static void depart(struct coordinator *coordinator, struct peer *peer,
                   const struct message *message, millis now)
{
    struct seat *seat = coordinator->stage == STAGE_RUNNING ? peer->seat : NULL;
    if (peer->farewell.outcome)
        return;
    peer->farewell = (struct decision){message->decision.outcome, message->decision.status};
    coordinator->closing |= peer->hosts;
    bool leaves_others = coordinator->admitted > 1 || coordinator->absent_count > 0;
    if (peer->hosts && leaves_others && !coordinator->setup.elected && !message->value)
        peer_send(coordinator, peer,
                  &(struct message){.kind = MESSAGE_NOTICE,
                                    .text =
                                        "this node coordinates, so the others will wait for a "
                                        "launcher at its address; to end the job, stop them too"});
    if (seat && (seat->awaited || has_work_left(seat)))
        note_change(
            coordinator, seat,
            (struct change){CHANGE_DEPARTURE, now,
                            .text = arena_printf(&coordinator->scratch, "%s, and leaves the job",
                                                 why_it_leaves(coordinator, peer, message))});
    /* The host stays until the generation is over, since it cannot end well without a coordinator.
     */
    if (seat && (seat->awaited || peer->hosts))
        notices_expect(coordinator, now);
    else
        peer_dismiss(coordinator, peer, peer->farewell, NULL, now);
}

void running_take_leave(struct coordinator *coordinator, struct peer *peer,
                        const struct message *message, millis now)
{
    if (message->decision.outcome == OUTCOME_OPEN || message->decision.status == 0)
        return;
    /* Before a job has run, one node can be interrupted and corrected while the others wait. */
    bool holds_job = peer->is_veteran || (peer->seat && coordinator->has_run);
    bool is_replaced = message->value;
    bool is_spare =
        !peer->seat && coordinator->stage != STAGE_GATHERING && coordinator->stage != STAGE_RUNNING;
    if (holds_job && !is_spare && !is_elastic(coordinator) && !is_replaced)
        end_job(coordinator, peer->seat, message->decision,
                why_it_leaves(coordinator, peer, message), now);
    else
        depart(coordinator, peer, message, now);
}

static struct change loss_of(struct coordinator *coordinator, const struct peer *peer,
                             enum parting parting)
{
    struct arena *arena = &coordinator->round.arena;
    const char *how = parting == PARTING_SILENT
                          ? arena_printf(arena, "nothing came from it for %g s (--node-timeout)",
                                         clock_seconds(coordinator->config.node_timeout))
                      : parting == PARTING_CLOSED
                          ? "its connection closed"
                          : "its connection broke, and it stopped its workers";
    return (struct change){CHANGE_LOSS, peer->heard_at,
                           parting == PARTING_CLOSED ? STATUS_INTERNAL : STATUS_TIMED_OUT,
                           arena_printf(arena, "%s was lost: %s", peer->seat->name, how)};
}

/* A node that lives costs the job nothing, so one whose connection has ended gets the node time-out
 * to come back. */
static void take_loss(struct coordinator *coordinator, const struct peer *peer,
                      enum parting parting, millis now)
{
    struct seat *seat = peer->seat;
    struct change loss = loss_of(coordinator, peer, parting);
    if (!seat->loss.kind) {
        seat->loss = loss;
        if (parting != PARTING_SILENT && seat->trouble != FAILURE_OWN)
            seat->due_back = now + coordinator->config.node_timeout;
    }
    note_change(coordinator, seat, loss);
    notices_expect(coordinator, now);
}

void running_vacate(struct coordinator *coordinator, struct peer *peer, enum parting parting,
                    millis now)
{
    struct seat *seat = peer->seat;
    bool dismissed = parting == PARTING_DISMISSED;
    seat->peer = NULL;
    seat->lost = !dismissed;
    if (coordinator->stage == STAGE_RUNNING) {
        bool was_running = seat_answer(coordinator, seat);
        coordinator->round.lost_servers |= was_running && peer->hello.counts.of[ROLE_SERVER] > 0;
        if (!dismissed && (was_running || has_work_left(seat)))
            take_loss(coordinator, peer, parting, now);
    } else if (coordinator->stage != STAGE_OVER) {
        rule_again(coordinator, dismissed ? NULL : loss_of(coordinator, peer, parting).text, NULL,
                   now);
    }
    peer->seat = NULL;
}
