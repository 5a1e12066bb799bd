#include "submit/paddlerec/engine.h"

#include "base/log.h"
#include "base/text.h"
#include "job/paddle/paddle.h"
#include "submit/back_end.h"
#include "submit/interrupts.h"
#include "submit/paddlerec/inputs.h"
#include "submit/paddlerec/master.h"
#include "submit/paddlerec/package.h"
#include "submit/paddlerec/packing.h"
#include "submit/paddlerec/resolved.h"
#include "submit/paddlerec/worker.h"
#include "submit/submit.h"

#include <stdlib.h>
#include <strings.h>

/* One runner on its way. Each is prepared from nothing, so none has another's variables. */
struct turn {
    struct runner runner;
    struct submission submission;
    struct master master;
    bool is_workers; /* this process is one of the runner's own */
};

static bool refuse_paddlecloud(const struct submission *submission, struct error *error)
{
    return fail_invalid(
        error,
        "%s: PaddleCloud is a closed service, which Longboat cannot submit to; run this "
        "job elsewhere with --on local, ssh, slurm or kubernetes",
        submission->file->file);
}

static struct strlist launcher_argv(const struct turn *turn, const struct program *program)
{
    const struct runner *runner = &turn->runner;
    struct arena *arena = runner->config->arena;
    struct strlist line = {0};
    strlist_add(arena, &line, "run");
    strlist_add(arena, &line, "--compat=paddlerec");
    /* An infer runner must not empty the logs of the training before it. */
    if (runner->engine == ENGINE_SINGLE)
        strlist_add(
            arena, &line,
            arena_printf(arena, "--log_dir=logs/%s", text_as_file_name(arena, runner->name)));
    else if (!runner->is_collective)
        strlist_add(arena, &line, "--run_mode=ps");
    if (runner->engine == ENGINE_LOCAL_CLUSTER && runner->on_gpu &&
        value_get(runner->keys, "selected_gpus"))
        strlist_add(arena, &line,
                    arena_printf(arena, "--devices=%s", strlist_join(arena, &runner->gpus, ",")));
    strlist_add(arena, &line, "--");
    for (int i = 0; i < program->words.count; i++)
        strlist_add(arena, &line, program->words.items[i]);
    return line;
}

static struct topology local_shape(const struct runner *runner)
{
    if (runner->engine == ENGINE_SINGLE || runner->is_collective)
        return (struct topology){.workers = runner->workers};
    return (struct topology){.servers = runner->servers, .trainers = runner->workers};
}

static void mention_unused_counts(const struct runner *runner, const struct topology *topology)
{
    const struct value *count = value_get(runner->keys, "worker_num");
    count = count ? count : value_get(runner->keys, "server_num");
    if (count && !topology->nodes && !topology->servers && !topology->trainers &&
        !topology->workers)
        log_info("%s:%d: %s counts only in a local cluster; for this one, give the backend "
                 "file servers and trainers, or nodes",
                 count->file, count->line, count->key);
}

static bool begin(struct turn *turn, const struct submit_request *request, struct error *error)
{
    const struct runner *runner = &turn->runner;
    struct submission *submission = &turn->submission;
    bool is_cluster = runner->engine == ENGINE_CLUSTER;
    turn->master = (struct master){submission, runner, runner->is_collective,
                                   .splits_data = runner->engine == ENGINE_LOCAL_CLUSTER};
    if (!submission_begin(submission, request, is_cluster, error) ||
        (is_cluster && !master_read(&turn->master, error)))
        return false;
    if (is_cluster) {
        env_set(&submission->job.variables, "PADDLEREC_CLUSTER_TYPE",
                turn->master.splits_data ? "K8S" : "MPI");
        mention_unused_counts(runner, &submission->job.topology);
    }
    submission->name = submission->name ? submission->name : runner->name;
    return true;
}

