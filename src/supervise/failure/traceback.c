#include "supervise/failure/traceback.h"

#include "base/text.h"
#include "supervise/failure/output_line.h"

#include <ctype.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_TEXT_BYTES = 16 * 1024,
    /* Other threads may print in the middle of a traceback. */
    MAX_UNRELATED_LINES = 50,
    MAX_NATIVE_FRAMES = 200,
    /* The sentence between two exceptions of a chain may be wrapped. */
    LINK_LINES = 8,
    /* The parts of one traceback are printed within this time. */
    MAX_PRINT_TIME = 2000,
    MAX_GROUP_DEPTH = 4,
};

static void set_text(struct buffer *buffer, const char *text, size_t length)
{
    buffer_consume(buffer, buffer->length);
    if (length > 0)
        buffer_append(buffer, text, length);
}

static size_t trimmed_length(const char *text)
{
    size_t length = strlen(text);
    while (length > 0 && text[length - 1] == ' ')
        length--;
    return length;
}

static void add_text(struct buffer *buffer, const char *separator, const char *text, size_t length)
{
    if (buffer->length < MAX_TEXT_BYTES)
        buffer_printf(buffer, "%s%.*s", buffer->length ? separator : "", (int)length, text);
}

/* The boxes that rich draws, in Unicode or in ASCII */

static const char *const sides[] = {"│", "|", NULL};
/* The last is the first, written to a stream that is not UTF-8. */
static const char *const markers[] = {"❱", ">", "\\u2771", NULL};

static const char *after_any(const char *text, const char *const *starts)
{
    for (; *starts; starts++)
        if (text_starts(text, *starts))
            return text + strlen(*starts);
    return NULL;
}

/* Where the top left corner is in a box's first line, or NULL. */
static const char *box_find_top(const char *line)
{
    static const char *const corners[] = {"╭─", "┌─", "+-"};
    for (size_t i = 0; i < COUNT_OF(corners); i++)
        if (strstr(line, corners[i]))
            return strstr(line, corners[i]);
    return NULL;
}

static bool box_is_bottom(const char *line)
{
    static const char *const corners[] = {"╰─", "└─", "+-", NULL};
    return text_starts_any(line, corners);
}

/* What is between the borders and their padding, or NULL if the line is not in a box. */
static char *box_contents(struct arena *arena, const char *line)
{
    const char *inside = after_any(line, sides);
    if (!inside)
        return NULL;
    char *contents = arena_strdup(arena, inside + (*inside == ' '));
    contents[trimmed_length(contents)] = '\0';
    for (const char *const *side = sides; *side; side++) {
        if (!text_ends(contents, *side))
            continue;
        size_t length = strlen(contents) - strlen(*side);
        contents[length - (length > 0 && contents[length - 1] == ' ')] = '\0';
        break;
    }
    return contents;
}

/* The code in a line such as "❱ 12 │   f()", or NULL if that is not the marked line. */
static const char *box_marked_source(const char *contents)
{
    const char *at = after_any(contents, markers);
    if (!at || *at != ' ')
        return NULL;
    at += strspn(at, " ");
    at += strspn(at, "0123456789");
    for (const char *next = at; next; next = after_any(at, sides)) /* the guides to the indent */
        at = next + strspn(next, " ");
    return at;
}

/* Whether the contents are text at the left edge, and no listing or inner box. */
static bool box_has_heading(const char *contents)
{
    return *contents && *contents != ' ' && !after_any(contents, sides) &&
           box_find_top(contents) != contents && !box_is_bottom(contents) &&
           !box_marked_source(contents);
}

/* In columns of a terminal, roughly. */
static int box_width(const char *text, size_t length)
{
    int width = 0;
    for (size_t i = 0; i < length; i++) {
        unsigned char byte = (unsigned char)text[i];
        /* From U+3000 on, most characters take two columns. */
        width += ((byte & 0xc0) != 0x80) + (byte >= 0xe3);
    }
    return width;
}

/* The reader */

