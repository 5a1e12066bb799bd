#include "cli/watch/log_printer.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/format.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_IN_MEMORY = 16 * 1024 * 1024, /* of one unfinished line */
    MAX_GAPS_TOLD = 8,
};

struct outlet {
    struct arena arena;
    const char *prefix;
    struct buffer unfinished;
    int spill; /* a temporary file with the start of that line, or -1 */
    struct console_source live;
    int64_t skipped; /* and not yet told of */
    bool is_in_cut_line;
};

static void write_out(void *context, const char *data, size_t length)
{
    (void)context;
    if (length > 0)
        fwrite(data, 1, length, stdout);
}

void outlets_begin(struct outlets *outlets, bool is_live)
{
    *outlets =
        (struct outlets){.is_live = is_live, .console = {.write = write_out, .terminal = true}};
}

static void tell(struct outlets *outlets, const char *text)
{
    struct arena arena = {0};
    if (outlets->is_live) {
        const char *line = arena_printf(&arena, "longboat: %s\n", text);
        console_announce(&outlets->console, line, strlen(line));
    } else {
        fflush(stdout);
        log_info("%s", text);
    }
    arena_free(&arena);
}

static void tell_of_gap(struct outlets *outlets, const struct piece *piece)
{
    struct arena arena = {0};
    int64_t skipped = piece->outlet->skipped;
    piece->outlet->skipped = 0;
    if (skipped > 0 && outlets->gaps++ >= MAX_GAPS_TOLD)
        outlets->untold_bytes += skipped;
    else if (skipped > 0)
        tell(outlets,
             arena_printf(&arena, "skipping %s from %s in generation %d, which is no longer kept",
                          format_bytes(&arena, (double)skipped), piece->name, piece->attempt));
    arena_free(&arena);
}

/* A line is shown only when it is whole, since other ranks' would else land inside it. What the
 * file does not take stays in memory. */
static void spill_line(struct outlet *outlet)
{
    struct buffer *line = &outlet->unfinished;
    if (outlet->spill < 0) {
        const char *dir = getenv("TMPDIR");
        struct buffer path = {0};
        buffer_printf(&path, "%s/longboat-line-XXXXXX", text_is_blank(dir) ? "/tmp" : dir);
        outlet->spill = mkostemp(path.data, O_CLOEXEC);
        if (outlet->spill >= 0)
            unlink(path.data);
        buffer_free(&path);
    }
    if (outlet->spill >= 0)
        buffer_consume(line, write_all(outlet->spill, line->data, line->length));
}

static int64_t unfinished_length(const struct outlet *outlet)
{
    off_t spilled = outlet->spill < 0 ? 0 : lseek(outlet->spill, 0, SEEK_CUR);
    return spilled + (int64_t)outlet->unfinished.length;
}

static void forget_line(struct outlet *outlet)
{
    if (outlet->spill >= 0)
        close(outlet->spill);
    outlet->spill = -1;
    buffer_free(&outlet->unfinished);
}

static void write_spilled(int spill)
{
    char bytes[1 << 16];
    lseek(spill, 0, SEEK_SET);
    for (ssize_t length; (length = read(spill, bytes, sizeof bytes)) > 0;)
        write_out(NULL, bytes, (size_t)length);
}

static void end_line(const struct outlets *outlets, struct outlet *outlet, const char *rest,
                     size_t length)
{
    if (outlets->has_prefixes)
        fputs(outlet->prefix, stdout);
    if (outlet->spill >= 0)
        write_spilled(outlet->spill);
    write_out(NULL, outlet->unfinished.data, outlet->unfinished.length);
    write_out(NULL, rest, length);
    putchar('\n');
    forget_line(outlet);
}

static void show_lines(struct outlets *outlets, struct outlet *outlet, const char *at,
                       const char *end)
{
    if (outlets->is_live) {
        outlet->live.console = &outlets->console;
        outlet->live.prefix = outlets->has_prefixes ? outlet->prefix : NULL;
        console_feed(&outlet->live, at, (size_t)(end - at), clock_now());
        console_pump(&outlets->console, clock_now());
        return;
    }
    for (const char *newline; (newline = memchr(at, '\n', (size_t)(end - at))); at = newline + 1)
        end_line(outlets, outlet, at, (size_t)(newline - at));
    buffer_append(&outlet->unfinished, at, (size_t)(end - at));
    if (outlet->unfinished.length > MAX_IN_MEMORY)
        spill_line(outlet);
}

static void close_live(struct outlet *outlet)
{
    if (outlet->live.console)
        console_source_close(&outlet->live);
    outlet->live = (struct console_source){0};
}

/* The lines at both edges of a gap are cut, so they go with it. */
static void begin_gap(struct outlet *outlet, int64_t length)
{
    outlet->skipped += length + unfinished_length(outlet);
    outlet->is_in_cut_line = true;
    forget_line(outlet);
    close_live(outlet);
}

static const char *after_cut_line(struct outlet *outlet, const char *at, const char *end)
{
    for (; outlet->is_in_cut_line && at < end; outlet->skipped++, at++)
        outlet->is_in_cut_line = *at != '\n' && *at != '\r';
    return at;
}

static void announce_generation(struct outlets *outlets, int attempt)
{
    char text[32];
    if (attempt <= outlets->attempt)
        return;
    outlets->attempt = attempt;
    snprintf(text, sizeof text, "generation %d", attempt);
    tell(outlets, text);
}

void outlets_show(struct outlets *outlets, const struct reading *reading)
{
    struct piece *piece = reading->piece;
    if (!piece->outlet) {
        piece->outlet = xcalloc(1, sizeof *piece->outlet);
        piece->outlet->spill = -1;
        piece->outlet->prefix = arena_printf(&piece->outlet->arena, "[%s] ", piece->name);
    }
    if (reading->offset > piece->at)
        begin_gap(piece->outlet, reading->offset - piece->at);
    piece->at = reading->offset + reading->length;
    const char *end = reading->bytes + reading->length;
    const char *start = after_cut_line(piece->outlet, reading->bytes, end);
    if (start == end)
        return;
    announce_generation(outlets, piece->attempt);
    tell_of_gap(outlets, piece);
    show_lines(outlets, piece->outlet, start, end);
}

void outlets_close(struct outlets *outlets, struct piece *piece)
{
    struct outlet *outlet = piece->outlet;
    if (!outlet)
        return;
    tell_of_gap(outlets, piece);
    if (unfinished_length(outlet) > 0)
        end_line(outlets, outlet, NULL, 0);
    close_live(outlet);
    forget_line(outlet);
    arena_free(&outlet->arena);
    free(outlet);
    piece->outlet = NULL;
}

bool outlets_flush(struct outlets *outlets)
{
    console_pump(&outlets->console, clock_now());
    return fflush(stdout) == 0 && !ferror(stdout);
}

void outlets_end(const struct outlets *outlets)
{
    struct arena arena = {0};
    if (outlets->console.line_open)
        putchar('\n');
    fflush(stdout);
    if (outlets->untold_bytes > 0)
        log_info("skipped another %s in %d places",
                 format_bytes(&arena, (double)outlets->untold_bytes),
                 outlets->gaps - MAX_GAPS_TOLD);
    if (outlets->gaps > 0)
        log_info("of output with no log file, a launcher keeps only the last 32 KiB; torchrun "
                 "keeps it all with --log-dir DIR --tee 3");
    arena_free(&arena);
}
