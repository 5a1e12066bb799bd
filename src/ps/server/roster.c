#include "ps/server/roster.h"

#include "base/buffer.h"
#include "base/range.h"
#include "base/text.h"

#include <limits.h>
#include <stdlib.h>

enum {
    MAX_LIST = 200
};

struct seat {
    bool is_known, is_present;
    bool is_gone, is_left_behind;
    millis gone_at; /* when it will be, or NEVER */
    struct standing standing;
    uint64_t passed_ticket;
    bool awaits_answer;
};

struct roster {
    struct roster_handlers handlers;
    int servers, seat_count;
    struct seat *seats;
    int passed[COUNTED_BARRIERS];
    int job, steps;
    bool has_ended; /* so a worker that comes late need not wait for the servers again */
    /* How each kind last opened. One that missed the answer has kept it from opening again. */
    struct passage openings[BARRIER_NONE];
    uint32_t *absent;
};

static void seat_workers(struct roster *roster, int workers)
{
    roster->seat_count = roster->servers + workers;
    roster->seats = xrealloc(roster->seats, (size_t)roster->seat_count * sizeof *roster->seats);
    roster->absent = xrealloc(roster->absent, (size_t)workers * sizeof *roster->absent);
    for (int i = roster->servers; i < roster->seat_count; i++)
        roster->seats[i] = (struct seat){.gone_at = NEVER};
    roster->passed[BARRIER_WORKERS] = 0;
    roster->has_ended = false;
    for (int kind = 0; kind < BARRIER_NONE; kind++)
        roster->openings[kind] = (struct passage){.is_open = true, .leader = -1};
}

struct roster *roster_new(int servers, struct roster_handlers handlers)
{
    struct roster *roster = xcalloc(1, sizeof *roster);
    *roster =
        (struct roster){handlers, servers, .seats = xcalloc((size_t)servers, sizeof(struct seat))};
    seat_workers(roster, 0);
    return roster;
}

void roster_free(struct roster *roster)
{
    free(roster->seats);
    free(roster->absent);
    free(roster);
}

static int worker_count(const struct roster *roster)
{
    return roster->seat_count - roster->servers;
}

bool roster_has_present_worker(const struct roster *roster)
{
    for (int i = roster->servers; i < roster->seat_count; i++)
        if (roster->seats[i].is_present)
            return true;
    return false;
}

/* A server that stands alone outlives its jobs, and a stranger in a seat begins the next. */
static bool find_room(struct roster *roster, const struct standing *standing, struct error *error)
{
    if (standing->index >= (standing->is_server ? roster->servers : standing->workers))
        return fail_invalid(error, "the job has no %s %d",
                            standing->is_server ? "server" : "worker", standing->index);
    if (standing->is_server)
        return true;
    if (standing->workers == worker_count(roster)) {
        const struct seat *seat = &roster->seats[roster->servers + standing->index];
        /* A program before the trainer may have asked for its role, and left without working. */
        bool has_worked = seat->standing.passed[BARRIER_WORKERS] > 0;
        if (!seat->is_known || seat->standing.identity == standing->identity ||
            (seat->standing.is_leaving && !seat->is_present && !has_worked))
            return true;
    }
    if (roster_has_present_worker(roster))
        return fail_invalid(
            error,
            "the servers have %d workers already, and cannot take another as worker %d of %d",
            worker_count(roster), standing->index, standing->workers);
    if (worker_count(roster) > 0)
        roster->passed[BARRIER_ALL] = 0;
    seat_workers(roster, standing->workers);
    /* Not a count, since the other servers may have outlived an earlier server 0. */
    roster->job = (int)(standing->identity & INT_MAX);
    return true;
}

/* What one process has passed, all had reached. So those who have not been seen by now may have
 * finished before this server 0 began. */
static void catch_up(struct roster *roster, const struct standing *standing, millis now)
{
    bool is_news = standing->passed[BARRIER_WORKERS] > roster->passed[BARRIER_WORKERS];
    for (int i = roster->servers; is_news && i < roster->seat_count; i++)
        if (!roster->seats[i].is_known && roster->seats[i].gone_at == NEVER)
            roster->seats[i].gone_at = now + RETURN_GRACE;
    for (int kind = 0; kind < COUNTED_BARRIERS; kind++)
        if (standing->passed[kind] > roster->passed[kind])
            roster->passed[kind] = standing->passed[kind];
    if (!standing->is_server && standing->job)
        roster->job = standing->job;
    /* A shard would take a step with the last one's number for a repeat. */
    if (standing->step > roster->steps)
        roster->steps = standing->step;
}

