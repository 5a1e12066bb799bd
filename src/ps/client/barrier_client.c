#include "ps/client/barrier_client.h"

#include "base/files.h"
#include "base/log.h"
#include "base/thread.h"
#include "ps/checkpoint/checksum.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* How long a wait that has timed out continues, to learn who was missing. */
    MISSING_QUERY_TIMEOUT_MS = 1000,
    MAX_BOOT_ID_BYTES = 256,
};

struct barrier_client {
    struct server_list servers;
    pthread_t thread;
    atomic_bool is_stopping;

    pthread_mutex_t lock; /* of all below */
    pthread_cond_t changed;
    struct control_conn conn;
    bool has_connected;
    struct error session_error; /* has a kind once the session has ended */
    struct barrier_request request;
    struct barrier_reply last_reply; /* the last reply to the current request */
    struct arena reply_arena;
};

/* A failure is left to the thread, which reconnects. */
static void send_state(struct barrier_client *client)
{
    control_conn_send(&client->conn, barrier_request_to_json(client->request));
}

static void on_reply(struct barrier_client *client, json_t *message)
{
    struct arena arena = {0};
    struct barrier_reply reply;
    if (!barrier_reply_from_json(message, &reply, &arena)) {
        error_set(&client->session_error, ERROR_FAILED, "server 0 sent an invalid reply");
    } else if (!reply.is_open && reply.failure.kind) {
        client->session_error = reply.failure;
    } else if (reply.sequence == client->request.sequence && !client->last_reply.is_open) {
        struct arena last = client->reply_arena;
        client->reply_arena = arena;
        client->last_reply = reply;
        arena = last;
    }
    arena_free(&arena);
    json_decref(message);
    pthread_cond_broadcast(&client->changed);
}

/* Called with the lock, which it releases while it polls. */
static void receive_until_broken(struct barrier_client *client)
{
    struct pollfd wanted = {.fd = client->conn.fd, .events = POLLIN};
    while (!client->is_stopping && !client->session_error.kind) {
        json_t *message = NULL;
        enum transfer_status status = control_conn_receive(&client->conn, 0, &message);
        if (status == TRANSFER_BROKEN)
            return;
        if (status == TRANSFER_DONE) {
            on_reply(client, message);
            continue;
        }
        pthread_mutex_unlock(&client->lock);
        poll(&wanted, 1, -1);
        pthread_mutex_lock(&client->lock);
    }
}

/* Servers may stop once a worker has left, so such a worker reconnects only if it is waiting. */
static bool session_is_over(const struct barrier_client *client)
{
    const struct barrier_request *request = &client->request;
    return client->is_stopping || client->session_error.kind ||
           (request->is_leaving && !request->is_server && client->has_connected &&
            request->at == BARRIER_NONE);
}

static void *run_session(void *context)
{
    struct barrier_client *client = context;
    wait_set_cancel_flag(&client->is_stopping);
    pthread_mutex_lock(&client->lock);
    while (!session_is_over(client)) {
        struct control_conn conn;
        struct error error;
        pthread_mutex_unlock(&client->lock);
        bool is_connected = server_connect_control(&client->servers, 0, &conn, &error);
        pthread_mutex_lock(&client->lock);
        if (!is_connected) {
            client->session_error = error;
            break;
        }
        client->conn = conn;
        client->has_connected = true;
        send_state(client);
        receive_until_broken(client);
        control_conn_close(&client->conn);
    }
    if (!client->session_error.kind)
        error_set(&client->session_error, ERROR_UNAVAILABLE, "server 0 has stopped");
    pthread_cond_broadcast(&client->changed);
    pthread_mutex_unlock(&client->lock);
    return NULL;
}

static void destroy(struct barrier_client *client)
{
    arena_free(&client->reply_arena);
    pthread_cond_destroy(&client->changed);
    pthread_mutex_destroy(&client->lock);
    free(client);
}

struct barrier_client *barrier_client_start(const struct server_list *servers,
                                            struct barrier_request request, struct error *error)
{
    struct barrier_client *client = xcalloc(1, sizeof *client);
    *client =
        (struct barrier_client){.servers = *servers, .conn = NO_CONTROL_CONN, .request = request};
    client->request.at = BARRIER_NONE;
    client->request.pid_namespace = pid_namespace_id();
    client->request.pid = getpid();
    pthread_mutex_init(&client->lock, NULL);
    condition_init(&client->changed);
    if (thread_create(&client->thread, run_session, client))
        return client;
    destroy(client);
    error_set(error, ERROR_FAILED, "cannot start a thread");
    return NULL;
}

void barrier_client_disconnect(struct barrier_client *client)
{
    pthread_mutex_lock(&client->lock);
    client->is_stopping = true;
    if (client->conn.fd >= 0)
        shutdown(client->conn.fd, SHUT_RDWR);
    pthread_mutex_unlock(&client->lock);
}

void barrier_client_close_after_fork(const struct barrier_client *client)
{
    if (client && client->conn.fd >= 0)
        close(client->conn.fd);
}

void barrier_client_stop(struct barrier_client *client)
{
    if (!client)
        return;
    pthread_mutex_lock(&client->lock);
    client->request.has_closed = true;
    send_state(client);
    pthread_mutex_unlock(&client->lock);
    barrier_client_disconnect(client);
    pthread_join(client->thread, NULL);
    destroy(client);
}

