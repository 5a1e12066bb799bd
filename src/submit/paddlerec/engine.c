#include "submit/paddlerec/engine.h"

#include "base/file_tree.h"
#include "base/log.h"
#include "base/text.h"
#include "job/devices.h"
#include "job/paddle/paddle.h"
#include "submit/back_end.h"
#include "submit/interrupts.h"
#include "submit/paddlerec/config_json.h"
#include "submit/paddlerec/master.h"
#include "submit/paddlerec/uploads.h"
#include "submit/paddlerec/worker.h"
#include "submit/submit.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define PACKAGE_PREFIX "paddlerec."

enum preflight_mode {
    PREFLIGHT_WARN,      /* in a dry run: every problem is a warning */
    PREFLIGHT_SKIP_DATA, /* an earlier runner, which has not run yet, may produce the data */
    PREFLIGHT_STRICT,
};

/* One runner and its submission. Each is prepared afresh, so none has another's variables. */
struct rec_run {
    struct rec_runner runner;
    struct submission submission;
    struct rec_master master;
    struct rec_command command;
    enum preflight_mode mode;
    bool is_worker; /* this process is one of the runner's workers, and not its submitter */
};

/* Preflight: that the data, models and command exist, as far as this machine can tell. A problem
 * is an error only if the job is certain to fail on it. */

#define RELATIVE_PATH_HINT "; a relative path starts from the current directory"

