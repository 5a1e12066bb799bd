#include "ps/checkpoint/resume.h"

#include "base/json.h"
#include "base/text.h"

#include <limits.h>
#include <string.h>

#define FORMAT "longboat-resume"

enum {
    RESUME_VERSION = 1
};

static bool covers(const struct restore_step *step, int table)
{
    return step->table == ALL_TABLES || step->table == table;
}

static bool is_same_path(const char *a, const char *b)
{
    return a && b ? text_equal(a, b) : a == b;
}

static bool supersedes(const struct restore_step *later, const struct restore_step *earlier)
{
    if (!covers(later, earlier->table))
        return false;
    /* A clear leaves dense tables alone, so the loads before it are still needed. */
    return later->action == RESTORE_LOAD ||
           (later->action == RESTORE_CLEAR && !restore_reads_save(earlier));
}

/* Makes a new array, since two plans may share one. */
static void plan_add(struct restore_plan *plan, struct arena *arena, struct restore_step step)
{
    /* Empty tables have nothing to change. Omitting a shrink only brings low-scoring rows back. */
    if (!restore_reads_save(&step) && (plan->count == 0 || (step.action == RESTORE_SHRINK &&
                                                            plan->count >= MAX_RESTORE_STEPS / 2)))
        return;
    struct restore_step *steps = arena_alloc(arena, (size_t)plan->count + 1, sizeof *steps);
    int count = 0;
    for (int i = 0; i < plan->count; i++) {
        const struct restore_step *earlier = &plan->steps[i];
        if (!supersedes(&step, earlier))
            steps[count++] = *earlier;
        /* A script that loads its own save has still made it. */
        if (restore_loads_all(&step) && earlier->number == step.number &&
            earlier->time == step.time && is_same_path(earlier->path, step.path))
            step.is_saved |= earlier->is_saved;
    }
    steps[count++] = step;
    *plan = (struct restore_plan){.steps = steps, .count = count};
}

static void plan_add_change(struct restore_plan *plan, struct arena *arena,
                            const struct table_change *change)
{
    plan_add(plan, arena, change->step);
    if (change->mode == SAVE_END_OF_DAY)
        plan_add(plan, arena,
                 (struct restore_step){.action = RESTORE_AGE, .table = change->step.table});
}

/* The step that loads a table, or NULL. */
static const struct restore_step *source_of(const struct restore_plan *plan, int table)
{
    for (int i = plan->count; i-- > 0;)
        if (plan->steps[i].action == RESTORE_LOAD && covers(&plan->steps[i], table))
            return &plan->steps[i];
    return NULL;
}

/* Whether the script has saved each table by itself, and since `earlier` if that is not NULL. */
static bool has_each_table_saved(const struct restore_plan *plan, const struct ps_config *config,
                                 const struct restore_plan *earlier)
{
    for (int i = 0; i < config->table_count; i++) {
        const struct restore_step *step = source_of(plan, config->tables[i].id);
        const struct restore_step *old = earlier ? source_of(earlier, config->tables[i].id) : NULL;
        if (!step || !step->is_saved || step->table == ALL_TABLES ||
            (old && old->number == step->number && is_same_path(old->path, step->path)))
            return false;
    }
    return true;
}

static bool reads_path(const struct restore_plan *plan, const char *path)
{
    for (int i = 0; i < plan->count; i++)
        if (restore_reads_save(&plan->steps[i]) && is_same_path(plan->steps[i].path, path))
            return true;
    return false;
}

/* Once the script has saved all tables, one that it saves elsewhere counts only with the rest. */
static void record_single_table_save(struct resume_state *state, struct arena *arena,
                                     const struct ps_config *config,
                                     const struct table_change *save)
{
    if (state->anchor != ANCHOR_SAVE || reads_path(&state->job_plan, save->step.path))
        plan_add_change(&state->job_plan, arena, save);
    else if (has_each_table_saved(&state->server_plan, config, &state->job_plan))
        state->job_plan = state->server_plan;
    if (has_each_table_saved(&state->job_plan, config, NULL))
        state->anchor = ANCHOR_SAVE;
}

