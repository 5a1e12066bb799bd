#include "ps/server/barrier.h"

#include "base/buffer.h"
#include "base/range.h"
#include "base/text.h"

#include <limits.h>
#include <stdlib.h>

enum {
    MAX_LIST_LENGTH = 200
};

struct barrier_member {
    bool is_known; /* it has sent a request */
    bool is_connected;
    bool is_gone;                   /* it has ended without leaving */
    bool is_left_behind;            /* and a barrier has opened without it */
    millis check_at;                /* when to check whether it has ended, or NEVER */
    struct barrier_request request; /* its last */
    uint64_t passed_sequence;
    bool awaits_reply;
};

struct barrier_set {
    struct barrier_handlers handlers;
    int servers, member_count;
    struct barrier_member *members;
    int passed[COUNTED_BARRIERS];
    int job, steps;
    bool has_ended; /* so a worker that comes late need not wait for the servers again */
    /* How each kind last opened. A member that missed that reply keeps it from opening again. */
    struct barrier_reply last_opened[BARRIER_NONE];
    uint32_t *absent;
};

static void reset_workers(struct barrier_set *barriers, int workers)
{
    barriers->member_count = barriers->servers + workers;
    barriers->members =
        xrealloc(barriers->members, (size_t)barriers->member_count * sizeof *barriers->members);
    barriers->absent = xrealloc(barriers->absent, (size_t)workers * sizeof *barriers->absent);
    for (int i = barriers->servers; i < barriers->member_count; i++)
        barriers->members[i] = (struct barrier_member){.check_at = NEVER};
    barriers->passed[BARRIER_WORKERS] = 0;
    barriers->has_ended = false;
    for (int kind = 0; kind < BARRIER_NONE; kind++)
        barriers->last_opened[kind] = (struct barrier_reply){.is_open = true, .leader = -1};
}

struct barrier_set *barrier_set_new(int servers, struct barrier_handlers handlers)
{
    struct barrier_set *barriers = xcalloc(1, sizeof *barriers);
    *barriers =
        (struct barrier_set){.handlers = handlers,
                             .servers = servers,
                             .members = xcalloc((size_t)servers, sizeof(struct barrier_member))};
    reset_workers(barriers, 0);
    return barriers;
}

void barrier_set_free(struct barrier_set *barriers)
{
    free(barriers->members);
    free(barriers->absent);
    free(barriers);
}

static int worker_count(const struct barrier_set *barriers)
{
    return barriers->member_count - barriers->servers;
}

bool barrier_set_has_connected_worker(const struct barrier_set *barriers)
{
    for (int i = barriers->servers; i < barriers->member_count; i++)
        if (barriers->members[i].is_connected)
            return true;
    return false;
}

/* A standalone server outlives its jobs, and an unknown worker begins the next job. */
static bool admit(struct barrier_set *barriers, const struct barrier_request *request,
                  struct error *error)
{
    if (request->index >= (request->is_server ? barriers->servers : request->workers))
        return fail_invalid(error, "the job has no %s %d", request->is_server ? "server" : "worker",
                            request->index);
    if (request->is_server)
        return true;
    if (request->workers == worker_count(barriers)) {
        const struct barrier_member *member =
            &barriers->members[barriers->servers + request->index];
        /* A program that ran before the trainer may have opened a fleet, and left without
         * working. */
        bool has_worked = member->request.passed[BARRIER_WORKERS] > 0;
        if (!member->is_known || member->request.identity == request->identity ||
            (member->request.is_leaving && !member->is_connected && !has_worked))
            return true;
    }
    if (barrier_set_has_connected_worker(barriers))
        return fail_invalid(
            error,
            "the servers have %d workers already, and cannot take another as worker %d of %d",
            worker_count(barriers), request->index, request->workers);
    if (worker_count(barriers) > 0)
        barriers->passed[BARRIER_ALL] = 0;
    reset_workers(barriers, request->workers);
    /* Not a count, since the other servers may have outlived an earlier server 0. */
    barriers->job = (int)(request->identity & INT_MAX);
    return true;
}

/* A barrier that one process has passed was reached by all. So a worker that has not connected by
 * now may have finished before this server 0 started. */
