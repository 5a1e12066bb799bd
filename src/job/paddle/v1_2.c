#include "job/paddle/v1_2.h"

#include "base/address.h"
#include "base/text.h"
#include "job/command.h"
#include "job/paddle/nodes.h"
#include "job/paddle/worker_env.h"

#include <string.h>

enum {
    DEFAULT_GPUS = 8,
    FIRST_PORT = 6170,
};

static void plan_job(struct plan *plan)
{
    static const char *const defaults[][2] = {
        {"NCCL_DEBUG", "INFO"},
        {"NCCL_SOCKET_IFNAME", "eth0"},
        {"NCCL_IB_GID_INDEX", "3"},
        {"NCCL_IB_RETRY_CNT", "0"},
        {"GLOG_v", "0"},
    };
    paddle_set_trainer_list(plan);
    for (size_t i = 0; i < COUNT_OF(defaults); i++)
        if (!env_get(&plan->spec->inherited, defaults[i][0]))
            env_set(&plan->variables, defaults[i][0], defaults[i][1]);
    /* So that scripts find the restart count under the same name in every dialect. */
    if (plan->spec->restarts.max_restarts > 0)
        env_set_int(&plan->variables, "TORCHELASTIC_RESTART_COUNT", plan->generation->restarts);
}

static void plan_worker(struct plan *plan, struct worker_plan *worker)
{
    paddle_plan_basic_worker(plan, worker);
    const char *port = strrchr(plan->generation->endpoints.items[worker->rank], ':');
    env_set(&worker->variables, "PADDLE_CURRENT_ENDPOINT",
            arena_printf(&plan->arena, "%s%s", plan->spec->paddle->own_address, port));
}

static const struct dialect dialect = {
    .name = "paddle-1.2",
    .plan_job = plan_job,
    .plan_worker = plan_worker,
    .write_files = paddle_spill_long_variables,
};

/* Workers get physical ids, since they do not inherit CUDA_VISIBLE_DEVICES. */
static bool read_gpus(struct job_spec *spec, const struct option_value *count, struct error *error)
{
    spec->workers = DEFAULT_GPUS;
    if (count->source && !text_to_int(count->text, 1, MAX_WORKERS, &spec->workers))
        return option_fail(count, error, "a number of GPUs with --compat 1.2");
    const char *visible = env_get_or(&spec->inherited, "CUDA_VISIBLE_DEVICES", NULL);
    struct strlist labels = devices_parse_list(spec->arena, visible);
    if (visible && labels.count < spec->workers)
        return fail_invalid(error, "--gpus is %d, but CUDA_VISIBLE_DEVICES='%s' lists only %d",
                            spec->workers, visible, labels.count);
    spec->paddle->device_variable = "FLAGS_selected_gpus";
    for (int i = 0; i < spec->workers; i++)
        strlist_add(spec->arena, &spec->paddle->device_values,
                    visible ? labels.items[i] : arena_printf(spec->arena, "%d", i));
    return true;
}

static bool read_nodes(struct job_spec *spec, struct error *error)
{
    struct paddle_settings *settings = spec->paddle;
    settings->own_address = env_get_or(&spec->inherited, "POD_IP", "127.0.0.1");
    if (!host_is_valid(settings->own_address))
        return fail_invalid(error, "POD_IP: '%s' is not a host name or an IPv4 address",
                            settings->own_address);
    const char *nodes = env_get_or(&spec->inherited, "PADDLE_TRAINERS", settings->own_address);
    if (!nodes_read_list(spec, "PADDLE_TRAINERS", nodes, error) || !nodes_read_rank(spec, error))
        return false;
    return nodes_assign_ports(spec, FIRST_PORT, false, error);
}

/* This launcher passes on only a few of its own variables. */
static void keep_inherited_subset(struct env *env)
{
    static const char *const prefixes[] = {
        "PATH=", "PYTHONPATH=", "LD_LIBRARY_PATH=", "LD_PRELOAD=", "FLAGS_", "NCCL_",
        "GLOG_", NULL};
    struct strlist kept = {0};
    for (int i = 0; i < env->entries.count; i++) {
        const char *entry = env->entries.items[i];
        /* Dropping an empty list would bring back the GPUs that the user has hidden. */
        if (text_starts_any(entry, prefixes) || text_equal(entry, "CUDA_VISIBLE_DEVICES="))
            strlist_add(env->arena, &kept, entry);
    }
    env->entries = kept;
}

bool paddle_read_1_2(struct job_spec *spec, const struct options *options, struct error *error)
{
    spec->dialect = &dialect;
    if (!paddle_reject_other_options(options, "gpus log_dir log_level max_restart",
                                     "Paddle 1.2's launcher, which has --gpus and --log_dir",
                                     error) ||
        !read_gpus(spec, option(options, "gpus"), error) || !read_nodes(spec, error) ||
        !paddle_read_common(spec, options, error) ||
        !command_with_python(spec, options, ARGV("-u"), error))
        return false;
    if (!option(options, "log_dir")->source)
        spec->log_dir = "mylog";
    spec->paddle->overwrite_logs = true;
    keep_inherited_subset(&spec->inherited);
    return true;
}
