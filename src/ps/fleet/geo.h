/* Geo-SGD: a worker trains a local copy of a table, and every few steps syncs with the servers. It
 * sends its delta divided by the number of workers, and adds what the servers' values have moved
 * by. `old` is the servers' values at the last sync.
 *
 * A sync refreshes only the rows that were used since the last one. Any other row is refreshed when
 * it is next used, so the servers need not record who has seen what. */
#pragma once

#include "base/buffer.h"
#include "ps/client/client.h"
#include "ps/table/dense_table.h"
#include "ps/table/sparse_table.h"

struct geo_table {
    const struct table_config *table;
    struct client_pool *pool;
    float workers;
    uint32_t round; /* counts the syncs, from 1 */

    struct sparse_table local;
    /* Numbered as `local` is. A row's `written` is the round of its last refresh. */
    struct hash_table old;
    struct buffer used; /* the keys of this round */

    struct dense_table dense;
    float *old_elements;
    uint32_t dense_round;
    bool is_dense_pushed;
};

void geo_init(struct geo_table *geo, const struct table_config *table, struct client_pool *pool,
              int workers);
/* Drops the copy. It can still be used. */
void geo_drop_copy(struct geo_table *geo);

/* For a pull, a peek or a push that has been checked. */
bool geo_perform(struct geo_table *geo, const struct table_request *request, struct error *error);

/* Sends this worker's deltas, and begins a round. With `fetches` it refreshes the rows that it has
 * used, all at once. */
bool geo_sync(struct geo_table *geo, bool fetches, struct error *error);
