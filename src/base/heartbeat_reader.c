#include "base/heartbeat_reader.h"

#include "base/log.h"

#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

#define MILLISECOND INT64_C(1000000)
#define SECOND (1000 * MILLISECOND)
#define RATE_WINDOW (5 * SECOND)

struct valid_heartbeats {
    struct heartbeat beats[HEARTBEATS_KEPT];
    int count;
};

static bool is_valid(const struct heartbeat *beat, int64_t now)
{
    return beat->check == heartbeat_checksum(beat) && beat->number >= 1 &&
           beat->number <= INT64_MAX && beat->at >= 0 && beat->at <= now;
}

static int compare_times(const void *a, const void *b)
{
    const struct heartbeat *first = a;
    const struct heartbeat *second = b;
    if (first->at != second->at)
        return first->at < second->at ? -1 : 1;
    return (first->number > second->number) - (first->number < second->number);
}

static struct valid_heartbeats oldest_first(const struct heartbeat_ring *ring, int64_t now)
{
    struct valid_heartbeats valid = {0};
    for (int i = 0; i < HEARTBEATS_KEPT; i++)
        if (is_valid(&ring->beats[i], now))
            valid.beats[valid.count++] = ring->beats[i];
    qsort(valid.beats, (size_t)valid.count, sizeof *valid.beats, compare_times);
    return valid;
}

static const struct heartbeat *later_of(const struct heartbeat *beat,
                                        const struct valid_heartbeats *others)
{
    const struct heartbeat *other = others->count ? &others->beats[others->count - 1] : NULL;
    return !beat || (other && compare_times(other, beat) > 0) ? other : beat;
}

static double find_rate(const struct valid_heartbeats *marks, const struct heartbeat *last,
                        int64_t now)
{
    const struct heartbeat *from = &marks->beats[0];
    for (int i = 1; i < marks->count && last->at - marks->beats[i].at >= RATE_WINDOW; i++)
        from = &marks->beats[i];
    if (marks->count == 0 || from->at >= last->at || from->number >= last->number ||
        from->steps_made > last->steps_made)
        return 0;
    double span = (double)(last->at - from->at);
    double rate = (double)(last->steps_made - from->steps_made) * SECOND / span;
    /* Once the next heartbeat is overdue by twice the usual interval, the rate decays to 0. */
    double overdue = (double)(now - last->at) - 2 * span / (double)(last->number - from->number);
    double window = span > RATE_WINDOW ? span : RATE_WINDOW;
    if (overdue <= 0)
        return rate;
    return overdue < window ? rate * (1 - overdue / window) : 0;
}

bool heartbeats_interpret(const struct heartbeat_file *file, int64_t now,
                          struct heartbeat_summary *beats)
{
    *beats = (struct heartbeat_summary){0};
    if (file->magic != HEARTBEAT_FILE_MAGIC || file->version != HEARTBEAT_FILE_VERSION)
        return false;
    struct valid_heartbeats arrivals = oldest_first(&file->arrivals, now);
    struct valid_heartbeats marks = oldest_first(&file->marks, now);
    const struct heartbeat *last = is_valid(&file->latest, now) ? &file->latest : NULL;
    last = later_of(later_of(last, &arrivals), &marks);
    if (!last)
        return false;
    bool has_first = file->first_at >= 0 && file->first_at <= last->at;
    *beats = (struct heartbeat_summary){.count = last->number,
                                        .first_at =
                                            (has_first ? file->first_at : last->at) / MILLISECOND,
                                        .last_at = last->at / MILLISECOND,
                                        .step = last->step,
                                        .steps_per_second = find_rate(&marks, last, now),
                                        .steps_made = last->steps_made,
                                        .arrival_count = arrivals.count,
                                        .arrivals_so_far = file->arrivals.written};
    for (int i = 0; i < arrivals.count; i++)
        beats->arrivals[i] = (struct step_arrival){.step = arrivals.beats[i].step,
                                                   .at = arrivals.beats[i].at / MILLISECOND};
    return true;
}

static void warn_once_of_version(const struct heartbeat_file *file)
{
    static bool has_warned;
    if (has_warned || file->magic != HEARTBEAT_FILE_MAGIC ||
        file->version <= HEARTBEAT_FILE_VERSION)
        return;
    has_warned = true;
    log_warning(
        "a worker's heartbeats have version %u, and this launcher reads only version %d; start the "
        "job with the Longboat that the worker uses",
        file->version, HEARTBEAT_FILE_VERSION);
}

bool heartbeats_read(const char *path, struct heartbeat_summary *beats)
{
    struct heartbeat_file file = {0};
    *beats = (struct heartbeat_summary){0};
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return false;
    ssize_t length = pread(fd, &file, sizeof file, 0);
    close(fd);
    warn_once_of_version(&file);
    if (length != sizeof file)
        return false;
    return heartbeats_interpret(&file, (clock_now() + 1) * MILLISECOND, beats);
}

json_t *heartbeats_to_json_at(const struct heartbeat_summary *beats, millis now)
{
    json_t *arrivals = json_array();
    for (int i = 0; i < beats->arrival_count; i++) {
        uint64_t before = (uint64_t)beats->step - (uint64_t)beats->arrivals[i].step;
        json_array_append_new(arrivals, json_integer((json_int_t)before));
        json_array_append_new(arrivals, json_integer(now - beats->arrivals[i].at));
    }
    return json_pack("{sI sI sI sI so}", "count", (json_int_t)beats->count, "step",
                     (json_int_t)beats->step, "steps_made", (json_int_t)beats->steps_made, "span",
                     (json_int_t)(beats->last_at - beats->first_at), "arrivals", arrivals);
}

json_t *heartbeats_to_json(const struct heartbeat_summary *beats)
{
    return heartbeats_to_json_at(beats, clock_now());
}
