#include "cli/watch/submitted.h"

#include "base/files.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "cli/watch/deadline.h"
#include "cli/watch/format.h"
#include "cli/watch/launchers.h"
#include "job/dirs.h"
#include "job/secrets.h"
#include "observe/timed_files.h"

#include <poll.h>
#include <stdlib.h>

enum {
    CALL_TIMEOUT = 60000,
    MIN_POLL_INTERVAL = 50,
    MAX_POLL_INTERVAL = 5000,
    /* From a node's start to its launcher's, unless the user is waiting for output anyway. */
    LAUNCHER_TIMEOUT = 15000,
    /* In a long wait that is five minutes, in which a controller can be restarted. */
    MAX_FAILED_POLLS = 60,
};

/* The jobs that a --name can mean, if some are submitted ones: all that may be running, or else the
 * latest. It is empty if that is a job which was launched here. */
static struct strlist jobs_named(struct arena *arena, const char *name)
{
    struct job_records records = job_records_load(arena, dir_list(arena, job_records_dir(arena)));
    const struct job_record *latest = NULL;
    struct strlist found = {0};
    for (int i = 0; i < records.count; i++) {
        if (!text_equal(records.items[i].job_name, name))
            continue;
        latest = &records.items[i];
        if (!latest->has_ended)
            strlist_add(arena, &found, latest->id);
    }
    bool may_run = found.count > 0;
    struct launchers launchers = latest ? launchers_of_user(arena) : (struct launchers){0};
    for (int i = 0; i < launchers.count; i++) {
        const struct launcher_record *record = launchers.items[i]->record;
        bool is_alive = launcher_is_alive(launchers.items[i]);
        if (*record->submission || !text_equal(record->job_name, name))
            continue;
        if (is_alive && may_run)
            strlist_add(arena, &found, record->name);
        if (latest && (is_alive || record->start > latest->submitted))
            latest = NULL;
    }
    if (!may_run && latest)
        strlist_add(arena, &found, latest->id);
    job_records_free(&records);
    return found;
}

static bool load_record(struct arena *arena, const char *operand, struct job_record *record,
                        struct error *error)
{
    struct strlist ids = {0};
    if (!job_record_exists(arena, operand))
        ids = jobs_named(arena, operand);
    if (ids.count > 1)
        return fail_invalid(error, "%d jobs of that name may be running; name one: %s", ids.count,
                            strlist_join(arena, &ids, ", "));
    return job_record_load(arena, ids.count ? ids.items[0] : operand, record, error);
}

/* A job's own workers are beside a launcher already. */
bool submitted_is_meant(const struct invocation *invocation)
{
    const struct strlist *operands = &invocation->options.operands;
    const char *state = dirs_state(invocation->arena);
    if (operands->count != 1 || !state ||
        text_equal(operands->items[0], getenv("LONGBOAT_SUBMISSION")))
        return false;
    timed_dir_list(invocation->arena, state); /* finds out whether it hangs */
    if (timed_is_blocked(state))
        return false;
    return job_record_exists(invocation->arena, operands->items[0]) ||
           (!getenv("LONGBOAT_SUBMISSION") &&
            jobs_named(invocation->arena, operands->items[0]).count > 0);
}

/* A cluster forgets its jobs, so a recorded end overrides what it says now. */
bool submitted_refresh(struct submitted *job, struct error *error)
{
    struct job_record *record = &job->record;
    struct submission_state state = {0};
    struct arena previous = *job->arena;
    *job->arena = (struct arena){0};
    bool is_known = job->back_end->inspect(record, &state, error);
    if (!is_known && !record->has_ended) {
        arena_free(job->arena);
        *job->arena = previous;
        return false;
    }
    arena_free(&previous);
    job->state =
        is_known ? state
                 : (struct submission_state){.stage = SUBMISSION_ENDED, .where = record->back_end};
    if (is_known)
        job_record_update(record, state.stage == SUBMISSION_ENDED, state.status);
    if (job->state.stage != SUBMISSION_ENDED)
        return true;
    if (job->state.status != record->status)
        job->state.detail = NULL;
    job->state.status = record->status;
    return true;
}

int submitted_run(const struct cli_command *command, struct invocation *invocation)
{
    struct arena scratch = {0};
    struct submitted job = {.arena = &scratch};
    struct error error;
    if (!load_record(invocation->arena, invocation->options.operands.items[0], &job.record, &error))
        return error_report(&error);
    job.record.arena = &scratch;
    job.back_end = back_end_named(job.record.back_end);
    if (!job.back_end)
        error_set(&error, ERROR_INVALID,
                  "job %s has the back end '%s', which needs a newer Longboat", job.record.id,
                  text_printable_line(job.arena, job.record.back_end));
    int status;
    if (job.back_end && submitted_refresh(&job, &error))
        status = command->run_submitted(invocation, &job);
    else
        status = error_report(&error);
    job_record_free(&job.record);
    arena_free(&scratch);
    return status;
}

