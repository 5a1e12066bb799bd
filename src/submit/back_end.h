/* The interface to a place that jobs can be submitted to: this machine, ssh hosts, Slurm or
 * Kubernetes. A back end puts the job files on each node and has a node agent (agent.h) run there.
 */
#pragma once

#include "base/fields.h"
#include "submit/job_record.h"
#include "submit/submission.h"

struct submission_state {
    enum {
        SUBMISSION_QUEUED, /* no launcher runs, and one will */
        SUBMISSION_RUNNING,
        SUBMISSION_ENDED,
    } stage;
    int status;         /* once it has ended; 125 if that is no longer known */
    const char *where;  /* such as "Slurm job 123" */
    const char *detail; /* such as why it waits, or NULL */
    int node;           /* that `remote_command` goes to, where the back end has a choice */
    /* If an ended job's logs may be spread over its nodes, how many those are; else 0. */
    int nodes_with_logs;
};

struct back_end {
    const char *name; /* as in --on; also the key of its section in a backend file */
    bool uploads_files;
    bool is_one_node;

    /* Reads its section, which may be empty, into the submission's `options`. It may complete the
     * job's topology, and set `replaces_nodes`. */
    bool (*read_options)(struct submission *submission, struct fields *section,
                         struct error *error);
    /* For a dry run, prints exactly what `start` would hand over. Optional. */
    void (*print)(const struct submission *submission);
    /* Sets the record's `location`. If it fails or is interrupted, it leaves nothing behind. */
    bool (*start)(struct submission *submission, struct job_record *record, struct error *error);

    /* One of these two is set. The second is for a launcher that is a child of this process and
     * shares its terminal, and returns its status. */
    const struct follow_ops *follow;
    int (*run_in_foreground)(struct job_record *record);

    /* The rest have only the job's record, and may be called much later. */

    bool (*inspect)(const struct job_record *record, struct submission_state *state,
                    struct error *error);
    /* The start of a command line that runs `longboat` beside a launcher of the job, or beside its
     * files once it has ended. False if there is no such place now. */
    bool (*remote_command)(const struct job_record *record, const struct submission_state *state,
                           struct strlist *argv);
    /* Prints what the launchers' consoles have shown, for when they cannot be reached. */
    bool (*replay)(const struct job_record *record, struct error *error);
    /* Stops the job, queued or running, and keeps it from being started again. The workers get
     * SIGTERM and their grace time, or with `now` are killed. It need not wait for that. */
    bool (*cancel)(const struct job_record *record, bool now, struct error *error);
};

extern const struct back_end local_back_end;
extern const struct back_end ssh_back_end;
extern const struct back_end slurm_back_end;
extern const struct back_end kubernetes_back_end;

/* In any letter case. NULL if there is none. */
const struct back_end *back_end_named(const char *name);
