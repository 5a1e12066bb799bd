#include "ps/client/client_pool.h"

#include <stdlib.h>

struct pooled_client {
    struct ps_client client;
    struct pooled_client *next;
};

void client_pool_init(struct client_pool *pool, const struct server_list *servers)
{
    *pool = (struct client_pool){.servers = servers};
    pthread_mutex_init(&pool->lock, NULL);
}

static struct pooled_client *take_idle(struct client_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    struct pooled_client *entry = pool->idle;
    if (entry)
        pool->idle = entry->next;
    pthread_mutex_unlock(&pool->lock);
    return entry;
}

static void discard(struct pooled_client *entry)
{
    ps_client_close(&entry->client);
    free(entry);
}

void client_pool_drain(struct client_pool *pool)
{
    for (struct pooled_client *entry; (entry = take_idle(pool));)
        discard(entry);
}

static struct pooled_client *borrow(struct client_pool *pool, struct error *error)
{
    struct pooled_client *entry = take_idle(pool);
    if (entry)
        return entry;
    entry = xcalloc(1, sizeof *entry);
    if (ps_client_open(&entry->client, pool->servers, error))
        return entry;
    free(entry);
    return NULL;
}

/* Returns `result`. A client that failed in the middle of a call is not reused. */
static bool release(struct client_pool *pool, struct pooled_client *entry, bool result)
{
    if (entry->client.pipeline.is_broken) {
        discard(entry);
        return result;
    }
    pthread_mutex_lock(&pool->lock);
    entry->next = pool->idle;
    pool->idle = entry;
    pthread_mutex_unlock(&pool->lock);
    return result;
}

bool client_pool_connect(struct client_pool *pool, struct error *error)
{
    struct pooled_client *entry = borrow(pool, error);
    if (!entry)
        return false;
    return release(pool, entry, true);
}

bool client_pool_perform(struct client_pool *pool, struct table_request request,
                         struct error *error)
{
    struct pooled_client *entry = borrow(pool, error);
    if (!entry)
        return false;
    return release(pool, entry, ps_perform(&entry->client, &request, error));
}

bool client_pool_apply(struct client_pool *pool, const struct barrier_reply *step,
                       struct error *error)
{
    struct pooled_client *entry = borrow(pool, error);
    if (!entry)
        return false;
    return release(pool, entry, ps_apply(&entry->client, step, error));
}

bool client_pool_statistics(struct client_pool *pool, const struct table_config *table,
                            struct table_stats *totals, struct error *error)
{
    struct pooled_client *entry = borrow(pool, error);
    if (!entry)
        return false;
    return release(pool, entry, ps_statistics(&entry->client, table, totals, error));
}
