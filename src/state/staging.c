#include "state/staging.h"

#include "base/files.h"
#include "base/random.h"
#include "base/text.h"
#include "ps/checkpoint/save_txn.h"
#include "ps/checkpoint/saved_file.h"
#include "state/directory.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define STAGING_PREFIX "staging-"

enum {
    /* For another writer's commit. The caller tries again. */
    LOCK_TIMEOUT = 1000,
    TEMPORARY_LETTERS = 8,
};

/* Names are a word and then numbers in hex, each after a dash. */
static bool parse_name(const char *name, const char *word, uint64_t *numbers, int count)
{
    if (!text_starts(name, word))
        return false;
    name += strlen(word);
    for (int i = 0; i < count; i++) {
        char *end;
        numbers[i] = strtoull(name, &end, 16);
        if (end == name || *end != (i + 1 < count ? '-' : '\0'))
            return false;
        name = end + 1;
    }
    return true;
}

static const char *staging_path(struct arena *arena, const char *dir, struct snapshot_id id)
{
    return arena_printf(arena, "%s/" STAGING_PREFIX "%" PRIx64 "-%" PRIx64 "-%" PRIx64, dir,
                        (uint64_t)id.run, (uint64_t)id.step, id.nonce);
}

static bool parse_staging_name(const char *name, struct snapshot_id *id)
{
    uint64_t numbers[3];
    if (!parse_name(name, STAGING_PREFIX, numbers, COUNT_OF(numbers)))
        return false;
    *id = (struct snapshot_id){
        .run = (int64_t)numbers[0], .step = (int64_t)numbers[1], .nonce = numbers[2]};
    return true;
}

struct staged_part {
    const char *name;
    struct part_id part;
    struct offer offer;
    uint64_t checksum, bytes;
};

static const char *part_file_name(struct arena *arena, struct part_id part, struct offer offer,
                                  uint64_t checksum)
{
    return arena_printf(arena, "part-%x-%x-%x-%x-%" PRIx64 "-%" PRIx64 "-%" PRIx64, part.kind,
                        (unsigned)part.index, (unsigned)part.count, offer.result,
                        offer.id.fingerprint, (uint64_t)offer.next_step, checksum);
}

static bool parse_part_name(const char *name, struct snapshot_id id, struct staged_part *staged)
{
    enum {
        KIND,
        INDEX,
        PARTS,
        RESULT,
        FINGERPRINT,
        NEXT_STEP,
        CHECKSUM,
        NUMBER_COUNT
    };
    uint64_t numbers[NUMBER_COUNT];
    if (!parse_name(name, "part-", numbers, NUMBER_COUNT) || numbers[KIND] >= PART_KIND_COUNT ||
        numbers[PARTS] > MAX_WORLD_SIZE || numbers[INDEX] >= numbers[PARTS] ||
        numbers[RESULT] == OFFER_NONE || numbers[RESULT] >= OFFER_RESULT_COUNT ||
        numbers[NEXT_STEP] > INT64_MAX / 2)
        return false;
    id.fingerprint = numbers[FINGERPRINT];
    *staged = (struct staged_part){.name = name,
                                   .part = {.kind = (enum part_kind)numbers[KIND],
                                            .index = (int)numbers[INDEX],
                                            .count = (int)numbers[PARTS]},
                                   .offer = {.result = (enum offer_result)numbers[RESULT],
                                             .id = id,
                                             .next_step = (int64_t)numbers[NEXT_STEP]},
                                   .checksum = numbers[CHECKSUM]};
    return true;
}

/* Writing a part */

bool staged_file_open(struct staged_file *file, struct arena *arena, const char *dir,
                      struct snapshot_id id, struct part_id part, struct error *error)
{
    *file = (struct staged_file){.dir = staging_path(arena, dir, id), .part = part, .fd = -1};
    file->temporary_path =
        arena_printf(arena, "%s/writing-%s", file->dir, random_letters(arena, TEMPORARY_LETTERS));
    if (dir_make(file->dir, 0777))
        file->fd = open(file->temporary_path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file->fd < 0)
        return fail_to_write(dir, error);
    return true;
}

void staged_file_abort(struct staged_file *file)
{
    if (file->fd < 0)
        return;
    close(file->fd);
    file->fd = -1;
    unlink(file->temporary_path);
    rmdir(file->dir);
}

