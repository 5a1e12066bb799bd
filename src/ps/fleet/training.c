#include "ps/fleet/training.h"

#include "base/thread.h"
#include "ps/table/accumulator.h"
#include "ps/table/dense_table.h"
#include "ps/table/sparse_table.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define MAX_BUFFERED_BYTES ((size_t)4 << 30)

/* ---- Geo-SGD ----
 *
 * A worker trains a local copy of a table, and every few steps syncs with the servers. It
 * sends its delta divided by the number of workers, and adds what the servers' values have moved
 * by. `old` is the servers' values at the last sync.
 *
 * A sync refreshes only the rows that were used since the last one. Any other row is refreshed when
 * it is next used, so the servers need not record who has seen what. */

struct geo_table {
    const struct table_config *table;
    struct client_pool *pool;
    float workers;
    uint32_t round; /* counts the syncs, from 1 */

    struct sparse_table local;
    /* Numbered as `local` is. A row's `written` is the round of its last refresh. */
    struct hash_table old;
    struct buffer used; /* the keys of this round */

    struct dense_table dense;
    float *old_elements;
    uint32_t dense_round;
    bool is_dense_pushed;
};

/* In the `use_count` of a row of `old`. */
enum {
    USED = 1,
    PUSHED = 2,
};

static void geo_init(struct geo_table *geo, const struct table_config *table,
                     struct client_pool *pool, int workers)
{
    *geo = (struct geo_table){.table = table, .pool = pool, .workers = (float)workers, .round = 1};
    if (table->kind == TABLE_DENSE)
        return;
    sparse_table_init(&geo->local, table, (struct table_limit){0});
    hash_table_init(&geo->old, table->dim);
}

/* The table can still be used afterwards. */
static void geo_drop_copy(struct geo_table *geo)
{
    sparse_table_clear(&geo->local);
    hash_table_free(&geo->old);
    buffer_free(&geo->used);
    dense_table_free(&geo->dense);
    free(geo->old_elements);
    geo->old_elements = NULL;
    geo->is_dense_pushed = false;
}

static void merge_remote(float *local, float *old, const float *remote, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        local[i] += remote[i] - old[i];
        old[i] = remote[i];
    }
}

static const uint64_t *keys_in(const struct buffer *buffer, size_t *count)
{
    *count = buffer->length / sizeof(uint64_t);
    return (const uint64_t *)buffer->data;
}

static struct sparse_row *old_row(const struct geo_table *geo, uint64_t key)
{
    return hash_table_row(&geo->old, hash_table_find(&geo->old, key));
}

static void refresh_row(struct geo_table *geo, uint64_t key, const float *remote)
{
    size_t dim = geo->table->dim;
    uint32_t number = hash_table_find(&geo->old, key);
    if (number == NO_ROW) {
        number = hash_table_add(&geo->old, key);
        float *local =
            hash_table_row(&geo->local.rows, hash_table_add(&geo->local.rows, key))->values;
        memcpy(local, remote, dim * sizeof *remote);
        memcpy(hash_table_row(&geo->old, number)->values, remote, dim * sizeof *remote);
        sparse_rule_initial_state(&geo->table->rule, local, dim);
    }
    struct sparse_row *old = hash_table_row(&geo->old, number);
    merge_remote(hash_table_row(&geo->local.rows, number)->values, old->values, remote, dim);
    old->written = geo->round & MAX_EPOCH;
}

static bool fetch_rows(struct geo_table *geo, const struct buffer *wanted, struct error *error)
{
    size_t count;
    const uint64_t *keys = keys_in(wanted, &count);
    if (count == 0)
        return true;
    if (!hash_table_reserve(&geo->old, count) || !hash_table_reserve(&geo->local.rows, count))
        return fail(error, ERROR_FAILED, "this worker has no memory for its copy of table %d",
                    geo->table->id);
    float *remote = xcalloc(count * geo->table->dim, sizeof *remote);
    struct table_request pull = {.table = geo->table,
                                 .operation = OPERATION_PULL,
                                 .keys = keys,
                                 .count = count,
                                 .received = remote};
    bool ok = client_pool_perform(geo->pool, pull, error);
    for (size_t i = 0; ok && i < count; i++)
        refresh_row(geo, keys[i], remote + i * geo->table->dim);
    free(remote);
    return ok;
}

