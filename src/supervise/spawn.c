#include "supervise/spawn.h"

#include "base/error.h"
#include "supervise/server_wait.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdalign.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <termios.h>
#include <unistd.h>

enum {
    STACK_SIZE = 64 * 1024,
    /* Pseudo-terminals are few, and shared by the whole machine. */
    MAX_WORKERS_ON_TERMINALS = 64,
};

struct spawn_args {
    const struct spawn_request *request;
    pid_t parent;
    int error_number; /* written by the child if it fails */
};

static bool set_up_child(const struct spawn_request *request, pid_t parent)
{
    /* The parent may have died before the request for a signal was made. */
    if (setsid() < 0 || prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent)
        return false;
    for (int i = 0; i < request->inherited_count; i++)
        if (fcntl(request->inherited_fds[i], F_SETFD, 0) < 0)
            return false;
    for (int fd = 0; fd < 3; fd++)
        if (request->fds[fd] != fd && dup2(request->fds[fd], fd) < 0)
            return false;
    if (request->cpus &&
        sched_setaffinity(0, sizeof *request->cpus, (const cpu_set_t *)request->cpus) < 0)
        return false;
    setrlimit(RLIMIT_NOFILE, &request->open_files);
    sigset_t none;
    sigemptyset(&none);
    return sigprocmask(SIG_SETMASK, &none, NULL) == 0;
}

/* Runs in the parent's memory while the parent sleeps, so it makes nothing but system calls.
 * AddressSanitizer would leave this frame marked after exec, on a stack that the parent reuses. */
__attribute__((no_sanitize_address)) static int exec_child(void *argument)
{
    struct spawn_args *args = argument;
    const struct spawn_request *request = args->request;
    if (set_up_child(request, args->parent))
        execve(request->path, (char *const *)request->argv, (char *const *)request->envp);
    args->error_number = errno ? errno : ESRCH;
    return STATUS_CANNOT_EXECUTE;
}

static pid_t clone_child(struct spawn_args *args)
{
    alignas(max_align_t) char stack[STACK_SIZE];
#ifdef __SANITIZE_THREAD__ /* which takes any clone() for a fork, and resets its state in the \
                              child */
    struct spawn_args *shared =
        mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    *shared = *args;
    pid_t pid = clone(exec_child, stack + sizeof stack, CLONE_VFORK | SIGCHLD, shared);
    *args = *shared;
    munmap(shared, sizeof *shared);
    return pid;
#else
    return clone(exec_child, stack + sizeof stack, CLONE_VM | CLONE_VFORK | SIGCHLD, args);
#endif
}

pid_t spawn(const struct spawn_request *request)
{
    struct spawn_args args = {.request = request, .parent = getpid()};
    pid_t pid = clone_child(&args);
    if (pid < 0 || !args.error_number)
        return pid;
    waitpid(pid, NULL, 0);
    errno = args.error_number;
    return -1;
}

/* A pseudo-terminal that passes bytes through unchanged. */
static bool open_terminal(int ends[2])
{
    char name[64];
    struct termios modes;
    ends[0] = posix_openpt(O_RDWR | O_NOCTTY | O_CLOEXEC);
    if (ends[0] < 0)
        return false;
    if (unlockpt(ends[0]) == 0 && ptsname_r(ends[0], name, sizeof name) == 0 &&
        tcgetattr(ends[0], &modes) == 0) {
        modes.c_oflag &= ~(tcflag_t)OPOST;
        tcsetattr(ends[0], TCSANOW, &modes);
        /* Write-only, so that a session's leader cannot come to be controlled by it. */
        ends[1] = open(name, O_WRONLY | O_NOCTTY | O_CLOEXEC);
        if (ends[1] >= 0)
            return true;
    }
    close(ends[0]);
    return false;
}

/* One pipe keeps the order of a worker's two outputs, where nothing needs them apart. */
static bool shares_one_stream(const struct display *display, const struct worker_plan *worker)
{
    const struct stream_plan *out = &worker->streams[CHANNEL_STDOUT];
    const struct stream_plan *err = &worker->streams[CHANNEL_STDERR];
    return worker->merged ||
           (display->count == 1 && !out->path && !err->path && out->shown == err->shown);
}

/* Where the replaced launcher hands its terminal to workers, they keep their colours and bars. */
static bool open_output(const struct supervisor_state *supervisor, const struct stream_plan *plan,
                        int channel, int ends[2])
{
    struct winsize size;
    bool wants_terminal = supervisor->spec->workers <= MAX_WORKERS_ON_TERMINALS && plan->shown &&
                          !plan->path &&
                          display_console(supervisor->display, (enum channel)channel)->terminal;
    if (!wants_terminal || !open_terminal(ends))
        return pipe2(ends, O_CLOEXEC) == 0;
    if (ioctl(STDOUT_FILENO + channel, TIOCGWINSZ, &size) == 0)
        ioctl(ends[0], TIOCSWINSZ, &size);
    return true;
}

static bool open_outputs(const struct supervisor_state *supervisor, const struct worker_plan *plan,
                         int *ours, int *theirs)
{
    int count = shares_one_stream(supervisor->display, plan) ? 1 : CHANNEL_COUNT;
    for (int channel = 0; channel < count; channel++) {
        int ends[2];
        if (!open_output(supervisor, &plan->streams[channel], channel, ends))
            return false;
        ours[channel] = ends[0];
        theirs[channel] = theirs[CHANNEL_STDERR] = ends[1];
    }
    return true;
}

void worker_process_close_outputs(struct worker_process *process)
{
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        if (process->outputs[channel] >= 0)
            close(process->outputs[channel]);
        process->outputs[channel] = -1;
    }
}

struct worker_process spawn_worker(const struct supervisor_state *supervisor,
                                   const struct worker_plan *plan, const struct env *env,
                                   const int *inherited_fds, int inherited_count)
{
    const struct job_spec *spec = supervisor->spec;
    struct worker_process process = {.pid = -1, .outputs = {-1, -1}};
    struct spawn_request request = {
        .path = spec->command.path,
        .argv = plan->argv.items,
        .envp = env->entries.items,
        .fds = {plan->local_rank == spec->console.stdin_rank ? STDIN_FILENO : supervisor->dev_null,
                -1, -1},
        .inherited_fds = inherited_fds,
        .inherited_count = inherited_count,
        .cpus = spec->cpus ? &spec->cpus[plan->local_rank] : NULL,
        .open_files = supervisor->worker_file_limit,
    };
    struct arena scratch = {0};
    if (plan->role_rank.role == ROLE_TRAINER)
        server_wait_hold(&scratch, spec, &request);

    if (open_outputs(supervisor, plan, process.outputs, &request.fds[STDOUT_FILENO]))
        process.pid = spawn(&request);
    int reason = errno;
    arena_free(&scratch);
    if (request.fds[STDOUT_FILENO] >= 0)
        close(request.fds[STDOUT_FILENO]);
    if (request.fds[STDERR_FILENO] != request.fds[STDOUT_FILENO])
        close(request.fds[STDERR_FILENO]);
    if (process.pid < 0)
        worker_process_close_outputs(&process);
    errno = reason;
    return process;
}
