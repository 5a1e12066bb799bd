/* Where the output of this node's workers can be found again, for `longboat logs`: in log files,
 * or for a stream with none in its tail. */
#pragma once

#include "supervise/output/stream.h"

#include <jansson.h>

struct log_index;

/* `launcher` is the name of this one, which tells it from the job's others. Close the queues
 * before freeing the archive. */
struct log_index *log_index_new(const char *launcher, struct file_queue *writes,
                                struct file_queue *reads);
void log_index_free(struct log_index *archive);

struct log_index_label {
    int attempt;
    int rank;
    const char *name; /* such as "rank 3" or "server 0" */
    enum channel channel;
};

/* Call it once the stream's log is open, and before anything is relayed. */
void log_index_add(struct log_index *archive, struct stream *stream, struct log_index_label label);
/* Call it when the stream has been drained for the last time, and before it is closed. */
void log_index_retire(struct log_index *archive, struct stream *stream);

/* For an attempt that is over, and whose log files are being removed. */
void log_index_forget_logs(struct log_index *archive, int attempt);

/* Call it after the last stream is retired, and before the launcher stops answering. If somebody
 * is following the output, the tails that only this launcher has are left for them in `dir`, as
 * tail.ATTEMPT.RANK.CHANNEL.OFFSET.log. Otherwise it does nothing. */
void log_index_flush_tails(const struct log_index *archive, const char *dir);

enum {
    ARCHIVE_MOST_LISTED = 2048,
    LOG_INDEX_MAX_READS = 1024,
    LOG_INDEX_MAX_BYTES = 512 * 1024, /* of all the reads in one answer */
};

/* This node's answer on QUERY_LOGS. A piece is one output of one rank in one attempt. Pieces are
 * numbered as they begin, and offsets count from a piece's own start. Each question has
 * "following", and one of these, with the part of each launcher under its name:
 *
 *   "list": {NAME: number to start from}, where a launcher that is not named starts from 0
 *     -> {"name", "oldest": number, "more": bool, "stalled": whether its logs' disk is,
 *         "pruned": whether some of these pieces are empty because their logs have been removed,
 *         "pieces": [[number, attempt, rank, name, channel, size, ended]]}
 *   "read": {NAME: [[number, offset, length]]}
 *     -> {"name", "parts": [[number, offset, base64]]}
 *
 * A part begins later than was asked if the bytes before it are no longer kept. There are no parts
 * if the disk does not answer in time. `reply` is called once, perhaps at once, and takes over the
 * answer. */
void log_index_query(struct log_index *archive, const json_t *question,
                     void (*reply)(void *context, json_t *answer), void *context);
