/* The pieces from which Paddle's generations and modes describe their workers. */
#pragma once

#include "job/plan.h"

/* The trainers' number and endpoints. */
void paddle_describe_job(struct plan *plan);

/* A collective worker's rank, endpoint, device and log. */
void paddle_describe_worker(struct plan *plan, struct worker_plan *worker);

/* Those two, and what the current and legacy launchers add to them. */
void paddle_describe_modern_job(struct plan *plan);
void paddle_describe_modern_worker(struct plan *plan, struct worker_plan *worker);

/* What the current launcher gives in every mode. */
void paddle_describe_pod(struct plan *plan);
void paddle_name_backup(struct plan *plan, struct worker_plan *worker);

void paddle_describe_torch_worker(struct plan *plan, struct worker_plan *worker);
void paddle_limit_threads(struct plan *plan);

/* Sends both of the worker's outputs to the log `stem`.`number`. */
void paddle_log_to(struct plan *plan, struct worker_plan *worker, const char *stem, int number);

/* A path in the log directory. */
const char *paddle_log_path(struct plan *plan, const char *format, ...) PRINTF_LIKE(2);
const char *paddle_gloo_dir(struct plan *plan);
const char *paddle_store_endpoint(struct plan *plan);
