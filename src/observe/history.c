#include "observe/history.h"

#include "base/array.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/outcome.h"
#include "observe/failure_report.h"
#include "observe/state_history.h"

#include <math.h>
#include <string.h>

enum {
    MAX_SECTION_NAMES = 256
};

/* Nodes start a generation up to this far apart, even with equal clocks. */
static const double MIN_CLOCK_OFFSET_SECONDS = 0.05;
/* All nodes record one membership change within this time. */
static const double SAME_CHANGE_SECONDS = 5;
/* A last step counts as a hang only if it has lasted this many typical steps, and a second. */
static const double MIN_STEPS_IN_HANG = 3;
/* Output within this fraction of a stall's length before the stop is the failure's own. */
static const double ERROR_OUTPUT_FRACTION = 0.25;

const char *const time_use_names[TIME_USE_COUNT] = {
    [TIME_TRAINING] = "training", [TIME_STARTUP] = "startup",       [TIME_RECOVERY] = "recovery",
    [TIME_HANG] = "hang",         [TIME_WAITING] = "waiting",       [TIME_STOPPING] = "stopping",
    [TIME_UNKNOWN] = "unknown",   [TIME_LOST_STEPS] = "lost_steps",
};

const char *const progress_sign_names[SIGN_COUNT] = {[SIGN_HEARTBEAT] = "heartbeat",
                                                     [SIGN_RESTORE] = "restore",
                                                     [SIGN_OUTPUT] = "output",
                                                     [SIGN_START] = "start"};

const char *const generation_end_names[GENERATION_END_COUNT] = {
    [GENERATION_RUNNING] = "running",
    [GENERATION_SUCCEEDED] = "succeeded",
    [GENERATION_FAILED] = "failed",
    [GENERATION_HUNG] = "hung",
    [GENERATION_MEMBERSHIP_CHANGED] = "membership",
    [GENERATION_RESTART_REQUESTED] = "requested",
    [GENERATION_SIGNALLED] = "signalled",
    [GENERATION_JOB_ENDED] = "ended",
    [GENERATION_END_UNKNOWN] = "unknown",
};

static double known_or(double value, double fallback)
{
    return isnan(value) ? fallback : value;
}

/* NAN becomes `high`. */
static double clamp(double time, double low, double high)
{
    return fmax(low, fmin(time, high));
}

static int compare_doubles(const void *a, const void *b)
{
    return COMPARE(*(const double *)a, *(const double *)b);
}

/* Sorts them. NAN if there are none. */
static double median(double *numbers, int count)
{
    array_sort(numbers, count, sizeof *numbers, compare_doubles);
    return count ? (numbers[(count - 1) / 2] + numbers[count / 2]) / 2 : NAN;
}

static bool has_outcome(const struct job_history *history, enum outcome outcome)
{
    return text_equal(history->outcome, outcome_name(outcome));
}

const struct generation_record *history_last_generation(const struct job_history *history)
{
    if (!history || history->generation_count == 0)
        return NULL;
    return &history->generations[history->generation_count - 1];
}

double history_training_share(const struct job_history *history)
{
    double wall = history->end - history->start;
    return wall > 0 ? fmin(history->seconds[TIME_TRAINING] / wall, 1) : NAN;
}

/* Aligning the launchers' clocks. */

/* Nodes start a generation together, so its starts differ by what the clocks do. The launchers
 * before this one are aligned already, and `starts` maps each of their generations to its start. */
static double align_starts(struct arena *arena, const struct job_history *history,
                           const struct launcher_record *launcher, json_t *starts)
{
    const char **keys = arena_alloc(arena, (size_t)launcher->attempt_count, sizeof *keys);
    double *differences = NULL;
    int count = 0;
    for (int i = 0; i < launcher->attempt_count; i++) {
        const struct attempt_record *attempt = &launcher->attempts[i];
        keys[i] = arena_printf(arena, "%d %d", attempt->generation, attempt->store_port);
        const json_t *start = json_object_get(starts, keys[i]);
        if (start)
            *ARRAY_ADD(arena, differences, count) = json_real_value(start) - attempt->start;
    }
    double offset = median(differences, count);
    offset = fabs(offset) >= MIN_CLOCK_OFFSET_SECONDS ? offset : 0;
    for (const struct launcher_record *other = history->launchers; other < launcher; other++)
        if (other->attempt_count > 0 && text_equal(other->host, launcher->host))
            offset = other->clock_offset;
    for (int i = 0; i < launcher->attempt_count; i++)
        if (!json_object_get(starts, keys[i]))
            json_object_set_new(starts, keys[i],
                                json_real(fmax(launcher->attempts[i].start + offset, 0)));
    return offset;
}

