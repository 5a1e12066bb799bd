#include "supervise/failure/last_lines.h"

#include "base/text.h"

#include <string.h>

static bool between(char letter, char low, char high)
{
    return letter >= low && letter <= high;
}

/* Skips a control sequence, or a title or link, which runs up to a bell or another escape. */
static const char *after_escape(const char *at, const char *end)
{
    int kind = ++at < end ? *at++ : '\0';
    if (kind == '[') {
        while (at < end && between(*at, ' ', '?'))
            at++;
        return at + (at < end);
    }
    while (kind == ']' && at < end && *at != '\a' && *at != '\033')
        at++;
    return at;
}

static char *visible_text(struct arena *arena, const char *start, const char *end)
{
    while (end > start && end[-1] == '\r')
        end--;
    const char *at = end;
    while (at > start && at[-1] != '\r')
        at--;
    char *line = arena_alloc(arena, (size_t)(end - at) + 1, 1);
    for (char *out = line; at < end;) {
        if (*at == '\033') {
            at = after_escape(at, end);
            continue;
        }
        if (*at == '\t')
            *out++ = ' ';
        else if ((unsigned char)*at >= ' ' && *at != 0x7f)
            *out++ = *at;
        at++;
    }
    return line;
}

static const char *without_rank(const char *line)
{
    if (!text_starts(line, "[rank"))
        return line;
    const char *rest = line + strlen("[rank");
    rest += strspn(rest, "0123456789");
    if (!text_starts(rest, "]:"))
        return line;
    return rest + 2 + (rest[2] == ' ');
}

struct strlist last_lines_of(struct arena *arena, const char *output)
{
    struct strlist lines = {0};
    while (*output) {
        const char *end = strchrnul(output, '\n');
        const char *line = without_rank(visible_text(arena, output, end));
        if (!text_is_blank(line))
            strlist_add(arena, &lines, line);
        output = end + (*end == '\n');
    }
    return lines;
}
