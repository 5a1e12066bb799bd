/* Collects the status of this node and its workers, for `longboat status` and for metrics. */
#pragma once

#include "observe/node_status.h"

/* `context` is the runner. The result points into that too, so use it at once. */
struct node_status node_status_collect(void *context, struct arena *arena);
