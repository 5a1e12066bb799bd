/* When each generation trained, and when and why it ended. */
#include "base/error.h"
#include "base/signals.h"
#include "base/text.h"
#include "observe/history_values.h"

enum {
    MAX_SECTION_ROWS = 256
};

/* A last step is not taken for a hang unless it has lasted this many usual ones, and a second. */
static const double STEPS_IN_A_HANG = 3;
/* Output that comes within this share of a silence before the stop is the failure's own. */
static const double ERROR_OUTPUT_SHARE = 0.25;

struct scene {
    const json_t *history;
    json_t *generation;
    const json_t *parts;
    double start;
    double limit; /* the next generation's start, or the job's end */
    bool is_last;
    bool job_has_heartbeats;     /* in some generation */
    bool job_expects_heartbeats; /* and no generation has succeeded without */
};

static double over_parts(const struct scene *scene, double (*pick)(double, double), const char *key)
{
    double picked = NAN;
    for (size_t i = 0; i < json_array_size(scene->parts); i++)
        picked = pick(picked, time_in(json_array_get(scene->parts, i), key));
    return picked;
}

static const json_t *part_with(const struct scene *scene, const char *key)
{
    for (size_t i = 0; i < json_array_size(scene->parts); i++)
        if (is_set(json_array_get(scene->parts, i), key))
            return json_array_get(scene->parts, i);
    return NULL;
}

static double either(double first, double second)
{
    return isnan(first) ? second : first;
}

/* NAN becomes `high`. */
static double within(double time, double low, double high)
{
    return fmax(low, fmin(time, high));
}

static double last_exit(const json_t *part)
{
    const json_t *workers = json_object_get(part, "workers");
    double last = NAN;
    for (size_t i = 0; i < json_array_size(workers); i++) {
        const json_t *worker = json_array_get(workers, i);
        if (!is_set(worker, "exit"))
            return NAN;
        last = fmax(last, time_in(json_object_get(worker, "exit"), "time"));
    }
    return last;
}

/* Returns whether any part still runs. One that was lost is left with no end. */
static bool end_parts(const struct scene *scene)
{
    bool runs = false;
    for (size_t i = 0; i < json_array_size(scene->parts); i++) {
        json_t *part = json_array_get(scene->parts, i);
        const json_t *launcher = json_array_get(json_object_get(scene->history, "launchers"),
                                                (size_t)json_get_int(part, "launcher"));
        double end = either(time_in(part, "end"), last_exit(part));
        bool lives = is_set(launcher, "running");
        runs |= isnan(end) && lives && scene->is_last;
        if (isnan(end) && (lives || time_in(launcher, "last") > scene->limit))
            end = scene->limit;
        end = either(end, time_in(launcher, "end"));
        json_object_set_new(part, "lost", json_boolean(isnan(end)));
        set_time(part, "end", end);
    }
    return runs;
}

static void set_ending(const struct scene *scene, const char *ending, const char *cause)
{
    set_text(scene->generation, "ending", ending);
    set_text(scene->generation, "cause", cause);
}

