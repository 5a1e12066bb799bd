/* A node's private directory, which holds the job files and the launcher's state, and the step from
 * those files to a running launcher. */
#pragma once

#include "submit/node_job.h"

#include <sys/types.h>

#define NODE_STATUS_FILE "status"
#define NODE_ABORTED_FILE "aborted" /* the agent has stopped the launcher unasked */

enum {
    /* In seconds. After this, what Longboat has put on a cluster for a job is pruned. */
    ENDED_JOB_RETENTION = 30 * 24 * 60 * 60
};

/* Becomes the launcher of the job whose files are in `dir`, after the job's `setup`. `program` is
 * NULL for the running one. It returns only if it fails. */
void node_exec_launcher(struct arena *arena, const char *program, const char *dir,
                        struct node_assignment assignment, struct error *error);

/* Writes a file that only its owner can read. */
bool node_dir_write(struct arena *arena, const char *dir, const char *name, const char *text,
                    struct error *error);
/* Removes the job files that may hold a secret. */
void node_dir_remove_secrets(struct arena *arena, const char *dir);

/* Marks the directory as that of a running job, until this process and its forks have ended. False
 * leaves the reason in errno. */
bool node_dir_lock(struct arena *arena, const char *dir);
bool node_dir_is_locked(struct arena *arena, const char *dir);
void node_dir_record_start(struct arena *arena, const char *dir, pid_t launcher);
/* Also removes the secrets. */
void node_dir_record_exit(struct arena *arena, const char *dir, int status);

/* The numbers are part of the ssh protocol. */
enum launcher_phase {
    LAUNCHER_RUNNING,
    LAUNCHER_EXITED,
    LAUNCHER_ABORTED, /* it was stopped because the job could not go on */
    LAUNCHER_LOST,    /* with its agent, its host, or the link to that */
};

struct launcher_status {
    enum launcher_phase state;
    int status;
    bool was_cancelled; /* by `longboat stop`; only the ssh back end knows */
};

struct launcher_status node_dir_status(struct arena *arena, const char *dir);
/* False if no launcher runs there. */
bool node_dir_signal(struct arena *arena, const char *dir, int signal);

const char *own_program_path(struct arena *arena);
bool path_changed_within(const char *path, int seconds);
