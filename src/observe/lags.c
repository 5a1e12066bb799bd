#include "observe/lags.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
#define LEAST_DRIFT 0.02 /* of the time between beats */

enum {
    MAX_DELAY = 3600
};

struct sighting {
    int64_t step;
    double at;
    struct rank_lags *rank;
};

static double square(double number)
{
    return number * number;
}

static int compare_numbers(const void *a, const void *b)
{
    return COMPARE(*(const double *)a, *(const double *)b);
}

void numbers_sort(double *numbers, size_t count)
{
    qsort(numbers, count, sizeof *numbers, compare_numbers);
}

static double nth_of_others(const double *sorted, size_t place, double own)
{
    return sorted[place] < own ? sorted[place] : sorted[place + 1];
}

double median_of_others(const double *sorted, size_t count, double own)
{
    size_t others = count - 1;
    return (nth_of_others(sorted, (others - 1) / 2, own) + nth_of_others(sorted, others / 2, own)) /
           2;
}

/* Steps that go back belong to another epoch, so only those since are kept. */
static bool read_arrivals(struct rank_lags *rank, const json_t *beats, double delay)
{
    const json_t *list = json_object_get(beats, "arrivals");
    uint64_t last = (uint64_t)json_integer_value(json_object_get(beats, "step"));
    if (json_array_size(list) > 2 * HEARTBEATS_KEPT)
        return false;
    for (size_t i = 0; i + 1 < json_array_size(list); i += 2) {
        const json_t *before = json_array_get(list, i);
        const json_t *age = json_array_get(list, i + 1);
        if (!json_is_integer(before) || !json_is_integer(age))
            return false;
        int64_t step = (int64_t)(last - (uint64_t)json_integer_value(before));
        double at = -(double)json_integer_value(age) / 1000 - delay;
        int count = rank->arrival_count;
        if (count && (step <= rank->arrivals[count - 1].step || at < rank->arrivals[count - 1].at))
            count = 0;
        rank->arrivals[count].step = step;
        rank->arrivals[count].at = at;
        rank->arrival_count = count + 1;
    }
    return true;
}

static void measure_gaps(struct rank_lags *rank)
{
    double gaps[HEARTBEATS_KEPT] = {0};
    double step_times[HEARTBEATS_KEPT] = {0};
    size_t count = 0;
    for (int i = 1; i < rank->arrival_count; i++, count++) {
        uint64_t steps = (uint64_t)rank->arrivals[i].step - (uint64_t)rank->arrivals[i - 1].step;
        gaps[count] = rank->arrivals[i].at - rank->arrivals[i - 1].at;
        step_times[count] = gaps[count] / (double)steps;
    }
    numbers_sort(gaps, count);
    numbers_sort(step_times, count);
    rank->gap = gaps[count / 2];
    rank->step_time = step_times[count / 2];
}

static bool read_rank(struct rank_lags *rank, const json_t *entry)
{
    const json_t *number = json_object_get(entry, "rank");
    const json_t *beats = json_object_get(entry, "beats");
    double delay = json_number_value(json_object_get(entry, "delay"));
    if (!json_is_integer(number) || json_integer_value(number) < 0 ||
        json_integer_value(number) > INT_MAX || delay < -MAX_DELAY || delay > MAX_DELAY)
        return false;
    *rank = (struct rank_lags){
        .rank = (int)json_integer_value(number),
        .beats = json_integer_value(json_object_get(beats, "count")),
        .steps_made = json_integer_value(json_object_get(beats, "steps_made")),
        .span = (double)json_integer_value(json_object_get(beats, "span")) / 1000};
    if (rank->beats <= 0 || rank->steps_made < 0 || rank->span < 0 ||
        !read_arrivals(rank, beats, delay))
        return false;
    measure_gaps(rank);
    return true;
}

static int compare_ranks(const void *a, const void *b)
{
    return COMPARE(((const struct rank_lags *)a)->rank, ((const struct rank_lags *)b)->rank);
}

static size_t drop_repeated_ranks(struct rank_lags *ranks, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++)
        if (kept == 0 || ranks[i].rank != ranks[kept - 1].rank)
            memmove(&ranks[kept++], &ranks[i], sizeof *ranks);
    return kept;
}

static int compare_sightings(const void *a, const void *b)
{
    const struct sighting *first = a;
    const struct sighting *second = b;
    return first->step != second->step ? COMPARE(first->step, second->step)
                                       : COMPARE(first->at, second->at);
}

/* `times` is room for as many numbers. */
static void compare_at_step(const struct sighting *sightings, size_t count, double *times)
{
    for (size_t i = 0; i < count; i++)
        times[i] = sightings[i].at;
    for (size_t i = 0; i < count; i++) {
        struct rank_lags *rank = sightings[i].rank;
        rank->lags[rank->lag_count++] = times[i] - median_of_others(times, count, times[i]);
    }
}

/* Von Neumann's ratio, of squared changes to variance, is 2 for independent numbers and well under
 * 1 for a random walk. Lags that hardly vary tell nothing. They must not be sorted yet. */
static bool lags_drift(const struct rank_lags *rank)
{
    double mean = 0, scatter = 0, changes = 0;
    for (int i = 0; i < rank->lag_count; i++)
        mean += rank->lags[i] / rank->lag_count;
    for (int i = 0; i < rank->lag_count; i++) {
        scatter += square(rank->lags[i] - mean);
        changes += i > 0 ? square(rank->lags[i] - rank->lags[i - 1]) : 0;
    }
    return changes < scatter && scatter > rank->lag_count * square(LEAST_DRIFT * rank->gap);
}

static void find_lags(struct arena *arena, struct rank_lags *ranks, size_t count)
{
    struct sighting *sightings = arena_alloc(arena, count * HEARTBEATS_KEPT, sizeof *sightings);
    double *times = arena_alloc(arena, count, sizeof *times);
    size_t total = 0;
    for (struct rank_lags *rank = ranks; rank < ranks + count; rank++)
        for (int i = 0; i < rank->arrival_count; i++)
            sightings[total++] =
                (struct sighting){rank->arrivals[i].step, rank->arrivals[i].at, rank};
    qsort(sightings, total, sizeof *sightings, compare_sightings);
    for (size_t first = 0, end = 0; first < total; first = end) {
        while (end < total && sightings[end].step == sightings[first].step)
            end++;
        if (end - first > count / 2)
            compare_at_step(sightings + first, end - first, times);
    }
    for (size_t i = 0; i < count; i++) {
        ranks[i].drifts = lags_drift(&ranks[i]);
        numbers_sort(ranks[i].lags, (size_t)ranks[i].lag_count);
    }
}

struct rank_lags *lags_measure(struct arena *arena, const json_t *ranks, size_t *count)
{
    struct rank_lags *all = arena_alloc(arena, json_array_size(ranks) + 1, sizeof *all);
    size_t found = 0;
    for (size_t i = 0; i < json_array_size(ranks); i++)
        found += read_rank(&all[found], json_array_get(ranks, i));
    qsort(all, found, sizeof *all, compare_ranks);
    *count = drop_repeated_ranks(all, found);
    if (*count >= 2)
        find_lags(arena, all, *count);
    return all;
}
