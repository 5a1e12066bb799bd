#include "observe/straggler.h"

#include "observe/lags.h"

#include <stdlib.h>

/* A lag tells if it is this share of the time between beats, and more seconds than the network
 * could have added. */
#define TELLING_SHARE 0.2
#define JITTER 0.02
/* A rank that is so many beats from the others is not waited for. */
#define WIDEST_LOCKSTEP 1.5
/* How much longer than the others' a slow rank's steps are, and one's that has recovered. */
#define SLOW 1.3
#define RECOVERED 1.15
#define SHORTEST_STRETCH 1.0

enum {
    FEWEST_LAGS = 8,
    /* Long steps are seen in many looks. A look counts again only after so many new ones. */
    NEW_STEPS = 4,
    LATE_LOOKS = 2,
    /* Free ranks drift past each other, so they are not taken to be in step again at once. */
    LOOKS_TO_REGAIN_LOCKSTEP = 10,
    /* A pace is taken over a stretch. Those never overlap, so one slow step spoils only one. */
    STEPS_IN_STRETCH = 8,
    SLOW_STRETCHES = 3,
};

struct record {
    int rank;
    int64_t beats;
    bool was_named;

    int late_looks;
    int64_t late_at_step; /* of those made, when a look last counted */
    int64_t drifted_at_step;
    double lag;

    int64_t stretch_from_step;
    double stretch_from_time;
    bool has_new_pace;
    double pace, others_pace; /* seconds for a step; 0 until known */
    int slow_stretches;
};

struct straggler_detector {
    struct arena arena; /* of the last look */
    struct record *records;
    size_t count;
    int looks_until_lockstep;
};

struct straggler_detector *straggler_detector_new(void)
{
    return xcalloc(1, sizeof(struct straggler_detector));
}

void straggler_detector_free(struct straggler_detector *lateness)
{
    if (lateness)
        arena_free(&lateness->arena);
    free(lateness);
}

static bool continues(const struct record *record, const struct rank_lags *rank)
{
    return record->rank == rank->rank && record->beats <= rank->beats &&
           record->stretch_from_step <= rank->steps_made && record->stretch_from_time <= rank->span;
}

/* A rank that has gone, or has started again, is forgotten. */
static void carry_over(const struct straggler_detector *lateness, const struct rank_lags *ranks,
                       size_t count, struct record *records)
{
    size_t old = 0;
    for (size_t i = 0; i < count; i++) {
        while (old < lateness->count && lateness->records[old].rank < ranks[i].rank)
            old++;
        if (old < lateness->count && continues(&lateness->records[old], &ranks[i]))
            records[i] = lateness->records[old];
        else
            records[i] = (struct record){.rank = ranks[i].rank,
                                         .stretch_from_step = ranks[i].steps_made,
                                         .stretch_from_time = ranks[i].span};
        records[i].beats = ranks[i].beats;
    }
}

static double usual_lag(const struct rank_lags *rank)
{
    return rank->lags[rank->lag_count / 2];
}

static bool is_in_step(const struct rank_lags *rank)
{
    double widest = WIDEST_LOCKSTEP * rank->gap;
    return rank->lag_count > 0 && usual_lag(rank) <= widest && usual_lag(rank) >= -widest;
}

static bool run_free(const struct rank_lags *ranks, size_t count)
{
    size_t apart = 0;
    for (size_t i = 0; i < count; i++)
        apart += ranks[i].arrival_count >= FEWEST_LAGS && !is_in_step(&ranks[i]);
    /* In a large job, some node's answer is always too old to share a step with the others'. */
    return apart > count / 32;
}

static void judge_lags(struct record *record, const struct rank_lags *rank, bool is_lockstep)
{
    if (!is_lockstep || (rank->arrival_count >= FEWEST_LAGS && !is_in_step(rank))) {
        record->late_looks = 0;
        return;
    }
    if (rank->lag_count < FEWEST_LAGS)
        return;
    int telling = 0;
    for (int i = 0; i < rank->lag_count; i++)
        telling += rank->lags[i] > JITTER && rank->lags[i] > TELLING_SHARE * rank->gap;
    record->lag = usual_lag(rank);
    record->drifted_at_step = rank->drifts ? rank->steps_made : record->drifted_at_step;
    bool has_drifted =
        record->drifted_at_step > 0 && rank->steps_made - record->drifted_at_step < HEARTBEATS_KEPT;
    /* A spell is harder to begin than to keep, so that a rank on the edge is not news each time. */
    bool is_in_spell = record->late_looks == LATE_LOOKS;
    if (is_in_spell ? 2 * telling <= rank->lag_count
                    : 4 * telling < 3 * rank->lag_count || has_drifted) {
        record->late_looks = 0;
    } else if (!is_in_spell &&
               (record->late_looks == 0 || rank->steps_made - record->late_at_step >= NEW_STEPS)) {
        record->late_looks++;
        record->late_at_step = rank->steps_made;
    }
}

