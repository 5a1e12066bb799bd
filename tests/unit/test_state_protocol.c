/* The real holders and leader over a model of the workers, their memory and the network, on
 * simulated time. Each seeded schedule delays messages and copies, kills workers, loses nodes and
 * changes the world size. */
#include "testing.h"

#include "state/holder.h"
#include "state/leader.h"

#include <stdlib.h>
#include <string.h>

enum {
    SCHEDULES = 120,
    FAULTS = 16,
    MAX_NODES = 4,
    MAX_RANKS = 3,
    MAX_FILES = 4096,
    MAX_DELAY = 20,
    /* One whole, one being written, and a replica that has overtaken the leader's word. */
    MAX_SLOTS_OF_A_PART = 3,
};

/* What a memory file holds. */
struct sim_file {
    struct snapshot_id id;
    struct part_id part;
    bool is_complete;
};

struct sim_worker {
    struct snapshot_id current;
    struct holding source;
    int parts_to_read;
    int files[PART_KIND_COUNT];
    bool is_dead;
};

struct sim_node {
    struct holder holder;
    struct sim_worker workers[MAX_RANKS];
    int ranks, index;
};

enum sim_event_kind {
    TO_WORKER,
    FROM_WORKER,
    TO_LEADER,
    FROM_LEADER,
    COPY_ENDS,
    REPLICA_BEGINS,
    REPLICA_ENDS,
    SIM_EVENT_KINDS,
};

struct sim_event {
    enum sim_event_kind kind;
    millis at;
    struct sim_node *node, *target;
    int rank, fds[PART_KIND_COUNT];
    struct slot *slot;
    struct state_message message;
    bool is_done;
};

static struct simulation {
    struct arena arena;
    uint64_t seed;
    millis now;
    struct sim_node *nodes[MAX_NODES];
    int node_count, world_size;
    struct leader leader;
    struct sim_event **events;
    int event_count;
    millis last_at[SIM_EVENT_KINDS][MAX_NODES][MAX_RANKS]; /* which keeps each channel in order */
    struct sim_file files[MAX_FILES];
    int file_count;
    bool skips; /* some copies are spoiled */

    int64_t made;      /* the highest step that any rank has committed */
    int64_t restored;  /* in this generation, or -1 */
    int64_t confirmed; /* the newest that all nodes have been told is whole */
    int64_t announced; /* and that some have */
    int told;
    int losses; /* of nodes, since then */
    int restores_checked;
} sim;

static int below(int limit)
{
    return (int)pick(&sim.seed, (unsigned)limit);
}

/* Messages go through their encoding, as on the wire. */
static struct sim_event *post(enum sim_event_kind kind, struct sim_node *node, int rank,
                              const struct state_message *message)
{
    struct sim_event *event = arena_alloc(&sim.arena, 1, sizeof *event);
    millis *last = &sim.last_at[kind][node->index][rank];
    *last = clock_later(*last, sim.now + below(MAX_DELAY)) + 1;
    *event = (struct sim_event){.kind = kind, .at = *last, .node = node, .rank = rank};
    const char *text = state_message_format(message, &sim.arena);
    assert_true(state_message_parse(&event->message, &sim.arena, text, strlen(text)));
    return *ARRAY_ADD(&sim.arena, sim.events, sim.event_count) = event;
}

/* The effects */

static void send_to_worker(void *node, int rank, const struct state_message *message,
                           const int *fds, int count)
{
    struct sim_event *event = post(TO_WORKER, node, rank, message);
    for (int i = 0; i < count; i++)
        event->fds[i] = fds[i];
}

static void send_to_leader(void *node, const struct state_message *message)
{
    post(TO_LEADER, node, 0, message);
}

static void broadcast(void *context, const struct state_message *message)
{
    (void)context;
    for (int i = 0; i < sim.node_count; i++)
        post(FROM_LEADER, sim.nodes[i], 0, message);
}

