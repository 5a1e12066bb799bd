/* The passing of time, and the invariants that are checked as it passes. */
#include "../testing.h"

#include "cluster.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    LAST_CALL = 3000,
    JOIN_TIMEOUT = 1000 * NODE_TIMEOUT,
    /* More steps than this at one moment are a loop. */
    MAX_STEPS_AT_ONCE = 10000,
};

millis cluster_random(struct cluster *cluster, int limit)
{
    return pick(&cluster->seed, (unsigned)limit);
}

void check_failed(const struct cluster *cluster, const char *condition)
{
    print_error("seed %llu, topology %d, at %lld ms: not %s\n",
                (unsigned long long)cluster->first_seed, (int)cluster->topology,
                (long long)cluster->now, condition);
    assert_true(false);
    abort();
}

static int rank_of_incarnation(const struct observed_generation *observed, int incarnation)
{
    for (int rank = 0; rank < observed->nodes; rank++)
        if (observed->incarnations[rank] == incarnation)
            return rank;
    return -1;
}

/* Against the generation before, for each pair of nodes that were seen in both. */
static void check_order(const struct cluster *cluster, const struct observed_generation *seen,
                        int rank)
{
    int was = rank_of_incarnation(seen - 1, seen->incarnations[rank]);
    for (int other = 0; was >= 0 && other < seen->nodes; other++) {
        int other_was = seen->incarnations[other]
                            ? rank_of_incarnation(seen - 1, seen->incarnations[other])
                            : -1;
        CHECK(cluster, other_was < 0 || (other_was < was) == (other < rank));
    }
}

static struct observed_generation *find_generation(struct cluster *cluster, int serial,
                                                   int generation)
{
    for (int i = cluster->generation_count - 1; i >= 0; i--)
        if (cluster->generations[i].serial == serial &&
            cluster->generations[i].generation == generation)
            return &cluster->generations[i];
    return NULL;
}

/* Numbers rise, unless nothing has told a new coordinator of the last one. */
void check_announcement(struct machine *machine, const struct placement *plan)
{
    struct cluster *cluster = machine->cluster;
    if (find_generation(cluster, machine->serial, plan->generation))
        return;
    CHECK(cluster, !machine->knows_latest || plan->generation > cluster->highest_planned);
    CHECK(cluster, !cluster->all_nodes_live || plan->restarts == 0);
    CHECK(cluster, cluster->generation_count < (int)COUNT_OF(cluster->generations));
    cluster->generations[cluster->generation_count++] =
        (struct observed_generation){.serial = machine->serial,
                                     .generation = plan->generation,
                                     .nodes = plan->nodes,
                                     .restarts = plan->restarts,
                                     .world_size = plan->totals.of[ROLE_TRAINER],
                                     .follows = machine->knows_latest};
    machine->knows_latest = true;
    cluster->highest_planned = plan->generation;
}

/* Nodes that leave do not end the job for one that has not. */
void check_ending(struct machine *machine, struct decision decision)
{
    struct cluster *cluster = machine->cluster;
    for (int i = 0; i < cluster->machine_count; i++) {
        struct machine *node = &cluster->machines[i];
        bool carries_on = node->alive && !node->is_left_over && !node->member.ending.outcome &&
                          !*node->member.quarantine_reason && node->member.last.generation >= 0;
        CHECK(cluster,
              decision.outcome != OUTCOME_SIGNALLED || !carries_on || cluster->is_told_to_stop);
        node->is_left_over = true;
    }
}

