/* Membership under faults. The simulation checks its invariants at every plan and start: one
 * membership for each generation, no rank twice, survivors in order, and one generation at a time.
 */
#include "testing.h"

#include "job/query.h"
#include "rendezvous/etcd/leader_lease.h"
#include "simulation/cluster.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    SCHEDULES = 1500, /* for each topology */
    FAULTS = 24,
    /* A lease that ends, a wait for unknown nodes, slow workers, and a last call, with a margin. */
    RECOVERY_TIME = 12 * NODE_TIMEOUT,
};

static const struct failure hang = {.cause = {.worker.node_rank = 1, .reason = REASON_HUNG},
                                    .hang.is_clear = true};

#define HUNG ((struct message){.kind = MESSAGE_HUNG, .hang = &hang})

static void boot_all(struct cluster *cluster)
{
    for (int i = 0; i < cluster->machine_count; i++)
        machine_boot(&cluster->machines[i]);
    if (cluster->topology == COORDINATOR_STANDALONE)
        machine_boot(&cluster->machines[STANDALONE]);
}

static struct machine *any_machine(struct cluster *cluster)
{
    int choices = cluster->machine_count + (cluster->topology == COORDINATOR_STANDALONE);
    millis index = cluster_random(cluster, choices);
    return &cluster->machines[index == cluster->machine_count ? STANDALONE : index];
}

static void inject_fault(struct cluster *cluster)
{
    struct machine *machine = any_machine(cluster);
    bool elastic = cluster->config.min_nodes < cluster->config.max_nodes;
    millis fault = cluster_random(cluster, 19);
    if (fault < 2)
        machine_kill(machine, fault == 1);
    else if (fault < 4)
        machine->cut_off = !machine->cut_off;
    else if (fault == 4)
        machine->cut_off_etcd = !machine->cut_off_etcd;
    else if (fault == 5)
        machine->stalled_until = cluster->now + cluster_random(cluster, 2 * NODE_TIMEOUT);
    else if (fault < 8)
        machine_reset_connection(machine, fault == 6 ? NODE_SIDE : COORDINATOR_SIDE);
    else if (fault == 8)
        machine_fail_worker(machine);
    else if (fault == 9 && (elastic || cluster->config.replaceable))
        machine_terminate(machine);
    else if (fault == 10)
        cluster->loss_percent = (int)cluster_random(cluster, 50);
    else if (fault == 11)
        machine_send(machine, HUNG);
    else if (fault == 12)
        machine_send(machine, (struct message){MESSAGE_CONTROL, .value = CONTROL_RESTART});
    else if (fault == 13)
        machine_send(machine, (struct message){MESSAGE_QUERY});
    else if (fault == 14 && cluster_random(cluster, 2))
        machine_break_gpu(machine);
    else
        boot_all(cluster);
}

static void recover_and_finish(struct cluster *cluster)
{
    cluster->loss_percent = 0;
    for (int i = 0; i < MAX_MACHINES; i++) {
        cluster->machines[i].cut_off = cluster->machines[i].cut_off_etcd = false;
        if (*cluster->machines[i].member.quarantine_reason) /* to be repaired */
            machine_kill(&cluster->machines[i], false);
    }
    /* As a scheduler would start again whatever exits. */
    for (int round = 0; round < 6; round++) {
        boot_all(cluster);
        cluster_run(cluster, round < 5 ? NODE_TIMEOUT : RECOVERY_TIME);
    }
    CHECK(cluster, cluster_working(cluster) == cluster->config.max_nodes);
    for (int i = 0; i < cluster->machine_count; i++)
        machine_finish_workers(&cluster->machines[i]);
    cluster_run(cluster, 1000);
    for (int i = 0; i < cluster->machine_count; i++)
        CHECK(cluster, cluster->machines[i].status == 0);
}

static struct cluster *random_cluster(uint64_t seed, enum topology topology)
{
    uint64_t shape = seed;
    int machines = 2 + (int)pick(&shape, STANDALONE - 1);
    int max = 2 + (int)pick(&shape, (unsigned)machines - 1);
    int min = 1 + (int)pick(&shape, (unsigned)max);
    struct cluster *cluster = cluster_new(seed, topology, machines, min, max);
    cluster->ranks_are_given = min == machines && pick(&shape, 2);
    cluster->config.replaceable = pick(&shape, 3) == 0;
    cluster->config.sort_by_name = pick(&shape, 2);
    cluster->holds_state = pick(&shape, 2);
    cluster->config.restarts.window = pick(&shape, 2) ? 3 * NODE_TIMEOUT : 0;
    static char sizes[32];
    snprintf(sizes, sizeof sizes, "%d,%d,%d", min,
             min + (int)pick(&shape, (unsigned)(max - min + 1)), max);
    cluster->config.node_sizes = pick(&shape, 2) ? sizes : NULL;
    return cluster;
}

