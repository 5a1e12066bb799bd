/* The client's side of a pull or a push. It de-duplicates the keys, groups them by shard, cuts each
 * shard's keys into chunks, and runs those through the pipeline. Each call blocks until it is done.
 * A client is for one thread at a time. */
#pragma once

#include "ps/client/pipeline.h"
#include "ps/config/config.h"
#include "ps/table/key_batch.h"
#include "ps/wire/control_message.h"

#include <pthread.h>

struct ps_client {
    struct pipeline pipeline;
    struct key_batch batch;
    struct ps_client *next; /* in a pool */
};

/* Waits for servers that have not started yet. */
bool ps_client_open(struct ps_client *client, const struct server_list *servers,
                    struct error *error);
void ps_client_close(struct ps_client *client);

/* A pull, a push or another operation on one table. */
struct table_request {
    const struct table_config *table;
    enum data_operation operation;
    const uint64_t *keys; /* may repeat; unused for a dense table */
    size_t count;         /* of the keys, or of all the elements */
    const float *sent;
    float *received;
    uint32_t sync_worker, job, step; /* as in `struct data_header` */
    int summands;                    /* for a sync push: how many workers' pushes will be summed */
};

/* The floats that it sends or receives. */
size_t table_request_floats(const struct table_request *request);
/* Refuses one that does not suit its table, or that would send a NaN or an infinity. */
bool table_request_check(const struct table_request *request, struct error *error);

/* Repeated keys are summed first. A change is applied exactly once, even if the connection breaks,
 * and one that is refused not at all. */
bool ps_client_execute(struct ps_client *client, const struct table_request *request,
                       struct error *error);

bool ps_statistics(struct ps_client *client, const struct table_config *table,
                   struct table_stats *totals, struct error *error);

/* A worker's connection pool. Each call borrows a client, so threads do not wait for each other. */
struct client_pool {
    const struct server_list *servers;
    pthread_mutex_t lock;
    struct ps_client *idle;
};

void client_pool_init(struct client_pool *pool, const struct server_list *servers);
/* Closes the clients that are not in use. */
void client_pool_drain(struct client_pool *pool);

/* Makes sure that all servers can be reached. */
bool client_pool_connect(struct client_pool *pool, struct error *error);

/* The calls above, on a borrowed client. */
bool client_pool_perform(struct client_pool *pool, struct table_request request,
                         struct error *error);
bool client_pool_statistics(struct client_pool *pool, const struct table_config *table,
                            struct table_stats *totals, struct error *error);

/* Has every shard apply its buffered pushes of a sync step, unless it has already. */
bool client_pool_apply(struct client_pool *pool, const struct barrier_reply *step,
                       struct error *error);