void check_plan(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    const struct placement *plan = &machine->placement;
    CHECK(cluster, node_count_fit(NODE_COUNT_OF(&cluster->config), plan->nodes) == plan->nodes);
    CHECK(cluster, !cluster->ranks_are_given || plan->node_rank == machine->index);
    struct observed_generation *seen =
        find_generation(cluster, machine->wire->serial, plan->generation);
    int rank = plan->node_rank;
    machine->observed = seen;
    /* One membership for each generation, and no rank twice. */
    CHECK(cluster, seen->nodes == plan->nodes && seen->restarts == plan->restarts);
    CHECK(cluster, seen->world_size == plan->totals.of[ROLE_TRAINER]);
    CHECK(cluster,
          seen->incarnations[rank] == 0 && rank_of_incarnation(seen, machine->incarnation) < 0);
    seen->incarnations[rank] = machine->incarnation;
    seen->first_ranks[rank] = plan->before.of[ROLE_TRAINER];
    seen->ends[rank] =
        seen->first_ranks[rank] + machine->member.setup.hello.counts.of[ROLE_TRAINER];
    for (int other = 0; other < seen->nodes; other++) {
        bool last = other + 1 == seen->nodes;
        if (seen->incarnations[other] && (last || seen->incarnations[other + 1]))
            CHECK(cluster,
                  seen->ends[other] == (last ? seen->world_size : seen->first_ranks[other + 1]));
    }
    CHECK(cluster, seen->first_ranks[0] == 0);
    if (seen > cluster->generations && seen->follows &&
        seen[-1].generation == seen->generation - 1 && seen[-1].started)
        check_order(cluster, seen, rank);
}

void check_start(struct machine *machine)
{
    struct cluster *cluster = machine->cluster;
    cluster->starts++;
    machine->observed->started = true;
    CHECK(cluster, !machine->working);
    CHECK(cluster, !cluster->last_started || machine->observed >= cluster->last_started);
    cluster->last_started = machine->observed;
    for (int i = 0; i < cluster->machine_count; i++) {
        const struct machine *other = &cluster->machines[i];
        CHECK(cluster, !other->working || other->observed == machine->observed);
    }
}

struct cluster *cluster_new(uint64_t seed, enum topology topology, int machines, int min, int max)
{
    struct cluster *cluster = xcalloc(1, sizeof *cluster);
    cluster->seed = cluster->first_seed = seed;
    cluster->now = NODE_TIMEOUT;
    cluster->topology = topology;
    cluster->machine_count = machines;
    cluster->highest_planned = -1;
    cluster->join_timeout = JOIN_TIMEOUT;
    cluster->config = (struct job_config){
        .min_nodes = min,
        .max_nodes = max,
        .node_timeout = NODE_TIMEOUT,
        .last_call = LAST_CALL,
        .restarts = {.max_restarts = MAX_RESTARTS, .backoff = 10, .steady_after = 30000}};
    for (int i = 0; i < MAX_MACHINES; i++) {
        struct machine *machine = &cluster->machines[i];
        *machine = (struct machine){.cluster = cluster, .index = i, .powered = true, .status = -1};
        snprintf(machine->address, sizeof machine->address, "10.0.0.%d", i);
    }
    return cluster;
}

void cluster_free(struct cluster *cluster)
{
    for (int i = 0; i < MAX_MACHINES; i++)
        coordinator_free(cluster->machines[i].coordinator);
    wires_free(cluster);
    free(cluster);
}

static millis step(struct cluster *cluster)
{
    millis next = NEVER;
    for (int i = 0; i < MAX_MACHINES; i++)
        next = clock_earlier(next, machine_step(&cluster->machines[i]));
    return clock_earlier(next, wires_step(cluster));
}

void cluster_run(struct cluster *cluster, millis duration)
{
    millis end = cluster->now + duration;
    for (int steps = 0; cluster->now < end; steps++) {
        millis next = clock_earlier(step(cluster), end);
        CHECK(cluster, steps < MAX_STEPS_AT_ONCE);
        if (next > cluster->now) {
            cluster->now = next;
            steps = 0;
        }
    }
}

int cluster_working(const struct cluster *cluster)
{
    int count = 0;
    for (int i = 0; i < cluster->machine_count; i++)
        count += cluster->machines[i].working && cluster->machines[i].workers_exit_at == NEVER;
    return count;
}
