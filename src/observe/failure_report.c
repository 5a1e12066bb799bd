#include "observe/failure_report.h"

#include "base/buffer.h"
#include "base/error.h"
#include "base/json.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/roles.h"

#include <signal.h>
#include <string.h>

enum {
    MAX_LINES = 15,
    MAX_QUOTED_LINES = 8,
    MAX_ERRORS_IN_A_ROW = 32,
    MAX_JOINED_ERROR = 160,
    MAX_QUOTE = 400,
    MAX_IN_A_ROLE = 1 << 28, /* so that their sum is an int */
};

struct report {
    struct arena *arena;
    struct buffer text;
    int rows;
    const json_t *event;
    const json_t *cause;
    const char *reason;
    struct role_counts roles;
};

static bool reason_is(const struct report *report, const char *reason)
{
    return text_equal(report->reason, reason);
}

/* A path, a host name or a quoted line must neither add lines nor command the terminal. */
static void add_row(struct report *report, const char *label, const char *text)
{
    report->rows++;
    buffer_printf(&report->text, "  %-9s %s\n", label, text_printable_line(report->arena, text));
}

static const char *ranks_in(const struct report *report, const char *group)
{
    return roles_format_ranks(report->arena, &report->roles, json_get_text(report->event, group));
}

static const char *name_of(const struct report *report, const json_t *holder, const char *key)
{
    return role_rank_name(report->arena, role_of_rank(&report->roles, json_get_int(holder, key)));
}

/* An event that names no roles is of a job that has only trainers. */
static struct role_counts roles_in(const json_t *event)
{
    const json_t *roles = json_object_get(event, "roles");
    struct role_counts counts = {.of[ROLE_TRAINER] = MAX_IN_A_ROLE};
    for (enum role role = ROLE_TRAINER; roles && role < ROLE_COUNT; role++) {
        int count = json_get_int(roles, role_name(role));
        counts.of[role] = count > 0 && count < MAX_IN_A_ROLE ? count : 0;
    }
    return counts;
}

static const char *meaning_of(int signal)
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

static const char *exit_in_words(const struct report *report)
{
    int signal = json_get_int(report->cause, "signal");
    int code = json_get_int(report->cause, "exit_code");
    if (json_is_true(json_object_get(report->cause, "was_stopped")))
        return "had not exited when it was stopped";
    if (signal)
        return arena_printf(report->arena, "was killed by %s (%s)", signal_name(signal),
                            meaning_of(signal));
    if (code > STATUS_SIGNAL_BASE && code <= STATUS_SIGNAL_BASE + SIGSYS)
        return arena_printf(report->arena, "exited with status %d, a shell's way of reporting %s",
                            code, signal_name(code - STATUS_SIGNAL_BASE));
    return arena_printf(report->arena, "exited with status %d", code);
}

static const char *what_happened(const struct report *report)
{
    const json_t *hang = json_object_get(report->event, "hang");
    if (reason_is(report, "hung") && *json_get_text(hang, "section"))
        return arena_printf(report->arena, "hung, with no progress for %g s in section `%s`",
                            json_number_value(json_object_get(hang, "seconds")),
                            json_get_text(hang, "section"));
    if (reason_is(report, "hung"))
        return arena_printf(report->arena, "hung, with no progress for %g s (--%s-timeout)",
                            json_number_value(json_object_get(hang, "seconds")),
                            json_is_true(json_object_get(hang, "in_startup")) ? "startup" : "hang");
    if (reason_is(report, "out_of_memory"))
        return "ran out of memory, and the kernel's OOM killer ended it with SIGKILL";
    if (reason_is(report, "likely_out_of_memory"))
        return "was killed by SIGKILL, probably for running out of memory: the OOM killer has been "
               "active";
    if (reason_is(report, "stuck_raising"))
        return "raised an exception, and had not exited when it was stopped";
    if (reason_is(report, "left_early"))
        return "exited with status 0 while other ranks still needed it";
    if (reason_is(report, "lost_peer"))
        return arena_printf(report->arena, "lost its connection to a peer and %s",
                            exit_in_words(report));
    if (reason_is(report, "timed_out"))
        return arena_printf(report->arena, "timed out waiting for a peer and %s",
                            exit_in_words(report));
    return exit_in_words(report);
}

