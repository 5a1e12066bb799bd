#include "supervise/supervisor.h"

#include "base/files.h"
#include "observe/metrics/server.h"
#include "supervise/output/log_index.h"
#include "supervise/runner.h"
#include "supervise/watch/control_socket.h"
#include "supervise/watch/query_handlers.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/signalfd.h>
#include <unistd.h>

enum {
    SPARE_FILES = 32,
    /* A port, a pipe and a log, or two pipes and two logs. */
    FILES_FOR_WORKER = 4,
    /* Its two pipes, its socket and the worker's, and the file with its variables. */
    FILES_FOR_STANDBY = 6,
    /* For probing other nodes' ports, and for connections that are not authenticated yet. */
    SPARE_FILES_FOR_RDZV = 64,
};

struct supervisor {
    const struct job_spec *spec;
    const struct guardian_link *link;
    uv_loop_t loop;
    struct io_watcher *link_watcher;
    struct io_watcher *signal_watcher;
    int signal_fd;

    struct job_dirs dirs;
    struct display display;
    struct event_log events;
    struct supervisor_state state;
    struct runner runner;
    struct metrics_server *metrics;

    bool guardian_is_gone;
    bool skips_final_wait; /* the user will not wait for the console or the logs */
    millis exit_by;        /* after a stop signal; else NEVER */
    bool has_blocked_thread;
};

static void on_stop_signal(struct supervisor *supervisor, int signal)
{
    supervisor->skips_final_wait |= signal == SIGINT && supervisor->runner.fsm.stop_signal;
    supervisor->exit_by = clock_earlier(supervisor->exit_by,
                                        clock_now() + supervisor->spec->lifecycle.shutdown_timeout);
    runner_stop(&supervisor->runner, signal);
}

static void on_relayed_signal(struct supervisor *supervisor, int signal)
{
    if (sigismember(&supervisor->link->stop_signals, signal))
        on_stop_signal(supervisor, signal);
    else if (signal == SIGTSTP || signal == SIGCONT)
        runner_suspend(&supervisor->runner, signal == SIGTSTP);
    else
        runner_forward_signal(&supervisor->runner, signal);
}

/* Returns a signal, 0 if none is waiting, or -1 if the guardian is gone. */
static int read_link(struct supervisor *supervisor)
{
    unsigned char signal;
    ssize_t length = read(supervisor->link->fd, &signal, 1);
    if (length == 0) {
        supervisor->guardian_is_gone = true;
        return -1;
    }
    return length > 0 ? signal : 0;
}

static void on_link_readable(void *context)
{
    struct supervisor *supervisor = context;
    int signal = read_link(supervisor);
    if (signal > 0)
        on_relayed_signal(supervisor, signal);
    if (signal < 0) {
        io_watcher_free(supervisor->link_watcher);
        supervisor->link_watcher = NULL;
        runner_abandon(&supervisor->runner);
    }
}

/* A scheduler may signal every process of a job. A signal that must not count twice goes round by
 * the guardian, where it merges with the guardian's own copy. */
static void on_direct_signal(struct supervisor *supervisor, int signal)
{
    if (signal != SIGINT && sigismember(&supervisor->link->stop_signals, signal))
        on_stop_signal(supervisor, signal);
    else if (getppid() == supervisor->link->guardian)
        kill(supervisor->link->guardian, signal);
}

static void on_signal_fd(void *context)
{
    struct supervisor *supervisor = context;
    struct signalfd_siginfo info;
    if (read(supervisor->signal_fd, &info, sizeof info) != sizeof info)
        return;
    if (info.ssi_signo == SIGCHLD)
        runner_reap(&supervisor->runner);
    else
        on_direct_signal(supervisor, (int)info.ssi_signo);
}

static bool open_loop(struct supervisor *supervisor, struct error *error)
{
    supervisor->signal_fd = signalfd(-1, &supervisor->link->read_signals, SFD_CLOEXEC);
    int result = supervisor->signal_fd < 0 ? -errno : uv_loop_init(&supervisor->loop);
    if (result < 0)
        return fail(error, ERROR_FAILED, "cannot set up an event loop: %s", strerror(-result));
    supervisor->link_watcher = io_watcher_new(&supervisor->loop, supervisor->link->fd, UV_READABLE,
                                              on_link_readable, supervisor);
    supervisor->signal_watcher = io_watcher_new(&supervisor->loop, supervisor->signal_fd,
                                                UV_READABLE, on_signal_fd, supervisor);
    return true;
}

static void close_loop(struct supervisor *supervisor)
{
    io_watcher_free(supervisor->link_watcher);
    io_watcher_free(supervisor->signal_watcher);
    uv_run(&supervisor->loop, UV_RUN_DEFAULT);
    uv_loop_close(&supervisor->loop);
    close(supervisor->signal_fd);
}

static bool check_file_limit(const struct job_spec *spec, rlim_t limit, struct error *error)
{
    rlim_t per_worker = FILES_FOR_WORKER + (spec->standby.enabled ? FILES_FOR_STANDBY : 0);
    rlim_t needed = (rlim_t)spec->workers * per_worker + SPARE_FILES;
    /* Any node may come to coordinate, and then has a connection to each. */
    if (spec->rdzv.mode != RDZV_NONE)
        needed += (rlim_t)spec->rdzv.max_nodes + SPARE_FILES_FOR_RDZV;
    if (needed <= limit)
        return true;
    return fail_invalid(
        error, "%d workers%s need %llu open files, and the limit is %llu; raise it with ulimit -Hn",
        spec->workers, spec->rdzv.mode == RDZV_NONE ? "" : " and the job's nodes",
        (unsigned long long)needed, (unsigned long long)limit);
}

