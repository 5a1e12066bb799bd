#include "submit/slurm/options.h"

#include "base/files.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "submit/node_dir.h"
#include "submit/slurm/allocation.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

enum {
    MAX_SAVE_TIME = 65535000,
    MAX_GPUS = 4096,
};

/* What a free-form option may not set, and why. */
struct reserved_options {
    const char *names, *letters, *why;
};

static const struct reserved_options for_both[] = {
    {"nodes", "N", "use the key nodes"},
    {"ntasks ntasks-per-node tasks-per-node ntasks-per-gpu", "n",
     "each node has one task, its launcher; use the keys workers, servers and trainers"},
    {"output error input open-mode label pty unbuffered", "oeilu",
     "Longboat keeps the job's output, and 'longboat logs' shows it"},
    {"chdir", "D", "use the key directory"},
    {"array wrap wait multi-prog test-only help usage version", "aWhV",
     "Longboat submits one job, with a script of its own, and follows it itself"},
    {0},
};

static const struct reserved_options for_sbatch[] = {
    {"quiet", "Q", "sbatch would not tell the job's number"},
    {0},
};

/* Slurm takes the start of a name for the whole. No option's name is the start of one of these. */
static bool starts_one_of(struct arena *arena, const char *start, const char *names)
{
    return *start && strstr(arena_printf(arena, " %s", names), arena_printf(arena, " %s", start));
}

static const char *why_reserved(struct arena *arena, const struct reserved_options *entry,
                                const char *word)
{
    const char *name = word[1] == '-' ? arena_strndup(arena, word + 2, strcspn(word + 2, "=")) : "";
    for (; entry->names; entry++)
        if (starts_one_of(arena, name, entry->names) || strchr(entry->letters, word[1]))
            return entry->why;
    return NULL;
}

/* A word that is no option would be taken for the program to run. */
static bool check_extra_options(const struct fields *section, const char *key,
                                const struct strlist *words, struct error *error)
{
    struct arena *arena = section->arena;
    bool may_be_value = false;
    for (int i = 0; i < words->count; i++) {
        const char *word = words->items[i];
        bool is_option = word[0] == '-' && isalpha((unsigned char)word[1 + (word[1] == '-')]);
        const char *why = is_option ? why_reserved(arena, for_both, word) : NULL;
        if (is_option && !why && text_equal(key, "options"))
            why = why_reserved(arena, for_sbatch, word);
        if (why)
            return value_fail(value_get(section->map, key), error, "%.60s cannot be given: %s",
                              word, why);
        if (!is_option && (!may_be_value || text_equal(word, ":") || text_equal(word, "--")))
            return value_fail(value_get(section->map, key), error,
                              "expected an option such as --constraint=a100, not '%.60s'", word);
        may_be_value = is_option && (word[1] == '-' ? !strchr(word, '=') : !word[2]);
    }
    return true;
}

bool slurm_parse_memory(const char *text, long long *mebibytes)
{
    static const char units[] = "KMGT";
    static const double sizes[] = {1. / 1024, 1, 1024, 1024 * 1024};
    char *end;
    double amount = strtod(text, &end);
    *mebibytes = 0;
    if (end == text || end != text + strspn(text, DIGITS ".") || amount > INT32_MAX)
        return false;
    end += *end == ' ';
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end++)) : NULL;
    if (!unit)
        return text_equal(text, "0");
    end += tolower((unsigned char)*end) == 'i';
    end += tolower((unsigned char)*end) == 'b';
    amount *= sizes[unit - units];
    *mebibytes = (long long)amount + (amount > (double)(long long)amount);
    return !*end;
}

static bool read_memory(const struct submission *submission, struct slurm_options *options,
                        struct error *error)
{
    const char *text = submission->resources.memory;
    const struct value *value = value_get(submission->file, "memory");
    long long mebibytes;
    if (!text)
        return true;
    if (slurm_parse_memory(text, &mebibytes)) {
        options->memory = arena_printf(submission->arena, "%lldM", mebibytes);
        return true;
    }
    const char *message =
        arena_printf(submission->arena, "expected a size such as 512M or 16Gi, not '%.60s'", text);
    return value ? value_fail(value, error, "%s", message)
                 : fail_invalid(error, "the job's memory: %s", message);
}

static void read_gpus(struct fields *section, int count, struct slurm_options *options)
{
    options->gpus = arena_printf(section->arena, "%d", count);
    field_text(section, "gpus", &options->gpus);
    const char *colon = strrchr(options->gpus, ':');
    if (!text_to_int(colon ? colon + 1 : options->gpus, 0, MAX_GPUS, &count))
        field_fail(section, "gpus", "a number for each node, or TYPE:NUMBER");
    if (count == 0)
        options->gpus = NULL;
}

static void read_times(struct fields *section, struct slurm_options *options)
{
    field_text(section, "time", &options->time);
    const char *time = options->time;
    if (time && (!isdigit((unsigned char)*time) || time[strspn(time, DIGITS ":-")]) &&
        strcasecmp(time, "UNLIMITED") != 0 && strcasecmp(time, "INFINITE") != 0)
        field_fail(section, "time", "MINUTES, HOURS:MM:SS or DAYS-HOURS");
    field_duration(section, "save_time", &options->save_time);
    if (options->save_time > MAX_SAVE_TIME)
        field_fail(section, "save_time", "a shorter time (Slurm allows up to 65535 seconds)");
}

