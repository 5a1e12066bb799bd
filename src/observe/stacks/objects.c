#include "observe/stacks/objects.h"

#include "observe/stacks/line_table.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_LINE_TABLE = 1024 * 1024,
    REFERENCE_TAG = 3, /* the low bits of a reference on the stack, from 3.14 */
    INSTRUCTION_SIZE = 2,
    REPLACEMENT_CHARACTER = 0xfffd,
    /* In a string's state, after the bits that say whether it is interned. */
    STATE_WIDTH = 7,
    STATE_COMPACT = 8,
    STATE_ASCII = 16,
};

uint64_t object_field(const struct interpreter *python, uint64_t object, enum field field)
{
    return memory_u64(python->memory, object + python->layout.of[field]);
}

static uint32_t small_field(const struct interpreter *python, uint64_t object, enum field field)
{
    return memory_u32(python->memory, object + python->layout.of[field]);
}

struct raw_frame object_frame(const struct interpreter *python, uint64_t frame)
{
    const struct layout *layout = &python->layout;
    return (struct raw_frame){
        .code = object_field(python, frame, FRAME_CODE) & ~(uint64_t)REFERENCE_TAG,
        .instruction = layout->minor < 11 ? small_field(python, frame, FRAME_INSTRUCTION)
                                          : object_field(python, frame, FRAME_INSTRUCTION),
        .bytecode_copy =
            layout->of[FRAME_BYTECODE_COPY] ? small_field(python, frame, FRAME_BYTECODE_COPY) : 0,
    };
}

static char *put_utf8(char *to, uint32_t point)
{
    if (point == 0 || point > 0x10ffff || (point >= 0xd800 && point <= 0xdfff))
        point = REPLACEMENT_CHARACTER;
    static const uint8_t leads[] = {0, 0xc0, 0xe0, 0xf0};
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *to++ = (char)(leads[more] | point >> 6 * more);
    while (more-- > 0)
        *to++ = (char)(0x80 | (point >> 6 * more & 63));
    return to;
}

/* Where the characters are. Those of a subclass of str are in a block of their own. */
static uint64_t string_data(const struct interpreter *python, uint64_t string, uint32_t state)
{
    uint64_t after_ascii = string + python->layout.of[STRING_ASCII_DATA];
    uint64_t after_compact = after_ascii + (python->layout.minor < 12 ? 24 : 16);
    if (!(state & STATE_COMPACT))
        return memory_u64(python->memory, after_compact);
    return state & STATE_ASCII ? after_ascii : after_compact;
}

static const char *read_string(const struct interpreter *python, struct arena *arena,
                               uint64_t string, bool keeps_end)
{
    int interned_bits = python->layout.free_threaded && python->layout.minor >= 14 ? 8 : 2;
    uint32_t state = small_field(python, string, STRING_STATE) >> interned_bits;
    size_t width = state & STATE_WIDTH;
    if (width != 1 && width != 2 && width != 4)
        return NULL;
    uint64_t length = object_field(python, string, OBJECT_SIZE);
    size_t kept = length < MAX_NAME ? length : MAX_NAME;
    uint8_t characters[MAX_NAME * 4];
    uint64_t skipped = keeps_end ? length - kept : 0;
    memory_read(python->memory, string_data(python, string, state) + skipped * width, characters,
                kept * width);
    char text[MAX_NAME * 4];
    char *end = text;
    for (size_t i = 0; i < kept; i++) {
        uint32_t point = 0;
        memcpy(&point, characters + i * width, width);
        end = put_utf8(end, point);
    }
    return kept ? arena_strndup(arena, text, (size_t)(end - text)) : "";
}

const char *object_string(const struct interpreter *python, struct arena *arena, uint64_t string)
{
    return read_string(python, arena, string, true);
}

const char *object_string_start(const struct interpreter *python, struct arena *arena,
                                uint64_t string)
{
    return read_string(python, arena, string, false);
}

/* How many bytes into its code a frame is, which is negative before it has begun. */
static bool find_offset(const struct interpreter *python, struct raw_frame raw, int64_t *offset)
{
    const struct layout *layout = &python->layout;
    if (layout->minor < 11) {
        *offset = (int64_t)(int32_t)raw.instruction * (layout->minor == 10 ? INSTRUCTION_SIZE : 1);
        return *offset >= -INSTRUCTION_SIZE;
    }
    uint64_t bytecode = raw.code + layout->of[CODE_BYTECODE];
    if (raw.bytecode_copy) {
        uint64_t copies = object_field(python, raw.code, CODE_BYTECODE_COPIES);
        bytecode = memory_u64(python->memory, copies + 8 + 8ULL * raw.bytecode_copy);
    }
    *offset = (int64_t)(raw.instruction - bytecode);
    return *offset >= -INSTRUCTION_SIZE &&
           *offset / INSTRUCTION_SIZE <= (int64_t)object_field(python, raw.code, OBJECT_SIZE);
}

static int find_line(const struct interpreter *python, uint64_t code, int64_t offset)
{
    uint64_t object = object_field(python, code, CODE_LINE_TABLE);
    uint64_t length = object_field(python, object, OBJECT_SIZE);
    if (length > MAX_LINE_TABLE)
        return 0;
    uint8_t *bytes = xrealloc(NULL, length + 1);
    memory_read(python->memory, object + python->layout.of[BYTES_DATA], bytes, length);
    struct line_table table = {
        .minor = python->layout.minor,
        .first_line = (int32_t)small_field(python, code, CODE_FIRST_LINE),
        .bytes = bytes,
        .length = length,
    };
    int line = python->memory->failed ? 0 : line_table_find(&table, offset);
    free(bytes);
    return line;
}

bool object_name_frame(const struct interpreter *python, struct arena *arena, struct raw_frame raw,
                       enum detail detail, struct stack_frame *frame)
{
    int64_t offset;
    if (object_field(python, raw.code, OBJECT_TYPE) != python->code_type ||
        !find_offset(python, raw, &offset))
        return false;
    *frame = (struct stack_frame){
        .function = object_string(python, arena, object_field(python, raw.code, CODE_NAME)),
        .file = object_string(python, arena, object_field(python, raw.code, CODE_FILE)),
        .line = detail == WITH_LINES ? find_line(python, raw.code, offset) : 0,
    };
    return frame->function && frame->file && !python->memory->failed;
}
