#include "rendezvous/coordinator/state.h"

#include <stdlib.h>

enum {
    /* For a peer to say hello, and to hang up when it has been dismissed. */
    COURTESY_TIME = 2000,
    MAX_VISIT = 30000, /* between two messages */
};

struct coordinator *coordinator_new(const struct coordinator_setup *setup, millis now)
{
    struct coordinator *coordinator = xcalloc(1, sizeof *coordinator);
    *coordinator = (struct coordinator){
        .setup = *setup,
        .born_at = now,
        .authority_until = NEVER,
        .generation = setup->has_record ? setup->record.generation : -1,
        .has_predecessor = setup->has_record,
        .earlier_holders = setup->awaits_holders ? HOLDERS_UNREAD : HOLDERS_KNOWN,
        .waiting_since = now,
        .sweep_at = setup->join_timeout ? now + setup->join_timeout : NEVER,
        .notice_at = NEVER,
    };
    if (!setup->hosted)
        notices_expect(coordinator, now);
    return coordinator;
}

void coordinator_free(struct coordinator *coordinator)
{
    if (!coordinator)
        return;
    for (int i = 0; i < coordinator->peer_count; i++)
        peer_free(coordinator->peers[i]);
    free(coordinator->peers);
    absent_free(coordinator);
    free(coordinator->ending_text);
    free(coordinator->shortage);
    free(coordinator->modules);
    resume_info_clear(&coordinator->resume);
    for (int i = 0; i < MAX_INQUIRIES; i++)
        json_decref(coordinator->inquiries[i].missing);
    arena_free(&coordinator->round.arena);
    arena_free(&coordinator->terms_arena);
    arena_free(&coordinator->scratch);
    free(coordinator);
}

static bool all_have_left(const struct coordinator *coordinator)
{
    return coordinator->stage == STAGE_GATHERING && coordinator->admitted == 0 &&
           coordinator->farewell.outcome;
}

/* The job ends with its last node, which is not the last in touch while others may be cut off. */
static millis farewell_due_at(const struct coordinator *coordinator)
{
    return all_have_left(coordinator) ? absent_expected_until(coordinator) : NEVER;
}

/* Takes whichever steps the last input has made possible. */
static void advance(struct coordinator *coordinator, millis now)
{
    if (now >= decision_due_at(coordinator))
        rule_on_generation(coordinator, now);
    if (now >= recall_due_at(coordinator))
        recall_settle(coordinator, now);
    if (now >= farewell_due_at(coordinator))
        rule_end(coordinator, coordinator->farewell, NULL, now);
    if (now >= seating_due_at(coordinator)) {
        if (coordinator->stage == STAGE_RUNNING)
            running_make_way(coordinator, now);
        else
            seating_choose(coordinator, now);
    }
    starting_advance(coordinator, now);
    arena_free(&coordinator->scratch);
}

struct peer *coordinator_connect(struct coordinator *coordinator, void *link,
                                 const char *reached_at, millis now)
{
    if (coordinator->peer_count == coordinator->peer_capacity) {
        coordinator->peer_capacity = coordinator->peer_capacity * 2 + 4;
        coordinator->peers = xrealloc(coordinator->peers,
                                      (size_t)coordinator->peer_capacity * sizeof(struct peer *));
    }
    struct peer *peer = xcalloc(1, sizeof *peer);
    *peer = (struct peer){.link = link,
                          .index = coordinator->peer_count,
                          .heard_at = now,
                          .arrival = coordinator->arrivals++,
                          .reached_at = xstrdup(reached_at)};
    peer->hosts = coordinator->setup.hosted && peer->arrival == 0;
    return coordinator->peers[coordinator->peer_count++] = peer;
}

