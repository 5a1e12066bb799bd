#include "supervise/exec/tool.h"

#include "base/files.h"
#include "base/log.h"
#include "base/signals.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "supervise/guardian.h"
#include "supervise/on_event.h"
#include "supervise/proctree.h"

#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    /* After its stopped job has ended, before the tool gets the signal too. */
    CLEAN_UP_TIME = 10000,
    /* For what the tool has left in the background to start a job. Once there has been one, what is
     * left is more likely a daemon. */
    FIRST_JOB_TIMEOUT = 60000,
    NEXT_JOB_TIMEOUT = 5000,
    /* Launchers need not be children of this process, so their ends are polled for. */
    POLL_INTERVAL = 20,
};

struct tool {
    const struct job_spec *spec;
    const char *name;
    bool prints_help;
    pid_t pid;
    int status;      /* -1 while it runs */
    int stop_signal; /* the first that came, or 0 */
    bool has_abandoned_jobs;
    millis signal_at, kill_at;
    millis busy_at; /* when the tool or a job last ran */
};

/* If this process is killed, a second one ends the tool and the jobs, and removes the directory. */
static pid_t start_cleaner(const struct tool *tool)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    pid_t pid = fork();
    if (pid != 0) {
        close(ends[0]);
        /* Until it has its own session, it cannot be told from the tool's processes. */
        return read(ends[1], &(char){0}, 1) == 1 ? pid : -1;
    }
    setsid();
    prctl(PR_SET_NAME, "lb-cleaner");
    close(ends[1]);
    for (write_all(ends[0], "", 1); read(ends[0], &(char){0}, 1) > 0;)
        continue;
    kill(-tool->pid, SIGKILL);
    exec_dir_visit_jobs(tool->spec->temp_dir, SIGKILL);
    dir_remove(tool->spec->temp_dir);
    _exit(0);
}

static void signal_tool(struct tool *tool, int number)
{
    kill(-tool->pid, number);
    tool->signal_at = NEVER;
    tool->kill_at =
        clock_earlier(tool->kill_at, clock_now() + tool->spec->lifecycle.shutdown_timeout);
}

static void on_stop_signal(struct tool *tool, int number)
{
    if (!tool->stop_signal) {
        tool->stop_signal = number;
        exec_dir_stop(tool->spec->temp_dir, number);
    }
    if (!exec_dir_visit_jobs(tool->spec->temp_dir, number).running)
        signal_tool(tool, number);
}

static void on_other_signal(const struct tool *tool, int number)
{
    if (number == SIGTSTP) {
        proctree_signal(SIGSTOP);
        guardian_suspend_self();
        proctree_signal(SIGCONT);
    } else if (!exec_dir_visit_jobs(tool->spec->temp_dir, number).running && tool->status < 0) {
        kill(tool->pid, number);
    }
}

static void on_tool_exit(struct tool *tool, int wait_status)
{
    const char *dir = tool->spec->temp_dir;
    tool->status = exit_status_of_wait(wait_status);
    tool->busy_at = clock_now();
    if (tool->stop_signal)
        return;
    if (tool->status != 0) {
        exec_dir_stop(dir, SIGTERM);
        tool->has_abandoned_jobs = exec_dir_visit_jobs(dir, SIGTERM).running > 0;
        if (tool->has_abandoned_jobs)
            log_error("'%s' ended with status %d, so its job is stopped", tool->name, tool->status);
        return;
    }
    struct exec_jobs jobs = exec_dir_visit_jobs(dir, 0);
    if (jobs.running || (!jobs.started && proctree_has_children()))
        log_info("'%s' has ended; waiting for what it started in the background", tool->name);
}

static void reap(struct tool *tool)
{
    int wait_status, tool_status = -1;
    for (pid_t pid; (pid = waitpid(-1, &wait_status, WNOHANG | __WALL)) > 0;)
        if (pid == tool->pid)
            tool_status = wait_status;
    if (tool_status >= 0)
        on_tool_exit(tool, tool_status);
}

/* Called while the tool outlasts its stopped jobs. */
static void stop_tool(struct tool *tool)
{
    millis now = clock_now();
    if (now >= tool->kill_at) {
        log_warning("'%s' has not ended after %s; killing it", tool->name,
                    signal_name(tool->stop_signal));
        kill(-tool->pid, SIGKILL);
        tool->kill_at = now + tool->spec->lifecycle.shutdown_timeout + CLEAN_UP_TIME;
    } else if (now >= tool->signal_at) {
        signal_tool(tool, tool->stop_signal);
    } else if (tool->signal_at == NEVER && tool->kill_at == NEVER) {
        tool->signal_at = now + CLEAN_UP_TIME;
    }
}

