/* `longboat slurm-batch`: runs srun, exchanges heartbeats with the tasks through it, and records
 * the job's outcome. srun by itself would wait for a dead node until Slurm gives that up. */
#include "submit/slurm/allocation.h"

#include "base/files.h"
#include "base/line_splitter.h"
#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "job/rdzv_config.h"
#include "submit/agent.h"
#include "submit/node_dir.h"
#include "submit/slurm/commands.h"
#include "submit/slurm/node_table.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* What srun says to --cpu-bind=none, on a cluster that binds nothing anyway. */
#define NO_BINDING_NOTICE "lacks support for cpu binding"

enum {
    LINGER = 3000, /* launchers that end together do so within this time */
    NOTICE_INTERVAL = 30000,
    MAX_LINE_BYTES = 64 * 1024,
};

struct slurm_batch {
    struct slurm_dir dir;
    const struct strlist *srun_argv;
    struct slurm_job_id id;
    const char *token; /* each run has its own, so a job that waits in the queue has none */
    struct node_table table;

    struct subprocess *srun;
    struct line_splitter lines[2]; /* of its stdout and stderr */
    bool has_srun_exited;

    millis interval, heartbeat_at, stop_at, notice_at;
    bool is_stopping, is_suspended;
    bool was_signalled, is_near_time_limit;
};

static void send_heartbeat(const struct slurm_batch *batch)
{
    struct pipe_writer *tasks = subprocess_stdin(batch->srun);
    pipe_writer_write(tasks, &(char){batch->is_stopping ? STOP_BYTE : HEARTBEAT_BYTE}, 1);
    pipe_writer_flush(tasks);
}

static void stop_nodes(struct slurm_batch *batch)
{
    if (!batch->is_stopping)
        batch->notice_at = clock_now() + LINGER;
    batch->is_stopping = true;
    batch->stop_at = NEVER;
    send_heartbeat(batch);
}

static void on_srun_output(void *context, int fd, const char *bytes, size_t length)
{
    struct slurm_batch *batch = context;
    struct line_splitter *lines = &batch->lines[fd == STDERR_FILENO];
    struct arena arena = {0};
    int ended = batch->table.gone + batch->table.succeeded;
    line_splitter_feed(lines, bytes, length);
    for (struct text_line line; line_splitter_next(lines, &line);) {
        const char *text = arena_strndup(&arena, line.text, line.length);
        if (!node_table_receive(&batch->table, text) && !strstr(text, NO_BINDING_NOTICE))
            fprintf(stderr, "%s\n", text);
    }
    arena_free(&arena);
    /* A task whose launcher has ended waits for one more heartbeat. */
    if (batch->table.gone + batch->table.succeeded != ended)
        send_heartbeat(batch);
    submit_loop_wake();
}

static void on_srun_exit(void *context, int status, bool was_killed)
{
    (void)was_killed;
    struct slurm_batch *batch = context;
    node_table_close(&batch->table, status);
    batch->has_srun_exited = true;
    submit_loop_wake();
}

/* The mark tells a node that it is the one that is cut off. */
static void mark_silent_nodes(const struct slurm_batch *batch)
{
    struct arena arena = {0};
    for (int i = 0; i < batch->table.count; i++) {
        const struct node_entry *node = &batch->table.nodes[i];
        if (node->state != NODE_SILENT)
            continue;
        const char *mark = slurm_dir_node_file((struct slurm_dir){&arena, batch->dir.path},
                                               slurm_own_restarts(), i, "silent");
        if (access(mark, F_OK) < 0 && file_write(mark, "", true, 0600))
            log_warning("node %d (%s) has been silent for %g s", i, node->name,
                        clock_seconds(batch->interval * MAX_MISSED_HEARTBEATS));
    }
    arena_free(&arena);
}

