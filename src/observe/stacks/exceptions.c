#include "observe/stacks/exceptions.h"

#include "base/buffer.h"
#include "base/text.h"
#include "observe/stacks/objects.h"

#include <string.h>

enum {
    MAX_BASES = 64,
    MAX_ARGUMENTS = 4,
    MAX_GENERATORS = 64,
    MAX_ENTRIES = 16384,
    DEEPEST_TRACEBACK = 4096,
    /* From the end of an object's header, which is longer in free-threaded builds. */
    TYPE_NAME = 8,
    TYPE_MRO = 328,
    EXCEPTION_ARGUMENTS = 8,
    TRACEBACK_NEXT = 0,
    TRACEBACK_FRAME = 8,
    TRACEBACK_INSTRUCTION = 16,
    FRAME_OBJECT_FRAME = 8,
    DICT_KEYS = 16,
};

static uint64_t member(const struct interpreter *python, uint64_t object, uint64_t offset)
{
    return memory_u64(python->memory, object + python->layout.of[OBJECT_TYPE] + 8 + offset);
}

static uint64_t tuple_item(const struct interpreter *python, uint64_t tuple, uint64_t index)
{
    return member(python, tuple, (python->layout.minor < 14 ? 8 : 16) + 8 * index);
}

static const char *type_name(const struct interpreter *python, struct arena *arena, uint64_t type)
{
    char name[64] = "";
    uint64_t address = member(python, type, TYPE_NAME);
    for (size_t i = 0; i + 1 < sizeof name && (i == 0 || name[i - 1]); i++)
        name[i] = (char)memory_u8(python->memory, address + i);
    return text_as_utf8(arena, arena_strdup(arena, name));
}

static bool is_a(const struct interpreter *python, struct arena *arena, uint64_t object,
                 const char *type)
{
    return object &&
           text_equal(type_name(python, arena, object_field(python, object, OBJECT_TYPE)), type);
}

/* Goes through the entries, since the hash of a string differs from process to process. The newest
 * come first, and the one that is wanted here is recent. */
static uint64_t look_up(const struct interpreter *python, struct arena *arena, uint64_t dict,
                        const char *name)
{
    struct memory *memory = python->memory;
    uint64_t keys = member(python, dict, DICT_KEYS);
    uint64_t count;
    uint64_t entries;
    uint64_t entry_size = 24;
    if (python->layout.minor < 11) {
        uint64_t slots = memory_u64(memory, keys + 8);
        count = memory_u64(memory, keys + 32);
        entries = keys + 40 + slots * (slots <= 0xff ? 1 : slots <= 0xffff ? 2 : 4);
    } else {
        count = memory_u64(memory, keys + 24);
        entries = keys + 32 + (UINT64_C(1) << (memory_u8(memory, keys + 9) & 63));
        if (memory_u8(memory, keys + 10) != 0) /* with only strings as keys, no hashes are kept */
            entry_size = 16;
    }
    for (; count > 0 && count <= MAX_ENTRIES && !memory->failed; count--) {
        uint64_t end = entries + count * entry_size;
        uint64_t key = memory_u64(memory, end - 16);
        if (key && object_field(python, key, OBJECT_SIZE) == strlen(name) &&
            text_equal(object_string(python, arena, key), name))
            return memory_u64(memory, end - 8);
    }
    return 0;
}

static const char *text_of(const struct interpreter *python, struct arena *arena,
                           uint64_t exception, const char *type)
{
    struct buffer text = {0};
    uint64_t arguments = member(python, exception, EXCEPTION_ARGUMENTS);
    uint64_t count = arguments ? object_field(python, arguments, OBJECT_SIZE) : 0;
    const char *quote = text_equal(type, "KeyError") ? "'" : "";
    const char *separator = ": ";
    buffer_add(&text, type);
    for (uint64_t i = 0; i < count && i < MAX_ARGUMENTS; i++) {
        uint64_t item = tuple_item(python, arguments, i);
        const char *words =
            is_a(python, arena, item, "str") ? object_string_start(python, arena, item) : NULL;
        if (text_is_blank(words))
            continue;
        buffer_printf(&text, "%s%s%s%s", separator, quote, words, quote);
        separator = ", ";
    }
    return buffer_finish(&text, arena);
}

