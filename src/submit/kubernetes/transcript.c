#include "submit/kubernetes/transcript.h"

#include "base/text.h"

#include <stdio.h>
#include <string.h>

#define DIGITS "0123456789"

enum {
    MAX_LINE = 1 << 20
};

/* Reads "2024-01-02T03:04:05.678Z ", and returns its length or 0. `second` has no fraction. */
static size_t read_stamp(const char *line, char second[MAX_STAMP])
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
    snprintf(second, MAX_STAMP, "%.*s%.*s", (int)whole, line, (int)zone_length, zone);
    return (size_t)(zone - line) + zone_length + 1;
}

static bool is_news(struct transcript *transcript, const char second[MAX_STAMP])
{
    int order = strcmp(second, transcript->second);
    if (order == 0 && transcript->repeats > 0) {
        transcript->repeats--;
        return false;
    }
    if (order > 0) {
        snprintf(transcript->second, sizeof transcript->second, "%s", second);
        transcript->seen = transcript->repeats = 0;
    }
    transcript->seen += order >= 0;
    return true;
}

/* What has no time is the kubelet's own, such as that it has lost the log. */
static void hand_over(struct transcript *transcript, transcript_taker *take, void *context)
{
    struct buffer *line = &transcript->unfinished;
    const char *text = buffer_text(line);
    size_t start = 0;
    if (!transcript->is_in_long_line) {
        char second[MAX_STAMP];
        start = read_stamp(text, second);
        transcript->shows_long_line = start > 0 && is_news(transcript, second);
        if (transcript->shows_long_line)
            transcript->is_in_message =
                text_starts(text + start, "longboat: ") ||
                (transcript->is_in_message && text_starts(text + start, "  "));
    }
    if (transcript->shows_long_line)
        take(context, transcript->is_in_message, text + start, line->length - start);
    transcript->is_in_long_line = text[line->length - 1] != '\n';
    buffer_consume(line, line->length);
}

void transcript_feed(struct transcript *transcript, const char *bytes, size_t length,
                     transcript_taker *take, void *context)
{
    for (const char *end = bytes + length; bytes < end;) {
        const char *line_end = memchr(bytes, '\n', (size_t)(end - bytes));
        const char *next = line_end ? line_end + 1 : end;
        buffer_append(&transcript->unfinished, bytes, (size_t)(next - bytes));
        bytes = next;
        if (line_end || transcript->unfinished.length >= MAX_LINE)
            hand_over(transcript, take, context);
    }
}

void transcript_resume(struct transcript *transcript)
{
    buffer_free(&transcript->unfinished);
    transcript->repeats = transcript->seen;
    transcript->is_in_long_line = false;
}

void transcript_end(struct transcript *transcript, transcript_taker *take, void *context)
{
    if (transcript->unfinished.length > 0)
        transcript_feed(transcript, "\n", 1, take, context);
    buffer_free(&transcript->unfinished);
}
