#include "observe/stacks/layout.h"

#include <string.h>

enum {
    FIRST_SELF_DESCRIBING = 13,
    DEBUG_FREE_THREADED = 16,
};

/* Up to 3.12, each field's offset, as offsetof() gives it with that version's headers. From 3.13,
 * where _Py_DebugOffsets holds that offset. The types that they follow from have the same size and
 * alignment on x86-64 and arm64. */
/* clang-format off */
static const uint16_t offsets[FIELD_COUNT][MAX_PYTHON_MINOR - MIN_PYTHON_MINOR + 1] = {
    /*                         3.8  3.9 3.10 3.11 3.12 3.13 3.14 3.15 */
    [RUNTIME_INTERPRETER]  = {  40,  40,  40,  48,  48,  40,  40,  40},
    [INTERPRETER_NEXT]     = {   0,   0,   0,   0,   0,  64,  64,  64},
    [INTERPRETER_THREADS]  = {   8,   8,   8,  16,  72,  72,  72,  72},
    [INTERPRETER_SYS]      = {  72, 872, 872, 904, 352,  96, 104, 104},
    [THREAD_NEXT]          = {   8,   8,   8,   8,   8, 168, 192, 192},
    [THREAD_NATIVE_ID]     = {   0,   0,   0, 160, 144, 200, 224, 248},
    [THREAD_FRAME]         = {  24,  24,  24,  56,  56, 184, 208, 208},
    [CFRAME_FRAME]         = {   0,   0,   0,   8,   0,   0,   0,   0},
    [FRAME_CALLER]         = {  24,  24,  24,  48,   8, 232, 256, 320},
    [FRAME_CODE]           = {  32,  32,  32,  32,   0, 240, 264, 328},
    [FRAME_INSTRUCTION]    = { 104, 104,  96,  56,  56, 248, 272, 336},
    [FRAME_STATE]          = { 116, 116, 108,   0,   0,   0,   0,   0},
    [FRAME_OWNER]          = {   0,   0,   0,  69,  70, 264, 288, 352},
    [FRAME_BYTECODE_COPY]  = {   0,   0,   0,   0,   0,   0, 304, 368},
    [CODE_FILE]            = { 104, 104, 104, 112, 112, 280, 320, 384},
    [CODE_NAME]            = { 112, 112, 112, 120, 120, 288, 328, 392},
    [CODE_FIRST_LINE]      = {  40,  40,  40,  72,  68, 312, 352, 416},
    [CODE_LINE_TABLE]      = { 120, 120, 120, 136, 136, 304, 344, 408},
    [CODE_BYTECODE]        = {   0,   0,   0, 184, 192, 344, 384, 448},
    [CODE_BYTECODE_COPIES] = {   0,   0,   0,   0,   0,   0, 392, 456},
    [OBJECT_TYPE]          = {   8,   8,   8,   8,   8, 360, 408, 472},
    [OBJECT_SIZE]          = {  16,  16,  16,  16,  16, 520, 600, 696},
    [BYTES_DATA]           = {  32,  32,  32,  32,  32, 528, 608, 704},
    [STRING_STATE]         = {  32,  32,  32,  32,  32, 544, 624, 720},
    [STRING_ASCII_DATA]    = {  48,  48,  48,  48,  40, 560, 640, 736},
};
/* clang-format on */

bool layout_read(struct python_layout *layout, struct remote_memory *memory, uint64_t runtime,
                 int minor)
{
    if (minor < MIN_PYTHON_MINOR || minor > MAX_PYTHON_MINOR)
        return false;
    *layout = (struct python_layout){.minor = minor};
    for (int field = 0; field < FIELD_COUNT; field++)
        layout->of[field] = offsets[field][minor - MIN_PYTHON_MINOR];
    if (minor < FIRST_SELF_DESCRIBING)
        return true;
    for (int field = 0; field < FIELD_COUNT; field++)
        if (layout->of[field])
            layout->of[field] = memory_u64(memory, runtime + layout->of[field]);
    layout->free_threaded = memory_u64(memory, runtime + DEBUG_FREE_THREADED) != 0;
    char cookie[8];
    memory_read(memory, runtime, cookie, sizeof cookie);
    return memcmp(cookie, "xdebugpy", sizeof cookie) == 0;
}
