#include "testing.h"

#include "base/text.h"
#include "observe/stacks/comparison.h"
#include "observe/stacks/stacks.h"

#include <stdlib.h>
#include <string.h>

/* Stacks are written "function file line|...", from the innermost frame. */
#define TORCH " /v/lib/python3.11/site-packages/torch/"
#define MAIN "|<module> /src/train.py 99"
#define LOGGED(name, line)                                                                      \
    name TORCH "distributed/distributed_c10d.py 1|wrapper" TORCH "distributed/c10d_logger.py 2" \
               "|step /src/train.py " line MAIN
#define ALL_REDUCE LOGGED("all_reduce", "40")
#define BARRIER LOGGED("barrier", "50")
#define LOADING "read /usr/lib/python3.11/gzip.py 7|load_batch /src/data.py 88" MAIN
#define DDP_FORWARD "forward" TORCH "nn/parallel/distributed.py 3|step /src/train.py 30" MAIN
#define AWAITING_LOADER \
    "get /usr/lib/python3.11/queue.py 5|_get_data" TORCH "utils/data/dataloader.py 6" MAIN
#define LOADER_LOOP "|_worker_loop" TORCH "utils/data/_utils/worker.py 8" MAIN

static struct arena arena;
static json_t *ranks;
static struct role_counts roles;

static json_t *process(const char *state, const char *stack)
{
    json_t *frames = json_array();
    struct strlist written = strlist_split(&arena, stack, '|');
    for (int i = 0; i < written.count; i++) {
        struct strlist words = strlist_split(&arena, written.items[i], ' ');
        json_array_append_new(frames, json_pack("{s:s, s:s, s:i}", "function", words.items[0],
                                                "file", words.items[1], "line",
                                                (int)strtol(words.items[2], NULL, 10)));
    }
    return json_pack("{s:i, s:s, s:[{s:o}]}", "pid", 77, "state", state, "threads", "frames",
                     frames);
}

/* Returns the last of them. */
static json_t *add(int count, const char *state, const char *stack)
{
    json_t *rank = NULL;
    for (int i = 0; i < count; i++) {
        rank = process(state, stack);
        json_object_set_new(rank, "rank", json_integer((json_int_t)json_array_size(ranks)));
        json_array_append_new(ranks, rank);
    }
    return rank;
}

static struct stack_comparison expect(int odd, bool is_clear, const char *summary)
{
    struct stack_comparison result = stacks_compare(&arena, ranks, &roles);
    json_decref(result.groups);
    assert_string_equal(result.summary, summary);
    assert_int_equal(json_get_int(result.odd, "rank"), odd);
    assert_int_equal(result.is_clear, is_clear);
    json_array_clear(ranks);
    return result;
}

static int set_up(void **state)
{
    (void)state;
    ranks = json_array();
    roles = (struct role_counts){{16384}};
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    json_decref(ranks);
    arena_free(&arena);
    return 0;
}

TEST(ranks_outside_a_collective_are_odd_however_many)
{
    add(5, "sleeping", ALL_REDUCE);
    add(1, "sleeping", LOADING);
    add(2, "running", ALL_REDUCE);
    struct stack_comparison result = expect(
        5, true, "rank 5 is in `load_batch` at data.py:88; ranks 0-4, 6, 7 wait in `all_reduce`");
    assert_int_equal(result.excerpt.count, 3);
    assert_string_equal(result.excerpt.items[1], "File \"/src/data.py\", line 88, in load_batch");
    assert_true(text_starts(result.details, "rank 5 is in"));
    assert_contains(result.details, "c10d_logger.py\", line 2, in wrapper\n");

    add(1, "sleeping", DDP_FORWARD);
    add(3, "sleeping", "forward" TORCH "nn/modules/linear.py 4|" DDP_FORWARD);
    expect(1, true, "ranks 1-3 are in `step` at train.py:30; rank 0 waits in `forward`");
}

TEST(a_stuck_rank_comes_first)
{
    add(1, "sleeping", LOADING);
    add(1, "stopped", ALL_REDUCE);
    expect(1, true,
           "rank 1 is stopped (SIGSTOP) in `step` at train.py:40; "
           "rank 0 is in `load_batch` at data.py:88");
    add(1, "sleeping", LOADING);
    json_object_set_new(add(1, "uninterruptible", LOADING), "wait_channel",
                        json_string("nfs_wait"));
    expect(1, true,
           "rank 1 is uninterruptible, in the kernel's nfs_wait, in `load_batch` at data.py:88; "
           "rank 0 is in `load_batch` at data.py:88");
}

