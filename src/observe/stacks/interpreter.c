#include "observe/stacks/interpreter.h"

#include "base/text.h"
#include "observe/stacks/objects.h"

#include <stdlib.h>

enum {
    MAX_LIBRARIES = 1024,
    MAX_THREADS = 8192,
    MAX_INTERPRETERS = 1024,
    DEEPEST = 200000,
    TRIES = 24,
    CONFIRMATIONS = 4,
    OWNED_BY_THREAD = 0,
    FIRST_HIDDEN_OWNER = 3, /* of frames that only mark an entry from C */
    KEPT = KEPT_INNERMOST + KEPT_OUTERMOST,
};

/* Py_Version came with 3.11. Each earlier version is known by a function that it introduced. */
static int find_minor(struct memory *memory, struct program program, int objects)
{
    static const char *const novelties[] = {"Py_BytesMain", "PyFrame_GetCode", "Py_NewRef"};
    uint64_t version = symbol_find(memory, program, "Py_Version", &(int){objects});
    if (version)
        return memory_u8(memory, version + 3) == 3 ? memory_u8(memory, version + 2) : 0;
    int minor = OLDEST_MINOR - 1;
    for (size_t i = 0; i < COUNT_OF(novelties); i++)
        minor += symbol_find(memory, program, novelties[i], &(int){objects}) != 0;
    return minor;
}

enum finding interpreter_find(struct interpreter *python, struct memory *memory,
                              struct program program)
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

int interpreter_threads(const struct interpreter *python, uint64_t *threads, int most)
{
    uint64_t *all = xrealloc(NULL, MAX_THREADS * sizeof *all);
    int count = 0;
    /* A thread that ends meanwhile may cut the list short, and so pass for the main one. */
    for (uint64_t try = 0, oldest = 0; try < TRIES; try++) {
        count = list_threads(python, all);
        if (count > 0 && all[count - 1] == oldest)
            break;
        oldest = count > 0 ? all[count - 1] : 0;
    }
    for (int i = 0; i < count && i < most; i++)
        threads[i] = all[count - 1 - i];
    free(all);
    return count;
}

/* A thread's frames, taken as quickly as can be. The outermost go round in the last slots. */
struct walk {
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
    const struct layout *layout = &python->layout;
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

static bool walk_frames(const struct interpreter *python, uint64_t thread, struct walk *walk)
{
    memory_refresh(python->memory);
    walk->depth = 0;
    walk->calls = HASH_START;
    uint64_t frame = innermost_frame(python, thread);
    uint64_t landmark = 0; /* moves at each power of two, and is met again only in a cycle */
    for (int step = 1; frame && step < DEEPEST; step++) {
        if (frame == landmark)
            return false;
        landmark = step & (step - 1) ? landmark : frame;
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

static bool name_frames(const struct interpreter *python, struct arena *arena,
                        const struct walk *walk, enum detail detail, struct stack *stack)
{
    *stack = (struct stack){.frames = arena_alloc(arena, KEPT, sizeof *stack->frames)};
    for (int depth = 0; depth < walk->depth; depth++) {
        if (depth == KEPT_INNERMOST && walk->depth > KEPT) {
            depth += walk->depth - KEPT;
            if (stack->count > 0)
                stack->frames[stack->count - 1].omitted = walk->depth - KEPT;
        }
        struct stack_frame *frame = &stack->frames[stack->count];
        if (!object_name_frame(python, arena, walk->frames[slot_for(depth)], detail, frame))
            return false;
        stack->count += !is_trampoline(frame);
    }
    return true;
}

static bool stays_the_same(const struct interpreter *python, uint64_t thread, uint64_t calls)
{
    struct walk again;
    for (int i = 0; i < CONFIRMATIONS; i++)
        if (!walk_frames(python, thread, &again) || again.calls != calls)
            return false;
    return true;
}

/* A running thread changes under the reader. A walk that the next few confirm is believed. Failing
 * that, the deepest that makes sense is, since a torn one usually ends too early. */
struct thread_stack interpreter_stack(const struct interpreter *python, struct arena *arena,
                                      uint64_t thread, enum detail detail)
{
    struct thread_stack best = {0};
    struct walk walk;
    for (int try = 0; try < TRIES; try++) {
        if (!walk_frames(python, thread, &walk))
            continue;
        bool agree = stays_the_same(python, thread, walk.calls);
        if (best.is_read && walk.depth <= best.stack.count && (!agree || walk.depth == 0))
            continue;
        struct stack stack;
        python->memory->failed = false;
        if (!name_frames(python, arena, &walk, detail, &stack))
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
