/* A ring buffer of a stream's last bytes, in which a failure is diagnosed. Zeroed, it is empty. */
#pragma once

#include "base/alloc.h"

enum {
    TAIL_SIZE = 32 * 1024
};

struct tail {
    char *ring;
    size_t total; /* bytes ever added */
};

void tail_add(struct tail *tail, const char *data, size_t length);

/* With a space for each zero byte. */
const char *tail_text(const struct tail *tail, struct arena *arena);
void tail_free(struct tail *tail);
