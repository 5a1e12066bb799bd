#include "supervise/failure/diagnosis.h"

#include "base/text.h"
#include "supervise/failure/output_line.h"

#include <string.h>

enum {
    /* With more lines after it, an exception was handled and the program went on. */
    STALE_AFTER_LINES = 20,
    /* Exit handlers often print this many lines after the error that ends a program. */
    TRAILING_LINES = 3,
    /* A main thread that runs on for this long after a traceback has not failed with it. */
    SURVIVED_AFTER = 10000,
    /* Standard output this long after the last of standard error shows that the program went on. */
    WENT_ON_AFTER = 1000,
    /* And this long after, that it did more than save what it could before it exited. */
    RECOVERED_AFTER = 10 * 60 * 1000,
};

static struct strlist lines_of(struct arena *arena, const struct buffer *text)
{
    return lines_as_seen(arena, buffer_text(text));
}

static const char *first_line(struct arena *arena, const char *text)
{
    return arena_strndup(arena, text, strcspn(text, "\n"));
}

/* If not all fits, the very last line is kept too. */
static void quote(struct arena *arena, const struct strlist *lines, struct strlist *excerpt)
{
    int room = EXCERPT_LINES - excerpt->count;
    bool cut = lines->count > room && room >= 3;
    for (int i = 0; i < lines->count && i < (cut ? room - 2 : room); i++)
        strlist_add(arena, excerpt, lines->items[i]);
    if (cut) {
        strlist_add(arena, excerpt, "...");
        strlist_add(arena, excerpt, lines->items[lines->count - 1]);
    }
}

static long lines_after(const struct scanner *scanner, const struct traceback *traceback)
{
    return scanner->tracebacks.unindented_lines - traceback->unindented_before;
}

static bool ends_in(const struct scanner *scanner, const struct traceback *last)
{
    return last->is_confirmed ||
           (traceback_looks_uncaught(last) && lines_after(scanner, last) <= TRAILING_LINES);
}

static struct strlist message_of(struct arena *arena, const struct scanner *scanner,
                                 const struct traceback *last)
{
    struct strlist lines = lines_of(arena, &last->message);
    struct strlist members = lines_of(arena, &last->members);
    if (members.count > 0) {
        lines = (struct strlist){0};
        strlist_add(arena, &lines, first_line(arena, buffer_text(&last->message)));
    }
    for (int i = 0; i < members.count; i++)
        strlist_add(arena, &lines, arena_printf(arena, "  %s", members.items[i]));
    if (members.count == 0 && last->message_lines > MESSAGE_LINES &&
        last == &scanner->tracebacks.slots[SLOT_CURRENT])
        strlist_add(arena, &lines,
                    arena_strdup(arena, buffer_text(&scanner->tracebacks.last_unindented)));
    return lines;
}

/* The first exception of a chain decides: a clean-up that fails too makes nobody a victim. Of a
 * group, the first member that is no victim's does. */
static const char *deciding_message(struct arena *arena, const struct traceback *traceback)
{
    if (traceback->root.length > 0)
        return buffer_text(&traceback->root);
    struct strlist members = lines_of(arena, &traceback->members);
    for (int i = 0; i < members.count; i++)
        if (error_classify(members.items[i]).symptom == SYMPTOM_NONE)
            return members.items[i];
    return members.count > 0 ? members.items[0] : buffer_text(&traceback->message);
}

static bool is_raised_in_collective(const struct traceback *traceback, const char *message)
{
    static const char *const paths[] = {"/distributed/distributed_c10d.py",
                                        "/distributed/communication/", NULL};
    static const char *const types[] = {"RuntimeError", "OSError", NULL};
    return text_has_any(buffer_text(&traceback->frames.innermost), paths) &&
           text_starts_any(message, types);
}

static struct diagnosis from_traceback(struct arena *arena, const struct scanner *scanner,
                                       const struct traceback *last)
{
    const struct traceback *origin = traceback_origin(&scanner->tracebacks, last);
    const char *message = deciding_message(arena, origin);
    const char *innermost = buffer_text(&origin->frames.innermost);
    struct error_class classified = error_classify(message);
    if (!classified.is_own && !classified.symptom && is_raised_in_collective(origin, message))
        classified.symptom = SYMPTOM_CONNECTION;
    bool has_survived =
        !last->is_confirmed && last->survived_at > last->printed_at + SURVIVED_AFTER;
    struct diagnosis diagnosis = {
        .symptom = classified.symptom,
        .is_own = classified.is_own,
        .is_user_raised = !frame_is_in_library(innermost) && strstr(innermost, " raise "),
        .exception = first_line(arena, message),
        .began_at = has_survived ? 0 : last->began_at,
        .is_confirmed = last->is_confirmed,
        .ends_in_exception = ends_in(scanner, last),
    };
    frame_quote_write(&origin->frames, arena, &diagnosis.excerpt);
    if (origin != last || last->root.length > 0) {
        strlist_add(arena, &diagnosis.excerpt, diagnosis.exception);
        strlist_add(arena, &diagnosis.excerpt, LED_TO);
    }
    struct strlist lines = message_of(arena, scanner, last);
    quote(arena, &lines, &diagnosis.excerpt);
    return diagnosis;
}

static enum symptom symptom_at_end(const struct strlist *lines)
{
    int last = lines->count - 1;
    for (int at = last; at >= 0 && at > last - TRAILING_LINES; at--) {
        enum symptom symptom = error_classify(lines->items[at]).symptom;
        if (symptom && (at == last || symptom != SYMPTOM_CONNECTION)) /* else it was retried */
            return symptom;
    }
    return SYMPTOM_NONE;
}

