/* Membership under faults. The simulation checks its promises at every plan and start: one
 * membership for each generation, no rank twice, survivors in order, and one generation at a time.
 */
#include "testing.h"

#include "job/topic.h"
#include "simulation/cluster.h"

#include <stdlib.h>

enum {
    SCHEDULES = 1500, /* for each topology */
    FAULTS = 24,
    /* A lease that ends, a wait for the unheard, slow workers, and a last call, with room to spare.
     */
    RECOVERY_TIME = 12 * NODE_TIMEOUT,
};

#define HUNG                        \
    ((struct message){MESSAGE_HUNG, \
                      .document = "{\"cause\":{\"node_rank\":1},\"hang\":{\"is_clear\":true}}"})

static void boot_all(struct cluster *cluster)
{
    for (int i = 0; i < cluster->machine_count; i++)
        machine_boot(&cluster->machines[i]);
    if (cluster->topology == COORDINATOR_ALONE)
        machine_boot(&cluster->machines[HEAD]);
}

static void disturb(struct cluster *cluster)
{
    int choices = cluster->machine_count + (cluster->topology == COORDINATOR_ALONE);
    millis index = cluster_chance(cluster, choices);
    struct machine *machine = &cluster->machines[index == cluster->machine_count ? HEAD : index];
    bool elastic = cluster->terms.min_nodes < cluster->terms.max_nodes;
    millis fault = cluster_chance(cluster, 19);
    if (fault < 2)
        machine_kill(machine, fault == 1);
    else if (fault < 4)
        machine->cut_off = !machine->cut_off;
    else if (fault == 4)
        machine->cut_off_etcd = !machine->cut_off_etcd;
    else if (fault == 5)
        machine->stalled_until = cluster->now + cluster_chance(cluster, 2 * NODE_TIMEOUT);
    else if (fault < 8)
        machine_reset_connection(machine, fault == 6 ? NODE_SIDE : COORDINATOR_SIDE);
    else if (fault == 8)
        machine_fail_worker(machine);
    else if (fault == 9 && (elastic || cluster->terms.replaceable))
        machine_terminate(machine);
    else if (fault == 10)
        cluster->loss_percent = (int)cluster_chance(cluster, 50);
    else if (fault == 11)
        machine_send(machine, HUNG);
    else if (fault == 12)
        machine_send(machine, (struct message){MESSAGE_ORDER, .value = ORDER_RESTART});
    else if (fault == 13)
        machine_send(machine, (struct message){MESSAGE_ASK});
    else if (fault == 14 && cluster_chance(cluster, 2))
        machine_break_gpu(machine);
    else
        boot_all(cluster);
}

static void recover_and_finish(struct cluster *cluster)
{
    cluster->loss_percent = 0;
    for (int i = 0; i < MOST_MACHINES; i++) {
        cluster->machines[i].cut_off = cluster->machines[i].cut_off_etcd = false;
        if (*cluster->machines[i].member.unfitness) /* to be repaired */
            machine_kill(&cluster->machines[i], false);
    }
    /* As a scheduler would start again whatever exits. */
    for (int round = 0; round < 6; round++) {
        boot_all(cluster);
        cluster_run(cluster, round < 5 ? NODE_TIMEOUT : RECOVERY_TIME);
    }
    CHECK(cluster, cluster_working(cluster) == cluster->terms.max_nodes);
    for (int i = 0; i < cluster->machine_count; i++)
        machine_finish_workers(&cluster->machines[i]);
    cluster_run(cluster, 1000);
    for (int i = 0; i < cluster->machine_count; i++)
        CHECK(cluster, cluster->machines[i].status == 0);
}

static struct cluster *random_cluster(uint64_t seed, enum topology topology)
{
    uint64_t shape = seed;
    int machines = 2 + (int)pick(&shape, HEAD - 1);
    int max = 2 + (int)pick(&shape, (unsigned)machines - 1);
    int min = 1 + (int)pick(&shape, (unsigned)max);
    struct cluster *cluster = cluster_new(seed, topology, machines, min, max);
    cluster->ranks_are_given = min == machines && pick(&shape, 2);
    cluster->terms.replaceable = pick(&shape, 3) == 0;
    return cluster;
}