static void replicate(void *node, const struct slot *slot, int target)
{
    struct state_message request = {.id = slot->id, .part = slot->part, .bytes = {slot->bytes}};
    struct sim_event *event = post(REPLICA_BEGINS, node, 0, &request);
    event->target = sim.nodes[target];
    event->fds[0] = slot->fd;
}

static bool grow(void *node, struct slot *slot, uint64_t bytes)
{
    (void)bytes;
    int count = 0;
    FOR_EACH_SLOT (other, &((struct sim_node *)node)->holder.slots)
        count += part_equal(other->part, slot->part);
    assert_true(count <= MAX_SLOTS_OF_A_PART);
    assert_true(++sim.file_count < MAX_FILES);
    slot->fd = sim.file_count;
    return true;
}

static void release(void *node, struct slot *slot)
{
    (void)node;
    sim.files[slot->fd].is_complete = false;
}

/* The workers, which keep every step */

static struct part_id part_of(const struct sim_node *node, int rank, enum part_kind kind)
{
    const struct holder_placement *at = &node->holder.placement;
    return kind == PART_SHARED ? (struct part_id){kind, rank, at->ranks}
                               : (struct part_id){kind, at->first_rank + rank, at->world_size};
}

/* The shared parts, and then every rank's, as after a change of world size. */
static struct part_id part_to_read(const struct sim_worker *worker)
{
    const struct holding *source = &worker->source;
    int index = worker->parts_to_read - 1;
    if (index < source->shared_parts)
        return (struct part_id){PART_SHARED, index, source->shared_parts};
    return (struct part_id){PART_RANK, index - source->shared_parts, source->world_size};
}

static void read_next_part(struct sim_node *node, int rank)
{
    struct sim_worker *worker = &node->workers[rank];
    struct state_message message = {.kind = STATE_VERDICT};
    if (worker->parts_to_read > 0)
        message = (struct state_message){.kind = STATE_LOCATE, .part = part_to_read(worker)};
    post(FROM_WORKER, node, rank, &message);
}

static void check_restored_step(int64_t step)
{
    assert_true(sim.restored < 0 || sim.restored == step);
    if (sim.restored < 0 && sim.losses <= 1) {
        assert_true(step >= sim.confirmed);
        assert_true(sim.skips || step >= sim.made - 1 - sim.losses);
        sim.restores_checked += step > 0;
    }
    sim.restored = step;
}

static void on_location(struct sim_worker *worker, const struct sim_event *event)
{
    struct part_id part = part_to_read(worker);
    int fd = event->fds[0];
    if (event->message.text) {
        const struct slot *slot =
            slots_find(&sim.nodes[event->message.source]->holder.slots, worker->source.id, part);
        assert_non_null(slot);
        fd = slot->fd;
    }
    assert_true(sim.files[fd].is_complete);
    assert_true(snapshot_equal(sim.files[fd].id, worker->source.id));
    assert_true(part_equal(sim.files[fd].part, part));
    worker->parts_to_read--;
}

static void run_worker(const struct sim_event *event)
{
    const struct state_message *message = &event->message;
    struct sim_worker *worker = &event->node->workers[event->rank];
    if (message->kind == STATE_PLAN) {
        assert_false(message->is_fatal);
        check_restored_step(message->id.step);
        worker->source = message->holdings.count ? message->holdings.items[0] : (struct holding){0};
        worker->source.id = message->id;
        worker->parts_to_read = worker->source.shared_parts + worker->source.world_size;
        worker->current = (struct snapshot_id){
            .run = message->run, .step = message->id.step, .nonce = message->nonce};
        read_next_part(event->node, event->rank);
    } else if (message->kind == STATE_LOCATION) {
        on_location(worker, event);
        read_next_part(event->node, event->rank);
    } else if (message->kind == STATE_ROUND && message->offer.result != OFFER_LEFT) {
        if (message->offer.result == OFFER_NONE && sim.made > worker->current.step + 1)
            sim.made = sim.confirmed = worker->current.step;
        worker->current.step++;
        sim.made = worker->current.step > sim.made ? worker->current.step : sim.made;
        post(FROM_WORKER, event->node, event->rank,
             &(struct state_message){.kind = STATE_ACQUIRE, .bytes = {1, 1}});
    } else if (message->kind == STATE_SLOTS) {
        for (int kind = 0; kind < PART_KIND_COUNT; kind++)
            sim.files[worker->files[kind] = event->fds[kind]].is_complete = false;
        post(COPY_ENDS, event->node, event->rank, message);
    }
}

