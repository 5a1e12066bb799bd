/* `longboat restart`: starts a job's workers again, as a new generation. */
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/deadline.h"
#include "cli/watch/format.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"
#include "observe/history_values.h"

static const struct option_def definitions[] = {
    {"force", .kind = OPTION_SWITCH,
     .help = "Restart even if the parameter servers have updates that no save has."},
    {"no-wait", .kind = OPTION_SWITCH, .help = "Return as soon as the job has taken the order."},
    {"timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "600",
     .help = "How long to wait for the next generation. After that the status is 124, and the "
             "job goes on restarting."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {"Options", definitions, TIER_NATIVE};

struct latest {
    int number; /* or -1 */
    bool has_begun_everywhere;
    bool runs_somewhere;
};

static struct latest latest_generation(const json_t *reply)
{
    const json_t *answers = json_object_get(reply, "answers");
    struct latest latest = {.number = -1};
    int begun = 0;
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const json_t *answer = json_array_get(answers, i);
        const char *state = json_get_text(answer, "state");
        int number = json_get_int(answer, "generation");
        if (number > latest.number) {
            latest = (struct latest){.number = number};
            begun = 0;
        }
        if (number < latest.number || json_array_size(json_object_get(answer, "ranks")) == 0)
            continue;
        begun += !text_equal(state, "starting");
        latest.runs_somewhere |= !text_equal(state, "stopping");
        latest.has_begun_everywhere = begun >= json_get_int(answer, "nodes");
    }
    return latest;
}

/* A short script may have run again, and finished, between two questions. */
static bool find_in_history(struct job *job, int old, int *next, struct error *error)
{
    job_wait_for_launchers(job);
    json_t *history = job_history(job, error);
    const json_t *last = last_of(json_object_get(history, "generations"));
    int status = json_get_int(history, "status");
    *next = last ? json_get_int(last, "number") : -1;
    json_decref(history);
    if (*next > old && status == 0)
        return true;
    return fail_with_status(error, status > 0 && status < 256 ? status : STATUS_INTERNAL,
                            *next > old ? "job %s started again, and has ended: %s"
                                        : "job %s has ended, and not started again: %s",
                            job->name, job_state_text(job->arena, job));
}

static bool await_next(struct job *job, struct poll_deadline *vigil, int old, int *next,
                       struct error *error)
{
    for (bool in_time = true; in_time && job->is_running;) {
        struct arena arena = {0};
        json_t *reply = job_query(job, QUERY_STATUS, NULL, error);
        struct latest latest = latest_generation(reply);
        const char *awaited = vigil_describe(&arena, reply);
        bool has_begun = latest.number > old && latest.has_begun_everywhere;
        if (!has_begun && job->is_running && poll_deadline_should_log(vigil))
            log_info("waiting for %s", awaited);
        error_set(error, ERROR_TIMED_OUT, "job %s has not restarted in time, and waits for %s",
                  job->name, awaited);
        json_decref(reply);
        arena_free(&arena);
        *next = latest.number;
        if (has_begun)
            return true;
        in_time = poll_deadline_sleep(vigil);
    }
    return !job->is_running && find_in_history(job, old, next, error);
}

/* A node that has not answered may have a server with any. */
static bool drops_updates(const json_t *reply)
{
    const json_t *answers = json_object_get(reply, "answers");
    bool is_any_missing = json_array_size(json_object_get(reply, "missing")) > 0;
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const json_t *answer = json_array_get(answers, i);
        const json_t *ranks = json_object_get(answer, "ranks");
        if (is_any_missing && json_is_true(json_object_get(answer, "has_servers")))
            return true;
        for (size_t j = 0; j < json_array_size(ranks); j++) {
            const json_t *server = json_object_get(json_array_get(ranks, j), "server");
            if (json_is_true(json_object_get(server, "restart_drops_updates")))
                return true;
        }
    }
    return false;
}

static bool check_job(struct job *job, bool is_forced, int *number, struct error *error)
{
    json_t *reply = job_query(job, QUERY_STATUS, NULL, error);
    if (!reply)
        return false;
    struct latest latest = latest_generation(reply);
    bool is_unsafe = !is_forced && drops_updates(reply);
    json_decref(reply);
    *number = latest.number;
    if (!latest.runs_somewhere)
        return fail_invalid(error,
                            "job %s has no workers to restart just now; 'longboat status' says why",
                            job->name);
    return !is_unsafe ||
           fail_invalid(error,
                        "job %s has updates to its tables that no save has, and a restart "
                        "would drop them; give --force to restart all the same",
                        job->name);
}

static int run(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    struct job job;
    struct error error;
    int old, next;
    if (!job_resolve(invocation, JOB_RUNNING, &job, &error) ||
        !check_job(&job, option(options, "force")->number, &old, &error))
        return error_report(&error);
    struct poll_deadline vigil = poll_deadline_start(option(options, "timeout")->number);
    if (!job_send_action(&job, CONTROL_RESTART, &error))
        return error_report(&error);
    if (option(options, "no-wait")->number)
        return 0;
    if (!await_next(&job, &vigil, old, &next, &error))
        return error_report(&error);
    log_info(
        "generation %d has started, after %s; 'longboat status' shows whether it keeps running",
        next, format_duration(invocation->arena, clock_seconds(clock_now() - vigil.began)));
    return 0;
}

const struct cli_command restart_command = {
    .name = "restart",
    .operands = "[JOB]",
    .takes_options_anywhere = true,
    .summary = "Start a job's workers again",
    .description =
        "They are stopped on all nodes and read their script anew, which with --standby "
        "takes only a moment. This uses up none of the job's --max-restarts. " JOB_OPERAND_HELP ".",
    .options = (const struct option_group *const[]){&group, &token_options, NULL},
    .run = run,
    .run_submitted = submitted_restart,
};
