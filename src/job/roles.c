#include "job/roles.h"

#include "base/buffer.h"
#include "base/range.h"
#include "base/strlist.h"

#include <limits.h>
#include <string.h>

const char *role_name(enum role role)
{
    static const char *const names[ROLE_COUNT] = {"trainer", "server", "heter worker",
                                                  "coordinator"};
    return names[role];
}

int role_first_rank(const struct role_counts *counts, enum role role)
{
    int rank = 0;
    for (int earlier = 0; earlier < (int)role; earlier++)
        rank += counts->of[earlier];
    return rank;
}

struct role_rank role_of_rank(const struct role_counts *counts, int rank)
{
    struct role_rank who = {ROLE_TRAINER, rank};
    while (who.role + 1 < ROLE_COUNT && who.index >= counts->of[who.role])
        who.index -= counts->of[who.role++];
    return who;
}

json_t *roles_to_json(const struct role_counts *counts)
{
    json_t *roles = json_object();
    for (enum role role = ROLE_TRAINER; role < ROLE_COUNT; role++)
        if (counts->of[role] > 0)
            json_object_set_new(roles, role_name(role), json_integer(counts->of[role]));
    return roles;
}

static const char *noun_for(enum role role)
{
    return role == ROLE_TRAINER ? "rank" : role_name(role);
}

const char *role_rank_name(struct arena *arena, struct role_rank who)
{
    return arena_printf(arena, "%s %d", noun_for(who.role), who.index);
}

/* The ranks of `ranges` from `base` up to `base + count`, numbered from 0. */
static const char *ranges_within(struct arena *arena, const struct strlist *ranges, int base,
                                 int count)
{
    struct buffer list = {0};
    for (int i = 0; i < ranges->count; i++) {
        int first;
        int last;
        if (!range_parse(ranges->items[i], '-', 0, INT_MAX, &first, &last) || last < base)
            continue;
        first = first > base ? first - base : 0;
        last = last - base < count ? last - base : count - 1;
        if (first <= last)
            buffer_printf(&list, "%s%d", list.length ? "," : "", first);
        if (first < last)
            buffer_printf(&list, "-%d", last);
    }
    return buffer_finish(&list, arena);
}

const char *roles_format_ranks(struct arena *arena, const struct role_counts *counts,
                               const char *ranks)
{
    struct strlist ranges = strlist_split(arena, ranks, ',');
    struct strlist parts = {0};
    for (enum role role = ROLE_TRAINER; role < ROLE_COUNT; role++) {
        const char *list =
            ranges_within(arena, &ranges, role_first_rank(counts, role), counts->of[role]);
        if (*list)
            strlist_add(arena, &parts,
                        arena_printf(arena, "%s%s %s", noun_for(role),
                                     strpbrk(list, ",-") ? "s" : "", list));
    }
    return parts.count ? strlist_join(arena, &parts, ", ") : NULL;
}
