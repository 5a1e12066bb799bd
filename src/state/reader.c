#include "state/reader.h"

#include "base/text.h"
#include "base/thread.h"
#include "ps/checkpoint/saved_file.h"
#include "state/cuda.h"

#include <errno.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* What a thread takes at a time. Two threads that read neighbouring small tensors would
     * contend for the same page table or huge page. */
    RANGE_BYTES = 32 * BLOCK_BYTES,
    READ_BYTES = 4 * BLOCK_BYTES,
    MIN_POPULATED_BYTES = 16 * 1024,
    MAX_THREADS = 4,
};

struct open_part {
    struct part_id id;
    struct image_source source;
    struct image image;
    json_t *indices; /* of its entries, by name */
};

/* A saved tensor, or one piece of it. */
struct piece {
    struct open_part *part;
    const struct image_entry *entry; /* NULL for none */
};

bool image_read_file(void *context, void *to, uint64_t length, uint64_t at, struct error *error)
{
    const struct image_file *file = context;
    for (uint64_t done = 0; done < length;) {
        ssize_t got = pread(file->fd, (char *)to + done, length - done, (off_t)(at + done));
        if (got == 0)
            return fail(error, ERROR_FAILED, "%s is damaged: it ends too early", file->name);
        if (got < 0 && errno != EINTR)
            return fail_to_read(file->name, error);
        done += got > 0 ? (uint64_t)got : 0;
    }
    return true;
}

/* Parts */

static struct open_part *get_part(struct snapshot_reader *reader, enum part_kind kind, int index,
                                  struct error *error)
{
    if (reader->parts[kind][index])
        return reader->parts[kind][index];
    const struct reader_setup *setup = &reader->setup;
    struct open_part *part = arena_alloc(&reader->arena, 1, sizeof *part);
    part->id = (struct part_id){.kind = kind, .index = index, .count = setup->part_counts[kind]};
    if (!setup->open_part(setup->context, part->id, &part->source, error) ||
        !image_read(&part->image, &reader->arena, &part->source, setup->id, part->id, error)) {
        reader->failed_part = part->id;
        return NULL;
    }
    part->indices = json_object();
    for (int i = 0; i < part->image.count; i++)
        json_object_set_new(part->indices, part->image.entries[i].tensor.name, json_integer(i));
    return reader->parts[kind][index] = part;
}

static struct piece find_in(struct open_part *part, const char *name)
{
    const json_t *index = json_object_get(part->indices, name);
    return (struct piece){.part = part,
                          .entry = index ? &part->image.entries[json_integer_value(index)] : NULL};
}

static struct open_part *own_part(const struct snapshot_reader *reader)
{
    return reader->parts[PART_RANK][reader->setup.rank % reader->setup.part_counts[PART_RANK]];
}

static struct piece find_own(const struct snapshot_reader *reader, const char *name)
{
    struct piece piece = find_in(own_part(reader), name);
    for (int i = 0; !piece.entry && i < reader->setup.part_counts[PART_SHARED]; i++)
        piece = find_in(reader->parts[PART_SHARED][i], name);
    return piece;
}

/* Whole pieces, which several threads read straight to their places */

struct piece_read {
    struct piece piece;
    char *to;
    _Atomic uint64_t checksum;
};

struct range_read {
    struct piece_read *whole;
    uint64_t at;
};

struct parallel_read {
    struct range_read *ranges;
    int count;
    int *batches; /* the first range of each, and then `count` */
    int batch_count;
    atomic_int next;
    struct piece_read *_Atomic failed;
    struct error error; /* of that one */
};

static bool read_range(struct range_read range, struct error *error)
{
    const struct image_source *source = &range.whole->piece.part->source;
    const struct image_entry *entry = range.whole->piece.entry;
    uint64_t end = entry->bytes - range.at < RANGE_BYTES ? entry->bytes : range.at + RANGE_BYTES;
    if (end - range.at >= MIN_POPULATED_BYTES)
        memory_populate(range.whole->to + range.at, end - range.at);
    for (uint64_t at = range.at; at < end; at += READ_BYTES) {
        uint64_t length = end - at < READ_BYTES ? end - at : READ_BYTES;
        if (!source->read(source->context, range.whole->to + at, length, entry->start + at, error))
            return false;
        range.whole->checksum += blocks_checksum(range.whole->to + at, length, at);
    }
    return true;
}

