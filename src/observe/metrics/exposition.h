#pragma once

#include "base/buffer.h"

#include <jansson.h>

/* Adds a node's metrics in Prometheus's text format, from its QUERY_STATUS answer and its history.
 * Either may be NULL. A value that is not known has no sample. */
void metrics_write(struct buffer *text, const json_t *status, const json_t *history);
