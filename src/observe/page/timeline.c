#include "observe/page/timeline.h"

#include "base/array.h"
#include "base/text.h"

#include <math.h>

enum {
    DRAWING_WIDTH = 10000,
    /* With more, launchers that fared alike share a lane. */
    MAX_SEPARATE_LANES = 16,
    /* Beyond either, a node's generations share a bar. */
    MAX_BARS = 1000,
    MAX_SPARSE_GENERATIONS = 40, /* beyond which brief losses are not widened */
    MAX_TICKS = 9,
    ZOOM_FACTOR = 8, /* as in the style sheet */
    ZOOM_LEVELS = 3,
};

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

static void begin_row(const struct html_page *page, const char *class, const char *name,
                      const char *caption)
{
    html_printf(page,
                "<div class=\"row %s\"><div class=\"label\" title=\"%s\"><b>%s</b><small>%s</small>"
                "</div><div class=\"track\">",
                class, name, name, caption);
}

static void end_row(const struct html_page *page)
{
    html_printf(page, "</div></div>\n");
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
    const double week = 7 * 86400;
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
    end_row(page);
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
    end_row(page);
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
    end_row(page);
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
    end_row(page);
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

void timeline_write(const struct html_page *page)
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
