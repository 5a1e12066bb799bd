#include "observe/page/page.h"

#include "base/array.h"
#include "base/text.h"
#include "observe/failure_report.h"
#include "observe/page/style.h"

#include <math.h>
#include <string.h>
#include <time.h>

enum {
    /* With more, only the last is expanded, and tallies sum them up. */
    MAX_EXPANDED_FAILURES = 8,
    MAX_TALLY_ROWS = 5,
    DRAWING_WIDTH = 10000,
    /* With more, launchers that fared alike share a lane. */
    MAX_SEPARATE_LANES = 16,
    /* Beyond either, a node's generations share a bar. */
    MAX_BARS = 1000,
    MAX_SPARSE_GENERATIONS = 40, /* beyond which brief losses are not widened */
    MAX_TICKS = 9,
    ZOOM_FACTOR = 8, /* as in the style sheet */
    ZOOM_LEVELS = 3,
    MAX_TEXT_BYTES = 400,
    MINUTE = 60,
    HOUR = 60 * MINUTE,
    DAY = 24 * HOUR,
};

struct html_page {
    struct buffer *html;
    struct arena *arena;
    const struct job_history *history;
    double wall; /* seconds from the job's start to its end */
};

static const struct {
    const char *title, *meaning;
} time_use_labels[TIME_USE_COUNT] = {
    [TIME_TRAINING] = {"Training", "from each generation's first progress to its last"},
    [TIME_LOST_STEPS] = {"Lost steps", "training after the last step that was kept"},
    [TIME_STARTUP] = {"Start-up", "until the first progress"},
    [TIME_RECOVERY] = {"Recovery", "stopping the workers and starting them again"},
    [TIME_HANG] = {"Hangs", "from the last progress until the next, or the stop"},
    [TIME_WAITING] = {"Waiting for nodes", "with too few to run"},
    [TIME_STOPPING] = {"Stopping", "at the end of the job"},
    [TIME_UNKNOWN] = {"Not known", "generations that ran on other nodes"},
};

/* Appends markup. A text from the events must first pass through html_escape() or html_text(). */
#define html_printf(page, ...) buffer_printf((page)->html, __VA_ARGS__)

static const char *html_escape(const struct html_page *page, const char *text)
{
    struct buffer escaped = {0};
    size_t length;
    for (const char *at = text; *at; at += length ? length : 1) {
        length = text_utf8_length(at);
        if (strchr("&<>\"'", *at))
            buffer_printf(&escaped, "&#%d;", *at);
        else if (utf8_is_printable(at) || *at == '\n' || *at == '\t')
            buffer_append(&escaped, at, length);
        else if ((unsigned char)*at < ' ')
            buffer_printf(&escaped, "&#%d;", 0x2400 + *at); /* from Unicode's Control Pictures */
        else
            buffer_add(&escaped, "&#xfffd;");
    }
    return buffer_finish(&escaped, page->arena);
}

/* The same, but cut short if it would fill more than a few lines. Empty for NULL. */
static const char *html_text(const struct html_page *page, const char *text)
{
    if (!text)
        return "";
    if (strlen(text) <= MAX_TEXT_BYTES)
        return html_escape(page, text);
    int length = MAX_TEXT_BYTES;
    while (length > 0 && (text[length] & 0xc0) == 0x80) /* not in the middle of a character */
        length--;
    return html_escape(page, arena_printf(page->arena, "%.*s...", length, text));
}

static const char *in_two_units(const struct html_page *page, long count, long ratio,
                                const char *large, const char *small)
{
    if (count % ratio == 0)
        return arena_printf(page->arena, "%ld %s", count / ratio, large);
    return arena_printf(page->arena, "%ld %s %ld %s", count / ratio, large, count % ratio, small);
}

/* Such as "140 ms", "12.5 s" or "3 d 4 h". */
static const char *html_duration(const struct html_page *page, double seconds)
{
    if (seconds < 0.9995)
        return arena_printf(page->arena, "%.0f ms", seconds * 1000);
    if (seconds < MINUTE - 0.05)
        return arena_printf(page->arena, "%.3g s", seconds);
    if (seconds < HOUR - 0.5)
        return in_two_units(page, lround(seconds), MINUTE, "min", "s");
    if (seconds < DAY - MINUTE / 2.0)
        return in_two_units(page, lround(seconds / MINUTE), HOUR / MINUTE, "h", "min");
    return in_two_units(page, lround(seconds / HOUR), DAY / HOUR, "d", "h");
}

/* As a percentage of the wall time. Only none is "0%", and only all is "100%". */
static const char *html_share(const struct html_page *page, double seconds)
{
    if (seconds <= 0)
        return "0%";
    if (page->wall - seconds < 1e-4)
        return "100%";
    double percent = 100 * seconds / page->wall;
    if (percent < 0.1 || percent > 99.9)
        return percent < 0.1 ? "&lt;0.1%" : "&gt;99.9%";
    return arena_printf(page->arena, "%.1f%%", percent);
}

/* As strftime(). */
static const char *html_date(const struct html_page *page, double time, const char *format)
{
    char text[64] = "";
    struct tm parts;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    if (localtime_r(&(time_t){(time_t)time}, &parts))
        strftime(text, sizeof text, format, &parts);
#pragma GCC diagnostic pop
    return html_escape(page, text_as_utf8(page->arena, text));
}

