/* python -m paddle.distributed.fleet.launch, in collective mode. */
#include "base/address.h"
#include "base/files.h"
#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "job/common_options.h"
#include "job/paddle/legacy_elastic.h"
#include "job/paddle/nodes.h"
#include "job/paddle/records.h"
#include "job/paddle/shared.h"
#include "job/paddle/variables.h"

#include <string.h>

enum {
    FIRST_PORT = 6070,
    FIRST_CLOUD_PORT = 6170,
};

/* Each rank's devices, with ":" within a rank and "," between ranks. */
static const char *world_device_ids(struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    struct strlist ranks = {0};
    for (int rank = 0; rank < generation_world_size(plan->generation); rank++) {
        const char *selection = settings->selections.count
                                    ? settings->selections.items[rank % plan->spec->workers]
                                    : "";
        struct strlist ids = strlist_split(&plan->arena, selection, ',');
        strlist_add(&plan->arena, &ranks, strlist_join(&plan->arena, &ids, ":"));
    }
    return strlist_join(&plan->arena, &ranks, ",");
}

static void describe_job(struct plan *plan)
{
    struct env *env = &plan->variables;
    paddle_describe_modern_job(plan);
    env_set(env, "PADDLE_WORLD_DEVICE_IDS", world_device_ids(plan));
    env_set(env, "PADDLE_WITH_GLOO", env_get_or(&plan->spec->inherited, "PADDLE_WITH_GLOO", "0"));
    env_set(env, "PADDLE_GLOO_RENDEZVOUS", "3");
    env_set(env, "PADDLE_GLOO_FS_PATH", paddle_gloo_dir(plan));
    if (plan->spec->rdzv.mode == RDZV_ETCD)
        legacy_elastic_describe_job(plan);
}

static void describe_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    const char *devices =
        settings->selections.count ? settings->selections.items[worker->local_rank] : "";
    paddle_describe_modern_worker(plan, worker);
    env_set(&worker->variables, "PADDLE_LOCAL_DEVICE_IDS", devices);
    if (*devices)
        env_set(&worker->variables, "FLAGS_selected_accelerators", devices);
}

static void write_files(struct plan *plan)
{
    dir_make(paddle_gloo_dir(plan), 0700);
    const char *endpoints = strlist_join(&plan->arena, &plan->generation->endpoints, "\n");
    plan_write_file(plan, paddle_log_path(plan, "endpoints.log"),
                    arena_printf(&plan->arena, "PADDLE_TRAINER_ENDPOINTS: \n%s", endpoints), true,
                    0666);
    paddle_spill_long_variables(plan);
}

static const struct dialect dialect = {"paddle-legacy", describe_job, describe_worker, write_files};

static bool read_backend(const struct job_spec *spec, const struct options *options,
                         const char **backend, struct error *error)
{
    const struct option_value *flag = option(options, "backend");
    *backend =
        flag->source ? flag->text : env_get_or(&spec->inherited, "PADDLE_DISTRI_BACKEND", "auto");
    struct strlist known = strlist_split(spec->arena, flag->def->value, '|');
    if (strlist_find(&known, *backend) < 0)
        return fail_invalid(error, "PADDLE_DISTRI_BACKEND: expected one of %s, not '%s'",
                            strlist_join(spec->arena, &known, ", "), *backend);
    return true;
}

/* Without a visibility variable to look them up in, this launcher passes labels on as they are. */
static bool select_devices(struct job_spec *spec, const struct option_value *chosen,
                           struct devices *devices, struct strlist *ids, struct error *error)
{
    if (chosen->source && strstr(chosen->source, "xpus") && !text_equal(devices->type, "xpu"))
        *devices = (struct devices){.type = "xpu", .variable = "XPU_VISIBLE_DEVICES"};
    if (text_is_blank(chosen->text) || (devices->listed && devices->labels.count > 0))
        return paddle_select_devices(spec->arena, devices, chosen, ids, error);
    *ids = strlist_split(spec->arena, chosen->text, ',');
    for (int i = 0; i < ids->count; i++)
        if (i >= MAX_WORKERS || !text_to_int(ids->items[i], 0, INT_MAX, &(int){0}))
            return option_fail(chosen, error, "device numbers, such as 0,1");
    return true;
}

