#include "base/net/ip.h"
#include "base/thread.h"
#include "ps/checkpoint/checksum.h"
#include "ps/server/state.h"
#include "ps/wire/shared.h"

#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static enum loss_policy loss_policy_of(const struct ps_server *server)
{
    if (server->recovery.facts.watches_workers || server->setup.kind == SERVER_EMBEDDED)
        return LOSS_UNCHECKED;
    return server->setup.settings->checkpoints.interval ? LOSS_WARNS : LOSS_FAILS;
}

static struct wire_welcome make_welcome(const struct ps_server *server,
                                        const struct wire_hello *hello, int fd)
{
    const struct ps_server_setup *setup = &server->setup;
    const struct ps_settings *settings = setup->settings;
    struct wire_welcome welcome = {
        .name = WIRE_NAME,
        .version = WIRE_VERSION,
        .shards = (uint32_t)setup->shards,
        .encrypted =
            hello->encrypted || encryption_applies(settings->encryption, socket_is_local(fd)),
        .index = (uint32_t)setup->index,
        .servers = (uint32_t)setup->servers.count,
        .suite = cipher_choose((uint32_t)hello->suites),
        .can_be_full = settings->memory_limit && !settings->evicts,
        .on_loss = loss_policy_of(server),
        .ancestor_count = server->recovery.ancestor_count,
        .run = server->recovery.run};
    memcpy(welcome.ancestors, server->recovery.ancestors, sizeof welcome.ancestors);
    return welcome;
}

static void send_welcome(struct connection *connection, const struct wire_welcome *welcome)
{
    size_t unused = (MAX_ANCESTORS - welcome->ancestor_count) * sizeof *welcome->ancestors;
    connection_send(connection, (struct frame){(const char *)welcome, sizeof *welcome - unused});
}

static void hand_to_keeper(struct ps_server *server, struct connection *connection,
                           const struct wire_hello *hello, struct wire_welcome *welcome)
{
    struct keeper *keeper = server->keepers[hello->shard];
    struct cipher cipher;
    struct link link;
    struct link_setup setup = {.cipher = &cipher,
                               .encrypted = welcome->encrypted,
                               .suite = (enum cipher_suite)welcome->suite};
    if (hello->invitation && !setup.encrypted && !server->setup.servers.keeps_to_tcp)
        shared_offer(hello->invitation, SHARED_BYTES, &setup.shared);
    welcome->shares_memory = setup.shared.start != NULL;
    recovery_note_client(&server->recovery, hello->takes_steps);
    keeper_expect(keeper, 1);
    send_welcome(connection, welcome);
    setup.fd = connection_release(connection, &cipher);
    if (link_open(&link, setup))
        keeper_hand_over(keeper, hello->client, &link);
    else
        keeper_expect(keeper, -1);
}

/* A client that cannot be served is still welcomed, from which it learns what is wrong. One that
 * finds the tables closed is not, and tries again until the next server is there. */
static void admit(void *context, struct connection *connection, struct frame first)
{
    struct ps_server *server = context;
    struct wire_hello hello;
    bool can_serve = hello_read(&hello, first, (uint32_t)server->setup.shards);
    struct wire_welcome welcome = make_welcome(server, &hello, connection_socket(connection));
    socket_keep_alive(connection_socket(connection));
    if (!can_serve) {
        send_welcome(connection, &welcome);
        connection_close(connection);
    } else if (hello.shard == NO_SHARD) {
        send_welcome(connection, &welcome);
        desk_admit(server->desk, connection);
    } else if (server->recovery.closing) {
        connection_close(connection);
    } else {
        hand_to_keeper(server, connection, &hello, &welcome);
    }
}

static void close_doors(void *context)
{
    struct ps_server *server = context;
    listener_close(server->gate);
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
    server->records = arena_alloc(&server->arena, shards, sizeof *server->records);
    server->stores = arena_alloc(&server->arena, shards, sizeof *server->stores);
    for (size_t i = 0; i < shards; i++) {
        struct share share = {(size_t)setup->index * shards + i,
                              (size_t)setup->servers.count * shards};
        store_init(&server->stores[i],
                   (struct store_setup){.config = &setup->settings->config,
                                        .share = share,
                                        .limit = limit_for_each(setup),
                                        .outlives_jobs = setup->kind == SERVER_STANDS_ALONE});
    }
}

