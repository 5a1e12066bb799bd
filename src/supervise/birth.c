#include "supervise/birth.h"

#include "supervise/spawn.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

enum {
    /* Pseudo-terminals are few, and shared by the whole machine. */
    MAX_WORKERS_ON_TERMINALS = 64,
};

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
static bool open_output(const struct supervisor_state *context, const struct stream_plan *plan,
                        int channel, int ends[2])
{
    struct winsize size;
    bool wants_terminal = context->spec->workers <= MAX_WORKERS_ON_TERMINALS && plan->shown &&
                          !plan->path &&
                          display_console(context->display, (enum channel)channel)->terminal;
    if (!wants_terminal || !open_terminal(ends))
        return pipe2(ends, O_CLOEXEC) == 0;
    if (ioctl(STDOUT_FILENO + channel, TIOCGWINSZ, &size) == 0)
        ioctl(ends[0], TIOCSWINSZ, &size);
    return true;
}

static bool open_outputs(const struct supervisor_state *context, const struct worker_plan *plan,
                         int *ours, int *theirs)
{
    int count = shares_one_stream(context->display, plan) ? 1 : CHANNEL_COUNT;
    for (int channel = 0; channel < count; channel++) {
        int ends[2];
        if (!open_output(context, &plan->streams[channel], channel, ends))
            return false;
        ours[channel] = ends[0];
        theirs[channel] = theirs[CHANNEL_STDERR] = ends[1];
    }
    return true;
}

void newborn_close_outputs(struct newborn *newborn)
{
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        if (newborn->outputs[channel] >= 0)
            close(newborn->outputs[channel]);
        newborn->outputs[channel] = -1;
    }
}

struct newborn give_birth(const struct supervisor_state *context, const struct worker_plan *plan,
                          const struct env *env, const int *kept_fds, int kept_count)
{
    const struct job_spec *spec = context->spec;
    struct newborn newborn = {.pid = -1, .outputs = {-1, -1}};
    struct spawn_request request = {
        .path = spec->command.path,
        .argv = spec->command.argv.items,
        .envp = env->entries.items,
        .fds = {plan->local_rank == spec->console.stdin_rank ? STDIN_FILENO : context->dev_null, -1,
                -1},
        .kept_fds = kept_fds,
        .kept_count = kept_count,
        .cpus = spec->cpus ? &spec->cpus[plan->local_rank] : NULL,
        .open_files = context->worker_file_limit,
    };

    if (open_outputs(context, plan, newborn.outputs, &request.fds[STDOUT_FILENO]))
        newborn.pid = spawn(&request);
    int reason = errno;
    if (request.fds[STDOUT_FILENO] >= 0)
        close(request.fds[STDOUT_FILENO]);
    if (request.fds[STDERR_FILENO] != request.fds[STDOUT_FILENO])
        close(request.fds[STDERR_FILENO]);
    if (newborn.pid < 0)
        newborn_close_outputs(&newborn);
    errno = reason;
    return newborn;
}
