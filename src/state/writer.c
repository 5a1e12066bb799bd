#include "state/writer.h"

#include "base/text.h"
#include "ps/checkpoint/checksum.h"
#include "ps/checkpoint/saved_file.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* The metadata is padded, so that the layout seldom changes with its length. */
    METADATA_UNIT = 4096,
    SAMPLE_BYTES = 64,
    MAX_GPU_SAMPLES = 8,
    BOUNCE_BYTES = 64 * BLOCK_BYTES,
    /* Private flags of a planned entry. */
    IS_UNVERIFIED = 1 << 16,
    IS_QUEUED = 1 << 17, /* it is copied by the GPU, and its checksum follows in writer_seal() */
};

void writer_init(struct snapshot_writer *writer, struct part_id shared, struct part_id own)
{
    *writer = (struct snapshot_writer){.metadata = xstrdup(""),
                                       .verified = json_object(),
                                       .parts = {shared, own},
                                       .shares_replicated = true};
}

void writer_free(struct snapshot_writer *writer)
{
    cuda_copier_close(&writer->cuda);
    arena_free(&writer->tensors_arena);
    arena_free(&writer->plan_arena);
    json_decref(writer->verified);
    free(writer->metadata);
}

/* The tensors */

static bool have_same_bytes(const lb_tensor *a, const lb_tensor *b)
{
    size_t size = (size_t)a->dims * sizeof *a->shape;
    return a->dtype == b->dtype && a->dims == b->dims && !memcmp(a->shape, b->shape, size) &&
           (a->flags | LB_MODEL) == (b->flags | LB_MODEL);
}

static bool add_tensor(struct image_entry *entries, int index, const lb_tensor *tensor,
                       json_t *seen, struct arena *arena, struct error *error)
{
    struct image_entry *entry = &entries[index];
    if (!image_entry_init(entry, tensor, error))
        return false;
    if (text_starts(tensor->name, RESERVED_PREFIX))
        return fail_invalid(error, "%s: names that start with " RESERVED_PREFIX " are reserved",
                            tensor->name);
    if (json_object_get(seen, tensor->name))
        return fail_invalid(error, "two tensors are named %s", tensor->name);
    if (!tensor->data && entry->bytes > 0)
        return fail_invalid(error, "%s has no data", tensor->name);
    if (tensor->flags < 0 || tensor->flags >= LB_CUDA << 1 ||
        ((tensor->flags & LB_SHARDED) && (tensor->flags & LB_REPLICATED)))
        return fail_invalid(error, "%s has flags that are unknown, or that exclude each other",
                            tensor->name);
    entry->tensor.name = arena_strdup(arena, tensor->name);
    json_object_set_new(seen, tensor->name, json_true());
    if (entry->bytes == 0) {
        entry->tensor.flags &= ~LB_CUDA;
        return true;
    }
    const char *address = arena_printf(arena, RESERVED_PREFIX "%p", tensor->data);
    const json_t *earlier = json_object_get(seen, address);
    if (!earlier)
        json_object_set_new(seen, address, json_integer(index));
    else if (have_same_bytes(&entries[json_integer_value(earlier)].tensor, &entry->tensor))
        entry->same_as = (int)json_integer_value(earlier);
    return true;
}

bool writer_set_tensors(struct snapshot_writer *writer, const lb_tensor *tensors, size_t count,
                        struct error *error)
{
    if (count > MAX_TENSORS)
        return fail_invalid(error, "a rank may have up to %d tensors", MAX_TENSORS);
    struct arena arena = {0};
    struct image_entry *entries = arena_alloc(&arena, count, sizeof *entries);
    json_t *seen = json_object();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = add_tensor(entries, (int)i, &tensors[i], seen, &arena, error);
    json_decref(seen);
    if (!ok) {
        arena_free(&arena);
        return false;
    }
    arena_free(&writer->tensors_arena);
    writer->tensors_arena = arena;
    writer->tensors = entries;
    writer->tensor_count = (int)count;
    writer->is_planned = false;
    return true;
}

void writer_set_metadata(struct snapshot_writer *writer, const char *json)
{
    free(writer->metadata);
    writer->metadata = xstrdup(json);
}

void writer_stop_sharing(struct snapshot_writer *writer)
{
    writer->is_planned &= !writer->shares_replicated;
    writer->shares_replicated = false;
}

void writer_trust(struct snapshot_writer *writer, const char *name)
{
    json_object_set_new(writer->verified, name, json_true());
}

/* The plan */

static bool is_shared(const struct snapshot_writer *writer, const struct image_entry *entry)
{
    return writer->shares_replicated && (entry->tensor.flags & LB_REPLICATED);
}

