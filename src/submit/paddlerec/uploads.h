/* Which of a runner's files are uploaded to the nodes, and the paths that they have there. */
#pragma once

#include "submit/paddlerec/command.h"
#include "submit/submission.h"

/* Whether the nodes get copies of files, rather than seeing this directory or one of their own. */
bool rec_uploads_needed(const struct submission *submission);

/* Adds the config, the models and the scripts, and rewrites the script's path in the command. */
void rec_uploads_add_code(struct submission *submission, const struct rec_runner *runner,
                          struct rec_command *command);

/* Warns of data that is not uploaded. Call it after submission_resolve(). */
void rec_uploads_warn_of_data(const struct submission *submission, const struct rec_runner *runner);

/* The config's path on the nodes. */
const char *rec_uploads_config_path(const struct submission *submission,
                                    const struct rec_config *config);

/* The path of a file or directory on the nodes, which differs only if it is uploaded under another
 * name. */
const char *rec_uploads_path(struct arena *arena, const struct file_set *file_set,
                             const char *path);

/* Whether a key's value is the path of a file that is loaded as code. */
bool rec_key_is_code(const char *key);
