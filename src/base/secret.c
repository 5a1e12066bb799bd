#include "base/secret.h"

#include "base/files.h"
#include "base/option_value.h"
#include "base/random.h"
#include "base/text.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <pwd.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define TOKEN_IN_HOME ".config/longboat/token"
#define ALTERNATIVES "or give all nodes the same " TOKEN_VARIABLE ", or set " NO_TOKEN_VARIABLE "=1"

enum {
    MAX_SECRET_BYTES = 4096
};

static atomic_bool uses_user_token;

const char *secret_trim(struct arena *arena, const char *text)
{
    if (text && text_starts(text, BYTE_ORDER_MARK))
        text += strlen(BYTE_ORDER_MARK);
    return text_is_blank(text) ? NULL : text_trim(arena_strdup(arena, text));
}

/* It may be a pipe, as from a shell's <(command). */
bool secret_read_file(struct arena *arena, const char *source, const char *path,
                      const char **secret, struct error *error)
{
    char *text = arena_alloc(arena, MAX_SECRET_BYTES + 2, 1);
    FILE *file = fopen(path, "re");
    size_t length = file ? fread(text, 1, MAX_SECRET_BYTES + 1, file) : 0;
    int reason = !file || ferror(file) ? errno : 0;
    if (file)
        fclose(file);
    if (reason)
        return fail_invalid(error, "%s: cannot read %s: %s", source, path, strerror(reason));
    if (length > MAX_SECRET_BYTES)
        return fail_invalid(error, "%s: %s is too long; a secret has up to %d bytes", source, path,
                            MAX_SECRET_BYTES);
    /* All after a NUL would be lost, and with it most of the secret. */
    if (strlen(text) < length)
        return fail_invalid(error,
                            "%s: %s is not text; `openssl rand -hex 32` makes a secret that is",
                            source, path);
    *secret = secret_trim(arena, text);
    if (!*secret)
        return fail_invalid(error, "%s: %s is empty", source, path);
    return true;
}

bool token_read_opt_out(const struct env *env, bool *is_disabled, struct error *error)
{
    struct option_value value = {.def = &(struct option_def){.kind = OPTION_BOOLEAN}};
    bool ok = option_value_set(env->arena, &value, NO_TOKEN_VARIABLE,
                               env_get_or(env, NO_TOKEN_VARIABLE, "0"), error);
    *is_disabled = value.number != 0;
    return ok;
}

static const char *absolute_variable(const char *name)
{
    const char *value = getenv(name);
    return value && *value == '/' ? value : NULL;
}

/* NULL for a user with no home. */
static const char *user_token_path(struct arena *arena)
{
    const char *config = absolute_variable("XDG_CONFIG_HOME");
    if (config)
        return arena_printf(arena, "%s/longboat/token", config);
    const char *home = absolute_variable("HOME");
    struct passwd user;
    struct passwd *found = NULL;
    char strings[BUFSIZ];
    if (!home && getpwuid_r(geteuid(), &user, strings, sizeof strings, &found) == 0 && found)
        home = found->pw_dir;
    return home ? arena_printf(arena, "%s/" TOKEN_IN_HOME, home) : NULL;
}

/* Several nodes may race to make it. link() replaces nothing and is atomic on NFS too, so one wins.
 */
static bool make_user_token(struct arena *arena, const char *path)
{
    char *temporary = arena_printf(arena, "%s.XXXXXX", path);
    const char *text = arena_printf(arena, "%s\n", random_token(arena));
    if (!dir_make(dirname(arena_strdup(arena, path)), 0700))
        return false;
    int fd = mkostemp(temporary, O_CLOEXEC);
    if (fd < 0)
        return false;
    bool is_made = false;
    if (write_all(fd, text, strlen(text)) == strlen(text) && fsync(fd) == 0)
        is_made = link(temporary, path) == 0 || errno == EEXIST;
    int reason = errno;
    close(fd);
    unlink(temporary);
    errno = reason;
    return is_made;
}

bool user_token_read(struct arena *arena, const char **token, struct error *error)
{
    const char *path = user_token_path(arena);
    struct stat status;
    if (!path)
        return fail_invalid(
            error, "there is no home for the per-user token; set XDG_CONFIG_HOME, " ALTERNATIVES);
    if (stat(path, &status) != 0 && (!make_user_token(arena, path) || stat(path, &status) != 0))
        return fail_invalid(
            error, "cannot make the per-user token %s: %s; set XDG_CONFIG_HOME, " ALTERNATIVES,
            path, strerror(errno));
    if (S_ISREG(status.st_mode) && status.st_mode & (S_IRWXG | S_IRWXO))
        return fail_invalid(
            error,
            "other users can open the per-user token; run `chmod 600 %s`, or remove it to "
            "get a new one",
            text_shell_quote(arena, path));
    uses_user_token = true;
    return secret_read_file(arena, "the per-user token", path, token, error);
}

void user_token_recognise(const char *token)
{
    struct arena arena = {0};
    const char *path = user_token_path(&arena);
    if (path && text_equal(secret_trim(&arena, file_read(&arena, path, MAX_SECRET_BYTES)), token))
        uses_user_token = true;
    arena_free(&arena);
}

const char *user_token_copy_command(struct arena *arena, const char *peer, bool is_server)
{
    const char *own = uses_user_token ? user_token_path(arena) : NULL;
    if (!own)
        return NULL;
    /* A relative path is in the other home, wherever that is. */
    const char *theirs = arena_printf(arena, strchr(peer, ':') ? "[%s]:%s" : "%s:%s", peer,
                                      text_ends(own, "/" TOKEN_IN_HOME) ? TOKEN_IN_HOME : own);
    return arena_printf(arena, "scp -p %s %s", text_shell_quote(arena, is_server ? own : theirs),
                        text_shell_quote(arena, is_server ? theirs : own));
}
