#include "state/image.h"

#include "base/buffer.h"
#include "base/text.h"
#include "ps/checkpoint/checksum.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define TRAILER_TENSOR RESERVED_PREFIX "trailer"

enum {
    PAGE_BYTES = 4096,
    /* The data starts in the middle of a page. Arrays tend to start just inside one, and AMD's
     * processors copy ten times as slowly to an address a little further in than the source. */
    DATA_OFFSET = PAGE_BYTES / 2,
    STORED_FLAGS = LB_REPLICATED | LB_SHARDED | LB_ANY_RANK | LB_BACKGROUND | LB_FINITE | LB_MODEL,
};

/* The trailer's words. A checksum for each entry follows, and then one of the header and these. */
enum trailer_word {
    WORD_RUN,
    WORD_STEP,
    WORD_NONCE,
    WORD_FINGERPRINT,
    WORD_KIND,
    WORD_INDEX,
    WORD_PARTS,
    WORD_CHECKSUMS,
};

static size_t trailer_bytes(const struct image *image)
{
    return (WORD_CHECKSUMS + (size_t)image->count + 1) * sizeof(uint64_t);
}

const char *tensor_describe(struct arena *arena, const char *dtype, const int64_t *shape, int dims)
{
    struct buffer text = {0};
    buffer_printf(&text, "%s[", dtype);
    for (int i = 0; i < dims; i++)
        buffer_printf(&text, "%s%" PRId64, i ? ", " : "", shape[i]);
    buffer_add(&text, "]");
    return buffer_finish(&text, arena);
}

static bool is_utf8(const char *text)
{
    for (size_t length; *text; text += length)
        if (!(length = text_utf8_length(text)))
            return false;
    return true;
}

/* False if the size is out of range. */
static bool multiply_out(const int64_t *shape, int dims, uint64_t *bytes)
{
    for (int i = 0; i < dims; i++)
        if (shape[i] < 0 || shape[i] > (int64_t)MAX_IMAGE_BYTES ||
            __builtin_mul_overflow(*bytes, (uint64_t)shape[i], bytes))
            return false;
    return *bytes <= MAX_IMAGE_BYTES;
}

static bool lies_within_full_shape(const lb_tensor *tensor)
{
    if (!multiply_out(tensor->full_shape, tensor->dims, &(uint64_t){1}))
        return false;
    for (int i = 0; i < tensor->dims; i++)
        if (tensor->offset[i] < 0 || tensor->offset[i] > tensor->full_shape[i] - tensor->shape[i])
            return false;
    return true;
}

bool image_entry_init(struct image_entry *entry, const lb_tensor *tensor, struct error *error)
{
    const char *name = tensor->name;
    *entry = (struct image_entry){.tensor = *tensor, .same_as = -1};
    if (!name || !*name || strlen(name) > MAX_TENSOR_NAME_BYTES || !is_utf8(name) ||
        text_equal(name, "__metadata__"))
        return fail_invalid(error, "a tensor's name must be 1 to %d bytes of UTF-8",
                            MAX_TENSOR_NAME_BYTES);
    entry->dtype = dtype_find(tensor->dtype);
    if (!entry->dtype)
        return fail_invalid(error, "%s has a type that safetensors does not know", name);
    entry->tensor.dtype = entry->dtype->name;
    entry->bytes = entry->dtype->size;
    if (tensor->dims < 0 || tensor->dims > LB_MAX_DIMS ||
        !multiply_out(tensor->shape, tensor->dims, &entry->bytes))
        return fail_invalid(error, "%s must have up to %d dimensions and up to 1 PiB", name,
                            LB_MAX_DIMS);
    if (!(tensor->flags & LB_SHARDED)) {
        memcpy(entry->tensor.full_shape, tensor->shape, sizeof tensor->shape);
        memset(entry->tensor.offset, 0, sizeof tensor->offset);
    } else if (!lies_within_full_shape(tensor)) {
        return fail_invalid(error, "the piece of %s does not lie within its full shape", name);
    }
    return true;
}

/* Writing */

static json_t *numbers_to_json(const int64_t *numbers, int count)
{
    json_t *list = json_array();
    for (int i = 0; i < count; i++)
        json_array_append_new(list, json_integer(numbers[i]));
    return list;
}

json_t *describe_for_safetensors(const char *dtype, const int64_t *shape, int dims, uint64_t start,
                                 uint64_t bytes)
{
    return json_pack("{ss so s[II]}", "dtype", dtype, "shape", numbers_to_json(shape, dims),
                     "data_offsets", (json_int_t)start, (json_int_t)start + (json_int_t)bytes);
}