/* The time of day, with the day if the job is long enough to need it. */
static const char *html_time(const struct html_page *page, double time)
{
    return html_date(page, time, page->wall < DAY / 2.0 ? "%H:%M:%S" : "%b %d %H:%M:%S");
}

/* The headline. */

static void add_key_figure(const struct html_page *page, const char *id, const char *class,
                           const char *title, const char *value, const char *note)
{
    html_printf(
        page, "<div id=\"%s\" class=\"%s\"><dt>%s</dt><dd><b>%s</b><small>%s</small></dd></div>\n",
        id, class, title, value, note);
}

static void add_outcome(const struct html_page *page)
{
    static const struct {
        const char *outcome, *title, *class;
    } labels[] = {
        {"succeeded", "Succeeded", "good"},
        {"signalled", "Stopped", "plain"},
        {"failed", "Failed", "bad"},
        {"fatal_status", "Failed", "bad"},
        {"start_failed", "Could not start", "bad"},
        {"unkillable", "Unkillable worker", "bad"},
        {"refused", "Refused", "bad"},
        {"timed_out", "Timed out", "bad"},
        {"port_blocked", "Port blocked", "bad"},
        {"unhealthy", "Unhealthy", "bad"},
    };
    const struct job_history *history = page->history;
    if (!history->outcome) {
        add_key_figure(page, "outcome", history->is_running ? "live" : "plain", "Outcome",
                       history->is_running ? "Running" : "No end on record", "");
        return;
    }
    const char *title = html_text(page, history->outcome), *class = "plain";
    for (size_t i = 0; i < COUNT_OF(labels); i++)
        if (text_equal(labels[i].outcome, history->outcome)) {
            title = labels[i].title;
            class = labels[i].class;
        }
    add_key_figure(page, "outcome", class, "Outcome", title,
                   arena_printf(page->arena, "exit status %d", history->status));
}

static void add_restart_count(const struct html_page *page)
{
    static const char *const nouns[GENERATION_END_COUNT] = {
        [GENERATION_FAILED] = "failure",
        [GENERATION_HUNG] = "hang",
        [GENERATION_MEMBERSHIP_CHANGED] = "node&nbsp;change",
        [GENERATION_RESTART_REQUESTED] = "request",
    };
    int restarts = page->history->generation_count ? page->history->generation_count - 1 : 0;
    int counts[GENERATION_END_COUNT] = {0};
    for (int i = 0; i < restarts; i++)
        counts[page->history->generations[i].ending]++;
    struct buffer causes = {0};
    for (int ending = 0; ending < GENERATION_END_COUNT; ending++)
        if (nouns[ending] && counts[ending])
            buffer_printf(&causes, "%s%d&nbsp;%s%s", causes.length ? ", " : "", counts[ending],
                          nouns[ending], plural(counts[ending]));
    add_key_figure(page, "restarts", "", "Restarts", arena_printf(page->arena, "%d", restarts),
                   buffer_finish(&causes, page->arena));
}

static void add_recovery_time(const struct html_page *page)
{
    /* Only a heartbeat or a restore shows that training has gone on. */
    static const char *const titles[SIGN_COUNT] = {
        [SIGN_NONE] = "Typical recovery",    [SIGN_HEARTBEAT] = "Typical recovery",
        [SIGN_RESTORE] = "Typical recovery", [SIGN_OUTPUT] = "Restart to first output",
        [SIGN_START] = "Typical restart",
    };
    const struct job_history *history = page->history;
    const char *title = titles[history->recovery_until];
    if (isnan(history->typical_recovery)) {
        add_key_figure(page, "recovery", "", title, "&ndash;", "");
        return;
    }
    double longest = 0;
    for (int i = 0; i < history->generation_count; i++)
        longest = fmax(longest, history->generations[i].recovery);
    add_key_figure(page, "recovery", "", title, html_duration(page, history->typical_recovery),
                   arena_printf(page->arena, "longest %s", html_duration(page, longest)));
}

static const char *html_step(const struct html_page *page, int64_t step)
{
    return step < 0 ? "&ndash;" : arena_printf(page->arena, "%lld", (long long)step);
}

static void add_state_figures(const struct html_page *page)
{
    const struct job_history *history = page->history;
    const struct state_status *state = &history->state;
    html_printf(page, "<dl class=\"figures\">\n");
    add_key_figure(page, "step", "", "Last step made", html_step(page, state->step),
                   "by all ranks");
    add_key_figure(page, "memory-step", "", "Last step in memory",
                   html_step(page, state->memory_step), history->is_running ? "" : "at the end");
    add_key_figure(page, "disk-step", state->save_error ? "bad" : "", "Last step on disk",
                   html_step(page, state->disk_step), html_text(page, state->dir));
    add_key_figure(page, "lost-steps", "", "Steps lost", html_step(page, history->lost_steps),
                   html_duration(page, history->seconds[TIME_LOST_STEPS]));
    html_printf(page, "</dl>\n");
}

