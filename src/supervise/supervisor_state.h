/* The supervisor's state that outlives an attempt, and that all its modules share. */
#pragma once

#include "job/dirs.h"
#include "job/spec.h"
#include "observe/events.h"
#include "supervise/output/display.h"

#include <sys/resource.h>

struct supervisor_state {
    const struct job_spec *spec;
    const struct job_dirs *dirs;
    uv_loop_t *loop;
    /* All I/O in the log directory and the state directory goes through these. Reads have their
     * own, so that they do not wait behind a slow disk's backlog. */
    struct file_queue *writes, *reads;
    struct display *display;
    struct event_log *events;
    struct log_index *log_index;
    struct member *member;               /* this node's end of the rendezvous */
    struct standbys *standbys;           /* or NULL */
    struct event_command *event_command; /* likewise */
    pid_t launcher;                  /* the guardian, which is the process that the user started */
    double started;                  /* on the wall clock */
    int dev_null;                    /* open for reading */
    struct rlimit worker_file_limit; /* the one that the launcher was started with */
};
