#include "scratch.h"
#include "testing.h"

#include "base/heartbeat_reader.h"
#include "base/thread.h"
#include "observe/server_report.h"
#include "supervise/watch/setback.h"

#include <sys/stat.h>

#define MS INT64_C(1000000)
#define START (1000000 * MS)

static struct heartbeat_file file;

/* Returns the time of the last. */
static int64_t beat_evenly(int64_t from, int64_t gap, int64_t count, int64_t stride)
{
    int64_t first = file.count ? file.step + stride : 0;
    for (int64_t i = 0; i < count; i++)
        heartbeat_file_add(&file, first + i * stride, from + i * gap);
    return from + (count - 1) * gap;
}

static struct heartbeat_summary seen_at(int64_t now)
{
    struct heartbeat_summary beats;
    assert_true(heartbeats_interpret(&file, now, &beats));
    return beats;
}

static void assert_rate(int64_t now, double rate)
{
    assert_in_range((int)(seen_at(now).steps_per_second / rate * 1000), 999, 1001);
}

TEST(the_first_beat_has_no_rate_and_the_latest_steps_are_kept)
{
    struct heartbeat_summary beats;
    file = (struct heartbeat_file){0};
    assert_false(heartbeats_interpret(&file, START, &beats));
    heartbeat_file_add(&file, -7, START);
    beats = seen_at(START);
    assert_true(beats.count == 1 && beats.step == -7 && beats.steps_per_second == 0);
    int64_t last = beat_evenly(START + MS, MS, 40, 1);
    heartbeat_file_add(&file, 33, last + 5 * MS);
    beats = seen_at(last + 9 * MS);
    assert_int_equal(beats.count, 42);
    assert_int_equal(beats.first_at, START / MS);
    assert_int_equal(beats.last_at, START / MS + 45);
    assert_int_equal(beats.arrival_count, HEARTBEATS_KEPT);
    for (int i = 0; i < HEARTBEATS_KEPT; i++) {
        assert_int_equal(beats.arrivals[i].step, 18 + i);
        assert_int_equal(beats.arrivals[i].at, START / MS + 25 + i);
    }
}

TEST(the_rate_is_steady_for_steps_of_any_length)
{
    static const int64_t gaps[] = {20000, MS, 300 * MS, 7000 * MS, 600000 * MS};
    for (size_t i = 0; i < COUNT_OF(gaps); i++) {
        file = (struct heartbeat_file){0};
        int64_t last = beat_evenly(START, gaps[i], 3 + 12000 * MS / gaps[i], 10);
        assert_rate(last, 10e9 / (double)gaps[i]);
        assert_rate(last + gaps[i], 10e9 / (double)gaps[i]);
    }
}

TEST(the_rate_follows_a_change_and_falls_to_nothing_in_a_silence)
{
    file = (struct heartbeat_file){0};
    int64_t last = beat_evenly(START, 10 * MS, 2000, 1);
    last = beat_evenly(last + 100 * MS, 100 * MS, 60, 1);
    assert_rate(last, 10);
    assert_in_range((int)seen_at(last + 3000 * MS).steps_per_second, 3, 6);
    assert_true(seen_at(last + 10000 * MS).steps_per_second == 0);
}

TEST(steps_that_start_again_in_each_epoch_still_give_the_rate)
{
    file = (struct heartbeat_file){0};
    for (int64_t i = 0; i < 1000; i++)
        heartbeat_file_add(&file, i % 22, START + i * 10 * MS);
    assert_rate(START + 9990 * MS, 100);
}

TEST(damage_never_invents_a_beat)
{
    uint64_t seed = 1;
    for (int round = 0; round < 5000; round++) {
        file = (struct heartbeat_file){0};
        int64_t last = beat_evenly(START, 100 * MS, 1 + pick(&seed, 60), 1);
        for (unsigned flips = pick(&seed, 20); flips > 0; flips--)
            ((unsigned char *)&file)[pick(&seed, sizeof file)] = (unsigned char)pick(&seed, 256);
        struct heartbeat_summary beats;
        if (!heartbeats_interpret(&file, last, &beats))
            continue;
        assert_int_equal(beats.last_at, START / MS + beats.step * 100);
        assert_in_range(beats.first_at, 0, beats.last_at);
        for (int i = 0; i < beats.arrival_count; i++)
            assert_int_equal(beats.arrivals[i].at, START / MS + beats.arrivals[i].step * 100);
    }
}

static void *beat_often(void *argument)
{
    for (int64_t i = 0; i < 50000; i++)
        heartbeat_file_add(&file, i, START + i * MS);
    return argument;
}

