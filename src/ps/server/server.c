#include "base/files.h"
#include "base/say.h"
#include "base/thread.h"
#include "ps/checkpoint/destination.h"
#include "ps/client/errands.h"
#include "ps/server/claim.h"
#include "ps/server/state.h"
#include "ps/wire/shared.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void send_welcome(const struct ps_server_setup *setup, struct connection *connection,
                         bool encrypted, bool shares_memory)
{
    struct wire_welcome welcome = {
        WIRE_NAME,    WIRE_VERSION,           (uint32_t)setup->shards,
        encrypted,    (uint32_t)setup->index, (uint32_t)setup->servers.count,
        shares_memory};
    connection_send(connection, (struct frame){(const char *)&welcome, sizeof welcome});
}

static void hand_to_keeper(struct ps_server *server, struct connection *connection,
                           const struct wire_hello *hello, bool encrypted)
{
    struct keeper *keeper = server->keepers[hello->shard];
    struct pages memory = {0};
    struct cipher cipher;
    struct link link;
    if (hello->invitation && !encrypted && !server->setup.servers.keeps_to_tcp)
        shared_offer(hello->invitation, SHARED_BYTES, &memory);
    keeper_expect(keeper, 1);
    send_welcome(&server->setup, connection, encrypted, memory.start != NULL);
    int fd = connection_release(connection, &cipher);
    if (link_open(&link, (struct link_setup){fd, &cipher, encrypted, memory}))
        keeper_hand_over(keeper, hello->client, &link);
    else
        keeper_expect(keeper, -1);
}

/* Even a client that is not taken in is welcomed, from which it learns what is wrong. */
static void admit(void *context, struct connection *connection, struct frame first)
{
    struct ps_server *server = context;
    struct wire_hello hello;
    bool can_serve = hello_read(&hello, first, (uint32_t)server->setup.shards);
    bool encrypted = hello.encrypted || server->setup.settings->encrypted;
    socket_keep_alive(connection_socket(connection));
    if (can_serve && hello.takes_steps)
        trail_note_steps(&server->trail);
    if (can_serve && hello.shard != NO_SHARD) {
        hand_to_keeper(server, connection, &hello, encrypted);
        return;
    }
    send_welcome(&server->setup, connection, encrypted, false);
    if (can_serve)
        desk_admit(server->desk, connection);
    else
        connection_close(connection);
}

static void close_doors(void *context)
{
    struct ps_server *server = context;
    gate_close(server->gate);
    desk_close(server->desk);
    uv_close((uv_handle_t *)&server->stop, NULL);
}

static void on_stop(uv_async_t *stop)
{
    struct ps_server *server = stop->data;
    desk_wind_down(server->desk, server->grace, close_doors, server);
}

static void *take_connections(void *context)
{
    uv_run(&((struct ps_server *)context)->loop, UV_RUN_DEFAULT);
    return NULL;
}

static struct shard_limit limit_for_each(const struct ps_server_setup *setup)
{
    const struct ps_config *config = &setup->settings->config;
    struct shard_limit limit = {setup->settings->memory_limit, setup->settings->evicts};
    size_t parts = 0;
    for (int i = 0; i < config->table_count; i++)
        parts += config->tables[i].kind == TABLE_DENSE ? 0 : (size_t)setup->shards;
    if (limit.bytes && parts)
        limit.bytes = limit.bytes / parts + 1; /* never 0, which is no limit */
    return limit;
}

static void make_stores(struct ps_server *server)
{
    const struct ps_server_setup *setup = &server->setup;
    size_t shards = (size_t)setup->shards;
    server->stores = arena_alloc(&server->arena, shards, sizeof *server->stores);
    for (size_t i = 0; i < shards; i++) {
        struct share share = {(size_t)setup->index * shards + i,
                              (size_t)setup->servers.count * shards};
        store_init(&server->stores[i],
                   (struct store_setup){&setup->settings->config, share, limit_for_each(setup),
                                        trail_note_dense_values, &server->trail});
    }
}

/* A checkpoint that cannot be loaded is no reason to begin afresh, and in time to save over it. */
static bool load_or_begin(struct ps_server *server, const char *path, bool must_exist,
                          struct arena *arena, struct error *error)
{
    struct manifest manifest;
    struct error problem;
    enum manifest_state state = manifest_read(&manifest, arena, path, &problem);
    struct strlist kept = destination_list_kept(arena, path);
    if (state == MANIFEST_ABSENT && !must_exist && kept.count == 0) {
        path = NULL;
    } else if (state == MANIFEST_GOOD && resume_from(server, &manifest, &problem)) {
        say(SAY_INFO, "server %d goes on from save %d at %s", server->setup.index, manifest.number,
            path);
    } else {
        return fail(error, problem.status, "%s%s", problem.message,
                    kept.count
                        ? arena_printf(
                              arena, "; to go on from an earlier save, copy %s over " MANIFEST_NAME,
                              kept.items[kept.count - 1])
                        : "");
    }
    trail_note_checkpoint(&server->trail, trail_mark(&server->trail), path, clock_wall());
    return true;
}

