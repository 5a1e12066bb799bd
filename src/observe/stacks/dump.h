/* A stack dump: all that was read of one process, and its form in JSON. */
#pragma once

#include "base/json.h"
#include "observe/stacks/main_thread.h"
#include "observe/stacks/process.h"

enum {
    STACKS_MAX_JSON_BYTES = 47 * 1024, /* leaves a kibibyte for the caller's own members */
};

struct process_dump {
    struct process_status status;
    bool is_python;
    bool spins_in_place;
    const char *problem;          /* why there is no stack, or NULL */
    struct thread_stack *threads; /* the main one first */
    int count;
    int total;               /* with those that were not read */
    struct main_thread main; /* MAIN_UNKNOWN unless it was asked for */
};

/* Leaves out as many frames, threads and children as it takes to stay within the size limit. */
json_t *process_dump_to_json(const struct process_dump *trainer,
                             const struct process_dump *children, int count);
