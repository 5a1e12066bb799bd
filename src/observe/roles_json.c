#include "observe/roles_json.h"

enum {
    MAX_RANKS_PER_ROLE = 1 << 24
};

struct role_counts roles_from_json(const json_t *object)
{
    struct role_counts roles = {0};
    for (enum role role = ROLE_TRAINER; role < ROLE_COUNT; role++) {
        int count = json_get_int(json_object_get(object, "roles"), role_name(role));
        roles.of[role] = count > 0 && count < MAX_RANKS_PER_ROLE ? count : 0;
    }
    return roles;
}

struct role_rank role_of_rank_or_trainer(const struct role_counts *roles, int rank)
{
    if (roles) {
        struct role_rank found = role_of_rank(roles, rank);
        if (found.index < roles->of[found.role])
            return found;
    }
    return (struct role_rank){.role = ROLE_TRAINER, .index = rank};
}
