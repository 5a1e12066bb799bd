#include "observe/page/page.h"

#include "observe/page/html.h"
#include "observe/page/style.h"

#include <time.h>

void page_write(struct buffer *html, const json_t *history)
{
    struct arena arena = {0};
    const struct page *page = &(struct page){
        .html = html,
        .arena = &arena,
        .history = history,
        .launchers = json_object_get(history, "launchers"),
        .generations = json_object_get(history, "generations"),
        .start = number_in(history, "start"),
        .wall = number_in(json_object_get(history, "time"), "wall"),
    };
    tzset();
    /* The policy is a second guard behind escaping, and the empty icon saves a request for one. */
    put(page,
        "<!DOCTYPE html>\n<html lang=\"en\">\n<head>\n<meta charset=\"utf-8\">\n"
        "<meta http-equiv=\"Content-Security-Policy\" "
        "content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n"
        "<meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n"
        "<link rel=\"icon\" href=\"data:,\">\n"
        "<title>%s: Longboat report</title>\n<style>\n%s</style>\n</head>\n<body>\n<main>\n",
        page_text(page, history, "script"), PAGE_STYLE);
    page_add_headline(page);
    page_add_timeline(page);
    page_add_time_spent(page);
    page_add_failures(page);
    page_add_tables(page);
    put(page, "<footer>Written by Longboat %s. Times are in %s.</footer>\n", LONGBOAT_VERSION,
        page_date(page, page->start, "%Z"));
    put(page, "</main>\n</body>\n</html>\n");
    arena_free(&arena);
}
