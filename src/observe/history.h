/* A job's history: its launchers' records merged into one timeline. It does no I/O.
 *
 * The launchers' clocks are aligned by the starts of the generations that they shared. Their
 * attempts are then grouped into generations, each generation gets the reason for its end, and
 * every moment of the job is put down to one use, such as training or recovery. Whatever the events
 * held, the generations' times are in order and the uses add up to the wall time.
 *
 * Unknown values are NAN, -1 or NULL, as in launcher_record.h. */
#pragma once

#include "observe/launcher_record.h"

enum time_use {
    TIME_TRAINING,
    TIME_LOST_STEPS, /* training that the training state did not keep */
    TIME_STARTUP,
    TIME_RECOVERY,
    TIME_HANG,
    TIME_WAITING, /* for nodes */
    TIME_STOPPING,
    TIME_UNKNOWN, /* nodes whose events are missing may have trained */
    TIME_USE_COUNT,
};

struct history_span {
    enum time_use use;
    double start, end;
};

/* What shows that a generation has begun to train, from the best evidence to the worst. */
enum progress_sign {
    SIGN_NONE,
    SIGN_HEARTBEAT,
    SIGN_RESTORE, /* of the training state */
    SIGN_OUTPUT,
    SIGN_START,
    SIGN_COUNT,
};

enum generation_end {
    GENERATION_RUNNING,
    GENERATION_SUCCEEDED,
    GENERATION_FAILED,
    GENERATION_HUNG,
    GENERATION_MEMBERSHIP_CHANGED,
    GENERATION_RESTART_REQUESTED,
    GENERATION_SIGNALLED,
    GENERATION_JOB_ENDED, /* with some other outcome */
    GENERATION_END_UNKNOWN,
    GENERATION_END_COUNT,
};

/* As metrics, `status --json` and the page's style sheet have them. That of SIGN_NONE is NULL. */
extern const char *const time_use_names[TIME_USE_COUNT];
extern const char *const progress_sign_names[SIGN_COUNT];
extern const char *const generation_end_names[GENERATION_END_COUNT];

struct generation_state {
    struct state_run run; /* the last, of the slowest node; with no `dir` if there was none */
    double began_at;      /* the first restore */
    int64_t lost_steps;   /* by the generation's end; known once the state is restored again */
    double lost_from;     /* when the last step that was kept ended */
};

struct generation_record {
    int number, nodes;
    int restarts;                    /* that count against max_restarts, as of its start */
    struct attempt_record *attempts; /* of the nodes whose events are here, by node rank */
    int attempt_count;
    int warm, cold; /* workers that were started in each way under --standby */
    int64_t step;   /* the highest, or NO_STEP */
    struct generation_state state;

    /* These five are in order. It `stopped` when it failed or was told to stop. */
    double start, training_from, training_to, stopped, end;
    enum progress_sign first_progress; /* what `training_from` is the time of */
    struct history_span *hangs;        /* within the training, which went on afterwards */
    int hang_count;
    double trained;    /* seconds, without those */
    bool ends_in_hang; /* from `training_to` until `stopped` */

    enum generation_end ending;
    const char *cause;             /* of the end, in one line; empty while it runs */
    const struct failure *failure; /* or NULL */
    const char *failed_section;    /* that the failed rank was in, or NULL */
    double recovery;               /* seconds from `stopped` until a later generation trained */
    enum progress_sign recovery_until;
};

struct timed_sections {
    struct timed_section *items;
    int count;
};

/* Its times are aligned, but for those in a launcher's own attempts and incidents. */
struct job_history {
    struct launcher_record *launchers; /* by their start; at least one */
    int launcher_count;
    struct generation_record *generations; /* by their start */
    int generation_count;
    struct incidents incidents[INCIDENT_KIND_COUNT]; /* by time; each membership change once */
    struct timed_sections sections; /* summed over generations, from each one's slowest node */
    bool is_complete;               /* the events of every node of every generation are here */

    double start;
    double end; /* now while it runs, and the last event if it recorded no end */
    bool is_running;
    const char *outcome; /* NULL unless its end is on record */
    int status;
    const char *error;

    struct state_status state; /* as of the last event */
    int64_t lost_steps;        /* over all generations, if there is such a state */

    struct history_span *spans; /* which cover `start` to `end` */
    int span_count;
    double seconds[TIME_USE_COUNT];
    double typical_recovery;           /* the median of the generations' */
    enum progress_sign recovery_until; /* the worst of theirs */
};

/* Leaves out records with no job, and returns NULL if that is all. Of two with one name it uses the
 * one with the later last event. The history points into the records, but does not change them. */
struct job_history *history_build(struct arena *arena, struct launcher_record *const *records,
                                  int count, double now);

/* The share of the wall time that went into training, and with a training state into new steps. */
double history_training_share(const struct job_history *history);

/* NULL if it has had none. Takes NULL too. */
const struct generation_record *history_last_generation(const struct job_history *history);
