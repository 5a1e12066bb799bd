#include "state/convert/torch_file.h"

#include "base/text.h"

#include <string.h>
#include <zlib.h>

/* Little-endian, as in both formats. */
static void put(struct buffer *buffer, uint64_t number, int bytes)
{
    for (int i = 0; i < bytes; i++)
        *buffer_extend(buffer, 1) = (char)(number >> (8 * i));
}

/* The archive */

enum {
    LOCAL_HEADER = 0x04034b50,
    CENTRAL_HEADER = 0x02014b50,
    ZIP64_END = 0x06064b50,
    ZIP64_END_LOCATOR = 0x07064b50,
    ZIP_END = 0x06054b50,
    ZIP64_EXTRA = 1,
    PADDING_EXTRA = 0x4246, /* as PyTorch has it */
    ZIP64_VERSION = 45,
    FIRST_DATE = 1 << 5 | 1, /* 1 January 1980, so that equal states give equal files */

    LOCAL_HEADER_BYTES = 30,
    EXTRA_HEADER_BYTES = 4,
    ZIP64_END_BYTES = 44,
    /* Of each record's data, for `mmap=True`. */
    RECORD_ALIGNMENT = 64,
};

#define IN_ZIP64_FIELD UINT32_MAX

static void write_bytes(struct torch_file *torch, const void *data, uint64_t bytes)
{
    if (bytes > 0)
        fwrite(data, 1, bytes, torch->file);
    torch->at += bytes;
}

/* What a record's local and central headers have in common. */
static void put_description(struct buffer *header, const char *name, uint64_t crc,
                            size_t extra_bytes)
{
    put(header, ZIP64_VERSION, 2);
    put(header, 0, 6); /* no flags, no compression, and midnight */
    put(header, FIRST_DATE, 2);
    put(header, crc, 4);
    put(header, IN_ZIP64_FIELD, 4);
    put(header, IN_ZIP64_FIELD, 4);
    put(header, strlen(name), 2);
    put(header, extra_bytes, 2);
}

static void put_zip64_extra(struct buffer *header, const uint64_t *numbers, size_t count)
{
    put(header, ZIP64_EXTRA, 2);
    put(header, count * sizeof *numbers, 2);
    for (size_t i = 0; i < count; i++)
        put(header, numbers[i], sizeof *numbers);
}

static void add_record(struct torch_file *torch, const char *name, const void *data, uint64_t bytes)
{
    uint64_t crc = bytes ? crc32_z(0, data, bytes) : 0;
    const uint64_t sizes_and_place[] = {bytes, bytes, torch->at};
    struct buffer *directory = &torch->directory;
    put(directory, CENTRAL_HEADER, 4);
    put(directory, ZIP64_VERSION, 2);
    put_description(directory, name, crc, EXTRA_HEADER_BYTES + sizeof sizes_and_place);
    put(directory, 0, 6); /* no comment, the first disk, and no internal attributes */
    put(directory, 0, 4); /* nor external ones */
    put(directory, IN_ZIP64_FIELD, 4);
    buffer_add(directory, name);
    put_zip64_extra(directory, sizes_and_place, 3);
    torch->records++;

    struct buffer header = {0};
    size_t extra_bytes = 2 * (EXTRA_HEADER_BYTES + sizeof bytes);
    size_t padding =
        -(torch->at + LOCAL_HEADER_BYTES + strlen(name) + extra_bytes) % RECORD_ALIGNMENT;
    put(&header, LOCAL_HEADER, 4);
    put_description(&header, name, crc, extra_bytes + padding);
    buffer_add(&header, name);
    put_zip64_extra(&header, sizes_and_place, 2);
    put(&header, PADDING_EXTRA, 2);
    put(&header, padding, 2);
    memset(buffer_extend(&header, padding), 0, padding);
    write_bytes(torch, header.data, header.length);
    write_bytes(torch, data, bytes);
    buffer_free(&header);
}

static void end_archive(struct torch_file *torch)
{
    struct buffer *end = &torch->directory;
    uint64_t directory_bytes = end->length;
    put(end, ZIP64_END, 4);
    put(end, ZIP64_END_BYTES, 8);
    put(end, ZIP64_VERSION, 2);
    put(end, ZIP64_VERSION, 2);
    put(end, 0, 8); /* this disk, and the directory's */
    put(end, (uint64_t)torch->records, 8);
    put(end, (uint64_t)torch->records, 8);
    put(end, directory_bytes, 8);
    put(end, torch->at, 8);

    put(end, ZIP64_END_LOCATOR, 4);
    put(end, 0, 4);
    put(end, torch->at + directory_bytes, 8);
    put(end, 1, 4); /* disks */

    put(end, ZIP_END, 4);
    put(end, 0, 4);
    for (int i = 0; i < 3; i++) /* the counts, the directory's size and its place */
        put(end, IN_ZIP64_FIELD, 4);
    put(end, 0, 2); /* no comment */
    write_bytes(torch, end->data, end->length);
}

/* The pickle, in protocol 2 */

#define PROTOCOL "\x80\x02"
#define EMPTY_DICT "}"
#define SET_ITEM "s"
#define MARK "("
#define TUPLE "t"
#define GLOBAL(module, name) "c" module "\n" name "\n"
#define CALL "R"
#define PERSISTENT_ID "Q"
#define FALSE_VALUE "\x89"
#define LONG_OF_8_BYTES "\x8a\x08"
#define UNICODE "X"
#define STOP "."

