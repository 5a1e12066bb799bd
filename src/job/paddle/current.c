/* python -m paddle.distributed.launch, and fleetrun. */
#include "base/text.h"
#include "job/command.h"
#include "job/common_options.h"
#include "job/paddle/master.h"
#include "job/paddle/nodes.h"
#include "job/paddle/ps.h"
#include "job/paddle/records.h"
#include "job/paddle/rpc.h"
#include "job/paddle/shared.h"
#include "job/paddle/variables.h"

static void describe_job(struct plan *plan)
{
    const struct job_spec *spec = plan->spec;
    const struct paddle_settings *settings = spec->dialect_data;
    struct env *env = &plan->variables;
    paddle_describe_modern_job(plan);
    paddle_describe_pod(plan);
    env_set(env, "PADDLE_MASTER", paddle_store_endpoint(plan));
    env_set_int(env, "PADDLE_GLOBAL_SIZE", generation_world_size(plan->generation));
    env_set_int(env, "PADDLE_LOCAL_SIZE", spec->workers);
    env_set_int(env, "PADDLE_NNODES", plan->generation->nodes);
    env_set_int(env, "PADDLE_AUTO_CLUSTER", settings->auto_cluster);
}

static void describe_worker(struct plan *plan, struct worker_plan *worker)
{
    paddle_describe_modern_worker(plan, worker);
    env_set_int(&worker->variables, "PADDLE_GLOBAL_RANK", worker->rank);
    env_set_int(&worker->variables, "PADDLE_LOCAL_RANK", worker->local_rank);
    paddle_name_backup(plan, worker);
}

static const struct dialect dialect = {"paddle", describe_job, describe_worker,
                                       paddle_write_records};

static bool read_devices(struct job_spec *spec, struct paddle_settings *settings,
                         const struct options *options, struct error *error)
{
    struct devices devices = devices_find(spec->arena, &spec->inherited);
    struct strlist positions = {0};
    if (!paddle_select_devices(spec->arena, &devices, option(options, "devices"), &positions,
                               error))
        return false;
    if (positions.count == 0 && !devices.listed && !text_equal(devices.type, "gpu"))
        return fail_invalid(error,
                            "cannot count devices of type %s; list them in %s or with --devices",
                            devices.type, devices.variable);
    const struct option_value *count = option(options, "nproc_per_node");
    spec->workers = count->source ? (int)count->number : positions.count ? positions.count : 1;
    if (positions.count > 0 && spec->workers > positions.count &&
        spec->dialect != &paddle_rpc_dialect)
        return fail_invalid(error,
                            "%s asks for %d workers, but only %d device%s can be used; run with "
                            "%s='' to train on CPUs",
                            count->source, spec->workers, positions.count, plural(positions.count),
                            devices.variable);
    settings->device_variable = paddle_device_variable(spec->arena, &devices);
    settings->backend = positions.count == 0 ? "gloo" : devices.custom ? "xccl" : NULL;
    if (spec->workers == 1 && positions.count > 0)
        strlist_add(spec->arena, &settings->selections, strlist_join(spec->arena, &positions, ","));
    else
        settings->selections = positions;
    paddle_choose_logged_gpus(spec, &devices, options);
    return true;
}

static bool is_static(const struct job_spec *spec, const struct options *options)
{
    return !master_is_given(spec, options) && !text_is_blank(option(options, "ips")->text) &&
           option(options, "start_port")->number != 0;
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
    return nodes_find_self(spec, ips->source, option(options, "host")->text, error) &&
           nodes_assign_ports(spec, (int)port->number, port->source != NULL, error);
}

static bool read_meeting_nodes(struct job_spec *spec, const struct options *options,
                               struct error *error)
{
    int fixed_port = 0;
    if (!nodes_read_port(spec, "FLAGS_FIXED_PORT", &fixed_port, error) ||
        !master_read_nodes(spec, options, error))
        return false;
    if (!fixed_port) {
        endpoints_on_free_ports(spec);
        return true;
    }
    /* Paddle adds the rank as it was given, so the default of -1 starts one port lower. */
    int64_t first = fixed_port + option(options, "rank")->number;
    return endpoints_in_sequence(spec, first > INT_MAX - MAX_WORKERS ? 0 : (int)first, error);
}

static bool read_mode(struct job_spec *spec, struct paddle_settings *settings,
                      const struct options *options, struct error *error)
{
    const struct option_value *mode = option(options, "run_mode");
    if (paddle_wants_ps(options))
        return paddle_read_ps(spec, settings, options, error);
    spec->dialect = text_equal(mode->text, "rpc") ? &paddle_rpc_dialect : &dialect;
    if (spec->dialect == &paddle_rpc_dialect && !master_is_given(spec, options) &&
        !text_equal(option(options, "nnodes")->text, "auto"))
        return fail_invalid(error, "%s rpc needs --master HOST:PORT", mode->source);
    return read_devices(spec, settings, options, error) &&
           (is_static(spec, options) ? read_static_nodes(spec, options, error)
                                     : read_meeting_nodes(spec, options, error));
}

static bool read_command(struct job_spec *spec, struct options *options, struct error *error)
{
    const char *script = options->operands.items[0];
    if (master_runs_check(options)) {
        options->operands.items[0] = "paddle.distributed.launch.plugins.test";
        struct python_call call = {.flags = (const char *const[]){"-u", "-m", NULL}};
        return command_with_python(spec, options, call, error);
    }
    if (text_ends(script, ".py"))
        return paddle_python_command(spec, options, error);
    if (!text_ends(script, ".pyxes"))
        return command_direct(spec, options, error);
    struct python_call call = {.flags = (const char *const[]){NULL}, .script_is_file = true};
    return command_with_python(spec, options, call, error);
}

bool paddle_read_current_job(struct job_spec *spec, struct paddle_settings *settings,
                             const struct options *options, struct error *error)
{
    settings->auto_cluster = option(options, "auto_cluster_config")->number;
    if (!read_mode(spec, settings, options, error))
        return false;
    /* It would show through where the job's own list is too long for a variable. */
    env_unset(&spec->inherited, "PADDLE_TRAINER_ENDPOINTS");
    return paddle_read_shared(spec, settings, options, error) &&
           (!paddle_wants_ps(options) || ps_check_host(spec, error));
}

bool paddle_read_current(struct job_spec *spec, struct paddle_settings *settings,
                         struct options *options, struct error *error)
{
    return options_read_variables(options, &spec->inherited, VARIABLES_WIN, error) &&
           paddle_read_current_job(spec, settings, options, error) &&
           read_command(spec, options, error);
}
