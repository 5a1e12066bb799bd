#include "job/plan.h"

#include "job/proxy.h"
#include "job/run_id.h"

#include <stdlib.h>
#include <string.h>

static void apply_console_config(struct plan *plan, struct worker_plan *worker)
{
    const struct console_config *config = &plan->spec->console;
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        struct stream_plan *stream = &worker->streams[channel];
        if (config->ranks_chosen)
            stream->shown =
                bitset_has(&config->ranks, worker->local_rank) && (stream->shown || worker->merged);
        else if (worker->merged && worker->local_rank == config->stdin_rank &&
                 config->stdin_rank > 0)
            stream->shown = true; /* whoever chose this rank for input wants to see its prompts */
        if (config->rank_prefix)
            stream->prefix = arena_printf(&plan->arena, "[%s] ",
                                          role_rank_name(&plan->arena, worker->role_rank));
    }
}

static void set_network_variables(struct plan *plan)
{
    /* The second is for the transport of PyTorch's RPC. */
    static const char *const names[] = {"GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"};
    const struct generation *generation = plan->generation;
    const struct env *inherited = &plan->spec->inherited;
    struct strlist hosts = generation->hosts;
    if (hosts.count == 0 || hosts.count > MAX_EXEMPT_HOSTS) {
        hosts = (struct strlist){0};
        strlist_add(&plan->arena, &hosts, generation->store_host);
        strlist_add(&plan->arena, &hosts, generation->address);
    }
    proxy_exempt_hosts(&plan->variables, inherited, &hosts);
    for (size_t i = 0; generation->interface && i < COUNT_OF(names); i++)
        if (!env_get_or(inherited, names[i], NULL))
            env_set(&plan->variables, names[i], generation->interface);
}

int plan_first_argument(const struct plan *plan)
{
    const struct worker_command *command = &plan->spec->command;
    for (int i = 0; i < command->argv.count; i++)
        if (command->argv.items[i] == command->script)
            return i + 1;
    return command->argv.count;
}

void plan_prepend_argument(struct plan *plan, struct worker_plan *worker, const char *word)
{
    strlist_add(&plan->arena, &worker->argv, word);
    const char **items = worker->argv.items;
    int first = plan_first_argument(plan);
    memmove(items + first + 1, items + first,
            (size_t)(worker->argv.count - first - 1) * sizeof *items);
    items[first] = word;
}

/* The dialect sees the restart's arguments too, since it may fill in placeholders. */
static void plan_with_dialect(struct plan *plan, struct worker_plan *worker)
{
    const struct worker_command *command = &plan->spec->command;
    strlist_extend(&plan->arena, &worker->argv, &command->argv);
    strlist_extend(&plan->arena, &worker->argv, &command->restart_args);
    plan->spec->dialect->plan_worker(plan, worker);
    worker->restart_argv = worker->argv;
    if (plan->generation->follows_workers || command->restart_args.count == 0)
        return;
    struct strlist first =
        strlist_slice(&worker->restart_argv, 0, worker->argv.count - command->restart_args.count);
    worker->argv = strlist_copy(&plan->arena, &first);
}

struct plan *plan_make(const struct job_spec *spec, const struct job_dirs *dirs,
                       const struct generation *generation, bool is_first)
{
    struct plan *plan = xcalloc(1, sizeof *plan);
    *plan =
        (struct plan){.spec = spec, .dirs = dirs, .generation = generation, .is_first = is_first};
    plan->variables.arena = &plan->arena;
    plan->workers = arena_alloc(&plan->arena, (size_t)spec->workers, sizeof *plan->workers);
    env_set(&plan->variables, "LONGBOAT_JOB", spec->name);
    env_set_int(&plan->variables, "LONGBOAT_GENERATION", generation->number);
    env_set_int(&plan->variables, "LONGBOAT_RESTART_COUNT", generation->restarts);
    if (spec->job_name)
        env_set(&plan->variables, "LONGBOAT_JOB_NAME", spec->job_name);
    if (generation->run_id)
        env_set(&plan->variables, "LONGBOAT_RUN_ID",
                run_id_format(&plan->arena, generation->run_id));
    if (spec->checkpoint_dir)
        env_set(&plan->variables, "LONGBOAT_STATE_DIR", spec->checkpoint_dir);
    if (spec->health.hang_timeout)
        env_set(&plan->variables, "LONGBOAT_HANG_TIMEOUT",
                arena_printf(&plan->arena, "%.3f", clock_seconds(spec->health.hang_timeout)));
    /* So that a crash shows its Python line. A user's empty value turns that off. */
    if (!env_get(&spec->inherited, "PYTHONFAULTHANDLER"))
        env_set(&plan->variables, "PYTHONFAULTHANDLER", "1");
    set_network_variables(plan);
    if (spec->dialect->plan_job)
        spec->dialect->plan_job(plan);

    struct role_counts own_roles = spec_own_roles(spec);
    for (int i = 0; i < spec->workers; i++) {
        struct worker_plan *worker = &plan->workers[i];
        worker->rank = generation->ranks[i];
        worker->local_rank = i;
        worker->role_rank = role_of_rank(&generation->roles, worker->rank);
        worker->local_index = role_of_rank(&own_roles, i).index;
        worker->variables.arena = &plan->arena;
        plan_with_dialect(plan, worker);
        worker->heartbeat =
            arena_printf(&plan->arena, "%s/beats.%d.%d", spec->temp_dir, generation->number, i);
        env_set(&worker->variables, "LONGBOAT_HEARTBEAT", worker->heartbeat);
        apply_console_config(plan, worker);
    }
    return plan;
}

void plan_free(struct plan *plan)
{
    if (plan)
        arena_free(&plan->arena);
    free(plan);
}

bool plan_write_file(const struct plan *plan, const char *path, const char *text, bool truncate,
                     mode_t mode)
{
    if (!plan->write)
        return false;
    plan->write(plan->write_context, path, text, truncate, mode);
    return true;
}

bool plan_make_dir(const struct plan *plan, const char *path)
{
    return plan_write_file(plan, path, NULL, false, 0);
}

void plan_move_error_files(struct plan *plan)
{
    for (int i = 0; plan->dirs->has_temp && i < plan->spec->workers; i++) {
        struct worker_plan *worker = &plan->workers[i];
        if (!worker->error_file)
            continue;
        worker->error_copy = worker->error_file;
        worker->error_file = arena_printf(&plan->arena, "%s/error.%d.%d.json", plan->spec->temp_dir,
                                          plan->generation->number, worker->rank);
        env_set(&worker->variables, "TORCHELASTIC_ERROR_FILE", worker->error_file);
    }
}

struct env plan_variables(struct arena *arena, const struct plan *plan,
                          const struct worker_plan *worker)
{
    return env_layer(arena, &plan->variables, &worker->variables);
}