int roster_hear(struct roster *roster, const struct standing *standing, millis now,
                struct error *error)
{
    if (!find_room(roster, standing, error))
        return -1;
    int number = standing->index + (standing->is_server ? 0 : roster->servers);
    struct seat *seat = &roster->seats[number];
    bool is_same = seat->is_known && seat->standing.identity == standing->identity;
    /* Its barriers would open at once, and its collective saves seem done. */
    if (is_same && seat->is_left_behind) {
        error_set(error, ERROR_TIMED_OUT,
                  "worker %d lost its connection to server 0 for over %g s, and the others have "
                  "gone on without it; check the network, and start the job again",
                  standing->index, clock_seconds(ABSENCE_GRACE));
        return -1;
    }
    *seat = (struct seat){.is_known = true,
                          .is_present = true,
                          .gone_at = NEVER,
                          .standing = *standing,
                          .passed_ticket = is_same ? seat->passed_ticket : 0,
                          .awaits_answer = standing->at != BARRIER_NONE};
    catch_up(roster, standing, now);
    return number;
}

void roster_lose(struct roster *roster, int seat, millis now)
{
    roster->seats[seat].is_present = false;
    if (seat >= roster->servers && !roster->seats[seat].standing.is_leaving)
        roster->seats[seat].gone_at = now + ABSENCE_GRACE;
}

static bool has_left(const struct seat *seat)
{
    return seat->is_gone || seat->standing.is_leaving;
}

static void give_up_on(struct roster *roster, int number)
{
    roster->seats[number].is_gone = true;
    roster->seats[number].gone_at = NEVER;
    roster->handlers.give_up(roster->handlers.context, number - roster->servers);
}

void roster_note_exits(struct roster *roster, int first, int last)
{
    for (int worker = first; worker <= last && worker < worker_count(roster); worker++) {
        const struct seat *seat = &roster->seats[roster->servers + worker];
        if (!seat->is_present && !has_left(seat))
            give_up_on(roster, roster->servers + worker);
    }
}

static enum barrier waits_at(const struct roster *roster, const struct seat *seat)
{
    const struct standing *standing = &seat->standing;
    bool is_behind = standing->at < COUNTED_BARRIERS
                         ? standing->passed[standing->at] < roster->passed[standing->at]
                         : standing->at == BARRIER_END && roster->has_ended;
    bool waits =
        seat->is_known && !seat->is_gone && !is_behind && seat->passed_ticket != standing->ticket;
    return waits ? standing->at : BARRIER_NONE;
}

/* A worker at any other barrier has no more data for now, and a step goes on without it. */
static bool is_missing(const struct roster *roster, int number, enum barrier kind)
{
    const struct seat *seat = &roster->seats[number];
    enum barrier at = waits_at(roster, seat);
    if (number < roster->servers)
        return at != kind &&
               (kind == BARRIER_ALL ? !has_left(seat)
                                    : kind == BARRIER_END && !seat->standing.stands_alone);
    return !has_left(seat) && at != kind && (kind != BARRIER_STEP || at == BARRIER_NONE);
}

static bool can_open(const struct roster *roster, enum barrier kind)
{
    bool is_awaited = false;
    for (int i = 0; i < roster->seat_count; i++) {
        if (is_missing(roster, i, kind))
            return false;
        is_awaited |= waits_at(roster, &roster->seats[i]) == kind;
    }
    return is_awaited && worker_count(roster) > 0 &&
           (kind < BARRIER_TRAINED || roster->passed[BARRIER_WORKERS] > 0);
}

