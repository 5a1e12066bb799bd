#include "job/torchrun/store_host.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_FILE_BYTES = 1 << 20
};

/* In the order of their numbers. A PyTorch that has the first few of them can be served. */
#define KNOWN_OPERATIONS                                                                  \
    "VALIDATE,SET,COMPARE_SET,GET,ADD,CHECK,WAIT,GETNUMKEYS,DELETE_KEY,APPEND,MULTI_GET," \
    "MULTI_SET,CANCEL_WAIT,PING,QUEUE_PUSH,QUEUE_POP,QUEUE_LEN,LIST_KEYS,BARRIER,"

static const char *parent_of(struct arena *arena, const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? arena_strndup(arena, path, (size_t)(slash - path)) : ".";
}

static const char *torch_in(struct arena *arena, const char *dir)
{
    const char *torch = arena_printf(arena, "%s/torch", dir);
    return access(arena_printf(arena, "%s/version.py", torch), R_OK) == 0 ? torch : NULL;
}

/* In a directory of packages, or in one that its .pth files add. */
static const char *torch_in_site(struct arena *arena, const char *site)
{
    const char *torch = torch_in(arena, site);
    struct strlist names = torch ? (struct strlist){0} : dir_list(arena, site);
    for (int i = 0; !torch && i < names.count; i++) {
        if (!text_ends(names.items[i], ".pth"))
            continue;
        const char *path = arena_printf(arena, "%s/%s", site, names.items[i]);
        struct strlist lines = strlist_split(arena, file_read(arena, path, MAX_FILE_BYTES), '\n');
        for (int line = 0; !torch && line < lines.count; line++)
            if (*lines.items[line] == '/')
                torch = torch_in(arena, lines.items[line]);
    }
    return torch;
}

/* `version` is the name of the interpreter's directory under lib, such as "python3.11". */
static const char *torch_under(struct arena *arena, const char *prefix, const char *version)
{
    static const char *const sites[][2] = {
        {"lib", "site"}, {"lib64", "site"}, {"local/lib", "dist"}, {"local/lib", "site"}};
    const char *torch = NULL;
    for (size_t i = 0; !torch && i < COUNT_OF(sites); i++)
        torch = torch_in_site(arena, arena_printf(arena, "%s/%s/%s/%s-packages", prefix,
                                                  sites[i][0], version, sites[i][1]));
    return torch;
}

static const char *find_torch(struct arena *arena, const struct env *env, const char *python)
{
    struct strlist paths = strlist_split(arena, env_get(env, "PYTHONPATH"), ':');
    const char *torch = NULL;
    for (int i = 0; !torch && i < paths.count; i++)
        torch = torch_in(arena, paths.items[i]);
    char real[PATH_MAX];
    if (torch || !python || !realpath(python, real))
        return torch;

    /* A virtual environment's packages come first, then the user's, then the installation's. */
    const char *version = strrchr(real, '/') + 1;
    const char *prefix = parent_of(arena, parent_of(arena, python));
    const char *settings =
        file_read(arena, arena_printf(arena, "%s/pyvenv.cfg", prefix), MAX_FILE_BYTES);
    if (settings)
        torch = torch_under(arena, prefix, version);
    if (torch || (settings && !strstr(settings, "include-system-site-packages = true")))
        return torch;
    torch =
        torch_under(arena, arena_printf(arena, "%s/.local", env_get_or(env, "HOME", "")), version);
    return torch ? torch : torch_under(arena, parent_of(arena, parent_of(arena, real)), version);
}

/* The members of the header's enum, each followed by a comma; or NULL. */
static const char *declared_operations(struct arena *arena, const char *torch)
{
    static const char *const headers[] = {"TCPStoreBackend.hpp", "store/TCPStoreBackend.hpp"};
    const char *c10d = arena_printf(arena, "%s/include/torch/csrc/distributed/c10d", torch);
    char *text = NULL;
    for (size_t i = 0; !text && i < COUNT_OF(headers); i++)
        text = file_read(arena, arena_printf(arena, "%s/%s", c10d, headers[i]), MAX_FILE_BYTES);
    char *start = text ? strstr(text, "enum class QueryType") : NULL;
    start = start ? strchr(start, '{') : NULL;
    if (!start)
        return NULL;
    char *end = start;
    for (const char *at = start + 1; *at && *at != '}'; at++) {
        if (text_starts(at, "//"))
            at += strcspn(at, "\n") - 1;
        else if (!strchr(" \t\r\n", *at))
            *end++ = *at;
    }
    *end = '\0';
    return text_ends(start, ",") ? start : arena_printf(arena, "%s,", start);
}

/* Whether it is older than 2.`minor`. */
static bool is_older(struct arena *arena, const char *torch, int minor)
{
    const char *text =
        file_read(arena, arena_printf(arena, "%s/version.py", torch), MAX_FILE_BYTES);
    const char *line = text ? strstr(text, "__version__ = ") : NULL;
    if (!line)
        return false;
    char *end;
    long major = strtol(line + strcspn(line, "0123456789"), &end, 10);
    return major < 2 || (major == 2 && *end == '.' && strtol(end + 1, NULL, 10) < minor);
}

bool torchrun_has_torch_1(const struct job_spec *spec, const char *python)
{
    const char *torch = find_torch(spec->arena, &spec->inherited, python);
    return torch && is_older(spec->arena, torch, 0);
}

static bool uses_tls(const struct env *env)
{
    for (int i = 0; i < env->entries.count; i++) {
        const char *entry = env->entries.items[i];
        if (text_starts(entry, "TORCH_TCPSTORE_TLS_") && *env_entry_value(entry) &&
            !text_equal(entry, "TORCH_TCPSTORE_TLS_REQUIRE=0"))
            return true;
    }
    return false;
}

bool torchrun_launcher_hosts_store(const struct job_spec *spec, const char *python)
{
    if (text_equal(env_get(&spec->inherited, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"), "1") ||
        uses_tls(&spec->inherited))
        return false;
    struct arena arena = {0};
    const char *torch = find_torch(&arena, &spec->inherited, python);
    const char *operations = torch ? declared_operations(&arena, torch) : NULL;
    /* The protocol has begun with VALIDATE since 2.2. */
    bool differs = operations ? !text_starts(KNOWN_OPERATIONS, operations)
                              : torch && is_older(&arena, torch, 2);
    if (differs)
        log_info("rank 0 hosts the store, since the PyTorch in %s has another protocol", torch);
    arena_free(&arena);
    return !differs;
}