static void shift(double *time, double offset)
{
    if (!isnan(*time))
        *time = fmax(*time + offset, 0);
}

/* NAN while any worker has not exited. */
static double last_exit(const struct attempt_record *attempt)
{
    double last = NAN;
    for (int i = 0; i < attempt->worker_count; i++) {
        if (isnan(attempt->workers[i].exited_at))
            return NAN;
        last = fmax(last, attempt->workers[i].exited_at);
    }
    return last;
}

static struct attempt_record shifted_attempt(struct arena *arena,
                                             const struct attempt_record *original, double offset)
{
    struct attempt_record attempt = *original;
    attempt.end = known_or(attempt.end, last_exit(original));
    double *times[] = {
        &attempt.start,           &attempt.signalled_at,   &attempt.end,
        &attempt.first_output,    &attempt.last_output,    &attempt.changed_at,
        &attempt.first_heartbeat, &attempt.last_heartbeat, &attempt.last_section_change};
    for (size_t i = 0; i < COUNT_OF(times); i++)
        shift(times[i], offset);
    attempt.stalls = arena_alloc(arena, (size_t)attempt.stall_count, sizeof *attempt.stalls);
    for (int i = 0; i < attempt.stall_count; i++) {
        attempt.stalls[i] = original->stalls[i];
        shift(&attempt.stalls[i].start, offset);
        shift(&attempt.stalls[i].warned_at, offset);
        shift(&attempt.stalls[i].end, offset);
    }
    return attempt;
}

static int compare_launcher_starts(const void *left, const void *right)
{
    const struct launcher_record *a = left, *b = right;
    return COMPARE(a->start, b->start);
}

static void align_clocks(struct arena *arena, struct job_history *history)
{
    json_t *starts = json_object();
    array_sort(history->launchers, history->launcher_count, sizeof *history->launchers,
               compare_launcher_starts);
    for (int i = 0; i < history->launcher_count; i++) {
        struct launcher_record *launcher = &history->launchers[i];
        launcher->clock_offset = align_starts(arena, history, launcher, starts);
        shift(&launcher->start, launcher->clock_offset);
        shift(&launcher->set_aside_at, launcher->clock_offset);
        shift(&launcher->state_changed_at, launcher->clock_offset);
        shift(&launcher->last_event, launcher->clock_offset);
        shift(&launcher->end, launcher->clock_offset);
    }
    json_decref(starts);
    array_sort(history->launchers, history->launcher_count, sizeof *history->launchers,
               compare_launcher_starts);
}

/* Merging the launchers' records. */

static void add_launcher(struct arena *arena, struct job_history *history,
                         const struct launcher_record *record)
{
    struct launcher_record *copy = NULL;
    for (int i = 0; i < history->launcher_count && !copy; i++)
        if (text_equal(history->launchers[i].name, record->name))
            copy = &history->launchers[i];
    if (!copy)
        copy = ARRAY_ADD(arena, history->launchers, history->launcher_count);
    else if (copy->last_event > record->last_event)
        return;
    *copy = *record;
    copy->is_running = record->is_running && isnan(record->end);
}

static int compare_attempt_generations(const void *left, const void *right)
{
    const struct attempt_record *a = left, *b = right;
    if (a->generation != b->generation)
        return COMPARE(a->generation, b->generation);
    if (a->store_port != b->store_port)
        return COMPARE(a->store_port, b->store_port);
    return COMPARE(a->start, b->start);
}

static int compare_node_ranks(const void *left, const void *right)
{
    const struct attempt_record *a = left, *b = right;
    return COMPARE(a->node_rank, b->node_rank);
}

static int compare_generation_starts(const void *left, const void *right)
{
    const struct generation_record *a = left, *b = right;
    return a->start != b->start ? COMPARE(a->start, b->start)
                                : COMPARE(a->attempts->launcher, b->attempts->launcher);
}

/* A generation has at most one attempt of each launcher. A second one begins another generation,
 * since the numbers start again with a new coordinator. */