static void traceback_free(struct traceback *traceback)
{
    frame_quote_free(&traceback->frames);
    buffer_free(&traceback->top_file);
    buffer_free(&traceback->root);
    buffer_free(&traceback->message);
    buffer_free(&traceback->members);
    *traceback = (struct traceback){0};
}

/* NOLINTBEGIN(misc-no-recursion): groups are read to a depth of MAX_GROUP_DEPTH */

static void drop_member(struct traceback_reader *reader)
{
    if (reader->member)
        traceback_reader_free(reader->member);
    free(reader->member);
    reader->member = NULL;
}

void traceback_reader_free(struct traceback_reader *reader)
{
    drop_member(reader);
    for (int i = 0; i < SLOT_COUNT; i++)
        traceback_free(&reader->slots[i]);
    traceback_free(&reader->loader_error);
    buffer_free(&reader->last_unindented);
    buffer_free(&reader->prefix);
    buffer_free(&reader->location);
}

/* A group's frames only lead to where it was made, so those of its first member are quoted. */
void traceback_flush(struct traceback_reader *reader)
{
    if (!reader->member)
        return;
    struct traceback *group = &reader->slots[SLOT_CURRENT];
    struct traceback *member = &reader->member->slots[SLOT_CURRENT];
    traceback_flush(reader->member);
    if (group->members.length == 0 && group->root.length == 0 && member->frames.innermost.length) {
        frame_quote_free(&group->frames);
        group->frames = member->frames;
        member->frames = (struct frame_quote){0};
    }
    const char *first = buffer_text(member->root.length ? &member->root : &member->message);
    if (member->members.length > 0)
        add_text(&group->members, "\n", member->members.data, member->members.length);
    else if (*first)
        add_text(&group->members, "\n", first, strcspn(first, "\n"));
    drop_member(reader);
}

/* Any run of digits matches any other, so that the prefix may have a time in it. */
static const char *without_prefix(const char *prefix, const char *line)
{
    const char *at = line;
    while (*prefix) {
        if (isdigit((unsigned char)*prefix) && isdigit((unsigned char)*at)) {
            prefix += strspn(prefix, "0123456789");
            at += strspn(at, "0123456789");
        } else if (*prefix == *at) {
            prefix++;
            at++;
        } else {
            return !*at && text_is_blank(prefix) ? at : line;
        }
    }
    return at;
}

/* The length of the name in "ValueError: boom", "torch.OutOfMemoryError: ..." or
 * "KeyboardInterrupt", or 0. */
static size_t exception_name_in(const char *line)
{
    const char *at = line;
    while (isalnum((unsigned char)*at) || (unsigned char)*at >= 0x80 ||
           (*at && strchr("_.<>", *at)))
        at++;
    bool is_name = isalpha((unsigned char)*line) || *line == '_' || (unsigned char)*line >= 0xe3 ||
                   ((unsigned char)*line >= 0xc3 && (unsigned char)*line < 0xe2);
    return is_name && (*at == ':' || text_is_blank(at)) ? (size_t)(at - line) : 0;
}

static bool is_typical_exception(const char *line)
{
    static const char *const endings[] = {"Error", "Exception", "Interrupt", "Group"};
    size_t length = exception_name_in(line);
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (length >= strlen(endings[i]) &&
            text_starts(line + length - strlen(endings[i]), endings[i]))
            return true;
    return false;
}

static bool mentions_log_level(const char *text)
{
    return strstr(text, "ERROR") || strstr(text, "WARN") || strstr(text, "CRITICAL");
}

static void begin_unrelated(struct traceback_reader *reader, const char *line, millis now)
{
    static const char *const secondary_headers[] = {"Exception ignored", "Exception in thread",
                                                    "Error in atexit", NULL};
    struct traceback *current = &reader->slots[SLOT_CURRENT];
    enum traceback_slot slot = traceback_looks_uncaught(current) ? SLOT_UNCAUGHT : SLOT_HANDLED;
    if (current->is_secondary)
        slot = SLOT_SECONDARY;
    reader->interrupts_secondary = current->is_secondary && !current->number;
    if (current->number) {
        traceback_free(&reader->slots[slot]);
        reader->slots[slot] = *current;
    } else {
        traceback_free(current);
    }
    const char *before = buffer_text(&reader->last_unindented);
    *current = (struct traceback){
        .began_at = now,
        .is_secondary = text_has_any(before, secondary_headers) ||
                        (text_starts(before, "Process ") && text_ends(before, ":")),
        .is_logged = mentions_log_level(before) || mentions_log_level(line),
    };
    reader->keeps_frames = true;
}

