#include "observe/page/html.h"

#include "base/text.h"

#include <math.h>
#include <string.h>
#include <time.h>

enum {
    MAX_TEXT_BYTES = 400,
    MINUTE = 60,
    HOUR = 60 * MINUTE,
    DAY = 24 * HOUR,
};

const struct time_use_label time_use_labels[TIME_USE_COUNT] = {
    [TIME_TRAINING] = {"Training", "from each generation's first progress to its last"},
    [TIME_STARTUP] = {"Start-up", "until the first progress"},
    [TIME_RECOVERY] = {"Recovery", "stopping the workers and starting them again"},
    [TIME_HANG] = {"Hangs", "from the last progress until the next, or the stop"},
    [TIME_WAITING] = {"Waiting for nodes", "with too few to run"},
    [TIME_STOPPING] = {"Stopping", "at the end of the job"},
    [TIME_UNKNOWN] = {"Not known", "generations that ran on other nodes"},
};

const char *html_escape(const struct html_page *page, const char *text)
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

const char *html_text(const struct html_page *page, const char *text)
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

const char *html_duration(const struct html_page *page, double seconds)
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

const char *html_share(const struct html_page *page, double seconds)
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

const char *html_date(const struct html_page *page, double time, const char *format)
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

const char *html_time(const struct html_page *page, double time)
{
    return html_date(page, time, page->wall < DAY / 2.0 ? "%H:%M:%S" : "%b %d %H:%M:%S");
}