static void grant_lease(struct coordinator *coordinator, struct peer *peer, millis stamp,
                        millis now)
{
    millis timeout = coordinator->config.node_timeout;
    millis length = clock_earlier(timeout, clock_later(coordinator->authority_until - now, 1));
    struct lease lease = {.length = length,
                          .node_timeout = timeout,
                          .hosted = coordinator->setup.hosted,
                          .replaceable = coordinator->config.replaceable,
                          .max_restarts = coordinator->config.restarts.max_restarts};
    if (lease_is_short(&lease))
        coordinator->short_lease_at = now;
    peer_send(coordinator, peer,
              &(struct message){.kind = MESSAGE_LEASE, .sent_at = stamp, .lease = lease});
}

static void take_from_seat(struct coordinator *coordinator, struct seat *seat,
                           const struct message *message, millis now)
{
    enum stage stage = coordinator->stage;
    if (message->generation != coordinator->generation)
        return;
    if (stage == STAGE_CHECKING && message->kind == MESSAGE_CHECKED)
        starting_take_check(coordinator, seat, message);
    else if (stage == STAGE_RELEASING && message->kind == MESSAGE_RELEASED)
        seat_answer(coordinator, seat);
    else if (stage == STAGE_RUNNING)
        running_receive(coordinator, seat, message, now);
}

static void take_readiness(struct coordinator *coordinator, struct peer *peer,
                           const struct message *ready, millis now)
{
    tables_take_note(coordinator, &ready->resume);
    if (peer->standing != PEER_SET_ASIDE)
        admission_take_offer(coordinator, peer, ready, now);
    if (ready->text && *ready->text)
        fitness_take_word(coordinator, peer, ready->text, now);
}

static void take_from_visitor(struct coordinator *coordinator, struct peer *peer,
                              const struct message *message, millis now)
{
    peer->standing = PEER_VISITOR;
    peer->heard_at = now;
    sweep_by(coordinator, now + MAX_VISIT);
    if (message->kind == MESSAGE_QUERY || message->kind == MESSAGE_CONTROL)
        inquiries_receive(coordinator, peer, message, now);
}

static void take_from_member(struct coordinator *coordinator, struct peer *peer,
                             const struct message *message, millis now)
{
    peer->heard_at = now;
    if (peer->standing == PEER_ADMITTED && peer->rival)
        admission_refuse_rival(coordinator, peer, now);
    if (message->kind == MESSAGE_PING)
        grant_lease(coordinator, peer, message->sent_at, now);
    else if (message->kind >= MESSAGE_QUERY)
        inquiries_receive(coordinator, peer, message, now);
    else if (message->kind == MESSAGE_UNHEALTHY)
        fitness_take_word(coordinator, peer, message->text, now);
    else if (message->kind == MESSAGE_READY)
        take_readiness(coordinator, peer, message, now);
    else if (message->kind == MESSAGE_LEAVING)
        running_take_leave(coordinator, peer, message, now);
    else if (peer->seat)
        take_from_seat(coordinator, peer->seat, message, now);
}

void coordinator_receive(struct coordinator *coordinator, struct peer *peer,
                         const struct message *message, millis now)
{
    bool visits = peer->standing == PEER_VISITOR ||
                  (peer->standing == PEER_NEW && message->kind == MESSAGE_CLIENT_HELLO);
    if (visits) {
        take_from_visitor(coordinator, peer, message, now);
    } else if (peer->standing == PEER_NEW && message->kind != MESSAGE_HELLO) {
        peer_drop(coordinator, peer, PARTING_DISMISSED, now);
    } else if (peer->standing == PEER_NEW) {
        admission_greet(coordinator, peer, &message->hello, now);
        if (peer->standing != PEER_DISMISSED)
            grant_lease(coordinator, peer, message->sent_at, now);
    } else if (peer->standing != PEER_DISMISSED) {
        take_from_member(coordinator, peer, message, now);
    }
    advance(coordinator, now);
}

void coordinator_disconnect(struct coordinator *coordinator, struct peer *peer, millis now)
{
    peer_drop(coordinator, peer, PARTING_CLOSED, now);
    advance(coordinator, now);
}

