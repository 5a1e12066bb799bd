#include "ps/checkpoint/destination.h"

#include "base/files.h"
#include "base/say.h"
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

struct strlist destination_list_kept(struct arena *arena, const char *path)
{
    return kept_among(arena, path, folder_list(arena, path));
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
            return fail(error, STATUS_TIMED_OUT, "another job is still saving to %s",
                        destination->path);
        if (wait_is_news(&wait))
            say(SAY_INFO, "waiting for another job's save to %s", destination->path);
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
}

/* There may be a thousand, and each takes far more memory than its files' names do. */
static bool add_kept_files(struct arena *arena, struct strlist *names, const char *path)
{
    struct arena own = {0};
    struct manifest manifest;
    bool is_good = manifest_read(&manifest, &own, path, &(struct error){0}) == MANIFEST_GOOD;
    add_files(arena, names, &manifest);
    arena_free(&own);
    return is_good;
}

static int by_text(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void sweep_folder(struct destination *destination, const char *folder,
                         const struct strlist *needed)
{
    struct stat status;
    const char *path = path_of(destination, folder);
    if (lstat(path, &status) != 0 || !S_ISDIR(status.st_mode))
        return;
    struct strlist files = folder_list(&destination->arena, path);
    for (int i = 0; i < files.count; i++) {
        const char *name = arena_printf(&destination->arena, "%s/%s", folder, files.items[i]);
        if (!bsearch(&name, needed->items, (size_t)needed->count, sizeof name, by_text))
            unlink(path_of(destination, name));
    }
    rmdir(path);
}

/* Deletes the files that no manifest needs. If one cannot be read, there is no telling which.
 * One listing gives both the manifests and the files, so one that fails costs nothing. */
static void sweep(struct destination *destination, const struct manifest *latest)
{
    struct arena *arena = &destination->arena;
    struct strlist needed = {0};
    struct strlist names = folder_list(arena, destination->path);
    struct strlist kept = kept_among(arena, destination->path, names);
    strlist_add(arena, &needed, MANIFEST_NAME);
    add_files(arena, &needed, latest);
    for (int i = 0; i < kept.count; i++)
        if (!add_kept_files(arena, &needed, kept.items[i]))
            return;
    qsort(needed.items, (size_t)needed.count, sizeof *needed.items, by_text);
    int pin = open(destination->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool is_being_read = pin >= 0 && flock(pin, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    for (int i = 0; !is_being_read && i < names.count; i++)
        if (save_folder_number(names.items[i]))
            sweep_folder(destination, names.items[i], &needed);
    checkpoint_unpin(pin);
}

int checkpoint_pin(const char *path)
{
    struct arena arena = {0};
    int pin = open(manifest_folder(&arena, path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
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

static int highest_number(struct destination *destination)
{
    struct strlist names = folder_list(&destination->arena, destination->path);
    int highest = 0;
    for (int i = 0; i < names.count; i++) {
        int number =
            save_folder_number(names.items[i]) + kept_number(&destination->arena, names.items[i]);
        highest = number > highest ? number : highest;
    }
    return highest;
}

bool destination_open(struct destination *destination, const char *path, millis patience,
                      struct error *error)
{
    *destination = (struct destination){.path = path, .lock = -1};
    if (!folder_make(path, 0777))
        return fail_to_write(path, error);
    if (!take_lock(destination, patience, error))
        return false;
    struct manifest *earlier = &destination->earlier;
    enum manifest_state state = manifest_read(earlier, &destination->arena, path, error);
    if (state == MANIFEST_NEWER)
        return false;
    destination->is_unreadable = state == MANIFEST_DAMAGED;
    if (state != MANIFEST_DAMAGED) /* what failed saves have left may be filling the disk */
        sweep(destination, earlier);
    int highest = highest_number(destination);
    if (state == MANIFEST_DAMAGED && highest == 0)
        return refuse(error,
                      "%s has a " MANIFEST_NAME " that is not Longboat's; save to another folder",
                      path);
    destination->number = (earlier->number > highest ? earlier->number : highest) + 1;
    const char *folder = save_folder_name(&destination->arena, destination->number);
    if (mkdir(path_of(destination, folder), 0777) != 0)
        return fail_to_write(path, error);
    destination->folder = folder;
    return true;
}

/* It is written in the save's folder, so that it goes with that if the save fails. */
static bool put_manifest(struct destination *destination, const struct manifest *manifest,
                         const char *name, struct error *error)
{
    const char *text = manifest_format(manifest, &destination->arena);
    if (strlen(text) > LONGEST_MANIFEST)
        return refuse(error, "the manifest would be longer than 256 MiB; save fewer tables at "
                             "once, or not incrementally");
    struct saved_file draft = {arena_printf(&destination->arena, "%s/draft", destination->folder)};
    struct file_writer *writer = file_writer_new(destination->path, &draft);
    return file_writer_finish(writer, file_writer_add(writer, text, strlen(text), error), error) &&
           (rename(path_of(destination, draft.name), path_of(destination, name)) == 0 ||
            fail_to_write(path_of(destination, name), error));
}

static void drop_old_manifests(struct destination *destination, int keep)
{
    struct strlist kept = destination_list_kept(&destination->arena, destination->path);
    for (int i = 0; i < kept.count && kept.count - i >= keep; i++)
        unlink(kept.items[i]);
}

bool destination_commit(struct destination *destination, struct manifest *manifest, int keep,
                        struct error *error)
{
    const struct manifest *earlier = &destination->earlier;
    manifest->number = destination->number;
    int kept = keep ? 0 : destination_list_kept(&destination->arena, destination->path).count;
    bool may_drop = keep || kept; /* that none is kept may only mean that the listing failed */
    keep = keep ? keep : 1 + kept;
    if (!folder_sync(path_of(destination, destination->folder), error) ||
        (keep > 1 && earlier->number &&
         !put_manifest(destination, earlier, kept_name(&destination->arena, earlier->number),
                       error)) ||
        !folder_sync(destination->path, error) ||
        !put_manifest(destination, manifest, MANIFEST_NAME, error))
        return false;
    destination->is_committed = true;
    /* Until then a crash could bring the earlier manifest back, and it needs its files. */
    if (!folder_sync(destination->path, error))
        return false;
    folder_sync(path_of(destination, ".."), &(struct error){0});
    if (may_drop)
        drop_old_manifests(destination, keep);
    sweep(destination, manifest);
    return true;
}

void destination_close(struct destination *destination)
{
    if (destination->folder && !destination->is_committed)
        folder_remove(path_of(destination, destination->folder));
    if (destination->lock >= 0) {
        unlink(path_of(destination, LOCK_NAME));
        close(destination->lock);
    }
    arena_free(&destination->arena);
}
