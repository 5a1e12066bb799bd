#include "ps/server/server.h"

#include "base/net/gate.h"
#include "base/thread.h"
#include "ps/server/keeper.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct ps_server {
    struct ps_server_setup setup;
    struct token token;
    struct keeper *keepers[MOST_SHARDS];

    pthread_t thread;
    uv_loop_t loop;
    uv_async_t stop;
    struct gate *gate;
};

/* Even a client that is not taken in is welcomed, from which it learns what is wrong. */
static void admit(void *context, struct connection *connection, struct frame first)
{
    struct ps_server *server = context;
    struct wire_hello hello = {0};
    memcpy(&hello, first.data, first.length < sizeof hello ? first.length : sizeof hello);
    struct wire_welcome welcome = {WIRE_NAME,
                                   WIRE_VERSION,
                                   (uint32_t)server->setup.shards,
                                   hello.encrypted || server->setup.demands_encryption,
                                   (uint32_t)server->setup.index,
                                   (uint32_t)server->setup.servers};
    connection_send(connection, (struct frame){(const char *)&welcome, sizeof welcome});
    if (memcmp(hello.name, welcome.name, sizeof hello.name) != 0 || hello.version != WIRE_VERSION ||
        hello.shard >= welcome.shards) {
        connection_close(connection);
        return;
    }
    struct cipher cipher;
    struct link link;
    int fd = connection_release(connection, &cipher);
    if (link_open(&link, fd, &cipher, welcome.encrypted))
        keeper_hand_over(server->keepers[hello.shard], hello.client, &link);
}

static void on_stop(uv_async_t *stop)
{
    struct ps_server *server = stop->data;
    gate_close(server->gate);
    uv_close((uv_handle_t *)stop, NULL);
}

static void *take_connections(void *context)
{
    uv_run(&((struct ps_server *)context)->loop, UV_RUN_DEFAULT);
    return NULL;
}

static struct shard_limit limit_for_each(const struct ps_server_setup *setup)
{
    struct shard_limit limit = setup->limit;
    size_t parts = 0;
    for (int i = 0; i < setup->config->table_count; i++)
        parts += setup->config->tables[i].kind == TABLE_DENSE ? 0 : (size_t)setup->shards;
    if (limit.bytes && parts)
        limit.bytes = limit.bytes / parts + 1; /* never 0, which is no limit */
    return limit;
}

static bool start_keepers(struct ps_server *server)
{
    const struct ps_server_setup *setup = &server->setup;
    size_t shards = (size_t)setup->shards;
    for (size_t i = 0; i < shards; i++)
        if (!(server->keepers[i] =
                  keeper_start(setup->config, (size_t)setup->index * shards + i,
                               (size_t)setup->servers * shards, limit_for_each(setup))))
            return false;
    return true;
}

static bool open_gate(struct ps_server *server)
{
    if (uv_loop_init(&server->loop) < 0)
        return false;
    uv_async_init(&server->loop, &server->stop, on_stop);
    server->stop.data = server;
    server->gate = gate_open((struct gate_setup){
        &server->loop, server->setup.listener, &server->token, LARGEST_FIRST_FRAME, admit, server});
    if (thread_start(&server->thread, take_connections, server))
        return true;
    on_stop(&server->stop);
    take_connections(server);
    uv_loop_close(&server->loop);
    return false;
}

static void destroy(struct ps_server *server)
{
    close(server->setup.listener);
    for (int i = 0; i < MOST_SHARDS && server->keepers[i]; i++)
        keeper_stop(server->keepers[i]);
    free(server);
}

struct ps_server *ps_server_start(const struct ps_server_setup *setup, struct error *error)
{
    struct ps_server *server = xcalloc(1, sizeof *server);
    server->setup = *setup;
    token_make(&server->token, setup->token);

    if (setup->shards < 1 || setup->shards > MOST_SHARDS)
        error_set(error, STATUS_USAGE, "a server has from 1 to %d threads", MOST_SHARDS);
    else if (!start_keepers(server) || !open_gate(server))
        error_set(error, STATUS_INTERNAL, "cannot start the server's threads");
    else
        return server;
    destroy(server);
    return NULL;
}

void ps_server_stop(struct ps_server *server)
{
    uv_async_send(&server->stop);
    pthread_join(server->thread, NULL);
    uv_loop_close(&server->loop);
    destroy(server);
}
