#include "submit/slurm/wishes.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "submit/node.h"
#include "submit/settings.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"

enum {
    MAX_WARNING = 65535000,
    MAX_GPUS = 4096,
};

/* What a free-form option may not set, and why. */
struct reserved {
    const char *names, *letters, *why;
};

static const struct reserved for_both[] = {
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

static const struct reserved for_sbatch[] = {
    {"quiet", "Q", "sbatch would not tell the job's number"},
    {0},
};

/* Slurm takes the start of a name for the whole. No option's name is the start of one of these. */
static bool starts_one_of(struct arena *arena, const char *start, const char *names)
{
    return *start && strstr(arena_printf(arena, " %s", names), arena_printf(arena, " %s", start));
}

static const char *why_reserved(struct arena *arena, const struct reserved *entry, const char *word)
{
    const char *name = word[1] == '-' ? arena_strndup(arena, word + 2, strcspn(word + 2, "=")) : "";
    for (; entry->names; entry++)
        if (starts_one_of(arena, name, entry->names) || strchr(entry->letters, word[1]))
            return entry->why;
    return NULL;
}

/* A word that is no option would be taken for the program to run. */
static bool read_options(struct arena *arena, const struct value *section, const char *key,
                         struct strlist *words, struct error *error)
{
    if (!setting_words(arena, section, key, words, error))
        return false;
    bool may_be_value = false;
    for (int i = 0; i < words->count; i++) {
        const char *word = words->items[i];
        bool is_option = word[0] == '-' && isalpha((unsigned char)word[1 + (word[1] == '-')]);
        const char *why = is_option ? why_reserved(arena, for_both, word) : NULL;
        if (is_option && !why && text_equal(key, "options"))
            why = why_reserved(arena, for_sbatch, word);
        if (why)
            return value_refuse(value_get(section, key), error, "%.60s cannot be given: %s", word,
                                why);
        if (!is_option && (!may_be_value || text_equal(word, ":") || text_equal(word, "--")))
            return value_refuse(value_get(section, key), error,
                                "expected an option such as --constraint=a100, not '%.60s'", word);
        may_be_value = is_option && (word[1] == '-' ? !strchr(word, '=') : !word[2]);
    }
    return true;
}

bool wishes_parse_memory(const char *text, long long *mebibytes)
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

static bool read_memory(const struct submission *submission, struct slurm_wishes *wishes,
                        struct error *error)
{
    const char *text = submission->resources.memory;
    const struct value *value = value_get(submission->file, "memory");
    long long mebibytes;
    if (!text)
        return true;
    if (wishes_parse_memory(text, &mebibytes)) {
        wishes->memory = arena_printf(submission->arena, "%lldM", mebibytes);
        return true;
    }
    const char *complaint =
        arena_printf(submission->arena, "expected a size such as 512M or 16Gi, not '%.60s'", text);
    return value ? value_refuse(value, error, "%s", complaint)
                 : fail_invalid(error, "the job's memory: %s", complaint);
}

static bool read_gpus(const struct submission *submission, const struct value *section,
                      struct slurm_wishes *wishes, struct error *error)
{
    int count = submission->resources.gpus;
    wishes->gpus = arena_printf(submission->arena, "%d", count);
    if (!setting_text(section, "gpus", &wishes->gpus, error))
        return false;
    const char *colon = strrchr(wishes->gpus, ':');
    if (!text_to_int(colon ? colon + 1 : wishes->gpus, 0, MAX_GPUS, &count))
        return value_refuse(value_get(section, "gpus"), error,
                            "expected a number for each node, or TYPE:NUMBER, not '%.60s'",
                            wishes->gpus);
    wishes->gpus = count ? wishes->gpus : NULL;
    return true;
}

static bool read_times(const struct value *section, struct slurm_wishes *wishes,
                       struct error *error)
{
    if (!setting_text(section, "time", &wishes->time, error) ||
        !setting_seconds(section, "save_time", &wishes->warning, error))
        return false;
    const char *time = wishes->time;
    if (time && (!isdigit((unsigned char)*time) || time[strspn(time, DIGITS ":-")]) &&
        strcasecmp(time, "UNLIMITED") != 0 && strcasecmp(time, "INFINITE") != 0)
        return value_refuse(value_get(section, "time"), error,
                            "expected MINUTES, HOURS:MM:SS or DAYS-HOURS, not '%.60s'", time);
    return wishes->warning <= MAX_WARNING ||
           value_refuse(value_get(section, "save_time"), error, "Slurm allows up to %d seconds",
                        MAX_WARNING / 1000);
}

static bool read_dir(struct arena *arena, const struct value *section, struct slurm_wishes *wishes,
                     struct error *error)
{
    wishes->dir = ".longboat";
    if (!setting_text(section, "folder", &wishes->dir, error))
        return false;
    wishes->dir = path_absolute(arena, node_with_home(arena, wishes->dir));
    const char *clean = text_as_utf8(arena, wishes->dir);
    return text_equal(clean, wishes->dir) ||
           fail_invalid(error, "the path %s is not UTF-8; name another directory in slurm.folder",
                        clean);
}

static void warn_of_few_cpus(const struct submission *submission, const struct slurm_wishes *wishes)
{
    static const char *const remedies[] = {"cpu", "--exclusive", " -c", NULL};
    const struct topology *topology = &submission->job.topology;
    const char *options = arena_printf(
        submission->arena, " %s", strlist_join(submission->arena, &wishes->sbatch_options, " "));
    if (!submission->resources.cpus && !text_has_any(options, remedies) &&
        (topology->workers > 1 || topology->servers > 0 || wishes->gpus))
        log_warning("with no cpus in the backend file, Slurm may give each node only one");
}

bool wishes_read(struct submission *submission, const struct value *section, struct error *error)
{
    static const char *const known[] = {"partition", "account",      "time",    "qos",
                                        "gpus",      "save_time",    "requeue", "folder",
                                        "options",   "srun_options", "shield",  NULL};
    struct arena *arena = submission->arena;
    struct slurm_wishes *wishes = submission->settings = arena_alloc(arena, 1, sizeof *wishes);
    wishes->requeue = wishes->shield = true;
    submission->token = NULL; /* the batch process makes it */
    bool is_read =
        settings_refuse_others(section, known, error) &&
        setting_text(section, "partition", &wishes->partition, error) &&
        setting_text(section, "account", &wishes->account, error) &&
        setting_text(section, "qos", &wishes->qos, error) &&
        setting_switch(section, "requeue", &wishes->requeue, error) &&
        setting_switch(section, "shield", &wishes->shield, error) &&
        read_times(section, wishes, error) && read_gpus(submission, section, wishes, error) &&
        read_memory(submission, wishes, error) && read_dir(arena, section, wishes, error) &&
        read_options(arena, section, "options", &wishes->sbatch_options, error) &&
        read_options(arena, section, "srun_options", &wishes->srun_options, error);
    if (!is_read)
        return false;
    warn_of_few_cpus(submission, wishes);
    /* The line's own come later, and so override it. */
    if (wishes->warning)
        strlist_add(arena, &submission->job.options,
                    arena_printf(arena, "--shutdown-timeout=%g", clock_seconds(wishes->warning)));
    return true;
}
