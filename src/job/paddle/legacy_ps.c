/* python -m paddle.distributed.fleet.launch, in its modes ps and ps-heter. */
#include "base/files.h"
#include "base/text.h"
#include "job/paddle/cast.h"
#include "job/paddle/nodes.h"
#include "job/paddle/ps.h"
#include "job/paddle/records.h"

/* Heterogeneous training is a pipeline. Its first stage, here number 0, is the trainers. */
static const char *stage_endpoints(struct plan *plan, int stage)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    if (stage < 0 || stage >= settings->stage_count)
        return "";
    const struct stage *members = &settings->stages[stage];
    return ps_endpoints(plan, stage ? ROLE_HETER_WORKER : ROLE_TRAINER, members->first,
                        members->size);
}

static int stage_of(const struct paddle_settings *settings, struct role_rank part)
{
    int stage = part.role == ROLE_TRAINER ? 0 : settings->stage_count - 1;
    while (stage > 1 && part.index < settings->stages[stage].first)
        stage--;
    return stage;
}

static void describe_stage(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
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

/* Each sees one device only, which is therefore its number 0. */
static void describe_device(const struct paddle_settings *settings, struct worker_plan *worker)
{
    const struct strlist *labels = &settings->selections;
    const char *label = labels->items[worker->role_rank.role == ROLE_COORDINATOR
                                          ? 0
                                          : worker->local_index % labels->count];
    env_set(&worker->variables, "CUDA_VISIBLE_DEVICES", label);
    env_set(&worker->variables, "XPU_VISIBLE_DEVICES", label);
    env_set(&worker->variables, "FLAGS_selected_gpus", "0");
    env_set(&worker->variables, "FLAGS_selected_xpus", "0");
}

static void describe_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    const int *counts = plan->generation->roles.of;
    enum role role = worker->role_rank.role;
    struct env *env = &worker->variables;
    ps_describe_worker(plan, worker);
    if (role != ROLE_SERVER)
        describe_device(settings, worker);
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
        describe_stage(plan, worker);
}

static void write_files(struct plan *plan)
{
    dir_make(paddle_gloo_dir(plan), 0700);
    paddle_spill_long_variables(plan);
    ps_warn_of_barrier(plan);
}

static const struct dialect dialect = {"paddle-legacy-ps", ps_describe_job, describe_worker,
                                       write_files};

static bool wants_stages(const struct options *options)
{
    return text_equal(option(options, "run_mode")->text, "ps-heter") ||
           option(options, "heter_workers")->source ||
           option(options, "heter_worker_num")->source || option(options, "heter_devices")->source;
}

/* Each of the three options has an entry for each stage after the first. */
static bool read_stages(struct cast *cast, struct job_spec *spec, struct paddle_settings *settings,
                        const struct options *options, struct error *error)
{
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
    settings->stages[0] = (struct stage){.device = "cpu", .size = cast->counts.of[ROLE_TRAINER]};
    for (int i = 0; i < devices.count; i++) {
        struct cast_entry entry = {"--heter_workers", lists.count ? lists.items[i] : NULL,
                                   .count = -1};
        if (counts.count && !text_to_int(counts.items[i], 1, MAX_WORKERS, &entry.count))
            return option_fail(count_option, error, "a number for each stage, such as '2;1'");
        struct stage *stage = &settings->stages[i + 1];
        *stage =
            (struct stage){.device = devices.items[i], .first = cast->counts.of[ROLE_HETER_WORKER]};
        if ((stage->size = cast_add(cast, ROLE_HETER_WORKER, entry, error)) < 0)
            return false;
    }
    return true;
}

static bool add_required(struct cast *cast, enum role role, struct cast_entry entry,
                         const char *flags, struct error *error)
{
    if (text_is_blank(entry.list) && entry.count < 0)
        return fail_invalid(error, "a parameter-server job of the legacy launcher needs %s", flags);
    return cast_add(cast, role, entry, error) >= 0;
}

