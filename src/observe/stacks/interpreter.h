/* Finds CPython in another process's memory, and reads its threads, frames and strings, as py-spy
 * does. The process is not stopped, so a stack is read several times until the readings agree. */
#pragma once

#include "base/alloc.h"
#include "observe/stacks/frames.h"
#include "observe/stacks/layout.h"
#include "observe/stacks/symbols.h"

enum {
    /* Of a deeper stack, the frames between these are only counted. */
    KEPT_INNERMOST = 120,
    KEPT_OUTERMOST = 40,
    MAX_PYTHON_NAME_LENGTH = 256, /* in characters */
};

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
