/* A job's lock on the directory that it saves to. */
#include "scratch.h"
#include "testing.h"

#include "ps/server/dir_lock.h"

static struct error error;

static bool take(struct dir_lock *claim, uint64_t job, bool takes_over)
{
    *claim = NO_DIR_LOCK;
    return dir_lock_acquire(
        claim, (struct dir_lock_request){.dir = ".", .job = job, .takes_over = takes_over}, &error);
}

TEST(another_job_gets_the_dir_only_when_the_first_has_left)
{
    struct dir_lock first;
    struct dir_lock second;
    assert_true(take(&first, 1, false));
    assert_false(take(&second, 2, true));
    assert_contains(error.message, "each would save over the other");
    assert_false(dir_lock_await_others((struct dir_lock_request){.dir = ".", .job = 2}, &error));
    assert_true(dir_lock_await_others((struct dir_lock_request){.dir = ".", .job = 1}, &error));
    dir_lock_release(&first, false);
    assert_true(take(&second, 2, false));
    dir_lock_release(&second, true);
}

TEST(a_server_that_its_successor_has_replaced_saves_no_more)
{
    struct dir_lock earlier;
    struct dir_lock later;
    assert_true(take(&earlier, 1, false));
    assert_true(take(&later, 1, true));
    assert_false(
        dir_lock_check(&earlier, (struct dir_lock_request){.dir = earlier.dir, .job = 1}, &error));
    dir_lock_release(&earlier, true);
    assert_true(
        dir_lock_check(&later, (struct dir_lock_request){.dir = later.dir, .job = 1}, &error));
    assert_false(take(&earlier, 2, true));
    dir_lock_release(&later, true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(another_job_gets_the_dir_only_when_the_first_has_left),
        TEST_WITH_DIR(a_server_that_its_successor_has_replaced_saves_no_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