/* With its workers here gone, a generation still runs until other nodes say how it ended. */
static void name_ending(const struct scene *scene, bool runs, struct arena *arena)
{
    const json_t *failed = part_with(scene, "failure"), *changed = part_with(scene, "change");
    json_t *failure = json_object_get(failed, "failure");
    const char *outcome = scene->is_last ? json_get_text(scene->history, "outcome") : "";
    int signal = json_get_int(scene->history, "status") - STATUS_SIGNAL_BASE;
    bool is_changed = changed && (is_set(changed, "signalled") || !is_set(changed, "lost"));
    bool is_explained = is_changed || part_with(scene, "requested");
    /* The job may then have succeeded later, on other nodes. */
    bool was_cut_short = time_in(changed, "change_time") <= time_in(changed, "signalled");
    json_object_set(scene->generation, "failure", failure ? failure : json_null());
    if (failure)
        set_ending(scene, text_equal(json_get_text(failure, "reason"), "hung") ? "hung" : "failed",
                   json_get_text(failed, "cause"));
    else if (runs || (text_equal(outcome, "running") && !is_explained))
        set_ending(scene, "running", "");
    else if (text_equal(outcome, "succeeded") && !was_cut_short)
        set_ending(scene, "succeeded", "the workers finished");
    else if (part_with(scene, "requested"))
        set_ending(scene, "requested", "a restart was requested");
    else if (text_equal(outcome, "signalled"))
        set_ending(scene, "signalled", arena_printf(arena, "stopped by %s", signal_name(signal)));
    else if (is_changed)
        set_ending(scene, "membership", json_get_text(changed, "change"));
    else if (scene->is_last && is_set(scene->history, "status"))
        set_ending(scene, "ended",
                   is_set(scene->history, "error") ? json_get_text(scene->history, "error")
                                                   : outcome);
    else
        set_ending(scene, "unknown", "its end is not on record");
}

static bool ended_by(const struct scene *scene, const char *ending)
{
    return text_equal(json_get_text(scene->generation, "ending"), ending);
}

/* The ranks that beat may all be on nodes whose events are missing. */
static bool never_took_a_step(const struct scene *scene)
{
    if (part_with(scene, "first_heartbeat") || ended_by(scene, "succeeded"))
        return false;
    if (json_array_size(scene->parts) < (size_t)json_get_int(scene->generation, "nodes"))
        return scene->job_has_heartbeats && ended_by(scene, "failed");
    return scene->job_has_heartbeats || scene->job_expects_heartbeats;
}

/* Of `rank`, or with -1 of any rank whose section has a time-out. NULL if there is none. */
static const json_t *section_at_end(const struct scene *scene, int rank)
{
    for (size_t i = 0; i < json_array_size(scene->parts); i++) {
        const json_t *open = json_object_get(json_array_get(scene->parts, i), "open_sections");
        for (size_t j = 0; j < json_array_size(open); j++) {
            const json_t *section = json_array_get(open, j);
            if (rank < 0 ? is_set(section, "has_timeout") : json_get_int(section, "rank") == rank)
                return section;
        }
    }
    return NULL;
}

/* NAN without heartbeats. */
static double last_progress(const struct scene *scene, double stopped)
{
    double heartbeat = over_parts(scene, fmax, "last_heartbeat");
    double section = over_parts(scene, fmax, "last_section");
    return section > heartbeat && section < stopped ? section : heartbeat;
}

static double usual_step(const struct scene *scene)
{
    double steps = fmax(over_parts(scene, fmax, "step"), 1);
    return (over_parts(scene, fmax, "last_heartbeat") -
            over_parts(scene, fmin, "first_heartbeat")) /
           steps;
}

/* When the hang in which the generation ended began, or NAN. No time-out need have called it. */
static double last_hang_start(const struct scene *scene, double stopped)
{
    double progress = last_progress(scene, stopped);
    /* Workers may print as they are stopped, which is no progress. */
    if (ended_by(scene, "hung"))
        return either(fmin(either(progress, over_parts(scene, fmax, "last_output")),
                           stopped - over_parts(scene, fmax, "hung_for")),
                      stopped);
    const json_t *silence = last_of(json_object_get(part_with(scene, "silences"), "silences"));
    double start = time_in(silence, "start"), end = time_in(silence, "end");
    if (part_with(scene, "first_heartbeat") && isnan(progress)) /* it still runs */
        return isnan(end) ? start : NAN;
    /* A script that succeeds without heartbeats may just have been quiet. */
    if (isnan(progress))
        return ended_by(scene, "succeeded") || (ended_by(scene, "running") && !isnan(end)) ||
                       stopped - end > (end - start) * ERROR_OUTPUT_SHARE
                   ? NAN
                   : start;
    if (time_in(silence, "time") > progress && isnan(end))
        return fmin(start, stopped);
    if (ended_by(scene, "succeeded") || ended_by(scene, "running") ||
        ended_by(scene, "membership") || section_at_end(scene, -1))
        return NAN;
    return stopped - progress > fmax(STEPS_IN_A_HANG * usual_step(scene), 1) ? progress : NAN;
}

