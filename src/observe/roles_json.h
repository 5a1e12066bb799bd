/* Reads the counts of roles from an event or a node's answer, neither of which is trusted. */
#pragma once

#include "job/roles.h"

/* From the member "roles" of `object`. A count that is out of range is 0. */
struct role_counts roles_from_json(const json_t *object);

/* A rank that the counts do not cover is a trainer. `roles` may be NULL. */
struct role_rank role_of_rank_or_trainer(const struct role_counts *roles, int rank);
