#include "submit/agent.h"

#include "base/files.h"
#include "base/text.h"
#include "submit/node_dir.h"

#include <errno.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    /* For a killed launcher's second process to end the workers and remove its files. It holds the
     * outputs until then. So may a daemon that `setup` has started, for ever. */
    CLEANUP_TIMEOUT = 3000,
    KILL_TIMEOUT = 10000,
    KILL_INTERVAL = 10,
};

const int agent_signals[] = {SIGTERM, SIGINT,  SIGHUP,  SIGQUIT, SIGUSR1, SIGUSR2,
                             SIGCHLD, SIGTSTP, SIGCONT, SIGALRM, SIGXCPU, 0};

void agent_signal(const struct agent *agent, int signal)
{
    if (agent->launcher)
        subprocess_signal(agent->launcher, signal);
}

/* The launcher's own exit is left for its subprocess to collect. */
static void reap_orphans(const struct agent *agent)
{
    pid_t launcher = agent->launcher ? subprocess_pid(agent->launcher) : 0;
    for (siginfo_t info = {0}; waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 &&
                               info.si_pid && info.si_pid != launcher;
         info.si_pid = 0)
        waitpid(info.si_pid, NULL, 0);
}

static void kill_children(void)
{
    struct arena arena = {0};
    const char *text =
        file_read(&arena, arena_printf(&arena, "/proc/self/task/%d/children", getpid()), 1 << 20);
    struct strlist children = strlist_split(&arena, text ? text : "", ' ');
    for (int i = 0, pid; i < children.count; i++)
        if (text_to_int(children.items[i], 2, INT_MAX, &pid))
            kill(pid, SIGKILL);
    arena_free(&arena);
}

/* For a subreaper, having no child proves that the whole tree is gone. */
static void kill_orphans(millis grace)
{
    millis started_at = clock_now();
    for (pid_t pid;
         (pid = waitpid(-1, NULL, WNOHANG)) >= 0 && clock_now() < started_at + KILL_TIMEOUT;) {
        if (pid > 0)
            continue;
        if (clock_now() >= started_at + grace)
            kill_children();
        poll(NULL, 0, KILL_INTERVAL);
    }
}

static void on_signal(void *context, const struct signalfd_siginfo *info)
{
    struct agent *agent = context;
    if (info->ssi_signo == SIGCHLD) {
        if (agent->kills_orphans)
            reap_orphans(agent);
    } else if (agent->on_signal) {
        agent->on_signal(agent->context, info);
    } else {
        agent_signal(agent, (int)info->ssi_signo);
    }
}

static void on_launcher_output(void *context, int fd, const char *bytes, size_t length)
{
    const struct agent *agent = context;
    agent->on_output(agent->context, fd, bytes, length);
}

static void on_launcher_exit(void *context, int status, bool was_killed)
{
    struct agent *agent = context;
    subprocess_free(agent->launcher);
    agent->launcher = NULL;
    agent->status = status;
    agent->was_killed = was_killed;
    if (agent->kills_orphans)
        kill_orphans(was_killed ? CLEANUP_TIMEOUT : 0);
    if (agent->records_status)
        node_dir_record_exit(agent->arena, agent->job_dir, status);
    if (agent->on_exit)
        agent->on_exit(agent->context);
    else
        uv_stop(&agent->loop);
}

static int become_launcher(void *context)
{
    struct agent *agent = context;
    struct error error;
    if (!agent->prepare || agent->prepare(agent->context, &error))
        node_exec_launcher(agent->arena, agent->program, agent->job_dir, agent->assignment, &error);
    return error_report(&error);
}

bool agent_open(struct agent *agent, struct error *error)
{
    int code = uv_loop_init(&agent->loop);
    if (code < 0)
        return fail(error, ERROR_FAILED, "cannot start an event loop: %s", uv_strerror(code));
    agent->signal_watcher = signal_watcher_new(
        &agent->loop, agent->signals ? agent->signals : agent_signals, on_signal, agent);
    if (agent->kills_orphans)
        prctl(PR_SET_CHILD_SUBREAPER, 1);
    return true;
}

