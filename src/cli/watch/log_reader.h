/* Finds and reads the logs of a job's workers. A log is one stream of one rank in one generation.
 *
 * While a launcher runs, it lists its logs and reads their files on request, which reaches every
 * node. Once it is gone, its events say where those files are. Offsets are the same in both ways,
 * so a follower changes from one to the other and neither loses nor repeats a byte. */
#pragma once

#include "cli/watch/jobs.h"
#include "cli/watch/ranks.h"
#include "observe/log_segments.h"

/* What is known of one launcher. */
struct log_source {
    const char *name;
    const char *location;  /* of its own directory, as "HOST:DIR"; NULL if it has never responded */
    bool is_online;        /* it responded to the last request */
    bool is_final;         /* it is gone, and its files have been listed since */
    int64_t first_open_id; /* every log with a lower id is known, and has ended */
    /* Its share of the batch that is being built. */
    int64_t batch_bytes;
    int batch_reads;
};

struct worker_log {
    struct log_source *source;
    int generation, rank, channel;
    const char *name;       /* such as "rank 3" */
    int64_t id;             /* at its launcher, or -1 */
    struct log_range range; /* has a path only once its file has been found here */
    bool has_ended, is_rotating;

    int64_t position;              /* how far it has been printed */
    struct printer_stream *output; /* while it is being printed */
};

struct log_reader {
    struct job *job;
    const struct rank_choice *ranks;
    bool is_following;
    bool is_incomplete;            /* some node did not respond */
    int lowest_rank, highest_rank; /* of all logs so far; -1 before any */
    int last_generation;           /* likewise */

    struct worker_log **open; /* not yet printed to their ends; by generation, rank and channel */
    int open_count;
    struct worker_log **all;
    int count;
    struct log_source **sources;
    int source_count;

    /* JSON objects that serve as hash tables. */
    json_t *source_indices, *log_indices, *seen_ranks, *warnings;
    millis next_file_listing;
};

void log_reader_init(struct log_reader *reader, struct job *job, const struct rank_choice *ranks,
                     bool is_following);
void log_reader_free(struct log_reader *reader);

/* Finds new logs, and the size of each by now. False if a running job did not respond. */
bool log_reader_update(struct log_reader *reader, struct error *error);
/* The part of that which goes by files, for the launchers that are not online. */
void log_reader_list_files(struct log_reader *reader);

/* Whether a log of that rank in that generation has been found. */
bool log_reader_has_rank(const struct log_reader *reader, int generation, int rank);

/* Sets the logs' positions so that only the last `lines` of each rank's streams are left. */
void log_reader_seek_last_lines(struct log_reader *reader, int lines);

/* Whether it can be read now, or is known to be gone. */
bool worker_log_is_reachable(const struct worker_log *log);

struct log_slice {
    struct worker_log *log;
    int64_t offset, length; /* as requested, and then as found: later or shorter, or both */
    char *bytes;            /* NULL if its launcher did not respond */
};

/* Reads from many logs, with one request for all nodes. The caller frees the arena. */
struct log_batch {
    struct arena arena;
    struct log_slice *slices;
    int count;
    int64_t bytes;
};

void log_batch_init(struct log_batch *batch, const struct log_reader *reader);
/* How many bytes of `log` still fit, up to `wanted`. */
int64_t log_batch_room(const struct log_batch *batch, const struct worker_log *log, int64_t wanted);
/* Add each log once at most, and only what fits. */
void log_batch_add(struct log_batch *batch, struct worker_log *log, int64_t offset, int64_t length);
void log_batch_read(struct log_batch *batch, struct log_reader *reader);
