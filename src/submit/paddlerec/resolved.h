/* config.json: the configuration as a runner's processes read it. docs/configuration.md has its
 * form.
 */
#pragma once

#include "submit/file_set.h"
#include "submit/paddlerec/runner.h"

/* The paths of code and data that are in `file_set` become those under which they arrive. */
const char *resolved_text(const struct runner *runner, const struct file_set *file_set,
                          bool splits_data);

/* For a dry run: the flattened values as PaddleRec's table, without the other runners'. */
void resolved_print(const struct runner *runner, const struct file_set *file_set);
