/* What a worker's last output says about its end. */
#pragma once

#include "base/strlist.h"

#include <stdbool.h>

enum {
    EXCERPT_LINES = 8
};

enum symptom {
    SYMPTOM_NONE,       /* nothing points to another rank */
    SYMPTOM_CONNECTION, /* a connection broke, which may or may not have been to a peer */
    SYMPTOM_PEER_LOST,  /* the framework lost its connection to a peer */
    SYMPTOM_PEER_LATE,  /* the framework timed out waiting for a peer */
};

struct diagnosis {
    enum symptom symptom;
    const char *exception;  /* its first line, or NULL if there was none */
    bool ends_in_exception; /* next to nothing was printed after it */
    struct strlist excerpt; /* for the report */
};

struct diagnosis diagnose(struct arena *arena, const char *output);