static void add_notices(const struct html_page *page)
{
    const struct job_history *history = page->history;
    bool is_damaged = false;
    for (int i = 0; i < history->launcher_count; i++)
        is_damaged |= history->launchers[i].damaged_lines > 0;
    if (history->error)
        html_printf(page, "<p class=\"notice bad\">%s</p>\n", html_text(page, history->error));
    if (history->state.save_error)
        html_printf(page,
                    "<p class=\"notice bad\">The last save of the training state failed: %s</p>\n",
                    html_text(page, history->state.save_error));
    if (history->is_running)
        html_printf(page,
                    "<p class=\"notice\">The job was still running when this was written.</p>\n");
    else if (!history->outcome)
        html_printf(page, "<p class=\"notice\">The events stop before the job ends: its launcher "
                          "was killed, or still runs on another machine.</p>\n");
    if (!history->is_complete)
        html_printf(page,
                    "<p class=\"notice\">Some nodes' events were not at hand, so this is the job "
                    "as %d launcher%s saw it.</p>\n",
                    history->launcher_count, plural(history->launcher_count));
    if (is_damaged)
        html_printf(page,
                    "<p class=\"notice\">Damaged lines among the events were passed over.</p>\n");
}

static const char *job_title(const struct html_page *page)
{
    const struct launcher_record *first = &page->history->launchers[0];
    if (!first->job_name)
        return html_text(page, first->script);
    return html_text(page, arena_printf(page->arena, "%s (%s)", first->job_name, first->script));
}

static void add_headline(const struct html_page *page)
{
    const struct job_history *history = page->history;
    const struct launcher_record *first = &history->launchers[0];
    int nodes = 0;
    for (int i = 0; i < history->generation_count; i++)
        if (history->generations[i].nodes > nodes)
            nodes = history->generations[i].nodes;
    html_printf(page,
                "<header>\n<p class=\"brand\">Longboat report</p>\n<h1>%s</h1>\n"
                "<ul class=\"about\"><li>%s</li><li>job id %s</li><li>%s</li>",
                job_title(page), html_text(page, first->name), html_text(page, first->job_id),
                html_text(page, first->dialect));
    if (nodes > 0)
        html_printf(page, "<li>%d node%s</li>", nodes, plural(nodes));
    html_printf(page, "<li>started %s</li></ul>\n</header>\n<dl class=\"figures\">\n",
                html_date(page, history->start, "%Y-%m-%d %H:%M:%S %Z"));
    add_outcome(page);
    add_key_figure(page, "wall", "", "Wall time", html_duration(page, page->wall),
                   arena_printf(page->arena, "%s %s", history->is_running ? "as of" : "until",
                                html_time(page, history->end)));
    add_key_figure(page, "share", "", history->state.dir ? "Spent on new steps" : "Spent training",
                   html_share(page, history->seconds[TIME_TRAINING]),
                   html_duration(page, history->seconds[TIME_TRAINING]));
    add_restart_count(page);
    add_recovery_time(page);
    html_printf(page, "</dl>\n");
    if (history->state.dir)
        add_state_figures(page);
    add_notices(page);
}

/* The timeline: a row for the whole job, and a lane for each launcher. The job's time spans are
 * drawn once in SVG, and each bar is a view of one part of that drawing. */

/* A launcher's part in one generation. */
struct lane_segment {
    int generation; /* its index in the history */
    const struct attempt_record *attempt;
    bool caused_failure;
};

struct lane {
    const struct launcher_record *launcher;
    struct lane_segment *segments;
    int count;
    int others; /* further launchers that it stands for */
};

struct lanes {
    struct lane *items; /* by their first generation, and their node rank in it */
    int count;
};

static int compare_lanes(const void *left, const void *right)
{
    const struct lane *a = left, *b = right;
    if (a->count == 0 || b->count == 0)
        return COMPARE(a->count == 0, b->count == 0);
    if (a->segments->generation != b->segments->generation)
        return COMPARE(a->segments->generation, b->segments->generation);
    return COMPARE(a->segments->attempt->node_rank, b->segments->attempt->node_rank);
}

static bool needs_own_lane(const struct lane *lane)
{
    for (int i = 0; i < lane->count; i++)
        if (lane->segments[i].caused_failure || lane->segments[i].attempt->is_lost)
            return true;
    return lane->launcher->why_set_aside != NULL;
}

static bool can_share_lane(const struct lane *a, const struct lane *b)
{
    const char *a_outcome = a->launcher->outcome, *b_outcome = b->launcher->outcome;
    if (a->count != b->count || (a_outcome != b_outcome && !text_equal(a_outcome, b_outcome)))
        return false;
    for (int i = 0; i < a->count; i++)
        if (a->segments[i].generation != b->segments[i].generation)
            return false;
    return !needs_own_lane(a) && !needs_own_lane(b);
}

static void merge_lanes(struct lanes *lanes)
{
    int kept = 0;
    for (int i = 0; i < lanes->count; i++) {
        int shared = needs_own_lane(&lanes->items[i]) ? kept : 0;
        while (shared < kept && !can_share_lane(&lanes->items[shared], &lanes->items[i]))
            shared++;
        if (shared < kept)
            lanes->items[shared].others++;
        else
            lanes->items[kept++] = lanes->items[i];
    }
    lanes->count = kept;
}

static struct lanes lay_out_lanes(const struct html_page *page)
{
    const struct job_history *history = page->history;
    struct lanes lanes = {.count = history->launcher_count};
    lanes.items = arena_alloc(page->arena, (size_t)lanes.count, sizeof *lanes.items);
    for (int i = 0; i < lanes.count; i++)
        lanes.items[i].launcher = &history->launchers[i];
    for (int i = 0; i < history->generation_count; i++) {
        const struct generation_record *generation = &history->generations[i];
        const struct failure *failure = generation->failure;
        for (int j = 0; j < generation->attempt_count; j++) {
            const struct attempt_record *attempt = &generation->attempts[j];
            struct lane *lane = &lanes.items[attempt->launcher];
            *ARRAY_ADD(page->arena, lane->segments, lane->count) = (struct lane_segment){
                .generation = i,
                .attempt = attempt,
                .caused_failure = failure && failure->cause.worker.node_rank == attempt->node_rank};
        }
    }
    array_sort(lanes.items, lanes.count, sizeof *lanes.items, compare_lanes);
    if (lanes.count > MAX_SEPARATE_LANES)
        merge_lanes(&lanes);
    return lanes;
}

