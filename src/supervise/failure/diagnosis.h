/* What a worker's last output says about its end. */
#pragma once

#include "base/clock.h"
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
    bool ends_in_exception; /* nothing caught it, and next to nothing was printed after it */
    struct strlist excerpt; /* for the report */
};

/* How the worker ended, which decides how far an exception in its output is believed. */
enum ending {
    ENDING_STATUS_1, /* as Python does after an exception that nothing caught */
    ENDING_GAVE_UP,  /* with another status, or by aborting */
    ENDING_UNWILLED, /* by another signal, or not yet */
};

struct diagnosis diagnose(struct arena *arena, const char *output, enum ending ending);

/* Between those of standard output and standard error, when something was written to both. */
struct diagnosis diagnosis_choose(struct diagnosis out, struct diagnosis err,
                                  millis out_is_later_by, enum ending ending);
