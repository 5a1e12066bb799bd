/* The parsers of single values. */
#include "base/address.h"
#include "base/bitset.h"
#include "base/files.h"
#include "base/json.h"
#include "base/option_value.h"
#include "base/proc_stat.h"
#include "base/range.h"
#include "base/text.h"
#include "fuzzing.h"
#include "job/devices.h"
#include "job/slurm.h"
#include "job/torchrun/torchrun.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);

    struct bitset set;
    struct bitset again;
    if (bitset_parse(&set, text, BITSET_SIZE - 1))
        require(bitset_parse(&again, bitset_format(&arena, &set, 0), BITSET_SIZE - 1) &&
                memcmp(&set, &again, sizeof set) == 0);
    const char *tidy = ranges_normalize(&arena, text);
    require(text_equal(tidy, ranges_normalize(&arena, tidy)));
    const char *node = slurm_first_node(&arena, text);
    require(!node || host_is_valid(node));

    millis duration, same;
    if (duration_parse(text, &duration))
        require(duration_parse(arena_printf(&arena, "%lldms", (long long)duration), &same) &&
                same == duration);

    struct endpoint endpoint;
    if (endpoint_parse(&arena, text, &endpoint))
        require(*endpoint.host && endpoint.port >= -1 && endpoint.port <= MAX_PORT);

    json_t *string = json_string(text_as_utf8(&arena, text));
    require(string);
    json_decref(string);

    const char *prefix = torchrun_expand_prefix(&arena, text, "role", &(struct worker_plan){0});
    require(strchr(text, '$') || text_equal(prefix, text));
    require(*path_absolute(&arena, text) == '/');
    require((size_t)devices_parse_list(&arena, text).count <= size);
    process_parse(text, &(struct process){0});
    arena_free(&arena);
    return 0;
}