bool staged_file_finish(struct staged_file *file, struct offer offer, uint64_t checksum,
                        struct error *error)
{
    struct arena arena = {0};
    const char *path = arena_printf(&arena, "%s/%s", file->dir,
                                    part_file_name(&arena, file->part, offer, checksum));
    bool ok = (offer.result == OFFER_SEALED ? fsync(file->fd) : ftruncate(file->fd, 0)) == 0;
    /* It is gone if another writer has committed this save or a newer one. */
    if (ok && rename(file->temporary_path, path) != 0 && errno != ENOENT)
        ok = false;
    if (!ok)
        fail_to_write(file->temporary_path, error);
    staged_file_abort(file);
    arena_free(&arena);
    return ok;
}

/* Committing */

struct staging_dir {
    struct arena *arena;
    const char *dir, *path;
    struct snapshot_id id;
    struct staged_part *parts;
    int count;
    uint64_t activity;
};

static void read_staging(struct staging_dir *staging)
{
    struct strlist names = dir_list(staging->arena, staging->path);
    staging->parts = arena_alloc(staging->arena, (size_t)names.count, sizeof *staging->parts);
    staging->count = 0;
    staging->activity = 0;
    for (int i = 0; i < names.count; i++) {
        /* Opening a file makes NFS fetch its size again. */
        int fd = open(arena_printf(staging->arena, "%s/%s", staging->path, names.items[i]),
                      O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        if (fd < 0)
            continue;
        off_t bytes = lseek(fd, 0, SEEK_END);
        close(fd);
        staging->activity += (uint64_t)bytes + 1;
        if (parse_part_name(names.items[i], staging->id, &staging->parts[staging->count])) {
            staging->parts[staging->count++].bytes = (uint64_t)bytes;
            staging->activity++;
        }
    }
}

/* One file for each of the `count` parts of that kind, sealed if there is a choice; or NULL. */
static struct staged_part *complete_set(const struct staging_dir *staging, enum part_kind kind,
                                        int count)
{
    if (count > staging->count)
        return NULL;
    struct staged_part *set = arena_alloc(staging->arena, (size_t)count, sizeof *set);
    int found = 0;
    for (int i = 0; i < staging->count; i++) {
        const struct staged_part *staged = &staging->parts[i];
        if (staged->part.kind != kind || staged->part.count != count)
            continue;
        struct staged_part *chosen = &set[staged->part.index];
        found += !chosen->name;
        if (chosen->offer.result != OFFER_SEALED)
            *chosen = *staged;
    }
    return found == count ? set : NULL;
}

/* Merges the offers, and sets `sets` to the files of a save. OFFER_NONE if parts are missing. */
static struct offer find_outcome(const struct staging_dir *staging,
                                 struct staged_part *sets[PART_KIND_COUNT])
{
    sets[PART_SHARED] = sets[PART_RANK] = NULL;
    for (int i = 0; i < staging->count; i++) {
        struct part_id part = staging->parts[i].part;
        if (part.index == 0 && !sets[part.kind])
            sets[part.kind] = complete_set(staging, part.kind, part.count);
    }
    struct offer outcome = {0};
    for (int kind = 0; sets[PART_SHARED] && sets[PART_RANK] && kind < PART_KIND_COUNT; kind++)
        for (int i = 0; i < sets[kind]->part.count; i++)
            offer_merge(&outcome, sets[kind][i].offer);
    return outcome;
}

static bool is_saved(const struct staging_dir *staging, const struct manifest *last,
                     struct save_policy policy, struct offer *outcome)
{
    struct manifest extra;
    if (policy.is_extra &&
        directory_find(&extra, staging->arena, staging->dir, staging->id, &(struct error){0}))
        last = &extra;
    if (snapshot_compare(last->snapshot.id, staging->id) < 0)
        return false;
    *outcome = (struct offer){
        .result = OFFER_SEALED, .id = last->snapshot.id, .next_step = last->snapshot.next_step};
    return true;
}

static void remove_staging_up_to(const struct staging_dir *staging)
{
    struct strlist names = dir_list(staging->arena, staging->dir);
    struct snapshot_id id;
    for (int i = 0; i < names.count; i++)
        if (parse_staging_name(names.items[i], &id) &&
            (snapshot_compare(id, staging->id) <= 0 ||
             (id.run == staging->id.run && id.nonce != staging->id.nonce)))
            dir_remove(arena_printf(staging->arena, "%s/%s", staging->dir, names.items[i]));
}

/* Under the directory's lock, so it looks again. */
static bool commit(struct staging_dir *staging, struct save_txn *txn, struct save_policy policy,
                   struct offer *outcome, struct error *error)
{
    struct arena *arena = staging->arena;
    struct staged_part *sets[PART_KIND_COUNT];
    if (is_saved(staging, &txn->earlier, policy, outcome))
        return true;
    read_staging(staging);
    *outcome = find_outcome(staging, sets);
    if (outcome->result != OFFER_SEALED)
        return true;
    txn->keeps_last = policy.is_extra && txn->earlier.number;
    struct manifest manifest = {.time = clock_wall(),
                                .origin = txn->keeps_last ? ORIGIN_EXTRA : ORIGIN_AUTOMATIC,
                                .snapshot = {.id = outcome->id,
                                             .shared_parts = sets[PART_SHARED]->part.count,
                                             .world_size = sets[PART_RANK]->part.count,
                                             .next_step = outcome->next_step}};
    int count = 0;
    for (int kind = 0; kind < PART_KIND_COUNT; kind++) {
        for (int i = 0; i < sets[kind]->part.count; i++) {
            const struct staged_part *staged = &sets[kind][i];
            const char *name =
                arena_printf(arena, "%s/%s.safetensors", txn->dir, part_name(arena, staged->part));
            *ARRAY_ADD(arena, manifest.snapshot.files, count) = (struct saved_file){
                .name = name, .bytes = staged->bytes, .checksum = staged->checksum};
            const char *to = arena_printf(arena, "%s/%s", staging->dir, name);
            if (rename(arena_printf(arena, "%s/%s", staging->path, staged->name), to) != 0)
                return fail_to_write(to, error);
        }
    }
    if (!save_txn_commit(txn, &manifest, policy.keep, error))
        return false;
    remove_staging_up_to(staging);
    return true;
}

bool staging_advance(struct staging_view *view, struct arena *arena, const char *dir,
                     struct snapshot_id id, struct save_policy policy, struct error *error)
{
    struct staging_dir staging = {
        .arena = arena, .dir = dir, .path = staging_path(arena, dir, id), .id = id};
    struct manifest last;
    *view = (struct staging_view){0};
    manifest_read(&last, arena, dir, &(struct error){0});
    if (is_saved(&staging, &last, policy, &view->outcome)) {
        dir_remove(staging.path);
        return true;
    }
    read_staging(&staging);
    view->activity = staging.activity;
    for (int i = 0; i < staging.count; i++)
        *ARRAY_ADD(arena, view->parts, view->part_count) = staging.parts[i].part;
    struct staged_part *sets[PART_KIND_COUNT];
    view->outcome = find_outcome(&staging, sets);
    if (view->outcome.result != OFFER_SEALED)
        return true;
    struct save_txn txn;
    view->outcome = (struct offer){0};
    bool ok = save_txn_begin(&txn, dir, LOCK_TIMEOUT, error);
    if (ok)
        ok = commit(&staging, &txn, policy, &view->outcome, error);
    save_txn_close(&txn);
    return ok || error->kind == ERROR_TIMED_OUT;
}

bool staging_view_has(const struct staging_view *view, struct part_id part)
{
    for (int i = 0; i < view->part_count; i++)
        if (part_equal(view->parts[i], part))
            return true;
    return false;
}

bool fail_for_divergence(struct snapshot_id id, struct error *error)
{
    return fail(error, ERROR_FAILED,
                "step %" PRId64 " cannot be saved, since the replicated tensors differ between "
                "ranks; change them alike on all ranks",
                id.step);
}

void staging_remove(const char *dir, struct snapshot_id id)
{
    struct arena arena = {0};
    dir_remove(staging_path(&arena, dir, id));
    arena_free(&arena);
}

void staging_forget_rank(const char *dir, uint64_t nonce, int rank)
{
    struct arena arena = {0};
    struct strlist names = dir_list(&arena, dir);
    for (int i = 0; i < names.count; i++) {
        struct staging_dir staging = {.arena = &arena,
                                      .path = arena_printf(&arena, "%s/%s", dir, names.items[i])};
        if (!parse_staging_name(names.items[i], &staging.id) || staging.id.nonce != nonce)
            continue;
        read_staging(&staging);
        for (int j = 0; j < staging.count; j++)
            if (staging.parts[j].part.index == rank)
                unlink(arena_printf(&arena, "%s/%s", staging.path, staging.parts[j].name));
    }
    arena_free(&arena);
}
