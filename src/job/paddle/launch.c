#include "job/paddle/launch.h"

#include "base/text.h"
#include "job/command.h"
#include "job/paddle/nodes.h"
#include "job/paddle/ps.h"
#include "job/paddle/worker_env.h"
#include "job/torch_variables.h"

#include <string.h>

static void set_pod_env(struct plan *plan)
{
    env_set(&plan->variables, "PADDLE_LOG_DIR", plan->dirs->logs);
    env_set(&plan->variables, "POD_NAME", plan->spec->pod);
}

static void set_backup_path(struct plan *plan, struct worker_plan *worker)
{
    env_set(&worker->variables, "PADDLE_BACKUP_ENV_PATH",
            paddle_log_path(plan, "backup_env.%d.json", worker->rank));
}

/* Makes `device_values` the positions of the chosen devices, one for each. */
static bool select_devices(struct job_spec *spec, const struct options *options,
                           const struct devices *devices, struct error *error)
{
    const struct option_value *chosen = option(options, "devices");
    spec->paddle->device_variable = paddle_device_variable(spec->arena, devices);
    if (option(options, "enable_gpu_log")->number)
        spec->gpu_log = paddle_chosen_labels(spec->arena, devices, chosen);
    return paddle_select_devices(spec->arena, devices, chosen, &spec->paddle->device_values, error);
}

/* Collective jobs */

static void plan_collective_job(struct plan *plan)
{
    const struct job_spec *spec = plan->spec;
    const struct paddle_settings *settings = spec->paddle;
    struct env *env = &plan->variables;
    paddle_plan_collective_job(plan);
    set_pod_env(plan);
    env_set(env, "PADDLE_MASTER", paddle_store_endpoint(plan));
    env_set_int(env, "PADDLE_GLOBAL_SIZE", generation_world_size(plan->generation));
    env_set_int(env, "PADDLE_LOCAL_SIZE", spec->workers);
    env_set_int(env, "PADDLE_NNODES", plan->generation->nodes);
    env_set_int(env, "PADDLE_AUTO_CLUSTER", settings->auto_cluster);
}

static void plan_collective_worker(struct plan *plan, struct worker_plan *worker)
{
    paddle_plan_collective_worker(plan, worker);
    env_set_int(&worker->variables, "PADDLE_GLOBAL_RANK", worker->rank);
    env_set_int(&worker->variables, "PADDLE_LOCAL_RANK", worker->local_rank);
    set_backup_path(plan, worker);
}

static const struct dialect collective_dialect = {
    .name = "paddle",
    .plan_job = plan_collective_job,
    .plan_worker = plan_collective_worker,
    .write_files = paddle_write_env_files,
};

/* An RPC job is read like a collective one, and differs only in its environment. */
static void plan_rpc_job(struct plan *plan)
{
    set_pod_env(plan);
    paddle_limit_threads(plan);
    torch_set_job_env(plan, &plan->variables, "default");
    env_set(&plan->variables, "PADDLE_MASTER_ENDPOINT", paddle_store_endpoint(plan));
    env_set_int(&plan->variables, "PADDLE_TRAINERS_NUM", generation_world_size(plan->generation));
}

static void plan_rpc_worker(struct plan *plan, struct worker_plan *worker)
{
    env_set_int(&worker->variables, "PADDLE_TRAINER_ID", worker->rank);
    env_set(&worker->variables, "PADDLE_WORKER_ENDPOINT",
            plan->generation->endpoints.items[worker->rank]);
    set_backup_path(plan, worker);
    paddle_set_torch_env(plan, worker);
    paddle_set_log(plan, worker, "workerlog", worker->rank);
    worker->streams[CHANNEL_STDOUT].shown = worker->local_rank == 0;
}

static const struct dialect rpc_dialect = {
    .name = "paddle-rpc",
    .plan_job = plan_rpc_job,
    .plan_worker = plan_rpc_worker,
    .write_files = paddle_write_env_files,
};

