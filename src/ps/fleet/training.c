#include "ps/fleet/training.h"

#include "base/log.h"
#include "base/thread.h"
#include "ps/fleet/geo.h"
#include "ps/table/tally.h"

#include <errno.h>
#include <stdlib.h>

#define MAX_HELD_BYTES ((size_t)4 << 30)

struct training {
    struct training_setup setup;
    enum training_mode mode;
    size_t tables;

    pthread_mutex_t lock; /* of all below; it is held while a step is sent */
    pthread_cond_t has_stepped;
    int threads, arrived;
    uint64_t steps;
    struct error outcome;  /* of the last step */
    struct tally *tallies; /* by table, as `copies` are */
    struct geo_table *copies;
};

struct training *training_new(struct training_setup setup)
{
    const struct ps_config *config = &setup.settings->config;
    struct training *training = xcalloc(1, sizeof *training);
    *training =
        (struct training){setup, setup.settings->mode, (size_t)config->table_count, .threads = 1};
    if (training->mode == MODE_SYNC && !setup.presence)
        training->mode = MODE_HALF_ASYNC;
    pthread_mutexattr_t checked;
    pthread_mutexattr_init(&checked);
    pthread_mutexattr_settype(&checked, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&training->lock, &checked);
    pthread_mutexattr_destroy(&checked);
    condition_init(&training->has_stepped);
    training->tallies = xcalloc(training->tables, sizeof *training->tallies);
    training->copies = xcalloc(training->tables, sizeof *training->copies);
    for (size_t i = 0; training->mode == MODE_GEO && i < training->tables; i++)
        geo_init(&training->copies[i], &config->tables[i], setup.pool, setup.workers);
    return training;
}

void training_free(struct training *training)
{
    if (!training)
        return;
    for (size_t i = 0; i < training->tables; i++) {
        tally_free(&training->tallies[i]);
        geo_forget(&training->copies[i]);
    }
    pthread_cond_destroy(&training->has_stepped);
    pthread_mutex_destroy(&training->lock);
    free(training->tallies);
    free(training->copies);
    free(training);
}

/* A thread has it already if an interpreter runs a signal handler while it waits. Any other that
 * has it is in a wait with a deadline. */
static bool lock(struct training *training, struct error *error)
{
    int result;
    do {
        struct timespec deadline = clock_after(CLOCK_REALTIME, WAIT_SLICE);
        result = pthread_mutex_timedlock(&training->lock, &deadline);
    } while (result == ETIMEDOUT && waiting_goes_on(error));
    return result == 0 ||
           (result != ETIMEDOUT &&
            fail_invalid(error,
                         "this cannot be done in a signal handler that has interrupted a step"));
}

static bool unlock(struct training *training, bool result)
{
    pthread_mutex_unlock(&training->lock);
    return result;
}

static bool hold(struct tally *tally, const struct request *request, struct error *error)
{
    size_t floats = request_floats(request);
    bool is_dense = request->table->kind == TABLE_DENSE;
    if (is_dense && tally->is_used && tally->values.length != floats * sizeof(float))
        return fail_invalid(error, "this step's pushes to dense table %d differ in size",
                            request->table->id);
    if (!is_dense && tally->values.length > MAX_HELD_BYTES)
        return fail_invalid(error,
                            "4 GiB of pushes to table %d are being held; end each step with step()",
                            request->table->id);
    if (is_dense)
        tally_add_elements(tally, floats, (struct span){0, floats}, request->sent);
    else if (request->count)
        tally_add_rows(tally, request->keys, request->count, request->sent,
                       floats / request->count);
    return true;
}

bool training_perform(struct training *training, const struct request *request, struct error *error)
{
    bool pushes =
        request->operation == OPERATION_PUSH || request->operation == OPERATION_DENSE_PUSH;
    size_t place = (size_t)(request->table - training->setup.settings->config.tables);
    if (training->mode == MODE_ASYNC || (training->mode != MODE_GEO && !pushes))
        return pool_perform(training->setup.pool, *request, error);
    if (!request_check(request, error) || !lock(training, error))
        return false;
    if (training->mode != MODE_GEO)
        return unlock(training, hold(&training->tallies[place], request, error));
    if (request->operation != OPERATION_DENSE_SET)
        return unlock(training, geo_perform(&training->copies[place], request, error));
    geo_forget(&training->copies[place]);
    return unlock(training, pool_perform(training->setup.pool, *request, error));
}

