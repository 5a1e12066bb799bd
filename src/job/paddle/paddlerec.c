#include "job/paddle/paddlerec.h"

#include "base/files.h"
#include "base/text.h"
#include "job/command.h"
#include "job/paddle/launch.h"
#include "job/paddle/nodes.h"
#include "job/paddle/ps.h"
#include "job/paddle/worker_env.h"

#include <string.h>

/* The command. It was written for a platform where `python` is the job's Python and `sh` is bash.
 * Dash would drop the variables with dots in their names that PaddleRec's trainers need. */

static bool is_python(const char *word)
{
    return text_equal(word, "python") || text_equal(word, "python3");
}

static bool is_sh(const char *word)
{
    return text_equal(word, "sh") || text_equal(word, "/bin/sh");
}

static bool read_python(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct strlist *words = &options->operands;
    int first = 1;
    first += first + 1 < words->count && text_equal(words->items[first], "-u");
    bool is_module = first + 1 < words->count && text_equal(words->items[first], "-m");
    first += is_module;
    struct options rest = *options;
    rest.operands = strlist_slice(words, first, words->count - first);
    bool ok = command_with_python(spec, &rest, is_module ? ARGV("-u", "-m") : ARGV("-u"), error);
    /* Another flag may keep a standby's shim from loading. */
    spec->command.is_python = *words->items[first] != '-';
    return ok;
}

/* For `sh -c "python ..."`. */
static void replace_python_in_shell_line(const struct job_spec *spec, const struct options *options)
{
    const char **words = options->operands.items;
    if (options->operands.count < 3 || !is_sh(words[0]) || !text_equal(words[1], "-c"))
        return;
    const char *text = words[2] + strspn(words[2], " \t\n");
    size_t length = strcspn(text, " \t");
    if (is_python(arena_strndup(spec->arena, text, length)))
        words[2] = arena_printf(spec->arena, "%s -u%s",
                                text_shell_quote(spec->arena, command_python(spec, options)),
                                text + length);
}

/* Under the name sh, bash keeps to POSIX. */
static void prefer_bash(struct job_spec *spec)
{
    struct worker_command *command = &spec->command;
    const char *bash = command_find(spec, "bash");
    bool is_script = !is_sh(command->script) && command_find(spec, command->path) &&
                     is_sh(command_shebang(spec->arena, command->path));
    if (!bash || (!is_script && !is_sh(command->script)))
        return;
    struct strlist argv = {0};
    strlist_add(spec->arena, &argv, "sh");
    if (is_script)
        strlist_add(spec->arena, &argv, command->path);
    for (int i = 1; i < command->argv.count; i++)
        strlist_add(spec->arena, &argv, command->argv.items[i]);
    command->argv = argv;
    command->path = bash;
}

bool paddlerec_read_command(struct job_spec *spec, const struct options *options,
                            struct error *error)
{
    const char *first = options->operands.items[0];
    if (is_python(first) && options->operands.count > 1)
        return read_python(spec, options, error);
    if (text_ends(first, ".py"))
        return paddle_python_command(spec, options, error);
    replace_python_in_shell_line(spec, options);
    if (!command_direct(spec, options, error))
        return false;
    prefer_bash(spec);
    return true;
}

/* The workers' environment */

#define TEMP_DIR_VARIABLE "engine_temp_path"

/* Logs are numbered over the whole job, not on each node. */
static void set_log(struct plan *plan, struct worker_plan *worker)
{
    bool is_server = worker->role_rank.role == ROLE_SERVER;
    paddle_set_log(plan, worker, is_server ? "server" : "worker", worker->role_rank.index);
    worker->streams[CHANNEL_STDOUT].shown = !is_server && worker->local_index == 0;
}

static bool has_engine(const struct job_spec *spec, const char *engine)
{
    return text_equal(env_get(&spec->inherited, "train.trainer.engine"), engine);
}

