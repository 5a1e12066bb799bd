#include "submit/paddlerec/inputs.h"

#include "base/file_tree.h"
#include "base/log.h"
#include "base/text.h"
#include "job/devices.h"
#include "submit/back_end.h"
#include "submit/paddlerec/package.h"
#include "submit/paddlerec/packing.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define FROM_HERE "; a relative path starts from the current directory"

/* Of the job's failing for want of something that is not on this machine. */
enum odds {
    ODDS_UNKNOWN,
    ODDS_LIKELY,
    ODDS_CERTAIN,
};

/* A set-up may fetch files, or choose another Python. */
static bool runs_as_it_is_here(const struct submission *submission)
{
    const struct node_job *job = &submission->job;
    return submission->back_end == &local_back_end && !job->directory && !job->setup &&
           !(job->python && *job->python == '~');
}

/* Whether the nodes look for it in this very directory, or in a copy. */
static bool comes_from_here(const struct submission *submission, const char *path)
{
    const struct node_job *job = &submission->job;
    return submission->back_end && !job->directory && !job->setup &&
           (*path != '/' || submission->back_end == &local_back_end);
}

/* Takes the complaint from `error`. What only the nodes can know is no reason to refuse a job. */
static bool tolerate(const struct inputs *inputs, enum odds odds, const struct error *error)
{
    if (inputs->strictness == WARN_OF_ALL || odds == ODDS_LIKELY)
        log_warning("warning: %s", error->message);
    return inputs->strictness == WARN_OF_ALL || odds != ODDS_CERTAIN;
}

static void lower_workers(struct runner *runner, const char *path, int files)
{
    log_info("%s has only %d data file%s, so %s runs %d trainer%s, not %d", path, files,
             plural(files), runner->name, files, plural(files), runner->workers);
    runner->workers = files;
    runner->gpus.count = runner->on_gpu ? files : runner->gpus.count;
}

/* A lone command may fetch its data, or do without. A link may lead to each node's own disk. */
static enum odds odds_without_data(const struct inputs *inputs, const char *path)
{
    enum engine engine = inputs->runner->engine;
    bool is_needed = engine == ENGINE_LOCAL_CLUSTER || inputs->program->needs_paddlerec;
    if (inputs->strictness != REFUSE_ALL || !comes_from_here(inputs->submission, path))
        return ODDS_UNKNOWN;
    if (is_needed && runs_as_it_is_here(inputs->submission))
        return ODDS_CERTAIN;
    return engine == ENGINE_CLUSTER ? ODDS_LIKELY : ODDS_UNKNOWN;
}

static bool check_data(const struct inputs *inputs, const struct value *dataset,
                       struct error *error)
{
    struct runner *runner = inputs->runner;
    const struct value *source = value_get(dataset, "data_path");
    const char *path = config_path(runner->config, dataset, "data_path");
    enum odds odds = odds_without_data(inputs, path);
    struct strlist files;
    struct error cause;
    if (odds == ODDS_UNKNOWN && inputs->strictness != WARN_OF_ALL)
        return true;
    bool is_listed = file_tree_list(&files, runner->config->arena, path, &cause);
    if (is_listed && files.count > 0) {
        if (runner->engine == ENGINE_LOCAL_CLUSTER && files.count < runner->workers)
            lower_workers(runner, path, files.count);
        return true;
    }
    if (is_listed)
        value_complain(source, error, "the directory %s has no data files", path);
    else if (access(path, F_OK) == 0)
        value_complain(source, error, "%s", cause.message);
    else
        value_complain(source, error, "cannot read the data directory %s: %s%s", path,
                       strerror(errno), *path == '/' ? "" : FROM_HERE);
    return tolerate(inputs, odds, error);
}

