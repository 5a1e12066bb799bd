#include "submit/ssh/host/berth.h"

#include "base/address.h"
#include "base/files.h"
#include "base/text.h"
#include "submit/file_set.h"
#include "submit/node.h"
#include "submit/ssh/layout.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MODE_DIGITS = 3,
    OCTAL = 8,
    DIRS_OPEN = 16,
};

static const char *joined(const struct berth *berth, const char *dir, const char *name)
{
    return arena_printf(berth->arena, "%s/%s", dir, name);
}

const char *berth_path(const struct berth *berth, const char *name)
{
    return joined(berth, berth->own, name);
}

void berth_find(struct berth *berth, struct arena *arena, const char *root, const char *release,
                const char *id, int node, bool made_root)
{
    root = path_absolute(arena, root);
    *berth = (struct berth){
        .arena = arena,
        .root = root,
        .id = id,
        .node = node,
        .release = arena_printf(arena, "%s/" RELEASES_DIR "/%s", root, release),
        .own = arena_printf(arena, "%s/" NODES_DIR "/%s.%d", root, id, node),
        .made_root = made_root,
        .fd = -1,
    };
    const char *draft = arena_printf(arena, "%s.%s.%d", berth->release, id, node);
    berth->new_release = access(draft, F_OK) == 0 ? draft : NULL;
}

static bool cannot(const char *what, const char *path, struct error *error)
{
    return fail(error, ERROR_FAILED, "cannot %s %s: %s", what, path, strerror(errno));
}

static bool make_dir(struct berth *berth, const char *path, mode_t mode, struct error *error)
{
    if (mkdir(path, mode) < 0)
        return errno == EEXIST || cannot("make", path, error);
    strlist_add(berth->arena, &berth->made_dirs, path);
    return true;
}

static bool claim_release(const struct berth *berth, struct error *error)
{
    const char *path = berth_path(berth, NODE_RELEASE);
    const char *target =
        arena_printf(berth->arena, "../../" RELEASES_DIR "%s", strrchr(berth->release, '/'));
    return symlink(target, path) == 0 || cannot("make", path, error);
}

bool berth_prepare(struct berth *berth, const char *directory, struct error *error)
{
    directory = node_with_home(berth->arena, directory);
    berth->work =
        directory ? path_absolute(berth->arena, directory) : joined(berth, berth->root, berth->id);
    berth->has_own_work = !directory;
    if (directory && access(joined(berth, directory, "."), X_OK) < 0)
        return cannot("work in the directory", berth->work, error);
    return make_dir(berth, joined(berth, berth->root, NODES_DIR), 0700, error) &&
           make_dir(berth, berth->own, 0700, error) && claim_release(berth, error) &&
           (directory || make_dir(berth, berth->work, 0700, error));
}

static const char *dir_of(const struct berth *berth, char shelf)
{
    if (shelf == SHELF_RELEASE)
        return berth->new_release;
    return shelf == SHELF_PAPERS ? berth->own : shelf == SHELF_WORK ? berth->work : NULL;
}

static bool make_parents(struct berth *berth, const char *path, size_t known, struct error *error)
{
    for (const char *slash = path + known; (slash = strchr(slash + 1, '/'));)
        if (!make_dir(berth, arena_strndup(berth->arena, path, (size_t)(slash - path)), 0777,
                      error))
            return false;
    return true;
}

/* Beside its final place, under a name that no other node uses. */
static const char *draft_of(struct berth *berth, const char *path, int64_t modified)
{
    struct draft *draft = arena_alloc(berth->arena, 1, sizeof *draft);
    *draft = (struct draft){
        .next = berth->drafts,
        .path = arena_printf(berth->arena, "%.*s/.%s.%d.%d", (int)(strrchr(path, '/') - path), path,
                             berth->id, berth->node, berth->draft_count++),
        .final = path,
        .modified = modified,
    };
    berth->drafts = draft;
    return draft->path;
}

