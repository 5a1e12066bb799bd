/* Hooks that run in a worker's Python before its script (python/startup). One puts back the signal
 * handlers with which Python shows the line of a crash, which Paddle replaces. The other has
 * Hugging Face's Trainer and Lightning keep their state under --state-dir. */
#pragma once

#include "base/env.h"
#include "supervise/supervisor_state.h"

struct startup_file {
    const char *path;
    const char *text;
};

/* Made from python/startup. Ends with a zeroed entry. */
extern const struct startup_file startup_files[];
/* `name` must be one of them. */
const char *startup_text(const char *name);

/* Adds to the `env` of a worker or a standby those that it has a use for, if they can be written.
 */
void startup_add_hooks(const struct supervisor_state *supervisor, struct env *env);
