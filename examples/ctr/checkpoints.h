/* Checkpoints where PaddleRec keeps them. */
#pragma once

#include "options.h"

/* The servers' root: their working directory, unless the configuration names a path outside it. */
const char *checkpoint_root(const struct options *options);

/* Both are collective. The second saves to CHECKPOINTS/EPOCH, counted from 0, if that is due. */
lb_status checkpoint_load(lb_fleet *fleet, const struct options *options, const char *path);
lb_status checkpoint_after_epoch(lb_fleet *fleet, const struct options *options,
                                 size_t epochs_done);

/* Collective. Gives the epochs that this job had saved before a restart. With none, it loads the
 * model to start from, whose own epochs do not count. */
lb_status checkpoint_resume(lb_fleet *fleet, const struct options *options, size_t *epochs_done);
/* To the path of --save, by one worker. */
lb_status checkpoint_at_end(lb_fleet *fleet, const struct options *options);

/* The checkpoints in `path`, or `path` if it is one, as lb_list_files() gives a list. */
lb_status checkpoints_find(const char *path, char ***found);