static bool check_model(const struct inputs *inputs, const struct value *phase, struct error *error)
{
    const char *path = config_path(inputs->runner->config, phase, "model");
    if (!path || access(path, R_OK) == 0)
        return true;
    value_complain(value_get(phase, "model"), error, "cannot read the model %s: %s%s", path,
                   strerror(errno), *path == '/' ? "" : FROM_HERE);
    bool is_needed = inputs->program->needs_paddlerec && comes_from_here(inputs->submission, path);
    return tolerate(inputs, is_needed ? ODDS_CERTAIN : ODDS_UNKNOWN, error);
}

static bool check_package(const struct inputs *inputs, struct error *error)
{
    struct submission *submission = inputs->submission;
    const struct config *config = inputs->runner->config;
    bool is_here = runs_as_it_is_here(submission);
    if (!inputs->program->needs_paddlerec || config->package_base ||
        (!is_here && inputs->strictness != WARN_OF_ALL))
        return true;
    const char *base =
        package_base(config->arena, submission->job.python, &submission->launcher_options);
    if (base && is_here)
        env_set(&submission->job.variables, "PACKAGE_BASE", base);
    if (base)
        return true;
    value_complain(inputs->runner->keys, error,
                   "PaddleRec's trainer is not on this machine; " PACKAGE_ADVICE
                   ", or give the runner a 'command'");
    return tolerate(inputs, is_here ? ODDS_CERTAIN : ODDS_UNKNOWN, error);
}

/* The nodes may have another Python, and other programs, but hardly another script. */
static enum odds odds_without_program(const struct inputs *inputs)
{
    const struct strlist *words = &inputs->program->words;
    int place = program_script(words);
    if (runs_as_it_is_here(inputs->submission))
        return ODDS_CERTAIN;
    return place >= 0 && comes_from_here(inputs->submission, words->items[place]) &&
                   access(words->items[place], F_OK) < 0
               ? ODDS_LIKELY
               : ODDS_UNKNOWN;
}

static bool check_program(const struct inputs *inputs, struct error *error)
{
    const struct submission *submission = inputs->submission;
    const struct program *program = inputs->program;
    struct job_spec spec = {.arena = submission->arena,
                            .inherited = env_from(submission->arena, environ)};
    if (submission->job.python)
        env_set(&spec.inherited, "PYTHON_EXEC", submission->job.python);
    if (!program->source ||
        program_resolve(&spec, &submission->launcher_options, &program->words, error))
        return true;
    enum error_kind kind = error->kind;
    value_complain(program->source, error, "%s", arena_strdup(submission->arena, error->message));
    error->kind = kind;
    return tolerate(inputs, odds_without_program(inputs), error);
}

/* PaddleRec's trainer reads config.yaml itself, and so goes by the workspace as it is written. */
static void warn_of_workspace(const struct inputs *inputs)
{
    const struct config *config = inputs->runner->config;
    const struct value *source = value_get(config->root, "workspace");
    if (packing_is_needed(inputs->submission) && inputs->program->needs_paddlerec &&
        (*config->workspace == '/' || text_starts(config->workspace, "..")))
        log_warning("%s:%d: the workspace %s must be at that path on every node; one below the "
                    "current directory would travel with the job",
                    source->file, source->line, config->workspace);
}

static void warn_if_no_gpu(const struct runner *runner)
{
    struct arena *arena = runner->config->arena;
    const struct value *source = value_get(runner->keys, "device");
    struct env env = env_from(arena, environ);
    if (runner->on_gpu && runner->engine != ENGINE_CLUSTER &&
        devices_find(arena, &env).labels.count == 0)
        log_warning("warning: %s:%d: %s asks for a GPU, and none was found on this machine",
                    source->file, source->line, runner->name);
}

bool inputs_check(const struct inputs *inputs, struct error *error)
{
    const struct runner *runner = inputs->runner;
    for (int i = 0; i < runner->phase_count; i++) {
        const struct value *dataset = runner_new_dataset(runner, i);
        if (!check_model(inputs, runner->phases[i].keys, error) ||
            (dataset && !check_data(inputs, dataset, error)))
            return false;
    }
    warn_of_workspace(inputs);
    warn_if_no_gpu(runner);
    return check_package(inputs, error) && check_program(inputs, error);
}