static bool send_tally(const struct training *training, size_t place, struct error *error)
{
    const struct tally *tally = &training->tallies[place];
    if (!tally->is_used)
        return true;
    struct request request = {&training->setup.settings->config.tables[place],
                              OPERATION_DENSE_PUSH};
    request.sent = tally_values(tally, &request.count);
    if (request.table->kind != TABLE_DENSE) {
        request.operation = OPERATION_PUSH;
        request.keys = tally_keys(tally, &request.count);
    }
    if (training->mode == MODE_SYNC) {
        request.holder = (uint32_t)training->setup.worker + 1;
        request.summands = training->setup.workers;
        presence_last_step(training->setup.presence, &request.job, &request.step);
    }
    return pool_perform(training->setup.pool, request, error);
}

static bool is_cut_off(const struct error *error)
{
    return error->kind == ERROR_TIMED_OUT || error->kind == ERROR_INTERRUPTED;
}

/* A table that is refused does not keep the others' pushes back. The first refusal is the error. */
static bool send_all(struct training *training, bool fetches, struct error *error)
{
    error->kind = 0;
    for (size_t i = 0; i < training->tables; i++) {
        struct error refusal;
        if (!is_cut_off(error) &&
            !(training->mode == MODE_GEO ? geo_trade(&training->copies[i], fetches, &refusal)
                                         : send_tally(training, i, &refusal)) &&
            (!error->kind || is_cut_off(&refusal)))
            *error = refusal;
        tally_empty(&training->tallies[i]);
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
    struct passage step;
    struct arrival arrival = {BARRIER_STEP, setup->settings->wait_timeout};
    bool is_taken = training->mode != MODE_SYNC || is_cut_off(&refusal) ||
                    (presence_pass(setup->presence, arrival, &step, error) &&
                     pool_apply(setup->pool, &step, error));
    return is_taken && (is_sent || fail(error, refusal.kind, "%s", refusal.message));
}

static void end_step_if_all_are_here(struct training *training)
{
    if (training->arrived == 0 || training->arrived < training->threads)
        return;
    if (end_step(training, &training->outcome))
        training->outcome.kind = 0;
    training->arrived = 0;
    training->steps++;
    pthread_cond_broadcast(&training->has_stepped);
}

static bool await_other_threads(struct training *training, struct wait *wait, struct error *error)
{
    if (wait_is_over(wait))
        return fail(error, ERROR_TIMED_OUT,
                    "gave up waiting for this worker's other threads to end the step");
    if (wait_is_news(wait))
        log_info("waiting for this worker's other threads to end the step");
    uint64_t steps = training->steps;
    condition_wait(&training->has_stepped, &training->lock, WAIT_SLICE);
    return training->steps != steps || waiting_goes_on(error);
}

static bool step_with_other_threads(struct training *training, struct error *error)
{
    struct wait wait = wait_begin(training->setup.settings->wait_timeout);
    uint64_t steps = training->steps;
    training->arrived++;
    end_step_if_all_are_here(training);
    while (training->steps == steps) {
        if (!await_other_threads(training, &wait, error)) {
            training->arrived--;
            return false;
        }
    }
    *error = training->outcome;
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
    return unlock(training, !is_due || send_all(training, true, error));
}

bool training_set_threads(struct training *training, int threads, struct error *error)
{
    if (!lock(training, error))
        return false;
    training->threads = threads ? threads : training->threads - (training->threads > 1);
    end_step_if_all_are_here(training);
    return unlock(training, true);
}

static bool holds_pushes(const struct training *training)
{
    for (size_t i = 0; i < training->tables; i++)
        if (training->tallies[i].is_used)
            return true;
    return false;
}

bool training_flush(struct training *training, enum flush flush, struct error *error)
{
    if (training->mode == MODE_ASYNC || (training->mode == MODE_SYNC && flush != FLUSH_ALL))
        return true;
    /* A signal handler may save in the middle of a step, which is being sent in any case. */
    if (!lock(training, error))
        return error->kind != ERROR_INTERRUPTED;
    for (size_t i = 0; flush == FLUSH_FORGET && i < training->tables; i++)
        geo_forget(&training->copies[i]);
    if (training->mode == MODE_GEO)
        return unlock(training, send_all(training, false, error));
    return unlock(training, !holds_pushes(training) || end_step(training, error));
}