/* As when a data loader's or a child's exception is raised again with its traceback as text. */
static bool is_embedded(const struct traceback_reader *reader, const char *line)
{
    const struct traceback *current = &reader->slots[SLOT_CURRENT];
    const char *before = buffer_text(&reader->last_unindented);
    return reader->unindented_lines - current->unindented_before <= 2 &&
           (text_starts(line, "Original Traceback") || text_ends(before, "error:") ||
            text_ends(before, "with message:"));
}

/* Paddle's main thread raises this after its loader's thread has failed and printed the cause. */
static bool is_reader_error(const struct buffer *message)
{
    return strstr(buffer_text(message), "the data reader raises an exception") != NULL;
}

static void begin(struct traceback_reader *reader, const char *line, millis now)
{
    struct traceback *current = &reader->slots[SLOT_CURRENT];
    bool is_fresh = current->number && now - current->printed_at < MAX_PRINT_TIME;
    traceback_flush(reader);
    if (is_fresh && reader->link_lines > 0) {
        if (current->root.length == 0) {
            const struct buffer *first =
                current->members.length ? &current->members : &current->message;
            set_text(&current->root, buffer_text(first), first->length);
        }
        reader->keeps_frames = false;
        reader->frame_count = 0;
    } else if (reader->awaits_loader_error && is_reader_error(&current->message)) {
        begin_unrelated(reader, line, now);
        current->is_secondary = true;
        reader->frame_count = 0;
    } else if (is_fresh && is_embedded(reader, line)) {
        reader->keeps_frames = current->root.length == 0;
        if (reader->keeps_frames)
            frame_quote_free(&current->frames);
    } else {
        begin_unrelated(reader, line, now);
        reader->frame_count = 0;
    }
    reader->stage = STAGE_FRAMES;
    reader->unrelated_lines = reader->link_lines = reader->width = 0;
    reader->has_header = reader->has_bare_frames = reader->is_group = false;
}

/* `line` may have a prefix, or the text of a progress bar, in front of the header. */
static bool read_header(struct traceback_reader *reader, const char *line, millis now)
{
    static const char GROUP[] = "+ Exception Group ";
    const char *title = strstr(line, "Tracebac");
    const char *box = title ? box_find_top(line) : NULL;
    box = box && box < title ? box : NULL;
    if (!box && (!title || !strstr(title, " (most recent call last)") || strstr(line, "C++ ")))
        return false;
    begin(reader, line, now);
    struct traceback *current = &reader->slots[SLOT_CURRENT];
    const char *start = box ? box : title;
    const char *group = strstr(line, GROUP);
    if (group && group < start) {
        start = group - line >= 2 ? group - 2 : group;
        reader->is_group = true;
    }
    if (start > line && isalnum((unsigned char)start[-1])) /* IPython's name of the exception */
        start = line;
    set_text(&reader->prefix, line, (size_t)(start - line));
    reader->has_header = true;
    if (box) {
        reader->stage = STAGE_BOX;
        reader->width = box_width(box, trimmed_length(box));
        /* rich's handler for logging indents it. typer leaves out the outermost frames. */
        current->is_logged |= box > line && strspn(line, " ") == (size_t)(box - line);
        current->is_from_top = true;
    }
    return true;
}

