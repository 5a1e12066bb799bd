/* The variables that DeepSpeed's launcher gives the hosts that it starts: some of its own, and
 * those in .deepspeed_env. */
#pragma once

#include "base/env.h"
#include "base/error.h"

struct deepspeed_exports {
    struct env literal;
    /* Those that refer to a host's own variables. Each value is a word for its shell, in which
     * nothing but $NAME and ${NAME} is special. */
    struct env expanded;
};

/* Of the variable's name at `text`, or 0. */
size_t shell_name_length(const char *text);
/* Whether a shell can set a variable of that name. */
bool is_shell_name(const char *name);

/* The files that exist, in the order in which they are read. */
struct strlist deepspeed_env_files(struct arena *arena, const struct env *env);

bool deepspeed_read_exports(struct arena *arena, const struct env *env,
                            struct deepspeed_exports *exports, struct error *error);

/* Adds a file's lines. `path` names it in errors, which repeat no value. */
bool deepspeed_parse_env_file(const char *path, const char *text, size_t length,
                              struct deepspeed_exports *exports, struct error *error);