/* Such as "queued: the nodes are busy". */
static const char *state_text(const struct submitted *job)
{
    const struct submission_state *state = &job->state;
    const char *stage = state->stage == SUBMISSION_QUEUED ? "queued" : "running";
    if (state->stage == SUBMISSION_ENDED)
        stage = arena_printf(job->arena, "ended with status %d", state->status);
    if (!state->detail)
        return stage;
    return arena_printf(job->arena, "%s: %s", stage,
                        text_printable_line(job->arena, state->detail));
}

static bool remote_argv(struct submitted *job, const char *name, const char *const *options,
                        struct strlist *argv, struct error *error)
{
    if (job->state.stage == SUBMISSION_QUEUED ||
        !job->back_end->remote_command(&job->record, &job->state, argv))
        return fail_invalid(error, "job %s cannot be asked; it %s %s", job->record.id,
                            job->state.stage == SUBMISSION_ENDED ? "has" : "is", state_text(job));
    strlist_add(job->arena, argv, name);
    if (options)
        argv_extend(job->arena, argv, options);
    argv_printf(job->arena, argv, "@%s", job->record.id);
    return true;
}

bool submitted_call(struct submitted *job, const char *name, const char *const *options,
                    struct subprocess_result *result, struct error *error)
{
    struct strlist argv = {0};
    if (!remote_argv(job, name, options, &argv, error))
        return false;
    struct subprocess_options call = {.argv = argv.items, .timeout = CALL_TIMEOUT};
    return subprocess_check(job->arena, call, result, error);
}

/* The same with the options that the user gave, and with our output. Returns its status. */
static int forward(struct submitted *job, const char *name, const struct options *options)
{
    struct strlist given = {0}, argv = {0};
    struct error error;
    for (int i = 0; i < options->count; i++)
        if (options->values[i].source && options->values[i].group != &token_options)
            strlist_add(job->arena, &given, option_value_as_word(job->arena, &options->values[i]));
    if (!remote_argv(job, name, given.items, &argv, &error))
        return error_report(&error);
    struct subprocess_options call = {.argv = argv.items, .ignores_terminal_signals = true};
    pid_t pid = subprocess_spawn(&call, NULL, &error);
    return pid < 0 ? error_report(&error) : subprocess_wait(pid);
}

static bool poll_job(struct submitted *job, struct error *error)
{
    job->failed_polls = submitted_refresh(job, error) ? 0 : job->failed_polls + 1;
    if (job->failed_polls == 1)
        log_warning("cannot see the job, and trying again: %s", error->message);
    return job->failed_polls < MAX_FAILED_POLLS;
}

/* Each poll costs the cluster's controller something, so they grow rarer. */
static bool sleep_and_poll(struct submitted *job, const struct poll_deadline *deadline,
                           struct error *error)
{
    millis interval = clock_earlier(MIN_POLL_INTERVAL + (clock_now() - deadline->started_at) / 4,
                                    MAX_POLL_INTERVAL);
    poll(NULL, 0, (int)clock_later(clock_earlier(interval, deadline->expires_at - clock_now()), 0));
    return poll_job(job, error);
}

/* The result's output is the last line of each rank. */
static bool has_launcher(struct submitted *job, struct subprocess_result *result,
                         struct error *error)
{
    if (submitted_call(job, "logs", ARGV("--tail=1"), result, error))
        return true;
    return result->status == STATUS_TIMED_OUT;
}

/* Until a launcher answers, or the job has ended. */
static bool await_launcher(struct submitted *job, bool through_queue, struct error *error)
{
    struct poll_deadline deadline =
        poll_deadline_start(through_queue ? INT32_MAX : LAUNCHER_TIMEOUT);
    while (job->state.stage != SUBMISSION_ENDED &&
           !has_launcher(job, &(struct subprocess_result){0}, error)) {
        if (clock_now() >= deadline.expires_at ||
            (job->state.stage == SUBMISSION_QUEUED && !through_queue))
            return false;
        if (poll_deadline_should_log(&deadline))
            log_info("waiting for the launchers of job %s, which is %s", job->record.id,
                     state_text(job));
        if (!sleep_and_poll(job, &deadline, error))
            return false;
    }
    return true;
}