/* Whether a generation ran without it, and did not end in order to take it in. */
static bool was_spare(const struct html_page *page, const struct lane *lane)
{
    if (lane->segments->generation == 0)
        return false;
    const struct generation_record *first = &page->history->generations[lane->segments->generation];
    const struct generation_record *before = first - 1;
    return lane->launcher->start < before->stopped && before->nodes >= first->nodes;
}

/* Such as "spare, then node 2". */
static const char *lane_caption(const struct html_page *page, const struct lane *lane)
{
    if (lane->others)
        return arena_printf(page->arena, "and %d more like it", lane->others);
    if (lane->count == 0)
        return lane->launcher->why_set_aside ? "set aside" : "never ran";
    const struct attempt_record *first = lane->segments->attempt;
    const struct attempt_record *last = lane->segments[lane->count - 1].attempt;
    struct buffer text = {0};
    buffer_printf(&text, "%snode %d", was_spare(page, lane) ? "spare, then " : "",
                  first->node_rank);
    if (last->node_rank != first->node_rank)
        buffer_printf(&text, ", later %d", last->node_rank);
    if (lane->launcher->why_set_aside)
        buffer_add(&text, ", set aside");
    else if (last->is_lost)
        buffer_add(&text, ", lost");
    return buffer_finish(&text, page->arena);
}

static double percent_at(const struct html_page *page, double time)
{
    if (page->wall <= 0)
        return 0;
    return fmin(fmax(100 * (time - page->history->start) / page->wall, 0), 100);
}

static const char *position_style(const struct html_page *page, double from, double to)
{
    double left = percent_at(page, from);
    return arena_printf(page->arena, "style=\"left:%.4f%%;width:%.4f%%\"", left,
                        fmax(percent_at(page, to) - left, 0));
}

static void add_drawing(const struct html_page *page)
{
    html_printf(page, "<svg class=\"drawing\" aria-hidden=\"true\"><defs><g id=\"spans\">\n");
    for (enum time_use use = 0; use < TIME_USE_COUNT; use++) {
        html_printf(page, "<path class=\"%s\" d=\"", time_use_names[use]);
        for (int i = 0; i < page->history->span_count; i++) {
            const struct history_span *span = &page->history->spans[i];
            double from = percent_at(page, span->start) * DRAWING_WIDTH / 100;
            double to = percent_at(page, span->end) * DRAWING_WIDTH / 100;
            if (span->use == use)
                html_printf(page, "M%.3f -1H%.3fV2H%.3fZ", from, fmax(to, from + 0.002), from);
        }
        html_printf(page, "\"/>\n");
    }
    html_printf(page, "</g></defs></svg>\n");
}

static void add_bar(const struct html_page *page, double from, double to, const char *title)
{
    double left = percent_at(page, from) * DRAWING_WIDTH / 100;
    double width = fmax(percent_at(page, to) * DRAWING_WIDTH / 100 - left, 0.01);
    html_printf(page,
                "<div class=\"bar\" %s title=\"%s\"><svg viewBox=\"%.3f 0 %.3f 1\" "
                "preserveAspectRatio=\"none\"><use href=\"#spans\"/></svg></div>",
                position_style(page, from, to), title, left, width);
}

/* It links to row `index` of the page's `table`. */
static void add_mark(const struct html_page *page, const char *class, double time,
                     const char *table, int index, const char *title)
{
    html_printf(page,
                "<a class=\"mark %s\" style=\"left:%.4f%%\" href=\"#%s-%d\" title=\"%s: %s\"></a>",
                class, percent_at(page, time), table, index, html_time(page, time), title);
}

static void mark_failure(const struct html_page *page, int index)
{
    const struct generation_record *generation = &page->history->generations[index];
    add_mark(page, generation_end_names[generation->ending], generation->stopped, "failure", index,
             html_text(page, generation->cause));
}

#define END_ROW "</div></div>\n"

static void begin_row(const struct html_page *page, const char *class, const char *name,
                      const char *caption)
{
    html_printf(page,
                "<div class=\"row %s\"><div class=\"label\" title=\"%s\"><b>%s</b><small>%s</small>"
                "</div><div class=\"track\">",
                class, name, name, caption);
}

static double tick_interval(double at_least)
{
    static const double round[] = {0.001, 0.002, 0.005, 0.01,   0.02,  0.05, 0.1,  0.2,
                                   0.5,   1,     2,     5,      10,    15,   30,   60,
                                   120,   300,   600,   900,    1800,  3600, 7200, 10800,
                                   21600, 43200, 86400, 172800, 345600};
    for (size_t i = 0; i < COUNT_OF(round); i++)
        if (round[i] >= at_least)
            return round[i];
    const double week = 7 * DAY;
    return ceil(at_least / week) * week;
}

