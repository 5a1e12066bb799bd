/* This node's standbys: when to prepare them, and when to let them go. Every function but the first
 * and standbys_start_worker() takes NULL too. */
#pragma once

#include "supervise/birth.h"

struct standbys;

/* NULL if none are wanted, or if none can be kept, which it says. */
struct standbys *standbys_open(const struct supervisor_state *context);
/* Kills them, for good. */
void standbys_dismiss(struct standbys *standbys);
/* The same, and waits until they are gone. */
void standbys_close(struct standbys *standbys);

struct standbys_listener {
    /* The modules that the first worker has loaded, separated by commas, whenever there are more.
     */
    void (*share)(void *context, const char *modules);
    void (*on_ready)(void *context); /* when all have become so, and now and then after that */
    void *context;
};

void standbys_report_to(struct standbys *standbys, struct standbys_listener listener);
bool standbys_are_ready(const struct standbys *standbys);
/* A list of modules from another node. On a spare, it is what standbys are prepared from. */
void standbys_take_hints(struct standbys *standbys, const char *modules);

/* The plan of the attempt that is about to start. NULL prepares no more standbys for now. */
void standbys_follow(struct standbys *standbys, const struct plan *plan);
void standbys_suspend(struct standbys *standbys, bool is_suspended);
struct newborn standbys_start_worker(struct standbys *standbys, const struct worker_plan *worker,
                                     const struct env *env);

/* For any child that has been reaped. */
void standbys_note_exit(struct standbys *standbys, pid_t pid, int wait_status);
/* For a worker that has: whether it was a standby that never came to run the script. */
bool standbys_died_taking_over(struct standbys *standbys, int local_rank, int wait_status);

/* The bytes that they have resident; null with no standbys. */
json_t *standbys_memory(const struct standbys *standbys);
/* "ready", "preparing" or "none"; NULL with no standbys. */
const char *standbys_state(const struct standbys *standbys, int local_rank);
