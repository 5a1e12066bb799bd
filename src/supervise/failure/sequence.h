/* How far a rank has come in the collectives of a process group, as PyTorch's NCCL watchdog and
 * Paddle's tracer log it after a time-out. */
#pragma once

#include <stdbool.h>

struct collective_sequence {
    bool is_known;
    char group[48]; /* a name that all of its ranks share */
    long long entered, completed;
};

/* Reads a line of the rank's output. */
void sequence_read(struct collective_sequence *sequence, const char *line);

static inline bool sequence_is_waiting(const struct collective_sequence *sequence)
{
    return sequence->is_known && sequence->entered > sequence->completed;
}
