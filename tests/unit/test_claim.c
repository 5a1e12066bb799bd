/* A job's lock on the directory that it saves to. */
#include "scratch.h"
#include "testing.h"

#include "ps/server/claim.h"

static struct error error;

static bool take(struct claim *claim, uint64_t job, bool takes_over)
{
    *claim = NO_CLAIM;
    return claim_take(
        claim, (struct claim_request){.dir = ".", .job = job, .takes_over = takes_over}, &error);
}

TEST(another_job_gets_the_dir_only_when_the_first_has_left)
{
    struct claim first;
    struct claim second;
    assert_true(take(&first, 1, false));
    assert_false(take(&second, 2, true));
    assert_contains(error.message, "each would save over the other");
    assert_false(claim_await_others((struct claim_request){.dir = ".", .job = 2}, &error));
    assert_true(claim_await_others((struct claim_request){.dir = ".", .job = 1}, &error));
    claim_release(&first, false);
    assert_true(take(&second, 2, false));
    claim_release(&second, true);
}

TEST(a_server_that_its_successor_has_replaced_saves_no_more)
{
    struct claim earlier;
    struct claim later;
    assert_true(take(&earlier, 1, false));
    assert_true(take(&later, 1, true));
    assert_false(
        claim_check(&earlier, (struct claim_request){.dir = earlier.dir, .job = 1}, &error));
    claim_release(&earlier, true);
    assert_true(claim_check(&later, (struct claim_request){.dir = later.dir, .job = 1}, &error));
    assert_false(take(&earlier, 2, true));
    claim_release(&later, true);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(another_job_gets_the_dir_only_when_the_first_has_left),
        TEST_WITH_DIR(a_server_that_its_successor_has_replaced_saves_no_more),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
