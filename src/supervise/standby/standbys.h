/* Warm standbys: interpreters that import what the running workers have imported, and then wait to
 * take their places at a restart. This file starts them, drops them, and has them take over.
 *
 * Every function but standbys_open() and standbys_start_worker() takes NULL too. */
#pragma once

#include "supervise/spawn.h"

struct standbys;

/* NULL if none are wanted, or if none can be kept, which it logs. */
struct standbys *standbys_open(const struct supervisor_state *supervisor);
/* Kills them, and starts no more. */
void standbys_disable(struct standbys *standbys);
/* The same, and waits until they and their children are gone. */
void standbys_close(struct standbys *standbys);

/* The modules that another node has loaded, separated by commas. A spare node preloads them. */
void standbys_set_hints(struct standbys *standbys, const char *modules);

/* The plan of the attempt that is about to start. With NULL, no more standbys start for now. */
void standbys_set_plan(struct standbys *standbys, const struct plan *plan);
void standbys_suspend(struct standbys *standbys, bool is_suspended);
/* Warm if it can be. Otherwise it logs why. */
struct worker_process standbys_start_worker(struct standbys *standbys,
                                            const struct worker_plan *worker,
                                            const struct env *env);

/* For any child that has been reaped. */
void standbys_note_exit(struct standbys *standbys, pid_t pid, int wait_status);
/* For a worker that has. Returns whether it was a standby that never came to run the script. */
bool standbys_note_worker_exit(struct standbys *standbys, int local_rank, int wait_status);

/* The bytes that they have resident. */
long long standbys_memory_bytes(const struct standbys *standbys);
/* "ready", "preparing" or "none"; NULL with no standbys. */
const char *standbys_state(const struct standbys *standbys, int local_rank);
