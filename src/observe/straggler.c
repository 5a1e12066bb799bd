#include "observe/straggler.h"

#include "base/array.h"
#include "base/heartbeat_file.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

/* A lag is significant if it is this fraction of the heartbeat interval, and more seconds than the
 * network could have added. */
#define SIGNIFICANT_LAG 0.2
#define NETWORK_JITTER 0.02
/* Lags that vary by less than this fraction of the interval are not drifting. */
#define MIN_DRIFT 0.02
/* A rank that is more intervals than this from the others is not in lockstep with them. */
#define MAX_LOCKSTEP_LAG 1.5
/* How much longer than the others' a slow rank's steps are, and a recovered one's. */
#define SLOW_RATIO 1.3
#define RECOVERED_RATIO 1.15
#define MIN_WINDOW_SECONDS 1.0

enum {
    MAX_DELAY_SECONDS = 3600,
    MIN_LAGS = 8,
    /* A rank lags once it has been late at this many updates. Long steps are seen by many updates,
     * so one counts only after MIN_NEW_STEPS more. */
    LATE_UPDATES = 2,
    MIN_NEW_STEPS = 4,
    /* Free ranks drift past each other, so they are not taken to be in lockstep again at once. */
    UPDATES_TO_REGAIN_LOCKSTEP = 10,
    /* A rank is slow after this many slow windows in a row. Windows do not overlap, so one slow
     * step spoils only one. */
    SLOW_WINDOWS = 3,
    MIN_WINDOW_STEPS = 8,
};

/* One rank's heartbeats at one update. Times are in seconds. */
struct rank_lags {
    int rank;
    int64_t beats, steps_made;
    double span; /* from its first beat to its last */

    int arrival_count;
    struct {
        int64_t step;
        double at; /* from now, so negative */
    } arrivals[HEARTBEATS_KEPT];
    double interval;  /* the median time from one arrival to the next */
    double step_time; /* which is less, if it beats only at some steps */

    /* For the steps that most ranks have reached: the time after the others' median. Sorted. */
    int lag_count;
    double lags[HEARTBEATS_KEPT];
    bool drifts; /* each lag builds on the last, which a wait for all ranks would have wiped out */
};

struct rank_arrival {
    int64_t step;
    double at;
    struct rank_lags *rank;
};

/* What is remembered of a rank from one update to the next. */
struct rank_trend {
    int rank;
    int64_t beats;
    bool was_reported;

    int late_updates;
    int64_t late_at_step; /* of those made, when an update last counted */
    int64_t drifted_at_step;
    double lag;

    int64_t window_start_step;
    double window_start_time;
    bool has_new_window;
    double step_time, others_step_time; /* over its last window; 0 until known */
    int slow_windows;
};

struct straggler_detector {
    struct arena arena;        /* of the last update */
    struct rank_trend *trends; /* by rank */
    size_t count;
    int updates_until_lockstep;
};

static double square(double number)
{
    return number * number;
}

static int compare_numbers(const void *a, const void *b)
{
    return COMPARE(*(const double *)a, *(const double *)b);
}

static void sort_numbers(double *numbers, size_t count)
{
    qsort(numbers, count, sizeof *numbers, compare_numbers);
}

static double nth_of_others(const double *sorted, size_t index, double own)
{
    return sorted[index] < own ? sorted[index] : sorted[index + 1];
}

/* The median of `count` sorted numbers, at least two, without one of them that equals `own`. */
static double median_of_others(const double *sorted, size_t count, double own)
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

static void measure_intervals(struct rank_lags *rank)
{
    double intervals[HEARTBEATS_KEPT] = {0};
    double step_times[HEARTBEATS_KEPT] = {0};
    size_t count = 0;
    for (int i = 1; i < rank->arrival_count; i++, count++) {
        uint64_t steps = (uint64_t)rank->arrivals[i].step - (uint64_t)rank->arrivals[i - 1].step;
        intervals[count] = rank->arrivals[i].at - rank->arrivals[i - 1].at;
        step_times[count] = intervals[count] / (double)steps;
    }
    sort_numbers(intervals, count);
    sort_numbers(step_times, count);
    rank->interval = intervals[count / 2];
    rank->step_time = step_times[count / 2];
}

