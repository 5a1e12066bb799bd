#include "base/heartbeat_file.h"

#include <stdbool.h>

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), (value), __ATOMIC_RELAXED)
#define ADD(place, amount) __atomic_add_fetch(&(place), (amount), __ATOMIC_RELAXED)
#define EXCHANGE(place, value) __atomic_exchange_n(&(place), (value), __ATOMIC_RELAXED)

static void put(struct heartbeat *place, const struct heartbeat *beat)
{
    STORE(place->number, beat->number);
    STORE(place->steps_made, beat->steps_made);
    STORE(place->step, beat->step);
    STORE(place->at, beat->at);
    STORE(place->check, beat->check);
}

static void append(struct heartbeat_ring *ring, const struct heartbeat *beat)
{
    put(&ring->beats[ADD(ring->written, 1) % HEARTBEATS_KEPT], beat);
}

/* A step that goes back, as at the start of an epoch, is one more. */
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
        STORE(file->name, HEARTBEAT_FILE_MAGIC);
    }
    put(&file->latest, &beat);
    if (is_first || step != before)
        append(&file->arrivals, &beat);
    if (is_first || at - HEARTBEAT_MARK_NANOSECONDS >= LOAD(file->marked_at)) {
        STORE(file->marked_at, at);
        append(&file->marks, &beat);
    }
}
