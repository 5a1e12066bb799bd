/* The actions of `longboat checkpoint` for a save of the training state. `source` is the path that
 * the user gave. */
#pragma once

#include "ps/convert/convert.h"

bool checkpoint_state_inspect(const struct manifest *manifest, struct arena *arena,
                              const char *source, bool as_json, struct error *error);
bool checkpoint_state_verify(const struct manifest *manifest, const char *source,
                             struct error *error);
/* It ends the output. */
bool checkpoint_state_export(const struct manifest *manifest, const struct convert_output *output,
                             struct error *error);
