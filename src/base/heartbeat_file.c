#include "base/heartbeat_file.h"

#include <stdbool.h>

#define LOAD(field) __atomic_load_n(&(field), __ATOMIC_RELAXED)
#define STORE(field, value) __atomic_store_n(&(field), (value), __ATOMIC_RELAXED)
#define ADD(field, amount) __atomic_add_fetch(&(field), (amount), __ATOMIC_RELAXED)
#define EXCHANGE(field, value) __atomic_exchange_n(&(field), (value), __ATOMIC_RELAXED)

static void store_heartbeat(struct heartbeat *field, const struct heartbeat *beat)
{
    STORE(field->number, beat->number);
    STORE(field->steps_made, beat->steps_made);
    STORE(field->step, beat->step);
    STORE(field->at, beat->at);
    STORE(field->check, beat->check);
}

static void append(struct heartbeat_ring *ring, const struct heartbeat *beat)
{
    store_heartbeat(&ring->beats[ADD(ring->written, 1) % HEARTBEATS_KEPT], beat);
}

/* A step number that goes back, as at the start of an epoch, counts as one step. */
static uint64_t steps_between(int64_t before, int64_t step)
{
    return step >= before ? (uint64_t)step - (uint64_t)before : 1;
}

void heartbeat_file_add(struct heartbeat_file *file, int64_t step, int64_t at)
{
    struct heartbeat beat = {.number = ADD(file->count, 1), .step = step, .at = at};
    bool is_first = beat.number == 1;
    int64_t before = EXCHANGE(file->step, step);
    beat.steps_made = ADD(file->steps_made, is_first ? 0 : steps_between(before, step));
    beat.check = heartbeat_checksum(&beat);
    if (is_first) {
        STORE(file->first_at, at);
        STORE(file->version, HEARTBEAT_FILE_VERSION);
        STORE(file->magic, HEARTBEAT_FILE_MAGIC);
    }
    store_heartbeat(&file->latest, &beat);
    if (is_first || step != before)
        append(&file->arrivals, &beat);
    if (is_first || at - HEARTBEAT_MARK_NANOSECONDS >= LOAD(file->marked_at)) {
        STORE(file->marked_at, at);
        append(&file->marks, &beat);
    }
}
