/* A place that jobs can be submitted to. Each has `longboat node` run once on every node. */
#pragma once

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
    /* An ended job may have files in so many more places than one, and `reach` goes to this one. */
    int other_places, place;
};

struct back_end {
    const char *name; /* as in --on; also the key of its section in a backend file */
    bool uploads_files;
    bool is_one_node;

    /* Reads its section, which may be NULL, into `settings`. It may give the shape its count of
     * nodes, if that is 0, and may set `roles_apart` and `replaces_nodes`. */
    bool (*read)(struct submission *submission, const struct value *section, struct error *error);
    /* Prints exactly what `start` would hand over, after the papers and the cargo's names. */
    void (*describe)(const struct submission *submission);
    /* Fills the receipt's `place`. If it fails or is interrupted, it leaves nothing behind. */
    bool (*start)(struct submission *submission, struct job_record *job_record,
                  struct error *error);
    /* Shows the output of the job that this process started, and returns the job's status. An
     * interrupt stops the job, and a second Ctrl-C kills it. It calls job_record_note_end() once it
     * knows that the job has ended. */
    int (*follow)(struct submission *submission, struct job_record *job_record);

    /* The rest have only a receipt, and may be called much later. */
    bool (*inspect)(const struct job_record *job_record, struct submission_state *progress,
                    struct error *error);
    /* The command that runs `longboat WORDS` where a launcher of the job is, or where their files
     * are once it has ended. WORDS name the job as "@ID". False if there is no such place now. */
    bool (*reach)(const struct job_record *job_record, const struct submission_state *progress,
                  const struct strlist *words, struct strlist *command);
    /* Prints what the launchers' consoles have shown, for when they cannot be reached. */
    bool (*replay)(const struct job_record *job_record, struct error *error);
    /* Stops the job, queued or running, and keeps it from being started again. The workers get
     * SIGTERM and their grace time, or with `now` are killed. It need not wait for that. */
    bool (*cancel)(const struct job_record *job_record, bool now, struct error *error);
};

/* Ends with NULL. */
extern const struct back_end *const back_ends[];

/* In any letter case. NULL if there is none. */
const struct back_end *back_end_named(const char *name);

extern const struct back_end local_back_end;
extern const struct back_end slurm_back_end;
extern const struct back_end kubernetes_back_end;
extern const struct back_end ssh_back_end;