static bool leaves_rows_out(const struct ps_config *config, const struct table_change *save)
{
    for (int i = 0; i < config->table_count && !save_is_whole(save->mode); i++)
        if (config->tables[i].kind == TABLE_CTR && covers(&save->step, config->tables[i].id))
            return true;
    return false;
}

/* Whether an automatic save replaces what the script has saved or loaded. */
static bool overrules_script(const struct resume_rules *rules, const struct table_change *save)
{
    return rules->is_standalone ||
           (save->has_updates && (rules->takes_latest || save->cause == CAUSE_INTERVAL));
}

/* A job that restarts had not finished, so its last save is only for the next job. */
static bool counts_after_restart(const struct resume_state *state, const struct resume_rules *rules,
                                 const struct table_change *save)
{
    return state->anchor == ANCHOR_NONE || overrules_script(rules, save);
}

enum save_origin resume_origin(const struct resume_state *state, const struct resume_rules *rules,
                               const struct table_change *save)
{
    if (save->cause == CAUSE_SCRIPT)
        return ORIGIN_SCRIPT;
    if (counts_after_restart(state, rules, save))
        return ORIGIN_AUTOMATIC;
    return save->cause == CAUSE_FINISH ? ORIGIN_FINISHED : ORIGIN_EXTRA;
}

/* Returns whether the job plan has taken all of the tables from this change. */
static bool advance_job_plan(struct resume_state *state, struct arena *arena,
                             const struct resume_rules *rules, const struct table_change *change)
{
    const struct restore_step *step = &change->step;
    bool is_whole = restore_loads_all(step);
    if (change->cause == CAUSE_SCRIPT && change->is_beside_position &&
        !reads_path(&state->job_plan, step->path))
        return false;
    if (change->cause != CAUSE_SCRIPT) {
        if (!counts_after_restart(state, rules, change))
            return false;
        state->anchor = ANCHOR_NONE;
    } else if (step->is_saved && !is_whole) {
        record_single_table_save(state, arena, rules->config, change);
        return false;
    } else if (step->is_saved || change->has_metadata) {
        state->anchor = ANCHOR_SAVE;
    } else if (restore_reads_save(step) && state->anchor == ANCHOR_NONE) {
        state->anchor = ANCHOR_LOAD;
    } else if (step->action == RESTORE_CLEAR && state->anchor == ANCHOR_SAVE &&
               change->has_updates) {
        return false; /* the script does it again, after the steps that came before it */
    }
    plan_add_change(&state->job_plan, arena, change);
    return is_whole;
}

bool resume_advance(struct resume_state *state, struct arena *arena,
                    const struct resume_rules *rules, const struct table_change *change)
{
    state->serial++;
    if (change->step.is_saved && leaves_rows_out(rules->config, change)) {
        state->has_partial_save = true;
        return !change->has_updates;
    }
    plan_add_change(&state->server_plan, arena, change);
    /* Doing a shrink twice would decay the counters twice, so it is left to the script. */
    if (change->step.action == RESTORE_SHRINK && !rules->is_standalone)
        return false;
    bool is_whole = advance_job_plan(state, arena, rules, change);
    if (rules->is_standalone)
        state->job_plan = state->server_plan;
    return is_whole || !change->has_updates;
}

struct resume_state resume_from_manifest(struct arena *arena, const struct manifest *manifest)
{
    bool is_from_script = manifest->origin == ORIGIN_SCRIPT || manifest->origin == ORIGIN_FINISHED;
    struct resume_state state = {.job = manifest->job,
                                 .serial = manifest->serial,
                                 .anchor = is_from_script ? ANCHOR_SAVE : ANCHOR_NONE};
    plan_add(&state.job_plan, arena,
             (struct restore_step){.action = RESTORE_LOAD,
                                   .table = ALL_TABLES,
                                   .number = manifest->number,
                                   .time = manifest->time,
                                   .is_saved = true});
    state.server_plan = state.job_plan;
    return state;
}

