#include "job/paddle/legacy.h"

#include "base/address.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "job/paddle/nodes.h"
#include "job/paddle/ps.h"
#include "job/paddle/worker_env.h"
#include "job/rdzv_options.h"

#include <string.h>

enum {
    FIRST_PORT = 6070,
    FIRST_CLOUD_PORT = 6170,
    LAST_CALL = 120000,
    STATUS_RESTART_ME = 101, /* from the launcher, asks its own parent for a restart */
    STATUS_RERUN = 102,      /* from a worker, asks the launcher for one */
};

static bool is_on_paddle_cloud(const struct job_spec *spec)
{
    const struct env *env = &spec->inherited;
    return env_get(env, "PADDLE_TRAINERS") && env_get(env, "POD_IP") &&
           env_get(env, "PADDLE_TRAINER_ID") && env_get(env, "TRAINER_PORTS_NUM");
}

static const struct option_value *devices_option(const struct options *options)
{
    const struct option_value *gpus = option(options, "selected_gpus");
    const struct option_value *xpus = option(options, "selected_xpus");
    return gpus->source ? gpus : xpus->source ? xpus : option(options, "devices");
}

/* Elastic jobs: --elastic_server, --job_id and --np */

/* This launcher's options override their variables. */
static struct option_value option_or_variable(const struct job_spec *spec,
                                              const struct options *options, const char *name,
                                              const char *variable)
{
    struct option_value value = *option(options, name);
    if (!value.source) {
        value.text = env_get_or(&spec->inherited, variable, NULL);
        value.source = value.text ? variable : NULL;
    }
    return value;
}

static bool is_elastic(const struct job_spec *spec, const struct options *options)
{
    const struct env *env = &spec->inherited;
    if (option(options, "elastic_server")->source || option(options, "np")->source ||
        option(options, "elastic_pre_hook")->source)
        return true;
    return env_get_or(env, "PADDLE_ELASTIC_SERVER", NULL) &&
           env_get_or(env, "PADDLE_ELASTIC_NP", NULL) &&
           option_or_variable(spec, options, "job_id", "PADDLE_ELASTIC_JOB_ID").source;
}

/* Leaves `duration` alone if neither the option nor its variable is given. */
static bool read_seconds(struct job_spec *spec, const struct options *options, const char *name,
                         const char *variable, millis *duration, struct error *error)
{
    struct option_value value = option_or_variable(spec, options, name, variable);
    if (value.source && !option_value_set(spec->arena, &value, value.source, value.text, error))
        return false;
    *duration = value.source ? value.number : *duration;
    return true;
}

/* A `start_port` of 0 gives workers free ports. */
static bool read_elastic_nodes(struct job_spec *spec, const struct options *options, int start_port,
                               struct error *error)
{
    struct rdzv_config *rdzv = &spec->rdzv;
    struct option_value host = option_or_variable(spec, options, "host", "POD_IP");
    struct option_value etcd =
        option_or_variable(spec, options, "elastic_server", "PADDLE_ELASTIC_SERVER");
    struct option_value job = option_or_variable(spec, options, "job_id", "PADDLE_ELASTIC_JOB_ID");
    struct option_value size = option_or_variable(spec, options, "np", "PADDLE_ELASTIC_NP");
    rdzv->last_call = LAST_CALL;
    if (!etcd.source || !job.source || !size.source)
        return fail_invalid(
            error, "an elastic job of the legacy launcher needs --elastic_server, --job_id "
                   "and --np, or their PADDLE_ELASTIC_* variables");
    if (!rdzv_read_node_count(spec, &size, error) || !rdzv_read_etcd(spec, &etcd, error) ||
        !read_seconds(spec, options, "elastic_timeout", "PADDLE_ELASTIC_TIMEOUT", &rdzv->last_call,
                      error) ||
        !read_seconds(spec, options, "node-timeout", "PADDLE_ELASTIC_TTL", &rdzv->node_timeout,
                      error) ||
        !rdzv_use_assigned_ranks(spec, &host, error))
        return false;
    rdzv->replaceable = true;
    spec->job_id = job.text;
    const char *hook = option(options, "elastic_pre_hook")->text;
    spec->pre_hook = text_is_blank(hook) ? NULL : hook;
    spec->restarts.rerun_status = STATUS_RERUN;
    spec->restarts.failure_status = rdzv->min_nodes == rdzv->max_nodes ? STATUS_RESTART_ME : 0;
    spec->ports.store_source = STORE_ON_FIRST_ENDPOINT;
    if (start_port)
        return endpoints_in_sequence(spec, start_port, error);
    endpoints_on_free_ports(spec);
    return true;
}

