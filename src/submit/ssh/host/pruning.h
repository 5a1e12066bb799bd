/* Removing what old jobs have left in a site's directory, except for what they wrote themselves. */
#pragma once

#include "base/alloc.h"

void prune_site(struct arena *arena, const char *root);