static bool read_devices(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct paddle_settings *settings = spec->paddle;
    struct devices devices = devices_find(spec->arena, &spec->inherited);
    if (!select_devices(spec, options, &devices, error))
        return false;
    struct strlist positions = settings->device_values;
    if (positions.count == 0 && !devices.listed && !text_equal(devices.type, "gpu"))
        return fail_invalid(error,
                            "cannot count devices of type %s; list them in %s or with --devices",
                            devices.type, devices.variable);
    const struct option_value *count = option(options, "nproc_per_node");
    spec->workers = count->source ? (int)count->number : positions.count ? positions.count : 1;
    if (positions.count > 0 && spec->workers > positions.count && spec->dialect != &rpc_dialect)
        return fail_invalid(error,
                            "%s asks for %d workers, but only %d device%s can be used; run with "
                            "%s='' to train on CPUs",
                            count->source, spec->workers, positions.count, plural(positions.count),
                            devices.variable);
    settings->backend = positions.count == 0 ? "gloo" : devices.custom ? "xccl" : NULL;
    if (spec->workers == 1 && positions.count > 0) {
        settings->device_values.items[0] = strlist_join(spec->arena, &positions, ",");
        settings->device_values.count = 1;
    }
    return true;
}

static bool read_static_nodes(struct job_spec *spec, const struct options *options,
                              struct error *error)
{
    const struct option_value *ips = option(options, "ips");
    const struct option_value *port = option(options, "start_port");
    if (!nodes_read_list(spec, ips->source, ips->text, error))
        return false;
    if (spec->nodes.hosts.count > 1 && strlist_find(&spec->nodes.hosts, "127.0.0.1") >= 0)
        return fail_invalid(error,
                            "%s lists 127.0.0.1 among several nodes, which the others cannot reach",
                            ips->source);
    if (!nodes_find_self(spec, ips->source, option(options, "host")->text, error))
        return false;
    return nodes_assign_ports(spec, (int)port->number, port->source != NULL, error);
}

static bool read_rendezvous_nodes(struct job_spec *spec, const struct options *options,
                                  struct error *error)
{
    int fixed_port = 0;
    if (!nodes_read_port(spec, "FLAGS_FIXED_PORT", &fixed_port, error) ||
        !nodes_read_unlisted(spec, options, error))
        return false;
    if (!fixed_port) {
        endpoints_on_free_ports(spec);
        return true;
    }
    /* Paddle adds the rank as it was given, so the default of -1 starts one port lower. */
    int64_t first = fixed_port + option(options, "rank")->number;
    return endpoints_in_sequence(spec, first > INT_MAX - MAX_WORKERS ? 0 : (int)first, error);
}

/* Parameter-server jobs */

static void plan_ps_job(struct plan *plan)
{
    ps_plan_job(plan);
    set_pod_env(plan);
    if (!plan->spec->paddle->has_both_lists)
        env_set_int(&plan->variables, "PADDLE_NNODES", plan->generation->nodes);
}

static void plan_ps_worker(struct plan *plan, struct worker_plan *worker)
{
    struct role_rank who = worker->role_rank;
    ps_plan_worker(plan, worker);
    env_set(&worker->variables, "PADDLE_ROLE", env_get(&worker->variables, "TRAINING_ROLE"));
    /* Paddle shows its first child, which is a server if there is one. */
    worker->streams[CHANNEL_STDOUT].shown =
        worker->local_index == 0 &&
        (who.role == ROLE_SERVER || plan->spec->helpers.of[ROLE_SERVER] == 0);
    if (who.role == ROLE_TRAINER)
        set_backup_path(plan, worker);
    ps_set_trainer_device(plan, worker);
}

static const struct dialect ps_dialect = {
    .name = "paddle-ps",
    .plan_job = plan_ps_job,
    .plan_worker = plan_ps_worker,
    .write_files = paddle_write_env_files,
};

/* Counts are for each node that joins at --master. Lists are for the whole job. */
static bool read_ps_nodes(struct job_spec *spec, const struct ps_topology *topology,
                          bool has_both_lists, const struct options *options, struct error *error)
{
    const struct option_value *nodes = option(options, "nnodes");
    if (topology->hosts.count == 0)
        return nodes_read_unlisted(spec, options, error);
    if (!has_both_lists && !nodes_is_single(options))
        return fail_invalid(error, "with %s, give counts of servers and trainers, or lists of both",
                            nodes->source);
    if (!ps_topology_read_nodes(topology, spec, option(options, "host")->text, error))
        return false;
    if (topology->hosts.count == 1)
        return true;
    return nodes_read_master(spec, options, error);
}

