#include "job/secrets.h"

#include "base/log.h"
#include "base/secret.h"

#include <string.h>

enum {
    MIN_SAFE_TOKEN_LENGTH = 16
};

static const struct option_def definitions[] = {
    {"token-file", .kind = OPTION_PATH, .value = "FILE",
     .help = "A file with a secret that all nodes share, which authenticates them and "
             "encrypts their traffic. Otherwise LONGBOAT_TOKEN, or the per-user one in "
             "~/.config/longboat/token."},
    {"no-token", .kind = OPTION_SWITCH,
     .help = "Use no token, so anyone who can connect is admitted. Otherwise LONGBOAT_NO_TOKEN=1."},
    {0},
};

const struct option_group token_options = {.options = definitions, .tier = TIER_LONGBOAT};

bool secret_read(const struct options *options, const char *file_option, const struct env *env,
                 const char *variable, const char **secret, struct error *error)
{
    const struct option_value *path = option(options, file_option);
    *secret = secret_trim(options->arena, env_get(env, variable));
    if (!path->text)
        return true;
    return secret_read_file(options->arena, path->source, path->text, secret, error);
}

bool secret_read_given_token(const struct options *options, const struct env *env,
                             const char **token, bool *no_token, struct error *error)
{
    const struct option_value *file = option(options, "token-file");
    const struct option_value *flag = option(options, "no-token");
    if (!secret_read(options, "token-file", env, TOKEN_VARIABLE, token, error) ||
        !token_read_opt_out(env, no_token, error))
        return false;
    /* A submitted job always has a token of its own. */
    if (*token && flag->number && option_is_for_this_job(flag) &&
        !env_get(env, "LONGBOAT_SUBMISSION"))
        return fail_invalid(error, "%s and %s contradict each other; give one", flag->source,
                            file->text ? file->source : TOKEN_VARIABLE);
    *no_token = !*token && (*no_token || flag->number);
    if (*token && strlen(*token) < MIN_SAFE_TOKEN_LENGTH)
        log_warning("the token is short enough to guess; `openssl rand -hex 32` makes a safe one");
    return true;
}

bool secret_read_token(const struct options *options, const struct env *env, const char **token,
                       struct error *error)
{
    bool no_token;
    if (!secret_read_given_token(options, env, token, &no_token, error))
        return false;
    if (*token || no_token)
        return true;
    return user_token_read(options->arena, token, error);
}

void secret_warn_of_no_token(void)
{
    log_warning("the job has no token, as asked, so anyone who can reach the coordinator can "
                "join or stop it");
}
