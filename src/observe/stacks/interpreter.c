#include "observe/stacks/interpreter.h"

#include "base/text.h"
#include "observe/stacks/line_table.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_LIBRARIES = 1024,
    MAX_THREADS = 8192,
    MAX_INTERPRETERS = 1024,
    MAX_DEPTH = 200000,
    MAX_TRIES = 24,
    CONFIRMATIONS = 4,
    OWNED_BY_THREAD = 0,
    FIRST_HIDDEN_OWNER = 3, /* of frames that only mark an entry from C */
    KEPT = KEPT_INNERMOST + KEPT_OUTERMOST,

    MAX_LINE_TABLE_BYTES = 1024 * 1024,
    REFERENCE_TAG = 3, /* the low bits of a reference on the stack, from 3.14 */
    INSTRUCTION_SIZE = 2,
    REPLACEMENT_CHARACTER = 0xfffd,
    /* In a string's state, after the bits that say whether it is interned. */
    STATE_WIDTH = 7,
    STATE_COMPACT = 8,
    STATE_ASCII = 16,
    FIRST_SELF_DESCRIBING = 13,
    DEBUG_FREE_THREADED = 16,
};

/* ---- Structure layouts ---- */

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

/* ---- Objects ---- */

uint64_t object_field(const struct interpreter *python, uint64_t object, enum python_field field)
{
    return memory_u64(python->memory, object + python->layout.of[field]);
}

static uint32_t small_field(const struct interpreter *python, uint64_t object,
                            enum python_field field)
{
    return memory_u32(python->memory, object + python->layout.of[field]);
}

struct raw_frame object_frame(const struct interpreter *python, uint64_t frame)
{
    const struct python_layout *layout = &python->layout;
    return (struct raw_frame){
        .code = object_field(python, frame, FRAME_CODE) & ~(uint64_t)REFERENCE_TAG,
        .instruction = layout->minor < 11 ? small_field(python, frame, FRAME_INSTRUCTION)
                                          : object_field(python, frame, FRAME_INSTRUCTION),
        .bytecode_copy =
            layout->of[FRAME_BYTECODE_COPY] ? small_field(python, frame, FRAME_BYTECODE_COPY) : 0,
    };
}

static char *encode_utf8(char *to, uint32_t point)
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

const char *object_string(const struct interpreter *python, struct arena *arena, uint64_t string,
                          enum string_part part)
{
    int interned_bits = python->layout.free_threaded && python->layout.minor >= 14 ? 8 : 2;
    uint32_t state = small_field(python, string, STRING_STATE) >> interned_bits;
    size_t width = state & STATE_WIDTH;
    if (width != 1 && width != 2 && width != 4)
        return NULL;
    uint64_t length = object_field(python, string, OBJECT_SIZE);
    size_t kept = length < MAX_PYTHON_NAME_LENGTH ? length : MAX_PYTHON_NAME_LENGTH;
    uint8_t characters[MAX_PYTHON_NAME_LENGTH * 4];
    uint64_t skipped = part == STRING_END ? length - kept : 0;
    memory_read(python->memory, string_data(python, string, state) + skipped * width, characters,
                kept * width);
    char text[MAX_PYTHON_NAME_LENGTH * 4];
    char *end = text;
    for (size_t i = 0; i < kept; i++) {
        uint32_t point = 0;
        memcpy(&point, characters + i * width, width);
        end = encode_utf8(end, point);
    }
    return kept ? arena_strndup(arena, text, (size_t)(end - text)) : "";
}

