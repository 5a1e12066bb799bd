#include "submit/paddlerec/preflight.h"

#include "base/file_tree.h"
#include "base/log.h"
#include "base/text.h"
#include "job/devices.h"
#include "submit/back_end.h"
#include "submit/paddlerec/uploads.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define RELATIVE_PATH_HINT "; a relative path starts from the current directory"

/* That the job fails because of something that is missing on this machine. */
enum failure_odds {
    ODDS_UNKNOWN,
    ODDS_LIKELY,
    ODDS_CERTAIN,
};

/* A `setup` command may fetch files, or choose another Python. */
static bool runs_in_this_environment(const struct submission *submission)
{
    const struct node_job *job = &submission->job;
    return submission->back_end == &local_back_end && !job->directory && !job->setup &&
           !(job->python && *job->python == '~');
}

/* Whether the nodes look for it in this very directory, or in a copy. */
static bool is_read_from_this_dir(const struct submission *submission, const char *path)
{
    const struct node_job *job = &submission->job;
    return submission->back_end && !job->directory && !job->setup &&
           (*path != '/' || submission->back_end == &local_back_end);
}

/* Whether the job may go on despite `error`, which is logged as a warning where that helps. */
static bool tolerate(const struct rec_preflight *check, enum failure_odds odds,
                     const struct error *error)
{
    if (check->mode == PREFLIGHT_WARN || odds == ODDS_LIKELY)
        log_warning("warning: %s", error->message);
    return check->mode == PREFLIGHT_WARN || odds != ODDS_CERTAIN;
}

static void lower_workers(struct rec_runner *runner, const char *path, int files)
{
    log_info("%s has only %d data file%s, so %s runs %d trainer%s, not %d", path, files,
             plural(files), runner->name, files, plural(files), runner->workers);
    runner->workers = files;
    runner->gpus.count = runner->on_gpu ? files : runner->gpus.count;
}

/* A single command may fetch its data, or need none. A link may lead to each node's own disk. */
static enum failure_odds odds_without_data(const struct rec_preflight *check, const char *path)
{
    enum rec_engine engine = check->runner->engine;
    bool is_needed = engine == ENGINE_LOCAL_CLUSTER || check->command->needs_paddlerec;
    if (check->mode != PREFLIGHT_STRICT || !is_read_from_this_dir(check->submission, path))
        return ODDS_UNKNOWN;
    if (is_needed && runs_in_this_environment(check->submission))
        return ODDS_CERTAIN;
    return engine == ENGINE_CLUSTER ? ODDS_LIKELY : ODDS_UNKNOWN;
}

static bool check_data(const struct rec_preflight *check, const struct value *dataset,
                       struct error *error)
{
    struct rec_runner *runner = check->runner;
    const struct value *source = value_get(dataset, "data_path");
    const char *path = rec_config_path(runner->config, dataset, "data_path");
    enum failure_odds odds = odds_without_data(check, path);
    struct strlist files;
    struct error cause;
    if (odds == ODDS_UNKNOWN && check->mode != PREFLIGHT_WARN)
        return true;
    bool is_listed = file_tree_list(&files, runner->config->arena, path, &cause);
    if (is_listed && files.count > 0) {
        if (runner->engine == ENGINE_LOCAL_CLUSTER && files.count < runner->workers)
            lower_workers(runner, path, files.count);
        return true;
    }
    if (is_listed)
        value_error(source, error, "the directory %s has no data files", path);
    else if (access(path, F_OK) == 0)
        value_error(source, error, "%s", cause.message);
    else
        value_error(source, error, "cannot read the data directory %s: %s%s", path, strerror(errno),
                    *path == '/' ? "" : RELATIVE_PATH_HINT);
    return tolerate(check, odds, error);
}

