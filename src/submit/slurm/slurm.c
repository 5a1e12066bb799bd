/* The Slurm back end. sbatch runs a script, which becomes the batch process (batch.c). That has
 * srun start a task on each node, which is the node agent (task.c). All of them share the job's
 * directory with this machine, so following a job is mostly reading files, and the controller is
 * asked seldom. */
#include "base/files.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "job/command.h"
#include "submit/follow.h"
#include "submit/interrupts.h"
#include "submit/node_dir.h"
#include "submit/output_mux.h"
#include "submit/slurm/job_state.h"
#include "submit/slurm/options.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SBATCH_TIMEOUT = 120000,
    SCANCEL_TIMEOUT = 15000,
    /* Of one file at a time, so that a flood keeps neither other nodes nor Ctrl-C waiting. */
    MAX_READ_BYTES = 4 << 20,
    /* Each round opens every node's files on a file system that all users share, so rounds grow
     * rarer while the job is quiet. */
    READ_INTERVAL = 100,
    READ_INTERVAL_PER_NODE = 5,
    READ_BACKOFF_DIVISOR = 20,
    MAX_READ_INTERVAL = 3000,
    /* A job has no reason to wait until the scheduler has looked at it. */
    QUEUE_NOTICE_DELAY = 4000,
};

static void print(const struct submission *submission)
{
    struct strlist argv = slurm_sbatch_argv(submission);
    printf("\n# %s\n%s\n# the command that submits it\n%s\n", SCRIPT_FILE,
           slurm_batch_script(submission), shell_words_join(submission->arena, &argv));
}

/* It is not interrupted, since only its answer says which job to cancel. */
static bool run_sbatch(const struct submission *submission, struct slurm_job_id *id,
                       struct error *error)
{
    struct arena *arena = submission->arena;
    /* Slurm hands this process's variables to the job, and keeps them on its own disk meanwhile. */
    slurm_unset_allocation();
    unsetenv("LONGBOAT_TOKEN");
    /* The nodes run a copy of the program, which has no Python beside it. */
    const char *python = python_beside_program(arena);
    if (python)
        setenv(CALLING_PYTHON, python, false);

    struct subprocess_options sbatch = {.argv = slurm_sbatch_argv(submission).items,
                                        .timeout = SBATCH_TIMEOUT};
    struct subprocess_result result;
    if (subprocess_run(arena, sbatch, &result, error)) {
        const char *message = text_trim(arena_strdup(arena, result.errors));
        if (result.status == 0 && sbatch_parse(arena, result.output, id)) {
            if (*message)
                fprintf(stderr, "%s\n", message);
            return true;
        }
        if (result.status != 0 && !strstr(message, "timed out"))
            return fail(error, strstr(message, "Unable to contact") ? ERROR_FAILED : ERROR_INVALID,
                        "Slurm did not take the job: %.900s", message);
        error_set(error, ERROR_FAILED, "sbatch gave no job number: %.800s",
                  *message ? message : result.output);
    } else if (error->kind != ERROR_TIMED_OUT) {
        return false;
    }
    /* The job may have been queued even so. Without its directory it would end as it starts. */
    struct subprocess_options scancel = {.argv = ARGV("scancel", "--name", submission->job.id),
                                         .timeout = SCANCEL_TIMEOUT};
    subprocess_run(arena, scancel, NULL, &(struct error){0});
    return false;
}

static bool start(struct submission *submission, struct job_record *record, struct error *error)
{
    struct arena *arena = submission->arena;
    const struct slurm_options *options = submission->options;
    struct slurm_job job = {.dir = {arena, options->job_dir},
                            .id.id = submission->job.id,
                            .nodes = submission->job.topology.nodes};
    slurm_prune(options->parent_dir);
    if (!slurm_dir_create(job.dir, submission, slurm_batch_script(submission), error) ||
        !run_sbatch(submission, &job.id, error)) {
        slurm_dir_remove(job.dir);
        return false;
    }
    if (!job.id.cluster)
        job.home = slurm_config_value(arena, "ClusterName", &(struct error){0});
    if (interrupts_pending()) {
        if (slurm_scancel(arena, &job.id, error))
            error_set(error, ERROR_INTERRUPTED, "interrupted; Slurm job %s is cancelled",
                      job.id.number);
        slurm_dir_remove(job.dir);
        return false;
    }
    record->location = slurm_job_to_json(&job);
    return true;
}

/* Reads the launchers' consoles and the batch script's log in the job's directory as they grow. */
struct slurm_consoles {
    const char *dir;
    int nodes;
    int errors_fd; /* where standard error is shown */
    struct output_mux *output;
    json_t *offsets; /* by file name */
    int run;         /* the latest that has been shown */
    bool is_last_round, has_warned;
};

