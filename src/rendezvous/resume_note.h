/* What a job's parameter servers need to go on from the right save. Launchers and the coordinator
 * each keep the newest that they have seen, so that it outlasts any of them, and none reads it. */
#pragma once

#include <stdint.h>

enum {
    MAX_RESUME_NOTE = 512 * 1024
};

struct resume_note {
    int64_t job; /* the same on all nodes and in all generations; 0 until the first plan */
    int64_t run; /* the same too when a scheduler starts the whole job again, or 0 */
    int64_t serial;
    const char *state; /* empty or NULL for none */
};

/* Copies `other` unless it is older. Free what is kept with resume_note_clear(). */
void resume_note_keep(struct resume_note *kept, const struct resume_note *other);
void resume_note_clear(struct resume_note *kept);