static uint64_t start_request(struct barrier_client *client, struct barrier_args args)
{
    struct barrier_request *request = &client->request;
    request->at = args.at;
    request->wants_missing = args.at == BARRIER_NONE;
    request->failure = args.failure ? *args.failure : (struct error){0};
    snprintf(request->call, sizeof request->call, "%s", args.call ? args.call : "");
    client->last_reply = (struct barrier_reply){0};
    request->sequence++;
    send_state(client);
    return request->sequence;
}

static bool wait_for_change(struct barrier_client *client, struct error *error)
{
    if (client->session_error.kind)
        return fail(error, client->session_error.kind, "%s", client->session_error.message);
    condition_wait(&client->changed, &client->lock, WAIT_SLICE_MS);
    if (client->last_reply.is_open)
        return true;
    pthread_mutex_unlock(&client->lock);
    bool ok = wait_may_continue(error);
    pthread_mutex_lock(&client->lock);
    return ok;
}

static void query_missing(struct barrier_client *client)
{
    client->last_reply.missing = NULL;
    client->request.wants_missing = true;
    send_state(client);
}

static bool wait_until_open(struct barrier_client *client, struct barrier_args args,
                            struct error *error)
{
    char purpose[2 * MAX_CALL_LENGTH];
    if (args.call)
        snprintf(purpose, sizeof purpose, "reach %s, which every worker must call", args.call);
    else
        snprintf(purpose, sizeof purpose, "%s",
                 args.at == BARRIER_STEP ? "end the step" : "finish");
    const struct barrier_reply *last_reply = &client->last_reply;
    uint64_t sequence = start_request(client, args);
    struct long_wait wait = wait_begin(args.timeout);
    millis timed_out_at = NEVER;
    while (!last_reply->is_open) {
        if (client->request.sequence != sequence)
            return fail_invalid(error,
                                "this process has stopped while it was waiting at a barrier");
        if (timed_out_at != NEVER &&
            (last_reply->missing || clock_now() - timed_out_at > MISSING_QUERY_TIMEOUT_MS))
            return fail(error, ERROR_TIMED_OUT,
                        "gave up after %g s (wait_timeout) waiting for %s to %s",
                        clock_seconds(args.timeout),
                        last_reply->missing ? last_reply->missing : "server 0", purpose);
        if (last_reply->missing)
            log_info("waiting for %s to %s", last_reply->missing, purpose);
        client->last_reply.missing = NULL;
        if (timed_out_at == NEVER && wait_timed_out(&wait)) {
            timed_out_at = clock_now();
            query_missing(client);
        } else if (args.timeout != NEVER && wait_should_log(&wait)) {
            query_missing(client);
        }
        if (!wait_for_change(client, error))
            return false;
    }
    return true;
}

bool barrier_client_wait(struct barrier_client *client, struct barrier_args args,
                         struct barrier_reply *reply, struct error *error)
{
    struct barrier_request *request = &client->request;
    pthread_mutex_lock(&client->lock);
    bool ok = false;
    if (request->at != BARRIER_NONE) {
        error_set(error, ERROR_INVALID,
                  "this process is waiting at a barrier already; one thread of it makes the "
                  "collective calls");
    } else if (!wait_until_open(client, args, error)) {
        start_request(client, (struct barrier_args){.at = BARRIER_NONE}); /* withdraws from it */
    } else {
        ok = true;
        *reply = client->last_reply;
        request->job = reply->job;
        request->step = reply->step ? reply->step : request->step;
        if (args.at < COUNTED_BARRIERS)
            request->passed[args.at]++;
        request->at = BARRIER_NONE;
    }
    pthread_mutex_unlock(&client->lock);
    if (ok && reply->failure.kind)
        return fail(error, reply->failure.kind, "%s", reply->failure.message);
    return ok;
}

void barrier_client_last_step(struct barrier_client *client, uint32_t *job, uint32_t *step)
{
    pthread_mutex_lock(&client->lock);
    *job = (uint32_t)client->request.job;
    *step = (uint32_t)client->request.step;
    pthread_mutex_unlock(&client->lock);
}

uint64_t pid_namespace_id(void)
{
    struct arena arena = {0};
    struct stat space;
    const char *boot = file_read(&arena, "/proc/sys/kernel/random/boot_id", MAX_BOOT_ID_BYTES);
    uint64_t name = 0;
    if (boot && stat("/proc/self/ns/pid", &space) == 0)
        name = XXH3_64bits_withSeed(boot, strlen(boot), space.st_ino);
    arena_free(&arena);
    return name;
}

void barrier_client_leave(struct barrier_client *client, bool is_unfinished, millis timeout)
{
    struct error error;
    pthread_mutex_lock(&client->lock);
    client->request.is_leaving = true;
    client->request.is_unfinished = is_unfinished;
    start_request(client, (struct barrier_args){.at = BARRIER_NONE});
    struct long_wait wait = wait_begin(timeout);
    while (!client->last_reply.missing && !wait_timed_out(&wait))
        if (!wait_for_change(client, &error))
            break;
    pthread_mutex_unlock(&client->lock);
}