static void run_a_while(struct cluster *cluster)
{
    static const int paces[] = {30, 300, NODE_TIMEOUT / 2, 2 * NODE_TIMEOUT};
    cluster_run(cluster, cluster_random(cluster, paces[cluster_random(cluster, 4)]));
}

static void inject_any_faults(struct cluster *cluster)
{
    millis variant = cluster_random(cluster, 3);
    cluster->timeouts_differ = variant == 1;
    /* What it takes to do without the coordinator's file: no spare, and the usual last call. */
    cluster->loses_disks = variant == 2 && cluster->machine_count == cluster->config.max_nodes;
    if (cluster->loses_disks)
        cluster->config.last_call = NODE_TIMEOUT;
    boot_all(cluster);
    for (int fault = 0; fault < FAULTS; fault++) {
        run_a_while(cluster);
        inject_fault(cluster);
    }
}

/* Until all nodes have a connection, if they can, so that one silence does not run into the next.
 */
static void let_nodes_reconnect(struct cluster *cluster)
{
    for (int waited = 0, apart = 1; apart && waited < NODE_TIMEOUT; waited += 500) {
        apart = 0;
        for (int i = 0; i < cluster->machine_count; i++) {
            const struct wire *wire = cluster->machines[i].wire;
            apart += !wire || !wire->open[NODE_SIDE] || !wire->open[COORDINATOR_SIDE];
        }
        cluster_run(cluster, 500);
    }
}

/* Keeps no machine out of touch for the node time-out. */
static void inject_transient_fault(struct cluster *cluster)
{
    struct machine *machine = any_machine(cluster);
    millis fault = cluster_random(cluster, 5);
    millis length = cluster_random(cluster, NODE_TIMEOUT * 8 / 10);
    if (fault < 2) {
        machine_reset_connection(machine, fault == 0 ? NODE_SIDE : COORDINATOR_SIDE);
    } else if (fault == 2) {
        machine_send(machine, (struct message){MESSAGE_CONTROL, .value = CONTROL_RESTART});
    } else {
        let_nodes_reconnect(cluster);
        machine->cut_off = fault == 3;
        machine->stalled_until = cluster->now + (fault == 3 ? 0 : length);
        cluster_run(cluster, length);
        machine->cut_off = false;
        let_nodes_reconnect(cluster);
    }
}

static void cut_all_off_etcd(struct cluster *cluster, bool is_cut_off)
{
    for (int i = 0; i < cluster->machine_count; i++)
        cluster->machines[i].cut_off_etcd = is_cut_off;
}

/* For all nodes or for one. Those that lose it together need not get it back together. */
static void take_etcd_away(struct cluster *cluster)
{
    millis kind = cluster_random(cluster, 3);
    struct machine *last = any_machine(cluster);
    if (kind > 0)
        let_nodes_reconnect(cluster);
    if (kind < 2) {
        millis lease_left = cluster->etcd.expires_at - cluster->now;
        cut_all_off_etcd(cluster, true);
        run_a_while(cluster);
        if (kind == 0)
            inject_transient_fault(cluster);
        cluster_run(cluster, cluster_random(cluster, 4) ? 0 : 2 * cluster->join_timeout);
        cut_all_off_etcd(cluster, false);
        /* An etcd that has elected a leader renews all leases. */
        if (lease_left > 0 && cluster_random(cluster, 2))
            cluster->etcd.expires_at = cluster->now + NODE_TIMEOUT;
    }
    last->cut_off_etcd = kind > 0;
    run_a_while(cluster);
    last->cut_off_etcd = false;
    let_nodes_reconnect(cluster);
}

/* A job whose nodes all live spends no restart, and so does not fail if it has none. */
static void inject_transient_faults(struct cluster *cluster)
{
    cluster->all_nodes_live = true;
    cluster->join_timeout = 4 * NODE_TIMEOUT;
    cluster->config.restarts.max_restarts = (int)cluster_random(cluster, 2);
    if (cluster_random(cluster, 4)) { /* since only such a job pays for a lost node */
        cluster->config.min_nodes = cluster->config.max_nodes = cluster->machine_count;
        cluster->config.replaceable = false;
    }
    boot_all(cluster);
    let_nodes_reconnect(cluster);
    for (int fault = 0; fault < FAULTS / 2; fault++) {
        if (cluster->topology == COORDINATOR_ELECTED && cluster_random(cluster, 2))
            take_etcd_away(cluster);
        else
            inject_transient_fault(cluster);
        run_a_while(cluster);
    }
    cluster_run(cluster, RECOVERY_TIME);
    for (int i = 0; i < cluster->machine_count; i++)
        CHECK(cluster, cluster->machines[i].alive);
}

