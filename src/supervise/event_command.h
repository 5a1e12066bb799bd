/* Runs the command of --on-event for one event after another, beside the job. Its processes are no
 * part of the workers' tree, so an attempt neither waits for them nor kills them. */
#pragma once

#include "supervise/supervisor_state.h"

struct event_command;

/* NULL without --on-event, which all other functions take too. */
struct event_command *event_command_new(const struct supervisor_state *supervisor);
void event_command_free(struct event_command *command);

/* Takes over `event`. If too many wait already, the oldest is dropped. */
void event_command_add(struct event_command *command, json_t *event);

/* For whoever has reaped a child that it does not know. */
void event_command_note_exit(struct event_command *command, pid_t pid, int wait_status);

/* The events before the last get one time-out in all, so this takes two at most. Returns false, and
 * does not call back, if there is nothing to wait for. */
bool event_command_finish(struct event_command *command, loop_callback *on_finished, void *context);
/* Kills the command, and drops the events that wait. */
void event_command_cancel(struct event_command *command);
