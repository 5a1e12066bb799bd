/* Rank assignment: which nodes are in the next generation, in what order, and each one's plan. */
#pragma once

#include "rendezvous/coordinator/membership.h"

/* Replaces `membership` with the next generation, made of the admitted peers. Nodes of the last one
 * keep their order, and those beyond the job's largest size stay spares. A role that `needed` has
 * is kept if any node has it. */
void assign_ranks(struct membership *membership, const struct peer_table *peers,
                  const struct job_config *config, const struct role_counts *needed);

/* Sends `plan` to each node, with that node's placement filled in. */
void assign_send_plans(const struct membership *membership, struct message plan);