static void group_attempts(struct arena *arena, struct job_history *history)
{
    struct attempt_record *attempts = NULL;
    int count = 0;
    for (int i = 0; i < history->launcher_count; i++) {
        const struct launcher_record *launcher = &history->launchers[i];
        for (int j = 0; j < launcher->attempt_count; j++) {
            struct attempt_record *attempt = ARRAY_ADD(arena, attempts, count);
            *attempt = shifted_attempt(arena, &launcher->attempts[j], launcher->clock_offset);
            attempt->launcher = i;
        }
    }
    array_sort(attempts, count, sizeof *attempts, compare_attempt_generations);

    /* For each launcher, the number of generations when it last joined one. */
    int *joined = arena_alloc(arena, (size_t)history->launcher_count, sizeof *joined);
    for (int i = 0; i < count; i++) {
        struct attempt_record *attempt = &attempts[i];
        if (i == 0 || attempt[-1].generation != attempt->generation ||
            attempt[-1].store_port != attempt->store_port ||
            joined[attempt->launcher] == history->generation_count)
            *ARRAY_ADD(arena, history->generations, history->generation_count) =
                (struct generation_record){.number = attempt->generation,
                                           .nodes = attempt->nodes,
                                           .restarts = attempt->restarts,
                                           .attempts = attempt,
                                           .start = attempt->start,
                                           .step = NO_STEP};
        history->generations[history->generation_count - 1].attempt_count++;
        joined[attempt->launcher] = history->generation_count;
    }
    array_sort(history->generations, history->generation_count, sizeof *history->generations,
               compare_generation_starts);

    history->is_complete =
        history->generation_count > 0 ||
        history->launcher_count >= history->launchers[history->launcher_count - 1].min_nodes;
    for (int i = 0; i < history->generation_count; i++) {
        struct generation_record *generation = &history->generations[i];
        array_sort(generation->attempts, generation->attempt_count, sizeof *attempts,
                   compare_node_ranks);
        history->is_complete &= generation->attempt_count >= generation->nodes;
    }
}

static int compare_incident_times(const void *left, const void *right)
{
    const struct incident *a = left, *b = right;
    return a->time != b->time ? COMPARE(a->time, b->time) : COMPARE(a->order, b->order);
}

/* What follows a semicolon says what that one node does about the change. */
static int compare_change_texts(const void *left, const void *right)
{
    const char *a = ((const struct incident *)left)->text;
    const char *b = ((const struct incident *)right)->text;
    size_t a_length = strcspn(a, ";"), b_length = strcspn(b, ";");
    return a_length != b_length ? COMPARE(a_length, b_length) : memcmp(a, b, a_length);
}

/* Every node records each change, and the earliest record of it is kept. */
static void drop_duplicate_changes(struct arena *arena, struct job_history *history)
{
    struct incidents *changes = &history->incidents[INCIDENT_MEMBERSHIP_CHANGE];
    array_sort(changes->items, changes->count, sizeof *changes->items, compare_change_texts);
    /* For each launcher, the number kept when its last record was read. */
    int *recorded = arena_alloc(arena, (size_t)history->launcher_count, sizeof *recorded);
    int kept = 0;
    for (int i = 0; i < changes->count; i++) {
        struct incident change = changes->items[i];
        if (kept == 0 || compare_change_texts(&changes->items[kept - 1], &change) != 0 ||
            change.time - changes->items[kept - 1].time > SAME_CHANGE_SECONDS ||
            recorded[change.launcher] == kept)
            changes->items[kept++] = change;
        recorded[change.launcher] = kept;
    }
    changes->count = kept;
    array_sort(changes->items, changes->count, sizeof *changes->items, compare_incident_times);
}

static void merge_incidents(struct arena *arena, struct job_history *history)
{
    for (int kind = 0; kind < INCIDENT_KIND_COUNT; kind++) {
        struct incidents *all = &history->incidents[kind];
        for (int i = 0; i < history->launcher_count; i++) {
            const struct incidents *own = &history->launchers[i].incidents[kind];
            for (int j = 0; j < own->count; j++) {
                struct incident *incident = ARRAY_ADD(arena, all->items, all->count);
                *incident = own->items[j];
                incident->launcher = i;
                incident->order = all->count;
                shift(&incident->time, history->launchers[i].clock_offset);
            }
        }
        array_sort(all->items, all->count, sizeof *all->items, compare_incident_times);
    }
    drop_duplicate_changes(arena, history);
}

/* Of those that have ended. `last` and the result may be NULL. */
static const struct launcher_record *later_to_end(const struct launcher_record *last,
                                                  const struct launcher_record *launcher)
{
    return isnan(launcher->end) || (last && last->end > launcher->end) ? last : launcher;
}

