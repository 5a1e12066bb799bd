#include "job/outcome.h"

enum {
    /* Output that comes within this time may have been read, or sent on, in another order. */
    SAME_MOMENT = 100
};

const char *outcome_name(enum outcome outcome)
{
    static const char *const names[OUTCOME_COUNT] = {
        [OUTCOME_OPEN] = "restart",          [OUTCOME_SUCCEEDED] = "succeeded",
        [OUTCOME_FAILED] = "failed",         [OUTCOME_FATAL_STATUS] = "fatal_status",
        [OUTCOME_SIGNALLED] = "signalled",   [OUTCOME_START_FAILED] = "start_failed",
        [OUTCOME_UNKILLABLE] = "unkillable", [OUTCOME_REFUSED] = "refused",
        [OUTCOME_TIMED_OUT] = "timed_out",   [OUTCOME_PORT_BLOCKED] = "port_blocked",
        [OUTCOME_UNHEALTHY] = "unhealthy",
    };
    return names[outcome];
}

/* Lower is better. Only the failures of the best tier are compared by their times. */
static int tier_of(const struct evidence *evidence, bool any_is_silent)
{
    if (evidence->claim == CAUSE_NONE)
        return 3;
    if (evidence->is_proven_victim)
        return 2;
    return any_is_silent && evidence->claim >= CAUSE_BROKEN_CONNECTION;
}

static bool wins_tie(const struct evidence *a, const struct evidence *b)
{
    if (a->claim != b->claim)
        return a->claim < b->claim;
    return a->began_by != b->began_by ? a->began_by < b->began_by : a->order < b->order;
}

int evidence_choose(const struct evidence *all, int count)
{
    bool any_is_silent = false;
    for (int i = 0; i < count; i++)
        any_is_silent |= all[i].is_silent && all[i].claim < CAUSE_BROKEN_CONNECTION;
    int first = -1;
    int tier = tier_of(&(struct evidence){.claim = CAUSE_NONE}, any_is_silent);
    for (int i = 0; i < count; i++) {
        int own = tier_of(&all[i], any_is_silent);
        if (own < tier || (own == tier && first >= 0 && all[i].began_by < all[first].began_by)) {
            first = i;
            tier = own;
        }
    }
    int best = first;
    for (int i = 0; first >= 0 && i < count; i++)
        if (tier_of(&all[i], any_is_silent) == tier &&
            all[i].began_after <= all[first].began_by + SAME_MOMENT &&
            wins_tie(&all[i], &all[best]))
            best = i;
    return best;
}
