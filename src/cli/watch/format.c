#include "cli/watch/format.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/range.h"
#include "base/signals.h"
#include "base/text.h"

#include <math.h>
#include <signal.h>
#include <string.h>

const char *format_duration(struct arena *arena, double seconds)
{
    if (!(seconds >= 0))
        return "";
    seconds = fmin(seconds, 1e9);
    if (seconds < 9.95)
        return arena_printf(arena, "%.*f s", seconds < 0.995 ? 2 : 1, seconds);
    long whole = lround(seconds);
    if (whole < 60)
        return arena_printf(arena, "%ld s", whole);
    if (whole < 3600)
        return arena_printf(arena, "%ldm %02lds", whole / 60, whole % 60);
    if (whole < 86400)
        return arena_printf(arena, "%ldh %02ldm", whole / 3600, whole / 60 % 60);
    return arena_printf(arena, "%ldd %02ldh", whole / 86400, whole / 3600 % 24);
}

const char *format_time(struct arena *arena, double time)
{
    if (!(time >= 0))
        return "";
    char text[32];
    struct tm then, now;
    localtime_r(&(time_t){(time_t)fmin(time, 1e11)}, &then);
    localtime_r(&(time_t){(time_t)clock_wall()}, &now);
    if (then.tm_year != now.tm_year)
        strftime(text, sizeof text, "%F", &then);
    else if (then.tm_yday != now.tm_yday)
        strftime(text, sizeof text, "%b %d %R", &then);
    else
        strftime(text, sizeof text, "%T", &then);
    return arena_strdup(arena, text);
}

const char *format_bytes(struct arena *arena, double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    if (!(bytes >= 0))
        return "";
    size_t unit = 0;
    bytes = fmin(bytes, 1e18);
    for (; bytes >= 999.5 && unit + 1 < COUNT_OF(units); unit++)
        bytes /= 1024;
    return arena_printf(arena, "%.*f %s", unit > 0 && bytes < 99.95, bytes, units[unit]);
}

const char *format_si(struct arena *arena, double amount)
{
    static const char *const units[] = {"", " k", " M", " G", " T"};
    if (!(amount >= 0))
        return "";
    size_t unit = 0;
    amount = fmin(amount, 1e18);
    for (; amount >= 999.5 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1000;
    int decimals = amount == 0 || amount >= 99.95 ? 0 : amount >= 9.995 ? 1 : 2;
    return arena_printf(arena, "%.*f%s", decimals, amount, units[unit]);
}

const char *format_outcome(struct arena *arena, const char *outcome, int status)
{
    static const char *const phrases[][2] = {
        {"fatal_status", "failed"},       {"start_failed", "could not start"},
        {"timed_out", "timed out"},       {"port_blocked", "port blocked"},
        {"unkillable", "left survivors"},
    };
    if (text_equal(outcome, "signalled") && status > STATUS_SIGNAL_BASE &&
        status < STATUS_SIGNAL_BASE + NSIG)
        return arena_printf(arena, "stopped (%s)", signal_name(status - STATUS_SIGNAL_BASE));
    for (size_t i = 0; i < COUNT_OF(phrases); i++)
        if (text_equal(outcome, phrases[i][0]))
            outcome = phrases[i][1];
    outcome = text_printable_line(arena, outcome);
    return status ? arena_printf(arena, "%s (%d)", outcome, status) : outcome;
}

const char *format_ranks(struct arena *arena, const struct strlist *ranks)
{
    const char *list = ranges_tidy(arena, strlist_join(arena, ranks, ","));
    return arena_printf(arena, "rank%s %s", strpbrk(list, ",-") ? "s" : "", list);
}

void print_json_line(json_t *json)
{
    /* Thirteen digits give a time to the millisecond. */
    json_dumpf(json, stdout, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(13));
    putchar('\n');
    json_decref(json);
}
