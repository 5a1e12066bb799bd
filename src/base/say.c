#include "base/say.h"

#include "base/files.h"

#include <string.h>
#include <unistd.h>

static enum say_level threshold = SAY_INFO;
static say_writer *current_writer;
static void *writer_context;

void say(enum say_level level, const char *format, ...)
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

void say_at_least(enum say_level level)
{
    threshold = level;
}

void say_through(say_writer *writer, void *context)
{
    current_writer = writer;
    writer_context = context;
}
