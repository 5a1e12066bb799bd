/* Sends queries and actions to a running job: over a launcher's control socket, which only its user
 * can reach, or over TCP to the coordinator, with the job's token. Each call connects, and blocks.
 */
#pragma once

#include "base/address.h"
#include "base/error.h"
#include "job/query.h"

#include <jansson.h>

struct job_address {
    const char *control; /* the directory of a launcher's socket; NULL to use the coordinator */
    struct endpoint coordinator;
    const char *token;
};

/* Whether a launcher of this user's listens in that directory. */
bool control_client_can_connect(const char *control);

/* Returns {"answers": [one from each node], "missing": [descriptions of the nodes that gave none]},
 * or NULL. With `local_only`, which needs `control`, only that launcher answers. `params` may be
 * NULL. The error's kind is ERROR_NOT_FOUND if nothing listens there, as when the job has ended. */
json_t *control_client_query(const struct job_address *address, enum query_kind kind,
                             const json_t *params, bool local_only, struct error *error);

/* Returns once the job has accepted the action, and does not wait for its effect. */
bool control_client_send_action(const struct job_address *address, enum control_action action,
                                struct error *error);