static void run_schedules(enum topology topology, void (*inject)(struct cluster *), int share)
{
    const char *wanted = getenv("SCHEDULES");
    int schedules = wanted ? (int)strtol(wanted, NULL, 10) : 0;
    schedules = (schedules > 0 ? schedules : SCHEDULES) / share;
    long starts = 0;
    for (int seed = 0; seed < schedules; seed++) {
        struct cluster *cluster = random_cluster((uint64_t)seed, topology);
        inject(cluster);
        recover_and_finish(cluster);
        starts += cluster->starts;
        cluster_free(cluster);
    }
    print_message("%d schedules, %ld starts of a node\n", schedules, starts);
    assert_true(starts >= 8L * schedules);
}

TEST(invariants_hold_under_a_coordinator_that_runs_alone)
{
    run_schedules(COORDINATOR_STANDALONE, inject_any_faults, 1);
}

TEST(invariants_hold_under_a_coordinator_in_a_launcher)
{
    run_schedules(COORDINATOR_HOSTED, inject_any_faults, 1);
}

TEST(invariants_hold_under_an_elected_coordinator)
{
    run_schedules(COORDINATOR_ELECTED, inject_any_faults, 1);
}

TEST(a_job_whose_nodes_all_live_spends_no_restart)
{
    run_schedules(COORDINATOR_STANDALONE, inject_transient_faults, 15);
    run_schedules(COORDINATOR_HOSTED, inject_transient_faults, 15);
}

TEST(nor_does_it_when_etcd_is_away)
{
    run_schedules(COORDINATOR_ELECTED, inject_transient_faults, 5);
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
    machine_kill(cluster->etcd.leader, false);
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
    assert_string_equal(cluster->machines[0].end_text,
                        "timed out after 10000 s (--join-timeout): 1 of 2 nodes joined");
    cluster_free(cluster);
}

/* A fixed job with no restart, whose first `max` machines have started it. */
static struct cluster *strict_cluster(enum topology topology, int machines, int max)
{
    struct cluster *cluster = cluster_new(1, topology, machines, max, max);
    cluster->config.restarts.max_restarts = 0;
    cluster->exits_are_quick = true;
    if (topology == COORDINATOR_STANDALONE)
        machine_boot(&cluster->machines[STANDALONE]);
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
    machine_kill(cluster->etcd.leader, false);
    expect_work_after(cluster, 2000, 2);
    cluster_free(cluster);
}

TEST(a_node_that_was_replaced_becomes_a_spare_itself)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_STANDALONE, 3, 2);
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
    struct cluster *cluster = strict_cluster(COORDINATOR_STANDALONE, 2, 2);
    cluster->machines[STANDALONE].stalled_until = cluster->now + NODE_TIMEOUT * 75 / 100;
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 2);
    cluster->machines[STANDALONE].cut_off = true;
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 0);
    cluster->machines[STANDALONE].cut_off = false;
    expect_work_after(cluster, 2000, 2);
    cluster_free(cluster);
}

TEST(both_sides_of_a_stall_and_a_spare_exit_alike)
{
    for (int stalled = 0; stalled < 2; stalled++) {
        struct cluster *cluster = strict_cluster(COORDINATOR_HOSTED, 2, 2);
        cluster->machines[stalled].stalled_until = cluster->now + NODE_TIMEOUT * 110 / 100;
        cluster_run(cluster, NODE_TIMEOUT * 120 / 100);
        assert_true(cluster->machines[0].status == 124 && cluster->machines[1].status == 124);
        cluster_free(cluster);
    }
    struct cluster *cluster = strict_cluster(COORDINATOR_HOSTED, 3, 2);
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
    struct cluster *cluster = strict_cluster(COORDINATOR_STANDALONE, 2, 2);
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
        leaver->failure.failure.status = 143;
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

TEST(a_coordinating_node_that_is_quarantined_goes_on_coordinating)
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

TEST(a_new_coordinator_is_told_who_was_quarantined)
{
    struct cluster *cluster = running_cluster(COORDINATOR_STANDALONE, 3, 1, 3);
    machine_break_gpu(&cluster->machines[1]);
    expect_work_after(cluster, 1000, 2);
    machine_kill(&cluster->machines[STANDALONE], false);
    machine_boot(&cluster->machines[STANDALONE]);
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 2);
    assert_false(cluster->machines[1].working);
    cluster_free(cluster);
}

TEST(a_restart_on_request_is_free_and_a_hang_is_not)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_HOSTED, 2, 2);
    machine_send(&cluster->machines[1],
                 (struct message){MESSAGE_CONTROL, .value = CONTROL_RESTART});
    expect_work_after(cluster, 1000, 2);
    assert_int_equal(cluster->machines[0].placement.generation, 1);
    machine_send(&cluster->machines[0], HUNG);
    cluster_run(cluster, 1000);
    assert_true(cluster->machines[0].status == 124 && cluster->machines[1].status == 124);
    cluster_free(cluster);
}

/* Machine 1 trains on, cut off. Machine 0 and the coordinator are killed, and start again. */
static void start_afresh_without_machine_1(struct cluster *cluster)
{
    cluster->machines[1].cut_off = true;
    machine_kill(&cluster->machines[STANDALONE], false);
    machine_kill(&cluster->machines[0], false);
    cluster->machines[STANDALONE].has_file &= !cluster->loses_disks;
    boot_all(cluster);
}

