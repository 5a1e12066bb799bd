/* Longboat's parameter server. Build with `pkg-config --cflags --libs longboat`.
 *
 *     lb_fleet *fleet;
 *     lb_fleet_open(&fleet);
 *     if (lb_is_server(fleet)) {
 *         lb_init_pserver(fleet, opt_info);
 *     } else {
 *         lb_init_worker(fleet, opt_info);
 *         lb_pull(fleet, 0, keys, count, rows);
 *         lb_push(fleet, 0, keys, count, gradients);
 *     }
 *     lb_stop(fleet);
 *     lb_fleet_close(fleet);
 *
 * Any thread may pull, push, step and save. A call that is marked collective is made by one thread
 * of every worker, in the same order; a worker that has stopped or died is not waited for. A fleet
 * cannot be used in a forked child. */
#ifndef LONGBOAT_FLEET_H
#define LONGBOAT_FLEET_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct lb_fleet lb_fleet;
typedef struct lb_ticket lb_ticket;

typedef enum {
    LB_OK,
    LB_INVALID,     /* the arguments or the configuration are wrong */
    LB_TIMED_OUT,   /* waiting for a server or for other workers */
    LB_FAILED,      /* a full disk, a damaged checkpoint, and all else */
    LB_INTERRUPTED, /* see lb_on_wait() */
    LB_FULL,        /* a table is at its memory limit */
} lb_status;

/* What went wrong in this thread's last call that failed. */
const char *lb_last_error(void);
const char *lb_version(void);

/* While a call on the process's main thread has to wait, `should_stop` is called ten times a
 * second. A result other than 0 ends the call. An interrupted push may have been applied in part.
 */
void lb_on_wait(int (*should_stop)(void *context), void *context);

/* ---- Roles and lifecycle ---- */

/* Takes the role that the launcher gave. With no launcher it is a worker with its own server. */
lb_status lb_fleet_open(lb_fleet **fleet);
/* A lone worker for servers that are running already: "host:port,host:port", in their order.
 * A NULL token is that of LONGBOAT_TOKEN, or else the per-user one. */
lb_status lb_fleet_connect(lb_fleet **fleet, const char *servers, const char *token);
/* Frees it, with no waiting and no saving. Takes NULL too. A fleet that is still open when
 * the process exits with status 0 stops, or leaves if it is a worker. */
void lb_fleet_close(lb_fleet *fleet);

int lb_is_server(const lb_fleet *fleet);
/* Each index is -1 in the other role. */
int lb_worker_index(const lb_fleet *fleet);
int lb_worker_num(const lb_fleet *fleet);
int lb_server_index(const lb_fleet *fleet);
int lb_server_num(const lb_fleet *fleet);

/* `opt_info` is a JSON object with "tables" or "fleet_desc", or the text of a fleet_desc. A second
 * call of either is ignored. A server then serves in threads of its own. */
lb_status lb_init_pserver(lb_fleet *fleet, const char *opt_info);
/* Collective. */
lb_status lb_init_worker(lb_fleet *fleet, const char *opt_info);

typedef struct {
    int table;
    const float *values;
    size_t size;
} lb_dense_values;

/* Collective. Sets dense tables to the first worker's values, except those whose values have come
 * from a checkpoint, or that an earlier job has trained on servers that stand alone. */
lb_status lb_init_pserver_model(lb_fleet *fleet, const lb_dense_values *dense, size_t count);

/* Collective; the second for servers too, unless they are in lb_stop(). */
lb_status lb_barrier_worker(lb_fleet *fleet);
lb_status lb_barrier_all(lb_fleet *fleet);

/* Returns when all workers have finished, and the servers have made their last save. Until then a
 * server keeps serving. A worker waits for the others for wait_timeout at most. */
lb_status lb_stop(lb_fleet *fleet);
/* The same for a worker, which waits for the last save only if it is the last to finish. */
lb_status lb_leave(lb_fleet *fleet);
/* For bindings that find a failure when they can no longer see or set the exit status: a status of
 * 0 becomes 1. Embedded servers then still make their last save, but a job sees its worker fail. */
void lb_fail_at_exit(void);
/* For bindings that stop a fleet while an error is on its way up, before they know the exit status.
 * The last save then counts as that of a finished job only if the status is 0. */
void lb_mark_unfinished(lb_fleet *fleet);
/* The same after Ctrl-C, when an embedded server's last save is no finished job's in any case. */
void lb_mark_interrupted(lb_fleet *fleet);

/* ---- Tables ---- */

typedef enum {
    LB_SPARSE,
    LB_CTR,
    LB_DENSE,
} lb_table_kind;

typedef struct {
    int id;
    lb_table_kind kind;
    /* Floats for each key, or all of a dense table's. The latter is 0 until it has a size. */
    size_t pull_width, push_width;
    uint64_t reserved[8];
} lb_table_info;

int lb_table_count(const lb_fleet *fleet);
/* The id of the table at an index from 0 on, or -1. */
int lb_table_id(const lb_fleet *fleet, int index);
lb_status lb_describe_table(lb_fleet *fleet, int table, lb_table_info *info);

