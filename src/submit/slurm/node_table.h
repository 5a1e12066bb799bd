/* The batch process's table of the job's nodes, from which it knows when the allocation is of no
 * more use and how the job has ended. It does no I/O. Its time is a count of heartbeats, which
 * stands still while Slurm has the job suspended.
 *
 * Each node's task writes lines to srun: "lb NODE NAME alive", or "ended STATUS", "killed" or
 * "unfit" in place of "alive". All tasks read a byte for each of the batch process's heartbeats. */
#pragma once

#include "base/clock.h"
#include "submit/slurm/job_dir.h"

#define HEARTBEAT_BYTE '.'
#define STOP_BYTE 'S'

enum {
    MAX_MISSED_HEARTBEATS = 10
};

struct node_entry {
    enum {
        NODE_PENDING,
        NODE_ALIVE,
        NODE_SILENT,
        NODE_ENDED,
    } state;
    const char *name;
    int missed;
};

struct node_table {
    struct arena *arena;
    struct node_entry *nodes;
    int count;
    int min_nodes;
    bool needs_first;   /* which coordinates */
    bool ends_together; /* so that any node's success is the job's */
    int gone, succeeded;

    bool is_decided; /* the other nodes have nothing to wait for */
    struct slurm_outcome outcome;
};

/* Long enough that the launchers notice a silent node first. */
millis node_table_heartbeat_interval(struct arena *arena, const struct node_job *job);

struct node_table node_table_new(struct arena *arena, const struct node_job *job, int nodes);
/* False for a line that is no task's. */
bool node_table_receive(struct node_table *table, const char *line);
/* Once for each heartbeat. */
void node_table_tick(struct node_table *table);
/* srun has ended, and no more will be received. */
void node_table_close(struct node_table *table, int srun_status);
/* The first node that may still be running, or NULL. */
const struct node_entry *node_table_first_running(const struct node_table *table);
bool node_table_has_silent(const struct node_table *table);
