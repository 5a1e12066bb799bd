#include "submit/redact.h"

#include "base/buffer.h"
#include "base/env.h"

#include <string.h>

#define BLANKS " \t\r\n"
#define OPERATORS ";&|()`"

/* Or NULL if it is no secret. */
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

const char *commands_redacted(struct arena *arena, const char *text)
{
    struct buffer out = {0};
    for (size_t length; *text; text += length) {
        length = strchr(BLANKS, *text) ? 1 : strcspn(text, BLANKS);
        if (add_run(&out, arena, arena_strndup(arena, text, length)))
            length = strcspn(text, "\n");
    }
    return buffer_finish(&out, arena);
}
