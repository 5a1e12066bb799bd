#include "observe/stacks/main_thread.h"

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
};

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

/* In seconds, rounded down; 0 if /proc does not say. */
static double process_age(pid_t pid)
{
    struct process process;
    if (!process_read(pid, &process))
        return 0;
    double tick = 1 / (double)sysconf(_SC_CLK_TCK);
    return seconds_in(clock_after(CLOCK_BOOTTIME, 0)) - clock_seconds(process.started_at) - tick;
}

/* NULL if it has been edited since the process started, as its lines may then have moved. */
static const char *read_source(struct arena *arena, pid_t pid, const char *file)
{
    const char *path =
        arena_printf(arena, "/proc/%d/%s/%s", (int)pid, *file == '/' ? "root" : "cwd", file);
    struct stat status;
    double age = process_age(pid);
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
