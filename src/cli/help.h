/* --help, and the pieces of it that the man page and completion share. */
#pragma once

#include "cli/commands.h"

#include <stdio.h>

#define HELP_ON_SECONDS "SECONDS may have units: 500ms, 90s, 10m, 2h, 1d or 1h30m."

void help_print_overview(FILE *file);
void help_print_command(struct arena *arena, const struct cli_command *command);

/* Such as "-r, --redirects STREAMS". */
const char *help_synopsis(struct arena *arena, const struct option_def *def);

/* What the option does, with its default and its variables. */
const char *help_explanation(struct arena *arena, const struct option_def *def);

/* A sentence that names the command's unsupported options, or NULL if it has none. */
const char *help_unsupported(struct arena *arena, const struct cli_command *command);
