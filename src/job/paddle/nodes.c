#include "job/paddle/nodes.h"

#include "base/address.h"
#include "base/range.h"
#include "base/text.h"
#include "job/generation.h"
#include "job/rdzv_options.h"
#include "job/slurm.h"

#include <stdlib.h>
#include <string.h>

bool nodes_is_single(const struct options *options)
{
    int min, max;
    return range_parse(option(options, "nnodes")->text, ':', 1, 1, &min, &max);
}

bool nodes_read_list(struct job_spec *spec, const char *source, const char *list,
                     struct error *error)
{
    struct strlist *hosts = &spec->nodes.hosts;
    *hosts = strlist_split(spec->arena, list, ',');
    if (hosts->count < 1 || hosts->count > MAX_NODES)
        return fail_invalid(error, "%s must list from 1 to %d nodes", source, MAX_NODES);
    for (int i = 0; i < hosts->count; i++) {
        if (!host_is_valid(hosts->items[i]))
            return fail_invalid(error, "%s: '%s' is not a host name or an IPv4 address", source,
                                hosts->items[i]);
        if (strlist_find(hosts, hosts->items[i]) < i)
            return fail_invalid(error, "%s lists %s twice", source, hosts->items[i]);
    }
    return true;
}

static bool find_by_address(struct job_spec *spec, const char *source, struct error *error)
{
    const struct strlist *hosts = &spec->nodes.hosts;
    int *self = &spec->nodes.self;
    for (int i = 0; i < hosts->count; i++) {
        if (!host_is_local(spec->arena, hosts->items[i]))
            continue;
        if (*self >= 0)
            return fail_invalid(error,
                                "both %s and %s in %s are this machine; choose one with --host",
                                hosts->items[*self], hosts->items[i], source);
        *self = i;
    }
    if (*self < 0)
        return fail_invalid(
            error, "none of the nodes in %s is this machine (%s); name its entry with --host",
            source, spec->host);
    return true;
}

bool nodes_find_self(struct job_spec *spec, const char *source, const char *own_address,
                     struct error *error)
{
    const struct strlist *hosts = &spec->nodes.hosts;
    int *self = &spec->nodes.self;
    if (hosts->count == 1)
        return true;
    if (!text_is_blank(own_address)) {
        *self = strlist_find(hosts, own_address);
        if (*self < 0)
            return fail_invalid(error,
                                "this node's address %s (from --host or POD_IP) is not in %s",
                                own_address, source);
        return true;
    }
    *self = strlist_find(hosts, spec->host);
    if (*self < 0)
        *self = strlist_find(hosts, host_own_address(spec->arena));
    if (*self >= 0)
        return true;
    return find_by_address(spec, source, error);
}

bool nodes_read_rank(struct job_spec *spec, struct error *error)
{
    const char *rank = env_get_or(&spec->inherited, "PADDLE_TRAINER_ID", "0");
    int count = spec->nodes.hosts.count;
    if (!text_to_int(rank, 0, count - 1, &spec->nodes.self))
        return fail_invalid(
            error,
            "PADDLE_TRAINER_ID is '%s', which is not the rank of one of the %d node%s in "
            "PADDLE_TRAINERS",
            rank, count, plural(count));
    return true;
}

bool nodes_read_port(const struct job_spec *spec, const char *name, int *port, struct error *error)
{
    const char *text = env_get_or(&spec->inherited, name, NULL);
    if (text && !text_to_int(text, 1, MAX_PORT, port))
        return fail_invalid(error, "%s: expected a port, not '%s'", name, text);
    return true;
}

bool nodes_assign_ports(struct job_spec *spec, int first_port, bool is_explicit,
                        struct error *error)
{
    if (!is_explicit && spec->ports.restricted)
        first_port = spec->ports.range.low;
    if (!endpoints_in_sequence(spec, first_port, error))
        return false;
    spec->ports.store_source = STORE_ON_FIRST_ENDPOINT;
    spec->ports.endpoints_may_move = !is_explicit && spec->nodes.hosts.count == 1;
    return true;
}

/* Jobs with a rendezvous */

enum {
    CLUSTER_PORT = 6768,
    LAST_CALL = 30000,
    /* Paddle waits this many times --elastic_timeout for all the nodes of a job. */
    LAST_CALLS_TO_JOIN = 10,
};

