/* The Python that makes an interpreter a standby, and the launcher's line to it. The program holds
 * its source, so that the user's environment needs no package.
 *
 * LONGBOAT_STANDBY gives it its role, its files and its descriptors. A byte on the line has a
 * standby take over. It answers in lines: "busy", "ready" or "unfit REASON" before that, and
 * "warm", "warm SHORTFALL" or "cold REASON" afterwards. */
#pragma once

#include "base/loop.h"
#include "supervise/birth.h"

struct shim_file {
    const char *path;
    const char *text;
};

/* Made from python/standby. Ends with a zeroed entry. */
extern const struct shim_file shim_files[];

/* Writes those of `files` that are missing into the directory `name` of the job's temporary one. */
bool shim_write(const struct job_spec *spec, const char *name, const struct shim_file *files);
/* The same for the standby's. */
bool shim_install(const struct job_spec *spec);
/* Of the file in which workers of a local rank keep their "recipe" or their "modules". */
const char *shim_path(struct arena *arena, const struct job_spec *spec, const char *name,
                      int local_rank);
/* Gives standbys the names of modules that another node has loaded, separated by commas. */
void shim_write_hints(const struct job_spec *spec, const char *modules);

enum {
    MAX_SHIM_LINE = 1024
};

/* One interpreter. A zeroed one has no process. */
struct shim {
    struct newborn process;
    int socket;
    int variables;            /* the file that a standby reads them from */
    struct io_watcher *watch; /* NULL once the line has ended */
    char heard[MAX_SHIM_LINE];
    size_t length;
    void (*hear)(void *context, const char *word, const char *rest);
    void *context;
};

enum shim_role {
    SHIM_WORKER,
    SHIM_STANDBY,
};

/* Set `hear` and `context` first. It must not move while it has a line. False leaves errno set. */
bool shim_start(struct shim *shim, const struct supervisor_state *context,
                const struct worker_plan *plan, const struct env *env, enum shim_role role);
/* Takes in all that it has said so far. */
void shim_listen(struct shim *shim);
/* Has a standby run the script. */
bool shim_take_over(struct shim *shim, const struct env *env);
/* Leaves the process, and its outputs, alone. */
void shim_hang_up(struct shim *shim);
