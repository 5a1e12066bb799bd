/* Barriers, and what one worker does for all between two of them. */
#include "ps/checkpoint/manifest.h"
#include "ps/client/errands.h"
#include "ps/fleet/state.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

struct deed {
    const char *call; /* as messages have it */
    bool (*act)(lb_fleet *fleet, const void *argument, struct error *error);
    const void *argument;
    bool replaces; /* what the tables have */
};

/* A guest has nobody to wait for. */
static bool pass(lb_fleet *fleet, struct arrival arrival, int *leader, struct error *error)
{
    struct passage passage = {0};
    const struct error *news = arrival.news;
    arrival.patience = fleet->settings.wait_timeout;
    bool ok = fleet->presence ? presence_pass(fleet->presence, arrival, &passage, error)
                              : !news || fail(error, news->kind, "%s", news->message);
    *leader = passage.leader;
    return ok;
}

bool fleet_meet(lb_fleet *fleet, enum barrier barrier, const char *call, struct error *error)
{
    struct arrival arrival = {barrier, .call = call};
    if (fleet->casting.is_server && fleet->stage == STAGE_RUNNING)
        return barrier == BARRIER_WORKERS || pass(fleet, arrival, &(int){0}, error);
    if (fleet->casting.is_server)
        return barrier == BARRIER_WORKERS ||
               fail_invalid(error, "call barrier_all between init_pserver and stop");
    if (fleet->casting.company == COMPANY_EMBEDDED) /* its server is this very process */
        arrival.at = BARRIER_WORKERS;
    return fleet_is_working(fleet, error) && fleet_flush(fleet, FLUSH_ALL, error) &&
           pass(fleet, arrival, &(int){0}, error);
}

lb_status lb_barrier_worker(lb_fleet *fleet)
{
    struct error error;
    return api_status(fleet_meet(fleet, BARRIER_WORKERS, "barrier_worker", &error), &error);
}

lb_status lb_barrier_all(lb_fleet *fleet)
{
    struct error error;
    return api_status(fleet_meet(fleet, BARRIER_ALL, "barrier_all", &error), &error);
}

/* Returns with all workers knowing how it went. A new server 0 names no leader to those who missed
 * the old one's answer, though worker 0 can tell that it was chosen. */
static bool lead_or_follow(lb_fleet *fleet, int leader, struct deed deed, struct error *error)
{
    struct error failure = {0};
    int own = fleet->casting.index;
    bool leads = leader == own || (leader < 0 && own == 0);
    if (leads && deed.act(fleet, deed.argument, &failure))
        failure.kind = 0;
    bool is_interrupted = failure.kind == ERROR_INTERRUPTED;
    if (is_interrupted)
        error_set(&failure, ERROR_FAILED, "worker %d was interrupted while it did this for all",
                  own);
    int last_leader;
    bool ok = pass(fleet, (struct arrival){BARRIER_WORKERS, .news = failure.kind ? &failure : NULL},
                   &last_leader, error);
    if (is_interrupted || (ok && failure.kind))
        return fail(error, is_interrupted ? ERROR_INTERRUPTED : failure.kind, "%s",
                    failure.message);
    return ok && (leads || (leader >= 0 && last_leader == leader) ||
                  fail(error, ERROR_FAILED,
                       "this may not have been done: the worker that did it for all, or "
                       "server 0, was lost meanwhile"));
}

/* The first of the workers that are still there does it, and its failure is that of all. */
static bool do_together(lb_fleet *fleet, struct deed deed, struct error *error)
{
    int leader;
    struct error loss;
    struct arrival arrival = {.at = BARRIER_WORKERS, .call = deed.call};
    if (!fleet_is_working(fleet, error) || !fleet_flush(fleet, FLUSH_ALL, error))
        return false;
    /* Tables that lack pushes must not be saved over a checkpoint that is right. */
    if (!servers_check_for_loss(&fleet->servers, true, &loss))
        arrival.news = &loss;
    if (arrival.news && loss.kind == ERROR_INTERRUPTED)
        return fail(error, loss.kind, "%s", loss.message);
    if (!pass(fleet, arrival, &leader, error) || !lead_or_follow(fleet, leader, deed, error))
        return false;
    for (int i = 0; deed.replaces && i < fleet->settings.config.table_count; i++)
        fleet->dense_sizes[i] = 0;
    return !deed.replaces || training_flush(fleet->training, FLUSH_FORGET, error);
}