/* Keys may repeat. A pull creates the rows of a plain table, and a peek creates none. */
lb_status lb_pull(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows);
lb_status lb_peek(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows);
/* Repeats are summed first. In async mode it has been applied on return. */
lb_status lb_push(lb_fleet *fleet, int table, const uint64_t *keys, size_t count,
                  const float *gradients);

lb_status lb_dense_pull(lb_fleet *fleet, int table, float *weights, size_t size);
lb_status lb_dense_push(lb_fleet *fleet, int table, const float *gradient, size_t size);
lb_status lb_dense_set(lb_fleet *fleet, int table, const float *weights, size_t size);

/* The same in the background, in the order of the calls. Later blocking calls wait for them. Leave
 * the arrays alone until lb_wait(), which every ticket needs once. */
lb_status lb_pull_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows,
                        lb_ticket **ticket);
lb_status lb_peek_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows,
                        lb_ticket **ticket);
lb_status lb_push_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count,
                        const float *gradients, lb_ticket **ticket);
lb_status lb_dense_pull_async(lb_fleet *fleet, int table, float *weights, size_t size,
                              lb_ticket **ticket);
lb_status lb_dense_push_async(lb_fleet *fleet, int table, const float *gradient, size_t size,
                              lb_ticket **ticket);
int lb_ticket_is_done(const lb_ticket *ticket);
/* Gives the call's result, and frees the ticket unless that is LB_INTERRUPTED. */
lb_status lb_wait(lb_ticket *ticket);
/* The same, and leaves the ticket. */
lb_status lb_ticket_await(const lb_ticket *ticket);
/* Waits for all tickets so far, which keep their results. */
lb_status lb_flush(lb_fleet *fleet);

/* ---- Steps ---- */

typedef enum {
    LB_ASYNC,
    LB_HALF_ASYNC,
    LB_SYNC,
    LB_GEO,
} lb_training_mode;

lb_training_mode lb_mode(const lb_fleet *fleet);

/* Ends a training step. It sends the pushes that half_async and sync hold, and in sync mode waits
 * for the other workers' steps. Geo counts it, and async has no use for it. */
lb_status lb_step(lb_fleet *fleet);
/* In half_async and sync mode, this many of this worker's threads meet in each step; at first 1. */
lb_status lb_set_step_threads(lb_fleet *fleet, int threads);
/* One of them has run out of data, and is not waited for again. */
lb_status lb_finish_steps(lb_fleet *fleet);

/* ---- Checkpoints and maintenance ---- */

enum {
    LB_ALL_TABLES = -1
};

/* A save has one of the four modes, and may have flags. */
enum {
    LB_SAVE_CHECKPOINT = 0,
    LB_SAVE_DELTA = 1,
    LB_SAVE_BASE = 2,
    LB_SAVE_END_OF_DAY = 3,
    LB_SAVE_INCREMENTAL = 1 << 8, /* writes only what has changed since the last save to the path */
    LB_SAVE_EXPORT = 1 << 9,      /* a restart prefers an earlier save that has metadata */
};

/* Not collective. It covers every push that was applied before it. `path` is under the servers'
 * root, or NULL for their checkpoint directory. `keep` saves stay there, with this one; 0 is the
 * checkpoint directory's own number, or else as many as are there. */
lb_status lb_save(lb_fleet *fleet, const char *path, int table, int how, int keep);
/* The same as a collective call: it waits for all workers, and one of them saves. */
lb_status lb_save_together(lb_fleet *fleet, const char *path, int table, int how, int keep);

/* The same two with `metadata`, such as the script's step: a JSON object of up to 64 KiB, or NULL.
 * It is committed with the tables, so the save must be of all. Of a collective call, the first
 * worker's is stored. */
lb_status lb_save_with_metadata(lb_fleet *fleet, const char *path, int table, int how, int keep,
                                const char *metadata);
lb_status lb_save_together_with_metadata(lb_fleet *fleet, const char *path, int table, int how,
                                         int keep, const char *metadata);

/* After its initialisation, whether the tables have come from a save, at the start or by the last
 * load. If so it gives the checkpoint's directory and the save's metadata, "{}" for none. Both last
 * until the fleet is closed, and either pointer may be NULL. */
int lb_resumed(const lb_fleet *fleet, const char **path, const char **metadata);

enum {
    LB_LOAD_MERGE = 1 /* keeps the rows that the checkpoint does not have */
};

/* These three are collective. A load replaces the tables, or leaves them as they were. */
lb_status lb_load(lb_fleet *fleet, const char *path, int table, int how);
lb_status lb_shrink(lb_fleet *fleet, int table);
lb_status lb_clear(lb_fleet *fleet, int table);

/* Collective. Decays a data-norm layer, whose two arrays of `count` elements begin at `batch_size`
 * and `batch_sum` in a dense table. Every emb_dim-th sum grows by its size times `log_decay`. */
lb_status lb_shrink_dense(lb_fleet *fleet, int table, double log_decay, size_t emb_dim,
                          size_t batch_size, size_t batch_sum, size_t count);

/* Over all servers. */
typedef struct {
    uint64_t rows;
    uint64_t embedx_rows;
    uint64_t bytes;
    uint64_t evicted;
    uint64_t reserved[12];
} lb_statistics;

lb_status lb_table_statistics(lb_fleet *fleet, int table, lb_statistics *statistics);

#ifdef __cplusplus
}
#endif

#endif