static void take_pace(struct record *record, const struct rank_lags *rank)
{
    int64_t steps = rank->steps_made - record->stretch_from_step;
    double seconds = rank->span - record->stretch_from_time;
    record->has_new_pace = steps >= STEPS_IN_STRETCH && seconds >= SHORTEST_STRETCH;
    if (!record->has_new_pace)
        return;
    record->pace = seconds / (double)steps;
    record->stretch_from_step = rank->steps_made;
    record->stretch_from_time = rank->span;
}

static void judge_paces(struct arena *arena, struct record *records, size_t count)
{
    double *paces = arena_alloc(arena, count + 1, sizeof *paces);
    size_t known = 0;
    for (size_t i = 0; i < count; i++)
        if (records[i].pace > 0)
            paces[known++] = records[i].pace;
    numbers_sort(paces, known);
    for (struct record *record = records; record < records + count; record++) {
        if (!record->has_new_pace)
            continue;
        bool is_in_spell = record->slow_stretches == SLOW_STRETCHES;
        record->others_pace =
            known >= 2 ? median_of_others(paces, known, record->pace) : record->pace;
        if (record->pace <= (is_in_spell ? RECOVERED : SLOW) * record->others_pace)
            record->slow_stretches = 0;
        else if (!is_in_spell)
            record->slow_stretches++;
    }
}

static const char *duration(struct arena *arena, double seconds)
{
    if (seconds >= 0.1)
        return arena_printf(arena, "%.*f s", seconds < 10 ? 2 : 0, seconds);
    return seconds >= 1e-3 ? arena_printf(arena, "%.3g ms", seconds * 1e3)
                           : arena_printf(arena, "%.3g us", seconds * 1e6);
}

static struct straggler describe(struct arena *arena, const struct record *record,
                                 const struct rank_lags *rank)
{
    struct straggler late = {.rank = record->rank, .is_new = !record->was_named};
    const char *how;
    if (record->slow_stretches == SLOW_STRETCHES) {
        late.seconds = record->pace - record->others_pace;
        how = arena_printf(arena, "its steps take %s, and the others' %s",
                           duration(arena, record->pace), duration(arena, record->others_pace));
    } else {
        late.seconds = record->lag;
        how = arena_printf(arena, "it reaches each step %s after the others (steps take %s)",
                           duration(arena, record->lag), duration(arena, rank->step_time));
    }
    late.text = arena_printf(arena, "rank %d is persistently late: %s", record->rank, how);
    return late;
}

static int name_the_late(struct straggler_detector *lateness, const struct rank_lags *ranks,
                         const struct straggler **late)
{
    struct straggler *named = arena_alloc(&lateness->arena, lateness->count + 1, sizeof *named);
    int count = 0;
    for (size_t i = 0; i < lateness->count; i++) {
        struct record *record = &lateness->records[i];
        bool is_late = record->late_looks == LATE_LOOKS || record->slow_stretches == SLOW_STRETCHES;
        if (is_late)
            named[count++] = describe(&lateness->arena, record, &ranks[i]);
        /* A slow rank first lags, and then drops out of step. That is one spell. */
        record->was_named = is_late || (record->was_named && record->slow_stretches > 0);
    }
    *late = named;
    return count;
}

int straggler_detector_update(struct straggler_detector *lateness, const json_t *ranks,
                              const struct straggler **late)
{
    struct arena scratch = {0};
    struct arena kept = {0};
    size_t count;
    const struct rank_lags *lags = lags_measure(&scratch, ranks, &count);
    struct record *records = arena_alloc(&kept, count + 1, sizeof *records);
    carry_over(lateness, lags, count, records);
    int wait = run_free(lags, count) ? LOOKS_TO_REGAIN_LOCKSTEP : lateness->looks_until_lockstep;
    arena_free(&lateness->arena);
    *lateness = (struct straggler_detector){kept, records, count, wait > 0 ? wait - 1 : 0};
    for (size_t i = 0; i < count; i++) {
        judge_lags(&records[i], &lags[i], wait == 0);
        take_pace(&records[i], &lags[i]);
    }
    judge_paces(&scratch, records, count);
    int named = name_the_late(lateness, lags, late);
    arena_free(&scratch);
    return named;
}
