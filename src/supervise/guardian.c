#include "supervise/guardian.h"

#include "base/error.h"
#include "base/files.h"
#include "base/log.h"
#include "base/signals.h"
#include "observe/file_queue.h"
#include "supervise/on_event.h"
#include "supervise/proctree.h"
#include "supervise/supervisor.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define SUPERVISOR_NAME "lb-supervisor"

enum {
    /* Wrappers such as timeout(1) signal both their child and its group. That is one Ctrl-C. */
    INTERRUPT_ECHO_TIME = 50,
    KILL_ROUND_TIME = 10,
    /* A new lease lasts longer than this, unless the node time-out is a second or so. */
    FENCE_POLL_INTERVAL = 1000,
    /* For the supervisor to open its directories, once a signal has asked it to stop. */
    OPEN_DIRS_TIMEOUT = 2000,
    /* For it to be reaped, once its main thread has ended. */
    REAP_TIMEOUT = 500,
};

struct guardian {
    const struct job_spec *spec;
    const struct guardian_link *link;
    pid_t supervisor;
    int pipe_fd;
    struct process_list preexisting; /* descendants that predate the launcher, and are spared */
    char error_path[PATH_MAX];       /* of standard error, if that has been closed */
};

static bool is_ignored(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

static void choose_signals(const struct job_spec *spec, struct guardian_link *link)
{
    static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGABRT, SIGALRM, SIGXCPU};
    static const int others[] = {SIGUSR1, SIGUSR2, SIGTSTP, SIGWINCH};
    sigemptyset(&link->stop_signals);
    for (size_t i = 0; i < COUNT_OF(stop_signals); i++)
        sigaddset(&link->stop_signals, stop_signals[i]);
    for (int number = 1; number < NSIG; number++)
        if (bitset_has(&spec->stop_signals, number))
            sigaddset(&link->stop_signals, number);
    if (is_ignored(SIGHUP)) /* nohup, which workers then inherit */
        sigdelset(&link->stop_signals, SIGHUP);
    link->read_signals = link->stop_signals;
    for (size_t i = 0; i < COUNT_OF(others); i++)
        sigaddset(&link->read_signals, others[i]);
    sigaddset(&link->read_signals, SIGCHLD);
}

/* Signals are blocked and never handled, so that workers start with the default for each. */
static void block_signals(const struct guardian_link *link)
{
    static const int often_ignored[] = {SIGTERM, SIGINT, SIGQUIT, SIGCHLD, SIGPIPE, SIGXFSZ};
    sigset_t blocked = link->read_signals;
    sigaddset(&blocked, SIGPIPE);
    sigaddset(&blocked, SIGXFSZ);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    for (size_t i = 0; i < COUNT_OF(often_ignored); i++)
        if (is_ignored(often_ignored[i]))
            signal(often_ignored[i], SIG_DFL);
}

void guardian_take_signals(const struct job_spec *spec, struct guardian_link *link)
{
    choose_signals(spec, link);
    block_signals(link);
}

/* `pkill -9 longboat` and `pkill -9 -f train.py` then leave one process to clean up. */
static void rename_process(char **argv)
{
    char *end = argv[0];
    for (int i = 0; argv[i] == end; i++)
        end += strlen(end) + 1;
    memset(argv[0], 0, (size_t)(end - argv[0]));
    snprintf(argv[0], (size_t)(end - argv[0]), "%s", SUPERVISOR_NAME);
    prctl(PR_SET_NAME, SUPERVISOR_NAME);
}

static sigset_t signal_set_of(int number)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, number);
    return set;
}

static void send_signal_byte(int pipe_fd, int number)
{
    write_all(pipe_fd, &(unsigned char){(unsigned char)number}, 1);
}

void guardian_suspend_self(void)
{
    sigset_t suspend = signal_set_of(SIGTSTP);
    raise(SIGTSTP);
    sigprocmask(SIG_UNBLOCK, &suspend, NULL);
    sigprocmask(SIG_BLOCK, &suspend, NULL);
}

