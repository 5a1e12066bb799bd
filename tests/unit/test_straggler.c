/* Simulated jobs, whose heartbeats take the real path: through the file and its JSON. */
#include "testing.h"

#include "base/alloc.h"
#include "base/heartbeat_reader.h"
#include "observe/straggler.h"

#include <stdlib.h>

struct simulated_rank {
    struct heartbeat_file file;
    double next_at;
    int64_t step;
    int reports;
};

/* A step is a rank's own work, a beat, and in lockstep a wait for all. Times are in seconds. */
struct simulated_job {
    uint64_t seed;
    int size;
    bool is_lockstep;
    double step_time;
    double noise; /* up to this share of a step is added to each */
    int slow_rank;
    double slowness; /* a share of a step again */
    double stall;    /* for the slow rank's next step alone */

    struct simulated_rank *ranks;
    struct straggler_detector *detector;
    double now;
    int late_count;
    const struct straggler *late;
};

static double work(struct simulated_job *job, int rank)
{
    double share = 1 + job->noise * pick(&job->seed, 1000) / 1000;
    if (rank == job->slow_rank) {
        share += job->slowness + job->stall;
        job->stall = 0;
    }
    return share * job->step_time;
}

static void begin(struct simulated_job *job)
{
    job->ranks = xcalloc((size_t)job->size, sizeof *job->ranks);
    job->detector = straggler_detector_new();
    for (int i = 0; i < job->size; i++)
        job->ranks[i].next_at = work(job, i);
}

static void end(struct simulated_job *job)
{
    straggler_detector_free(job->detector);
    free(job->ranks);
}

static void beat(struct simulated_rank *rank)
{
    heartbeat_file_add(&rank->file, ++rank->step, (int64_t)(rank->next_at * 1e9));
}

static void train_in_lockstep(struct simulated_job *job)
{
    for (;;) {
        int64_t step = INT64_MAX;
        double last = 0;
        for (struct simulated_rank *rank = job->ranks; rank < job->ranks + job->size; rank++) {
            step = rank->step < step ? rank->step : step;
            last = rank->next_at > last ? rank->next_at : last;
        }
        for (struct simulated_rank *rank = job->ranks; rank < job->ranks + job->size; rank++)
            if (rank->step == step && rank->next_at <= job->now)
                beat(rank);
        if (last > job->now)
            return;
        for (int i = 0; i < job->size; i++)
            job->ranks[i].next_at = last + work(job, i);
    }
}

static void train_freely(struct simulated_job *job)
{
    for (int i = 0; i < job->size; i++)
        for (struct simulated_rank *rank = &job->ranks[i]; rank->next_at <= job->now;) {
            beat(rank);
            rank->next_at += work(job, i);
        }
}

/* The answers have various ages, each known to within a few milliseconds. */
static json_t *gather(struct simulated_job *job)
{
    json_t *all = json_array();
    for (int i = job->size - 1; i >= 0; i--) {
        struct heartbeat_summary beats;
        if (!heartbeats_interpret(&job->ranks[i].file, (int64_t)(job->now * 1e9), &beats))
            continue;
        millis early = pick(&job->seed, 500);
        json_t *described = heartbeats_to_json_at(&beats, (millis)(job->now * 1000) - early);
        json_array_append_new(all, json_pack("{si so sf}", "rank", i, "beats", described, "delay",
                                             clock_seconds(early + pick(&job->seed, 5))));
    }
    return all;
}

static void run(struct simulated_job *job, int steps, int updates)
{
    for (int64_t goal = job->ranks[job->slow_rank].step + steps;
         job->ranks[job->slow_rank].step < goal || updates > 0; updates--) {
        job->now += 3;
        (job->is_lockstep ? train_in_lockstep : train_freely)(job);
        json_t *ranks = gather(job);
        job->late_count = straggler_detector_update(job->detector, ranks, &job->late);
        json_decref(ranks);
        for (int i = 0; i < job->late_count; i++)
            job->ranks[job->late[i].rank].reports += job->late[i].is_new;
    }
}

static void assert_reports(const struct simulated_job *job, int times)
{
    for (int i = 0; i < job->size; i++)
        assert_int_equal(job->ranks[i].reports, i == job->slow_rank ? times : 0);
}

static struct simulated_job any_job(uint64_t seed, bool is_lockstep)
{
    static const int sizes[] = {2, 2, 3, 4, 9};
    static const double step_times[] = {0.002, 0.1, 0.5, 2, 20};
    struct simulated_job job = {.seed = seed, .is_lockstep = is_lockstep};
    job.size = sizes[pick(&job.seed, COUNT_OF(sizes))];
    job.step_time = step_times[pick(&job.seed, COUNT_OF(step_times))];
    job.noise = pick(&job.seed, 30) / 100.0;
    job.slow_rank = (int)pick(&job.seed, (unsigned)job.size);
    return job;
}

TEST(a_late_rank_is_described)
{
    struct simulated_job job = {.seed = 1,
                                .size = 4,
                                .is_lockstep = true,
                                .step_time = 0.29,
                                .slow_rank = 3,
                                .slowness = 0.21 / 0.29};
    begin(&job);
    run(&job, 0, 2);
    assert_int_equal(job.late_count, 0);
    run(&job, 0, 1);
    assert_int_equal(job.late_count, 1);
    assert_float_equal(job.late[0].seconds, 0.21, 0.01);
    assert_string_equal(job.late[0].text,
                        "rank 3 is persistently late: it reaches each step 0.21 s "
                        "after the others (steps take 0.50 s)");
    end(&job);
}

