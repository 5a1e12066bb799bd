/* Random names and numbers, for telling jobs apart. Not for keys. */
#pragma once

#include "base/alloc.h"

unsigned random_below(unsigned limit);
const char *random_letters(struct arena *arena, size_t count);
const char *random_uuid(struct arena *arena);
