#include "submit/slurm/inside.h"

#include "submit/launcher_argv.h"
#include "submit/slurm/roll.h"

#include <sys/signalfd.h>
#include <unistd.h>

enum {
    SHORTEST_PULSE = 200
};

millis inside_pulse_interval(struct arena *arena, const struct node_job *job)
{
    millis interval =
        2 * option(line_of_job(arena, job), "node-timeout")->number / PULSES_OF_PATIENCE;
    return clock_later(clock_earlier(interval, INT32_MAX), SHORTEST_PULSE);
}

int inside_hold_signals(const int *signals)
{
    sigset_t held;
    sigemptyset(&held);
    for (; *signals; signals++)
        sigaddset(&held, *signals);
    int fd = signalfd(-1, &held, SFD_NONBLOCK | SFD_CLOEXEC);
    sigaddset(&held, SIGPIPE);
    sigprocmask(SIG_BLOCK, &held, NULL);
    signal(SIGCHLD, SIG_DFL);
    return fd;
}

int inside_take_signal(int fd)
{
    struct signalfd_siginfo info;
    return read(fd, &info, sizeof info) == sizeof info ? (int)info.ssi_signo : 0;
}
