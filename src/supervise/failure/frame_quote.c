#include "supervise/failure/frame_quote.h"

#include "base/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

/* `rest` begins with the line's number. Only the function's name may follow. */
static bool finish(const char *file, const char *file_end, const char *rest,
                   struct printed_frame *frame)
{
    char *end;
    if (!isdigit((unsigned char)*rest) || file_end == file)
        return false;
    *frame = (struct printed_frame){
        .file = file, .file_length = (int)(file_end - file), .line = strtol(rest, &end, 10)};
    rest = end + strspn(end, ", ");
    if (text_starts(rest, "in")) {
        frame->function = rest + 2 + strspn(rest + 2, " ");
        frame->function_length = (int)strcspn(frame->function, " (");
    }
    return !*rest || frame->function;
}

bool frame_parse_rich(const char *line, struct printed_frame *frame)
{
    for (const char *colon = line; (colon = strchr(colon, ':')); colon++)
        if (finish(line, colon, colon + 1 + (colon[1] == ' '), frame))
            return true;
    return false;
}

bool frame_parse(const char *line, struct printed_frame *frame)
{
    line += strspn(line, " >"); /* loguru points at the frame that caught the exception */
    if (!text_starts(line, "File "))
        return false;
    line += strlen("File ");
    const char *end = *line == '"' ? strstr(line, "\", line ") : NULL;
    if (end)
        return end > line && finish(line + 1, end, end + strlen("\", line "), frame);
    return strstr(line, ".py:") && frame_parse_rich(line, frame);
}

bool frame_parse_bare(const char *line, struct printed_frame *frame)
{
    const char *blank = strchrnul(line, ' ');
    if (!*blank || blank - line < 4 || strncmp(blank - 3, ".py", 3) != 0 ||
        !isdigit((unsigned char)blank[1]))
        return false;
    char *end;
    long number = strtol(blank + 1, &end, 10);
    if (*end != ' ' || !end[1] || strchr(end + 1, ' '))
        return false;
    *frame = (struct printed_frame){.file = line,
                                    .file_length = (int)(blank - line),
                                    .function = end + 1,
                                    .function_length = (int)strlen(end + 1),
                                    .line = number};
    return true;
}

bool frame_is_in_library(const char *text)
{
    static const char *const paths[] = {"/site-packages/", "/dist-packages/", "/lib/python3",
                                        "/lib64/python3",  "File \"<",        NULL};
    return text_has_any(text, paths);
}

static void put(struct buffer *text, struct printed_frame frame)
{
    buffer_consume(text, text->length);
    buffer_printf(text, "File \"%.*s\", line %ld", frame.file_length, frame.file, frame.line);
    if (frame.function_length > 0)
        buffer_printf(text, ", in %.*s", frame.function_length, frame.function);
}

static bool is_own(const struct buffer *frame)
{
    struct arena arena = {0};
    const char *text = buffer_text(frame);
    bool own = *text && !frame_is_in_library(arena_strndup(&arena, text, strcspn(text, "\n")));
    arena_free(&arena);
    return own;
}

void frame_quote_add_callee(struct frame_quote *quote, struct printed_frame frame)
{
    if (is_own(&quote->innermost)) {
        struct buffer spare = quote->own;
        quote->own = quote->innermost;
        quote->innermost = spare;
    }
    put(&quote->innermost, frame);
    if (is_own(&quote->innermost))
        buffer_free(&quote->own);
    quote->wants_source = true;
}

void frame_quote_add_caller(struct frame_quote *quote, struct printed_frame frame)
{
    if (quote->innermost.length == 0) {
        put(&quote->innermost, frame);
    } else if (quote->own.length == 0 && !is_own(&quote->innermost)) {
        put(&quote->own, frame);
        if (!is_own(&quote->own))
            buffer_free(&quote->own);
    }
}

void frame_quote_add_source(struct frame_quote *quote, const char *source)
{
    if (quote->wants_source && !text_is_blank(source))
        buffer_printf(&quote->innermost, "\n  %s", source + strspn(source, " "));
    quote->wants_source = false;
}

static void write_frame(const struct buffer *frame, struct arena *arena, struct strlist *lines)
{
    const char *text = buffer_text(frame);
    const char *end = strchrnul(text, '\n');
    if (*text)
        strlist_add(arena, lines, arena_strndup(arena, text, (size_t)(end - text)));
    if (*end)
        strlist_add(arena, lines, arena_strdup(arena, end + 1));
}

void frame_quote_write(const struct frame_quote *quote, struct arena *arena, struct strlist *lines)
{
    write_frame(&quote->own, arena, lines);
    write_frame(&quote->innermost, arena, lines);
}

void frame_quote_free(struct frame_quote *quote)
{
    buffer_free(&quote->own);
    buffer_free(&quote->innermost);
    quote->wants_source = false;
}
