/* A fleet_desc, and the inside of one of its tables. What is accepted must make a table that works.
 */
#include "tables.h"

#include "ps/config/fleet_desc.h"

#include <string.h>

static void try_text(struct arena *arena, const char *text, size_t length)
{
    struct ps_config config;
    struct error error = {0};
    if (!fleet_desc_read(&config, arena, text, length, &error))
        require(error.kind == ERROR_INVALID && strstr(error.message, "fleet_desc"));
    else
        require_working_rows(config.tables, arena);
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