static void warn_of_few_cpus(const struct submission *submission,
                             const struct slurm_options *options)
{
    static const char *const remedies[] = {"cpu", "--exclusive", " -c", NULL};
    const struct topology *topology = &submission->job.topology;
    const char *given = arena_printf(
        submission->arena, " %s", strlist_join(submission->arena, &options->sbatch_options, " "));
    if (!submission->resources.cpus && !text_has_any(given, remedies) &&
        (topology->workers > 1 || topology->servers > 0 || options->gpus))
        log_warning("with no cpus in the backend file, Slurm may give each node only one");
}

bool slurm_options_read(struct submission *submission, struct fields *section, struct error *error)
{
    struct arena *arena = submission->arena;
    struct slurm_options *options = submission->options = arena_alloc(arena, 1, sizeof *options);
    *options = (struct slurm_options){.parent_dir = ".longboat", .requeue = true, .shield = true};
    field_text(section, "partition", &options->partition);
    field_text(section, "account", &options->account);
    field_text(section, "qos", &options->qos);
    read_times(section, options);
    read_gpus(section, submission->resources.gpus, options);
    field_bool(section, "requeue", &options->requeue);
    field_text(section, "folder", &options->parent_dir);
    field_words(section, "options", &options->sbatch_options);
    field_words(section, "srun_options", &options->srun_options);
    field_bool(section, "shield", &options->shield);
    fields_reject_unknown(section);
    if (!fields_ok(section) || !read_memory(submission, options, error) ||
        !check_extra_options(section, "options", &options->sbatch_options, error) ||
        !check_extra_options(section, "srun_options", &options->srun_options, error))
        return false;

    options->parent_dir = path_absolute(arena, path_expand_home(arena, options->parent_dir));
    options->job_dir = arena_printf(arena, "%s/%s", options->parent_dir, submission->job.id);
    const char *clean = text_as_utf8(arena, options->parent_dir);
    if (!text_equal(clean, options->parent_dir))
        return fail_invalid(
            error, "the path %s is not UTF-8; name another directory in slurm.folder", clean);
    warn_of_few_cpus(submission, options);
    submission->token = NULL; /* the batch process makes it */
    /* The user's own options come later, and so override it. */
    if (options->save_time)
        argv_printf(arena, &submission->job.options, "--shutdown-timeout=%g",
                    clock_seconds(options->save_time));
    return true;
}

/* There are no #SBATCH lines, which have a quoting of their own and give way to SBATCH_ variables,
 * and no path is given where Slurm would expand a % in it. */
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

const char *slurm_batch_script(const struct submission *submission)
{
    const struct slurm_options *options = submission->options;
    return arena_printf(submission->arena, SCRIPT, options->shield ? "" : "--unshielded ");
}

/* srun inherits neither of these from sbatch. */
static void add_shared_options(const struct submission *submission, struct strlist *argv)
{
    if (submission->resources.cpus)
        argv_printf(submission->arena, argv, "--cpus-per-task=%d", submission->resources.cpus);
    if (submission->job.topology.min_nodes < submission->job.topology.nodes)
        strlist_add(submission->arena, argv, "--no-kill");
}

struct strlist slurm_sbatch_argv(const struct submission *submission)
{
    struct arena *arena = submission->arena;
    const struct slurm_options *options = submission->options;
    const struct topology *topology = &submission->job.topology;
    struct strlist argv = {0};
    strlist_add(arena, &argv, "sbatch");
    argv_add_option(arena, &argv, "job-name", submission->job.id);
    argv_add_option(arena, &argv, "partition", options->partition);
    argv_add_option(arena, &argv, "account", options->account);
    argv_add_option(arena, &argv, "qos", options->qos);
    argv_add_option(arena, &argv, "time", options->time);
    if (options->gpus)
        argv_printf(arena, &argv, "--gres=gpu:%s", options->gpus);
    argv_add_option(arena, &argv, "mem", options->memory);
    strlist_add(arena, &argv, options->requeue ? "--requeue" : "--no-requeue");
    if (options->save_time)
        argv_printf(arena, &argv, "--signal=B:%d@%d", TIME_LIMIT_SIGNAL,
                    (int)((options->save_time + 999) / 1000));
    add_shared_options(submission, &argv);
    strlist_extend(arena, &argv, &options->sbatch_options);

    /* The first is one that can be spared, should the user's last option lack its value. One task
     * on each node is the default: asking for it would hold an elastic job to its fewest nodes. */
    argv_extend(arena, &argv, ARGV("--input=/dev/null", "--output=/dev/null", "--error=/dev/null"));
    if (topology->min_nodes < topology->nodes)
        argv_printf(arena, &argv, "--nodes=%d-%d", topology->min_nodes, topology->nodes);
    else
        argv_printf(arena, &argv, "--nodes=%d", topology->nodes);
    strlist_add(arena, &argv, "--parsable");

    /* The script, and its arguments. The launcher binds its workers, among all the CPUs that the
     * job has on its node. */
    argv_printf(arena, &argv, "%s/" SCRIPT_FILE, options->job_dir);
    strlist_add(arena, &argv, options->job_dir);
    add_shared_options(submission, &argv);
    argv_extend(arena, &argv, ARGV("--cpu-bind=none", "--export=ALL"));
    strlist_extend(arena, &argv, &options->srun_options);
    return argv;
}
