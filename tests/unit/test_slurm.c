#include "testing.h"

#include "base/text.h"
#include "submit/slurm/roll.h"
#include "submit/slurm/standing.h"
#include "submit/slurm/wishes.h"

static struct arena arena;

static const struct slurm_job job = {{&arena, "/nonexistent"}, {"train-abcdefgh", "12", NULL}, 2};

TEST(sbatch_gives_a_number_and_maybe_a_cluster)
{
    struct ticket ticket;
    assert_true(ticket_parse(&arena, "Welcome!\r\n2 days to the upgrade\n4711;east\r\n", &ticket));
    assert_string_equal(ticket.number, "4711");
    assert_string_equal(ticket.cluster, "east");
    assert_true(ticket_parse(&arena, "12\n", &ticket));
    assert_null(ticket.cluster);
    assert_false(ticket_parse(&arena, "", &ticket));
    assert_false(ticket_parse(&arena, "slurm 22.05\n12x\n;a\n", &ticket));
}

static struct sighting seen(const char *output)
{
    struct sighting sighting;
    assert_true(sighting_parse(&arena, output, &job.ticket, &sighting));
    return sighting;
}

TEST(only_our_own_job_is_seen)
{
    struct sighting ours = seen("CLUSTER: east\n12|REVOKED|0|0|1|N/A||None|train-abcdefgh|x|\n"
                                "12|RUNNING|0|3|0|2026-01-02T03:04:05|n[1-2]|None|renamed|/a|\n"
                                "b/train-abcdefgh/batch.sh|\n");
    assert_true(ours.is_known && ours.is_preempted && !ours.may_requeue);
    assert_int_equal(ours.restarts, 3);
    assert_string_equal(ours.nodes, "n[1-2]");
    assert_false(seen("").is_known);
    assert_false(seen("12|RUNNING|0|0|1|N/A|n1|None|other|/other.sh|\n").is_known);
    assert_false(seen("112|RUNNING|0|0|1|N/A|n1|None|train-abcdefgh|x|\n").is_known);
    assert_false(sighting_parse(&arena, "12|RUNNING\n", &job.ticket, &ours));
}

static struct submission_state standing(const char *state, const char *code, const char *reason)
{
    struct sighting sighting = seen(
        arena_printf(&arena, "12|%s|%s|0|1|N/A|n1|%s|train-abcdefgh|x|\n", state, code, reason));
    return standing_by_sighting(&job, &sighting);
}

TEST(each_end_has_words_and_a_status)
{
    static const struct {
        const char *state, *code;
        int status;
        const char *words;
    } ends[] = {
        {"TIMEOUT", "0", 124, "time limit"},        {"NODE_FAIL", "0", 125, "nodes failed"},
        {"OUT_OF_MEMORY", "253", 137, "of memory"}, {"CANCELLED", "15", 143, "cancelled"},
        {"PREEMPTED", "0", 143, "pre-empted"},      {"FAILED", "1280", 5, "script failed"},
        {"FAILED", "7:0", 7, "script failed"},      {"FAILED", "9", 125, "script failed"},
    };
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        struct submission_state progress = standing(ends[i].state, ends[i].code, "None");
        assert_int_equal(progress.stage, SUBMISSION_ENDED);
        assert_int_equal(progress.status, ends[i].status);
        assert_contains(progress.detail, ends[i].words);
    }
    assert_int_equal(standing("REQUEUE_HOLD", "0", "None").stage, SUBMISSION_QUEUED);
    assert_int_equal(standing("EXPEDITING", "0", "None").stage, SUBMISSION_QUEUED);
    assert_int_equal(standing("SOMETHING_NEW", "0", "None").stage, SUBMISSION_RUNNING);
    assert_contains(standing("PENDING", "0", "PartitionTimeLimit").detail, "may never start");
    assert_string_equal(standing("PENDING", "0", "Licenses").detail, "Licenses");
}

TEST(an_outcome_counts_once_it_is_whole)
{
    struct outcome_note outcome;
    assert_false(outcome_note_parse(&arena, "14", &outcome));
    assert_false(outcome_note_parse(&arena, "143 it was", &outcome));
    assert_true(outcome_note_parse(&arena, "143 it was cancelled\n0 \n", &outcome));
    assert_int_equal(outcome.status, 143);
    assert_string_equal(outcome.words, "it was cancelled");
}

TEST(memory_needs_a_unit)
{
    static const struct {
        const char *text;
        long long mebibytes;
    } sizes[] = {{"0", 0},       {"512M", 512}, {"1.5Gi", 1536},
                 {"2 gb", 2048}, {"1k", 1},     {"1TiB", 1 << 20}};
    static const char *const wrong[] = {"",     "4096", "G",      "-1G", "1e3M",
                                        "0x1G", "4Gx",  "1.2.3G", "nanG"};
    long long mebibytes;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        assert_true(wishes_parse_memory(sizes[i].text, &mebibytes));
        assert_int_equal(mebibytes, sizes[i].mebibytes);
    }
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_false(wishes_parse_memory(wrong[i], &mebibytes));
}

