#include "submit/paddlerec/worker.h"

#include "base/files.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "job/command.h"
#include "submit/interrupts.h"
#include "submit/node_dir.h"
#include "submit/paddlerec/command.h"
#include "submit/paddlerec/config_json.h"
#include "submit/paddlerec/env_table.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/mman.h>
#include <unistd.h>

/* Names the runner that a worker has started, so that its command cannot start it again. */
#define RUNNER_VARIABLE "LONGBOAT_WORKER_OF"

static void set_devices(const struct rec_runner *runner, struct env *variables)
{
    if (runner->engine == ENGINE_SINGLE && runner->on_gpu)
        env_set(variables, "FLAGS_selected_gpus", runner->gpus.items[0]);
    if (runner->is_collective && runner->uses_gloo)
        env_set(variables, "PADDLE_DISTRI_BACKEND", "gloo");
    /* Or the launcher would start a worker for each GPU that the machine happens to have. */
    if (runner->is_collective && !runner->on_gpu)
        env_set(variables, "CUDA_VISIBLE_DEVICES", "");
}

void rec_worker_set_variables(const struct rec_runner *runner, struct env *variables)
{
    const struct rec_config *config = runner->config;
    const struct value *typed_mode = value_get(runner->keys, "fleet_mode");
    bool is_single = runner->engine == ENGINE_SINGLE, is_cluster = runner->engine == ENGINE_CLUSTER;
    if (is_cluster && !env_get_or(variables, "CPU_NUM", NULL))
        env_set_int(variables, "CPU_NUM", runner->max_threads);
    if (config->package_base)
        env_set(variables, "PACKAGE_BASE", config->package_base);
    env_set(variables, "mode", runner->name);
    env_set(variables, "workspace", value_get(config->root, "workspace")->text);
    env_set(variables, "fleet_mode",
            !is_single                        ? rec_runner_fleet_mode(runner)
            : typed_mode && *typed_mode->text ? typed_mode->text
                                              : runner->fleet_mode);
    env_set(variables, "train.trainer.trainer", rec_config_expand(config, runner->trainer_class));
    env_set(variables, "train.trainer.executor_mode", runner->infers ? "infer" : "train");
    env_set(variables, "train.trainer.threads", is_cluster ? env_get(variables, "CPU_NUM") : "2");
    env_set(variables, "train.trainer.platform", "LINUX");
    env_set(variables, "train.trainer.engine", rec_runner_engine_name(runner));
    set_devices(runner, variables);
    if (is_single)
        return;
    env_set(variables, "train.trainer.strategy", runner->strategy);
    env_set(variables, "log_dir", "logs");
    if (is_cluster) {
        env_set(variables, "engine_role", "WORKER");
        env_set(variables, "PADDLE_PADDLEREC_ROLE", "WORKER");
        return;
    }
    env_set_int(variables, "server_num", runner->servers);
    env_set_int(variables, "worker_num", runner->workers);
    env_set(variables, "CPU_NUM", "2");
    if (runner->on_gpu)
        env_set(variables, "selected_gpus", strlist_join(variables->arena, &runner->gpus, ","));
}

void rec_worker_print(const struct env *variables, FILE *stream)
{
    struct env_table table = {.arena = variables->arena, .title = "Runtime Envs"};
    for (int i = 0; i < variables->entries.count; i++) {
        const char *entry = variables->entries.items[i];
        if (text_starts(entry, "train.trainer."))
            env_table_set(&table, env_entry_name(table.arena, entry), env_entry_value(entry));
    }
    env_table_print(&table, stream);
}

bool rec_is_worker(void)
{
    return text_equal(getenv("PADDLE_PADDLEREC_ROLE"), "WORKER");
}

