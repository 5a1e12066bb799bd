/* Reads Python tracebacks line by line, as CPython, rich, typer, IPython, loguru and other printers
 * write them. It keeps only what a report needs, so neither the length of a traceback nor that of
 * the output after it matters. A zeroed reader is ready for use. */
#pragma once

#include "base/clock.h"
#include "supervise/failure/frame_quote.h"

enum {
    MESSAGE_LINES = 8
};

/* One exception, with those that it is chained to. */
struct traceback {
    long number; /* counts from 1; 0 until its exception has been read */
    millis began_at, printed_at;
    struct frame_quote frames; /* of the chain's first exception */
    struct buffer top_file;    /* of the last exception's outermost frame */
    int top_line;
    struct buffer root;    /* the message of the first exception, if there is a chain */
    struct buffer message; /* the first lines of the last exception, and what followed */
    struct buffer members; /* of a group: the first line of each */
    int message_lines;
    long unindented_before; /* the reader's count at the exception's line */
    bool is_secondary;      /* of a thread, a child or a destructor */
    bool is_logged;
    bool is_from_top;   /* it begins at the script's outermost frame, or its printer hides that */
    bool is_confirmed;  /* the main thread was seen to have died of it */
    millis survived_at; /* when the main thread was last seen running after it, or 0 */
};

enum traceback_slot {
    SLOT_CURRENT,
    SLOT_UNCAUGHT,
    SLOT_HANDLED,
    SLOT_SECONDARY,
    SLOT_COUNT,
};

struct traceback_reader {
    struct traceback slots[SLOT_COUNT]; /* the latest of each kind */
    long count;
    long unindented_lines; /* the count of lines that are neither indented nor a library's */
    struct buffer last_unindented;

    enum {
        STAGE_IDLE,
        STAGE_FRAMES,
        STAGE_BOX, /* rich's, around the frames */
        STAGE_MESSAGE,
        STAGE_NATIVE_STACK, /* Paddle's, between an exception's type and its message */
    } stage;
    struct buffer prefix;   /* before the header, and so perhaps before each line */
    struct buffer location; /* of a frame in a box, as far as it has been read */
    int frame_count;
    int unrelated_lines; /* lines among the frames that are no part of them */
    int link_lines;      /* left in which a header continues the chain */
    int width;           /* to which messages are wrapped, or 0 */
    int last_width;      /* of the message's last line, if it may have been wrapped; else 0 */
    bool was_folded;     /* in the middle of a word */
    bool has_header, has_bare_frames, keeps_frames, is_group;
    bool interrupts_secondary; /* the current one began among the frames of a secondary one */
    /* What a data loader's process has raised, if its message quotes that. The message is written
     * at once, so it can be read even where the frames of two threads are mixed up. */
    struct traceback loader_error;
    bool awaits_loader_error;
    struct traceback_reader *member; /* reads the current member of a group */
    int depth;
};

/* `line` is as line_as_seen() gives it. */
void traceback_read(struct traceback_reader *reader, const char *line, millis now);
/* Whether it is in the middle of one, and must not miss a line. */
bool traceback_is_open(const struct traceback_reader *reader);
/* Completes the last member of a group, whose end nothing marks. */
void traceback_flush(struct traceback_reader *reader);
void traceback_reader_free(struct traceback_reader *reader);

/* The one that is most likely to have ended the process, or NULL. */
struct traceback *traceback_find(struct traceback_reader *reader);

/* Whether the interpreter printed it on its way out, rather than a handler that logged it. */
bool traceback_looks_uncaught(const struct traceback *traceback);

/* Where the error began: `last` itself, or what broke in one of Paddle's data loaders. */
const struct traceback *traceback_origin(const struct traceback_reader *reader,
                                         const struct traceback *last);
