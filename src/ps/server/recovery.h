/* What a server knows of its tables' distance from their saves, and its reports of that to its
 * launcher. Any thread may call these. */
#pragma once

#include "ps/checkpoint/resume.h"
#include "ps/server/server.h"

#include <pthread.h>

struct recovery {
    const struct ps_server_setup *setup;
    /* These are set before any thread starts. */
    struct job_facts facts;  /* as they were at the start */
    const char *resume_file; /* that holds the resume state for a later launcher, or NULL */
    uint64_t run;
    struct table_version ancestors[MAX_ANCESTORS];
    uint32_t ancestor_count;

    /* A change is counted under its shard's lock, once it is made and before it is acknowledged. */
    _Atomic uint64_t version;
    _Atomic uint64_t plan_version; /* at which the tables were as the job plan would make them */
    /* Not 0 once the tables are closed for a last save, and no request is answered. */
    _Atomic uint64_t closing;
    atomic_bool has_last_save;                     /* that began after they were closed */
    _Atomic millis signalled_at, progress_told_at; /* or NEVER */

    pthread_mutex_t report_lock; /* keeps reports in order */
    pthread_mutex_t lock;        /* of all below */
    struct arena arena;
    struct resume_report report;
    enum anchor anchor;
    const char *checkpoint; /* that this server would start from alone, or NULL */
    double since;           /* from when its updates would then be lost */
    double saved_at;        /* when the last good save began, or 0 */
    /* A dense table that came back as zeros would ruin the model. */
    uint64_t saved_version, first_dense_version;
    bool has_had_client, ends_job, is_unconfirmed;
    int failed_saves;
    struct error save_error; /* with a status until a save succeeds */
    millis save_error_told_at;
};

void recovery_init(struct recovery *recovery, const struct ps_server_setup *setup,
                   struct arena *arena);
void recovery_free(struct recovery *recovery);

/* Whether a server may be started again while the job goes on. */
bool recovery_allows_restart_alone(struct recovery *recovery);
/* Whether a restart would go on from a save that the servers made now. */
bool recovery_counts_last_save(struct recovery *recovery);

/* Returns the new version. */
uint64_t recovery_count_change(struct recovery *recovery, bool has_first_dense_values);
void recovery_note_client(struct recovery *recovery, bool takes_steps);
/* This server is about to close the tables of all. */
void recovery_note_end_of_job(struct recovery *recovery);
void recovery_close_tables(struct recovery *recovery);
/* The last save is a finished job's only if the job ends well. */
void recovery_note_unconfirmed(struct recovery *recovery);

/* What an errand, or the start, has left. */
struct recovery_point {
    struct resume_report
        report;             /* `has_updates` is false if the tables are now as the plan has it */
    uint64_t version;       /* that it has made of the tables */
    const char *checkpoint; /* the directory, if it has all that they held; or NULL */
    bool is_saved;          /* there, and not loaded */
    bool is_last;
};

void recovery_advance(struct recovery *recovery, const struct recovery_point *point);
struct resume_report recovery_describe(struct recovery *recovery, struct arena *arena);

/* Call it often while a save is being written. */
void recovery_note_progress(struct recovery *recovery, millis began_at, bool is_last);
void recovery_note_failed_save(struct recovery *recovery, const struct error *error);

/* Says `text`, and has the launcher record the event. Takes over `fields`. */
void recovery_announce(struct recovery *recovery, const char *text, const char *event,
                       json_t *fields);
/* Takes over `figures`. */
void recovery_report_figures(struct recovery *recovery, json_t *figures);