/* The job's outcome is that of the last generation's last launcher to end. Failing that, it is that
 * of another, unless that left while the job went on. */
static void find_outcome(struct job_history *history, double now)
{
    const struct launcher_record *member = NULL, *any = NULL;
    history->start = history->end = history->launchers[0].start;
    history->status = -1;
    for (int i = 0; i < history->launcher_count; i++) {
        history->is_running |= history->launchers[i].is_running;
        history->end = fmax(history->end, history->launchers[i].last_event);
        any = later_to_end(any, &history->launchers[i]);
    }
    if (history->is_running) {
        history->end = fmax(history->end, now);
        return;
    }
    const struct generation_record *generation = history_last_generation(history);
    for (int i = 0; generation && i < generation->attempt_count; i++)
        member = later_to_end(member, &history->launchers[generation->attempts[i].launcher]);
    const struct launcher_record *last = member || !any || any->end < history->end ? member : any;
    if (!last)
        return;
    history->outcome = last->outcome;
    history->status = last->status;
    history->error = last->error;
}

/* When each generation trained, and when and why it ended. */

/* What a generation's attempts show when taken together. Each pointer is to the first attempt that
 * has such a thing, or is NULL. */
struct generation_facts {
    double first_output, last_output, first_heartbeat, last_heartbeat, last_section_change;
    double signalled_at, failed_after, hung_for, end;
    const struct attempt_record *failed, *changed, *stalled;
    bool any_runs, restart_requested, hung_in_startup;
    bool job_has_heartbeats;     /* in some generation */
    bool job_expects_heartbeats; /* and it has not succeeded without */
    bool job_has_state;
};

/* Gives an end to the attempts that recorded none, but for those that were lost with their
 * launcher. Returns whether any still runs. */
static bool end_attempts(const struct job_history *history, struct generation_record *generation,
                         double limit)
{
    bool any_runs = false;
    for (int i = 0; i < generation->attempt_count; i++) {
        struct attempt_record *attempt = &generation->attempts[i];
        const struct launcher_record *launcher = &history->launchers[attempt->launcher];
        if (!isnan(attempt->end))
            continue;
        any_runs |= launcher->is_running && generation == history_last_generation(history);
        attempt->end = launcher->is_running || launcher->last_event > limit ? limit : launcher->end;
        attempt->is_lost = isnan(attempt->end);
    }
    return any_runs;
}

static struct generation_facts combine_attempts(const struct generation_record *generation)
{
    struct generation_facts facts = {.first_output = NAN,
                                     .last_output = NAN,
                                     .first_heartbeat = NAN,
                                     .last_heartbeat = NAN,
                                     .last_section_change = NAN,
                                     .signalled_at = NAN,
                                     .failed_after = NAN,
                                     .hung_for = NAN,
                                     .end = NAN};
    for (int i = generation->attempt_count - 1; i >= 0; i--) {
        const struct attempt_record *attempt = &generation->attempts[i];
        facts.first_output = fmin(facts.first_output, attempt->first_output);
        facts.last_output = fmax(facts.last_output, attempt->last_output);
        facts.first_heartbeat = fmin(facts.first_heartbeat, attempt->first_heartbeat);
        facts.last_heartbeat = fmax(facts.last_heartbeat, attempt->last_heartbeat);
        facts.last_section_change = fmax(facts.last_section_change, attempt->last_section_change);
        facts.signalled_at = fmin(facts.signalled_at, attempt->signalled_at);
        facts.failed_after = fmin(facts.failed_after, attempt->failed_after);
        facts.hung_for = fmax(facts.hung_for, attempt->hung_for);
        facts.end = fmax(facts.end, attempt->end);
        facts.failed = attempt->failure ? attempt : facts.failed;
        facts.changed = attempt->change ? attempt : facts.changed;
        facts.stalled = attempt->stall_count ? attempt : facts.stalled;
        facts.restart_requested |= attempt->restart_requested;
        facts.hung_in_startup |= attempt->failure && attempt->failure->hang.in_startup;
    }
    return facts;
}

static const char *first_line(struct arena *arena, const char *text)
{
    return arena_strndup(arena, text, strcspn(text, "\n"));
}

static const char *describe_failure(struct arena *arena, const struct attempt_record *attempt)
{
    const struct failure *failure = attempt->failure;
    if (!text_is_blank(failure->hang.summary))
        return arena_printf(arena, "no progress for %.5g s: %s",
                            round(fmax(attempt->hung_for, 0) * 10) / 10,
                            first_line(arena, failure->hang.summary));
    const char *headline = first_line(arena, failure_headline(arena, failure));
    if (text_is_blank(failure->cause.exception))
        return headline;
    return arena_printf(arena, "%s: %s", headline, first_line(arena, failure->cause.exception));
}

