/* Tokens and passwords. They come from a file or a variable, so that no command line shows them. */
#pragma once

#include "base/options.h"

/* --token-file and --no-token */
extern const struct option_group token_options;

/* From the file that an option names, or else from `variable`. Leaves NULL if there is neither. */
bool secret_read(const struct options *options, const char *file_option, const struct env *env,
                 const char *variable, const char **secret, struct error *error);

/* From --token-file or LONGBOAT_TOKEN, or else NULL. `no_token` is for --no-token. */
bool secret_read_given_token(const struct options *options, const struct env *env,
                             const char **token, bool *no_token, struct error *error);
/* That, or else the per-user one. Leaves NULL only if the user has asked for none. */
bool secret_read_token(const struct options *options, const struct env *env, const char **token,
                       struct error *error);
void secret_warn_of_no_token(void);
