/* Tracks how far a server's tables are ahead of their saves, and reports that to the launcher,
 * which decides from it whether a restart would lose updates. It also keeps the resume state and
 * its file. Any thread may call these. */
#pragma once

#include "ps/checkpoint/resume.h"
#include "ps/server/setup.h"

#include <pthread.h>

struct save_tracker {
    const struct ps_server_setup *setup;
    /* These are set before any thread starts. */
    struct launcher_job_info job_info; /* as it was at the start */
    const char *resume_file;           /* keeps the resume state for a later launcher; or NULL */
    uint64_t job;                      /* the same on all of the job's servers */
    uint64_t run;                      /* identifies this run of the process */
    struct table_version ancestors[MAX_ANCESTORS];
    uint32_t ancestor_count;

    /* A change is counted under its shard's lock, once it is made and before it is acknowledged. */
    _Atomic uint64_t version;
    /* The version at which the tables equalled what the job plan would rebuild. */
    _Atomic uint64_t plan_version;
    /* Random and not 0 once the tables are closed for a last save. No request is then served. */
    _Atomic uint64_t close_id;
    atomic_bool has_last_save;                         /* that began after they were closed */
    _Atomic millis signalled_at, progress_reported_at; /* or NEVER */

    /* For save_tracker_set_flag(). */
    atomic_bool has_had_client;
    atomic_bool ends_job; /* this server's end is the job's, so it cannot be restarted alone */
    atomic_bool is_unconfirmed; /* the last save is a finished job's only if the job ends well */

    pthread_mutex_t report_lock; /* keeps reports in order */
    pthread_mutex_t lock;        /* of all below; the atomic members may be read without it */
    struct arena arena;
    struct resume_report report;
    _Atomic enum resume_anchor anchor;
    const char *checkpoint; /* that this server would restore if restarted alone, or NULL */
    double since;           /* updates after this time would then be lost */
    double saved_at;        /* when the last good save began, or 0 */
    /* A dense table that got its first values after the last save would be restored as zeros, which
     * would ruin the model. */
    _Atomic uint64_t saved_version, first_dense_version;
    int failed_saves;
    struct error save_error; /* has a kind until a save succeeds */
    millis save_error_logged_at;
};

void save_tracker_init(struct save_tracker *tracker, const struct ps_server_setup *setup,
                       struct arena *arena);
void save_tracker_free(struct save_tracker *tracker);

/* Whether this server may be restarted while the job continues. */
bool save_tracker_allows_restart_alone(const struct save_tracker *tracker);
/* Whether a restart would resume from an automatic save that was made now. */
bool save_tracker_counts_last_save(const struct save_tracker *tracker);

struct resume_rules save_tracker_resume_rules(const struct save_tracker *tracker);
/* Replaces the resume file, or with NULL removes it. Does nothing for a server that has none. */
bool save_tracker_write_resume_file(const struct save_tracker *tracker, const char *text,
                                    struct error *error);

void save_tracker_count_change(struct save_tracker *tracker, bool has_first_dense_values);
/* Sets one of the tracker's flags, and reports it if it was not set. */
void save_tracker_set_flag(struct save_tracker *tracker, atomic_bool *flag);
/* The process has been told to end. The job then does not count as finished. */
void save_tracker_note_signal(struct save_tracker *tracker);
void save_tracker_close_tables(struct save_tracker *tracker);

/* The state after an admin request, or at the start. */
struct save_point {
    struct resume_report report; /* `has_updates` is false if the tables now equal the job plan */
    uint64_t version;            /* of the tables at that point */
    const char *checkpoint;      /* the directory, if it has the whole of the tables; or NULL */
    bool is_saved;               /* to `checkpoint`, and not loaded from it */
    bool is_last;
};

void save_tracker_advance(struct save_tracker *tracker, const struct save_point *point);
struct resume_report save_tracker_describe(struct save_tracker *tracker, struct arena *arena);

/* Call it often while a save is being written. */
void save_tracker_note_progress(struct save_tracker *tracker, millis began_at, bool is_last);
void save_tracker_note_failed_save(struct save_tracker *tracker, const struct error *error);

/* Logs `text`, and has the launcher record the event. Takes over `fields`. */
void save_tracker_announce(struct save_tracker *tracker, const char *text, const char *event,
                           json_t *fields);
/* Takes over `message`, adds the server's state, and sends it to the launcher. */
void save_tracker_report(struct save_tracker *tracker, json_t *message);
