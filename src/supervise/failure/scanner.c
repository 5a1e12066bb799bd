#include "supervise/failure/scanner.h"

#include "base/text.h"
#include "supervise/failure/output_line.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_SEQUENCE_NUMBER (1LL << 52)

enum {
    MAX_CRASH_TIME = 5000, /* within which the messages of one crash come */
    MAX_LINE_BYTES = 8192,
    /* Of a flood with no sign of an error, only the end is read line by line. */
    FLOOD_END_BYTES = 512,
    FLOOD_BYTES = 4 * FLOOD_END_BYTES,
    LINES_BEFORE_FLOOD = 64,
    MAX_MISSES = 64,
};

/* Crashes */

static void crash_free(struct crash *crash)
{
    buffer_free(&crash->message);
    buffer_free(&crash->fault);
    frame_quote_free(&crash->frames);
    *crash = (struct crash){0};
}

static void crash_begin(struct crash *crash, millis now)
{
    crash_free(crash);
    crash->began_at = now;
}

static bool read_in_dump(struct crash *crash, const char *line)
{
    struct printed_frame frame;
    /* A free-threaded build shows only the thread that crashed, as "Stack". */
    bool is_current = text_starts(line, "Current thread 0x") || text_starts(line, "Stack (most");
    if (is_current || text_starts(line, "Thread 0x")) {
        /* The main thread is the last. */
        crash->keeps_frames = !crash->knows_thread;
        crash->knows_thread |= is_current;
        if (crash->keeps_frames)
            frame_quote_free(&crash->frames);
        return true;
    }
    crash->was_in_script |= text_ends(line, " in <module>");
    if (crash->keeps_frames && frame_parse(line, &frame))
        frame_quote_add_caller(&crash->frames, frame);
    return *line == ' ' || *line == '<' || text_starts(line, "Extension modules") ||
           text_starts(line, "Current thread's");
}

/* Returns whether the line belongs to the fault handler's dump. */
static bool crash_read(struct crash *crash, const char *line, millis now)
{
    static const char THROWN[] = "terminate called after throwing an instance of '";
    bool is_recent = crash->began_at && now - crash->began_at < MAX_CRASH_TIME;
    const char *what = strstr(line, "what():");
    const char *fault = strstr(line, "Fatal Python error: ");
    const char *type = strstr(line, THROWN);
    if (type) {
        crash_begin(crash, now);
        type += strlen(THROWN);
        buffer_printf(&crash->message, "%.*s", (int)strcspn(type, "'"), type);
    } else if (what) {
        if (!is_recent || crash->message_lines > 0 || crash->fault.length > 0)
            crash_begin(crash, now);
        what += strlen("what():");
        buffer_printf(&crash->message, "%s%s", crash->message.length ? ": " : "",
                      what + strspn(what, " "));
        crash->message_lines = 1;
    } else if (fault) {
        if (!is_recent || crash->fault.length > 0)
            crash_begin(crash, now);
        buffer_add(&crash->fault, fault);
        crash->lines_after = 0;
        crash->is_in_dump = true;
        return true;
    } else if (text_starts(line, "FatalError: `") && !strstr(line, "Termination signal")) {
        if (!is_recent)
            crash_begin(crash, now);
        if (crash->fault.length == 0)
            buffer_add(&crash->fault, line);
    } else if (is_recent && crash->is_in_dump && read_in_dump(crash, line)) {
        return true;
    } else if (crash->began_at && *line != ' ' && !line_is_library_output(line)) {
        crash->lines_after++;
        if (crash->message_lines > 0 && crash->message_lines < MESSAGE_LINES &&
            crash->fault.length == 0) {
            buffer_printf(&crash->message, "\n%s", line);
            crash->message_lines++;
        }
    }
    return false;
}

/* The numbers of collectives */

static bool number_after(const char *line, const char *label, long long *number)
{
    const char *at = strstr(line, label);
    if (!at)
        return false;
    char *end;
    *number = strtoll(at + strlen(label), &end, 10);
    return end > at + strlen(label) && *number >= -1 && *number < MAX_SEQUENCE_NUMBER;
}

/* "PG ID" counts a rank's own groups, and so differs between ranks. */
static void read_group(struct collective_sequence *sequence, const char *line)
{
    static const char *const labels[] = {"PG GUID ", "group_key:", "[PG "};
    for (size_t i = 0; i < COUNT_OF(labels); i++) {
        const char *name = strstr(line, labels[i]);
        if (!name)
            continue;
        name += strlen(labels[i]);
        snprintf(sequence->group, sizeof sequence->group, "%.*s", (int)strcspn(name, "(, ]"), name);
        return;
    }
}

static void sequence_read(struct collective_sequence *sequence, const char *line)
{
    struct collective_sequence read = {.is_known = true};
    bool has_both = (number_after(line, "ast enqueued work: ", &read.entered) &&
                     number_after(line, "ast completed work: ", &read.completed)) ||
                    (number_after(line, "ast enqueued NCCL work: ", &read.entered) &&
                     number_after(line, "ast completed NCCL work: ", &read.completed));
    if (!has_both) {
        if (!(strstr(line, "timeout") && (number_after(line, "WorkNCCL(SeqNum=", &read.entered) ||
                                          number_after(line, ",comm_count:", &read.entered))))
            return;
        read.completed = read.entered - 1;
    }
    read_group(&read, line);
    /* The group that a rank waits in says more than the default one, which it logs as well. */
    bool adds_group = has_both && sequence_is_waiting(&read) && !*sequence->group;
    if (!sequence_is_waiting(sequence) || adds_group)
        *sequence = read;
}

/* Splitting the stream into lines */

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
