/* All that was read of a process, and its form in JSON. */
#pragma once

#include "base/json.h"
#include "observe/stacks/main_thread.h"

struct portrait {
    struct process_facts facts;
    bool is_python;
    bool spins_in_place;
    const char *problem;          /* why there is no stack, or NULL */
    struct thread_stack *threads; /* the main one first */
    int count;
    int total;               /* with those that were not read */
    struct main_thread main; /* MAIN_UNKNOWN unless it was asked for */
};

/* Leaves out as many frames, threads and children as it takes to stay within the size limit. */
json_t *portrait_json(const struct portrait *trainer, const struct portrait *children, int count);
