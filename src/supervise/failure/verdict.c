#include "supervise/failure/verdict.h"

#include "base/error.h"

#include <signal.h>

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
bool worker_is_victim(const struct worker_end *end)
{
    int status = status_of(end);
    bool gave_up = status <= STATUS_SIGNAL_BASE || status >= STATUS_SIGNAL_BASE + NSIG ||
                   status == STATUS_SIGNAL_BASE + SIGABRT || status == STATUS_SIGNAL_BASE + SIGPIPE;
    return worker_failed(end) && gave_up && end->diagnosis.symptom != SYMPTOM_NONE;
}

/* Freeing memory or dumping core can take longer than the peers need to notice and die. */
static bool crashed_unprompted(const struct worker_end *end)
{
    return end->signal && end->signal != end->sent_signal && end->signal != SIGTERM &&
           end->signal != SIGABRT && end->signal != SIGINT;
}

static enum claim claim_of(const struct worker_end *end)
{
    if (end->sent_signal)
        return end->had_raised || crashed_unprompted(end) ? CLAIM_FAILED_SLOWLY : CLAIM_NONE;
    if (!worker_failed(end))
        return CLAIM_NONE;
    if (!worker_is_victim(end))
        return CLAIM_FAILED_FIRST_HAND;
    return end->diagnosis.symptom == SYMPTOM_CONNECTION ? CLAIM_BROKEN_CONNECTION : CLAIM_VICTIM;
}

static int best_claimant(const struct worker_end *ends, int count, enum company company)
{
    int best = -1;
    bool failed_unasked = company == COMPANY_IN_TROUBLE;
    for (int i = 0; i < count; i++) {
        enum claim claim = claim_of(&ends[i]);
        failed_unasked = failed_unasked || (worker_failed(&ends[i]) && !ends[i].sent_signal);
        if (claim != CLAIM_NONE &&
            (best < 0 || claim < claim_of(&ends[best]) ||
             (claim == claim_of(&ends[best]) && ends[i].order < ends[best].order)))
            best = i;
    }
    return failed_unasked ? best : -1;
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
    enum claim claim = verdict->claim = claim_of(end);
    verdict->status = status_of(end);
    if (claim == CLAIM_FAILED_SLOWLY && !crashed_unprompted(end)) {
        verdict->reason = REASON_STUCK_RAISING;
        verdict->status = UNCAUGHT_EXCEPTION_STATUS;
    } else if (claim == CLAIM_VICTIM && verdict->leaver >= 0) {
        verdict->reason = REASON_LEFT_EARLY;
        verdict->cause = verdict->leaver;
    } else if (claim == CLAIM_VICTIM && has_peers) {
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
    bool raised = !end->signal && end->exit_code && end->diagnosis.ends_in_exception;
    return raised || end->had_raised ? &verdict->also_failed : &verdict->stopped;
}

struct verdict verdict_reach(const struct worker_end *ends, int count, enum company company)
{
    int cause = best_claimant(ends, count, company);
    struct verdict verdict = {.cause = cause,
                              .witness = cause,
                              .claim = CLAIM_NONE,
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
