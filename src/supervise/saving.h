/* Whether a worker is writing a checkpoint. The evidence is a section that it has marked as saving,
 * a framework's save in the Python stack of any of its threads, or an open checkpoint file. */
#pragma once

#include "observe/stacks/frames.h"
#include "supervise/attempt.h"

struct saving {
    enum {
        SAVING_NO,
        SAVING_UNKNOWN, /* a stack could not be read just now */
        SAVING_YES,
    } answer;
    bool in_collective; /* the save waits for other ranks */
    uint64_t position;  /* of the thread that saves, as a hash */
    char evidence[128]; /* in words */
};

/* `tree` has the processes of the worker's session, and perhaps others. Stacks take about a
 * millisecond for each process. */
struct saving saving_look(const struct attempt *attempt, const struct process_list *tree,
                          int local_rank, bool reads_stacks);

/* The outermost frame that is a library's save, or NULL. */
const struct stack_frame *saving_frame(struct stack stack);
bool saving_is_checkpoint_path(const char *path);