static bool read_rank(struct rank_lags *rank, const json_t *entry)
{
    const json_t *number = json_object_get(entry, "rank");
    const json_t *beats = json_object_get(entry, "beats");
    double delay = json_number_value(json_object_get(entry, "delay"));
    if (!json_is_integer(number) || json_integer_value(number) < 0 ||
        json_integer_value(number) > INT_MAX || delay < -MAX_DELAY_SECONDS ||
        delay > MAX_DELAY_SECONDS)
        return false;
    *rank = (struct rank_lags){
        .rank = (int)json_integer_value(number),
        .beats = json_integer_value(json_object_get(beats, "count")),
        .steps_made = json_integer_value(json_object_get(beats, "steps_made")),
        .span = (double)json_integer_value(json_object_get(beats, "span")) / 1000};
    if (rank->beats <= 0 || rank->steps_made < 0 || rank->span < 0 ||
        !read_arrivals(rank, beats, delay))
        return false;
    measure_intervals(rank);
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

static int compare_arrivals(const void *a, const void *b)
{
    const struct rank_arrival *first = a;
    const struct rank_arrival *second = b;
    return first->step != second->step ? COMPARE(first->step, second->step)
                                       : COMPARE(first->at, second->at);
}

/* `times` is room for as many numbers. */
static void compare_at_step(const struct rank_arrival *arrivals, size_t count, double *times)
{
    for (size_t i = 0; i < count; i++)
        times[i] = arrivals[i].at;
    for (size_t i = 0; i < count; i++) {
        struct rank_lags *rank = arrivals[i].rank;
        rank->lags[rank->lag_count++] = times[i] - median_of_others(times, count, times[i]);
    }
}

/* Von Neumann's ratio, of squared changes to variance, is 2 for independent numbers and well under
 * 1 for a random walk. Lags that hardly vary show nothing. They must not be sorted yet. */
static bool lags_drift(const struct rank_lags *rank)
{
    double mean = 0, sum_of_squares = 0, changes = 0;
    for (int i = 0; i < rank->lag_count; i++)
        mean += rank->lags[i] / rank->lag_count;
    for (int i = 0; i < rank->lag_count; i++) {
        sum_of_squares += square(rank->lags[i] - mean);
        changes += i > 0 ? square(rank->lags[i] - rank->lags[i - 1]) : 0;
    }
    return changes < sum_of_squares &&
           sum_of_squares > rank->lag_count * square(MIN_DRIFT * rank->interval);
}

static void find_lags(struct arena *arena, struct rank_lags *ranks, size_t count)
{
    struct rank_arrival *arrivals = arena_alloc(arena, count * HEARTBEATS_KEPT, sizeof *arrivals);
    double *times = arena_alloc(arena, count, sizeof *times);
    size_t total = 0;
    for (struct rank_lags *rank = ranks; rank < ranks + count; rank++)
        for (int i = 0; i < rank->arrival_count; i++)
            arrivals[total++] = (struct rank_arrival){
                .step = rank->arrivals[i].step, .at = rank->arrivals[i].at, .rank = rank};
    qsort(arrivals, total, sizeof *arrivals, compare_arrivals);
    for (size_t first = 0, end = 0; first < total; first = end) {
        while (end < total && arrivals[end].step == arrivals[first].step)
            end++;
        if (end - first > count / 2)
            compare_at_step(arrivals + first, end - first, times);
    }
    for (size_t i = 0; i < count; i++) {
        ranks[i].drifts = lags_drift(&ranks[i]);
        sort_numbers(ranks[i].lags, (size_t)ranks[i].lag_count);
    }
}

/* Leaves out the entries that make no sense. Sorted by rank. */
static struct rank_lags *measure_lags(struct arena *arena, const json_t *ranks, size_t *count)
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

struct straggler_detector *straggler_detector_new(void)
{
    return xcalloc(1, sizeof(struct straggler_detector));
}

void straggler_detector_free(struct straggler_detector *detector)
{
    if (detector)
        arena_free(&detector->arena);
    free(detector);
}

static bool continues(const struct rank_trend *trend, const struct rank_lags *rank)
{
    return trend->rank == rank->rank && trend->beats <= rank->beats &&
           trend->window_start_step <= rank->steps_made && trend->window_start_time <= rank->span;
}

/* A rank that has gone, or has started again, is forgotten. */
static void carry_over(const struct straggler_detector *detector, const struct rank_lags *ranks,
                       size_t count, struct rank_trend *trends)
{
    size_t old = 0;
    for (size_t i = 0; i < count; i++) {
        while (old < detector->count && detector->trends[old].rank < ranks[i].rank)
            old++;
        if (old < detector->count && continues(&detector->trends[old], &ranks[i]))
            trends[i] = detector->trends[old];
        else
            trends[i] = (struct rank_trend){.rank = ranks[i].rank,
                                            .window_start_step = ranks[i].steps_made,
                                            .window_start_time = ranks[i].span};
        trends[i].beats = ranks[i].beats;
    }
}

static double median_lag(const struct rank_lags *rank)
{
    return rank->lags[rank->lag_count / 2];
}

static bool is_in_lockstep(const struct rank_lags *rank)
{
    double max_lag = MAX_LOCKSTEP_LAG * rank->interval;
    return rank->lag_count > 0 && median_lag(rank) <= max_lag && median_lag(rank) >= -max_lag;
}

static bool ranks_run_free(const struct rank_lags *ranks, size_t count)
{
    size_t apart = 0;
    for (size_t i = 0; i < count; i++)
        apart += ranks[i].arrival_count >= MIN_LAGS && !is_in_lockstep(&ranks[i]);
    /* In a large job, some node's answer is always too old to share a step with the others'. */
    return apart > count / 32;
}

static void update_lag(struct rank_trend *trend, const struct rank_lags *rank, bool is_lockstep)
{
    if (!is_lockstep || (rank->arrival_count >= MIN_LAGS && !is_in_lockstep(rank))) {
        trend->late_updates = 0;
        return;
    }
    if (rank->lag_count < MIN_LAGS)
        return;
    int significant = 0;
    for (int i = 0; i < rank->lag_count; i++)
        significant +=
            rank->lags[i] > NETWORK_JITTER && rank->lags[i] > SIGNIFICANT_LAG * rank->interval;
    trend->lag = median_lag(rank);
    trend->drifted_at_step = rank->drifts ? rank->steps_made : trend->drifted_at_step;
    bool has_drifted =
        trend->drifted_at_step > 0 && rank->steps_made - trend->drifted_at_step < HEARTBEATS_KEPT;
    /* Three quarters of the lags begin an episode and half keep it going, so that a rank on the
     * edge is not reported again and again. */
    bool is_in_episode = trend->late_updates == LATE_UPDATES;
    bool is_late = is_in_episode ? 2 * significant > rank->lag_count
                                 : 4 * significant >= 3 * rank->lag_count && !has_drifted;
    if (!is_late) {
        trend->late_updates = 0;
    } else if (!is_in_episode && (trend->late_updates == 0 ||
                                  rank->steps_made - trend->late_at_step >= MIN_NEW_STEPS)) {
        trend->late_updates++;
        trend->late_at_step = rank->steps_made;
    }
}

static void update_window(struct rank_trend *trend, const struct rank_lags *rank)
{
    int64_t steps = rank->steps_made - trend->window_start_step;
    double seconds = rank->span - trend->window_start_time;
    trend->has_new_window = steps >= MIN_WINDOW_STEPS && seconds >= MIN_WINDOW_SECONDS;
    if (!trend->has_new_window)
        return;
    trend->step_time = seconds / (double)steps;
    trend->window_start_step = rank->steps_made;
    trend->window_start_time = rank->span;
}

static void compare_step_times(struct arena *arena, struct rank_trend *trends, size_t count)
{
    double *step_times = arena_alloc(arena, count + 1, sizeof *step_times);
    size_t known = 0;
    for (size_t i = 0; i < count; i++)
        if (trends[i].step_time > 0)
            step_times[known++] = trends[i].step_time;
    sort_numbers(step_times, known);
    for (struct rank_trend *trend = trends; trend < trends + count; trend++) {
        if (!trend->has_new_window)
            continue;
        bool is_in_episode = trend->slow_windows == SLOW_WINDOWS;
        trend->others_step_time =
            known >= 2 ? median_of_others(step_times, known, trend->step_time) : trend->step_time;
        if (trend->step_time <=
            (is_in_episode ? RECOVERED_RATIO : SLOW_RATIO) * trend->others_step_time)
            trend->slow_windows = 0;
        else if (!is_in_episode)
            trend->slow_windows++;
    }
}

static const char *format_seconds(struct arena *arena, double seconds)
{
    if (seconds >= 0.1)
        return arena_printf(arena, "%.*f s", seconds < 10 ? 2 : 0, seconds);
    return seconds >= 1e-3 ? arena_printf(arena, "%.3g ms", seconds * 1e3)
                           : arena_printf(arena, "%.3g us", seconds * 1e6);
}

static struct straggler describe_straggler(struct arena *arena, const struct rank_trend *trend,
                                           const struct rank_lags *rank)
{
    struct straggler late = {.rank = trend->rank, .is_new = !trend->was_reported};
    const char *how;
    if (trend->slow_windows == SLOW_WINDOWS) {
        late.seconds = trend->step_time - trend->others_step_time;
        how = arena_printf(arena, "its steps take %s, and the others' %s",
                           format_seconds(arena, trend->step_time),
                           format_seconds(arena, trend->others_step_time));
    } else {
        late.seconds = trend->lag;
        how =
            arena_printf(arena, "it reaches each step %s after the others (steps take %s)",
                         format_seconds(arena, trend->lag), format_seconds(arena, rank->step_time));
    }
    late.text = arena_printf(arena, "rank %d is persistently late: %s", trend->rank, how);
    return late;
}

static int list_stragglers(struct straggler_detector *detector, const struct rank_lags *ranks,
                           const struct straggler **stragglers)
{
    struct straggler *found = arena_alloc(&detector->arena, detector->count + 1, sizeof *found);
    int count = 0;
    for (size_t i = 0; i < detector->count; i++) {
        struct rank_trend *trend = &detector->trends[i];
        bool is_late = trend->late_updates == LATE_UPDATES || trend->slow_windows == SLOW_WINDOWS;
        if (is_late)
            found[count++] = describe_straggler(&detector->arena, trend, &ranks[i]);
        /* A slow rank first lags, and then drops out of lockstep. That is one episode. */
        trend->was_reported = is_late || (trend->was_reported && trend->slow_windows > 0);
    }
    *stragglers = found;
    return count;
}

int straggler_detector_update(struct straggler_detector *detector, const json_t *ranks,
                              const struct straggler **stragglers)
{
    struct arena scratch = {0};
    struct arena kept = {0};
    size_t count;
    const struct rank_lags *lags = measure_lags(&scratch, ranks, &count);
    struct rank_trend *trends = arena_alloc(&kept, count + 1, sizeof *trends);
    carry_over(detector, lags, count, trends);
    int wait =
        ranks_run_free(lags, count) ? UPDATES_TO_REGAIN_LOCKSTEP : detector->updates_until_lockstep;
    arena_free(&detector->arena);
    *detector = (struct straggler_detector){.arena = kept,
                                            .trends = trends,
                                            .count = count,
                                            .updates_until_lockstep = wait > 0 ? wait - 1 : 0};
    for (size_t i = 0; i < count; i++) {
        update_lag(&trends[i], &lags[i], wait == 0);
        update_window(&trends[i], &lags[i]);
    }
    compare_step_times(&scratch, trends, count);
    int found = list_stragglers(detector, lags, stragglers);
    arena_free(&scratch);
    return found;
}
