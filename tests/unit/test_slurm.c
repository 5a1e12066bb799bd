#include "testing.h"

#include "base/text.h"
#include "submit/slurm/job_state.h"
#include "submit/slurm/node_table.h"
#include "submit/slurm/options.h"

static struct arena arena;

static const struct slurm_job job = {
    .dir = {&arena, "/nonexistent"}, .id = {.id = "train-abcdefgh", .number = "12"}, .nodes = 2};

TEST(sbatch_gives_a_number_and_maybe_a_cluster)
{
    struct slurm_job_id id;
    assert_true(sbatch_parse(&arena, "Welcome!\r\n2 days to the upgrade\n4711;east\r\n", &id));
    assert_string_equal(id.number, "4711");
    assert_string_equal(id.cluster, "east");
    assert_true(sbatch_parse(&arena, "12\n", &id));
    assert_null(id.cluster);
    assert_false(sbatch_parse(&arena, "", &id));
    assert_false(sbatch_parse(&arena, "slurm 22.05\n12x\n;a\n", &id));
}

static struct slurm_job_info parsed(const char *output)
{
    struct slurm_job_info info;
    assert_true(squeue_parse(&arena, output, &job.id, &info));
    return info;
}

TEST(only_our_own_job_is_seen)
{
    struct slurm_job_info ours =
        parsed("CLUSTER: east\n12|REVOKED|0|0|1|N/A||None|train-abcdefgh|x|\n"
               "12|RUNNING|0|3|0|2026-01-02T03:04:05|n[1-2]|None|renamed|/a|\n"
               "b/train-abcdefgh/batch.sh|\n");
    assert_true(ours.is_known && ours.is_preempted && !ours.may_requeue);
    assert_int_equal(ours.restarts, 3);
    assert_string_equal(ours.nodes, "n[1-2]");
    assert_false(parsed("").is_known);
    assert_false(parsed("12|RUNNING|0|0|1|N/A|n1|None|other|/other.sh|\n").is_known);
    assert_false(parsed("112|RUNNING|0|0|1|N/A|n1|None|train-abcdefgh|x|\n").is_known);
    assert_false(squeue_parse(&arena, "12|RUNNING\n", &job.id, &ours));
}

static struct submission_state state_for(const char *state, const char *code, const char *reason)
{
    struct slurm_job_info info = parsed(
        arena_printf(&arena, "12|%s|%s|0|1|N/A|n1|%s|train-abcdefgh|x|\n", state, code, reason));
    return slurm_job_state_from_info(&job, &info);
}

TEST(each_end_has_a_reason_and_a_status)
{
    static const struct {
        const char *state, *code;
        int status;
        const char *reason;
    } ends[] = {
        {"TIMEOUT", "0", 124, "time limit"},        {"NODE_FAIL", "0", 125, "nodes failed"},
        {"OUT_OF_MEMORY", "253", 137, "of memory"}, {"CANCELLED", "15", 143, "cancelled"},
        {"PREEMPTED", "0", 143, "pre-empted"},      {"FAILED", "1280", 5, "script failed"},
        {"FAILED", "7:0", 7, "script failed"},      {"FAILED", "9", 125, "script failed"},
    };
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        struct submission_state result = state_for(ends[i].state, ends[i].code, "None");
        assert_int_equal(result.stage, SUBMISSION_ENDED);
        assert_int_equal(result.status, ends[i].status);
        assert_contains(result.detail, ends[i].reason);
    }
    assert_int_equal(state_for("REQUEUE_HOLD", "0", "None").stage, SUBMISSION_QUEUED);
    assert_int_equal(state_for("EXPEDITING", "0", "None").stage, SUBMISSION_QUEUED);
    assert_int_equal(state_for("SOMETHING_NEW", "0", "None").stage, SUBMISSION_RUNNING);
    assert_contains(state_for("PENDING", "0", "PartitionTimeLimit").detail, "may never start");
    assert_string_equal(state_for("PENDING", "0", "Licenses").detail, "Licenses");
}

TEST(an_outcome_counts_once_it_is_whole)
{
    struct slurm_outcome outcome;
    assert_false(slurm_outcome_parse(&arena, "14", &outcome));
    assert_false(slurm_outcome_parse(&arena, "143 it was", &outcome));
    assert_true(slurm_outcome_parse(&arena, "143 it was cancelled\n0 \n", &outcome));
    assert_int_equal(outcome.status, 143);
    assert_string_equal(outcome.reason, "it was cancelled");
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
        assert_true(slurm_parse_memory(sizes[i].text, &mebibytes));
        assert_int_equal(mebibytes, sizes[i].mebibytes);
    }
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_false(slurm_parse_memory(wrong[i], &mebibytes));
}

