/* Splits a byte stream into lines, however it is cut into chunks, in bounded memory. */
#pragma once

#include "base/buffer.h"

#include <stdbool.h>

/* Valid until the next call. It has no newline, and no zero byte after it. */
struct text_line {
    const char *text;
    size_t length;
    bool is_partial; /* no newline ended it: it is `max_length` of a longer line, or the last */
};

/* Set `max_length`, and zero the rest. */
struct line_splitter {
    size_t max_length;
    const char *chunk; /* what is left of it */
    size_t chunk_length;
    struct buffer pending; /* the start of a line that began in an earlier chunk */
    bool pending_was_returned;
};

/* Keeps the pointer until line_splitter_next() returns false. */
void line_splitter_feed(struct line_splitter *splitter, const char *chunk, size_t length);
/* False when it needs the next chunk. A line that lies within one chunk is not copied. */
bool line_splitter_next(struct line_splitter *splitter, struct text_line *line);
/* Takes what follows the last newline. False if that is nothing. */
bool line_splitter_flush(struct line_splitter *splitter, struct text_line *line);
void line_splitter_free(struct line_splitter *splitter);
