/* The shim is the Python code (python/standby) that turns an interpreter into a standby. The
 * program embeds its source, so that the user's environment needs no package. This file installs
 * it, starts interpreters with it, and is the launcher's end of the socket to each.
 *
 * LONGBOAT_STANDBY gives the shim its role, its files and its descriptors. One byte on the socket
 * tells a standby to take over. The shim sends one line for each enum shim_message. */
#pragma once

#include "base/line_splitter.h"
#include "base/loop.h"
#include "supervise/spawn.h"

struct shim_file {
    const char *path;
    const char *text;
};

/* Made from python/standby. Ends with a zeroed entry. */
extern const struct shim_file shim_files[];

/* Writes those of `files` that are missing into the directory `name` of the job's temporary one. */
bool shim_write(const struct job_spec *spec, const char *name, const struct shim_file *files);
/* The same for the standby's shim. */
bool shim_install(const struct job_spec *spec);

/* The files in which the workers of a local rank record what they import: the log that a standby
 * replays, and the plain list of modules that can be sent to another node. */
#define SHIM_IMPORT_LOG "imports"
#define SHIM_MODULE_LIST "modules"
const char *shim_path(struct arena *arena, const struct job_spec *spec, const char *name,
                      int local_rank);
/* Gives standbys the names of modules that another node has loaded, separated by commas. */
void shim_write_hints(const struct job_spec *spec, const char *modules);

enum {
    MAX_SHIM_LINE_LENGTH = 1024
};

enum shim_message {
    SHIM_UNKNOWN, /* the script can write to the socket too */
    /* From a standby. */
    SHIM_BUSY,
    SHIM_READY,
    SHIM_UNFIT, /* with the reason why it cannot be one */
    /* After a takeover. */
    SHIM_WARM, /* with what it has not preloaded, if anything */
    SHIM_COLD, /* with the reason */
};

/* One interpreter. A zeroed one has no process. */
struct shim {
    struct worker_process process;
    int socket;
    int variables_fd;           /* the memory file that a standby reads them from */
    struct io_watcher *watcher; /* NULL once the socket is closed */
    struct line_splitter lines;
    void (*on_message)(void *context, enum shim_message message, const char *text);
    void *context;
};

enum shim_role {
    SHIM_WORKER,
    SHIM_STANDBY,
};

/* Set `on_message` and `context` first. It must not move while its socket is open. False leaves
 * errno set. */
bool shim_start(struct shim *shim, const struct supervisor_state *supervisor,
                const struct worker_plan *plan, const struct env *env, enum shim_role role);
/* Handles the messages that have arrived so far. */
void shim_receive(struct shim *shim);
/* Has a standby run the script. */
bool shim_take_over(struct shim *shim, const struct env *env);
/* Leaves the process, and its outputs, alone. */
void shim_disconnect(struct shim *shim);
