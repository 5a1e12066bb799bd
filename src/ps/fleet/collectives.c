/* The API's collective calls, and its saves. In a collective call the workers meet at a barrier,
 * the first of them does the operation for all, and a second barrier gives every worker the
 * result. */
#include "ps/checkpoint/manifest.h"
#include "ps/client/admin_client.h"
#include "ps/fleet/fleet.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

struct collective_op {
    const char *call; /* its name in messages */
    bool (*run)(lb_fleet *fleet, const void *argument, struct error *error);
    const void *argument;
    bool replaces; /* the tables' contents, so workers drop what they have cached */
};

lb_status lb_barrier_worker(lb_fleet *fleet)
{
    struct error error;
    return api_status(fleet_barrier(fleet, BARRIER_WORKERS, "barrier_worker", &error), &error);
}

lb_status lb_barrier_all(lb_fleet *fleet)
{
    struct error error;
    return api_status(fleet_barrier(fleet, BARRIER_ALL, "barrier_all", &error), &error);
}

/* The leader does the operation, and a barrier spreads its result. A new server 0 names no leader
 * to workers that missed the old one's reply, though worker 0 can tell that it was chosen. */
static bool lead_or_follow(lb_fleet *fleet, int leader, struct collective_op op,
                           struct error *error)
{
    struct error failure = {0};
    int own = fleet->role.index;
    bool leads = leader == own || (leader < 0 && own == 0);
    if (leads && op.run(fleet, op.argument, &failure))
        failure.kind = 0;
    bool is_interrupted = failure.kind == ERROR_INTERRUPTED;
    if (is_interrupted)
        error_set(&failure, ERROR_FAILED, "worker %d was interrupted while it did this for all",
                  own);
    int last_leader;
    struct barrier_args args = {.at = BARRIER_WORKERS, .failure = failure.kind ? &failure : NULL};
    bool ok = fleet_wait_at(fleet, args, &last_leader, error);
    if (is_interrupted || (ok && failure.kind))
        return fail(error, is_interrupted ? ERROR_INTERRUPTED : failure.kind, "%s",
                    failure.message);
    if (ok && !leads && (leader < 0 || last_leader != leader))
        return fail(error, ERROR_FAILED,
                    "this may not have been done: the worker that did it for all, or server 0, was "
                    "lost meanwhile");
    return ok;
}

/* The leader is the first of the workers that are still there, and its failure is that of all. */
static bool run_collective(lb_fleet *fleet, struct collective_op op, struct error *error)
{
    int leader;
    struct error loss;
    struct barrier_args args = {.at = BARRIER_WORKERS, .call = op.call};
    if (!fleet_check_worker(fleet, error) || !fleet_flush(fleet, FLUSH_ALL, error))
        return false;
    /* Tables that lack pushes must not be saved over a checkpoint that is right. */
    if (!servers_check_for_loss(&fleet->servers, true, &loss))
        args.failure = &loss;
    if (args.failure && loss.kind == ERROR_INTERRUPTED)
        return fail(error, loss.kind, "%s", loss.message);
    if (!fleet_wait_at(fleet, args, &leader, error) || !lead_or_follow(fleet, leader, op, error))
        return false;
    if (!op.replaces)
        return true;
    for (int i = 0; i < fleet->settings.config.table_count; i++)
        fleet->dense_sizes[i] = 0;
    return training_flush(fleet->training, FLUSH_DROP_COPIES, error);
}

struct initial_values {
    const lb_dense_values *tables;
    size_t count;
};

static struct table_request initial_request(const lb_fleet *fleet, const lb_dense_values *dense,
                                            struct error *error)
{
    return (struct table_request){.table = fleet_find_table(fleet, dense->table, error),
                                  .operation = OPERATION_DENSE_INITIALISE,
                                  .count = dense->size,
                                  .sent = dense->values};
}