static void end_copy(struct sim_node *node, int rank)
{
    struct sim_worker *worker = &node->workers[rank];
    bool is_sealed = !sim.skips || below(8) > 0;
    for (enum part_kind kind = 0; kind < PART_KIND_COUNT; kind++)
        sim.files[worker->files[kind]] = (struct sim_file){
            .id = worker->current, .part = part_of(node, rank, kind), .is_complete = is_sealed};
    post(FROM_WORKER, node, rank,
         &(struct state_message){.kind = STATE_OFFER,
                                 .offer = {.result = is_sealed ? OFFER_SEALED : OFFER_SKIPPED,
                                           .id = worker->current,
                                           .next_step = worker->current.step + 1}});
}

/* The simulation */

static void begin_replica(const struct sim_event *event)
{
    struct sim_event *end = post(REPLICA_ENDS, event->node, 0, &event->message);
    end->target = event->target;
    end->fds[0] = event->fds[0];
    end->slot = holder_begin_replica(&event->target->holder, &event->message);
    assert_non_null(end->slot);
    sim.files[end->slot->fd].is_complete = false;
}

/* The nodes' older step is gone once the last has been told. Until then it may be restored. */
static void note_outcome(struct offer outcome)
{
    sim.told =
        outcome.result == OFFER_SEALED && outcome.id.step == sim.announced ? sim.told + 1 : 1;
    if (outcome.result != OFFER_SEALED)
        return;
    sim.announced = outcome.id.step;
    if (sim.told == sim.node_count) {
        sim.confirmed = outcome.id.step;
        sim.losses = 0;
    }
}

static void handle(struct sim_event *event)
{
    struct holder *holder = &event->node->holder;
    bool is_dead = event->node->workers[event->rank].is_dead;
    event->is_done = true;
    sim.now = event->at;
    if (event->kind == TO_WORKER && !is_dead) {
        run_worker(event);
    } else if (event->kind == COPY_ENDS && !is_dead) {
        end_copy(event->node, event->rank);
    } else if (event->kind == FROM_WORKER) {
        holder_receive_from_worker(holder, event->rank, &event->message, sim.now);
    } else if (event->kind == TO_LEADER) {
        leader_receive(&sim.leader, &event->message, sim.now);
    } else if (event->kind == FROM_LEADER) {
        note_outcome(event->message.offer);
        holder_receive_from_leader(holder, &event->message, sim.now);
    } else if (event->kind == REPLICA_BEGINS) {
        begin_replica(event);
    } else if (event->kind == REPLICA_ENDS) {
        sim.files[event->slot->fd] = sim.files[event->fds[0]];
        holder_end_replica(&event->target->holder, event->slot, true);
        holder_replicated(holder, event->message.id, event->message.part);
    }
}

static void run_events(int count)
{
    for (; count > 0 && sim.event_count > 0; count--) {
        int first = 0;
        for (int i = 1; i < sim.event_count; i++)
            first = sim.events[i]->at < sim.events[first]->at ? i : first;
        struct sim_event *event = sim.events[first];
        sim.events[first] = sim.events[--sim.event_count];
        handle(event);
    }
}