static void set_ending(struct generation_record *generation, enum generation_end ending,
                       const char *cause)
{
    generation->ending = ending;
    generation->cause = cause;
}

static void find_ending(struct arena *arena, const struct job_history *history,
                        struct generation_record *generation, const struct generation_facts *facts)
{
    const struct attempt_record *changed = facts->changed;
    bool is_last = generation == history_last_generation(history);
    bool is_changed = changed && (!isnan(changed->signalled_at) || !changed->is_lost);
    /* With its workers here gone, it still runs until other nodes report how it ended. */
    bool awaits_others = is_last && history->is_running && !is_changed && !facts->restart_requested;
    /* If so, the job's success came later, on other nodes. */
    bool was_cut_short = changed && changed->changed_at <= changed->signalled_at;
    if (facts->failed) {
        generation->failure = facts->failed->failure;
        bool is_hung = generation->failure->cause.reason == REASON_HUNG;
        set_ending(generation, is_hung ? GENERATION_HUNG : GENERATION_FAILED,
                   describe_failure(arena, facts->failed));
    } else if (facts->any_runs || awaits_others) {
        set_ending(generation, GENERATION_RUNNING, "");
    } else if (is_last && has_outcome(history, OUTCOME_SUCCEEDED) && !was_cut_short) {
        set_ending(generation, GENERATION_SUCCEEDED, "the workers finished");
    } else if (facts->restart_requested) {
        set_ending(generation, GENERATION_RESTART_REQUESTED, "a restart was requested");
    } else if (is_last && has_outcome(history, OUTCOME_SIGNALLED)) {
        const char *signal = signal_name(history->status - STATUS_SIGNAL_BASE);
        set_ending(generation, GENERATION_SIGNALLED, arena_printf(arena, "stopped by %s", signal));
    } else if (is_changed) {
        set_ending(generation, GENERATION_MEMBERSHIP_CHANGED, changed->change);
    } else if (is_last && history->outcome) {
        set_ending(generation, GENERATION_JOB_ENDED,
                   history->error ? history->error : history->outcome);
    } else {
        set_ending(generation, GENERATION_END_UNKNOWN, "its end is not on record");
    }
}

/* Of `rank`, or with -1 of any rank whose section has a timeout. NULL if there is none. */
static const char *unfinished_section(const struct generation_record *generation, int rank)
{
    for (int i = 0; i < generation->attempt_count; i++) {
        const struct attempt_record *attempt = &generation->attempts[i];
        for (int j = 0; j < attempt->unfinished_section_count; j++) {
            const struct unfinished_section *section = &attempt->unfinished_sections[j];
            if (rank < 0 ? section->has_timeout : section->rank == rank)
                return section->name;
        }
    }
    return NULL;
}

/* The last heartbeat or change of section. NAN without heartbeats. */
static double last_progress(const struct generation_facts *facts, double before)
{
    double section = facts->last_section_change;
    return section > facts->last_heartbeat && section < before ? section : facts->last_heartbeat;
}

/* When the hang in which the generation ended began, or NAN. No timeout need have detected it. */
static double final_hang_start(const struct generation_record *generation,
                               const struct generation_facts *facts)
{
    enum generation_end ending = generation->ending;
    double stopped = generation->stopped, progress = last_progress(facts, stopped);
    /* Workers may print as they are stopped, which is no progress. */
    if (ending == GENERATION_HUNG)
        return known_or(fmin(known_or(progress, facts->last_output), stopped - facts->hung_for),
                        stopped);
    struct stall stall = {.start = NAN, .warned_at = NAN, .end = NAN};
    if (facts->stalled)
        stall = facts->stalled->stalls[facts->stalled->stall_count - 1];
    bool has_resumed = !isnan(stall.end);
    if (isnan(progress) && !isnan(facts->first_heartbeat)) /* it still runs */
        return has_resumed ? NAN : stall.start;
    if (isnan(progress)) {
        /* A script that succeeds without heartbeats may just have been quiet. */
        bool went_on = ending == GENERATION_SUCCEEDED ||
                       (ending == GENERATION_RUNNING && has_resumed) ||
                       stopped - stall.end > (stall.end - stall.start) * ERROR_OUTPUT_FRACTION;
        return went_on ? NAN : stall.start;
    }
    if (stall.warned_at > progress && !has_resumed)
        return fmin(stall.start, stopped);
    if (ending == GENERATION_SUCCEEDED || ending == GENERATION_RUNNING ||
        ending == GENERATION_MEMBERSHIP_CHANGED || unfinished_section(generation, -1))
        return NAN;
    double typical_step =
        (facts->last_heartbeat - facts->first_heartbeat) / fmax((double)generation->step, 1);
    return stopped - progress > fmax(MIN_STEPS_IN_HANG * typical_step, 1) ? progress : NAN;
}

