#include "supervise/output/filter.h"

#include <string.h>

/* A longer line is looked at in pieces. */
enum {
    MAX_LINE = 64 * 1024
};

static bool matches(const struct filter *filter, const struct buffer *line)
{
    for (int i = 0; i < filter->needles.count; i++) {
        const char *needle = filter->needles.items[i];
        if (memmem(line->data, line->length, needle, strlen(needle)))
            return true;
    }
    return false;
}

static void end_line(struct filter_source *source)
{
    struct buffer *line = &source->line;
    if (line->length > 0 && matches(source->filter, line)) {
        struct buffer copy = {0};
        buffer_add(&copy, source->prefix ? source->prefix : "");
        buffer_append(&copy, line->data, line->length);
        if (line->data[line->length - 1] != '\n')
            buffer_add(&copy, "\n");
        logfile_write(source->filter->log, copy.data, copy.length);
        buffer_free(&copy);
    }
    buffer_consume(line, line->length);
}

void filter_feed(struct filter_source *source, const char *data, size_t length)
{
    for (const char *end = data + length; data < end;) {
        const char *newline = memchr(data, '\n', (size_t)(end - data));
        const char *next = newline ? newline + 1 : end;
        buffer_append(&source->line, data, (size_t)(next - data));
        if (newline || source->line.length >= MAX_LINE)
            end_line(source);
        data = next;
    }
}

void filter_source_close(struct filter_source *source)
{
    end_line(source);
    buffer_free(&source->line);
}