static void relay_signal(int pipe_fd, int number)
{
    if (number == SIGINT) {
        sigset_t interrupt = signal_set_of(SIGINT);
        struct timespec echo_time = clock_span(INTERRUPT_ECHO_TIME);
        sigtimedwait(&interrupt, NULL, &echo_time);
    }
    send_signal_byte(pipe_fd, number);
    if (number == SIGTSTP) {
        guardian_suspend_self();
        send_signal_byte(pipe_fd, SIGCONT);
    }
}

/* Other children are reaped too: as a container's first process, this one gets every orphan. */
static bool reap(pid_t supervisor, int *wait_status)
{
    bool found = false;
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;) {
        if (pid == supervisor) {
            *wait_status = status;
            found = true;
        }
    }
    return found;
}

static bool is_new_session(pid_t session, const void *context)
{
    const struct process_list *preexisting = context;
    for (int i = 0; i < preexisting->count; i++)
        if (preexisting->items[i].session == session)
            return false;
    return true;
}

/* Returns how many orphans there were, apart from a supervisor that cannot be reaped. */
static int kill_orphans(const struct guardian *guardian)
{
    struct arena arena = {0};
    struct process_list orphans =
        proctree_list_sessions(&arena, is_new_session, &guardian->preexisting);
    int count = 0;
    for (int i = 0; i < orphans.count; i++) {
        process_kill_with_group(orphans.items[i].pid, orphans.items[i].group);
        count += orphans.items[i].pid != guardian->supervisor;
    }
    arena_free(&arena);
    return count;
}

static void clean_up_after_supervisor(const struct guardian *guardian)
{
    millis deadline = clock_now() + guardian->spec->lifecycle.kill_timeout;
    while (kill_orphans(guardian) > 0 && clock_now() < deadline) {
        proctree_await_child(KILL_ROUND_TIME);
        reap(0, &(int){0});
    }
    dir_remove(guardian->spec->temp_dir);
}

static int report_killed_supervisor(const struct guardian *guardian, int signal)
{
    clean_up_after_supervisor(guardian);
    if (*guardian->error_path)
        dup2(file_open_log(guardian->error_path, false, 0666), STDERR_FILENO);
    const char *error = arena_printf(
        guardian->spec->arena, "the supervising process was killed by %s, and the job with it",
        signal_name(signal));
    log_error("%s", error);
    on_event_supervisor_lost(guardian->spec, error);
    return STATUS_INTERNAL;
}

/* The other nodes go on without this one once its lease is over, even if the supervisor is stopped
 * or starved. */
static void fence_workers(const struct guardian *guardian)
{
    struct arena arena = {0};
    struct process_list tree =
        proctree_list_sessions(&arena, is_new_session, &guardian->preexisting);
    for (int i = 0; i < tree.count && clock_now() >= guardian->link->shared->fence_at; i++)
        if (tree.items[i].session != guardian->supervisor)
            process_kill_with_group(tree.items[i].pid, tree.items[i].group);
    arena_free(&arena);
}

static int await_signal(const struct guardian *guardian, millis deadline)
{
    const struct guardian_link *link = guardian->link;
    millis now = clock_now();
    if (guardian->spec->rdzv.mode != RDZV_NONE) {
        millis fence_at = link->shared->fence_at;
        if (fence_at <= now)
            fence_workers(guardian);
        deadline = clock_earlier(deadline, now + FENCE_POLL_INTERVAL);
        deadline = clock_earlier(deadline, fence_at > now ? fence_at : NEVER);
    }
    if (deadline == NEVER)
        return sigwaitinfo(&link->read_signals, NULL);
    struct timespec wait = clock_span(clock_later(deadline - now, 0));
    return sigtimedwait(&link->read_signals, NULL, &wait);
}

/* Its end of the pipe closes with its main thread, whatever its other threads wait for. */
static bool has_hung_up(const struct guardian *guardian)
{
    return poll(&(struct pollfd){.fd = guardian->pipe_fd}, 1, 0) > 0;
}

/* For a supervisor that is slow to be reaped: the status that it has left in shared memory, or else
 * the signal that /proc says has killed it. */
static bool read_unreaped_status(const struct guardian *guardian, int *wait_status)
{
    int status = guardian->link->shared->status;
    struct process process;
    if (status >= 0)
        *wait_status = W_EXITCODE(status, 0);
    else if (process_read(guardian->supervisor, &process) && WIFSIGNALED(process.wait_status))
        *wait_status = process.wait_status;
    else
        return false;
    return true;
}

