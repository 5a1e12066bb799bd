/* Removes what old jobs have left in a host's root directory, except for what they wrote
 * themselves. It does so at most once a day. */
#pragma once

#include "base/alloc.h"

void ssh_prune(struct arena *arena, const char *root);
