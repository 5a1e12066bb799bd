/* Random names, numbers and tokens. */
#pragma once

#include "base/alloc.h"

unsigned random_below(unsigned limit);
const char *random_letters(struct arena *arena, size_t count);
/* This one is fit for a secret. */
const char *random_token(struct arena *arena);
const char *random_uuid(struct arena *arena);