static struct slurm_consoles consoles_open(const struct slurm_job *job, int errors_fd)
{
    return (struct slurm_consoles){.dir = job->dir.path,
                                   .nodes = job->nodes,
                                   .errors_fd = errors_fd,
                                   .output = output_mux_new(job->nodes),
                                   .offsets = json_object()};
}

/* It is opened anew each time, which is when NFS looks for changes. `node` is -1 for the log.
 * Returns whether it has grown. */
static bool show_file(struct slurm_consoles *consoles, struct slurm_dir dir, const char *name,
                      int node, int to)
{
    int fd = open(slurm_dir_file(dir, name), O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    off_t from = json_integer_value(json_object_get(consoles->offsets, name)), at = from;
    char bytes[1 << 16];
    for (ssize_t length; (consoles->is_last_round || at - from < MAX_READ_BYTES) &&
                         (length = pread(fd, bytes, sizeof bytes, at)) > 0;
         at += length)
        if (node < 0)
            write_all(to, bytes, (size_t)length);
        else
            output_mux_write(consoles->output, node, to, bytes, (size_t)length);
    close(fd);
    json_object_set_new(consoles->offsets, name, json_integer(at));
    return at > from;
}

/* If `file` is a "RUN.NODE.out", it shows that and its ".err". */
static bool show_node(struct slurm_consoles *consoles, struct slurm_dir dir, const char *file)
{
    struct strlist parts = strlist_split(dir.arena, file, '.');
    int node, run;
    if (parts.count != 3 || !text_equal(parts.items[2], "out") ||
        !text_to_int(parts.items[1], 0, consoles->nodes - 1, &node))
        return false;
    if (text_to_int(parts.items[0], consoles->run + 1, INT_MAX - 1, &run)) {
        consoles->run = run;
        output_mux_flush_report(consoles->output);
    }
    const char *stem = arena_printf(dir.arena, "%s.%s", parts.items[0], parts.items[1]);
    if (!json_object_get(consoles->offsets, file)) {
        const char *name =
            file_read(dir.arena, arena_printf(dir.arena, "%s/%s.name", dir.path, stem), BUFSIZ);
        if (!text_is_blank(name))
            output_mux_set_name(consoles->output, node, name);
    }
    bool had_output = show_file(consoles, dir, file, node, STDOUT_FILENO);
    bool had_errors = show_file(consoles, dir, arena_printf(dir.arena, "%s.err", stem), node,
                                consoles->errors_fd);
    return had_output || had_errors;
}

/* Returns whether anything was new. `log_grew` is the same for the batch script's log. */
static bool consoles_show(struct slurm_consoles *consoles, bool *log_grew)
{
    struct arena arena = {0};
    struct slurm_dir dir = {&arena, consoles->dir};
    struct strlist files;
    bool is_listed = dir_read(&files, &arena, dir.path) || errno == ENOENT;
    if (!is_listed && !consoles->has_warned)
        log_error("cannot list the nodes' output in %s: %s", dir.path, strerror(errno));
    consoles->has_warned = !is_listed;
    bool grew = *log_grew = show_file(consoles, dir, LOG_FILE, -1, consoles->errors_fd);
    for (int i = 0; i < files.count; i++)
        grew |= show_node(consoles, dir, files.items[i]);
    arena_free(&arena);
    return grew;
}

/* Shows the rest first. */
static void consoles_close(struct slurm_consoles *consoles)
{
    consoles->is_last_round = true;
    consoles_show(consoles, &(bool){false});
    output_mux_free(consoles->output);
    json_decref(consoles->offsets);
}

struct slurm_follower {
    struct follower *follower;
    struct slurm_job job;
    struct slurm_consoles consoles;
    struct timer *read_timer;
    millis submitted_at;
    millis active_at; /* the last output or interrupt */
    int restarts;
};

static void on_read_timer(void *context)
{
    struct slurm_follower *slurm = context;
    struct arena arena = {0};
    bool log_grew, grew = consoles_show(&slurm->consoles, &log_grew);
    if (log_grew || slurm_dir_read_outcome((struct slurm_dir){&arena, slurm->job.dir.path},
                                           &(struct slurm_outcome){0}))
        follower_poll_soon(slurm->follower);
    arena_free(&arena);
    millis now = clock_now();
    slurm->active_at = grew ? now : slurm->active_at;
    millis idle = clock_earlier(READ_INTERVAL + (now - slurm->active_at) / READ_BACKOFF_DIVISOR,
                                MAX_READ_INTERVAL);
    timer_set(slurm->read_timer,
              now + (grew ? 0 : idle) + (millis)READ_INTERVAL_PER_NODE * slurm->job.nodes);
}

static void *follow_attach(struct follower *follower, struct submission *submission,
                           const struct job_record *record)
{
    struct slurm_follower *slurm = arena_alloc(submission->arena, 1, sizeof *slurm);
    *slurm = (struct slurm_follower){.follower = follower,
                                     .job = slurm_job_load(submission->arena, record),
                                     .read_timer = timer_new(submit_loop(), on_read_timer, slurm),
                                     .submitted_at = clock_now(),
                                     .active_at = clock_now()};
    slurm->consoles = consoles_open(&slurm->job, STDERR_FILENO);
    timer_set(slurm->read_timer, 0);
    log_info("submitted %s as Slurm job %s", record->id, slurm->job.id.number);
    return slurm;
}

/* A controller that is down will be back, and the job outlasts that. */
static bool retry_later(struct error *error)
{
    error->kind = ERROR_UNAVAILABLE;
    return false;
}

static bool follow_poll(void *context, struct arena *arena, struct submission_state *state,
                        struct error *error)
{
    struct slurm_follower *slurm = context;
    struct slurm_job job = slurm->job;
    struct slurm_job_info info;
    job.dir.arena = arena;
    if (!slurm_job_inspect(&job, &info, state, error))
        return retry_later(error);
    if (info.restarts > slurm->restarts) {
        slurm->restarts = info.restarts;
        log_info("%s was requeued; its workers resume from their own checkpoints", state->where);
        follower_poll_soon(slurm->follower);
    }
    if (state->stage == SUBMISSION_QUEUED && state->detail)
        state->detail =
            arena_printf(arena, "%s waits in the queue: %s", state->where, state->detail);
    else if (state->stage == SUBMISSION_QUEUED &&
             clock_now() > slurm->submitted_at + QUEUE_NOTICE_DELAY)
        state->detail = arena_printf(arena, "%s waits in the queue", state->where);
    return true;
}

static bool follow_stop(void *context, int signal, struct error *error)
{
    struct slurm_follower *slurm = context;
    struct arena arena = {0};
    struct slurm_job job = slurm->job;
    job.dir.arena = &arena;
    slurm->active_at = clock_now();
    timer_set(slurm->read_timer, 0);
    bool ok = slurm_job_cancel(&job, signal == SIGKILL, error);
    arena_free(&arena);
    return ok ? true : retry_later(error);
}

static void follow_detach(void *context)
{
    struct slurm_follower *slurm = context;
    timer_free(slurm->read_timer);
    consoles_close(&slurm->consoles);
}

static bool inspect(const struct job_record *record, struct submission_state *state,
                    struct error *error)
{
    struct slurm_job job = slurm_job_load(record->arena, record);
    return slurm_job_inspect(&job, &(struct slurm_job_info){0}, state, error);
}

/* One more step of a running job, on the node that it cannot be without. */
static bool remote_command(const struct job_record *record, const struct submission_state *state,
                           struct strlist *argv)
{
    struct arena *arena = record->arena;
    struct slurm_job job = slurm_job_load(arena, record);
    if (state->stage != SUBMISSION_RUNNING) {
        strlist_add(arena, argv, own_program_path(arena));
        return true;
    }
    if (state->detail) /* Slurm starts no step in a job that it has suspended, or is ending */
        return false;
    slurm_unset_allocation();
    argv_extend(arena, argv,
                ARGV("srun", "--overlap", "--relative=0", "--nodes=1", "--ntasks=1", "--gres=none",
                     "--mpi=none", "--input=none", "--chdir=/", "--export=ALL",
                     "--job-name=longboat-ask", "--quiet", "--quit-on-interrupt"));
    argv_add_option(arena, argv, "jobid", job.id.number);
    argv_add_option(arena, argv, "clusters", job.id.cluster);
    strlist_add(arena, argv, slurm_dir_file(job.dir, PROGRAM_FILE));
    return true;
}

static bool replay(const struct job_record *record, struct error *error)
{
    struct slurm_job job = slurm_job_load(record->arena, record);
    if (access(job.dir.path, R_OK) < 0)
        return fail_invalid(error, "cannot read the output of job %s in %s: %s", record->id,
                            job.dir.path, strerror(errno));
    struct slurm_consoles consoles = consoles_open(&job, STDOUT_FILENO);
    consoles_close(&consoles);
    return true;
}

static bool cancel(const struct job_record *record, bool now, struct error *error)
{
    struct slurm_job job = slurm_job_load(record->arena, record);
    return slurm_job_cancel(&job, now, error);
}

static const struct follow_ops follow_ops = {
    .min_poll_interval = 500,
    .max_poll_interval = 30000,
    .outlives_terminal = true,
    .attach = follow_attach,
    .poll = follow_poll,
    .stop = follow_stop,
    .detach = follow_detach,
};

const struct back_end slurm_back_end = {
    .name = "slurm",
    .read_options = slurm_options_read,
    .print = print,
    .start = start,
    .follow = &follow_ops,
    .inspect = inspect,
    .remote_command = remote_command,
    .replay = replay,
    .cancel = cancel,
};
