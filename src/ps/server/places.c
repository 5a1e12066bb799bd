#include "ps/server/places.h"

#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static bool is_remote(const char *path, struct error *error)
{
    if (!text_starts(path, "hdfs:") && !text_starts(path, "afs:") && !strstr(path, "://"))
        return false;
    error_set(error, ERROR_INVALID,
              "%s is no local directory; mount it, or copy checkpoints there afterwards", path);
    return true;
}

/* Like realpath(), for a path whose end may not exist yet. */
static const char *follow(struct arena *arena, const char *path)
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

static bool find_place(const char **place, struct arena *arena, const char *path,
                       struct error *error)
{
    if (is_remote(path, error))
        return false;
    *place = follow(arena, path);
    return *place || fail_invalid(error, "cannot use the directory %s: %s", path, strerror(errno));
}

static const char *from_root(const struct places *places, struct arena *arena, const char *path)
{
    return *path == '/' ? path : arena_printf(arena, "%s/%s", places->root, path);
}

bool places_find(struct places *places, struct arena *arena, const struct ps_settings *settings,
                 struct error *error)
{
    const char *checkpoints = settings->checkpoints.dir;
    *places = (struct places){0};
    return find_place(&places->root, arena, settings->root, error) &&
           (!checkpoints || (!is_remote(checkpoints, error) &&
                             find_place(&places->checkpoints, arena,
                                        from_root(places, arena, checkpoints), error)));
}

static bool is_within(const char *path, const char *dir)
{
    return dir &&
           (text_equal(dir, "/") || (text_starts(path, dir) && strchr("/", path[strlen(dir)])));
}

const char *places_resolve(const struct places *places, struct arena *arena, const char *path,
                           struct error *error)
{
    const char *place = NULL;
    if (!path && !places->checkpoints)
        error_set(error, ERROR_INVALID, "give a path, or give the servers a checkpoint_dir");
    if (!path)
        return places->checkpoints;
    if (is_remote(path, error) || !find_place(&place, arena, from_root(places, arena, path), error))
        return NULL;
    if (is_within(place, places->root) || is_within(place, places->checkpoints))
        return place;
    error_set(error, ERROR_INVALID,
              "%s is outside the servers' root, %s; to allow it, start them with another \"root\" "
              "in opt_info",
              place, places->root);
    return NULL;
}

const char *places_name(const struct places *places, const char *place)
{
    if (text_equal(place, places->checkpoints))
        return NULL;
    if (!is_within(place, places->root))
        return place;
    place += strlen(places->root);
    return *place ? place + (*place == '/') : ".";
}
