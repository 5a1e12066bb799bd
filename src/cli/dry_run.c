#include "cli/dry_run.h"

#include "base/text.h"
#include "job/placement.h"
#include "job/plan.h"

#include <stdio.h>

static void print_heading(struct plan *plan, const struct worker_plan *worker)
{
    printf("# %s, local rank %d", role_rank_name(&plan->arena, worker->role_rank),
           worker->local_rank);
    if (plan->spec->cpus)
        printf(", on CPUs %s",
               bitset_format(&plan->arena, &plan->spec->cpus[worker->local_rank], 0));
    putchar('\n');
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        if (worker->streams[channel].path)
            printf("# logs to %s\n", worker->streams[channel].path);
}

static void print_worker(struct plan *plan, const struct worker_plan *worker)
{
    struct arena arena = {0};
    print_heading(plan, worker);
    struct env variables = plan_variables(&arena, plan, worker);
    env_sort(&variables);
    for (int i = 0; i < variables.entries.count; i++) {
        const char *entry = env_entry_redacted(&arena, variables.entries.items[i]);
        printf("%s=%s \\\n", env_entry_name(&arena, entry),
               text_shell_quote(&arena, env_entry_value(entry)));
    }
    const struct strlist *argv = &plan->spec->command.argv;
    for (int i = 0; i < argv->count; i++)
        printf("%s%c", text_shell_quote(&arena, argv->items[i]), i + 1 < argv->count ? ' ' : '\n');
    arena_free(&arena);
}

int dry_run(const struct job_spec *spec)
{
    struct error error;
    struct generation generation;
    if (!generation_open(&generation, spec, 0, &error)) {
        generation_close(&generation);
        return error_report(&error);
    }
    if (spec->rdzv.has_assigned_ranks) {
        placement_for_dry_run(&generation, spec);
        printf("# As node %d of %d like it. Ranks, addresses and ports are assigned at the "
               "rendezvous.\n\n",
               generation.node_rank, generation.nodes);
    }
    struct job_dirs dirs = dirs_preview(spec);
    struct plan *plan = plan_make(spec, &dirs, &generation, true);
    for (int i = 0; i < spec->workers; i++) {
        if (i > 0)
            putchar('\n');
        print_worker(plan, &plan->workers[i]);
    }
    plan_free(plan);
    generation_close(&generation);
    return 0;
}