static void tell(struct roll *roll, int node, const char *news)
{
    assert_true(roll_hear(roll, arena_printf(&arena, "lb %d n%d %s", node, node, news)));
}

static void let_fall_silent(struct roll *roll, int node)
{
    tell(roll, node, "alive");
    for (int pulse = 0; pulse <= PULSES_OF_PATIENCE; pulse++) {
        for (int other = 0; other < roll->count; other++)
            if (other != node && roll->nodes[other].state != ROLL_SILENT)
                tell(roll, other, "alive");
        roll_pulse(roll);
    }
}

TEST(an_elastic_job_goes_on_while_it_has_enough_nodes)
{
    struct roll roll = roll_begin(&arena, &(struct node_job){.topology = {3, 2}}, 3);
    assert_false(roll_hear(&roll, "a prolog's line"));
    assert_false(roll_hear(&roll, "lb 3 n3 alive"));
    let_fall_silent(&roll, 2);
    tell(&roll, 2, "alive");
    tell(&roll, 1, "ended 143");
    assert_false(roll.is_decided);
    let_fall_silent(&roll, 2);
    assert_int_equal(roll.outcome.status, 125);
    assert_contains(roll.outcome.words, "node 2 (n2) was lost");
    assert_ptr_equal(roll_first_left(&roll), &roll.nodes[0]);
}

TEST(only_etcd_lets_a_job_do_without_its_first_launcher)
{
    for (int etcd = 0; etcd < 2; etcd++) {
        struct roll roll =
            roll_begin(&arena, &(struct node_job){.topology = {2, 1}, .uses_etcd = etcd}, 2);
        tell(&roll, 0, "killed");
        assert_int_equal(roll.is_decided, !etcd);
    }
}

TEST(a_node_that_never_starts_is_waited_for_only_while_the_job_may_run)
{
    struct roll roll = roll_begin(&arena, &(struct node_job){.topology = {2, 2}}, 2);
    for (int pulse = 0; pulse < 5 * PULSES_OF_PATIENCE; pulse++)
        roll_pulse(&roll);
    assert_false(roll.is_decided);
    tell(&roll, 0, "ended 124");
    for (int pulse = 0; pulse <= PULSES_OF_PATIENCE; pulse++)
        roll_pulse(&roll);
    assert_null(roll_first_left(&roll));
    assert_int_equal(roll.outcome.status, 124);
}

/* Launchers that meet agree on success, and those that do not must each have it. */
TEST(however_the_nodes_end_the_job_is_decided)
{
    static const char *const ends[] = {"ended 0", "ended 0", "ended 5", "killed", "unfit"};
    for (uint64_t round = 0; round < 2000; round++) {
        uint64_t seed = round;
        int nodes = 1 + (int)pick(&seed, 5), first = (int)pick(&seed, 5), succeeded = 0;
        struct node_job plan = {.topology = {nodes, nodes}, .lists_nodes = pick(&seed, 2)};
        if (!plan.lists_nodes)
            plan.topology.min_nodes -= (int)pick(&seed, (unsigned)nodes);
        struct roll roll = roll_begin(&arena, &plan, nodes);
        for (int i = 0; i < nodes; i++) {
            unsigned how = pick(&seed, COUNT_OF(ends) + 1);
            succeeded += how < 2;
            if (how < COUNT_OF(ends))
                tell(&roll, (first + i) % nodes, ends[how]);
            else
                let_fall_silent(&roll, (first + i) % nodes);
        }
        assert_true(roll.is_decided);
        assert_null(roll_first_left(&roll));
        assert_int_equal(roll.outcome.status == 0,
                         plan.lists_nodes ? succeeded == nodes : succeeded > 0);
        arena_free(&arena);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sbatch_gives_a_number_and_maybe_a_cluster),
        cmocka_unit_test(only_our_own_job_is_seen),
        cmocka_unit_test(each_end_has_words_and_a_status),
        cmocka_unit_test(an_outcome_counts_once_it_is_whole),
        cmocka_unit_test(memory_needs_a_unit),
        cmocka_unit_test(an_elastic_job_goes_on_while_it_has_enough_nodes),
        cmocka_unit_test(only_etcd_lets_a_job_do_without_its_first_launcher),
        cmocka_unit_test(a_node_that_never_starts_is_waited_for_only_while_the_job_may_run),
        cmocka_unit_test(however_the_nodes_end_the_job_is_decided),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
