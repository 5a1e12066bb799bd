/* The command that a runner's processes run, and the paddle-rec package for the default one. */
#pragma once

#include "job/spec.h"
#include "submit/paddlerec/config.h"

#define PACKAGE_ADVICE "install paddle-rec for the job's Python, or name that with PYTHON_EXEC"

struct rec_command {
    struct strlist words;       /* the operands of `longboat run --compat paddlerec` */
    const struct value *source; /* the key that gave them, or NULL for PaddleRec's own trainer */
    bool needs_paddlerec;
};

/* The runner's `command`, else `start_cmd`, else PaddleRec's trainer for the file `config_path`. */
bool rec_command_choose(const struct rec_runner *runner, const struct value *start_cmd,
                        const char *config_path, struct rec_command *command, struct error *error);

/* The index among the words of the user's script, or -1. */
int rec_command_script_index(const struct strlist *words);

/* Fills `spec->command` as this machine's launcher would from `options` and `words`. The spec needs
 * its arena, its inherited variables and `dry_run`, in which a missing program is a warning. */
bool rec_command_resolve(struct job_spec *spec, const struct strlist *options,
                         const struct strlist *words, struct error *error);

/* The package's directory: PACKAGE_BASE, or else where the launcher's Python finds it; or NULL.
 * `python` may be NULL, and `options` are the launcher's. */
const char *rec_package_base(struct arena *arena, const char *python,
                             const struct strlist *options);
