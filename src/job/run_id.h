/* The run id, which workers get as LONGBOAT_RUN_ID. It stands for one course of training, so it
 * lasts across restarts, and from one launch to the next for as long as --state-dir does.
 *
 * The coordinator adopts the first id that a node proposes, or else makes one. */
#pragma once

#include "job/spec.h"

/* The id of an earlier launch that this one goes on from, or 0. It may block. */
int64_t run_id_propose(const struct job_spec *spec);

/* Keeps it in --state-dir. It may block, and a failure is left for the saves there to report. */
void run_id_store(const char *dir, int64_t id);

const char *run_id_format(struct arena *arena, int64_t id);
