#include "supervise/watch/hang_report.h"

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "observe/stacks/comparison.h"

#include <string.h>

enum {
    /* More than this is only saved. */
    MAX_SHOWN_BYTES = 16 * 1024,
    MAX_SECTIONS_NAMED = 3,
};

static const json_t *find_rank(const json_t *ranks, int rank)
{
    for (size_t i = 0; i < json_array_size(ranks); i++)
        if (json_get_int(json_array_get(ranks, i), "rank") == rank)
            return json_array_get(ranks, i);
    return NULL;
}

static bool is_in_section(const struct job_progress *progress, int rank)
{
    for (int i = 0; i < progress->section_count; i++)
        if (progress->sections[i].rank == rank)
            return true;
    return false;
}

/* Such as "; ranks 0-3 are in section `evaluate`". */
static const char *format_sections(struct arena *arena, const struct job_progress *progress)
{
    struct strlist names = {0};
    const char *text = "";
    for (int i = 0; i < progress->section_count && names.count < MAX_SECTIONS_NAMED; i++) {
        const char *name = progress->sections[i].name;
        if (strlist_find(&names, name) >= 0)
            continue;
        strlist_add(arena, &names, name);
        struct strlist ranks = {0};
        for (int j = i; j < progress->section_count; j++)
            if (text_equal(progress->sections[j].name, name))
                strlist_add(arena, &ranks, arena_printf(arena, "%d", progress->sections[j].rank));
        text = arena_printf(arena, "%s; rank%s %s %s in section `%s`", text, plural(ranks.count),
                            ranges_tidy(arena, strlist_join(arena, &ranks, ",")),
                            ranks.count == 1 ? "is" : "are", text_printable_line(arena, name));
    }
    return text;
}

static struct stack_comparison compare_stacks(struct arena *arena, const struct hang *hang,
                                              const json_t *ranks)
{
    size_t missing = json_array_size(json_object_get(hang->stacks, "missing"));
    struct stack_comparison comparison = stacks_compare(arena, ranks, &hang->generation->roles);
    comparison.summary =
        arena_printf(arena, "%s%s", comparison.summary, format_sections(arena, hang->progress));
    /* With nothing to set a rank apart, the one whose time ran out is the best guess. */
    const json_t *overdue = hang->limiting ? find_rank(ranks, hang->limiting->rank) : NULL;
    if (comparison.odd && !comparison.is_clear && overdue && overdue != comparison.odd &&
        !is_in_section(hang->progress, json_get_int(comparison.odd, "rank"))) {
        comparison.odd = overdue;
        comparison.excerpt = (struct strlist){0};
    }
    if (missing > 0) {
        comparison.summary =
            arena_printf(arena, "%s; %zu of the nodes sent no stacks", comparison.summary, missing);
        comparison.is_clear = false;
    }
    return comparison;
}

static const char *save_stacks(const struct hang *hang, struct arena *arena,
                               const struct stack_comparison *comparison)
{
    const char *path = arena_printf(arena, "%s/stacks.%d.txt", hang->supervisor->dirs->own,
                                    hang->generation->number);
    file_queue_write_file(hang->supervisor->writes, path,
                          arena_printf(arena, "%s\n\n%s", comparison->summary, comparison->details),
                          true, 0666);
    return path;
}

static void show_stacks(const struct hang *hang, struct arena *arena,
                        const struct stack_comparison *comparison)
{
    const char *path = save_stacks(hang, arena, comparison);
    log_warning("the job is hung: %s", comparison->summary);
    if (strlen(comparison->details) <= MAX_SHOWN_BYTES)
        display_announce(hang->supervisor->display, comparison->details);
    log_warning("all stacks are in %s", path);
}

static struct failure_cause make_cause(struct arena *arena, const struct job_spec *spec,
                                       const struct stack_comparison *comparison)
{
    const json_t *odd = comparison->odd;
    const char *log = json_get_text(odd, "log");
    /* The temporary directory is gone by the time that the user looks. */
    bool has_log = *log && !text_starts(log, arena_printf(arena, "%s/", spec->temp_dir));
    return (struct failure_cause){
        .worker = {.rank = json_get_int(odd, "rank"),
                   .local_rank = json_get_int(odd, "local_rank"),
                   .node_rank = json_get_int(odd, "node_rank"),
                   .host = arena_strdup(arena, json_get_text(odd, "host")),
                   .pid = json_get_int(odd, "pid"),
                   .log = has_log ? arena_strdup(arena, log) : NULL},
        .reason = REASON_HUNG,
        .lines = strlist_copy(arena, &comparison->excerpt),
    };
}

static struct failure make_failure(const struct hang *hang, struct arena *arena,
                                   const struct stack_comparison *comparison)
{
    const struct hang_clock *clock = hang->clock;
    const struct generation *generation = hang->generation;
    millis timeout = hang_clock_timeout(clock, &hang->supervisor->spec->health);
    const char *section =
        hang->limiting ? text_printable_line(arena, hang->limiting->limited_by) : NULL;
    return (struct failure){
        .attempt = generation->number,
        .seconds = clock_seconds(clock_now() - clock->started_at),
        .status = STATUS_TIMED_OUT,
        .nodes = generation->nodes,
        .roles = generation->roles,
        .cause = make_cause(arena, hang->supervisor->spec, comparison),
        .quoted_rank = json_get_int(comparison->odd, "rank"),
        .hang = {.seconds = clock_seconds(timeout),
                 .in_startup = hang_clock_is_in_startup(clock),
                 .is_clear = comparison->is_clear,
                 .summary = comparison->summary,
                 .section = section},
    };
}

bool hang_report(const struct hang *hang, struct arena *arena, struct failure *failure)
{
    json_t *ranks = progress_ranks_from_json(hang->stacks);
    struct stack_comparison comparison = compare_stacks(arena, hang, ranks);
    bool has_workers = comparison.odd != NULL;
    if (has_workers) {
        *failure = make_failure(hang, arena, &comparison);
        show_stacks(hang, arena, &comparison);
    }
    json_decref(comparison.groups);
    json_decref(ranks);
    return has_workers;
}

void hang_warn(const struct hang *hang)
{
    struct arena arena = {0};
    json_t *ranks = progress_ranks_from_json(hang->stacks);
    struct stack_comparison comparison = compare_stacks(&arena, hang, ranks);
    if (comparison.odd) {
        const struct hang_clock *clock = hang->clock;
        save_stacks(hang, &arena, &comparison);
        events_add(hang->supervisor->events, "hang_warning",
                   json_pack("{si sf so sb sb}", "attempt", hang->generation->number, "seconds",
                             clock_seconds(clock_now() - hang_clock_quiet_since(clock)), "summary",
                             json_text(comparison.summary), "in_startup",
                             hang_clock_is_in_startup(clock), "expects_heartbeats",
                             clock->expects_heartbeats));
        log_warning("no progress for %g s (--hang-warning): %s",
                    clock_seconds(hang->supervisor->spec->health.hang_warning), comparison.summary);
    }
    json_decref(comparison.groups);
    json_decref(ranks);
    arena_free(&arena);
}

bool hang_has_importing_rank(const json_t *stacks)
{
    json_t *ranks = progress_ranks_from_json(stacks);
    bool is_importing = false;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *threads = json_object_get(json_array_get(ranks, i), "threads");
        const json_t *frames = json_object_get(json_array_get(threads, 0), "frames");
        for (size_t j = 0; j < json_array_size(frames); j++)
            is_importing |=
                text_starts(json_get_text(json_array_get(frames, j), "file"), "<frozen importlib");
    }
    json_decref(ranks);
    return is_importing;
}
