#include "observe/stacks/main_thread.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/proc_stat.h"
#include "base/text.h"
#include "observe/stacks/source.h"

#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_SOURCE_BYTES = 4 * 1024 * 1024,
    MAX_BASES = 64,
    MAX_ARGUMENTS = 4,
    MAX_GENERATORS = 64,
    MAX_ENTRIES = 16384,
    MAX_TRACEBACK_DEPTH = 4096,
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

/* ---- Reading exceptions ---- */

static uint64_t read_member(const struct interpreter *python, uint64_t object, uint64_t offset)
{
    return memory_u64(python->memory, object + python->layout.of[OBJECT_TYPE] + 8 + offset);
}

static uint64_t tuple_item(const struct interpreter *python, uint64_t tuple, uint64_t index)
{
    return read_member(python, tuple, (python->layout.minor < 14 ? 8 : 16) + 8 * index);
}

static const char *type_name(const struct interpreter *python, struct arena *arena, uint64_t type)
{
    char name[64] = "";
    uint64_t address = read_member(python, type, TYPE_NAME);
    for (size_t i = 0; i + 1 < sizeof name && (i == 0 || name[i - 1]); i++)
        name[i] = (char)memory_u8(python->memory, address + i);
    return text_as_utf8(arena, arena_strdup(arena, name));
}

static bool has_type(const struct interpreter *python, struct arena *arena, uint64_t object,
                     const char *type)
{
    return object &&
           text_equal(type_name(python, arena, object_field(python, object, OBJECT_TYPE)), type);
}

/* A linear search, since the hash of a string differs from process to process. The newest
 * come first, and the one that is wanted here is recent. */
static uint64_t dict_get(const struct interpreter *python, struct arena *arena, uint64_t dict,
                         const char *name)
{
    struct remote_memory *memory = python->memory;
    uint64_t keys = read_member(python, dict, DICT_KEYS);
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
            text_equal(object_string(python, arena, key, STRING_END), name))
            return memory_u64(memory, end - 8);
    }
    return 0;
}

static const char *format_exception(const struct interpreter *python, struct arena *arena,
                                    uint64_t exception, const char *type)
{
    struct buffer text = {0};
    uint64_t arguments = read_member(python, exception, EXCEPTION_ARGUMENTS);
    uint64_t count = arguments ? object_field(python, arguments, OBJECT_SIZE) : 0;
    const char *quote = text_equal(type, "KeyError") ? "'" : "";
    const char *separator = ": ";
    buffer_add(&text, type);
    for (uint64_t i = 0; i < count && i < MAX_ARGUMENTS; i++) {
        uint64_t item = tuple_item(python, arguments, i);
        const char *argument = has_type(python, arena, item, "str")
                                   ? object_string(python, arena, item, STRING_START)
                                   : NULL;
        if (text_is_blank(argument))
            continue;
        buffer_printf(&text, "%s%s%s%s", separator, quote, argument, quote);
        separator = ", ";
    }
    return buffer_finish(&text, arena);
}

static struct raw_frame frame_in(const struct interpreter *python, uint64_t traceback)
{
    uint64_t frame = read_member(python, traceback, TRACEBACK_FRAME);
    if (python->layout.minor >= 11)
        frame = read_member(python, frame, FRAME_OBJECT_FRAME);
    return object_frame(python, frame);
}

/* The frame as it was when the exception passed through it. */
static struct raw_frame frame_as_recorded(const struct interpreter *python, uint64_t traceback)
{
    struct raw_frame raw = {.code = frame_in(python, traceback).code};
    uint64_t offset = (uint32_t)read_member(python, traceback, TRACEBACK_INSTRUCTION);
    if (python->layout.minor >= 11)
        raw.instruction = raw.code + python->layout.of[CODE_BYTECODE] + offset;
    else
        raw.instruction = python->layout.minor == 10 ? offset / 2 : offset;
    return raw;
}

static void read_traceback(const struct interpreter *python, struct arena *arena,
                           struct python_exception *exception)
{
    uint64_t traceback =
        read_member(python, exception->address, python->layout.minor < 11 ? 16 : 24);
    if (!has_type(python, arena, traceback, "traceback"))
        return;
    if (!raw_frame_resolve(python, arena, frame_in(python, traceback), WITH_LINES,
                           &exception->handler))
        exception->handler = (struct stack_frame){0};
    uint64_t entries[KEPT_INNERMOST];
    int depth = 0;
    for (; traceback && depth < MAX_TRACEBACK_DEPTH; depth++) {
        entries[depth % KEPT_INNERMOST] = traceback;
        traceback = read_member(python, traceback, TRACEBACK_NEXT);
    }
    struct stack *stack = &exception->stack;
    stack->frames = arena_alloc(arena, KEPT_INNERMOST, sizeof *stack->frames);
    while (stack->count < KEPT_INNERMOST && --depth >= 0 &&
           raw_frame_resolve(python, arena,
                             frame_as_recorded(python, entries[depth % KEPT_INNERMOST]), WITH_LINES,
                             &stack->frames[stack->count]))
        stack->count++;
}