/* The largest first, and then by name, so that all ranks have one order. */
static int compare_for_sharing(const void *a, const void *b)
{
    const struct image_entry *x = *(const struct image_entry *const *)a;
    const struct image_entry *y = *(const struct image_entry *const *)b;
    return x->bytes != y->bytes ? COMPARE(y->bytes, x->bytes)
                                : strcmp(x->tensor.name, y->tensor.name);
}

/* Returns for each tensor whether it is in this rank's shared part. Each goes to the part that is
 * the smallest so far. */
static bool *share_out(struct snapshot_writer *writer)
{
    struct arena *arena = &writer->plan_arena;
    struct part_id own = writer->parts[PART_SHARED];
    const struct image_entry **sorted = NULL;
    int count = 0;
    writer->layout_hash = 0;
    for (int i = 0; i < writer->tensor_count; i++) {
        const struct image_entry *entry = &writer->tensors[i];
        if (!is_shared(writer, entry))
            continue;
        writer->layout_hash += XXH3_64bits_withSeed(entry->tensor.name, strlen(entry->tensor.name),
                                                    entry->bytes * 2 + (entry->same_as < 0));
        if (entry->same_as < 0)
            *ARRAY_ADD(arena, sorted, count) = entry;
    }
    array_sort(sorted, count, sizeof(const struct image_entry *), compare_for_sharing);
    uint64_t *sizes = arena_alloc(arena, (size_t)own.count, sizeof *sizes);
    bool *is_own = arena_alloc(arena, (size_t)writer->tensor_count, sizeof *is_own);
    for (int i = 0; i < count; i++) {
        int smallest = 0;
        for (int part = 1; part < own.count; part++)
            smallest = sizes[part] < sizes[smallest] ? part : smallest;
        sizes[smallest] += sorted[i]->bytes;
        is_own[sorted[i] - writer->tensors] = smallest == own.index;
    }
    return is_own;
}

/* Even if this rank copies none of them, since it samples them for the fingerprint. */
static bool open_copier_for_gpu_tensors(struct snapshot_writer *writer, struct error *error)
{
    for (int i = 0; !writer->cuda.context && i < writer->tensor_count; i++) {
        const lb_tensor *tensor = &writer->tensors[i].tensor;
        if (!(tensor->flags & LB_CUDA))
            continue;
        int device = cuda_device_of(tensor->data, error);
        if (device < 0 || !cuda_copier_open(&writer->cuda, device, error))
            return false;
    }
    return true;
}

static bool plan_entry(struct snapshot_writer *writer, struct image_entry *entry,
                       struct error *error)
{
    lb_tensor *tensor = &entry->tensor;
    const json_t *verified = json_object_get(writer->verified, tensor->name);
    if ((tensor->flags & LB_BACKGROUND) && !verified && entry->same_as < 0)
        tensor->flags |= IS_UNVERIFIED;
    if (!json_is_true(verified))
        tensor->flags &= ~LB_BACKGROUND;
    writer->has_unverified |= tensor->flags & IS_UNVERIFIED;
    if (tensor->flags & LB_CUDA) {
        int device = cuda_device_of(tensor->data, error);
        if (device < 0)
            return false;
        /* The script's stream says nothing of the work on another device. */
        if (device != writer->cuda.device)
            tensor->flags &= ~(LB_BACKGROUND | IS_UNVERIFIED);
        else
            tensor->flags |= IS_QUEUED;
    } else if ((tensor->flags & LB_BACKGROUND) && entry->bytes > writer->largest_background_bytes) {
        writer->largest_background_bytes = entry->bytes;
    }
    return true;
}

static struct image_entry *metadata_entry(struct snapshot_writer *writer)
{
    return &writer->images[PART_RANK].entries[writer->images[PART_RANK].count - 1];
}

static bool add_metadata_entry(struct snapshot_writer *writer, struct error *error)
{
    size_t bytes = (strlen(writer->metadata) * 9 / 8 / METADATA_UNIT + 1) * METADATA_UNIT;
    lb_tensor tensor = {.name = METADATA_TENSOR,
                        .dtype = "U8",
                        .data = arena_alloc(&writer->plan_arena, bytes, 1),
                        .flags = LB_ANY_RANK,
                        .dims = 1,
                        .shape = {(int64_t)bytes}};
    writer->images[PART_RANK].count++;
    return image_entry_init(metadata_entry(writer), &tensor, error);
}

