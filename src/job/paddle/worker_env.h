/* The building blocks of a Paddle worker's environment and log, shared by Paddle's dialects. */
#pragma once

#include "job/plan.h"

/* PADDLE_TRAINERS_NUM and PADDLE_TRAINER_ENDPOINTS. */
void paddle_set_trainer_list(struct plan *plan);

/* A collective worker's rank, endpoint, device and log. */
void paddle_plan_basic_worker(struct plan *plan, struct worker_plan *worker);

/* Those two, and what the launchers after Paddle 1.2 add to them. */
void paddle_plan_collective_job(struct plan *plan);
void paddle_plan_collective_worker(struct plan *plan, struct worker_plan *worker);

/* PyTorch's variables, so that its scripts run under `longboat run` too. */
void paddle_set_torch_env(struct plan *plan, struct worker_plan *worker);
void paddle_limit_threads(struct plan *plan);

/* Sends both of the worker's outputs to the log `stem`.`number`. */
void paddle_set_log(struct plan *plan, struct worker_plan *worker, const char *stem, int number);

/* A path in the log directory. */
const char *paddle_log_path(struct plan *plan, const char *format, ...) PRINTF_LIKE(2);
const char *paddle_gloo_dir(struct plan *plan);
const char *paddle_store_endpoint(struct plan *plan);

/* Writes the pod log, envlog.<i> and backup_env.<rank>.json, as paddle.distributed.launch does.
 * Paddle reads variables that are too long for exec() from the file that PADDLE_BACKUP_ENV_PATH
 * names, so a long endpoint list is then only in the backup files. */
void paddle_write_env_files(struct plan *plan);
/* Only moves the variables that are too long for exec() into a backup file. */
void paddle_spill_long_variables(struct plan *plan);