TEST(a_slow_rank_among_free_ones_is_described)
{
    struct simulated_job job = {.seed = 1,
                                .size = 2,
                                .is_lockstep = false,
                                .step_time = 50e-6,
                                .slow_rank = 1,
                                .slowness = 1};
    begin(&job);
    run(&job, 0, 4);
    assert_int_equal(job.late_count, 1);
    assert_string_equal(
        job.late[0].text,
        "rank 1 is persistently late: its steps take 100 us, and the others' 50 us");
    end(&job);
}

TEST(each_episode_is_reported_once_and_names_that_rank_alone)
{
    for (uint64_t seed = 0; seed < 40; seed++) {
        struct simulated_job job = any_job(seed, seed % 2);
        if (job.is_lockstep && job.step_time < 0.1)
            job.step_time = 0.1;
        begin(&job);
        for (int episode = 1; episode <= 2; episode++) {
            job.slowness = 0.8 + pick(&job.seed, 30) / 10.0;
            run(&job, 70, 6);
            assert_int_equal(job.late_count, 1);
            job.slowness = 0;
            run(&job, 40, 6);
            assert_int_equal(job.late_count, 0);
            assert_reports(&job, episode);
        }
        end(&job);
    }
}

TEST(noise_and_one_slow_step_name_nobody)
{
    for (uint64_t seed = 100; seed < 160; seed++) {
        struct simulated_job job = any_job(seed, seed % 2);
        begin(&job);
        /* Free ranks that stay within a step of each other look just like ranks in lockstep. */
        if (!job.is_lockstep)
            for (int i = 0; i < job.size; i++)
                job.ranks[i].next_at += 10 * i * job.step_time;
        run(&job, 30, 3);
        job.stall = 0.5 + pick(&job.seed, 20) + pick(&job.seed, 8) / job.step_time;
        run(&job, 40, 10);
        assert_reports(&job, 0);
        end(&job);
    }
}

TEST(free_ranks_that_begin_together_and_drift_are_seldom_taken_for_late)
{
    int named = 0;
    for (uint64_t seed = 0; seed < 50; seed++) {
        struct simulated_job job = {
            .seed = seed, .size = 4, .is_lockstep = false, .step_time = 0.2, .noise = 0.3};
        begin(&job);
        run(&job, 0, 30);
        for (int i = 0; i < job.size; i++)
            named += job.ranks[i].reports;
        end(&job);
    }
    assert_in_range(named, 0, 5);
}

TEST(a_lag_that_the_network_could_explain_names_nobody)
{
    struct simulated_job job = {.seed = 1,
                                .size = 2,
                                .is_lockstep = true,
                                .step_time = 0.005,
                                .slow_rank = 1,
                                .slowness = 2};
    begin(&job);
    run(&job, 0, 20);
    assert_reports(&job, 0);
    end(&job);
}

TEST(one_is_found_among_16384)
{
    struct simulated_job job = {.seed = 1,
                                .size = 16384,
                                .is_lockstep = true,
                                .step_time = 0.15,
                                .noise = 0.3,
                                .slow_rank = 12345,
                                .slowness = 1};
    begin(&job);
    run(&job, 0, 2);
    assert_reports(&job, 1);
    end(&job);
}

TEST(a_rank_that_starts_again_or_goes_is_forgotten)
{
    struct simulated_job job = {
        .seed = 1, .size = 3, .is_lockstep = true, .step_time = 0.1, .slow_rank = 2, .slowness = 1};
    begin(&job);
    run(&job, 0, 3);
    assert_int_equal(job.late_count, 1);
    for (int i = 0; i < job.size; i++)
        job.ranks[i].file = (struct heartbeat_file){0};
    run(&job, 0, 1);
    assert_int_equal(job.late_count, 0);
    run(&job, 0, 1);
    assert_reports(&job, 2);
    job.size = 2;
    job.slow_rank = 0;
    job.slowness = 0;
    run(&job, 0, 1);
    assert_int_equal(job.late_count, 0);
    end(&job);
}

TEST(nonsense_is_ignored)
{
    static const char *const texts[] = {
        "null", "[1, {}, {\"rank\": -1}, {\"rank\": 1e99}, {\"rank\": 0, \"beats\": []}]",
        ("[{\"rank\": 0, \"beats\": {\"count\": 1, \"arrivals\": [1, 9, 0, 5]}},"
         " {\"rank\": 0, \"beats\": {\"count\": 1, \"arrivals\": [1, 900, 0, 500, 3]}},"
         " {\"rank\": 1, \"delay\": 1e308, \"beats\": {\"count\": 1}},"
         " {\"rank\": 2, \"beats\": {\"count\": 1, \"step\": -9223372036854775808,"
         "  \"arrivals\": [9223372036854775807, -9223372036854775808, 1, 0, 1, 0]}}]")};
    struct straggler_detector *detector = straggler_detector_new();
    for (size_t i = 0; i < COUNT_OF(texts); i++) {
        const struct straggler *late;
        json_t *ranks = json_loads(texts[i], JSON_DECODE_ANY, NULL);
        assert_non_null(ranks);
        assert_int_equal(straggler_detector_update(detector, ranks, &late), 0);
        json_decref(ranks);
    }
    straggler_detector_free(detector);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_late_rank_is_described),
        cmocka_unit_test(a_slow_rank_among_free_ones_is_described),
        cmocka_unit_test(each_episode_is_reported_once_and_names_that_rank_alone),
        cmocka_unit_test(noise_and_one_slow_step_name_nobody),
        cmocka_unit_test(free_ranks_that_begin_together_and_drift_are_seldom_taken_for_late),
        cmocka_unit_test(a_lag_that_the_network_could_explain_names_nobody),
        cmocka_unit_test(one_is_found_among_16384),
        cmocka_unit_test(a_rank_that_starts_again_or_goes_is_forgotten),
        cmocka_unit_test(nonsense_is_ignored),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
