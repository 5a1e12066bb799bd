#include "supervise/failure/scanner.h"

#include "base/text.h"
#include "supervise/failure/output_line.h"

#include <string.h>

enum {
    MAX_LINE_BYTES = 8192,
    /* Of a flood with no sign of an error, only the end is read line by line. */
    FLOOD_END_BYTES = 512,
    FLOOD_BYTES = 4 * FLOOD_END_BYTES,
    LINES_BEFORE_FLOOD = 64,
    MAX_MISSES = 64,
};

static void scan_line(struct scanner *scanner, const char *start, size_t length, millis now)
{
    char room[MAX_LINE_BYTES + 1];
    const char *line = line_as_seen(room, start, length < MAX_LINE_BYTES ? length : MAX_LINE_BYTES);
    bool is_blank = text_is_blank(line);
    sequence_read(&scanner->sequence, line);
    bool is_dump = !is_blank && crash_read(&scanner->crash, line, now);
    if (!is_dump)
        traceback_read(&scanner->tracebacks, line, now);
    if (is_dump || traceback_is_open(&scanner->tracebacks))
        scanner->plain_lines = 0;
    else if (scanner->plain_lines < LINES_BEFORE_FLOOD)
        scanner->plain_lines++;
}

/* Where its first character is rare, memchr() is several times as fast as memmem(). */
static bool contains(const char *at, const char *end, const char *needle)
{
    size_t length = strlen(needle);
    for (int misses = 0; misses < MAX_MISSES; misses++, at++) {
        at = memchr(at, *needle, (size_t)(end - at));
        if (!at || (size_t)(end - at) < length)
            return false;
        if (memcmp(at, needle, length) == 0)
            return true;
    }
    return memmem(at, (size_t)(end - at), needle, length) != NULL;
}

static bool may_hold_error(const char *start, const char *end)
{
    /* The third is from C++'s "what():". */
    static const char *const markers[] = {"Traceback", "Fatal Python error", "():  ", "NCCL.cpp:"};
    for (size_t i = 0; i < COUNT_OF(markers); i++)
        if (contains(start, end, markers[i]))
            return true;
    return false;
}

/* A progress bar overwrites itself for hours with no newline, so only what follows the last
 * carriage return is kept, which base/line_splitter.h cannot do. */
static void append_to_line(struct buffer *line, const char *data, size_t length)
{
    const char *overwritten = length > 1 ? memrchr(data, '\r', length - 1) : NULL;
    if (overwritten || (length > 0 && line->length > 0 && line->data[line->length - 1] == '\r'))
        buffer_consume(line, line->length);
    if (overwritten) {
        length -= (size_t)(overwritten + 1 - data);
        data = overwritten + 1;
    }
    if (length > MAX_LINE_BYTES - line->length)
        length = MAX_LINE_BYTES - line->length;
    if (length > 0)
        buffer_append(line, data, length);
}

static void end_line(struct scanner *scanner, millis now)
{
    scan_line(scanner, buffer_text(&scanner->line), scanner->line.length, now);
    buffer_consume(&scanner->line, scanner->line.length);
}

bool scanner_feed(struct scanner *scanner, const char *data, size_t length, millis now)
{
    long tracebacks = scanner->tracebacks.count;
    millis crashed_at = scanner->crash.began_at;
    bool was_waiting = sequence_is_waiting(&scanner->sequence);
    const char *end = data + length;
    bool may_skip = true;
    for (const char *newline; (newline = memchr(data, '\n', (size_t)(end - data)));) {
        append_to_line(&scanner->line, data, (size_t)(newline - data));
        end_line(scanner, now);
        data = newline + 1;
        if (may_skip && end - data > FLOOD_BYTES && scanner->plain_lines == LINES_BEFORE_FLOOD) {
            may_skip = false;
            const char *last = memrchr(data, '\n', (size_t)(end - data) - FLOOD_END_BYTES);
            if (last && !may_hold_error(data, last))
                data = last + 1;
        }
    }
    append_to_line(&scanner->line, data, (size_t)(end - data));
    return scanner->tracebacks.count != tracebacks || scanner->crash.began_at != crashed_at ||
           sequence_is_waiting(&scanner->sequence) != was_waiting;
}

void scanner_finish(struct scanner *scanner, millis now)
{
    end_line(scanner, now);
    traceback_flush(&scanner->tracebacks);
}

void scanner_free(struct scanner *scanner)
{
    buffer_free(&scanner->line);
    traceback_reader_free(&scanner->tracebacks);
    crash_free(&scanner->crash);
    *scanner = (struct scanner){0};
}
