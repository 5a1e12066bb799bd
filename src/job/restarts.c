#include "job/restarts.h"

#include "base/bitset.h"

#include <string.h>

enum {
    MAX_BACKOFF = 30000,
    MINUTE = 60 * 1000,
    HOUR = 60 * MINUTE,
};

static void remove_group(struct recent_restarts *recent, int at)
{
    recent->count--;
    memmove(&recent->groups[at], &recent->groups[at + 1],
            (size_t)(recent->count - at) * sizeof *recent->groups);
}

static int add_counts(int a, int b)
{
    return b < MAX_RESTARTS - a ? a + b : MAX_RESTARTS;
}

/* The two neighbours with the fewest restarts become one, which keeps the groups even. */
static void make_room(struct recent_restarts *recent)
{
    struct restart_group *groups = recent->groups;
    int best = 0;
    for (int i = 1; i + 1 < recent->count; i++)
        if (groups[i].restarts + groups[i + 1].restarts <
            groups[best].restarts + groups[best + 1].restarts)
            best = i;
    groups[best + 1].restarts = add_counts(groups[best].restarts, groups[best + 1].restarts);
    remove_group(recent, best);
}

void recent_restarts_add(struct recent_restarts *recent, struct restart_group added, millis now)
{
    while (recent->count > 0 && recent->groups[0].until <= now)
        remove_group(recent, 0);
    if (added.until <= now)
        return;
    if (recent->count == MAX_RESTART_GROUPS)
        make_room(recent);
    int at = recent->count++;
    for (; at > 0 && recent->groups[at - 1].until > added.until; at--)
        recent->groups[at] = recent->groups[at - 1];
    recent->groups[at] = added;
}

int recent_restarts_count(const struct recent_restarts *recent, millis now)
{
    int restarts = 0;
    for (int i = 0; i < recent->count; i++)
        if (recent->groups[i].until > now)
            restarts = add_counts(restarts, recent->groups[i].restarts);
    return restarts;
}

struct recent_restarts recent_restarts_export(const struct recent_restarts *recent, millis now)
{
    struct recent_restarts exported = *recent;
    for (int i = 0; i < exported.count; i++)
        exported.groups[i].until = clock_later(exported.groups[i].until - now, 0);
    return exported;
}

void recent_restarts_import(struct recent_restarts *recent, const struct recent_restarts *exported,
                            millis now)
{
    for (int i = 0; i < exported->count; i++) {
        const struct restart_group *group = &exported->groups[i];
        recent_restarts_add(recent, (struct restart_group){group->restarts, now + group->until},
                            now);
    }
}

int restarts_used(const struct restart_count *count, const struct restart_config *config,
                  millis now)
{
    return config->window ? recent_restarts_count(&count->recent, now) : count->restarts;
}

const char *restart_window_text(struct arena *arena, millis window)
{
    if (window == 0)
        return "";
    if (window % HOUR == 0)
        return arena_printf(arena, " within %lld h", (long long)(window / HOUR));
    if (window % MINUTE == 0)
        return arena_printf(arena, " within %lld min", (long long)(window / MINUTE));
    return arena_printf(arena, " within %g s", clock_seconds(window));
}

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
    millis now = attempt.ended_at;
    bool is_over = restarts_used(count, config, now) >= config->max_restarts || attempt.trained;
    decision.is_repeated = attempt.is_repeated && !config->always && !is_over &&
                           !decision.is_rerun && !is_fatal(config, attempt.status);
    if ((is_over && !decision.is_rerun) || decision.is_repeated) {
        decision.outcome = OUTCOME_FAILED;
        decision.status = config->failure_status ? config->failure_status : attempt.status;
    } else if (is_fatal(config, attempt.status)) {
        decision.outcome = OUTCOME_FATAL_STATUS;
    } else {
        count->restarts = add_counts(count->restarts, !decision.is_rerun);
        if (!decision.is_rerun)
            recent_restarts_add(&count->recent, (struct restart_group){1, now + config->window},
                                now);
        decision.delay = next_backoff(count, config, attempt.duration);
    }
    return decision;
}
