/* What a worker's progress is read from: its output, its sections and its script. */
#include "fuzzing.h"

#include "base/sections.h"
#include "supervise/output/progress_filter.h"
#include "supervise/watch/progress.h"
#include "supervise/worker_probe.h"

#include <string.h>

#define NOW (INT64_MAX / 2000000)

/* With good checks, or the fuzzer would get no further than those. */
static void read_sections(const uint8_t *data, size_t size)
{
    struct progress_file file = {0};
    struct section_table *table = &file.sections;
    for (size_t i = 0; size && i < sizeof *table; i++)
        ((uint8_t *)table)[i] = data[i % size];
    for (int i = 0; i < MAX_OPEN_SECTIONS; i++) {
        struct section_slot *slot = &table->slots[i];
        slot->check = section_hash(&slot->entry, sizeof slot->entry) ^ slot->number;
    }
    for (int i = 0; i < MAX_SECTION_NAMES; i++)
        table->totals[i].name_hash = section_hash(table->totals[i].name, SECTION_NAME_SIZE);
    struct sections sections;
    sections_interpret(&file, NOW, &sections);
    require(sections.changed_at >= 0 && sections.changed_at <= NOW);
    for (int i = 0; i < sections.open_count; i++)
        require(strlen(sections.open[i].name) < SECTION_NAME_SIZE &&
                sections.open[i].began_at <= NOW && sections.open[i].timeout >= 0);
    for (int i = 0; i < sections.ended_count; i++)
        require(strlen(sections.ended[i].name) < SECTION_NAME_SIZE && sections.ended[i].total >= 0);
}

static void read_replies(struct arena *arena, const char *text)
{
    json_t *result = json_loads(text, 0, NULL);
    struct job_progress job = progress_from_json(arena, result, NOW);
    require(job.output_at >= 0 && job.output_at <= NOW && job.pause_at <= NOW);
    for (int i = 0; i < job.section_count; i++)
        require(job.sections[i].timeout >= 0 && job.sections[i].progress_at <= NOW);
    json_decref(result);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    struct progress_filter filter = {0};
    for (size_t at = 0, length; at < size; at += length) {
        length = (size_t)data[at] + 1 < size - at ? (size_t)data[at] + 1 : size - at;
        progress_filter_feed(&filter, (const char *)data + at, length, 1);
    }
    require(progress_filter_last(&filter) == (size > 0));
    char *flood = arena_alloc(&arena, 3, size + 1);
    for (size_t i = 0; i < 3 * size; i++)
        flood[i] = (char)data[i % size];
    progress_filter_feed(&filter, flood, 3 * size, 2);
    require(progress_filter_last(&filter) <= 2);
    read_sections(data, size);
    read_replies(&arena, text);
    script_text_has_heartbeats((const char *)data, size);
    saving_is_checkpoint_path(text);
    arena_free(&arena);
    return 0;
}