/* What safetensors has no place for. */
static json_t *describe_for_longboat(const struct image_entry *entry)
{
    const lb_tensor *tensor = &entry->tensor;
    json_t *json =
        json_pack("{ss si}", "name", tensor->name, "flags", tensor->flags & STORED_FLAGS);
    if (entry->same_as >= 0)
        json_object_set_new(json, "same_as", json_integer(entry->same_as));
    if (tensor->flags & LB_SHARDED) {
        json_object_set_new(json, "full_shape", numbers_to_json(tensor->full_shape, tensor->dims));
        json_object_set_new(json, "offset", numbers_to_json(tensor->offset, tensor->dims));
    }
    return json;
}

/* Places the entries and the trailer from `start` on. False if they are too large. */
static bool place_entries(struct image *image, uint64_t start)
{
    for (int i = 0; i < image->count && start <= MAX_IMAGE_BYTES; i++) {
        struct image_entry *entry = &image->entries[i];
        entry->start = entry->same_as < 0 ? start : image->entries[entry->same_as].start;
        start += entry->same_as < 0 ? entry->bytes : 0;
    }
    image->trailer_start = start;
    image->bytes = start + trailer_bytes(image);
    return start <= MAX_IMAGE_BYTES;
}

bool image_lay_out(struct image *image, struct arena *arena, struct error *error)
{
    if (!place_entries(image, 0))
        return fail_invalid(error, "a rank's state may have up to 1 PiB");
    json_t *header = json_object();
    json_t *list = json_array();
    for (int i = 0; i < image->count; i++) {
        const struct image_entry *entry = &image->entries[i];
        const lb_tensor *tensor = &entry->tensor;
        json_array_append_new(list, describe_for_longboat(entry));
        if (entry->same_as < 0)
            json_object_set_new(header, tensor->name,
                                describe_for_safetensors(tensor->dtype, tensor->shape, tensor->dims,
                                                         entry->start, entry->bytes));
    }
    int64_t trailer = (int64_t)trailer_bytes(image);
    json_object_set_new(
        header, TRAILER_TENSOR,
        describe_for_safetensors("U8", &trailer, 1, image->trailer_start, (uint64_t)trailer));
    const char *own =
        json_finish(json_pack("{si so}", "version", IMAGE_VERSION, "tensors", list), arena);
    json_object_set_new(header, "__metadata__", json_pack("{ss}", "longboat", own));
    const char *text = json_finish(header, arena);

    size_t used = sizeof(uint64_t) + strlen(text);
    size_t bytes = used + (DATA_OFFSET - used) % PAGE_BYTES;
    if (bytes > MAX_IMAGE_HEADER_BYTES)
        return fail_invalid(error, "the names and shapes of a rank's tensors may take 100 MB");
    char *padded = memset(arena_alloc(arena, bytes, 1), ' ', bytes);
    memcpy(padded, &(uint64_t){bytes - sizeof(uint64_t)}, sizeof(uint64_t));
    memcpy(padded + sizeof(uint64_t), text, used - sizeof(uint64_t));
    image->header = padded;
    image->header_bytes = bytes;
    image->header_checksum = XXH3_64bits(padded, bytes);
    place_entries(image, bytes);
    return true;
}

const void *image_trailer(const struct image *image, struct arena *arena, struct snapshot_id id,
                          struct part_id part)
{
    size_t bytes = trailer_bytes(image);
    uint64_t *words = arena_alloc(arena, bytes, 1);
    words[WORD_RUN] = (uint64_t)id.run;
    words[WORD_STEP] = (uint64_t)id.step;
    words[WORD_NONCE] = id.nonce;
    words[WORD_FINGERPRINT] = id.fingerprint;
    words[WORD_KIND] = part.kind;
    words[WORD_INDEX] = (uint64_t)part.index;
    words[WORD_PARTS] = (uint64_t)part.count;
    for (int i = 0; i < image->count; i++) {
        const struct image_entry *entry = &image->entries[i];
        words[WORD_CHECKSUMS + i] =
            image->entries[entry->same_as < 0 ? i : entry->same_as].checksum;
    }
    words[WORD_CHECKSUMS + image->count] =
        XXH3_64bits_withSeed(words, bytes - sizeof *words, image->header_checksum);
    return words;
}

/* Reading */

