#include "observe/roles_json.h"

enum {
    MAX_IN_A_ROLE = 1 << 24
};

struct role_counts roles_from_json(const json_t *holder)
{
    struct role_counts roles = {0};
    for (enum role role = ROLE_TRAINER; role < ROLE_COUNT; role++) {
        int count = json_get_int(json_object_get(holder, "roles"), role_name(role));
        roles.of[role] = count > 0 && count < MAX_IN_A_ROLE ? count : 0;
    }
    return roles;
}

struct role_rank role_of_rank_or_trainer(const struct role_counts *roles, int rank)
{
    struct role_rank part = roles ? role_of_rank(roles, rank) : (struct role_rank){0};
    return roles && part.index < roles->of[part.role] ? part
                                                      : (struct role_rank){ROLE_TRAINER, rank};
}