/* How many bytes into its code a frame is, which is negative before it has begun. */
static bool find_offset(const struct interpreter *python, struct raw_frame raw, int64_t *offset)
{
    const struct python_layout *layout = &python->layout;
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
    if (length > MAX_LINE_TABLE_BYTES)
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

bool raw_frame_resolve(const struct interpreter *python, struct arena *arena, struct raw_frame raw,
                       enum stack_detail detail, struct stack_frame *frame)
{
    int64_t offset;
    if (object_field(python, raw.code, OBJECT_TYPE) != python->code_type ||
        !find_offset(python, raw, &offset))
        return false;
    *frame = (struct stack_frame){
        .function =
            object_string(python, arena, object_field(python, raw.code, CODE_NAME), STRING_END),
        .file = object_string(python, arena, object_field(python, raw.code, CODE_FILE), STRING_END),
        .line = detail == WITH_LINES ? find_line(python, raw.code, offset) : 0,
    };
    return frame->function && frame->file && !python->memory->failed;
}

/* ---- The interpreter and its threads ---- */

/* Py_Version came with 3.11. Each earlier version is known by a function that it introduced. */
static int find_minor(struct remote_memory *memory, struct elf_program program, int objects)
{
    static const char *const added_symbols[] = {"Py_BytesMain", "PyFrame_GetCode", "Py_NewRef"};
    uint64_t version = symbol_find(memory, program, "Py_Version", &(int){objects});
    if (version)
        return memory_u8(memory, version + 3) == 3 ? memory_u8(memory, version + 2) : 0;
    int minor = MIN_PYTHON_MINOR - 1;
    for (size_t i = 0; i < COUNT_OF(added_symbols); i++)
        minor += symbol_find(memory, program, added_symbols[i], &(int){objects}) != 0;
    return minor;
}

enum interpreter_result interpreter_find(struct interpreter *python, struct remote_memory *memory,
                                         struct elf_program program)
{
    int objects = MAX_LIBRARIES;
    if (!symbol_find(memory, program, "Py_Initialize", &objects))
        return FOUND_NO_PYTHON;
    *python = (struct interpreter){
        .memory = memory,
        .runtime = symbol_find(memory, program, "_PyRuntime", &(int){objects}),
        .code_type = symbol_find(memory, program, "PyCode_Type", &(int){objects}),
    };
    int minor = find_minor(memory, program, objects);
    return python->runtime && layout_read(&python->layout, memory, python->runtime, minor)
               ? FOUND_PYTHON
               : FOUND_OTHER_VERSION;
}

/* Interpreters and threads are both listed from the newest, so the main one is the last. */
uint64_t interpreter_main(const struct interpreter *python)
{
    uint64_t found = object_field(python, python->runtime, RUNTIME_INTERPRETER);
    for (int i = 0; found && python->layout.of[INTERPRETER_NEXT] && i < MAX_INTERPRETERS; i++) {
        uint64_t next = object_field(python, found, INTERPRETER_NEXT);
        if (!next)
            break;
        found = next;
    }
    return found;
}

/* Returns 0 unless the list ends as it should. */
static int list_threads(const struct interpreter *python, uint64_t *all)
{
    memory_refresh(python->memory);
    uint64_t interpreter = interpreter_main(python);
    uint64_t thread = interpreter ? object_field(python, interpreter, INTERPRETER_THREADS) : 0;
    int count = 0;
    for (; thread && count < MAX_THREADS; thread = object_field(python, thread, THREAD_NEXT))
        all[count++] = thread;
    return thread || python->memory->failed ? 0 : count;
}

int interpreter_threads(const struct interpreter *python, uint64_t *threads, int max_count)
{
    uint64_t *all = xrealloc(NULL, MAX_THREADS * sizeof *all);
    int count = 0;
    /* A thread that ends meanwhile may cut the list short, and so pass for the main one. */
    for (uint64_t try = 0, oldest = 0; try < MAX_TRIES; try++) {
        count = list_threads(python, all);
        if (count > 0 && all[count - 1] == oldest)
            break;
        oldest = count > 0 ? all[count - 1] : 0;
    }
    for (int i = 0; i < count && i < max_count; i++)
        threads[i] = all[count - 1 - i];
    free(all);
    return count;
}

/* ---- Stacks ---- */

/* A thread's frames, read as quickly as possible. The last slots are a ring for the outermost. */
struct frame_walk {
    struct raw_frame frames[KEPT];
    int depth;
    uint64_t calls; /* a hash of all but the innermost frame's instruction */
};

static int slot_for(int depth)
{
    return depth < KEPT ? depth : KEPT_INNERMOST + (depth - KEPT_INNERMOST) % KEPT_OUTERMOST;
}

static uint64_t innermost_frame(const struct interpreter *python, uint64_t thread)
{
    uint64_t frame = object_field(python, thread, THREAD_FRAME);
    bool is_cframe = python->layout.minor == 11 || python->layout.minor == 12;
    return is_cframe ? object_field(python, frame, CFRAME_FRAME) : frame;
}

static bool is_hidden(const struct interpreter *python, uint64_t frame)
{
    uint64_t owner = python->layout.of[FRAME_OWNER];
    return owner && memory_u8(python->memory, frame + owner) >= FIRST_HIDDEN_OWNER;
}

/* A frame that has just yielded or returned has no caller, and looks like the end of the stack. */
static bool can_be_outermost(const struct interpreter *python, uint64_t frame)
{
    const struct python_layout *layout = &python->layout;
    if (layout->minor >= 12)
        return is_hidden(python, frame);
    if (layout->minor == 11)
        return memory_u8(python->memory, frame + layout->of[FRAME_OWNER]) == OWNED_BY_THREAD;
    uint8_t executing = layout->minor == 10 ? 0 : 1;
    return memory_u8(python->memory, frame + layout->of[FRAME_STATE]) == executing;
}

/* The true outermost frame stays so, and one that was read while it changed does not. */
static bool is_outermost(const struct interpreter *python, uint64_t frame)
{
    for (int i = 0; i < CONFIRMATIONS && !python->memory->failed; i++) {
        memory_refresh(python->memory);
        if (object_field(python, frame, FRAME_CALLER) || !can_be_outermost(python, frame))
            return false;
    }
    return true;
}

static bool walk_frames(const struct interpreter *python, uint64_t thread, struct frame_walk *walk)
{
    memory_refresh(python->memory);
    walk->depth = 0;
    walk->calls = 0;
    uint64_t frame = innermost_frame(python, thread);
    uint64_t checkpoint = 0; /* for Brent's cycle detection */
    for (int step = 1; frame && step < MAX_DEPTH; step++) {
        if (frame == checkpoint)
            return false;
        checkpoint = step & (step - 1) ? checkpoint : frame;
        if (!is_hidden(python, frame)) {
            struct raw_frame raw = object_frame(python, frame);
            walk->calls = hash_number(hash_number(walk->calls, raw.code),
                                      walk->depth > 0 ? raw.instruction : 0);
            walk->frames[slot_for(walk->depth++)] = raw;
        }
        uint64_t caller = object_field(python, frame, FRAME_CALLER);
        if (!caller && !is_outermost(python, frame))
            return false;
        frame = caller;
    }
    return !python->memory->failed;
}

/* From 3.13, a call of a class that has grown hot goes through a frame that no traceback shows. */
static bool is_trampoline(const struct stack_frame *frame)
{
    return text_equal(frame->file, "__init__") && text_equal(frame->function, "__init__");
}

static bool resolve_frames(const struct interpreter *python, struct arena *arena,
                           const struct frame_walk *walk, enum stack_detail detail,
                           struct stack *stack)
{
    *stack = (struct stack){.frames = arena_alloc(arena, KEPT, sizeof *stack->frames)};
    for (int depth = 0; depth < walk->depth; depth++) {
        if (depth == KEPT_INNERMOST && walk->depth > KEPT) {
            depth += walk->depth - KEPT;
            if (stack->count > 0)
                stack->frames[stack->count - 1].omitted = walk->depth - KEPT;
        }
        struct stack_frame *frame = &stack->frames[stack->count];
        if (!raw_frame_resolve(python, arena, walk->frames[slot_for(depth)], detail, frame))
            return false;
        stack->count += !is_trampoline(frame);
    }
    return true;
}

static bool stays_the_same(const struct interpreter *python, uint64_t thread, uint64_t calls)
{
    struct frame_walk again;
    for (int i = 0; i < CONFIRMATIONS; i++)
        if (!walk_frames(python, thread, &again) || again.calls != calls)
            return false;
    return true;
}

/* A running thread changes under the reader. A walk is accepted if the next few confirm it. Failing
 * that, the deepest valid one is taken, since a torn walk usually ends too early. */
struct thread_stack interpreter_stack(const struct interpreter *python, struct arena *arena,
                                      uint64_t thread, enum stack_detail detail)
{
    struct thread_stack best = {0};
    struct frame_walk walk;
    for (int try = 0; try < MAX_TRIES; try++) {
        if (!walk_frames(python, thread, &walk))
            continue;
        bool agree = stays_the_same(python, thread, walk.calls);
        if (best.is_read && walk.depth <= best.stack.count && (!agree || walk.depth == 0))
            continue;
        struct stack stack;
        python->memory->failed = false;
        if (!resolve_frames(python, arena, &walk, detail, &stack))
            continue;
        uint64_t instruction = walk.depth > 0 ? walk.frames[0].instruction : 0;
        best = (struct thread_stack){
            .is_read = true, .position = hash_number(walk.calls, instruction), .stack = stack};
        if (agree && stack.count > 0)
            break;
    }
    if (python->layout.of[THREAD_NATIVE_ID])
        best.native_id = object_field(python, thread, THREAD_NATIVE_ID);
    return best;
}