TEST(of_mismatched_collectives_the_smallest_group_is_odd)
{
    add(2, "sleeping", ALL_REDUCE);
    add(1, "sleeping", BARRIER);
    expect(2, true, "rank 2 waits in `barrier` at train.py:50; ranks 0, 1 wait in `all_reduce`");
    add(1, "sleeping", ALL_REDUCE);
    add(1, "sleeping", LOGGED("all_reduce", "41"));
    expect(0, false,
           "rank 0 waits in `all_reduce` at train.py:40; "
           "rank 1 waits in `all_reduce` at train.py:41");
    add(4, "sleeping", BARRIER);
    expect(0, false, "ranks 0-3 wait in `barrier` at train.py:50");
}

TEST(a_busy_loop_is_one_place_and_a_spinning_wait_is_another)
{
    add(1, "running", "spin /src/train.py 10" MAIN);
    add(1, "running", "dumps /usr/lib/python3.11/json.py 1|spin /elsewhere/train.py 11" MAIN);
    expect(0, false, "ranks 0, 1 are in `spin` at train.py:10");
    for (int i = 0; i < 2; i++)
        json_object_set_new(add(1, "running", "spin /src/train.py 12" MAIN), "spins_in_place",
                            json_true());
    add(1, "running", "spin /src/train.py 10" MAIN);
    expect(2, true, "rank 2 is in `spin` at train.py:10; ranks 0, 1 are in `spin` at train.py:12");
}

TEST(the_busy_loader_is_named)
{
    add(1, "sleeping", BARRIER);
    json_object_set_new(
        add(1, "sleeping", AWAITING_LOADER), "children",
        json_pack("[o, o]", process("sleeping", "get /usr/lib/python3.11/queue.py 5" LOADER_LOOP),
                  process("sleeping", "__getitem__ /src/data.py 12" LOADER_LOOP)));
    struct stack_comparison result =
        expect(1, true,
               "rank 1 is in `<module>` at train.py:99, waiting for its data loader, whose process "
               "77 is in `__getitem__` at data.py:12; rank 0 waits in `barrier`");
    assert_string_equal(result.excerpt.items[result.excerpt.count - 1],
                        "File \"/src/data.py\", line 12, in __getitem__");
}

TEST(a_librarys_idle_threads_are_only_counted)
{
    static const char *const others[] = {
        "wait /usr/lib/python3.11/threading.py 3|run" TORCH "monitor.py 4",
        "wait /usr/lib/python3.11/threading.py 3|upload /src/train.py 9",
    };
    json_t *threads = json_object_get(add(1, "sleeping", LOADING), "threads");
    for (size_t i = 0; i < COUNT_OF(others); i++) {
        json_t *other = process("sleeping", others[i]);
        json_array_extend(threads, json_object_get(other, "threads"));
        json_decref(other);
    }
    struct stack_comparison result = stacks_compare(&arena, ranks, &roles);
    assert_non_null(strstr(result.details, "in upload\n"));
    assert_non_null(strstr(result.details, "idle threads of libraries: 1\n"));
    assert_null(strstr(result.details, "monitor.py"));
    json_decref(result.groups);
    json_array_clear(ranks);
}

TEST(a_server_is_odd_only_if_it_is_not_idle)
{
    roles = (struct role_counts){{2, 2}};
    add(2, "sleeping", "barrier_worker /v/site-packages/longboat/fleet.py 1" MAIN);
    add(2, "sleeping", "");
    expect(0, false, "ranks 0, 1 wait in `barrier_worker` at train.py:99");
    add(2, "sleeping", LOADING);
    add(1, "sleeping", "");
    add(1, "stopped", "");
    expect(3, true, "server 1 is stopped (SIGSTOP); ranks 0, 1 are in `load_batch` at data.py:88");
}

TEST(ranks_with_no_stack_are_described_by_their_state)
{
    add(2, "sleeping", BARRIER);
    add(1, "gone", "");
    json_object_set_new(add(1, "running", ""), "problem", json_string("it is\033[2J\nnot\xc2\x9b"));
    expect(3, true,
           "rank 3 is running (no stack: it is?[2J?not?); rank 2 has ended; "
           "ranks 0, 1 wait in `barrier`");
    assert_null(expect(0, false, "no rank's stack is known").odd);
}

static void shuffle_ranks(uint64_t *seed)
{
    for (size_t i = json_array_size(ranks); i > 1; i--) {
        size_t other = pick(seed, (unsigned)i);
        json_t *held = json_incref(json_array_get(ranks, other));
        json_array_set(ranks, other, json_array_get(ranks, i - 1));
        json_array_set_new(ranks, i - 1, held);
    }
}

