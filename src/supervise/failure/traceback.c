#include "supervise/failure/traceback.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

static bool is_frame(const char *line)
{
    return text_starts(line, "  File \"") && strstr(line, "\", line ");
}

/* A progress bar may have left its text in front of the header. */
static bool is_header(const char *line)
{
    return text_ends(line, "Traceback (most recent call last):");
}

/* Such as "ValueError: boom", "torch.OutOfMemoryError: ..." or "KeyboardInterrupt". */
static bool names_an_exception(const char *line)
{
    const char *at = line;
    while (isalnum((unsigned char)*at) || (unsigned char)*at >= 0x80 ||
           (*at && strchr("_.<>", *at)))
        at++;
    return at > line && !isdigit((unsigned char)*line) && (*at == ':' || *at == '\0');
}

static bool traceback_ending_at(const struct strlist *lines, int exception, struct traceback *found)
{
    if (!names_an_exception(lines->items[exception]))
        return false;
    int first = exception;
    bool has_frame = false;
    while (first > 0 && lines->items[first - 1][0] == ' ' && !is_header(lines->items[first - 1]))
        has_frame |= is_frame(lines->items[--first]);
    if (first > 0 && is_header(lines->items[first - 1]))
        first--;
    *found = (struct traceback){first, exception};
    return has_frame;
}

static bool last_before(const struct strlist *lines, int end, struct traceback *found)
{
    for (int at = end - 1; at > 0; at--)
        if (traceback_ending_at(lines, at, found))
            return true;
    return false;
}

static bool is_introduced_by(const struct strlist *lines, struct traceback traceback,
                             const char *const *introductions)
{
    return traceback.first > 0 && text_starts_any(lines->items[traceback.first - 1], introductions);
}

static struct traceback chain_root(const struct strlist *lines, struct traceback last)
{
    static const char *const links[] = {"During handling of the above exception",
                                        "The above exception was the direct cause", NULL};
    struct traceback earlier;
    while (is_introduced_by(lines, last, links) && last_before(lines, last.first, &earlier))
        last = earlier;
    return last;
}

bool traceback_find(const struct strlist *lines, struct traceback *found)
{
    static const char *const asides[] = {"Exception ignored", "Exception in thread",
                                         "Process Process-", "Error in atexit", NULL};
    for (int end = lines->count; last_before(lines, end, found);) {
        struct traceback root = chain_root(lines, *found);
        if (!is_introduced_by(lines, root, asides))
            return true;
        end = root.first;
    }
    return false;
}

bool traceback_looks_uncaught(const struct strlist *lines, struct traceback traceback)
{
    static const char *const outermost[] = {", in <module>", ", in _run_module_as_main", NULL};
    static const char *const log_levels[] = {"ERROR", "WARN", "CRITICAL", NULL};
    int before = chain_root(lines, traceback).first - 1;
    for (const char *const *level = log_levels; *level && before >= 0; level++)
        if (strstr(lines->items[before], *level))
            return false;
    /* A traceback starts at the frame that caught the exception. A syntax error has no header. */
    return !is_header(lines->items[traceback.first]) ||
           text_has_any(lines->items[traceback.first + 1], outermost);
}

struct traceback traceback_origin(const struct strlist *lines, struct traceback last)
{
    struct traceback root = chain_root(lines, last);
    struct traceback earlier;
    if (strstr(lines->items[root.exception], "the data reader raises an exception") &&
        last_before(lines, root.first, &earlier))
        return chain_root(lines, earlier);
    return root;
}

static bool is_in_a_library(const char *frame)
{
    static const char *const places[] = {"/site-packages/", "/dist-packages/", "/lib/python3",
                                         "File \"<", NULL};
    return text_has_any(frame, places);
}

static void quote_frame(struct arena *arena, const struct strlist *lines, int frame,
                        struct strlist *excerpt)
{
    strlist_add(arena, excerpt, lines->items[frame] + 2);
    if (text_starts(lines->items[frame + 1], "    "))
        strlist_add(arena, excerpt, lines->items[frame + 1] + 2);
}

void traceback_quote_frames(struct arena *arena, const struct strlist *lines,
                            struct traceback traceback, struct strlist *excerpt)
{
    int innermost = -1;
    int users = -1;
    for (int at = traceback.first; at < traceback.exception; at++) {
        if (!is_frame(lines->items[at]))
            continue;
        innermost = at;
        if (!is_in_a_library(lines->items[at]))
            users = at;
    }
    if (users >= 0 && users != innermost)
        quote_frame(arena, lines, users, excerpt);
    if (innermost >= 0)
        quote_frame(arena, lines, innermost, excerpt);
}
