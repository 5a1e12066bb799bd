/* The command that workers run. One that cannot be executed is rejected here, before any starts. */
#pragma once

#include "base/options.h"
#include "base/subprocess.h"
#include "job/spec.h"

/* Set by `python -m longboat` to its own interpreter. */
#define CALLING_PYTHON "LONGBOAT_CALLING_PYTHON"

/* The interpreter of the venv or conda environment that this program is in, or NULL. */
const char *python_beside_program(struct arena *arena);

/* Both take the script and its arguments from the operands. The interpreter's `flags` end with
 * NULL, and if the last is -m the script is a module's name. */
bool command_with_python(struct job_spec *spec, const struct options *options,
                         const char *const *flags, struct error *error);
bool command_direct(struct job_spec *spec, const struct options *options, struct error *error);

/* The interpreter that scripts run under, by its name or path. */
const char *command_python(const struct job_spec *spec, const struct options *options);
/* The path that a shell would execute, or NULL. */
const char *command_find(const struct job_spec *spec, const char *name);

/* What follows #! on the first line of a file, or "". */
const char *command_shebang(struct arena *arena, const char *path);

/* Sets the error for an exec of `program` that failed with the error number `reason`. */
void command_exec_error(const char *program, int reason, struct error *error);