static void report(struct node_table *table, int node, const char *state)
{
    assert_true(node_table_receive(table, arena_printf(&arena, "lb %d n%d %s", node, node, state)));
}

static void let_fall_silent(struct node_table *table, int node)
{
    report(table, node, "alive");
    for (int tick = 0; tick <= MAX_MISSED_HEARTBEATS; tick++) {
        for (int other = 0; other < table->count; other++)
            if (other != node && table->nodes[other].state != NODE_SILENT)
                report(table, other, "alive");
        node_table_tick(table);
    }
}

TEST(an_elastic_job_goes_on_while_it_has_enough_nodes)
{
    struct node_table table = node_table_new(&arena, &(struct node_job){.topology = {3, 2}}, 3);
    assert_false(node_table_receive(&table, "a prolog's line"));
    assert_false(node_table_receive(&table, "lb 3 n3 alive"));
    let_fall_silent(&table, 2);
    report(&table, 2, "alive");
    report(&table, 1, "ended 143");
    assert_false(table.is_decided);
    let_fall_silent(&table, 2);
    assert_int_equal(table.outcome.status, 125);
    assert_contains(table.outcome.reason, "node 2 (n2) was lost");
    assert_ptr_equal(node_table_first_running(&table), &table.nodes[0]);
}

TEST(only_etcd_lets_a_job_do_without_its_first_launcher)
{
    for (int etcd = 0; etcd < 2; etcd++) {
        struct node_table table =
            node_table_new(&arena, &(struct node_job){.topology = {2, 1}, .uses_etcd = etcd}, 2);
        report(&table, 0, "killed");
        assert_int_equal(table.is_decided, !etcd);
    }
}

TEST(a_node_that_never_starts_is_waited_for_only_while_the_job_may_run)
{
    struct node_table table = node_table_new(&arena, &(struct node_job){.topology = {2, 2}}, 2);
    for (int tick = 0; tick < 5 * MAX_MISSED_HEARTBEATS; tick++)
        node_table_tick(&table);
    assert_false(table.is_decided);
    report(&table, 0, "ended 124");
    for (int tick = 0; tick <= MAX_MISSED_HEARTBEATS; tick++)
        node_table_tick(&table);
    assert_null(node_table_first_running(&table));
    assert_int_equal(table.outcome.status, 124);
}

/* Launchers with a coordinator agree on success, and those with none must each have it. */
TEST(however_the_nodes_end_the_job_is_decided)
{
    static const char *const ends[] = {"ended 0", "ended 0", "ended 5", "killed", "unfit"};
    for (uint64_t round = 0; round < 2000; round++) {
        uint64_t seed = round;
        int nodes = 1 + (int)pick(&seed, 5), first = (int)pick(&seed, 5), succeeded = 0;
        struct node_job plan = {.topology = {nodes, nodes}, .lists_nodes = pick(&seed, 2)};
        if (!plan.lists_nodes)
            plan.topology.min_nodes -= (int)pick(&seed, (unsigned)nodes);
        struct node_table table = node_table_new(&arena, &plan, nodes);
        for (int i = 0; i < nodes; i++) {
            unsigned how = pick(&seed, COUNT_OF(ends) + 1);
            succeeded += how < 2;
            if (how < COUNT_OF(ends))
                report(&table, (first + i) % nodes, ends[how]);
            else
                let_fall_silent(&table, (first + i) % nodes);
        }
        assert_true(table.is_decided);
        assert_null(node_table_first_running(&table));
        assert_int_equal(table.outcome.status == 0,
                         plan.lists_nodes ? succeeded == nodes : succeeded > 0);
        arena_free(&arena);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(sbatch_gives_a_number_and_maybe_a_cluster),
        cmocka_unit_test(only_our_own_job_is_seen),
        cmocka_unit_test(each_end_has_a_reason_and_a_status),
        cmocka_unit_test(an_outcome_counts_once_it_is_whole),
        cmocka_unit_test(memory_needs_a_unit),
        cmocka_unit_test(an_elastic_job_goes_on_while_it_has_enough_nodes),
        cmocka_unit_test(only_etcd_lets_a_job_do_without_its_first_launcher),
        cmocka_unit_test(a_node_that_never_starts_is_waited_for_only_while_the_job_may_run),
        cmocka_unit_test(however_the_nodes_end_the_job_is_decided),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
