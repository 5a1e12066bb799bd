/* Restores a server's tables when it starts, by replaying a plan of the resume state.
 *
 * The state comes from the launchers within a job, and from the disk: resume.json in the checkpoint
 * directory, or that directory's last save if there is no such file. Every server sees the same
 * two, and so makes the same choice. */
#pragma once

#include "ps/server/admin_coordinator.h"
#include "ps/server/admin_participant.h"

/* It also takes the coordinator's directory locks. `records` gets, for each shard, the
 * de-duplication windows from this server's predecessor. */
bool restore_at_startup(const struct admin_participant *participant,
                        struct admin_coordinator *coordinator, struct buffer *records,
                        struct arena *arena, struct error *error);
