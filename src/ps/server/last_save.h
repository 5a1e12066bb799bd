/* A server's last save. It closes its tables first, so that all it has acknowledged is in the save,
 * and workers send the rest to the next server in its place. */
#pragma once

#include "ps/server/server.h"

/* The process has been told to end. The job then does not count as finished. */
void ps_server_note_signal(struct ps_server *server);
/* Whether it has, and the tables have changed since their last save. */
bool ps_server_has_changed_since_signal(struct ps_server *server);

/* After that, waits for a job's workers to end, for most of their grace time at most. */
void ps_server_await_workers(struct ps_server *server, const atomic_bool *is_called_off);

void ps_server_close_tables(struct ps_server *server);
/* For a script that lives on after a signal. */
void ps_server_reopen_tables(struct ps_server *server);

/* Closes the tables, and has all servers save to their checkpoint directory. It waits for none that
 * cannot be reached. With `is_unfinished`, a worker may have been cut short. */
bool ps_server_save_last(struct ps_server *server, bool is_unfinished, struct error *error);

/* The file that is to be removed if the job turns out to have finished well, or NULL. */
const char *ps_server_unconfirmed_file(struct ps_server *server);