/* Returns in how many schedules some coordinator began a new job. */
static int run_schedules(enum topology topology)
{
    const char *wanted = getenv("SCHEDULES");
    int schedules = wanted ? (int)strtol(wanted, NULL, 10) : 0;
    schedules = schedules > 0 ? schedules : SCHEDULES;
    int forgetful = 0;
    long starts = 0;
    for (int seed = 0; seed < schedules; seed++) {
        struct cluster *cluster = random_cluster((uint64_t)seed, topology);
        boot_all(cluster);
        for (int fault = 0; fault < FAULTS; fault++) {
            static const int paces[] = {30, 300, NODE_TIMEOUT / 2, 2 * NODE_TIMEOUT};
            cluster_run(cluster, cluster_chance(cluster, paces[cluster_chance(cluster, 4)]));
            disturb(cluster);
        }
        recover_and_finish(cluster);
        forgetful += cluster->forgot;
        starts += cluster->starts;
        cluster_free(cluster);
    }
    print_message("%d schedules, %ld starts of a node, %d new jobs\n", schedules, starts,
                  forgetful);
    assert_true(starts > 8L * schedules);
    return forgetful * 100 / schedules;
}

TEST(promises_hold_under_a_coordinator_that_runs_alone)
{
    assert_true(run_schedules(COORDINATOR_ALONE) < 25);
}

TEST(promises_hold_under_a_coordinator_in_a_launcher)
{
    assert_true(run_schedules(COORDINATOR_HOSTED) < 40);
}

TEST(promises_hold_without_exception_under_an_elected_coordinator)
{
    assert_int_equal(run_schedules(COORDINATOR_ELECTED), 0);
}

static struct cluster *running_cluster(enum topology topology, int machines, int min, int max)
{
    struct cluster *cluster = cluster_new(1, topology, machines, min, max);
    cluster->exits_are_quick = true;
    boot_all(cluster);
    cluster_run(cluster, 1000);
    assert_int_equal(cluster_working(cluster), max);
    return cluster;
}

TEST(a_killed_node_is_not_waited_for_and_one_that_is_cut_off_is)
{
    struct cluster *cluster = running_cluster(COORDINATOR_HOSTED, 3, 1, 3);
    const struct placement *first = &cluster->machines[0].placement;
    machine_kill(&cluster->machines[2], false);
    cluster_run(cluster, 500);
    assert_int_equal(cluster_working(cluster), 2);
    assert_int_equal(first->generation, 1);
    cluster->machines[1].cut_off = true;
    cluster_run(cluster, NODE_TIMEOUT * 85 / 100);
    assert_false(cluster->machines[1].working);
    assert_int_equal(first->generation, 1);
    cluster_run(cluster, NODE_TIMEOUT * 20 / 100);
    assert_int_equal(first->generation, 2);
    assert_int_equal(first->restarts, 0);
    cluster_free(cluster);
}

TEST(an_elected_coordinator_that_is_killed_is_replaced_at_once)
{
    struct cluster *cluster = running_cluster(COORDINATOR_ELECTED, 3, 2, 3);
    machine_kill(cluster->etcd.holder, false);
    cluster_run(cluster, 1500);
    assert_int_equal(cluster_working(cluster), 2);
    assert_int_equal(cluster->etcd.record.generation, 1);
    cluster_free(cluster);
}

TEST(a_rank_may_outlive_the_others_for_a_day_while_a_newcomer_waits)
{
    struct cluster *cluster = cluster_new(1, COORDINATOR_HOSTED, 3, 2, 3);
    machine_boot(&cluster->machines[0]);
    machine_boot(&cluster->machines[1]);
    cluster_run(cluster, NODE_TIMEOUT);
    machine_finish_workers(&cluster->machines[0]);
    machine_boot(&cluster->machines[2]);
    cluster_run(cluster, 24 * 3600 * 1000);
    assert_int_equal(cluster_working(cluster), 1);
    machine_finish_workers(&cluster->machines[1]);
    cluster_run(cluster, 1000);
    for (int i = 0; i < 3; i++)
        assert_int_equal(cluster->machines[i].status, 0);
    assert_int_equal(cluster->starts, 2);
    cluster_free(cluster);
}

TEST(a_long_wait_is_told_in_plain_digits)
{
    struct cluster *cluster = cluster_new(1, COORDINATOR_HOSTED, 2, 2, 2);
    machine_boot(&cluster->machines[0]);
    cluster_run(cluster, 24 * 3600 * 1000);
    assert_string_equal(cluster->machines[0].last_words,
                        "timed out after 10000 s (--join-timeout): 1 of 2 nodes joined");
    cluster_free(cluster);
}

