#include "job/secrets.h"

#include "base/log.h"
#include "base/secret.h"

#include <string.h>

enum {
    SHORTEST_SAFE_TOKEN = 16
};

static const struct option_def definitions[] = {
    {"token-file", .kind = OPTION_PATH, .value = "FILE",
     .help = "A file with a secret that all nodes share, without which nobody can join or listen "
             "in. Otherwise LONGBOAT_TOKEN, or the per-user one in ~/.config/longboat/token."},
    {"no-token", .kind = OPTION_SWITCH,
     .help = "Use no token, and so be open to all who can connect. Otherwise LONGBOAT_NO_TOKEN=1."},
    {0},
};

const struct option_group token_options = {NULL, definitions, TIER_LONGBOAT};

bool secret_read(const struct options *options, const char *file_option, const struct env *env,
                 const char *variable, const char **secret, struct error *error)
{
    const struct option_value *path = option(options, file_option);
    *secret = secret_trim(options->arena, env_get(env, variable));
    return !path->text || secret_read_file(options->arena, path->source, path->text, secret, error);
}

bool secret_read_given_token(const struct options *options, const struct env *env,
                             const char **token, bool *is_waived, struct error *error)
{
    const struct option_value *file = option(options, "token-file");
    const struct option_value *waiver = option(options, "no-token");
    if (!secret_read(options, "token-file", env, TOKEN_VARIABLE, token, error) ||
        !token_read_waiver(env, is_waived, error))
        return false;
    /* A submitted job always has a token of its own. */
    if (*token && waiver->number && !env_get(env, "LONGBOAT_SUBMISSION"))
        return fail_invalid(error, "%s and %s contradict each other; give one", waiver->source,
                            file->text ? file->source : TOKEN_VARIABLE);
    *is_waived = !*token && (*is_waived || waiver->number);
    if (*token && strlen(*token) < SHORTEST_SAFE_TOKEN)
        log_warning("the token is short enough to guess; `openssl rand -hex 32` makes a safe one");
    return true;
}

bool secret_read_token(const struct options *options, const struct env *env, const char **token,
                       struct error *error)
{
    bool is_waived;
    return secret_read_given_token(options, env, token, &is_waived, error) &&
           (*token || is_waived || user_token_read(options->arena, token, error));
}

void secret_warn_of_no_token(void)
{
    log_warning("the job has no token, as asked, so anyone who can reach the coordinator can "
                "join or stop it");
}