TEST(a_new_coordinator_waits_for_a_node_that_only_its_file_knows_of)
{
    for (enum topology topology = COORDINATOR_STANDALONE; topology <= COORDINATOR_HOSTED;
         topology++) {
        struct cluster *cluster = running_cluster(topology, 2, 1, 2);
        start_afresh_without_machine_1(cluster);
        cluster_run(cluster, NODE_TIMEOUT * 95 / 100);
        assert_false(cluster->machines[0].working);
        expect_work_after(cluster, NODE_TIMEOUT * 10 / 100, 1);
        cluster_free(cluster);
    }
}

TEST(a_job_that_was_killed_outright_starts_again_at_once)
{
    struct cluster *cluster = running_cluster(COORDINATOR_HOSTED, 3, 3, 3);
    for (int i = 0; i < 3; i++)
        machine_kill(&cluster->machines[i], false);
    boot_all(cluster);
    expect_work_after(cluster, 1000, 3);
    assert_int_equal(cluster->machines[0].placement.generation, 0);
    cluster_free(cluster);
}

/* It learns of that from the file, from etcd, or from a node. */
TEST(old_leases_are_waited_out_by_their_own_timeout)
{
    for (enum topology topology = COORDINATOR_STANDALONE; topology <= COORDINATOR_ELECTED;
         topology++) {
        struct cluster *cluster = running_cluster(topology, 3, 1, 3);
        cluster->loses_disks = topology == COORDINATOR_STANDALONE;
        cluster->machines[0].node_timeout = NODE_TIMEOUT / 10;
        cluster->machines[2].member.setup.hello.config.node_timeout = NODE_TIMEOUT / 10;
        cluster->machines[2].node_timeout = NODE_TIMEOUT / 10;
        start_afresh_without_machine_1(cluster);
        cluster_run(cluster, NODE_TIMEOUT * 95 / 100);
        assert_false(cluster->machines[2].working);
        expect_work_after(cluster, NODE_TIMEOUT * 20 / 100, 2);
        cluster_free(cluster);
    }
}

/* Machine 1 comes back from a generation that is not the last, and machine 2 runs the last. */
TEST(with_no_file_a_job_that_is_not_full_waits_out_all_leases)
{
    struct cluster *cluster = cluster_new(1, COORDINATOR_HOSTED, 3, 2, 3);
    cluster->loses_disks = cluster->exits_are_quick = true;
    machine_boot(&cluster->machines[0]);
    machine_boot(&cluster->machines[1]);
    expect_work_after(cluster, NODE_TIMEOUT, 2);
    cluster->machines[1].cut_off = true;
    machine_boot(&cluster->machines[2]);
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 2);
    machine_kill(&cluster->machines[0], true);
    cluster->machines[1].cut_off = false;
    cluster->machines[2].cut_off = true;
    machine_boot(&cluster->machines[0]);
    expect_work_after(cluster, NODE_TIMEOUT * 105 / 100, 2);
    assert_true(cluster->machines[1].working);
    cluster_free(cluster);
}

TEST(a_job_outlives_the_last_node_in_touch_while_another_is_cut_off)
{
    for (enum topology topology = COORDINATOR_STANDALONE; topology <= COORDINATOR_ELECTED;
         topology++) {
        struct cluster *cluster = running_cluster(topology, 2, 1, 2);
        cluster->machines[1].cut_off = true;
        expect_work_after(cluster, 2 * NODE_TIMEOUT, 1);
        machine_terminate(&cluster->machines[0]);
        cluster_run(cluster, 2 * NODE_TIMEOUT);
        assert_int_equal(cluster->machines[0].status, 143);
        cluster->machines[1].cut_off = false;
        if (topology == COORDINATOR_HOSTED)
            machine_boot(&cluster->machines[0]);
        cluster_run(cluster, 2 * NODE_TIMEOUT);
        assert_true(cluster->machines[1].working);
        cluster_free(cluster);
    }
}

/* One node was cut off and came back, and another was killed. */
TEST(a_lone_coordinator_ends_with_the_last_node_that_lives)
{
    struct cluster *cluster = running_cluster(COORDINATOR_STANDALONE, 3, 1, 3);
    cluster->machines[1].cut_off = true;
    machine_kill(&cluster->machines[2], false);
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 1);
    cluster->machines[1].cut_off = false;
    expect_work_after(cluster, NODE_TIMEOUT, 2);
    machine_terminate(&cluster->machines[0]);
    machine_terminate(&cluster->machines[1]);
    cluster_run(cluster, 1000);
    assert_int_equal(cluster->machines[STANDALONE].status, 143);
    cluster_free(cluster);
}