/* A cluster's list of endpoints replaces --master and --nnodes. Returns its variable, or NULL. */
static const char *endpoints_variable(const struct job_spec *spec)
{
    static const char *const names[] = {"DISTRIBUTED_TRAINER_ENDPOINTS",
                                        "PADDLE_TRAINER_ENDPOINTS"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (env_get_or(&spec->inherited, names[i], NULL))
            return names[i];
    return NULL;
}

static bool master_comes_from_list(const struct job_spec *spec)
{
    return endpoints_variable(spec) &&
           text_equal(env_get_or(&spec->inherited, "PADDLE_LAUNCH_WITH_ARGS", "0"), "0");
}

bool nodes_have_master(const struct job_spec *spec, const struct options *options)
{
    return endpoints_variable(spec) ? master_comes_from_list(spec)
                                    : !text_is_blank(option(options, "master")->text);
}

static int compare_strings(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static int count_hosts(struct arena *arena, const char *endpoints)
{
    struct strlist hosts = strlist_split(arena, endpoints, ',');
    for (int i = 0; i < hosts.count; i++)
        hosts.items[i] = arena_strndup(arena, hosts.items[i], strcspn(hosts.items[i], ":"));
    qsort(hosts.items, (size_t)hosts.count, sizeof *hosts.items, compare_strings);
    int count = 1;
    for (int i = 1; i < hosts.count; i++)
        count += !text_equal(hosts.items[i], hosts.items[i - 1]);
    return count;
}

static bool read_node_count(struct job_spec *spec, const struct options *options,
                            struct error *error)
{
    struct option_value nodes = *option(options, "nnodes");
    const char *variable = endpoints_variable(spec);
    if (variable) {
        nodes.source = variable;
        nodes.text = arena_printf(spec->arena, "%d",
                                  count_hosts(spec->arena, env_get(&spec->inherited, variable)));
    }
    /* `run_check` is Paddle's self-test, which needs two nodes or more. */
    if (text_equal(options->operands.items[0], "run_check") && text_equal(nodes.text, "1"))
        nodes.text = "2";
    return rdzv_read_node_count(spec, &nodes, error);
}

bool nodes_read_master(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const struct option_value *level = option(options, "elastic_level");
    const struct option_value *timeout = option(options, "elastic_timeout");
    const struct option_value *master = option(options, "master");
    rdzv->endpoint_option = "--master";
    rdzv->replaceable = level->source && level->number >= 0;
    rdzv->last_call = timeout->source ? timeout->number : LAST_CALL;
    rdzv->join_timeout = timeout->number * LAST_CALLS_TO_JOIN;
    if (text_is_blank(master->text) || master_comes_from_list(spec))
        return true;
    return rdzv_read_endpoint(spec, master, -1, error);
}

/* For a job with no --master. */
static bool choose_default_master(struct job_spec *spec, struct error *error)
{
    if (master_comes_from_list(spec)) {
        struct option_value first = {.source = endpoints_variable(spec)};
        first.text =
            strlist_split(spec->arena, env_get(&spec->inherited, first.source), ',').items[0];
        return rdzv_read_endpoint(spec, &first, CLUSTER_PORT, error);
    }
    if (spec->rdzv.from_slurm)
        return slurm_read_coordinator(spec, error);
    spec->rdzv.mode = RDZV_ADDRESS;
    spec->rdzv.coordinator = (struct endpoint){.host = "localhost"};
    return true;
}

bool nodes_read_unlisted(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const struct option_value *host = option(options, "host");
    if (!read_node_count(spec, options, error))
        return false;
    if (rdzv->max_nodes == 1) {
        const char *address =
            text_is_blank(host->text) ? host_own_address(spec->arena) : host->text;
        if (!host_is_valid(address))
            return option_fail(host, error, "a host name or an IPv4 address");
        strlist_add(spec->arena, &spec->nodes.hosts, address);
        return true;
    }
    int64_t rank = option(options, "rank")->number;
    rdzv->sort_by_address = option(options, "sort_ip")->number;
    if (!rdzv->from_slurm)
        rdzv->rank = rank < 0 || rdzv->sort_by_address ? -1 : (int)rank;
    if (!nodes_read_master(spec, options, error))
        return false;
    if (rdzv->mode == RDZV_NONE && !choose_default_master(spec, error))
        return false;
    return rdzv_use_assigned_ranks(spec, host, error);
}