/* Servers that no launcher of ours has started have only their addresses in common. */
static uint64_t identify_job(struct ps_server *server)
{
    const struct server_list *servers = &server->setup.servers;
    uint64_t job = server->recovery.facts.job;
    if (server->setup.kind == SERVER_EMBEDDED)
        randombytes_buf(&job, sizeof job);
    if (server->recovery.facts.is_known || server->setup.kind == SERVER_EMBEDDED)
        return job;
    for (int i = 0; i < servers->count; i++) {
        const struct endpoint *endpoint = &servers->endpoints[i];
        job = XXH3_64bits_withSeed(endpoint->host, strlen(endpoint->host),
                                   job + (uint64_t)endpoint->port);
    }
    return job;
}

static bool open_doors(struct ps_server *server)
{
    if (uv_loop_init(&server->loop) < 0)
        return false;
    uv_async_init(&server->loop, &server->stop, on_stop);
    server->stop.data = server;
    server->desk = desk_open(server);
    server->gate = listener_open((struct listener_config){
        &server->loop, server->setup.listener, &server->token, MAX_CONTROL_REQUEST, admit, server});
    if (thread_create(&server->thread, take_connections, server))
        return true;
    close_doors(server);
    take_connections(server);
    uv_loop_close(&server->loop);
    return false;
}

static bool start_threads(struct ps_server *server)
{
    for (int i = 0; i < server->setup.shards; i++) {
        server->keepers[i] =
            keeper_start(&server->stores[i], &server->recovery, &server->records[i]);
        if (!server->keepers[i])
            return false;
    }
    server->leading = work_queue_start();
    server->helping = work_queue_start();
    return server->leading && server->helping;
}

static void destroy(struct ps_server *server)
{
    close(server->setup.listener);
    server->is_stopping = true;
    work_queue_stop(server->leading);
    work_queue_stop(server->helping);
    for (int i = 0; i < server->setup.shards; i++) {
        if (server->keepers[i])
            keeper_stop(server->keepers[i]);
        store_free(&server->stores[i]);
        buffer_free(&server->records[i]);
    }
    recovery_free(&server->recovery);
    claim_release(&server->save_claim, true);
    claim_release(&server->own_claim, false);
    pthread_mutex_destroy(&server->last_save_lock);
    arena_free(&server->arena);
    free(server);
}

struct ps_server *ps_server_new(const struct ps_server_setup *setup, struct error *error)
{
    struct ps_server *server = xcalloc(1, sizeof *server);
    server->setup = *setup;
    server->setup.servers.is_hurried = &server->is_hurried;
    server->own_claim = server->save_claim = NO_CLAIM;
    server->saved_closings =
        arena_alloc(&server->arena, (size_t)setup->servers.count, sizeof *server->saved_closings);
    pthread_mutex_init(&server->last_save_lock, NULL);
    token_make(&server->token, setup->servers.token);
    recovery_init(&server->recovery, &server->setup, &server->arena);
    server->job = identify_job(server);
    make_stores(server);
    if (places_find(&server->places, &server->arena, setup->settings, error) &&
        server_resume(server, error) &&
        (start_threads(server) || fail(error, ERROR_FAILED, "cannot start the server's threads")))
        return server;
    destroy(server);
    return NULL;
}

bool ps_server_open(struct ps_server *server, struct error *error)
{
    const struct job_facts *facts = &server->recovery.facts;
    server->is_open = open_doors(server);
    if (server->is_open && facts->is_known)
        server->figures = figures_start((struct figures_setup){
            .recovery = &server->recovery,
            .stores = server->stores,
            .take_facts =
                server->setup.index == 0 && facts->watches_workers ? desk_take_facts : NULL,
            .context = server->desk});
    return (server->is_open && (server->figures || !facts->is_known)) ||
           fail(error, ERROR_FAILED, "cannot start the server's threads");
}

void ps_server_stop(struct ps_server *server, millis grace)
{
    if (!server)
        return;
    figures_stop(server->figures);
    if (server->is_open) {
        server->grace = grace;
        uv_async_send(&server->stop);
        pthread_join(server->thread, NULL);
        uv_loop_close(&server->loop);
    }
    destroy(server);
}

void ps_server_close_after_fork(struct ps_server *server)
{
    if (!server)
        return;
    claim_close_after_fork(&server->own_claim);
    claim_close_after_fork(&server->save_claim);
}

struct resume_report ps_server_describe(struct ps_server *server, struct arena *arena)
{
    return recovery_describe(&server->recovery, arena);
}
