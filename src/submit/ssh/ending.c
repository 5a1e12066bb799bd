#include "submit/ssh/ending.h"

#include <signal.h>

json_t *ending_describe(struct ending ending)
{
    return json_pack("{si si}", "kind", (int)ending.kind, "status", ending.status);
}

struct ending ending_from(const json_t *json)
{
    int kind = json_get_int(json, "kind");
    if (!json_object_get(json, "kind") || kind < ENDING_NONE || kind >= ENDING_UNKNOWN)
        return (struct ending){ENDING_UNKNOWN, STATUS_INTERNAL};
    return (struct ending){(unsigned)kind, json_get_int(json, "status")};
}

int endings_status(const struct site *site, const struct ending *endings)
{
    int successes = 0, failure = 0;
    bool has_loss = false;
    for (int i = 0; i < site->hosts.count; i++) {
        has_loss |= endings[i].kind == ENDING_UNKNOWN;
        if (endings[i].kind != ENDING_OWN)
            continue;
        successes += endings[i].status == 0;
        failure = failure ? failure : endings[i].status;
    }
    /* Launchers that meet agree on the status, except for those that left the job early. */
    int status = failure ? failure : STATUS_INTERNAL;
    if (site->has_lifelines && endings[0].kind == ENDING_OWN)
        status = endings[0].status;
    else if (successes >= (site->has_lifelines ? 1 : site->min_nodes))
        status = 0;
    /* That signal came from a steward that had lost its link, and not from the user. */
    return has_loss && status == STATUS_SIGNAL_BASE + SIGTERM ? STATUS_INTERNAL : status;
}
