/* The training state in a launcher: the workers' connections, a store for each checkpoint directory
 * that they name, and what a stop and the job's end mean for those. Until a script makes a State,
 * it has no thread, socket or timer. */
#pragma once

#include "observe/node_status.h"
#include "rendezvous/node.h"
#include "supervise/supervisor_state.h"

struct state_service;

struct state_service *state_service_new(const struct supervisor_state *supervisor,
                                        struct node *node);
/* False if a save is stuck on its disk, so that the process must end without waiting for it. */
bool state_service_free(struct state_service *service);

void state_service_begin_attempt(struct state_service *service);
/* `script_failed`: a worker has failed for a reason of its own. */
void state_service_end_attempt(struct state_service *service, bool script_failed);

/* Passes a worker that has asked on the control socket a connection of its own. */
void state_service_connect(struct state_service *service, int control);
/* For a trainer that has exited with 0. */
void state_service_note_finished(struct state_service *service, int local_rank);
/* For MESSAGE_STATE. */
void state_service_receive(struct state_service *service, const struct message *message);

/* Calls `send_signal` once the workers may be signalled. That is at once after a fault or for a
 * second signal, and otherwise when their last step is kept, within a third of the grace time.
 * Returns whether the signal is put off. */
bool state_service_stop(struct state_service *service, bool has_fault, loop_callback *send_signal,
                        void *context);

/* Saves what is newer than the directory, and calls `done`, perhaps at once. Unless this node
 * `is_needed`, the job may be going on without it. */
void state_service_finish(struct state_service *service, bool is_needed, loop_callback *done,
                          void *context);
/* The same while the job goes on, for a step that would otherwise be whole only with the memory of
 * spares. `done` may be NULL. */
void state_service_save(struct state_service *service, loop_callback *done, void *context);
/* Gives up on either. */
void state_service_interrupt(struct state_service *service);
/* Why a final save has failed, or NULL. */
const char *state_service_failure(const struct state_service *service);

/* Whether this attempt's workers have restored or committed a step. */
bool state_service_has_step(const struct state_service *service);
/* Of the directory that a script has opened last. Its `dir` is NULL if none has been. */
struct state_status state_service_status(const struct state_service *service);
