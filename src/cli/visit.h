/* Asking a job's coordinator from anywhere, with the job's token. */
#pragma once

#include "cli/watch/control_client.h"
#include "rendezvous/message.h"

/* Sends an ASK or an ORDER, and returns what inquire() does. */
json_t *visit(const struct job_address *address, struct message request, struct error *error);
