/* Roles as an event or a node's answer tells them, which is not trusted. */
#pragma once

#include "job/roles.h"

/* From the member "roles" of `holder`. A count that makes no sense is 0. */
struct role_counts roles_from_json(const json_t *holder);

/* A rank that the counts do not cover is a trainer. `roles` may be NULL. */
struct role_rank role_of_rank_or_trainer(const struct role_counts *roles, int rank);