/* A platform starts one process on a node, and leaves it to start one for each GPU. */
static void wrap_in_launcher(struct job_spec *spec, const char *gpus)
{
    const char *own = own_program_path(spec->arena);
    const char *const launcher[] = {
        own, "run", "--log_dir=logs", "--nproc_per_node", gpus, spec->command.path};
    struct strlist words = {0};
    for (size_t i = 0; i < COUNT_OF(launcher); i++)
        strlist_add(spec->arena, &words, launcher[i]);
    for (int i = 1; i < spec->command.argv.count; i++)
        strlist_add(spec->arena, &words, spec->command.argv.items[i]);
    spec->command = (struct worker_command){.path = own, .argv = words};
}

static bool prepare(const struct rec_runner *runner, struct job_spec *spec, struct error *error)
{
    struct env *env = &spec->inherited;
    struct rec_command command;
    *env = env_from(spec->arena, environ);
    if (text_equal(env_get(env, RUNNER_VARIABLE), runner->name))
        return value_fail(runner->keys, error,
                          "this runner's command submits the runner again, which would never end");
    if (!rec_command_choose(runner, NULL, runner->config->root->file, &command, error) ||
        !rec_command_resolve(spec, &(struct strlist){0}, &command.words, error))
        return false;
    env_set(env, RUNNER_VARIABLE, runner->name);
    rec_worker_set_variables(runner, env);
    const char *gpus = env_get_or(env, "TRAINER_GPU_CARD_COUNT", NULL);
    if (runner->is_collective && gpus && !env_get(env, "LONGBOAT_JOB"))
        wrap_in_launcher(spec, gpus);
    return true;
}

bool rec_worker_check(const struct rec_runner *runner, bool dry_run, struct error *error)
{
    struct job_spec spec = {.arena = runner->config->arena, .dry_run = dry_run};
    if (!prepare(runner, &spec, error))
        return false;
    if (dry_run) {
        rec_worker_print(&spec.inherited, stdout);
        printf("# as a worker, in this process\n%s\n",
               shell_words_join(spec.arena, &spec.command.argv));
    }
    return true;
}

/* config.json is a memory file that lasts as long as the command, so there is nothing to remove. */
static bool provide_config(const struct rec_runner *runner, struct env *env, struct error *error)
{
    if (env_get(env, "LONGBOAT_SUBMISSION") && env_get(env, "LONGBOAT_CONFIG"))
        return true;
    bool splits_data = strcasecmp(env_get_or(env, "PADDLEREC_CLUSTER_TYPE", "MPI"), "K8S") == 0;
    const char *text = rec_config_json(runner, &(struct file_set){0}, splits_data);
    int fd = memfd_create("config.json", 0);
    if (fd < 0 || write_all(fd, text, strlen(text)) < strlen(text))
        return fail(error, ERROR_FAILED, "cannot hand over the configuration: %s", strerror(errno));
    env_set(env, "LONGBOAT_CONFIG", arena_printf(env->arena, "/proc/%d/fd/%d", getpid(), fd));
    return true;
}

/* Returns only if it fails. */
static int exec_command(void *argument)
{
    const struct rec_runner *runner = argument;
    struct job_spec spec = {.arena = runner->config->arena};
    struct error error;
    if (!prepare(runner, &spec, &error) || !provide_config(runner, &spec.inherited, &error))
        return error_report(&error);
    rec_worker_print(&spec.inherited, stdout);
    interrupts_end();
    execve(spec.command.path, (char *const *)spec.command.argv.items,
           (char *const *)spec.inherited.entries.items);
    command_exec_error(spec.command.path, errno, &error);
    return error_report(&error);
}

int rec_worker_run(const struct rec_runner *runner, bool is_last)
{
    if (is_last)
        return exec_command((void *)runner);
    fflush(stdout);
    interrupts_end();
    struct subprocess_options child = {.function = exec_command,
                                       .argument = (void *)runner,
                                       .inherits_stdin = true,
                                       .parent_death_signal = SIGTERM};
    struct error error;
    pid_t pid = subprocess_spawn(&child, NULL, &error);
    return pid < 0 ? error_report(&error) : subprocess_wait(pid);
}
