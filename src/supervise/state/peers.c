#include "supervise/state/peers.h"

#include "base/files.h"
#include "base/log.h"
#include "base/net/ip.h"
#include "base/net/listener.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/work_queue.h"
#include "ps/wire/long_wait.h"
#include "state/node_conn.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_CLIENTS = 4096,
    /* A node that has failed to take a replica is left alone for this long. */
    RETRY_DELAY = 60000,
};

struct memory_client {
    LIST_ENTRY(memory_client) link;
    struct memory_peers *peers;
    struct data_conn conn;
    struct thread thread;
    /* The request in hand, and the loop's answer. */
    struct state_message request;
    struct slot *slot;
    int fd;
    uint64_t bytes;
    bool is_complete;
};

/* A connection to a node that takes replicas. It is the sending thread's. */
struct replica_target {
    struct replica_target *next;
    char *address;
    struct data_conn conn;
    millis retry_at;
};

struct replica_job {
    LIST_ENTRY(replica_job) link;
    struct memory_peers *peers;
    struct state_message request;
    char *address;
    int fd;
    atomic_bool is_cancelled;
    struct error error;
};

struct memory_peers {
    struct memory_peers_setup setup;
    struct token token;
    int fd, port;
    struct listener *listener;
    LIST_HEAD(, memory_client) clients;
    int client_count;

    struct work_queue *sender;
    struct replica_target *targets;
    LIST_HEAD(, replica_job) jobs;
    bool has_warned;
};

static struct holder *holder_for(const struct memory_peers *peers, uint64_t key)
{
    return peers->setup.find_holder(peers->setup.context, key);
}

/* Serving. The functions that a thread passes to the inbox run on the loop. */

static void begin_request(void *context)
{
    struct memory_client *client = context;
    const struct state_message *request = &client->request;
    struct holder *holder = holder_for(client->peers, request->key);
    client->slot = NULL;
    if (holder && request->kind == STATE_READ)
        client->slot = slots_find(&holder->slots, request->id, request->part);
    else if (holder && request->kind == STATE_WRITE)
        client->slot = holder_begin_replica(holder, request);
    client->fd = client->slot ? fcntl(client->slot->fd, F_DUPFD_CLOEXEC, 0) : -1;
    client->bytes = client->slot ? client->slot->bytes : 0;
}

static void end_replica(void *context)
{
    struct memory_client *client = context;
    holder_end_replica(holder_for(client->peers, client->request.key), client->slot,
                       client->is_complete);
}

static bool serve_read(struct memory_client *client, struct error *error)
{
    const struct state_message *request = &client->request;
    struct state_message reply = {.kind = STATE_READ, .bytes = {client->bytes}};
    if (client->fd < 0 || request->at + request->bytes[0] > client->bytes)
        reply.text = "that node does not hold it";
    return node_conn_send(&client->conn, &reply, error) &&
           (reply.text ||
            node_conn_send_file(&client->conn, client->fd, request->at, request->bytes[0], error));
}

/* It answers once before the bytes, and once when the replica counts. */
static bool serve_write(struct memory_client *client, struct error *error)
{
    struct state_message reply = {.kind = STATE_WRITE,
                                  .text = client->fd < 0 ? "it has no memory for them" : NULL};
    client->is_complete =
        node_conn_send(&client->conn, &reply, error) && !reply.text &&
        node_conn_receive_bytes(&client->conn, NULL, client->fd, client->bytes, error);
    if (client->slot && !inbox_call(client->peers->setup.inbox, end_replica, client))
        return false;
    return client->is_complete && node_conn_send(&client->conn, &reply, error);
}

static void free_client(void *context)
{
    struct memory_client *client = context;
    shutdown(client->conn.fd, SHUT_RDWR);
    thread_stop(&client->thread);
    LIST_REMOVE(client, link);
    client->peers->client_count--;
    data_conn_close(&client->conn);
    free(client);
}

