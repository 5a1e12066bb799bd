/* A coordinator's record when there is no etcd: a file that lists its lease holders, so that the
 * next coordinator on this machine's port can fence them. It is in the state directory, which
 * outlasts a reboot but may be on a file server that hangs, so a work queue does all I/O. */
#pragma once

#include "base/loop.h"
#include "rendezvous/coordinator/coordinator.h"

#include <jansson.h>

struct fencing_record;

/* For the process that has the port. NULL, with a warning, if there is no thread to be had. */
struct fencing_record *fencing_record_open(uv_loop_t *loop, const char *host, int port);
/* Waits a moment for what is left to write. Takes NULL too. */
void fencing_record_close(struct fencing_record *file);

/* For a new coordinator. `on_read` gets what the file holds, or NULL if there is none; it is not
 * called for one that cannot be read. No function here calls back before it has returned. */
void fencing_record_attach(struct fencing_record *file,
                           void (*on_read)(void *context, const struct lease_holders *holders),
                           loop_callback *on_written, void *context);
/* Calls `on_written`, even if the write fails or hangs: training matters more. */
void fencing_record_write(struct fencing_record *file, const struct lease_holders *holders);
/* If `is_idle`, no holder runs workers, and the file says so, or goes if the job is over. */
void fencing_record_detach(struct fencing_record *file, bool is_idle, bool is_over);

bool fencing_record_parse(struct arena *arena, json_t *record, struct lease_holders *holders);