static bool prepare(struct turn *turn, const struct submit_request *request,
                    enum strictness strictness, struct error *error)
{
    struct runner *runner = &turn->runner;
    struct submission *submission = &turn->submission;
    struct program program;
    const struct inputs inputs = {submission, runner, &program, strictness};
    if (!begin(turn, request, error))
        return false;
    if (!submission->back_end && strictness != WARN_OF_ALL)
        return refuse_paddlecloud(submission, error);
    const char *config_path = packing_config_path(submission, runner->config);
    if (!program_choose(runner, submission->start_cmd, config_path, &program, error) ||
        !inputs_check(&inputs, error))
        return false;
    packing_add_code(submission, runner, &program);
    worker_set_variables(runner, &submission->job.variables);
    if (runner->engine != ENGINE_CLUSTER)
        submission->job.topology = local_shape(runner);
    struct strlist line = launcher_argv(turn, &program);
    if (submission->back_end && !submission_resolve(submission, &line, error))
        return false;
    packing_warn_of_data_left(submission, runner);
    submission->config = resolved_text(runner, &submission->file_set, turn->master.splits_data);
    return true;
}

static bool read_runner(struct turn *turn, const struct config *config, const char *name,
                        struct error *error)
{
    bool is_read = runner_read(config, name, &turn->runner, error);
    turn->is_workers = turn->runner.engine == ENGINE_CLUSTER && worker_role_is_ours();
    return is_read;
}

/* Quietly, since each is prepared again when its turn comes and its data is there. */
static bool rehearse(const struct submit_request *request, const struct config *config,
                     const struct strlist *modes, struct error *error)
{
    struct submit_request rehearsal = *request;
    rehearsal.dry_run = true;
    bool is_sound = true;
    log_set_level(LOG_LEVEL_ERROR);
    for (int i = 0; is_sound && i < modes->count; i++) {
        struct turn turn;
        is_sound =
            read_runner(&turn, config, modes->items[i], error) &&
            (turn.is_workers ? request->dry_run || worker_check(&turn.runner, false, error)
                             : prepare(&turn, &rehearsal,
                                       request->dry_run ? WARN_OF_ALL : WARN_OF_DATA, error));
    }
    log_set_level(LOG_LEVEL_INFO);
    return is_sound;
}

static int take_turn(const struct submit_request *request, const struct config *config,
                     const char *name, bool is_last)
{
    struct turn turn;
    struct error error;
    if (!read_runner(&turn, config, name, &error))
        return error_report(&error);
    if (turn.is_workers && !request->dry_run)
        return worker_run(&turn.runner, is_last);
    if (turn.is_workers)
        return worker_check(&turn.runner, true, &error) ? 0 : error_report(&error);
    if (!prepare(&turn, request, request->dry_run ? WARN_OF_ALL : REFUSE_ALL, &error))
        return error_report(&error);
    if (turn.runner.engine == ENGINE_CLUSTER)
        master_print(&turn.master);
    worker_print(&turn.submission.job.variables, table_stream(request));
    if (request->dry_run)
        resolved_print(&turn.runner, &turn.submission.file_set);
    if (turn.submission.back_end)
        return submission_run(&turn.submission);
    log_info("Longboat cannot submit to PaddleCloud; --on local, ssh, slurm or kubernetes "
             "runs this job elsewhere");
    return 0;
}

static const char *find_package(const struct submit_request *request)
{
    const struct value *python = value_get(request->backend, "python");
    const char *base = package_base(request->arena, NULL, &(struct strlist){0});
    return base || !python ? base
                           : package_base(request->arena, python->text, &(struct strlist){0});
}

