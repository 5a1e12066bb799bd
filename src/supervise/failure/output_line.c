#include "supervise/failure/output_line.h"

#include "base/text.h"

#include <ctype.h>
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

static void copy_visible(char *out, const char *start, size_t length)
{
    while (length > 0 && start[length - 1] == '\r')
        length--;
    const char *end = start + length;
    const char *overwritten = memrchr(start, '\r', length);
    for (const char *at = overwritten ? overwritten + 1 : start; at < end;) {
        if (*at == '\033') {
            at = after_escape(at, end);
            continue;
        }
        if (*at == '\t' || *at == '\0')
            *out++ = ' ';
        else if ((unsigned char)*at >= ' ' && *at != 0x7f)
            *out++ = *at;
        at++;
    }
    *out = '\0';
}

const char *line_skip_rank(const char *line)
{
    if (!text_starts(line, "[rank"))
        return line;
    const char *rest = line + strlen("[rank");
    rest += strspn(rest, "0123456789");
    if (!text_starts(rest, "]:"))
        return line;
    return rest + 2 + (rest[2] == ' ');
}

const char *line_as_seen(char *room, const char *start, size_t length)
{
    copy_visible(room, start, length);
    return line_skip_rank(room);
}

struct strlist lines_as_seen(struct arena *arena, const char *output)
{
    struct strlist lines = {0};
    while (*output) {
        const char *end = strchrnul(output, '\n');
        size_t length = (size_t)(end - output);
        const char *line = line_as_seen(arena_alloc(arena, length + 1, 1), output, length);
        if (!text_is_blank(line))
            strlist_add(arena, &lines, line);
        output = end + (*end == '\n');
    }
    return lines;
}

const char *line_find_glog_header(const char *line)
{
    for (const char *at = line; (at = strpbrk(at, "IWE")); at++) {
        size_t digits = strspn(at + 1, "0123456789");
        const char *time = at + 1 + digits;
        if (digits >= 3 && (at == line || !isalnum((unsigned char)at[-1])) && time[0] == ' ' &&
            strspn(time + 1, "0123456789:") == strlen("00:00:00"))
            return at;
    }
    return NULL;
}

bool line_is_native_frame(const char *line)
{
    return text_starts(line, "frame #") || text_starts(line, "Exception raised from");
}

static bool is_log_line(const char *line)
{
    const char *level = line + (*line == '[');
    if (!*level || !strchr("IWE", *level))
        return false;
    if (level == line)
        return line_find_glog_header(line) == line;
    /* c10's may have no time, as in "[W TCPStore.cpp:125]". */
    return level[1 + strspn(level + 1, "0123456789")] == ' ' && strstr(line, "pp:");
}

bool line_is_library_output(const char *line)
{
    static const char *const advice[] = {"CUDA kernel errors might be asynchronously",
                                         "For debugging consider passing",
                                         "Compile with `TORCH_USE_",
                                         "Device-side assertions were explicitly omitted",
                                         "Search for `",
                                         "For more detailed error information",
                                         NULL};
    return is_log_line(line) || line_is_native_frame(line) || text_starts_any(line, advice) ||
           strstr(line, " NCCL INFO ") || strstr(line, " NCCL WARN ");
}
