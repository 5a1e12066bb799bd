/* Picks the error that ended a worker out of what the scanner found in its output: a traceback, a
 * crash, or failing those, its last lines. It does no I/O. */
#pragma once

#include "supervise/failure/known_errors.h"
#include "supervise/failure/scanner.h"

/* The line of an excerpt between the first and the last exception of a chain. */
#define LED_TO "which led to"

enum {
    EXCERPT_LINES = 8
};

struct diagnosis {
    enum symptom symptom;
    bool is_own;            /* by its message, the error is no consequence of a peer's */
    bool is_user_raised;    /* a `raise` in the user's code made it, and not a library's call */
    bool is_bare_crash;     /* a fault handler's dump with no error message */
    const char *exception;  /* its first line, or NULL if there was none */
    millis began_at;        /* of its output; 0 if that is not known, or the program went on */
    bool is_confirmed;      /* the main thread was seen to have died of it */
    bool ends_in_exception; /* nothing caught it, and next to nothing was printed after it */
    struct strlist excerpt; /* for the report */
};

/* How the worker ended, which decides how far an exception in its output is believed. */
enum exit_kind {
    EXIT_STATUS_1,          /* as Python does after an exception that nothing caught */
    EXIT_OTHER_ERROR,       /* with another status, or by aborting */
    EXIT_KILLED_OR_RUNNING, /* by another signal, or not yet */
};

/* `tail` is the end of what `scanner` has read. */
struct diagnosis diagnose_scanned(struct arena *arena, struct scanner *scanner, const char *tail,
                                  enum exit_kind exit_kind);
/* For a text that is at hand whole. */
struct diagnosis diagnose(struct arena *arena, const char *output, enum exit_kind exit_kind);

/* Chooses between those of standard output and standard error, when both were written to. */
struct diagnosis diagnosis_choose(struct diagnosis out, struct diagnosis err,
                                  millis out_is_later_by, enum exit_kind exit_kind);
