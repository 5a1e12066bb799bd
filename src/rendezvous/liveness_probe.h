/* Finds out that a lost node is dead, so that the job need not wait for its lease to end.
 *
 * A launcher listens on its liveness port for as long as it lives, and its workers do not outlive
 * it. So if its connection has closed and that port then refuses one, nothing of it is running. */
#pragma once

#include "base/loop.h"
#include "rendezvous/coordinator/coordinator.h"

struct liveness_prober;

/* `on_dead` may free the prober. */
struct liveness_prober *liveness_prober_new(uv_loop_t *loop,
                                            void (*on_dead)(void *context, int64_t identity),
                                            void *context);
void liveness_prober_free(struct liveness_prober *prober);

/* Tries the port with exponential back-off, and at least once. */
void liveness_probe(struct liveness_prober *prober, const struct liveness_address *launcher,
                    millis until);
