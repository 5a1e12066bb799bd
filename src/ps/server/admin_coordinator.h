/* Server 0's side of the two-phase commit of a save, a load, a shrink or a clear.
 *
 * In phase 1 every server prepares, and changes no table. If one fails, closing the connections
 * aborts the request. Otherwise the coordinator makes the decision durable, by committing the
 * manifest or writing the resume file, and in phase 2 sends all servers the new resume state as the
 * order to commit. It runs one request at a time. */
#pragma once

#include "ps/server/dir_lock.h"
#include "ps/server/path_policy.h"
#include "ps/server/save_tracker.h"
#include "ps/wire/control_conn.h"

/* What it points to must outlive it. */
struct admin_coordinator {
    const struct ps_server_setup *setup;
    const struct path_policy *paths;
    struct save_tracker *tracker;
    struct dir_lock checkpoint_dir_lock;
    /* On the directory of the script's last save, if that is not the checkpoint directory. */
    struct dir_lock save_dir_lock;
    uint64_t *saved_close_ids; /* by server: the `close_id` that the latest last save has covered */
};

/* A script's request is aborted if the script closes `requester` before the decision. */
bool admin_coordinate(struct admin_coordinator *coordinator, const struct admin_request *request,
                      struct control_conn *requester, struct error *error);
