#include "job/secrets.h"

#include "base/say.h"
#include "base/text.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

enum {
    LONGEST_SECRET = 4096,
    SHORTEST_SAFE_TOKEN = 16,
};

static const struct option_def definitions[] = {
    {"token-file", .kind = OPTION_PATH, .value = "FILE",
     .help = "A file with a secret that all nodes share, without which nobody can join or listen "
             "in. Otherwise LONGBOAT_TOKEN."},
    {0},
};

const struct option_group token_options = {NULL, definitions, TIER_LONGBOAT};

/* It may be a pipe, as from a shell's <(command). */
static bool read_file(const struct option_value *path, char *text, struct error *error)
{
    FILE *file = fopen(path->text, "re");
    size_t length = file ? fread(text, 1, LONGEST_SECRET + 1, file) : 0;
    int reason = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (reason)
        return refuse(error, "%s: cannot read %s: %s", path->source, path->text, strerror(reason));
    if (length > LONGEST_SECRET)
        return refuse(error, "%s: %s is too long; a secret has up to %d bytes", path->source,
                      path->text, LONGEST_SECRET);
    /* All after a NUL would be lost, and with it most of the secret. */
    if (strlen(text) < length)
        return refuse(error, "%s: %s is not text; `openssl rand -hex 32` makes a secret that is",
                      path->source, path->text);
    return true;
}

bool secret_read(const struct options *options, const char *file_option, const struct env *env,
                 const char *variable, const char **secret, struct error *error)
{
    const struct option_value *path = option(options, file_option);
    char *text = path->text ? arena_alloc(options->arena, LONGEST_SECRET + 2, 1)
                            : arena_strdup(options->arena, env_get_or(env, variable, ""));
    if (path->text && !read_file(path, text, error))
        return false;
    text = text_trim(text + (text_starts(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0));
    *secret = *text ? text : NULL;
    return *secret || !path->text || refuse(error, "%s: %s is empty", path->source, path->text);
}

bool secret_read_token(const struct options *options, const struct env *env, const char **token,
                       struct error *error)
{
    if (!secret_read(options, "token-file", env, "LONGBOAT_TOKEN", token, error))
        return false;
    if (*token && strlen(*token) < SHORTEST_SAFE_TOKEN)
        say(SAY_WARNING,
            "the token is short enough to guess; `openssl rand -hex 32` makes a safe one");
    return true;
}

void secret_warn_of_no_token(void)
{
    say(SAY_WARNING, "no token is set, so anyone who can reach the coordinator can join or stop "
                     "this job; give all nodes the same LONGBOAT_TOKEN or --token-file");
}