static bool is_fresh(const struct geo_table *geo, uint32_t number)
{
    return number != NO_ROW &&
           hash_table_row(&geo->old, number)->written == (geo->round & MAX_EPOCH);
}

static bool use_rows(struct geo_table *geo, const struct table_request *request,
                     struct error *error)
{
    struct buffer stale = {0};
    for (size_t i = 0; i < request->count; i++)
        if (!is_fresh(geo, hash_table_find(&geo->old, request->keys[i])))
            buffer_append(&stale, &request->keys[i], sizeof *request->keys);
    bool ok = fetch_rows(geo, &stale, error);
    buffer_free(&stale);
    for (size_t i = 0; ok && i < request->count; i++) {
        struct sparse_row *old = old_row(geo, request->keys[i]);
        if (!old->use_count)
            buffer_append(&geo->used, &request->keys[i], sizeof *request->keys);
        old->use_count |= request->sent ? USED | PUSHED : USED;
    }
    return ok;
}

static bool push_rows(struct geo_table *geo, const struct table_request *request,
                      struct error *error)
{
    struct key_batch batch = {0};
    struct accumulator merged = {0};
    size_t count = request->count;
    accumulator_add_rows(&merged, request->keys, count, request->sent, geo->table->dim);
    bool ok = accumulator_merge(&merged, &batch, geo->table, error);
    const float *sums = accumulator_values(&merged, &count);
    const uint64_t *keys = accumulator_keys(&merged, &count);
    if (ok)
        sparse_table_push(&geo->local, keys, count, sums);
    accumulator_free(&merged);
    key_batch_free(&batch);
    return ok;
}

/* What a pull would give, with nothing changed. */
static bool peek_rows(const struct geo_table *geo, const struct table_request *request,
                      struct error *error)
{
    size_t dim = geo->table->dim;
    if (!client_pool_perform(geo->pool, *request, error))
        return false;
    for (size_t i = 0; i < request->count; i++) {
        uint32_t number = hash_table_find(&geo->old, request->keys[i]);
        float *row = request->received + i * dim;
        for (size_t j = 0; number != NO_ROW && j < dim; j++)
            row[j] =
                hash_table_row(&geo->local.rows, number)->values[j] +
                (is_fresh(geo, number) ? 0 : row[j] - hash_table_row(&geo->old, number)->values[j]);
    }
    return true;
}

static bool fetch_elements(struct geo_table *geo, size_t size, struct error *error)
{
    float *remote = xcalloc(size, sizeof *remote);
    struct table_request pull = {
        .table = geo->table, .operation = OPERATION_DENSE_PULL, .count = size, .received = remote};
    bool ok = client_pool_perform(geo->pool, pull, error);
    if (ok && !geo->dense.size)
        ok = dense_table_init(&geo->dense, geo->table, size, (struct partition){0, 1}, error);
    if (ok) {
        geo->old_elements = geo->old_elements ? geo->old_elements : xcalloc(size, sizeof *remote);
        merge_remote(dense_weights(&geo->dense), geo->old_elements, remote, size);
        geo->dense_round = geo->round;
    }
    free(remote);
    return ok;
}

/* For a pull, a peek or a push that has been checked. */
static bool geo_perform(struct geo_table *geo, const struct table_request *request,
                        struct error *error)
{
    if (request->operation == OPERATION_PEEK)
        return peek_rows(geo, request, error);
    if (geo->table->kind != TABLE_DENSE) {
        if (!use_rows(geo, request, error))
            return false;
        if (request->sent)
            return push_rows(geo, request, error);
        sparse_table_peek(&geo->local, request->keys, request->count, request->received);
        return true;
    }
    /* The servers refuse a wrong size. */
    if ((geo->dense.size != request->count || geo->dense_round != geo->round) &&
        !fetch_elements(geo, request->count, error))
        return false;
    geo->is_dense_pushed |= request->sent != NULL;
    if (request->sent)
        dense_update(&geo->dense, request->sent);
    else
        memcpy(request->received, dense_weights(&geo->dense), request->count * sizeof(float));
    return true;
}

