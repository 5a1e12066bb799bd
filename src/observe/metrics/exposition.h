/* A node's metrics in Prometheus's text exposition format. */
#pragma once

#include "base/buffer.h"
#include "observe/history.h"
#include "observe/node_status.h"

/* `history` is of that node's launcher alone, and may be NULL. An unknown value has no sample. */
void metrics_write(struct buffer *text, const struct node_status *node,
                   const struct job_history *history);
