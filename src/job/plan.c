#include "job/plan.h"

#include "job/proxy.h"

#include <stdlib.h>

static void apply_console_rules(struct plan *plan, struct worker_plan *worker)
{
    const struct console_rules *rules = &plan->spec->console;
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        struct stream_plan *stream = &worker->streams[channel];
        if (rules->ranks_chosen)
            stream->shown =
                bitset_has(&rules->ranks, worker->local_rank) && (stream->shown || worker->merged);
        else if (worker->merged && worker->local_rank == rules->stdin_rank && rules->stdin_rank > 0)
            stream->shown = true; /* whoever chose this rank for input wants to see its prompts */
        if (rules->rank_prefix)
            stream->prefix =
                arena_printf(&plan->arena, "[%s] ", part_name(&plan->arena, worker->part));
    }
}

struct plan *plan_make(const struct job_spec *spec, const struct job_folders *folders,
                       const struct generation *generation, int restarts)
{
    struct plan *plan = xcalloc(1, sizeof *plan);
    *plan = (struct plan){
        .spec = spec, .folders = folders, .generation = generation, .restarts = restarts};
    plan->variables.arena = &plan->arena;
    plan->workers = arena_alloc(&plan->arena, (size_t)spec->workers, sizeof *plan->workers);
    env_set(&plan->variables, "LONGBOAT_JOB", spec->name);
    env_set_int(&plan->variables, "LONGBOAT_RESTART_COUNT", restarts);
    proxy_exempt_hosts(&plan->variables, &spec->inherited, &spec->nodes.hosts);
    spec->dialect->describe_job(plan);
    struct role_counts roles = spec_roles(spec);
    for (int i = 0; i < spec->workers; i++) {
        struct worker_plan *worker = &plan->workers[i];
        worker->rank = spec_first_rank(spec) + i;
        worker->local_rank = i;
        worker->part = role_of_rank(&roles, worker->rank);
        worker->variables.arena = &plan->arena;
        spec->dialect->describe_worker(plan, worker);
        apply_console_rules(plan, worker);
    }
    return plan;
}

void plan_free(struct plan *plan)
{
    if (plan)
        arena_free(&plan->arena);
    free(plan);
}

struct env plan_variables(struct arena *arena, const struct plan *plan,
                          const struct worker_plan *worker)
{
    return env_layer(arena, &plan->variables, &worker->variables);
}