static void tick(struct slurm_batch *batch)
{
    millis now = clock_now();
    if (now >= batch->heartbeat_at) {
        batch->heartbeat_at = now + batch->interval;
        if (!batch->is_suspended)
            node_table_tick(&batch->table);
        mark_silent_nodes(batch);
        send_heartbeat(batch);
        if (!batch->is_stopping && slurm_dir_stop_request(batch->dir) != SLURM_STOP_NONE)
            stop_nodes(batch);
    }
    if (batch->table.is_decided && !batch->is_stopping && batch->stop_at == NEVER)
        batch->stop_at = batch->table.outcome.reason ? now : now + LINGER;
    if (now >= batch->stop_at)
        stop_nodes(batch);
    if (now < batch->notice_at)
        return;
    batch->notice_at = now + NOTICE_INTERVAL;
    const struct node_entry *node = node_table_first_running(&batch->table);
    if (node)
        log_info("waiting for node %d (%s) to end", (int)(node - batch->table.nodes), node->name);
}

static bool will_run_again(const struct slurm_job_info *info)
{
    return slurm_state_is_queued(info) || info->restarts > slurm_own_restarts();
}

/* A later run's token stays. */
static void revoke_token(const struct slurm_batch *batch)
{
    const char *path = slurm_dir_file(batch->dir, TOKEN_FILE);
    if (text_equal(file_read(batch->dir.arena, path, BUFSIZ), batch->token))
        unlink(path);
}

/* The signals that are meant for the workers reach the tasks too. */
static void on_signal(void *context, const struct signalfd_siginfo *received)
{
    struct slurm_batch *batch = context;
    int signal = (int)received->ssi_signo;
    bool is_stop = signal == SIGTERM || signal == SIGINT || signal == SIGHUP || signal == SIGQUIT;
    if (signal == SIGTSTP || signal == SIGCONT)
        batch->is_suspended = signal == SIGTSTP;
    if (batch->was_signalled || (!is_stop && signal != TIME_LIMIT_SIGNAL))
        return;
    stop_nodes(batch);
    submit_loop_wake();
    if (!is_stop) {
        batch->is_near_time_limit = true;
        log_info("the job's time is nearly up, so its workers are being stopped");
        return;
    }
    /* SIGKILL may follow before the workers are done, so the secrets go at once. */
    struct slurm_job_info info;
    batch->was_signalled = true;
    revoke_token(batch);
    if (slurm_squeue(batch->dir.arena, &batch->id, &info, &(struct error){0}) &&
        slurm_state_is(&info, "COMPLETING") && !will_run_again(&info))
        slurm_dir_retire(batch->dir);
}

/* Slurm has killed the batch step, and srun is killed with this process. */
static void on_proxy_killed(void *unused)
{
    (void)unused;
    _exit(STATUS_INTERNAL);
}

static void run_srun(struct slurm_batch *batch, int proxy_fd)
{
    static const struct subprocess_handlers handlers = {.on_output = on_srun_output,
                                                        .on_exit = on_srun_exit};
    struct subprocess_options options = {.argv = batch->srun_argv->items,
                                         .pipes = SUBPROCESS_STDIN | SUBPROCESS_OUTPUTS};
    struct error error;
    batch->srun = subprocess_start(submit_loop(), &options, &handlers, batch, &error);
    if (!batch->srun) {
        node_table_close(&batch->table, error_report(&error));
        return;
    }
    struct signal_watcher *signals =
        signal_watcher_new(submit_loop(), agent_signals, on_signal, batch);
    struct io_watcher *proxy =
        io_watcher_new(submit_loop(), proxy_fd, UV_READABLE, on_proxy_killed, NULL);
    for (millis give_up_at = NEVER; !batch->has_srun_exited && clock_now() < give_up_at;) {
        tick(batch);
        if (give_up_at == NEVER && batch->table.is_decided &&
            !node_table_first_running(&batch->table))
            give_up_at = clock_now() + (node_table_has_silent(&batch->table) ? 0 : LINGER);
        submit_loop_run(clock_earlier(clock_earlier(batch->heartbeat_at, give_up_at),
                                      clock_earlier(batch->stop_at, batch->notice_at)),
                        false);
    }
    io_watcher_free(proxy);
    signal_watcher_free(signals);
}