static void add_heading(struct report *report)
{
    const json_t *cause = report->cause;
    bool restarting =
        text_equal(json_get_text(json_object_get(report->event, "next"), "action"), "restart");
    buffer_printf(&report->text, "longboat: %s failed: %s %s\n", restarting ? "attempt" : "job",
                  reason_is(report, "hung") ? "it" : name_of(report, cause, "rank"),
                  what_happened(report));
    if (reason_is(report, "hung"))
        add_row(report, "stacks", json_get_text(json_object_get(report->event, "hang"), "summary"));
    add_row(report, "where",
            arena_printf(
                report->arena, "host %s%s, pid %d, local rank %d, after %.1f s",
                json_get_text(cause, "host"),
                json_get_int(report->event, "nodes") > 1
                    ? arena_printf(report->arena, " (node %d)", json_get_int(cause, "node_rank"))
                    : "",
                json_get_int(cause, "pid"), json_get_int(cause, "local_rank"),
                json_number_value(json_object_get(report->event, "seconds"))));
}

static const char *shortened(struct arena *arena, const char *line, int length)
{
    if (strlen(line) <= (size_t)length)
        return line;
    while (length > 0 && (line[length] & 0xc0) == 0x80) /* not in the middle of a character */
        length--;
    return arena_printf(arena, "%.*s...", length, line);
}

static void add_quotation(struct report *report)
{
    const json_t *lines = json_object_get(report->cause, "lines");
    int witness = json_get_int(report->event, "witness");
    const char *label = *json_get_text(report->cause, "exception") ? "error" : "output";
    if (witness != json_get_int(report->cause, "rank") || reason_is(report, "hung"))
        label = name_of(report, report->event, "witness");
    /* A hung process that is not Python has no stack to quote. */
    if (json_array_size(lines) == 0 && !reason_is(report, "hung"))
        add_row(report, label, "(none)");
    for (size_t i = 0; i < json_array_size(lines) && i < MAX_QUOTED_LINES; i++) {
        const char *line = json_string_value(json_array_get(lines, i));
        add_row(report, i == 0 ? label : "", shortened(report->arena, line ? line : "", MAX_QUOTE));
    }
}

static const char *why_suspected(const struct report *report, const json_t *first)
{
    const char *where = json_get_text(first, "where");
    const char *how = "still running with no error, and perhaps hung";
    if (json_object_get(first, "awaited"))
        how = arena_printf(report->arena, "never entered collective %lld, which the others wait in",
                           (long long)json_integer_value(json_object_get(first, "awaited")));
    else if (json_is_false(json_object_get(first, "was_stopped")))
        how = "came too late for the collective";
    else if (json_is_true(json_object_get(first, "is_outside")) && reason_is(report, "timed_out"))
        how = "still running with no error, and never entered the collective";
    if (!*where)
        return how;
    return arena_printf(report->arena, "%s; %s %s", how, name_of(report, first, "rank"), where);
}

/* Returns the ranks that were stopped and are no suspects, or NULL. */
static const char *add_suspects(struct report *report)
{
    const json_t *first = json_object_get(report->event, "suspect");
    /* Older events suspect all that were stopped. */
    const char *ranks =
        json_object_get(first, "ranks")
            ? roles_format_ranks(report->arena, &report->roles, json_get_text(first, "ranks"))
            : ranks_in(report, "stopped");
    if (!ranks) {
        add_row(report, "suspect",
                "none that Longboat could see; look at the network, and at other nodes");
        return NULL;
    }
    const char *log = json_get_text(first, "log");
    add_row(
        report, "suspect",
        arena_printf(report->arena, "%s: %s (%s: %spid %d%s%s)", ranks,
                     why_suspected(report, first), name_of(report, first, "rank"),
                     json_get_int(report->event, "nodes") > 1
                         ? arena_printf(report->arena, "host %s, ", json_get_text(first, "host"))
                         : "",
                     json_get_int(first, "pid"), *log ? ", " : "", log));
    return roles_format_ranks(report->arena, &report->roles, json_get_text(first, "other_stopped"));
}

static void add_followers(struct report *report)
{
    const char *followed = ranks_in(report, "followed");
    bool unexplained = reason_is(report, "lost_peer") || reason_is(report, "timed_out");
    const char *stopped = unexplained ? add_suspects(report) : ranks_in(report, "stopped");
    struct buffer text = {0};
    if (followed)
        buffer_printf(&text, "%s (lost a peer)", followed);
    if (stopped)
        buffer_printf(&text, "%s%s (stopped by Longboat)", followed ? ", " : "", stopped);
    if (text.length > 0)
        add_row(report, "followed", text.data);
    buffer_free(&text);
}

