#include "job/deepspeed/exports.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#define DEFAULT_ENV_FILE ".deepspeed_env"
#define NO_BREAK_SPACE "\xc2\xa0"
/* Between double quotes. */
#define SPECIAL_CHARACTERS "$`\"\\"

enum {
    MAX_ENV_FILE_BYTES = 1 << 20
};

size_t shell_name_length(const char *text)
{
    size_t length = 0;
    while (isalnum((unsigned char)text[length]) || text[length] == '_')
        length++;
    return isdigit((unsigned char)*text) ? 0 : length;
}

bool is_shell_name(const char *name)
{
    return *name && !name[shell_name_length(name)];
}

/* Of "$NAME" or "${NAME}" at `text`, or 0. */
static size_t reference_length(const char *text)
{
    if (*text != '$')
        return 0;
    bool has_braces = text[1] == '{';
    size_t name = shell_name_length(text + 1 + has_braces);
    if (name == 0 || (has_braces && text[2 + name] != '}'))
        return 0;
    return name + (has_braces ? 3 : 1);
}

static bool cut_quotes(char **value, char quote)
{
    size_t length = strlen(*value);
    if (length < 2 || **value != quote || (*value)[length - 1] != quote)
        return false;
    (*value)[length - 1] = '\0';
    ++*value;
    return true;
}

/* DeepSpeed puts a value between double quotes, for a host's shell. */
static bool add_variable(struct deepspeed_exports *exports, const char *name, char *value,
                         struct error *error)
{
    struct arena *arena = exports->literal.arena;
    struct buffer text = {0}, word = {0};
    bool is_literal = cut_quotes(&value, '\''), has_reference = false, has_code = false;
    if (!is_literal)
        cut_quotes(&value, '"');
    for (const char *at = value; *at; at++) {
        size_t reference = is_literal ? 0 : reference_length(at);
        if (reference) {
            has_reference = true;
            buffer_append(&word, at, reference);
            at += reference - 1;
            continue;
        }
        has_code |= !is_literal && (*at == '`' || text_starts(at, "$(") || text_starts(at, "${"));
        at += !is_literal && *at == '\\' && at[1] && strchr(SPECIAL_CHARACTERS, at[1]);
        buffer_append(&text, at, 1);
        buffer_printf(&word, "%s%c", strchr(SPECIAL_CHARACTERS, *at) ? "\\" : "", *at);
    }
    const char *literal = buffer_finish(&text, arena);
    const char *quoted = arena_printf(arena, "\"%s\"", buffer_finish(&word, arena));
    if (has_code)
        return fail_invalid(error,
                            "the value of %s has shell code other than $NAME or ${NAME}; put it in "
                            "single quotes if it is text, and else set it in --venv_script",
                            name);
    if (has_reference && !is_shell_name(name))
        return fail_invalid(error, "a shell cannot set %s, so its value cannot have $NAME", name);
    env_unset(has_reference ? &exports->literal : &exports->expanded, name);
    env_set(has_reference ? &exports->expanded : &exports->literal, name,
            has_reference ? quoted : literal);
    return true;
}

