/* Sends queries and actions to a running job: over a launcher's control socket, which only its user
 * can reach, or over TCP to the coordinator, with the job's token. Each call blocks. */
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

struct control_request {
    const enum control_action *action; /* NULL for a query */
    enum query_kind query;
    const json_t *params; /* or NULL */
    bool local_only;      /* only the launcher at the address's `control` answers */
};

/* Returns {"answers": [one from each node], "missing": [descriptions of the nodes that gave none]},
 * or NULL. An action returns once the job has accepted it. The error's kind is ERROR_NOT_FOUND if
 * nothing listens there, as when the job has ended. */
json_t *control_client_call(const struct job_address *address, struct control_request request,
                            struct error *error);
