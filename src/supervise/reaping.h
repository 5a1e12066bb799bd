#pragma once

#include "supervise/attempt.h"
#include "supervise/dying.h"

/* Collects every child that has exited, and says what failures were among them. With `revives`, a
 * server that can start again alone does so, and is no trouble. */
enum failure_kind reap_children(struct attempt *attempt, bool revives);

/* The same for the workers that are dying. They are collected later, in silence. */
enum failure_kind reap_dying(struct attempt *attempt, const struct dying_watch *watch);

/* Warns of each worker that a signal has stopped since the last call. */
void reap_stops(struct attempt *attempt);