bool plan_is_only(const struct restore_plan *plan, int number)
{
    const struct restore_step *step = plan->steps;
    return plan->count == 1 && restore_loads_all(step) && !step->path && step->number == number;
}

const struct restore_step *plan_last_save(const struct restore_plan *plan)
{
    const struct restore_step *last = NULL;
    for (int i = 0; i < plan->count; i++)
        if (restore_reads_save(&plan->steps[i]) &&
            (!last || plan->steps[i].is_saved || !last->is_saved))
            last = &plan->steps[i];
    return last;
}

static void step_fields(struct fields fields, struct restore_step *step)
{
    static const char *const actions[] = {"load", "merge", "clear", "shrink", "age"};
    step->action = (enum restore_action)field_choice(&fields, "action", (int)step->action, actions,
                                                     COUNT_OF(actions));
    field_int(&fields, "table", &step->table, ALL_TABLES, INT_MAX);
    if (!restore_reads_save(step))
        return;
    field_text(&fields, "path", &step->path);
    field_int(&fields, "number", &step->number, 0, INT_MAX);
    field_double(&fields, "time", &step->time);
    field_bool(&fields, "is_saved", &step->is_saved);
}

static void plan_fields(struct fields *fields, const char *name, struct restore_plan *plan)
{
    plan->count = field_list(fields, name, plan->count, MAX_RESTORE_STEPS);
    if (!fields->writing)
        plan->steps = arena_alloc(fields->arena, (size_t)plan->count, sizeof *plan->steps);
    for (int i = 0; i < plan->count && fields_ok(fields); i++)
        step_fields(field_item(fields, name, (size_t)i), &plan->steps[i]);
}

static void state_fields(struct fields *fields, struct resume_state *state)
{
    static const char *const anchors[] = {"none", "load", "save"};
    field_text(fields, "format", &(const char *){FORMAT});
    field_int(fields, "version", &(int){RESUME_VERSION}, 1, RESUME_VERSION);
    field_hex64(fields, "job", &state->job);
    field_uint64(fields, "serial", &state->serial, INT64_MAX / 2);
    state->anchor = (enum resume_anchor)field_choice(fields, "anchor", (int)state->anchor, anchors,
                                                     COUNT_OF(anchors));
    field_bool(fields, "has_partial_save", &state->has_partial_save);
    field_double(fields, "first_time", &state->first_time);
    plan_fields(fields, "job_plan", &state->job_plan);
    plan_fields(fields, "server_plan", &state->server_plan);
}

const char *resume_format(const struct resume_state *state, struct arena *arena)
{
    struct fields fields = fields_write_json();
    struct resume_state copy = *state;
    state_fields(&fields, &copy);
    return json_finish(fields.object, arena);
}

static bool state_from_json(struct resume_state *state, struct arena *arena, json_t *json,
                            const char *name, struct error *error)
{
    if (!text_equal(json_get_text(json, "format"), FORMAT) ||
        !json_is_array(json_object_get(json, "job_plan")))
        return fail(error, ERROR_FAILED, "%s is damaged, or is not Longboat's", name);
    if (json_get_int(json, "version") > RESUME_VERSION)
        return fail_invalid(
            error,
            "%s has format version %d, and this Longboat reads up to %d; use a later release", name,
            json_get_int(json, "version"), RESUME_VERSION);
    struct fields fields = fields_read_json(json, name, arena, error);
    state_fields(&fields, state);
    return fields_ok(&fields);
}

bool resume_parse(struct resume_state *state, struct arena *arena, const char *text,
                  const char *name, struct error *error)
{
    text += text_starts(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    json_t *json = json_loads(text, JSON_REJECT_DUPLICATES, NULL);
    *state = (struct resume_state){0};
    bool ok = state_from_json(state, arena, json, name, error);
    json_decref(json);
    return ok;
}
