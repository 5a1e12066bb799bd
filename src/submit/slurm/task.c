/* `longboat slurm-task`: the node agent under Slurm. It exchanges heartbeats with the batch process
 * on its standard streams, and gives the job back to Slurm if that process's node is lost. */
#include "submit/slurm/allocation.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "job/slurm.h"
#include "submit/agent.h"
#include "submit/launcher_argv.h"
#include "submit/slurm/commands.h"
#include "submit/slurm/node_table.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    KILL_REQUEST_INTERVAL = 200,
    KILL_TIMEOUT = 3000,
    /* The batch process gets to mark a node as silent before that node suspects it. */
    MAX_MISSED_BY_TASK = MAX_MISSED_HEARTBEATS + 4,
};

struct slurm_task {
    struct agent agent;
    struct slurm_dir dir;
    struct node_job job;
    const char *name;

    struct io_watcher *input, *proxy;
    struct timer *heartbeat_timer, *kill_timer;
    millis interval;
    int missed;
    bool is_stopping, was_terminated, was_interrupted;
    millis kill_at; /* 0 until that is requested */
};

static const char *own_file(const struct slurm_task *task, const char *suffix)
{
    return slurm_dir_node_file(task->dir, slurm_own_restarts(), task->agent.assignment.index,
                               suffix);
}

static bool redirect_console(const struct slurm_task *task, struct error *error)
{
    file_write(own_file(task, "name"), task->name, true, 0600);
    file_replace_with_null(STDIN_FILENO);
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++) {
        const char *path = own_file(task, fd == STDOUT_FILENO ? "out" : "err");
        int file = file_open_log(path, false, 0600);
        if (file < 0 || dup2(file, fd) < 0)
            return fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
    }
    return true;
}

static bool prepare_launcher(void *context, struct error *error)
{
    struct slurm_task *task = context;
    struct arena *arena = task->dir.arena;
    setpgid(0, 0); /* SIGTSTP would not stop it in the agent's group, which is an orphaned one */
    if (!redirect_console(task, error))
        return false;
    /* Slurm goes to /tmp where the directory is missing. */
    const char *submit_dir = getenv("SLURM_SUBMIT_DIR"), *own = task->job.directory;
    if (submit_dir && !(own && (*own == '/' || *own == '~')) && chdir(submit_dir) < 0)
        return fail_invalid(error,
                            "%s cannot enter %s: %s; submit from a directory that all nodes share, "
                            "or name one as the backend file's directory",
                            task->name, submit_dir, strerror(errno));
    if (!node_job_first_node_coordinates(&task->job))
        return true;
    struct env env = env_from(arena, environ);
    struct port_range ports;
    struct endpoint first;
    if (!launcher_port_range(arena, &task->job, &ports, error) ||
        !slurm_find_coordinator(&env, task->agent.assignment.index == 0, ports.high ? &ports : NULL,
                                &first, error))
        return false;
    task->agent.assignment.master = endpoint_format(arena, first.host, first.port);
    return true;
}

static void report(const struct slurm_task *task, const char *state)
{
    dprintf(STDOUT_FILENO, "lb %d %s %s\n", task->agent.assignment.index, task->name, state);
}

static void quit_if_launcher_ended(struct slurm_task *task)
{
    if (!task->agent.launcher)
        uv_stop(&task->agent.loop);
}

static void stop_launcher(struct slurm_task *task)
{
    if (task->is_stopping)
        return;
    task->is_stopping = true;
    agent_signal(&task->agent, SIGTERM);
    timer_set(task->kill_timer, 0);
}

/* At SIGINT a launcher that is stopping kills its workers, and can still record its end. */
static void on_kill_timer(void *context)
{
    struct slurm_task *task = context;
    timer_set(task->kill_timer, clock_now() + KILL_REQUEST_INTERVAL);
    if (slurm_dir_stop_request(task->dir) != SLURM_STOP_KILL)
        return;
    if (!task->kill_at)
        task->kill_at = clock_now() + KILL_TIMEOUT;
    agent_signal(&task->agent, clock_now() < task->kill_at ? SIGINT : SIGKILL);
}

static void on_signal(void *context, const struct signalfd_siginfo *info)
{
    struct slurm_task *task = context;
    int signal = (int)info->ssi_signo;
    /* `scancel --full` also interrupts the batch process, whose request to stop may be here first.
     * A launcher that is stopping would take the same SIGINT as the request to kill. */
    bool is_repeat = signal == SIGINT && task->is_stopping && !task->was_interrupted;
    task->was_interrupted |= signal == SIGINT;
    if (signal == SIGTERM) {
        task->was_terminated = true;
        stop_launcher(task);
        quit_if_launcher_ended(task);
    } else if (!is_repeat) {
        agent_signal(&task->agent, signal);
    }
}

static void on_proxy_killed(void *context)
{
    struct slurm_task *task = context;
    io_watcher_set_events(task->proxy, 0);
    task->was_terminated = true;
    agent_signal(&task->agent, SIGKILL);
    quit_if_launcher_ended(task);
}

