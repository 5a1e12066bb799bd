/* A server's side of the two-phase commit of an admin request.
 *
 * In phase 1 it prepares and changes no table: it writes its files for a save, or reads a load into
 * spare tables. In phase 2 it applies the change. If the connection closes in between, it aborts.
 * Each shard's work runs on a thread of its own, while the I/O threads continue to serve. */
#pragma once

#include "ps/server/io_thread.h"
#include "ps/server/path_policy.h"
#include "ps/wire/control_conn.h"

/* What it points to must outlive it. */
struct admin_participant {
    const struct ps_server_setup *setup;
    const struct path_policy *paths;
    struct save_tracker *tracker;
    struct shard *shards;
    struct io_thread *const *io_threads;
    const atomic_bool *is_stopping; /* cancels the work */
};

/* A participant's vote to commit. */
struct prepare_reply {
    struct saved_part *parts; /* that it has written for a save */
    int part_count;
    struct saved_file *handovers; /* one or none */
    int handover_count;
    uint64_t close_id; /* as in its `struct save_tracker` */
    bool has_updates;  /* its tables differ from what the job plan would rebuild */
};

bool prepare_reply_from_json(json_t *json, struct prepare_reply *reply, struct arena *arena,
                             struct error *error);

/* Runs both phases with the coordinator at the other end of `conn`. */
void admin_participate(const struct admin_participant *participant,
                       const struct admin_request *request, struct control_conn *conn);

/* Replays one step of a restore plan on this server alone. `manifest` is that of a load or a merge,
 * and otherwise NULL. */
bool admin_replay(const struct admin_participant *participant, const struct restore_step *step,
                  const struct manifest *manifest, struct error *error);