TEST(groups_are_the_places_whatever_the_order_of_answers)
{
    /* Those of lower number are the more suspect, but for the last two. */
    static const char *const places[][2] = {{"stopped", BARRIER},
                                            {"sleeping", LOADING},
                                            {"gone", ""},
                                            {"sleeping", BARRIER},
                                            {"sleeping", ALL_REDUCE}};
    uint64_t seed = 5;
    for (int round = 0; round < 200; round++) {
        int place_of[40];
        int sizes[COUNT_OF(places)] = {0};
        int count = 1 + (int)pick(&seed, COUNT_OF(place_of));
        int lowest = (int)pick(&seed, 4);
        size_t distinct = 0;
        for (int i = 0; i < count; i++) {
            place_of[i] = lowest + (int)pick(&seed, (unsigned)(5 - lowest));
            distinct += sizes[place_of[i]]++ == 0;
            add(1, places[place_of[i]][0], places[place_of[i]][1]);
        }
        struct stack_comparison result = stacks_compare(&arena, ranks, &roles);
        assert_int_equal(json_array_size(result.groups), distinct);
        for (size_t i = 0; i < distinct; i++) {
            const json_t *members = json_object_get(json_array_get(result.groups, i), "ranks");
            int place = place_of[json_integer_value(json_array_get(members, 0))];
            assert_int_equal(json_array_size(members), sizes[place]);
            for (size_t j = 0; j < json_array_size(members); j++)
                assert_int_equal(place_of[json_integer_value(json_array_get(members, j))], place);
        }
        int odd = json_get_int(result.odd, "rank");
        for (int i = 0; i < count; i++)
            assert_true(place_of[odd] <= place_of[i] || place_of[i] == 3);
        json_decref(result.groups);
        shuffle_ranks(&seed);
        expect(odd, result.is_clear, result.summary);
    }
}

TEST(the_summary_of_the_largest_job_is_short)
{
    for (int i = 0; i < 8192; i++) {
        add(1, "sleeping", arena_printf(&arena, "f a.py %d", i + 1));
        add(1, "sleeping", BARRIER);
    }
    expect(0, true,
           "rank 0 is in `f` at a.py:1; rank 2 is in `f` at a.py:2; rank 4 is in `f` at a.py:3; "
           "ranks 1, 3, 5, 7, 9, 11, 13, 15 and 8184 more wait in `barrier`; "
           "8189 more are elsewhere");
}

TEST(a_rank_fits_in_a_message_whatever_its_names)
{
    for (size_t length = 1; length <= 256; length *= 4) {
        char *name = memset(arena_alloc(&arena, length + 1, 1), '\001', length);
        struct stack_frame frames[KEPT_INNERMOST + KEPT_OUTERMOST];
        for (int i = 0; i < (int)COUNT_OF(frames); i++)
            frames[i] = (struct stack_frame){name, name, i + 1, i == KEPT_INNERMOST - 1 ? 1000 : 0};
        struct thread_stack threads[64];
        struct process_dump all[64];
        for (size_t i = 0; i < COUNT_OF(all); i++) {
            threads[i] = (struct thread_stack){.stack = {frames, COUNT_OF(frames)}};
            all[i] = (struct process_dump){.status.name = name, .threads = threads, .count = 64};
        }
        json_t *json = process_dump_to_json(all, all, COUNT_OF(all));
        assert_in_range(json_dumpb(json, NULL, 0, JSON_COMPACT), 1, STACKS_MAX_JSON_BYTES);
        const json_t *kept =
            json_object_get(json_array_get(json_object_get(json, "threads"), 0), "frames");
        int depth = 0;
        for (size_t i = 0; i < json_array_size(kept); i++)
            depth += 1 + json_get_int(json_array_get(kept, i), "omitted");
        assert_int_equal(depth, COUNT_OF(frames) + 1000);
        json_decref(json);
    }
}

#define WITH_RANKS(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        WITH_RANKS(ranks_outside_a_collective_are_odd_however_many),
        WITH_RANKS(a_stuck_rank_comes_first),
        WITH_RANKS(of_mismatched_collectives_the_smallest_group_is_odd),
        WITH_RANKS(a_busy_loop_is_one_place_and_a_spinning_wait_is_another),
        WITH_RANKS(the_busy_loader_is_named),
        WITH_RANKS(a_librarys_idle_threads_are_only_counted),
        WITH_RANKS(a_server_is_odd_only_if_it_is_not_idle),
        WITH_RANKS(ranks_with_no_stack_are_described_by_their_state),
        WITH_RANKS(groups_are_the_places_whatever_the_order_of_answers),
        WITH_RANKS(the_summary_of_the_largest_job_is_short),
        WITH_RANKS(a_rank_fits_in_a_message_whatever_its_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
