#include "testing.h"

#include "job/root_cause.h"
#include "supervise/failure/worker_end.h"

#include <signal.h>

static struct worker_end victim(int place)
{
    return (struct worker_end){
        .order = place, .exit_code = 1, .diagnosis.symptom = SYMPTOM_PEER_LOST};
}

static struct worker_end stopped(int place)
{
    return (struct worker_end){.order = place, .signal = SIGTERM, .sent_signal = SIGTERM};
}

#define FIND_CAUSE(...)                                   \
    worker_find_cause((struct worker_end[]){__VA_ARGS__}, \
                      COUNT_OF(((struct worker_end[]){__VA_ARGS__})), false)

TEST(a_job_that_was_only_stopped_has_no_cause)
{
    assert_int_equal(
        FIND_CAUSE(stopped(1), {.order = 2, .signal = SIGSEGV, .sent_signal = SIGTERM}), -1);
}

TEST(the_first_real_failure_wins)
{
    struct worker_end ends[] = {
        victim(1), {.order = 3, .exit_code = 4}, {.order = 2, .exit_code = 5}, stopped(4)};
    assert_int_equal(worker_find_cause(ends, COUNT_OF(ends), false), 2);
    assert_int_equal(worker_failure_status(&ends[2]), 5);
    assert_int_equal(worker_fate(&ends[0]), FATE_FOLLOWED);
    assert_int_equal(worker_fate(&ends[1]), FATE_ALSO_FAILED);
    assert_int_equal(worker_fate(&ends[3]), FATE_STOPPED);
}

TEST(a_crash_that_took_long_to_finish_is_the_cause)
{
    struct worker_end crash = {.order = 3, .signal = SIGSEGV, .sent_signal = SIGTERM};
    assert_int_equal(FIND_CAUSE(victim(1), stopped(2), crash), 2);
    assert_int_equal(worker_failure_status(&crash), 128 + SIGSEGV);
}

TEST(a_killed_rank_is_no_victim_whatever_it_printed)
{
    assert_int_equal(
        FIND_CAUSE(victim(1),
                   {.order = 2, .signal = SIGKILL, .diagnosis.symptom = SYMPTOM_PEER_LOST}),
        1);
}

TEST(a_broken_download_explains_the_frameworks_errors)
{
    assert_int_equal(
        FIND_CAUSE(victim(1),
                   {.order = 2, .exit_code = 1, .diagnosis.symptom = SYMPTOM_CONNECTION}),
        1);
}

static struct node_failure failed_node(int rank, enum cause_priority priority, const char *error)
{
    bool is_victim = priority == CAUSE_VICTIM;
    return (struct node_failure){
        .evidence = {.priority = priority, .is_proven_victim = is_victim, .order = rank},
        .failure = {.status = 1,
                    .cause = {.worker.rank = rank,
                              .reason = is_victim ? REASON_LOST_PEER : REASON_EXIT,
                              .exception = error},
                    .quoted_rank = rank}};
}

TEST(a_rank_that_left_early_is_the_cause_with_its_victims_status)
{
    assert_int_equal(worker_find_early_exit((struct worker_end[]){victim(1), {.order = 2}}, 2), 1);
    for (int node = 0; node < 2; node++) {
        struct arena arena = {0};
        struct node_failure nodes[2] = {failed_node(0, CAUSE_VICTIM, "reset")};
        nodes[node].early_exit =
            (struct failure_cause){.worker.rank = 1, .reason = REASON_LEFT_EARLY};
        struct failure failure = root_cause_merge(&arena, nodes, 2, NULL).failure;
        assert_int_equal(failure.cause.reason, REASON_LEFT_EARLY);
        assert_int_equal(failure.cause.worker.rank, 1);
        assert_string_equal(failure.cause.exception, "reset");
        assert_string_equal(failure.followed, "0");
        assert_int_equal(failure.quoted_rank, 0);
        assert_int_equal(failure.status, 1);
        arena_free(&arena);
    }
}

