/* Hiding the secrets in text that may be for a shell. */
#pragma once

#include "base/alloc.h"

/* A secret is an assignment or an option that is named like one, or a URL with a password. Each is
 * masked to the end of its line, since it may have quoted blanks. */
const char *commands_redacted(struct arena *arena, const char *text);
