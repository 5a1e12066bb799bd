#include "submit/kubernetes/pod_log_cursor.h"

#include "base/text.h"

#include <stdio.h>
#include <string.h>

#define DIGITS "0123456789"

enum {
    MAX_LINE_BYTES = 1 << 20
};

/* Reads "2024-01-02T03:04:05.678Z ", and returns its length or 0. `second` has no fraction. */
static size_t parse_timestamp(const char *line, char second[MAX_TIMESTAMP_BYTES])
{
    static const char pattern[] = "0000-00-00T00:00:00";
    size_t whole = strlen(pattern);
    for (size_t i = 0; i < whole; i++)
        if (pattern[i] == '0' ? line[i] < '0' || line[i] > '9' : line[i] != pattern[i])
            return 0;
    const char *zone =
        line + whole + (line[whole] == '.' ? 1 + strspn(line + whole + 1, DIGITS) : 0);
    size_t zone_length = strspn(zone, "Z+-:" DIGITS);
    if (zone[zone_length] != ' ' || zone_length > strlen("+00:00"))
        return 0;
    snprintf(second, MAX_TIMESTAMP_BYTES, "%.*s%.*s", (int)whole, line, (int)zone_length, zone);
    return (size_t)(zone - line) + zone_length + 1;
}

/* Counts a line. False if it has been seen before. */
static bool advance(struct pod_log_cursor *cursor, const char second[MAX_TIMESTAMP_BYTES])
{
    int order = strcmp(second, cursor->second);
    if (order == 0 && cursor->repeats > 0) {
        cursor->repeats--;
        return false;
    }
    if (order > 0) {
        snprintf(cursor->second, sizeof cursor->second, "%s", second);
        cursor->seen = cursor->repeats = 0;
    }
    cursor->seen += order >= 0;
    return true;
}

/* What has no timestamp is the kubelet's own, such as that it has lost the log. */
static void handle_line(struct pod_log_cursor *cursor, struct text_line line)
{
    struct buffer copy = {0};
    buffer_append(&copy, line.text, line.length);
    buffer_add(&copy, line.is_partial ? "" : "\n");
    const char *text = buffer_text(&copy);
    size_t start = 0;
    if (!cursor->is_in_long_line) {
        char second[MAX_TIMESTAMP_BYTES];
        start = parse_timestamp(text, second);
        cursor->shows_line = start > 0 ? advance(cursor, second) : false;
        if (cursor->shows_line)
            cursor->is_in_message = text_starts(text + start, "longboat: ") ||
                                    (cursor->is_in_message && text_starts(text + start, "  "));
    }
    if (cursor->shows_line)
        cursor->on_line(cursor->context, cursor->is_in_message, text + start, copy.length - start);
    cursor->is_in_long_line = line.is_partial;
    buffer_free(&copy);
}

void pod_log_cursor_feed(struct pod_log_cursor *cursor, const char *bytes, size_t length)
{
    cursor->lines.max_length = MAX_LINE_BYTES;
    line_splitter_feed(&cursor->lines, bytes, length);
    for (struct text_line line; line_splitter_next(&cursor->lines, &line);)
        handle_line(cursor, line);
}

void pod_log_cursor_resume(struct pod_log_cursor *cursor)
{
    line_splitter_free(&cursor->lines);
    cursor->lines = (struct line_splitter){0};
    cursor->repeats = cursor->seen;
    cursor->is_in_long_line = false;
}

void pod_log_cursor_finish(struct pod_log_cursor *cursor)
{
    struct text_line line;
    if (line_splitter_flush(&cursor->lines, &line)) {
        line.is_partial = false;
        handle_line(cursor, line);
    }
    pod_log_cursor_resume(cursor);
}
