/* Pulls and pushes, blocking and with tickets. */
#include "ps/fleet/state.h"
#include "ps/table/shard.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    /* A worker that is this far ahead of the servers waits for them. */
    MAX_OPEN_TICKETS = 64
};

struct lb_ticket {
    lb_fleet *fleet;
    struct request request;
    uint64_t number;
    struct error outcome;
    atomic_bool is_done; /* and so needs its fleet no longer */
};

const struct table_config *fleet_find_table(const lb_fleet *fleet, int id, struct error *error)
{
    if (!fleet_is_working(fleet, error))
        return NULL;
    const struct table_config *table = config_find_table(&fleet->settings.config, id);
    if (!table)
        error_set(error, ERROR_INVALID, "opt_info describes no table %d", id);
    return table;
}

/* The call that is waited for tells of a long wait, and has the deadline. */
static bool await_ticket(lb_fleet *fleet, uint64_t number, struct error *error)
{
    if (fleet->process != getpid())
        return fail_invalid(error, "a forked child cannot wait for a ticket");
    while (!work_queue_wait(fleet->tickets, number, WAIT_SLICE))
        if (!waiting_goes_on(error))
            return false;
    return true;
}

/* Waits for the tickets so far. */
static bool fleet_catch_up(lb_fleet *fleet, struct error *error)
{
    return await_ticket(fleet, work_queue_last_number(fleet->tickets), error);
}

bool fleet_flush(lb_fleet *fleet, enum flush flush, struct error *error)
{
    return fleet_catch_up(fleet, error) && training_flush(fleet->training, flush, error);
}

static bool find_dense_size(lb_fleet *fleet, const struct table_config *table, size_t *size,
                            struct error *error)
{
    _Atomic size_t *known = &fleet->dense_sizes[table - fleet->settings.config.tables];
    struct statistics totals = {.dense_size = table->dim ? table->dim : *known};
    if (!totals.dense_size && !pool_statistics(&fleet->pool, table, &totals, error))
        return false;
    *known = *size = totals.dense_size;
    return true;
}

/* A push that is held would otherwise be found wrong only at the end of its step. */
static bool complete(lb_fleet *fleet, int table, struct request *request, struct error *error)
{
    size_t size = 0;
    if (!(request->table = fleet_find_table(fleet, table, error)))
        return false;
    bool is_dense = request->table->kind == TABLE_DENSE;
    if (request->count && ((!request->sent && !request->received) || (!is_dense && !request->keys)))
        return fail_invalid(error, "an array for table %d is NULL", table);
    if (request->operation != OPERATION_DENSE_PUSH || !is_dense)
        return true;
    return find_dense_size(fleet, request->table, &size, error) &&
           (size == request->count ||
            fail_invalid(error, "dense table %d has %zu elements, not %zu", table, size,
                         request->count));
}

static lb_status call(lb_fleet *fleet, int table, struct request request)
{
    struct error error;
    return api_status(complete(fleet, table, &request, &error) && fleet_catch_up(fleet, &error) &&
                          training_perform(fleet->training, &request, &error),
                      &error);
}

static void redeem(void *context)
{
    lb_ticket *ticket = context;
    waiting_obey(&ticket->fleet->is_over);
    if (training_perform(ticket->fleet->training, &ticket->request, &ticket->outcome))
        ticket->outcome.kind = 0;
    else if (ticket->outcome.kind == ERROR_INTERRUPTED)
        error_set(&ticket->outcome, ERROR_FAILED, "the fleet was stopped first");
    ticket->is_done = true;
}

static lb_status order(lb_fleet *fleet, int table, struct request request, lb_ticket **ticket)
{
    struct error error;
    *ticket = NULL;
    if (!complete(fleet, table, &request, &error))
        return api_status(false, &error);
    uint64_t last = work_queue_last_number(fleet->tickets);
    if (last >= MAX_OPEN_TICKETS && !await_ticket(fleet, last - MAX_OPEN_TICKETS + 1, &error))
        return api_status(false, &error);
    *ticket = xcalloc(1, sizeof **ticket);
    (*ticket)->fleet = fleet;
    (*ticket)->request = request;
    (*ticket)->number = work_queue_add(fleet->tickets, redeem, *ticket);
    return LB_OK;
}

int lb_ticket_is_done(const lb_ticket *ticket)
{
    return ticket->is_done;
}

lb_status lb_ticket_await(const lb_ticket *ticket)
{
    struct error error;
    if (!ticket->is_done && !await_ticket(ticket->fleet, ticket->number, &error))
        return api_status(false, &error);
    return api_status(!ticket->outcome.kind, &ticket->outcome);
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
    return api_status(fleet_is_working(fleet, &error) && fleet_catch_up(fleet, &error), &error);
}

