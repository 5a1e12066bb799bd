#include "supervise/absence.h"

#include "base/log.h"

static bool trainers_go_on(const struct attempt *attempt)
{
    return attempt->started > 0 && spec_trainers(attempt->supervisor->spec) > 0 &&
           !attempt->has_failure && !attempt->ends[0].sent_signal &&
           attempt_completion(attempt) == COMPLETION_NONE;
}

/* Paddle's own servers make no report, and exit just before their trainers. Hence the delay. */
static bool may_not_have_served(const struct attempt *attempt, int local_rank)
{
    const struct worker *worker = &attempt->workers[local_rank];
    return attempt->plan->workers[local_rank].role_rank.role == ROLE_SERVER &&
           !attempt_is_running(attempt, local_rank) && !worker->is_missed &&
           !worker->report.has_state;
}

millis absence_review(struct attempt *attempt)
{
    if (!trainers_go_on(attempt))
        return NEVER;
    millis next = NEVER;
    for (int i = 0; i < attempt->started; i++) {
        if (!may_not_have_served(attempt, i))
            continue;
        struct worker *server = &attempt->workers[i];
        millis due = server->ended_at + attempt->supervisor->spec->lifecycle.helper_timeout;
        server->is_missed = clock_now() >= due;
        if (server->is_missed)
            log_warning(
                "%s has exited with 0, and the trainers may be waiting for it; does the script "
                "start its server?",
                role_rank_name(&attempt->arena, attempt->plan->workers[i].role_rank));
        else
            next = clock_earlier(next, due);
    }
    return next;
}