static void add_axis_row(const struct html_page *page, int zoom_levels)
{
    begin_row(page, "axis", "", "");
    for (int level = 0; level < zoom_levels; level++) {
        double zoom = pow(ZOOM_FACTOR, level);
        double interval = tick_interval(page->wall / (MAX_TICKS * zoom));
        double label_width = page->wall / (12 * zoom);
        html_printf(page, "<div class=\"level-%d\">", level);
        for (int i = 0; i * interval + label_width < page->wall; i++)
            html_printf(page, "<span style=\"left:%.4f%%\">%s</span>",
                        100 * i * interval / page->wall,
                        i ? html_duration(page, i * interval) : "0");
        html_printf(page, "</div>");
    }
    html_printf(page, END_ROW);
}

static void add_generations_row(const struct html_page *page)
{
    begin_row(page, "generations", "Generation", "");
    for (int i = 0; i < page->history->generation_count; i++) {
        const struct generation_record *generation = &page->history->generations[i];
        html_printf(page,
                    "<a href=\"#generations-%d\" %s title=\"generation %d\"><span>%d</span></a>", i,
                    position_style(page, generation->start, generation->end), generation->number,
                    generation->number);
    }
    html_printf(page, END_ROW);
}

static void add_job_row(const struct html_page *page)
{
    const struct job_history *history = page->history;
    const struct incidents *changes = &history->incidents[INCIDENT_MEMBERSHIP_CHANGE];
    const struct incidents *servers = &history->incidents[INCIDENT_SERVER_RESTART];
    begin_row(page, "job", "Whole job", "");
    add_bar(page, history->start, history->end, "");
    for (int i = 0; i < changes->count; i++)
        add_mark(page, "change", changes->items[i].time, "changes", i,
                 html_text(page, changes->items[i].text));
    for (int i = 0; i < servers->count; i++)
        add_mark(page, "server", servers->items[i].time, "server_restarts", i,
                 "a server restarted alone");
    for (int i = 0; i < history->generation_count; i++)
        if (history->generations[i].failure)
            mark_failure(page, i);
    html_printf(page, END_ROW);
}

static void add_lane_bars(const struct html_page *page, const struct lane *lane, bool joins_bars)
{
    for (int i = 0; i < lane->count; i++) {
        const struct attempt_record *first = lane->segments[i].attempt;
        while (joins_bars && i + 1 < lane->count &&
               lane->segments[i + 1].generation == lane->segments[i].generation + 1)
            i++;
        const struct attempt_record *last = lane->segments[i].attempt;
        const char *title = first == last ? arena_printf(page->arena, "generation %d, as node %d",
                                                         first->generation, first->node_rank)
                                          : arena_printf(page->arena, "generations %d to %d",
                                                         first->generation, last->generation);
        add_bar(page, first->start, last->end, title);
    }
}

static void add_lane_row(const struct html_page *page, const struct lane *lane, bool joins_bars)
{
    const struct launcher_record *launcher = lane->launcher;
    double end = launcher->is_running ? page->history->end : launcher->last_event;
    begin_row(page, "lane", html_text(page, launcher->host), lane_caption(page, lane));
    html_printf(page, "<i class=\"idle\" %s></i>", position_style(page, launcher->start, end));
    if (launcher->why_set_aside)
        html_printf(page, "<i class=\"aside\" %s title=\"set aside: %s\"></i>",
                    position_style(page, launcher->set_aside_at, end),
                    html_text(page, launcher->why_set_aside));
    add_lane_bars(page, lane, joins_bars);
    for (int i = 0; i < lane->count; i++) {
        const struct lane_segment *segment = &lane->segments[i];
        if (segment->caused_failure)
            mark_failure(page, segment->generation);
        else if (segment->attempt->is_lost)
            add_mark(page, "lost", segment->attempt->end, "generations", segment->generation,
                     "this launcher's events stop");
    }
    html_printf(page, END_ROW);
}

static void add_legend_entry(const struct html_page *page, bool is_used, const char *class,
                             const char *meaning)
{
    if (is_used)
        html_printf(page, "<li><i class=\"%s\"></i>%s</li>", class, meaning);
}

static void add_legend(const struct html_page *page, const struct lanes *lanes)
{
    const struct job_history *history = page->history;
    bool any_lost = false, any_set_aside = false, has_ending[GENERATION_END_COUNT] = {0};
    for (const struct lane *lane = lanes->items; lane < lanes->items + lanes->count; lane++) {
        any_lost |= lane->count > 0 && lane->segments[lane->count - 1].attempt->is_lost;
        any_set_aside |= lane->launcher->why_set_aside != NULL;
    }
    for (int i = 0; i < history->generation_count; i++)
        has_ending[history->generations[i].ending] = true;
    html_printf(page, "<ul class=\"legend\">");
    for (enum time_use use = 0; use < TIME_USE_COUNT; use++)
        add_legend_entry(page, history->seconds[use] > 0, time_use_names[use],
                         time_use_labels[use].title);
    add_legend_entry(page, lanes->count > 1, "idle", "No workers");
    add_legend_entry(page, any_set_aside, "aside", "Set aside");
    add_legend_entry(page, has_ending[GENERATION_FAILED], "mark failed", "Failure");
    add_legend_entry(page, has_ending[GENERATION_HUNG], "mark hung", "Hang");
    add_legend_entry(page, any_lost, "mark lost", "Node lost");
    add_legend_entry(page, history->incidents[INCIDENT_MEMBERSHIP_CHANGE].count > 0, "mark change",
                     "Membership change");
    add_legend_entry(page, history->incidents[INCIDENT_SERVER_RESTART].count > 0, "mark server",
                     "Server restart");
    html_printf(page, "</ul>\n");
}