static void catch_up(struct barrier_set *barriers, const struct barrier_request *request,
                     millis now)
{
    bool is_ahead = request->passed[BARRIER_WORKERS] > barriers->passed[BARRIER_WORKERS];
    for (int i = barriers->servers; is_ahead && i < barriers->member_count; i++)
        if (!barriers->members[i].is_known && barriers->members[i].check_at == NEVER)
            barriers->members[i].check_at = now + RECONNECT_GRACE_MS;
    for (int kind = 0; kind < COUNTED_BARRIERS; kind++)
        if (request->passed[kind] > barriers->passed[kind])
            barriers->passed[kind] = request->passed[kind];
    if (!request->is_server && request->job)
        barriers->job = request->job;
    /* A shard would take a step with the last one's number for a duplicate. */
    if (request->step > barriers->steps)
        barriers->steps = request->step;
}

int barrier_set_on_request(struct barrier_set *barriers, const struct barrier_request *request,
                           millis now, struct error *error)
{
    if (!admit(barriers, request, error))
        return -1;
    int number = request->index + (request->is_server ? 0 : barriers->servers);
    struct barrier_member *member = &barriers->members[number];
    bool is_same = member->is_known && member->request.identity == request->identity;
    /* Its barriers would open at once, and its collective saves seem done. */
    if (is_same && member->is_left_behind) {
        error_set(error, ERROR_TIMED_OUT,
                  "worker %d lost its connection to server 0 for over %g s, and the others have "
                  "gone on without it; check the network, and start the job again",
                  request->index, clock_seconds(DISCONNECT_GRACE_MS));
        return -1;
    }
    *member = (struct barrier_member){.is_known = true,
                                      .is_connected = true,
                                      .check_at = NEVER,
                                      .request = *request,
                                      .passed_sequence = is_same ? member->passed_sequence : 0,
                                      .awaits_reply = request->at != BARRIER_NONE};
    catch_up(barriers, request, now);
    return number;
}

void barrier_set_on_disconnect(struct barrier_set *barriers, int member, millis now)
{
    barriers->members[member].is_connected = false;
    if (member >= barriers->servers && !barriers->members[member].request.is_leaving)
        barriers->members[member].check_at = now + DISCONNECT_GRACE_MS;
}

static bool has_left(const struct barrier_member *member)
{
    return member->is_gone || member->request.is_leaving;
}

static void give_up_on(struct barrier_set *barriers, int number)
{
    barriers->members[number].is_gone = true;
    barriers->members[number].check_at = NEVER;
    barriers->handlers.give_up(barriers->handlers.context, number - barriers->servers);
}

void barrier_set_on_exits(struct barrier_set *barriers, int first, int last)
{
    for (int worker = first; worker <= last && worker < worker_count(barriers); worker++) {
        const struct barrier_member *member = &barriers->members[barriers->servers + worker];
        if (!member->is_connected && !has_left(member))
            give_up_on(barriers, barriers->servers + worker);
    }
}

static enum barrier_kind waits_at(const struct barrier_set *barriers,
                                  const struct barrier_member *member)
{
    const struct barrier_request *request = &member->request;
    bool is_behind = request->at < COUNTED_BARRIERS
                         ? request->passed[request->at] < barriers->passed[request->at]
                         : request->at == BARRIER_END && barriers->has_ended;
    bool waits = member->is_known && !member->is_gone && !is_behind &&
                 member->passed_sequence != request->sequence;
    return waits ? request->at : BARRIER_NONE;
}

/* A worker at any other barrier has no more data for now, and a step goes on without it. */
static bool is_missing(const struct barrier_set *barriers, int number, enum barrier_kind kind)
{
    const struct barrier_member *member = &barriers->members[number];
    enum barrier_kind at = waits_at(barriers, member);
    if (number < barriers->servers)
        return at != kind &&
               (kind == BARRIER_ALL ? !has_left(member)
                                    : kind == BARRIER_END && !member->request.is_standalone);
    return !has_left(member) && at != kind && (kind != BARRIER_STEP || at == BARRIER_NONE);
}

static bool can_open(const struct barrier_set *barriers, enum barrier_kind kind)
{
    bool is_awaited = false;
    for (int i = 0; i < barriers->member_count; i++) {
        if (is_missing(barriers, i, kind))
            return false;
        is_awaited |= waits_at(barriers, &barriers->members[i]) == kind;
    }
    return is_awaited && worker_count(barriers) > 0 &&
           (kind < BARRIER_TRAINED || barriers->passed[BARRIER_WORKERS] > 0);
}