/* Returns how many there are, or -1. */
static int numbers_from_json(const json_t *list, int64_t numbers[LB_MAX_DIMS])
{
    if (!json_is_array(list) || json_array_size(list) > LB_MAX_DIMS)
        return -1;
    for (size_t i = 0; i < json_array_size(list); i++)
        numbers[i] = json_integer_value(json_array_get(list, i));
    return (int)json_array_size(list);
}

static bool parse_entry(struct image *image, struct arena *arena, const json_t *header,
                        const json_t *own)
{
    bool is_shared = json_object_get(own, "same_as");
    int same_as = is_shared ? json_get_int(own, "same_as") : -1;
    if (is_shared &&
        (same_as < 0 || same_as >= image->count || image->entries[same_as].same_as >= 0))
        return false;
    lb_tensor tensor = {.name = arena_strdup(arena, json_get_text(own, "name")),
                        .flags = json_get_int(own, "flags") & STORED_FLAGS};
    const json_t *standard =
        json_object_get(header, is_shared ? image->entries[same_as].tensor.name : tensor.name);
    tensor.dtype = json_get_text(standard, "dtype");
    tensor.dims = numbers_from_json(json_object_get(standard, "shape"), tensor.shape);
    if ((tensor.flags & LB_SHARDED) &&
        (numbers_from_json(json_object_get(own, "full_shape"), tensor.full_shape) != tensor.dims ||
         numbers_from_json(json_object_get(own, "offset"), tensor.offset) != tensor.dims))
        return false;
    struct image_entry *entry = &image->entries[image->count++];
    if (!image_entry_init(entry, &tensor, &(struct error){0}))
        return false;
    entry->same_as = same_as;
    return true;
}

static bool fail_damaged(const struct image_source *source, const char *how, struct error *error)
{
    return fail(error, ERROR_FAILED, "%s is damaged: %s", source->name, how);
}

/* The offsets follow from the order of the entries. */
static bool parse_header(struct image *image, struct arena *arena)
{
    json_t *header = json_loadb(image->header + sizeof(uint64_t),
                                image->header_bytes - sizeof(uint64_t), 0, NULL);
    json_t *own =
        json_loads(json_get_text(json_object_get(header, "__metadata__"), "longboat"), 0, NULL);
    const json_t *list = json_object_get(own, "tensors");
    size_t count = json_array_size(list);
    bool ok = json_get_int(own, "version") == IMAGE_VERSION && count <= MAX_TENSORS + 1;
    if (ok)
        image->entries = arena_alloc(arena, count, sizeof *image->entries);
    for (size_t i = 0; ok && i < count; i++)
        ok = parse_entry(image, arena, header, json_array_get(list, i));
    json_decref(own);
    json_decref(header);
    return ok && place_entries(image, image->header_bytes);
}

bool image_read(struct image *image, struct arena *arena, const struct image_source *source,
                struct snapshot_id id, struct part_id part, struct error *error)
{
    uint64_t length = 0;
    *image = (struct image){0};
    if (source->bytes < sizeof length)
        return fail_damaged(source, "it has no header", error);
    if (!source->read(source->context, &length, sizeof length, 0, error))
        return false;
    if (length > MAX_IMAGE_HEADER_BYTES || length > source->bytes - sizeof length)
        return fail_damaged(source, "its header has a wrong length", error);
    image->header_bytes = sizeof length + length;
    char *header = arena_alloc(arena, image->header_bytes, 1);
    if (!source->read(source->context, header, image->header_bytes, 0, error))
        return false;
    image->header = header;
    image->header_checksum = XXH3_64bits(header, image->header_bytes);
    if (!parse_header(image, arena) || image->bytes != source->bytes)
        return fail_damaged(source, "its header does not describe it", error);

    uint64_t *words = arena_alloc(arena, trailer_bytes(image), 1);
    if (!source->read(source->context, words, trailer_bytes(image), image->trailer_start, error))
        return false;
    for (int i = 0; i < image->count; i++)
        image->entries[i].checksum = words[WORD_CHECKSUMS + i];
    if (memcmp(words, image_trailer(image, arena, id, part), trailer_bytes(image)) != 0)
        return fail_damaged(source, "its header or its trailer has a wrong checksum", error);
    return true;
}

bool image_read_memory(void *context, void *to, uint64_t length, uint64_t at, struct error *error)
{
    (void)error;
    memcpy(to, (const char *)context + at, length);
    return true;
}

bool image_check_tensor(const struct image_source *source, const struct image_entry *entry,
                        uint64_t checksum, struct error *error)
{
    if (checksum == entry->checksum)
        return true;
    return fail(error, ERROR_FAILED, "%s is damaged: %s has a wrong checksum", source->name,
                entry->tensor.name);
}
