/* What a worker learns of the saves: which one the tables have come from, for the script; and which
 * ones a restart needs, for its launcher, since the servers' nodes may be lost. */
#include "ps/client/errands.h"
#include "ps/fleet/state.h"

static void remember(lb_fleet *fleet, const struct resume_report *report)
{
    fleet->resumed_path = report->path ? arena_strdup(&fleet->arena, report->path) : NULL;
    fleet->resumed_metadata =
        report->metadata ? arena_strdup(&fleet->arena, report->metadata) : NULL;
}

bool fleet_learn_start(lb_fleet *fleet, struct error *error)
{
    struct arena arena = {0};
    struct resume_report report;
    bool is_known = true;
    if (fleet->server)
        report = ps_server_describe(fleet->server, &arena);
    else
        is_known = errand_describe(&fleet->servers, 0, &report, &arena, error);
    /* Servers that outlive jobs may have been trained since, and each knows only of itself. */
    for (int i = 1; is_known && !fleet->server && report.stands_alone && report.path &&
                    !report.has_updates && i < fleet->servers.count;
         i++) {
        struct resume_report other = {0};
        is_known = errand_describe(&fleet->servers, (size_t)i, &other, &arena, error);
        report.has_updates = other.has_updates;
    }
    if (is_known && !(report.stands_alone && report.has_updates))
        remember(fleet, &report);
    arena_free(&arena);
    return is_known;
}

bool fleet_learn_resume_state(lb_fleet *fleet, bool is_loaded, struct error *error)
{
    const struct fleet_role *casting = &fleet->casting;
    bool tells_launcher = casting->launcher.dir && !casting->is_on_one_node;
    if (!tells_launcher && !is_loaded)
        return true;
    struct arena arena = {0};
    struct resume_report report;
    bool is_known = errand_describe(&fleet->servers, 0, &report, &arena, error);
    if (is_known && is_loaded)
        remember(fleet, &report);
    if (is_known && tells_launcher && !report.stands_alone)
        launcher_tell(&casting->launcher, json_pack("{ss sI}", "resume", report.state, "serial",
                                                    (json_int_t)report.serial));
    arena_free(&arena);
    return is_known;
}

int lb_resumed(const lb_fleet *fleet, const char **path, const char **metadata)
{
    if (path)
        *path = fleet->resumed_path;
    if (metadata)
        *metadata = fleet->resumed_path && fleet->resumed_metadata ? fleet->resumed_metadata : "{}";
    return fleet->resumed_path != NULL;
}
