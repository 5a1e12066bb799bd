/* The ranks' stacks, as other nodes send them: as any JSON, and as choices among meaningful words.
 */
#include "fuzzing.h"

#include "observe/stacks/comparison.h"

#include <string.h>

static void require_printable(const char *text, bool may_have_lines)
{
    for (; *text; text++)
        require((uint8_t)*text >= ' ' || (may_have_lines && *text == '\n'));
}

static void compare(json_t *ranks)
{
    struct arena arena = {0};
    struct stack_comparison result = stacks_compare(&arena, ranks, &(struct role_counts){{3, 2}});
    require(!result.odd == !json_array_size(ranks) && result.excerpt.count <= 6);
    require_printable(result.summary, false);
    require_printable(result.details, true);
    for (int i = 0; i < result.excerpt.count; i++)
        require_printable(result.excerpt.items[i], false);
    size_t grouped = 0;
    for (size_t i = 0; i < json_array_size(result.groups); i++)
        grouped += json_array_size(json_object_get(json_array_get(result.groups, i), "ranks"));
    require(grouped == json_array_size(ranks));
    json_decref(result.groups);
    json_decref(ranks);
    arena_free(&arena);
}

/* Each pair of bytes begins a rank or a child, or adds a frame to the last of those. */
static json_t *choose_ranks(const uint8_t *data, size_t size)
{
    static const char *const states[] = {"running", "sleeping", "stopped", "uninterruptible",
                                         "gone"};
    static const char *const functions[] = {"barrier", "_worker_loop", "", "\033[2J\n"};
    static const char *const files[] = {"a\r.py", "/lib/python3.9/queue.py", "<frozen importlib>",
                                        "/torch/distributed/distributed_c10d.py",
                                        "/torch/utils/data/dataloader.py"};
    json_t *ranks = json_array();
    json_t *children = NULL;
    json_t *frames = NULL;
    for (size_t i = 0; i + 1 < size; i += 2) {
        int kind = frames ? data[i] % 4 : 0;
        const uint8_t choice = data[i + 1];
        if (kind > 1) {
            json_array_append_new(frames, json_pack("{s:s, s:s, s:i}", "function",
                                                    functions[choice % COUNT_OF(functions)], "file",
                                                    files[choice % COUNT_OF(files)], "line",
                                                    data[i] / 64 - 1));
            continue;
        }
        frames = json_array();
        json_t *process =
            json_pack("{s:i, s:s, s:[{s:o}], s:[]}", "rank", data[i] / 16 - 1, "state",
                      states[choice % COUNT_OF(states)], "threads", "frames", frames, "children");
        json_array_append_new(kind ? children : ranks, process);
        children = kind ? children : json_object_get(process, "children");
    }
    return ranks;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    compare(json_loadb((const char *)data, size, 0, NULL));
    compare(choose_ranks(data, size));
    return 0;
}