static void append_deltas(const struct geo_table *geo, const float *local, const float *old,
                          size_t count, struct buffer *deltas)
{
    float *delta = (float *)buffer_extend(deltas, count * sizeof *delta);
    for (size_t i = 0; i < count; i++)
        delta[i] = (local[i] - old[i]) / geo->workers;
}

static void mark_sent(struct geo_table *geo, const struct table_request *request)
{
    size_t width = request->keys ? geo->table->dim : 1;
    for (size_t i = 0; request->sent && i < request->count; i++) {
        float *old = request->keys ? old_row(geo, request->keys[i])->values : &geo->old_elements[i];
        for (size_t j = 0; j < width; j++)
            old[j] += request->sent[i * width + j];
    }
    size_t count;
    const uint64_t *used = keys_in(&geo->used, &count);
    for (size_t i = 0; i < count; i++)
        old_row(geo, used[i])->use_count = 0;
    geo->is_dense_pushed = false;
}

/* Returns whether they have left this worker. Deltas that a full table refuses stay for the next
 * sync. */
static bool send_deltas(struct geo_table *geo, struct error *error)
{
    struct buffer keys = {0};
    struct buffer deltas = {0};
    size_t count;
    const uint64_t *used = keys_in(&geo->used, &count);
    for (size_t i = 0; i < count; i++) {
        uint32_t number = hash_table_find(&geo->old, used[i]);
        const struct sparse_row *old = hash_table_row(&geo->old, number);
        if (old->use_count & PUSHED) {
            buffer_append(&keys, &used[i], sizeof *used);
            append_deltas(geo, hash_table_row(&geo->local.rows, number)->values, old->values,
                          geo->table->dim, &deltas);
        }
    }
    struct table_request request = {
        .table = geo->table, .operation = OPERATION_ADD, .keys = keys_in(&keys, &count)};
    request.count = count;
    if (geo->is_dense_pushed) {
        request = (struct table_request){
            .table = geo->table, .operation = OPERATION_DENSE_ADD, .count = geo->dense.size};
        append_deltas(geo, dense_weights(&geo->dense), geo->old_elements, geo->dense.size, &deltas);
    }
    request.sent = (const float *)deltas.data;
    error->kind = 0;
    if (request.sent)
        client_pool_perform(geo->pool, request, error);
    bool has_left = error->kind != ERROR_TABLE_FULL;
    if (has_left)
        mark_sent(geo, &request);
    buffer_free(&keys);
    buffer_free(&deltas);
    return has_left;
}

/* Sends this worker's deltas, and begins a round. With `fetches` it refreshes the rows that it has
 * used, all at once. */
static bool geo_sync(struct geo_table *geo, bool fetches, struct error *error)
{
    geo->round++;
    if (!send_deltas(geo, error))
        return false;
    bool ok = !error->kind;
    if (ok && fetches)
        ok = fetch_rows(geo, &geo->used, error);
    geo->used.length = 0;
    return ok;
}

/* ---- All modes ---- */

struct training {
    struct training_setup setup;
    enum training_mode mode;
    size_t tables;

    pthread_mutex_t lock; /* of all below; it is held while a step is sent */
    pthread_cond_t has_stepped;
    int threads, arrived;
    uint64_t steps;
    struct error last_result;         /* of the last step */
    struct accumulator *accumulators; /* by table, as `geo_tables` are */
    struct geo_table *geo_tables;
};

struct training *training_new(struct training_setup setup)
{
    const struct ps_config *config = &setup.settings->config;
    struct training *training = xcalloc(1, sizeof *training);
    *training = (struct training){.setup = setup,
                                  .mode = setup.settings->mode,
                                  .tables = (size_t)config->table_count,
                                  .threads = 1};
    if (training->mode == MODE_SYNC && !setup.barrier_client)
        training->mode = MODE_HALF_ASYNC;
    pthread_mutexattr_t checked;
    pthread_mutexattr_init(&checked);
    pthread_mutexattr_settype(&checked, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&training->lock, &checked);
    pthread_mutexattr_destroy(&checked);
    condition_init(&training->has_stepped);
    training->accumulators = xcalloc(training->tables, sizeof *training->accumulators);
    training->geo_tables = xcalloc(training->tables, sizeof *training->geo_tables);
    for (size_t i = 0; training->mode == MODE_GEO && i < training->tables; i++)
        geo_init(&training->geo_tables[i], &config->tables[i], setup.pool, setup.workers);
    return training;
}

