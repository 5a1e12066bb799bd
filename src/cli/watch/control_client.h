/* Asking a running job, and giving it orders. Each call makes a connection, and blocks. */
#pragma once

#include "base/address.h"
#include "base/error.h"
#include "job/query.h"

#include <jansson.h>

/* One of the job's launchers on this machine, or else its coordinator. */
struct job_address {
    const char *control; /* the launcher's temporary directory, or NULL */
    struct endpoint coordinator;
    const char *token;
};

/* Whether a launcher of this user's listens in that directory. */
bool control_client_can_connect(const char *control);

/* Returns {"answers": [one from each node], "missing": [nodes that gave none, in words]}, or NULL.
 * With `alone`, which needs `control`, only that launcher answers. `question` may be NULL. The
 * error's kind is ERROR_NOT_FOUND if nothing listens there, as when the job has ended. */
json_t *control_client_query(const struct job_address *address, enum query_kind topic,
                             const json_t *question, bool alone, struct error *error);

/* Returns once the job has taken the order, and does not wait for its effect. */
bool control_client_send_action(const struct job_address *address, enum control_action order,
                                struct error *error);
