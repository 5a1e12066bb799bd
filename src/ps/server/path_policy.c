#include "ps/server/path_policy.h"

#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Like realpath(), for a path whose end may not exist yet. */
static const char *resolve_links(struct arena *arena, const char *path)
{
    char real[PATH_MAX];
    char *head = arena_strdup(arena, path_absolute(arena, path));
    const char *tail = "";
    while (!realpath(*head ? head : "/", real)) {
        char *slash = strrchr(head, '/');
        int reason = errno;
        /* Anything but a link has just been made, as by another server. */
        struct stat status;
        bool is_dangling = reason == ENOENT && lstat(head, &status) == 0 && S_ISLNK(status.st_mode);
        errno = reason;
        if (reason != ENOENT || !slash || is_dangling || text_equal(slash, "/.."))
            return NULL;
        tail = arena_printf(arena, "%s%s", slash, tail);
        *slash = '\0';
    }
    return path_absolute(arena, arena_printf(arena, "%s%s", real, tail));
}

/* A relative path starts at `base`, or with NULL at the working directory. NULL on failure. */
static const char *resolve_local(struct arena *arena, const char *base, const char *path,
                                 struct error *error)
{
    if (text_starts(path, "hdfs:") || text_starts(path, "afs:") || strstr(path, "://")) {
        error_set(error, ERROR_INVALID,
                  "%s is no local directory; mount it, or copy checkpoints there afterwards", path);
        return NULL;
    }
    if (base && *path != '/')
        path = arena_printf(arena, "%s/%s", base, path);
    const char *resolved = resolve_links(arena, path);
    if (!resolved)
        error_set(error, ERROR_INVALID, "cannot use the directory %s: %s", path, strerror(errno));
    return resolved;
}

bool path_policy_init(struct path_policy *paths, struct arena *arena,
                      const struct ps_settings *settings, struct error *error)
{
    *paths = (struct path_policy){.root = resolve_local(arena, NULL, settings->root, error)};
    if (!paths->root || !settings->checkpoints.dir)
        return paths->root != NULL;
    paths->checkpoints = resolve_local(arena, paths->root, settings->checkpoints.dir, error);
    return paths->checkpoints != NULL;
}

static bool is_within(const char *path, const char *dir)
{
    return dir &&
           (text_equal(dir, "/") || (text_starts(path, dir) && strchr("/", path[strlen(dir)])));
}

const char *path_policy_resolve(const struct path_policy *paths, struct arena *arena,
                                const char *path, struct error *error)
{
    if (!path && !paths->checkpoints)
        error_set(error, ERROR_INVALID, "give a path, or give the servers a checkpoint_dir");
    if (!path)
        return paths->checkpoints;
    const char *resolved = resolve_local(arena, paths->root, path, error);
    if (!resolved || is_within(resolved, paths->root) || is_within(resolved, paths->checkpoints))
        return resolved;
    error_set(error, ERROR_INVALID,
              "%s is outside the servers' root, %s; to allow it, start them with another \"root\" "
              "in opt_info",
              resolved, paths->root);
    return NULL;
}

const char *path_policy_relative(const struct path_policy *paths, const char *resolved)
{
    if (text_equal(resolved, paths->checkpoints))
        return NULL;
    if (!is_within(resolved, paths->root))
        return resolved;
    resolved += strlen(paths->root);
    return *resolved ? resolved + (*resolved == '/') : ".";
}