/* That the job fails because of something that is missing on this machine. */
enum failure_likelihood {
    LIKELIHOOD_UNKNOWN,
    LIKELIHOOD_LIKELY,
    LIKELIHOOD_CERTAIN,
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
static bool tolerate(struct rec_run *run, enum failure_likelihood likelihood,
                     const struct error *error)
{
    if (run->mode == PREFLIGHT_WARN || likelihood == LIKELIHOOD_LIKELY)
        log_warning("warning: %s", error->message);
    return run->mode == PREFLIGHT_WARN || likelihood != LIKELIHOOD_CERTAIN;
}

/* A single command may fetch its data, or need none. A link may lead to each node's own disk. */
static enum failure_likelihood likelihood_without_data(struct rec_run *run, const char *path)
{
    enum rec_engine engine = run->runner.engine;
    bool is_needed = engine == ENGINE_LOCAL_CLUSTER || run->command.needs_paddlerec;
    if (run->mode != PREFLIGHT_STRICT || !is_read_from_this_dir(&run->submission, path))
        return LIKELIHOOD_UNKNOWN;
    if (is_needed && runs_in_this_environment(&run->submission))
        return LIKELIHOOD_CERTAIN;
    return engine == ENGINE_CLUSTER ? LIKELIHOOD_LIKELY : LIKELIHOOD_UNKNOWN;
}

static bool check_data(struct rec_run *run, const struct value *dataset, struct error *error)
{
    struct rec_runner *runner = &run->runner;
    const struct value *source = value_get(dataset, "data_path");
    const char *path = rec_config_path(runner->config, dataset, "data_path");
    enum failure_likelihood likelihood = likelihood_without_data(run, path);
    struct strlist files;
    struct error cause;
    if (likelihood == LIKELIHOOD_UNKNOWN && run->mode != PREFLIGHT_WARN)
        return true;
    bool is_listed = file_tree_list(&files, runner->config->arena, path, &cause);
    if (is_listed && files.count > 0) {
        if (runner->engine != ENGINE_LOCAL_CLUSTER || files.count >= runner->workers)
            return true;
        log_info("%s has only %d data file%s, so %s runs %d trainer%s, not %d", path, files.count,
                 plural(files.count), runner->name, files.count, plural(files.count),
                 runner->workers);
        runner->workers = files.count;
        runner->gpus.count = runner->on_gpu ? files.count : runner->gpus.count;
        return true;
    }
    if (is_listed)
        value_error(source, error, "the directory %s has no data files", path);
    else if (access(path, F_OK) == 0)
        value_error(source, error, "%s", cause.message);
    else
        value_error(source, error, "cannot read the data directory %s: %s%s", path, strerror(errno),
                    *path == '/' ? "" : RELATIVE_PATH_HINT);
    return tolerate(run, likelihood, error);
}

static bool check_model(struct rec_run *run, const struct value *phase, struct error *error)
{
    const char *path = rec_config_path(run->runner.config, phase, "model");
    if (!path || access(path, R_OK) == 0)
        return true;
    value_error(value_get(phase, "model"), error, "cannot read the model %s: %s%s", path,
                strerror(errno), *path == '/' ? "" : RELATIVE_PATH_HINT);
    bool is_needed = run->command.needs_paddlerec && is_read_from_this_dir(&run->submission, path);
    return tolerate(run, is_needed ? LIKELIHOOD_CERTAIN : LIKELIHOOD_UNKNOWN, error);
}

static bool check_package(struct rec_run *run, struct error *error)
{
    struct submission *submission = &run->submission;
    const struct rec_config *config = run->runner.config;
    bool is_here = runs_in_this_environment(submission);
    if (!run->command.needs_paddlerec || config->package_base ||
        (!is_here && run->mode != PREFLIGHT_WARN))
        return true;
    const char *base =
        rec_package_base(config->arena, submission->job.python, &submission->launcher_options);
    if (base && is_here)
        env_set(&submission->job.variables, "PACKAGE_BASE", base);
    if (base)
        return true;
    value_error(run->runner.keys, error,
                "PaddleRec's trainer is not on this machine; " PACKAGE_ADVICE
                ", or give the runner a 'command'");
    return tolerate(run, is_here ? LIKELIHOOD_CERTAIN : LIKELIHOOD_UNKNOWN, error);
}

/* The nodes may have another Python, and other programs, but probably not another script. */
static enum failure_likelihood likelihood_without_command(struct rec_run *run)
{
    const struct strlist *words = &run->command.words;
    int index = rec_command_script_index(words);
    if (runs_in_this_environment(&run->submission))
        return LIKELIHOOD_CERTAIN;
    return index >= 0 && is_read_from_this_dir(&run->submission, words->items[index]) &&
                   access(words->items[index], F_OK) < 0
               ? LIKELIHOOD_LIKELY
               : LIKELIHOOD_UNKNOWN;
}

static bool check_command(struct rec_run *run, struct error *error)
{
    const struct submission *submission = &run->submission;
    const struct rec_command *command = &run->command;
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
    return tolerate(run, likelihood_without_command(run), error);
}

/* PaddleRec's trainer reads config.yaml itself, and so goes by the workspace as it is written. */
static void warn_of_workspace(struct rec_run *run)
{
    const struct rec_config *config = run->runner.config;
    const struct value *source = value_get(config->root, "workspace");
    if (rec_uploads_needed(&run->submission) && run->command.needs_paddlerec &&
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

/* Also lowers a local cluster's workers to the number of its data files. */
static bool preflight(struct rec_run *run, struct error *error)
{
    const struct rec_runner *runner = &run->runner;
    for (int i = 0; i < runner->phase_count; i++) {
        const struct value *dataset = rec_runner_new_dataset(runner, i);
        if (!check_model(run, runner->phases[i].keys, error) ||
            (dataset && !check_data(run, dataset, error)))
            return false;
    }
    warn_of_workspace(run);
    warn_if_no_gpu(runner);
    if (!check_package(run, error))
        return false;
    return check_command(run, error);
}

/* From a runner to a submission */

static bool fail_paddlecloud(const struct submission *submission, struct error *error)
{
    return fail_invalid(
        error,
        "%s: PaddleCloud is a closed service, which Longboat cannot submit to; run this "
        "job elsewhere with --on local, ssh, slurm or kubernetes",
        submission->file->file);
}

static struct strlist launcher_argv(const struct rec_run *run)
{
    const struct rec_runner *runner = &run->runner;
    struct arena *arena = runner->config->arena;
    struct strlist argv = {0};
    strlist_add(arena, &argv, "run");
    strlist_add(arena, &argv, "--compat=paddlerec");
    /* An infer runner must not empty the logs of the training before it. */
    if (runner->engine == ENGINE_SINGLE)
        strlist_add(
            arena, &argv,
            arena_printf(arena, "--log_dir=logs/%s", text_as_file_name(arena, runner->name)));
    else if (!runner->is_collective)
        strlist_add(arena, &argv, "--run_mode=ps");
    if (runner->engine == ENGINE_LOCAL_CLUSTER && runner->on_gpu &&
        value_get(runner->keys, "selected_gpus"))
        strlist_add(arena, &argv,
                    arena_printf(arena, "--devices=%s", strlist_join(arena, &runner->gpus, ",")));
    strlist_add(arena, &argv, "--");
    strlist_extend(arena, &argv, &run->command.words);
    return argv;
}

static void log_unused_counts(const struct rec_runner *runner, const struct topology *topology)
{
    const struct value *count = value_get(runner->keys, "worker_num");
    count = count ? count : value_get(runner->keys, "server_num");
    if (count && !topology->nodes && !topology->servers && !topology->trainers &&
        !topology->workers)
        log_info("%s:%d: %s counts only in a local cluster; for this one, give the backend "
                 "file servers and trainers, or nodes",
                 count->file, count->line, count->key);
}

static bool begin_submission(struct rec_run *run, const struct submit_request *request,
                             struct error *error)
{
    const struct rec_runner *runner = &run->runner;
    struct submission *submission = &run->submission;
    bool is_cluster = runner->engine == ENGINE_CLUSTER;
    run->master = (struct rec_master){.submission = submission,
                                      .runner = runner,
                                      .is_collective = runner->is_collective,
                                      .splits_data = runner->engine == ENGINE_LOCAL_CLUSTER};
    if (!submission_read_backend_file(submission, request, is_cluster, error))
        return false;
    if (is_cluster) {
        if (!rec_master_read(&run->master, error))
            return false;
        env_set(&submission->job.variables, "PADDLEREC_CLUSTER_TYPE",
                run->master.splits_data ? "K8S" : "MPI");
        log_unused_counts(runner, &submission->job.topology);
    }
    submission->name = submission->name ? submission->name : runner->name;
    return true;
}

static bool prepare_submission(struct rec_run *run, const struct submit_request *request,
                               enum preflight_mode mode, struct error *error)
{
    struct rec_runner *runner = &run->runner;
    struct submission *submission = &run->submission;
    run->mode = mode;
    if (!begin_submission(run, request, error))
        return false;
    if (!submission->back_end && mode != PREFLIGHT_WARN)
        return fail_paddlecloud(submission, error);
    const char *config_path = rec_uploads_config_path(submission, runner->config);
    if (!rec_command_choose(runner, submission->start_cmd, config_path, &run->command, error) ||
        !preflight(run, error))
        return false;
    rec_uploads_add_code(submission, runner, &run->command);
    rec_worker_set_variables(runner, &submission->job.variables);
    if (runner->engine == ENGINE_LOCAL_CLUSTER && !runner->is_collective)
        submission->job.topology =
            (struct topology){.servers = runner->servers, .trainers = runner->workers};
    else if (runner->engine != ENGINE_CLUSTER)
        submission->job.topology = (struct topology){.workers = runner->workers};
    struct strlist argv = launcher_argv(run);
    if (submission->back_end && !submission_resolve(submission, &argv, error))
        return false;
    rec_uploads_warn_of_data(submission, runner);
    submission->config = rec_config_json(runner, &submission->file_set, run->master.splits_data);
    return true;
}

static bool read_runner(struct rec_run *run, const struct rec_config *config, const char *name,
                        struct error *error)
{
    if (!rec_runner_read(config, name, &run->runner, error))
        return false;
    run->is_worker = run->runner.engine == ENGINE_CLUSTER && rec_is_worker();
    return true;
}

static bool check_mode(const struct submit_request *request, const struct rec_config *config,
                       const char *name, struct error *error)
{
    struct rec_run run;
    if (!read_runner(&run, config, name, error))
        return false;
    if (run.is_worker && request->dry_run)
        return true;
    if (run.is_worker)
        return rec_worker_check(&run.runner, false, error);
    struct submit_request dry = *request;
    dry.dry_run = true;
    return prepare_submission(&run, &dry, request->dry_run ? PREFLIGHT_WARN : PREFLIGHT_SKIP_DATA,
                              error);
}

/* So that a mistake in the last runner is found before the first has trained for hours. It logs no
 * warnings, since each runner is prepared again just before it runs. */
static bool check_all_modes(const struct submit_request *request, const struct rec_config *config,
                            const struct strlist *modes, struct error *error)
{
    bool ok = true;
    log_set_level(LOG_LEVEL_ERROR);
    for (int i = 0; ok && i < modes->count; i++)
        ok = check_mode(request, config, modes->items[i], error);
    log_set_level(LOG_LEVEL_INFO);
    return ok;
}

static int run_mode(const struct submit_request *request, const struct rec_config *config,
                    const char *name, bool is_last)
{
    struct rec_run run;
    struct error error;
    if (!read_runner(&run, config, name, &error))
        return error_report(&error);
    if (run.is_worker && !request->dry_run)
        return rec_worker_run(&run.runner, is_last);
    if (run.is_worker)
        return rec_worker_check(&run.runner, true, &error) ? 0 : error_report(&error);
    if (!prepare_submission(&run, request, request->dry_run ? PREFLIGHT_WARN : PREFLIGHT_STRICT,
                            &error))
        return error_report(&error);
    if (run.runner.engine == ENGINE_CLUSTER)
        rec_master_print(&run.master);
    rec_worker_print(&run.submission.job.variables, rec_table_stream(request));
    if (request->dry_run)
        rec_config_print(&run.runner, &run.submission.file_set);
    if (run.submission.back_end)
        return submission_run(&run.submission);
    log_info("Longboat cannot submit to PaddleCloud; --on local, ssh, slurm or kubernetes "
             "runs this job elsewhere");
    return 0;
}

/* The file and its modes */

/* Whether it is such as "paddlerec.models.rank.dnn", which names a directory in the package. */
static bool is_package_name(const char *name)
{
    return text_starts(name, PACKAGE_PREFIX) && access(name, F_OK) < 0;
}

static const char *package_dir(struct arena *arena, const char *base, const char *name)
{
    char *below = arena_strdup(arena, name + strlen(PACKAGE_PREFIX));
    for (char *dot = below; (dot = strchr(dot, '.'));)
        *dot = '/';
    return arena_printf(arena, "%s/%s", base, below);
}

static const char *find_package(const struct submit_request *request)
{
    const struct value *python = value_get(request->backend, "python");
    const char *base = rec_package_base(request->arena, NULL, &(struct strlist){0});
    return base || !python ? base
                           : rec_package_base(request->arena, python->text, &(struct strlist){0});
}

static bool find_workspace(const struct submit_request *request, struct rec_config *config,
                           struct error *error)
{
    if (!is_package_name(config->workspace))
        return true;
    config->package_base = find_package(request);
    if (!config->package_base) {
        value_error(value_get(config->root, "workspace"), error,
                    "this names a directory of PaddleRec's package, which is not on this "
                    "machine; " PACKAGE_ADVICE);
        if (!request->dry_run)
            return false;
        log_warning("warning: %s", error->message);
    }
    config->workspace =
        package_dir(request->arena, config->package_base ? config->package_base : "$PACKAGE_BASE",
                    config->workspace);
    return true;
}

static bool read_config(const struct submit_request *request, struct rec_config *config,
                        struct error *error)
{
    struct arena *arena = request->arena;
    const char *path = request->model;
    const struct value *root;
    if (is_package_name(path)) {
        const char *base = find_package(request);
        if (!base)
            return fail_invalid(error,
                                "%s names a model of PaddleRec's package, which is not on this "
                                "machine; " PACKAGE_ADVICE,
                                path);
        path = arena_printf(arena, "%s/config.yaml", package_dir(arena, base, path));
    }
    if (!document_read(arena, path, &root, error) || !rec_config_read(arena, root, config, error))
        return false;
    return find_workspace(request, config, error);
}

/* Keeps a job that was meant for a cluster from training on its login node. */
static bool check_for_cluster(const struct submit_request *request, const struct rec_config *config,
                              const struct strlist *modes, struct error *error)
{
    struct strlist runners = {0}; /* those of the class cluster_train */
    for (int i = 0; i < config->runners->count; i++) {
        const struct value *keys = config->runners->items[i], *class = value_get(keys, "class");
        if (!class || strcasecmp(class->text, "cluster_train") != 0)
            continue;
        if (strlist_find(modes, keys->key) >= 0)
            return true;
        strlist_add(config->arena, &runners, keys->key);
    }
    const struct back_end *back_end = request_back_end(request);
    if (!back_end && !request->backend)
        return true;
    const char *advice = runners.count
                             ? arena_printf(config->arena, "choose one with --mode %.300s",
                                            strlist_join(config->arena, &runners, " or "))
                             : "the file has none";
    if (back_end && back_end != &local_back_end && !request->dry_run && !request->mode)
        return value_fail(value_get(config->root, "mode"), error,
                          "this would run on this machine, since only a runner of the class "
                          "cluster_train goes to %s; %s. To run it here, name no back end",
                          back_end->name, advice);
    if (back_end != &local_back_end || request->backend)
        log_warning("this job runs on this machine: only a runner of the class cluster_train "
                    "goes to a back end; %s",
                    advice);
    return true;
}

static bool read_modes(const struct submit_request *request, const struct rec_config *config,
                       struct strlist *modes, struct error *error)
{
    /* A worker whose start_cmd is `longboat submit` runs only the runner that was submitted. */
    bool is_submitted = !request->mode && rec_is_worker() && getenv("LONGBOAT_SUBMISSION");
    if (!rec_config_modes(config, is_submitted ? getenv("mode") : request->mode, modes, error))
        return false;
    if (modes->count > 1 && request->detached)
        return value_fail(
            value_get(config->root, "mode"), error,
            "--detach starts one job, and these %d run one after another; choose one with --mode",
            modes->count);
    if (!rec_is_worker() && !check_for_cluster(request, config, modes, error))
        return false;
    if (modes->count == 1)
        return true;
    return check_all_modes(request, config, modes, error);
}

int engine_submit(const struct submit_request *request)
{
    struct rec_config config;
    struct strlist modes = {0};
    struct error error;
    if (!read_config(request, &config, &error) || !read_modes(request, &config, &modes, &error))
        return error_report(&error);
    for (int i = 0; i < modes.count; i++) {
        if (modes.count > 1)
            log_info("mode %d of %d: %s", i + 1, modes.count, modes.items[i]);
        bool is_last = i == modes.count - 1;
        int status = run_mode(request, &config, modes.items[i], is_last);
        int signal = status || is_last ? 0 : interrupts_take();
        fflush(stdout);
        if ((status || signal) && !is_last)
            log_info("%s and what follows it will not run", modes.items[i + 1]);
        if (status || signal)
            return status ? status : STATUS_SIGNAL_BASE + signal;
    }
    return 0;
}

/* A line that cannot be parsed is rejected later. The script's own arguments do not count. */
static bool is_collective_line(struct arena *arena, const struct strlist *argv)
{
    struct options options;
    if (argv->count < 2 || !text_equal(argv->items[0], "run"))
        return argv->count > 0 && !text_equal(argv->items[0], "run") &&
               is_launcher_command(argv->items[0]);
    if (!options_parse(&options, arena, paddle_options, argv->items + 1, &(struct error){0}))
        return false;
    return option(&options, "nproc_per_node")->source || option(&options, "devices")->source;
}

bool master_prepare(struct submission *submission, const struct strlist *argv, struct error *error)
{
    const struct submit_request *request = submission->request;
    struct rec_master master = {.submission = submission,
                                .is_collective = is_collective_line(request->arena, argv)};
    if (!rec_master_read(&master, error))
        return false;
    if (!submission->back_end && !request->dry_run)
        return fail_paddlecloud(submission, error);
    if (submission->file && (request->dry_run || master.has_paddlerec_keys))
        rec_master_print(&master);
    return true;
}
