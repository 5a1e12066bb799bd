#include "ps/fleet/training.h"

#include "base/log.h"
#include "base/thread.h"
#include "ps/fleet/geo.h"
#include "ps/table/accumulator.h"

#include <errno.h>
#include <stdlib.h>

#define MAX_BUFFERED_BYTES ((size_t)4 << 30)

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

static bool await_other_threads(struct training *training, struct long_wait *wait,
                                struct error *error)
{
    if (wait_timed_out(wait))
        return fail(error, ERROR_TIMED_OUT,
                    "gave up waiting for this worker's other threads to end the step");
    if (wait_should_log(wait))
        log_info("waiting for this worker's other threads to end the step");
    uint64_t steps = training->steps;
    condition_wait(&training->has_stepped, &training->lock, WAIT_SLICE_MS);
    if (training->steps != steps)
        return true;
    return wait_may_continue(error);
}

static bool step_with_other_threads(struct training *training, struct error *error)
{
    struct long_wait wait = wait_begin(training->setup.settings->wait_timeout);
    uint64_t steps = training->steps;
    training->arrived++;
    end_step_if_all_arrived(training);
    while (training->steps == steps) {
        if (!await_other_threads(training, &wait, error)) {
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
