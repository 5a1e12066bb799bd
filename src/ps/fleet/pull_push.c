/* The API's pulls, pushes and steps. A blocking call runs on the caller's thread. An asynchronous
 * one is queued for the fleet's ticket thread, and returns a ticket.
 *
 * The path of a key from lb_pull() to its row:
 *
 *   fleet/training.c       applies the training mode; only geo pulls from a local copy
 *   client/client.c        borrows a client, de-duplicates the keys and groups them by shard
 *   client/pipeline.c      sends each shard its keys in chunks
 *   server/io_thread.c     receives a chunk, on the shard's thread
 *   server/shard.c         checks the request, and finds the table
 *   table/sparse_table.c   copies each row, and creates the missing ones
 *   table/batch_lookup.c   probes hash_table.c, prefetching ahead */
#include "ps/fleet/fleet.h"
#include "ps/table/sparse_table.h"

#include <stdlib.h>

enum {
    /* A worker that is this far ahead of the servers waits for them. */
    MAX_OPEN_TICKETS = 64
};

struct lb_ticket {
    lb_fleet *fleet;
    struct table_request request;
    uint64_t number;
    struct error result;
    atomic_bool is_done; /* and so needs its fleet no longer */
};

static bool find_dense_size(lb_fleet *fleet, const struct table_config *table, size_t *size,
                            struct error *error)
{
    _Atomic size_t *known = &fleet->dense_sizes[table - fleet->settings.config.tables];
    struct table_stats totals = {.dense_size = table->dim ? table->dim : *known};
    if (!totals.dense_size && !client_pool_statistics(&fleet->pool, table, &totals, error))
        return false;
    *known = *size = totals.dense_size;
    return true;
}

/* Fills in the request's table, and checks it. A dense push that is buffered would otherwise be
 * found to have the wrong size only at the end of its step. */
static bool resolve_request(lb_fleet *fleet, int table, struct table_request *request,
                            struct error *error)
{
    size_t size = 0;
    request->table = fleet_find_table(fleet, table, error);
    if (!request->table)
        return false;
    bool is_dense = request->table->kind == TABLE_DENSE;
    if (request->count && ((!request->sent && !request->received) || (!is_dense && !request->keys)))
        return fail_invalid(error, "an array for table %d is NULL", table);
    if (request->operation != OPERATION_DENSE_PUSH || !is_dense)
        return true;
    if (!find_dense_size(fleet, request->table, &size, error))
        return false;
    if (size != request->count)
        return fail_invalid(error, "dense table %d has %zu elements, not %zu", table, size,
                            request->count);
    return true;
}

static lb_status run_blocking(lb_fleet *fleet, int table, struct table_request request)
{
    struct error error;
    if (!resolve_request(fleet, table, &request, &error) || !fleet_await_tickets(fleet, &error))
        return api_status(false, &error);
    return api_status(training_perform(fleet->training, &request, &error), &error);
}

static void run_ticket(void *context)
{
    lb_ticket *ticket = context;
    wait_set_cancel_flag(&ticket->fleet->is_cancelled);
    if (training_perform(ticket->fleet->training, &ticket->request, &ticket->result))
        ticket->result.kind = 0;
    else if (ticket->result.kind == ERROR_INTERRUPTED)
        error_set(&ticket->result, ERROR_FAILED, "the fleet was stopped first");
    ticket->is_done = true;
}

static lb_status run_async(lb_fleet *fleet, int table, struct table_request request,
                           lb_ticket **ticket)
{
    struct error error;
    *ticket = NULL;
    if (!resolve_request(fleet, table, &request, &error))
        return api_status(false, &error);
    uint64_t last = work_queue_last_number(fleet->tickets);
    if (last >= MAX_OPEN_TICKETS && !fleet_await_ticket(fleet, last - MAX_OPEN_TICKETS + 1, &error))
        return api_status(false, &error);
    *ticket = xcalloc(1, sizeof **ticket);
    (*ticket)->fleet = fleet;
    (*ticket)->request = request;
    (*ticket)->number = work_queue_add(fleet->tickets, run_ticket, *ticket);
    return LB_OK;
}

int lb_ticket_is_done(const lb_ticket *ticket)
{
    return ticket->is_done;
}

lb_status lb_ticket_await(const lb_ticket *ticket)
{
    struct error error;
    if (!ticket->is_done && !fleet_await_ticket(ticket->fleet, ticket->number, &error))
        return api_status(false, &error);
    return api_status(!ticket->result.kind, &ticket->result);
}

lb_status lb_wait(lb_ticket *ticket)
{
    lb_status status = lb_ticket_await(ticket);
    if (status != LB_INTERRUPTED && ticket->is_done)
        free(ticket);
    return status;
}

lb_status lb_flush(lb_fleet *fleet)
{
    struct error error;
    if (!fleet_check_worker(fleet, &error))
        return api_status(false, &error);
    return api_status(fleet_await_tickets(fleet, &error), &error);
}

static struct table_request read_request(enum data_operation operation, const uint64_t *keys,
                                         size_t count, float *values)
{
    struct table_request request = {.operation = operation, .keys = keys, .count = count};
    request.received = values; /* in the initialiser, clang-tidy would want it const */
    return request;
}

