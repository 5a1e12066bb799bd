/* The paddle-rec package, as it is installed on this machine. */
#pragma once

#include "base/env.h"

#include <stdbool.h>

/* Its directory: PACKAGE_BASE, or else where the launcher's Python finds it. `python` may be NULL,
 * and `options` are the launcher's. NULL if there is none. */
const char *package_base(struct arena *arena, const char *python, const struct strlist *options);

/* Whether it is such as "paddlerec.models.rank.dnn", which stands for a directory in the package.
 */
bool package_names(const char *name);
const char *package_dir(struct arena *arena, const char *base, const char *name);

#define PACKAGE_ADVICE "install paddle-rec for the job's Python, or name that with PYTHON_EXEC"
