/* The temporary directory of one `longboat exec`, through which it and the launchers that its
 * command starts find each other:
 *
 *     *.py       the hook (python/startup/_longboat_exec.py), which is put on PYTHONPATH
 *     bin/       wrappers that put it there again, which are put on PATH
 *     longboat   a link to this program
 *     options    the options for each job, as shell words
 *     flags      options that accelerate's parser is to pass on, and how many values each takes
 *     jobs/      a file for each launcher, locked while it runs, and then holding its exit status
 *     claims/    which state directories the jobs have taken; missing if there is only one job
 *     stopped    the number of the signal that has stopped `longboat exec` */
#pragma once

#include "base/options.h"
#include "job/spec.h"

struct exec_settings {
    const char *program;
    const char *options;
    const char *flags;
    bool has_one_job;
};

/* Makes `spec->temp_dir`, and sets the variables that load the hook in this process's children. */
bool exec_dir_make(const struct job_spec *spec, const struct exec_settings *settings,
                   struct error *error);

struct exec_jobs {
    int started;
    int running;
    int last_status; /* of the latest to start, among those that have ended */
};

/* Also sends `signal` to the running launchers, unless it is 0. */
struct exec_jobs exec_dir_visit_jobs(const char *dir, int signal);
/* No launcher starts after this. */
void exec_dir_stop(const char *dir, int signal);

/* For a launcher. If it runs under `longboat exec`, this records it there, adds that command's
 * options, and takes the hook out of the environment, which workers inherit. */
bool exec_dir_join(struct options *options, struct error *error);
/* Once the job has all its options, if its --state-dir was given to all of the command's jobs. */
bool exec_dir_choose_state_dir(struct options *options, struct error *error);
void exec_dir_leave(int status);
