/* A Slurm job's private directory, which the submitting machine and all of its nodes see.
 * docs/slurm.md lists its files. */
#pragma once

#include "submit/submission.h"

#define PROGRAM_FILE "longboat"
#define SCRIPT_FILE "batch.sh"
#define LOG_FILE "slurm.log"

struct locker {
    struct arena *arena;
    const char *path;
};

struct outcome_note {
    int status;
    const char *words; /* or NULL, where the launchers have said all */
};

enum order {
    ORDER_NONE,
    ORDER_STOP,
    ORDER_KILL,
};

const char *locker_file(struct locker locker, const char *name);

/* Makes it, with the papers, the script and a copy of this program. */
bool locker_fill(struct locker locker, const struct submission *submission, const char *script,
                 struct error *error);
/* Its parent goes too, if that is then empty. */
void locker_remove(struct locker locker);
/* Whether it has the files that locker_fill() makes and that outlast the job. */
bool locker_is_filled(struct locker locker);
/* Removes Longboat's own files, and the directory if it has no others. */
void locker_prune(struct locker locker);
/* Removes what only a job that may still start needs. */
void locker_shred(struct locker locker);

/* Each run of the job has a token of its own, so a job that waits in the queue has none. */
bool locker_issue_token(struct locker locker, const char *token, struct error *error);
/* A later run's token stays. */
void locker_revoke_token(struct locker locker, const char *token);

/* Slurm passes no signal to a job that it is ending, so the order to kill one goes this way. */
void locker_give_order(struct locker locker, enum order order);
enum order locker_order(struct locker locker);

/* The job has ended for good. */
void locker_note_outcome(struct locker locker, struct outcome_note outcome);
bool locker_outcome(struct locker locker, struct outcome_note *outcome);
bool outcome_note_parse(struct arena *arena, const char *text, struct outcome_note *outcome);

/* Whether the batch script has ever got as far as this directory. */
bool locker_was_reached(struct locker locker);

/* A file of one node in one run of the job. They sort by run, and then by node. */
const char *locker_node_file(struct locker locker, int restarts, int node, const char *ending);
