/* Finds CPython in another process's memory, and reads its threads, frames and strings, as py-spy
 * does. The process is not stopped, so a stack is read several times until the readings agree. */
#pragma once

#include "base/alloc.h"
#include "observe/stacks/frames.h"
#include "observe/stacks/memory.h"

enum {
    /* Of a deeper stack, the frames between these are only counted. */
    KEPT_INNERMOST = 120,
    KEPT_OUTERMOST = 40,
    MAX_PYTHON_NAME_LENGTH = 256, /* in characters */
    MIN_PYTHON_MINOR = 8,
    MAX_PYTHON_MINOR = 15,
};

/* Offsets in CPython's 64-bit structures. Each name begins with that of its structure. */
enum python_field {
    RUNTIME_INTERPRETER,
    INTERPRETER_NEXT,
    INTERPRETER_THREADS,
    INTERPRETER_SYS, /* the dictionary of that module */
    THREAD_NEXT,
    THREAD_NATIVE_ID,
    THREAD_FRAME, /* in 3.11 and 3.12 it leads to a _PyCFrame */
    CFRAME_FRAME,
    FRAME_CALLER,
    FRAME_CODE,
    FRAME_INSTRUCTION,
    FRAME_STATE, /* up to 3.10 */
    FRAME_OWNER,
    FRAME_BYTECODE_COPY, /* free-threaded builds from 3.14 have a copy for each thread */
    CODE_FILE,
    CODE_NAME,
    CODE_FIRST_LINE,
    CODE_LINE_TABLE,
    CODE_BYTECODE,
    CODE_BYTECODE_COPIES,
    OBJECT_TYPE,
    OBJECT_SIZE,
    BYTES_DATA,
    STRING_STATE,
    STRING_ASCII_DATA,
    FIELD_COUNT,
};

struct python_layout {
    int minor;
    bool free_threaded;
    uint64_t of[FIELD_COUNT];
};

/* `runtime` is the address of _PyRuntime. False for a version that is not known. */
bool layout_read(struct python_layout *layout, struct remote_memory *memory, uint64_t runtime,
                 int minor);

struct interpreter {
    struct remote_memory *memory;
    struct python_layout layout;
    uint64_t runtime;   /* the address of _PyRuntime */
    uint64_t code_type; /* and of PyCode_Type */
};

enum interpreter_result {
    FOUND_PYTHON,
    FOUND_NO_PYTHON,
    FOUND_OTHER_VERSION,
};

enum interpreter_result interpreter_find(struct interpreter *python, struct remote_memory *memory,
                                         struct elf_program program);

/* The address of the main interpreter's state, or 0 once it is gone. */
uint64_t interpreter_main(const struct interpreter *python);

/* Stores the addresses of the oldest threads, the main one first. Returns how many exist. */
int interpreter_threads(const struct interpreter *python, uint64_t *threads, int max_count);

struct thread_stack {
    bool is_read;       /* false if no reading was consistent */
    uint64_t native_id; /* 0 before Python 3.11 */
    uint64_t position;  /* a hash of the frames and their instructions */
    struct stack stack;
};

enum stack_detail {
    NAMES_ONLY,
    WITH_LINES,
};

struct thread_stack interpreter_stack(const struct interpreter *python, struct arena *arena,
                                      uint64_t thread, enum stack_detail detail);

/* Single objects, by their addresses. */

uint64_t object_field(const struct interpreter *python, uint64_t object, enum python_field field);

enum string_part {
    STRING_START,
    STRING_END,
};

/* As UTF-8, or NULL if it is no string. Of a long one, only `part` is kept. */
const char *object_string(const struct interpreter *python, struct arena *arena, uint64_t string,
                          enum string_part part);

struct raw_frame {
    uint64_t code;
    uint64_t instruction; /* an index up to 3.10, and then an address */
    uint32_t bytecode_copy;
};

struct raw_frame object_frame(const struct interpreter *python, uint64_t frame);

/* Looks up its function, file and line. False if `raw` does not lead to a valid code object. */
bool raw_frame_resolve(const struct interpreter *python, struct arena *arena, struct raw_frame raw,
                       enum stack_detail detail, struct stack_frame *frame);