static bool is_over(const struct tool *tool, const struct exec_jobs *jobs)
{
    if (tool->status < 0 || jobs->running)
        return false;
    return tool->status || tool->stop_signal || !proctree_has_children() ||
           clock_now() >= tool->busy_at + (jobs->started ? NEXT_JOB_TIMEOUT : FIRST_JOB_TIMEOUT);
}

static struct exec_jobs watch(struct tool *tool, const struct guardian_link *link)
{
    for (;;) {
        struct timespec span = clock_span(POLL_INTERVAL);
        bool polls = tool->stop_signal || tool->status >= 0;
        int number = sigtimedwait(&link->read_signals, NULL, polls ? &span : NULL);
        if (number > 0 && sigismember(&link->stop_signals, number))
            on_stop_signal(tool, number);
        else if (number > 0 && number != SIGCHLD)
            on_other_signal(tool, number);
        reap(tool);
        struct exec_jobs jobs = exec_dir_visit_jobs(tool->spec->temp_dir, 0);
        if (jobs.running)
            tool->busy_at = clock_now();
        if (is_over(tool, &jobs))
            return jobs;
        if (tool->stop_signal && !jobs.running)
            stop_tool(tool);
    }
}

static int conclude(const struct tool *tool, const struct exec_jobs *jobs)
{
    if (tool->stop_signal || tool->has_abandoned_jobs)
        proctree_kill(NULL, NULL);
    if (tool->stop_signal)
        return STATUS_SIGNAL_BASE + tool->stop_signal;
    if (!jobs->started && !tool->prints_help)
        log_warning("'%s' started no job, so Longboat supervised nothing%s", tool->name,
                    tool->status ? ""
                                 : "; it must run torchrun, accelerate or deepspeed on this "
                                   "machine, and add to PYTHONPATH rather than replace it");
    return jobs->last_status && !tool->has_abandoned_jobs ? jobs->last_status : tool->status;
}

/* Otherwise the last that --on-event has heard would be a success, or nothing. */
static void report_failure(const struct tool *tool, const struct exec_jobs *jobs, int status)
{
    struct arena *arena = tool->spec->arena;
    if (status == 0 || jobs->last_status) /* a job reports its own failure */
        return;
    on_event_end_alone(
        tool->spec, status, tool->stop_signal ? OUTCOME_SIGNALLED : OUTCOME_FAILED,
        arena_printf(arena, "'%s' ended with status %d while no job ran", tool->name, status));
}

static void suggest_shell(const char *program)
{
    if (strchr(program, ' '))
        log_info(
            "the command is not given to a shell; leave out its quotes, or put sh -c before it");
    else if (strchr(program, '='))
        log_info("to set a variable for the command, put env before it");
}

int tool_run(const struct job_spec *spec, const struct exec_settings *settings,
             const struct strlist *argv)
{
    struct error error;
    struct guardian_link link;
    guardian_take_signals(spec, &link);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    if (!exec_dir_make(spec, settings, &error))
        return error_report(&error);
    struct tool tool = {.spec = spec,
                        .name = basename(argv->items[0]),
                        .prints_help =
                            text_is_among(argv->items[argv->count - 1], ARGV("--help", "-h")),
                        .status = -1,
                        .signal_at = NEVER,
                        .kill_at = NEVER};
    tool.pid = subprocess_spawn(&(struct subprocess_options){.argv = argv->items,
                                                             .inherits_stdin = true,
                                                             .new_session = true},
                                NULL, &error);
    if (tool.pid < 0) {
        dir_remove(spec->temp_dir);
        int status = error_report(&error);
        suggest_shell(argv->items[0]);
        return status;
    }
    pid_t cleaner = start_cleaner(&tool);
    proctree_set_apart(cleaner, true);
    struct exec_jobs jobs = watch(&tool, &link);
    int status = conclude(&tool, &jobs);
    dir_remove(spec->temp_dir);
    if (cleaner > 0 && waitpid(cleaner, NULL, WNOHANG) == 0 && kill(cleaner, SIGKILL) == 0)
        waitpid(cleaner, NULL, 0);
    report_failure(&tool, &jobs, status);
    return status;
}
