/* Longboat's own messages: lines on standard error that start with "longboat: ". */
#pragma once

#include "base/alloc.h"

enum say_level {
    SAY_INFO,
    SAY_WARNING,
    SAY_ERROR,
};

typedef void say_writer(void *context, const char *text, size_t length);

void say(enum say_level level, const char *format, ...) PRINTF_LIKE(2);

/* Drops messages below `level`. */
void say_at_least(enum say_level level);

/* Sends messages to `writer`, or with NULL straight to standard error again. */
void say_through(say_writer *writer, void *context);
