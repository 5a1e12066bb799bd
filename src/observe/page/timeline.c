/* The timeline. The job's spans are drawn once, and each bar is a window on that drawing. */
#include "base/text.h"
#include "observe/page/lanes.h"

#include <math.h>

enum {
    DRAWING_WIDTH = 10000,
    /* Beyond these, a node's generations share a bar, and brief losses are not widened. */
    MAX_BARS = 1000,
    FEW_GENERATIONS = 40,
    MAX_TICKS = 9,
    ZOOM_FACTOR = 8, /* as in the style sheet */
    ZOOM_LEVELS = 3,
};

static double percent_at(const struct page *page, double time)
{
    return page->wall > 0 ? fmin(fmax(100 * (time - page->start) / page->wall, 0), 100) : 0;
}

static const char *placed(const struct page *page, double from, double to)
{
    double left = percent_at(page, from);
    return arena_printf(page->arena, "style=\"left:%.4f%%;width:%.4f%%\"", left,
                        fmax(percent_at(page, to) - left, 0));
}

static void add_drawing(const struct page *page)
{
    const json_t *spans = json_object_get(page->history, "spans");
    put(page, "<svg class=\"drawing\" aria-hidden=\"true\"><defs><g id=\"spans\">\n");
    for (const struct kind *kind = page_kinds; kind->name; kind++) {
        put(page, "<path class=\"%s\" d=\"", kind->name);
        for (size_t i = 0; i < json_array_size(spans); i++) {
            const json_t *span = json_array_get(spans, i);
            double from = percent_at(page, number_in(span, "start")) * DRAWING_WIDTH / 100;
            double to = percent_at(page, number_in(span, "end")) * DRAWING_WIDTH / 100;
            if (text_equal(json_get_text(span, "kind"), kind->name))
                put(page, "M%.3f -1H%.3fV2H%.3fZ", from, fmax(to, from + 0.002), from);
        }
        put(page, "\"/>\n");
    }
    put(page, "</g></defs></svg>\n");
}

static void add_bar(const struct page *page, double from, double to, const char *title)
{
    double left = percent_at(page, from) * DRAWING_WIDTH / 100;
    double width = fmax(percent_at(page, to) * DRAWING_WIDTH / 100 - left, 0.01);
    put(page,
        "<div class=\"bar\" %s title=\"%s\"><svg viewBox=\"%.3f 0 %.3f 1\" "
        "preserveAspectRatio=\"none\"><use href=\"#spans\"/></svg></div>",
        placed(page, from, to), title, left, width);
}

static void add_mark(const struct page *page, const char *kind, double time, const char *list,
                     size_t index, const char *words)
{
    put(page, "<a class=\"mark %s\" style=\"left:%.4f%%\" href=\"#%s-%zu\" title=\"%s: %s\"></a>",
        kind, percent_at(page, time), list, index, page_moment(page, time), words);
}

static void mark_failure(const struct page *page, size_t index)
{
    const json_t *generation = json_array_get(page->generations, index);
    add_mark(page, json_get_text(generation, "ending"), number_in(generation, "stopped"), "failure",
             index, page_text(page, generation, "cause"));
}

static void begin_row(const struct page *page, const char *kind, const char *name,
                      const char *remark)
{
    put(page,
        "<div class=\"row %s\"><div class=\"label\" title=\"%s\"><b>%s</b><small>%s</small></div>"
        "<div class=\"track\">",
        kind, name, name, remark);
}

static void end_row(const struct page *page)
{
    put(page, "</div></div>\n");
}

static void add_generations_row(const struct page *page)
{
    begin_row(page, "generations", "Generation", "");
    for (size_t i = 0; i < json_array_size(page->generations); i++) {
        const json_t *generation = json_array_get(page->generations, i);
        int number = json_get_int(generation, "number");
        put(page, "<a href=\"#generations-%zu\" %s title=\"generation %d\"><span>%d</span></a>", i,
            placed(page, number_in(generation, "start"), number_in(generation, "end")), number,
            number);
    }
    end_row(page);
}

static void add_job_row(const struct page *page)
{
    const json_t *changes = json_object_get(page->history, "changes");
    const json_t *servers = json_object_get(page->history, "server_restarts");
    begin_row(page, "job", "Whole job", "");
    add_bar(page, page->start, page->start + page->wall, "");
    for (size_t i = 0; i < json_array_size(changes); i++)
        add_mark(page, "change", number_in(json_array_get(changes, i), "time"), "changes", i,
                 page_text(page, json_array_get(changes, i), "what"));
    for (size_t i = 0; i < json_array_size(servers); i++)
        add_mark(page, "server", number_in(json_array_get(servers, i), "time"), "server_restarts",
                 i, "a server restarted alone");
    for (size_t i = 0; i < json_array_size(page->generations); i++)
        if (is_set(json_array_get(page->generations, i), "failure"))
            mark_failure(page, i);
    end_row(page);
}

static int number_of(const struct page *page, const struct stint *stint)
{
    return json_get_int(json_array_get(page->generations, stint->generation), "number");
}

static void add_stints(const struct page *page, const struct stint *first, const struct stint *last)
{
    const char *title =
        first == last ? arena_printf(page->arena, "generation %d, as node %d",
                                     number_of(page, first), json_get_int(first->part, "node_rank"))
                      : arena_printf(page->arena, "generations %d to %d", number_of(page, first),
                                     number_of(page, last));
    add_bar(page, number_in(first->part, "start"), number_in(last->part, "end"), title);
}

