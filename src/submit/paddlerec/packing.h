/* Which of a runner's files travel with it, and under which names they arrive. */
#pragma once

#include "submit/paddlerec/program.h"
#include "submit/submission.h"

/* Whether the nodes get copies of files, rather than seeing this directory or one of their own. */
bool packing_is_needed(const struct submission *submission);

/* Has the config, the models and the scripts travel, and makes the program's words fit. */
void packing_add_code(struct submission *submission, const struct runner *runner,
                      struct program *program);

/* Call it once the submission is settled. */
void packing_warn_of_data_left(const struct submission *submission, const struct runner *runner);

/* The config's path for the job's processes. */
const char *packing_config_path(const struct submission *submission, const struct config *config);

/* Whether a key's value is the path of a file that is loaded as code. */
bool packing_key_is_code(const char *key);

/* Where the file or directory `path` is for the job's processes: elsewhere only if it travels, and
 * arrives under another name. */
const char *packing_path_on_node(struct arena *arena, const struct file_set *file_set,
                                 const char *path);
