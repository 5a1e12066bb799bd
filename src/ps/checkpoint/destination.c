#include "ps/checkpoint/destination.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "ps/checkpoint/files.h"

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

static const char *path_of(struct destination *destination, const char *name)
{
    return arena_printf(&destination->arena, "%s/%s", destination->path, name);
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

bool destination_list_kept(struct strlist *kept, struct arena *arena, const char *path,
                           struct error *error)
{
    struct strlist names;
    if (!dir_read(&names, arena, path) && errno != ENOENT && errno != ENOTDIR)
        return fail_to_read(path, error);
    *kept = kept_among(arena, path, names);
    return true;
}

const char *destination_kept_path(struct arena *arena, const char *path, int number)
{
    return arena_printf(arena, "%s/%s", path, kept_name(arena, number));
}

/* Its holder deletes the file, so the one that we have locked may be no longer the one that counts.
 * A file system with no locks is written to without. */
static bool has_lock(int fd, const char *path)
{
    struct stat opened;
    struct stat named;
    if (flock(fd, LOCK_EX | LOCK_NB) != 0)
        return errno != EWOULDBLOCK;
    return fstat(fd, &opened) == 0 && stat(path, &named) == 0 && opened.st_ino == named.st_ino;
}

static bool take_lock(struct destination *destination, millis patience, struct error *error)
{
    const char *path = path_of(destination, LOCK_NAME);
    for (struct wait wait = wait_begin(patience); waiting_goes_on(error);
         poll(NULL, 0, WAIT_SLICE / 10)) {
        int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0666);
        if (fd < 0)
            return fail_to_write(destination->path, error);
        if (has_lock(fd, path)) {
            destination->lock = fd;
            return true;
        }
        close(fd);
        if (wait_is_over(&wait))
            return fail(error, ERROR_TIMED_OUT, "another job is still saving to %s",
                        destination->path);
        if (wait_is_news(&wait))
            log_info("waiting for another job's save to %s", destination->path);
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
}

static bool is_automatic(const struct manifest *manifest)
{
    return manifest->origin >= ORIGIN_AUTOMATIC;
}

static bool is_pinned(const struct destination *destination, int number)
{
    for (int i = 0; i < destination->pinned_count; i++)
        if (destination->pinned[i] == number)
            return true;
    return false;
}

/* How many more of the kept manifests of one kind may stay. */
struct quota {
    bool is_automatic;
    int left;
};

/* Deletes a kept manifest that is beyond the quota, or else adds its files to `needed`. False if
 * there is no telling which those are. There may be a thousand manifests, and each takes far more
 * memory than its files' names do, so one is read at a time. */
static bool keep_or_delete(struct destination *destination, const char *path, struct quota *quota,
                           struct strlist *needed)
{
    struct arena own = {0};
    struct manifest manifest;
    enum manifest_state state = manifest_read(&manifest, &own, path, &(struct error){0});
    bool is_known = state == MANIFEST_GOOD;
    bool counts =
        state == MANIFEST_DAMAGED || (is_known && is_automatic(&manifest) == quota->is_automatic);
    if (counts && quota->left-- <= 0 && !is_pinned(destination, manifest.number) &&
        unlink(path) == 0)
        is_known = true;
    else
        add_files(&destination->arena, needed, &manifest);
    arena_free(&own);
    return is_known;
}

static int by_text(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void sweep_dir(struct destination *destination, const char *dir,
                      const struct strlist *needed)
{
    struct stat status;
    const char *path = path_of(destination, dir);
    if (lstat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return;
    struct strlist files = dir_list(&destination->arena, path);
    for (int i = 0; i < files.count; i++) {
        const char *name = arena_printf(&destination->arena, "%s/%s", dir, files.items[i]);
        if (!bsearch(&name, needed->items, (size_t)needed->count, sizeof name, by_text))
            unlink(path_of(destination, name));
    }
    rmdir(path);
}

/* Deletes the manifests beyond the quota, and the files that no manifest needs. `names` is one
 * listing of the directory, which gives both. */
static void sweep(struct destination *destination, const struct manifest *last,
                  struct strlist names, struct quota quota)
{
    struct arena *arena = &destination->arena;
    struct strlist needed = {0};
    struct strlist kept = kept_among(arena, destination->path, names);
    bool knows_all = true;
    strlist_add(arena, &needed, MANIFEST_NAME);
    add_files(arena, &needed, last);
    for (int i = kept.count; i-- > 0;)
        knows_all &= keep_or_delete(destination, kept.items[i], &quota, &needed);
    if (!knows_all)
        return;
    qsort(needed.items, (size_t)needed.count, sizeof *needed.items, by_text);
    int pin = open(destination->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_being_read = pin >= 0 && flock(pin, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    for (int i = 0; !is_being_read && i < names.count; i++)
        if (save_dir_number(names.items[i]))
            sweep_dir(destination, names.items[i], &needed);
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

/* Closing would not do, if a forked child has the descriptor too. */
void checkpoint_unpin(int pin)
{
    if (pin < 0)
        return;
    flock(pin, LOCK_UN);
    close(pin);
}

static int highest_number(struct destination *destination, struct strlist names)
{
    int highest = 0;
    for (int i = 0; i < names.count; i++) {
        int number =
            save_dir_number(names.items[i]) + kept_number(&destination->arena, names.items[i]);
        highest = number > highest ? number : highest;
    }
    return highest;
}

bool destination_open(struct destination *destination, const char *path, millis patience,
                      struct error *error)
{
    *destination = (struct destination){.path = path, .lock = -1};
    if (!dir_make(path, 0777))
        return fail_to_write(path, error);
    if (!take_lock(destination, patience, error))
        return false;
    struct manifest *earlier = &destination->earlier;
    enum manifest_state state = manifest_read(earlier, &destination->arena, path, error);
    if (state == MANIFEST_NEWER || state == MANIFEST_UNREADABLE)
        return false;
    destination->is_unreadable = state == MANIFEST_DAMAGED;
    struct strlist names;
    if (!dir_read(&names, &destination->arena, path))
        return fail_to_read(path, error);
    if (state != MANIFEST_DAMAGED) /* what failed saves have left may be filling the disk */
        sweep(destination, earlier, names, (struct quota){.left = INT32_MAX});
    destination->kept_count = kept_among(&destination->arena, path, names).count;
    int highest = highest_number(destination, names);
    if (state == MANIFEST_DAMAGED && highest == 0)
        return fail_invalid(
            error, "%s has a " MANIFEST_NAME " that is not Longboat's; save to another directory",
            path);
    destination->number = (earlier->number > highest ? earlier->number : highest) + 1;
    const char *dir = save_dir_name(&destination->arena, destination->number);
    if (mkdir(path_of(destination, dir), 0777) != 0)
        return fail_to_write(path, error);
    destination->dir = dir;
    return true;
}

/* It is written in the save's directory, so that it goes with that if the save fails. */
static bool put_manifest(struct destination *destination, const struct manifest *manifest,
                         const char *name, struct error *error)
{
    const char *text = manifest_format(manifest, &destination->arena);
    if (strlen(text) > MAX_MANIFEST)
        return fail_invalid(error,
                            "the manifest would be longer than 256 MiB; save fewer tables at "
                            "once, or not incrementally");
    struct saved_file draft = {arena_printf(&destination->arena, "%s/draft", destination->dir)};
    struct file_writer *writer = file_writer_new(destination->path, &draft);
    return file_writer_finish(writer, file_writer_add(writer, text, strlen(text), error), error) &&
           (rename(path_of(destination, draft.name), path_of(destination, name)) == 0 ||
            fail_to_write(path_of(destination, name), error));
}

static bool keeps_earlier(const struct destination *destination, const struct manifest *manifest,
                          int keep)
{
    const struct manifest *earlier = &destination->earlier;
    return earlier->number && !destination->spares_last &&
           (keep > 1 || is_automatic(earlier) != is_automatic(manifest) ||
            is_pinned(destination, earlier->number));
}

bool destination_commit(struct destination *destination, struct manifest *manifest, int keep,
                        struct error *error)
{
    struct arena *arena = &destination->arena;
    const struct manifest *earlier = &destination->earlier;
    bool spares_last = destination->spares_last;
    manifest->number = destination->number;
    keep = keep ? keep : 1 + destination->kept_count;
    if (!dir_sync(path_of(destination, destination->dir), error))
        return false;
    if (keeps_earlier(destination, manifest, keep) &&
        !put_manifest(destination, earlier, kept_name(arena, earlier->number), error))
        return false;
    if (!dir_sync(destination->path, error) ||
        !put_manifest(destination, manifest,
                      spares_last ? kept_name(arena, manifest->number) : MANIFEST_NAME, error))
        return false;
    destination->is_committed = true;
    /* Until then a crash could bring the earlier manifest back, and it needs its files. */
    if (!dir_sync(destination->path, error))
        return false;
    dir_sync(path_of(destination, ".."), &(struct error){0});
    /* The save stands even if this listing fails, and the next one deletes what is left. */
    sweep(destination, spares_last ? earlier : manifest, dir_list(arena, destination->path),
          (struct quota){.is_automatic = is_automatic(manifest), .left = keep - !spares_last});
    return true;
}

void destination_close(struct destination *destination)
{
    if (destination->dir && !destination->is_committed)
        dir_remove(path_of(destination, destination->dir));
    if (destination->lock >= 0) {
        unlink(path_of(destination, LOCK_NAME));
        close(destination->lock);
    }
    arena_free(&destination->arena);
}
