/* Single CPython objects in another process: frames, code and strings. */
#pragma once

#include "observe/stacks/interpreter.h"

enum {
    MAX_NAME = 256, /* in characters; of a longer one, the end is kept */
};

struct raw_frame {
    uint64_t code;
    uint64_t instruction; /* an index up to 3.10, and then an address */
    uint32_t bytecode_copy;
};

uint64_t object_field(const struct interpreter *python, uint64_t object, enum field field);

/* As UTF-8, or NULL if it is no string. The second keeps the start of a long one. */
const char *object_string(const struct interpreter *python, struct arena *arena, uint64_t string);
const char *object_string_start(const struct interpreter *python, struct arena *arena,
                                uint64_t string);

struct raw_frame object_frame(const struct interpreter *python, uint64_t frame);

/* False if `raw` is not what it should be. The names are valid UTF-8. */
bool object_name_frame(const struct interpreter *python, struct arena *arena, struct raw_frame raw,
                       enum detail detail, struct stack_frame *frame);
