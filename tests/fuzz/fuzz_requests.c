/* Requests to a shard, from a client that has the token. Each starts with eight bytes of its
 * header.
 */
#include "fuzzing.h"

#include "ps/server/shard.h"

#include <string.h>

enum {
    HEAD_BYTES = 8
};

/* Few headers would suit their table by chance, so the last byte can ask for one that does. */
static struct data_header header_in(const uint8_t *head, const struct ps_config *config)
{
    struct data_header request = {.sequence = 0,
                                  .operation = head[0] % (OPERATION_REFUSED + 2U),
                                  .table = head[1] % 4U,
                                  .count = head[2],
                                  .offset = head[3],
                                  .size = head[4],
                                  .length = head[5],
                                  .sync_worker = head[6] < 250 ? head[6] % 4U : MAX_TRAINERS + 1,
                                  .job = head[7] >= 250,
                                  .step = head[7] / 2U % 4,
                                  .ends_call = head[7] & 8};
    const struct table_config *table = config_find_table(config, (int)request.table);
    if (head[7] % 2 || !table ||
        (request.operation >= OPERATION_STATISTICS && request.operation != OPERATION_RESERVE))
        return request;
    request.offset = 0;
    if (table->kind == TABLE_DENSE) {
        request.size %= 8;
        request.count = request.size - request.size / 2;
        request.length = request.operation == OPERATION_DENSE_PULL ? 0 : request.count * 4;
        return request;
    }
    bool sends = request.operation >= OPERATION_PUSH && request.operation != OPERATION_RESERVE;
    size_t floats = sends ? table_push_width(table) : 0;
    request.count %= 8;
    request.size = (uint32_t)table_pull_width(table);
    request.length = request.count * (uint32_t)(sizeof(uint64_t) + floats * sizeof(float));
    return request;
}

static void serve(struct shard *shard, struct row_reservation *reservation,
                  const struct data_header *request, const uint8_t *bytes)
{
    static uint64_t response[MAX_PAYLOAD_BYTES / sizeof(uint64_t)];
    struct error error = {0};
    uint32_t length = 0;
    void *payload = memcpy(xcalloc(request->length, 1), bytes, request->length);
    require(shard_serve(shard, reservation, request, payload, response, &length, &error) ||
            error.kind);
    require(length <= sizeof response);
    free(payload);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct sparse_rule rule = sparse_rule_defaults(SPARSE_ADAGRAD);
    struct table_config tables[] = {
        {0, TABLE_SPARSE, 2, .rule = rule},
        {1, TABLE_CTR, 2, .rule = rule, .ctr = {CTR_UNIT, rule, .click_coeff = 1}},
        {2, TABLE_DENSE, 0, .dense_rule = dense_rule_defaults(DENSE_ADAM)},
    };
    struct ps_config config = {.tables = tables, .table_count = COUNT_OF(tables)};
    struct shard shard;
    struct row_reservation reservations[2] = {0};
    shard_init(&shard, (struct shard_setup){
                           .config = &config, .partition = {1, 2}, .limit = {300, size % 2}});
    while (size >= HEAD_BYTES) {
        struct data_header request = header_in(data, &config);
        if (size - HEAD_BYTES < request.length)
            break;
        serve(&shard, &reservations[data[1] / 128], &request, data + HEAD_BYTES);
        data += HEAD_BYTES + request.length;
        size -= HEAD_BYTES + request.length;
    }
    /* So that whatever is still held is applied. */
    struct data_header apply = {.operation = OPERATION_APPLY,
                                .count = 2,
                                .size = shard.sync.last_step % INT32_MAX + 1,
                                .job = shard.sync.job};
    serve(&shard, reservations, &apply, (uint8_t[1]){0});
    for (size_t i = 0; i < COUNT_OF(reservations); i++)
        shard_release(&shard, &reservations[i]);
    for (size_t i = 0; i < COUNT_OF(tables); i++)
        require(shard.sparse[i].rows.count <= shard.sparse[i].max_rows &&
                !shard.sparse[i].reserved);
    shard_free(&shard);
    return 0;
}