static struct strlist last_of(const struct strlist *lines, int count)
{
    int first = lines->count > count ? lines->count - count : 0;
    return first ? strlist_slice(lines, first, count) : *lines;
}

/* Code that calls abort() usually prints the reason first. */
static struct strlist lines_before_abort(struct arena *arena, const char *tail, const char *fault)
{
    struct strlist lines = lines_as_seen(arena, tail);
    while (lines.count > 0 && !strstr(lines.items[lines.count - 1], fault))
        lines.count--;
    if (lines.count == 0 || !strstr(fault, "Aborted"))
        return (struct strlist){0};
    lines.count--;
    return last_of(&lines, TRAILING_LINES);
}

static struct diagnosis from_crash(struct arena *arena, const struct crash *crash, const char *tail)
{
    const char *fault = arena_strdup(arena, buffer_text(&crash->fault));
    struct strlist message = lines_of(arena, &crash->message);
    struct error_class classified = error_classify(buffer_text(&crash->message));
    struct diagnosis diagnosis = {
        .symptom = classified.symptom,
        .is_own = classified.is_own,
        .is_bare_crash = message.count == 0,
        .exception = message.count > 0 ? message.items[0] : fault,
        .began_at = crash->began_at,
    };
    if (message.count == 0) {
        message = lines_before_abort(arena, tail, fault);
        diagnosis.symptom = symptom_at_end(&message);
    }
    struct strlist end = {0};
    if (*fault && (diagnosis.is_bare_crash || crash->knows_thread))
        strlist_add(arena, &end, fault);
    if (!crash->knows_thread && crash->frames.innermost.length > 0)
        strlist_add(arena, &end, "in a thread with no Python code; the main thread was at");
    frame_quote_write(&crash->frames, arena, &end);
    for (int i = 0; i < message.count && i + end.count < EXCERPT_LINES; i++)
        strlist_add(arena, &diagnosis.excerpt, message.items[i]);
    strlist_extend(arena, &diagnosis.excerpt, &end);
    return diagnosis;
}

static struct diagnosis from_last_lines(struct arena *arena, const char *tail)
{
    struct strlist lines = lines_as_seen(arena, tail);
    struct strlist last = last_of(&lines, EXCERPT_LINES);
    struct diagnosis diagnosis = {.symptom = symptom_at_end(&lines)};
    quote(arena, &last, &diagnosis.excerpt);
    return diagnosis;
}

/* Exit handlers may print a great deal after the exception that ends a program. */
static bool explains_the_end(const struct scanner *scanner, const struct traceback *last,
                             enum exit_kind exit_kind)
{
    if (last->is_confirmed)
        return true;
    /* A crash right after an exception is only the interpreter shutting down badly. With status 1,
     * it was a child's. */
    if (scanner->crash.began_at >= last->printed_at)
        return !last->survived_at && lines_after(scanner, last) <= STALE_AFTER_LINES &&
               (exit_kind == EXIT_STATUS_1 ||
                (traceback_looks_uncaught(last) && !scanner->crash.was_in_script));
    if (exit_kind == EXIT_KILLED_OR_RUNNING)
        return ends_in(scanner, last);
    return lines_after(scanner, last) <= STALE_AFTER_LINES ||
           (exit_kind == EXIT_STATUS_1 && traceback_looks_uncaught(last));
}

struct diagnosis diagnose_scanned(struct arena *arena, struct scanner *scanner, const char *tail,
                                  enum exit_kind exit_kind)
{
    traceback_flush(&scanner->tracebacks);
    const struct traceback *last = traceback_find(&scanner->tracebacks);
    if (last && explains_the_end(scanner, last, exit_kind))
        return from_traceback(arena, scanner, last);
    if (scanner->crash.message.length + scanner->crash.fault.length > 0 &&
        scanner->crash.lines_after <= 4L * STALE_AFTER_LINES)
        return from_crash(arena, &scanner->crash, tail);
    return from_last_lines(arena, tail);
}

struct diagnosis diagnose(struct arena *arena, const char *output, enum exit_kind exit_kind)
{
    struct scanner scanner = {0};
    scanner_feed(&scanner, output, strlen(output), 1);
    scanner_finish(&scanner, 1);
    struct diagnosis diagnosis = diagnose_scanned(arena, &scanner, output, exit_kind);
    diagnosis.began_at = 0;
    scanner_free(&scanner);
    return diagnosis;
}

struct diagnosis diagnosis_choose(struct diagnosis out, struct diagnosis err,
                                  millis out_is_later_by, enum exit_kind exit_kind)
{
    bool went_on = out_is_later_by > WENT_ON_AFTER;
    if (!err.exception && !err.symptom)
        return went_on || out.exception || out.symptom ? out : err;
    if (err.is_bare_crash && !err.symptom && out.symptom && exit_kind == EXIT_OTHER_ERROR &&
        out_is_later_by > -WENT_ON_AFTER)
        return out;
    /* After an uncaught exception, Python waits for the other threads, however long they print. */
    bool may_be_fatal = exit_kind == EXIT_STATUS_1 && err.ends_in_exception;
    if (out_is_later_by > RECOVERED_AFTER && !may_be_fatal)
        return out;
    err.ends_in_exception = err.ends_in_exception && !went_on;
    return err;
}
