/* The resume state: which saves a job's tables are restored from after a restart. It is a state
 * machine with no I/O, which keeps a compacted redo log of the saves, loads, clears and shrinks.
 *
 * A restarted script returns to its position in the data at its own last save, so the tables must
 * return to that save too. Automatic saves count only where no such position is known. */
#pragma once

#include "ps/checkpoint/manifest.h"
#include "ps/config/settings.h"
#include "ps/wire/control_message.h"

enum {
    MAX_RESTORE_STEPS = 1000,
    MAX_RESUME_STATE_BYTES = 256 * 1024, /* as text */
};

enum restore_action {
    RESTORE_LOAD,
    RESTORE_MERGE,
    RESTORE_CLEAR,
    RESTORE_SHRINK,
    RESTORE_AGE, /* by a day, as after a save in mode 3 */
};

struct restore_step {
    enum restore_action action;
    int table; /* or ALL_TABLES */
    /* Of a load or a merge. The number and the time identify a save within a directory. */
    const char *path; /* as a client would give it; NULL for the checkpoint directory */
    int number;
    double time;
    bool is_saved; /* by this job, and not only loaded */
};

/* The steps that rebuild the tables from empty. */
struct restore_plan {
    struct restore_step *steps;
    int count;
};

/* What the script's position in its data is tied to. */
enum resume_anchor {
    ANCHOR_NONE,
    ANCHOR_LOAD, /* it has loaded and never saved, so after a restart it begins at that load */
    ANCHOR_SAVE,
};

struct resume_state {
    uint64_t job;
    uint64_t serial;                 /* rises with each change, so the highest is the newest */
    struct restore_plan job_plan;    /* for a restart of the whole job */
    struct restore_plan server_plan; /* for one server alone: as late as the saves allow */
    enum resume_anchor anchor;
    bool has_partial_save; /* in mode 1 or 2, which leaves rows out and so is in no plan */
    /* Of the checkpoint directory's manifest.json when the job began; 0 for none. */
    double first_time;
};

/* A save, load, clear or shrink that all servers have prepared. */
struct table_change {
    struct restore_step step; /* for a save, the load of it */
    enum save_cause cause;
    enum save_mode mode;
    bool has_metadata;
    bool is_beside_position; /* an export or one table, from a script that keeps metadata */
    bool has_updates;        /* the tables differed from the job plan before it */
};

struct resume_rules {
    const struct ps_config *config;
    bool takes_latest;
    bool is_standalone; /* the workers outlive the servers, so no work is repeated */
};

enum save_origin resume_origin(const struct resume_state *state, const struct resume_rules *rules,
                               const struct table_change *save);

/* Records the change. Returns whether the tables then equal what the job plan would rebuild. */
bool resume_advance(struct resume_state *state, struct arena *arena,
                    const struct resume_rules *rules, const struct table_change *change);

/* The state for resuming from a save in the checkpoint directory. */
struct resume_state resume_from_manifest(struct arena *arena, const struct manifest *manifest);

static inline bool restore_reads_save(const struct restore_step *step)
{
    return step->action == RESTORE_LOAD || step->action == RESTORE_MERGE;
}

static inline bool restore_loads_all(const struct restore_step *step)
{
    return step->action == RESTORE_LOAD && step->table == ALL_TABLES;
}

/* Whether it is the load of that save in the checkpoint directory, and nothing else. */
bool plan_is_only(const struct restore_plan *plan, int number);
/* The step that the script's position is tied to, or NULL: the last that reads one of the job's own
 * saves, or else any save. */
const struct restore_step *plan_last_save(const struct restore_plan *plan);

const char *resume_format(const struct resume_state *state, struct arena *arena);
/* `name` is for messages. */
bool resume_parse(struct resume_state *state, struct arena *arena, const char *text,
                  const char *name, struct error *error);
