/* The two processes that run inside a Slurm allocation. Both return an exit status.
 *
 * With proctrack/linuxproc, Slurm sends each signal to every descendant of a step. srun answers
 * SIGTERM by killing its tasks, a worker would get it from Slurm and again from its launcher, and a
 * data loader would die in the middle of its worker's checkpoint. So both run as daemons, and Slurm
 * sees only their proxies (agent.h). The key `shield` turns that off for the tasks. */
#pragma once

#include "submit/slurm/job_dir.h"

/* Slurm sends it to the batch process alone, ahead of the time limit. */
#define TIME_LIMIT_SIGNAL SIGXCPU
/* The batch process sets it where Slurm signals only the tasks themselves. */
#define UNSHIELDED_VARIABLE "LONGBOAT_SLURM_UNSHIELDED"

/* What the batch script becomes: it runs `srun`, keeps the node table, and records the outcome. */
int slurm_batch_run(struct slurm_dir dir, const struct strlist *srun);
/* What srun starts on each node: the node agent, which also reports to the batch process. */
int slurm_task_run(struct slurm_dir dir, bool is_shielded);
