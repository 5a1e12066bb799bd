/* All that is known about one job on its way to a back end. submit.h has the steps. */
#pragma once

#include "job/hostfile.h"
#include "submit/file_set.h"
#include "submit/node_job.h"
#include "submit/yaml/document.h"

/* The command line of `longboat submit`. Any pointer may be NULL. */
struct submit_request {
    struct arena *arena;
    const char *model; /* config.yaml */
    const char *mode;  /* overrides its own */
    const char *backend_path;
    const struct value *backend; /* that file's root */
    const char *on;
    const char *hosts, *hostfile, *image; /* these override the file's */
    bool dry_run, detached;

    /* From `longboat deepspeed`, which has no backend file. */
    const struct hosts *chosen_hosts;
    struct strlist ssh_options;
};

/* Of one node. 0 and NULL leave it to the back end. */
struct resources {
    int cpus, gpus;
    const char *memory, *storage; /* as typed, such as "4Gi" */
};

struct submission {
    struct arena *arena;
    const struct submit_request *request;
    const struct back_end *back_end;
    const struct value *file; /* the backend file, or NULL if this job takes none */
    const char *name;         /* the user's, or NULL */
    const char *job_name;     /* the launcher's --name, or NULL */

    /* submission_resolve() makes its id: a unique DNS label of up to 40 characters, which starts
     * with a letter. */
    struct node_job job;
    const char *token;  /* or NULL, if the back end makes one when the job starts */
    const char *config; /* the resolved config.yaml as JSON, or NULL */

    const struct value *start_cmd; /* or NULL */
    struct strlist launcher_options;
    const struct value *files; /* patterns, or NULL */
    struct strlist own_files;  /* which are uploaded too, if they exist */
    const char *private_file;  /* which holds credentials, and is never uploaded; or NULL */
    struct file_set file_set;  /* the result of those three */
    const char *image;
    struct resources resources;
    struct resources server_resources; /* override those where a node has only servers */

    void *options; /* the back end's own */
};

/* The job as it may be shown. */
struct node_job submission_redacted_job(const struct submission *submission);

/* The job files, which each node needs in a private directory: job.json, the token and config.json.
 * For a dry run the secrets in them are masked. */
struct file_set submission_job_files(const struct submission *submission);
/* For nodes that can read this machine's files. `dir` must exist, and be private. */
bool submission_write_job_files(const struct submission *submission, const char *dir,
                                struct error *error);
