#include "cli/watch/submitted.h"

#include "base/text.h"
#include "cli/watch/format.h"
#include "job/dirs.h"
#include "job/secrets.h"
#include "observe/timed_files.h"

#include <stdlib.h>
#include <string.h>

enum {
    ASKING_TIMEOUT = 60000
};

/* A job's own workers are beside a launcher already. */
bool submitted_is_meant(const struct invocation *invocation)
{
    const struct strlist *operands = &invocation->options.operands;
    const char *state = dirs_state(invocation->arena);
    if (operands->count != 1 || !state ||
        text_equal(operands->items[0], getenv("LONGBOAT_SUBMISSION")))
        return false;
    timed_dir_list(invocation->arena, state); /* finds out whether it hangs */
    return !timed_is_blocked(state) && job_record_exists(invocation->arena, operands->items[0]);
}

/* A cluster forgets its jobs, so what was seen of the end counts for more than what it says now. */
bool submitted_refresh(struct submitted *job, struct error *error)
{
    struct job_record *job_record = &job->job_record;
    struct submission_state progress = {0};
    struct arena earlier = *job->arena;
    *job->arena = (struct arena){0};
    bool is_known = job->back_end->inspect(job_record, &progress, error);
    if (!is_known && !job_record->has_ended) {
        arena_free(job->arena);
        *job->arena = earlier;
        return false;
    }
    arena_free(&earlier);
    job->state = is_known
                     ? progress
                     : (struct submission_state){SUBMISSION_ENDED, .where = job_record->back_end};
    if (is_known)
        job_record_note_sighting(job_record, progress.stage == SUBMISSION_ENDED, progress.status);
    if (job->state.stage != SUBMISSION_ENDED)
        return true;
    if (job->state.status != job_record->status)
        job->state.detail = NULL;
    job->state.status = job_record->status;
    return true;
}

int submitted_run(const struct cli_command *command, struct invocation *invocation)
{
    struct arena scratch = {0};
    struct submitted job = {.arena = &scratch};
    struct error error;
    if (!job_record_load(invocation->arena, invocation->options.operands.items[0], &job.job_record,
                         &error))
        return error_report(&error);
    job.job_record.arena = &scratch;
    job.back_end = back_end_named(job.job_record.back_end);
    if (!job.back_end)
        error_set(&error, ERROR_INVALID,
                  "job %s has the back end '%s', which needs a newer Longboat", job.job_record.id,
                  text_printable_line(job.arena, job.job_record.back_end));
    int status = job.back_end && submitted_refresh(&job, &error)
                     ? command->run_submitted(invocation, &job)
                     : error_report(&error);
    job_record_free(&job.job_record);
    arena_free(&scratch);
    return status;
}

static const char *stage_name(const struct submission_state *progress)
{
    static const char *const names[] = {"queued", "running", "ended"};
    return names[progress->stage];
}

const char *submitted_state_text(const struct submitted *job)
{
    const struct submission_state *progress = &job->state;
    const char *state = progress->stage == SUBMISSION_ENDED
                            ? arena_printf(job->arena, "ended with status %d", progress->status)
                            : stage_name(progress);
    if (!progress->detail)
        return state;
    return arena_printf(job->arena, "%s: %s", state,
                        text_printable_line(job->arena, progress->detail));
}

static bool command_for(struct submitted *job, struct strlist words, struct strlist *command,
                        struct error *error)
{
    strlist_add(job->arena, &words, arena_printf(job->arena, "@%s", job->job_record.id));
    return (job->state.stage != SUBMISSION_QUEUED &&
            job->back_end->reach(&job->job_record, &job->state, &words, command)) ||
           fail_invalid(error, "job %s cannot be asked; it %s %s", job->job_record.id,
                        job->state.stage == SUBMISSION_ENDED ? "has" : "is",
                        submitted_state_text(job));
}

bool submitted_call(struct submitted *job, const char *name, const char *const *options,
                    struct subprocess_result *result, struct error *error)
{
    struct strlist words = {0}, command = {0};
    strlist_add(job->arena, &words, name);
    for (; *options; options++)
        strlist_add(job->arena, &words, *options);
    return command_for(job, words, &command, error) &&
           subprocess_check(
               job->arena,
               (struct subprocess_options){.argv = command.items, .timeout = ASKING_TIMEOUT},
               result, error);
}

int submitted_pass_on(struct submitted *job, const char *name, const struct options *options)
{
    struct strlist words = {0}, command = {0};
    struct error error;
    strlist_add(job->arena, &words, name);
    for (int i = 0; i < options->count; i++)
        if (options->values[i].source && options->values[i].group != &token_options)
            strlist_add(job->arena, &words, option_value_as_word(job->arena, &options->values[i]));
    if (!command_for(job, words, &command, &error))
        return error_report(&error);
    struct subprocess_options call = {.argv = command.items, .ignores_terminal_signals = true};
    pid_t pid = subprocess_spawn(&call, NULL, &error);
    return pid < 0 ? error_report(&error) : subprocess_wait(pid);
}
