/* From what was asked for, to exactly what each node will be given. */
#include "submit/submit.h"

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "job/spec.h"
#include "submit/back_end.h"
#include "submit/launcher_argv.h"
#include "submit/settings.h"

#include <ctype.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_STEM = 31,
    RANDOM_LETTERS = 8,
};

static const char *script_stem(struct arena *arena, const char *script)
{
    const char *name = strrchr(script, '/') ? strrchr(script, '/') + 1 : script;
    return arena_strndup(arena, name, strcspn(name, "."));
}

/* Kubernetes is the most particular about names, so all get one that it takes. */
static const char *make_id(struct arena *arena, const char *name)
{
    char stem[MAX_STEM + 1] = "";
    size_t length = 0;
    for (const unsigned char *at = (const unsigned char *)name; *at && length < MAX_STEM; at++)
        if (isalpha(*at) || (length > 0 && isdigit(*at)))
            stem[length++] = (char)tolower(*at);
        else if (length > 0 && stem[length - 1] != '-')
            stem[length++] = '-';
    length -= length > 0 && stem[length - 1] == '-';
    return arena_printf(arena, "%s-%s", length ? arena_strndup(arena, stem, length) : "job",
                        random_letters(arena, RANDOM_LETTERS));
}

/* Either count alone makes it a parameter-server job, with one of the other role on each node. */
static void complete_roles(struct topology *topology)
{
    if (!topology->servers && !topology->trainers)
        return;
    int nodes = topology->nodes ? topology->nodes : 1;
    topology->servers = topology->servers ? topology->servers : nodes;
    topology->trainers = topology->trainers ? topology->trainers : nodes;
}

static bool complete_shape(struct topology *topology, struct error *error)
{
    int processes = topology->servers + topology->trainers;
    if (processes > 0 && (topology->roles_apart || topology->nodes > processes)) {
        if (!topology->roles_apart)
            log_info("the job's %d servers and trainers need only as many of its %d nodes",
                     processes, topology->nodes);
        bool is_fixed = topology->min_nodes == topology->nodes;
        topology->nodes = processes;
        topology->min_nodes = is_fixed ? processes : topology->min_nodes;
    }
    topology->nodes = topology->nodes ? topology->nodes : 1;
    if (!topology->min_nodes || topology->min_nodes > topology->nodes)
        topology->min_nodes = topology->nodes;
    if (topology->nodes > MAX_NODES)
        return fail_invalid(error, "the job would have %d nodes, and the limit is %d",
                            topology->nodes, MAX_NODES);
    if (topology->workers > MAX_WORKERS || processes > topology->nodes * MAX_WORKERS)
        return fail_invalid(error, "a node would run more than the limit of %d workers",
                            MAX_WORKERS);
    return true;
}

static bool load_patterns(struct submission *submission, struct error *error)
{
    const struct value *files = submission->files;
    struct strlist patterns = {0};
    struct value holder = {.kind = VALUE_MAP, .items = &files, .count = 1};
    if (files && !setting_words(submission->arena, &holder, files->key, &patterns, error))
        return false;
    for (int i = 0; i < patterns.count; i++) {
        int matches = 0;
        if (!file_set_add_matches(submission->arena, &submission->file_set, patterns.items[i],
                                  &matches, error))
            return value_refuse(files, error, "%s",
                                arena_strdup(submission->arena, error->message));
        if (matches > 0)
            continue;
        /* Of the patterns in a template, some may well find nothing. */
        value_complain(files, error, "no file matches '%s'", patterns.items[i]);
        if (!submission->request->dry_run && !strpbrk(patterns.items[i], "*?["))
            return false;
        log_warning("%s", error->message);
    }
    return true;
}

/* With a directory of its own, a job's files are on the nodes already. */
static bool load_cargo(struct submission *submission, struct error *error)
{
    struct arena *arena = submission->arena;
    const char **script = &submission->job.operands.items[0];
    if (!load_patterns(submission, error))
        return false;
    if (!submission->job.directory && **script != '/' && access(*script, F_OK) == 0 &&
        access(arena_printf(arena, "%s/.", *script), F_OK) < 0) {
        strlist_add(arena, &submission->own_files, *script);
        if (strstr(*script, "../"))
            *script = arena_printf(arena, "./%s", file_set_name_of(arena, *script));
    }
    for (int i = 0; !submission->job.directory && i < submission->own_files.count; i++)
        if (access(submission->own_files.items[i], F_OK) == 0 &&
            !file_set_add(arena, &submission->file_set, submission->own_files.items[i], error))
            return false;
    if (submission->private_file &&
        file_set_remove(&submission->file_set, submission->private_file))
        log_info("%s holds credentials, and so does not travel with the job",
                 submission->private_file);
    file_set_tell_of_hidden(arena, &submission->file_set);
    return file_set_finish(&submission->file_set, error);
}

static bool file_set_has(const struct file_set *file_set, const char *name)
{
    for (int i = 0; i < file_set->count; i++)
        if (text_equal(file_set->items[i].name, name))
            return true;
    return false;
}

/* A mistyped name would otherwise be found out only after the wait in a queue. On this machine the
 * launcher says so at once, and the engine checks the files of a config.yaml. */
static bool check_script(const struct submission *submission, const char *script,
                         struct error *error)
{
    const struct node_job *job = &submission->job;
    bool may_be_on_nodes = !script || *script == '/' || job->directory || job->setup;
    if (may_be_on_nodes || submission->back_end->is_one_node || submission->request->model ||
        access(script, F_OK) == 0 ||
        file_set_has(&submission->file_set, file_set_name_of(submission->arena, script)))
        return true;
    error_set(error, ERROR_INVALID,
              "there is no script '%s' here; if only the nodes have it, give its whole path, or "
              "its directory as the backend file's directory",
              script);
    if (submission->request->dry_run)
        log_warning("%s", error->message);
    return submission->request->dry_run;
}

static bool check_text(struct arena *arena, const struct strlist *words, struct error *error)
{
    for (int i = 0; i < words->count; i++) {
        const char *clean = text_as_utf8(arena, words->items[i]);
        if (!text_equal(clean, words->items[i]))
            return fail_invalid(error, "'%.200s' is not UTF-8, and so would not arrive unchanged",
                                clean);
    }
    return true;
}

bool submission_resolve(struct submission *submission, const struct strlist *words,
                        struct error *error)
{
    struct arena *arena = submission->arena;
    const struct back_end *back_end = submission->back_end;
    struct node_job *job = &submission->job;
    const struct value *section = NULL;
    struct launcher_argv line;
    if (!back_end)
        return fail_invalid(error,
                            "PaddleCloud is a closed service, which Longboat cannot submit to; "
                            "run this job elsewhere with --on local, ssh, slurm or kubernetes");
    if (!check_text(arena, words, error) ||
        !line_read(arena, words, &submission->launcher_options, &line, &job->topology, error))
        return false;
    const char *script = line_python_file(&line);
    job->id = make_id(arena, submission->name ? submission->name
                                              : script_stem(arena, line.options.operands.items[0]));
    submission->token = random_token(arena);
    complete_roles(&job->topology);
    if (back_end->is_one_node)
        line_fold_nodes(&line, &job->topology);
    return setting_section(submission->file, back_end->name, &section, error) &&
           back_end->read(submission, section, error) && complete_shape(&job->topology, error) &&
           line_hand_over(&line, job, error) &&
           (!back_end->uploads_files || load_cargo(submission, error)) &&
           check_script(submission, script, error);
}
