#include "submit/paddlerec/worker.h"

#include "base/files.h"
#include "base/text.h"
#include "job/command.h"
#include "submit/interrupts.h"
#include "submit/node.h"
#include "submit/paddlerec/program.h"
#include "submit/paddlerec/resolved.h"
#include "submit/paddlerec/table.h"
#include "submit/shell_words.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

/* Names the runner that a worker has started, so that its command cannot start it again. */
#define RUNNING "LONGBOAT_WORKER_OF"

static void set_local_cluster(const struct runner *runner, struct env *variables)
{
    env_set_int(variables, "server_num", runner->servers);
    env_set_int(variables, "worker_num", runner->workers);
    env_set(variables, "CPU_NUM", "2");
    if (runner->on_gpu)
        env_set(variables, "selected_gpus", strlist_join(variables->arena, &runner->gpus, ","));
}

static void set_devices(const struct runner *runner, struct env *variables)
{
    if (runner->engine == ENGINE_SINGLE && runner->on_gpu)
        env_set(variables, "FLAGS_selected_gpus", runner->gpus.items[0]);
    if (runner->is_collective && runner->uses_gloo)
        env_set(variables, "PADDLE_DISTRI_BACKEND", "gloo");
    /* Or the launcher would start a worker for each GPU that the machine happens to have. */
    if (runner->is_collective && !runner->on_gpu)
        env_set(variables, "CUDA_VISIBLE_DEVICES", "");
}

void worker_set_variables(const struct runner *runner, struct env *variables)
{
    const struct config *config = runner->config;
    const struct value *typed_mode = value_get(runner->keys, "fleet_mode");
    bool is_single = runner->engine == ENGINE_SINGLE, is_cluster = runner->engine == ENGINE_CLUSTER;
    if (is_cluster && !env_get_or(variables, "CPU_NUM", NULL))
        env_set_int(variables, "CPU_NUM", runner->most_threads);
    if (config->package_base)
        env_set(variables, "PACKAGE_BASE", config->package_base);
    env_set(variables, "mode", runner->name);
    env_set(variables, "workspace", value_get(config->root, "workspace")->text);
    env_set(variables, "fleet_mode",
            !is_single                        ? runner_fleet_mode(runner)
            : typed_mode && *typed_mode->text ? typed_mode->text
                                              : runner->fleet_mode);
    env_set(variables, "train.trainer.trainer", config_expand(config, runner->trainer_class));
    env_set(variables, "train.trainer.executor_mode", runner->infers ? "infer" : "train");
    env_set(variables, "train.trainer.threads", is_cluster ? env_get(variables, "CPU_NUM") : "2");
    env_set(variables, "train.trainer.platform", "LINUX");
    env_set(variables, "train.trainer.engine", runner_engine_name(runner));
    set_devices(runner, variables);
    if (is_single)
        return;
    env_set(variables, "train.trainer.strategy", runner->strategy);
    env_set(variables, "log_dir", "logs");
    if (!is_cluster) {
        set_local_cluster(runner, variables);
        return;
    }
    env_set(variables, "engine_role", "WORKER");
    env_set(variables, "PADDLE_PADDLEREC_ROLE", "WORKER");
}

void worker_print(const struct env *variables, FILE *stream)
{
    struct table table = {variables->arena, "Runtime Envs"};
    for (int i = 0; i < variables->entries.count; i++) {
        const char *entry = variables->entries.items[i];
        if (text_starts(entry, "train.trainer."))
            table_set(&table, env_entry_name(table.arena, entry), env_entry_value(entry));
    }
    table_print(&table, stream);
}

bool worker_role_is_ours(void)
{
    return text_equal(getenv("PADDLE_PADDLEREC_ROLE"), "WORKER");
}