static void *serve_client(void *context)
{
    struct memory_client *client = context;
    struct inbox *inbox = client->peers->setup.inbox;
    for (bool ok = true; ok;) {
        struct arena arena = {0};
        struct error error;
        poll(&(struct pollfd){.fd = client->conn.fd, .events = POLLIN}, 1, -1);
        client->fd = -1;
        ok = node_conn_receive(&client->conn, &client->request, &arena, &error) &&
             inbox_call(inbox, begin_request, client);
        if (ok)
            ok = (client->request.kind == STATE_READ ? serve_read : serve_write)(client, &error);
        if (client->fd >= 0)
            close(client->fd);
        arena_free(&arena);
    }
    inbox_post(inbox, free_client, client);
    return NULL;
}

static void admit(void *context, struct connection *connection, struct frame first)
{
    struct memory_peers *peers = context;
    struct data_conn conn;
    if (!node_conn_accept(&conn, connection, first))
        return;
    struct memory_client *client = xcalloc(1, sizeof *client);
    *client = (struct memory_client){.peers = peers, .conn = conn};
    LIST_INSERT_HEAD(&peers->clients, client, link);
    if (++peers->client_count > MAX_CLIENTS || !thread_start(&client->thread, serve_client, client))
        free_client(client);
}

/* Sending */

static struct replica_target *target_at(struct memory_peers *peers, const char *address)
{
    struct replica_target *target = peers->targets;
    while (target && !text_equal(target->address, address))
        target = target->next;
    if (target)
        return target;
    target = xcalloc(1, sizeof *target);
    *target =
        (struct replica_target){.next = peers->targets, .address = xstrdup(address), .conn.fd = -1};
    return peers->targets = target;
}

static void forget_targets(void *context)
{
    struct memory_peers *peers = context;
    for (struct replica_target *target; (target = peers->targets);) {
        peers->targets = target->next;
        data_conn_close(&target->conn);
        free(target->address);
        free(target);
    }
}

static void free_job(struct replica_job *job)
{
    LIST_REMOVE(job, link);
    free(job->address);
    free(job);
}

/* A lost node fails its copies before it ends the generation, which is not worth a warning. */
static void on_replica_sent(void *context)
{
    struct replica_job *job = context;
    struct memory_peers *peers = job->peers;
    if (job->error.kind && !job->is_cancelled && !peers->has_warned) {
        peers->has_warned = true;
        log_warning("cannot copy snapshots to the node at %s (%s), so losing this node would cost "
                    "all steps since the last save",
                    job->address, job->error.message);
    }
    if (!job->is_cancelled)
        holder_replicated(holder_for(peers, job->request.key), job->request.id, job->request.part);
    free_job(job);
}

static bool send_replica(struct replica_job *job, struct data_conn *conn, struct error *error)
{
    struct arena arena = {0};
    struct state_message reply;
    bool ok = (conn->fd >= 0 || node_conn_connect(conn, job->address, &job->peers->token, error)) &&
              node_conn_send(conn, &job->request, error) &&
              node_conn_receive(conn, &reply, &arena, error) &&
              node_conn_send_file(conn, job->fd, 0, job->request.bytes[0], error) &&
              node_conn_receive(conn, &reply, &arena, error);
    arena_free(&arena);
    return ok;
}

/* A step that has no replica replaces one that has. So a failure is tried again for as long as it
 * takes the job to notice a lost node, which cancels the copy. */
static void run_replica_job(void *context)
{
    struct replica_job *job = context;
    struct replica_target *target = target_at(job->peers, job->address);
    millis gives_up_at = clock_now() + 2 * job->peers->setup.spec->rdzv.node_timeout;
    wait_set_cancel_flag(&job->is_cancelled);
    while (clock_now() >= target->retry_at && !job->is_cancelled) {
        job->error = (struct error){0};
        struct error error;
        if (send_replica(job, &target->conn, &error))
            break;
        job->error = error;
        data_conn_close(&target->conn);
        if (error.kind != ERROR_UNAVAILABLE || target->retry_at || clock_now() >= gives_up_at)
            target->retry_at = clock_now() + RETRY_DELAY;
        else
            poll(NULL, 0, WAIT_SLICE_MS / 10);
    }
    if (target->conn.fd >= 0)
        target->retry_at = 0;
    wait_set_cancel_flag(NULL);
    close(job->fd);
    inbox_post(job->peers->setup.inbox, on_replica_sent, job);
}

