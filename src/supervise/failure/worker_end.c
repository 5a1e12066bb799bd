#include "supervise/failure/worker_end.h"

#include "base/error.h"
#include "job/root_cause.h"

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

static int exit_status(const struct worker_end *end)
{
    return end->signal ? STATUS_SIGNAL_BASE + end->signal : end->exit_code;
}

/* Frameworks give up by raising or by aborting. What a rank printed does not explain a SIGKILL. */
static bool raised_or_aborted(const struct worker_end *end)
{
    int status = exit_status(end);
    return status <= STATUS_SIGNAL_BASE || status >= STATUS_SIGNAL_BASE + NSIG ||
           status == STATUS_SIGNAL_BASE + SIGABRT || status == STATUS_SIGNAL_BASE + SIGPIPE;
}

static bool failed_by_itself(const struct worker_end *end)
{
    return worker_failed(end) && !end->sent_signal;
}

static bool is_victim(const struct worker_end *end)
{
    return (end->had_raised || (worker_failed(end) && raised_or_aborted(end))) &&
           end->diagnosis.symptom != SYMPTOM_NONE;
}

/* Freeing memory or dumping core can take longer than the peers need to notice and die, so a crash
 * counts even if Longboat has signalled the worker since. */
static bool crashed(const struct worker_end *end)
{
    return end->signal && end->signal != end->sent_signal && end->signal != SIGTERM &&
           end->signal != SIGABRT && end->signal != SIGINT;
}

static bool was_stuck_raising(const struct worker_end *end)
{
    return end->had_raised || (end->may_have_raised && !crashed(end));
}

enum failure_kind worker_failure_kind(const struct worker_end *end)
{
    if (!is_victim(end))
        return FAILURE_OWN;
    return end->diagnosis.symptom == SYMPTOM_PEER_LATE ? FAILURE_LATE_PEER : FAILURE_LOST_PEER;
}

static enum cause_priority priority_of_error(const struct diagnosis *diagnosis)
{
    if (diagnosis->symptom == SYMPTOM_NONE)
        return diagnosis->is_own ? CAUSE_OWN_ERROR : CAUSE_UNKNOWN_ERROR;
    return diagnosis->symptom == SYMPTOM_CONNECTION ? CAUSE_BROKEN_CONNECTION : CAUSE_VICTIM;
}

struct evidence worker_evidence(const struct worker_end *end)
{
    const struct diagnosis *diagnosis = &end->diagnosis;
    struct evidence evidence = {.began_after = end->began_after,
                                .began_by = end->began_by,
                                .is_silent = true,
                                .order = end->order ? end->order : INT_MAX};
    if (end->had_raised || (failed_by_itself(end) && raised_or_aborted(end))) {
        evidence.priority = priority_of_error(diagnosis);
        evidence.is_silent = !diagnosis->exception || diagnosis->is_bare_crash;
        evidence.is_proven_victim = evidence.priority == CAUSE_VICTIM && !diagnosis->is_user_raised;
    } else if (failed_by_itself(end)) {
        evidence.priority = CAUSE_OWN_ERROR;
    } else if (end->may_have_raised || crashed(end)) {
        evidence.priority = CAUSE_UNKNOWN_ERROR;
    }
    return evidence;
}

enum failure_reason worker_failure_reason(const struct worker_end *end, bool has_peers)
{
    if (has_peers && worker_evidence(end).priority == CAUSE_VICTIM)
        return end->diagnosis.symptom == SYMPTOM_PEER_LATE ? REASON_TIMED_OUT : REASON_LOST_PEER;
    return was_stuck_raising(end) ? REASON_STUCK_RAISING : REASON_EXIT;
}

int worker_failure_status(const struct worker_end *end)
{
    return was_stuck_raising(end) ? UNCAUGHT_EXCEPTION_STATUS : exit_status(end);
}

int worker_find_cause(const struct worker_end *ends, int count, bool failed_elsewhere)
{
    struct evidence *all = xcalloc((size_t)count, sizeof *all);
    bool has_failed = failed_elsewhere;
    for (int i = 0; i < count; i++) {
        all[i] = worker_evidence(&ends[i]);
        has_failed |= failed_by_itself(&ends[i]) || ends[i].is_overdue;
    }
    int cause = has_failed ? root_cause_choose(all, count) : -1;
    free(all);
    return cause;
}

/* A rank that exits 0 closes its connections first, so its victim may well be gone before it. */
int worker_find_early_exit(const struct worker_end *ends, int count)
{
    int first = -1;
    for (int i = 0; i < count; i++)
        if (ends[i].order > 0 && !worker_failed(&ends[i]) && !ends[i].sent_signal &&
            !ends[i].is_helper && (first < 0 || ends[i].order < ends[first].order))
            first = i;
    return first;
}

enum worker_fate worker_fate(const struct worker_end *end)
{
    if (is_victim(end))
        return FATE_FOLLOWED;
    if (!end->sent_signal)
        return worker_failed(end) ? FATE_ALSO_FAILED : FATE_SUCCEEDED;
    /* It may have been half-way out with an error of its own when our signal reached it. */
    bool raised = end->exit_code == UNCAUGHT_EXCEPTION_STATUS
                      ? end->diagnosis.exception != NULL
                      : end->exit_code && end->diagnosis.ends_in_exception;
    return raised || end->had_raised || end->may_have_raised ? FATE_ALSO_FAILED : FATE_STOPPED;
}