/* A fixed job with no restart, whose first `max` machines have started it. */
static struct cluster *strict_cluster(enum topology topology, int machines, int max)
{
    struct cluster *cluster = cluster_new(1, topology, machines, max, max);
    cluster->terms.restarts.max_restarts = 0;
    cluster->exits_are_quick = true;
    if (topology == COORDINATOR_ALONE)
        machine_boot(&cluster->machines[HEAD]);
    for (int i = 0; i < machines; i++) {
        machine_boot(&cluster->machines[i]);
        cluster_run(cluster, 500);
    }
    assert_int_equal(cluster_working(cluster), max);
    return cluster;
}

static void expect_work_after(struct cluster *cluster, millis duration, int nodes)
{
    cluster_run(cluster, duration);
    assert_int_equal(cluster_working(cluster), nodes);
    for (int i = 0; i < cluster->machine_count; i++)
        assert_true(!cluster->machines[i].working || cluster->machines[i].placement.restarts == 0);
}

TEST(a_spare_replaces_an_elected_coordinator_for_nothing)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_ELECTED, 3, 2);
    machine_kill(cluster->etcd.holder, false);
    expect_work_after(cluster, 2000, 2);
    cluster_free(cluster);
}

TEST(a_node_that_was_replaced_becomes_a_spare_itself)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_ALONE, 3, 2);
    cluster->machines[1].cut_off = true;
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 2);
    cluster->machines[1].cut_off = false;
    cluster_run(cluster, 2000);
    machine_kill(&cluster->machines[2], false);
    expect_work_after(cluster, 2000, 2);
    cluster_free(cluster);
}

TEST(a_coordinator_that_stalls_or_is_cut_off_blames_no_node)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_ALONE, 2, 2);
    cluster->machines[HEAD].stalled_until = cluster->now + NODE_TIMEOUT * 75 / 100;
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 2);
    cluster->machines[HEAD].cut_off = true;
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 0);
    cluster->machines[HEAD].cut_off = false;
    expect_work_after(cluster, 2000, 2);
    cluster_free(cluster);
}

TEST(both_sides_of_a_stall_and_a_spare_exit_alike)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_HOSTED, 2, 2);
    cluster->machines[1].stalled_until = cluster->now + NODE_TIMEOUT * 70 / 100;
    cluster_run(cluster, NODE_TIMEOUT);
    assert_true(cluster->machines[0].status == 124 && cluster->machines[1].status == 124);
    cluster_free(cluster);
    cluster = strict_cluster(COORDINATOR_HOSTED, 3, 2);
    machine_kill(&cluster->machines[0], false);
    cluster_run(cluster, 1000);
    assert_true(cluster->machines[1].status == 125 && cluster->machines[2].status == 125);
    cluster_free(cluster);
}

TEST(a_node_that_the_job_can_do_without_outlives_its_connection)
{
    for (enum side side = NODE_SIDE; side <= COORDINATOR_SIDE; side++) {
        struct cluster *cluster = strict_cluster(COORDINATOR_HOSTED, 3, 2);
        machine_finish_workers(&cluster->machines[1]);
        cluster_run(cluster, 1000);
        machine_reset_connection(&cluster->machines[1], side);
        machine_reset_connection(&cluster->machines[2], side);
        expect_work_after(cluster, 2 * NODE_TIMEOUT, 1);
        machine_finish_workers(&cluster->machines[0]);
        cluster_run(cluster, 1000);
        for (int i = 0; i < 3; i++)
            assert_int_equal(cluster->machines[i].status, 0);
        cluster_free(cluster);
    }
}

TEST(a_node_left_from_a_failed_job_does_not_fail_the_next)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_ALONE, 2, 2);
    cluster->machines[1].cut_off = true;
    cluster_run(cluster, 2 * NODE_TIMEOUT);
    assert_int_equal(cluster->machines[0].status, 124);
    cluster->machines[1].cut_off = false;
    boot_all(cluster);
    cluster_run(cluster, 2 * NODE_TIMEOUT);
    assert_int_equal(cluster->machines[1].status, 125);
    boot_all(cluster);
    expect_work_after(cluster, 1000, 2);
    cluster_free(cluster);
}

