/* Secrets in files, and the per-user token for processes that were given none. */
#pragma once

#include "base/env.h"
#include "base/error.h"

#define TOKEN_VARIABLE "LONGBOAT_TOKEN"
#define NO_TOKEN_VARIABLE "LONGBOAT_NO_TOKEN"

/* Without the blanks around it. NULL if nothing is left. */
const char *secret_trim(struct arena *arena, const char *text);

/* `source` is what has named the file, for messages. */
bool secret_read_file(struct arena *arena, const char *source, const char *path,
                      const char **secret, struct error *error);

/* Whether LONGBOAT_NO_TOKEN asks for none. */
bool token_read_opt_out(const struct env *env, bool *is_disabled, struct error *error);

/* Makes it on first use. */
bool user_token_read(struct arena *arena, const char **token, struct error *error);
/* Call it for a token that a launcher has passed on, so that messages can tell where it is from. */
void user_token_recognise(const char *token);

/* If this process uses the per-user token, the command that gives the client the server's; or NULL.
 * `peer` is the other side's host. */
const char *user_token_copy_command(struct arena *arena, const char *peer, bool is_server);
