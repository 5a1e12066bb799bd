/* The file that a server leaves in a save for workers that outlive it. */
#include "fuzzing.h"

#include "ps/server/handover.h"

static void read_bytes(const struct buffer *bytes)
{
    struct table_config tables[] = {
        {.id = 0, .kind = TABLE_SPARSE, .dim = 2, .rule = sparse_rule_defaults(SPARSE_ADAGRAD)},
        {.id = 1, .kind = TABLE_DENSE, .dim = 4, .dense_rule = dense_rule_defaults(DENSE_ADAM)},
    };
    struct ps_config config = {.tables = tables, .table_count = COUNT_OF(tables)};
    struct save_tracker tracker = {.setup = &(struct ps_server_setup){.shards = 1}};
    struct buffer records = {0};
    struct shard shard;
    shard_init(&shard, (struct shard_setup){.config = &config, .partition = {0, 1}});
    handover_read(bytes, &tracker, &shard, &records);
    require(tracker.ancestor_count <= MAX_ANCESTORS);
    require(records.length % sizeof(struct dedup_record) == 0);
    struct data_header apply = {.operation = OPERATION_APPLY,
                                .count = 1,
                                .size = shard.sync.last_step % INT32_MAX + 1,
                                .job = shard.sync.job};
    shard_serve(&shard, &(struct row_reservation){0}, &apply, NULL, NULL, &(uint32_t){0},
                &(struct error){0});
    buffer_free(&records);
    shard_free(&shard);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    /* Few inputs would have the right version and lengths by chance. */
    const uint64_t start[] = {WIRE_VERSION | (uint64_t)1 << 32, 0, 0, size};
    struct buffer bytes = {0};
    buffer_append(&bytes, data, size);
    read_bytes(&bytes);
    bytes.length = 0;
    buffer_append(&bytes, start, sizeof start);
    buffer_append(&bytes, data, size);
    read_bytes(&bytes);
    buffer_free(&bytes);
    return 0;
}
