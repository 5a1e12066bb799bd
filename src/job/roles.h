/* Workers' roles. A collective job has only trainers.
 *
 * Workers are ranked role by role, in this order, so a trainer's rank is the one that the
 * frameworks know it by. */
#pragma once

#include "base/json.h"

enum role {
    ROLE_TRAINER,
    ROLE_SERVER,
    ROLE_HETER_WORKER,
    ROLE_COORDINATOR, /* of Paddle's federated learning */
    ROLE_COUNT,
};

struct role_counts {
    int of[ROLE_COUNT];
};

/* A rank, as its role and its number within that. */
struct role_rank {
    enum role role;
    int index;
};

const char *role_name(enum role role);
int role_first_rank(const struct role_counts *counts, enum role role);
struct role_rank role_of_rank(const struct role_counts *counts, int rank);

/* As in events: an object with a count for each role. */
json_t *roles_to_json(const struct role_counts *counts);

/* Such as "rank 3" or "server 0". */
const char *role_rank_name(struct arena *arena, struct role_rank who);

/* Formats a list such as "0-1,4" by role, as in "ranks 0-1, server 2". NULL for an empty list. */
const char *roles_format_ranks(struct arena *arena, const struct role_counts *counts,
                               const char *ranks);
