/* Paddle's <job>.gpu.log: which GPUs the job has, and a sample of their use every few seconds. */
#pragma once

#include "job/spec.h"
#include "observe/file_queue.h"

/* Returns NULL if the spec asks for no such log. */
struct gpu_log *gpu_log_start(const struct job_spec *spec, const char *dir, uv_loop_t *loop,
                              struct file_queue *queue);
void gpu_log_stop(struct gpu_log *log);
