#include "supervise/output/filter.h"

#include <string.h>

enum {
    /* A longer line is filtered in parts. */
    MAX_LINE_BYTES = 256 * 1024
};

struct filter_source filter_source_open(struct filter *filter, const char *prefix)
{
    return (struct filter_source){
        .filter = filter, .prefix = prefix, .lines.max_length = MAX_LINE_BYTES};
}

static bool matches(const struct filter *filter, struct text_line line)
{
    for (int i = 0; i < filter->needles.count; i++) {
        const char *needle = filter->needles.items[i];
        if (memmem(line.text, line.length, needle, strlen(needle)))
            return true;
    }
    return false;
}

static void filter_line(const struct filter_source *source, struct text_line line)
{
    if (!matches(source->filter, line))
        return;
    struct buffer copy = {0};
    buffer_add(&copy, source->prefix ? source->prefix : "");
    buffer_append(&copy, line.text, line.length);
    buffer_add(&copy, "\n");
    logfile_write(source->filter->log, copy.data, copy.length);
    buffer_free(&copy);
}

void filter_feed(struct filter_source *source, const char *data, size_t length)
{
    line_splitter_feed(&source->lines, data, length);
    for (struct text_line line; line_splitter_next(&source->lines, &line);)
        filter_line(source, line);
}

void filter_source_close(struct filter_source *source)
{
    struct text_line line;
    if (line_splitter_flush(&source->lines, &line))
        filter_line(source, line);
    line_splitter_free(&source->lines);
}