static bool read_cast(struct job_spec *spec, struct paddle_settings *settings,
                      const struct options *options, struct error *error)
{
    struct cast *cast = &(struct cast){.arena = spec->arena};
    struct cast_entry trainers =
        cast_entry_of(option(options, "workers"), option(options, "worker_num"), 0);
    struct cast_entry servers =
        cast_entry_of(option(options, "servers"), option(options, "server_num"), 0);
    struct cast_entry coordinators =
        cast_entry_of(option(options, "coordinators"), option(options, "coordinator_num"), 0);
    struct cast_ports ports = {.barrier = (int)option(options, "http_port")->number,
                               .customary_trainers = !text_is_blank(trainers.list)};
    const struct option_value *host = option(options, "host");
    if (!add_required(cast, ROLE_TRAINER, trainers, "--worker_num or --workers", error) ||
        !add_required(cast, ROLE_SERVER, servers, "--server_num or --servers", error) ||
        (wants_stages(options) && !read_stages(cast, spec, settings, options, error)) ||
        cast_add(cast, ROLE_COORDINATOR, coordinators, error) < 0)
        return false;
    return cast_read_nodes(cast, spec,
                           host->text ? host->text : env_get(&spec->inherited, "POD_IP"), error) &&
           nodes_read_port(spec, "FLAGS_START_PORT", &ports.first, error) &&
           cast_finish(cast, spec, ports, error);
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

static void describe_cloud_job(struct plan *plan)
{
    (void)plan;
}

static void describe_cloud_worker(struct plan *plan, struct worker_plan *worker)
{
    (void)plan;
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        worker->streams[channel].shown = true;
}

/* PaddleCloud starts a launcher for each worker, with the variables of its role already set. */
static bool read_cloud_worker(struct job_spec *spec, struct paddle_settings *settings,
                              const struct options *options, struct error *error)
{
    static const struct dialect as_it_is = {"paddle-legacy-ps", describe_cloud_job,
                                            describe_cloud_worker, NULL};
    spec->dialect = &as_it_is;
    spec->workers = 1;
    return nodes_read_list(spec, "POD_IP", env_get(&spec->inherited, "POD_IP"), error) &&
           paddle_read_shared(spec, settings, options, error) &&
           paddle_python_command(spec, options, error);
}

bool paddle_read_legacy_ps(struct job_spec *spec, struct paddle_settings *settings,
                           const struct options *options, struct error *error)
{
    static const char *const known[] = {"legacy",
                                        "run_mode",
                                        "servers",
                                        "server_num",
                                        "workers",
                                        "worker_num",
                                        "heter_workers",
                                        "heter_worker_num",
                                        "heter_devices",
                                        "coordinators",
                                        "coordinator_num",
                                        "http_port",
                                        "devices",
                                        "selected_gpus",
                                        "selected_xpus",
                                        "log_dir",
                                        "log_level",
                                        "job_id",
                                        "max_restart",
                                        "elastic_level",
                                        "elastic_timeout",
                                        "backend",
                                        "host",
                                        NULL};
    const struct option_value *backend = option(options, "backend");
    if (backend->source && !text_equal(backend->text, "auto"))
        return option_fail(backend, error, "auto in a parameter-server job");
    spec->dialect = &dialect;
    settings->with_gloo = env_get_or(&spec->inherited, "PADDLE_WITH_GLOO", "0");
    if (!paddle_refuse_others(options, known, "the legacy launcher's parameter-server jobs", error))
        return false;
    if (nodes_on_paddle_cloud(spec) && !wants_stages(options))
        return read_cloud_worker(spec, settings, options, error);
    if (!read_cast(spec, settings, options, error) ||
        !read_device_labels(spec, paddle_chosen_devices(options), &settings->selections, error) ||
        !paddle_read_shared(spec, settings, options, error))
        return false;
    settings->overwrite_logs = true;
    return ps_check_host(spec, error) && paddle_python_command(spec, options, error);
}
