#pragma once

#include "job/plan.h"

/* Writes the pod log, envlog.<i> and backup_env.<rank>.json, as Paddle's current launcher does.
 * An endpoint list that is too long for a variable then moves into the backup files. */
void paddle_write_records(struct plan *plan);

/* Moves variables that no program could be started with into a backup file, where Paddle looks. */
void paddle_spill_long_variables(struct plan *plan);
