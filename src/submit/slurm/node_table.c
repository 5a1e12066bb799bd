#include "submit/slurm/node_table.h"

#include "base/text.h"
#include "submit/launcher_argv.h"

#include <stdint.h>

enum {
    WORD_MARK,
    WORD_NODE,
    WORD_NAME,
    WORD_STATE,
    WORD_STATUS,
};

enum {
    MIN_HEARTBEAT_INTERVAL = 200
};

millis node_table_heartbeat_interval(struct arena *arena, const struct node_job *job)
{
    millis node_timeout = option(launcher_options_of(arena, job), "node-timeout")->number;
    return clock_later(clock_earlier(2 * node_timeout / MAX_MISSED_HEARTBEATS, INT32_MAX),
                       MIN_HEARTBEAT_INTERVAL);
}

struct node_table node_table_new(struct arena *arena, const struct node_job *job, int nodes)
{
    int min_nodes = job->topology.min_nodes;
    struct node_table table = {
        .arena = arena,
        .nodes = arena_alloc(arena, (size_t)nodes, sizeof *table.nodes),
        .count = nodes,
        .min_nodes = min_nodes > 0 && min_nodes < nodes ? min_nodes : nodes,
        .needs_first = node_job_first_node_coordinates(job),
        .ends_together = !job->lists_nodes,
    };
    for (int i = 0; i < nodes; i++)
        table.nodes[i].name = "not yet started";
    return table;
}

static void decide(struct node_table *table, int status, const char *reason)
{
    if (!table->is_decided)
        table->outcome = (struct slurm_outcome){status, reason};
    table->is_decided = true;
}

/* `how` is NULL for a launcher that has ended by itself, and has reported why. */
static void lose_node(struct node_table *table, struct node_entry *node, int status,
                      const char *how)
{
    int index = (int)(node - table->nodes);
    table->gone++;
    if (table->count - table->gone < table->min_nodes || (index == 0 && table->needs_first))
        decide(table, status,
               how ? arena_printf(table->arena, "node %d (%s) %s", index, node->name, how) : NULL);
}

static void end_node(struct node_table *table, struct node_entry *node, int status, const char *how)
{
    node->state = NODE_ENDED;
    if (status != 0) {
        lose_node(table, node, status, how);
    } else if (++table->succeeded + table->gone == table->count || table->ends_together) {
        /* The launchers have the last word over a node's silence. */
        table->is_decided &= !table->ends_together;
        decide(table, 0, NULL);
    }
}

static void update_node(struct node_table *table, struct node_entry *node, const char *const *words)
{
    int status;
    table->gone -= node->state == NODE_SILENT;
    if (!text_equal(node->name, words[WORD_NAME]))
        node->name = arena_printf(table->arena, "%.100s", words[WORD_NAME]);
    node->state = NODE_ALIVE;
    node->missed = 0;
    if (text_equal(words[WORD_STATE], "killed"))
        end_node(table, node, STATUS_INTERNAL, "was lost: its launcher was killed");
    else if (text_equal(words[WORD_STATE], "unfit"))
        end_node(table, node, STATUS_INTERNAL,
                 "cannot run Longboat from the job's directory; submit from a directory that all "
                 "nodes share, or name one in slurm.folder");
    else if (words[WORD_STATUS] && text_to_int(words[WORD_STATUS], 0, UINT8_MAX, &status))
        end_node(table, node, status, NULL);
}

bool node_table_receive(struct node_table *table, const char *line)
{
    struct arena arena = {0};
    struct strlist words = strlist_split(&arena, line, ' ');
    int index;
    bool is_report = words.count > WORD_STATE && text_equal(words.items[WORD_MARK], "lb") &&
                     text_to_int(words.items[WORD_NODE], 0, table->count - 1, &index);
    if (is_report && table->nodes[index].state != NODE_ENDED)
        update_node(table, &table->nodes[index], words.items);
    arena_free(&arena);
    return is_report;
}

/* A site's prolog may hold a node up for long, and the launchers have a time-out for that. */
void node_table_tick(struct node_table *table)
{
    for (struct node_entry *node = table->nodes; node < table->nodes + table->count; node++) {
        bool is_due =
            node->state == NODE_ALIVE || (node->state == NODE_PENDING && table->is_decided);
        if (is_due && ++node->missed > MAX_MISSED_HEARTBEATS) {
            node->state = NODE_SILENT;
            lose_node(table, node, STATUS_INTERNAL, "was lost: it has fallen silent");
        }
    }
}

void node_table_close(struct node_table *table, int srun_status)
{
    for (struct node_entry *node = table->nodes; node < table->nodes + table->count; node++)
        if (node->state == NODE_ALIVE)
            end_node(table, node, STATUS_INTERNAL, "was lost: its task has vanished");
    if (table->succeeded > 0 && table->succeeded >= table->min_nodes)
        decide(table, 0, NULL);
    decide(table, STATUS_INTERNAL,
           arena_printf(table->arena, "srun ended with status %d before all launchers had run",
                        srun_status));
}

const struct node_entry *node_table_first_running(const struct node_table *table)
{
    for (int i = 0; i < table->count; i++)
        if (table->nodes[i].state == NODE_PENDING || table->nodes[i].state == NODE_ALIVE)
            return &table->nodes[i];
    return NULL;
}

bool node_table_has_silent(const struct node_table *table)
{
    for (int i = 0; i < table->count; i++)
        if (table->nodes[i].state == NODE_SILENT)
            return true;
    return false;
}
