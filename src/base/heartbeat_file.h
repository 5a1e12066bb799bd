/* The file through which a worker's heartbeats reach its launcher. The worker maps it, and the
 * launcher reads it at any moment. There is no lock, which a killed process could leave taken: a
 * heartbeat that is read while half written fails its checksum, and is ignored. */
#pragma once

#include <stdint.h>

#define HEARTBEAT_FILE_MAGIC UINT32_C(0x7462626c) /* "lbbt" */

enum {
    HEARTBEAT_FILE_VERSION = 1,
    HEARTBEATS_KEPT = 16,
    HEARTBEAT_MARK_NANOSECONDS = 500 * 1000 * 1000,
};

struct heartbeat {
    uint64_t number;     /* counted from 1 */
    uint64_t steps_made; /* since the first beat; it rises even where `step` starts again */
    int64_t step;
    int64_t at; /* nanoseconds on CLOCK_MONOTONIC */
    uint64_t check;
};

struct heartbeat_ring {
    uint64_t written;
    struct heartbeat beats[HEARTBEATS_KEPT];
};

struct heartbeat_file {
    uint32_t magic, version;
    int64_t first_at;

    /* The writers' running state. */
    uint64_t count, steps_made;
    int64_t step, marked_at;

    struct heartbeat latest;
    struct heartbeat_ring arrivals; /* the first beat of each step */
    struct heartbeat_ring marks;    /* at least HEARTBEAT_MARK_NANOSECONDS apart, for the rate */
};

static inline uint64_t heartbeat_checksum(const struct heartbeat *beat)
{
    const uint64_t words[] = {beat->number, beat->steps_made, (uint64_t)beat->step,
                              (uint64_t)beat->at};
    uint64_t check = HEARTBEAT_FILE_MAGIC;
    for (int i = 0; i < 4; i++) {
        check = (check ^ words[i]) * UINT64_C(0x9e3779b97f4a7c15);
        check ^= check >> 32;
    }
    return check;
}

/* Adds a beat to a file that began as zeros. Threads and processes may do so at the same time. */
void heartbeat_file_add(struct heartbeat_file *file, int64_t step, int64_t at);
