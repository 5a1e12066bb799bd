#include "base/shell_words.h"

#include "base/buffer.h"
#include "base/env.h"
#include "base/text.h"

#include <string.h>

#define BLANKS " \t\r\n"
#define OPERATORS ";&|()`"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

void argv_extend(struct arena *arena, struct strlist *argv, const char *const *more)
{
    for (; *more; more++)
        strlist_add(arena, argv, *more);
}

void argv_printf(struct arena *arena, struct strlist *argv, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    strlist_add(arena, argv, arena_vprintf(arena, format, arguments));
    va_end(arguments);
}

void argv_add_option(struct arena *arena, struct strlist *argv, const char *name, const char *value)
{
    if (value && *value)
        argv_printf(arena, argv, "--%s=%s", name, value);
}

/* Both return what follows the closing quote, or NULL. */
static const char *take_single_quoted(const char *at, struct buffer *word)
{
    const char *end = strchr(at, '\'');
    if (end)
        buffer_append(word, at, (size_t)(end - at));
    return end ? end + 1 : NULL;
}

static const char *take_double_quoted(const char *at, struct buffer *word, bool *needs_shell)
{
    for (; *at && *at != '"'; at++) {
        bool is_escaped = *at == '\\' && at[1] && strchr("$`\"\\\n", at[1]);
        at += is_escaped;
        *needs_shell |= !is_escaped && strchr("$`", *at);
        if (!is_escaped || *at != '\n')
            buffer_append(word, at, 1);
    }
    return *at ? at + 1 : NULL;
}

static const char *take_word(const char *at, struct buffer *word, bool *needs_shell)
{
    *needs_shell |= *at == '#' || *at == '~';
    while (at && *at && !strchr(BLANKS, *at)) {
        char first = *at++;
        if (first == '\'') {
            at = take_single_quoted(at, word);
        } else if (first == '"') {
            at = take_double_quoted(at, word, needs_shell);
        } else if (first == '\\' && *at) {
            buffer_append(word, at, *at != '\n');
            at++;
        } else {
            *needs_shell |= strchr("|&;<>()$`*?[{", first) != NULL;
            buffer_append(word, &first, 1);
        }
    }
    return at;
}

/* A line's end among the blanks starts another command, unless a backslash joins the lines. */
static const char *skip_blanks(const char *at, bool *has_line_end)
{
    for (; *at && (strchr(BLANKS, *at) || text_starts(at, "\\\n")); at += 1 + (*at == '\\'))
        *has_line_end |= *at == '\n';
    return at;
}

bool shell_words_split(struct arena *arena, const char *text, struct shell_words *split)
{
    const char *at = skip_blanks(text, &(bool){false});
    size_t name = strspn(at, NAME_CHARACTERS);
    *split = (struct shell_words){.needs_shell = name > 0 && at[name] == '='};
    while (at && *at) {
        struct buffer word = {0};
        bool has_line_end = false;
        at = take_word(at, &word, &split->needs_shell);
        strlist_add(arena, &split->words, buffer_finish(&word, arena));
        at = at ? skip_blanks(at, &has_line_end) : NULL;
        split->needs_shell |= has_line_end && *at;
    }
    return at != NULL;
}

const char *shell_words_join(struct arena *arena, const struct strlist *words)
{
    struct strlist quoted = {0};
    for (int i = 0; i < words->count; i++)
        strlist_add(arena, &quoted, text_shell_quote(arena, words->items[i]));
    return strlist_join(arena, &quoted, " ");
}

/* NULL if it is no secret. */
static const char *mask_for(struct arena *arena, const char *word)
{
    const char *masked = strchr(word, '=') ? env_entry_redacted(arena, word) : word;
    if (has_url_credentials(masked))
        return "***";
    return masked == word ? NULL : masked;
}

/* `run` has no blanks, and may have several words. Returns whether one was a secret. */
static bool add_run(struct buffer *out, struct arena *arena, const char *run)
{
    /* A password in a URL may hold operators. */
    const char *ends = has_url_credentials(run) ? "" : OPERATORS;
    for (size_t length; *run; run += length) {
        length = strchr(ends, *run) ? 1 : strcspn(run, ends);
        const char *word = arena_strndup(arena, run, length), *mask = mask_for(arena, word);
        buffer_add(out, mask ? mask : word);
        if (mask)
            return true;
    }
    return false;
}

const char *shell_redact_secrets(struct arena *arena, const char *text)
{
    struct buffer out = {0};
    for (size_t length; *text; text += length) {
        length = strchr(BLANKS, *text) ? 1 : strcspn(text, BLANKS);
        if (add_run(&out, arena, arena_strndup(arena, text, length)))
            length = strcspn(text, "\n");
    }
    return buffer_finish(&out, arena);
}
