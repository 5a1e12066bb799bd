#include "job/paddle/cast.h"

#include "base/text.h"
#include "job/paddle/nodes.h"
#include "job/paddle/shared.h"

#include <sodium.h>
#include <string.h>

enum {
    CUSTOMARY_FIRST_PORT = 6170,
    CUSTOMARY_BARRIER_PORT = 6767,
    LOWEST_DERIVED_PORT = 20000,
    DERIVED_PORTS = 9000,
};

struct cast_entry cast_entry_of(const struct option_value *list, const struct option_value *count,
                                int fallback)
{
    return (struct cast_entry){list->source, list->text, count->source ? (int)count->number : -1,
                               fallback};
}

static bool add_listed(struct cast *cast, const char *source, const char *text, struct error *error)
{
    struct endpoint endpoint;
    if (!endpoint_parse(cast->arena, text, &endpoint) || !host_is_valid(endpoint.host))
        return fail_invalid(error, "%s: '%s' is not HOST:PORT", source, text);
    if (strlist_find(&cast->hosts, endpoint.host) < 0)
        strlist_add(cast->arena, &cast->hosts, endpoint.host);
    strlist_add(cast->arena, &cast->endpoints, text);
    return true;
}

int cast_add(struct cast *cast, enum role role, struct cast_entry entry, struct error *error)
{
    struct strlist listed = strlist_split(cast->arena, entry.list, ',');
    int count = listed.count ? listed.count : entry.count >= 0 ? entry.count : entry.fallback;
    if (entry.count >= 0 && entry.count != count) {
        error_set(error, ERROR_INVALID, "%s lists %d %s%s, but their number is given as %d",
                  entry.list_source, count, role_name(role), plural(count), entry.count);
        return -1;
    }
    for (int i = 0; i < count; i++) {
        if (listed.count == 0)
            strlist_add(cast->arena, &cast->endpoints, "");
        else if (!add_listed(cast, entry.list_source, listed.items[i], error))
            return -1;
    }
    cast->counts.of[role] += count;
    return count;
}

/* Nodes that were given different lists would otherwise meet, and disagree about every rank. */
static const char *describe_lists(const struct cast *cast)
{
    const char *lists = arena_printf(cast->arena, "%d %d %s", cast->counts.of[ROLE_TRAINER],
                                     cast->counts.of[ROLE_SERVER],
                                     strlist_join(cast->arena, &cast->endpoints, ","));
    unsigned char sum[crypto_hash_sha256_BYTES];
    crypto_hash_sha256(sum, (const unsigned char *)lists, strlen(lists));
    return arena_printf(cast->arena, "lists of %d workers with the checksum %02x%02x%02x%02x",
                        cast->endpoints.count, sum[0], sum[1], sum[2], sum[3]);
}

bool cast_read_nodes(const struct cast *cast, struct job_spec *spec, const char *own_address,
                     struct error *error)
{
    spec->nodes.hosts = cast->hosts;
    if (cast->hosts.count == 0)
        strlist_add(spec->arena, &spec->nodes.hosts, "127.0.0.1");
    if (cast->hosts.count <= 1)
        return true;
    if (strlist_find(&cast->endpoints, "") >= 0)
        return fail_invalid(error,
                            "both %s and %s are listed, so every role needs a list, not a count",
                            cast->hosts.items[0], cast->hosts.items[1]);
    if (strlist_find(&cast->hosts, "localhost") >= 0 &&
        strlist_find(&cast->hosts, "127.0.0.1") >= 0)
        return fail_invalid(
            error, "both localhost and 127.0.0.1 are listed; name each machine in one way");
    if (cast->hosts.count > MAX_NODES)
        return fail_invalid(error, "the lists name more than %d hosts", MAX_NODES);
    if (!nodes_find_self(spec, "the lists of servers and trainers", own_address, error))
        return false;
    struct rdzv_config *rdzv = &spec->rdzv;
    rdzv->min_nodes = rdzv->max_nodes = cast->hosts.count;
    rdzv->rank = spec->nodes.self;
    rdzv->address = cast->hosts.items[spec->nodes.self];
    rdzv->scope = describe_lists(cast);
    return true;
}

static struct endpoint endpoint_of(const struct cast *cast, const struct job_spec *spec,
                                   struct cast_ports ports, int rank)
{
    struct endpoint endpoint = {.host = spec->nodes.hosts.items[0]};
    if (rank < cast->endpoints.count && *cast->endpoints.items[rank])
        endpoint_parse(cast->arena, cast->endpoints.items[rank], &endpoint);
    if (endpoint.port > 0)
        return endpoint;
    bool customary = rank < cast->counts.of[ROLE_TRAINER] && ports.customary_trainers;
    int first = ports.first;
    if (customary || (cast->hosts.count > 1 && !first))
        first = spec->ports.restricted ? spec->ports.range.low + 2 : CUSTOMARY_FIRST_PORT;
    endpoint.port = first ? first + paddle_position(&cast->counts, rank) : 0;
    return endpoint;
}

