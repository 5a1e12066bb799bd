#include "job/paddle/rec.h"

#include "base/files.h"
#include "base/range.h"
#include "base/text.h"
#include "job/paddle/master.h"
#include "job/paddle/ps.h"
#include "job/paddle/records.h"

#include <string.h>

#define TEMP_DIR "engine_temp_path"

/* They are numbered over the whole job, as their workers are. */
static void log_to(struct plan *plan, struct worker_plan *worker)
{
    bool is_server = worker->role_rank.role == ROLE_SERVER;
    paddle_log_to(plan, worker, is_server ? "server" : "worker", worker->role_rank.index);
    worker->streams[CHANNEL_STDOUT].shown = !is_server && worker->local_index == 0;
}

static bool has_engine(const struct job_spec *spec, const char *engine)
{
    return text_equal(env_get(&spec->inherited, "train.trainer.engine"), engine);
}

/* Only the early form of a backend file has it. */
static void name_temp_dir(struct plan *plan)
{
    if (env_get(&plan->spec->inherited, "engine_backend"))
        env_set(&plan->variables, TEMP_DIR,
                arena_printf(&plan->arena, "%s/engine", plan->spec->temp_dir));
}

static void describe_local_cluster(struct plan *plan)
{
    const struct generation *generation = plan->generation;
    if (!has_engine(plan->spec, "local_cluster"))
        return;
    int first =
        generation->roles.of[ROLE_SERVER] ? role_first_rank(&generation->roles, ROLE_SERVER) : 0;
    env_set(&plan->variables, "CLUSTER_INSTANCE", "1");
    env_set(&plan->variables, "start_port", strrchr(generation->endpoints.items[first], ':') + 1);
}

static void describe_ps_job(struct plan *plan)
{
    ps_describe_job(plan);
    describe_local_cluster(plan);
    name_temp_dir(plan);
}

static void describe_ps_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    const struct strlist *devices = &settings->selections;
    ps_describe_worker(plan, worker);
    log_to(plan, worker);
    if (worker->role_rank.role == ROLE_TRAINER && devices->count > 0)
        env_set(&worker->variables, settings->device_variable,
                devices->items[worker->local_index % devices->count]);
}

static void describe_collective_job(struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    paddle_describe_modern_job(plan);
    describe_local_cluster(plan);
    name_temp_dir(plan);
    env_set(&plan->variables, "PADDLE_MASTER", paddle_store_endpoint(plan));
    env_set(&plan->variables, "TRAINING_ROLE", "TRAINER");
    if (settings->selections.count > 0 && env_get(&plan->variables, "CLUSTER_INSTANCE"))
        env_set_int(&plan->variables, "PADDLEREC_GPU_NUMS", plan->spec->workers);
}

static void describe_collective_worker(struct plan *plan, struct worker_plan *worker)
{
    paddle_describe_modern_worker(plan, worker);
    log_to(plan, worker);
    env_set(&worker->variables, "PADDLE_CURRENT_ENDPOINTS",
            plan->generation->endpoints.items[worker->rank]);
}

static void write_files(struct plan *plan)
{
    const char *dir = env_get(&plan->variables, TEMP_DIR);
    if (dir)
        dir_make(dir, 0700);
    paddle_spill_long_variables(plan);
}

static void write_ps_files(struct plan *plan)
{
    ps_warn_of_barrier(plan);
    write_files(plan);
}

static const struct dialect ps_dialect = {"paddlerec-ps", describe_ps_job, describe_ps_worker,
                                          write_ps_files};
static const struct dialect collective_dialect = {"paddlerec", describe_collective_job,
                                                  describe_collective_worker, write_files};

static bool is_alone(const struct job_spec *spec, const struct options *options)
{
    return range_parse(option(options, "nnodes")->text, ':', 1, 1, &(int){0}, &(int){0}) &&
           !master_is_given(spec, options) && text_is_blank(option(options, "ips")->text) &&
           text_is_blank(option(options, "servers")->text);
}

/* Paddle gives a lone worker all devices, and PaddleRec reads the variable as one number. */
static void select_one_device(const struct job_spec *spec, struct paddle_settings *settings,
                              const struct options *options)
{
    if (spec->workers > 1 || settings->selections.count == 0)
        return;
    const char **selection = &settings->selections.items[0];
    *selection = arena_strndup(spec->arena, *selection, strcspn(*selection, ","));
    if (!option(options, "devices")->source)
        *selection = env_get_or(&spec->inherited, settings->device_variable, *selection);
}

bool paddlerec_read(struct job_spec *spec, struct paddle_settings *settings,
                    struct options *options, struct error *error)
{
    if (!options_read_variables(options, &spec->inherited, FLAGS_WIN, error))
        return false;
    if (text_equal(option(options, "run_mode")->text, "rpc"))
        return fail_invalid(error, "--compat paddlerec runs no RPC jobs; leave it out");
    for (int i = 0; is_alone(spec, options) && i < options->count; i++)
        if (&options->values[i] == option(options, "host") && !options->values[i].source)
            options->values[i].text = "127.0.0.1";
    if (!paddle_read_current_job(spec, settings, options, error))
        return false;
    spec->dialect = paddle_wants_ps(options) ? &ps_dialect : &collective_dialect;
    spec->log_dir = option(options, "log_dir")->source ? spec->log_dir : "logs";
    settings->overwrite_logs |= !option(options, "log_overwrite")->source;
    select_one_device(spec, settings, options);
    if (!has_engine(spec, "single")) {
        env_unset(&spec->inherited, "http_proxy");
        env_unset(&spec->inherited, "https_proxy");
    }
    return paddlerec_read_command(spec, options, error);
}
