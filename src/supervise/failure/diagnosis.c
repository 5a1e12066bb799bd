#include "supervise/failure/diagnosis.h"

#include "base/text.h"
#include "supervise/failure/last_lines.h"
#include "supervise/failure/traceback.h"

#include <string.h>

enum {
    /* With more lines after it, an exception was handled and the program went on. */
    STALE_AFTER = 20,
    AFTERWORDS = 3,
    MESSAGE_LINES = 4,
    /* Standard output that goes on for this long after standard error shows that the program did,
     * and for this long that it was not just saving what it could. */
    WENT_ON_AFTER = 1000,
    RECOVERED_AFTER = 10 * 60 * 1000,
};

static const char *const framework_words[] = {"gloo",
                                              "nccl",
                                              "bkcl",
                                              "c10d",
                                              "torch.distributed",
                                              "TCPStore",
                                              "tcp_store",
                                              "tcp_utils",
                                              "TCP connection",
                                              "TCP receive",
                                              "TCP send",
                                              "TensorPipe",
                                              "monitoredBarrier",
                                              "ProcessGroup",
                                              "collective operation",
                                              "operation to complete",
                                              "closed by peer",
                                              "closed by remote peer",
                                              NULL};

static const char *const lost_words[] = {"connection closed",
                                         "connection reset",
                                         "connection refused",
                                         "connection aborted",
                                         "ConnectionResetError",
                                         "ConnectionRefusedError",
                                         "ConnectionAbortedError",
                                         "BrokenPipeError",
                                         "broken pipe",
                                         "socket closed",
                                         NULL};

/* These point to a peer only when they come from a framework. */
static const char *const framework_lost_words[] = {"remote process exited",
                                                   "ncclRemoteError",
                                                   "communicator was aborted",
                                                   "failed to recv",
                                                   "TCP receive",
                                                   "TCP send",
                                                   "connectFullMesh",
                                                   "pair closure",
                                                   "read error",
                                                   "eof: end of file",
                                                   NULL};

static const char *const late_words[] = {"timeout", "timed out", "failed to pass monitoredBarrier",
                                         NULL};

/* Errors that may mention a connection or a time-out, and are still the rank's own. */
static bool is_own_error(const char *message)
{
    static const char *const port_taken[] = {"address already in use", "EADDRINUSE", NULL};
    static const char *const mistakes[] = {"TypeError", "ValueError", "AttributeError", "NameError",
                                           NULL};
    /* Paddle's store raises all of its troubles as ValueError. */
    return text_has_any(message, port_taken) ||
           (text_has_any(message, mistakes) && !strstr(message, "(InvalidArgument) TCP"));
}

static enum symptom symptom_of(const char *message)
{
    bool lost = text_has_any(message, lost_words);
    if (is_own_error(message))
        return SYMPTOM_NONE;
    if (!text_has_any(message, framework_words))
        return lost ? SYMPTOM_CONNECTION : SYMPTOM_NONE;
    if (lost || text_has_any(message, framework_lost_words))
        return SYMPTOM_PEER_LOST;
    return text_has_any(message, late_words) ? SYMPTOM_PEER_LATE : SYMPTOM_NONE;
}

static enum symptom symptom_in(struct arena *arena, const struct strlist *lines, int first,
                               int count)
{
    int available = lines->count - first;
    struct strlist message = strlist_slice(lines, first, count < available ? count : available);
    return symptom_of(strlist_join(arena, &message, "\n"));
}

/* Frameworks explain themselves over several lines. After any other exception come only the
 * complaints of a framework that is shutting down, which prove nothing. */
static enum symptom symptom_at(struct arena *arena, const struct strlist *lines, int at)
{
    bool from_framework = text_has_any(lines->items[at], framework_words);
    return symptom_in(arena, lines, at, from_framework ? MESSAGE_LINES : 1);
}

static bool is_stack_detail(const char *line)
{
    return *line == ' ' || text_starts(line, "frame #") ||
           text_starts(line, "Exception raised from");
}

static int statements_after(const struct strlist *lines, int at)
{
    int count = 0;
    for (at++; at < lines->count; at++)
        count += !is_stack_detail(lines->items[at]);
    return count;
}

static int last_line_with(const struct strlist *lines, const char *text)
{
    for (int at = lines->count - 1; at >= 0; at--)
        if (strstr(lines->items[at], text))
            return at;
    return -1;
}

