/* Many nodes in one process, for the benchmarks and tests. Each has a connection and a member of
 * its own and speaks the real protocol, but runs no workers.
 *
 *   peers PORT PEERS NODES WORKERS DIALECT
 *
 * joins PEERS nodes of WORKERS workers to a job of NODES nodes on loopback. It prints the seconds
 * from its start until all were told to start, and ends the generation when its input ends. */
#include "base/files.h"
#include "base/net/connection.h"
#include "base/net/ip.h"
#include "base/secret.h"
#include "base/text.h"
#include "rendezvous/member.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    /* More would overflow the kernel's queue, and real nodes never come quite at once. */
    CONNECTING_AT_ONCE = 256,
    NODE_TIMEOUT = 30000,
    FIRST_PORT = 40000,
};

struct peer {
    struct member member;
    struct connection *connection;
    struct timer *timer;
};

static struct {
    uv_loop_t loop;
    struct arena arena;
    struct token token;
    struct hello hello;
    const char *ports;
    int port;
    struct peer *peers;
    int count, connecting, started, finished;
    uint64_t began_at;
    struct io_watcher *input;
    int status;
} swarm;

static void rearm_timer(struct peer *peer)
{
    timer_set(peer->timer, member_wake_at(&peer->member));
}

static void on_input_end(void *context)
{
    (void)context;
    io_watcher_free(swarm.input);
    for (int i = 0; i < swarm.count; i++) {
        member_report(&swarm.peers[i].member, MESSAGE_PROGRESS, COMPLETION_TRAINED);
        member_ended(&swarm.peers[i].member, (struct node_report){0});
    }
}

static void on_action(void *context, const struct message *message)
{
    struct member *member = &((struct peer *)context)->member;
    if (message->kind == MESSAGE_RESTART) {
        member_ready(member, (struct reserved_ports){.store_port = 1, .worker_ports = swarm.ports},
                     (struct resume_info){0});
    } else if (message->kind == MESSAGE_PLAN) {
        member_checked(member, NULL, NULL);
    } else if (message->kind == MESSAGE_RELEASE) {
        member_released(member);
    } else if (message->kind == MESSAGE_START && ++swarm.started == swarm.count) {
        printf("%.6f\n", (double)(uv_hrtime() - swarm.began_at) / 1e9);
        fflush(stdout);
        swarm.input = io_watcher_new(&swarm.loop, STDIN_FILENO, UV_READABLE, on_input_end, NULL);
    } else if (message->kind == MESSAGE_END || message->kind == MESSAGE_STOP) {
        swarm.status = message->kind == MESSAGE_END ? message->decision.status : 1;
        if (swarm.status)
            fprintf(stderr, "%s\n", message->text);
        if (swarm.status || ++swarm.finished == swarm.count)
            exit(swarm.status);
    }
}

static void send_to_coordinator(void *context, const struct message *message)
{
    message_send(((struct peer *)context)->connection, message);
}

static void disconnect(void *context)
{
    connection_close(((struct peer *)context)->connection);
}

static void on_timer(void *context)
{
    member_tick(&((struct peer *)context)->member, clock_now());
    rearm_timer(context);
}

static void on_frame(void *context, struct frame frame)
{
    struct message message;
    if (!message_decode(frame, &swarm.arena, &message))
        abort();
    member_receive(&((struct peer *)context)->member, &message, clock_now());
    rearm_timer(context);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    (void)context;
    (void)their_version;
    fprintf(stderr, "a connection ended at step %d\n", (int)reason);
    exit(1);
}

static void connect_next(void);

static void on_opened(void *context)
{
    member_connected(&((struct peer *)context)->member, "127.0.0.1", clock_now());
    rearm_timer(context);
    connect_next();
}

static void connect_next(void)
{
    static const struct member_effects effects = {
        .send = send_to_coordinator, .disconnect = disconnect, .on_action = on_action};
    static const struct connection_handlers handlers = {
        .opened = on_opened, .received = on_frame, .ended = on_end};
    if (swarm.connecting == swarm.count)
        return;
    struct peer *peer = &swarm.peers[swarm.connecting++];
    int fd = socket_connect("127.0.0.1", swarm.port);
    if (fd < 0) {
        perror("connect");
        exit(1);
    }
    swarm.hello.identity = swarm.connecting;
    member_begin(
        &peer->member,
        &(struct member_setup){
            .effects = &effects, .context = peer, .hello = swarm.hello, .endpoint = "loopback"},
        clock_now());
    peer->timer = timer_new(&swarm.loop, on_timer, peer);
    peer->connection = connection_open(
        &swarm.loop, (struct connection_request){.fd = fd,
                                                 .token = &swarm.token,
                                                 .max_frame_bytes = MAX_FRAME_TO_NODE,
                                                 .handlers = &handlers,
                                                 .context = peer});
}

static void describe_nodes(int nodes, int workers, const char *dialect)
{
    bool is_paddle = text_starts(dialect, "paddle");
    struct strlist ports = {0};
    for (int i = 0; is_paddle && i < workers; i++)
        strlist_add(&swarm.arena, &ports, arena_printf(&swarm.arena, "%d", FIRST_PORT + i));
    swarm.ports = strlist_join(&swarm.arena, &ports, ",");
    swarm.hello = (struct hello){
        .config = {.job_id = is_paddle ? "default" : "none",
                   .dialect = dialect,
                   .min_nodes = nodes,
                   .max_nodes = nodes,
                   .node_timeout = NODE_TIMEOUT},
        .host = "peer",
        .counts.of[ROLE_TRAINER] = workers,
        .rank = -1,
        .needs_node_list = is_paddle,
        .join_timeout = 10L * NODE_TIMEOUT,
    };
}

int main(int argc, char **argv)
{
    int nodes;
    int workers;
    if (argc != 6 || !text_to_int(argv[1], 1, MAX_PORT, &swarm.port) ||
        !text_to_int(argv[2], 1, MAX_NODES, &swarm.count) ||
        !text_to_int(argv[3], swarm.count, MAX_NODES, &nodes) ||
        !text_to_int(argv[4], 1, MAX_WORKERS, &workers))
        return 2;
    file_limit_raise();
    uv_loop_init(&swarm.loop);
    struct arena arena = {0};
    struct error error;
    const char *token = getenv(TOKEN_VARIABLE);
    if (!token && !user_token_read(&arena, &token, &error))
        return error_report(&error);
    token_make(&swarm.token, token);
    arena_free(&arena);
    describe_nodes(nodes, workers, argv[5]);
    swarm.peers = xcalloc((size_t)swarm.count, sizeof *swarm.peers);
    swarm.began_at = uv_hrtime();
    for (int i = 0; i < CONNECTING_AT_ONCE; i++)
        connect_next();
    return uv_run(&swarm.loop, UV_RUN_DEFAULT);
}
