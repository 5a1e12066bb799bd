/* The headline, and where the time went. */
#include "base/text.h"
#include "observe/page/html.h"

#include <math.h>

struct verdict {
    const char *outcome;
    const char *words;
    const char *tone;
};

static struct verdict verdict_on(const struct page *page)
{
    static const struct verdict verdicts[] = {
        {"succeeded", "Succeeded", "good"},
        {"running", "Running", "live"},
        {"signalled", "Stopped", "plain"},
        {"unfinished", "No end on record", "plain"},
        {"failed", "Failed", "bad"},
        {"fatal_status", "Failed", "bad"},
        {"start_failed", "Could not start", "bad"},
        {"unkillable", "Unkillable worker", "bad"},
        {"refused", "Refused", "bad"},
        {"timed_out", "Timed out", "bad"},
        {"port_blocked", "Port blocked", "bad"},
        {"unhealthy", "Unhealthy", "bad"},
    };
    for (size_t i = 0; i < COUNT_OF(verdicts); i++)
        if (text_equal(verdicts[i].outcome, json_get_text(page->history, "outcome")))
            return verdicts[i];
    return (struct verdict){.words = page_text(page, page->history, "outcome"), .tone = "plain"};
}

static void add_figure(const struct page *page, const char *id, const char *tone, const char *title,
                       const char *value, const char *remark)
{
    put(page, "<div id=\"%s\" class=\"%s\"><dt>%s</dt><dd><b>%s</b><small>%s</small></dd></div>\n",
        id, tone, title, value, remark);
}

static int count_endings(const struct page *page, const char *ending)
{
    int count = 0;
    for (size_t i = 0; i + 1 < json_array_size(page->generations); i++)
        count += text_equal(json_get_text(json_array_get(page->generations, i), "ending"), ending);
    return count;
}

static const char *restarts_in_words(const struct page *page)
{
    static const char *const names[][2] = {{"failed", "failure"},
                                           {"hung", "hang"},
                                           {"membership", "node&nbsp;change"},
                                           {"requested", "request"}};
    struct buffer text = {0};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        int count = count_endings(page, names[i][0]);
        if (count)
            buffer_printf(&text, "%s%d&nbsp;%s%s", text.length ? ", " : "", count, names[i][1],
                          plural(count));
    }
    return buffer_finish(&text, page->arena);
}

static double largest_in(const json_t *objects, const char *key)
{
    double largest = 0;
    for (size_t i = 0; i < json_array_size(objects); i++)
        largest = fmax(largest, number_in(json_array_get(objects, i), key));
    return largest;
}

/* Only a heartbeat shows that training has gone on. */
static const char *recovery_title(const json_t *history)
{
    const char *until = json_get_text(history, "recovery_until");
    if (text_equal(until, "output"))
        return "Restart to first output";
    return text_equal(until, "start") ? "Typical restart" : "Typical recovery";
}

static void add_figures(const struct page *page)
{
    const json_t *history = page->history;
    struct arena *arena = page->arena;
    struct verdict verdict = verdict_on(page);
    double training = number_in(json_object_get(history, "time"), "training");
    bool recovered = is_set(history, "typical_recovery");
    put(page, "<dl class=\"figures\">\n");
    add_figure(page, "outcome", verdict.tone, "Outcome", verdict.words,
               is_set(history, "status")
                   ? arena_printf(arena, "exit status %d", json_get_int(history, "status"))
                   : "");
    add_figure(page, "wall", "", "Wall time", page_duration(page, page->wall),
               arena_printf(arena, "%s %s", is_set(history, "running") ? "as of" : "until",
                            page_moment(page, number_in(history, "end"))));
    add_figure(page, "share", "", "Spent training", page_share(page, training),
               page_duration(page, training));
    add_figure(page, "restarts", "", "Restarts",
               arena_printf(arena, "%d", json_get_int(history, "restarts")),
               restarts_in_words(page));
    add_figure(page, "recovery", "", recovery_title(history),
               recovered ? page_duration(page, number_in(history, "typical_recovery")) : "&ndash;",
               recovered
                   ? arena_printf(arena, "longest %s",
                                  page_duration(page, largest_in(page->generations, "recovery")))
                   : "");
    put(page, "</dl>\n");
}

static void add_notices(const struct page *page)
{
    const json_t *history = page->history;
    size_t launchers = json_array_size(page->launchers);
    if (is_set(history, "error"))
        put(page, "<p class=\"notice bad\">%s</p>\n", page_text(page, history, "error"));
    if (is_set(history, "running"))
        put(page, "<p class=\"notice\">The job was still running when this was written.</p>\n");
    if (text_equal(json_get_text(history, "outcome"), "unfinished"))
        put(page, "<p class=\"notice\">The events stop before the job ends: its launcher was "
                  "killed, or still runs on another machine.</p>\n");
    if (!is_set(history, "complete"))
        put(page,
            "<p class=\"notice\">Some nodes' events were not at hand, so this is the job as %zu "
            "launcher%s saw it.</p>\n",
            launchers, plural((long)launchers));
    if (largest_in(page->launchers, "damaged_lines") > 0)
        put(page, "<p class=\"notice\">Damaged lines among the events were passed over.</p>\n");
}

void page_add_headline(const struct page *page)
{
    const json_t *history = page->history;
    long nodes = lround(largest_in(page->generations, "nodes"));
    put(page, "<header>\n<p class=\"brand\">Longboat report</p>\n<h1>%s</h1>\n<ul class=\"about\">",
        page_text(page, history, "script"));
    put(page, "<li>%s</li><li>job id %s</li><li>%s</li>", page_text(page, history, "name"),
        page_text(page, history, "job_id"), page_text(page, history, "dialect"));
    if (nodes > 0)
        put(page, "<li>%ld node%s</li>", nodes, plural(nodes));
    put(page, "<li>started %s</li></ul>\n</header>\n",
        page_date(page, page->start, "%Y-%m-%d %H:%M:%S %Z"));
    add_figures(page);
    add_notices(page);
}

void page_add_time_spent(const struct page *page)
{
    const json_t *time = json_object_get(page->history, "time");
    if (page->wall <= 0)
        return;
    put(page, "<section id=\"time\">\n<h2>Where the time went</h2>\n<table class=\"card\">\n");
    for (const struct kind *kind = page_kinds; kind->name; kind++) {
        double seconds = number_in(time, kind->name);
        if (seconds > 0 || kind == page_kinds)
            put(page,
                "<tr><th>%s <small>%s</small></th><td class=\"meter\"><i class=\"%s\" "
                "style=\"width:%.2f%%\"></i></td><td class=\"number\">%s</td>"
                "<td class=\"number\">%s</td></tr>\n",
                kind->title, kind->meaning, kind->name, 100 * seconds / page->wall,
                page_duration(page, seconds), page_share(page, seconds));
    }
    put(page, "</table>\n</section>\n");
}
