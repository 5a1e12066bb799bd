#include "job/early_error.h"

#include "base/text.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

enum {
    MIN_ADDRESS_DIGITS = 6
};

/* "12:00:59", with any fraction. */
static size_t time_length(const char *text)
{
    for (const char *part = text; part <= text + 6; part += 3)
        if (strspn(part, DIGITS) != 2 || (part < text + 6 && part[2] != ':'))
            return 0;
    return text[8] == '.' || text[8] == ',' ? 9 + strspn(text + 9, DIGITS) : 8;
}

/* Of a part at the start of `text` that differs from one process to the next, or 0. */
static size_t changing_length(const char *text, const char *host)
{
    if (*host && text_starts(text, host) && !isalnum((unsigned char)text[strlen(host)]))
        return strlen(host);
    if (text_starts(text, "0x") && strspn(text + 2, DIGITS "abcdef") >= MIN_ADDRESS_DIGITS)
        return 2 + strspn(text + 2, DIGITS "abcdef");
    if (text_starts(text, "/tmp")) /* as Python names what it makes, in any directory */
        return 4 + strspn(text + 4, DIGITS "abcdefghijklmnopqrstuvwxyz_");
    return time_length(text);
}

void early_error_set_text(struct early_error *error, const char *text, const char *host)
{
    size_t length = 0;
    for (const char *at = text; *at && length < sizeof error->text - 1;) {
        bool may_begin = at == text || *at == '/' || !isalnum((unsigned char)at[-1]);
        size_t skipped = may_begin ? changing_length(at, host) : 0;
        error->text[length++] = (char)(skipped || (unsigned char)*at < ' ' ? '*' : *at);
        at += skipped ? skipped : 1;
    }
    error->text[length] = '\0';
}

static bool are_own_numbers(const struct early_error *a, long of_a, const struct early_error *b,
                            long of_b)
{
    return (of_a == a->rank && of_b == b->rank) || (of_a == a->pid && of_b == b->pid) ||
           (of_a == a->local_rank && of_b == b->local_rank) ||
           (of_a == a->node_rank && of_b == b->node_rank);
}

bool early_errors_match(const struct early_error *a, const struct early_error *b)
{
    const char *x = a->text;
    const char *y = b->text;
    while (*x && *y) {
        size_t x_digits = strspn(x, DIGITS);
        size_t y_digits = strspn(y, DIGITS);
        if (x_digits && y_digits) {
            bool is_equal = x_digits == y_digits && strncmp(x, y, x_digits) == 0;
            if (!is_equal && !are_own_numbers(a, strtol(x, NULL, 10), b, strtol(y, NULL, 10)))
                return false;
            x += x_digits;
            y += y_digits;
        } else if (*x++ != *y++) {
            return false;
        }
    }
    /* Long texts are cut at different places if their numbers differ in length. */
    bool was_cut = strlen(*x ? b->text : a->text) == sizeof a->text - 1;
    return a->status && a->status == b->status && (*x == *y || was_cut);
}

static bool is_in_code(const struct early_error *error)
{
    static const char *const types[] = {
        "NameError",        "UnboundLocalError", "SyntaxError",
        "IndentationError", "ImportError",       "ModuleNotFoundError",
        "AttributeError",   "TypeError",         NULL};
    return text_starts_any(error->text, types);
}

void early_failures_add(struct early_failures *sum, const struct early_failures *more)
{
    if (!sum->error.status)
        sum->error = more->error;
    else if (more->error.status && !early_errors_match(&sum->error, &more->error))
        sum->is_ruled_out = true;
    sum->may_have_progressed |= more->may_have_progressed;
    sum->is_ruled_out |= more->is_ruled_out || (sum->may_have_progressed && sum->error.status &&
                                                !is_in_code(&sum->error));
    for (int role = 0; role < ROLE_COUNT; role++)
        sum->workers.of[role] += more->workers.of[role];
}

static bool is_whole_role(const struct early_failures *failures, const struct role_counts *totals,
                          enum role role)
{
    return totals->of[role] > 0 && failures->workers.of[role] == totals->of[role];
}

bool early_history_add(struct early_history *history, const struct early_failures *failures,
                       const struct role_counts *totals)
{
    if (failures->is_ruled_out) {
        *history = (struct early_history){0};
        return false;
    }
    bool is_same = early_errors_match(&history->error, &failures->error);
    bool is_on_all = is_whole_role(failures, totals, ROLE_TRAINER) ||
                     is_whole_role(failures, totals, ROLE_SERVER);
    *history =
        (struct early_history){.error = failures->error, .is_partial = is_same && !is_on_all};
    return is_same && is_on_all;
}