static bool read_line(struct deepspeed_exports *exports, char *line, struct error *error)
{
    line += text_starts(line, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    for (char *at = line; (at = strstr(at, NO_BREAK_SPACE)) && at < line + strcspn(line, "=");)
        memset(at, ' ', strlen(NO_BREAK_SPACE));
    line = text_trim(line);
    if (!*line || *line == '#')
        return true;
    if (text_starts(line, "export") && isblank((unsigned char)line[strlen("export")]))
        line += strlen("export");
    const char *name = text_trim(strsep(&line, "="));
    if (!line || !*name || strpbrk(name, " \t\"'$`"))
        return fail_invalid(error, "expected NAME=VALUE");
    return add_variable(exports, name, text_trim(line), error);
}

bool deepspeed_parse_env_file(const char *path, const char *text, size_t length,
                              struct deepspeed_exports *exports, struct error *error)
{
    struct arena *arena = exports->literal.arena;
    char *rest = arena_strndup(arena, text, length);
    if (memchr(text, '\0', length) || !text_equal(text_as_utf8(arena, rest), rest))
        return fail_invalid(error, "%s is not UTF-8 text; save it as that", path);
    for (int number = 1; *rest; number++) {
        char *line = rest, *end = rest + strcspn(rest, "\r\n");
        rest = end + (text_starts(end, "\r\n") ? 2 : *end != '\0');
        *end = '\0';
        if (!read_line(exports, line, error))
            return fail_invalid(error, "%s:%d: %s", path, number,
                                arena_strdup(arena, error->message));
    }
    return true;
}

struct strlist deepspeed_env_files(struct arena *arena, const struct env *env)
{
    const char *name = env_get_or(env, "DS_ENV_FILE", DEFAULT_ENV_FILE);
    const char *dirs[] = {env_get_or(env, "HOME", "."), "."};
    struct strlist paths = {0};
    for (size_t i = 0; i < COUNT_OF(dirs); i++) {
        const char *path =
            path_absolute(arena, *name == '/' ? name : arena_printf(arena, "%s/%s", dirs[i], name));
        struct stat status;
        if (stat(path, &status) == 0 && S_ISREG(status.st_mode) && strlist_find(&paths, path) < 0)
            strlist_add(arena, &paths, path);
    }
    return paths;
}

static bool read_file(struct arena *arena, const char *path, struct deepspeed_exports *exports,
                      struct error *error)
{
    struct stat status;
    const char *text = file_read(arena, path, MAX_ENV_FILE_BYTES);
    if (!text || stat(path, &status) < 0)
        return fail_invalid(error, "cannot read %s: %s", path, strerror(errno));
    /* If the file is longer than its text, that ends at a zero byte, which the parser must see. */
    size_t length = strlen(text);
    return deepspeed_parse_env_file(path, text, length + (length < (size_t)status.st_size), exports,
                                    error);
}

static bool is_exported(const struct env *env, const char *entry)
{
    /* clang-format off */
    static const char *const prefixes[] = {
        "NCCL", "PYTHON", "MLFLOW", "MV2", "UCX", "DS_CPU_RESPECT_CGROUP_MEMORY", NULL};
    /* clang-format on */
    /* In Azure's AISC jobs each node has its own. */
    static const char *const per_node[] = {"NCCL_IB_HCA=", "UCX_NET_DEVICES=", NULL};
    return text_starts_any(entry, prefixes) && strchr(entry, '=') &&
           !(env_get(env, "AISC_JOB_NAME") && text_starts_any(entry, per_node));
}

bool deepspeed_read_exports(struct arena *arena, const struct env *env,
                            struct deepspeed_exports *exports, struct error *error)
{
    *exports = (struct deepspeed_exports){.literal.arena = arena, .expanded.arena = arena};
    for (int i = 0; i < env->entries.count; i++)
        if (is_exported(env, env->entries.items[i]))
            strlist_add(arena, &exports->literal.entries, env->entries.items[i]);
    const char *search_path = env_get_or(env, "PYTHONPATH", NULL);
    env_set(&exports->literal, "PYTHONPATH",
            arena_printf(arena, "%s%s%s", path_absolute(arena, "."), search_path ? ":" : "",
                         search_path ? search_path : ""));

    struct strlist paths = deepspeed_env_files(arena, env);
    const char *named = env_get_or(env, "DS_ENV_FILE", DEFAULT_ENV_FILE);
    if (paths.count == 0 && !text_equal(named, DEFAULT_ENV_FILE))
        return fail_invalid(error, "DS_ENV_FILE: there is no file %s%s", named,
                            *named == '/' ? "" : ", here or in the home directory");
    for (int i = 0; i < paths.count; i++)
        if (!read_file(arena, paths.items[i], exports, error))
            return false;
    return true;
}