static bool never_took_a_step(const struct generation_record *generation,
                              const struct generation_facts *facts)
{
    if (!isnan(facts->first_heartbeat) || generation->ending == GENERATION_SUCCEEDED)
        return false;
    if (facts->job_has_state)
        return !generation->state.run.dir ||
               generation->state.run.last_step == generation->state.run.first_step;
    /* The ranks that send heartbeats may all be on nodes whose events are missing. */
    if (generation->attempt_count < generation->nodes)
        return facts->job_has_heartbeats && generation->ending == GENERATION_FAILED;
    return facts->job_has_heartbeats || facts->job_expects_heartbeats;
}

/* The stalls that heartbeats ended. */
static void find_hangs(struct arena *arena, struct generation_record *generation,
                       const struct generation_facts *facts)
{
    if (!facts->stalled || isnan(facts->first_heartbeat))
        return;
    double from = generation->training_from, to = generation->training_to;
    for (int i = 0; i < facts->stalled->stall_count; i++) {
        const struct stall *stall = &facts->stalled->stalls[i];
        double start = clamp(stall->start, from, to);
        double end = known_or(stall->end, last_progress(facts, to));
        if (!(end > start) || stall->warned_at <= from)
            continue;
        from = clamp(end, start, to);
        *ARRAY_ADD(arena, generation->hangs, generation->hang_count) =
            (struct history_span){.use = TIME_HANG, .start = start, .end = from};
    }
}

static void find_training(struct arena *arena, struct generation_record *generation,
                          const struct generation_facts *facts)
{
    double to = final_hang_start(generation, facts);
    generation->ends_in_hang = !isnan(to);
    if (isnan(to) && generation->ending == GENERATION_MEMBERSHIP_CHANGED)
        to = last_progress(facts, generation->stopped);
    if (generation->state.run.committed_at > to) /* a script may commit in silence */
        to = generation->state.run.committed_at;
    to = clamp(to, generation->start, generation->stopped);

    double from = generation->start;
    generation->first_progress = SIGN_START;
    if (!isnan(facts->first_heartbeat)) {
        from = facts->first_heartbeat;
        generation->first_progress = SIGN_HEARTBEAT;
    } else if (generation->state.run.dir) {
        from = generation->state.began_at;
        generation->first_progress = SIGN_RESTORE;
    } else if (!isnan(facts->first_output)) {
        from = facts->first_output;
        generation->first_progress = SIGN_OUTPUT;
    }
    if (facts->hung_in_startup || never_took_a_step(generation, facts))
        from = to;
    generation->training_from = clamp(from, generation->start, to);
    generation->training_to = to;

    find_hangs(arena, generation, facts);
    double trained = to - generation->training_from;
    for (int i = 0; i < generation->hang_count; i++)
        trained -= generation->hangs[i].end - generation->hangs[i].start;
    generation->trained = fmax(trained, 0);
}

/* Adds it if need be. NULL if there are too many. */
static struct timed_section *find_section(struct arena *arena, struct timed_sections *sections,
                                          const char *name)
{
    for (int i = 0; i < sections->count; i++)
        if (text_equal(sections->items[i].name, name))
            return &sections->items[i];
    if (sections->count == MAX_SECTION_NAMES)
        return NULL;
    struct timed_section *section = ARRAY_ADD(arena, sections->items, sections->count);
    section->name = name;
    return section;
}

