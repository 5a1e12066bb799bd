/* The commands that watch a job, for one that was submitted from this machine. Its back end gives
 * its state, and runs the same command beside one of its launchers, so each is written only once.
 */
#pragma once

#include "base/subprocess.h"
#include "cli/commands.h"
#include "submit/back_end.h"

struct submitted {
    struct arena *arena;
    struct job_record record;
    const struct back_end *back_end;
    struct submission_state state;
    int failed_polls; /* in a row, while waiting for it */
};

/* Whether the command's operand is the id of one. */
bool submitted_is_meant(const struct invocation *invocation);
/* Finds that job, and calls the command's `run_submitted`. */
int submitted_run(const struct cli_command *command, struct invocation *invocation);

/* If it succeeds, it frees all that the job's arena had, since a wait can take days. */
bool submitted_refresh(struct submitted *job, struct error *error);

/* Runs `longboat NAME OPTIONS @ID` there; `options` ends with NULL. False unless it succeeds. */
bool submitted_call(struct submitted *job, const char *name, const char *const *options,
                    struct subprocess_result *result, struct error *error);

/* For `run_submitted`. */
int submitted_logs(struct invocation *invocation, struct submitted *job);
int submitted_stop(struct invocation *invocation, struct submitted *job);
int submitted_restart(struct invocation *invocation, struct submitted *job);
int submitted_stacks(struct invocation *invocation, struct submitted *job);
