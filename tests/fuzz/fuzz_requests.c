/* Requests to a shard, from a client that has the token. Each starts with six bytes of its header.
 */
#include "fuzzing.h"

#include "ps/server/store.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static uint64_t answer[LARGEST_PAYLOAD / sizeof(uint64_t)];
    struct sparse_rule rule = sparse_rule_defaults(SPARSE_ADAGRAD);
    struct table_config tables[] = {
        {0, TABLE_SPARSE, 2, .rule = rule},
        {1, TABLE_CTR, 2, .rule = rule, .ctr = {CTR_UNIT, rule, .click_coeff = 1}},
        {2, TABLE_DENSE, 0, .dense_rule = dense_rule_defaults(DENSE_ADAM)},
    };
    struct ps_config config = {tables, COUNT_OF(tables)};
    struct store store;
    store_init(&store, &config, 1, 2, (struct shard_limit){300, size % 2});
    while (size >= 6 && size - 6 >= data[5]) {
        struct header request = {0,       data[0] % 11U, data[1] % 4U, data[2],
                                 data[3], data[4],       data[5]};
        void *payload = memcpy(xcalloc(request.length, 1), data + 6, request.length);
        uint32_t length = 0;
        store_serve(&store, &request, payload, answer, &length, &(struct error){0});
        require(length <= sizeof answer);
        free(payload);
        data += 6 + request.length;
        size -= 6 + request.length;
    }
    store_free(&store);
    return 0;
}