TEST(a_stop_signal_for_a_node_that_has_just_come_back_ends_a_fixed_job)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_HOSTED, 2, 2);
    cluster->machines[0].workers_exit_at = cluster->now + 2000;
    cluster->ignores_stops = true;
    machine_reset_connection(&cluster->machines[1], NODE_SIDE);
    cluster_run(cluster, 1000);
    cluster->is_told_to_stop = true;
    machine_terminate(&cluster->machines[1]);
    cluster_run(cluster, 2000);
    assert_int_equal(cluster->machines[0].status, 143);
    cluster_free(cluster);
}

TEST(a_job_waits_while_etcd_renews_leases_and_records_nothing)
{
    struct cluster *cluster = strict_cluster(COORDINATOR_ELECTED, 2, 2);
    cluster->etcd.is_full = true;
    machine_send(&cluster->machines[1],
                 (struct message){MESSAGE_CONTROL, .value = CONTROL_RESTART});
    expect_work_after(cluster, cluster->join_timeout + NODE_TIMEOUT, 0);
    cluster->etcd.is_full = false;
    expect_work_after(cluster, NODE_TIMEOUT, 2);
    cluster_free(cluster);
}

/* All trainers have finished when a node is killed, with the coordinator or without it. */
TEST(a_job_has_not_succeeded_while_its_servers_may_have_to_save)
{
    for (int variant = 0; variant < 4; variant++) {
        int killed = variant % 2;
        struct cluster *cluster = cluster_new(1, COORDINATOR_HOSTED, 2, 2, 2);
        cluster->config.restarts.max_restarts = 0;
        cluster->has_servers = variant >= 2;
        cluster->ignores_stops = true;
        boot_all(cluster);
        cluster_run(cluster, 1000);
        for (int i = 0; i < 2; i++)
            member_report(&cluster->machines[i].member, MESSAGE_PROGRESS, COMPLETION_TRAINED);
        cluster_run(cluster, 1000);
        machine_kill(&cluster->machines[killed], false);
        cluster->machines[1 - killed].workers_exit_at = cluster->now + 1000;
        cluster_run(cluster, 2000);
        assert_int_equal(cluster->machines[1 - killed].status, cluster->has_servers ? 125 : 0);
        cluster_free(cluster);
    }
}

TEST(without_a_lone_coordinator_a_trained_node_succeeds_if_its_servers_do)
{
    struct cluster *cluster = cluster_new(1, COORDINATOR_STANDALONE, 3, 3, 3);
    struct machine *machines = cluster->machines;
    cluster->has_servers = cluster->ignores_stops = true;
    boot_all(cluster);
    cluster_run(cluster, 1000);
    for (int i = 0; i < 3; i++)
        member_report(&machines[i].member, MESSAGE_PROGRESS, COMPLETION_TRAINED);
    cluster_run(cluster, 1000);
    machine_kill(&machines[STANDALONE], false);
    machines[1].failure =
        (struct node_failure){.evidence.priority = CAUSE_OWN_ERROR, .failure.status = 7};
    machines[0].workers_exit_at = machines[1].workers_exit_at = cluster->now + 1000;
    cluster_run(cluster, NODE_TIMEOUT);
    assert_true(machines[0].status == 0 && machines[1].status == 7 && machines[2].status == 125);
    cluster_free(cluster);
}

/* The coordinator alone has seen machine 1's connection end, and machine 2 takes its place. */
TEST(a_new_job_waits_for_the_workers_of_one_that_has_ended)
{
    for (enum topology topology = COORDINATOR_STANDALONE; topology <= COORDINATOR_ELECTED;
         topology++) {
        struct cluster *cluster = running_cluster(topology, 2, 1, 2);
        machine_reset_connection(&cluster->machines[1], COORDINATOR_SIDE);
        cluster->machines[1].cut_off = true;
        cluster->is_told_to_stop = true;
        machine_send(&cluster->machines[0],
                     (struct message){MESSAGE_CONTROL, .value = CONTROL_STOP});
        cluster_run(cluster, 500);
        assert_true(cluster->machines[0].status == 143 && cluster->machines[1].working);
        cluster->machine_count = 3;
        boot_all(cluster);
        expect_work_after(cluster, 2 * NODE_TIMEOUT, 2);
        cluster_free(cluster);
    }
}

/* After a short while, it is etcd that has lost its data. */
TEST(a_node_does_not_begin_again_a_job_whose_end_etcd_may_have_forgotten)
{
    struct leader_lease lease = {.leader_key = "holder", .record_key = "record"};
    for (int minutes = 59; minutes <= 61; minutes += 2) {
        struct campaign_request request = {.knows_generation = true,
                                           .searching_for = minutes * 60000};
        struct campaign_result result = {0};
        assert_int_equal(leader_lease_read(&lease, NULL, request, &result), minutes > 60);
        assert_int_equal(result.decision.status, minutes > 60 ? 124 : 0);
    }
}

