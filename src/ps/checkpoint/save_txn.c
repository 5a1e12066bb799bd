#include "ps/checkpoint/save_txn.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "ps/checkpoint/saved_file.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define LOCK_NAME ".longboat-lock"

static const char *path_of(struct save_txn *txn, const char *name)
{
    return arena_printf(&txn->arena, "%s/%s", txn->path, name);
}

static const char *kept_name(struct arena *arena, int number)
{
    return arena_printf(arena, "manifest-%08d.json", number);
}

static int kept_number(struct arena *arena, const char *name)
{
    long number = text_starts(name, "manifest-") ? strtol(name + strlen("manifest-"), NULL, 10) : 0;
    return number > 0 && number < INT32_MAX && text_equal(name, kept_name(arena, (int)number))
               ? (int)number
               : 0;
}

static struct strlist kept_among(struct arena *arena, const char *path, struct strlist names)
{
    struct strlist kept = {0};
    for (int i = 0; i < names.count; i++)
        if (kept_number(arena, names.items[i]))
            strlist_add(arena, &kept, arena_printf(arena, "%s/%s", path, names.items[i]));
    return kept;
}

bool checkpoint_list_kept(struct strlist *kept, struct arena *arena, const char *path,
                          struct error *error)
{
    struct strlist names;
    if (!dir_read(&names, arena, path) && errno != ENOENT && errno != ENOTDIR)
        return fail_to_read(path, error);
    *kept = kept_among(arena, path, names);
    return true;
}

const char *checkpoint_kept_path(struct arena *arena, const char *path, int number)
{
    return arena_printf(arena, "%s/%s", path, kept_name(arena, number));
}

/* The holder deletes the file, so the one that was opened may be stale. A file system with no locks
 * is used without one. */
static bool try_lock(int fd, const char *path)
{
    struct stat opened;
    struct stat named;
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK;
    return fstat(fd, &opened) == 0 && stat(path, &named) == 0 && opened.st_ino == named.st_ino;
}

static bool take_lock(struct save_txn *txn, millis timeout, struct error *error)
{
    const char *path = path_of(txn, LOCK_NAME);
    for (struct long_wait wait = wait_begin(timeout); wait_may_continue(error);
         poll(NULL, 0, WAIT_SLICE_MS / 10)) {
        int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
        if (fd < 0)
            return fail_to_write(txn->path, error);
        if (try_lock(fd, path)) {
            txn->lock = fd;
            return true;
        }
        close(fd);
        if (wait_timed_out(&wait))
            return fail(error, ERROR_TIMED_OUT, "another job is still saving to %s", txn->path);
        if (wait_should_log(&wait))
            log_info("waiting for another job's save to %s", txn->path);
    }
    return false;
}

static void add_files(struct arena *arena, struct strlist *names, const struct manifest *manifest)
{
    for (int i = 0; i < manifest->table_count; i++)
        for (int j = 0; j < manifest->tables[i].part_count; j++)
            for (int k = 0; k < manifest->tables[i].parts[j].file_count; k++)
                strlist_add(arena, names,
                            arena_strdup(arena, manifest->tables[i].parts[j].files[k].name));
    for (int i = 0; i < manifest->handover_count; i++)
        strlist_add(arena, names, arena_strdup(arena, manifest->handovers[i].name));
    const struct saved_snapshot *snapshot = &manifest->snapshot;
    for (int i = 0; i < snapshot->shared_parts + snapshot->world_size; i++)
        strlist_add(arena, names, arena_strdup(arena, snapshot->files[i].name));
}

static bool is_automatic(const struct manifest *manifest)
{
    return manifest->origin >= ORIGIN_AUTOMATIC;
}

static bool is_pinned(const struct save_txn *txn, int number)
{
    for (int i = 0; i < txn->pinned_count; i++)
        if (txn->pinned[i] == number)
            return true;
    return false;
}

/* How many more of the kept manifests of one kind may stay. */
struct save_quota {
    bool is_automatic;
    int left;
};