/* A platform starts one process on a node, and leaves it to start one for each card. */
static void launch_for_each_card(struct job_spec *spec, const char *cards)
{
    const char *own = own_program_path(spec->arena);
    const char *const launcher[] = {
        own, "run", "--log_dir=logs", "--nproc_per_node", cards, spec->command.path};
    struct strlist words = {0};
    for (size_t i = 0; i < COUNT_OF(launcher); i++)
        strlist_add(spec->arena, &words, launcher[i]);
    for (int i = 1; i < spec->command.argv.count; i++)
        strlist_add(spec->arena, &words, spec->command.argv.items[i]);
    spec->command = (struct worker_command){.path = own, .argv = words};
}

static bool prepare(const struct runner *runner, struct job_spec *spec, struct error *error)
{
    struct env *env = &spec->inherited;
    struct program program;
    *env = env_from(spec->arena, environ);
    if (text_equal(env_get(env, RUNNING), runner->name))
        return value_refuse(
            runner->keys, error,
            "this runner's command submits the runner again, which would never end");
    if (!program_choose(runner, NULL, runner->config->root->file, &program, error) ||
        !program_resolve(spec, &(struct strlist){0}, &program.words, error))
        return false;
    env_set(env, RUNNING, runner->name);
    worker_set_variables(runner, env);
    const char *cards = env_get_or(env, "TRAINER_GPU_CARD_COUNT", NULL);
    if (runner->is_collective && cards && !env_get(env, "LONGBOAT_JOB"))
        launch_for_each_card(spec, cards);
    return true;
}

bool worker_check(const struct runner *runner, bool is_shown, struct error *error)
{
    struct job_spec spec = {.arena = runner->config->arena, .dry_run = is_shown};
    if (!prepare(runner, &spec, error))
        return false;
    if (is_shown) {
        worker_print(&spec.inherited, stdout);
        printf("# as a worker, in this process\n%s\n",
               shell_words_join(spec.arena, &spec.command.argv));
    }
    return true;
}

/* It lives in memory, as long as the program does, so there is nothing to clear away. */
static bool provide_config(const struct runner *runner, struct env *env, struct error *error)
{
    if (env_get(env, "LONGBOAT_SUBMISSION") && env_get(env, "LONGBOAT_CONFIG"))
        return true;
    bool splits_data = strcasecmp(env_get_or(env, "PADDLEREC_CLUSTER_TYPE", "MPI"), "K8S") == 0;
    const char *text = resolved_text(runner, &(struct file_set){0}, splits_data);
    int fd = memfd_create("config.json", 0);
    if (fd < 0 || write_all(fd, text, strlen(text)) < strlen(text))
        return fail(error, ERROR_FAILED, "cannot hand over the configuration: %s", strerror(errno));
    env_set(env, "LONGBOAT_CONFIG", arena_printf(env->arena, "/proc/%d/fd/%d", getpid(), fd));
    return true;
}

static int become_program(const struct runner *runner)
{
    struct job_spec spec = {.arena = runner->config->arena};
    struct error error;
    if (!prepare(runner, &spec, &error) || !provide_config(runner, &spec.inherited, &error))
        return error_report(&error);
    worker_print(&spec.inherited, stdout);
    interrupts_end();
    execve(spec.command.path, (char *const *)spec.command.argv.items,
           (char *const *)spec.inherited.entries.items);
    command_exec_error(spec.command.path, errno, &error);
    return error_report(&error);
}

int worker_run(const struct runner *runner, bool is_last)
{
    if (is_last)
        return become_program(runner);
    fflush(stdout);
    interrupts_end();
    pid_t parent = getpid(), pid = fork();
    if (pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGTERM);
        _exit(getppid() == parent ? become_program(runner) : STATUS_INTERNAL);
    }
    int status;
    if (pid > 0 && waitpid(pid, &status, 0) == pid)
        return WIFEXITED(status) ? WEXITSTATUS(status) : STATUS_SIGNAL_BASE + WTERMSIG(status);
    struct error error;
    error_set(&error, ERROR_FAILED, "cannot run the runner %s: %s", runner->name, strerror(errno));
    return error_report(&error);
}