static void add_lifetime(const struct page *page, const struct lane *lane)
{
    const json_t *launcher = lane->launcher, *aside = json_object_get(launcher, "set_aside");
    double end =
        is_set(launcher, "running") ? page->start + page->wall : number_in(launcher, "last");
    put(page, "<i class=\"idle\" %s></i>", placed(page, number_in(launcher, "start"), end));
    if (is_set(launcher, "set_aside"))
        put(page, "<i class=\"aside\" %s title=\"set aside: %s\"></i>",
            placed(page, number_in(aside, "time"), end), page_text(page, aside, "why"));
}

static void add_lane(const struct page *page, const struct lane *lane, bool joins_bars)
{
    const struct stint *end = lane->stints + lane->count;
    begin_row(page, "lane", page_text(page, lane->launcher, "host"), lane_story(page, lane));
    add_lifetime(page, lane);
    for (const struct stint *first = lane->stints, *last; first < end; first = last + 1) {
        last = first;
        while (joins_bars && last + 1 < end && last[1].generation == last->generation + 1)
            last++;
        add_stints(page, first, last);
    }
    for (const struct stint *stint = lane->stints; stint < end; stint++) {
        if (stint->is_to_blame)
            mark_failure(page, stint->generation);
        else if (is_set(stint->part, "lost"))
            add_mark(page, "lost", number_in(stint->part, "end"), "generations", stint->generation,
                     "this launcher's events stop");
    }
    end_row(page);
}

static double tick_interval(double least)
{
    static const double round[] = {0.001, 0.002, 0.005, 0.01,   0.02,  0.05, 0.1,  0.2,
                                   0.5,   1,     2,     5,      10,    15,   30,   60,
                                   120,   300,   600,   900,    1800,  3600, 7200, 10800,
                                   21600, 43200, 86400, 172800, 345600};
    for (size_t i = 0; i < COUNT_OF(round); i++)
        if (round[i] >= least)
            return round[i];
    const double week = 7 * 86400;
    return ceil(least / week) * week;
}

static void add_axis(const struct page *page, int levels)
{
    begin_row(page, "axis", "", "");
    for (int level = 0; level < levels; level++) {
        double interval = tick_interval(page->wall / (MAX_TICKS * pow(ZOOM_FACTOR, level)));
        put(page, "<div class=\"level-%d\">", level);
        /* The last label needs room to its right. */
        for (int i = 0; i * interval + page->wall / (12 * pow(ZOOM_FACTOR, level)) < page->wall;
             i++)
            put(page, "<span style=\"left:%.4f%%\">%s</span>", 100 * i * interval / page->wall,
                i ? page_duration(page, i * interval) : "0");
        put(page, "</div>");
    }
    end_row(page);
}

static bool any_has(const json_t *objects, const char *key, const char *text)
{
    for (size_t i = 0; i < json_array_size(objects); i++)
        if (text ? text_equal(json_get_text(json_array_get(objects, i), key), text)
                 : is_set(json_array_get(objects, i), key))
            return true;
    return false;
}

static void add_key(const struct page *page, bool is_used, const char *look, const char *meaning)
{
    if (is_used)
        put(page, "<li><i class=\"%s\"></i>%s</li>", look, meaning);
}

static void add_legend(const struct page *page, const struct lanes *lanes)
{
    const json_t *history = page->history;
    bool any_lost = false;
    for (const struct lane *lane = lanes->items; lane < lanes->items + lanes->count; lane++)
        any_lost |= lane->count && is_set(lane->stints[lane->count - 1].part, "lost");
    put(page, "<ul class=\"legend\">");
    for (const struct kind *kind = page_kinds; kind->name; kind++)
        add_key(page, number_in(json_object_get(history, "time"), kind->name) > 0, kind->name,
                kind->title);
    add_key(page, lanes->count > 1, "idle", "No workers");
    add_key(page, any_has(page->launchers, "set_aside", NULL), "aside", "Set aside");
    add_key(page, any_has(page->generations, "ending", "failed"), "mark failed", "Failure");
    add_key(page, any_has(page->generations, "ending", "hung"), "mark hung", "Hang");
    add_key(page, any_lost, "mark lost", "Node lost");
    add_key(page, json_array_size(json_object_get(history, "changes")), "mark change",
            "Membership change");
    add_key(page, json_array_size(json_object_get(history, "server_restarts")), "mark server",
            "Server restart");
    put(page, "</ul>\n");
}

void page_add_timeline(const struct page *page)
{
    struct lanes lanes = lanes_lay_out(page);
    size_t generations = json_array_size(page->generations);
    int levels = generations > 1 ? ZOOM_LEVELS : 1;
    put(page, "<section id=\"timeline\" class=\"%s\">\n<h2>Timeline</h2>\n",
        generations > FEW_GENERATIONS ? "dense" : "sparse");
    for (int level = 0; levels > 1 && level < levels; level++)
        put(page,
            "<input type=\"radio\" name=\"zoom\" id=\"zoom-%d\"%s>"
            "<label for=\"zoom-%d\" title=\"zoom\">%.0f&times;</label>\n",
            level, level ? "" : " checked", level, pow(ZOOM_FACTOR, level));
    put(page, "<div class=\"card\">\n");
    add_drawing(page);
    put(page, "<div class=\"window\"><div class=\"chart\">\n<div class=\"pinned\">\n");
    add_axis(page, levels);
    add_generations_row(page);
    add_job_row(page);
    put(page, "</div>\n");
    for (size_t i = 0; i < lanes.count; i++)
        add_lane(page, &lanes.items[i], lanes.stints > MAX_BARS || generations > FEW_GENERATIONS);
    put(page, "</div></div>\n");
    add_legend(page, &lanes);
    put(page, "</div>\n</section>\n");
}
