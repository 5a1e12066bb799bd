#include "job/restarts.h"

#include "base/bitset.h"

enum {
    MAX_BACKOFF = 30000
};

static millis next_backoff(struct restart_count *count, const struct restart_config *config,
                           millis duration)
{
    millis pause = config->backoff;
    if (duration >= config->steady_after)
        count->crashes_in_a_row = 0;
    if (count->crashes_in_a_row++ == 0)
        return 0;
    for (int crash = 2; crash < count->crashes_in_a_row && pause && pause < MAX_BACKOFF; crash++)
        pause = clock_earlier(pause * 2, MAX_BACKOFF);
    return pause;
}

static bool is_fatal(const struct restart_config *config, int status)
{
    struct bitset fatal = {0};
    return config->fatal_statuses &&
           bitset_parse(&fatal, config->fatal_statuses, MAX_EXIT_STATUS) &&
           bitset_has(&fatal, status);
}

struct restart_decision restart_decide(struct restart_count *count,
                                       const struct restart_config *config,
                                       struct failed_attempt attempt)
{
    struct restart_decision decision = {
        .status = attempt.status,
        .is_rerun = config->rerun_status && attempt.status == config->rerun_status,
    };
    if (!decision.is_rerun && (count->restarts >= config->max_restarts || attempt.trained)) {
        decision.outcome = OUTCOME_FAILED;
        decision.status = config->failure_status ? config->failure_status : attempt.status;
    } else if (is_fatal(config, attempt.status)) {
        decision.outcome = OUTCOME_FATAL_STATUS;
    } else {
        count->restarts += !decision.is_rerun;
        decision.delay = next_backoff(count, config, attempt.duration);
    }
    return decision;
}