TEST(leases_are_waited_out_after_etcd_has_lost_its_data)
{
    struct cluster *cluster = running_cluster(COORDINATOR_ELECTED, 3, 1, 3);
    cluster->machines[1].cut_off = true;
    cluster->ignores_stops = true;
    cluster->etcd.has_record = false;
    cluster->etcd.expires_at = cluster->now;
    cluster->machines[0].workers_exit_at = cluster->machines[2].workers_exit_at =
        cluster->now + 1500;
    expect_work_after(cluster, 2 * NODE_TIMEOUT, 2);
    cluster_free(cluster);
}

/* If it were, it would resign, and its successor would wait for no lease. */
TEST(a_coordinator_is_not_idle_before_it_has_inherited_a_generation_that_may_run)
{
    for (int leases_expired = 0; leases_expired < 2; leases_expired++) {
        struct coordinator_setup setup = {.hosted = true,
                                          .has_record = true,
                                          .record = {.generation = 3, .nodes = 2},
                                          .leases_expired = leases_expired};
        struct coordinator *coordinator = coordinator_new(&setup, 0);
        assert_int_equal(coordinator_is_idle(coordinator), leases_expired);
        coordinator_free(coordinator);
    }
}

TEST(the_rejoin_timeout_ends_the_wait_for_a_lost_node_or_coordinator_and_no_other)
{
    for (int lost = 0; lost < 2; lost++) {
        struct cluster *cluster = cluster_new(1, COORDINATOR_HOSTED, 2, 2, 2);
        const struct machine *survivor = &cluster->machines[1 - lost];
        cluster->exits_are_quick = true;
        cluster->rejoin_timeout = 2 * NODE_TIMEOUT;
        machine_boot(&cluster->machines[1 - lost]);
        cluster_run(cluster, 5 * NODE_TIMEOUT);
        boot_all(cluster);
        expect_work_after(cluster, 1000, 2);
        machine_kill(&cluster->machines[lost], false);
        cluster_run(cluster, 2 * NODE_TIMEOUT - 1000);
        assert_true(survivor->alive);
        cluster_run(cluster, 2000);
        assert_int_equal(survivor->status, 125);
        cluster_free(cluster);
    }
}

TEST(the_rejoin_timeout_counts_from_a_loss_during_a_back_off)
{
    struct cluster *cluster = cluster_new(1, COORDINATOR_HOSTED, 2, 2, 2);
    cluster->exits_are_quick = true;
    cluster->rejoin_timeout = NODE_TIMEOUT;
    cluster->config.restarts = (struct restart_config){
        .max_restarts = 5, .backoff = 3 * NODE_TIMEOUT, .steady_after = 100 * NODE_TIMEOUT};
    boot_all(cluster);
    for (int crash = 0; crash < 2; crash++) {
        cluster_run(cluster, 3000);
        machine_fail_worker(&cluster->machines[1]);
    }
    cluster_run(cluster, 2 * NODE_TIMEOUT);
    assert_int_equal(cluster_working(cluster), 0);
    machine_kill(&cluster->machines[1], false);
    cluster_run(cluster, NODE_TIMEOUT / 2);
    machine_boot(&cluster->machines[1]);
    cluster_run(cluster, NODE_TIMEOUT);
    assert_int_equal(cluster_working(cluster), 2);
    cluster_free(cluster);
}

TEST(the_rejoin_timeout_does_not_apply_before_the_job_has_begun)
{
    struct cluster *cluster = cluster_new(1, COORDINATOR_HOSTED, 3, 3, 3);
    cluster->exits_are_quick = true;
    cluster->rejoin_timeout = NODE_TIMEOUT;
    machine_boot(&cluster->machines[0]);
    machine_boot(&cluster->machines[1]);
    cluster_run(cluster, 2000);
    machine_kill(&cluster->machines[0], false);
    cluster_run(cluster, 2 * NODE_TIMEOUT);
    assert_true(cluster->machines[1].alive);
    cluster_free(cluster);
}

TEST(a_list_of_sizes_is_read_in_any_order_and_cut_to_the_nodes_that_there_are)
{
    static const struct {
        const char *text;
        int nodes;
        const char *result; /* NULL if the text is refused */
    } cases[] = {{"8, 2,4,2", 9, "2,4,8"},
                 {"2,4,8", 7, "2,4"},
                 {"2,4,8", 3, "2,4"},
                 {"2,4,8", 2, "2"},
                 {"4,3,2", 9, "2:4"},
                 {"2:9", 5, "2:5"},
                 {"3,3", 5, "3"},
                 {"2,"},
                 {",2"},
                 {"2,,4"},
                 {"0,2"},
                 {"2,4:8"},
                 {"2,16385"},
                 {"2,four"}};
    struct arena arena = {0};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct node_count count;
        assert_int_equal(node_count_parse(&arena, cases[i].text, &count), cases[i].result != NULL);
        if (cases[i].result)
            assert_string_equal(
                node_count_format(&arena, node_count_limit(&arena, count, cases[i].nodes)),
                cases[i].result);
    }
    arena_free(&arena);
}

