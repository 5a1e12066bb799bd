#include "supervise/output/progress_filter.h"

#include "base/text.h"
#include "supervise/failure/output_line.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

enum {
    /* Of one read. Of a flood only the end is examined, so that relaying it stays quick. */
    MAX_EXAMINED_BYTES = 2048,
    /* A line with no indentation that is shorter than this is not taken for a warning's. */
    MIN_CONTINUATION_LENGTH = 24,
};

enum progress_line_kind {
    LINE_PLAIN,
    LINE_WARNING,
    LINE_CONTINUATION,  /* of a warning, and as new as that is */
    LINE_AFTER_WARNING, /* written together with one, and so perhaps a part of it */
};

/* Scripts log their steps with an I too, so that level counts only where the line is from C++. */
static bool has_glog_header(const char *line)
{
    const char *level = line_find_glog_header(line);
    return level && (*level != 'I' || strstr(level, ".cc:") || strstr(level, ".cpp:"));
}

/* As the end of a word, as in "UserWarning", but not of a path, a metric's name or "error rate". */
static bool has_word(const char *line, const char *word, bool any_case)
{
    for (const char *at = line; (at = any_case ? strcasestr(at, word) : strstr(at, word)); at++) {
        const char *after = at + strlen(word);
        if (!isalpha((unsigned char)*after) && (!*after || !strchr("_=", *after)) &&
            (at == line || !strchr("_/", at[-1])) && strncasecmp(after, " rate", 5) != 0)
            return true;
    }
    return false;
}

static bool is_warning(const char *line)
{
    /* Python's logging shows nothing below a warning by default, so scripts use that level. */
    if (strstr(line, "WARNING:root:") || strstr(line, "WARNING:__main__:"))
        return false;
    return has_word(line, "warn", true) || has_word(line, "warning", true) ||
           has_word(line, "retry", true) || has_word(line, "retrying", true) ||
           has_word(line, "ERROR", false) || strstr(line, "NCCL INFO") || has_glog_header(line);
}

static bool is_continuation(const char *line)
{
    line = line_skip_rank(line);
    return !*line || line_is_native_frame(line) || text_starts(line, "<omitting python frames>") ||
           text_starts(line, "Traceback (");
}

static enum progress_line_kind classify_line(const struct progress_filter *filter,
                                             bool is_same_write)
{
    if (is_warning(filter->line))
        return LINE_WARNING;
    if (!filter->in_warning)
        return LINE_PLAIN;
    if (is_continuation(filter->line))
        return LINE_CONTINUATION;
    bool is_indented = isspace((unsigned char)*filter->line) || strstr(filter->line, "]:  ");
    return is_indented || (is_same_write && filter->length >= MIN_CONTINUATION_LENGTH)
               ? LINE_AFTER_WARNING
               : LINE_PLAIN;
}

static bool is_step_word(const char *word, size_t length)
{
    static const char *const names[] = {"step", "epoch", "iter", "iteration", "batch", "loss"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (strlen(names[i]) == length && strncasecmp(names[i], word, length) == 0)
            return true;
    return false;
}

/* Of its words. Those with a digit are left out, unless they are the number of a step. */
static uint32_t hash_warning(const char *line)
{
    uint32_t hash = 0;
    bool follows_step = false;
    while (*line) {
        size_t length = 0;
        bool has_digit = false;
        for (; isalnum((unsigned char)line[length]); length++)
            has_digit |= isdigit((unsigned char)line[length]) != 0;
        if (length > 0 && (!has_digit || follows_step))
            hash = XXH32(line, length, hash);
        bool has_fraction = has_digit && line[length] == '.' && isdigit((uint8_t)line[length + 1]);
        if (length && !has_fraction)
            follows_step = is_step_word(line, length);
        line += length ? length : 1;
    }
    return hash;
}

static uint32_t hash_line(const struct progress_filter *filter, enum progress_line_kind kind)
{
    return kind == LINE_WARNING ? hash_warning(filter->line)
                                : XXH32(filter->line, filter->length, 1);
}

static bool has_seen(const struct progress_filter *filter, uint32_t hash)
{
    for (unsigned i = 0; i < filter->seen_count && i < PROGRESS_WARNINGS_KEPT; i++)
        if (filter->seen[i] == hash)
            return true;
    return false;
}

static bool is_progress(const struct progress_filter *filter, enum progress_line_kind kind)
{
    return kind == LINE_PLAIN ||
           (kind != LINE_CONTINUATION && !has_seen(filter, hash_line(filter, kind)));
}

static void end_line(struct progress_filter *filter, bool is_same_write, millis now)
{
    enum progress_line_kind kind = classify_line(filter, is_same_write);
    if (is_progress(filter, kind)) {
        filter->progress_at = now;
        if (kind != LINE_PLAIN)
            filter->seen[filter->seen_count++ % PROGRESS_WARNINGS_KEPT] = hash_line(filter, kind);
    }
    filter->in_warning = kind != LINE_PLAIN;
    filter->length = 0;
    *filter->line = '\0';
}

/* Returns the offset of a line near the end. It may be the middle of a warning, so assumes so. */
static size_t skip_flood(struct progress_filter *filter, const char *data, size_t length)
{
    const char *from = data + length - MAX_EXAMINED_BYTES;
    const char *line_end = memchr(from, '\n', MAX_EXAMINED_BYTES / 2);
    filter->length = 0;
    *filter->line = '\0';
    filter->in_warning = true;
    return (size_t)((line_end ? line_end + 1 : from) - data);
}

void progress_filter_feed(struct progress_filter *filter, const char *data, size_t length,
                          millis now)
{
    bool is_flood = length > MAX_EXAMINED_BYTES, is_same_write = is_flood;
    filter->line_at = now;
    for (size_t i = is_flood ? skip_flood(filter, data, length) : 0; i < length; i++) {
        if (data[i] == '\n' || data[i] == '\r') {
            end_line(filter, is_same_write, now);
            is_same_write = true;
            if (is_flood && filter->progress_at == now)
                return;
        } else if (filter->length < PROGRESS_LINE_SIZE - 1) {
            filter->line[filter->length++] = data[i];
            filter->line[filter->length] = '\0';
        }
    }
}

millis progress_filter_last(const struct progress_filter *filter)
{
    bool counts = filter->length > 0 && is_progress(filter, classify_line(filter, false));
    return counts ? filter->line_at : filter->progress_at;
}
