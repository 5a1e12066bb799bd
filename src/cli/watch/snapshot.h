/* How a job stands at one moment, in the shape that `longboat status --json` prints and
 * docs/watching.md describes. Whatever the nodes answered, each member has its type or is null. */
#pragma once

#include "cli/watch/jobs.h"

enum {
    SNAPSHOT_VERSION = 1
};

struct sample {
    json_t *reply; /* on QUERY_STATUS, or NULL */
    millis at;
};

/* What a list of jobs says of it. */
json_t *snapshot_brief(const struct job *job, const json_t *reply, const json_t *history);

/* All of it. The use of CPUs is that since `before`. `history` may be NULL. */
json_t *snapshot_whole(const struct job *job, struct sample before, struct sample now,
                       const json_t *history);

/* For the files that make one. */

/* Copies the members that `names` lists, each as "name:type" with a type of t for text, i for a
 * whole number, or n for any number. One that is missing, negative or of another type is null. */
void snapshot_copy(json_t *to, const json_t *from, const char *names);
json_t *snapshot_nodes(const struct job *job, const json_t *reply, const json_t *history);
json_t *snapshot_ranks(struct sample before, struct sample now, const json_t *history);
