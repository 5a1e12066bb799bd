/* The user's line for a launcher, made fit to be run on every node of a job. */
#pragma once

#include "base/options.h"
#include "submit/node_job.h"

struct launcher_argv {
    bool is_torchrun;
    struct options options;
};

/* `words` start with "run" or "torchrun". The line's own options override `more`. Gives `topology`
 * the line's count of nodes, if it has none. */
bool line_read(struct arena *arena, const struct strlist *words, const struct strlist *more,
               struct launcher_argv *line, struct topology *topology, struct error *error);

/* The Python file that the line runs, or NULL if that may be found in another way. */
const char *line_python_file(const struct launcher_argv *line);

/* Makes one node of the shape's, with as many workers as they would have had together. */
void line_fold_nodes(const struct launcher_argv *line, struct topology *topology);

/* Fills the job's command, options and operands, once it has its id and its shape. */
bool line_hand_over(const struct launcher_argv *line, struct node_job *job, struct error *error);

/* The options that were handed over, as its launchers will read them. */
struct options *line_of_job(struct arena *arena, const struct node_job *job);
/* Whether they, or the job's shape, say how many workers a node has. */
bool line_counts_workers(struct arena *arena, const struct node_job *job);