static bool read_ps_topology(struct job_spec *spec, const struct options *options,
                             struct error *error)
{
    struct ps_topology topology = {.arena = spec->arena};
    struct ps_role_options trainers = ps_role_options(options, "trainers", "trainer_num", 1);
    struct ps_role_options servers = ps_role_options(options, "servers", "server_num", 1);
    spec->paddle->has_both_lists = !text_is_blank(trainers.list) && !text_is_blank(servers.list);
    struct ps_port_options ports = {.barrier = (int)option(options, "gloo_port")->number,
                                    .default_barrier = spec->paddle->has_both_lists};
    if (!ps_topology_add(&topology, ROLE_TRAINER, trainers, error) ||
        !ps_topology_add(&topology, ROLE_SERVER, servers, error) ||
        !read_ps_nodes(spec, &topology, spec->paddle->has_both_lists, options, error) ||
        !nodes_read_port(spec, "FLAGS_FIXED_PORT", &ports.first, error))
        return false;
    return ps_topology_finish(&topology, spec, ports, error);
}

static bool read_ps(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct option_value *count = option(options, "nproc_per_node");
    if (count->source)
        return fail_invalid(error, "%s does not apply to a parameter-server job; use --trainer_num",
                            count->source);
    const struct option_value *ips = option(options, "ips");
    if (ips->text && strchr(ips->text, ',') && !nodes_have_master(spec, options))
        return fail_invalid(
            error,
            "%s does not apply to a parameter-server job; use --master and --nnodes, or "
            "--servers and --trainers",
            ips->source);
    spec->dialect = &ps_dialect;
    spec->paddle->with_gloo = option(options, "with_gloo")->text;
    struct devices devices = devices_find(spec->arena, &spec->inherited);
    if (!select_devices(spec, options, &devices, error))
        return false;
    return read_ps_topology(spec, options, error);
}

/* All modes */

static bool read_mode(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct option_value *mode = option(options, "run_mode");
    if (paddle_wants_ps(options))
        return read_ps(spec, options, error);
    spec->dialect = text_equal(mode->text, "rpc") ? &rpc_dialect : &collective_dialect;
    if (spec->dialect == &rpc_dialect && !nodes_have_master(spec, options) &&
        !text_equal(option(options, "nnodes")->text, "auto"))
        return fail_invalid(error, "%s rpc needs --master HOST:PORT", mode->source);
    if (!read_devices(spec, options, error))
        return false;
    if (!nodes_have_master(spec, options) && !text_is_blank(option(options, "ips")->text) &&
        option(options, "start_port")->number != 0)
        return read_static_nodes(spec, options, error);
    return read_rendezvous_nodes(spec, options, error);
}

static bool read_command(struct job_spec *spec, struct options *options, struct error *error)
{
    const char *script = options->operands.items[0];
    if (text_equal(script, "run_check")) {
        options->operands.items[0] = "paddle.distributed.launch.plugins.test";
        return command_with_python(spec, options, ARGV("-u", "-m"), error);
    }
    if (text_ends(script, ".py"))
        return paddle_python_command(spec, options, error);
    if (text_ends(script, ".pyxes"))
        return command_with_python(spec, options, ARGV(NULL), error);
    return command_direct(spec, options, error);
}

bool paddle_read_launch_job(struct job_spec *spec, const struct options *options,
                            struct error *error)
{
    spec->paddle->auto_cluster = option(options, "auto_cluster_config")->number;
    if (!read_mode(spec, options, error))
        return false;
    /* Or workers would inherit it when the job's own list is too long for a variable. */
    env_unset(&spec->inherited, "PADDLE_TRAINER_ENDPOINTS");
    return paddle_read_common(spec, options, error);
}

bool paddle_read_launch(struct job_spec *spec, struct options *options, struct error *error)
{
    if (!options_read_variables(options, &spec->inherited, VARIABLES_WIN, error) ||
        !paddle_read_launch_job(spec, options, error))
        return false;
    return read_command(spec, options, error);
}