static bool find_workspace(const struct submit_request *request, struct config *config,
                           struct error *error)
{
    if (!package_names(config->workspace))
        return true;
    config->package_base = find_package(request);
    if (!config->package_base) {
        value_complain(value_get(config->root, "workspace"), error,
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

static bool read_config(const struct submit_request *request, struct config *config,
                        struct error *error)
{
    struct arena *arena = request->arena;
    const char *path = request->model;
    const struct value *root;
    if (package_names(path)) {
        const char *base = find_package(request);
        if (!base)
            return fail_invalid(error,
                                "%s names a model of PaddleRec's package, which is not on this "
                                "machine; " PACKAGE_ADVICE,
                                path);
        path = arena_printf(arena, "%s/config.yaml", package_dir(arena, base, path));
    }
    return document_read(arena, path, &root, error) && config_take(arena, root, config, error) &&
           find_workspace(request, config, error);
}

/* A worker whose start_cmd is `longboat submit` runs only the runner that was submitted. */
static const char *chosen_mode(const struct submit_request *request)
{
    return !request->mode && worker_role_is_ours() && getenv("LONGBOAT_SUBMISSION") ? getenv("mode")
                                                                                    : request->mode;
}

static struct strlist cluster_runners(const struct config *config)
{
    struct strlist names = {0};
    for (int i = 0; i < config->runners->count; i++) {
        const struct value *class = value_get(config->runners->items[i], "class");
        if (class && strcasecmp(class->text, "cluster_train") == 0)
            strlist_add(config->arena, &names, config->runners->items[i]->key);
    }
    return names;
}

/* Or a job that was meant for a cluster would train on its login node. */
static bool check_for_cluster(const struct submit_request *request, const struct config *config,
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
        return value_refuse(value_get(config->root, "mode"), error,
                            "this would run on this machine, since only a runner of the class "
                            "cluster_train goes to %s; %s. To run it here, name no back end",
                            back_end->name, advice);
    if (back_end != &local_back_end || request->backend)
        log_warning("this job runs on this machine: only a runner of the class cluster_train "
                    "goes to a back end; %s",
                    advice);
    return true;
}

static bool read_modes(const struct submit_request *request, const struct config *config,
                       struct strlist *modes, struct error *error)
{
    if (!config_modes(config, chosen_mode(request), modes, error))
        return false;
    if (modes->count > 1 && request->detached)
        return value_refuse(
            value_get(config->root, "mode"), error,
            "--detach starts one job, and these %d run one after another; choose one with --mode",
            modes->count);
    return (worker_role_is_ours() || check_for_cluster(request, config, modes, error)) &&
           (modes->count == 1 || rehearse(request, config, modes, error));
}

int engine_submit(const struct submit_request *request)
{
    struct config config;
    struct strlist modes = {0};
    struct error error;
    if (!read_config(request, &config, &error) || !read_modes(request, &config, &modes, &error))
        return error_report(&error);
    for (int i = 0; i < modes.count; i++) {
        if (modes.count > 1)
            log_info("mode %d of %d: %s", i + 1, modes.count, modes.items[i]);
        bool is_last = i == modes.count - 1;
        int status = take_turn(request, &config, modes.items[i], is_last);
        int signal = status || is_last ? 0 : interrupts_take();
        fflush(stdout);
        if ((status || signal) && !is_last)
            log_info("%s and what follows it will not run", modes.items[i + 1]);
        if (status || signal)
            return status ? status : STATUS_SIGNAL_BASE + signal;
    }
    return 0;
}

/* A line that cannot be read is refused later. The script's own arguments say nothing. */
static bool is_collective_line(struct arena *arena, const struct strlist *line)
{
    struct options options;
    if (line->count < 2 || !text_equal(line->items[0], "run"))
        return line->count > 0 && text_equal(line->items[0], "torchrun");
    return options_parse(&options, arena, paddle_options, line->items + 1, &(struct error){0}) &&
           (option(&options, "nproc_per_node")->source || option(&options, "devices")->source);
}

bool master_prepare(struct submission *submission, const struct strlist *line, struct error *error)
{
    const struct submit_request *request = submission->request;
    struct master master = {submission, NULL, is_collective_line(request->arena, line)};
    if (!master_read(&master, error))
        return false;
    if (!submission->back_end && !request->dry_run)
        return refuse_paddlecloud(submission, error);
    if (submission->file && (request->dry_run || master.is_upstreams))
        master_print(&master);
    return true;
}
