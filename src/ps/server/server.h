/* A parameter server, and its threads:
 *
 *   accept thread   makes the handshakes, hands each data connection to its shard, and serves the
 *                   control connections and their barriers (barrier.h)
 *   I/O threads     one for each shard, which serve pulls and pushes (io_thread.h, shard.h)
 *   two queues      admin requests, by two-phase commit (admin_coordinator.h, admin_participant.h)
 *   stats thread    reports the server's size and traffic to its launcher once a second; on server
 *                   0 it also polls the launcher, to learn which workers have exited */
#pragma once

#include "ps/server/save_tracker.h"

struct ps_server;

/* Makes the tables, and restores the saves to resume from. It accepts no connection yet. */
struct ps_server *ps_server_new(const struct ps_server_setup *setup, struct error *error);
bool ps_server_open(struct ps_server *server, struct error *error);
/* First gives the other processes up to `grace` to disconnect. Takes NULL too. */
void ps_server_stop(struct ps_server *server, millis grace);

/* In a forked child, closes its copies of the directory locks. Takes NULL too. */
void ps_server_close_after_fork(struct ps_server *server);

struct save_tracker *ps_server_tracker(struct ps_server *server);

/* ---- The last save ----
 *
 * A server closes its tables before its last save, so that the save has all that it has
 * acknowledged. Workers retransmit the rest to its successor. */

/* After a signal, waits for the job's workers to end, for most of their grace time at most. */
void ps_server_await_workers(struct ps_server *server, const atomic_bool *is_cancelled);

/* For a script that continues after a signal. */
void ps_server_reopen_tables(struct ps_server *server);

/* Closes the tables, and has all servers save to their checkpoint directory. It waits for none that
 * cannot be reached. With `is_unfinished`, a worker may have been cut short. */
bool ps_server_save_last(struct ps_server *server, bool is_unfinished, struct error *error);