void training_free(struct training *training)
{
    if (!training)
        return;
    for (size_t i = 0; i < training->tables; i++) {
        accumulator_free(&training->accumulators[i]);
        geo_drop_copy(&training->geo_tables[i]);
    }
    pthread_cond_destroy(&training->has_stepped);
    pthread_mutex_destroy(&training->lock);
    free(training->accumulators);
    free(training->geo_tables);
    free(training);
}

/* The thread holds the lock already if an interpreter runs a signal handler during one of its
 * waits. Any other holder is in a wait with a timeout. */
static bool lock(struct training *training, struct error *error)
{
    int result;
    do {
        struct timespec deadline = clock_after(CLOCK_REALTIME, WAIT_SLICE_MS);
        result = pthread_mutex_timedlock(&training->lock, &deadline);
    } while (result == ETIMEDOUT && wait_may_continue(error));
    if (result == ETIMEDOUT)
        return false;
    if (result != 0)
        return fail_invalid(error,
                            "this cannot be done in a signal handler that has interrupted a step");
    return true;
}

static bool unlock(struct training *training, bool result)
{
    pthread_mutex_unlock(&training->lock);
    return result;
}

static bool accumulate(struct accumulator *accumulator, const struct table_request *request,
                       struct error *error)
{
    size_t floats = table_request_floats(request);
    bool is_dense = request->table->kind == TABLE_DENSE;
    if (is_dense && accumulator->is_used && accumulator->values.length != floats * sizeof(float))
        return fail_invalid(error, "this step's pushes to dense table %d differ in size",
                            request->table->id);
    if (!is_dense && accumulator->values.length > MAX_BUFFERED_BYTES)
        return fail_invalid(error,
                            "4 GiB of pushes to table %d are being held; end each step with step()",
                            request->table->id);
    if (is_dense)
        accumulator_add_elements(accumulator, floats, (struct index_span){0, floats},
                                 request->sent);
    else if (request->count)
        accumulator_add_rows(accumulator, request->keys, request->count, request->sent,
                             floats / request->count);
    return true;
}

bool training_perform(struct training *training, const struct table_request *request,
                      struct error *error)
{
    bool pushes =
        request->operation == OPERATION_PUSH || request->operation == OPERATION_DENSE_PUSH;
    size_t index = (size_t)(request->table - training->setup.settings->config.tables);
    if (training->mode == MODE_ASYNC || (training->mode != MODE_GEO && !pushes))
        return client_pool_perform(training->setup.pool, *request, error);
    if (!table_request_check(request, error) || !lock(training, error))
        return false;
    if (training->mode != MODE_GEO)
        return unlock(training, accumulate(&training->accumulators[index], request, error));
    if (request->operation != OPERATION_DENSE_SET)
        return unlock(training, geo_perform(&training->geo_tables[index], request, error));
    geo_drop_copy(&training->geo_tables[index]);
    return unlock(training, client_pool_perform(training->setup.pool, *request, error));
}

static bool send_accumulated(const struct training *training, size_t index, struct error *error)
{
    const struct accumulator *accumulator = &training->accumulators[index];
    if (!accumulator->is_used)
        return true;
    struct table_request request = {.table = &training->setup.settings->config.tables[index],
                                    .operation = OPERATION_DENSE_PUSH};
    request.sent = accumulator_values(accumulator, &request.count);
    if (request.table->kind != TABLE_DENSE) {
        request.operation = OPERATION_PUSH;
        request.keys = accumulator_keys(accumulator, &request.count);
    }
    if (training->mode == MODE_SYNC) {
        request.sync_worker = (uint32_t)training->setup.worker + 1;
        request.summands = training->setup.workers;
        barrier_client_last_step(training->setup.barrier_client, &request.job, &request.step);
    }
    return client_pool_perform(training->setup.pool, request, error);
}

