#include "job/deepspeed/nodes.h"

#include "base/log.h"
#include "base/net/ip.h"
#include "base/random.h"
#include "base/text.h"
#include "job/rdzv_options.h"
#include "job/slurm.h"

#include <string.h>
#include <strings.h>

enum {
    DEFAULT_MASTER_PORT = 29500,
    LAST_CALL = 30000, /* as in torchrun */
};

static bool read_size(struct job_spec *spec, const struct options *options,
                      const struct deepspeed_resources *resources, struct error *error)
{
    const struct option_value *nnodes = option(options, "nnodes");
    int nodes = (int)option(options, "num_nodes")->number;
    if (nnodes->source)
        return rdzv_read_node_count(spec, nnodes, error);
    if (nodes > 1 && !resources->has_hostfile && !option(options, "no_ssh")->number)
        return fail_invalid(error,
                            "--num_nodes is %d, and there is no hostfile; give --hostfile, or run "
                            "this on each node with --no_ssh, --node_rank and --master_addr",
                            nodes);
    spec->rdzv.min_nodes = spec->rdzv.max_nodes = nodes > 1 ? nodes : resources->hosts.count;
    return true;
}

static bool read_rank(struct rdzv_config *rdzv, const struct options *options,
                      const struct deepspeed_resources *resources, struct error *error)
{
    int rank = rdzv->from_slurm ? rdzv->rank : (int)option(options, "node_rank")->number;
    int nodes = resources->has_hostfile ? resources->hosts.count : rdzv->max_nodes;
    bool is_needed = !option(options, "nnodes")->source || resources->has_hostfile;
    if (rank >= nodes || (rank < 0 && nodes > 1 && is_needed))
        return fail_invalid(error,
                            "the job has %d node%s, so this one needs a --node_rank from 0 to %d",
                            nodes, plural(nodes), nodes - 1);
    rdzv->rank = rdzv->max_nodes > 1 ? rank : -1;
    return true;
}

static void fix_store_port(struct job_spec *spec, const struct options *options)
{
    spec->ports.store_port = (int)option(options, "master_port")->number;
    spec->ports.store_source = spec->ports.store_port ? STORE_ON_FIXED_PORT : STORE_ON_FREE_PORT;
}

static bool is_this_machine(const struct job_spec *spec, const char *name)
{
    size_t length = strcspn(name, ".");
    return ip_is_loopback(name) || (ip_is_numeric(name) && ip_is_local(name)) ||
           (strncasecmp(name, spec->host, length) == 0 && strcspn(spec->host, ".") == length);
}

static void read_single_node(struct job_spec *spec, const struct options *options,
                             const struct deepspeed_resources *resources)
{
    const char *address = option(options, "master_addr")->text;
    const char *name = resources->hosts.items->name;
    const char *id = option(options, "rdzv-id")->text;
    /* DeepSpeed too takes the address only with a hostfile. */
    bool has_address = resources->has_hostfile && !text_is_blank(address);
    strlist_add(spec->arena, &spec->nodes.hosts, has_address ? address : "127.0.0.1");
    spec->job_id = text_is_blank(id) ? random_uuid(spec->arena) : id;
    fix_store_port(spec, options);
    if (!is_this_machine(spec, name) && !option(options, "no_ssh")->number)
        log_warning("as in DeepSpeed, a job of one host runs on this machine; --force_multi would "
                    "run it on %s",
                    name);
}

static bool read_coordinator(struct job_spec *spec, const struct options *options,
                             const struct deepspeed_resources *resources, struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const struct option_value *endpoint = option(options, "rdzv-endpoint");
    const char *address = option(options, "master_addr")->text;
    const struct host *first = resources->hosts.items;
    int port = (int)option(options, "master_port")->number;
    if (!text_is_blank(endpoint->text)) {
        rdzv->endpoint_option = "--rdzv-endpoint";
        if (rdzv->rank <= 0)
            fix_store_port(spec, options);
        return rdzv_read_endpoint(spec, endpoint, DEFAULT_RDZV_PORT, error);
    }
    rdzv->endpoint_option = "--master_addr";
    if (text_is_blank(address) && rdzv->from_slurm) {
        if (!slurm_read_coordinator(spec, error))
            return false;
        rdzv->coordinator.port = port ? port : rdzv->coordinator.port;
        return true;
    }
    if (text_is_blank(address) && !resources->has_hostfile)
        return fail_invalid(error, "a job of several nodes with no hostfile needs --master_addr, "
                                   "the address of node 0");
    if (text_is_blank(address))
        address = first->address ? first->address : first->name;
    rdzv->mode = RDZV_ADDRESS;
    rdzv->coordinator = (struct endpoint){address, port ? port : DEFAULT_MASTER_PORT};
    return true;
}

bool deepspeed_read_nodes(struct job_spec *spec, const struct options *options,
                          const struct deepspeed_resources *resources, const struct host **own,
                          struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    const char *id = option(options, "rdzv-id")->text;
    if (!rdzv_read_port_range(spec, options, error) ||
        !read_size(spec, options, resources, error) || !read_rank(rdzv, options, resources, error))
        return false;
    *own = &resources->hosts.items[resources->has_hostfile && rdzv->rank > 0 ? rdzv->rank : 0];
    if (rdzv->max_nodes == 1) {
        read_single_node(spec, options, resources);
        return true;
    }
    spec->job_id = text_is_blank(id) ? "none" : id;
    rdzv->last_call = LAST_CALL;
    if (rdzv->rank == 0)
        rdzv->host_policy = RDZV_HOST_IF_UNREACHABLE;
    struct option_value own_address = *option(options, "local-addr");
    own_address.text = own_address.text ? own_address.text : (*own)->address;
    if (!read_coordinator(spec, options, resources, error))
        return false;
    return rdzv_use_assigned_ranks(spec, &own_address, error);
}