/* Deletes a kept manifest that is beyond the quota, or else adds its files to `needed`. False if
 * those cannot be known. There may be a thousand manifests, and each takes far more memory than its
 * files' names, so one is read at a time. */
static bool keep_or_delete(struct save_txn *txn, const char *path, struct save_quota *quota,
                           struct strlist *needed)
{
    struct arena scratch = {0};
    struct manifest manifest;
    enum manifest_state state = manifest_read(&manifest, &scratch, path, &(struct error){0});
    bool is_known = state == MANIFEST_GOOD;
    bool counts =
        state == MANIFEST_DAMAGED || (is_known && is_automatic(&manifest) == quota->is_automatic);
    bool is_excess = counts && quota->left <= 0;
    quota->left -= counts;
    if (is_excess && !is_pinned(txn, manifest.number) && unlink(path) == 0)
        is_known = true;
    else
        add_files(&txn->arena, needed, &manifest);
    arena_free(&scratch);
    return is_known;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void sweep_dir(struct save_txn *txn, const char *dir, const struct strlist *needed)
{
    struct stat status;
    const char *path = path_of(txn, dir);
    if (lstat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return;
    struct strlist files = dir_list(&txn->arena, path);
    for (int i = 0; i < files.count; i++) {
        const char *name = arena_printf(&txn->arena, "%s/%s", dir, files.items[i]);
        if (!bsearch(&name, needed->items, (size_t)needed->count, sizeof name, compare_names))
            unlink(path_of(txn, name));
    }
    rmdir(path);
}

/* Mark and sweep: deletes the manifests beyond the quota, and then the files that no manifest
 * needs. `names` is one listing of the directory, used for both. */
static void sweep(struct save_txn *txn, const struct manifest *last, struct strlist names,
                  struct save_quota quota)
{
    struct arena *arena = &txn->arena;
    struct strlist needed = {0};
    struct strlist kept = kept_among(arena, txn->path, names);
    bool knows_all = true;
    strlist_add(arena, &needed, MANIFEST_NAME);
    add_files(arena, &needed, last);
    for (int i = kept.count; i-- > 0;)
        knows_all &= keep_or_delete(txn, kept.items[i], &quota, &needed);
    if (!knows_all)
        return;
    qsort(needed.items, (size_t)needed.count, sizeof *needed.items, compare_names);
    int pin = open(txn->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_being_read = pin >= 0 && flock(pin, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    for (int i = 0; !is_being_read && i < names.count; i++)
        if (save_dir_number(names.items[i]))
            sweep_dir(txn, names.items[i], &needed);
    checkpoint_unpin(pin);
}

int checkpoint_pin(const char *path)
{
    struct arena arena = {0};
    int pin = open(manifest_dir(&arena, path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (pin >= 0)
        flock(pin, LOCK_SH);
    arena_free(&arena);
    return pin;
}

/* Closing is not enough, since a forked child may have the descriptor too. */
void checkpoint_unpin(int pin)
{
    if (pin < 0)
        return;
    flock(pin, LOCK_UN);
    close(pin);
}

static int highest_number(struct save_txn *txn, struct strlist names)
{
    int highest = 0;
    for (int i = 0; i < names.count; i++) {
        int number = save_dir_number(names.items[i]) + kept_number(&txn->arena, names.items[i]);
        highest = number > highest ? number : highest;
    }
    return highest;
}

bool save_txn_begin(struct save_txn *txn, const char *path, millis timeout, struct error *error)
{
    *txn = (struct save_txn){.path = path, .lock = -1};
    if (!dir_make(path, 0777))
        return fail_to_write(path, error);
    if (!take_lock(txn, timeout, error))
        return false;
    struct manifest *earlier = &txn->earlier;
    enum manifest_state state = manifest_read(earlier, &txn->arena, path, error);
    if (state == MANIFEST_NEWER || state == MANIFEST_UNREADABLE)
        return false;
    txn->is_unreadable = state == MANIFEST_DAMAGED;
    struct strlist names;
    if (!dir_read(&names, &txn->arena, path))
        return fail_to_read(path, error);
    if (state != MANIFEST_DAMAGED) /* what failed saves have left may be filling the disk */
        sweep(txn, earlier, names, (struct save_quota){.left = INT32_MAX});
    txn->kept_count = kept_among(&txn->arena, path, names).count;
    int highest = highest_number(txn, names);
    if (state == MANIFEST_DAMAGED && highest == 0)
        return fail_invalid(
            error, "%s has a " MANIFEST_NAME " that is not Longboat's; save to another directory",
            path);
    txn->number = (earlier->number > highest ? earlier->number : highest) + 1;
    const char *dir = save_dir_name(&txn->arena, txn->number);
    if (mkdir(path_of(txn, dir), 0777) != 0)
        return fail_to_write(path, error);
    txn->dir = dir;
    return true;
}

/* Not file_replace(): the temporary file must be in the save's subdirectory, to be collected after
 * a crash, and the caller must know that the rename is done even if the next sync fails. */
static bool publish_manifest(struct save_txn *txn, const struct manifest *manifest,
                             const char *name, struct error *error)
{
    const char *text = manifest_format(manifest, &txn->arena);
    if (strlen(text) > MAX_MANIFEST_BYTES)
        return fail_invalid(error, "the manifest would be longer than 256 MiB; save fewer tables "
                                   "at once, or not incrementally");
    struct saved_file temporary = {.name = arena_printf(&txn->arena, "%s/manifest.new", txn->dir)};
    if (!saved_file_write(txn->path, &temporary, text, strlen(text), error))
        return false;
    if (rename(path_of(txn, temporary.name), path_of(txn, name)) != 0)
        return fail_to_write(path_of(txn, name), error);
    return true;
}

static bool keeps_earlier(const struct save_txn *txn, const struct manifest *manifest, int keep)
{
    const struct manifest *earlier = &txn->earlier;
    return earlier->number && !txn->keeps_last &&
           (keep > 1 || is_automatic(earlier) != is_automatic(manifest) ||
            is_pinned(txn, earlier->number));
}

bool save_txn_commit(struct save_txn *txn, struct manifest *manifest, int keep, struct error *error)
{
    struct arena *arena = &txn->arena;
    const struct manifest *earlier = &txn->earlier;
    bool keeps_last = txn->keeps_last;
    if (earlier->number && !earlier->snapshot.world_size != !manifest->snapshot.world_size)
        return fail_invalid(error, "%s cannot hold both tables and a State; give each a directory",
                            txn->path);
    manifest->number = txn->number;
    keep = keep ? keep : 1 + txn->kept_count;
    if (!dir_sync(path_of(txn, txn->dir), error))
        return false;
    if (keeps_earlier(txn, manifest, keep) &&
        !publish_manifest(txn, earlier, kept_name(arena, earlier->number), error))
        return false;
    if (!dir_sync(txn->path, error) ||
        !publish_manifest(txn, manifest,
                          keeps_last ? kept_name(arena, manifest->number) : MANIFEST_NAME, error))
        return false;
    txn->is_committed = true;
    /* Until then a crash could bring the earlier manifest back, and it needs its files. */
    if (!dir_sync(txn->path, error))
        return false;
    dir_sync(path_of(txn, ".."), &(struct error){0});
    /* The save stands even if this listing fails, and the next one deletes what is left. */
    sweep(txn, keeps_last ? earlier : manifest, dir_list(arena, txn->path),
          (struct save_quota){.is_automatic = is_automatic(manifest), .left = keep - !keeps_last});
    return true;
}

void save_txn_close(struct save_txn *txn)
{
    if (txn->dir && !txn->is_committed)
        dir_remove(path_of(txn, txn->dir));
    if (txn->lock >= 0) {
        unlink(path_of(txn, LOCK_NAME));
        close(txn->lock);
    }
    arena_free(&txn->arena);
}
