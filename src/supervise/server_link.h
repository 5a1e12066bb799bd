/* The launcher's side of what Longboat's parameter servers and their workers tell and ask it, and
 * what other nodes need to know of that. docs/ps-protocol.md has the messages. */
#pragma once

#include "base/buffer.h"
#include "rendezvous/message.h"

#include <jansson.h>

struct runner;

struct server_link {
    struct buffer finished; /* the trainers of this generation that have exited with 0, as ranges */
    millis saving_told_at;  /* to the other nodes; 0 unless a save is under way on this one */
    char *resume_file;      /* that is to go if the job succeeds, or NULL */
};

/* For the start of an attempt, and for the end. */
void server_link_clear(struct server_link *link);

/* Takes the "tables" member of a request on the control socket, and returns the reply. */
json_t *server_link_answer(struct runner *runner, const json_t *request);
void server_link_take_news(struct runner *runner, const struct message *news);
/* Call it when workers have exited. */
void server_link_note_exits(struct runner *runner);

/* For an attempt whose workers are gone. Adds how the servers' last save has gone. */
void server_link_testify(const struct runner *runner, struct arena *arena,
                         struct node_report *node_report);
/* The job has succeeded, so the next one goes on from its last save. False as from
 * file_queue_close(). */
bool server_link_confirm_success(struct runner *runner);