static void set_engine_env(struct plan *plan)
{
    /* Only the early form of a backend file, with an `engine` section, has this variable. */
    if (env_get(&plan->spec->inherited, "engine_backend"))
        env_set(&plan->variables, TEMP_DIR_VARIABLE,
                arena_printf(&plan->arena, "%s/engine", plan->spec->temp_dir));
    if (!has_engine(plan->spec, "local_cluster"))
        return;
    const struct generation *generation = plan->generation;
    int first =
        generation->roles.of[ROLE_SERVER] ? role_first_rank(&generation->roles, ROLE_SERVER) : 0;
    env_set(&plan->variables, "CLUSTER_INSTANCE", "1");
    env_set(&plan->variables, "start_port", strrchr(generation->endpoints.items[first], ':') + 1);
}

static void plan_ps_job(struct plan *plan)
{
    ps_plan_job(plan);
    set_engine_env(plan);
}

static void plan_ps_worker(struct plan *plan, struct worker_plan *worker)
{
    ps_plan_worker(plan, worker);
    set_log(plan, worker);
    ps_set_trainer_device(plan, worker);
}

static void plan_collective_job(struct plan *plan)
{
    paddle_plan_collective_job(plan);
    set_engine_env(plan);
    env_set(&plan->variables, "PADDLE_MASTER", paddle_store_endpoint(plan));
    env_set(&plan->variables, "TRAINING_ROLE", "TRAINER");
    if (plan->spec->paddle->device_values.count > 0 &&
        env_get(&plan->variables, "CLUSTER_INSTANCE"))
        env_set_int(&plan->variables, "PADDLEREC_GPU_NUMS", plan->spec->workers);
}

static void plan_collective_worker(struct plan *plan, struct worker_plan *worker)
{
    paddle_plan_collective_worker(plan, worker);
    set_log(plan, worker);
    env_set(&worker->variables, "PADDLE_CURRENT_ENDPOINTS",
            plan->generation->endpoints.items[worker->rank]);
}

static void write_files(struct plan *plan)
{
    const char *dir = env_get(&plan->variables, TEMP_DIR_VARIABLE);
    if (dir)
        dir_make(dir, 0700);
    paddle_spill_long_variables(plan);
}

static const struct dialect ps_dialect = {
    .name = "paddlerec-ps",
    .plan_job = plan_ps_job,
    .plan_worker = plan_ps_worker,
    .write_files = write_files,
};

static const struct dialect collective_dialect = {
    .name = "paddlerec",
    .plan_job = plan_collective_job,
    .plan_worker = plan_collective_worker,
    .write_files = write_files,
};

/* Paddle gives a single worker all devices, and PaddleRec reads the variable as one number. */
static void select_one_device(const struct job_spec *spec, const struct options *options)
{
    if (spec->workers > 1 || spec->paddle->device_values.count == 0)
        return;
    const char **selection = &spec->paddle->device_values.items[0];
    *selection = arena_strndup(spec->arena, *selection, strcspn(*selection, ","));
    if (!option(options, "devices")->source)
        *selection = env_get_or(&spec->inherited, spec->paddle->device_variable, *selection);
}

bool paddlerec_read(struct job_spec *spec, struct options *options, struct error *error)
{
    if (!options_read_variables(options, &spec->inherited, FLAGS_WIN, error))
        return false;
    if (text_equal(option(options, "run_mode")->text, "rpc"))
        return fail_invalid(error, "--compat paddlerec runs no RPC jobs; leave it out");
    bool is_single_node = nodes_is_single(options) && !nodes_have_master(spec, options) &&
                          text_is_blank(option(options, "ips")->text) &&
                          text_is_blank(option(options, "servers")->text);
    for (int i = 0; is_single_node && i < options->count; i++)
        if (&options->values[i] == option(options, "host") && !options->values[i].source)
            options->values[i].text = "127.0.0.1";
    if (!paddle_read_launch_job(spec, options, error))
        return false;
    spec->dialect = paddle_wants_ps(options) ? &ps_dialect : &collective_dialect;
    spec->log_dir = option(options, "log_dir")->source ? spec->log_dir : "logs";
    spec->paddle->overwrite_logs |= !option(options, "log_overwrite")->source;
    select_one_device(spec, options);
    if (!has_engine(spec, "single")) {
        env_unset(&spec->inherited, "http_proxy");
        env_unset(&spec->inherited, "https_proxy");
    }
    return paddlerec_read_command(spec, options, error);
}
