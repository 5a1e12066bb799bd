/* Each failure with its report, and for a job with many, what they had in common. */
#include "base/text.h"
#include "observe/page/html.h"

#include <string.h>

enum {
    MAX_OPEN = 8,
    MAX_IN_A_TALLY = 5,
};

static const char *failure_host(const struct page *page, const json_t *failure)
{
    return page_text(page, failure, "host");
}

/* An exception's type, without its message. */
static const char *failure_sort(const struct page *page, const json_t *failure)
{
    const char *exception = json_get_text(failure, "exception");
    size_t length = strcspn(exception, ": \n");
    if (length > 0 && length < 80)
        return page_escape(page, arena_strndup(page->arena, exception, length));
    if (text_equal(json_get_text(failure, "reason"), "exit"))
        return arena_printf(page->arena, "status %d", json_get_int(failure, "status"));
    char *words = arena_strdup(page->arena, page_text(page, failure, "reason"));
    for (char *at = words; (at = strchr(at, '_'));)
        *at = ' ';
    return words;
}

static void add_tally(const struct page *page, const char *title,
                      const char *(*name_of)(const struct page *, const json_t *))
{
    json_t *by_name = json_object(), *rows = json_array();
    for (size_t i = 0; i < json_array_size(page->generations); i++) {
        const json_t *failure = json_object_get(json_array_get(page->generations, i), "failure");
        if (json_is_null(failure))
            continue;
        const char *name = name_of(page, failure);
        json_t *row = json_object_get(by_name, name);
        if (!row) {
            row = json_pack("{ss}", "name", name);
            json_object_set_new(by_name, name, row);
            json_array_append(rows, row);
        }
        set_int(row, "count", json_get_int(row, "count") + 1);
    }
    history_sort(rows, "count");
    size_t count = json_array_size(rows);
    put(page, "<table class=\"card\"><tr><th>%s</th><th class=\"number\">Failures</th></tr>\n",
        title);
    for (size_t i = 0; i < count && i < MAX_IN_A_TALLY; i++) {
        const json_t *row = json_array_get(rows, count - 1 - i);
        put(page, "<tr><td class=\"words\">%s</td><td class=\"number\">%d</td></tr>\n",
            json_get_text(row, "name"), json_get_int(row, "count"));
    }
    if (count > MAX_IN_A_TALLY)
        put(page, "<tr><td colspan=\"2\"><small>and %zu more</small></td></tr>\n",
            count - MAX_IN_A_TALLY);
    put(page, "</table>\n");
    json_decref(by_name);
    json_decref(rows);
}

static void add_failure(const struct page *page, size_t index, bool is_open)
{
    const json_t *generation = json_array_get(page->generations, index);
    const json_t *failure = json_object_get(generation, "failure");
    put(page,
        "<details id=\"failure-%zu\" class=\"card failure %s\"%s><summary><b>%s</b><small>%s "
        "&middot; generation %d &middot; %s",
        index, json_get_text(generation, "ending"), is_open ? " open" : "",
        page_text(page, generation, "cause"), page_moment(page, number_in(generation, "stopped")),
        json_get_int(generation, "number"), page_text(page, failure, "host"));
    if (is_set(generation, "step"))
        put(page, " &middot; step %.0f", number_in(generation, "step"));
    if (is_set(generation, "section"))
        put(page, " &middot; in section %s", page_text(page, generation, "section"));
    const char *until = json_get_text(generation, "recovery_until");
    if (is_set(generation, "recovery"))
        put(page, " &middot; %s after %s",
            text_equal(until, "heartbeat") ? "training again"
            : text_equal(until, "output")  ? "first output"
                                           : "started again",
            page_duration(page, number_in(generation, "recovery")));
    /* The report's heading is the cause again. */
    const char *rows = strchr(json_get_text(failure, "report"), '\n');
    put(page, "</small></summary><pre>%s</pre></details>\n",
        page_escape(page, rows ? rows + 1 : ""));
}

void page_add_failures(const struct page *page)
{
    size_t count = 0, written = 0;
    for (size_t i = 0; i < json_array_size(page->generations); i++)
        count += is_set(json_array_get(page->generations, i), "failure");
    put(page, "<section id=\"failures\">\n<h2>Failures <small>%zu</small></h2>\n", count);
    if (count == 0)
        put(page, "<p class=\"card empty\">No failure is on record.</p>\n");
    if (count > MAX_OPEN) {
        put(page, "<div class=\"tallies\">\n");
        add_tally(page, "Commonest causes", failure_sort);
        add_tally(page, "Commonest hosts", failure_host);
        put(page, "</div>\n");
    }
    put(page, "<div class=\"%s\">\n", count > MAX_OPEN ? "long" : "");
    for (size_t i = 0; i < json_array_size(page->generations); i++)
        if (is_set(json_array_get(page->generations, i), "failure"))
            add_failure(page, i, ++written == count || count <= MAX_OPEN);
    put(page, "</div>\n</section>\n");
}
