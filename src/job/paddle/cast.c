#include "job/paddle/cast.h"

#include "base/text.h"
#include "job/paddle/shared.h"

struct cast_entry cast_entry_of(const struct option_value *list, const struct option_value *count,
                                int fallback)
{
    return (struct cast_entry){list->source, list->text, count->source ? (int)count->number : -1,
                               fallback};
}

static bool read_endpoint(struct cast *cast, struct arena *arena, const char *source,
                          const char *text, int *port, struct error *error)
{
    struct endpoint endpoint;
    if (!endpoint_parse(arena, text, &endpoint) || !host_is_valid(endpoint.host))
        return refuse(error, "%s: '%s' is not HOST:PORT", source, text);
    if (cast->host && !text_equal(cast->host, endpoint.host))
        return refuse(error,
                      "%s: both %s and %s are listed, and this release runs parameter-server jobs "
                      "on one node only",
                      source, cast->host, endpoint.host);
    cast->host = endpoint.host;
    *port = endpoint.port > 0 ? endpoint.port : 0;
    return true;
}

static bool check_count(const struct job_spec *spec, enum role role, struct cast_entry entry,
                        int count, struct error *error)
{
    if (entry.count >= 0 && entry.count != count)
        return refuse(error, "%s lists %d %s%s, but their number is given as %d", entry.list_source,
                      count, role_name(role), plural(count), entry.count);
    if (count > MOST_WORKERS - spec->workers)
        return refuse(error, "a node runs at most %d workers over all roles", MOST_WORKERS);
    return true;
}

int cast_add(struct cast *cast, struct job_spec *spec, enum role role, struct cast_entry entry,
             struct error *error)
{
    struct strlist listed = strlist_split(spec->arena, entry.list, ',');
    int count = listed.count ? listed.count : entry.count >= 0 ? entry.count : entry.fallback;
    if (!check_count(spec, role, entry, count, error))
        return -1;
    for (int i = 0; i < listed.count; i++)
        if (!read_endpoint(cast, spec->arena, entry.list_source, listed.items[i],
                           &cast->ports[spec->workers + i], error))
            return -1;
    spec->workers += count;
    if (role != ROLE_TRAINER)
        spec->helpers.of[role] += count;
    return count;
}

bool cast_finish(const struct cast *cast, struct job_spec *spec, struct cast_ports ports,
                 struct error *error)
{
    const char *host = cast->host ? cast->host : ports.host;
    if (spec->workers == 0)
        return refuse(error,
                      "a parameter-server job needs a server or a trainer, and both counts are 0");
    if (ports.first + spec->workers > LARGEST_PORT)
        return refuse(error, "%d workers from port %d on need ports above %d", spec->workers,
                      ports.first, LARGEST_PORT);
    strlist_add(spec->arena, &spec->nodes.hosts, host);
    for (int rank = 0; rank < spec->workers; rank++) {
        int port = cast->ports[rank] || !ports.first ? cast->ports[rank]
                                                     : ports.first + paddle_position(spec, rank);
        const char *endpoint = arena_printf(spec->arena, "%s:%d", host, port);
        if (port && strlist_find(&spec->ports.endpoints, endpoint) >= 0)
            return refuse(error, "two workers would listen on %s", endpoint);
        strlist_add(spec->arena, &spec->ports.endpoints, endpoint);
    }
    int barrier = ports.barrier || !ports.first ? ports.barrier : ports.first + spec->workers;
    spec->ports.barrier = arena_printf(spec->arena, "%s:%d", host, barrier);
    return true;
}
