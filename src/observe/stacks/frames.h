/* A Python stack, and what can be inferred from its names: where the user's own code is, and
 * whether it waits in a collective or for a data loader. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct stack_frame {
    const char *function;
    const char *file;
    int line;    /* 0 if it is not known */
    int omitted; /* how many callers are left out between this frame and the next */
};

struct stack {
    struct stack_frame *frames; /* the innermost first */
    int count;
};

const char *frame_base_name(const struct stack_frame *frame);

/* The innermost frame of the user's own code, or failing that the most informative. -1 if empty. */
int stack_own_frame(struct stack stack);

/* The name of the call in which it waits for other ranks, or NULL. */
const char *stack_collective(struct stack stack);

bool stack_awaits_loader(struct stack stack);

/* Whether a library's own thread only waits for work, with none of the user's code in it. */
bool stack_is_idle_helper(struct stack stack);

enum loader_state {
    NOT_A_LOADER,
    LOADER_IDLE,
    LOADER_BUSY,
};

/* For a process that may be a data loader's. A busy one's stack is cut down to its task. */
enum loader_state stack_trim_to_loader_task(struct stack *stack);

/* These add to a hash, which starts at 0. */
uint64_t hash_number(uint64_t hash, uint64_t number);
uint64_t hash_text(uint64_t hash, const char *text);