static struct python_exception read_exception(const struct interpreter *python, struct arena *arena,
                                              uint64_t address)
{
    struct python_exception exception = {.address = address};
    if (!address)
        return exception;
    uint64_t mro = read_member(python, object_field(python, address, OBJECT_TYPE), TYPE_MRO);
    uint64_t count = object_field(python, mro, OBJECT_SIZE);
    for (uint64_t i = 0; i < count && i < MAX_BASES; i++)
        strlist_add(arena, &exception.types, type_name(python, arena, tuple_item(python, mro, i)));
    if (python->memory->failed || !exception.types.items ||
        strlist_find(&exception.types, "BaseException") < 0)
        return (struct python_exception){0};
    exception.text = format_exception(python, arena, address, exception.types.items[0]);
    read_traceback(python, arena, &exception);
    return exception;
}

struct python_exception exception_being_handled(const struct interpreter *python,
                                                struct arena *arena, uint64_t thread)
{
    const struct python_layout *layout = &python->layout;
    bool is_old = layout->minor < 11;
    memory_refresh(python->memory);
    /* The debug offsets leave out exc_info, which has stayed five members before the native id. */
    uint64_t item =
        memory_u64(python->memory, thread + (is_old ? 144 : layout->of[THREAD_NATIVE_ID] - 40));
    struct python_exception exception = {0};
    /* Each running generator has an item of its own. */
    for (int i = 0; item && !exception.address && i < MAX_GENERATORS; i++) {
        exception = read_exception(python, arena, memory_u64(python->memory, item + 8ULL * is_old));
        item = memory_u64(python->memory, item + (is_old ? 24 : 8));
    }
    return exception;
}

struct python_exception exception_left_uncaught(const struct interpreter *python,
                                                struct arena *arena)
{
    memory_refresh(python->memory);
    uint64_t sys = object_field(python, interpreter_main(python), INTERPRETER_SYS);
    return read_exception(python, arena, dict_get(python, arena, sys, "last_value"));
}

/* ---- Whether one ends the script ---- */

/* A program that embeds Python lives on when its scripts end. */
static bool is_plain_interpreter(struct arena *arena, pid_t pid)
{
    char path[PATH_MAX] = "";
    if (readlink(arena_printf(arena, "/proc/%d/exe", (int)pid), path, sizeof path - 1) < 0)
        return false;
    const char *slash = strrchr(path, '/');
    return strstr(slash ? slash : path, "python") != NULL;
}

static const char *outermost_function(struct stack stack)
{
    return stack.count > 0 ? stack.frames[stack.count - 1].function : "";
}

static bool is_script(const char *function)
{
    return text_equal(function, "<module>") || text_equal(function, "_run_module_as_main");
}

static bool is_in_debugger(struct stack stack)
{
    static const char *const paths[] = {"/pdb.py", "/bdb.py", "/pudb/", "/pydevd", NULL};
    for (int i = 0; i < stack.count; i++)
        if (text_has_any(stack.frames[i].file, paths))
            return true;
    return false;
}

static bool is_failure(const struct python_exception *exception)
{
    return strlist_find(&exception->types, "Exception") >= 0 &&
           strlist_find(&exception->types, "StopIteration") < 0;
}

