/* Running the user's own programs, such as ssh, sbatch and kubectl. They ignore Ctrl-C, so that
 * what it means is ours to decide, and they end when this process does. */
#pragma once

#include "base/clock.h"
#include "base/error.h"
#include "base/strlist.h"

#include <sys/types.h>

enum {
    TOOL_INPUT = 1,
    TOOL_OUTPUT = 2,
    TOOL_ERRORS = 4,
};

struct tool {
    pid_t pid;
    int input, output, errors; /* our ends of its pipes, which do not block; or -1 */
    int ended;                 /* becomes readable when it has ended; -1 on old kernels */
};

/* `pipes` is a sum of the flags above. Without a pipe its input is empty, and its output is ours.
 */
bool tool_start(struct tool *tool, const char *const *words, int pipes, struct error *error);
/* Closes what is left of the pipes, and returns its status as a shell gives it. */
int tool_wait(struct tool *tool);
int tool_kill(struct tool *tool);
bool tool_has_ended(const struct tool *tool);

struct tool_call {
    const char *const *words;
    const char *input;   /* or NULL */
    size_t input_length; /* 0 for all of a C string */
    millis timeout;
    bool is_interruptible; /* it is given up if an interrupt is, or becomes, pending */
};

struct tool_result {
    int status;
    const char *output, *errors;
    size_t output_length;
};

/* Runs it to its end, and after a few seconds says what is being waited for. False if it could not
 * be started, took too long or was interrupted. */
bool tool_run(struct arena *arena, struct tool_call call, struct tool_result *result,
              struct error *error);
/* The same, but a status other than 0 is an error too, in the tool's own words. */
bool tool_succeeds(struct arena *arena, struct tool_call call, struct tool_result *result,
                   struct error *error);
