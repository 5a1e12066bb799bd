#include "observe/state_history.h"

#include "base/array.h"
#include "base/text.h"
#include "job/outcome.h"

#include <math.h>

/* From the launcher that heard of a restore or a save last. */
static struct state_status latest_state(const struct job_history *history)
{
    const struct launcher_record *latest = NULL;
    for (int i = 0; i < history->launcher_count; i++) {
        const struct launcher_record *launcher = &history->launchers[i];
        if (launcher->state.dir &&
            (!latest || launcher->state_changed_at > latest->state_changed_at))
            latest = launcher;
    }
    return latest ? latest->state : state_status_none();
}

/* The generation's last run, as of its slowest node, since a step counts once all have made it. */
static struct generation_state combine_runs(const struct job_history *history,
                                            const struct generation_record *generation)
{
    struct generation_state state = {.run = {.last_step = -1, .committed_at = NAN},
                                     .began_at = NAN,
                                     .lost_steps = -1,
                                     .lost_from = NAN};
    int most_runs = 0;
    for (int i = 0; i < generation->attempt_count; i++) {
        const struct attempt_record *attempt = &generation->attempts[i];
        if (attempt->state_run_count == 0)
            continue;
        double offset = history->launchers[attempt->launcher].clock_offset;
        const struct state_run *run = &attempt->state_runs[attempt->state_run_count - 1];
        state.began_at = fmin(state.began_at, attempt->state_runs->restored_at + offset);
        /* As unsigned numbers, so that any known step is lower than an unknown one. */
        if (attempt->state_run_count < most_runs ||
            (attempt->state_run_count == most_runs &&
             (uint64_t)run->last_step >= (uint64_t)state.run.last_step))
            continue;
        most_runs = attempt->state_run_count;
        state.run = *run;
        state.run.restored_at += offset;
        state.run.committed_at += offset;
    }
    return state;
}

/* What later generations did with one directory. */
struct later_restores {
    const char *dir;
    int64_t next, lowest;
};

struct restore_list {
    struct later_restores *items;
    int count;
};

static struct later_restores *find_restores(const struct restore_list *list, const char *dir)
{
    for (int i = list->count; i-- > 0;)
        if (text_equal(list->items[i].dir, dir))
            return &list->items[i];
    return NULL;
}

static void note_restore(struct arena *arena, struct restore_list *list, const char *dir,
                         int64_t step)
{
    struct later_restores *restores = find_restores(list, dir);
    if (!restores) {
        restores = ARRAY_ADD(arena, list->items, list->count);
        *restores = (struct later_restores){.dir = dir, .lowest = step};
    }
    restores->next = step;
    restores->lowest = step < restores->lowest ? step : restores->lowest;
}

/* A fall back to an old save also undoes steps that earlier restarts had kept. Their time is lost
 * in the generations that made them, and they are counted for the failure that cost them. */
static void find_loss(struct generation_state *state, const struct later_restores *restores)
{
    const struct state_run *run = &state->run;
    if (!restores || run->last_step < 0)
        return;
    state->lost_steps = run->last_step > restores->next ? run->last_step - restores->next : 0;
    double made = (double)(run->last_step - run->first_step);
    double kept = fmin(fmax((double)(restores->lowest - run->first_step), 0), made);
    state->lost_from =
        run->restored_at + (made > 0 ? kept / made * (run->committed_at - run->restored_at) : 0);
}

static void find_losses(struct arena *arena, struct job_history *history)
{
    struct restore_list later = {0};
    const struct state_status *state = &history->state;
    /* The next job would start from the directory. */
    if (history->outcome && !text_equal(history->outcome, outcome_name(OUTCOME_SUCCEEDED)))
        note_restore(arena, &later, state->dir, state->disk_step < 0 ? 0 : state->disk_step);
    for (int i = history->generation_count; i-- > 0;) {
        struct generation_record *generation = &history->generations[i];
        if (!generation->state.run.dir)
            continue;
        find_loss(&generation->state, find_restores(&later, generation->state.run.dir));
        if (generation->state.lost_steps > 0 &&
            __builtin_add_overflow(history->lost_steps, generation->state.lost_steps,
                                   &history->lost_steps))
            history->lost_steps = INT64_MAX;
        for (int j = 0; j < generation->attempt_count; j++) {
            const struct attempt_record *attempt = &generation->attempts[j];
            for (int k = attempt->state_run_count; k-- > 0;)
                note_restore(arena, &later, attempt->state_runs[k].dir,
                             attempt->state_runs[k].first_step);
        }
    }
}

void state_history_build(struct arena *arena, struct job_history *history)
{
    history->state = latest_state(history);
    history->lost_steps = history->state.dir ? 0 : -1;
    for (int i = 0; i < history->generation_count; i++) {
        struct generation_state *state = &history->generations[i].state;
        *state = combine_runs(history, &history->generations[i]);
        if (state->run.dir)
            history->state.step =
                state->run.last_step < 0 ? state->run.first_step : state->run.last_step;
    }
    if (history->state.dir)
        find_losses(arena, history);
}
