/* The plan of one attempt: each worker's command line and variables, and where its output goes.
 * The dialect fills it in. Making it does no I/O. */
#pragma once

#include "job/dirs.h"
#include "job/generation.h"
#include "job/spec.h"

enum {
    /* A launcher keeps the files of its first attempt, and of this many of its latest. */
    KEPT_ATTEMPTS = 100
};

enum channel {
    CHANNEL_STDOUT,
    CHANNEL_STDERR,
    CHANNEL_COUNT,
};

static inline const char *channel_name(int channel)
{
    return channel == CHANNEL_STDOUT ? "stdout" : "stderr";
}

/* Where a worker's standard output or standard error goes. */
struct stream_plan {
    const char *path; /* of its log; with NULL, the launcher chooses one */
    bool truncate;
    bool shown;         /* on the console */
    const char *prefix; /* for its lines there, or NULL */
    bool filtered;      /* its lines go through the channel's filter */
};

/* Collects the lines that contain one of `needles`. */
struct filter_plan {
    const char *path; /* NULL for no filter */
    struct strlist needles;
};

struct worker_plan {
    int rank;
    int local_rank;
    struct role_rank role_rank;
    int local_index;      /* within its role on this node */
    struct env variables; /* on top of the plan's */
    /* A dialect may change it, but adds nothing at its end, where --restart-args are. */
    struct strlist argv;
    struct strlist restart_argv; /* what any later attempt has, and so a standby */
    bool merged;                 /* standard error follows the plan for standard output */
    struct stream_plan streams[CHANNEL_COUNT];
    const char *error_file; /* where PyTorch's @record leaves an exception, or NULL */
    const char *error_copy; /* where that belongs, if it is in the temporary directory instead */

    const char *heartbeat; /* the file that its heartbeats go to */
};

/* Queues a file in the log directory, or with no `text` a directory. */
typedef void plan_writer(void *context, const char *path, const char *text, bool truncate,
                         mode_t mode);

struct plan {
    struct arena arena;
    const struct job_spec *spec;
    const struct job_dirs *dirs;
    const struct generation *generation;
    bool is_first;        /* of this launcher's attempts */
    struct env variables; /* for all workers, on top of the inherited ones */
    struct worker_plan *workers;
    struct filter_plan filters[CHANNEL_COUNT];
    const char *attempts_dir; /* has a directory with the logs of each attempt; or NULL */

    /* For the dialect's write_files(). */
    plan_writer *write; /* NULL if the log directory has turned out not to take them */
    void *write_context;
    int64_t earlier_attempts; /* of this launcher */
};

struct plan *plan_make(const struct job_spec *spec, const struct job_dirs *dirs,
                       const struct generation *generation, bool is_first);
void plan_free(struct plan *plan);

/* For a dialect's plan_worker(): the position in `argv` of the script's first argument, and putting
 * a word there. */
int plan_first_argument(const struct plan *plan);
void plan_prepend_argument(struct plan *plan, struct worker_plan *worker, const char *word);

/* These return false if the log directory is known not to take them. */
bool plan_write_file(const struct plan *plan, const char *path, const char *text, bool truncate,
                     mode_t mode);
bool plan_make_dir(const struct plan *plan, const char *path);

/* Has workers leave their error files in the temporary directory. */
void plan_move_error_files(struct plan *plan);

/* All that Longboat sets for `worker`, without what it inherits. */
struct env plan_variables(struct arena *arena, const struct plan *plan,
                          const struct worker_plan *worker);
