/* A process or thread, as /proc shows it. */
#pragma once

#include "base/clock.h"
#include "base/strlist.h"

#include <stdbool.h>
#include <sys/types.h>

struct process {
    pid_t pid;
    pid_t parent;
    pid_t group;
    pid_t session;
    char state; /* the letter that ps shows */
    char name[64];
    bool only_forked;              /* it has not called exec since it was forked */
    bool is_exiting;               /* its first thread will run no more of the program */
    int wait_status;               /* once it is exiting, if we may see it; or 0 */
    unsigned long ignored_signals; /* bit n - 1 for signal n */
    unsigned long caught_signals;
    millis cpu_time;   /* with that of the children that it has waited for */
    millis started_at; /* since boot, rounded down to a clock tick */
};

/* Parses the text of /proc/<pid>/stat, or of /proc/<pid>/task/<tid>/stat. */
bool process_parse(const char *stat, struct process *process);
bool process_read(pid_t pid, struct process *process);

bool process_ignores(const struct process *process, int signal);
bool process_catches(const struct process *process, int signal);

/* The number after `name` in a file of /proc/<pid>, or 0. */
long long process_read_number(pid_t pid, const char *file, const char *name);
/* The ids of its threads. */
struct strlist process_threads(struct arena *arena, pid_t pid);

/* Whether the process has mapped a file whose path contains `name`. This takes the process's
 * memory lock, so it can block. */
bool process_has_library(const struct process *process, const char *name);

/* Killing the group in one call also catches a process that keeps forking to get away. */
void process_kill_with_group(pid_t pid, pid_t group);
