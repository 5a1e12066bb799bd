/* A fleet_desc, and the inside of one of its tables. What is accepted must make a table that works.
 */
#include "fuzzing.h"

#include "ps/config/fleet_desc.h"
#include "ps/table/shard.h"

#include <string.h>

static void use(const struct table_config *table, struct arena *arena)
{
    struct shard shard;
    uint64_t key = 1;
    float *values = arena_alloc(arena, table_push_width(table), sizeof *values);
    shard_init(&shard, table, (struct shard_limit){0});
    require(shard_make_room(&shard, &key, 1, &(struct error){0}));
    shard_push(&shard, &key, 1, values);
    shard_peek(&shard, &key, 1, values);
    shard_clear(&shard);
}

static void try_text(struct arena *arena, const char *text, size_t length)
{
    struct ps_config config;
    struct error error = {0};
    if (!fleet_desc_read(&config, arena, text, length, &error))
        require(error.status == STATUS_USAGE && strstr(error.message, "fleet_desc"));
    else if (config.tables->kind != TABLE_DENSE)
        use(config.tables, arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *table = arena_printf(
        &arena, "server_param{downpour_server_param{downpour_table_param{accessor{%s}}}}",
        as_text(&arena, data, size));
    try_text(&arena, size ? (const char *)data : "", size);
    try_text(&arena, table, strlen(table));
    arena_free(&arena);
    return 0;
}