/* The silences that were warned of, and that heartbeats ended. */
static json_t *hangs_between(const struct scene *scene, double from, double to)
{
    const json_t *silences = json_object_get(part_with(scene, "silences"), "silences");
    json_t *hangs = json_array();
    for (size_t i = 0; part_with(scene, "first_heartbeat") && i < json_array_size(silences); i++) {
        const json_t *silence = json_array_get(silences, i);
        double start = within(time_in(silence, "start"), from, to);
        double end = either(time_in(silence, "end"), last_progress(scene, to));
        if (!(end > start) || time_in(silence, "time") <= from)
            continue;
        from = within(end, start, to);
        json_array_append_new(hangs, json_pack("{sf sf}", "start", start, "end", from));
    }
    return hangs;
}

static void time_training(const struct scene *scene, double stopped)
{
    double first_heartbeat = over_parts(scene, fmin, "first_heartbeat");
    double first_output = over_parts(scene, fmin, "first_output");
    double hang_start = last_hang_start(scene, stopped);
    double to = hang_start;
    if (isnan(to) && ended_by(scene, "membership"))
        to = last_progress(scene, stopped);
    to = within(to, scene->start, stopped);
    double from =
        within(either(first_heartbeat, either(first_output, scene->start)), scene->start, to);
    if (part_with(scene, "hung_in_startup") || never_took_a_step(scene))
        from = to;
    json_t *hangs = hangs_between(scene, from, to);
    double trained = to - from;
    for (size_t i = 0; i < json_array_size(hangs); i++)
        trained -=
            time_in(json_array_get(hangs, i), "end") - time_in(json_array_get(hangs, i), "start");
    set_time(scene->generation, "training_from", from);
    set_time(scene->generation, "training_to", to);
    set_time(scene->generation, "trained", fmax(trained, 0));
    set_text(scene->generation, "first_progress",
             !isnan(first_heartbeat) ? "heartbeat"
             : !isnan(first_output)  ? "output"
                                     : "start");
    json_object_set_new(scene->generation, "hangs", hangs);
    json_object_set_new(scene->generation, "ends_in_hang", json_boolean(!isnan(hang_start)));
}

static json_t *section_named(json_t *sections, const char *name)
{
    for (size_t i = 0; i < json_array_size(sections); i++)
        if (text_equal(json_get_text(json_array_get(sections, i), "name"), name))
            return json_array_get(sections, i);
    if (json_array_size(sections) >= MAX_SECTION_ROWS)
        return NULL;
    json_array_append_new(sections, json_pack("{ss si sf sf}", "name", name, "count", 0, "seconds",
                                              0.0, "longest", 0.0));
    return last_of(sections);
}

/* Nodes go through a section side by side, and generations one after another. */
static void gather_sections(const struct scene *scene)
{
    json_t *slowest = json_array();
    for (size_t i = 0; i < json_array_size(scene->parts); i++) {
        const json_t *own = json_object_get(json_array_get(scene->parts, i), "sections");
        for (size_t j = 0; j < json_array_size(own); j++) {
            json_t *section = json_array_get(own, j);
            json_t *kept = section_named(slowest, json_get_text(section, "name"));
            if (number_in(section, "seconds") >= number_in(kept, "seconds"))
                json_object_update(kept, section);
        }
    }
    for (size_t i = 0; i < json_array_size(slowest); i++) {
        const json_t *section = json_array_get(slowest, i);
        json_t *total = section_named(json_object_get(scene->history, "sections"),
                                      json_get_text(section, "name"));
        set_int(total, "count",
                (json_int_t)(number_in(total, "count") + number_in(section, "count")));
        set_time(total, "seconds", number_in(total, "seconds") + number_in(section, "seconds"));
        set_time(total, "longest",
                 fmax(number_in(total, "longest"), number_in(section, "longest")));
    }
    json_decref(slowest);
    const json_t *failure = json_object_get(scene->generation, "failure");
    int rank = json_is_object(failure) ? json_get_int(failure, "rank") : -1;
    const json_t *open = rank >= 0 ? section_at_end(scene, rank) : NULL;
    json_object_set_new(scene->generation, "section",
                        json_text(open ? json_get_text(open, "name") : NULL));
}

