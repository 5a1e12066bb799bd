#include "supervise/revival.h"

#include "base/json.h"
#include "base/log.h"
#include "base/signals.h"

#include <signal.h>
#include <time.h>

static bool has_restart_left(const struct attempt *attempt, const struct worker_end *end)
{
    struct restart_config rules = attempt->supervisor->spec->restarts;
    struct restart_count count = {attempt->generation->restarts + attempt->server_restarts};
    struct failed_attempt failure = {end->signal ? STATUS_SIGNAL_BASE + end->signal
                                                 : end->exit_code};
    rules.max_restarts = attempt->generation->max_restarts;
    struct restart_decision decision = restart_decide(&count, &rules, failure);
    return decision.outcome == OUTCOME_OPEN && !decision.is_rerun;
}

static const char *time_of_day(struct arena *arena, double seconds)
{
    char text[32];
    struct tm parts;
    strftime(text, sizeof text, "%T", localtime_r(&(time_t){(time_t)seconds}, &parts));
    return arena_strdup(arena, text);
}

static void tell(struct attempt *attempt, int local_rank, struct worker_end end)
{
    const struct server_report *report = &attempt->workers[local_rank].report;
    struct arena *arena = &attempt->arena;
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    const char *checkpoint = report->checkpoint;
    double since = report->since;
    double now = clock_wall();
    int restarts = attempt->generation->restarts + attempt->server_restarts;
    events_add(attempt->supervisor->events, "server_restarted",
               json_pack("{si si si si si so sf sf}", "attempt", attempt->generation->number,
                         "rank", plan->rank, "server", plan->role_rank.index, "pid",
                         (int)attempt->workers[local_rank].pid, "restarts", restarts, "checkpoint",
                         json_text(checkpoint), "lost_from", since, "lost_to", now));
    log_warning(
        "%s %s, and starts again alone from %s (restart %d of %d); its updates of the %.1f s from "
        "%s to %s are lost",
        role_rank_name(arena, plan->role_rank),
        end.signal ? arena_printf(arena, "was killed by %s", signal_name(end.signal))
                   : arena_printf(arena, "exited with status %d", end.exit_code),
        checkpoint ? arena_printf(arena, "the checkpoint at %s", checkpoint)
                   : "empty tables, with no checkpoint yet",
        restarts, attempt->generation->max_restarts, now - since, time_of_day(arena, since),
        time_of_day(arena, now));
}

bool revive_server(struct attempt *attempt, int local_rank)
{
    struct worker *worker = &attempt->workers[local_rank];
    struct worker_end end = attempt->ends[local_rank];
    /* While saves fail, more would be lost than the interval that the user has accepted. */
    if (!worker->report.restarts_alone || attempt->saves_fail || !has_restart_left(attempt, &end))
        return false;
    /* Behind a wrapper script that has died, the server itself may still hold the port. */
    kill(-worker->pid, SIGKILL);
    env_set_int(&attempt->plan->workers[local_rank].variables, "LONGBOAT_RESTART_COUNT",
                attempt->generation->restarts + attempt->server_restarts + 1);
    if (!attempt_start_again(attempt, local_rank))
        return false;
    worker->is_revived = true;
    attempt->server_restarts++;
    tell(attempt, local_rank, end);
    return true;
}