static void add_timeline(const struct html_page *page)
{
    struct lanes lanes = lay_out_lanes(page);
    int segments = 0;
    for (int i = 0; i < lanes.count; i++)
        segments += lanes.items[i].count;
    bool is_dense = page->history->generation_count > MAX_SPARSE_GENERATIONS;
    int zoom_levels = page->history->generation_count > 1 ? ZOOM_LEVELS : 1;
    html_printf(page, "<section id=\"timeline\" class=\"%s\">\n<h2>Timeline</h2>\n",
                is_dense ? "dense" : "sparse");
    for (int level = 0; zoom_levels > 1 && level < zoom_levels; level++)
        html_printf(page,
                    "<input type=\"radio\" name=\"zoom\" id=\"zoom-%d\"%s>"
                    "<label for=\"zoom-%d\" title=\"zoom\">%.0f&times;</label>\n",
                    level, level ? "" : " checked", level, pow(ZOOM_FACTOR, level));
    html_printf(page, "<div class=\"card\">\n");
    add_drawing(page);
    html_printf(page, "<div class=\"window\"><div class=\"chart\">\n<div class=\"pinned\">\n");
    add_axis_row(page, zoom_levels);
    add_generations_row(page);
    add_job_row(page);
    html_printf(page, "</div>\n");
    for (int i = 0; i < lanes.count; i++)
        add_lane_row(page, &lanes.items[i], is_dense || segments > MAX_BARS);
    html_printf(page, "</div></div>\n");
    add_legend(page, &lanes);
    html_printf(page, "</div>\n</section>\n");
}

static void add_time_uses(const struct html_page *page)
{
    if (page->wall <= 0)
        return;
    html_printf(page,
                "<section id=\"time\">\n<h2>Where the time went</h2>\n<table class=\"card\">\n");
    for (enum time_use use = 0; use < TIME_USE_COUNT; use++) {
        double seconds = page->history->seconds[use];
        if (seconds > 0 || use == TIME_TRAINING)
            html_printf(page,
                        "<tr><th>%s <small>%s</small></th><td class=\"meter\"><i class=\"%s\" "
                        "style=\"width:%.2f%%\"></i></td><td class=\"number\">%s</td>"
                        "<td class=\"number\">%s</td></tr>\n",
                        time_use_labels[use].title, time_use_labels[use].meaning,
                        time_use_names[use], 100 * seconds / page->wall,
                        html_duration(page, seconds), html_share(page, seconds));
    }
    html_printf(page, "</table>\n</section>\n");
}

/* The failures. */

struct tally_row {
    const char *name;
    int count;
};

static const char *failure_host(const struct html_page *page, const struct failure *failure)
{
    return html_text(page, failure->cause.worker.host);
}

/* An exception's type without its message, or else the reason. */
static const char *failure_type(const struct html_page *page, const struct failure *failure)
{
    const char *exception = failure->cause.exception ? failure->cause.exception : "";
    size_t length = strcspn(exception, ": \n");
    if (length > 0 && length < 80)
        return html_escape(page, arena_strndup(page->arena, exception, length));
    if (failure->cause.reason == REASON_EXIT)
        return arena_printf(page->arena, "status %d", failure->status);
    char *reason = arena_strdup(page->arena, failure_reason_name(failure->cause.reason));
    for (char *at = reason; (at = strchr(at, '_'));)
        *at = ' ';
    return reason;
}

static int compare_tally_rows(const void *left, const void *right)
{
    const struct tally_row *a = left, *b = right;
    return COMPARE(a->count, b->count);
}

static void add_tally(const struct html_page *page, const char *title,
                      const char *(*name_of)(const struct html_page *, const struct failure *))
{
    const struct job_history *history = page->history;
    struct tally_row *rows =
        arena_alloc(page->arena, (size_t)history->generation_count, sizeof *rows);
    int count = 0;
    for (int i = 0; i < history->generation_count; i++) {
        if (!history->generations[i].failure)
            continue;
        const char *name = name_of(page, history->generations[i].failure);
        int row = 0;
        while (row < count && !text_equal(rows[row].name, name))
            row++;
        if (row == count)
            rows[count++].name = name;
        rows[row].count++;
    }
    array_sort(rows, count, sizeof *rows, compare_tally_rows);
    html_printf(page,
                "<table class=\"card\"><tr><th>%s</th><th class=\"number\">Failures</th></tr>\n",
                title);
    for (int row = count - 1; row >= 0 && row >= count - MAX_TALLY_ROWS; row--)
        html_printf(page, "<tr><td class=\"words\">%s</td><td class=\"number\">%d</td></tr>\n",
                    rows[row].name, rows[row].count);
    if (count > MAX_TALLY_ROWS)
        html_printf(page, "<tr><td colspan=\"2\"><small>and %d more</small></td></tr>\n",
                    count - MAX_TALLY_ROWS);
    html_printf(page, "</table>\n");
}

/* By its commits, or else by its heartbeats. */
static int64_t last_step(const struct generation_record *generation)
{
    return generation->state.run.last_step < 0 ? generation->step : generation->state.run.last_step;
}

