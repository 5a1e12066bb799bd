/* The node's side of a submission. */
#pragma once

#include "submit/node_job.h"

/* Becomes the launcher of the job whose papers are in `dir`, in the same process and with
 * otherwise the same environment. It returns only if it fails. */
void node_become_launcher(struct arena *arena, const char *dir, struct node_assignment seat,
                          struct error *error);

/* The path of the running program. */
const char *own_program_path(struct arena *arena);
/* `path`, which may be NULL, with this node's home in the place of a leading "~". */
const char *node_with_home(struct arena *arena, const char *path);
