#include "base/line_splitter.h"

#include <string.h>

void line_splitter_feed(struct line_splitter *splitter, const char *chunk, size_t length)
{
    splitter->chunk = chunk;
    splitter->chunk_length = length;
}

static void drop_returned(struct line_splitter *splitter)
{
    if (splitter->pending_was_returned)
        buffer_consume(&splitter->pending, splitter->pending.length);
    splitter->pending_was_returned = false;
}

static struct text_line take_pending(struct line_splitter *splitter, bool is_partial)
{
    splitter->pending_was_returned = true;
    return (struct text_line){.text = splitter->pending.data,
                              .length = splitter->pending.length,
                              .is_partial = is_partial};
}

bool line_splitter_next(struct line_splitter *splitter, struct text_line *line)
{
    drop_returned(splitter);
    if (splitter->chunk_length == 0)
        return false;
    const char *start = splitter->chunk;
    size_t room = splitter->max_length - splitter->pending.length;
    bool overflows = splitter->chunk_length > room;
    const char *newline = memchr(start, '\n', overflows ? room + 1 : splitter->chunk_length);
    size_t length = overflows ? room : splitter->chunk_length;
    if (newline)
        length = (size_t)(newline - start);
    splitter->chunk += length + (newline != NULL);
    splitter->chunk_length -= length + (newline != NULL);

    bool ends_here = newline || overflows;
    if (ends_here && splitter->pending.length == 0) {
        *line = (struct text_line){.text = start, .length = length, .is_partial = !newline};
        return true;
    }
    buffer_append(&splitter->pending, start, length);
    if (ends_here)
        *line = take_pending(splitter, !newline);
    return ends_here;
}

bool line_splitter_flush(struct line_splitter *splitter, struct text_line *line)
{
    drop_returned(splitter);
    if (splitter->pending.length == 0)
        return false;
    *line = take_pending(splitter, true);
    return true;
}

void line_splitter_free(struct line_splitter *splitter)
{
    buffer_free(&splitter->pending);
}
