/* The files in which Paddle's launcher records the workers' environment. Paddle reads variables
 * that are too long for exec() from the file that PADDLE_BACKUP_ENV_PATH names. */
#pragma once

#include "job/plan.h"

/* Writes the pod log, envlog.<i> and backup_env.<rank>.json, as paddle.distributed.launch does. A
 * long endpoint list is then only in the backup files. */
void paddle_write_env_files(struct plan *plan);

/* Only moves the variables that are too long for exec() into a backup file. */
void paddle_spill_long_variables(struct plan *plan);