/* Its first `booted` machines have joined in their order, and the last call is over. */
static struct cluster *sized_cluster(int booted, int min, int max, const char *sizes)
{
    struct cluster *cluster = cluster_new(1, COORDINATOR_STANDALONE, STANDALONE, min, max);
    cluster->config.node_sizes = sizes;
    cluster->config.restarts.max_restarts = 0;
    cluster->exits_are_quick = true;
    machine_boot(&cluster->machines[STANDALONE]);
    for (int i = 0; i < booted; i++) {
        machine_boot(&cluster->machines[i]);
        cluster_run(cluster, 500);
    }
    cluster_run(cluster, NODE_TIMEOUT);
    return cluster;
}

TEST(a_job_has_only_the_listed_sizes_and_restarts_for_no_other)
{
    struct cluster *cluster = sized_cluster(3, 2, 6, "2,4,6");
    const struct placement *first = &cluster->machines[0].placement;
    static const struct {
        int machine; /* which is started, or killed if it lives */
        int size, generation;
    } steps[] = {{3, 4, 1}, {4, 4, 1}, {4, 4, 1}, {1, 2, 2}, {3, 2, 2}, {4, 2, 2},
                 {1, 4, 3}, {3, 4, 3}, {5, 6, 4}, {6, 6, 4}, {2, 6, 5}};
    assert_int_equal(cluster_working(cluster), 2);
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        struct machine *machine = &cluster->machines[steps[i].machine];
        if (machine->alive)
            machine_kill(machine, false);
        else
            machine_boot(machine);
        expect_work_after(cluster, NODE_TIMEOUT, steps[i].size);
        assert_int_equal(first->generation, steps[i].generation);
    }
    cluster_free(cluster);
}

/* Whether the machines in that set hold the state of all: each has its own and that of the last. */
static bool holds_all_state(unsigned set, int nodes)
{
    return (set | set >> 1 | (set & 1) << (nodes - 1)) == (1U << nodes) - 1;
}

TEST(a_job_that_shrinks_keeps_the_nodes_with_its_state_or_saves_first)
{
    static const char *const lists[] = {"1,6", "2,6", "3,6", "4,6"};
    for (int size = 1; size <= (int)COUNT_OF(lists); size++) {
        for (unsigned left = 0; left < 63; left++) {
            if (__builtin_popcount(left) < size)
                continue;
            struct cluster *cluster = sized_cluster(6, size, 6, lists[size - 1]);
            cluster->holds_state = true;
            for (int i = 0; i < 6; i++)
                if (!(left >> i & 1))
                    machine_kill(&cluster->machines[i], false);
            expect_work_after(cluster, NODE_TIMEOUT, size);
            unsigned kept = 0;
            for (int i = 0; i < 6; i++)
                kept |= (unsigned)cluster->machines[i].working << i;
            bool some_can = false;
            for (unsigned set = left; set; set = (set - 1) & left)
                some_can |= __builtin_popcount(set) == size && holds_all_state(set, 6);
            assert_int_equal(holds_all_state(kept, 6), some_can);
            assert_int_equal(cluster->machines[__builtin_ctz(kept)].saves_first,
                             !some_can && holds_all_state(left, 6));
            cluster_free(cluster);
        }
    }
}

TEST(with_no_state_a_job_that_shrinks_keeps_its_first_nodes)
{
    struct cluster *cluster = sized_cluster(4, 2, 4, "2,4");
    machine_kill(&cluster->machines[2], false);
    expect_work_after(cluster, NODE_TIMEOUT, 2);
    assert_true(cluster->machines[0].working && cluster->machines[1].working);
    cluster_free(cluster);
}

TEST(new_nodes_are_ranked_by_name_whatever_their_order_and_old_ones_keep_theirs)
{
    static const char *const hosts[] = {"gpu2", "gpu10", "gpu3", "gpu2", "gpu1"};
    static const int ranks[] = {1, 0, 3, 2};
    for (uint64_t seed = 0; seed < 60; seed++) {
        struct cluster *cluster = cluster_new(seed, (enum topology)(seed % 3), 5, 4, 4);
        cluster->config.sort_by_name = cluster->exits_are_quick = true;
        for (int i = 0; i < 5; i++)
            cluster->machines[i].host = hosts[i];
        if (cluster->topology == COORDINATOR_STANDALONE)
            machine_boot(&cluster->machines[STANDALONE]);
        while (cluster_working(cluster) == 0) {
            machine_boot(&cluster->machines[cluster_random(cluster, 4)]);
            cluster_run(cluster, 500);
        }
        machine_boot(&cluster->machines[4]);
        machine_fail_worker(&cluster->machines[2]);
        cluster_run(cluster, NODE_TIMEOUT);
        for (int i = 0; i < 4; i++)
            assert_int_equal(cluster->machines[i].placement.node_rank, ranks[i]);
        machine_kill(&cluster->machines[2], false);
        cluster_run(cluster, 2 * NODE_TIMEOUT);
        assert_int_equal(cluster->machines[4].placement.node_rank, 3);
        cluster_free(cluster);
    }
}

