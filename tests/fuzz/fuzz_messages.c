/* Messages from a peer that has the token. The input is decoded as it is, and is also spliced into
 * a real conversation, to reach the coordinator's later stages and a node's reading of its plan. */
#include "fuzzing.h"

#include "job/plan.h"
#include "observe/failure_report.h"
#include "rendezvous/coordinator/coordinator.h"

#include <string.h>

static const struct node_failure victim = {
    .evidence.priority = CAUSE_VICTIM,
    .failure = {.status = 1,
                .cause = {.worker.rank = 1, .reason = REASON_LOST_PEER},
                .stopped = "0,2-3"},
    .early_exit.reason = REASON_LEFT_EARLY,
};
static const struct failure hang = {.cause.reason = REASON_HUNG, .hang.is_clear = true};

static const struct message conversation[] = {
    {MESSAGE_HELLO, .hello = {.config = {.job_id = "j",
                                         .dialect = "d",
                                         .min_nodes = 2,
                                         .max_nodes = 3,
                                         .node_timeout = 900},
                              .last = {.generation = -1, .node_rank = -1, .host_rank = -1},
                              .address = "10.0.0.1",
                              .counts = {{1, 1}},
                              .rank = -1,
                              .needs_node_list = true}},
    {MESSAGE_READY, .ports = {.store_port = 1, .barrier_port = 2, .worker_ports = "3,4"}},
    {MESSAGE_CHECKED, .blocked = ""},
    {MESSAGE_RELEASED},
    {MESSAGE_FAILURE, .value = FAILURE_LOST_PEER},
    {MESSAGE_ENDED, .node_report.failure = &victim},
    {MESSAGE_LEAVING, .decision = {OUTCOME_SIGNALLED, 143}},
    {MESSAGE_PING},
    {MESSAGE_UNHEALTHY, .text = "why"},
    {MESSAGE_HUNG, .hang = &hang},
    {MESSAGE_MODULES, .payload = "a,b"},
    {MESSAGE_CLIENT_HELLO},
    {MESSAGE_QUERY, .payload = "{}"},
    {MESSAGE_QUERY_REPLY, .request_id = 1, .payload = "{}"},
    {MESSAGE_CONTROL, .value = 2},
};

static void read_as_a_node(const struct message *message)
{
    struct arena arena = {0};
    if (message->kind == MESSAGE_PLAN) {
        struct job_spec spec = {.arena = &arena, .workers = 2, .helpers.of[ROLE_SERVER] = 1};
        struct generation generation;
        spec.rdzv = (struct rdzv_config){RDZV_ADDRESS, .has_assigned_ranks = true};
        strlist_add(&arena, &spec.nodes.hosts, "localhost");
        endpoints_on_free_ports(&spec);
        generation_init(&generation, &spec);
        if (placement_apply(&generation, &spec, &message->placement))
            require(generation.ranks[1] < generation.endpoints.count);
        generation_close(&generation);
    } else if (message->kind == MESSAGE_END || message->kind == MESSAGE_RESTART) {
        if (message->decision.failure)
            failure_report(&arena, message->decision.failure);
    }
    arena_free(&arena);
}

static void send_to_node(void *link, const struct message *message)
{
    (void)link;
    struct buffer bytes = {0};
    struct arena arena = {0};
    struct message copy;
    message_encode(message, &bytes);
    if (message_decode((struct frame){bytes.data, bytes.length}, &arena, &copy))
        read_as_a_node(&copy);
    arena_free(&arena);
    buffer_free(&bytes);
}

static void disconnect(void *link)
{
    *(struct peer **)link = NULL;
}

/* Each step is four bytes: who sends what, and which byte of it is changed to what. */
static void run_conversation(const uint8_t *data, size_t size)
{
    static const struct coordinator_effects effects = {send_to_node, disconnect};
    struct coordinator *coordinator =
        coordinator_new(&(struct coordinator_setup){&effects, .has_token = size % 2}, 0);
    struct peer *peers[4] = {0};
    millis now = 0;
    for (; size >= 4; data += 4, size -= 4) {
        struct peer **peer = &peers[data[0] % COUNT_OF(peers)];
        struct buffer bytes = {0};
        struct arena arena = {0};
        struct message message;
        message_encode(&conversation[data[0] / 4 % COUNT_OF(conversation)], &bytes);
        if (data[1] & 1)
            bytes.data[(data[2] + (data[1] & 2 ? 256U : 0)) % bytes.length] = (char)data[3];
        now += data[1] & 4 ? data[3] * 4 : 0;
        if (now >= coordinator_wake_at(coordinator))
            coordinator_tick(coordinator, now);
        if (!*peer)
            *peer = coordinator_connect(coordinator, (void *)peer, "10.0.0.9", now);
        if (message_decode((struct frame){bytes.data, bytes.length}, &arena, &message)) {
            coordinator_receive(coordinator, *peer, &message, now);
        } else {
            coordinator_disconnect(coordinator, *peer, now);
            *peer = NULL;
        }
        arena_free(&arena);
        buffer_free(&bytes);
    }
    coordinator_free(coordinator);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct message message;
    if (message_decode((struct frame){(const char *)data, size}, &arena, &message))
        read_as_a_node(&message);
    struct placement placement = {.nodes = 1, .totals = {{1, 1}}, .address = "a", .store = "a:1"};
    placement.node_list = as_text(&arena, data, size);
    read_as_a_node(&(struct message){MESSAGE_PLAN, .placement = placement});
    arena_free(&arena);
    run_conversation(data, size < 400 ? size : 400);
    return 0;
}
