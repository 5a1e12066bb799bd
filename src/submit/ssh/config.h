/* A job's hosts and how to log in to them: the `ssh` section of a backend file, which the job's
 * record keeps for later commands. */
#pragma once

#include "base/fields.h"
#include "job/hostfile.h"
#include "submit/job_record.h"
#include "submit/node_dir.h"
#include "submit/submission.h"

struct ssh_config {
    struct hosts hosts;
    struct strlist command; /* ssh and the user's options */
    const char *root;       /* on each host; from the home directory, unless it is absolute */
    int parallel;           /* logins at a time */
    millis login_timeout;
    millis link_timeout; /* the silence after which either end gives a session up */

    const char *submit_dir; /* or NULL for the current one; `command` may name files there */
    const char *id;
    const char *release; /* the name of the copy of Longboat that the job uses */
    int min_nodes;
    bool has_coordinator; /* on node 0, for several nodes */
};

/* Gives the topology its count of nodes, if it has none. */
bool ssh_config_read(struct submission *submission, struct fields *section,
                     struct ssh_config *config, struct error *error);
/* Whether a resolved job can run on more or fewer hosts, and on any of them. */
bool job_takes_any_hosts(const struct node_job *job);
/* Completes it for a resolved job, and keeps only the hosts that this uses. */
void ssh_config_fit(struct ssh_config *config, const struct node_job *job);

/* The option that gives that host's launcher its slots, or NULL if the job does not go by them. */
const char *ssh_slots_option(struct arena *arena, const struct node_job *job,
                             const struct host *host);

json_t *ssh_config_to_json(struct arena *arena, const struct ssh_config *config);
bool ssh_config_load(const struct job_record *record, struct ssh_config *config,
                     struct error *error);

/* The command that gives a POSIX shell on that node, which reads its input. */
struct strlist ssh_login_argv(struct arena *arena, const struct ssh_config *config, int node);

/* The exit status of a job whose launchers, one for each host, have all ended. */
int ssh_job_status(const struct ssh_config *config, const struct launcher_status *launchers);