static bool make_plan(struct snapshot_writer *writer, struct error *error)
{
    struct arena *arena = &writer->plan_arena;
    size_t count = (size_t)writer->tensor_count;
    arena_free(arena);
    for (int kind = 0; kind < PART_KIND_COUNT; kind++)
        writer->images[kind] =
            (struct image){.entries = arena_alloc(arena, count + 1, sizeof(struct image_entry))};
    writer->largest_background_bytes = 0;
    writer->has_unverified = false;
    const bool *is_own = share_out(writer);
    int *positions = arena_alloc(arena, count, sizeof *positions);
    /* The widest types come first, so that each tensor is aligned with no gap before it. */
    for (size_t size = sizeof(uint64_t); size > 0; size /= 2) {
        for (int i = 0; i < writer->tensor_count; i++) {
            struct image_entry entry = writer->tensors[i];
            bool shared = is_shared(writer, &entry);
            if (entry.dtype->size != size ||
                (shared && !is_own[entry.same_as < 0 ? i : entry.same_as]))
                continue;
            if (!plan_entry(writer, &entry, error))
                return false;
            struct image *image = &writer->images[shared ? PART_SHARED : PART_RANK];
            entry.same_as = entry.same_as < 0 ? -1 : positions[entry.same_as];
            positions[i] = image->count;
            image->entries[image->count++] = entry;
        }
    }
    if (!add_metadata_entry(writer, error))
        return false;
    for (int kind = 0; kind < PART_KIND_COUNT; kind++)
        if (!image_lay_out(&writer->images[kind], arena, error))
            return false;
    return true;
}

bool writer_plan(struct snapshot_writer *writer, struct error *error)
{
    size_t length = strlen(writer->metadata);
    if (!writer->is_planned || length > metadata_entry(writer)->bytes)
        writer->is_planned = open_copier_for_gpu_tensors(writer, error) && make_plan(writer, error);
    if (!writer->is_planned)
        return false;
    struct image_entry *entry = metadata_entry(writer);
    memcpy(entry->tensor.data, writer->metadata, length);
    memset((char *)entry->tensor.data + length, ' ', entry->bytes - length);
    return true;
}

/* Copying */

static bool put(const struct write_target *target, uint64_t at, const char *data, size_t length,
                struct error *error)
{
    if (target->memory) {
        block_copy(target->memory + at, data, length);
        return true;
    }
    for (size_t done = 0; done < length;) {
        ssize_t written = pwrite(target->fd, data + done, length - done, (off_t)(at + done));
        if (written < 0 && errno != EINTR)
            return fail_to_write(target->name, error);
        done += written > 0 ? (size_t)written : 0;
    }
    return true;
}

/* For `bytes` of the entry from `at` on, which are at `data` on the host. With no target it only
 * adds to the checksum. */
static bool take_bytes(struct snapshot_writer *writer, const struct write_target *target,
                       struct image_entry *entry, const char *data, uint64_t bytes, uint64_t at,
                       struct error *error)
{
    for (uint64_t done = 0; done < bytes; done += BLOCK_BYTES) {
        size_t length = block_length(bytes, done);
        if (target && !put(target, entry->start + at + done, data + done, length, error))
            return false;
        entry->checksum += blocks_checksum(data + done, length, at + done);
        if ((entry->tensor.flags & LB_FINITE) &&
            !block_is_finite(data + done, length, entry->dtype))
            writer->not_finite = entry->tensor.name;
    }
    return true;
}

static bool take_tensor(struct snapshot_writer *writer, const struct write_target *target,
                        struct image_entry *entry, struct error *error)
{
    const char *data = entry->tensor.data;
    entry->checksum = 0;
    if (!(entry->tensor.flags & LB_CUDA))
        return take_bytes(writer, target, entry, data, entry->bytes, 0, error);
    char *bounce = xrealloc(NULL, BOUNCE_BYTES);
    bool ok = true;
    for (uint64_t at = 0; ok && at < entry->bytes; at += BOUNCE_BYTES) {
        size_t length = entry->bytes - at < BOUNCE_BYTES ? entry->bytes - at : BOUNCE_BYTES;
        ok = cuda_read(bounce, data + at, length, error);
        if (ok)
            ok = take_bytes(writer, target, entry, bounce, length, at, error);
    }
    free(bounce);
    return ok;
}

static bool is_queued(const struct write_target *target, const struct image_entry *entry)
{
    return target->memory && (entry->tensor.flags & IS_QUEUED) && entry->same_as < 0;
}

