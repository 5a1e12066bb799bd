/* The offsets of the members of CPython's structures, for each 64-bit version. */
#pragma once

#include "observe/stacks/memory.h"

enum {
    MIN_PYTHON_MINOR = 8,
    MAX_PYTHON_MINOR = 15,
};

/* Each is an offset in the structure that its name begins with. */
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
