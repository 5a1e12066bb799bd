#include "job/placement.h"

#include "base/text.h"
#include "job/proxy.h"

#include <stdio.h>
#include <string.h>

/* A node list has entries separated by ";". Each is the address, the count of each role, and the
 * ports, separated by blanks. */
enum {
    PORTS_FIELD = 1 + ROLE_COUNT
};

void node_list_add(struct buffer *node_list, const char *address, const struct role_counts *counts,
                   const char *ports)
{
    buffer_add(node_list, node_list->length ? ";" : "");
    buffer_add(node_list, address);
    for (int role = 0; role < ROLE_COUNT; role++) {
        char count[16];
        snprintf(count, sizeof count, " %d", counts->of[role]);
        buffer_add(node_list, count);
    }
    buffer_add(node_list, *ports ? " " : "");
    buffer_add(node_list, ports);
}

bool node_list_ports_fit(const char *ports, int workers)
{
    struct arena arena = {0};
    struct strlist list = strlist_split(&arena, ports, ',');
    bool fit =
        strspn(ports, "0123456789,") == strlen(ports) && (list.count == 0 || list.count == workers);
    for (int i = 0; fit && i < list.count; i++)
        fit = text_to_int(list.items[i], 1, MAX_PORT, &(int){0});
    arena_free(&arena);
    return fit;
}

const char *node_list_own_ports(struct generation *generation, const struct job_spec *spec)
{
    struct strlist ports = {0};
    for (int i = 0; spec->rdzv.has_assigned_ranks && i < generation->endpoints.count; i++)
        strlist_add(&generation->arena, &ports, strrchr(generation->endpoints.items[i], ':') + 1);
    return strlist_join(&generation->arena, &ports, ",");
}

bool node_list_is_needed(const struct job_spec *spec)
{
    return spec->rdzv.has_assigned_ranks &&
           (spec->ports.endpoints.count > 0 ||
            (proxy_is_set(&spec->inherited) && spec->rdzv.max_nodes <= MAX_EXEMPT_HOSTS));
}

static bool read_node(struct generation *generation, const char *entry,
                      struct strlist endpoints[ROLE_COUNT])
{
    struct arena *arena = &generation->arena;
    struct strlist fields = strlist_split(arena, entry, ' ');
    if (fields.count < PORTS_FIELD || !host_is_valid_or_ipv6(fields.items[0]))
        return false;
    const char *host = fields.items[0];
    const char *port_list = fields.count > PORTS_FIELD ? fields.items[PORTS_FIELD] : "";
    struct strlist ports = strlist_split(arena, port_list, ',');
    strlist_add(arena, &generation->hosts, host);
    for (int role = 0, next = 0; ports.count > 0 && role < ROLE_COUNT; role++) {
        int count;
        int port;
        if (!text_to_int(fields.items[1 + role], 0, ports.count - next, &count))
            return false;
        while (count-- > 0) {
            if (!text_to_int(ports.items[next++], 1, MAX_PORT, &port))
                return false;
            strlist_add(arena, &endpoints[role], endpoint_format(arena, host, port));
        }
    }
    return true;
}

static bool read_node_list(struct generation *generation, const struct job_spec *spec,
                           const char *node_list)
{
    struct arena *arena = &generation->arena;
    struct strlist entries = strlist_split(arena, node_list, ';');
    struct strlist endpoints[ROLE_COUNT] = {0};
    generation->hosts = generation->endpoints = (struct strlist){0};
    for (int i = 0; i < entries.count; i++)
        if (!read_node(generation, entries.items[i], endpoints))
            return false;
    for (int role = 0; spec->ports.endpoints.count > 0 && role < ROLE_COUNT; role++) {
        if (endpoints[role].count != generation->roles.of[role])
            return false;
        for (int i = 0; i < endpoints[role].count; i++)
            strlist_add(arena, &generation->endpoints, endpoints[role].items[i]);
    }
    return true;
}

static bool compute_ranks(struct generation *generation, const struct job_spec *spec,
                          const struct placement *placement)
{
    struct role_counts own = spec_own_roles(spec);
    generation->roles = placement->totals;
    for (int role = 0; role < ROLE_COUNT; role++)
        if (placement->before.of[role] + own.of[role] > placement->totals.of[role])
            return false;
    for (int i = 0; i < spec->workers; i++) {
        struct role_rank part = role_of_rank(&own, i);
        generation->ranks[i] = role_first_rank(&placement->totals, part.role) +
                               placement->before.of[part.role] + part.index;
    }
    return true;
}

static bool read_endpoint(struct arena *arena, const char *text, struct endpoint *endpoint)
{
    return endpoint_parse(arena, text, endpoint) && endpoint->port > 0;
}

bool placement_apply(struct generation *generation, const struct job_spec *spec,
                     const struct placement *placement)
{
    struct arena *arena = &generation->arena;
    generation->number = placement->generation;
    generation->restarts = placement->restarts;
    generation->max_restarts = placement->max_restarts;
    if (spec->rdzv.mode == RDZV_NONE)
        return true;
    struct endpoint store;
    if (!read_endpoint(arena, placement->store, &store) ||
        !host_is_valid_or_ipv6(placement->address) || placement->node_rank >= placement->nodes)
        return false;
    generation->store_host = store.host;
    generation->store_port = store.port;
    generation->trainer_nodes = placement->trainer_nodes;
    generation->trainer_node_rank = placement->trainer_node_rank;
    if (!spec->rdzv.has_assigned_ranks)
        return true;
    generation->nodes = placement->nodes;
    generation->node_rank = placement->node_rank;
    generation->address = arena_strdup(arena, placement->address);
    if (generation->barrier)
        generation->barrier = arena_strdup(arena, placement->barrier);
    if (generation->barrier && !read_endpoint(arena, generation->barrier, &(struct endpoint){0}))
        return false;
    if (!compute_ranks(generation, spec, placement))
        return false;
    return read_node_list(generation, spec, placement->node_list);
}

void placement_for_dry_run(struct generation *generation, const struct job_spec *spec)
{
    const struct rdzv_config *rdzv = &spec->rdzv;
    struct arena *arena = &generation->arena;
    struct role_counts own = spec_own_roles(spec);
    const char *ports = node_list_own_ports(generation, spec);
    int rank = rdzv->rank > 0 && rdzv->rank < rdzv->max_nodes ? rdzv->rank : 0;
    const char *address = rdzv->address ? rdzv->address : arena_printf(arena, "node%d", rank);
    const char *first = rank == 0 ? address : "node0";
    int nodes = rdzv->max_nodes;
    struct buffer node_list = {0};
    for (int node = 0; node < nodes; node++)
        node_list_add(&node_list, node == rank ? address : arena_printf(arena, "node%d", node),
                      &own, ports);
    struct placement placement = {
        .max_restarts = spec->restarts.max_restarts,
        .nodes = nodes,
        .node_rank = rank,
        .trainer_nodes = nodes,
        .trainer_node_rank = rank,
        .address = address,
        .store = endpoint_format(arena, first, generation->store_port),
        .barrier = endpoint_format(arena, first, generation_barrier_port(generation)),
        .node_list = buffer_finish(&node_list, arena),
    };
    for (int role = 0; role < ROLE_COUNT; role++) {
        placement.totals.of[role] = own.of[role] * nodes;
        placement.before.of[role] = own.of[role] * rank;
    }
    placement_apply(generation, spec, &placement);
}
