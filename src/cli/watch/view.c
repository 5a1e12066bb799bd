#include "cli/watch/view.h"

#include "base/clock.h"
#include "base/text.h"
#include "cli/watch/format.h"
#include "cli/watch/text_table.h"
#include "observe/history_values.h"

#include <string.h>

enum {
    MAX_RESTARTS_SHOWN = 8,
    LABEL_WIDTH = 10,
};

const char *cell_whole(const struct view *view, const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    return json_is_integer(value) ? arena_printf(view->arena, "%lld", json_integer_value(value))
                                  : "";
}

const char *cell_in(const struct view *view, const json_t *object, const char *key,
                    const char *(*words)(struct arena *arena, double number))
{
    const json_t *value = json_object_get(object, key);
    return json_is_number(value) ? words(view->arena, json_number_value(value)) : "";
}

void view_say(const struct view *view, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    write_wrapped(view->out, arena_vprintf(view->arena, format, arguments), 0, view->width);
    va_end(arguments);
}

static void write_fact(const struct view *view, const char *label, const char *text)
{
    if (!*text)
        return;
    buffer_printf(view->out, "%-*s", LABEL_WIDTH, label);
    write_wrapped(view->out, text, LABEL_WIDTH, view->width);
}

static const char *state_in_words(const struct view *view, const json_t *job)
{
    const char *state = words_member(view->arena, job, "state");
    if (text_equal(state, "elsewhere"))
        return arena_printf(view->arena, "on %s", words_member(view->arena, job, "host"));
    if (!json_is_string(json_object_get(job, "outcome")))
        return state;
    return format_outcome(view->arena, json_get_text(job, "outcome"), json_get_int(job, "status"));
}

/* The dialects' defaults say nothing. */
static const char *telling_id(const struct view *view, const json_t *job)
{
    const char *id = words_member(view->arena, job, "job_id");
    bool is_uuid = strlen(id) == 36 && id[8] == '-' && id[23] == '-';
    return is_uuid || text_equal(id, "default") || text_equal(id, "none") ? "" : id;
}

static const char *lifetime(const struct view *view, const json_t *job)
{
    double end =
        json_is_number(json_object_get(job, "ended")) ? number_in(job, "ended") : clock_wall();
    return format_duration(view->arena, end - number_in(job, "started"));
}

static const char *state_in_full(const struct view *view, const json_t *job)
{
    struct arena *arena = view->arena;
    const char *state = json_get_text(job, "state"), *words = state_in_words(view, job);
    const char *started = cell_in(view, job, "started", format_time);
    const char *ended = cell_in(view, job, "ended", format_time);
    if (text_equal(state, "killed"))
        return arena_printf(
            arena, "killed: its launcher is gone and recorded no end; started %s, last event %s",
            started, ended);
    if (text_equal(state, "elsewhere"))
        return arena_printf(arena,
                            "started %s %s, with no end on record; it can be asked only there",
                            started, words);
    if (text_equal(state, "waiting"))
        words = "waiting for nodes";
    if (!*started)
        return words;
    if (*ended)
        return arena_printf(arena, "%s at %s, after %s", words, ended, lifetime(view, job));
    return arena_printf(arena, "%s; started %s, %s ago", words, started, lifetime(view, job));
}

/* The job's pace is its slowest rank's, which says little if the others run free of it. */
static const char *pace(const struct view *view, const json_t *job)
{
    const json_t *ranks = json_object_get(job, "ranks");
    const char *lowest = cell_in(view, job, "steps_per_second", format_si);
    double highest = 0;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        double rate =
            json_number_value(json_object_get(json_array_get(ranks, i), "steps_per_second"));
        highest = rate > highest ? rate : highest;
    }
    if (!*lowest || highest <= 2 * json_number_value(json_object_get(job, "steps_per_second")))
        return lowest;
    return arena_printf(view->arena, "%s to %s", lowest, format_si(view->arena, highest));
}

static const char *progress(const struct view *view, const json_t *job)
{
    struct arena *arena = view->arena;
    struct strlist parts = {0};
    int ranks = json_get_int(job, "rank_count"), nodes = json_get_int(job, "node_count");
    const char *rate = pace(view, job);
    if (*cell_whole(view, job, "generation"))
        strlist_add(arena, &parts,
                    arena_printf(arena, "generation %s", cell_whole(view, job, "generation")));
    if (ranks > 0)
        strlist_add(arena, &parts,
                    arena_printf(arena, "%d rank%s on %d node%s", ranks, plural(ranks), nodes,
                                 plural(nodes)));
    if (*cell_whole(view, job, "step"))
        strlist_add(arena, &parts, arena_printf(arena, "step %s", cell_whole(view, job, "step")));
    if (*rate)
        strlist_add(arena, &parts, arena_printf(arena, "%s steps a second", rate));
    return strlist_join(arena, &parts, ", ");
}

static const char *last_progress(const struct view *view, const json_t *job)
{
    const char *age = cell_in(view, job, "progress_age", format_duration);
    const json_t *ranks = json_object_get(job, "ranks");
    const char *section = "";
    for (size_t i = 0; i < json_array_size(ranks) && !*section; i++)
        section = words_member(view->arena, json_array_get(ranks, i), "section");
    if (!*age)
        return text_equal(json_get_text(job, "state"), "running") && json_get_int(job, "rank_count")
                   ? "no progress yet"
                   : "";
    return arena_printf(view->arena, "last progress %s ago%s%s", age,
                        *section ? ", in section " : "", section);
}