/* All are checked before any is sent. */
static bool set_initial_values(lb_fleet *fleet, const void *argument, struct error *error)
{
    const struct initial_values *all = argument;
    for (size_t i = 0; i < all->count; i++) {
        struct table_request request = initial_request(fleet, &all->tables[i], error);
        if (!request.table || !table_request_check(&request, error))
            return false;
    }
    for (size_t i = 0; i < all->count; i++)
        if (!client_pool_perform(&fleet->pool, initial_request(fleet, &all->tables[i], error),
                                 error))
            return false;
    return true;
}

lb_status lb_init_pserver_model(lb_fleet *fleet, const lb_dense_values *dense, size_t count)
{
    struct error error;
    struct initial_values values = {dense, count};
    struct collective_op op = {.call = "init_pserver_model",
                               .run = set_initial_values,
                               .argument = &values,
                               .replaces = true};
    return api_status(run_collective(fleet, op, &error), &error);
}

struct data_norm {
    int table;
    size_t sizes, sums, count, stride;
    float shift;
};

static bool shrink_data_norm(lb_fleet *fleet, const void *argument, struct error *error)
{
    const struct data_norm *norm = argument;
    struct table_request request = {.table = fleet_find_table(fleet, norm->table, error),
                                    .operation = OPERATION_DENSE_PULL};
    struct table_stats totals;
    if (!request.table || !client_pool_statistics(&fleet->pool, request.table, &totals, error))
        return false;
    size_t size = totals.dense_size;
    if (norm->count > size || norm->sizes > size - norm->count || norm->sums > size - norm->count ||
        !norm->stride)
        return fail_invalid(error,
                            "batch_size and batch_sum must lie within the %zu elements of table "
                            "%d, and emb_dim be above 0",
                            size, norm->table);
    float *weights = xcalloc(size, sizeof *weights);
    request.count = size;
    request.received = weights;
    bool ok = client_pool_perform(&fleet->pool, request, error);
    for (size_t i = 0; i < norm->count; i += norm->stride)
        weights[norm->sums + i] += weights[norm->sizes + i] * norm->shift;
    struct table_request set = {
        .table = request.table, .operation = OPERATION_DENSE_SET, .count = size, .sent = weights};
    if (ok)
        ok = client_pool_perform(&fleet->pool, set, error);
    free(weights);
    return ok;
}

lb_status lb_shrink_dense(lb_fleet *fleet, int table, double log_decay, size_t emb_dim,
                          size_t batch_size, size_t batch_sum, size_t count)
{
    struct error error;
    struct data_norm norm = {.table = table,
                             .sizes = batch_size,
                             .sums = batch_sum,
                             .count = count,
                             .stride = emb_dim,
                             .shift = (float)log_decay};
    struct collective_op op = {
        .call = "shrink_dense_table", .run = shrink_data_norm, .argument = &norm, .replaces = true};
    return api_status(run_collective(fleet, op, &error), &error);
}

static bool run_admin_request(lb_fleet *fleet, const void *argument, struct error *error)
{
    const struct admin_request *request = argument;
    if (request->table != ALL_TABLES && !fleet_find_table(fleet, request->table, error))
        return false;
    if (request->path && (!*request->path || strlen(request->path) >= PATH_MAX))
        return fail_invalid(error, "a checkpoint's path must have from 1 to %d bytes",
                            PATH_MAX - 1);
    json_t *as_text = json_string(request->path ? request->path : "");
    json_decref(as_text);
    if (!as_text)
        return fail_invalid(error, "a checkpoint's path must be UTF-8");
    return admin_run(&fleet->servers, *request, fleet->settings.wait_timeout, error);
}