void coordinator_take_holders(struct coordinator *coordinator, const struct lease_holders *holders,
                              millis now)
{
    recall_take_holders(coordinator, holders, now);
    advance(coordinator, now);
}

void coordinator_node_is_dead(struct coordinator *coordinator, int64_t identity, millis now)
{
    absent_note_death(coordinator, identity);
    advance(coordinator, now);
}

void coordinator_recorded(struct coordinator *coordinator, int generation, millis now)
{
    if (coordinator->stage == STAGE_RECORDING && generation == coordinator->generation)
        seating_announce(coordinator, now);
    advance(coordinator, now);
}

void coordinator_limit_authority(struct coordinator *coordinator, millis until)
{
    coordinator->authority_until = until;
}

static millis silent_at(const struct coordinator *coordinator, const struct peer *peer)
{
    if (peer->standing == PEER_NEW || peer->standing == PEER_DISMISSED)
        return peer->heard_at + COURTESY_TIME;
    if (peer->standing == PEER_VISITOR)
        return peer->heard_at + MAX_VISIT;
    return coordinator->config.node_timeout ? peer->heard_at + coordinator->config.node_timeout
                                            : NEVER;
}

static void give_up_if_due(struct coordinator *coordinator, millis now)
{
    millis at = seating_gives_up_at(coordinator);
    if (now < at) {
        sweep_by(coordinator, at);
        return;
    }
    if (all_have_left(coordinator)) {
        rule_end(coordinator, coordinator->farewell, NULL, now);
        return;
    }
    if (now >= fitness_gives_up_at(coordinator)) {
        rule_end(coordinator, (struct decision){OUTCOME_UNHEALTHY, STATUS_INTERNAL},
                 arena_printf(&coordinator->scratch, "job failed: %s", coordinator->shortage), now);
        return;
    }
    millis waited = at - coordinator->waiting_since;
    rule_end(coordinator, (struct decision){OUTCOME_TIMED_OUT, STATUS_TIMED_OUT},
             arena_printf(&coordinator->scratch, "timed out after %g s (--join-timeout): %s",
                          clock_seconds(waited - waited % 100),
                          notices_describe_wait(coordinator, now)),
             now);
}

/* Looks at every deadline. Messages only move those later, so they need not look at any. */
static void sweep(struct coordinator *coordinator, millis now)
{
    coordinator->sweep_at = NEVER;
    for (int i = coordinator->peer_count - 1; i >= 0; i--) {
        struct peer *peer = coordinator->peers[i];
        if (now >= silent_at(coordinator, peer))
            peer_drop(coordinator, peer, PARTING_SILENT, now);
        else
            sweep_by(coordinator, silent_at(coordinator, peer));
    }
    absent_expire(coordinator, now);
    give_up_if_due(coordinator, now);
}

void coordinator_tick(struct coordinator *coordinator, millis now)
{
    if (now >= coordinator->sweep_at)
        sweep(coordinator, now);
    if (now >= coordinator->notice_at)
        notices_send(coordinator, now);
    inquiries_expire(coordinator, now);
    advance(coordinator, now);
}

millis coordinator_wake_at(const struct coordinator *coordinator)
{
    millis step_at =
        clock_earlier(clock_earlier(decision_due_at(coordinator), recall_due_at(coordinator)),
                      seating_due_at(coordinator));
    step_at = clock_earlier(
        step_at, clock_earlier(inquiries_due_at(coordinator), farewell_due_at(coordinator)));
    return clock_earlier(clock_earlier(coordinator->sweep_at, coordinator->notice_at), step_at);
}

struct decision coordinator_decision(const struct coordinator *coordinator)
{
    return coordinator->stage == STAGE_OVER ? coordinator->ending : (struct decision){0};
}

bool coordinator_is_idle(const struct coordinator *coordinator)
{
    return coordinator->stage != STAGE_RUNNING && coordinator->fenced == 0 &&
           !recall_is_owed(coordinator) &&
           (coordinator->has_planned || coordinator->earlier_holders != HOLDERS_UNREAD);
}