/* The task stays until a heartbeat shows that the batch process has outlived the launcher. */
static void on_input(void *context)
{
    struct slurm_task *task = context;
    char bytes[BUFSIZ];
    ssize_t length = read(STDIN_FILENO, bytes, sizeof bytes);
    if (length == 0 || (length < 0 && errno != EAGAIN))
        io_watcher_set_events(task->input, 0);
    if (length <= 0)
        return;
    task->missed = 0;
    if (memchr(bytes, STOP_BYTE, (size_t)length))
        stop_launcher(task);
    quit_if_launcher_ended(task);
}

/* A signal may end the job's `setup` or the launcher before either is ready for it. */
static void on_launcher_exit(void *context)
{
    struct slurm_task *task = context;
    bool was_stopped = task->is_stopping && task->agent.status != 0;
    if (task->agent.was_killed && !was_stopped)
        report(task, "killed");
    else
        report(task, arena_printf(task->dir.arena, "ended %d",
                                  was_stopped ? STATUS_STOPPED : task->agent.status));
    if (task->was_terminated)
        quit_if_launcher_ended(task);
}

/* Slurm takes minutes to miss the batch script's node, and may leave an elastic job to run on
 * without it until the time limit. */
static void handle_silent_batch(struct slurm_task *task)
{
    struct arena *arena = task->dir.arena;
    struct slurm_job_id id = slurm_own_job(task->job.id);
    struct slurm_job_info info;
    struct error error;
    if (!slurm_squeue(arena, &id, &info, &error))
        return;
    if (info.restarts != slurm_own_restarts() || !info.is_known) {
        stop_launcher(task);
        return;
    }
    if (!slurm_state_is(&info, "RUNNING") || access(own_file(task, "silent"), F_OK) == 0)
        return;
    const char *reason = arena_printf(arena, "node 0 (%s) was lost, and the batch script with it",
                                      slurm_first_node(arena, getenv("SLURM_JOB_NODELIST")));
    /* Our own stderr would have to go through that node. */
    file_write(own_file(task, "err"), arena_printf(arena, "longboat: %s\n", reason), false, 0600);
    if (info.may_requeue)
        slurm_requeue(arena, &id, &error);
    else if (slurm_scancel(arena, &id, &error))
        slurm_dir_write_outcome(task->dir, (struct slurm_outcome){STATUS_INTERNAL, reason});
}

static void on_heartbeat_timer(void *context)
{
    struct slurm_task *task = context;
    /* Nodes take turns, in groups that double, so that not all ask the controller at once. */
    int turn = 0;
    for (int rest = task->agent.assignment.index; rest > 1; rest /= 2)
        turn++;
    if (task->agent.launcher)
        report(task, "alive");
    if (++task->missed > MAX_MISSED_BY_TASK + turn) {
        task->missed = 0;
        handle_silent_batch(task);
        quit_if_launcher_ended(task);
    }
    timer_set(task->heartbeat_timer, clock_now() + task->interval);
}

/* The batch process has the launcher's status, of which srun would only complain again. */
static int run_task(void *argument, int proxy_fd)
{
    struct slurm_task *task = argument;
    uv_loop_t *loop = &task->agent.loop;
    struct error error;
    if (!agent_open(&task->agent, &error) ||
        !node_job_read(task->dir.arena, task->dir.path, &task->job, &error) ||
        !agent_start_launcher(&task->agent, &error)) {
        report(task, arena_printf(task->dir.arena, "ended %d", error_exit_status(&error)));
        return error_report(&error);
    }
    task->interval = node_table_heartbeat_interval(task->dir.arena, &task->job);
    task->input = io_watcher_new(loop, STDIN_FILENO, UV_READABLE, on_input, task);
    if (proxy_fd >= 0)
        task->proxy = io_watcher_new(loop, proxy_fd, UV_READABLE, on_proxy_killed, task);
    task->kill_timer = timer_new(loop, on_kill_timer, task);
    task->heartbeat_timer = timer_new(loop, on_heartbeat_timer, task);
    on_heartbeat_timer(task);
    agent_run(&task->agent);
    io_watcher_free(task->input);
    io_watcher_free(task->proxy);
    timer_free(task->kill_timer);
    timer_free(task->heartbeat_timer);
    agent_close(&task->agent);
    return 0;
}

int slurm_task_run(struct slurm_dir dir, bool is_shielded)
{
    struct env env = env_from(dir.arena, environ);
    struct slurm_task task = {
        .agent = {.arena = dir.arena,
                  .job_dir = dir.path,
                  .kills_orphans = true,
                  .context = &task,
                  .prepare = prepare_launcher,
                  .on_signal = on_signal,
                  .on_exit = on_launcher_exit},
        .dir = dir,
        .name = text_as_file_name(dir.arena, env_get_or(&env, "SLURMD_NODENAME", "unnamed"))};
    struct node_assignment *assignment = &task.agent.assignment;
    if (!text_to_int(env_get_or(&env, "SLURM_STEP_NUM_NODES", ""), 1, MAX_NODES,
                     &assignment->max_nodes) ||
        !text_to_int(env_get_or(&env, "SLURM_NODEID", ""), 0, assignment->max_nodes - 1,
                     &assignment->index)) {
        log_error("this is for the batch script of 'longboat submit' to run");
        return STATUS_USAGE;
    }
    is_shielded = is_shielded && !getenv(UNSHIELDED_VARIABLE);
    unsetenv(UNSHIELDED_VARIABLE);
    return is_shielded ? proxy_run(run_task, &task) : run_task(&task, -1);
}
