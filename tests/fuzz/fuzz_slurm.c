/* What sbatch, squeue, sacct and a job's tasks say, and the files that they leave. */
#include "fuzzing.h"

#include "submit/slurm/job_state.h"
#include "submit/slurm/node_table.h"
#include "submit/slurm/options.h"

#include <string.h>

static void feed_node_table(struct arena *arena, const char *text)
{
    struct node_table table = node_table_new(arena, &(struct node_job){.topology = {3, 2}}, 3);
    struct strlist lines = strlist_split(arena, text, '\n');
    for (int i = 0; i < lines.count; i++) {
        if (!node_table_receive(&table, arena_printf(arena, "lb %s", lines.items[i])))
            node_table_tick(&table);
        require(table.gone >= 0 && table.gone + table.succeeded <= table.count);
    }
    node_table_close(&table, 0);
    require(table.is_decided && (table.outcome.status != 0 || table.succeeded > 0));
}

static void check_state(struct slurm_job *job, const struct slurm_job_info *info)
{
    struct submission_state result = slurm_job_state_from_info(job, info);
    require(result.status == 0 || result.detail);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);

    struct slurm_job_id id;
    if (sbatch_parse(&arena, text, &id))
        require(*id.number && !id.number[strspn(id.number, "0123456789")]);

    struct slurm_job job = {
        .dir = {&arena, "/nonexistent"}, .id = {.id = "a", .number = "1"}, .nodes = 1};
    struct slurm_job_info info;
    if (squeue_parse(&arena, arena_printf(&arena, "1|%s", text), &job.id, &info))
        check_state(&job, &info);
    if (sacct_parse(&arena, arena_printf(&arena, "%s|a", text), &job.id, &info))
        check_state(&job, &info);

    struct slurm_outcome outcome;
    if (slurm_outcome_parse(&arena, text, &outcome))
        require(outcome.status >= 0 && outcome.status <= UINT8_MAX);
    long long mebibytes;
    require(!slurm_parse_memory(text, &mebibytes) || mebibytes >= 0);
    feed_node_table(&arena, text);
    arena_free(&arena);
    return 0;
}