static void *read_ranges(void *context)
{
    struct parallel_read *all = context;
    struct error error;
    for (int batch; (batch = all->next++) + 1 < all->batch_count;)
        for (int i = all->batches[batch]; !all->failed && i < all->batches[batch + 1]; i++) {
            struct piece_read *none = NULL;
            if (!read_range(all->ranges[i], &error) &&
                atomic_compare_exchange_strong(&all->failed, &none, all->ranges[i].whole))
                all->error = error;
        }
    return NULL;
}

static bool read_pieces(struct snapshot_reader *reader, struct piece_read *reads, int count,
                        struct error *error)
{
    struct arena arena = {0};
    struct parallel_read all = {0};
    uint64_t bytes = 0;
    for (int i = 0; i < count; i++) {
        for (uint64_t at = 0; at < reads[i].piece.entry->bytes; at += RANGE_BYTES) {
            if (bytes + at >= (uint64_t)all.batch_count * RANGE_BYTES)
                *ARRAY_ADD(&arena, all.batches, all.batch_count) = all.count;
            *ARRAY_ADD(&arena, all.ranges, all.count) = (struct range_read){&reads[i], at};
        }
        bytes += reads[i].piece.entry->bytes;
    }
    *ARRAY_ADD(&arena, all.batches, all.batch_count) = all.count;
    pthread_t threads[MAX_THREADS];
    int wanted = bytes < RANGE_BYTES ? 1 : thread_count_cores();
    int started = 0;
    while (started + 1 < wanted && started + 1 < MAX_THREADS &&
           thread_create(&threads[started], read_ranges, &all))
        started++;
    read_ranges(&all);
    while (started > 0)
        pthread_join(threads[--started], NULL);
    arena_free(&arena);
    for (int i = 0; !all.failed && i < count; i++)
        if (!image_check_tensor(&reads[i].piece.part->source, reads[i].piece.entry,
                                reads[i].checksum, &all.error))
            all.failed = &reads[i];
    if (!all.failed)
        return true;
    *error = all.error;
    reader->failed_part = all.failed->piece.part->id;
    return false;
}

/* Pieces that only overlap the tensor */

static bool is_same_piece(const lb_tensor *a, const lb_tensor *b)
{
    size_t size = (size_t)a->dims * sizeof *a->shape;
    return !memcmp(a->shape, b->shape, size) && !memcmp(a->offset, b->offset, size);
}

struct overlap {
    int64_t first[LB_MAX_DIMS], shape[LB_MAX_DIMS];
    uint64_t elements;
};

static struct overlap overlap_of(const lb_tensor *a, const lb_tensor *b)
{
    struct overlap overlap = {.elements = 1};
    for (int i = 0; i < a->dims; i++) {
        int64_t end_a = a->offset[i] + a->shape[i];
        int64_t end_b = b->offset[i] + b->shape[i];
        int64_t end = end_a < end_b ? end_a : end_b;
        overlap.first[i] = a->offset[i] > b->offset[i] ? a->offset[i] : b->offset[i];
        overlap.shape[i] = end > overlap.first[i] ? end - overlap.first[i] : 0;
        overlap.elements *= (uint64_t)overlap.shape[i];
    }
    return overlap;
}

/* Where in `tensor` the overlap's element of that number is. */
static uint64_t position_in(const lb_tensor *tensor, const struct overlap *overlap, uint64_t number)
{
    uint64_t position = 0;
    uint64_t stride = 1;
    for (int i = tensor->dims - 1; i >= 0 && overlap->shape[i] > 0; i--) {
        uint64_t size = (uint64_t)overlap->shape[i];
        position += (number % size + (uint64_t)(overlap->first[i] - tensor->offset[i])) * stride;
        number /= size;
        stride *= (uint64_t)tensor->shape[i];
    }
    return position;
}

static bool copy_overlap(struct snapshot_reader *reader, struct piece piece,
                         const lb_tensor *wanted, const struct overlap *overlap, char *to,
                         struct error *error)
{
    const lb_tensor *saved = &piece.entry->tensor;
    size_t size = piece.entry->dtype->size;
    struct piece_read read = {.piece = piece, .to = xrealloc(NULL, piece.entry->bytes)};
    bool ok = read_pieces(reader, &read, 1, error);
    uint64_t row = wanted->dims ? (uint64_t)overlap->shape[wanted->dims - 1] : 1;
    for (uint64_t i = 0; ok && i < overlap->elements; i += row)
        memcpy(to + position_in(wanted, overlap, i) * size,
               read.to + position_in(saved, overlap, i) * size, row * size);
    free(read.to);
    return ok;
}

