#include "submit/paddlerec/engine.h"

#include "base/log.h"
#include "base/text.h"
#include "job/paddle/paddle.h"
#include "submit/back_end.h"
#include "submit/interrupts.h"
#include "submit/paddlerec/config_json.h"
#include "submit/paddlerec/master.h"
#include "submit/paddlerec/preflight.h"
#include "submit/paddlerec/uploads.h"
#include "submit/paddlerec/worker.h"
#include "submit/submit.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define PACKAGE_PREFIX "paddlerec."

/* One runner and its submission. Each is prepared afresh, so none has another's variables. */
struct rec_run {
    struct rec_runner runner;
    struct submission submission;
    struct rec_master master;
    bool is_worker; /* this process is one of the runner's workers, and not its submitter */
};

static bool fail_paddlecloud(const struct submission *submission, struct error *error)
{
    return fail_invalid(
        error,
        "%s: PaddleCloud is a closed service, which Longboat cannot submit to; run this "
        "job elsewhere with --on local, ssh, slurm or kubernetes",
        submission->file->file);
}

static struct strlist launcher_argv(const struct rec_run *run, const struct rec_command *command)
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
    strlist_extend(arena, &argv, &command->words);
    return argv;
}

static struct topology local_topology(const struct rec_runner *runner)
{
    if (runner->engine == ENGINE_SINGLE || runner->is_collective)
        return (struct topology){.workers = runner->workers};
    return (struct topology){.servers = runner->servers, .trainers = runner->workers};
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
    if (!submission_begin(submission, request, is_cluster, error))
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
    struct rec_command command;
    const struct rec_preflight check = {
        .submission = submission, .runner = runner, .command = &command, .mode = mode};
    if (!begin_submission(run, request, error))
        return false;
    if (!submission->back_end && mode != PREFLIGHT_WARN)
        return fail_paddlecloud(submission, error);
    const char *config_path = rec_uploads_config_path(submission, runner->config);
    if (!rec_command_choose(runner, submission->start_cmd, config_path, &command, error) ||
        !rec_preflight_check(&check, error))
        return false;
    rec_uploads_add_code(submission, runner, &command);
    rec_worker_set_variables(runner, &submission->job.variables);
    if (runner->engine != ENGINE_CLUSTER)
        submission->job.topology = local_topology(runner);
    struct strlist argv = launcher_argv(run, &command);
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

/* A worker whose start_cmd is `longboat submit` runs only the runner that was submitted. */
static const char *chosen_mode(const struct submit_request *request)
{
    return !request->mode && rec_is_worker() && getenv("LONGBOAT_SUBMISSION") ? getenv("mode")
                                                                              : request->mode;
}

static struct strlist cluster_runners(const struct rec_config *config)
{
    struct strlist names = {0};
    for (int i = 0; i < config->runners->count; i++) {
        const struct value *class = value_get(config->runners->items[i], "class");
        if (class && strcasecmp(class->text, "cluster_train") == 0)
            strlist_add(config->arena, &names, config->runners->items[i]->key);
    }
    return names;
}

/* Keeps a job that was meant for a cluster from training on its login node. */
static bool check_for_cluster(const struct submit_request *request, const struct rec_config *config,
                              const struct strlist *modes, struct error *error)
{
    struct strlist runners = cluster_runners(config);
    const struct back_end *back_end = request_back_end(request);
    for (int i = 0; i < modes->count; i++)
        if (strlist_find(&runners, modes->items[i]) >= 0)
            return true;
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
    if (!rec_config_modes(config, chosen_mode(request), modes, error))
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
        return argv->count > 0 && text_equal(argv->items[0], "torchrun");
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
