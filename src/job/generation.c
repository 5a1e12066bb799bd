#include "job/generation.h"

#include "base/address.h"
#include "base/log.h"
#include "base/text.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

bool endpoints_in_sequence(struct job_spec *spec, int first_port, struct error *error)
{
    if (first_port < 1 || first_port + spec->workers - 1 > MAX_PORT)
        return fail_invalid(error, "%d workers from port %d on need ports outside 1 to %d",
                            spec->workers, first_port, MAX_PORT);
    const struct strlist *hosts = &spec->nodes.hosts;
    for (int node = 0; node < hosts->count; node++)
        for (int i = 0; i < spec->workers; i++)
            strlist_add(spec->arena, &spec->ports.endpoints,
                        endpoint_format(spec->arena, hosts->items[node], first_port + i));
    return true;
}

void endpoints_on_free_ports(struct job_spec *spec)
{
    const char *any_port = endpoint_format(spec->arena, spec->nodes.hosts.items[0], 0);
    for (int i = 0; i < spec->workers; i++)
        strlist_add(spec->arena, &spec->ports.endpoints, any_port);
}

/* `reservation` is a descriptor, or -1 after a failure. */
static bool hold_reservation(struct generation *generation, int reservation)
{
    if (reservation >= 0)
        generation->reservations[generation->reservation_count++] = reservation;
    return reservation >= 0;
}

static void release_all(struct generation *generation)
{
    while (generation->reservation_count > 0)
        close(generation->reservations[--generation->reservation_count]);
}

static struct endpoint endpoint_at(struct generation *generation, const struct strlist *list,
                                   int rank)
{
    struct endpoint endpoint = {0};
    if (rank < list->count)
        endpoint_parse(&generation->arena, list->items[rank], &endpoint);
    return endpoint;
}

static bool reserve_free(struct generation *generation, const struct job_spec *spec, int avoid,
                         int *port, struct error *error)
{
    struct port_range range = spec->ports.range;
    if (hold_reservation(generation, port_reserve_free(range, avoid, port)))
        return true;
    if (errno == EADDRINUSE && range.high)
        return fail_invalid(error, "too few ports are free between %d and %d; widen %s", range.low,
                            range.high, spec->ports.restricted ? "--port-range" : "PORT_RANGE");
    return fail(error, ERROR_FAILED, "cannot reserve a port: %s", strerror(errno));
}

/* Replaces the port in `endpoint` with a free one. */
static bool move_endpoint(struct generation *generation, const struct job_spec *spec, int avoid,
                          const char **endpoint, struct error *error)
{
    int port;
    if (!reserve_free(generation, spec, avoid, &port, error))
        return false;
    int host_length = (int)(strrchr(*endpoint, ':') - *endpoint);
    *endpoint = arena_printf(&generation->arena, "%.*s:%d", host_length, *endpoint, port);
    return true;
}

static bool reserve_default_endpoints(struct generation *generation, const struct job_spec *spec)
{
    for (int i = 0; i < spec->workers; i++) {
        int port = endpoint_at(generation, &spec->ports.endpoints, i).port;
        if (!hold_reservation(generation, port_lock(port)) ||
            !hold_reservation(generation, port_reserve(port))) {
            log_info("port %d is taken, so this job uses free ports instead", port);
            release_all(generation);
            return false;
        }
    }
    return true;
}

static bool choose_endpoints(struct generation *generation, const struct job_spec *spec, int avoid,
                             struct error *error)
{
    const struct port_config *ports = &spec->ports;
    bool moved = ports->endpoints_may_move;
    if (moved && !ports->restricted)
        moved = !reserve_default_endpoints(generation, spec);
    generation->endpoints = (struct strlist){0};
    for (int rank = 0; rank < ports->endpoints.count; rank++) {
        const char *endpoint = ports->endpoints.items[rank];
        if ((moved || text_ends(endpoint, ":0")) &&
            !move_endpoint(generation, spec, avoid, &endpoint, error))
            return false;
        strlist_add(&generation->arena, &generation->endpoints, endpoint);
    }

    if (!ports->barrier || !text_ends(ports->barrier, ":0"))
        return true;
    return move_endpoint(generation, spec, avoid, &generation->barrier, error);
}

static bool choose_store(struct generation *generation, const struct job_spec *spec, int avoid,
                         struct error *error)
{
    if (spec->ports.store_source == STORE_ON_FREE_PORT)
        return reserve_free(generation, spec, avoid, &generation->store_port, error);
    if (spec->ports.store_source == STORE_ON_FIRST_ENDPOINT) {
        struct endpoint first = endpoint_at(generation, &generation->endpoints, 0);
        generation->store_host = first.host;
        generation->store_port = first.port;
    }
    if (spec->nodes.self != 0 || spec->dry_run)
        return true;
    /* If another process had the port, rank 0 would fail while the others connected to that. */
    if (hold_reservation(generation, port_reserve(generation->store_port)))
        return true;
    return fail_invalid(error,
                        "the store cannot listen on port %d: %s; choose another port, or leave the "
                        "choice to Longboat on one node",
                        generation->store_port, strerror(errno));
}

void generation_init(struct generation *generation, const struct job_spec *spec)
{
    const struct known_nodes *known = &spec->nodes;
    *generation = (struct generation){
        .max_restarts = spec->restarts.max_restarts,
        .nodes = known->hosts.count,
        .node_rank = known->self,
        .trainer_nodes = known->hosts.count,
        .trainer_node_rank = known->self,
        .hosts = known->hosts,
        .address = known->hosts.items[known->self],
        .roles = known->ranks ? known->totals : spec_own_roles(spec),
        .store_host = known->hosts.items[0],
        .store_port = spec->ports.store_port,
        .endpoints = spec->ports.endpoints,
        .barrier = spec->ports.barrier,
    };
    if (!known->ranks)
        generation->roles.of[ROLE_TRAINER] *= known->hosts.count;
    generation->ranks = arena_alloc(&generation->arena, (size_t)spec->workers, sizeof(int));
    for (int i = 0; i < spec->workers; i++)
        generation->ranks[i] = known->ranks ? known->ranks[i] : known->self * spec->workers + i;
}

int generation_barrier_port(const struct generation *generation)
{
    int port = 0;
    if (generation->barrier)
        text_to_int(strrchr(generation->barrier, ':') + 1, 0, MAX_PORT, &port);
    return port;
}

bool generation_open(struct generation *generation, const struct job_spec *spec,
                     int last_store_port, struct error *error)
{
    generation_init(generation, spec);
    /* At most a lock and a socket for each worker, and a socket for the store and the barrier. */
    size_t capacity = 2 * (size_t)spec->workers + 2;
    generation->reservations = arena_alloc(&generation->arena, capacity, sizeof(int));
    if (!choose_endpoints(generation, spec, last_store_port, error))
        return false;
    return choose_store(generation, spec, last_store_port, error);
}

void generation_close(struct generation *generation)
{
    release_all(generation);
    arena_free(&generation->arena);
}