static void add_frame(struct traceback_reader *reader, struct printed_frame frame)
{
    struct traceback *current = &reader->slots[SLOT_CURRENT];
    if (reader->frame_count == 0) {
        set_text(&current->top_file, frame.file, (size_t)frame.file_length);
        current->top_line = frame.line < INT_MAX ? (int)frame.line : 0;
    }
    /* A traceback starts at the frame that caught the exception. Some printers give the script's
     * own no name, and so does a syntax error. */
    if (reader->frame_count++ == 0 && reader->width == 0)
        current->is_from_top = !frame.function || text_starts(frame.function, "<module>") ||
                               text_starts(frame.function, "_run_module_as_main");
    /* The line that announced another thread's traceback was not about this one. */
    if (reader->interrupts_secondary && current->is_from_top)
        current->is_secondary = false;
    if (reader->keeps_frames)
        frame_quote_add_callee(&current->frames, frame);
}

static void finish_location(struct traceback_reader *reader)
{
    struct printed_frame frame;
    if (frame_parse_rich(buffer_text(&reader->location), &frame))
        add_frame(reader, frame);
    buffer_consume(&reader->location, reader->location.length);
}

static void read_in_box(struct traceback_reader *reader, const char *line)
{
    struct arena arena = {0};
    struct printed_frame frame;
    char *contents = box_contents(&arena, line);
    if (contents && box_has_heading(contents)) {
        /* Frames with no source follow each other directly. */
        if (*contents == '/' && frame_parse_rich(buffer_text(&reader->location), &frame))
            finish_location(reader);
        add_text(&reader->location, "", contents, trimmed_length(contents));
    } else if (contents || box_is_bottom(line)) {
        finish_location(reader);
        if (!contents)
            reader->stage = STAGE_FRAMES;
        else if (box_marked_source(contents))
            frame_quote_add_source(&reader->slots[SLOT_CURRENT].frames,
                                   text_trim(arena_strdup(&arena, box_marked_source(contents))));
    } else if (++reader->unrelated_lines > MAX_UNRELATED_LINES) {
        reader->stage = STAGE_IDLE;
    }
    arena_free(&arena);
}

static void track_wrapping(struct traceback_reader *reader, const char *line)
{
    size_t length = trimmed_length(line);
    int width = box_width(line, length);
    /* rich leaves the blank at which it has wrapped a line, unless the line is full. */
    bool may_go_on = reader->width > 0 && (line[length] == ' ' || width >= reader->width - 1);
    reader->last_width = may_go_on ? width : 0;
    reader->was_folded = width >= reader->width - 1 && !memchr(line, ' ', length);
}

static void read_exception(struct traceback_reader *reader, const char *line, millis now)
{
    struct traceback *current = &reader->slots[SLOT_CURRENT];
    set_text(&current->message, line, trimmed_length(line));
    buffer_free(&current->members);
    current->frames.wants_source = false;
    current->message_lines = 1;
    current->number = ++reader->count;
    current->printed_at = now;
    current->unindented_before = reader->unindented_lines + 1;
    reader->stage = STAGE_MESSAGE;
    track_wrapping(reader, line);
}

/* The code in IPython's "----> 4     f()", or NULL. */
static const char *marked_source(const char *line)
{
    const char *at = line + strspn(line, "-");
    if (at == line || *at != '>')
        return NULL;
    at += strspn(at, "> ");
    return at + strspn(at, "0123456789");
}

static void read_among_frames(struct traceback_reader *reader, const char *line, millis now)
{
    struct frame_quote *frames = &reader->slots[SLOT_CURRENT].frames;
    struct printed_frame frame;
    if (frame_parse(line, &frame) || (reader->has_bare_frames && frame_parse_bare(line, &frame))) {
        add_frame(reader, frame);
    } else if (marked_source(line)) {
        frame_quote_add_source(frames, marked_source(line));
    } else if (reader->width > 0 && box_find_top(line) == line) {
        reader->stage = STAGE_BOX; /* that of a syntax error */
    } else if (*line == ' ') {
        if (!isdigit((unsigned char)line[strspn(line, " ")])) /* else a numbered line nearby */
            frame_quote_add_source(frames, line);
    } else if (reader->has_header ? exception_name_in(line) > 0 : is_typical_exception(line)) {
        read_exception(reader, line, now);
    } else if (reader->has_bare_frames && reader->unrelated_lines++ < reader->frame_count) {
        frame_quote_add_source(frames, line);
    } else if (!reader->has_header || ++reader->unrelated_lines > MAX_UNRELATED_LINES) {
        reader->stage = STAGE_IDLE;
    }
}

