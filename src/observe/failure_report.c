#include "observe/failure_report.h"

#include "base/error.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/restarts.h"

#include <signal.h>
#include <string.h>

enum {
    MAX_REPORT_LINES = 15,
    MAX_ERRORS_IN_ROW = 32,
    MAX_JOINED_ERROR_BYTES = 160,
    MAX_QUOTE_BYTES = 400,
};

struct report_writer {
    struct arena *arena;
    const struct failure *failure;
    struct buffer text;
    int rows;
};

/* A path, a host name or a quoted line must neither add lines nor command the terminal. */
static void add_row(struct report_writer *writer, const char *label, const char *format, ...)
    PRINTF_LIKE(3);

static void add_row(struct report_writer *writer, const char *label, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    const char *text = arena_vprintf(writer->arena, format, arguments);
    va_end(arguments);
    writer->rows++;
    buffer_printf(&writer->text, "  %-9s %s\n", label, text_printable_line(writer->arena, text));
}

/* NULL if there are none. */
static const char *name_ranks(const struct report_writer *writer, const char *ranks)
{
    return ranks ? roles_format_ranks(writer->arena, &writer->failure->roles, ranks) : NULL;
}

static const char *name_rank(const struct report_writer *writer, int rank)
{
    return role_rank_name(writer->arena, role_of_rank(&writer->failure->roles, rank));
}

static const char *or_empty(const char *text)
{
    return text ? text : "";
}

static const char *describe_signal(int signal)
{
    switch (signal) {
    case SIGKILL:
        return "as by kill -9";
    case SIGBUS:
        return "bus error; often /dev/shm is full";
    case SIGSEGV:
        return "segmentation fault";
    case SIGABRT:
        return "aborted";
    default:
        return strsignal(signal);
    }
}

static const char *describe_exit(struct arena *arena, const struct failure_cause *cause)
{
    int code = cause->exit_code;
    if (cause->was_stopped)
        return "had not exited when it was stopped";
    if (cause->signal)
        return arena_printf(arena, "was killed by %s (%s)", signal_name(cause->signal),
                            describe_signal(cause->signal));
    if (code > STATUS_SIGNAL_BASE && code <= STATUS_SIGNAL_BASE + SIGSYS)
        return arena_printf(arena, "exited with status %d, a shell's way of reporting %s", code,
                            signal_name(code - STATUS_SIGNAL_BASE));
    return arena_printf(arena, "exited with status %d", code);
}

static const char *describe_hang(struct arena *arena, const struct failure_hang *hang)
{
    if (hang->section)
        return arena_printf(arena, "hung, with no progress for %g s in section `%s`", hang->seconds,
                            text_printable_line(arena, hang->section));
    return arena_printf(arena, "hung, with no progress for %g s (--%s-timeout)", hang->seconds,
                        hang->in_startup ? "startup" : "hang");
}

static const char *describe_reason(struct arena *arena, const struct failure *failure)
{
    const char *how = describe_exit(arena, &failure->cause);
    switch (failure->cause.reason) {
    case REASON_HUNG:
        return describe_hang(arena, &failure->hang);
    case REASON_OUT_OF_MEMORY:
        return "ran out of memory, and the kernel's OOM killer ended it with SIGKILL";
    case REASON_LIKELY_OUT_OF_MEMORY:
        return "was killed by SIGKILL, probably for running out of memory: the OOM killer has been "
               "active";
    case REASON_STUCK_RAISING:
        return "raised an exception, and had not exited when it was stopped";
    case REASON_LEFT_EARLY:
        return "exited with status 0 while other ranks still needed it";
    case REASON_LOST_PEER:
        return arena_printf(arena, "lost its connection to a peer and %s", how);
    case REASON_TIMED_OUT:
        return arena_printf(arena, "timed out waiting for a peer and %s", how);
    default:
        return how;
    }
}

const char *failure_headline(struct arena *arena, const struct failure *failure)
{
    struct role_rank cause = role_of_rank(&failure->roles, failure->cause.worker.rank);
    return arena_printf(arena, "%s %s",
                        failure->cause.reason == REASON_HUNG ? "it" : role_rank_name(arena, cause),
                        describe_reason(arena, failure));
}