static bool resume(struct ps_server *server, const char *inherited, struct error *error)
{
    const char *own = server->places.checkpoints;
    const char *path = inherited ? inherited : own;
    if (own && !(folder_make(own, 0777) && access(own, W_OK | X_OK) == 0))
        return refuse(error, "cannot keep checkpoints in %s: %s", own, strerror(errno));
    if (own && server->setup.index == 0 &&
        !claim_folder(&server->claim, own, &server->setup, error))
        return false;
    if (!path && server->setup.is_restarted && server->setup.index == 0)
        say(SAY_INFO, "server 0 starts again with empty tables; give a checkpoint_dir, or have the "
                      "workers load a checkpoint");
    if (!path) {
        trail_note_checkpoint(&server->trail, 0, NULL, clock_wall());
        return true;
    }
    struct arena arena = {0};
    int pin = checkpoint_pin(path);
    bool is_good = load_or_begin(server, path, inherited != NULL, &arena, error);
    checkpoint_unpin(pin);
    arena_free(&arena);
    return is_good;
}

static bool open_doors(struct ps_server *server)
{
    if (uv_loop_init(&server->loop) < 0)
        return false;
    uv_async_init(&server->loop, &server->stop, on_stop);
    server->stop.data = server;
    server->desk = desk_open(server);
    server->gate =
        gate_open((struct gate_setup){&server->loop, server->setup.listener, &server->token,
                                      LARGEST_CONTROL_REQUEST, admit, server});
    if (thread_start(&server->thread, take_connections, server))
        return true;
    close_doors(server);
    take_connections(server);
    uv_loop_close(&server->loop);
    return false;
}

static bool start_threads(struct ps_server *server)
{
    for (int i = 0; i < server->setup.shards; i++)
        if (!(server->keepers[i] = keeper_start(&server->stores[i])))
            return false;
    server->figures = figures_start(server->setup.note, server->stores, server->setup.shards);
    return (server->leading = queue_start()) && (server->helping = queue_start()) &&
           open_doors(server);
}

static void destroy(struct ps_server *server)
{
    close(server->setup.listener);
    server->is_stopping = true;
    figures_stop(server->figures);
    queue_stop(server->leading);
    queue_stop(server->helping);
    for (int i = 0; i < server->setup.shards; i++) {
        if (server->keepers[i])
            keeper_stop(server->keepers[i]);
        store_free(&server->stores[i]);
    }
    trail_close(&server->trail);
    if (server->claim >= 0)
        close(server->claim);
    arena_free(&server->arena);
    free(server);
}

struct ps_server *ps_server_start(const struct ps_server_setup *setup, struct error *error)
{
    struct ps_server *server = xcalloc(1, sizeof *server);
    server->setup = *setup;
    server->setup.servers.is_hurried = &server->is_hurried;
    server->last_saved_at = -NEVER;
    server->claim = -1;
    token_make(&server->token, setup->servers.token);
    const char *inherited = trail_open(&server->trail, &server->arena, setup->note,
                                       setup->settings->mode == MODE_ASYNC);
    make_stores(server);
    if (places_find(&server->places, &server->arena, setup->settings, error) &&
        resume(server, inherited, error) &&
        (start_threads(server) ||
         fail(error, STATUS_INTERNAL, "cannot start the server's threads")))
        return server;
    destroy(server);
    return NULL;
}

/* Server 0 may have saved, and gone, before this one could ask. */
bool ps_server_save_last(struct ps_server *server, bool is_echoed, struct error *error)
{
    millis since = clock_now() - LAST_SAVE_ECHO;
    struct errand errand = {ERRAND_SAVE, .table = ALL_TABLES, .is_last = true,
                            .is_echoed = is_echoed};
    server->is_hurried = true;
    bool is_saved =
        errand_run(&server->setup.servers, errand, server->setup.settings->wait_timeout, error);
    server->is_hurried = false;
    return is_saved || (is_echoed && server->last_saved_at >= since);
}

/* Each is connected to every shard. */
bool ps_server_has_clients(const struct ps_server *server)
{
    return keeper_has_callers(server->keepers[0]);
}

void ps_server_stop(struct ps_server *server, millis grace)
{
    if (!server)
        return;
    server->grace = grace;
    uv_async_send(&server->stop);
    pthread_join(server->thread, NULL);
    uv_loop_close(&server->loop);
    destroy(server);
}