static bool should_give_up_on_console(void *context)
{
    struct supervisor *supervisor = context;
    int signal = read_link(supervisor);
    supervisor->skips_final_wait |=
        signal > 0 && sigismember(&supervisor->link->stop_signals, signal);
    return supervisor->skips_final_wait || supervisor->guardian_is_gone;
}

static bool should_give_up_on_files(void *context, millis stalled)
{
    struct supervisor *supervisor = context;
    return should_give_up_on_console(supervisor) || clock_now() >= supervisor->exit_by ||
           stalled >= supervisor->spec->lifecycle.shutdown_timeout;
}

/* The queues take over the locks, since even closing one can block. */
static void open_files(struct supervisor *supervisor)
{
    const struct job_spec *spec = supervisor->spec;
    struct job_dirs *dirs = &supervisor->dirs;
    const char *temp = dirs->has_temp ? spec->temp_dir : NULL;
    dirs_register(dirs, spec);
    supervisor->state.writes = file_queue_open(
        &supervisor->loop,
        (struct file_queue_options){.name = arena_printf(spec->arena, "the directory %s",
                                                         dirs->logs ? dirs->logs : dirs->own),
                                    .limits = file_queue_defaults,
                                    .fds = {dirs->logs_lock},
                                    .fd_count = 1,
                                    .should_give_up = should_give_up_on_files,
                                    .context = supervisor});
    supervisor->state.reads =
        file_queue_open(&supervisor->loop,
                        (struct file_queue_options){
                            .limits = file_queue_defaults, .fds = {dirs->own_lock}, .fd_count = 1});
    dirs->logs_lock = dirs->own_lock = -1;
    display_open(&supervisor->display, &supervisor->loop, dirs->own, supervisor->state.writes,
                 temp);
    events_open(&supervisor->events, supervisor->state.writes, dirs->own, temp);
    supervisor->events.shown = spec->console.show_events;
    supervisor->events.listener = supervisor->metrics ? metrics_on_event : NULL;
    supervisor->events.context = supervisor->metrics;
}

static void close_files(struct supervisor *supervisor)
{
    file_queue_drain(supervisor->state.writes);
    bool is_closed = log_index_close(supervisor->state.log_index);
    is_closed &= display_close(&supervisor->display, &supervisor->spec->console,
                               should_give_up_on_console, supervisor);
    is_closed &= file_queue_close(supervisor->state.writes);
    is_closed &= file_queue_close(supervisor->state.reads);
    supervisor->has_blocked_thread |= !is_closed;
}

static void run_job(struct supervisor *supervisor)
{
    struct supervisor_state *state = &supervisor->state;
    struct runner *runner = &supervisor->runner;
    open_files(supervisor);
    supervisor->link->shared->handles_signals = true;
    state->log_index =
        log_index_new(state->loop, state->spec, state->dirs, state->writes, state->reads);
    state->started = clock_wall();
    state->dev_null = open("/dev/null", O_RDONLY | O_CLOEXEC);
    struct control_socket *control = control_socket_open(runner, state);
    runner_start(runner, state, &supervisor->link->shared->fence_at, query_handle);
    uv_run(state->loop, UV_RUN_DEFAULT);

    supervisor->events.listener = NULL;
    metrics_close(supervisor->metrics);
    if (runner->status == 0 && !server_monitor_remove_resume_file(&runner->servers))
        supervisor->has_blocked_thread = true;
    supervisor->has_blocked_thread |= !runner_close(runner);
    events_close(state->events);
    log_index_wait(state->log_index);
    /* Whoever finds the socket gone looks for the job's end in its files. */
    file_queue_wait(state->writes, file_queue_defaults.late_after);
    control_socket_close(control);
    close_files(supervisor);
    log_index_free(state->log_index);
    close(state->dev_null);
}

static bool open_metrics(struct supervisor *supervisor, struct error *error)
{
    const struct job_spec *spec = supervisor->spec;
    if (!spec->metrics_endpoint)
        return true;
    supervisor->metrics = metrics_open(&supervisor->loop, spec->metrics_endpoint,
                                       node_status_collect, &supervisor->runner, error);
    return supervisor->metrics != NULL;
}

/* If the blocked thread shares this one's descriptors, it would keep these open. */
static _Noreturn void exit_with_blocked_thread(const struct guardian_link *link, int status)
{
    link->shared->status = status;
    close(link->fd);
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (!file_is_regular(fd))
            close(fd);
    _exit(status);
}

int supervisor_run(const struct job_spec *spec, const struct guardian_link *link)
{
    struct supervisor supervisor = {.spec = spec, .link = link, .exit_by = NEVER};
    struct rlimit file_limit = file_limit_raise();
    supervisor.state = (struct supervisor_state){.spec = spec,
                                                 .dirs = &supervisor.dirs,
                                                 .loop = &supervisor.loop,
                                                 .display = &supervisor.display,
                                                 .events = &supervisor.events,
                                                 .launcher = link->guardian,
                                                 .worker_file_limit = file_limit};
    struct error error;
    if (!check_file_limit(spec, file_limit.rlim_max, &error) || !open_loop(&supervisor, &error))
        return error_report(&error);
    bool ok = dirs_open(&supervisor.dirs, spec, &error);
    if (ok)
        ok = open_metrics(&supervisor, &error);
    if (ok)
        run_job(&supervisor);
    dirs_close(&supervisor.dirs, spec);
    close_loop(&supervisor);
    if (supervisor.has_blocked_thread)
        exit_with_blocked_thread(link, supervisor.runner.status);
    return ok ? supervisor.runner.status : error_report(&error);
}