struct initial_values {
    const lb_dense_values *tables;
    size_t count;
};

static struct request initial_request(const lb_fleet *fleet, const lb_dense_values *dense,
                                      struct error *error)
{
    return (struct request){fleet_find_table(fleet, dense->table, error),
                            OPERATION_DENSE_INITIALISE, NULL, dense->size, dense->values};
}

/* All are checked before any is sent. */
static bool set_initial_values(lb_fleet *fleet, const void *argument, struct error *error)
{
    const struct initial_values *all = argument;
    for (size_t i = 0; i < all->count; i++) {
        struct request request = initial_request(fleet, &all->tables[i], error);
        if (!request.table || !request_check(&request, error))
            return false;
    }
    for (size_t i = 0; i < all->count; i++)
        if (!pool_perform(&fleet->pool, initial_request(fleet, &all->tables[i], error), error))
            return false;
    return true;
}

lb_status lb_init_pserver_model(lb_fleet *fleet, const lb_dense_values *dense, size_t count)
{
    struct error error;
    return api_status(do_together(fleet,
                                  (struct deed){"init_pserver_model", set_initial_values,
                                                &(struct initial_values){dense, count}, true},
                                  &error),
                      &error);
}

struct data_norm {
    int table;
    size_t sizes, sums, count, stride;
    float shift;
};

static bool shrink_data_norm(lb_fleet *fleet, const void *argument, struct error *error)
{
    const struct data_norm *norm = argument;
    struct request request = {fleet_find_table(fleet, norm->table, error), OPERATION_DENSE_PULL};
    struct statistics totals;
    if (!request.table || !pool_statistics(&fleet->pool, request.table, &totals, error))
        return false;
    size_t size = request.count = totals.dense_size;
    if (norm->count > size || norm->sizes > size - norm->count || norm->sums > size - norm->count ||
        !norm->stride)
        return fail_invalid(
            error,
            "batch_size and batch_sum must lie within the %zu elements of table %d, and "
            "emb_dim be above 0",
            size, norm->table);
    float *weights = request.received = xcalloc(size, sizeof *weights);
    bool ok = pool_perform(&fleet->pool, request, error);
    for (size_t i = 0; i < norm->count; i += norm->stride)
        weights[norm->sums + i] += weights[norm->sizes + i] * norm->shift;
    ok = ok &&
         pool_perform(&fleet->pool,
                      (struct request){request.table, OPERATION_DENSE_SET, NULL, size, weights},
                      error);
    free(weights);
    return ok;
}

lb_status lb_shrink_dense(lb_fleet *fleet, int table, double log_decay, size_t emb_dim,
                          size_t batch_size, size_t batch_sum, size_t count)
{
    struct error error;
    struct data_norm norm = {table, batch_size, batch_sum, count, emb_dim, (float)log_decay};
    return api_status(
        do_together(fleet, (struct deed){"shrink_dense_table", shrink_data_norm, &norm, true},
                    &error),
        &error);
}

static bool run_errand(lb_fleet *fleet, const void *argument, struct error *error)
{
    const struct errand *errand = argument;
    if (errand->table != ALL_TABLES && !fleet_find_table(fleet, errand->table, error))
        return false;
    if (errand->path && (!*errand->path || strlen(errand->path) >= PATH_MAX))
        return fail_invalid(error, "a checkpoint's path must have from 1 to %d bytes",
                            PATH_MAX - 1);
    json_t *as_text = json_string(errand->path ? errand->path : "");
    json_decref(as_text);
    if (!as_text)
        return fail_invalid(error, "a checkpoint's path must be UTF-8");
    return errand_run(&fleet->servers, *errand, fleet->settings.wait_timeout, error);
}