bool berth_begin_file(struct berth *berth, struct packet header, struct error *error)
{
    const char *text = arena_strndup(berth->arena, header.data, header.length);
    const char *blank = strlen(text) > 1 + MODE_DIGITS ? strchr(text, ' ') : NULL;
    const char *dir = blank ? dir_of(berth, *text) : NULL;
    if (!berth_end_file(berth, error))
        return false;
    if (!dir || !berth->work || !file_set_name_is_safe(blank + 1))
        return fail(error, ERROR_FAILED, "it was sent a file that has no place in the job");
    mode_t mode = (mode_t)strtoul(arena_strndup(berth->arena, text + 1, MODE_DIGITS), NULL, OCTAL);
    int64_t modified = strtoll(text + 1 + MODE_DIGITS, NULL, 10);
    berth->path = joined(berth, dir, blank + 1);
    if (!make_parents(berth, berth->path, strlen(dir), error))
        return false;
    if (access(joined(berth, berth->path, "."), F_OK) == 0)
        return fail_invalid(error, "cannot write %s: a directory of that name is there",
                            berth->path);
    berth->fd = open(*text == SHELF_WORK ? draft_of(berth, berth->path, modified) : berth->path,
                     O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
    return berth->fd >= 0 || cannot("write", berth->path, error);
}

bool berth_write(struct berth *berth, struct packet bytes, struct error *error)
{
    return write_all(berth->fd, bytes.data, bytes.length) == bytes.length ||
           cannot("write", berth->path ? berth->path : "a file", error);
}

/* NFS tells of a full disk only here. */
bool berth_end_file(struct berth *berth, struct error *error)
{
    int fd = berth->fd;
    berth->fd = -1;
    return fd < 0 || close(fd) == 0 || cannot("write", berth->path, error);
}

static bool link_in_release(const struct berth *berth, const char *target, const char *name,
                            struct error *error)
{
    const char *path = joined(berth, berth->new_release, name);
    return symlink(target, path) == 0 || cannot("make", path, error);
}

/* Another job, or a host with the same home, may have been quicker with the same bytes. */
static bool publish_release(const struct berth *berth, struct error *error)
{
    if (!link_in_release(berth, LIBRARY_NAME, RELEASE_PACKAGE "/" LIBRARY_SONAME, error) ||
        !link_in_release(berth, "../../" RELEASE_PROGRAM, RELEASE_PACKAGE "/longboat-program",
                         error))
        return false;
    if (rename(berth->new_release, berth->release) == 0)
        return true;
    if (access(joined(berth, berth->release, RELEASE_PROGRAM), X_OK) < 0)
        return fail(error, ERROR_FAILED, "%s is damaged; remove it", berth->release);
    dir_remove(berth->new_release);
    return true;
}

/* A host that shares the job's directory may be using its copy already, and on NFS would lose it.
 */
static bool publish_file(struct berth *berth, const struct draft *draft, struct error *error)
{
    if (berth->has_own_work && access(draft->final, F_OK) == 0)
        return unlink(draft->path) == 0 || cannot("remove", draft->path, error);
    return file_set_install(berth->arena, draft->path, draft->final, draft->modified,
                            &berth->newer) ||
           cannot("write", draft->final, error);
}

/* By this, pruning tells the copies in the job's own directory from what the job has written. */
static bool write_inventory(const struct berth *berth, struct error *error)
{
    json_t *copies = json_object();
    for (const struct draft *draft = berth->drafts; berth->has_own_work && draft;
         draft = draft->next) {
        struct stat status;
        modification_time_set(draft->path, draft->modified); /* which the file system may round */
        if (stat(draft->path, &status) == 0)
            json_object_set_new(copies, draft->final + strlen(berth->work) + 1,
                                json_pack("{sI sI}", "size", (json_int_t)status.st_size, "modified",
                                          (json_int_t)modification_time(&status)));
    }
    char work[PATH_MAX];
    json_t *inventory = json_pack("{si so so so}", "version", INVENTORY_VERSION, "host",
                                  json_text(host_name(berth->arena)), "directory",
                                  json_text(realpath(berth->work, work)), "copies", copies);
    const char *path = berth_path(berth, NODE_INVENTORY);
    return file_write(path, json_finish(inventory, berth->arena), true, 0600) ||
           cannot("write", path, error);
}

bool berth_make_fast(struct berth *berth, struct error *error)
{
    if (!write_inventory(berth, error) || (berth->new_release && !publish_release(berth, error)))
        return false;
    for (const struct draft *draft = berth->drafts; draft; draft = draft->next)
        if (!publish_file(berth, draft, error))
            return false;
    return berth->is_fast = true;
}

static int remove_if_empty(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    rmdir(path);
    return 0;
}

void berth_leave(struct berth *berth)
{
    berth_end_file(berth, &(struct error){0});
    if (berth->is_fast || (!berth->work && !berth->new_release))
        return;
    for (const struct draft *draft = berth->drafts; draft; draft = draft->next)
        unlink(draft->path);
    dir_remove(berth->own);
    if (berth->new_release)
        dir_remove(berth->new_release);
    for (int i = berth->made_dirs.count; i-- > 0;)
        rmdir(berth->made_dirs.items[i]);
    /* Hosts with one home have made these together, and the last to leave finds them empty. */
    nftw(joined(berth, berth->root, berth->id), remove_if_empty, DIRS_OPEN,
         FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    rmdir(joined(berth, berth->root, NODES_DIR));
    rmdir(joined(berth, berth->root, RELEASES_DIR));
    if (berth->made_root)
        rmdir(berth->root);
}
