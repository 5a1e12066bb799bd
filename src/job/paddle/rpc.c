#include "job/paddle/rpc.h"

#include "job/paddle/records.h"
#include "job/paddle/variables.h"
#include "job/torch_variables.h"

static void describe_job(struct plan *plan)
{
    paddle_describe_pod(plan);
    paddle_limit_threads(plan);
    torch_describe_job(plan, &plan->variables, "default");
    env_set(&plan->variables, "PADDLE_MASTER_ENDPOINT", paddle_store_endpoint(plan));
    env_set_int(&plan->variables, "PADDLE_TRAINERS_NUM", generation_world_size(plan->generation));
}

static void describe_worker(struct plan *plan, struct worker_plan *worker)
{
    env_set_int(&worker->variables, "PADDLE_TRAINER_ID", worker->rank);
    env_set(&worker->variables, "PADDLE_WORKER_ENDPOINT",
            plan->generation->endpoints.items[worker->rank]);
    paddle_name_backup(plan, worker);
    paddle_describe_torch_worker(plan, worker);
    paddle_log_to(plan, worker, "workerlog", worker->rank);
    worker->streams[CHANNEL_STDOUT].shown = worker->local_rank == 0;
}

const struct dialect paddle_rpc_dialect = {"paddle-rpc", describe_job, describe_worker,
                                           paddle_write_records};
