#include "base/file_tree.h"

#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static void stat_entry(const struct dir_walk *walk, struct walk_entry *entry)
{
    if ((walk->follows_links ? stat : lstat)(entry->path, &entry->status) < 0) {
        entry->stat_error = errno;
        return;
    }
    for (const struct walk_entry *above = entry->parent; above; above = above->parent)
        if (above->status.st_dev == entry->status.st_dev &&
            above->status.st_ino == entry->status.st_ino)
            entry->loops_to = above;
}

/* NOLINTNEXTLINE(misc-no-recursion): the length of a path bounds the depth */
static bool walk_from(const struct dir_walk *walk, struct walk_entry *entry, struct error *error)
{
    stat_entry(walk, entry);
    enum walk_action action = walk->visit(walk->context, entry, error);
    if (action != WALK_CONTINUE || !S_ISDIR(entry->status.st_mode) || entry->loops_to)
        return action != WALK_STOP;

    struct strlist names;
    if (!dir_read(&names, walk->arena, entry->path))
        return fail_invalid(error, "cannot read %s: %s", entry->path, strerror(errno));
    const char *slash = text_ends(entry->path, "/") ? "" : "/";
    size_t root_length = entry->parent ? (size_t)(entry->relative - entry->path)
                                       : strlen(entry->path) + strlen(slash);
    for (int i = 0; i < names.count; i++) {
        const char *path = arena_printf(walk->arena, "%s%s%s", entry->path, slash, names.items[i]);
        struct walk_entry child = {.path = path,
                                   .relative = path + root_length,
                                   .name = names.items[i],
                                   .depth = entry->depth + 1,
                                   .parent = entry};
        if (!walk_from(walk, &child, error))
            return false;
    }
    return true;
}

bool dir_walk(const struct dir_walk *walk, const char *root, struct error *error)
{
    return walk_from(walk, &(struct walk_entry){.path = root, .relative = "", .name = ""}, error);
}

struct file_listing {
    struct arena *arena;
    struct strlist *files;
};

static enum walk_action list_entry(void *context, const struct walk_entry *entry,
                                   struct error *error)
{
    const struct file_listing *listing = context;
    if (*entry->name == '.')
        return WALK_SKIP;
    if (entry->stat_error) {
        bool is_broken = entry->stat_error == ENOENT && lstat(entry->path, &(struct stat){0}) == 0;
        error_set(error, ERROR_INVALID, "cannot read %s: %s", entry->path,
                  is_broken ? "it is a link to nothing" : strerror(entry->stat_error));
        return WALK_STOP;
    }
    if (entry->loops_to) {
        error_set(error, ERROR_INVALID, "%s leads back to %s; remove the link that makes this loop",
                  entry->path, entry->loops_to->path);
        return WALK_STOP;
    }
    if (!S_ISDIR(entry->status.st_mode))
        strlist_add(listing->arena, listing->files, entry->path);
    return WALK_CONTINUE;
}

static int compare_paths(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

bool file_tree_list(struct strlist *files, struct arena *arena, const char *path,
                    struct error *error)
{
    *files = (struct strlist){0};
    struct dir_walk walk = {.arena = arena,
                            .follows_links = true,
                            .visit = list_entry,
                            .context = &(struct file_listing){arena, files}};
    bool ok = dir_walk(&walk, path, error);
    if (files->count)
        qsort((void *)files->items, (size_t)files->count, sizeof *files->items, compare_paths);
    return ok;
}