/* Hosts that share no directory each have only their own ranks' logs. */
static void find_node_with_rank(struct submitted *job, const struct option_value *rank)
{
    const char *const options[] = {"--tail=1", option_value_as_word(job->arena, rank), NULL};
    struct submission_state *state = &job->state;
    struct poll_deadline deadline = poll_deadline_start(INT32_MAX);
    for (int tried = 0; state->nodes_with_logs > 1 && tried < state->nodes_with_logs; tried++) {
        if (submitted_call(job, "logs", options, NULL, &(struct error){0}))
            return;
        state->node = (state->node + 1) % state->nodes_with_logs;
        if (poll_deadline_should_log(&deadline))
            log_info("looking for rank %s on the job's hosts", rank->text);
    }
}

/* The consoles cover all nodes, but cannot be taken apart by rank. */
static int logs_of_ended(struct submitted *job, const struct options *options)
{
    struct subprocess_result probe = {0};
    struct error error;
    if (option(options, "rank")->source)
        find_node_with_rank(job, option(options, "rank"));
    bool has_files = has_launcher(job, &probe, &error);
    bool is_filtered = option(options, "rank")->source || option(options, "tail")->source;
    if (has_files && (is_filtered || (probe.output_length > 0 && text_is_blank(probe.errors))))
        return forward(job, "logs", options);
    if (is_filtered || probe.output_length > 0)
        log_warning("not all ranks' logs are within reach, so this is all that the nodes showed");
    if (job->back_end->replay(&job->record, &error))
        return 0;
    return has_files ? forward(job, "logs", options) : error_report(&error);
}

/* Slurm and Kubernetes end what follows the logs together with the job that it runs in. */
static int logs_of_running(struct submitted *job, const struct options *options)
{
    int status = forward(job, "logs", options);
    if (status != STATUS_SIGNAL_BASE + SIGTERM && status != STATUS_SIGNAL_BASE + SIGKILL)
        return status;
    log_info(
        "the cluster has stopped the node that was followed; 'longboat logs %s' shows what is kept "
        "of the rest",
        job->record.id);
    return 0;
}

int submitted_logs(struct invocation *invocation, struct submitted *job)
{
    const struct options *options = &invocation->options;
    bool follows = option(options, "follow")->number;
    struct error error;
    if (job->state.stage == SUBMISSION_QUEUED && !follows) {
        /* It may have run before it was queued again. */
        job->back_end->replay(&job->record, &error);
        log_info("job %s is %s; -f waits for it", job->record.id, state_text(job));
        return 0;
    }
    if (!await_launcher(job, follows, &error)) {
        job->back_end->replay(&job->record, &(struct error){0});
        return error_report(&error);
    }
    return job->state.stage == SUBMISSION_ENDED ? logs_of_ended(job, options)
                                                : logs_of_running(job, options);
}

static bool check_not_ended(const struct submitted *job, struct error *error)
{
    if (job->state.stage == SUBMISSION_ENDED)
        return fail_invalid(error, "job %s has %s", job->record.id, state_text(job));
    return true;
}

static bool await_end(struct submitted *job, struct poll_deadline *deadline, const char *hint,
                      struct error *error)
{
    if (!poll_job(job, error))
        return false;
    while (job->state.stage != SUBMISSION_ENDED) {
        if (clock_now() >= deadline->expires_at)
            return fail(error, ERROR_TIMED_OUT, "job %s has not ended in time%s", job->record.id,
                        hint);
        if (poll_deadline_should_log(deadline))
            log_info("waiting for job %s to end%s", job->record.id, hint);
        if (!sleep_and_poll(job, deadline, error))
            return false;
    }
    return true;
}

int submitted_stop(struct invocation *invocation, struct submitted *job)
{
    bool is_killed = option(&invocation->options, "now")->number;
    struct poll_deadline deadline =
        poll_deadline_start(option(&invocation->options, "timeout")->number);
    struct error error;
    if (!check_not_ended(job, &error) || !job->back_end->cancel(&job->record, is_killed, &error) ||
        !await_end(job, &deadline, is_killed ? "" : "; 'longboat stop --now' kills the workers",
                   &error))
        return error_report(&error);
    log_info("job %s has ended, after %s", job->record.id,
             format_duration(job->arena, clock_seconds(clock_now() - deadline.started_at)));
    return 0;
}

static int forward_to_running(struct submitted *job, const char *name,
                              const struct options *options)
{
    struct error error;
    if (!await_launcher(job, false, &error) || !check_not_ended(job, &error))
        return error_report(&error);
    return forward(job, name, options);
}

int submitted_restart(struct invocation *invocation, struct submitted *job)
{
    return forward_to_running(job, "restart", &invocation->options);
}

int submitted_stacks(struct invocation *invocation, struct submitted *job)
{
    return forward_to_running(job, "stacks", &invocation->options);
}