static void begin_member(struct traceback_reader *reader, millis now, int width)
{
    traceback_flush(reader);
    if (reader->depth >= MAX_GROUP_DEPTH)
        return;
    reader->member = xcalloc(1, sizeof *reader->member);
    /* One that was never raised has no header. */
    *reader->member = (struct traceback_reader){.slots[SLOT_CURRENT].began_at = now,
                                                .stage = STAGE_FRAMES,
                                                .has_header = true,
                                                .width = width,
                                                .depth = reader->depth + 1};
}

/* CPython draws all levels of a group with one bar, so a nested group is a member of its own. */
static bool read_in_group(struct traceback_reader *reader, const char *line, millis now)
{
    const char *mark = line + strspn(line, " ");
    if (reader->is_group && mark > line && text_starts(mark, "+-")) {
        const char *message =
            reader->member ? buffer_text(&reader->member->slots[SLOT_CURRENT].message) : "";
        if (text_starts(mark, "+-+") && strstr(message, " sub-exception"))
            drop_member(reader);
        begin_member(reader, now, 0);
        return true;
    }
    if (reader->width > 0 && box_find_top(line) == line && strstr(line, " Sub-exc")) {
        begin_member(reader, now, reader->width - 4);
        return true;
    }
    if (!reader->member)
        return false;
    struct arena arena = {0};
    const char *inside = reader->width > 0 ? box_contents(&arena, line) : NULL;
    if (reader->is_group && mark > line && *mark == '|')
        inside = mark + 1 + (mark[1] == ' ');
    if (inside)
        traceback_read(reader->member, inside, now);
    arena_free(&arena);
    return inside || (reader->width > 0 && box_is_bottom(line));
}

/* Returns false if the line only continues the one before. */
static bool read_in_message(struct traceback_reader *reader, const char *line, millis now)
{
    struct traceback *current = &reader->slots[SLOT_CURRENT];
    bool lacks_text = current->message_lines == 1 && text_ends(buffer_text(&current->message), ":");
    if (lacks_text && strstr(line, "C++ Traceback")) {
        reader->stage = STAGE_NATIVE_STACK;
        reader->unrelated_lines = 0;
        return false;
    }
    if (lacks_text && line[strspn(line, "-")] == '\0')
        return false;
    int first_word = box_width(line, strcspn(line, " "));
    bool is_wrapped = reader->last_width > 0 && reader->last_width + 1 + first_word > reader->width;
    bool continues = (is_wrapped || lacks_text) && now - current->printed_at < MAX_PRINT_TIME;
    if (continues && current->message_lines <= MESSAGE_LINES)
        add_text(&current->message, is_wrapped && reader->was_folded && !lacks_text ? "" : " ",
                 line, trimmed_length(line));
    else if (!continues && current->message_lines < MESSAGE_LINES)
        add_text(&current->message, "\n", line, trimmed_length(line));
    if (!continues && current->message_lines <= MESSAGE_LINES)
        current->message_lines++;
    track_wrapping(reader, line);
    return !continues;
}

/* A syntax error has no header, and neither have some printers. Paddle indents the frames that it
 * quotes in a message further. */
static bool read_first_frame(struct traceback_reader *reader, const char *line, millis now)
{
    struct printed_frame frame;
    bool is_bare = frame_parse_bare(line, &frame);
    if (!is_bare && (strspn(line, " ") > 2 || !frame_parse(line, &frame)))
        return false;
    begin(reader, "", now);
    reader->has_bare_frames = is_bare;
    add_frame(reader, frame);
    return true;
}