static bool run_admin_collective(lb_fleet *fleet, const struct admin_request *request,
                                 struct error *error)
{
    static const char *const names[] = {"save_model", "load_model", "shrink_sparse_table",
                                        "clear_model"};
    struct arena arena = {0};
    const char *table =
        request->table == ALL_TABLES ? "" : arena_printf(&arena, " for table %d", request->table);
    const char *call = arena_printf(&arena, "%s(%s)%s", names[request->kind],
                                    request->path ? request->path : "", table);
    bool replaces = request->kind == ADMIN_LOAD || request->kind == ADMIN_CLEAR;
    struct collective_op op = {
        .call = call, .run = run_admin_request, .argument = request, .replaces = replaces};
    bool ok = run_collective(fleet, op, error);
    arena_free(&arena);
    if (!ok)
        return false;
    return fleet_sync_resume_state(fleet, request->kind == ADMIN_LOAD, error);
}

static bool set_save_options(struct admin_request *request, int how, struct error *error)
{
    int mode = how & ~(LB_SAVE_INCREMENTAL | LB_SAVE_EXPORT);
    if (mode < LB_SAVE_CHECKPOINT || mode > LB_SAVE_END_OF_DAY)
        return fail_invalid(error, "a save's mode must be 0, 1, 2 or 3");
    if (request->metadata && !metadata_check(request->metadata, error))
        return false;
    request->mode = (enum save_mode)mode;
    request->is_incremental = how & LB_SAVE_INCREMENTAL;
    request->is_export = how & LB_SAVE_EXPORT;
    if (request->keep < 0 || request->keep > MAX_KEPT_SAVES)
        return fail_invalid(error, "up to %d saves can be kept", MAX_KEPT_SAVES);
    return true;
}

lb_status lb_save_with_metadata(lb_fleet *fleet, const char *path, int table, int how, int keep,
                                const char *metadata)
{
    struct error error;
    struct admin_request request = {
        .kind = ADMIN_SAVE, .path = path, .table = table, .keep = keep, .metadata = metadata};
    if (!set_save_options(&request, how, &error) || !fleet_check_worker(fleet, &error) ||
        !fleet_flush(fleet, FLUSH_OWN, &error) ||
        !servers_check_for_loss(&fleet->servers, true, &error) ||
        !run_admin_request(fleet, &request, &error))
        return api_status(false, &error);
    return api_status(fleet_sync_resume_state(fleet, false, &error), &error);
}

lb_status lb_save_together_with_metadata(lb_fleet *fleet, const char *path, int table, int how,
                                         int keep, const char *metadata)
{
    struct error error;
    struct admin_request request = {
        .kind = ADMIN_SAVE, .path = path, .table = table, .keep = keep, .metadata = metadata};
    if (!set_save_options(&request, how, &error))
        return api_status(false, &error);
    return api_status(run_admin_collective(fleet, &request, &error), &error);
}

lb_status lb_save(lb_fleet *fleet, const char *path, int table, int how, int keep)
{
    return lb_save_with_metadata(fleet, path, table, how, keep, NULL);
}

lb_status lb_save_together(lb_fleet *fleet, const char *path, int table, int how, int keep)
{
    return lb_save_together_with_metadata(fleet, path, table, how, keep, NULL);
}

static lb_status collective_status(lb_fleet *fleet, struct admin_request request)
{
    struct error error;
    return api_status(run_admin_collective(fleet, &request, &error), &error);
}

lb_status lb_load(lb_fleet *fleet, const char *path, int table, int how)
{
    struct error error;
    if (how & ~LB_LOAD_MERGE)
        return api_status(fail_invalid(&error, "a load has no flag but LB_LOAD_MERGE"), &error);
    return collective_status(fleet, (struct admin_request){.kind = ADMIN_LOAD,
                                                           .path = path,
                                                           .table = table,
                                                           .merges = how & LB_LOAD_MERGE});
}

lb_status lb_shrink(lb_fleet *fleet, int table)
{
    return collective_status(fleet, (struct admin_request){.kind = ADMIN_SHRINK, .table = table});
}

lb_status lb_clear(lb_fleet *fleet, int table)
{
    return collective_status(fleet, (struct admin_request){.kind = ADMIN_CLEAR, .table = table});
}