static struct request receiving(enum operation operation, const uint64_t *keys, size_t count,
                                float *values)
{
    struct request request = {NULL, operation, keys, count};
    request.received = values;
    return request;
}

static struct request sending(enum operation operation, const uint64_t *keys, size_t count,
                              const float *values)
{
    return (struct request){NULL, operation, keys, count, values};
}

lb_status lb_pull(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows)
{
    return call(fleet, table, receiving(OPERATION_PULL, keys, count, rows));
}

lb_status lb_peek(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows)
{
    return call(fleet, table, receiving(OPERATION_PEEK, keys, count, rows));
}

lb_status lb_push(lb_fleet *fleet, int table, const uint64_t *keys, size_t count,
                  const float *gradients)
{
    return call(fleet, table, sending(OPERATION_PUSH, keys, count, gradients));
}

lb_status lb_dense_pull(lb_fleet *fleet, int table, float *weights, size_t size)
{
    return call(fleet, table, receiving(OPERATION_DENSE_PULL, NULL, size, weights));
}

lb_status lb_dense_push(lb_fleet *fleet, int table, const float *gradient, size_t size)
{
    return call(fleet, table, sending(OPERATION_DENSE_PUSH, NULL, size, gradient));
}

lb_status lb_dense_set(lb_fleet *fleet, int table, const float *weights, size_t size)
{
    return call(fleet, table, sending(OPERATION_DENSE_SET, NULL, size, weights));
}

lb_status lb_pull_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows,
                        lb_ticket **ticket)
{
    return order(fleet, table, receiving(OPERATION_PULL, keys, count, rows), ticket);
}

lb_status lb_peek_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count, float *rows,
                        lb_ticket **ticket)
{
    return order(fleet, table, receiving(OPERATION_PEEK, keys, count, rows), ticket);
}

lb_status lb_push_async(lb_fleet *fleet, int table, const uint64_t *keys, size_t count,
                        const float *gradients, lb_ticket **ticket)
{
    return order(fleet, table, sending(OPERATION_PUSH, keys, count, gradients), ticket);
}

lb_status lb_dense_pull_async(lb_fleet *fleet, int table, float *weights, size_t size,
                              lb_ticket **ticket)
{
    return order(fleet, table, receiving(OPERATION_DENSE_PULL, NULL, size, weights), ticket);
}

lb_status lb_dense_push_async(lb_fleet *fleet, int table, const float *gradient, size_t size,
                              lb_ticket **ticket)
{
    return order(fleet, table, sending(OPERATION_DENSE_PUSH, NULL, size, gradient), ticket);
}

lb_status lb_step(lb_fleet *fleet)
{
    struct error error;
    /* An async step must not end the overlap that tickets are for. */
    return api_status(fleet_is_working(fleet, &error) &&
                          (fleet->settings.mode == MODE_ASYNC || fleet_catch_up(fleet, &error)) &&
                          training_step(fleet->training, &error),
                      &error);
}

lb_status lb_set_step_threads(lb_fleet *fleet, int threads)
{
    struct error error;
    return api_status(fleet_is_working(fleet, &error) &&
                          (threads > 0 || fail_invalid(&error, "a step needs a thread")) &&
                          training_set_threads(fleet->training, threads, &error),
                      &error);
}

lb_status lb_finish_steps(lb_fleet *fleet)
{
    struct error error;
    return api_status(fleet_is_working(fleet, &error) &&
                          training_set_threads(fleet->training, 0, &error),
                      &error);
}

int lb_table_count(const lb_fleet *fleet)
{
    return fleet->stage == STAGE_NEW ? 0 : fleet->settings.config.table_count;
}

int lb_table_id(const lb_fleet *fleet, int place)
{
    return place >= 0 && place < lb_table_count(fleet) ? fleet->settings.config.tables[place].id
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
    *info = (lb_table_info){table, kinds[config->kind], table_pull_width(config),
                            table_push_width(config)};
    if (config->kind != TABLE_DENSE)
        return LB_OK;
    bool is_known = find_dense_size(fleet, config, &info->pull_width, &error);
    info->push_width = info->pull_width;
    return api_status(is_known, &error);
}

lb_status lb_table_statistics(lb_fleet *fleet, int table, lb_statistics *statistics)
{
    struct error error;
    struct statistics totals = {0};
    const struct table_config *config = fleet_find_table(fleet, table, &error);
    bool ok = config && fleet_catch_up(fleet, &error) &&
              pool_statistics(&fleet->pool, config, &totals, &error);
    *statistics = (lb_statistics){totals.rows, totals.embedx_rows, totals.bytes, totals.evicted};
    return api_status(ok, &error);
}
