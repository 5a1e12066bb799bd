/* There are no #SBATCH lines, which have a quoting of their own and give way to SBATCH_ variables,
 * and no path is given where Slurm would expand a % in it. */
#include "submit/slurm/wishes.h"

#include "submit/slurm/inside.h"

#define SCRIPT                                                                                 \
    "#!/bin/sh\n"                                                                              \
    "# Its arguments are the job's directory, and then options for srun.\n"                    \
    "directory=$1\n"                                                                           \
    "shift\n"                                                                                  \
    "test -e \"$directory/" PROGRAM_FILE "\" || exit 125\n"                                    \
    "exec >>\"$directory/" LOG_FILE "\" 2>&1\n"                                                \
    "task='if \"$0/" PROGRAM_FILE "\" --version >/dev/null\n"                                  \
    "    then exec \"$0/" PROGRAM_FILE "\" slurm-task %s\"$0\"\n"                              \
    "    else echo \"lb $SLURM_NODEID $SLURMD_NODENAME unfit\"; fi'\n"                         \
    "exec \"$directory/" PROGRAM_FILE "\" slurm-batch \"$directory\" srun \"$@\" --quiet \\\n" \
    "    --nodes=\"$SLURM_JOB_NUM_NODES\" --ntasks=\"$SLURM_JOB_NUM_NODES\" "                  \
    "--ntasks-per-node=1 \\\n"                                                                 \
    "    --input=all --kill-on-bad-exit=0 --wait=0 /bin/sh -c \"$task\" \"$directory\"\n"

struct line {
    struct arena *arena;
    struct strlist words;
};

static void add(struct line *line, const char *word)
{
    strlist_add(line->arena, &line->words, word);
}

static void add_if_given(struct line *line, const char *start, const char *value)
{
    if (value)
        add(line, arena_printf(line->arena, "%s%s", start, value));
}

static void add_all(struct line *line, const struct strlist *words)
{
    for (int i = 0; i < words->count; i++)
        add(line, words->items[i]);
}

/* srun inherits neither of these from sbatch. */
static void add_for_both(struct line *line, const struct submission *submission)
{
    const struct topology *topology = &submission->job.topology;
    if (submission->resources.cpus)
        add(line, arena_printf(line->arena, "--cpus-per-task=%d", submission->resources.cpus));
    if (topology->min_nodes < topology->nodes)
        add(line, "--no-kill");
}

static void add_wishes(struct line *line, const struct submission *submission)
{
    const struct slurm_wishes *wishes = submission->settings;
    add_if_given(line, "--job-name=", submission->job.id);
    add_if_given(line, "--partition=", wishes->partition);
    add_if_given(line, "--account=", wishes->account);
    add_if_given(line, "--qos=", wishes->qos);
    add_if_given(line, "--time=", wishes->time);
    add_if_given(line, "--gres=gpu:", wishes->gpus);
    add_if_given(line, "--mem=", wishes->memory);
    add(line, wishes->requeue ? "--requeue" : "--no-requeue");
    if (wishes->warning)
        add(line, arena_printf(line->arena, "--signal=B:%d@%d", WARNING_SIGNAL,
                               (int)((wishes->warning + 999) / 1000)));
    add_for_both(line, submission);
    add_all(line, &wishes->sbatch_options);
}

/* The first is one that can be spared, should the user's last option lack its value. One task on
 * each node is the default: asking for it would hold an elastic job to its fewest nodes. */
static void add_necessities(struct line *line, const struct topology *topology)
{
    add(line, "--input=/dev/null");
    add(line, "--output=/dev/null");
    add(line, "--error=/dev/null");
    add(line, topology->min_nodes < topology->nodes
                  ? arena_printf(line->arena, "--nodes=%d-%d", topology->min_nodes, topology->nodes)
                  : arena_printf(line->arena, "--nodes=%d", topology->nodes));
    add(line, "--parsable");
}

const char *wishes_dir(const struct submission *submission)
{
    const struct slurm_wishes *wishes = submission->settings;
    return arena_printf(submission->arena, "%s/%s", wishes->dir, submission->job.id);
}

const char *wishes_script(const struct submission *submission)
{
    const struct slurm_wishes *wishes = submission->settings;
    return arena_printf(submission->arena, SCRIPT, wishes->shield ? "" : "--unshielded ");
}

struct strlist wishes_sbatch_line(const struct submission *submission)
{
    const struct slurm_wishes *wishes = submission->settings;
    struct line line = {.arena = submission->arena};
    add(&line, "sbatch");
    add_wishes(&line, submission);
    add_necessities(&line, &submission->job.topology);
    add(&line, arena_printf(line.arena, "%s/" SCRIPT_FILE, wishes_dir(submission)));
    add(&line, wishes_dir(submission));
    add_for_both(&line, submission);
    /* The launcher places its workers, among all the CPUs that the job has on its node. */
    add(&line, "--cpu-bind=none");
    add(&line, "--export=ALL");
    add_all(&line, &wishes->srun_options);
    return line.words;
}
