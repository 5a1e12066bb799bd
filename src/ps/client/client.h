/* The client's side of a pull or a push. It de-duplicates the keys, groups them by shard, cuts each
 * shard's keys into chunks, and runs those through the pipeline. Each call blocks until it is done.
 * A client is for one thread at a time. */
#pragma once

#include "ps/client/pipeline.h"
#include "ps/config/config.h"
#include "ps/table/key_batch.h"
#include "ps/wire/control_message.h"

struct ps_client {
    struct pipeline pipeline;
    struct key_batch batch;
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
bool ps_perform(struct ps_client *client, const struct table_request *request, struct error *error);

/* Has every shard apply its buffered pushes of a sync step, unless it has already. */
bool ps_apply(struct ps_client *client, const struct barrier_reply *step, struct error *error);

bool ps_statistics(struct ps_client *client, const struct table_config *table,
                   struct table_stats *totals, struct error *error);
