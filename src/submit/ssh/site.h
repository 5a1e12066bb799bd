/* A job's hosts and the way to them: the `ssh` section of a backend file, and a receipt's place. */
#pragma once

#include "base/clock.h"
#include "submit/job_record.h"
#include "submit/ssh/hostfile.h"
#include "submit/submission.h"

struct site {
    struct hosts hosts;
    struct strlist command; /* ssh and the user's options */
    const char *dir;        /* on each host; from the home directory, unless it is absolute */
    int parallel;           /* logins at a time */
    millis login_timeout;
    millis link_timeout; /* the silence after which either end gives a link up */

    const char *from; /* where it was submitted, or NULL for here: `command` may name files there */
    const char *id;
    const char *release; /* the name of the copy of Longboat that the job uses */
    int min_nodes;
    bool has_lifelines; /* node 0 coordinates, and its steward and the others' watch each other */
};

/* Gives the shape its count of nodes, if it has none. */
bool site_read(struct submission *submission, const struct value *section, struct site *site,
               struct error *error);
/* Whether a settled job can run on more or fewer hosts, and on any of them. */
bool job_takes_any_hosts(const struct node_job *job);
/* The site of a settled job, with only the hosts that it uses. */
struct site site_of(const struct submission *submission);

void site_note(const struct site *site, struct job_record *job_record);
bool site_recall(const struct job_record *job_record, struct site *site, struct error *error);

/* The command that gives a POSIX shell on `host`, which reads its input. */
struct strlist site_login(struct arena *arena, const struct site *site, const struct host *host);
