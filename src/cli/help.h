/* --help and the manual page, which are made from the option tables. */
#pragma once

#include "cli/commands.h"

#include <stdio.h>

void help_print_overview(FILE *file);
void help_print_command(struct arena *arena, const struct cli_command *command);
