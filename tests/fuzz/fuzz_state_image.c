/* A snapshot's images, through to the tensors that are read from them. The input chooses each
 * rank's piece of a tensor, and text that replaces some of a header, which is then sealed again. */
#include "fuzzing.h"

#include "ps/checkpoint/checksum.h"
#include "state/reader.h"

#include <string.h>

enum {
    RANKS = 3,
    SIDE = 4,
    CHOICE_BYTES = 4 * RANKS + 4,
    MAX_READ_BYTES = 1 << 16,
};

static const struct snapshot_id id = {.run = 1, .step = 2};

struct images {
    struct image_source sources[PART_KIND_COUNT][RANKS];
};

static bool open_part(void *images, struct part_id part, struct image_source *source,
                      struct error *error)
{
    (void)error;
    *source = ((struct images *)images)->sources[part.kind][part.index];
    return true;
}

/* Each element is its own position in the whole. */
static lb_tensor make_piece(struct arena *arena, const uint8_t *choice)
{
    lb_tensor piece = {"a", "U8", .flags = LB_SHARDED, .dims = 2, .full_shape = {SIDE, SIDE}};
    for (int i = 0; i < 2; i++) {
        piece.offset[i] = choice[i] % SIDE;
        piece.shape[i] = SIDE - piece.offset[i] - choice[2 + i] % (SIDE - piece.offset[i] + 1);
    }
    uint8_t *at = piece.data = arena_alloc(arena, SIDE, SIDE);
    for (int row = 0; row < piece.shape[0]; row++)
        for (int column = 0; column < piece.shape[1]; column++)
            *at++ = (uint8_t)((piece.offset[0] + row) * SIDE + piece.offset[1] + column);
    return piece;
}

/* The text takes the place of a byte, and the header's padding makes room for it. */
static void splice(char *header, size_t bytes, size_t at, const char *text)
{
    size_t length = strlen(text);
    if (length == 0 || at + length >= bytes)
        return;
    memmove(header + at + length, header + at + 1, bytes - at - length);
    memcpy(header + at, text, length); /* NOLINT(bugprone-not-null-terminated-result) */
}

static struct image_source make_image(struct arena *arena, struct part_id part, lb_tensor tensor,
                                      size_t at, const char *text)
{
    struct error error;
    struct image_entry entries[3];
    struct image image = {.entries = entries, .count = COUNT_OF(entries)};
    require(image_entry_init(&entries[0], &tensor, &error));
    entries[1] = entries[0];
    entries[1].tensor.name = part.kind == PART_RANK ? "tied" : "tied too";
    entries[1].same_as = 0;
    require(image_entry_init(&entries[2], &(lb_tensor){METADATA_TENSOR, "U8", "{}", 0, 1, {2}},
                             &error));
    require(image_lay_out(&image, arena, &error));
    char *bytes = memcpy(arena_alloc(arena, image.bytes, 1), image.header, image.header_bytes);
    splice(bytes, image.header_bytes, at, text);
    image.header_checksum = XXH3_64bits(bytes, image.header_bytes);
    for (int i = 0; i < image.count; i++) {
        memcpy(bytes + entries[i].start, entries[i].tensor.data, entries[i].bytes);
        entries[i].checksum = blocks_checksum(entries[i].tensor.data, entries[i].bytes, 0);
    }
    memcpy(bytes + image.trailer_start, image_trailer(&image, arena, id, part),
           image.bytes - image.trailer_start);
    return (struct image_source){image_read_memory, bytes, image.bytes, "NAME"};
}

static void read_whole(struct snapshot_reader *reader, lb_tensor tensor, bool is_intact)
{
    struct error error;
    struct image_entry entry;
    memcpy(tensor.shape, tensor.full_shape, sizeof tensor.shape);
    tensor.flags = 0;
    if (!image_entry_init(&entry, &tensor, &error) || entry.bytes > MAX_READ_BYTES)
        return;
    uint8_t *data = tensor.data = xcalloc(entry.bytes ? entry.bytes : 1, 1);
    bool ok = reader_read(reader, &tensor, 1, &error);
    require(ok || !is_intact || error.kind == ERROR_INVALID);
    for (uint64_t i = 0; ok && is_intact && i < entry.bytes; i++)
        require(data[i] == i);
    free(data);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct error error;
    struct part_id shared = {.kind = PART_SHARED, .count = 1};
    image_read(&(struct image){0}, &arena,
               &(struct image_source){image_read_memory, (void *)data, size, "NAME"}, id, shared,
               &error);
    if (size >= CHOICE_BYTES) {
        const uint8_t *how = data + CHOICE_BYTES - 4;
        const char *text = as_text(&arena, data + CHOICE_BYTES, size - CHOICE_BYTES);
        struct images images = {0};
        images.sources[PART_SHARED][0] = make_image(
            &arena, shared, (lb_tensor){"b", "U8", "\0\1", LB_REPLICATED, 1, {2}}, 0, "");
        for (int rank = 0; rank < RANKS; rank++)
            images.sources[PART_RANK][rank] =
                make_image(&arena, (struct part_id){PART_RANK, rank, RANKS},
                           make_piece(&arena, data + 4 * (size_t)rank),
                           (size_t)how[0] + how[1] + how[2], rank == how[3] % RANKS ? text : "");
        struct snapshot_reader reader;
        bool ok = reader_open(&reader,
                              (struct reader_setup){.id = id,
                                                    .part_counts = {1, RANKS},
                                                    .world_size = 1 + how[3] / 64,
                                                    .open_part = open_part,
                                                    .context = &images},
                              &error);
        require(ok || *text);
        for (size_t i = 0; ok && i < reader.saved.tensor_count; i++)
            read_whole(&reader, reader.saved.tensors[i], !*text);
        reader_close(&reader);
    }
    arena_free(&arena);
    return 0;
}
