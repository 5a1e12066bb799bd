#include "job/paddle/master.h"

#include "base/text.h"
#include "job/paddle/nodes.h"
#include "job/slurm.h"

#include <stdlib.h>
#include <string.h>

enum {
    CLUSTER_PORT = 6768,
    LAST_CALL = 30000,
    /* Paddle waits this many times --elastic_timeout for all the nodes of a job. */
    LAST_CALLS_TO_JOIN = 10,
};

/* A cluster's list of endpoints takes the place of --master and --nnodes. */
static const char *inherited_endpoints(const struct job_spec *spec)
{
    static const char *const names[] = {"DISTRIBUTED_TRAINER_ENDPOINTS",
                                        "PADDLE_TRAINER_ENDPOINTS"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (env_get_or(&spec->inherited, names[i], NULL))
            return names[i];
    return NULL;
}

static bool list_names_master(const struct job_spec *spec)
{
    return inherited_endpoints(spec) &&
           text_equal(env_get_or(&spec->inherited, "PADDLE_LAUNCH_WITH_ARGS", "0"), "0");
}

bool master_is_given(const struct job_spec *spec, const struct options *options)
{
    return inherited_endpoints(spec) ? list_names_master(spec)
                                     : !text_is_blank(option(options, "master")->text);
}

bool master_runs_check(const struct options *options)
{
    return text_equal(options->operands.items[0], "run_check");
}

static int by_text(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static int count_hosts(struct arena *arena, const char *endpoints)
{
    struct strlist hosts = strlist_split(arena, endpoints, ',');
    for (int i = 0; i < hosts.count; i++)
        hosts.items[i] = arena_strndup(arena, hosts.items[i], strcspn(hosts.items[i], ":"));
    qsort(hosts.items, (size_t)hosts.count, sizeof *hosts.items, by_text);
    int count = 1;
    for (int i = 1; i < hosts.count; i++)
        count += !text_equal(hosts.items[i], hosts.items[i - 1]);
    return count;
}

static bool read_size(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct option_value nodes = *option(options, "nnodes");
    const char *variable = inherited_endpoints(spec);
    if (variable) {
        nodes.source = variable;
        nodes.text = arena_printf(spec->arena, "%d",
                                  count_hosts(spec->arena, env_get(&spec->inherited, variable)));
    }
    if (master_runs_check(options) && text_equal(nodes.text, "1"))
        nodes.text = "2";
    return rdzv_read_node_count(spec, &nodes, error);
}

bool master_read_rules(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const struct option_value *level = option(options, "elastic_level");
    const struct option_value *timeout = option(options, "elastic_timeout");
    const struct option_value *master = option(options, "master");
    rdzv->endpoint_option = "--master";
    rdzv->replaceable = level->source && level->number >= 0;
    rdzv->last_call = timeout->source ? timeout->number : LAST_CALL;
    rdzv->join_timeout = timeout->number * LAST_CALLS_TO_JOIN;
    return text_is_blank(master->text) || list_names_master(spec) ||
           rdzv_read_endpoint(spec, master, -1, error);
}

/* For a job with no --master. */
static bool choose_place(struct job_spec *spec, struct error *error)
{
    if (list_names_master(spec)) {
        struct option_value first = {.source = inherited_endpoints(spec)};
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

bool master_read_nodes(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const struct option_value *host = option(options, "host");
    if (!read_size(spec, options, error))
        return false;
    if (rdzv->max_nodes == 1) {
        const char *address;
        if (!nodes_own_address(spec, host, &address, error))
            return false;
        strlist_add(spec->arena, &spec->nodes.hosts, address);
        return true;
    }
    int64_t rank = option(options, "rank")->number;
    rdzv->sort_by_address = option(options, "sort_ip")->number;
    if (!rdzv->from_slurm)
        rdzv->rank = rank < 0 || rdzv->sort_by_address ? -1 : (int)rank;
    return master_read_rules(spec, options, error) &&
           (rdzv->mode != RDZV_NONE || choose_place(spec, error)) &&
           rdzv_use_assigned_ranks(spec, host, error);
}
