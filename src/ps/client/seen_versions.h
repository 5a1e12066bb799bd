/* Detects that a server has restarted without changes that it had acknowledged.
 *
 * Each response has the number of changes that the server has made in this run of its process. Each
 * save records that number, and the next run sends it in its welcome. A worker that has seen a
 * higher one has lost updates. */
#pragma once

#include "base/error.h"
#include "ps/wire/handshake.h"

#include <stddef.h>

/* The latest that a worker has seen of each server, over all its clients. Any thread may use it. */
struct seen_versions;

struct seen_versions *seen_versions_new(int servers);
/* Takes NULL too. */
void seen_versions_free(struct seen_versions *seen);

void seen_versions_note(struct seen_versions *seen, size_t server, struct table_version version);
bool seen_versions_has(struct seen_versions *seen, size_t server);

/* Whether the server lacks the latest version or `own`, which may be zeroed. It is true only once
 * for each run that was lost, so that a script can load a checkpoint and go on. */
bool seen_versions_find_loss(struct seen_versions *seen, size_t server, struct table_version own,
                             const struct wire_welcome *welcome);