static void compare_calls(const struct barrier_set *barriers, struct barrier_reply *reply,
                          int worker)
{
    const char *first = barriers->members[barriers->servers + reply->leader].request.call;
    const char *own = barriers->members[barriers->servers + worker].request.call;
    if (!reply->failure.kind && !text_equal(first, own))
        error_set(&reply->failure, ERROR_INVALID,
                  "worker %d has called %s, and worker %d %s; every worker must make the same "
                  "collective calls in the same order",
                  reply->leader, *first ? first : "nothing", worker, *own ? own : "nothing");
}

static void open_barrier(struct barrier_set *barriers, enum barrier_kind kind)
{
    struct barrier_reply *reply = &barriers->last_opened[kind];
    *reply = (struct barrier_reply){.is_open = true, .leader = -1, .absent = barriers->absent};
    for (int i = 0; i < barriers->member_count; i++) {
        struct barrier_member *member = &barriers->members[i];
        int worker = i - barriers->servers;
        reply->is_unfinished |= member->is_gone || member->request.is_unfinished;
        if (waits_at(barriers, member) != kind) {
            member->is_left_behind |= member->is_gone;
            if (worker >= 0 && kind == BARRIER_STEP)
                barriers->absent[reply->absent_count++] = (uint32_t)worker;
            continue;
        }
        member->passed_sequence = member->request.sequence;
        if (worker >= 0 && reply->participants++ == 0)
            reply->leader = worker;
        if (!reply->failure.kind)
            reply->failure = member->request.failure;
        if (worker >= 0)
            compare_calls(barriers, reply, worker);
    }
    barriers->has_ended |= kind == BARRIER_END;
    if (kind == BARRIER_STEP)
        barriers->steps = barriers->steps % INT_MAX + 1;
    else if (kind < COUNTED_BARRIERS)
        barriers->passed[kind]++;
    reply->step = barriers->steps;
}

static void format_missing(const struct barrier_set *barriers, enum barrier_kind kind,
                           bool are_servers, struct buffer *names)
{
    struct arena arena = {0};
    struct buffer numbers = {0};
    int first = are_servers ? 0 : barriers->servers;
    int count = 0;
    for (int i = first; i < (are_servers ? barriers->servers : barriers->member_count); i++) {
        if (is_missing(barriers, i, kind)) {
            buffer_printf(&numbers, "%d,", i - first);
            count++;
        }
    }
    const char *list = ranges_normalize(&arena, buffer_finish(&numbers, &arena));
    if (count > 0)
        buffer_printf(names, "%s%s%s %.*s", names->length ? " and " : "",
                      are_servers ? "server" : "worker", count > 1 ? "s" : "", MAX_LIST_LENGTH,
                      list);
    arena_free(&arena);
}

static void send_reply(struct barrier_set *barriers, int number)
{
    struct barrier_member *member = &barriers->members[number];
    enum barrier_kind at = waits_at(barriers, member);
    struct buffer missing = {0};
    struct barrier_reply reply = {.leader = -1};
    if (member->awaits_reply && at == BARRIER_NONE) {
        reply = barriers->last_opened[member->request.at];
        member->awaits_reply = false;
    } else if (!member->request.wants_missing) {
        return;
    } else if (at != BARRIER_NONE) {
        format_missing(barriers, at, false, &missing);
        format_missing(barriers, at, true, &missing);
    }
    member->request.wants_missing = false;
    reply.sequence = member->request.sequence;
    reply.job = barriers->job;
    reply.missing = missing.length ? buffer_text(&missing) : "the workers";
    barriers->handlers.reply(barriers->handlers.context, number, &reply);
    buffer_free(&missing);
}

static millis give_up_on_absent(struct barrier_set *barriers, millis now)
{
    millis next = NEVER;
    for (int i = barriers->servers; i < barriers->member_count; i++) {
        struct barrier_member *member = &barriers->members[i];
        if (member->check_at <= now) {
            if (barriers->handlers.has_ended(barriers->handlers.context,
                                             member->is_known ? &member->request : NULL))
                give_up_on(barriers, i);
            else
                member->check_at = now + DISCONNECT_GRACE_MS;
        }
        next = clock_earlier(next, member->check_at);
    }
    return next;
}

millis barrier_set_advance(struct barrier_set *barriers, millis now)
{
    millis next = give_up_on_absent(barriers, now);
    for (int kind = 0; kind < BARRIER_NONE; kind++)
        if (can_open(barriers, (enum barrier_kind)kind))
            open_barrier(barriers, (enum barrier_kind)kind);
    for (int i = 0; i < barriers->member_count; i++)
        if (barriers->members[i].is_connected)
            send_reply(barriers, i);
    return next;
}