TEST(threads_lose_no_beat)
{
    pthread_t threads[4];
    file = (struct heartbeat_file){0};
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_true(thread_create(&threads[i], beat_often, NULL));
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    heartbeat_file_add(&file, 7, 2 * START);
    assert_int_equal(seen_at(2 * START).count, 200001);
}

static bool read_back(size_t length)
{
    struct heartbeat_summary beats;
    int fd = file_open_log("beats", true, 0600);
    write_all(fd, &file, length);
    close(fd);
    return heartbeats_read("beats", &beats);
}

TEST(only_a_whole_file_of_this_version_from_the_past_is_read)
{
    struct heartbeat_summary beats;
    assert_false(heartbeats_read("missing", &beats));
    assert_int_equal(mkfifo("pipe", 0600), 0);
    assert_false(heartbeats_read("pipe", &beats));
    file = (struct heartbeat_file){0};
    heartbeat_file_add(&file, 1, (clock_now() + 3600000) * MS);
    assert_false(read_back(sizeof file));
    heartbeat_file_add(&file, 2, clock_now() * MS);
    assert_true(read_back(sizeof file));
    assert_false(read_back(sizeof file - 1));
    file.version++;
    assert_false(read_back(sizeof file));
}

TEST(a_silent_servers_figures_keep_their_counts_and_lose_their_rates)
{
    struct arena scratch = {0};
    struct server_report report = {0};
    json_t *message =
        json_pack("{s{si si}}", "stats", "pulled_keys", 3, "pulled_keys_per_second", 5);
    assert_null(server_report_status(&report, &scratch, 1));
    server_report_update(&report, message, 1);
    assert_int_equal(server_report_status(&report, &scratch, 1000)->pulled_keys_per_second, 5);
    assert_int_equal(server_report_status(&report, &scratch, 10000)->pulled_keys_per_second, 0);
    assert_int_equal(server_report_status(&report, &scratch, 10000)->pulled_keys, 3);
    json_decref(message);
    server_report_free(&report);
    arena_free(&scratch);
}

TEST(the_step_that_a_run_went_on_from_is_told_from_an_early_heartbeat)
{
    for (int64_t stride = 1; stride <= 100; stride *= 10) {
        for (int has_early_beat = 0; has_early_beat < 2; has_early_beat++) {
            file = (struct heartbeat_file){0};
            if (has_early_beat)
                heartbeat_file_add(&file, 0, START);
            for (int i = 0; i < 100; i++) { /* twice in each step */
                heartbeat_file_add(&file, 5000 + i / 2 * stride, START + i * MS);
                struct heartbeat_summary beats = seen_at(START + i * MS);
                int64_t expected = has_early_beat ? 5000 - stride : 5000;
                assert_true(heartbeats_only_rise(&beats));
                assert_int_equal(heartbeats_first_step(&beats),
                                 i / 2 + has_early_beat < 2 ? -1 : expected);
            }
            heartbeat_file_add(&file, 1, START + 100 * MS);
            struct heartbeat_summary beats = seen_at(START + 100 * MS);
            assert_false(heartbeats_only_rise(&beats));
        }
    }
}

TEST(far_back_is_many_steps_or_a_long_time_or_most_of_the_run)
{
    struct heartbeat_summary quick = {.step = 1000, .steps_made = 1000, .last_at = 1000};
    struct heartbeat_summary slow = {.step = 1000, .steps_made = 10, .last_at = 60000};
    struct heartbeat_summary early = {.step = 30, .steps_made = 30};
    assert_true(is_far_back(&quick, 900) && !is_far_back(&quick, 901) &&
                !is_far_back(&quick, 2000));
    assert_true(is_far_back(&slow, 990) && !is_far_back(&slow, 991));
    assert_true(is_far_back(&early, 15) && !is_far_back(&early, 16));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_first_beat_has_no_rate_and_the_latest_steps_are_kept),
        cmocka_unit_test(the_rate_is_steady_for_steps_of_any_length),
        cmocka_unit_test(the_rate_follows_a_change_and_falls_to_nothing_in_a_silence),
        cmocka_unit_test(steps_that_start_again_in_each_epoch_still_give_the_rate),
        cmocka_unit_test(damage_never_invents_a_beat),
        cmocka_unit_test(threads_lose_no_beat),
        cmocka_unit_test(the_step_that_a_run_went_on_from_is_told_from_an_early_heartbeat),
        cmocka_unit_test(far_back_is_many_steps_or_a_long_time_or_most_of_the_run),
        TEST_WITH_DIR(only_a_whole_file_of_this_version_from_the_past_is_read),
        cmocka_unit_test(a_silent_servers_figures_keep_their_counts_and_lose_their_rates),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
