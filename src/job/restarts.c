#include "job/restarts.h"

#include "base/bitset.h"

enum {
    MAX_BACKOFF = 30000
};

static millis next_backoff(struct restart_count *count, const struct restart_config *rules,
                           millis duration)
{
    millis pause = rules->backoff;
    if (duration >= rules->steady_after)
        count->crashes_in_a_row = 0;
    if (count->crashes_in_a_row++ == 0)
        return 0;
    for (int crash = 2; crash < count->crashes_in_a_row && pause && pause < MAX_BACKOFF; crash++)
        pause = clock_earlier(pause * 2, MAX_BACKOFF);
    return pause;
}

static bool is_fatal(const struct restart_config *rules, int status)
{
    struct bitset fatal = {0};
    return rules->fatal_statuses && bitset_parse(&fatal, rules->fatal_statuses, MAX_EXIT_STATUS) &&
           bitset_has(&fatal, status);
}

struct restart_decision restart_decide(struct restart_count *count,
                                       const struct restart_config *rules,
                                       struct failed_attempt attempt)
{
    struct restart_decision decision = {
        .status = attempt.status,
        .is_rerun = rules->rerun_status && attempt.status == rules->rerun_status,
    };
    if (!decision.is_rerun && (count->restarts >= rules->max_restarts || attempt.trained)) {
        decision.outcome = OUTCOME_FAILED;
        decision.status = rules->failure_status ? rules->failure_status : attempt.status;
    } else if (is_fatal(rules, attempt.status)) {
        decision.outcome = OUTCOME_FATAL_STATUS;
    } else {
        count->restarts += !decision.is_rerun;
        decision.delay = next_backoff(count, rules, attempt.duration);
    }
    return decision;
}
