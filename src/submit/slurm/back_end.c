/* Slurm as a back end. sbatch runs a script, which becomes the batch process. That has srun start a
 * task on each node, and each task keeps a launcher. All of them share the job's directory. */
#include "submit/back_end.h"

#include "base/log.h"
#include "base/text.h"
#include "job/command.h"
#include "submit/interrupts.h"
#include "submit/node.h"
#include "submit/shell_words.h"
#include "submit/slurm/consoles.h"
#include "submit/slurm/pruning.h"
#include "submit/slurm/standing.h"
#include "submit/slurm/wishes.h"
#include "submit/tool.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SBATCH_TIMEOUT = 120000,
    WITHDRAWAL_TIMEOUT = 15000,
};

static void describe(const struct submission *submission)
{
    struct strlist line = wishes_sbatch_line(submission);
    printf("\n# %s\n%s\n# the command that submits it\n%s\n", SCRIPT_FILE,
           wishes_script(submission), shell_words_join(submission->arena, &line));
}

/* Slurm hands this process's variables to the job, and keeps them on its own disk meanwhile. */
static void prepare_variables(struct arena *arena)
{
    const char *python = python_beside_program(arena);
    queue_leave_allocation();
    unsetenv("LONGBOAT_TOKEN");
    /* The nodes run a copy of the program, which has no Python beside it. */
    if (python)
        setenv(CALLING_PYTHON, python, false);
}

/* sbatch may have been heard even so. Without its directory such a job would end as it starts. */
static void withdraw(const struct submission *submission)
{
    const char *const words[] = {"scancel", "--name", submission->job.id, NULL};
    tool_run(submission->arena, (struct tool_call){words, .timeout = WITHDRAWAL_TIMEOUT},
             &(struct tool_result){0}, &(struct error){0});
}

/* It is not interrupted, since only its answer says which job to cancel. */
static bool run_sbatch(const struct submission *submission, struct ticket *ticket,
                       struct error *error)
{
    struct arena *arena = submission->arena;
    struct strlist line = wishes_sbatch_line(submission);
    struct tool_result result;
    prepare_variables(arena);
    if (!tool_run(arena, (struct tool_call){line.items, .timeout = SBATCH_TIMEOUT}, &result,
                  error)) {
        if (error->kind == ERROR_TIMED_OUT)
            withdraw(submission);
        return false;
    }
    const char *said = text_trim(arena_strdup(arena, result.errors));
    if (result.status == 0 && ticket_parse(arena, result.output, ticket)) {
        if (*said)
            fprintf(stderr, "%s\n", said);
        return true;
    }
    if (result.status == 0 || strstr(said, "timed out")) {
        withdraw(submission);
        return fail(error, ERROR_FAILED, "sbatch gave no job number: %.800s",
                    *said ? said : result.output);
    }
    return fail(error, strstr(said, "Unable to contact") ? ERROR_FAILED : ERROR_INVALID,
                "Slurm did not take the job: %.900s", said);
}

static bool start(struct submission *submission, struct job_record *job_record, struct error *error)
{
    struct slurm_job job = {
        .locker = {submission->arena, wishes_dir(submission)},
        .ticket.id = submission->job.id,
        .nodes = submission->job.topology.nodes,
    };
    const struct slurm_wishes *wishes = submission->settings;
    prune_lockers(wishes->dir);
    bool is_queued = locker_fill(job.locker, submission, wishes_script(submission), error) &&
                     run_sbatch(submission, &job.ticket, error);
    if (is_queued && !job.ticket.cluster)
        job.home = queue_setting(submission->arena, "ClusterName", &(struct error){0});
    if (is_queued && !interrupts_pending()) {
        slurm_job_note(&job, job_record);
        return true;
    }
    if (is_queued && queue_cancel(submission->arena, &job.ticket, error))
        error_set(error, ERROR_FAILED, "interrupted; Slurm job %s is cancelled", job.ticket.number);
    locker_remove(job.locker);
    return false;
}

static bool inspect(const struct job_record *job_record, struct submission_state *progress,
                    struct error *error)
{
    struct slurm_job job = slurm_job_of(job_record->arena, job_record);
    return standing_find(&job, &(struct sighting){0}, progress, error);
}

/* One more step of the job, on the node that it cannot be without. */
static void add_way_in(const struct slurm_job *job, struct strlist *command)
{
    static const char *const words[] = {"srun",
                                        "--overlap",
                                        "--relative=0",
                                        "--nodes=1",
                                        "--ntasks=1",
                                        "--gres=none",
                                        "--mpi=none",
                                        "--input=none",
                                        "--chdir=/",
                                        "--export=ALL",
                                        "--job-name=longboat-ask",
                                        "--quiet",
                                        "--quit-on-interrupt"};
    struct arena *arena = job->locker.arena;
    queue_leave_allocation();
    for (size_t i = 0; i < COUNT_OF(words); i++)
        strlist_add(arena, command, words[i]);
    strlist_add(arena, command, arena_printf(arena, "--jobid=%s", job->ticket.number));
    if (job->ticket.cluster)
        strlist_add(arena, command, arena_printf(arena, "--clusters=%s", job->ticket.cluster));
    strlist_add(arena, command, locker_file(job->locker, PROGRAM_FILE));
}

static bool reach(const struct job_record *job_record, const struct submission_state *progress,
                  const struct strlist *words, struct strlist *command)
{
    struct slurm_job job = slurm_job_of(job_record->arena, job_record);
    /* Slurm starts no step in a job that it has suspended, or is ending. */
    if (progress->stage == SUBMISSION_RUNNING && progress->detail)
        return false;
    if (progress->stage == SUBMISSION_RUNNING)
        add_way_in(&job, command);
    else
        strlist_add(job_record->arena, command, own_program_path(job_record->arena));
    for (int i = 0; i < words->count; i++)
        strlist_add(job_record->arena, command, words->items[i]);
    return true;
}

static bool replay(const struct job_record *job_record, struct error *error)
{
    struct slurm_job job = slurm_job_of(job_record->arena, job_record);
    if (access(job.locker.path, R_OK) < 0)
        return fail_invalid(error, "cannot read the output of job %s in %s: %s", job_record->id,
                            job.locker.path, strerror(errno));
    struct consoles consoles = consoles_open(job.locker.path, job.nodes, STDOUT_FILENO);
    consoles_close(&consoles);
    return true;
}

static bool cancel(const struct job_record *job_record, bool now, struct error *error)
{
    struct slurm_job job = slurm_job_of(job_record->arena, job_record);
    return slurm_job_cancel(&job, now, error);
}

const struct back_end slurm_back_end = {
    .name = "slurm",
    .read = wishes_read,
    .describe = describe,
    .start = start,
    .follow = slurm_follow,
    .inspect = inspect,
    .reach = reach,
    .replay = replay,
    .cancel = cancel,
};
