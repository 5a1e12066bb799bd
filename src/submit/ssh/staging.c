#include "submit/ssh/staging.h"

#include "base/address.h"
#include "base/file_tree.h"
#include "base/files.h"
#include "submit/ssh/protocol.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *join(const struct staging *staging, const char *dir, const char *name)
{
    return arena_printf(staging->arena, "%s/%s", dir, name);
}

const char *staging_node_file(const struct staging *staging, const char *name)
{
    return join(staging, staging->node_dir, name);
}

void staging_init(struct staging *staging, const char *release, int node)
{
    struct arena *arena = staging->arena;
    staging->root = path_absolute(arena, staging->root);
    staging->release_dir = arena_printf(arena, "%s/" RELEASES_DIR "/%s", staging->root, release);
    staging->node_dir =
        arena_printf(arena, "%s/" NODES_DIR "/%s.%d", staging->root, staging->id, node);
    staging->release.arena = staging->job_files.arena = staging->work_files.arena = arena;
    /* The boot script has put the program there. */
    const char *new_release =
        arena_printf(arena, "%s.%s.%d", staging->release_dir, staging->id, node);
    if (access(new_release, F_OK) == 0)
        staging->release.dir = new_release;
}

static bool fail_to(const char *verb, const char *path, struct error *error)
{
    return fail(error, ERROR_FAILED, "cannot %s %s: %s", verb, path, strerror(errno));
}

static bool make_link(const char *target, const char *path, struct error *error)
{
    return symlink(target, path) == 0 ? true : fail_to("make", path, error);
}

bool staging_prepare(struct staging *staging, const char *directory, struct error *error)
{
    struct arena *arena = staging->arena;
    directory = path_expand_home(arena, directory);
    staging->work_dir =
        directory ? path_absolute(arena, directory) : join(staging, staging->root, staging->id);
    staging->has_own_work_dir = !directory;
    if (directory && access(join(staging, directory, "."), X_OK) < 0)
        return fail_to("work in the directory", staging->work_dir, error);
    if (!dir_make(staging->node_dir, 0700))
        return fail_to("make", staging->node_dir, error);
    if (!directory && !dir_make(staging->work_dir, 0700))
        return fail_to("make", staging->work_dir, error);
    staging->job_files.dir = staging->node_dir;
    staging->work_files.dir = staging->work_dir;
    return make_link(
        arena_printf(arena, "../../" RELEASES_DIR "%s", strrchr(staging->release_dir, '/')),
        staging_node_file(staging, NODE_RELEASE), error);
}

bool staging_finish(struct staging *staging, struct error *error)
{
    if (!archive_extract_finish(&staging->release, error) ||
        !archive_extract_finish(&staging->job_files, error))
        return false;
    return archive_extract_finish(&staging->work_files, error);
}

/* With it, pruning tells the uploads in the job's own directory from what the job has written. */
static bool write_inventory(const struct staging *staging, struct error *error)
{
    json_t *copies = json_object();
    for (const struct extracted_file *file = staging->work_files.files;
         staging->has_own_work_dir && file; file = file->next) {
        struct stat status; /* since the file system may have rounded the time */
        if (stat(file->temporary_path, &status) == 0)
            json_object_set_new(copies, file->path + strlen(staging->work_dir) + 1,
                                json_pack("{sI sI}", "size", (json_int_t)status.st_size, "modified",
                                          (json_int_t)modification_time(&status)));
    }
    char real_path[PATH_MAX];
    json_t *inventory = json_pack(
        "{si so so so}", "version", INVENTORY_VERSION, "host", json_text(host_name(staging->arena)),
        "directory", json_text(realpath(staging->work_dir, real_path)), "copies", copies);
    return node_dir_write(staging->arena, staging->node_dir, NODE_INVENTORY,
                          json_finish(inventory, staging->arena), error);
}

/* Another job, or a host with the same home, may have been quicker with the same bytes. */
static bool commit_release(struct staging *staging, struct error *error)
{
    const char *dir = staging->release.dir;
    if (!archive_commit(&staging->release, false, &(const char *){NULL}, error) ||
        !make_link(LIBRARY_NAME, join(staging, dir, RELEASE_PACKAGE "/" LIBRARY_SONAME), error) ||
        !make_link("../../" RELEASE_PROGRAM,
                   join(staging, dir, RELEASE_PACKAGE "/longboat-program"), error))
        return false;
    if (rename(dir, staging->release_dir) == 0)
        return true;
    if (access(join(staging, staging->release_dir, RELEASE_PROGRAM), X_OK) < 0)
        return fail(error, ERROR_FAILED, "%s is damaged; remove it", staging->release_dir);
    dir_remove(dir);
    return true;
}

bool staging_commit(struct staging *staging, const char **warning, struct error *error)
{
    if (!write_inventory(staging, error) ||
        (staging->release.dir && !commit_release(staging, error)) ||
        !archive_commit(&staging->job_files, false, warning, error))
        return false;
    /* A host that shares the job's own directory may be using its copies already, and on NFS would
     * lose one that was replaced. */
    staging->is_committed =
        archive_commit(&staging->work_files, staging->has_own_work_dir, warning, error);
    return staging->is_committed;
}

/* Removes each directory, and then those above it, as far as they are empty. */
static enum walk_action remove_if_empty(void *context, const struct walk_entry *entry,
                                        struct error *error)
{
    (void)context;
    (void)error;
    if (rmdir(entry->path) < 0)
        return WALK_CONTINUE;
    while (entry->parent && rmdir(entry->parent->path) == 0)
        entry = entry->parent;
    return WALK_SKIP;
}

void staging_abort(struct staging *staging)
{
    if (staging->is_committed || (!staging->work_dir && !staging->release.dir))
        return;
    archive_abort(&staging->release);
    archive_abort(&staging->job_files);
    archive_abort(&staging->work_files);
    dir_remove(staging->node_dir);
    if (staging->release.dir)
        dir_remove(staging->release.dir);
    /* Hosts with one home have made these together, and the last to leave finds them empty. */
    dir_walk(&(struct dir_walk){.arena = staging->arena, .visit = remove_if_empty},
             join(staging, staging->root, staging->id), &(struct error){0});
    rmdir(join(staging, staging->root, NODES_DIR));
    rmdir(join(staging, staging->root, RELEASES_DIR));
    if (staging->made_root)
        rmdir(staging->root);
}