void memory_peers_replicate(struct memory_peers *peers, uint64_t key, const struct slot *slot,
                            const char *address)
{
    struct replica_job *job = xcalloc(1, sizeof *job);
    *job = (struct replica_job){.peers = peers,
                                .request = {.kind = STATE_WRITE,
                                            .key = key,
                                            .id = slot->id,
                                            .part = slot->part,
                                            .is_extra = slot->is_extra,
                                            .bytes = {slot->bytes}},
                                .address = xstrdup(address),
                                .fd = fcntl(slot->fd, F_DUPFD_CLOEXEC, 0)};
    LIST_INSERT_HEAD(&peers->jobs, job, link);
    work_queue_add(peers->sender, run_replica_job, job);
}

void memory_peers_cancel(struct memory_peers *peers)
{
    struct replica_job *job;
    LIST_FOREACH(job, &peers->jobs, link)
    job->is_cancelled = true;
    work_queue_add(peers->sender, forget_targets, peers);
}

/* The listener */

/* The address that others reach this node at may be a router's, or a name. */
static int listen_for_peers(struct port_range range, const char *address, int *port)
{
    if (!ip_is_numeric(address) || !ip_is_local(address))
        return port_listen(range, port);
    int reservation = range.high ? port_reserve_free(range, 0, port) : -1;
    if (range.high && reservation < 0)
        return -1;
    if (reservation >= 0)
        close(reservation);
    return port_listen_at(address, port);
}

struct memory_peers *memory_peers_open(struct memory_peers_setup setup, const char *address)
{
    struct work_queue *sender = work_queue_start();
    if (!sender)
        return NULL;
    struct memory_peers *peers = xcalloc(1, sizeof *peers);
    *peers = (struct memory_peers){.setup = setup, .sender = sender};
    token_make(&peers->token, setup.spec->rdzv.token);
    peers->fd = listen_for_peers(setup.spec->ports.range, address, &peers->port);
    if (peers->fd < 0) {
        log_warning("cannot listen for other nodes' snapshots: %s", port_explain(errno));
        return peers;
    }
    peers->listener = listener_open((struct listener_config){.loop = setup.loop,
                                                             .listener = peers->fd,
                                                             .token = &peers->token,
                                                             .max_frame_bytes = MAX_FIRST_FRAME,
                                                             .admit = admit,
                                                             .context = peers});
    return peers;
}

void memory_peers_close(struct memory_peers *peers)
{
    if (!peers)
        return;
    listener_close(peers->listener);
    if (peers->fd >= 0)
        close(peers->fd);
    memory_peers_cancel(peers);
    work_queue_stop(peers->sender);
    for (struct replica_job *job = LIST_FIRST(&peers->jobs), *next; job; job = next) {
        next = LIST_NEXT(job, link);
        free_job(job);
    }
    for (struct memory_client *client = LIST_FIRST(&peers->clients), *next; client; client = next) {
        next = LIST_NEXT(client, link);
        free_client(client);
    }
    free(peers);
}

const char *memory_peers_address(const struct memory_peers *peers, struct arena *arena,
                                 const char *host)
{
    return peers && peers->fd >= 0 ? endpoint_format(arena, host, peers->port) : "";
}

void memory_peers_add_token(const struct memory_peers *peers, struct arena *arena,
                            struct state_message *location)
{
    size_t size = 2 * sizeof peers->token.digest + 1;
    location->has_token = peers->token.given;
    location->token = sodium_bin2hex(arena_alloc(arena, size, 1), size, peers->token.digest,
                                     sizeof peers->token.digest);
}
