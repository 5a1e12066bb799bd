#include "submit/ssh/prune.h"

#include "base/address.h"
#include "base/file_tree.h"
#include "base/files.h"
#include "base/text.h"
#include "submit/ssh/protocol.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    SECONDS_PER_DAY = 24 * 60 * 60
};

/* The root directory may be one that other programs use, with names like ours. */
static bool dir_has(struct arena *arena, const char *dir, const char *name)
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
 * with no exit status is dead. Earlier releases called that file "ending". */
static bool is_in_use(struct arena *arena, const char *node, const json_t *inventory)
{
    bool is_elsewhere =
        inventory && !text_equal(json_get_text(inventory, "host"), host_name(arena));
    return (is_elsewhere && !dir_has(arena, node, NODE_STATUS_FILE) &&
            !dir_has(arena, node, "ending")) ||
           path_changed_within(node, ENDED_JOB_RETENTION) ||
           path_changed_within(arena_printf(arena, "%s/" NODE_CONSOLE, node),
                               ENDED_JOB_RETENTION) ||
           node_dir_is_locked(arena, node);
}

struct upload_check {
    struct arena *arena;
    size_t work_dir_length;
    const json_t *copies;
};

/* Stops at anything that is not as it was uploaded. */
static enum walk_action check_unchanged(void *context, const struct walk_entry *entry,
                                        struct error *error)
{
    (void)error;
    const struct upload_check *check = context;
    const json_t *copy = json_object_get(check->copies, entry->path + check->work_dir_length + 1);
    if (S_ISDIR(entry->status.st_mode) && text_ends(entry->path, "/__pycache__"))
        return WALK_SKIP;
    if (S_ISDIR(entry->status.st_mode)) /* no empty directory is uploaded */
        return dir_list(check->arena, entry->path).count > 0 ? WALK_CONTINUE : WALK_STOP;
    bool is_unchanged =
        copy && S_ISREG(entry->status.st_mode) &&
        entry->status.st_size == json_integer_value(json_object_get(copy, "size")) &&
        modification_time(&entry->status) == json_integer_value(json_object_get(copy, "modified"));
    return is_unchanged ? WALK_CONTINUE : WALK_STOP;
}

/* A directory that the job has written in stays whole, since a checkpoint that was sent and then
 * updated needs its unchanged files too. */
static void prune_work(struct arena *arena, const char *work, const json_t *copies)
{
    struct strlist names = dir_list(arena, work);
    struct upload_check check = {.arena = arena, .work_dir_length = strlen(work), .copies = copies};
    struct dir_walk walk = {.arena = arena, .visit = check_unchanged, .context = &check};
    for (int i = 0; i < names.count; i++) {
        const char *path = arena_printf(arena, "%s/%s", work, names.items[i]);
        if (dir_walk(&walk, path, &(struct error){0}))
            dir_remove(path);
    }
    rmdir(work);
}

/* By the id alone, since hosts may mount the root directory in different places. */
static bool is_worked_in(struct arena *arena, const char *id, const struct strlist *work_dirs)
{
    const char *component = arena_printf(arena, "/%s/", id);
    for (int i = 0; i < work_dirs->count; i++)
        if (strstr(work_dirs->items[i], component))
            return true;
    return false;
}

static void add_release(struct arena *arena, const char *node, struct strlist *releases)
{
    char target[PATH_MAX] = "";
    if (readlink(arena_printf(arena, "%s/" NODE_RELEASE, node), target, sizeof target - 1) < 0)
        return;
    const char *slash = strrchr(target, '/');
    if (slash && strlist_find(releases, slash + 1) < 0)
        strlist_add(arena, releases, arena_strdup(arena, slash + 1));
}

/* It stays while another node of its job, or a later job, works in its working directory. */
static void prune_node(const char *root, const char *name, const struct strlist *work_dirs)
{
    struct arena arena = {0};
    const char *node = arena_printf(&arena, "%s/" NODES_DIR "/%s", root, name);
    const char *id = arena_strndup(&arena, name, strcspn(name, "."));
    if (!is_worked_in(&arena, id, work_dirs)) {
        json_t *inventory = load_inventory(&arena, node);
        if (inventory)
            prune_work(&arena, arena_printf(&arena, "%s/%s", root, id),
                       json_object_get(inventory, "copies"));
        json_decref(inventory);
        dir_remove(node);
    }
    arena_free(&arena);
}

/* `releases` gets those of the nodes that are wanted. False if they cannot be listed. */
static bool prune_nodes(struct arena *arena, const char *root, struct strlist *releases)
{
    const char *dir = arena_printf(arena, "%s/" NODES_DIR, root);
    struct strlist names, work_dirs = {0}, expired = {0};
    if (!dir_read(&names, arena, dir))
        return false;
    for (int i = 0; i < names.count; i++) {
        const char *node = arena_printf(arena, "%s/%s", dir, names.items[i]);
        json_t *inventory = load_inventory(arena, node);
        if (is_in_use(arena, node, inventory)) {
            add_release(arena, node, releases);
            strlist_add(arena, &work_dirs,
                        arena_printf(arena, "%s/", json_get_text(inventory, "directory")));
        } else if (dir_has(arena, node, NODE_RELEASE)) {
            strlist_add(arena, &expired, names.items[i]);
        }
        json_decref(inventory);
    }
    for (int i = 0; i < expired.count; i++)
        prune_node(root, expired.items[i], &work_dirs);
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
            !path_changed_within(release, ENDED_JOB_RETENTION) &&
            dir_has(arena, release, RELEASE_PROGRAM) && rename(release, aside) == 0)
            dir_remove(aside);
    }
}

/* Only once a day, or each of the hosts that share a directory would look at the nodes of all. */
void ssh_prune(struct arena *arena, const char *root)
{
    const char *stamp = arena_printf(arena, "%s/" NODES_DIR "/.pruned", root);
    if (path_changed_within(stamp, SECONDS_PER_DAY) || !file_write(stamp, "\n", true, 0600))
        return;
    struct strlist used = {0};
    if (prune_nodes(arena, root, &used))
        prune_releases(arena, arena_printf(arena, "%s/" RELEASES_DIR, root), &used);
}