static void add_failure(const struct html_page *page, int index, bool is_expanded)
{
    static const char *const recovered[SIGN_COUNT] = {[SIGN_HEARTBEAT] = "training again",
                                                      [SIGN_RESTORE] = "training again",
                                                      [SIGN_OUTPUT] = "first output",
                                                      [SIGN_START] = "started again"};
    const struct generation_record *generation = &page->history->generations[index];
    html_printf(page,
                "<details id=\"failure-%d\" class=\"card failure %s\"%s><summary><b>%s</b>"
                "<small>%s &middot; generation %d &middot; %s",
                index, generation_end_names[generation->ending], is_expanded ? " open" : "",
                html_text(page, generation->cause), html_time(page, generation->stopped),
                generation->number, failure_host(page, generation->failure));
    if (last_step(generation) != NO_STEP)
        html_printf(page, " &middot; step %lld", (long long)last_step(generation));
    if (generation->state.lost_steps >= 0)
        html_printf(page, " &middot; %s step%s lost", html_step(page, generation->state.lost_steps),
                    plural(generation->state.lost_steps));
    if (generation->failed_section)
        html_printf(page, " &middot; in section %s", html_text(page, generation->failed_section));
    if (generation->recovery_until != SIGN_NONE)
        html_printf(page, " &middot; %s after %s", recovered[generation->recovery_until],
                    html_duration(page, generation->recovery));
    /* The report's first line is the cause again. */
    const char *newline = strchr(failure_report(page->arena, generation->failure), '\n');
    html_printf(page, "</small></summary><pre>%s</pre></details>\n",
                html_escape(page, newline ? newline + 1 : ""));
}

static void add_failures(const struct html_page *page)
{
    const struct job_history *history = page->history;
    int count = 0, last = -1;
    for (int i = 0; i < history->generation_count; i++)
        if (history->generations[i].failure) {
            count++;
            last = i;
        }
    bool are_many = count > MAX_EXPANDED_FAILURES;
    html_printf(page, "<section id=\"failures\">\n<h2>Failures <small>%d</small></h2>\n", count);
    if (count == 0)
        html_printf(page, "<p class=\"card empty\">No failure is on record.</p>\n");
    if (are_many) {
        html_printf(page, "<div class=\"tallies\">\n");
        add_tally(page, "Commonest causes", failure_type);
        add_tally(page, "Commonest hosts", failure_host);
        html_printf(page, "</div>\n");
    }
    html_printf(page, "<div class=\"%s\">\n", are_many ? "long" : "");
    for (int i = 0; i < history->generation_count; i++)
        if (history->generations[i].failure)
            add_failure(page, i, i == last || !are_many);
    html_printf(page, "</div>\n</section>\n");
}

/* The tables. */

static void add_time_cell(const struct html_page *page, double time)
{
    html_printf(page, "<td>%s <small>+%s</small></td>", html_time(page, time),
                html_duration(page, fmax(time - page->history->start, 0)));
}

static void add_text_cell(const struct html_page *page, const char *text)
{
    html_printf(page, "<td class=\"words\">%s</td>", html_text(page, text));
}

static void add_number_cell(const struct html_page *page, int64_t number)
{
    html_printf(page, "<td class=\"number\">%lld</td>", (long long)number);
}

static void add_duration_cell(const struct html_page *page, double seconds)
{
    html_printf(page, "<td class=\"number\">%s</td>",
                isnan(seconds) ? "" : html_duration(page, seconds));
}

static void add_incident_row(const struct html_page *page, const void *item)
{
    const struct incident *incident = item;
    add_time_cell(page, incident->time);
    if (incident->kind == INCIDENT_HANG_WARNING)
        add_duration_cell(page, incident->seconds);
    else if (incident->kind != INCIDENT_MEMBERSHIP_CHANGE)
        add_number_cell(page, incident->subject);
    add_text_cell(page, incident->text ? incident->text : "empty tables");
    if (incident->kind == INCIDENT_SERVER_RESTART)
        add_duration_cell(page, incident->seconds);
}

static void add_section_row(const struct html_page *page, const void *item)
{
    const struct timed_section *section = item;
    add_text_cell(page, section->name);
    add_number_cell(page, section->count);
    add_duration_cell(page, section->seconds);
    add_duration_cell(page, section->longest);
}

static const char *why_cold(const struct generation_record *generation)
{
    for (int i = 0; i < generation->attempt_count; i++)
        for (int j = 0; j < generation->attempts[i].worker_count; j++)
            if (generation->attempts[i].workers[j].why_cold)
                return generation->attempts[i].workers[j].why_cold;
    return "";
}

static void add_state_cells(const struct html_page *page, const struct generation_state *state)
{
    if (!state->run.dir || text_equal(state->run.source, "none"))
        html_printf(page, "<td></td>");
    else
        html_printf(page, "<td>step %s <small>%s</small></td>",
                    html_step(page, state->run.first_step), html_text(page, state->run.source));
    html_printf(page, "<td class=\"number\">%s</td>",
                state->lost_steps < 0 ? "" : html_step(page, state->lost_steps));
}