/* Collective jobs */

/* Each rank's devices, with ":" within a rank and "," between ranks. */
static const char *world_device_ids(struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->paddle;
    struct strlist ranks = {0};
    for (int rank = 0; rank < generation_world_size(plan->generation); rank++) {
        const char *selection = settings->device_values.count
                                    ? settings->device_values.items[rank % plan->spec->workers]
                                    : "";
        struct strlist ids = strlist_split(&plan->arena, selection, ',');
        strlist_add(&plan->arena, &ranks, strlist_join(&plan->arena, &ids, ":"));
    }
    return strlist_join(&plan->arena, &ranks, ",");
}

static void plan_collective_job(struct plan *plan)
{
    struct env *env = &plan->variables;
    paddle_plan_collective_job(plan);
    env_set(env, "PADDLE_WORLD_DEVICE_IDS", world_device_ids(plan));
    env_set(env, "PADDLE_WITH_GLOO", env_get_or(&plan->spec->inherited, "PADDLE_WITH_GLOO", "0"));
    env_set(env, "PADDLE_GLOO_RENDEZVOUS", "3");
    env_set(env, "PADDLE_GLOO_FS_PATH", paddle_gloo_dir(plan));
    if (plan->spec->rdzv.mode == RDZV_ETCD) {
        env_set(env, "PADDLE_TRAINERS", strlist_join(&plan->arena, &plan->generation->hosts, ","));
        env_set(env, "DISTRIBUTED_TRAINER_ENDPOINTS", env_get(env, "PADDLE_TRAINER_ENDPOINTS"));
    }
}

static void plan_collective_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->paddle;
    const char *devices =
        settings->device_values.count ? settings->device_values.items[worker->local_rank] : "";
    paddle_plan_collective_worker(plan, worker);
    env_set(&worker->variables, "PADDLE_LOCAL_DEVICE_IDS", devices);
    if (*devices)
        env_set(&worker->variables, "FLAGS_selected_accelerators", devices);
}

static void write_collective_files(struct plan *plan)
{
    dir_make(paddle_gloo_dir(plan), 0700);
    const char *endpoints = strlist_join(&plan->arena, &plan->generation->endpoints, "\n");
    plan_write_file(plan, paddle_log_path(plan, "endpoints.log"),
                    arena_printf(&plan->arena, "PADDLE_TRAINER_ENDPOINTS: \n%s", endpoints), true,
                    0666);
    paddle_spill_long_variables(plan);
}

static const struct dialect collective_dialect = {
    .name = "paddle-legacy",
    .plan_job = plan_collective_job,
    .plan_worker = plan_collective_worker,
    .write_files = write_collective_files,
};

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