static int watch_supervisor(const struct guardian *guardian)
{
    const struct guardian_link *link = guardian->link;
    int wait_status = 0;
    int stop_signal = 0;
    /* A hung disk can block the supervisor before it acts on signals, and can keep it from being
     * reaped after its end. Neither is waited for without a limit. */
    millis open_by = NEVER, reap_by = NEVER;
    while (!reap(guardian->supervisor, &wait_status)) {
        millis now = clock_now();
        if (now >= reap_by && read_unreaped_status(guardian, &wait_status))
            break;
        if (now >= reap_by || (reap_by == NEVER && has_hung_up(guardian)))
            reap_by = now + REAP_TIMEOUT;
        if (now >= open_by && !link->shared->handles_signals) {
            kill(guardian->supervisor, SIGKILL);
            clean_up_after_supervisor(guardian);
            return STATUS_SIGNAL_BASE + stop_signal;
        }
        if (now >= open_by)
            open_by = NEVER;
        int number = await_signal(guardian, clock_earlier(open_by, reap_by));
        if (number <= 0 || number == SIGCHLD)
            continue;
        if (!stop_signal && sigismember(&link->stop_signals, number)) {
            stop_signal = number;
            open_by = clock_now() + OPEN_DIRS_TIMEOUT;
        }
        relay_signal(guardian->pipe_fd, number);
    }
    if (WIFSIGNALED(wait_status))
        return report_killed_supervisor(guardian, WTERMSIG(wait_status));
    /* Workers that a scheduler signals directly can finish before the supervisor reads ours. */
    if (WEXITSTATUS(wait_status) == 0 && stop_signal)
        return STATUS_SIGNAL_BASE + stop_signal;
    return WEXITSTATUS(wait_status);
}

/* Exiting would close them, which blocks while their server is away. */
static void close_remote_outputs(struct guardian *guardian)
{
    if (file_is_remote(STDOUT_FILENO))
        file_replace_with_null(STDOUT_FILENO);
    if (file_is_remote(STDERR_FILENO) &&
        readlink("/proc/self/fd/2", guardian->error_path, sizeof guardian->error_path - 1) > 0)
        file_replace_with_null(STDERR_FILENO);
}

/* SIGCHLD then also comes when the other end is closed. */
static void watch_pipe(int pipe_fd)
{
    fcntl(pipe_fd, F_SETOWN, getpid());
    fcntl(pipe_fd, F_SETSIG, SIGCHLD);
    fcntl(pipe_fd, F_SETFL, O_ASYNC);
}

static int cannot_start(void)
{
    log_error("cannot start the supervising process: %s", strerror(errno));
    return STATUS_INTERNAL;
}

int guardian_run(const struct job_spec *spec, char **process_argv)
{
    struct guardian_link link = {.guardian = getpid()};
    guardian_take_signals(spec, &link);
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) < 0 || !proctree_is_visible())
        log_warning("workers' children that leave their process group cannot be found here, and "
                    "may outlive the job; that needs /proc and Linux 3.4");
    /* An entry point may have started a daemon before it became this process. */
    struct guardian guardian = {.spec = spec, .link = &link};
    if (proctree_has_children())
        guardian.preexisting = proctree_list(spec->arena);
    link.shared =
        mmap(NULL, sizeof *link.shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (link.shared == MAP_FAILED)
        return cannot_start();
    link.shared->fence_at = NEVER;
    link.shared->status = -1;
    int ends[2];
    pid_t supervisor = pipe2(ends, O_CLOEXEC) < 0 ? -1 : fork();
    if (supervisor < 0)
        return cannot_start();
    if (supervisor > 0) {
        close(ends[0]);
        guardian.supervisor = supervisor;
        guardian.pipe_fd = ends[1];
        watch_pipe(ends[1]);
        close_remote_outputs(&guardian);
        return watch_supervisor(&guardian);
    }
    close(ends[1]);
    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    rename_process(process_argv);
    link.fd = ends[0];
    return supervisor_run(spec, &link);
}