static void add_generation_row(const struct html_page *page, const void *item)
{
    const struct generation_record *generation = item;
    add_number_cell(page, generation->number);
    add_time_cell(page, generation->start);
    add_number_cell(page, generation->nodes);
    if (generation->cold)
        html_printf(page, "<td class=\"words\">%d warm, %d cold <small>%s</small></td>",
                    generation->warm, generation->cold, html_text(page, why_cold(generation)));
    else
        html_printf(page, "<td>%s</td>", generation->warm ? "warm" : "cold");
    add_duration_cell(page, generation->trained);
    if (last_step(generation) == NO_STEP)
        html_printf(page, "<td></td>");
    else
        add_number_cell(page, last_step(generation));
    if (page->history->state.dir)
        add_state_cells(page, &generation->state);
    add_text_cell(page,
                  generation->ending == GENERATION_RUNNING ? "still running" : generation->cause);
}

static void add_launcher_row(const struct html_page *page, const void *item)
{
    const struct launcher_record *launcher = item;
    html_printf(page, "<td class=\"words\">%s <small>pid %d</small></td>",
                html_text(page, launcher->host), launcher->pid);
    add_time_cell(page, launcher->start);
    html_printf(page, "<td class=\"words\">");
    if (launcher->outcome)
        html_printf(page, "%s, status %d", html_text(page, launcher->outcome), launcher->status);
    else
        html_printf(page, "%s", launcher->is_running ? "still running" : "no end on record");
    if (launcher->why_set_aside)
        html_printf(page, "; set aside: %s", html_text(page, launcher->why_set_aside));
    if (launcher->clock_offset != 0)
        html_printf(page, " <small>clock taken as %s %s</small>",
                    html_duration(page, fabs(launcher->clock_offset)),
                    launcher->clock_offset > 0 ? "behind" : "ahead");
    html_printf(page, "</td>");
    add_text_cell(page, launcher->log_dir);
}

/* The timeline links to rows by `id` and index. */
static void add_table(const struct html_page *page, const char *id, const char *title,
                      const char *headings, const void *items, int rows, size_t item_size,
                      void (*add_row)(const struct html_page *page, const void *item))
{
    if (rows == 0)
        return;
    html_printf(page,
                "<section id=\"%s\">\n<h2>%s <small>%d</small></h2>\n<div class=\"card long\">"
                "<table>\n<thead><tr>%s</tr></thead>\n<tbody>\n",
                id, title, rows, headings);
    for (int row = 0; row < rows; row++) {
        html_printf(page, "<tr id=\"%s-%d\">", id, row);
        add_row(page, (const char *)items + (size_t)row * item_size);
        html_printf(page, "</tr>\n");
    }
    html_printf(page, "</tbody>\n</table></div>\n</section>\n");
}

#define ROWS(items, count) (items), (count), sizeof *(items)
#define INCIDENTS(kind) ROWS(history->incidents[kind].items, history->incidents[kind].count)
#define TEXT(title) "<th>" title "</th>"
#define NUMBER(title) "<th class=\"number\">" title "</th>"

static void add_tables(const struct html_page *page)
{
    const struct job_history *history = page->history;
    add_table(page, "changes", "Membership changes", TEXT("When") TEXT("What"),
              INCIDENTS(INCIDENT_MEMBERSHIP_CHANGE), add_incident_row);
    add_table(page, "server_restarts", "Servers restarted alone",
              TEXT("When") NUMBER("Server") TEXT("From") NUMBER("Updates lost"),
              INCIDENTS(INCIDENT_SERVER_RESTART), add_incident_row);
    add_table(page, "late_ranks", "Late ranks", TEXT("When") NUMBER("Rank") TEXT("What"),
              INCIDENTS(INCIDENT_STRAGGLER), add_incident_row);
    add_table(page, "hang_warnings", "Hang warnings",
              TEXT("When") NUMBER("No progress for") TEXT("Stacks"),
              INCIDENTS(INCIDENT_HANG_WARNING), add_incident_row);
    add_table(page, "sections", "Sections",
              TEXT("Name") NUMBER("Times") NUMBER("In all") NUMBER("Longest"),
              ROWS(history->sections.items, history->sections.count), add_section_row);
    const char *state_headings = history->state.dir ? TEXT("Restored") NUMBER("Steps lost") : "";
    add_table(page, "generations", "Generations",
              arena_printf(page->arena,
                           NUMBER("#") TEXT("Started") NUMBER("Nodes") TEXT("Start")
                               NUMBER("Trained") NUMBER("Last step") "%s" TEXT("How it ended"),
                           state_headings),
              ROWS(history->generations, history->generation_count), add_generation_row);
    add_table(page, "launchers", "Launchers",
              TEXT("Host") TEXT("Started") TEXT("How it ended") TEXT("Logs"),
              ROWS(history->launchers, history->launcher_count), add_launcher_row);
}

void page_write(struct buffer *html, const struct job_history *history)
{
    struct arena arena = {0};
    const struct html_page *page = &(struct html_page){
        .html = html, .arena = &arena, .history = history, .wall = history->end - history->start};
    tzset();
    /* The policy is a second guard behind escaping, and the empty icon saves a request for one. */
    html_printf(
        page,
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" "
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n"
        "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
        "<link rel=\"icon\" href=\"data:,\">\n"
        "<title>%s: Longboat report</title>\n<style>\n%s</style>\n</head>\n<body>\n<main>\n",
        job_title(page), PAGE_STYLE);
    add_headline(page);
    add_timeline(page);
    add_time_uses(page);
    add_failures(page);
    add_tables(page);
    html_printf(page, "<footer>Written by Longboat %s. Times are in %s.</footer>\n",
                LONGBOAT_VERSION, html_date(page, history->start, "%Z"));
    html_printf(page, "</main>\n</body>\n</html>\n");
    arena_free(&arena);
}