static void add_heading(struct report_writer *writer)
{
    const struct failure *failure = writer->failure;
    const struct worker_id *worker = &failure->cause.worker;
    buffer_printf(&writer->text, "longboat: %s failed: %s\n",
                  failure->next.action == OUTCOME_OPEN ? "attempt" : "job",
                  failure_headline(writer->arena, failure));
    if (failure->cause.reason == REASON_HUNG)
        add_row(writer, "stacks", "%s", or_empty(failure->hang.summary));
    const char *node =
        failure->nodes > 1 ? arena_printf(writer->arena, " (node %d)", worker->node_rank) : "";
    add_row(writer, "where", "host %s%s, pid %d, local rank %d, after %.1f s",
            or_empty(worker->host), node, worker->pid, worker->local_rank, failure->seconds);
}

static const char *shorten(struct arena *arena, const char *line, int length)
{
    if (strlen(line) <= (size_t)length)
        return line;
    while (length > 0 && (line[length] & 0xc0) == 0x80) /* not in the middle of a character */
        length--;
    return arena_printf(arena, "%.*s...", length, line);
}

static void add_quotation(struct report_writer *writer)
{
    const struct failure *failure = writer->failure;
    const struct failure_cause *cause = &failure->cause;
    const char *label = cause->exception ? "error" : "output";
    if (failure->quoted_rank != cause->worker.rank || cause->reason == REASON_HUNG)
        label = name_rank(writer, failure->quoted_rank);
    /* A hung process that is not Python has no stack to quote. */
    if (cause->lines.count == 0 && cause->reason != REASON_HUNG)
        add_row(writer, label, "(none)");
    for (int i = 0; i < cause->lines.count && i < MAX_FAILURE_LINES; i++)
        add_row(writer, i == 0 ? label : "", "%s",
                shorten(writer->arena, cause->lines.items[i], MAX_QUOTE_BYTES));
}

/* A kill of another process, such as a data loader, makes its worker fail in some other way. */
static void add_memory(struct report_writer *writer)
{
    const struct failure_cause *cause = &writer->failure->cause;
    double mebibytes = (double)cause->peak_memory / (1 << 20);
    const char *peak = mebibytes < 1024 ? arena_printf(writer->arena, "%.0f MiB", mebibytes)
                                        : arena_printf(writer->arena, "%.1f GiB", mebibytes / 1024);
    bool knows_peak = cause->peak_memory > 0;
    if (knows_peak &&
        (cause->reason == REASON_OUT_OF_MEMORY || cause->reason == REASON_LIKELY_OUT_OF_MEMORY))
        add_row(writer, "memory", "its peak was %s", peak);
    else if (cause->oom_kills > 0 && cause->reason == REASON_EXIT)
        add_row(writer, "memory",
                "the kernel's OOM killer ended %d process%s during this attempt%s%s",
                cause->oom_kills, cause->oom_kills == 1 ? "" : "es",
                knows_peak ? "; this rank's peak was " : "", knows_peak ? peak : "");
}

static const char *describe_suspicion(const struct report_writer *writer)
{
    const struct failure_suspect *suspect = &writer->failure->suspect;
    const char *why = "still running with no error, and perhaps hung";
    if (suspect->awaited)
        why = arena_printf(writer->arena, "never entered collective %lld, which the others wait in",
                           (long long)suspect->awaited);
    else if (!suspect->was_stopped)
        why = "came too late for the collective";
    else if (suspect->is_outside && writer->failure->cause.reason == REASON_TIMED_OUT)
        why = "still running with no error, and never entered the collective";
    if (text_is_blank(suspect->where))
        return why;
    return arena_printf(writer->arena, "%s; %s %s", why, name_rank(writer, suspect->worker.rank),
                        suspect->where);
}

static void add_suspect(struct report_writer *writer)
{
    const struct worker_id *worker = &writer->failure->suspect.worker;
    const char *ranks = name_ranks(writer, writer->failure->suspect.ranks);
    if (!ranks) {
        add_row(writer, "suspect",
                "none that Longboat could see; look at the network, and at other nodes");
        return;
    }
    const char *host = writer->failure->nodes > 1
                           ? arena_printf(writer->arena, "host %s, ", or_empty(worker->host))
                           : "";
    add_row(writer, "suspect", "%s: %s (%s: %spid %d%s%s)", ranks, describe_suspicion(writer),
            name_rank(writer, worker->rank), host, worker->pid, worker->log ? ", " : "",
            or_empty(worker->log));
}

