#include "base/signals.h"

#include "base/alloc.h"

#include <signal.h>
#include <stdio.h>
#include <strings.h>

#define NAMED(signal) [signal] = #signal

static const char *const names[] = {
    NAMED(SIGHUP),  NAMED(SIGINT),  NAMED(SIGQUIT), NAMED(SIGILL),    NAMED(SIGTRAP),
    NAMED(SIGABRT), NAMED(SIGBUS),  NAMED(SIGFPE),  NAMED(SIGKILL),   NAMED(SIGUSR1),
    NAMED(SIGSEGV), NAMED(SIGUSR2), NAMED(SIGPIPE), NAMED(SIGALRM),   NAMED(SIGTERM),
    NAMED(SIGCHLD), NAMED(SIGCONT), NAMED(SIGSTOP), NAMED(SIGTSTP),   NAMED(SIGTTIN),
    NAMED(SIGTTOU), NAMED(SIGURG),  NAMED(SIGXCPU), NAMED(SIGXFSZ),   NAMED(SIGVTALRM),
    NAMED(SIGPROF), NAMED(SIGIO),   NAMED(SIGPWR),  NAMED(SIGSTKFLT), NAMED(SIGWINCH),
    NAMED(SIGSYS),
};

const char *signal_name(int number)
{
    static char unnamed[24];
    if (number > 0 && (size_t)number < COUNT_OF(names) && names[number])
        return names[number];
    snprintf(unnamed, sizeof unnamed, "signal %d", number);
    return unnamed;
}

int signal_number(const char *name)
{
    if (strncasecmp(name, "SIG", 3) == 0)
        name += 3;
    for (size_t number = 1; number < COUNT_OF(names); number++)
        if (names[number] && strcasecmp(names[number] + 3, name) == 0)
            return (int)number;
    return 0;
}

bool signal_can_stop_a_job(int signal)
{
    static const int others[] = {0,       SIGKILL, SIGSTOP, SIGCHLD, SIGCONT, SIGTSTP,
                                 SIGPIPE, SIGXFSZ, SIGSEGV, SIGBUS,  SIGFPE,  SIGILL};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        if (signal == others[i])
            return false;
    return true;
}
