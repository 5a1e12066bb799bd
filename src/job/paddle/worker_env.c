#include "job/paddle/worker_env.h"

#include "job/paddle/common.h"
#include "job/torch_variables.h"

const char *paddle_log_path(struct plan *plan, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *name = arena_vprintf(&plan->arena, format, arguments);
    va_end(arguments);
    return arena_printf(&plan->arena, "%s/%s", plan->dirs->logs, name);
}

const char *paddle_gloo_dir(struct plan *plan)
{
    return arena_printf(&plan->arena, "%s/gloo.%d", plan->spec->temp_dir, plan->generation->number);
}

const char *paddle_store_endpoint(struct plan *plan)
{
    return endpoint_format(&plan->arena, plan->generation->store_host,
                           plan->generation->store_port);
}

void paddle_set_log(struct plan *plan, struct worker_plan *worker, const char *stem, int number)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    worker->merged = true;
    worker->streams[CHANNEL_STDOUT] = (struct stream_plan){
        .path = paddle_log_path(plan, "%s.%d", stem, number),
        .truncate = settings->overwrite_logs && plan->is_first,
    };
}

/* Paddle's launcher imports Paddle, which sets this, and so its workers have always had it. */
void paddle_limit_threads(struct plan *plan)
{
    if (!env_get(&plan->spec->inherited, "OMP_NUM_THREADS"))
        env_set(&plan->variables, "OMP_NUM_THREADS", "1");
}

void paddle_set_pod_env(struct plan *plan)
{
    env_set(&plan->variables, "PADDLE_LOG_DIR", plan->dirs->logs);
    env_set(&plan->variables, "POD_NAME", plan->spec->pod);
}

void paddle_set_backup_path(struct plan *plan, struct worker_plan *worker)
{
    env_set(&worker->variables, "PADDLE_BACKUP_ENV_PATH",
            paddle_log_path(plan, "backup_env.%d.json", worker->rank));
}

void paddle_set_torch_env(struct plan *plan, struct worker_plan *worker)
{
    worker->error_file = arena_printf(&plan->arena, "%s/error.%d.%d.json", plan->dirs->own,
                                      plan->generation->number, worker->rank);
    torch_set_worker_env(worker);
}

void paddle_set_trainer_list(struct plan *plan)
{
    struct strlist trainers =
        strlist_slice(&plan->generation->endpoints, 0, generation_world_size(plan->generation));
    env_set_int(&plan->variables, "PADDLE_TRAINERS_NUM", trainers.count);
    env_set(&plan->variables, "PADDLE_TRAINER_ENDPOINTS",
            strlist_join(&plan->arena, &trainers, ","));
}

void paddle_plan_basic_worker(struct plan *plan, struct worker_plan *worker)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    struct env *env = &worker->variables;
    env_set_int(env, "PADDLE_TRAINER_ID", worker->rank);
    env_set(env, "PADDLE_CURRENT_ENDPOINT", plan->generation->endpoints.items[worker->rank]);
    if (settings->device_values.count > 0)
        env_set(env, settings->device_variable, settings->device_values.items[worker->local_rank]);
    paddle_set_log(plan, worker, "workerlog", worker->local_rank);
}

void paddle_plan_collective_job(struct plan *plan)
{
    const struct paddle_settings *settings = plan->spec->dialect_data;
    paddle_set_trainer_list(plan);
    paddle_limit_threads(plan);
    torch_set_job_env(plan, &plan->variables, "default");
    if (settings->backend)
        env_set(&plan->variables, "PADDLE_DISTRI_BACKEND", settings->backend);
}

void paddle_plan_collective_worker(struct plan *plan, struct worker_plan *worker)
{
    paddle_plan_basic_worker(plan, worker);
    paddle_set_torch_env(plan, worker);
    env_set_int(&worker->variables, "PADDLE_RANK_IN_NODE", worker->local_rank);
    worker->streams[CHANNEL_STDOUT].shown = worker->local_rank == 0;
}