/* Nodes go through a section side by side, and generations one after another. */
static void add_sections(struct arena *arena, struct job_history *history,
                         const struct generation_record *generation)
{
    struct timed_sections slowest = {0};
    for (int i = 0; i < generation->attempt_count; i++)
        for (int j = 0; j < generation->attempts[i].section_count; j++) {
            const struct timed_section *section = &generation->attempts[i].sections[j];
            struct timed_section *kept = find_section(arena, &slowest, section->name);
            if (kept && section->seconds >= kept->seconds)
                *kept = *section;
        }
    for (int i = 0; i < slowest.count; i++) {
        struct timed_section *total =
            find_section(arena, &history->sections, slowest.items[i].name);
        if (!total)
            continue;
        total->count += slowest.items[i].count;
        total->seconds += slowest.items[i].seconds;
        total->longest = fmax(total->longest, slowest.items[i].longest);
    }
}

static void count_steps_and_starts(struct generation_record *generation)
{
    for (int i = 0; i < generation->attempt_count; i++) {
        const struct attempt_record *attempt = &generation->attempts[i];
        if (attempt->step > generation->step)
            generation->step = attempt->step;
        for (int j = 0; j < attempt->worker_count; j++) {
            generation->warm += attempt->workers[j].start == WORKER_START_WARM;
            generation->cold += attempt->workers[j].start == WORKER_START_COLD;
        }
    }
}

/* `limit` is the next generation's start, or the job's end. */
static void find_stop_and_end(struct generation_record *generation,
                              const struct generation_facts *facts, double limit)
{
    double start = generation->start;
    double end = clamp(generation->ending == GENERATION_RUNNING ? NAN : facts->end, start, limit);
    generation->end = end;
    generation->stopped = clamp(fmin(start + facts->failed_after, facts->signalled_at), start, end);
    for (int i = 0; i < generation->attempt_count; i++) {
        struct attempt_record *attempt = &generation->attempts[i];
        attempt->start = clamp(attempt->start, start, end);
        attempt->end = clamp(known_or(attempt->end, generation->stopped), attempt->start, end);
    }
}

static void analyse_generations(struct arena *arena, struct job_history *history)
{
    bool has_heartbeats = false, expects_heartbeats = false;
    for (int i = 0; i < history->launcher_count; i++)
        for (int j = 0; j < history->launchers[i].attempt_count; j++) {
            has_heartbeats |= !isnan(history->launchers[i].attempts[j].first_heartbeat);
            expects_heartbeats |= history->launchers[i].attempts[j].expects_heartbeats;
        }
    for (int i = 0; i < history->generation_count; i++) {
        struct generation_record *generation = &history->generations[i];
        double next_start = i + 1 < history->generation_count ? generation[1].start : NAN;
        double limit = clamp(next_start, history->start, history->end);
        generation->start = clamp(generation->start, history->start, history->end);
        bool any_runs = end_attempts(history, generation, limit);
        struct generation_facts facts = combine_attempts(generation);
        facts.any_runs = any_runs;
        facts.job_has_heartbeats = has_heartbeats;
        facts.job_expects_heartbeats =
            expects_heartbeats && !has_outcome(history, OUTCOME_SUCCEEDED);
        facts.job_has_state = history->state.dir;
        count_steps_and_starts(generation);
        find_ending(arena, history, generation, &facts);
        find_stop_and_end(generation, &facts, limit);
        find_training(arena, generation, &facts);
        add_sections(arena, history, generation);
        if (generation->failure && generation->failure->cause.worker.rank >= 0)
            generation->failed_section =
                unfinished_section(generation, generation->failure->cause.worker.rank);
    }
}

/* Where the time went. */

/* Puts down to `use` the time from the end of the last span until `end`. */
static void add_span(struct arena *arena, struct job_history *history, enum time_use use,
                     double end)
{
    struct history_span *last =
        history->span_count ? &history->spans[history->span_count - 1] : NULL;
    double start = last ? last->end : history->start;
    if (!(end > start))
        return;
    history->seconds[use] += end - start;
    if (last && last->use == use)
        last->end = end;
    else
        *ARRAY_ADD(arena, history->spans, history->span_count) =
            (struct history_span){.use = use, .start = start, .end = end};
}

static bool membership_changed(const struct job_history *history, double from, double to)
{
    const struct incidents *changes = &history->incidents[INCIDENT_MEMBERSHIP_CHANGE];
    for (int i = 0; i < changes->count && changes->items[i].time < to; i++)
        if (changes->items[i].time >= from)
            return true;
    return false;
}

/* Whether generations ran, or may run, between two with none of the launchers whose events are
 * here. Either may be NULL, for the job's start and its end. */