static void add_followers(struct report_writer *writer)
{
    const struct failure *failure = writer->failure;
    const char *followed = name_ranks(writer, failure->followed);
    const char *stopped =
        name_ranks(writer, text_is_blank(failure->suspect.ranks) ? failure->stopped
                                                                 : failure->suspect.other_stopped);
    if (followed && stopped)
        add_row(writer, "followed", "%s (lost a peer), %s (stopped by Longboat)", followed,
                stopped);
    else if (followed)
        add_row(writer, "followed", "%s (lost a peer)", followed);
    else if (stopped)
        add_row(writer, "followed", "%s (stopped by Longboat)", stopped);
}

static const char *describe_error(const struct report_writer *writer, int index, int max_bytes)
{
    const struct failure_error *error = &writer->failure->errors[index];
    const char *ranks = name_ranks(writer, error->ranks);
    ranks = ranks ? ranks : "others";
    if (!error->exception)
        return arena_printf(writer->arena, "%s failed too", ranks);
    if (text_equal(error->exception, or_empty(writer->failure->cause.exception)))
        return arena_printf(writer->arena, "%s failed too, with the same error", ranks);
    return arena_printf(writer->arena, "%s failed too: %s", ranks,
                        shorten(writer->arena, error->exception, max_bytes));
}

/* Each has a row while there is room, and the last row takes the rest. */
static void add_other_errors(struct report_writer *writer, int rows)
{
    int count = writer->failure->error_count;
    const char *also_failed = name_ranks(writer, writer->failure->also_failed);
    if (count == 0 && also_failed)
        add_row(writer, "also", "%s failed too", also_failed);
    int at = 0;
    for (; at < count && (rows > 1 || at + 1 == count); at++, rows--)
        add_row(writer, at == 0 ? "also" : "", "%s", describe_error(writer, at, MAX_QUOTE_BYTES));
    const char *label = at == 0 ? "also" : "";
    struct buffer rest = {0};
    for (int i = 0; at < count && i < MAX_ERRORS_IN_ROW; at++, i++)
        buffer_printf(&rest, "%s%s", i ? "; " : "",
                      describe_error(writer, at, MAX_JOINED_ERROR_BYTES));
    if (at < count)
        buffer_printf(&rest, "; events.jsonl has %d more errors", count - at);
    if (rest.length > 0)
        add_row(writer, label, "%s", rest.data);
    buffer_free(&rest);
}

static void add_next_step(struct report_writer *writer)
{
    const struct failure_next *next = &writer->failure->next;
    const char *when =
        next->delay > 0 ? arena_printf(writer->arena, "in %g s", next->delay) : "now";
    const char *window = restart_window_text(writer->arena, (millis)(next->window * 1000 + 0.5));
    int used = *window ? next->used : next->restarts;
    if (next->action == OUTCOME_OPEN && next->asked_for)
        add_row(writer, "next", "restart %s, as this status asks", when);
    else if (next->action == OUTCOME_OPEN)
        add_row(writer, "next", "restart %d of %d%s, %s", used + 1, next->max_restarts, window,
                when);
    else if (next->is_repeated)
        add_row(writer, "next",
                "no restart, since all ranks had the same error twice, before any progress "
                "(see --always-restart)");
    else if (next->action == OUTCOME_FATAL_STATUS)
        add_row(writer, "next", "no restart, since this status is in --fatal-exit-codes");
    else if (next->action == OUTCOME_FAILED && used < next->max_restarts)
        add_row(writer, "next", "no restart, since the trainers had finished");
    else if (next->action == OUTCOME_FAILED && next->max_restarts > 0)
        add_row(writer, "next", "giving up after %d restart%s%s", used, plural(used), window);
}

const char *failure_report(struct arena *arena, const struct failure *failure)
{
    struct report_writer writer = {.arena = arena, .failure = failure};
    add_heading(&writer);
    add_quotation(&writer);
    add_memory(&writer);
    if (failure->cause.worker.log)
        add_row(&writer, "log", "%s", failure->cause.worker.log);
    if (failure_is_unexplained(failure))
        add_suspect(&writer);
    add_followers(&writer);
    add_other_errors(&writer, MAX_REPORT_LINES - 2 - writer.rows); /* less the first and the last */
    add_next_step(&writer);
    return buffer_finish(&writer.text, arena);
}