/* PyTorch's later types have no class of storage, and are given with an untyped one. */
static const struct torch_type {
    const char *name, *storage, *dtype;
} torch_types[] = {
    {"F32", .storage = "FloatStorage"},
    {"BF16", .storage = "BFloat16Storage"},
    {"F16", .storage = "HalfStorage"},
    {"F64", .storage = "DoubleStorage"},
    {"C64", .storage = "ComplexFloatStorage"},
    {"I64", .storage = "LongStorage"},
    {"I32", .storage = "IntStorage"},
    {"I16", .storage = "ShortStorage"},
    {"I8", .storage = "CharStorage"},
    {"BOOL", .storage = "BoolStorage"},
    {"U64", .dtype = "uint64"},
    {"U32", .dtype = "uint32"},
    {"U16", .dtype = "uint16"},
    {"F8_E4M3", .dtype = "float8_e4m3fn"},
    {"F8_E5M2", .dtype = "float8_e5m2"},
    {"F8_E8M0", .dtype = "float8_e8m0fnu"},
    {"U8", .storage = "ByteStorage"},
};

static const struct torch_type *torch_type_of(const lb_tensor *tensor)
{
    const struct torch_type *type = torch_types;
    while (type + 1 < torch_types + COUNT_OF(torch_types) && !text_equal(type->name, tensor->dtype))
        type++;
    return type;
}

static void pickle_number(struct buffer *pickle, uint64_t number)
{
    buffer_add(pickle, LONG_OF_8_BYTES);
    put(pickle, number, 8);
}

static void pickle_text(struct buffer *pickle, const char *text)
{
    buffer_add(pickle, UNICODE);
    put(pickle, strlen(text), 4);
    buffer_add(pickle, text);
}

static void pickle_storage(struct buffer *pickle, const lb_tensor *tensor, int number)
{
    const struct torch_type *type = torch_type_of(tensor);
    uint64_t length = type->storage ? 1 : dtype_find(tensor->dtype)->size;
    char key[16];
    for (int i = 0; i < tensor->dims; i++)
        length *= (uint64_t)tensor->shape[i];
    snprintf(key, sizeof key, "%d", number);
    buffer_add(pickle, MARK);
    pickle_text(pickle, "storage");
    if (type->storage)
        buffer_printf(pickle, GLOBAL("torch", "%s"), type->storage);
    else
        buffer_add(pickle, GLOBAL("torch.storage", "UntypedStorage"));
    pickle_text(pickle, key);
    pickle_text(pickle, "cpu");
    pickle_number(pickle, length);
    buffer_add(pickle, TUPLE PERSISTENT_ID);
}

static void pickle_shape_and_strides(struct buffer *pickle, const lb_tensor *tensor)
{
    buffer_add(pickle, MARK);
    for (int i = 0; i < tensor->dims; i++)
        pickle_number(pickle, (uint64_t)tensor->shape[i]);
    buffer_add(pickle, TUPLE MARK);
    for (int i = 0; i < tensor->dims; i++) {
        uint64_t stride = 1;
        for (int j = i + 1; j < tensor->dims; j++)
            stride *= tensor->shape[j] ? (uint64_t)tensor->shape[j] : 1;
        pickle_number(pickle, stride);
    }
    buffer_add(pickle, TUPLE);
}

void torch_file_begin(struct torch_file *torch, FILE *file)
{
    *torch = (struct torch_file){.file = file};
    buffer_add(&torch->pickle, PROTOCOL EMPTY_DICT);
}

int torch_file_add_storage(struct torch_file *torch, const void *data, uint64_t bytes)
{
    char name[32];
    int number = torch->records;
    snprintf(name, sizeof name, "archive/data/%d", number);
    add_record(torch, name, data, bytes);
    return number;
}

void torch_file_add_tensor(struct torch_file *torch, const char *key, const lb_tensor *tensor,
                           int storage)
{
    const struct torch_type *type = torch_type_of(tensor);
    struct buffer *pickle = &torch->pickle;
    pickle_text(pickle, key);
    buffer_printf(pickle, GLOBAL("torch._utils", "_rebuild_tensor_v%d") MARK, type->dtype ? 3 : 2);
    pickle_storage(pickle, tensor, storage);
    pickle_number(pickle, 0); /* its offset there */
    pickle_shape_and_strides(pickle, tensor);
    /* It needs no gradient, and has no hooks. */
    buffer_add(pickle, FALSE_VALUE GLOBAL("collections", "OrderedDict") MARK TUPLE CALL);
    if (type->dtype)
        buffer_printf(pickle, GLOBAL("torch", "%s"), type->dtype);
    buffer_add(pickle, TUPLE CALL SET_ITEM);
}

void torch_file_finish(struct torch_file *torch)
{
    buffer_add(&torch->pickle, STOP);
    add_record(torch, "archive/data.pkl", torch->pickle.data, torch->pickle.length);
    add_record(torch, "archive/byteorder", "little", strlen("little"));
    add_record(torch, "archive/version", "3\n", strlen("3\n"));
    end_archive(torch);
    buffer_free(&torch->pickle);
    buffer_free(&torch->directory);
}
