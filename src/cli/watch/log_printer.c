#include "cli/watch/log_printer.h"

#include "base/files.h"
#include "base/line_splitter.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/format.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_LINE_BYTES_IN_MEMORY = 16 * 1024 * 1024,
    MAX_REPORTED_GAPS = 8,
};

/* A line is printed only when it is whole, since other ranks' lines would else land inside it. */
struct printer_stream {
    struct line_splitter lines;
    /* The start of a longer line: in a temporary file or -1, and then what that did not take. */
    int spill_fd;
    struct buffer unspilled;
    int64_t line_length; /* of the unfinished line */

    struct console_source live; /* in place of all those */
    int64_t skipped;            /* bytes that are gone, and not yet reported */
    bool is_in_cut_line;
    char prefix[];
};

static void write_out(void *context, const char *data, size_t length)
{
    (void)context;
    if (length > 0)
        fwrite(data, 1, length, stdout);
}

void log_printer_init(struct log_printer *printer, bool is_live)
{
    *printer =
        (struct log_printer){.is_live = is_live, .console = {.write = write_out, .terminal = true}};
}

PRINTF_LIKE(2) static void print_notice(struct log_printer *printer, const char *format, ...)
{
    struct arena arena = {0};
    va_list arguments;
    va_start(arguments, format);
    const char *text = arena_vprintf(&arena, format, arguments);
    va_end(arguments);
    if (printer->is_live) {
        const char *line = arena_printf(&arena, "longboat: %s\n", text);
        console_announce(&printer->console, line, strlen(line));
    } else {
        fflush(stdout);
        log_info("%s", text);
    }
    arena_free(&arena);
}

static void report_gap(struct log_printer *printer, const struct worker_log *log)
{
    int64_t skipped = log->output->skipped;
    if (skipped == 0)
        return;
    log->output->skipped = 0;
    if (printer->gaps++ >= MAX_REPORTED_GAPS) {
        printer->unreported_bytes += skipped;
        return;
    }
    struct arena arena = {0};
    print_notice(printer, "skipping %s from %s in generation %d, which is no longer kept",
                 format_bytes(&arena, (double)skipped), log->name, log->generation);
    arena_free(&arena);
}

static void spill(struct printer_stream *stream, struct text_line part)
{
    if (stream->spill_fd < 0) {
        const char *dir = getenv("TMPDIR");
        struct buffer path = {0};
        buffer_printf(&path, "%s/longboat-line-XXXXXX", text_is_blank(dir) ? "/tmp" : dir);
        stream->spill_fd = mkostemp(path.data, O_CLOEXEC);
        if (stream->spill_fd >= 0)
            unlink(path.data);
        buffer_free(&path);
    }
    size_t written = 0;
    if (stream->spill_fd >= 0 && stream->unspilled.length == 0)
        written = write_all(stream->spill_fd, part.text, part.length);
    buffer_append(&stream->unspilled, part.text + written, part.length - written);
}

static void clear_spill(struct printer_stream *stream)
{
    if (stream->spill_fd >= 0)
        close(stream->spill_fd);
    stream->spill_fd = -1;
    buffer_free(&stream->unspilled);
}

static void print_line(const struct log_printer *printer, struct printer_stream *stream,
                       struct text_line line)
{
    if (printer->has_prefixes)
        fputs(stream->prefix, stdout);
    if (stream->spill_fd >= 0) {
        fflush(stdout);
        lseek(stream->spill_fd, 0, SEEK_SET);
        copy_bytes(stream->spill_fd, STDOUT_FILENO);
    }
    write_out(NULL, stream->unspilled.data, stream->unspilled.length);
    write_out(NULL, line.text, line.length);
    putchar('\n');
    clear_spill(stream);
}

static void print_bytes(struct log_printer *printer, struct printer_stream *stream,
                        const char *data, size_t length)
{
    if (printer->is_live) {
        stream->live.console = &printer->console;
        stream->live.prefix = printer->has_prefixes ? stream->prefix : NULL;
        console_feed(&stream->live, data, length, clock_now());
        console_pump(&printer->console, clock_now());
        return;
    }
    const char *newline = memrchr(data, '\n', length);
    stream->line_length =
        newline ? data + length - newline - 1 : stream->line_length + (int64_t)length;
    line_splitter_feed(&stream->lines, data, length);
    for (struct text_line line; line_splitter_next(&stream->lines, &line);) {
        if (line.is_partial)
            spill(stream, line);
        else
            print_line(printer, stream, line);
    }
}

static void drop_unfinished_line(struct printer_stream *stream)
{
    line_splitter_flush(&stream->lines, &(struct text_line){0});
    clear_spill(stream);
    stream->line_length = 0;
    if (stream->live.console)
        console_source_close(&stream->live);
    stream->live = (struct console_source){0};
}

static struct printer_stream *stream_new(const char *name)
{
    size_t prefix_size = strlen(name) + sizeof "[] ";
    struct printer_stream *stream = xcalloc(1, sizeof *stream + prefix_size);
    stream->lines.max_length = MAX_LINE_BYTES_IN_MEMORY;
    stream->spill_fd = -1;
    snprintf(stream->prefix, prefix_size, "[%s] ", name);
    return stream;
}

void log_printer_write(struct log_printer *printer, const struct log_slice *slice)
{
    struct worker_log *log = slice->log;
    if (!log->output)
        log->output = stream_new(log->name);
    struct printer_stream *stream = log->output;
    /* The lines at both edges of a gap are cut, so they are skipped with it. */
    if (slice->offset > log->position) {
        stream->skipped += slice->offset - log->position + stream->line_length;
        stream->is_in_cut_line = true;
        drop_unfinished_line(stream);
    }
    log->position = slice->offset + slice->length;
    const char *start = slice->bytes, *end = slice->bytes + slice->length;
    for (; stream->is_in_cut_line && start < end; start++) {
        stream->is_in_cut_line = *start != '\n' && *start != '\r';
        stream->skipped++;
    }
    if (start == end)
        return;
    if (log->generation > printer->generation) {
        printer->generation = log->generation;
        print_notice(printer, "generation %d", log->generation);
    }
    report_gap(printer, log);
    print_bytes(printer, stream, start, (size_t)(end - start));
}

void log_printer_close_log(struct log_printer *printer, struct worker_log *log)
{
    struct printer_stream *stream = log->output;
    if (!stream)
        return;
    report_gap(printer, log);
    struct text_line line = {0};
    line_splitter_flush(&stream->lines, &line);
    if (stream->line_length > 0)
        print_line(printer, stream, line);
    drop_unfinished_line(stream);
    line_splitter_free(&stream->lines);
    free(stream);
    log->output = NULL;
}

bool log_printer_flush(struct log_printer *printer)
{
    console_pump(&printer->console, clock_now());
    return fflush(stdout) == 0 && !ferror(stdout);
}

void log_printer_finish(const struct log_printer *printer)
{
    struct arena arena = {0};
    if (printer->console.line_open)
        putchar('\n');
    fflush(stdout);
    if (printer->unreported_bytes > 0)
        log_info("skipped another %s in %d places",
                 format_bytes(&arena, (double)printer->unreported_bytes),
                 printer->gaps - MAX_REPORTED_GAPS);
    if (printer->gaps > 0)
        log_info("a launcher keeps only the newest output, unless it is given a file for it; "
                 "torchrun keeps it all with --log-dir DIR --tee 3");
    arena_free(&arena);
}