static const char *describe_error(const struct report *report, const json_t *entry, int longest)
{
    const char *ranks =
        roles_format_ranks(report->arena, &report->roles, json_get_text(entry, "ranks"));
    const char *text = json_get_text(entry, "exception");
    ranks = ranks ? ranks : "others";
    if (!*text)
        return arena_printf(report->arena, "%s failed too", ranks);
    if (text_equal(text, json_get_text(report->cause, "exception")))
        return arena_printf(report->arena, "%s failed too, with the same error", ranks);
    return arena_printf(report->arena, "%s failed too: %s", ranks,
                        shortened(report->arena, text, longest));
}

/* Each has a row while there is room, and the last row takes the rest. */
static void add_other_errors(struct report *report, int rows)
{
    const json_t *errors = json_object_get(report->event, "errors");
    size_t count = json_array_size(errors);
    if (count == 0 && ranks_in(report, "also_failed"))
        add_row(report, "also",
                arena_printf(report->arena, "%s failed too", ranks_in(report, "also_failed")));
    size_t at = 0;
    for (; at < count && (rows > 1 || at + 1 == count); at++, rows--)
        add_row(report, at == 0 ? "also" : "",
                describe_error(report, json_array_get(errors, at), MAX_QUOTE));
    const char *label = at == 0 ? "also" : "";
    struct buffer rest = {0};
    for (int i = 0; at < count && i < MAX_ERRORS_IN_A_ROW; at++, i++)
        buffer_printf(&rest, "%s%s", i ? "; " : "",
                      describe_error(report, json_array_get(errors, at), MAX_JOINED_ERROR));
    if (at < count)
        buffer_printf(&rest, "; events.jsonl has %zu more errors", count - at);
    if (rest.length > 0)
        add_row(report, label, rest.data);
    buffer_free(&rest);
}

/* A kill of another process, such as a data loader, makes its worker fail in some other way. */
static void add_memory_note(struct report *report)
{
    int kills = json_get_int(report->cause, "oom_kills");
    double mebibytes = json_number_value(json_object_get(report->cause, "peak_memory")) / (1 << 20);
    const char *peak = arena_printf(report->arena, mebibytes < 1024 ? "%.0f MiB" : "%.1f GiB",
                                    mebibytes < 1024 ? mebibytes : mebibytes / 1024);
    if (mebibytes > 0 && text_ends(report->reason, "out_of_memory"))
        add_row(report, "memory", arena_printf(report->arena, "its peak was %s", peak));
    else if (kills > 0 && reason_is(report, "exit"))
        add_row(report, "memory",
                arena_printf(report->arena,
                             "the kernel's OOM killer ended %d process%s during this attempt%s%s",
                             kills, kills == 1 ? "" : "es",
                             mebibytes > 0 ? "; this rank's peak was " : "",
                             mebibytes > 0 ? peak : ""));
}

static void add_next_step(struct report *report)
{
    const json_t *next = json_object_get(report->event, "next");
    const char *action = json_get_text(next, "action");
    int restarts = json_get_int(next, "restarts");
    int allowed = json_get_int(next, "max_restarts");
    double delay = json_number_value(json_object_get(next, "delay"));
    const char *when = delay > 0 ? arena_printf(report->arena, "in %g s", delay) : "now";
    if (text_equal(action, "restart") && json_is_true(json_object_get(next, "asked_for")))
        add_row(report, "next",
                arena_printf(report->arena, "restart %s, as this status asks", when));
    else if (text_equal(action, "restart"))
        add_row(report, "next",
                arena_printf(report->arena, "restart %d of %d, %s", restarts + 1, allowed, when));
    else if (text_equal(action, "fatal_status"))
        add_row(report, "next", "no restart, since this status is in --fatal-exit-codes");
    else if (text_equal(action, "failed") && restarts < allowed)
        add_row(report, "next", "no restart, since the trainers had finished");
    else if (text_equal(action, "failed") && allowed > 0)
        add_row(report, "next",
                arena_printf(report->arena, "giving up after %d restart%s", restarts,
                             plural(restarts)));
}

const char *failure_report(struct arena *arena, const json_t *event)
{
    struct report report = {
        .arena = arena, .event = event, .cause = json_object_get(event, "cause")};
    report.roles = roles_in(event);
    report.reason = json_get_text(report.cause, "reason");
    add_heading(&report);
    add_quotation(&report);
    add_memory_note(&report);
    if (*json_get_text(report.cause, "log"))
        add_row(&report, "log", json_get_text(report.cause, "log"));
    add_followers(&report);
    add_other_errors(&report, MAX_LINES - 2 - report.rows); /* less the first and the last */
    add_next_step(&report);
    return buffer_finish(&report.text, arena);
}
