/* Finding the job that the user means, and asking it. */
#pragma once

#include "cli/commands.h"
#include "cli/watch/control_client.h"
#include "cli/watch/launchers.h"

/* For the description of a command whose operand is "[JOB]". Its table needs token_options. */
#define JOB_MEANING_HELP                                                                         \
    "JOB is a job's name or a part of it, its --job-id, its launcher's pid, its log directory, " \
    "the id that 'submit' gave it, or, "                                                         \
    "with its token, the HOST:PORT of its coordinator."
#define JOB_OPERAND_HELP \
    JOB_MEANING_HELP " Without one, it is your only running job on this machine"

struct job {
    struct arena *arena;
    const char *name;               /* fit for a terminal */
    struct launchers launchers;     /* those whose files were found */
    struct job_address coordinator; /* has a token if the job was named by its address */
    bool is_running;                /* and can be asked, when it was last tried */
    struct strlist sought;          /* the nodes whose files have been looked for */
};

struct jobs {
    struct job *items;
    int count;
};

/* Puts the launchers of each job together. The job that began first comes first. */
struct jobs jobs_gather(struct arena *arena, const struct launchers *launchers);

enum job_need {
    JOB_RUNNING,
    JOB_RUNNING_OR_NOT, /* with none running, the latest */
};

/* From the command's operand, if it has one, and its --token-file. */
bool job_resolve(const struct invocation *invocation, enum job_need need, struct job *job,
                 struct error *error);

/* The launcher that says most about how the job stands. NULL if it has only an address. */
const struct launcher *job_primary_launcher(const struct job *job);

/* Looks at its launchers' files and processes again. */
void job_refresh(struct job *job);
/* Whether it runs, or may on another host. */
bool job_may_be_running(const struct job *job);
/* Whether it runs on this machine, and will not let us in. */
bool job_denies_access(const struct job *job);
/* A word or two, such as "running", "failed (1)" or "killed". */
const char *job_state_text(struct arena *arena, const struct job *job);
/* Sets the error that says why a job that is not `is_running` cannot be asked. Returns false. */
bool job_fail_unreachable(const struct job *job, struct error *error);

/* As inquire(), through any launcher that is left. If there is none, it clears `is_running`.
 * Nodes that answer join `launchers` if their files can be found here. */
json_t *job_query(struct job *job, enum query_kind topic, const json_t *question,
                  struct error *error);
bool job_send_action(struct job *job, enum control_action order, struct error *error);

/* The model of observe/history.h: from all nodes of a running job, and from the files at hand. */
json_t *job_history(struct job *job, struct error *error);

/* The nodes that gave no answer in a reply, as a new array that holds only texts. */
json_t *missing_nodes(const json_t *reply);
/* A question on QUERY_EVENTS to which each node gives only its name. */
json_t *query_names_only(void);