static bool share_devices(struct job_spec *spec, struct paddle_settings *settings,
                          const struct strlist *ids, struct error *error)
{
    if (ids->count % spec->workers != 0)
        return fail_invalid(error,
                            "%d device%s cannot be shared equally by %d workers; change "
                            "--nproc_per_node or --gpus",
                            ids->count, plural(ids->count), spec->workers);
    int each = ids->count / spec->workers;
    for (int i = 0; each > 0 && i < spec->workers; i++) {
        struct strlist share = strlist_slice(ids, i * each, each);
        strlist_add(spec->arena, &settings->selections, strlist_join(spec->arena, &share, ","));
    }
    return true;
}

static const char *backend_for(const struct devices *devices, int count)
{
    if (count == 0)
        return "gloo";
    if (devices->custom)
        return "xccl";
    return text_equal(devices->type, "xpu") ? "bkcl" : "nccl";
}

static bool read_devices(struct job_spec *spec, struct paddle_settings *settings,
                         const struct options *options, struct error *error)
{
    const struct option_value *chosen = paddle_chosen_devices(options);
    struct strlist ids = {0};
    if (!read_backend(spec, options, &settings->backend, error))
        return false;
    if (!text_equal(settings->backend, "gloo")) {
        struct devices devices = devices_find(spec->arena, &spec->inherited);
        if (!select_devices(spec, chosen, &devices, &ids, error))
            return false;
        if (text_equal(settings->backend, "auto"))
            settings->backend = backend_for(&devices, ids.count);
        else if (ids.count == 0)
            return fail_invalid(error,
                                "the backend %s needs devices, and none was found; use --backend "
                                "gloo to train on CPUs",
                                settings->backend);
        settings->device_variable = paddle_device_variable(spec->arena, &devices);
    } else if (chosen->source) {
        log_warning("the backend gloo runs on CPUs, so %s has no effect", chosen->source);
    }
    const struct option_value *count = option(options, "nproc_per_node");
    spec->workers = count->source ? (int)count->number : ids.count ? ids.count : 1;
    return share_devices(spec, settings, &ids, error);
}

/* The cloud lists `group` endpoints for each node, of which its workers take the first. */
static bool take_cloud_endpoints(struct job_spec *spec, const char *list, int group,
                                 struct error *error)
{
    struct strlist all = strlist_split(spec->arena, list, ',');
    if (all.count != spec->nodes.hosts.count * group || group < spec->workers)
        return fail_invalid(error,
                            "DISTRIBUTED_TRAINER_ENDPOINTS has %d entries, which does not fit %d "
                            "nodes with TRAINER_PORTS_NUM=%d and %d workers each",
                            all.count, spec->nodes.hosts.count, group, spec->workers);
    for (int i = 0; i < all.count; i++) {
        struct endpoint endpoint;
        if (!endpoint_parse(spec->arena, all.items[i], &endpoint) || endpoint.port < 1)
            return fail_invalid(error, "DISTRIBUTED_TRAINER_ENDPOINTS: '%s' is not HOST:PORT",
                                all.items[i]);
        if (i % group < spec->workers)
            strlist_add(spec->arena, &spec->ports.endpoints, all.items[i]);
    }
    spec->ports.store_source = STORE_ON_FIRST_ENDPOINT;
    return true;
}