static struct table_request write_request(enum data_operation operation, const uint64_t *keys,
                                          size_t count, const float *values)
{
    return (struct table_request){
        .operation = operation, .keys = keys, .count = count, .sent = values};
}

lb_status lb_pull(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows)
{
    return run_blocking(fleet, table, read_request(OPERATION_PULL, keys, count, rows));
}

lb_status lb_peek(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows)
{
    return run_blocking(fleet, table, read_request(OPERATION_PEEK, keys, count, rows));
}

lb_status lb_push(lb_fleet *fleet, int table, const uint64_t *keys, size_t count,
                  const float *gradients)
{
    return run_blocking(fleet, table, write_request(OPERATION_PUSH, keys, count, gradients));
}

lb_status lb_dense_pull(lb_fleet *fleet, int table, float *weights, size_t size)
{
    return run_blocking(fleet, table, read_request(OPERATION_DENSE_PULL, NULL, size, weights));
}

lb_status lb_dense_push(lb_fleet *fleet, int table, const float *gradient, size_t size)
{
    return run_blocking(fleet, table, write_request(OPERATION_DENSE_PUSH, NULL, size, gradient));
}

lb_status lb_dense_set(lb_fleet *fleet, int table, const float *weights, size_t size)
{
    return run_blocking(fleet, table, write_request(OPERATION_DENSE_SET, NULL, size, weights));
}

lb_status lb_pull_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows,
                        lb_ticket **ticket)
{
    return run_async(fleet, table, read_request(OPERATION_PULL, keys, count, rows), ticket);
}

lb_status lb_peek_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows,
                        lb_ticket **ticket)
{
    return run_async(fleet, table, read_request(OPERATION_PEEK, keys, count, rows), ticket);
}

lb_status lb_push_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count,
                        const float *gradients, lb_ticket **ticket)
{
    return run_async(fleet, table, write_request(OPERATION_PUSH, keys, count, gradients), ticket);
}

lb_status lb_dense_pull_async(lb_fleet *fleet, int table, float *weights, size_t size,
                              lb_ticket **ticket)
{
    return run_async(fleet, table, read_request(OPERATION_DENSE_PULL, NULL, size, weights), ticket);
}

lb_status lb_dense_push_async(lb_fleet *fleet, int table, const float *gradient, size_t size,
                              lb_ticket **ticket)
{
    return run_async(fleet, table, write_request(OPERATION_DENSE_PUSH, NULL, size, gradient),
                     ticket);
}

lb_status lb_step(lb_fleet *fleet)
{
    struct error error;
    if (!fleet_check_worker(fleet, &error))
        return api_status(false, &error);
    /* An async step must not end the overlap that tickets are for. */
    if (fleet->settings.mode != MODE_ASYNC && !fleet_await_tickets(fleet, &error))
        return api_status(false, &error);
    return api_status(training_step(fleet->training, &error), &error);
}

lb_status lb_set_step_threads(lb_fleet *fleet, int threads)
{
    struct error error;
    if (!fleet_check_worker(fleet, &error))
        return api_status(false, &error);
    if (threads <= 0)
        return api_status(fail_invalid(&error, "a step needs a thread"), &error);
    return api_status(training_set_threads(fleet->training, threads, &error), &error);
}

lb_status lb_finish_steps(lb_fleet *fleet)
{
    struct error error;
    if (!fleet_check_worker(fleet, &error))
        return api_status(false, &error);
    return api_status(training_set_threads(fleet->training, 0, &error), &error);
}

int lb_table_count(const lb_fleet *fleet)
{
    return fleet->stage == STAGE_NEW ? 0 : fleet->settings.config.table_count;
}

int lb_table_id(const lb_fleet *fleet, int index)
{
    return index >= 0 && index < lb_table_count(fleet) ? fleet->settings.config.tables[index].id
                                                       : -1;
}

lb_status lb_describe_table(lb_fleet *fleet, int table, lb_table_info *info)
{
    static const lb_table_kind kinds[] = {
        [TABLE_SPARSE] = LB_SPARSE, [TABLE_CTR] = LB_CTR, [TABLE_DENSE] = LB_DENSE};
    struct error error;
    const struct table_config *config = fleet_find_table(fleet, table, &error);
    if (!config)
        return api_status(false, &error);
    *info = (lb_table_info){.id = table,
                            .kind = kinds[config->kind],
                            .pull_width = table_pull_width(config),
                            .push_width = table_push_width(config)};
    if (config->kind != TABLE_DENSE)
        return LB_OK;
    bool is_known = find_dense_size(fleet, config, &info->pull_width, &error);
    info->push_width = info->pull_width;
    return api_status(is_known, &error);
}

lb_status lb_table_statistics(lb_fleet *fleet, int table, lb_statistics *statistics)
{
    struct error error;
    struct table_stats totals = {0};
    const struct table_config *config = fleet_find_table(fleet, table, &error);
    *statistics = (lb_statistics){0};
    if (!config || !fleet_await_tickets(fleet, &error) ||
        !client_pool_statistics(&fleet->pool, config, &totals, &error))
        return api_status(false, &error);
    *statistics = (lb_statistics){.rows = totals.rows,
                                  .embedx_rows = totals.embedx_rows,
                                  .bytes = totals.bytes,
                                  .evicted = totals.evicted};
    return LB_OK;
}
