/* A node's job file, a job's record, a command's words, and a count of nodes. */
#include "fuzzing.h"

#include "base/shell_words.h"
#include "base/text.h"
#include "job/node_count.h"
#include "submit/job_record.h"
#include "submit/node_job.h"

#include <string.h>

static void try_words(struct arena *arena, const char *text)
{
    struct shell_words split, again;
    if (!shell_words_split(arena, text, &split))
        return;
    require(shell_words_split(arena, shell_words_join(arena, &split.words), &again));
    require(again.words.count == split.words.count);
    for (int i = 0; i < split.words.count; i++)
        require(text_equal(again.words.items[i], split.words.items[i]));
}

static void try_node_count(struct arena *arena, const char *text, int nodes)
{
    struct node_count count, again;
    if (!node_count_parse(arena, text, &count))
        return;
    require(node_count_parse(arena, node_count_format(arena, count), &again));
    require(again.min == count.min && again.max == count.max);
    int fit = node_count_fit(count, nodes), next = node_count_next(count, nodes);
    require(fit <= nodes && (next == 0 || next > nodes));
    require(fit == node_count_fit(again, nodes) && next == node_count_next(again, nodes));
    require(fit == 0 || node_count_limit(arena, count, nodes).max == fit);
}

static void try_files(struct arena *arena, const char *text)
{
    struct error error;
    struct node_job job;
    struct job_record record;
    if (node_job_parse(arena, text, &job, &error))
        require(node_job_argv(arena, &job, (struct node_assignment){.index = 1, .master = "m:1"})
                    .count > 1);
    job_record_parse(arena, text, &record, &error);
    job_record_free(&record);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    try_words(&arena, text);
    try_node_count(&arena, text, (int)size);
    try_files(&arena, text);
    const char *masked = shell_redact_secrets(&arena, text);
    require(strstr(masked, "***") || strcmp(masked, text) == 0);
    /* Of a repeated member the last counts, so this varies a file that is whole. */
    try_files(&arena, arena_printf(&arena,
                                   "{\"version\":1,\"id\":\"a\",\"command\":\"run\",\"operands\":"
                                   "[\"x\"],\"place\":{},\"nodes\":2,\"servers\":1%s}",
                                   text));
    arena_free(&arena);
    return 0;
}