static bool read_cloud_nodes(struct job_spec *spec, int start_port, struct error *error)
{
    const struct env *env = &spec->inherited;
    const char *ports = env_get(env, "TRAINER_PORTS_NUM");
    int group;
    if (!text_to_int(ports, 1, MAX_PORT, &group))
        return fail_invalid(error, "TRAINER_PORTS_NUM: expected a number of ports, not '%s'",
                            ports);
    if (!nodes_read_list(spec, "PADDLE_TRAINERS", env_get(env, "PADDLE_TRAINERS"), error) ||
        !nodes_read_rank(spec, error))
        return false;
    const char *endpoints = env_get_or(env, "DISTRIBUTED_TRAINER_ENDPOINTS", NULL);
    if (endpoints)
        return take_cloud_endpoints(spec, endpoints, group, error);
    if (spec->nodes.hosts.count > 1 && group >= spec->workers &&
        !nodes_read_port(spec, "PADDLE_PORT", &start_port, error))
        return false;
    return nodes_assign_ports(spec, start_port ? start_port : FIRST_CLOUD_PORT, start_port != 0,
                              error);
}

static bool read_nodes(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct env *env = &spec->inherited;
    const char *ips = option(options, "ips")->text;
    int start_port = 0;
    if (!nodes_read_port(spec, "FLAGS_START_PORT", &start_port, error))
        return false;
    if (legacy_elastic_is_wanted(spec, options))
        return legacy_elastic_read(spec, options, start_port, error);
    if (nodes_on_paddle_cloud(spec) &&
        !text_equal(env_get_or(env, "PADDLE_TRAINERS_NUM", "1"), "1"))
        return read_cloud_nodes(spec, start_port, error);
    if (!nodes_read_list(spec, "--ips", ips ? ips : "127.0.0.1", error) ||
        !nodes_find_self(spec, "--ips", option(options, "host")->text, error))
        return false;
    if (start_port || spec->nodes.hosts.count > 1 || nodes_on_paddle_cloud(spec))
        return nodes_assign_ports(spec, start_port ? start_port : FIRST_PORT, start_port != 0,
                                  error);
    endpoints_on_free_ports(spec);
    spec->ports.store_source = STORE_ON_FIRST_ENDPOINT;
    return true;
}

static bool check_size(const struct job_spec *spec, const struct paddle_settings *settings,
                       const struct options *options, struct error *error)
{
    const struct option_value *nodes = option(options, "nnodes");
    const char *ips = option(options, "ips")->text;
    if (!range_parse(nodes->text, ':', 1, 1, &(int){0}, &(int){0}))
        return fail_invalid(
            error,
            "%s is not an option of the legacy launcher; list the nodes with --ips, or "
            "use --elastic_server and --np",
            nodes->source);
    if (text_equal(settings->backend, "gloo") && !legacy_elastic_is_wanted(spec, options) && ips &&
        strchr(ips, ','))
        return fail_invalid(error,
                            "the legacy launcher runs the backend gloo on one node only; leave out "
                            "its options to run on CPUs across --ips");
    return true;
}

bool paddle_read_legacy(struct job_spec *spec, struct paddle_settings *settings,
                        const struct options *options, struct error *error)
{
    static const char *const known[] = {"legacy",
                                        "backend",
                                        "selected_gpus",
                                        "selected_xpus",
                                        "devices",
                                        "nproc_per_node",
                                        "ips",
                                        "host",
                                        "log_dir",
                                        "log_overwrite",
                                        "log_level",
                                        "job_id",
                                        "run_mode",
                                        "nnodes",
                                        "max_restart",
                                        "elastic_level",
                                        "elastic_timeout",
                                        "elastic_server",
                                        "elastic_pre_hook",
                                        "np",
                                        "scale",
                                        "force",
                                        NULL};
    if (text_equal(option(options, "run_mode")->text, "rpc"))
        return fail_invalid(error, "--run_mode rpc is not a mode of the legacy launcher");
    spec->dialect = &dialect;
    /* Paddle's store would go there rather than to the first endpoint. */
    env_unset(&spec->inherited, "PADDLE_MASTER");
    return paddle_refuse_others(
               options, known,
               "the legacy launcher, which --legacy, --backend and --selected_gpus choose",
               error) &&
           read_devices(spec, settings, options, error) &&
           check_size(spec, settings, options, error) && read_nodes(spec, options, error) &&
           paddle_read_shared(spec, settings, options, error) &&
           paddle_python_command(spec, options, error);
}
