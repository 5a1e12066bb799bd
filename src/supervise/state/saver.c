#include "supervise/state/saver.h"

#include "ps/checkpoint/checksum.h"
#include "ps/checkpoint/saved_file.h"
#include "ps/wire/long_wait.h"
#include "state/directory.h"
#include "state/image.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    POLL_INTERVAL = 20,
    /* After so many bytes, it looks whether the part is still needed. */
    PIECE_BYTES = 64 * 1024 * 1024,
};

/* What the thread has learned of the directory. */
struct save_progress {
    struct saver *saver;
    uint64_t activity;
    millis changed_at;
    bool has_diverged; /* the wanted snapshot has */
};

static bool is_done(const struct saver *saver, struct snapshot_id id)
{
    return snapshot_compare(saver->saved, id) >= 0;
}

/* Commits whichever snapshot is complete. Sets `is_staged` if `part` is, or is no longer needed. */
static bool look(struct save_progress *progress, const struct saver_part *part, bool *is_staged)
{
    struct saver *saver = progress->saver;
    struct arena arena = {0};
    uint64_t activity = 0;
    bool ok = true;
    *is_staged = false;
    for (int i = 0; ok && i < saver->part_count; i++) {
        struct snapshot_id id = saver->parts[i].id;
        if ((i > 0 && snapshot_equal(id, saver->parts[i - 1].id)) || is_done(saver, id))
            continue;
        struct staging_view view;
        ok = staging_advance(&view, &arena, saver->dir, id, saver->policy, &saver->error);
        activity += view.activity;
        if (view.outcome.result == OFFER_SEALED)
            saver->saved = view.outcome.id;
        if (view.outcome.result == OFFER_DIVERGED && snapshot_equal(id, saver->wanted))
            progress->has_diverged = true;
        *is_staged |= snapshot_equal(id, part->id) && staging_view_has(&view, part->part);
    }
    arena_free(&arena);
    *is_staged |= is_done(saver, part->id);
    saver->progress_at = clock_now();
    if (activity != progress->activity)
        progress->changed_at = clock_now();
    progress->activity = activity;
    return ok && wait_may_continue(&saver->error);
}

/* Memory that has gone bad must not take the place of a good save. */
static bool verify(struct saver *saver, const struct saver_part *part)
{
    struct arena arena = {0};
    struct image image;
    struct image_source source = {.read = image_read_memory,
                                  .context = part->memory,
                                  .bytes = part->bytes,
                                  .name =
                                      arena_printf(&arena, "%s of step %" PRId64 " in memory",
                                                   part_name(&arena, part->part), part->id.step)};
    bool ok = image_read(&image, &arena, &source, part->id, part->part, &saver->error);
    for (int i = 0; ok && i < image.count; i++) {
        const struct image_entry *entry = &image.entries[i];
        ok = image_check_tensor(&source, entry,
                                blocks_checksum(part->memory + entry->start, entry->bytes, 0),
                                &saver->error);
        saver->progress_at = clock_now();
    }
    arena_free(&arena);
    return ok;
}

static bool write_part(struct save_progress *progress, const struct saver_part *part)
{
    struct saver *saver = progress->saver;
    struct staged_file file;
    bool is_staged;
    if (!look(progress, part, &is_staged))
        return false;
    if (is_staged)
        return true;
    if (!verify(saver, part) ||
        !staged_file_open(&file, &saver->arena, saver->dir, part->id, part->part, &saver->error))
        return false;
    struct saved_file written = {.name = strrchr(file.temporary_path, '/') + 1};
    struct saved_file_writer *writer = saved_file_writer_new(file.dir, &written);
    bool ok = true;
    for (uint64_t at = 0; ok && !is_staged && at < part->bytes; at += FILE_CHUNK) {
        size_t length = part->bytes - at < FILE_CHUNK ? part->bytes - at : FILE_CHUNK;
        ok = saved_file_writer_add(writer, part->memory + at, length, &saver->error);
        saver->progress_at = clock_now();
        if (ok && at > 0 && at % PIECE_BYTES == 0)
            ok = look(progress, part, &is_staged);
    }
    ok = saved_file_writer_finish(writer, ok && !is_staged, &saver->error);
    if (ok)
        ok = staged_file_finish(&file, (struct offer){.result = OFFER_SEALED, .id = part->id},
                                written.checksum, &saver->error);
    staged_file_abort(&file);
    /* Whoever commits the save removes the staging directory, under any writer that is late. */
    struct error error = saver->error;
    if (!look(progress, part, &is_staged))
        return false;
    saver->error = error;
    return ok || is_staged;
}

static bool write_parts(struct save_progress *progress, bool is_own)
{
    for (int i = 0; i < progress->saver->part_count; i++) {
        const struct saver_part *part = &progress->saver->parts[i];
        if ((part->is_own || !is_own) && !write_part(progress, part))
            return false;
    }
    return true;
}

static bool save(struct saver *saver)
{
    struct save_progress progress = {.saver = saver, .changed_at = clock_now()};
    if (!write_parts(&progress, true))
        return false;
    for (bool has_taken_over = false; !is_done(saver, saver->wanted);) {
        millis still = clock_now() - progress.changed_at;
        if (progress.has_diverged)
            return fail_for_divergence(saver->wanted, &saver->error);
        if (!has_taken_over && still >= saver->takeover_after) {
            has_taken_over = true;
            if (!write_parts(&progress, false))
                return false;
        } else if (still >= saver->timeout) {
            return fail(&saver->error, ERROR_TIMED_OUT,
                        "other nodes have not written their parts of step %" PRId64,
                        saver->wanted.step);
        } else {
            thread_sleep(&saver->thread, POLL_INTERVAL);
            if (!look(&progress, saver->parts, &(bool){false}))
                return false;
        }
    }
    return true;
}

static void finish(struct saver *saver)
{
    for (int i = 0; i < saver->part_count; i++)
        if (saver->parts[i].memory)
            munmap(saver->parts[i].memory, saver->parts[i].bytes);
    inbox_post(saver->inbox, saver->on_done, saver->context);
}

/* With descriptors of its own, since NFS would flush its files whenever a new worker closed them.
 */
static void *run(void *context)
{
    struct saver *saver = context;
    struct directory_lock lock;
    thread_take_own_descriptors(&(int){inbox_fd(saver->inbox)}, 1);
    wait_set_cancel_flag(&saver->is_cancelled);
    if (directory_lock(&lock, saver->dir, saver->job, saver->timeout, false, &saver->error)) {
        if (save(saver))
            saver->error = (struct error){0};
        close(lock.fd);
    }
    finish(saver);
    return NULL;
}

static int compare_parts(const void *a, const void *b)
{
    return snapshot_compare(((const struct saver_part *)b)->id, ((const struct saver_part *)a)->id);
}

void saver_start(struct saver *saver)
{
    saver->progress_at = clock_now();
    array_sort(saver->parts, saver->part_count, sizeof *saver->parts, compare_parts);
    bool ok = true;
    for (int i = 0; ok && i < saver->part_count; i++) {
        struct saver_part *part = &saver->parts[i];
        char *memory = mmap(NULL, part->bytes, PROT_READ, MAP_SHARED, part->slot->fd, 0);
        ok = memory != MAP_FAILED;
        part->memory = ok ? memory : NULL;
        if (ok)
            madvise(memory, part->bytes, MADV_DONTFORK);
    }
    if (ok && thread_start(&saver->thread, run, saver))
        return;
    error_set(&saver->error, ERROR_FAILED, "cannot start the save: %s", strerror(errno));
    finish(saver);
}
