/* --dry-run: plans the first attempt as a real launch would, and prints it. */
#pragma once

#include "job/spec.h"

/* Prints what each worker would be given, as shell commands, and returns an exit status. */
int dry_run(const struct job_spec *spec);