static bool stops_sending(const struct error *error)
{
    return error->kind == ERROR_UNAVAILABLE || error->kind == ERROR_INTERRUPTED;
}

/* A table that is refused does not hold back the others' pushes, but an unavailable server does.
 * The first refusal is the error. */
static bool send_all(struct training *training, bool fetches, struct error *error)
{
    error->kind = 0;
    for (size_t i = 0; i < training->tables; i++) {
        struct error refusal;
        bool ok = true;
        if (!stops_sending(error))
            ok = training->mode == MODE_GEO ? geo_sync(&training->geo_tables[i], fetches, &refusal)
                                            : send_accumulated(training, i, &refusal);
        if (!ok && (!error->kind || stops_sending(&refusal)))
            *error = refusal;
        accumulator_reset(&training->accumulators[i]);
    }
    return !error->kind;
}

/* Even a worker whose pushes were refused takes the step, so that none of them is left for the
 * next. */
static bool end_step(struct training *training, struct error *error)
{
    const struct training_setup *setup = &training->setup;
    struct error refusal;
    bool is_sent = send_all(training, true, &refusal);
    struct barrier_reply step;
    struct barrier_args args = {.at = BARRIER_STEP, .timeout = setup->settings->wait_timeout};
    if (training->mode == MODE_SYNC && !stops_sending(&refusal) &&
        (!barrier_client_wait(setup->barrier_client, args, &step, error) ||
         !client_pool_apply(setup->pool, &step, error)))
        return false;
    if (!is_sent)
        *error = refusal;
    return is_sent;
}

static void end_step_if_all_arrived(struct training *training)
{
    if (training->arrived == 0 || training->arrived < training->threads)
        return;
    if (end_step(training, &training->last_result))
        training->last_result.kind = 0;
    training->arrived = 0;
    training->steps++;
    pthread_cond_broadcast(&training->has_stepped);
}

static bool step_with_other_threads(struct training *training, struct error *error)
{
    struct long_wait wait = wait_begin(training->setup.settings->wait_timeout);
    uint64_t steps = training->steps;
    training->arrived++;
    end_step_if_all_arrived(training);
    while (training->steps == steps) {
        condition_wait(&training->has_stepped, &training->lock, WAIT_SLICE_MS);
        if (training->steps == steps &&
            !wait_check(&wait, "this worker's other threads to end the step", error)) {
            training->arrived--;
            return false;
        }
    }
    *error = training->last_result;
    return !error->kind;
}

bool training_step(struct training *training, struct error *error)
{
    if (training->mode == MODE_ASYNC)
        return true;
    if (!lock(training, error))
        return false;
    if (training->mode != MODE_GEO)
        return unlock(training, step_with_other_threads(training, error));
    bool is_due = ++training->steps % (uint64_t)training->setup.settings->geo_steps == 0;
    return unlock(training, is_due ? send_all(training, true, error) : true);
}

bool training_set_threads(struct training *training, int threads, struct error *error)
{
    if (!lock(training, error))
        return false;
    training->threads = threads ? threads : training->threads - (training->threads > 1);
    end_step_if_all_arrived(training);
    return unlock(training, true);
}

static bool has_buffered_pushes(const struct training *training)
{
    for (size_t i = 0; i < training->tables; i++)
        if (training->accumulators[i].is_used)
            return true;
    return false;
}

bool training_flush(struct training *training, enum training_flush_kind flush, struct error *error)
{
    if (training->mode == MODE_ASYNC || (training->mode == MODE_SYNC && flush != FLUSH_ALL))
        return true;
    /* A signal handler may save in the middle of a step, which is being sent in any case. */
    if (!lock(training, error))
        return error->kind != ERROR_INTERRUPTED;
    for (size_t i = 0; flush == FLUSH_DROP_COPIES && i < training->tables; i++)
        geo_drop_copy(&training->geo_tables[i]);
    if (training->mode == MODE_GEO)
        return unlock(training, send_all(training, false, error));
    return unlock(training, has_buffered_pushes(training) ? end_step(training, error) : true);
}