static void compare_calls(const struct roster *roster, struct passage *opening, int worker)
{
    const char *first = roster->seats[roster->servers + opening->leader].standing.call;
    const char *own = roster->seats[roster->servers + worker].standing.call;
    if (!opening->news.kind && !text_equal(first, own))
        error_set(&opening->news, ERROR_INVALID,
                  "worker %d has called %s, and worker %d %s; every worker must make the same "
                  "collective calls in the same order",
                  opening->leader, *first ? first : "nothing", worker, *own ? own : "nothing");
}

static void open_barrier(struct roster *roster, enum barrier kind)
{
    struct passage *opening = &roster->openings[kind];
    *opening = (struct passage){.is_open = true, .leader = -1, .absent = roster->absent};
    for (int i = 0; i < roster->seat_count; i++) {
        struct seat *seat = &roster->seats[i];
        int worker = i - roster->servers;
        opening->is_unfinished |= seat->is_gone || seat->standing.is_unfinished;
        if (waits_at(roster, seat) != kind) {
            seat->is_left_behind |= seat->is_gone;
            if (worker >= 0 && kind == BARRIER_STEP)
                roster->absent[opening->absent_count++] = (uint32_t)worker;
            continue;
        }
        seat->passed_ticket = seat->standing.ticket;
        if (worker >= 0 && opening->takers++ == 0)
            opening->leader = worker;
        if (!opening->news.kind)
            opening->news = seat->standing.news;
        if (worker >= 0)
            compare_calls(roster, opening, worker);
    }
    roster->has_ended |= kind == BARRIER_END;
    if (kind == BARRIER_STEP)
        roster->steps = roster->steps % INT_MAX + 1;
    else if (kind < COUNTED_BARRIERS)
        roster->passed[kind]++;
    opening->step = roster->steps;
}

static void name_missing(const struct roster *roster, enum barrier kind, bool are_servers,
                         struct buffer *names)
{
    struct arena arena = {0};
    struct buffer numbers = {0};
    int first = are_servers ? 0 : roster->servers;
    int count = 0;
    for (int i = first; i < (are_servers ? roster->servers : roster->seat_count); i++) {
        if (is_missing(roster, i, kind)) {
            buffer_printf(&numbers, "%d,", i - first);
            count++;
        }
    }
    const char *list = ranges_tidy(&arena, buffer_finish(&numbers, &arena));
    if (count > 0)
        buffer_printf(names, "%s%s%s %.*s", names->length ? " and " : "",
                      are_servers ? "server" : "worker", count > 1 ? "s" : "", MAX_LIST, list);
    arena_free(&arena);
}

static void answer(struct roster *roster, int number)
{
    struct seat *seat = &roster->seats[number];
    enum barrier at = waits_at(roster, seat);
    struct buffer missing = {0};
    struct passage passage = {.leader = -1};
    if (seat->awaits_answer && at == BARRIER_NONE) {
        passage = roster->openings[seat->standing.at];
        seat->awaits_answer = false;
    } else if (!seat->standing.asks) {
        return;
    } else if (at != BARRIER_NONE) {
        name_missing(roster, at, false, &missing);
        name_missing(roster, at, true, &missing);
    }
    seat->standing.asks = false;
    passage.ticket = seat->standing.ticket;
    passage.job = roster->job;
    passage.missing = missing.length ? buffer_text(&missing) : "the workers";
    roster->handlers.answer(roster->handlers.context, number, &passage);
    buffer_free(&missing);
}

static millis give_up_on_absent(struct roster *roster, millis now)
{
    millis next = NEVER;
    for (int i = roster->servers; i < roster->seat_count; i++) {
        struct seat *seat = &roster->seats[i];
        if (seat->gone_at <= now) {
            if (roster->handlers.has_ended(roster->handlers.context,
                                           seat->is_known ? &seat->standing : NULL))
                give_up_on(roster, i);
            else
                seat->gone_at = now + ABSENCE_GRACE;
        }
        next = clock_earlier(next, seat->gone_at);
    }
    return next;
}

millis roster_settle(struct roster *roster, millis now)
{
    millis next = give_up_on_absent(roster, now);
    for (int kind = 0; kind < BARRIER_NONE; kind++)
        if (can_open(roster, (enum barrier)kind))
            open_barrier(roster, (enum barrier)kind);
    for (int i = 0; i < roster->seat_count; i++)
        if (roster->seats[i].is_present)
            answer(roster, i);
    return next;
}
