#include "state/convert/catalog.h"

#include "base/text.h"
#include "ps/checkpoint/checksum.h"
#include "ps/checkpoint/saved_file.h"
#include "state/saved_parts.h"

#include <string.h>

enum {
    CHUNK_BYTES = 8 * BLOCK_BYTES
};

/* One file at a time is open, since a save may have more than a process can open. */
struct saved_image {
    struct saved_parts parts;
    struct part_id part;
    struct image_source source;
    struct image image;
};

int save_file_count(const struct manifest *manifest)
{
    return manifest->snapshot.shared_parts + manifest->snapshot.world_size;
}

/* Close its `parts` even if this fails. */
static bool open_image(struct saved_image *saved, const struct manifest *manifest, int file,
                       struct error *error)
{
    const struct saved_snapshot *snapshot = &manifest->snapshot;
    bool is_shared = file < snapshot->shared_parts;
    *saved = (struct saved_image){
        .parts = {.manifest = manifest},
        .part = {.kind = is_shared ? PART_SHARED : PART_RANK,
                 .index = is_shared ? file : file - snapshot->shared_parts,
                 .count = is_shared ? snapshot->shared_parts : snapshot->world_size}};
    /* For its account of a missing file or a wrong length. */
    if (!saved_file_exists(manifest->dir, &snapshot->files[file]) &&
        !saved_file_read(manifest->dir, &snapshot->files[file], (struct saved_file_reader){0},
                         error))
        return false;
    struct reader_setup setup = saved_parts_setup(&saved->parts, 0, snapshot->world_size);
    return setup.open_part(setup.context, saved->part, &saved->source, error) &&
           image_read(&saved->image, &saved->parts.arena, &saved->source, snapshot->id, saved->part,
                      error);
}

/* The catalog */

static struct catalog_tensor describe_whole(struct arena *arena, const struct image *image,
                                            const struct image_entry *entry)
{
    struct catalog_tensor tensor = {.whole = entry->tensor, .bytes = entry->dtype->size};
    lb_tensor *whole = &tensor.whole;
    whole->name = tensor.tied_to = arena_strdup(arena, whole->name);
    memcpy(whole->shape, whole->full_shape, sizeof whole->shape);
    memset(whole->offset, 0, sizeof whole->offset);
    for (int i = 0; i < whole->dims; i++)
        tensor.bytes *= (uint64_t)whole->shape[i];
    /* Empty pieces can have one address without being tied. */
    if (entry->same_as >= 0 && entry->bytes > 0)
        tensor.tied_to = arena_strdup(arena, image->entries[entry->same_as].tensor.name);
    return tensor;
}

static bool is_same_value(const struct catalog_tensor *tensor, const struct image_entry *entry)
{
    const lb_tensor *a = &tensor->whole, *b = &entry->tensor;
    return a->dtype == b->dtype && a->dims == b->dims &&
           !memcmp(a->shape, b->shape, (size_t)a->dims * sizeof *a->shape) &&
           tensor->copies->checksum == entry->checksum;
}

static void add_image(struct state_catalog *catalog, struct arena *arena, json_t *indices,
                      const struct saved_image *saved)
{
    for (int i = 0; i < saved->image.count; i++) {
        const struct image_entry *entry = &saved->image.entries[i];
        const char *name = entry->tensor.name;
        if (text_starts(name, RESERVED_PREFIX))
            continue;
        if (!json_object_get(indices, name)) {
            json_object_set_new(indices, name, json_integer(catalog->count));
            *ARRAY_ADD(arena, catalog->tensors, catalog->count) =
                describe_whole(arena, &saved->image, entry);
        }
        struct catalog_tensor *tensor = &catalog->tensors[json_get_int(indices, name)];
        *ARRAY_ADD(arena, tensor->copies, tensor->copy_count) =
            (struct catalog_copy){.rank = saved->part.kind == PART_RANK ? saved->part.index : 0,
                                  .checksum = entry->checksum};
        tensor->stored_bytes += entry->same_as < 0 ? entry->bytes : 0;
        tensor->differs |=
            !(entry->tensor.flags & (LB_SHARDED | LB_ANY_RANK)) && !is_same_value(tensor, entry);
    }
}

bool catalog_read(struct state_catalog *catalog, struct arena *arena,
                  const struct manifest *manifest, struct error *error)
{
    json_t *indices = json_object();
    bool ok = true;
    *catalog = (struct state_catalog){0};
    for (int i = 0; ok && i < save_file_count(manifest); i++) {
        struct saved_image saved;
        ok = open_image(&saved, manifest, i, error);
        if (ok)
            add_image(catalog, arena, indices, &saved);
        saved_parts_close(&saved.parts);
    }
    json_decref(indices);
    return ok;
}

/* Verifying */

/* Adds its bytes to the file's checksum too. */
static bool read_checksum(const struct image_source *source, const struct image_entry *entry,
                          char *chunk, XXH3_state_t *of_file, uint64_t *checksum,
                          struct error *error)
{
    for (uint64_t at = 0; at < entry->bytes; at += CHUNK_BYTES) {
        uint64_t length = entry->bytes - at < CHUNK_BYTES ? entry->bytes - at : CHUNK_BYTES;
        if (!source->read(source->context, chunk, length, entry->start + at, error))
            return false;
        *checksum += blocks_checksum(chunk, length, at);
        XXH3_64bits_update(of_file, chunk, length);
    }
    return true;
}

static bool verify_image(struct saved_image *saved, const struct saved_file *file,
                         XXH3_state_t *of_file, struct error *error)
{
    const struct image *image = &saved->image;
    struct arena *arena = &saved->parts.arena;
    char *chunk = arena_alloc(arena, CHUNK_BYTES, 1);
    struct strlist damaged = {0};
    XXH3_64bits_update(of_file, image->header, image->header_bytes);
    for (int i = 0; i < image->count; i++) {
        const struct image_entry *entry = &image->entries[i];
        uint64_t checksum = 0;
        if (entry->same_as >= 0)
            continue;
        if (!read_checksum(&saved->source, entry, chunk, of_file, &checksum, error))
            return false;
        if (checksum != entry->checksum)
            strlist_add(arena, &damaged, text_printable_line(arena, entry->tensor.name));
    }
    if (damaged.count > 0)
        return fail(error, ERROR_FAILED, "%s is damaged: %d tensor%s a wrong checksum: %s",
                    saved->source.name, damaged.count, damaged.count == 1 ? " has" : "s have",
                    strlist_join(arena, &damaged, ", "));
    XXH3_64bits_update(of_file,
                       image_trailer(image, arena, saved->parts.manifest->snapshot.id, saved->part),
                       image->bytes - image->trailer_start);
    if (XXH3_64bits_digest(of_file) != file->checksum)
        return fail(error, ERROR_FAILED, "%s is damaged: its checksum is wrong",
                    saved->source.name);
    return true;
}

bool save_file_verify(const struct manifest *manifest, int file, struct error *error)
{
    struct saved_image saved;
    XXH3_state_t of_file;
    XXH3_64bits_reset(&of_file);
    bool ok = open_image(&saved, manifest, file, error) &&
              verify_image(&saved, &manifest->snapshot.files[file], &of_file, error);
    saved_parts_close(&saved.parts);
    return ok;
}