static bool run_together(lb_fleet *fleet, const struct errand *errand, struct error *error)
{
    static const char *const names[] = {"save_model", "load_model", "shrink_sparse_table",
                                        "clear_model"};
    struct arena arena = {0};
    const char *table =
        errand->table == ALL_TABLES ? "" : arena_printf(&arena, " for table %d", errand->table);
    const char *call = arena_printf(&arena, "%s(%s)%s", names[errand->kind],
                                    errand->path ? errand->path : "", table);
    bool replaces = errand->kind == ERRAND_LOAD || errand->kind == ERRAND_CLEAR;
    bool is_done = do_together(fleet, (struct deed){call, run_errand, errand, replaces}, error);
    arena_free(&arena);
    return is_done && fleet_learn_resume_state(fleet, errand->kind == ERRAND_LOAD, error);
}

static bool describe_save(struct errand *errand, int how, struct error *error)
{
    int mode = how & ~(LB_SAVE_INCREMENTAL | LB_SAVE_EXPORT);
    if (mode < LB_SAVE_CHECKPOINT || mode > LB_SAVE_END_OF_DAY)
        return fail_invalid(error, "a save's mode must be 0, 1, 2 or 3");
    if (errand->metadata && !metadata_check(errand->metadata, error))
        return false;
    errand->mode = (enum save_mode)mode;
    errand->is_incremental = how & LB_SAVE_INCREMENTAL;
    errand->is_export = how & LB_SAVE_EXPORT;
    return (errand->keep >= 0 && errand->keep <= MAX_KEPT_SAVES) ||
           fail_invalid(error, "up to %d saves can be kept", MAX_KEPT_SAVES);
}

lb_status lb_save_with_metadata(lb_fleet *fleet, const char *path, int table, int how, int keep,
                                const char *metadata)
{
    struct error error;
    struct errand errand = {
        .kind = ERRAND_SAVE, .path = path, .table = table, .keep = keep, .metadata = metadata};
    return api_status(describe_save(&errand, how, &error) && fleet_is_working(fleet, &error) &&
                          fleet_flush(fleet, FLUSH_OWN, &error) &&
                          servers_check_for_loss(&fleet->servers, true, &error) &&
                          run_errand(fleet, &errand, &error) &&
                          fleet_learn_resume_state(fleet, false, &error),
                      &error);
}

lb_status lb_save_together_with_metadata(lb_fleet *fleet, const char *path, int table, int how,
                                         int keep, const char *metadata)
{
    struct error error;
    struct errand errand = {
        .kind = ERRAND_SAVE, .path = path, .table = table, .keep = keep, .metadata = metadata};
    return api_status(describe_save(&errand, how, &error) && run_together(fleet, &errand, &error),
                      &error);
}

lb_status lb_save(lb_fleet *fleet, const char *path, int table, int how, int keep)
{
    return lb_save_with_metadata(fleet, path, table, how, keep, NULL);
}

lb_status lb_save_together(lb_fleet *fleet, const char *path, int table, int how, int keep)
{
    return lb_save_together_with_metadata(fleet, path, table, how, keep, NULL);
}

static lb_status replace_together(lb_fleet *fleet, struct errand errand)
{
    struct error error;
    return api_status(run_together(fleet, &errand, &error), &error);
}

lb_status lb_load(lb_fleet *fleet, const char *path, int table, int how)
{
    struct error error;
    if (how & ~LB_LOAD_MERGE)
        return api_status(fail_invalid(&error, "a load has no flag but LB_LOAD_MERGE"), &error);
    return replace_together(fleet, (struct errand){ERRAND_LOAD, .path = path, .table = table,
                                                   .merges = how & LB_LOAD_MERGE});
}

lb_status lb_shrink(lb_fleet *fleet, int table)
{
    return replace_together(fleet, (struct errand){ERRAND_SHRINK, .table = table});
}

lb_status lb_clear(lb_fleet *fleet, int table)
{
    return replace_together(fleet, (struct errand){ERRAND_CLEAR, .table = table});
}