/* Each launcher is replaced sooner or later, the coordinator's too. */
TEST(a_budget_that_refills_holds_across_nodes_and_coordinators)
{
    const millis window = 100L * NODE_TIMEOUT, margin = 3L * NODE_TIMEOUT;
    int refills = 0, ends = 0;
    for (uint64_t seed = 0; seed < 45; seed++) {
        struct cluster *cluster = cluster_new(seed, (enum topology)(seed % 3), 3, 2, 3);
        cluster->exits_are_quick = true;
        cluster->config.restarts = (struct restart_config){.max_restarts = 2, .window = window};
        millis restarted_at[12];
        boot_all(cluster);
        for (int restarts = 0; restarts < (int)COUNT_OF(restarted_at); restarts++) {
            cluster_run(cluster, margin + cluster_random(cluster, (int)window / 2));
            machine_kill(any_machine(cluster), false);
            boot_all(cluster);
            cluster_run(cluster, margin + cluster_random(cluster, (int)window / 2));
            CHECK(cluster, cluster_working(cluster) == 3);
            CHECK(cluster, cluster->machines[1].placement.restarts == restarts);
            restarted_at[restarts] = cluster->now;
            millis age = restarts < 2 ? NEVER : cluster->now - restarted_at[restarts - 2];
            machine_fail_worker(&cluster->machines[cluster_random(cluster, 3)]);
            cluster_run(cluster, 1000);
            bool has_ended = cluster->machines[1].status == 1;
            CHECK(cluster, has_ended ? age < window + margin : age > window - 1000);
            refills += restarts >= 2 && !has_ended;
            ends += has_ended;
            if (has_ended)
                break;
        }
        cluster_free(cluster);
    }
    assert_true(refills > 20 && ends > 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(invariants_hold_under_a_coordinator_that_runs_alone),
        cmocka_unit_test(invariants_hold_under_a_coordinator_in_a_launcher),
        cmocka_unit_test(invariants_hold_under_an_elected_coordinator),
        cmocka_unit_test(a_job_whose_nodes_all_live_spends_no_restart),
        cmocka_unit_test(nor_does_it_when_etcd_is_away),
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
        cmocka_unit_test(a_coordinating_node_that_is_quarantined_goes_on_coordinating),
        cmocka_unit_test(a_new_coordinator_is_told_who_was_quarantined),
        cmocka_unit_test(a_restart_on_request_is_free_and_a_hang_is_not),
        cmocka_unit_test(a_node_does_not_begin_again_a_job_whose_end_etcd_may_have_forgotten),
        cmocka_unit_test(leases_are_waited_out_after_etcd_has_lost_its_data),
        cmocka_unit_test(a_new_coordinator_waits_for_a_node_that_only_its_file_knows_of),
        cmocka_unit_test(a_job_that_was_killed_outright_starts_again_at_once),
        cmocka_unit_test(old_leases_are_waited_out_by_their_own_timeout),
        cmocka_unit_test(with_no_file_a_job_that_is_not_full_waits_out_all_leases),
        cmocka_unit_test(a_job_outlives_the_last_node_in_touch_while_another_is_cut_off),
        cmocka_unit_test(a_lone_coordinator_ends_with_the_last_node_that_lives),
        cmocka_unit_test(a_stop_signal_for_a_node_that_has_just_come_back_ends_a_fixed_job),
        cmocka_unit_test(a_job_waits_while_etcd_renews_leases_and_records_nothing),
        cmocka_unit_test(a_job_has_not_succeeded_while_its_servers_may_have_to_save),
        cmocka_unit_test(without_a_lone_coordinator_a_trained_node_succeeds_if_its_servers_do),
        cmocka_unit_test(a_new_job_waits_for_the_workers_of_one_that_has_ended),
        cmocka_unit_test(
            a_coordinator_is_not_idle_before_it_has_inherited_a_generation_that_may_run),
        cmocka_unit_test(
            the_rejoin_timeout_ends_the_wait_for_a_lost_node_or_coordinator_and_no_other),
        cmocka_unit_test(the_rejoin_timeout_counts_from_a_loss_during_a_back_off),
        cmocka_unit_test(the_rejoin_timeout_does_not_apply_before_the_job_has_begun),
        cmocka_unit_test(a_job_has_only_the_listed_sizes_and_restarts_for_no_other),
        cmocka_unit_test(a_job_that_shrinks_keeps_the_nodes_with_its_state_or_saves_first),
        cmocka_unit_test(with_no_state_a_job_that_shrinks_keeps_its_first_nodes),
        cmocka_unit_test(
            new_nodes_are_ranked_by_name_whatever_their_order_and_old_ones_keep_theirs),
        cmocka_unit_test(a_budget_that_refills_holds_across_nodes_and_coordinators),
        cmocka_unit_test(a_list_of_sizes_is_read_in_any_order_and_cut_to_the_nodes_that_there_are),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
