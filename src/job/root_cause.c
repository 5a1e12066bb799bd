#include "job/root_cause.h"

#include "base/array.h"
#include "base/error.h"
#include "base/range.h"
#include "base/text.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* Output that comes within this time may have been read, or sent on, in another order. */
    SAME_MOMENT = 100
};

/* Only the failures of the highest tier are compared by their times. */
enum cause_tier {
    TIER_NO_FAILURE,
    TIER_PROVEN_VICTIM,
    TIER_LIKELY_VICTIM, /* of a rank that died silently, whose time is not known */
    TIER_POSSIBLE_CAUSE,
};

static enum cause_tier tier_of(const struct evidence *evidence, bool any_died_silently)
{
    if (evidence->priority == CAUSE_NONE)
        return TIER_NO_FAILURE;
    if (evidence->is_proven_victim)
        return TIER_PROVEN_VICTIM;
    if (any_died_silently && evidence->priority <= CAUSE_BROKEN_CONNECTION)
        return TIER_LIKELY_VICTIM;
    return TIER_POSSIBLE_CAUSE;
}

static bool wins_tie(const struct evidence *a, const struct evidence *b)
{
    if (a->priority != b->priority)
        return a->priority > b->priority;
    return a->began_by != b->began_by ? a->began_by < b->began_by : a->order < b->order;
}

int root_cause_choose(const struct evidence *all, int count)
{
    bool any_died_silently = false;
    for (int i = 0; i < count; i++)
        any_died_silently |= all[i].is_silent && all[i].priority >= CAUSE_UNKNOWN_ERROR;

    int first = -1;
    enum cause_tier best_tier = TIER_NO_FAILURE;
    for (int i = 0; i < count; i++) {
        enum cause_tier tier = tier_of(&all[i], any_died_silently);
        if (tier > best_tier ||
            (tier == best_tier && first >= 0 && all[i].began_by < all[first].began_by)) {
            first = i;
            best_tier = tier;
        }
    }

    int best = first;
    for (int i = 0; first >= 0 && i < count; i++)
        if (tier_of(&all[i], any_died_silently) == best_tier &&
            all[i].began_after <= all[first].began_by + SAME_MOMENT &&
            wins_tie(&all[i], &all[best]))
            best = i;
    return best;
}

int root_cause_choose_node(const struct node_failure *nodes, int count)
{
    struct evidence *all = xcalloc((size_t)count, sizeof *all);
    for (int i = 0; i < count; i++)
        all[i] = nodes[i].evidence;
    int best = root_cause_choose(all, count);
    free(all);
    return best;
}

/* Suspects */

/* A candidate, as it looks beside those of all nodes. */
struct ranked_candidate {
    const struct suspect_candidate *candidate;
    const char *group, *where; /* never NULL */
    enum suspicion suspicion;
    int64_t awaited;   /* the latest collective that some rank of its group waits in, or 0 */
    int at_same_place; /* how many are as suspect and have the same `where` */
};

static bool is_waiting(const struct suspect_candidate *candidate)
{
    return candidate->group && candidate->entered > candidate->completed;
}

static int by_group(const void *left, const void *right)
{
    const struct ranked_candidate *a = left;
    const struct ranked_candidate *b = right;
    return strcmp(a->group, b->group);
}

/* The most suspect come first. */
static int by_suspicion_and_place(const void *left, const void *right)
{
    const struct ranked_candidate *a = left;
    const struct ranked_candidate *b = right;
    if (a->suspicion != b->suspicion)
        return (int)b->suspicion - (int)a->suspicion;
    return strcmp(a->where, b->where);
}

static enum suspicion suspicion_of(const struct suspect_candidate *candidate, int64_t awaited)
{
    if (awaited > 0 && candidate->group && candidate->entered < awaited)
        return SUSPICION_BEHIND;
    /* NCCL's calls return at once, so a rank that waits in one may be at any line. */
    if (is_waiting(candidate) || candidate->suspicion <= SUSPICION_WAITING)
        return candidate->was_stopped ? SUSPICION_WAITING : SUSPICION_NONE;
    return candidate->suspicion;
}