/* Slurm takes a job that ends within a pre-emption's grace time for one that has failed. */
static bool requeue_after_preemption(const struct slurm_batch *batch,
                                     const struct slurm_job_info *info)
{
    struct error error;
    if (!info->may_requeue || !slurm_state_is(info, "RUNNING") ||
        slurm_dir_stop_request(batch->dir) != SLURM_STOP_NONE)
        return false;
    log_info("the job was pre-empted, and its workers have stopped");
    if (slurm_requeue(batch->dir.arena, &batch->id, &error))
        return true;
    log_warning("%s", error.message);
    return false;
}

/* False if the job has not ended for good, or may not have. */
static bool find_outcome(const struct slurm_batch *batch, struct slurm_outcome *outcome)
{
    struct slurm_job_info info;
    *outcome = batch->table.outcome;
    if (outcome->status == 0)
        return true;
    if (!slurm_squeue(batch->dir.arena, &batch->id, &info, &(struct error){0}))
        return !batch->was_signalled;
    bool is_preempted = info.is_preempted && outcome->status == STATUS_STOPPED;
    if (will_run_again(&info) || (is_preempted && requeue_after_preemption(batch, &info)))
        return false;
    if (is_preempted)
        outcome->reason = "it was pre-empted, and not requeued";
    else if (text_equal(info.reason, "TimeLimit") ||
             (batch->is_near_time_limit && outcome->status == STATUS_STOPPED))
        *outcome = (struct slurm_outcome){STATUS_TIMED_OUT, "it reached its time limit"};
    else if (text_equal(info.reason, "NodeDown"))
        *outcome = (struct slurm_outcome){STATUS_INTERNAL, "one of its nodes failed"};
    else if (slurm_state_is(&info, "COMPLETING") ||
             slurm_dir_stop_request(batch->dir) != SLURM_STOP_NONE)
        *outcome = SLURM_CANCELLED;
    return true;
}

static bool prepare(struct slurm_batch *batch, struct error *error)
{
    struct arena *arena = batch->dir.arena;
    const char *count = getenv("SLURM_JOB_NUM_NODES"), *names = getenv("SLURM_JOB_NODELIST");
    struct node_job job;
    int nodes;
    if (!count || !names || !text_to_int(count, 1, MAX_NODES, &nodes))
        return fail_invalid(error, "this is for the batch script of 'longboat submit' to run");
    if (!node_job_read(arena, batch->dir.path, &job, error))
        return false;
    batch->id = slurm_own_job(job.id);
    batch->table = node_table_new(arena, &job, nodes);
    batch->interval = node_table_heartbeat_interval(arena, &job);
    log_info("Slurm job %s %s on %s", batch->id.number,
             slurm_own_restarts() ? "starts again" : "starts", names);
    unsetenv("SLURM_CLUSTERS");
    slurm_unset_filters();
    /* Daemons are hidden from accounting that goes by parents, so tasks are none without need. */
    if (text_equal(slurm_config_value(arena, "ProctrackType", &(struct error){0}),
                   "proctrack/cgroup"))
        setenv(UNSHIELDED_VARIABLE, "1", true);
    batch->token = random_token(arena);
    return node_dir_write(arena, batch->dir.path, TOKEN_FILE, batch->token, error);
}

static int run_batch(void *argument, int proxy_fd)
{
    struct slurm_batch *batch = argument;
    struct slurm_outcome outcome;
    struct error error;
    if (!prepare(batch, &error))
        return error_report(&error);
    run_srun(batch, proxy_fd);
    revoke_token(batch);
    if (find_outcome(batch, &outcome))
        slurm_dir_write_outcome(batch->dir, outcome);
    subprocess_free(batch->srun);
    return outcome.status;
}

int slurm_batch_run(struct slurm_dir dir, const struct strlist *srun)
{
    if (slurm_dir_stop_request(dir) != SLURM_STOP_NONE) {
        slurm_dir_write_outcome(dir, SLURM_CANCELLED);
        return STATUS_STOPPED;
    }
    struct slurm_batch batch = {
        .dir = dir,
        .srun_argv = srun,
        .lines = {{.max_length = MAX_LINE_BYTES}, {.max_length = MAX_LINE_BYTES}},
        .stop_at = NEVER,
        .notice_at = NEVER};
    return proxy_run(run_batch, &batch);
}
