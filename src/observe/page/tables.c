/* The page's lists. */
#include "base/text.h"
#include "observe/page/html.h"

#include <math.h>

struct table {
    const char *key; /* of its rows in the history */
    const char *title;
    const char *heads;
    void (*add_cells)(const struct page *page, const json_t *row);
};

static void add_moment(const struct page *page, double time)
{
    put(page, "<td>%s <small>+%s</small></td>", page_moment(page, time),
        page_duration(page, fmax(time - page->start, 0)));
}

static void add_words(const struct page *page, const char *words)
{
    put(page, "<td class=\"words\">%s</td>", words);
}

static void add_number(const struct page *page, const json_t *row, const char *key)
{
    put(page, is_set(row, key) ? "<td class=\"number\">%.0f</td>" : "<td></td>",
        number_in(row, key));
}

static void add_change(const struct page *page, const json_t *change)
{
    add_moment(page, number_in(change, "time"));
    add_words(page, page_text(page, change, "what"));
}

static void add_server_restart(const struct page *page, const json_t *restart)
{
    add_moment(page, number_in(restart, "time"));
    add_number(page, restart, "server");
    add_words(page, is_set(restart, "checkpoint") ? page_text(page, restart, "checkpoint")
                                                  : "empty tables");
    put(page, "<td class=\"number\">%s</td>",
        is_set(restart, "lost_from") && is_set(restart, "lost_to")
            ? page_duration(
                  page, fmax(number_in(restart, "lost_to") - number_in(restart, "lost_from"), 0))
            : "");
}

static void add_late_rank(const struct page *page, const json_t *late)
{
    add_moment(page, number_in(late, "time"));
    add_number(page, late, "rank");
    add_words(page, page_text(page, late, "text"));
}

static void add_duration(const struct page *page, const json_t *row, const char *key)
{
    put(page, "<td class=\"number\">%s</td>", page_duration(page, number_in(row, key)));
}

static void add_hang_warning(const struct page *page, const json_t *warning)
{
    add_moment(page, number_in(warning, "time"));
    add_duration(page, warning, "seconds");
    add_words(page, page_text(page, warning, "text"));
}

static void add_section(const struct page *page, const json_t *section)
{
    add_words(page, page_text(page, section, "name"));
    add_number(page, section, "count");
    add_duration(page, section, "seconds");
    add_duration(page, section, "longest");
}

static const char *why_cold(const struct page *page, const json_t *generation)
{
    const json_t *parts = json_object_get(generation, "parts");
    for (size_t i = 0; i < json_array_size(parts); i++) {
        const json_t *workers = json_object_get(json_array_get(parts, i), "workers");
        for (size_t j = 0; j < json_array_size(workers); j++)
            if (is_set(json_array_get(workers, j), "why"))
                return page_text(page, json_array_get(workers, j), "why");
    }
    return "";
}

static void add_generation(const struct page *page, const json_t *generation)
{
    int warm = json_get_int(generation, "warm"), cold = json_get_int(generation, "cold");
    add_number(page, generation, "number");
    add_moment(page, number_in(generation, "start"));
    add_number(page, generation, "nodes");
    if (cold)
        put(page, "<td class=\"words\">%d warm, %d cold <small>%s</small></td>", warm, cold,
            why_cold(page, generation));
    else
        put(page, "<td>%s</td>", warm ? "warm" : "cold");
    add_duration(page, generation, "trained");
    add_number(page, generation, "step");
    add_words(page, text_equal(json_get_text(generation, "ending"), "running")
                        ? "still running"
                        : page_text(page, generation, "cause"));
}

static void add_launcher(const struct page *page, const json_t *launcher)
{
    put(page, "<td class=\"words\">%s <small>pid %d</small></td>",
        page_text(page, launcher, "host"), json_get_int(launcher, "pid"));
    add_moment(page, number_in(launcher, "start"));
    put(page, "<td class=\"words\">");
    if (is_set(launcher, "end"))
        put(page, "%s, status %d", page_text(page, launcher, "outcome"),
            json_get_int(launcher, "status"));
    else
        put(page, "%s", is_set(launcher, "running") ? "still running" : "no end on record");
    if (is_set(launcher, "set_aside"))
        put(page, "; set aside: %s",
            page_text(page, json_object_get(launcher, "set_aside"), "why"));
    double offset = number_in(launcher, "clock_offset");
    if (offset != 0)
        put(page, " <small>clock taken as %s %s</small>", page_duration(page, fabs(offset)),
            offset > 0 ? "behind" : "ahead");
    put(page, "</td>");
    add_words(page, page_text(page, launcher, "log_dir"));
}

#define HEAD(title) "<th>" title "</th>"
#define NUMBER_HEAD(title) "<th class=\"number\">" title "</th>"

static const struct table tables[] = {
    {"changes", "Membership changes", HEAD("When") HEAD("What"), add_change},
    {"server_restarts", "Servers restarted alone",
     HEAD("When") NUMBER_HEAD("Server") HEAD("From") NUMBER_HEAD("Updates lost"),
     add_server_restart},
    {"late_ranks", "Late ranks", HEAD("When") NUMBER_HEAD("Rank") HEAD("What"), add_late_rank},
    {"hang_warnings", "Hang warnings", HEAD("When") NUMBER_HEAD("No progress for") HEAD("Stacks"),
     add_hang_warning},
    {"sections", "Sections",
     HEAD("Name") NUMBER_HEAD("Times") NUMBER_HEAD("In all") NUMBER_HEAD("Longest"), add_section},
    {"generations", "Generations",
     NUMBER_HEAD("#") HEAD("Started") NUMBER_HEAD("Nodes") HEAD("Start") NUMBER_HEAD("Trained")
         NUMBER_HEAD("Last step") HEAD("How it ended"),
     add_generation},
    {"launchers", "Launchers", HEAD("Host") HEAD("Started") HEAD("How it ended") HEAD("Logs"),
     add_launcher},
};

void page_add_tables(const struct page *page)
{
    for (const struct table *table = tables; table < tables + COUNT_OF(tables); table++) {
        const json_t *rows = json_object_get(page->history, table->key);
        if (json_array_size(rows) == 0)
            continue;
        put(page,
            "<section id=\"%s\">\n<h2>%s <small>%zu</small></h2>\n<div class=\"card long\">"
            "<table>\n<thead><tr>%s</tr></thead>\n<tbody>\n",
            table->key, table->title, json_array_size(rows), table->heads);
        for (size_t i = 0; i < json_array_size(rows); i++) {
            put(page, "<tr id=\"%s-%zu\">", table->key, i);
            table->add_cells(page, json_array_get(rows, i));
            put(page, "</tr>\n");
        }
        put(page, "</tbody>\n</table></div>\n</section>\n");
    }
}
