#include "supervise/narration.h"

#include "base/json.h"
#include "base/say.h"
#include "base/signals.h"
#include "base/text.h"
#include "observe/failure_report.h"
#include "supervise/failure/error_file.h"
#include "supervise/failure/inquest.h"
#include "supervise/stopping.h"

#include <signal.h>

static const char *const outcome_names[] = {
    [OUTCOME_OPEN] = "restart",          [OUTCOME_SUCCEEDED] = "succeeded",
    [OUTCOME_FAILED] = "failed",         [OUTCOME_FATAL_STATUS] = "fatal_status",
    [OUTCOME_SIGNALLED] = "signalled",   [OUTCOME_START_FAILED] = "start_failed",
    [OUTCOME_UNKILLABLE] = "unkillable",
};

static double seconds_left(const struct lifecycle *lifecycle)
{
    millis left = lifecycle->deadline - clock_now();
    return left > 0 ? clock_seconds(left) : 0;
}

static json_t *describe_roles(const struct job_spec *spec)
{
    struct role_counts counts = spec_roles(spec);
    json_t *roles = json_object();
    for (enum role role = ROLE_TRAINER; role < ROLE_COUNT; role++)
        if (counts.of[role] > 0)
            json_object_set_new(roles, role_name(role), json_integer(counts.of[role]));
    return roles;
}

void narrate_job_start(const struct attempt_context *context, pid_t launcher)
{
    const struct job_spec *spec = context->spec;
    events_add(context->events, "job_started",
               json_pack("{ss ss ss so so si so si si si si so so}", "longboat", LONGBOAT_VERSION,
                         "name", spec->name, "dialect", spec->dialect->name, "job_id",
                         json_text(spec->job_id), "host", json_text(spec->host), "pid",
                         (int)launcher, "script", json_text(spec->command.script), "nodes",
                         spec->nodes.hosts.count, "node_rank", spec->nodes.self, "workers",
                         spec->workers, "max_restarts", spec->lifecycle.max_restarts, "log_dir",
                         json_text(context->folders->logs), "roles", describe_roles(spec)));
}

void narrate_signal_received(const struct attempt_context *context,
                             const struct lifecycle *lifecycle, int signal)
{
    events_add(context->events, "signal_received", json_pack("{si}", "signal", signal));
    if (!lifecycle->stop_signal && lifecycle->phase < PHASE_STOPPING)
        say(SAY_INFO, "received %s; the workers have %g s to exit%s", signal_name(signal),
            clock_seconds(lifecycle->rules->shutdown_timeout),
            signal == SIGINT ? " (Ctrl-C again kills them now)" : "");
}

void narrate_signal_sent(const struct attempt *attempt, int signal)
{
    events_add(attempt->context->events, "workers_signalled",
               json_pack("{si si}", "attempt", attempt->generation.number, "signal", signal));
}

void narrate_wait(struct attempt *attempt, const struct lifecycle *lifecycle)
{
    const char *survivors = stopping_describe_survivors(attempt);
    double left = seconds_left(lifecycle);
    if (lifecycle->phase == PHASE_SEEKING_CAUSE)
        say(SAY_INFO, "a rank has lost its peers; waiting %.0f s more for %s to show why", left,
            survivors);
    else if (lifecycle->phase == PHASE_WINDING_DOWN)
        say(SAY_INFO,
            "the trainers have finished; waiting %.0f s more for %s to exit (--server-timeout)",
            left, survivors);
    else if (lifecycle->phase == PHASE_STOPPING)
        say(SAY_INFO,
            "waiting for %s to exit after %s; SIGKILL follows in %.0f s (--shutdown-timeout)",
            survivors, signal_name(lifecycle->passed_signal), left);
    else
        say(SAY_WARNING, "waiting %.0f s more for %s to die of SIGKILL (--kill-timeout)", left,
            survivors);
}

void narrate_kill(struct attempt *attempt, const struct lifecycle *lifecycle)
{
    if (attempt->killing || lifecycle->outcome == OUTCOME_START_FAILED)
        return;
    attempt->killing = true;
    say(SAY_WARNING, "killing %s", stopping_describe_survivors(attempt));
    narrate_signal_sent(attempt, SIGKILL);
}

static void pass_on_error_file(struct attempt *attempt, const struct verdict *verdict,
                               const json_t *findings)
{
    const char *destination =
        env_get_or(&attempt->context->spec->inherited, "TORCHELASTIC_ERROR_FILE", NULL);
    if (destination)
        error_file_pass_on(attempt->plan->workers[verdict->witness].error_file, destination,
                           verdict->status, failure_report(&attempt->arena, findings));
}

json_t *narrate_findings(struct attempt *attempt, const struct verdict *verdict,
                         const struct lifecycle *lifecycle)
{
    /* A scheduler's signal may have reached a worker before it reached the launcher. */
    if (verdict->cause < 0 || lifecycle->outcome == OUTCOME_START_FAILED ||
        (lifecycle->stop_signal && verdict->status == STATUS_SIGNAL_BASE + lifecycle->stop_signal))
        return NULL;
    bool restarting = lifecycle->outcome == OUTCOME_OPEN;
    json_t *findings = inquest_findings(attempt, verdict);
    json_object_set_new(findings, "roles", describe_roles(attempt->context->spec));
    json_object_set_new(findings, "next",
                        json_pack("{ss si si sf}", "action", outcome_names[lifecycle->outcome],
                                  "restarts", lifecycle->restarts, "max_restarts",
                                  lifecycle->rules->max_restarts, "delay",
                                  restarting ? clock_seconds(lifecycle->backoff) : 0.0));
    if (!restarting)
        pass_on_error_file(attempt, verdict, findings);
    return findings;
}

void narrate_failure(const struct attempt_context *context, json_t *findings)
{
    if (!findings)
        return;
    struct arena arena = {0};
    const char *report = failure_report(&arena, findings);
    events_add(context->events, "attempt_failed", findings);
    display_announce(context->display, report);
    arena_free(&arena);
}

void narrate_job_end(const struct attempt_context *context, const struct lifecycle *lifecycle,
                     const struct error *error)
{
    enum outcome outcome = lifecycle->outcome;
    /* After a failure, the report is the last thing on the console. */
    context->events->shown &= outcome != OUTCOME_FAILED && outcome != OUTCOME_FATAL_STATUS;
    events_add(context->events, "job_ended",
               json_pack("{si ss so}", "status", lifecycle->status, "outcome",
                         outcome_names[outcome], "error",
                         json_text(error->status ? error->message : NULL)));
    if (error->status)
        error_report(error);
    else if (outcome == OUTCOME_SIGNALLED && !lifecycle->stop_signal)
        say(SAY_WARNING, "the launcher was killed, and the job with it");
    else if (outcome == OUTCOME_SIGNALLED)
        say(SAY_WARNING, "job stopped by %s", signal_name(lifecycle->status - STATUS_SIGNAL_BASE));
}
