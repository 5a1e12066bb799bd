/* Calls on the tables of a job's servers. Each blocks until it is done. A client is for one thread.
 */
#pragma once

#include "ps/client/batch.h"
#include "ps/client/exchange.h"
#include "ps/config/config.h"

struct ps_client {
    struct exchange exchange;
    struct batch batch;
};

/* Waits for servers that have not started yet. */
bool ps_client_open(struct ps_client *client, const struct exchange_setup *setup,
                    struct error *error);
void ps_client_close(struct ps_client *client);

struct keys {
    const uint64_t *items; /* any values, and repeats too */
    size_t count;
};

/* `operation` is OPERATION_PULL, or OPERATION_PEEK to create no row. */
bool ps_pull(struct ps_client *client, const struct table_config *table, enum operation operation,
             struct keys keys, float *rows, struct error *error);

/* Repeats are summed first. It is applied once, even over a connection that breaks, and a batch
 * with a NaN or an infinity not at all. A table that is full may have taken part of it. */
bool ps_push(struct ps_client *client, const struct table_config *table, struct keys keys,
             const float *gradients, struct error *error);

bool ps_dense_pull(struct ps_client *client, const struct table_config *table, float *weights,
                   size_t size, struct error *error);
/* `operation` is OPERATION_DENSE_PUSH or OPERATION_DENSE_SET. */
bool ps_dense_send(struct ps_client *client, const struct table_config *table,
                   enum operation operation, const float *values, size_t size, struct error *error);

/* `operation` is OPERATION_SHRINK or OPERATION_CLEAR. */
bool ps_tidy(struct ps_client *client, const struct table_config *table, enum operation operation,
             struct error *error);
bool ps_statistics(struct ps_client *client, const struct table_config *table,
                   struct statistics *totals, struct error *error);