static bool check_fit(struct snapshot_reader *reader, const lb_tensor *wanted,
                      const lb_tensor *saved, struct error *error)
{
    if (wanted->dtype == saved->dtype && wanted->dims == saved->dims &&
        !memcmp(wanted->full_shape, saved->full_shape, (size_t)saved->dims * sizeof(int64_t)))
        return true;
    struct arena *arena = &reader->arena;
    return fail_invalid(error, "%s is %s in the saved step %" PRId64 ", and %s here", wanted->name,
                        tensor_describe(arena, saved->dtype, saved->full_shape, saved->dims),
                        reader->setup.id.step,
                        tensor_describe(arena, wanted->dtype, wanted->full_shape, wanted->dims));
}

static bool gather_shards(struct snapshot_reader *reader, const struct image_entry *wanted,
                          char *to, struct error *error)
{
    const lb_tensor *tensor = &wanted->tensor;
    const lb_tensor **taken = NULL;
    int taken_count = 0;
    uint64_t filled = 0;
    int ranks = reader->setup.part_counts[PART_RANK];
    /* From this rank's own place on, so that not all ranks read the same copy. */
    int first = (int)((int64_t)reader->setup.rank * ranks / reader->setup.world_size);
    for (int i = 0; i < ranks && filled < wanted->bytes; i++) {
        struct open_part *part = get_part(reader, PART_RANK, (first + i) % ranks, error);
        if (!part)
            return false;
        struct piece piece = find_in(part, tensor->name);
        if (!piece.entry)
            continue;
        if (!check_fit(reader, tensor, &piece.entry->tensor, error))
            return false;
        struct overlap overlap = overlap_of(tensor, &piece.entry->tensor);
        bool is_new = overlap.elements > 0;
        for (int j = 0; is_new && j < taken_count; j++)
            is_new = overlap_of(taken[j], &piece.entry->tensor).elements == 0;
        if (!is_new)
            continue;
        if (!copy_overlap(reader, piece, tensor, &overlap, to, error))
            return false;
        *ARRAY_ADD(&reader->arena, taken, taken_count) = &piece.entry->tensor;
        filled += overlap.elements * wanted->dtype->size;
    }
    if (filled < wanted->bytes)
        return fail_invalid(error, "the saved pieces of %s do not cover this rank's", tensor->name);
    return true;
}

/* Tensors */

static bool check_same_on_all_ranks(struct snapshot_reader *reader, const struct image_entry *saved,
                                    struct error *error)
{
    int ranks = reader->setup.part_counts[PART_RANK];
    for (int rank = 0; rank < ranks; rank++) {
        struct open_part *part = get_part(reader, PART_RANK, rank, error);
        if (!part)
            return false;
        const struct image_entry *other = find_in(part, saved->tensor.name).entry;
        if (!other || other->checksum != saved->checksum)
            return fail_invalid(error,
                                "%s differs between the %d ranks that saved it, so %d cannot "
                                "restore it; start the job with %d ranks",
                                saved->tensor.name, ranks, reader->setup.world_size, ranks);
    }
    return true;
}

static bool find_for(struct snapshot_reader *reader, const lb_tensor *wanted, struct piece *piece,
                     struct error *error)
{
    *piece = find_own(reader, wanted->name);
    if (!piece->entry)
        return fail_invalid(error, "the saved step %" PRId64 " has no %s", reader->setup.id.step,
                            wanted->name);
    const lb_tensor *saved = &piece->entry->tensor;
    if (!check_fit(reader, wanted, saved, error))
        return false;
    if (reader->setup.part_counts[PART_RANK] == reader->setup.world_size ||
        piece->part->id.kind == PART_SHARED || (saved->flags & (LB_SHARDED | LB_ANY_RANK)))
        return true;
    return check_same_on_all_ranks(reader, piece->entry, error);
}

static bool assemble(struct snapshot_reader *reader, const struct image_entry *wanted,
                     struct piece piece, struct error *error)
{
    const lb_tensor *tensor = &wanted->tensor;
    bool is_on_gpu = tensor->flags & LB_CUDA;
    char *to = is_on_gpu ? xrealloc(NULL, wanted->bytes) : tensor->data;
    struct overlap overlap = overlap_of(tensor, &piece.entry->tensor);
    bool ok;
    if (is_same_piece(tensor, &piece.entry->tensor))
        ok = read_pieces(reader, &(struct piece_read){.piece = piece, .to = to}, 1, error);
    else if (piece.entry->tensor.flags & LB_SHARDED)
        ok = gather_shards(reader, wanted, to, error);
    else
        ok = copy_overlap(reader, piece, tensor, &overlap, to, error);
    if (!is_on_gpu)
        return ok;
    if (ok && !cuda_write(tensor->data, to, wanted->bytes, error)) {
        error->kind = ERROR_CANNOT_EXECUTE; /* which is no damage */
        ok = false;
    }
    free(to);
    return ok;
}

