/* The log files of this launcher's workers. It gives every stream a file, bounds those that the
 * user did not ask for, and serves them all to `longboat logs`.
 *
 * A file in the user's log directory is a plain log, as the replaced launcher would write it. Any
 * other is a rotating log in the job's own directory. Those have a file queue to themselves, so
 * that nothing else waits for them. */
#pragma once

#include "job/plan.h"
#include "observe/logfile.h"

#include <jansson.h>

enum {
    LOG_MAX_SEGMENT_BYTES = 4 << 20,
    /* Of one attempt's rotating logs, and again of those of all earlier attempts together. */
    LOG_MAX_ATTEMPT_BYTES = 256 << 20,
};

struct log_index;

/* `writes` writes the plain logs, and `reads` reads for queries. */
struct log_index *log_index_new(uv_loop_t *loop, const struct job_spec *spec,
                                const struct job_dirs *dirs, struct file_queue *writes,
                                struct file_queue *reads);
/* Call these two once all logs are closed. Each waits up to two seconds for the rotating ones. */
void log_index_wait(struct log_index *index);
/* False if a thread is left behind, as from file_queue_close(). */
bool log_index_close(struct log_index *index);
/* Close `writes` and `reads` first. */
void log_index_free(struct log_index *index);

struct log_request {
    int attempt;
    int rank; /* -1 for a file that all workers share, which `logs` leaves out */
    enum channel channel;
    const char *name; /* such as "rank 3" or "server 0" */
    const char *path; /* that the dialect gives it, or NULL */
    bool truncate;
};

/* The caller closes the log. A worker that starts again within its attempt continues its log. NULL
 * if the job has no directory to write to. */
struct logfile *log_index_open(struct log_index *index, struct log_request request);

/* Call it once the attempt's workers have started, so that none waits for it. Creates its rotating
 * logs' files, and removes the oldest of other attempts while they are too large. */
void log_index_begin_attempt(struct log_index *index, int current);
/* Removes the rotating logs of an attempt that is over. With `forget_plain`, the caller is removing
 * its plain logs. */
void log_index_remove_attempt(struct log_index *index, int attempt, bool forget_plain);

enum {
    LOG_QUERY_MAX_LISTED = 2048,
    LOG_QUERY_MAX_READS = 1024,
    LOG_QUERY_MAX_BYTES = 512 * 1024, /* of all the reads in one response */
};

/* Handles QUERY_LOGS. Each log, which is one stream of one rank in one attempt, has an id. Ids
 * ascend, and offsets count from the log's own start. The request goes to all launchers, and has
 * the part for each under its name. It is one of these:
 *
 *   "list": {NAME: the id to start from}, where a launcher that is not named starts from 0
 *     -> {"name", "host", "dir": its own, "oldest": id, "more": bool, "stalled": whether a disk is
 *         slow or hung, "removed": whether some of these logs have been, "failed": whether some
 *         lack output that could not be written,
 *         "logs": [[id, attempt, rank, name, channel, size, ended, rotating, start in its file]]}
 *   "read": {NAME: [[id, offset, length]]}
 *     -> {"name", "data": [[id, offset, base64]]}
 *
 * Data begins at a later offset than was requested if the bytes before it are gone. There is none
 * if the disk does not respond in time. `reply` is called once, perhaps at once, and takes over the
 * response. */
void log_index_query(struct log_index *index, const json_t *request,
                     void (*reply)(void *context, json_t *response), void *context);