TEST(the_other_nodes_causes_become_victims_or_other_errors)
{
    struct arena arena = {0};
    struct node_failure nodes[] = {failed_node(0, CAUSE_VICTIM, "reset"),
                                   failed_node(1, CAUSE_OWN_ERROR, "A"),
                                   failed_node(2, CAUSE_OWN_ERROR, "B"),
                                   failed_node(3, CAUSE_UNKNOWN_ERROR, "B"),
                                   {.failure.stopped = "4"},
                                   {.failure.stopped = "5,7"}};
    struct root_cause root = root_cause_merge(&arena, nodes, COUNT_OF(nodes), NULL);
    assert_int_equal(root.blamed_node, 1);
    assert_string_equal(root.failure.followed, "0");
    assert_string_equal(root.failure.also_failed, "2-3");
    assert_string_equal(root.failure.stopped, "4-5,7");
    assert_int_equal(root.failure.error_count, 1);
    assert_string_equal(root.failure.errors[0].ranks, "2-3");
    arena_free(&arena);
}

TEST(only_a_rank_that_is_stuck_raising_explains_a_hang)
{
    struct arena arena = {0};
    struct failure hang = {.cause = {.worker.node_rank = 1, .reason = REASON_HUNG},
                           .hang.is_clear = true};
    struct node_failure nodes[2] = {failed_node(0, CAUSE_OWN_ERROR, "A")};
    struct root_cause root = root_cause_merge(&arena, nodes, 2, &hang);
    assert_int_equal(root.failure.cause.reason, REASON_HUNG);
    assert_int_equal(root.failure.status, 124);
    assert_int_equal(root.blamed_node, 1);
    nodes[0].failure.cause.reason = REASON_STUCK_RAISING;
    assert_int_equal(root_cause_merge(&arena, nodes, 2, &hang).blamed_node, 0);
    arena_free(&arena);
}

TEST(one_real_failure_is_found_among_any_victims_in_any_order)
{
    enum {
        COUNT = 6
    };
    uint64_t seed = 6;
    for (int round = 0; round < 2000; round++) {
        struct worker_end ends[COUNT];
        int shift = (int)pick(&seed, COUNT);
        int cause = (int)pick(&seed, COUNT);
        for (int i = 0; i < COUNT; i++) {
            struct worker_end kinds[] = {
                victim(0),
                stopped(0),
                {0},
                {.signal = SIGABRT, .diagnosis.symptom = SYMPTOM_PEER_LATE}};
            ends[i] = i == cause ? (struct worker_end){.exit_code = 9}
                                 : kinds[pick(&seed, COUNT_OF(kinds))];
            ends[i].order = 1 + (i + shift) % COUNT;
        }
        assert_int_equal(worker_find_cause(ends, COUNT, false), cause);
        assert_int_equal(worker_failure_status(&ends[cause]), 9);
        for (int i = 0; i < COUNT; i++)
            assert_true(i == cause || worker_fate(&ends[i]) != FATE_ALSO_FAILED);
    }
}

static struct worker_end raised(millis at, bool is_own)
{
    return (struct worker_end){.order = 1,
                               .exit_code = 1,
                               .began_after = at,
                               .began_by = at,
                               .diagnosis = {.exception = "E", .is_own = is_own}};
}

TEST(wording_decides_only_between_errors_that_began_together)
{
    assert_int_equal(FIND_CAUSE(raised(1000, false), raised(1050, true)), 1);
    assert_int_equal(FIND_CAUSE(raised(1000, false), raised(1500, true)), 0);
    struct worker_end unprinted = raised(1500, true);
    unprinted.began_after = 500;
    assert_int_equal(FIND_CAUSE(raised(1000, false), unprinted), 1);
    struct worker_end late = raised(9000, false);
    assert_int_equal(FIND_CAUSE(victim(1), late), 1);
}