static void compare_within_groups(struct ranked_candidate *all, int count)
{
    qsort(all, (size_t)count, sizeof *all, by_group);
    for (int first = 0, end = 0; first < count; first = end) {
        int64_t awaited = 0;
        for (; end < count && by_group(&all[first], &all[end]) == 0; end++) {
            const struct suspect_candidate *candidate = all[end].candidate;
            int64_t next = candidate->completed < 0 ? 1 : candidate->completed + 1;
            if (is_waiting(candidate) && next > awaited)
                awaited = next;
        }
        for (int i = first; i < end; i++) {
            all[i].awaited = awaited;
            all[i].suspicion = suspicion_of(all[i].candidate, awaited);
        }
    }
}

/* Sorts them, and returns the size of the smallest set of the most suspect that share a place. */
static int count_by_place(struct ranked_candidate *all, int count)
{
    int fewest = INT_MAX;
    qsort(all, (size_t)count, sizeof *all, by_suspicion_and_place);
    for (int first = 0, end = 0; first < count; first = end) {
        while (end < count && by_suspicion_and_place(&all[first], &all[end]) == 0)
            end++;
        for (int i = first; i < end; i++)
            all[i].at_same_place = end - first;
        if (all[first].suspicion == all[0].suspicion && end - first < fewest)
            fewest = end - first;
    }
    return fewest;
}

static const char *finish_ranks(struct buffer *ranks, struct arena *arena)
{
    return ranges_normalize(arena, buffer_finish(ranks, arena));
}

static struct failure_suspect find_suspect(struct arena *arena, const struct node_failure *nodes,
                                           int node_count)
{
    struct ranked_candidate *all = NULL;
    int count = 0;
    for (int node = 0; node < node_count; node++) {
        for (int i = 0; i < nodes[node].candidate_count; i++) {
            const struct suspect_candidate *candidate = &nodes[node].candidates[i];
            *ARRAY_ADD(arena, all, count) = (struct ranked_candidate){
                .candidate = candidate,
                .group = candidate->group ? candidate->group : "",
                .where = candidate->where ? candidate->where : "",
            };
        }
    }
    if (!all)
        return (struct failure_suspect){0};
    compare_within_groups(all, count);
    int fewest = count_by_place(all, count);
    if (all[0].suspicion == SUSPICION_NONE)
        return (struct failure_suspect){0};
    enum suspicion highest = all[0].suspicion;

    const struct ranked_candidate *lowest = NULL;
    struct buffer ranks = {0};
    struct buffer other_stopped = {0};
    for (int i = 0; i < count; i++) {
        const struct suspect_candidate *candidate = all[i].candidate;
        /* Where stacks are all there is to go by, the larger set of ranks waits for the smaller. */
        if (all[i].suspicion == highest &&
            (highest >= SUSPICION_STUCK || all[i].at_same_place == fewest)) {
            buffer_printf(&ranks, ",%d", candidate->worker.rank);
            if (!lowest || candidate->worker.rank < lowest->candidate->worker.rank)
                lowest = &all[i];
        } else if (candidate->was_stopped) {
            buffer_printf(&other_stopped, ",%d", candidate->worker.rank);
        }
    }
    lowest = lowest ? lowest : all;
    return (struct failure_suspect){
        .ranks = finish_ranks(&ranks, arena),
        .other_stopped = finish_ranks(&other_stopped, arena),
        .worker = lowest->candidate->worker,
        .where = lowest->where,
        .was_stopped = lowest->candidate->was_stopped,
        .is_outside = highest >= SUSPICION_OUTSIDE,
        .awaited = highest == SUSPICION_BEHIND ? lowest->awaited : 0,
    };
}

/* Merging */

