/* An opt_info, and the inside of one or of its table. What is accepted must make tables that work,
 * and that a manifest can describe, or their saves could not be loaded. */
#include "tables.h"

#include "base/text.h"
#include "ps/config/settings.h"
#include "ps/config/table_fields.h"

static json_t *table_to_json(struct table_config table)
{
    struct fields fields = fields_write_json();
    table_fields(&fields, &table, 0);
    return fields.object;
}

static void require_round_trip(const struct table_config *table, struct arena *arena)
{
    struct error error;
    struct table_config copy;
    json_t *written = table_to_json(*table);
    struct fields fields = fields_read_json(written, "", arena, &error);
    table_fields(&fields, &copy, 0);
    require(fields_ok(&fields) && table_configs_match(table, &copy));
    require(text_equal(json_finish(written, arena), json_finish(table_to_json(copy), arena)));
}

static void try_text(struct arena *arena, const char *text)
{
    struct ps_settings settings;
    struct error error = {0};
    if (!ps_settings_read(&settings, arena, text, &error)) {
        require(error.kind == ERROR_INVALID && *error.message);
        return;
    }
    require(settings.config.table_count > 0 && settings.timeout > 0 && settings.wait_timeout > 0);
    require_working_rows(settings.config.tables, arena);
    for (int i = 0; i < settings.config.table_count; i++)
        require_round_trip(&settings.config.tables[i], arena);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    uint64_t bytes = 0;
    require(size_parse(text, &bytes) || bytes == 0);
    try_text(&arena, text);
    try_text(&arena, arena_printf(&arena, "{%s\"tables\":[{\"id\":0,\"dim\":1}]}", text));
    try_text(&arena, arena_printf(&arena, "{\"tables\":[{%s\"id\":0,\"dim\":1}]}", text));
    try_text(&arena, arena_printf(&arena, "{\"tables\":[{%s\"id\":0,\"size\":1}]}", text));
    try_text(&arena, arena_printf(&arena,
                                  "{\"fleet_desc\":\"server_param{downpour_server_param{"
                                  "downpour_table_param{accessor{%s}}}}\"}",
                                  text));
    arena_free(&arena);
    return 0;
}
