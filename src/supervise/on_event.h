/* Makes the events for --on-event, so that the job has each of them once.
 *
 * The coordinator sends its decisions to one node that has the option, and relays to that node what
 * only another has seen, such as a hang. When there is no coordinator, no node knows of the others,
 * so the first one that did not host it speaks for the job. */
#pragma once

#include "base/options.h"
#include "rendezvous/node.h"
#include "supervise/supervisor_state.h"

struct on_event {
    const struct supervisor_state *supervisor;
    struct node *node;
    bool has_coordinator; /* up to the end, at which the member lets go of it */
    bool reports_end;     /* the coordinator has said so */
    char cause[1024];     /* of the last generation's end, or empty */
};

/* For each message that the member passes on, and each change of its state. */
void on_event_receive(struct on_event *on_event, const struct message *message);
void on_event_note_member(struct on_event *on_event);

void on_event_attempt_started(struct on_event *on_event);
/* `fields` are those of the launcher's own job_ended event. */
void on_event_job_ended(struct on_event *on_event, const struct decision *decision, json_t *fields);

/* For an event that only this node has. Takes over `fields`, and `text` describes it. */
void on_event_send(const struct supervisor_state *supervisor, const char *name, json_t *fields,
                   const char *text);

/* For a process that has no supervisor: fills in what on_event_end_alone() needs, unchecked. */
void on_event_read_options(struct job_spec *spec, const struct options *options);
/* Sends job_ended, and blocks until the command has had it. */
void on_event_end_alone(const struct job_spec *spec, int status, enum outcome outcome,
                        const char *error);
/* For the guardian, in a job that has no other node to report its end. It blocks. */
void on_event_supervisor_lost(const struct job_spec *spec, const char *error);
/* For a `spec` that could not be read: error_report(), and then the job's end. It blocks. */
int on_event_refuse(struct job_spec *spec, const struct options *options,
                    const struct error *error);