/* The ranks other than the cause. */
struct other_ranks {
    struct buffer followed, also_failed, stopped;
    struct failure_error_groups errors;
};

static void add_ranks(struct buffer *list, const char *ranks)
{
    if (ranks)
        buffer_printf(list, ",%s", ranks);
}

static void add_other_ranks(struct other_ranks *others, const struct failure *failure)
{
    add_ranks(&others->followed, failure->followed);
    add_ranks(&others->also_failed, failure->also_failed);
    add_ranks(&others->stopped, failure->stopped);
    for (int i = 0; i < failure->error_count; i++)
        failure_errors_add(&others->errors, failure->errors[i].ranks, failure->errors[i].exception);
}

/* For a node's own pick that is not the job's cause. */
static void add_rejected_cause(struct arena *arena, struct other_ranks *others,
                               const struct node_failure *node)
{
    const struct failure_cause *cause = &node->failure.cause;
    enum cause_priority priority = node->evidence.priority;
    const char *rank = arena_printf(arena, "%d", cause->worker.rank);
    add_ranks(priority >= CAUSE_UNKNOWN_ERROR ? &others->also_failed : &others->followed, rank);
    if (priority >= CAUSE_UNKNOWN_ERROR ||
        (priority == CAUSE_BROKEN_CONNECTION && cause->exception))
        failure_errors_add(&others->errors, rank, cause->exception);
}

/* One on the victim's own node is preferred. */
static const struct failure_cause *find_early_exit(const struct node_failure *nodes, int count,
                                                   int chosen)
{
    if (nodes[chosen].early_exit.reason == REASON_LEFT_EARLY)
        return &nodes[chosen].early_exit;
    for (int i = 0; i < count; i++)
        if (nodes[i].early_exit.reason == REASON_LEFT_EARLY)
            return &nodes[i].early_exit;
    return NULL;
}

static struct failure merge(struct arena *arena, const struct node_failure *nodes, int count,
                            int chosen)
{
    struct failure merged = nodes[chosen].failure;
    struct other_ranks others = {0};
    add_other_ranks(&others, &merged);
    for (int i = 0; i < count; i++) {
        if (i == chosen)
            continue;
        if (nodes[i].evidence.priority != CAUSE_NONE)
            add_rejected_cause(arena, &others, &nodes[i]);
        add_other_ranks(&others, &nodes[i].failure);
    }

    const struct failure_cause *early_exit = find_early_exit(nodes, count, chosen);
    if (failure_is_unexplained(&merged) && early_exit) {
        struct failure_cause victim = merged.cause;
        buffer_printf(&others.followed, ",%d", victim.worker.rank);
        merged.cause = *early_exit;
        merged.cause.exception = victim.exception;
        merged.cause.lines = victim.lines;
    } else if (failure_is_unexplained(&merged)) {
        merged.suspect = find_suspect(arena, nodes, count);
    }

    merged.followed = finish_ranks(&others.followed, arena);
    merged.also_failed = finish_ranks(&others.also_failed, arena);
    merged.stopped = finish_ranks(&others.stopped, arena);
    failure_errors_finish(&others.errors, arena, &merged);
    return merged;
}

struct root_cause root_cause_merge(struct arena *arena, const struct node_failure *nodes, int count,
                                   const struct failure *hang)
{
    int chosen = root_cause_choose_node(nodes, count);
    /* A rank that raised and never exited explains a hang better than the stacks do. */
    if (hang && (chosen < 0 || nodes[chosen].failure.cause.reason != REASON_STUCK_RAISING)) {
        struct root_cause root = {
            .failure = *hang,
            .blamed_node = hang->hang.is_clear ? hang->cause.worker.node_rank : -1,
        };
        root.failure.status = STATUS_TIMED_OUT;
        return root;
    }
    return (struct root_cause){
        .failure = merge(arena, nodes, count, chosen),
        .blamed_node = nodes[chosen].evidence.priority >= CAUSE_UNKNOWN_ERROR ? chosen : -1,
    };
}
