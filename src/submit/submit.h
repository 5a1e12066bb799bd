/* Submitting a job: after submission_read_backend_file() (backend_file.h), submission_resolve()
 * works out what each node is to run, and submission_run() hands that to the back end and follows
 * the job. */
#pragma once

#include "submit/backend_file.h"

/* `argv` starts with a launcher's command. Nothing is started, and no cluster is contacted. */
bool submission_resolve(struct submission *submission, const struct strlist *argv,
                        struct error *error);
/* Prints it for a dry run. Else starts it, and follows it unless it is detached. Returns the exit
 * status. */
int submission_run(struct submission *submission);
