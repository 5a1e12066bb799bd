#include "job/torch_variables.h"

void torch_set_job_env(const struct plan *plan, struct env *env, const char *role)
{
    const struct job_spec *spec = plan->spec;
    const struct generation *generation = plan->generation;
    env_set(env, "MASTER_ADDR", generation->store_host);
    env_set_int(env, "MASTER_PORT", generation->store_port);
    env_set_int(env, "WORLD_SIZE", generation_world_size(generation));
    env_set_int(env, "LOCAL_WORLD_SIZE", spec_trainers(spec));
    env_set_int(env, "GROUP_RANK", generation->trainer_node_rank);
    env_set_int(env, "GROUP_WORLD_SIZE", generation->trainer_nodes);
    env_set(env, "ROLE_NAME", role);
    env_set_int(env, "ROLE_WORLD_SIZE", generation_world_size(generation));
    env_set(env, "TORCHELASTIC_RUN_ID", spec->job_id);
    env_set_int(env, "TORCHELASTIC_RESTART_COUNT", generation->restarts);
    env_set_int(env, "TORCHELASTIC_MAX_RESTARTS", generation->max_restarts);
    env_set(env, "TORCHELASTIC_USE_AGENT_STORE",
            spec->ports.launcher_hosts_store ? "True" : "False");
    if (!env_get(&spec->inherited, "TORCH_NCCL_ASYNC_ERROR_HANDLING"))
        env_set(env, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "1");
}

void torch_set_worker_env(struct worker_plan *worker)
{
    struct env *env = &worker->variables;
    env_set_int(env, "RANK", worker->rank);
    env_set_int(env, "ROLE_RANK", worker->rank);
    env_set_int(env, "LOCAL_RANK", worker->local_rank);
    env_set(env, "TORCHELASTIC_ERROR_FILE", worker->error_file ? worker->error_file : "");
}
