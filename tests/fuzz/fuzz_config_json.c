/* A resolved configuration, after a first line that is a name to look up in it. */
#include "fuzzing.h"

#include "config/config.h"

#include <string.h>

static void look_up(const lb_config *section, const char *name)
{
    const char *text = NULL;
    int64_t integer;
    double number;
    int boolean;
    char *json = lb_config_json(section, name);
    int errors = (lb_config_text(section, name, &text) != LB_OK) +
                 (lb_config_integer(section, name, &integer) != LB_OK) +
                 (lb_config_number(section, name, &number) != LB_OK) +
                 (lb_config_boolean(section, name, &boolean) != LB_OK);
    require(json ? errors >= 2 : errors == 0);
    require(!text == !(json && *json == '"'));
    lb_free(json);
}

static void read_with(const char *text, const char *name)
{
    lb_config *config;
    struct error error;
    if (!config_json_parse(&config, text, "input", &error)) {
        require(strncmp(error.message, "input ", strlen("input ")) == 0);
        return;
    }
    look_up(config, name);
    look_up(lb_config_runner(config), name);
    for (int i = 0; lb_config_phase(config, i); i++)
        look_up(lb_config_phase(config, i), name);
    lb_config_close(config);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    char *text = as_text(&arena, data, size);
    const char *name = strsep(&text, "\n");
    if (text) {
        read_with(text, name);
        /* In a good frame too, which the fuzzer would take long to find. */
        read_with(arena_printf(&arena,
                               "{\"version\": 1, \"splits_data\": true, \"values\": {\"a\": %s}, "
                               "\"runner\": {\"a\": {\"a\": %s}}, \"phases\": [{\"name\": %s}]}",
                               text, text, text),
                  name);
    }
    arena_free(&arena);
    return 0;
}