static bool place_workers(const struct cast *cast, struct job_spec *spec, struct cast_ports ports,
                          struct error *error)
{
    int *ranks = arena_alloc(spec->arena, (size_t)cast->endpoints.count, sizeof *ranks);
    for (int rank = 0; rank < cast->endpoints.count; rank++) {
        struct endpoint endpoint = endpoint_of(cast, spec, ports, rank);
        const char *text = endpoint_format(spec->arena, endpoint.host, endpoint.port);
        enum role role = role_of_rank(&cast->counts, rank).role;
        if (endpoint.port >= MAX_PORT && !*cast->endpoints.items[rank])
            return fail_invalid(error, "%d workers from port %d on need ports above %d",
                                cast->endpoints.count, ports.first, MAX_PORT);
        if (endpoint.port && strlist_find(&spec->ports.endpoints, text) >= 0)
            return fail_invalid(error, "two workers would listen on %s", text);
        strlist_add(spec->arena, &spec->ports.endpoints, text);
        if (!text_equal(endpoint.host, spec->nodes.hosts.items[spec->nodes.self]))
            continue;
        if (spec->workers == MAX_WORKERS)
            return fail_invalid(error, "a node runs at most %d workers over all roles",
                                MAX_WORKERS);
        ranks[spec->workers++] = rank;
        spec->helpers.of[role] += role != ROLE_TRAINER;
    }
    spec->nodes.ranks = ranks;
    spec->nodes.totals = cast->counts;
    return true;
}

/* The first port from the given one on that no worker has. */
static int unlisted_port(const struct job_spec *spec, struct endpoint from)
{
    while (strlist_find(&spec->ports.endpoints,
                        endpoint_format(spec->arena, from.host, from.port)) >= 0)
        from.port = from.port % MAX_PORT + 1;
    return from.port;
}

/* Launchers that know each other only from the lists meet beside the barrier. */
static void choose_meeting_place(struct job_spec *spec, struct endpoint place)
{
    place.port = unlisted_port(spec, (struct endpoint){place.host, place.port % MAX_PORT + 1});
    spec->rdzv.mode = RDZV_ADDRESS;
    spec->rdzv.coordinator = place;
    spec->rdzv.host_policy =
        text_equal(place.host, spec->rdzv.address) ? RDZV_HOST_ALWAYS : RDZV_HOST_NEVER;
}

/* A free port must not be one that was just taken from the start of the same range. */
static void keep_free_ports_apart(struct job_spec *spec, int barrier)
{
    struct port_range *range = &spec->ports.range;
    int taken = spec->ports.restricted && barrier == range->low ? 2 : 0;
    for (int i = 0; taken && i < spec->ports.endpoints.count; i++) {
        struct endpoint endpoint;
        endpoint_parse(spec->arena, spec->ports.endpoints.items[i], &endpoint);
        int offset = endpoint.port - range->low;
        taken = offset >= taken && offset < 2 + spec->ports.endpoints.count ? offset + 1 : taken;
    }
    range->low += range->low + taken <= range->high ? taken : 0;
}

bool cast_finish(const struct cast *cast, struct job_spec *spec, struct cast_ports ports,
                 struct error *error)
{
    if (cast->endpoints.count == 0)
        return fail_invalid(
            error, "a parameter-server job needs a server or a trainer, and both counts are 0");
    if (!place_workers(cast, spec, ports, error))
        return false;
    struct endpoint barrier = endpoint_of(cast, spec, ports, cast->counts.of[ROLE_TRAINER]);
    /* All nodes must arrive at the same port, and jobs with other servers should not. */
    int agreed = ports.customary_barrier ? CUSTOMARY_BARRIER_PORT
                                         : LOWEST_DERIVED_PORT + barrier.port * 2 % DERIVED_PORTS;
    barrier.port = ports.barrier;
    if (!barrier.port && (ports.customary_barrier || cast->hosts.count > 1))
        barrier.port = unlisted_port(
            spec, (struct endpoint){barrier.host,
                                    spec->ports.restricted ? spec->ports.range.low : agreed});
    if (!barrier.port && ports.first)
        barrier.port = ports.first + cast->endpoints.count;
    spec->ports.barrier = endpoint_format(spec->arena, barrier.host, barrier.port);
    if (cast->hosts.count > 1 && spec->rdzv.mode == RDZV_NONE)
        choose_meeting_place(spec, barrier);
    keep_free_ports_apart(spec, barrier.port);
    return true;
}
