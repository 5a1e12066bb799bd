#include "supervise/output/console.h"

#include <string.h>

#define ERASE_LINE "\r\033[K"

enum {
    /* A longer line is continued where it was broken off, not shown again. */
    MAX_FRAGMENT_BYTES = 4096,
    /* C's stdio writes to a pipe in such blocks, wherever its lines end. */
    STDIO_BLOCK = 4096,
};

static void write_text(struct console *console, const char *text)
{
    console->write(console->context, text, strlen(text));
}

/* The length of `data` up to and including its last newline. */
static size_t whole_lines_length(const char *data, size_t length)
{
    const char *newline = memrchr(data, '\n', length);
    return newline ? (size_t)(newline - data) + 1 : 0;
}

/* A carriage return sends the cursor back over the prefix, so the text after it gets a new one. */
static void write_prefixed(struct console_source *source, const char *data, size_t length)
{
    struct buffer text = {0};
    bool after_return = source->redraws;
    for (size_t start = 0, end = 0; start < length; start = end) {
        while (end < length && data[end] != '\n' && data[end] != '\r')
            end++;
        if (!source->mid_line && (end > start || (data[end] == '\n' && !after_return)))
            buffer_add(&text, source->prefix);
        source->mid_line = end == length;
        after_return = end < length && data[end] == '\r';
        end += end < length;
        buffer_append(&text, data + start, end - start);
    }
    source->console->write(source->console->context, text.data, text.length);
    buffer_free(&text);
}

static void write_from_source(struct console_source *source, const char *data, size_t length)
{
    if (length > 0 && source->prefix)
        write_prefixed(source, data, length);
    else if (length > 0)
        source->console->write(source->console->context, data, length);
}

static void break_line(struct console *console)
{
    struct console_source *owner = console->owner;
    if (owner)
        owner->erased = console->terminal && owner->redraws;
    if (console->line_open)
        write_text(console, owner && owner->erased ? ERASE_LINE : "\n");
    console->line_open = false;
    console->owner = NULL;
    console->hold_until = 0;
}

static void clear_fragment(struct console_source *source)
{
    buffer_consume(&source->fragment, source->fragment.length);
    source->redraws = false;
}

static void update_fragment(struct console_source *source, const char *data, size_t length)
{
    size_t finished = whole_lines_length(data, length);
    if (finished > 0)
        clear_fragment(source);
    struct buffer *fragment = &source->fragment;
    buffer_append(fragment, data + finished, length - finished);
    if (fragment->length == 0)
        return;
    source->redraws = source->redraws || memchr(fragment->data, '\r', fragment->length);
    const char *last_return = memrchr(fragment->data, '\r', fragment->length - 1);
    if (last_return) /* only the newest state of a progress bar matters */
        buffer_consume(fragment, (size_t)(last_return - fragment->data) + 1);
    if (fragment->length > MAX_FRAGMENT_BYTES)
        buffer_consume(fragment, fragment->length);
}

/* Makes `source` the console's writer, and repeats the start of its line if that was broken off.
 * Returns how many bytes of `data` to skip. */
static size_t resume_line(struct console_source *source, const char *data, size_t length)
{
    break_line(source->console);
    source->mid_line = false;
    if (source->fragment.length > 0 && data[0] == '\n' && !source->erased) {
        clear_fragment(source); /* it was shown whole, and ended when it was broken off */
        return 1;
    }
    bool overwritten = data[0] == '\r' && length > 1 && data[1] != '\n';
    if (!overwritten)
        write_from_source(source, source->fragment.data, source->fragment.length);
    return 0;
}

static void show(struct console_source *source, const char *data, size_t length)
{
    struct console *console = source->console;
    if (length == 0)
        return;
    size_t skipped = console->owner == source ? 0 : resume_line(source, data, length);
    write_from_source(source, data + skipped, length - skipped);
    update_fragment(source, data, length);
    console->line_open = data[length - 1] != '\n';
    console->owner = console->line_open ? source : NULL;
    if (!console->line_open)
        console->hold_until = 0;
}

static void show_pending(struct console_source *source, size_t length)
{
    show(source, source->pending.data, length);
    buffer_consume(&source->pending, length);
    source->complete = 0;
    source->console->held -= length;
}

/* The link that points to `source` in the list of those that wait, or the one at its end. */
static struct console_source **find_waiting_link(struct console_source *source)
{
    struct console_source **link = &source->console->waiting;
    while (*link && *link != source)
        link = &(*link)->next_waiting;
    return link;
}

void console_feed(struct console_source *source, const char *data, size_t length, millis now)
{
    struct console *console = source->console;
    size_t lines = whole_lines_length(data, length);
    if (length > 0 && length % STDIO_BLOCK == 0 && !memchr(data + lines, '\r', length - lines))
        source->partial_due = NEVER; /* stdio has cut the line, and the rest will follow */
    else if (lines > 0 || source->pending.length == source->complete ||
             source->partial_due == NEVER)
        source->partial_due = now + CONSOLE_PARTIAL_DELAY;
    if (lines > 0 && (!console->owner || console->owner == source)) {
        show_pending(source, source->pending.length);
        show(source, data, lines);
        data += lines;
        length -= lines;
    } else if (lines > 0) {
        source->complete = source->pending.length + lines;
    }
    buffer_append(&source->pending, data, length);
    console->held += length;
    if (length > 0)
        *find_waiting_link(source) = source;
}

/* Whether `source` may write now. If not, this starts the timer for the owner's line. */
static bool may_write(struct console_source *source, millis now)
{
    struct console *console = source->console;
    if (!console->owner || console->owner == source || console->owner->redraws ||
        console->held > CONSOLE_HOLD_BYTES)
        return true;
    if (!console->hold_until)
        console->hold_until = now + CONSOLE_HOLD_TIME;
    return now >= console->hold_until;
}

static millis show_partial_if_due(struct console_source *source, millis now)
{
    struct console *console = source->console;
    if (source->complete > 0)
        return may_write(source, now) ? now : console->hold_until;
    if (source->pending.length == 0)
        return NEVER;
    if (now < source->partial_due && console->held <= CONSOLE_HOLD_BYTES)
        return source->partial_due;
    if (!may_write(source, now))
        return console->hold_until;
    show_pending(source, source->pending.length);
    return NEVER;
}

static void unlink_source(struct console_source **link)
{
    struct console_source *source = *link;
    *link = source->next_waiting;
    source->next_waiting = NULL;
}

millis console_pump(struct console *console, millis now)
{
    if (console->owner)
        show_pending(console->owner, console->owner->pending.length);
    for (struct console_source *source = console->waiting; source; source = source->next_waiting)
        if (source->complete > 0 && may_write(source, now))
            show_pending(source, source->complete);
    millis wake_at = NEVER;
    for (struct console_source **link = &console->waiting; *link;) {
        wake_at = clock_earlier(wake_at, show_partial_if_due(*link, now));
        if ((*link)->pending.length == 0)
            unlink_source(link);
        else
            link = &(*link)->next_waiting;
    }
    return wake_at;
}

void console_source_close(struct console_source *source)
{
    struct console *console = source->console;
    show_pending(source, source->pending.length);
    struct console_source **link = find_waiting_link(source);
    if (*link)
        unlink_source(link);
    if (console->owner == source) {
        console->owner = NULL;
        console->hold_until = 0;
    }
    buffer_free(&source->pending);
    buffer_free(&source->fragment);
}

void console_announce(struct console *console, const char *lines, size_t length)
{
    break_line(console);
    console->write(console->context, lines, length);
}

void console_finish(struct console *console)
{
    if (console->terminal)
        break_line(console);
}
