#include "state/directory.h"

#include "base/files.h"
#include "base/log.h"
#include "base/random.h"
#include "ps/checkpoint/checksum.h"
#include "ps/checkpoint/save_txn.h"
#include "ps/checkpoint/saved_file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCK_NAME ".longboat-state"

enum {
    IDENTITY_LETTERS = 16
};

static bool set_lock(int fd, short type, off_t at)
{
    return fcntl(fd, F_SETLK, &(struct flock){.l_type = type, .l_start = at, .l_len = 1}) == 0;
}

/* A length of 0 has no end. */
static bool is_locked(int fd, off_t start, off_t length)
{
    struct flock probe = {.l_type = F_WRLCK, .l_start = start, .l_len = length};
    return fcntl(fd, F_GETLK, &probe) == 0 && probe.l_type != F_UNLCK;
}

/* Each job read-locks one byte, chosen by its id, and then looks for locks on any other. A file
 * system with no locks is used without one. */
static bool try_lock(int fd, uint64_t job)
{
    off_t own = (off_t)(job % (INT32_MAX - 2)) + 1;
    if (!set_lock(fd, F_RDLCK, own) || (!is_locked(fd, 0, own) && !is_locked(fd, own + 1, 0)))
        return true;
    set_lock(fd, F_UNLCK, own);
    return false;
}

/* The first letters to be appended stay the first. The inode tells a copy from the original. */
static bool read_identity(struct directory_lock *lock, struct arena *arena)
{
    char letters[IDENTITY_LETTERS];
    struct stat status;
    if (fstat(lock->fd, &status) != 0)
        return false;
    if (status.st_size < IDENTITY_LETTERS &&
        write_all(lock->fd, random_letters(arena, sizeof letters), sizeof letters) < sizeof letters)
        return false;
    if (pread(lock->fd, letters, sizeof letters, 0) != sizeof letters)
        return false;
    lock->identity = XXH3_64bits_withSeed(letters, sizeof letters, status.st_ino);
    return true;
}

static bool await_lock(int fd, const char *dir, uint64_t job, millis timeout, bool may_log,
                       struct error *error)
{
    for (struct long_wait wait = wait_begin(timeout); !try_lock(fd, job);) {
        if (wait_timed_out(&wait))
            return fail(error, ERROR_TIMED_OUT,
                        "another job keeps its state in %s; stop that job, or give this one "
                        "another directory",
                        dir);
        if (may_log && clock_now() - wait.since > WAIT_SLICE_MS * 5) {
            log_info("waiting for another job to leave %s", dir);
            may_log = false;
        }
        if (!wait_may_continue(error))
            return false;
        poll(NULL, 0, 1 + (int)random_below(WAIT_SLICE_MS));
    }
    return true;
}

bool directory_lock(struct directory_lock *lock, const char *dir, uint64_t job, millis timeout,
                    bool may_log, struct error *error)
{
    struct arena arena = {0};
    lock->fd = -1;
    if (dir_make(dir, 0777) && access(dir, W_OK) == 0)
        lock->fd = open(arena_printf(&arena, "%s/" LOCK_NAME, dir),
                        O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
    bool ok = lock->fd >= 0 && read_identity(lock, &arena) ? true : fail_to_write(dir, error);
    if (ok)
        ok = await_lock(lock->fd, dir, job, timeout, may_log, error);
    if (!ok && lock->fd >= 0)
        lock->fd = close_and_fail(lock->fd);
    arena_free(&arena);
    return ok;
}

/* The newest first. */
static bool list_manifests(struct strlist *paths, struct arena *arena, const char *dir,
                           struct error *error)
{
    struct strlist kept;
    *paths = (struct strlist){0};
    if (!checkpoint_list_kept(&kept, arena, dir, error))
        return false;
    strlist_add(arena, paths, dir);
    for (int i = kept.count; i-- > 0;)
        strlist_add(arena, paths, kept.items[i]);
    return true;
}

bool directory_list(struct directory_saves *list, struct arena *arena, const char *dir,
                    struct error *error)
{
    struct strlist paths;
    *list = (struct directory_saves){0};
    if (!list_manifests(&paths, arena, dir, error))
        return false;
    for (int i = 0; i < paths.count; i++) {
        struct manifest manifest;
        enum manifest_state state = manifest_read(&manifest, arena, paths.items[i], error);
        const struct saved_snapshot *saved = &manifest.snapshot;
        if (state == MANIFEST_NEWER || state == MANIFEST_UNREADABLE)
            return false;
        if (state == MANIFEST_DAMAGED && !list->damage && list->saves.count == 0)
            list->damage = arena_strdup(arena, error->message);
        if (state != MANIFEST_GOOD)
            continue;
        if (!saved->world_size)
            return fail_invalid(error,
                                "%s holds a parameter server's tables; give the State another "
                                "directory",
                                dir);
        if (saved->id.run > list->last_run)
            list->last_run = saved->id.run;
        if (i > 0 && manifest.origin == ORIGIN_EXTRA && !list->set_aside &&
            list->saves.count == 1 && snapshot_compare(saved->id, list->saves.items->id) > 0) {
            list->set_aside = paths.items[i];
            list->set_aside_step = saved->id.step;
        }
        if (i == 0 || manifest.origin != ORIGIN_EXTRA)
            holdings_add(&list->saves, arena,
                         (struct holding){.id = saved->id,
                                          .node = IN_DIRECTORY,
                                          .world_size = saved->world_size,
                                          .shared_parts = saved->shared_parts,
                                          .ranks = saved->world_size});
    }
    return true;
}

bool directory_find(struct manifest *manifest, struct arena *arena, const char *dir,
                    struct snapshot_id id, struct error *error)
{
    struct strlist paths;
    if (!list_manifests(&paths, arena, dir, error))
        return false;
    for (int i = 0; i < paths.count; i++)
        if (manifest_read(manifest, arena, paths.items[i], error) == MANIFEST_GOOD &&
            snapshot_equal(manifest->snapshot.id, id))
            return true;
    return fail(error, ERROR_FAILED,
                "%s has no save of step %" PRId64 " on this node, but has on another; copy it here",
                dir, id.step);
}