static double seconds_in(struct timespec time)
{
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* NULL if it has been edited since the process started, as its lines may then have moved. */
static const char *read_source(struct arena *arena, pid_t pid, const char *file)
{
    const char *path =
        arena_printf(arena, "/proc/%d/%s/%s", (int)pid, *file == '/' ? "root" : "cwd", file);
    struct stat status;
    struct process process;
    double age = 0; /* in seconds, rounded down */
    if (process_read(pid, &process))
        age = seconds_in(clock_after(CLOCK_BOOTTIME, 0)) - clock_seconds(process.started_at) -
              1 / (double)sysconf(_SC_CLK_TCK);
    if (stat(path, &status) < 0 || clock_wall() - seconds_in(status.st_mtim) < age)
        return NULL;
    return file_read(arena, path, MAX_SOURCE_BYTES);
}

static bool frame_propagates(pid_t pid, const struct stack_frame *frame, enum frame_role role,
                             const struct strlist *types)
{
    /* These catch exceptions only to pass them on. */
    if (role != FRAME_HANDLES && role != FRAME_HAS_CAUGHT &&
        (text_starts(frame->file, "<frozen ") || text_ends(frame->file, "/contextlib.py")))
        return true;
    struct arena arena = {0};
    const char *source = read_source(&arena, pid, frame->file);
    bool propagates = source && source_propagates(source, frame->line, role, types);
    arena_free(&arena);
    return propagates;
}

static int find_handler(struct stack stack, const struct stack_frame *handler)
{
    for (int i = 0; handler->file && i < stack.count; i++)
        if (stack.frames[i].line == handler->line &&
            text_equal(stack.frames[i].file, handler->file) &&
            text_equal(stack.frames[i].function, handler->function))
            return i;
    return -1;
}

/* The interpreter itself catches these: in a destructor, in hasattr(), and to end an iteration. */
static bool interpreter_may_swallow(const char *function, const struct strlist *types)
{
    return text_equal(function, "__del__") ||
           (text_starts(function, "__getattr") && strlist_find(types, "AttributeError") >= 0) ||
           (text_equal(function, "__getitem__") && strlist_find(types, "IndexError") >= 0);
}

static bool will_end_script(pid_t pid, struct stack stack, const struct python_exception *exception)
{
    const struct strlist *types = &exception->types;
    int handler = find_handler(stack, &exception->handler);
    if (handler < 0 || !is_failure(exception))
        return false;
    bool calls_exit = handler > 0 && text_equal(stack.frames[handler - 1].function, "__exit__");
    if (calls_exit && !frame_propagates(pid, &stack.frames[handler - 1], FRAME_IS_EXIT, types))
        return false;
    if (!frame_propagates(pid, &stack.frames[handler],
                          calls_exit ? FRAME_CALLS_EXIT : FRAME_HANDLES, types))
        return false;
    for (int i = handler + 1; i < stack.count; i++) {
        const struct stack_frame *frame = &stack.frames[i];
        /* As with torchrun's --run-path. */
        bool is_command = i + 1 == stack.count && text_equal(frame->file, "<string>");
        const struct stack_frame *callee = &stack.frames[i - 1];
        enum frame_role role =
            text_equal(callee->function, "__exit__") ? FRAME_CALLS_EXIT : FRAME_IS_CALLER;
        if (callee->omitted > 0 || interpreter_may_swallow(callee->function, types) ||
            (!is_command && !frame_propagates(pid, frame, role, types)))
            return false;
    }
    return true;
}

static enum main_state state_after_script(pid_t pid, struct stack stack,
                                          const struct python_exception *uncaught,
                                          struct stack_frame printed)
{
    /* A library may have set it for an exception that never came as far as the script. */
    if (is_failure(uncaught) && (!uncaught->handler.file || is_script(uncaught->handler.function)))
        return MAIN_DIED;
    /* An uncaught one is forgotten only once the threads and the exit handlers have ended. Until
     * then, a traceback that no handler printed is not this process's, but a child's. */
    bool may_have_forgotten = stack.count == 0 || text_equal(outermost_function(stack), "__del__");
    if (printed.file &&
        (frame_propagates(pid, &printed, FRAME_HAS_CAUGHT, NULL) ||
         (may_have_forgotten && frame_propagates(pid, &printed, FRAME_IS_CALLER, NULL))))
        return MAIN_EXITING;
    return MAIN_ENDED;
}

struct main_thread main_thread_read(const struct interpreter *python, struct arena *arena,
                                    pid_t pid, uint64_t thread, const struct thread_stack *read,
                                    struct source_location printed)
{
    struct main_thread result = {.state = MAIN_UNKNOWN};
    if ((thread && !read->is_read) || !is_plain_interpreter(arena, pid))
        return result;
    if (is_in_debugger(read->stack)) {
        result.state = MAIN_HANDLING;
    } else if (!is_script(outermost_function(read->stack))) {
        if (thread)
            result.exception = exception_left_uncaught(python, arena);
        result.state =
            state_after_script(pid, read->stack, &result.exception,
                               (struct stack_frame){.file = printed.file, .line = printed.line});
    } else {
        result.exception = exception_being_handled(python, arena, thread);
        result.state = result.exception.address ? MAIN_HANDLING : MAIN_RUNNING;
        if (will_end_script(pid, read->stack, &result.exception))
            result.state = MAIN_UNWINDING;
    }
    return result;
}