static const char *restart_count(const struct view *view, const json_t *job)
{
    size_t all = json_array_size(json_object_get(job, "restarts"));
    int counted = json_get_int(job, "counted_restarts"), most = json_get_int(job, "max_restarts");
    if (all == 0 && most == 0)
        return "";
    if (all <= (size_t)counted)
        return arena_printf(view->arena, "%d of %d allowed", counted, most);
    return arena_printf(view->arena, "%zu, which used %d of the %d allowed", all, counted, most);
}

static const char *submission_in_words(const struct view *view, const json_t *submission)
{
    struct arena *arena = view->arena;
    const char *detail = words_member(arena, submission, "detail");
    if (!json_is_object(submission))
        return "";
    return arena_printf(arena, "%s as %s: %s%s%s",
                        cell_in(view, submission, "submitted", format_time),
                        words_member(arena, submission, "id"),
                        words_member(arena, submission, "where"), *detail ? "; " : "", detail);
}

static void write_facts(const struct view *view, const json_t *job)
{
    struct arena *arena = view->arena;
    const char *id = telling_id(view, job), *cause = words_member(arena, job, "cause");
    const char *error = words_member(arena, job, "error");
    const json_t *nodes = json_object_get(job, "nodes");
    write_fact(view, "job",
               arena_printf(arena, "%s%s%s%s", words_member(arena, job, "name"), *id ? " (" : "",
                            id, *id ? ")" : ""));
    write_fact(view, "script", words_member(arena, job, "script"));
    write_fact(view, "submitted", submission_in_words(view, json_object_get(job, "submission")));
    write_fact(view, "state", state_in_full(view, job));
    write_fact(view, "cause", cause);
    write_fact(view, "error", text_equal(error, cause) ? "" : error);
    write_fact(view, "progress", progress(view, job));
    write_fact(view, "", last_progress(view, job));
    write_fact(view, "restarts", restart_count(view, job));
    if (json_array_size(nodes) == 1)
        write_fact(view, "files", words_member(arena, json_array_get(nodes, 0), "folder"));
    const json_t *missing = json_object_get(job, "missing");
    for (size_t i = 0; i < json_array_size(missing); i++)
        write_fact(view,
                   i                                               ? ""
                   : json_is_number(json_object_get(job, "ended")) ? "missing"
                                                                   : "no answer",
                   text_printable_line(arena, json_string_value(json_array_get(missing, i))));
}

static void write_restarts(const struct view *view, const json_t *restarts)
{
    size_t count = json_array_size(restarts);
    size_t first =
        count > MAX_RESTARTS_SHOWN && !view->is_complete ? count - MAX_RESTARTS_SHOWN : 0;
    struct text_table table = text_table_new(view->arena, "RESTART|>FROM GEN|>TOOK|CAUSE");
    for (size_t i = first; i < count; i++) {
        const json_t *restart = json_array_get(restarts, i);
        text_table_add(&table, "%s", cell_in(view, restart, "time", format_time));
        text_table_add(&table, "%s", cell_whole(view, restart, "generation"));
        text_table_add(&table, "%s%s", cell_in(view, restart, "recovery", format_duration),
                       text_equal(json_get_text(restart, "recovery_until"), "output")
                           ? " to first output"
                           : "");
        text_table_add(&table, "%s", words_member(view->arena, restart, "cause"));
    }
    text_table_write(&table, view->out, view->width);
    if (first > 0)
        view_say(view, "--all shows the %zu earlier one%s.", first, plural((long)first));
}

void view_job(const struct view *view, const json_t *snapshot)
{
    write_facts(view, snapshot);
    view_nodes(view, snapshot);
    view_ranks(view, snapshot);
    view_gpus(view, snapshot);
    write_restarts(view, json_object_get(snapshot, "restarts"));
}

void view_list(const struct view *view, const json_t *briefs)
{
    struct text_table table =
        text_table_new(view->arena, "JOB|ID|STATE|STARTED|>TIME|>RANKS|>GEN|>STEP|>QUIET|SCRIPT");
    for (size_t i = 0; i < json_array_size(briefs); i++) {
        const json_t *job = json_array_get(briefs, i);
        const char *script = words_member(view->arena, job, "script"),
                   *slash = strrchr(script, '/');
        text_table_add(&table, "%s", words_member(view->arena, job, "name"));
        text_table_add(&table, "%s", telling_id(view, job));
        text_table_add(&table, "%s", state_in_words(view, job));
        text_table_add(&table, "%s", cell_in(view, job, "started", format_time));
        text_table_add(&table, "%s",
                       text_equal(json_get_text(job, "state"), "elsewhere") ? ""
                                                                            : lifetime(view, job));
        text_table_add(&table, "%s", cell_whole(view, job, "rank_count"));
        text_table_add(&table, "%s", cell_whole(view, job, "generation"));
        text_table_add(&table, "%s", cell_whole(view, job, "step"));
        text_table_add(&table, "%s", cell_in(view, job, "progress_age", format_duration));
        text_table_add(&table, "%s", slash ? slash + 1 : script);
    }
    text_table_write(&table, view->out, view->width);
}

void view_submissions(const struct view *view, const json_t *submissions)
{
    struct text_table table = text_table_new(view->arena, "SUBMITTED JOB|TO|AT|LAST SEEN|SCRIPT");
    for (size_t i = 0; i < json_array_size(submissions); i++) {
        const json_t *job = json_array_get(submissions, i);
        const char *status = cell_whole(view, job, "status");
        text_table_add(&table, "%s", words_member(view->arena, job, "id"));
        text_table_add(&table, "%s", words_member(view->arena, job, "back_end"));
        text_table_add(&table, "%s", cell_in(view, job, "submitted", format_time));
        text_table_add(&table, "%s%s", *status ? "ended with status " : "not ended", status);
        text_table_add(&table, "%s", words_member(view->arena, job, "script"));
    }
    text_table_write(&table, view->out, view->width);
}