static bool divide_devices(struct job_spec *spec, const struct strlist *ids, struct error *error)
{
    if (ids->count % spec->workers != 0)
        return fail_invalid(error,
                            "%d device%s cannot be shared equally by %d workers; change "
                            "--nproc_per_node or --gpus",
                            ids->count, plural(ids->count), spec->workers);
    int each = ids->count / spec->workers;
    for (int i = 0; each > 0 && i < spec->workers; i++) {
        struct strlist slice = strlist_slice(ids, i * each, each);
        strlist_add(spec->arena, &spec->paddle->device_values,
                    strlist_join(spec->arena, &slice, ","));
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

static bool read_devices(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct paddle_settings *settings = spec->paddle;
    const struct option_value *chosen = devices_option(options);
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
    return divide_devices(spec, &ids, error);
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
    if (is_elastic(spec, options))
        return read_elastic_nodes(spec, options, start_port, error);
    if (is_on_paddle_cloud(spec) && !text_equal(env_get_or(env, "PADDLE_TRAINERS_NUM", "1"), "1"))
        return read_cloud_nodes(spec, start_port, error);
    if (!nodes_read_list(spec, "--ips", ips ? ips : "127.0.0.1", error) ||
        !nodes_find_self(spec, "--ips", option(options, "host")->text, error))
        return false;
    if (start_port || spec->nodes.hosts.count > 1 || is_on_paddle_cloud(spec))
        return nodes_assign_ports(spec, start_port ? start_port : FIRST_PORT, start_port != 0,
                                  error);
    endpoints_on_free_ports(spec);
    spec->ports.store_source = STORE_ON_FIRST_ENDPOINT;
    return true;
}

static bool check_node_options(const struct job_spec *spec, const struct options *options,
                               struct error *error)
{
    const struct option_value *nodes = option(options, "nnodes");
    const char *ips = option(options, "ips")->text;
    if (!nodes_is_single(options))
        return fail_invalid(
            error,
            "%s is not an option of the legacy launcher; list the nodes with --ips, or "
            "use --elastic_server and --np",
            nodes->source);
    if (text_equal(spec->paddle->backend, "gloo") && !is_elastic(spec, options) && ips &&
        strchr(ips, ','))
        return fail_invalid(error,
                            "the legacy launcher runs the backend gloo on one node only; leave out "
                            "its options to run on CPUs across --ips");
    return true;
}

static bool read_collective(struct job_spec *spec, const struct options *options,
                            struct error *error)
{
    static const char allowed[] =
        "legacy backend selected_gpus selected_xpus devices nproc_per_node ips host log_dir "
        "log_overwrite log_level job_id run_mode nnodes max_restart elastic_level elastic_timeout "
        "elastic_server elastic_pre_hook np scale force";
    if (text_equal(option(options, "run_mode")->text, "rpc"))
        return fail_invalid(error, "--run_mode rpc is not a mode of the legacy launcher");
    spec->dialect = &collective_dialect;
    /* Paddle's store would go there rather than to the first endpoint. */
    env_unset(&spec->inherited, "PADDLE_MASTER");
    if (!paddle_reject_other_options(
            options, allowed,
            "the legacy launcher, which --legacy, --backend and --selected_gpus choose", error) ||
        !read_devices(spec, options, error) || !check_node_options(spec, options, error))
        return false;
    return read_nodes(spec, options, error);
}

/* Parameter-server jobs: the modes ps and ps-heter */

/* Heterogeneous training is a pipeline. Its first stage, here number 0, is the trainers. */
static const char *stage_endpoints(struct plan *plan, int stage)
{
    const struct paddle_settings *settings = plan->spec->paddle;
    if (stage < 0 || stage >= settings->stage_count)
        return "";
    const struct paddle_stage *members = &settings->stages[stage];
    return ps_endpoints(plan, stage ? ROLE_HETER_WORKER : ROLE_TRAINER, members->first,
                        members->size);
}

static int stage_of(const struct paddle_settings *settings, struct role_rank who)
{
    int stage = who.role == ROLE_TRAINER ? 0 : settings->stage_count - 1;
    while (stage > 1 && who.index < settings->stages[stage].first)
        stage--;
    return stage;
}

static void set_stage_env(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->paddle;
    struct env *env = &worker->variables;
    int stage = stage_of(settings, worker->role_rank);
    struct strlist sizes = {0};
    for (int i = 0; i < settings->stage_count; i++)
        strlist_add(&plan->arena, &sizes,
                    arena_printf(&plan->arena, "%d", settings->stages[i].size));
    env_set(env, "PADDLE_STAGE_TRAINERS_NUM",
            arena_printf(&plan->arena, "[%s]", strlist_join(&plan->arena, &sizes, ", ")));
    env_set_int(env, "STAGE_ID", stage + 1);
    env_set_int(env, "STAGE_NUM", settings->stage_count);
    env_set(env, "HETER_DEVICE_TYPE", settings->stages[stage].device);
    env_set(env, "PADDLE_PREVIOUS_HETER_TRAINER_IP_PORT_LIST", stage_endpoints(plan, stage - 1));
    env_set(env, "PADDLE_NEXT_HETER_TRAINER_IP_PORT_LIST", stage_endpoints(plan, stage + 1));
}

/* Each worker sees one device only, which is therefore its number 0. */
static void set_device_env(const struct paddle_settings *settings, struct worker_plan *worker)
{
    const struct strlist *labels = &settings->device_values;
    const char *label = labels->items[worker->role_rank.role == ROLE_COORDINATOR
                                          ? 0
                                          : worker->local_index % labels->count];
    env_set(&worker->variables, "CUDA_VISIBLE_DEVICES", label);
    env_set(&worker->variables, "XPU_VISIBLE_DEVICES", label);
    env_set(&worker->variables, "FLAGS_selected_gpus", "0");
    env_set(&worker->variables, "FLAGS_selected_xpus", "0");
}

static void plan_ps_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->paddle;
    const int *counts = plan->generation->roles.of;
    enum role role = worker->role_rank.role;
    struct env *env = &worker->variables;
    ps_plan_worker(plan, worker);
    if (role != ROLE_SERVER)
        set_device_env(settings, worker);
    if (role != ROLE_HETER_WORKER)
        env_set(env, "PADDLE_COORDINATOR_ENDPOINTS",
                ps_endpoints(plan, ROLE_COORDINATOR, 0, counts[ROLE_COORDINATOR]));
    if (role == ROLE_COORDINATOR)
        env_set_int(env, "PADDLE_COORDINATOR_NUM", counts[ROLE_COORDINATOR]);
    if (settings->stage_count == 0 || role == ROLE_COORDINATOR)
        return;
    env_set(env, "PADDLE_ALL_HETER_TRAINER_IP_PORT_LIST",
            ps_endpoints(plan, ROLE_HETER_WORKER, 0, counts[ROLE_HETER_WORKER]));
    if (role != ROLE_SERVER)
        set_stage_env(plan, worker);
}

static void write_ps_files(struct plan *plan)
{
    dir_make(paddle_gloo_dir(plan), 0700);
    paddle_spill_long_variables(plan);
}

static const struct dialect ps_dialect = {
    .name = "paddle-legacy-ps",
    .plan_job = ps_plan_job,
    .plan_worker = plan_ps_worker,
    .write_files = write_ps_files,
};

static bool has_stages(const struct options *options)
{
    return text_equal(option(options, "run_mode")->text, "ps-heter") ||
           option(options, "heter_workers")->source ||
           option(options, "heter_worker_num")->source || option(options, "heter_devices")->source;
}

/* Each of the three options has an entry for each stage after the first. */
static bool read_stages(struct ps_topology *topology, struct job_spec *spec,
                        const struct options *options, struct error *error)
{
    struct paddle_settings *settings = spec->paddle;
    const struct option_value *count_option = option(options, "heter_worker_num");
    struct strlist devices =
        strlist_split(spec->arena, option(options, "heter_devices")->text, ';');
    struct strlist lists = strlist_split(spec->arena, option(options, "heter_workers")->text, ';');
    struct strlist counts = strlist_split(spec->arena, count_option->text, ';');
    if (devices.count == 0 || lists.count + counts.count == 0 ||
        (lists.count && lists.count != devices.count) ||
        (counts.count && counts.count != devices.count))
        return fail_invalid(error,
                            "heterogeneous training needs --heter_devices, and --heter_workers or "
                            "--heter_worker_num, each with one entry for every stage");
    settings->stage_count = devices.count + 1;
    settings->stages =
        arena_alloc(spec->arena, (size_t)settings->stage_count, sizeof *settings->stages);
    settings->stages[0] =
        (struct paddle_stage){.device = "cpu", .size = topology->counts.of[ROLE_TRAINER]};
    for (int i = 0; i < devices.count; i++) {
        struct ps_role_options given = {.list_source = "--heter_workers",
                                        .list = lists.count ? lists.items[i] : NULL,
                                        .count = -1};
        if (counts.count && !text_to_int(counts.items[i], 1, MAX_WORKERS, &given.count))
            return option_fail(count_option, error, "a number for each stage, such as '2;1'");
        int first = topology->counts.of[ROLE_HETER_WORKER];
        if (!ps_topology_add(topology, ROLE_HETER_WORKER, given, error))
            return false;
        settings->stages[i + 1] =
            (struct paddle_stage){.device = devices.items[i],
                                  .first = first,
                                  .size = topology->counts.of[ROLE_HETER_WORKER] - first};
    }
    return true;
}

static bool read_ps_topology(struct job_spec *spec, const struct options *options,
                             struct error *error)
{
    struct ps_topology *topology = &(struct ps_topology){.arena = spec->arena};
    struct ps_role_options trainers = ps_role_options(options, "workers", "worker_num", 0);
    struct ps_role_options servers = ps_role_options(options, "servers", "server_num", 0);
    struct ps_role_options coordinators =
        ps_role_options(options, "coordinators", "coordinator_num", 0);
    struct ps_port_options ports = {.barrier = (int)option(options, "http_port")->number,
                                    .default_trainers = !text_is_blank(trainers.list)};
    const struct option_value *host = option(options, "host");
    bool lacks_trainers = text_is_blank(trainers.list) && trainers.count < 0;
    if (lacks_trainers || (text_is_blank(servers.list) && servers.count < 0))
        return fail_invalid(error, "a parameter-server job of the legacy launcher needs %s",
                            lacks_trainers ? "--worker_num or --workers"
                                           : "--server_num or --servers");
    if (!ps_topology_add(topology, ROLE_TRAINER, trainers, error) ||
        !ps_topology_add(topology, ROLE_SERVER, servers, error) ||
        (has_stages(options) && !read_stages(topology, spec, options, error)) ||
        !ps_topology_add(topology, ROLE_COORDINATOR, coordinators, error))
        return false;
    if (!ps_topology_read_nodes(
            topology, spec, host->text ? host->text : env_get(&spec->inherited, "POD_IP"), error) ||
        !nodes_read_port(spec, "FLAGS_START_PORT", &ports.first, error))
        return false;
    return ps_topology_finish(topology, spec, ports, error);
}

static bool read_device_labels(struct job_spec *spec, const struct option_value *chosen,
                               struct strlist *labels, struct error *error)
{
    struct devices devices = devices_find(spec->arena, &spec->inherited);
    if (devices.listed &&
        !paddle_select_devices(spec->arena, &devices, chosen, &(struct strlist){0}, error))
        return false;
    *labels = paddle_chosen_labels(spec->arena, &devices, chosen);
    if (labels->count == 0) /* devices that the user has hidden stay so */
        strlist_add(spec->arena, labels, devices.listed ? "" : "0");
    return true;
}

static void plan_cloud_worker(struct plan *plan, struct worker_plan *worker)
{
    (void)plan;
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        worker->streams[channel].shown = true;
}

/* PaddleCloud starts a launcher for each worker, with the variables of its role already set. */
static const struct dialect cloud_dialect = {.name = "paddle-legacy-ps",
                                             .plan_worker = plan_cloud_worker};

static bool read_ps(struct job_spec *spec, const struct options *options, struct error *error)
{
    static const char allowed[] =
        "legacy run_mode servers server_num workers worker_num heter_workers heter_worker_num "
        "heter_devices coordinators coordinator_num http_port devices selected_gpus selected_xpus "
        "log_dir log_level job_id max_restart elastic_level elastic_timeout backend host";
    const struct option_value *backend = option(options, "backend");
    if (backend->source && !text_equal(backend->text, "auto"))
        return option_fail(backend, error, "auto in a parameter-server job");
    spec->dialect = &ps_dialect;
    spec->paddle->with_gloo = env_get_or(&spec->inherited, "PADDLE_WITH_GLOO", "0");
    if (!paddle_reject_other_options(options, allowed,
                                     "the legacy launcher's parameter-server jobs", error))
        return false;
    if (is_on_paddle_cloud(spec) && !has_stages(options)) {
        spec->dialect = &cloud_dialect;
        spec->workers = 1;
        return nodes_read_list(spec, "POD_IP", env_get(&spec->inherited, "POD_IP"), error);
    }
    spec->paddle->overwrite_logs = true;
    if (!read_ps_topology(spec, options, error))
        return false;
    return read_device_labels(spec, devices_option(options), &spec->paddle->device_values, error);
}

bool paddle_read_legacy(struct job_spec *spec, const struct options *options, struct error *error)
{
    bool is_ps =
        paddle_wants_ps(options) && !text_equal(option(options, "run_mode")->text, "collective");
    bool ok = is_ps ? read_ps(spec, options, error) : read_collective(spec, options, error);
    if (!ok || !paddle_read_common(spec, options, error))
        return false;
    return paddle_python_command(spec, options, error);
}
