#include "observe/page/html.h"

#include "base/text.h"

#include <math.h>
#include <string.h>
#include <time.h>

enum {
    MAX_TEXT = 400,
    MINUTE = 60,
    HOUR = 60 * MINUTE,
    DAY = 24 * HOUR,
};

const struct kind page_kinds[] = {
    {"training", "Training", "from each generation's first progress to its last"},
    {"startup", "Start-up", "until the first progress"},
    {"recovery", "Recovery", "stopping the workers and starting them again"},
    {"hang", "Hangs", "from the last progress until the next, or the stop"},
    {"waiting", "Waiting for nodes", "with too few to run"},
    {"stopping", "Stopping", "at the end of the job"},
    {"unknown", "Not known", "generations that ran on other nodes"},
    {0},
};

const char *page_escape(const struct page *page, const char *text)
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
            buffer_printf(&escaped, "&#%d;", 0x2400 + *at); /* its picture */
        else
            buffer_add(&escaped, "&#xfffd;");
    }
    return buffer_finish(&escaped, page->arena);
}

const char *page_text(const struct page *page, const json_t *object, const char *key)
{
    const char *text = json_get_text(object, key);
    if (strlen(text) <= MAX_TEXT)
        return page_escape(page, text);
    int length = MAX_TEXT;
    while (length > 0 && (text[length] & 0xc0) == 0x80) /* not in the middle of a character */
        length--;
    return page_escape(page, arena_printf(page->arena, "%.*s...", length, text));
}

static const char *in_two_units(const struct page *page, long count, long ratio, const char *large,
                                const char *small)
{
    if (count % ratio == 0)
        return arena_printf(page->arena, "%ld %s", count / ratio, large);
    return arena_printf(page->arena, "%ld %s %ld %s", count / ratio, large, count % ratio, small);
}

const char *page_duration(const struct page *page, double seconds)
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

const char *page_share(const struct page *page, double seconds)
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

const char *page_date(const struct page *page, double time, const char *format)
{
    char text[64] = "";
    struct tm parts;
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wformat-nonliteral"
    if (localtime_r(&(time_t){(time_t)time}, &parts))
        strftime(text, sizeof text, format, &parts);
#pragma GCC diagnostic pop
    return page_escape(page, text_as_utf8(page->arena, text));
}

const char *page_moment(const struct page *page, double time)
{
    return page_date(page, time, page->wall < DAY / 2.0 ? "%H:%M:%S" : "%b %d %H:%M:%S");
}