static bool ran_elsewhere(const struct job_history *history, const struct generation_record *before,
                          const struct generation_record *after)
{
    if (history->is_complete)
        return false;
    if (after)
        return after->number > (before ? before->number + 1 : 0);
    bool all_set_aside = true;
    for (int i = 0; i < history->launcher_count; i++)
        all_set_aside &= history->launchers[i].why_set_aside != NULL;
    bool succeeded_here = before && before->ending == GENERATION_SUCCEEDED;
    return all_set_aside || (has_outcome(history, OUTCOME_SUCCEEDED) && !succeeded_here);
}

/* What the job did between two generations, with no worker running. Either may be NULL. */
static enum time_use use_of_gap(const struct job_history *history,
                                const struct generation_record *before,
                                const struct generation_record *after)
{
    const struct launcher_record *first = &history->launchers[0];
    if (ran_elsewhere(history, before, after))
        return TIME_UNKNOWN;
    if (!before)
        return first->max_nodes > 1 || first->node_rank < 0 ? TIME_WAITING : TIME_STARTUP;
    if (before->ending == GENERATION_MEMBERSHIP_CHANGED)
        return TIME_WAITING;
    if (!after && !history->is_running && !has_outcome(history, OUTCOME_TIMED_OUT))
        return TIME_STOPPING;
    if (before->ending != GENERATION_RESTART_REQUESTED &&
        membership_changed(history, before->stopped, after ? after->start : INFINITY))
        return TIME_WAITING;
    return TIME_RECOVERY;
}

static void add_training(struct arena *arena, struct job_history *history,
                         const struct generation_record *generation, double end)
{
    add_span(arena, history, TIME_TRAINING, fmin(end, generation->state.lost_from));
    add_span(arena, history, TIME_LOST_STEPS, end);
}

static void account_for_time(struct arena *arena, struct job_history *history)
{
    const struct generation_record *before = NULL;
    for (int i = 0; i < history->generation_count; i++) {
        const struct generation_record *generation = &history->generations[i];
        bool is_final = i + 1 == history->generation_count && !history->is_running;
        enum time_use stopping = is_final ? TIME_STOPPING : TIME_RECOVERY;
        add_span(arena, history, use_of_gap(history, before, generation), generation->start);
        add_span(arena, history, before ? TIME_RECOVERY : TIME_STARTUP, generation->training_from);
        for (int j = 0; j < generation->hang_count; j++) {
            add_training(arena, history, generation, generation->hangs[j].start);
            add_span(arena, history, TIME_HANG, generation->hangs[j].end);
        }
        add_training(arena, history, generation, generation->training_to);
        add_span(arena, history, generation->ends_in_hang ? TIME_HANG : stopping,
                 generation->stopped);
        add_span(arena, history, stopping, generation->end);
        before = generation;
    }
    add_span(arena, history, use_of_gap(history, before, NULL), history->end);
}

/* A running generation that has shown no progress yet may still be starting. */
static bool has_trained(const struct generation_record *generation)
{
    return generation->training_to > generation->training_from &&
           (generation->ending != GENERATION_RUNNING ||
            generation->training_from > generation->start);
}

static void measure_recoveries(struct arena *arena, struct job_history *history)
{
    const struct generation_record *next = NULL, *next_to_train = NULL;
    double *recoveries = NULL;
    int count = 0;
    for (int i = history->generation_count - 1; i >= 0; i--) {
        struct generation_record *generation = &history->generations[i];
        if (ran_elsewhere(history, generation, next))
            next_to_train = NULL;
        generation->recovery = NAN;
        if (next_to_train) {
            generation->recovery = next_to_train->training_from - generation->stopped;
            generation->recovery_until = next_to_train->first_progress;
            *ARRAY_ADD(arena, recoveries, count) = generation->recovery;
            if (generation->recovery_until > history->recovery_until)
                history->recovery_until = generation->recovery_until;
        }
        if (has_trained(generation))
            next_to_train = generation;
        next = generation;
    }
    history->typical_recovery = median(recoveries, count);
}

struct job_history *history_build(struct arena *arena, struct launcher_record *const *records,
                                  int count, double now)
{
    struct job_history *history = arena_alloc(arena, 1, sizeof *history);
    for (int i = 0; i < count; i++)
        if (launcher_record_has_job(records[i]))
            add_launcher(arena, history, records[i]);
    if (history->launcher_count == 0)
        return NULL;
    align_clocks(arena, history);
    group_attempts(arena, history);
    merge_incidents(arena, history);
    find_outcome(history, now);
    state_history_build(arena, history);
    analyse_generations(arena, history);
    account_for_time(arena, history);
    measure_recoveries(arena, history);
    return history;
}
