/* Batches of reads on detached threads, of which one may block. */
#include "testing.h"

#include "supervise/background_read.h"

#include <semaphore.h>

enum {
    ITEMS = 40,
    LONG_ENOUGH = 60000,
};

static sem_t is_blocked, may_return, was_freed;
static int blocking_item;

static void read_item(void *data, int index)
{
    if (index == blocking_item) {
        sem_post(&is_blocked);
        sem_wait(&may_return);
    }
    ((int *)data)[index] = index + 1;
}

static void free_data(void *data)
{
    (void)data;
    sem_post(&was_freed);
}

static struct background_read *start(int count, int threads, int blocking)
{
    struct background_read *batch = background_read_new();
    blocking_item = blocking;
    batch->data = arena_alloc(&batch->arena, ITEMS, sizeof(int));
    batch->read_item = read_item;
    batch->free_data = free_data;
    background_read_start(batch, count, threads);
    return batch;
}

static void on_done(void *context)
{
    struct background_read *batch = context;
    for (int i = 0; i < batch->count; i++) {
        assert_int_equal(batch->states[i], READ_DONE);
        assert_int_equal(((int *)batch->data)[i], i + 1);
    }
    background_read_release(batch);
}

TEST(all_items_are_read_whether_the_caller_waits_or_is_called_back)
{
    uv_loop_t loop;
    uv_loop_init(&loop);
    for (int count = 0; count <= ITEMS; count += ITEMS / 4) {
        struct background_read *batch = start(count, MAX_READ_THREADS, -1);
        background_read_wait(batch, LONG_ENOUGH);
        on_done(batch);
        sem_wait(&was_freed);

        batch = start(count, MAX_READ_THREADS, -1);
        background_read_notify(batch, &loop, LONG_ENOUGH, on_done, batch);
        uv_run(&loop, UV_RUN_DEFAULT);
        sem_wait(&was_freed);
    }
    assert_int_equal(uv_loop_close(&loop), 0);
}

TEST(a_blocked_read_does_not_block_the_caller_and_frees_the_batch_when_it_returns)
{
    struct background_read *batch = start(3, 1, 1);
    sem_wait(&is_blocked);
    background_read_wait(batch, 1);
    assert_int_equal(batch->states[0], READ_DONE);
    assert_int_equal(batch->states[1], READ_STARTED);
    assert_int_equal(batch->states[2], READ_PENDING);
    background_read_release(batch);
    assert_int_equal(sem_trywait(&was_freed), -1);
    sem_post(&may_return);
    sem_wait(&was_freed);
}

TEST(with_no_thread_there_is_nothing_to_wait_for)
{
    struct background_read *batch = start(3, 0, -1);
    millis began = clock_now();
    background_read_wait(batch, LONG_ENOUGH);
    assert_true(clock_now() - began < LONG_ENOUGH);
    assert_int_equal(batch->states[0], READ_PENDING);
    background_read_release(batch);
    assert_int_equal(sem_trywait(&was_freed), 0);
}

int main(void)
{
    sem_init(&is_blocked, 0, 0);
    sem_init(&may_return, 0, 0);
    sem_init(&was_freed, 0, 0);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(all_items_are_read_whether_the_caller_waits_or_is_called_back),
        cmocka_unit_test(
            a_blocked_read_does_not_block_the_caller_and_frees_the_batch_when_it_returns),
        cmocka_unit_test(with_no_thread_there_is_nothing_to_wait_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
