#include "submit/slurm/roll.h"

#include "base/text.h"

#include <stdint.h>

enum {
    WORD_MARK,
    WORD_NODE,
    WORD_NAME,
    WORD_NEWS,
    WORD_STATUS,
};

struct roll roll_begin(struct arena *arena, const struct node_job *job, int nodes)
{
    int fewest = job->topology.min_nodes;
    struct roll roll = {
        .arena = arena,
        .nodes = arena_alloc(arena, (size_t)nodes, sizeof *roll.nodes),
        .count = nodes,
        .fewest = fewest > 0 && fewest < nodes ? fewest : nodes,
        .needs_first = !job->uses_etcd && !job->lists_nodes,
        .ends_as_one = !job->lists_nodes,
    };
    for (int i = 0; i < nodes; i++)
        roll.nodes[i].name = "not yet heard from";
    return roll;
}

static void decide(struct roll *roll, int status, const char *words)
{
    if (!roll->is_decided)
        roll->outcome = (struct outcome_note){status, words};
    roll->is_decided = true;
}

/* `how` is NULL for a launcher that has ended by itself, and has said why. */
static void lose(struct roll *roll, struct roll_node *node, int status, const char *how)
{
    int index = (int)(node - roll->nodes);
    roll->gone++;
    if (roll->count - roll->gone < roll->fewest || (index == 0 && roll->needs_first))
        decide(roll, status,
               how ? arena_printf(roll->arena, "node %d (%s) %s", index, node->name, how) : NULL);
}

static void end(struct roll *roll, struct roll_node *node, int status, const char *how)
{
    node->state = ROLL_ENDED;
    if (status != 0) {
        lose(roll, node, status, how);
    } else if (++roll->succeeded + roll->gone == roll->count || roll->ends_as_one) {
        /* The launchers know better than a node's silence does. */
        roll->is_decided &= !roll->ends_as_one;
        decide(roll, 0, NULL);
    }
}

static void take_news(struct roll *roll, struct roll_node *node, const char *const *words)
{
    int status;
    roll->gone -= node->state == ROLL_SILENT;
    if (!text_equal(node->name, words[WORD_NAME]))
        node->name = arena_printf(roll->arena, "%.100s", words[WORD_NAME]);
    node->state = ROLL_ALIVE;
    node->missed = 0;
    if (text_equal(words[WORD_NEWS], "killed"))
        end(roll, node, STATUS_INTERNAL, "was lost: its launcher was killed");
    else if (text_equal(words[WORD_NEWS], "unfit"))
        end(roll, node, STATUS_INTERNAL,
            "cannot run Longboat from the job's directory; submit from a directory that all nodes "
            "share, "
            "or name one in slurm.folder");
    else if (words[WORD_STATUS] && text_to_int(words[WORD_STATUS], 0, UINT8_MAX, &status))
        end(roll, node, status, NULL);
}

bool roll_hear(struct roll *roll, const char *line)
{
    struct arena arena = {0};
    struct strlist words = strlist_split(&arena, line, ' ');
    int index;
    bool is_news = words.count > WORD_NEWS && text_equal(words.items[WORD_MARK], "lb") &&
                   text_to_int(words.items[WORD_NODE], 0, roll->count - 1, &index);
    if (is_news && roll->nodes[index].state != ROLL_ENDED)
        take_news(roll, &roll->nodes[index], words.items);
    arena_free(&arena);
    return is_news;
}

/* A site's prolog may hold a node up for long, and the launchers have a time-out for that. */
void roll_pulse(struct roll *roll)
{
    for (struct roll_node *node = roll->nodes; node < roll->nodes + roll->count; node++) {
        bool is_due =
            node->state == ROLL_ALIVE || (node->state == ROLL_AWAITED && roll->is_decided);
        if (is_due && ++node->missed > PULSES_OF_PATIENCE) {
            node->state = ROLL_SILENT;
            lose(roll, node, STATUS_INTERNAL, "was lost: it has fallen silent");
        }
    }
}

void roll_close(struct roll *roll, int status_of_srun)
{
    for (struct roll_node *node = roll->nodes; node < roll->nodes + roll->count; node++)
        if (node->state == ROLL_ALIVE)
            end(roll, node, STATUS_INTERNAL, "was lost: its task has vanished");
    if (roll->succeeded > 0 && roll->succeeded >= roll->fewest)
        decide(roll, 0, NULL);
    decide(roll, STATUS_INTERNAL,
           arena_printf(roll->arena, "srun ended with status %d before all launchers had run",
                        status_of_srun));
}

const struct roll_node *roll_first_left(const struct roll *roll)
{
    for (int i = 0; i < roll->count; i++)
        if (roll->nodes[i].state == ROLL_AWAITED || roll->nodes[i].state == ROLL_ALIVE)
            return &roll->nodes[i];
    return NULL;
}

bool roll_has_silent(const struct roll *roll)
{
    for (int i = 0; i < roll->count; i++)
        if (roll->nodes[i].state == ROLL_SILENT)
            return true;
    return false;
}