TEST(a_shutdown_that_reaches_the_worker_first_is_a_departure)
{
    for (int killed = 0; killed < 2; killed++) {
        struct cluster *cluster = running_cluster(COORDINATOR_HOSTED, 2, 1, 2);
        struct machine *leaver = &cluster->machines[1];
        machine_fail_worker(leaver);
        leaver->testimony.status = 143;
        leaver->workers_exit_at += killed ? NODE_TIMEOUT : 0;
        cluster_run(cluster, 400);
        millis exit_at = leaver->workers_exit_at;
        machine_terminate(leaver);
        leaver->workers_exit_at = exit_at;
        cluster_run(cluster, 3000);
        machine_kill(leaver, false);
        expect_work_after(cluster, 1000, 1);
        cluster_free(cluster);
    }
}

TEST(a_coordinating_node_that_is_set_aside_goes_on_coordinating)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_HOSTED, 3, 2);
    machine_break_gpu(&cluster->machines[0]);
    expect_work_after(cluster, 5 * NODE_TIMEOUT, 2);
    assert_true(cluster->machines[0].alive && !cluster->machines[0].working);
    machine_finish_workers(&cluster->machines[1]);
    machine_finish_workers(&cluster->machines[2]);
    cluster_run(cluster, 1000);
    for (int i = 0; i < 3; i++)
        assert_int_equal(cluster->machines[i].status, 0);
    cluster_free(cluster);
}

TEST(a_new_coordinator_is_told_who_was_set_aside)
{
    struct cluster *cluster = running_cluster(COORDINATOR_ALONE, 3, 1, 3);
    machine_break_gpu(&cluster->machines[1]);
    expect_work_after(cluster, 1000, 2);
    machine_kill(&cluster->machines[HEAD], false);
    machine_boot(&cluster->machines[HEAD]);
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 2);
    assert_false(cluster->machines[1].working);
    cluster_free(cluster);
}

TEST(a_restart_on_request_is_free_and_a_hang_is_not)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_HOSTED, 2, 2);
    machine_send(&cluster->machines[1], (struct message){MESSAGE_ORDER, .value = ORDER_RESTART});
    expect_work_after(cluster, 1000, 2);
    assert_int_equal(cluster->machines[0].placement.generation, 1);
    machine_send(&cluster->machines[0], HUNG);
    cluster_run(cluster, 1000);
    assert_true(cluster->machines[0].status == 124 && cluster->machines[1].status == 124);
    cluster_free(cluster);
}

/* If it were, it would resign, and its successor would wait for no lease. */
TEST(a_coordinator_is_not_idle_before_it_has_recalled_a_generation_that_may_run)
{
    for (int leases_are_out = 0; leases_are_out < 2; leases_are_out++) {
        struct coordinator_setup setup = {.hosted = true,
                                          .has_record = true,
                                          .record = {.generation = 3, .nodes = 2},
                                          .leases_are_out = leases_are_out};
        struct coordinator *coordinator = coordinator_new(&setup, 0);
        assert_int_equal(coordinator_is_idle(coordinator), leases_are_out);
        coordinator_free(coordinator);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(promises_hold_under_a_coordinator_that_runs_alone),
        cmocka_unit_test(promises_hold_under_a_coordinator_in_a_launcher),
        cmocka_unit_test(promises_hold_without_exception_under_an_elected_coordinator),
        cmocka_unit_test(a_killed_node_is_not_waited_for_and_one_that_is_cut_off_is),
        cmocka_unit_test(an_elected_coordinator_that_is_killed_is_replaced_at_once),
        cmocka_unit_test(a_rank_may_outlive_the_others_for_a_day_while_a_newcomer_waits),
        cmocka_unit_test(a_long_wait_is_told_in_plain_digits),
        cmocka_unit_test(a_spare_replaces_an_elected_coordinator_for_nothing),
        cmocka_unit_test(a_node_that_was_replaced_becomes_a_spare_itself),
        cmocka_unit_test(a_coordinator_that_stalls_or_is_cut_off_blames_no_node),
        cmocka_unit_test(both_sides_of_a_stall_and_a_spare_exit_alike),
        cmocka_unit_test(a_node_that_the_job_can_do_without_outlives_its_connection),
        cmocka_unit_test(a_node_left_from_a_failed_job_does_not_fail_the_next),
        cmocka_unit_test(a_shutdown_that_reaches_the_worker_first_is_a_departure),
        cmocka_unit_test(a_coordinating_node_that_is_set_aside_goes_on_coordinating),
        cmocka_unit_test(a_new_coordinator_is_told_who_was_set_aside),
        cmocka_unit_test(a_restart_on_request_is_free_and_a_hang_is_not),
        cmocka_unit_test(
            a_coordinator_is_not_idle_before_it_has_recalled_a_generation_that_may_run),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
