/* Writes config.json, the resolved configuration that a runner's processes read with lb_config:
 * the chosen runner and phases with their defaults, and the whole file under dotted names. */
#pragma once

#include "submit/file_set.h"
#include "submit/paddlerec/config.h"

/* The paths of code and data that are in `file_set` become those that they have on the nodes. */
const char *rec_config_json(const struct rec_runner *runner, const struct file_set *file_set,
                            bool splits_data);

/* For a dry run: the flattened values as PaddleRec's table, without those of other runners. */
void rec_config_print(const struct rec_runner *runner, const struct file_set *file_set);
