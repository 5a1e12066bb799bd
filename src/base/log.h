/* Longboat's own messages: lines on standard error that start with "longboat: ". */
#pragma once

#include "base/alloc.h"

enum log_level {
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_ERROR,
};

typedef void log_handler(void *context, const char *text, size_t length);

void log_message(enum log_level level, const char *format, ...) PRINTF_LIKE(2);
#define log_info(...) log_message(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_message(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_message(LOG_LEVEL_ERROR, __VA_ARGS__)

/* Drops messages below `level`. */
void log_set_level(enum log_level level);

/* Sends messages to `writer`, or with NULL straight to standard error again. */
void log_set_handler(log_handler *writer, void *context);
