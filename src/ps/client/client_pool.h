/* A worker's connection pool. Each call borrows a client, so threads do not wait for each other. */
#pragma once

#include "ps/client/client.h"

#include <pthread.h>

struct client_pool {
    const struct server_list *servers;
    pthread_mutex_t lock;
    struct pooled_client *idle;
};

void client_pool_init(struct client_pool *pool, const struct server_list *servers);
/* Closes the clients that are not in use. */
void client_pool_drain(struct client_pool *pool);

/* Makes sure that all servers can be reached. */
bool client_pool_connect(struct client_pool *pool, struct error *error);

/* As in client.h. */
bool client_pool_perform(struct client_pool *pool, struct table_request request,
                         struct error *error);
bool client_pool_apply(struct client_pool *pool, const struct barrier_reply *step,
                       struct error *error);
bool client_pool_statistics(struct client_pool *pool, const struct table_config *table,
                            struct table_stats *totals, struct error *error);
