#include "supervise/output/tail.h"

#include <stdlib.h>
#include <string.h>

void tail_add(struct tail *tail, const char *data, size_t length)
{
    if (!tail->ring)
        tail->ring = xrealloc(NULL, TAIL_SIZE);
    size_t skipped = length > TAIL_SIZE ? length - TAIL_SIZE : 0;
    size_t kept = length - skipped;
    size_t at = (tail->total + skipped) % TAIL_SIZE;
    size_t before_wrap = kept < TAIL_SIZE - at ? kept : TAIL_SIZE - at;
    memcpy(tail->ring + at, data + skipped, before_wrap);
    memcpy(tail->ring, data + skipped + before_wrap, kept - before_wrap);
    tail->total += length;
}

const char *tail_text(const struct tail *tail, struct arena *arena)
{
    size_t length = tail->total < TAIL_SIZE ? tail->total : TAIL_SIZE;
    char *text = arena_alloc(arena, length + 1, 1);
    for (size_t i = 0; i < length; i++) {
        text[i] = tail->ring[(tail->total - length + i) % TAIL_SIZE];
        if (!text[i])
            text[i] = ' ';
    }
    return text;
}

void tail_free(struct tail *tail)
{
    free(tail->ring);
    *tail = (struct tail){0};
}
