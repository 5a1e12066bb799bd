/* Classifies a worker's error by its message: is it the worker's own, or the result of a peer's
 * failure? It matches a table of the messages of the common frameworks. */
#pragma once

#include <stdbool.h>

enum symptom {
    SYMPTOM_NONE,       /* nothing points to another rank */
    SYMPTOM_CONNECTION, /* a connection or a collective broke, perhaps because of a peer */
    SYMPTOM_PEER_LOST,  /* the framework lost its connection to a peer */
    SYMPTOM_PEER_LATE,  /* the framework timed out waiting for a peer */
};

struct error_class {
    enum symptom symptom;
    bool is_own; /* no peer's failure is known to cause such an error */
};

/* Of an error's message, on one line or several. Case and blanks do not matter, so it may have been
 * wrapped. Lines after the first count only if that comes from a framework. */
struct error_class error_classify(const char *message);

/* Whether a retry may cure it: it is a library's or the system's, or names a GPU, a network or
 * the like. */
bool error_may_be_transient(const char *message);

/* Whether an error shows that its process meant to use a GPU. */
bool error_mentions_gpu(const char *message);
