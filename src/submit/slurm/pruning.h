/* Removing the directories of jobs that ended long ago. */
#pragma once

/* Looks at this user's jobs in `parent`, which is a slurm.folder. */
void prune_lockers(const char *parent);
