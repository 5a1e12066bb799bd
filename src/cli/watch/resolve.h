/* Finds the job that a command's JOB operand names. */
#pragma once

#include "cli/commands.h"
#include "cli/watch/jobs.h"

/* For the description of a command whose operand is "[JOB]". Its table needs token_options. */
#define JOB_MEANING_HELP                                                                         \
    "JOB is a job's name or a part of it, its --job-id, its launcher's pid, its log directory, " \
    "the id that 'submit' gave it, or, with its token, the HOST:PORT of its coordinator."
#define JOB_OPERAND_HELP \
    JOB_MEANING_HELP " Without one, it is your only running job on this machine"

enum job_need {
    JOB_RUNNING,
    JOB_RUNNING_OR_ENDED, /* with none running, the latest */
    JOB_ANY,              /* even one that runs here and does not let this user in */
};

/* From the command's operand, if it has one, and its --token-file. It never guesses among several
 * running jobs. */
bool job_resolve(const struct invocation *invocation, enum job_need need, struct job *job,
                 struct error *error);
