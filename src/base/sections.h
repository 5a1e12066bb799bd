/* A worker's sections, as its launcher sees them. Nothing in the worker's file is trusted. */
#pragma once

#include "base/clock.h"
#include "base/section_table.h"

#include <sys/types.h>

struct section {
    char name[SECTION_NAME_SIZE];
    millis began_at; /* as clock_now() */
    millis timeout;  /* 0 for none */
    bool is_saving;
    pid_t pid, session;
};

struct section_time {
    char name[SECTION_NAME_SIZE];
    int64_t count;
    millis total, longest;
};

struct sections {
    bool expects_beats, has_unnumbered_beats;
    millis changed_at;                      /* when one last began or ended, or 0 */
    millis shortest_timeout;                /* of all so far, or 0 */
    struct section open[MAX_OPEN_SECTIONS]; /* background ones first, then the outermost */
    int open_count;
    struct section_time ended[MAX_SECTION_NAMES];
    int ended_count;
};

/* Zeroes `sections` if there is no file. Those that a dead child of `worker` left open are left
 * out. */
void sections_read(const char *path, pid_t worker, struct sections *sections);
/* From a copy of the file that was taken before `now`. */
void sections_interpret(const struct progress_file *file, millis now, struct sections *sections);

/* The innermost open one, and the innermost with a time-out. NULL if there is none. */
const struct section *sections_innermost(const struct sections *sections);
const struct section *sections_limiting(const struct sections *sections);

/* While this is set, the worker waits for its signal before it begins another save. */
void sections_set_signal_waits(const char *path, bool waits);
