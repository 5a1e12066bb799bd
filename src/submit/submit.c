#include "submit/submit.h"

#include "base/log.h"
#include "base/random.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "job/spec.h"
#include "submit/follow.h"
#include "submit/interrupts.h"
#include "submit/launcher_argv.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_ID_STEM_LENGTH = 31,
    ID_RANDOM_LETTERS = 8,
    MAX_NODES_SHOWN = 8,
    MAX_FILES_SHOWN = 50,
};

static const char *script_stem(struct arena *arena, const char *script)
{
    const char *name = strrchr(script, '/') ? strrchr(script, '/') + 1 : script;
    return arena_strndup(arena, name, strcspn(name, "."));
}

/* Kubernetes is the strictest about names, so all back ends get one that it accepts. */
static const char *make_id(struct arena *arena, const char *name)
{
    char stem[MAX_ID_STEM_LENGTH + 1] = "";
    size_t length = 0;
    for (const unsigned char *at = (const unsigned char *)name; *at && length < MAX_ID_STEM_LENGTH;
         at++)
        if (isalpha(*at) || (length > 0 && isdigit(*at)))
            stem[length++] = (char)tolower(*at);
        else if (length > 0 && stem[length - 1] != '-')
            stem[length++] = '-';
    if (length > 0 && stem[length - 1] == '-')
        stem[length - 1] = '\0';
    return arena_printf(arena, "%s-%s", *stem ? stem : "job",
                        random_letters(arena, ID_RANDOM_LETTERS));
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

static bool complete_topology(struct topology *topology, struct error *error)
{
    int processes = topology->servers + topology->trainers;
    if (processes > 0 && (topology->roles_apart || topology->nodes > processes)) {
        if (!topology->roles_apart)
            log_info("the job's %d servers and trainers need only as many of its %d nodes",
                     processes, topology->nodes);
        if (topology->min_nodes == topology->nodes)
            topology->min_nodes = processes;
        topology->nodes = processes;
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

static bool add_matching_files(struct submission *submission, struct error *error)
{
    struct arena *arena = submission->arena;
    const struct value *files = submission->files;
    if (!files)
        return true;
    /* PaddleRec's files keep this key in several places, so it is given a map of its own. */
    struct value map = {.kind = VALUE_MAP, .items = &files, .count = 1};
    struct fields fields = fields_read_yaml(&map, arena, error);
    struct strlist patterns = {0};
    field_words(&fields, files->key, &patterns);
    if (!fields_ok(&fields))
        return false;
    for (int i = 0; i < patterns.count; i++) {
        int matches = 0;
        if (!file_set_add_matches(arena, &submission->file_set, patterns.items[i], &matches, error))
            return value_fail(files, error, "%s", arena_strdup(arena, error->message));
        if (matches > 0)
            continue;
        /* Of the patterns in a template, some may well find nothing. */
        value_error(files, error, "no file matches '%s'", patterns.items[i]);
        if (!submission->request->dry_run && !strpbrk(patterns.items[i], "*?["))
            return false;
        log_warning("%s", error->message);
    }
    return true;
}

/* A job with a `directory` has its script on the nodes already. */
static bool collect_files(struct submission *submission, struct error *error)
{
    struct arena *arena = submission->arena;
    struct strlist *own = &submission->own_files;
    const char **script = &submission->job.operands.items[0];
    if (!add_matching_files(submission, error))
        return false;
    if (!submission->job.directory && **script != '/' && access(*script, F_OK) == 0 &&
        access(arena_printf(arena, "%s/.", *script), F_OK) < 0) {
        strlist_add(arena, own, *script);
        if (strstr(*script, "../"))
            *script = arena_printf(arena, "./%s", file_set_name_of(arena, *script));
    }
    for (int i = 0; !submission->job.directory && i < own->count; i++)
        if (access(own->items[i], F_OK) == 0 &&
            !file_set_add(arena, &submission->file_set, own->items[i], error))
            return false;
    if (submission->private_file &&
        file_set_remove(&submission->file_set, submission->private_file))
        log_info("%s holds credentials, and so does not travel with the job",
                 submission->private_file);
    file_set_log_hidden(arena, &submission->file_set);
    return file_set_finish(&submission->file_set, error);
}

/* A mistyped name would otherwise be found only after the wait in a queue. On this machine the
 * launcher reports it at once, and the engine checks the files of a config.yaml. */
static bool check_script(const struct submission *submission, const char *script,
                         struct error *error)
{
    const struct node_job *job = &submission->job;
    bool may_be_on_nodes = !script || *script == '/' || job->directory || job->setup;
    if (may_be_on_nodes || submission->back_end->is_one_node || submission->request->model ||
        access(script, F_OK) == 0)
        return true;
    const char *name = file_set_name_of(submission->arena, script);
    for (int i = 0; i < submission->file_set.count; i++)
        if (text_equal(submission->file_set.items[i].name, name))
            return true;
    error_set(error, ERROR_INVALID,
              "there is no script '%s' here; if only the nodes have it, give its whole path, or "
              "its directory as the backend file's directory",
              script);
    if (submission->request->dry_run)
        log_warning("%s", error->message);
    return submission->request->dry_run;
}

bool submission_resolve(struct submission *submission, const struct strlist *argv,
                        struct error *error)
{
    struct arena *arena = submission->arena;
    const struct back_end *back_end = submission->back_end;
    struct node_job *job = &submission->job;
    if (!back_end)
        return fail_invalid(error,
                            "PaddleCloud is a closed service, which Longboat cannot submit to; run "
                            "this job elsewhere with --on local, ssh, slurm or kubernetes");
    for (int i = 0; i < argv->count; i++) {
        const char *clean = text_as_utf8(arena, argv->items[i]);
        if (!text_equal(clean, argv->items[i]))
            return fail_invalid(error, "'%.200s' is not UTF-8, and so would not arrive unchanged",
                                clean);
    }
    struct launcher_argv launcher;
    if (!launcher_argv_parse(arena, argv, &submission->launcher_options, &launcher, job, error))
        return false;
    const char *script = launcher_argv_python_file(&launcher);
    submission->job_name = option(&launcher.options, "name")->text;
    const char *name = submission->name ? submission->name : submission->job_name;
    job->id = make_id(arena, name ? name : script_stem(arena, launcher.options.operands.items[0]));
    submission->token = random_token(arena);
    complete_roles(&job->topology);
    if (back_end->is_one_node)
        launcher_argv_merge_nodes(&launcher, &job->topology);

    struct fields file = fields_read_yaml(submission->file, arena, error);
    struct fields section = field_object(&file, back_end->name);
    if (!fields_ok(&file) || !back_end->read_options(submission, &section, error) ||
        !complete_topology(&job->topology, error) || !launcher_argv_to_job(&launcher, job, error))
        return false;
    if (back_end->uploads_files && !collect_files(submission, error))
        return false;
    return check_script(submission, script, error);
}

static void print_dry_run(const struct submission *submission)
{
    struct node_job job = submission_redacted_job(submission);
    int nodes = job.topology.nodes;
    printf("# %s, on %d node%s of the %s back end\n", job.id, nodes, plural(nodes),
           submission->back_end->name);
    for (int node = 0; node < nodes; node++) {
        if (node >= MAX_NODES_SHOWN - 1 && node < nodes - 1)
            continue;
        struct strlist argv =
            node_job_argv(submission->arena, &job,
                          (struct node_assignment){.index = node, .master = "NODE0:PORT"});
        printf("node %d: longboat %s\n", node, shell_words_join(submission->arena, &argv));
    }
    printf("\n# %s, which each node gets with a fresh token%s\n%s", JOB_FILE,
           submission->config ? " and the resolved configuration" : "",
           submission_job_files(submission).items[0].bytes);

    const struct file_set *files = &submission->file_set;
    if (files->count > 0)
        printf("\n# %d file%s of %lld bytes, for each node's working directory\n", files->count,
               plural(files->count), (long long)files->size);
    for (int i = 0; i < files->count && i < MAX_FILES_SHOWN; i++)
        puts(files->items[i].name);
    if (files->count > MAX_FILES_SHOWN)
        printf("and %d more\n", files->count - MAX_FILES_SHOWN);
    if (submission->back_end->print)
        submission->back_end->print(submission);
}

/* A job that nobody could find again must not be left running. */
static bool start_job(struct submission *submission, struct job_record *record, struct error *error)
{
    const struct back_end *back_end = submission->back_end;
    record->back_end = back_end->name;
    record->job_name = submission->job_name;
    record->script = submission->job.operands.items[0];
    if (!back_end->start(submission, record, error))
        return false;
    if (job_record_save(record, error))
        return true;
    back_end->cancel(record, true, &(struct error){0});
    return false;
}

int submission_run(struct submission *submission)
{
    struct job_record record;
    struct error error;
    if (submission->request->dry_run) {
        print_dry_run(submission);
        return 0;
    }
    fflush(stdout);
    interrupts_begin();
    if (!job_record_create(submission->arena, submission->job.id, &record, &error))
        return error_report(&error);
    int status = 0;
    if (!start_job(submission, &record, &error)) {
        job_record_discard(&record);
        int signal = interrupts_take();
        if (signal)
            error.exit_status = STATUS_SIGNAL_BASE + signal;
        status = error_report(&error);
    } else if (submission->request->detached) {
        puts(record.id);
        log_info(
            "submitted; 'longboat status %s' shows the job, and logs and stop take that id too",
            record.id);
    } else if (submission->back_end->follow) {
        status = follow_job(submission, &record);
    } else {
        status = submission->back_end->run_in_foreground(&record);
    }
    job_record_free(&record);
    return status;
}