/* Quotes from `at` onward. If not all fits, the very last line is kept too. */
static void quote_from(struct arena *arena, const struct strlist *lines, int at,
                       struct strlist *excerpt)
{
    struct strlist rest = {0};
    for (; at < lines->count; at++)
        if (*lines->items[at] == ' ' || !is_stack_detail(lines->items[at]))
            strlist_add(arena, &rest, lines->items[at]);
    int room = EXCERPT_LINES - excerpt->count;
    bool cut = rest.count > room && room >= 3;
    for (int i = 0; i < rest.count && i < (cut ? room - 2 : room); i++)
        strlist_add(arena, excerpt, rest.items[i]);
    if (cut) {
        strlist_add(arena, excerpt, "...");
        strlist_add(arena, excerpt, rest.items[rest.count - 1]);
    }
}

static bool ends_in(const struct strlist *lines, struct traceback last)
{
    return traceback_looks_uncaught(lines, last) &&
           statements_after(lines, last.exception) <= AFTERWORDS;
}

/* The first exception of a chain decides: a clean-up that fails too makes nobody a victim. */
static struct diagnosis from_traceback(struct arena *arena, const struct strlist *lines,
                                       struct traceback last)
{
    struct traceback root = traceback_origin(lines, last);
    struct diagnosis diagnosis = {
        .symptom = symptom_at(arena, lines, root.exception),
        .exception = lines->items[root.exception],
        .ends_in_exception = ends_in(lines, last),
    };
    traceback_quote_frames(arena, lines, root, &diagnosis.excerpt);
    if (root.exception != last.exception) {
        strlist_add(arena, &diagnosis.excerpt, diagnosis.exception);
        strlist_add(arena, &diagnosis.excerpt, "which led to");
    }
    quote_from(arena, lines, last.exception, &diagnosis.excerpt);
    return diagnosis;
}

/* An uncaught C++ exception, or the dump of Python's fault handler. */
static struct diagnosis from_abort(struct arena *arena, const struct strlist *lines, int at)
{
    struct diagnosis diagnosis = {.symptom = symptom_at(arena, lines, at),
                                  .exception = lines->items[at]};
    quote_from(arena, lines, at, &diagnosis.excerpt);
    return diagnosis;
}

static struct diagnosis from_last_lines(struct arena *arena, const struct strlist *lines)
{
    struct diagnosis diagnosis = {0};
    int last = lines->count - 1;
    for (int at = last; at >= 0 && at > last - AFTERWORDS && !diagnosis.symptom; at--) {
        enum symptom symptom = symptom_in(arena, lines, at, 1);
        if (at == last || symptom != SYMPTOM_CONNECTION) /* else it was only a retried request */
            diagnosis.symptom = symptom;
    }
    for (int at = lines->count > EXCERPT_LINES ? lines->count - EXCERPT_LINES : 0;
         at < lines->count; at++)
        strlist_add(arena, &diagnosis.excerpt, lines->items[at]);
    return diagnosis;
}

/* Exit handlers may print a great deal after the exception that ends a program. */
static bool explains_the_end(const struct strlist *lines, struct traceback last, enum ending ending)
{
    if (ending == ENDING_UNWILLED)
        return ends_in(lines, last);
    return statements_after(lines, last.exception) <= STALE_AFTER ||
           (ending == ENDING_STATUS_1 && traceback_looks_uncaught(lines, last));
}

struct diagnosis diagnose(struct arena *arena, const char *output, enum ending ending)
{
    struct strlist lines = last_lines_of(arena, output);
    int abort_at = last_line_with(&lines, "what():");
    if (abort_at < 0)
        abort_at = last_line_with(&lines, "Fatal Python error:");
    struct traceback last;
    /* An abort right after an exception is only the interpreter shutting down badly. */
    if (traceback_find(&lines, &last) && abort_at <= last.exception + MESSAGE_LINES &&
        explains_the_end(&lines, last, ending))
        return from_traceback(arena, &lines, last);
    if (abort_at >= 0 && statements_after(&lines, abort_at) <= 4 * STALE_AFTER)
        return from_abort(arena, &lines, abort_at);
    return from_last_lines(arena, &lines);
}

struct diagnosis diagnosis_choose(struct diagnosis out, struct diagnosis err,
                                  millis out_is_later_by, enum ending ending)
{
    bool went_on = out_is_later_by > WENT_ON_AFTER;
    if (!err.exception && !err.symptom)
        return went_on || out.exception || out.symptom ? out : err;
    /* After an uncaught exception, Python waits for the other threads, however long they print. */
    bool may_be_fatal = ending == ENDING_STATUS_1 && err.ends_in_exception;
    if (out_is_later_by > RECOVERED_AFTER && !may_be_fatal)
        return out;
    err.ends_in_exception = err.ends_in_exception && !went_on;
    return err;
}