/* Leaves in the parts only what history.h names. */
static void sum_up_parts(const struct scene *scene, double stopped, double end)
{
    static const char *const private[] = {
        "number",
        "nodes",
        "restarts",
        "store_host",
        "store_port",
        "signalled",
        "change",
        "change_time",
        "failure",
        "hung_in_startup",
        "cause",
        "hung_for",
        "requested",
        "failed_after",
        "silences",
        "sections",
        "open_sections",
        "last_section",
        "expects_heartbeats",
    };
    json_int_t warm = 0, cold = 0;
    json_t *step = json_null();
    for (size_t i = 0; i < json_array_size(scene->parts); i++) {
        json_t *part = json_array_get(scene->parts, i), *own_step = json_object_get(part, "step");
        double start = within(time_in(part, "start"), scene->start, end);
        set_time(part, "start", start);
        set_time(part, "end", within(either(time_in(part, "end"), stopped), start, end));
        warm += json_get_int(part, "warm");
        cold += json_get_int(part, "cold");
        if (json_is_integer(own_step) &&
            (json_is_null(step) || json_integer_value(own_step) > json_integer_value(step)))
            step = own_step;
        for (size_t j = 0; j < COUNT_OF(private); j++)
            json_object_del(part, private[j]);
    }
    set_int(scene->generation, "warm", warm);
    set_int(scene->generation, "cold", cold);
    json_object_set(scene->generation, "step", step);
}

static void api_status(const struct scene *scene)
{
    struct arena arena = {0};
    name_ending(scene, end_parts(scene), &arena);
    arena_free(&arena);
    bool runs = text_equal(json_get_text(scene->generation, "ending"), "running");
    double end = within(runs ? NAN : over_parts(scene, fmax, "end"), scene->start, scene->limit);
    double failed = scene->start + over_parts(scene, fmin, "failed_after");
    double stopped = within(fmin(failed, over_parts(scene, fmin, "signalled")), scene->start, end);
    set_time(scene->generation, "start", scene->start);
    set_time(scene->generation, "stopped", stopped);
    set_time(scene->generation, "end", end);
    time_training(scene, stopped);
    gather_sections(scene);
    sum_up_parts(scene, stopped, end);
}

static bool any_part_has(const json_t *generations, const char *key)
{
    for (size_t i = 0; i < json_array_size(generations); i++)
        if (part_with(
                &(struct scene){.parts = json_object_get(json_array_get(generations, i), "parts")},
                key))
            return true;
    return false;
}

void history_conclude(json_t *history)
{
    const json_t *generations = json_object_get(history, "generations");
    double start = time_in(history, "start"), end = time_in(history, "end");
    bool has_heartbeats = any_part_has(generations, "first_heartbeat");
    bool expects_heartbeats = any_part_has(generations, "expects_heartbeats") &&
                              !text_equal(json_get_text(history, "outcome"), "succeeded");
    json_object_set_new(history, "sections", json_array());
    for (size_t i = 0; i < json_array_size(generations); i++) {
        json_t *generation = json_array_get(generations, i);
        const json_t *next = json_array_get(generations, i + 1);
        api_status(&(struct scene){
            .history = history,
            .generation = generation,
            .parts = json_object_get(generation, "parts"),
            .start = within(time_in(generation, "start"), start, end),
            .limit = within(time_in(next, "start"), start, end),
            .is_last = !next,
            .job_has_heartbeats = has_heartbeats,
            .job_expects_heartbeats = expects_heartbeats,
        });
    }
}
