/* Writes a save's models as files that need no Longboat, with one tensor in memory at a time.
 * docs/reference/formats.md says which files. */
#pragma once

#include "ps/checkpoint/manifest.h"

/* `names` gets those of the files in `dir`, without ".safetensors" and ".pt". */
bool state_export(const struct manifest *manifest, struct arena *arena, const char *dir,
                  struct strlist *names, struct error *error);