TEST(the_first_to_raise_is_found_however_the_others_end)
{
    enum {
        COUNT = 6
    };
    uint64_t seed = 13;
    for (int round = 0; round < 2000; round++) {
        struct worker_end ends[COUNT];
        int cause = (int)pick(&seed, COUNT);
        for (int i = 0; i < COUNT; i++) {
            ends[i] = raised(i == cause ? 1000 : 1200 + pick(&seed, 5000), pick(&seed, 2));
            if (i != cause)
                ends[i].diagnosis.symptom = (enum symptom)pick(&seed, SYMPTOM_PEER_LATE + 1);
        }
        ends[cause].had_raised = true;
        ends[cause].order = COUNT;
        ends[cause].signal = ends[cause].sent_signal = SIGTERM;
        assert_int_equal(worker_find_cause(ends, COUNT, false), cause);
        assert_int_equal(worker_failure_reason(&ends[cause], true), REASON_STUCK_RAISING);
        assert_int_equal(worker_failure_status(&ends[cause]), 1);
    }
}

/* Its rank is its index. */
struct stopped_rank {
    enum suspicion suspicion;
    const char *where, *group;
    int entered, completed;
};

static void check_suspects(const char *expected, const struct stopped_rank *ranks, int count)
{
    struct arena arena = {0};
    struct node_failure *nodes = arena_alloc(&arena, (size_t)count, sizeof *nodes);
    nodes[0] = failed_node(count, CAUSE_VICTIM, NULL);
    for (int i = 0; i < count; i++) {
        struct suspect_candidate candidate = {.worker.rank = i,
                                              .was_stopped = true,
                                              .suspicion = ranks[i].suspicion,
                                              .where = ranks[i].where,
                                              .group = ranks[i].group,
                                              .entered = ranks[i].entered,
                                              .completed = ranks[i].completed};
        nodes[i].candidates = &candidate;
        nodes[i].candidate_count = 1;
        nodes[i] = node_failure_copy(&arena, &nodes[i]);
    }
    assert_string_equal(root_cause_merge(&arena, nodes, count, NULL).failure.suspect.ranks,
                        expected);
    arena_free(&arena);
}

#define CHECK_SUSPECTS(expected, ...)                              \
    check_suspects(expected, (struct stopped_rank[]){__VA_ARGS__}, \
                   COUNT_OF(((struct stopped_rank[]){__VA_ARGS__})))

TEST(stacks_point_to_the_few_that_are_outside)
{
    CHECK_SUSPECTS("1", {SUSPICION_WAITING, "a"}, {SUSPICION_OUTSIDE, "b"}, {SUSPICION_UNKNOWN});
    CHECK_SUSPECTS("2", {SUSPICION_OUTSIDE, "a"}, {SUSPICION_OUTSIDE, "a"},
                   {SUSPICION_OUTSIDE, "b"});
    CHECK_SUSPECTS("0", {SUSPICION_STUCK, "a"}, {SUSPICION_OUTSIDE, "b"});
}

TEST(sequence_numbers_count_for_more_and_only_within_a_group)
{
    CHECK_SUSPECTS("1", {SUSPICION_OUTSIDE, "a", "0", 9, 6}, {SUSPICION_WAITING, "b", "0", 6, 6},
                   {SUSPICION_STUCK, "c"});
    CHECK_SUSPECTS("1", {SUSPICION_OUTSIDE, "a", "0", 1, -1},
                   {SUSPICION_OUTSIDE, "a", "0", -1, -1});
    CHECK_SUSPECTS("2", {SUSPICION_OUTSIDE, "a", "7", 9, 6}, {SUSPICION_WAITING, "b", "0", 3, 3},
                   {SUSPICION_OUTSIDE, "c", "0", 3, 3});
}

