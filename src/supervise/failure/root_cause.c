#include "supervise/failure/root_cause.h"

#include "base/error.h"

#include <limits.h>
#include <signal.h>
#include <stdlib.h>

enum {
    UNCAUGHT_EXCEPTION_STATUS = 1
};

bool worker_failed(const struct worker_end *end)
{
    return end->order > 0 && (end->signal || end->exit_code);
}

static int status_of(const struct worker_end *end)
{
    return end->signal ? STATUS_SIGNAL_BASE + end->signal : end->exit_code;
}

/* Frameworks give up by raising or by aborting. What a rank printed does not explain a SIGKILL. */
static bool gave_up(const struct worker_end *end)
{
    int status = status_of(end);
    return status <= STATUS_SIGNAL_BASE || status >= STATUS_SIGNAL_BASE + NSIG ||
           status == STATUS_SIGNAL_BASE + SIGABRT || status == STATUS_SIGNAL_BASE + SIGPIPE;
}

static bool failed_unasked(const struct worker_end *end)
{
    return worker_failed(end) && !end->sent_signal;
}

bool worker_is_victim(const struct worker_end *end)
{
    return (end->had_raised || (worker_failed(end) && gave_up(end))) &&
           end->diagnosis.symptom != SYMPTOM_NONE;
}

enum failure_kind worker_failure_kind(const struct worker_end *end)
{
    if (!worker_is_victim(end))
        return FAILURE_OWN;
    return end->diagnosis.symptom == SYMPTOM_PEER_LATE ? FAILURE_LATE_PEER : FAILURE_LOST_PEER;
}

/* Freeing memory or dumping core can take longer than the peers need to notice and die. */
static bool crashed_unprompted(const struct worker_end *end)
{
    return end->signal && end->signal != end->sent_signal && end->signal != SIGTERM &&
           end->signal != SIGABRT && end->signal != SIGINT;
}

static enum cause_priority claim_by_wording(const struct diagnosis *diagnosis)
{
    if (diagnosis->symptom == SYMPTOM_NONE)
        return diagnosis->is_own ? CAUSE_OWN_ERROR : CAUSE_UNKNOWN_ERROR;
    return diagnosis->symptom == SYMPTOM_CONNECTION ? CAUSE_BROKEN_CONNECTION : CAUSE_VICTIM;
}

static struct evidence evidence_of(const struct worker_end *end)
{
    const struct diagnosis *diagnosis = &end->diagnosis;
    struct evidence evidence = {.claim = CAUSE_NONE,
                                .began_after = end->began_after,
                                .began_by = end->began_by,
                                .is_silent = true,
                                .order = end->order ? end->order : INT_MAX};
    if (end->had_raised || (failed_unasked(end) && gave_up(end))) {
        evidence.claim = claim_by_wording(diagnosis);
        evidence.is_silent = !diagnosis->exception || diagnosis->is_bare_crash;
        evidence.is_proven_victim = evidence.claim == CAUSE_VICTIM && !diagnosis->is_scripted;
    } else if (failed_unasked(end)) {
        evidence.claim = CAUSE_OWN_ERROR;
    } else if (end->may_have_raised || crashed_unprompted(end)) {
        evidence.claim = CAUSE_UNKNOWN_ERROR;
    }
    return evidence;
}

static int find_cause(const struct worker_end *ends, int count, enum company company)
{
    struct evidence *all = xcalloc((size_t)count, sizeof *all);
    bool has_failed = company == COMPANY_IN_TROUBLE;
    for (int i = 0; i < count; i++) {
        all[i] = evidence_of(&ends[i]);
        has_failed |= failed_unasked(&ends[i]) || ends[i].is_overdue;
    }
    int cause = has_failed ? evidence_choose(all, count) : -1;
    free(all);
    return cause;
}

/* A rank that exits 0 closes its connections first, so its victim may well be gone before it. */
static int first_to_leave(const struct worker_end *ends, int count)
{
    int first = -1;
    for (int i = 0; i < count; i++)
        if (ends[i].order > 0 && !worker_failed(&ends[i]) && !ends[i].sent_signal &&
            !ends[i].helper && (first < 0 || ends[i].order < ends[first].order))
            first = i;
    return first;
}

static void explain(struct verdict *verdict, const struct worker_end *ends, bool has_peers)
{
    const struct worker_end *end = &ends[verdict->cause];
    verdict->evidence = evidence_of(end);
    enum cause_priority claim = verdict->evidence.claim;
    bool was_stopped = end->had_raised || (end->may_have_raised && !crashed_unprompted(end));
    verdict->status = was_stopped ? UNCAUGHT_EXCEPTION_STATUS : status_of(end);
    if (was_stopped)
        verdict->reason = REASON_STUCK_RAISING;
    if (claim == CAUSE_VICTIM && verdict->leaver >= 0) {
        verdict->reason = REASON_LEFT_EARLY;
        verdict->cause = verdict->leaver;
    } else if (claim == CAUSE_VICTIM && has_peers) {
        bool late = end->diagnosis.symptom == SYMPTOM_PEER_LATE;
        verdict->reason = late ? REASON_TIMED_OUT : REASON_LOST_PEER;
    }
}

/* A worker may be half-way out with an error of its own when our signal reaches it. */
static struct bitset *group_of(struct verdict *verdict, const struct worker_end *end)
{
    if (worker_is_victim(end))
        return &verdict->followed;
    if (!end->sent_signal)
        return worker_failed(end) ? &verdict->also_failed : NULL;
    bool raised = end->exit_code == UNCAUGHT_EXCEPTION_STATUS
                      ? end->diagnosis.exception != NULL
                      : end->exit_code && end->diagnosis.ends_in_exception;
    return raised || end->had_raised || end->may_have_raised ? &verdict->also_failed
                                                             : &verdict->stopped;
}

struct verdict verdict_reach(const struct worker_end *ends, int count, enum company company)
{
    int cause = find_cause(ends, count, company);
    struct verdict verdict = {.cause = cause,
                              .witness = cause,
                              .evidence.claim = CAUSE_NONE,
                              .leaver = first_to_leave(ends, count)};
    if (cause >= 0)
        explain(&verdict, ends, count > 1 || company != COMPANY_NONE);
    for (int i = 0; i < count; i++) {
        struct bitset *group = i == verdict.cause ? NULL : group_of(&verdict, &ends[i]);
        if (group)
            bitset_add(group, i);
    }
    return verdict;
}