bool reader_read(struct snapshot_reader *reader, const lb_tensor *tensors, size_t count,
                 struct error *error)
{
    struct arena *arena = &reader->arena;
    struct image_entry *wanted = arena_alloc(arena, count, sizeof *wanted);
    struct piece *pieces = arena_alloc(arena, count, sizeof *pieces);
    /* Nothing is overwritten before all is known to fit. */
    for (size_t i = 0; i < count; i++) {
        if (!image_entry_init(&wanted[i], &tensors[i], error) ||
            !find_for(reader, &wanted[i].tensor, &pieces[i], error))
            return false;
        if (!tensors[i].data && wanted[i].bytes > 0)
            return fail_invalid(error, "%s has no data", tensors[i].name);
    }
    struct piece_read *reads = arena_alloc(arena, count, sizeof *reads);
    int read_count = 0;
    json_t *addresses = json_object();
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        const lb_tensor *tensor = &wanted[i].tensor;
        if (wanted[i].bytes == 0)
            continue;
        /* Two threads must not fill a tied tensor at once. */
        const char *address = arena_printf(arena, "%p", tensor->data);
        const json_t *tied = json_object_get(addresses, address);
        if (tied && pieces[json_integer_value(tied)].entry->checksum == pieces[i].entry->checksum)
            continue;
        json_object_set_new(addresses, address, json_integer((json_int_t)i));
        if (tied || (tensor->flags & LB_CUDA) || !is_same_piece(tensor, &pieces[i].entry->tensor))
            ok = assemble(reader, &wanted[i], pieces[i], error);
        else
            reads[read_count++] = (struct piece_read){.piece = pieces[i], .to = tensor->data};
    }
    json_decref(addresses);
    return ok && read_pieces(reader, reads, read_count, error);
}

static bool read_metadata(struct snapshot_reader *reader, struct error *error)
{
    struct piece piece = find_in(own_part(reader), METADATA_TENSOR);
    if (!piece.entry || piece.entry->bytes > 2 * (uint64_t)MAX_METADATA_TEXT_BYTES) {
        reader->failed_part = piece.part->id;
        return fail(error, ERROR_FAILED, "%s is damaged: it has no metadata",
                    piece.part->source.name);
    }
    char *text = arena_alloc(&reader->arena, piece.entry->bytes + 1, 1);
    if (!read_pieces(reader, &(struct piece_read){.piece = piece, .to = text}, 1, error))
        return false;
    reader->saved.metadata = text_trim(text);
    return true;
}

bool reader_open(struct snapshot_reader *reader, struct reader_setup setup, struct error *error)
{
    *reader = (struct snapshot_reader){
        .setup = setup,
        .saved = {.step = setup.id.step, .world_size = setup.part_counts[PART_RANK]}};
    for (int kind = 0; kind < PART_KIND_COUNT; kind++)
        reader->parts[kind] = arena_alloc(&reader->arena, (size_t)setup.part_counts[kind],
                                          sizeof(struct open_part *));
    lb_tensor *tensors = NULL;
    int count = 0;
    int shared = setup.part_counts[PART_SHARED];
    for (int i = 0; i <= shared; i++) {
        struct open_part *part =
            i < shared ? get_part(reader, PART_SHARED, i, error)
                       : get_part(reader, PART_RANK, setup.rank % reader->saved.world_size, error);
        if (!part)
            return false;
        for (int j = 0; j < part->image.count; j++)
            if (!text_starts(part->image.entries[j].tensor.name, RESERVED_PREFIX))
                *ARRAY_ADD(&reader->arena, tensors, count) = part->image.entries[j].tensor;
    }
    reader->saved.tensors = tensors;
    reader->saved.tensor_count = (size_t)count;
    return read_metadata(reader, error);
}

void reader_close(struct snapshot_reader *reader)
{
    for (int kind = 0; kind < PART_KIND_COUNT; kind++)
        for (int i = 0; i < reader->setup.part_counts[kind]; i++)
            if (reader->parts[kind][i])
                json_decref(reader->parts[kind][i]->indices);
    arena_free(&reader->arena);
    *reader = (struct snapshot_reader){0};
}