TEST(the_one_rank_that_is_behind_is_found_among_any_others)
{
    uint64_t seed = 3;
    for (int round = 0; round < 500; round++) {
        struct stopped_rank all[9];
        int behind = (int)pick(&seed, COUNT_OF(all));
        int done = (int)pick(&seed, 1000);
        for (int i = 0; i < (int)COUNT_OF(all); i++)
            all[i] =
                (struct stopped_rank){.suspicion = SUSPICION_WAITING + pick(&seed, 4),
                                      .where = pick(&seed, 2) ? "a" : "b",
                                      .group = "0",
                                      .entered = done + (i == behind ? 0 : 1 + (int)pick(&seed, 9)),
                                      .completed = done};
        check_suspects((char[]){(char)('0' + behind), '\0'}, all, COUNT_OF(all));
    }
}

static const char *keys_of(struct arena *arena, json_t *object)
{
    struct strlist keys = {0};
    for (void *at = json_object_iter(object); at; at = json_object_iter_next(object, at))
        strlist_add(arena, &keys, json_object_iter_key(at));
    return strlist_join(arena, &keys, " ");
}

TEST(a_peers_failure_is_bounded_and_its_event_has_the_documented_keys)
{
    struct arena arena = {0};
    struct node_failure node;
    json_t *sent = json_loads("{\"priority\": 4, \"began_by\": 5, \"candidates\": [7], \"failure\":"
                              "{\"status\": 256, \"seconds\": -1, \"errors\": {}, \"cause\":"
                              "{\"rank\": -1, \"host\": 3, \"reason\": \"new\", \"lines\": []}}}",
                              0, NULL);
    json_t *cause = json_object_get(json_object_get(sent, "failure"), "cause");
    for (int i = 0; i <= MAX_FAILURE_LINES; i++)
        json_array_append_new(json_object_get(cause, "lines"), json_string("a line"));
    node_failure_from_json(&arena, sent, &node);
    struct failure failure = root_cause_merge(&arena, &node, 1, NULL).failure;
    assert_int_equal(node.evidence.began_by, 0);
    assert_int_equal(failure.status, 0);
    assert_int_equal(failure.cause.worker.rank, 0);
    assert_int_equal(failure.cause.reason, REASON_UNKNOWN);
    assert_int_equal(failure.cause.lines.count, MAX_FAILURE_LINES);

    json_t *event = failure_to_json(&failure);
    assert_string_equal(keys_of(&arena, event), "attempt seconds status cause witness nodes roles "
                                                "followed also_failed stopped suspect errors next");
    assert_string_equal(keys_of(&arena, json_object_get(event, "cause")),
                        "rank local_rank node_rank host pid log reason exit_code signal oom_kills "
                        "exception lines");
    json_decref(event);
    json_decref(sent);
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_that_was_only_stopped_has_no_cause),
        cmocka_unit_test(the_first_real_failure_wins),
        cmocka_unit_test(a_crash_that_took_long_to_finish_is_the_cause),
        cmocka_unit_test(a_killed_rank_is_no_victim_whatever_it_printed),
        cmocka_unit_test(a_broken_download_explains_the_frameworks_errors),
        cmocka_unit_test(a_rank_that_left_early_is_the_cause_with_its_victims_status),
        cmocka_unit_test(the_other_nodes_causes_become_victims_or_other_errors),
        cmocka_unit_test(only_a_rank_that_is_stuck_raising_explains_a_hang),
        cmocka_unit_test(one_real_failure_is_found_among_any_victims_in_any_order),
        cmocka_unit_test(wording_decides_only_between_errors_that_began_together),
        cmocka_unit_test(the_first_to_raise_is_found_however_the_others_end),
        cmocka_unit_test(stacks_point_to_the_few_that_are_outside),
        cmocka_unit_test(sequence_numbers_count_for_more_and_only_within_a_group),
        cmocka_unit_test(the_one_rank_that_is_behind_is_found_among_any_others),
        cmocka_unit_test(a_peers_failure_is_bounded_and_its_event_has_the_documented_keys),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
