/* One job on its way to a back end: begin it, give it a line, settle it, and run it. */
#pragma once

#include "submit/file_set.h"
#include "submit/node_job.h"
#include "submit/variables.h"
#include "submit/yaml/document.h"

/* What the command line asked for. Any pointer may be NULL. */
struct submit_request {
    struct arena *arena;
    const char *model; /* config.yaml */
    const char *mode;  /* in the place of its own */
    const char *backend_path;
    const struct value *backend; /* that file's root */
    const char *on;
    const char *hosts, *hostfile, *image; /* these override the file's */
    bool dry_run, detached;
};

/* Of one node. 0 and NULL leave it to the back end. */
struct resources {
    int cpus, gpus;
    const char *memory, *storage; /* as typed, such as "4Gi" */
};

/* A small file that each node needs in its private directory. */
struct paper {
    const char *name, *text;
};

struct submission {
    struct arena *arena;
    const struct submit_request *request;
    const struct back_end *back_end;
    const struct value *file; /* the backend file, or NULL if this job takes none */
    const char *name;         /* the user's, or NULL */

    /* Its id is made when it is settled: a DNS label of up to 40 characters, which starts with a
     * letter and which no other job has. */
    struct node_job job;
    const char *token;  /* or NULL, if the back end makes one when the job starts */
    const char *config; /* the resolved config.yaml as JSON, or NULL */

    const struct value *start_cmd; /* or NULL */
    struct strlist launcher_options;
    const struct value *files; /* patterns, or NULL */
    struct strlist own_files;  /* which travel too, if they exist */
    const char *private_file;  /* which holds credentials, and never travels; or NULL */
    struct file_set file_set;  /* once it is settled */

    const char *image;
    struct resources resources;        /* of a node */
    struct resources server_resources; /* in their place, where a node has only servers */

    void *settings; /* the back end's own */
};

/* Ends with a zeroed entry. For a dry run the secrets in them are masked. */
const struct paper *submission_papers(const struct submission *submission);