static struct raw_frame frame_in(const struct interpreter *python, uint64_t traceback)
{
    uint64_t frame = member(python, traceback, TRACEBACK_FRAME);
    if (python->layout.minor >= 11)
        frame = member(python, frame, FRAME_OBJECT_FRAME);
    return object_frame(python, frame);
}

/* The frame as it was when the exception passed through it. */
static struct raw_frame frame_as_recorded(const struct interpreter *python, uint64_t traceback)
{
    struct raw_frame raw = {.code = frame_in(python, traceback).code};
    uint64_t offset = (uint32_t)member(python, traceback, TRACEBACK_INSTRUCTION);
    if (python->layout.minor >= 11)
        raw.instruction = raw.code + python->layout.of[CODE_BYTECODE] + offset;
    else
        raw.instruction = python->layout.minor == 10 ? offset / 2 : offset;
    return raw;
}

static void read_traceback(const struct interpreter *python, struct arena *arena,
                           struct exception *exception)
{
    uint64_t traceback = member(python, exception->address, python->layout.minor < 11 ? 16 : 24);
    if (!is_a(python, arena, traceback, "traceback"))
        return;
    if (!object_name_frame(python, arena, frame_in(python, traceback), WITH_LINES,
                           &exception->handler))
        exception->handler = (struct stack_frame){0};
    uint64_t entries[KEPT_INNERMOST];
    int depth = 0;
    for (; traceback && depth < DEEPEST_TRACEBACK; depth++) {
        entries[depth % KEPT_INNERMOST] = traceback;
        traceback = member(python, traceback, TRACEBACK_NEXT);
    }
    struct stack *stack = &exception->stack;
    stack->frames = arena_alloc(arena, KEPT_INNERMOST, sizeof *stack->frames);
    while (stack->count < KEPT_INNERMOST && --depth >= 0 &&
           object_name_frame(python, arena,
                             frame_as_recorded(python, entries[depth % KEPT_INNERMOST]), WITH_LINES,
                             &stack->frames[stack->count]))
        stack->count++;
}

static struct exception read_exception(const struct interpreter *python, struct arena *arena,
                                       uint64_t address)
{
    struct exception exception = {.address = address};
    if (!address)
        return exception;
    uint64_t mro = member(python, object_field(python, address, OBJECT_TYPE), TYPE_MRO);
    uint64_t count = object_field(python, mro, OBJECT_SIZE);
    for (uint64_t i = 0; i < count && i < MAX_BASES; i++)
        strlist_add(arena, &exception.types, type_name(python, arena, tuple_item(python, mro, i)));
    if (python->memory->failed || !exception.types.items ||
        strlist_find(&exception.types, "BaseException") < 0)
        return (struct exception){0};
    exception.text = text_of(python, arena, address, exception.types.items[0]);
    read_traceback(python, arena, &exception);
    return exception;
}

struct exception exception_being_handled(const struct interpreter *python, struct arena *arena,
                                         uint64_t thread)
{
    const struct layout *layout = &python->layout;
    bool is_old = layout->minor < 11;
    memory_refresh(python->memory);
    /* The debug offsets leave out exc_info, which has stayed five members before the native id. */
    uint64_t item =
        memory_u64(python->memory, thread + (is_old ? 144 : layout->of[THREAD_NATIVE_ID] - 40));
    struct exception exception = {0};
    /* Each running generator has an item of its own. */
    for (int i = 0; item && !exception.address && i < MAX_GENERATORS; i++) {
        exception = read_exception(python, arena, memory_u64(python->memory, item + 8ULL * is_old));
        item = memory_u64(python->memory, item + (is_old ? 24 : 8));
    }
    return exception;
}

struct exception exception_left_uncaught(const struct interpreter *python, struct arena *arena)
{
    memory_refresh(python->memory);
    uint64_t sys = object_field(python, interpreter_main(python), INTERPRETER_SYS);
    return read_exception(python, arena, look_up(python, arena, sys, "last_value"));
}
