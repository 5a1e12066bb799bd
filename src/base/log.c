#include "base/log.h"

#include "base/files.h"

#include <string.h>
#include <unistd.h>

static enum log_level threshold = LOG_LEVEL_INFO;
static log_handler *current_writer;
static void *writer_context;

void log_message(enum log_level level, const char *format, ...)
{
    if (level < threshold)
        return;
    struct arena arena = {0};
    va_list arguments;
    va_start(arguments, format);
    const char *line =
        arena_printf(&arena, "longboat: %s\n", arena_vprintf(&arena, format, arguments));
    va_end(arguments);
    if (current_writer)
        current_writer(writer_context, line, strlen(line));
    else
        write_all(STDERR_FILENO, line, strlen(line));
    arena_free(&arena);
}

void log_set_level(enum log_level level)
{
    threshold = level;
}

void log_set_handler(log_handler *writer, void *context)
{
    current_writer = writer;
    writer_context = context;
}
