#include "base/file_tree.h"

#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

struct dir {
    const char *path;
    dev_t device;
    ino_t inode;
    const struct dir *parent;
    struct dir *next;
};

struct walk {
    struct arena *arena;
    struct strlist *files;
    struct dir *unread;
    struct error *error;
};

static bool cannot_read(const char *path, struct error *error)
{
    int reason = errno;
    if (reason == ENOENT && lstat(path, &(struct stat){0}) == 0)
        return fail_invalid(error, "cannot read %s: it is a link to nothing", path);
    return fail_invalid(error, "cannot read %s: %s", path, strerror(reason));
}

static bool visit(struct walk *walk, const char *path, const struct dir *parent)
{
    struct stat status;
    if (stat(path, &status) != 0)
        return cannot_read(path, walk->error);
    if (!S_ISDIR(status.st_mode)) {
        strlist_add(walk->arena, walk->files, path);
        return true;
    }
    for (const struct dir *above = parent; above; above = above->parent)
        if (above->device == status.st_dev && above->inode == status.st_ino)
            return fail_invalid(walk->error,
                                "%s leads back to %s; remove the link that makes this loop", path,
                                above->path);
    struct dir *dir = arena_alloc(walk->arena, 1, sizeof *dir);
    *dir = (struct dir){path, status.st_dev, status.st_ino, parent, walk->unread};
    walk->unread = dir;
    return true;
}

static bool read_dir(struct walk *walk, const struct dir *dir)
{
    struct strlist names;
    if (!dir_read(&names, walk->arena, dir->path))
        return cannot_read(dir->path, walk->error);
    const char *slash = text_ends(dir->path, "/") ? "" : "/";
    for (int i = 0; i < names.count; i++) {
        const char *path = arena_printf(walk->arena, "%s%s%s", dir->path, slash, names.items[i]);
        if (names.items[i][0] != '.' && !visit(walk, path, dir))
            return false;
    }
    return true;
}

static int by_path(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

bool file_tree_list(struct strlist *files, struct arena *arena, const char *path,
                    struct error *error)
{
    *files = (struct strlist){0};
    struct walk walk = {arena, files, .error = error};
    bool ok = visit(&walk, path, NULL);
    while (ok && walk.unread) {
        const struct dir *dir = walk.unread;
        walk.unread = dir->next;
        ok = read_dir(&walk, dir);
    }
    if (files->count)
        qsort((void *)files->items, (size_t)files->count, sizeof *files->items, by_path);
    return ok;
}