bool agent_start_launcher(struct agent *agent, struct error *error)
{
    static const struct subprocess_handlers handlers = {.on_output = on_launcher_output,
                                                        .on_exit = on_launcher_exit};
    struct subprocess_options options = {.function = become_launcher,
                                         .argument = agent,
                                         .pipes = agent->on_output ? SUBPROCESS_OUTPUTS : 0,
                                         .inherits_stdin = !agent->new_session,
                                         .new_session = agent->new_session,
                                         .drain_timeout = CLEANUP_TIMEOUT};
    agent->launcher = subprocess_start(&agent->loop, &options, &handlers, agent, error);
    if (agent->records_status && agent->launcher)
        node_dir_record_start(agent->arena, agent->job_dir, subprocess_pid(agent->launcher));
    else if (agent->records_status)
        node_dir_record_exit(agent->arena, agent->job_dir, error_exit_status(error));
    return agent->launcher != NULL;
}

void agent_run(struct agent *agent)
{
    uv_run(&agent->loop, UV_RUN_DEFAULT);
}

void agent_close(struct agent *agent)
{
    signal_watcher_free(agent->signal_watcher);
    uv_run(&agent->loop, UV_RUN_NOWAIT); /* frees the closed handles */
    uv_loop_close(&agent->loop);
}

int agent_supervise(struct agent *agent)
{
    struct error error;
    if (!agent_open(agent, &error) || !agent_start_launcher(agent, &error))
        return error_report(&error);
    agent_run(agent);
    agent_close(agent);
    return agent->status;
}

/* Over the socket, the daemon sends its pid and later one byte of exit status. */
struct proxy {
    int (*function)(void *argument, int proxy_fd);
    void *argument;
    int fd, daemon_fd;
    pid_t daemon;
    int status;
};

void proxy_release(int proxy_fd, int status)
{
    send(proxy_fd, &(unsigned char){(unsigned char)status}, 1, MSG_NOSIGNAL);
}

static int run_daemon(void *context)
{
    const struct proxy *proxy = context;
    close(proxy->fd);
    close(signals_block(agent_signals)); /* they stay pending until the function takes them */
    write_all(proxy->daemon_fd, &(pid_t){getpid()}, sizeof(pid_t));
    proxy_release(proxy->daemon_fd, proxy->function(proxy->argument, proxy->daemon_fd));
    return 0;
}

/* A double fork: init adopts the daemon when this process exits. */
static int spawn_daemon(void *proxy)
{
    struct error error;
    struct subprocess_options options = {.function = run_daemon,
                                         .argument = proxy,
                                         .inherits_stdin = true,
                                         .new_session = true,
                                         .parent_death_signal = -1};
    return subprocess_spawn(&options, NULL, &error) < 0 ? error_report(&error) : 0;
}

static void on_proxy_signal(void *context, const struct signalfd_siginfo *info)
{
    const struct proxy *proxy = context;
    if (info->ssi_signo != SIGCHLD)
        kill(proxy->daemon, (int)info->ssi_signo);
}

static void on_daemon_done(void *context)
{
    struct proxy *proxy = context;
    unsigned char status;
    proxy->status = read(proxy->fd, &status, 1) == 1 ? status : STATUS_INTERNAL;
    submit_loop_wake();
}

int proxy_run(int (*function)(void *argument, int proxy_fd), void *argument)
{
    struct error error;
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0) {
        error_set(&error, ERROR_FAILED, "cannot start a process: %s", strerror(errno));
        return error_report(&error);
    }
    struct proxy proxy = {
        .function = function, .argument = argument, .fd = ends[0], .daemon_fd = ends[1]};
    close(signals_block(agent_signals));
    struct subprocess_options options = {
        .function = spawn_daemon, .argument = &proxy, .inherits_stdin = true};
    pid_t child = subprocess_spawn(&options, NULL, &error);
    if (child < 0)
        return error_report(&error);
    close(proxy.daemon_fd);
    subprocess_wait(child);
    if (read(proxy.fd, &proxy.daemon, sizeof proxy.daemon) != sizeof proxy.daemon)
        return STATUS_INTERNAL;

    struct signal_watcher *signals =
        signal_watcher_new(submit_loop(), agent_signals, on_proxy_signal, &proxy);
    struct io_watcher *daemon =
        io_watcher_new(submit_loop(), proxy.fd, UV_READABLE, on_daemon_done, &proxy);
    submit_loop_run(NEVER, false);
    io_watcher_free(daemon);
    signal_watcher_free(signals);
    return proxy.status;
}