static bool copy_entries(struct snapshot_writer *writer, bool is_background, struct error *error)
{
    void *stream = is_background ? writer->cuda.side_stream : writer->stream;
    for (int kind = 0; kind < PART_KIND_COUNT; kind++) {
        const struct write_target *target = &writer->targets[kind];
        for (int i = 0; i < writer->images[kind].count; i++) {
            struct image_entry *entry = &writer->images[kind].entries[i];
            if (entry->same_as >= 0 || is_background != !!(entry->tensor.flags & LB_BACKGROUND))
                continue;
            bool ok = is_queued(target, entry)
                          ? cuda_queue_copy(&writer->cuda, stream, target->memory + entry->start,
                                            entry->tensor.data, entry->bytes, error)
                          : take_tensor(writer, target, entry, error);
            if (!ok)
                return false;
        }
    }
    return true;
}

static size_t sample_length(const struct image_entry *entry)
{
    return entry->bytes < SAMPLE_BYTES ? entry->bytes : SAMPLE_BYTES;
}

bool writer_copy_at_once(struct snapshot_writer *writer,
                         const struct write_target targets[PART_KIND_COUNT], struct error *error)
{
    memcpy(writer->targets, targets, sizeof writer->targets);
    writer->not_finite = NULL;
    writer->fingerprint = writer->layout_hash;
    for (int i = 0; i < writer->tensor_count; i++) {
        const struct image_entry *entry = &writer->tensors[i];
        if (is_shared(writer, entry) && !(entry->tensor.flags & LB_CUDA))
            writer->fingerprint += XXH3_64bits(entry->tensor.data, sample_length(entry));
    }
    if (!copy_entries(writer, false, error))
        return false;
    return !writer->cuda.context || cuda_follow(&writer->cuda, writer->stream, error);
}

/* Each takes a round trip to the device, so only a few are read. They are spread over the list. */
static bool sample_gpu_tensors(struct snapshot_writer *writer, struct error *error)
{
    int stride = writer->tensor_count / MAX_GPU_SAMPLES + 1;
    for (int i = 0; i < writer->tensor_count; i += stride) {
        const struct image_entry *entry = &writer->tensors[i];
        int flags = entry->tensor.flags;
        if (!is_shared(writer, entry) || !(flags & LB_CUDA) || !(flags & LB_BACKGROUND) ||
            cuda_device_of(entry->tensor.data, error) != writer->cuda.device)
            continue;
        char sample[SAMPLE_BYTES];
        if (!cuda_queue_copy(&writer->cuda, writer->cuda.side_stream, sample, entry->tensor.data,
                             sample_length(entry), error) ||
            !cuda_await_copies(&writer->cuda, error))
            return false;
        writer->fingerprint += XXH3_64bits(sample, sample_length(entry));
    }
    return true;
}

bool writer_copy_background(struct snapshot_writer *writer, struct error *error)
{
    if (!copy_entries(writer, true, error))
        return false;
    if (!writer->cuda.context)
        return true;
    if (!cuda_await_copies(&writer->cuda, error))
        return false;
    return writer->parts[PART_RANK].count == 1 || sample_gpu_tensors(writer, error);
}

bool writer_seal(struct snapshot_writer *writer, struct snapshot_id *id, struct error *error)
{
    struct arena arena = {0};
    bool ok = true;
    id->fingerprint = writer->fingerprint;
    for (int kind = 0; ok && kind < PART_KIND_COUNT; kind++) {
        const struct write_target *target = &writer->targets[kind];
        struct image *image = &writer->images[kind];
        for (int i = 0; i < image->count; i++) {
            struct image_entry *entry = &image->entries[i];
            if (!is_queued(target, entry))
                continue;
            entry->checksum = 0;
            take_bytes(writer, NULL, entry, target->memory + entry->start, entry->bytes, 0, error);
        }
        ok = put(target, 0, image->header, image->header_bytes, error);
        if (ok)
            ok = put(target, image->trailer_start,
                     image_trailer(image, &arena, *id, writer->parts[kind]),
                     image->bytes - image->trailer_start, error);
    }
    arena_free(&arena);
    return ok;
}

bool writer_verify(struct snapshot_writer *writer, struct error *error)
{
    bool has_learned = false;
    for (int kind = 0; writer->is_planned && kind < PART_KIND_COUNT; kind++) {
        for (int i = 0; i < writer->images[kind].count; i++) {
            const struct image_entry *entry = &writer->images[kind].entries[i];
            if (!(entry->tensor.flags & IS_UNVERIFIED))
                continue;
            struct image_entry now = *entry;
            if (!take_tensor(writer, NULL, &now, error))
                return false;
            json_object_set_new(writer->verified, entry->tensor.name,
                                json_boolean(now.checksum == entry->checksum));
            has_learned = true;
        }
    }
    writer->is_planned &= !has_learned;
    return true;
}