/* Returns false if the line is only a part of a frame or of the line before. */
static bool read_line(struct traceback_reader *reader, const char *line, millis now)
{
    static const char *const links[] = {"During handling", "The above exception", NULL};
    if (reader->stage == STAGE_BOX) {
        read_in_box(reader, line);
        return false;
    }
    if (reader->stage == STAGE_NATIVE_STACK) {
        if (text_starts(line, "Error Message Summary") ||
            ++reader->unrelated_lines > MAX_NATIVE_FRAMES)
            reader->stage = STAGE_MESSAGE;
        return false;
    }
    if (reader->stage == STAGE_FRAMES) {
        read_among_frames(reader, line, now);
    } else if (text_starts_any(line, links)) {
        reader->link_lines = LINK_LINES;
        reader->stage = STAGE_IDLE;
    } else if (!read_first_frame(reader, line, now)) {
        reader->link_lines -= reader->link_lines > 0;
        if (reader->stage == STAGE_MESSAGE)
            return read_in_message(reader, line, now);
    }
    return true;
}

static void read_loader_error(struct traceback_reader *reader, const char *line)
{
    if (strstr(line, "DataLoader worker(") && text_ends(line, "with message:")) {
        reader->awaits_loader_error = true;
    } else if (reader->awaits_loader_error && exception_name_in(line) > 0) {
        set_text(&reader->loader_error.message, line, trimmed_length(line));
        reader->awaits_loader_error = false;
    }
}

void traceback_read(struct traceback_reader *reader, const char *whole_line, millis now)
{
    const char *line = without_prefix(buffer_text(&reader->prefix), whole_line);
    if (text_is_blank(line) || line_is_library_output(line)) {
        reader->last_width = 0;
        return;
    }
    read_loader_error(reader, line);
    if (reader->stage == STAGE_MESSAGE && read_in_group(reader, line, now))
        return;
    if (reader->is_group && text_starts(line, "  | "))
        line += strlen("  | ");
    /* The source in a box may have the words of a header in it. */
    bool may_be_header = reader->stage != STAGE_BOX || box_find_top(line) == line;
    if (may_be_header && read_header(reader, whole_line, now))
        return;
    if (read_line(reader, line, now) && *line != ' ') {
        reader->unindented_lines++;
        set_text(&reader->last_unindented, line, trimmed_length(line));
    }
}

/* NOLINTEND(misc-no-recursion) */

bool traceback_is_open(const struct traceback_reader *reader)
{
    if (reader->stage == STAGE_MESSAGE)
        return reader->slots[SLOT_CURRENT].message_lines <= MESSAGE_LINES;
    return reader->stage != STAGE_IDLE;
}

bool traceback_looks_uncaught(const struct traceback *traceback)
{
    return traceback->is_confirmed || (traceback->is_from_top && !traceback->is_logged);
}

struct traceback *traceback_find(struct traceback_reader *reader)
{
    struct traceback *last = NULL;
    struct traceback *uncaught = NULL;
    for (struct traceback *it = reader->slots; it < reader->slots + SLOT_COUNT; it++) {
        if (!it->number || it->is_secondary)
            continue;
        if (!last || it->number > last->number)
            last = it;
        if (!uncaught && traceback_looks_uncaught(it) && !it->survived_at)
            uncaught = it;
    }
    if (!uncaught || traceback_looks_uncaught(last))
        return last;
    /* An exit handler may log an exception of its own. */
    bool is_from_exit_handler =
        last->is_logged && last->began_at - uncaught->printed_at < MAX_PRINT_TIME;
    return uncaught->is_confirmed || is_from_exit_handler ? uncaught : last;
}

const struct traceback *traceback_origin(const struct traceback_reader *reader,
                                         const struct traceback *last)
{
    const struct traceback *origin = NULL;
    if (!is_reader_error(last->root.length ? &last->root : &last->message))
        return last;
    const char *quoted = buffer_text(&reader->loader_error.message);
    for (const struct traceback *it = reader->slots; it < reader->slots + SLOT_COUNT; it++) {
        if (*quoted && text_equal(buffer_text(&it->message), quoted))
            return it;
        if (it->number && it->number < last->number && (!origin || it->number > origin->number))
            origin = it;
    }
    if (*quoted)
        return &reader->loader_error;
    return origin ? origin : last;
}