static bool check_model(const struct rec_preflight *check, const struct value *phase,
                        struct error *error)
{
    const char *path = rec_config_path(check->runner->config, phase, "model");
    if (!path || access(path, R_OK) == 0)
        return true;
    value_error(value_get(phase, "model"), error, "cannot read the model %s: %s%s", path,
                strerror(errno), *path == '/' ? "" : RELATIVE_PATH_HINT);
    bool is_needed =
        check->command->needs_paddlerec && is_read_from_this_dir(check->submission, path);
    return tolerate(check, is_needed ? ODDS_CERTAIN : ODDS_UNKNOWN, error);
}

static bool check_package(const struct rec_preflight *check, struct error *error)
{
    struct submission *submission = check->submission;
    const struct rec_config *config = check->runner->config;
    bool is_here = runs_in_this_environment(submission);
    if (!check->command->needs_paddlerec || config->package_base ||
        (!is_here && check->mode != PREFLIGHT_WARN))
        return true;
    const char *base =
        rec_package_base(config->arena, submission->job.python, &submission->launcher_options);
    if (base && is_here)
        env_set(&submission->job.variables, "PACKAGE_BASE", base);
    if (base)
        return true;
    value_error(check->runner->keys, error,
                "PaddleRec's trainer is not on this machine; " PACKAGE_ADVICE
                ", or give the runner a 'command'");
    return tolerate(check, is_here ? ODDS_CERTAIN : ODDS_UNKNOWN, error);
}

/* The nodes may have another Python, and other programs, but probably not another script. */
static enum failure_odds odds_without_command(const struct rec_preflight *check)
{
    const struct strlist *words = &check->command->words;
    int index = rec_command_script_index(words);
    if (runs_in_this_environment(check->submission))
        return ODDS_CERTAIN;
    return index >= 0 && is_read_from_this_dir(check->submission, words->items[index]) &&
                   access(words->items[index], F_OK) < 0
               ? ODDS_LIKELY
               : ODDS_UNKNOWN;
}

static bool check_command(const struct rec_preflight *check, struct error *error)
{
    const struct submission *submission = check->submission;
    const struct rec_command *command = check->command;
    struct job_spec spec = {.arena = submission->arena,
                            .inherited = env_from(submission->arena, environ)};
    if (submission->job.python)
        env_set(&spec.inherited, "PYTHON_EXEC", submission->job.python);
    if (!command->source)
        return true;
    if (rec_command_resolve(&spec, &submission->launcher_options, &command->words, error))
        return true;
    enum error_kind kind = error->kind;
    value_error(command->source, error, "%s", arena_strdup(submission->arena, error->message));
    error->kind = kind;
    return tolerate(check, odds_without_command(check), error);
}

/* PaddleRec's trainer reads config.yaml itself, and so goes by the workspace as it is written. */
static void warn_of_workspace(const struct rec_preflight *check)
{
    const struct rec_config *config = check->runner->config;
    const struct value *source = value_get(config->root, "workspace");
    if (rec_uploads_needed(check->submission) && check->command->needs_paddlerec &&
        (*config->workspace == '/' || text_starts(config->workspace, "..")))
        log_warning("%s:%d: the workspace %s must be at that path on every node; one below the "
                    "current directory would be uploaded with the job",
                    source->file, source->line, config->workspace);
}

static void warn_if_no_gpu(const struct rec_runner *runner)
{
    struct arena *arena = runner->config->arena;
    const struct value *source = value_get(runner->keys, "device");
    struct env env = env_from(arena, environ);
    if (runner->on_gpu && runner->engine != ENGINE_CLUSTER &&
        devices_find(arena, &env).labels.count == 0)
        log_warning("warning: %s:%d: %s asks for a GPU, and none was found on this machine",
                    source->file, source->line, runner->name);
}

bool rec_preflight_check(const struct rec_preflight *check, struct error *error)
{
    const struct rec_runner *runner = check->runner;
    for (int i = 0; i < runner->phase_count; i++) {
        const struct value *dataset = rec_runner_new_dataset(runner, i);
        if (!check_model(check, runner->phases[i].keys, error) ||
            (dataset && !check_data(check, dataset, error)))
            return false;
    }
    warn_of_workspace(check);
    warn_if_no_gpu(runner);
    if (!check_package(check, error))
        return false;
    return check_command(check, error);
}
