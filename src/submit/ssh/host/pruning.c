#include "submit/ssh/host/pruning.h"

#include "base/address.h"
#include "base/files.h"
#include "base/text.h"
#include "submit/papers.h"
#include "submit/ssh/layout.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    DAY = 24 * 60 * 60
};

/* The site's directory may be one that other programs use, with names like ours. */
static bool holds(struct arena *arena, const char *dir, const char *name)
{
    return lstat(arena_printf(arena, "%s/%s", dir, name), &(struct stat){0}) == 0;
}

/* NULL if it has none that this release can read. */
static json_t *load_inventory(struct arena *arena, const char *node)
{
    json_t *inventory = json_load_file(arena_printf(arena, "%s/" NODE_INVENTORY, node), 0, NULL);
    if (json_get_int(inventory, "version") == INVENTORY_VERSION)
        return inventory;
    json_decref(inventory);
    return NULL;
}

/* Some NFS mounts hide one host's locks from the others. So only its own host can tell that a node
 * with no ending is dead. */
static bool is_wanted(struct arena *arena, const char *node, const json_t *inventory)
{
    bool is_elsewhere =
        inventory && !text_equal(json_get_text(inventory, "host"), host_name(arena));
    return (is_elsewhere && !holds(arena, node, NODE_ENDING)) ||
           has_changed_within(node, ENDED_JOB_KEPT_FOR) ||
           has_changed_within(arena_printf(arena, "%s/" NODE_CONSOLE, node), ENDED_JOB_KEPT_FOR) ||
           papers_are_locked(arena, node);
}

/* NOLINTNEXTLINE(misc-no-recursion): the length of a path bounds the depth */
static bool is_as_copied(struct arena *arena, const char *work, const char *name,
                         const json_t *copies)
{
    const char *path = arena_printf(arena, "%s/%s", work, name);
    const json_t *copy = json_object_get(copies, name);
    struct stat status;
    if (lstat(path, &status) < 0)
        return false;
    if (!S_ISDIR(status.st_mode))
        return copy && S_ISREG(status.st_mode) &&
               status.st_size == json_integer_value(json_object_get(copy, "size")) &&
               modification_time(&status) == json_integer_value(json_object_get(copy, "modified"));
    if (text_ends(path, "/__pycache__"))
        return true;
    struct strlist names = dir_list(arena, path);
    for (int i = 0; i < names.count; i++)
        if (!is_as_copied(arena, work, arena_printf(arena, "%s/%s", name, names.items[i]), copies))
            return false;
    return names.count > 0; /* no empty directory is copied, and this one may be unreadable */
}

/* A directory that the job has written in stays whole, since a checkpoint that was sent and then
 * updated needs its unchanged files too. */
static void prune_work(struct arena *arena, const char *work, const json_t *copies)
{
    struct strlist names = dir_list(arena, work);
    for (int i = 0; i < names.count; i++)
        if (is_as_copied(arena, work, names.items[i], copies))
            dir_remove(arena_printf(arena, "%s/%s", work, names.items[i]));
    rmdir(work);
}

/* By the id alone, since hosts may mount the site's directory in different places. */
static bool is_worked_in(struct arena *arena, const char *id, const struct strlist *directories)
{
    const char *component = arena_printf(arena, "/%s/", id);
    for (int i = 0; i < directories->count; i++)
        if (strstr(directories->items[i], component))
            return true;
    return false;
}

static void note_release(struct arena *arena, const char *node, struct strlist *releases)
{
    char target[PATH_MAX] = "";
    if (readlink(arena_printf(arena, "%s/" NODE_RELEASE, node), target, sizeof target - 1) < 0)
        return;
    const char *slash = strrchr(target, '/');
    if (slash && strlist_find(releases, slash + 1) < 0)
        strlist_add(arena, releases, arena_strdup(arena, slash + 1));
}

/* It stays while another node of its job, or a later job, works in its working directory. */
static void prune_node(const char *root, const char *name, const struct strlist *directories)
{
    struct arena arena = {0};
    const char *node = arena_printf(&arena, "%s/" NODES_DIR "/%s", root, name);
    const char *id = arena_strndup(&arena, name, strcspn(name, "."));
    if (!is_worked_in(&arena, id, directories)) {
        json_t *inventory = load_inventory(&arena, node);
        if (inventory)
            prune_work(&arena, arena_printf(&arena, "%s/%s", root, id),
                       json_object_get(inventory, "copies"));
        json_decref(inventory);
        dir_remove(node);
    }
    arena_free(&arena);
}

/* `releases` gets those of the nodes that are wanted. False if there is no telling which. */
static bool prune_nodes(struct arena *arena, const char *root, struct strlist *releases)
{
    const char *dir = arena_printf(arena, "%s/" NODES_DIR, root);
    struct strlist names, directories = {0}, expired = {0};
    if (!dir_read(&names, arena, dir))
        return false;
    for (int i = 0; i < names.count; i++) {
        const char *node = arena_printf(arena, "%s/%s", dir, names.items[i]);
        json_t *inventory = load_inventory(arena, node);
        if (is_wanted(arena, node, inventory)) {
            note_release(arena, node, releases);
            strlist_add(arena, &directories,
                        arena_printf(arena, "%s/", json_get_text(inventory, "directory")));
        } else if (holds(arena, node, NODE_RELEASE)) {
            strlist_add(arena, &expired, names.items[i]);
        }
        json_decref(inventory);
    }
    for (int i = 0; i < expired.count; i++)
        prune_node(root, expired.items[i], &directories);
    return true;
}

/* Each loses its name first, so that no login takes half of one for a whole. */
static void prune_releases(struct arena *arena, const char *dir, const struct strlist *used)
{
    struct strlist names = dir_list(arena, dir);
    for (int i = 0; i < names.count; i++) {
        const char *release = arena_printf(arena, "%s/%s", dir, names.items[i]);
        const char *aside = arena_printf(arena, "%s.old", release);
        if (strlist_find(used, names.items[i]) < 0 &&
            !has_changed_within(release, ENDED_JOB_KEPT_FOR) &&
            holds(arena, release, RELEASE_PROGRAM) && rename(release, aside) == 0)
            dir_remove(aside);
    }
}

/* Once a day, or each of the hosts that share a directory would look at the nodes of all. */
void prune_site(struct arena *arena, const char *root)
{
    const char *stamp = arena_printf(arena, "%s/" NODES_DIR "/.pruned", root);
    if (has_changed_within(stamp, DAY) || !file_write(stamp, "\n", true, 0600))
        return;
    struct strlist used = {0};
    if (prune_nodes(arena, root, &used))
        prune_releases(arena, arena_printf(arena, "%s/" RELEASES_DIR, root), &used);
}