static struct sim_node *node_new(void)
{
    static const struct holder_effects effects = {.send_to_worker = send_to_worker,
                                                  .send_to_leader = send_to_leader,
                                                  .replicate = replicate,
                                                  .grow = grow,
                                                  .release = release};
    struct sim_node *node = arena_alloc(&sim.arena, 1, sizeof *node);
    node->ranks = 1 + below(MAX_RANKS);
    holder_init(&node->holder, &effects, node);
    return node;
}

static void start_generation(void)
{
    int world_size = 0;
    for (int i = 0; i < sim.node_count; i++)
        world_size += sim.nodes[i]->ranks;
    leader_init(&sim.leader, sim.node_count, (uint64_t)below(1 << 30), broadcast, NULL);
    sim.restored = sim.announced = -1;
    for (int i = 0, first_rank = 0; i < sim.node_count; first_rank += sim.nodes[i++]->ranks) {
        struct sim_node *node = sim.nodes[i];
        node->index = i;
        memset(node->workers, 0, sizeof node->workers);
        holder_begin_attempt(&node->holder, (struct holder_placement){.node = i,
                                                                      .nodes = sim.node_count,
                                                                      .first_rank = first_rank,
                                                                      .ranks = node->ranks,
                                                                      .world_size = world_size,
                                                                      .address = "host:1"});
        for (int rank = 0; rank < node->ranks; rank++)
            post(FROM_WORKER, node, rank,
                 &(struct state_message){.kind = STATE_OPEN, .identity = 1, .save_interval = 1});
    }
}

/* What is still on its way is lost. */
static void end_generation(void)
{
    for (int i = 0; i < sim.event_count; i++)
        if (sim.events[i]->kind == REPLICA_ENDS)
            holder_end_replica(&sim.events[i]->target->holder, sim.events[i]->slot, false);
    for (int i = 0; i < sim.node_count; i++)
        holder_end_attempt(&sim.nodes[i]->holder, false);
    leader_free(&sim.leader);
    sim.event_count = 0;
}

static void inject_fault(void)
{
    int index = below(sim.node_count);
    struct sim_node *node = sim.nodes[index];
    int rank = below(node->ranks);
    node->workers[rank].is_dead = true;
    holder_lose_worker(&node->holder, rank);
    run_events(below(30));
    end_generation();
    if (sim.node_count > 1 && below(2)) {
        sim.losses++;
        holder_free(&node->holder);
        if (below(2))
            sim.nodes[index] = node_new();
        else
            sim.nodes[index] = sim.nodes[--sim.node_count];
    } else if (sim.node_count < MAX_NODES && below(4) == 0) {
        /* Until it has made a step with them, the others' step may have no replica. */
        sim.losses += sim.node_count == 1;
        sim.nodes[sim.node_count++] = node_new();
    }
}

static int run_schedule(unsigned seed)
{
    sim = (struct simulation){.seed = seed, .skips = seed % 3 == 0};
    sim.node_count = 1 + below(MAX_NODES);
    for (int i = 0; i < sim.node_count; i++)
        sim.nodes[i] = node_new();
    for (int fault = 0; fault < FAULTS; fault++) {
        start_generation();
        run_events(below(below(2) ? 500 : 40 * sim.node_count));
        inject_fault();
    }
    /* Once the faults stop, the steps go on. */
    start_generation();
    run_events(1500);
    assert_true(sim.event_count > 0 && sim.made > sim.restored + 3);
    end_generation();
    for (int i = 0; i < sim.node_count; i++)
        holder_free(&sim.nodes[i]->holder);
    arena_free(&sim.arena);
    return sim.restores_checked;
}

TEST(a_whole_step_survives_any_kill_and_the_loss_of_one_node)
{
    int checked = 0;
    for (unsigned seed = 1; seed <= SCHEDULES; seed++)
        checked += run_schedule(seed);
    assert_true(checked > SCHEDULES * FAULTS / 3);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_whole_step_survives_any_kill_and_the_loss_of_one_node),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
