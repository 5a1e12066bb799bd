/* One try at connecting to a shard. It blocks, for a few seconds at most. */
#pragma once

#include "base/address.h"
#include "base/error.h"
#include "ps/wire/link.h"

/* On failure the error's status is STATUS_USAGE if trying again cannot help. */
bool greet_shard(struct link *link, struct endpoint server, const struct token *token,
                 struct wire_hello hello, struct wire_welcome *welcome, struct error *error);
