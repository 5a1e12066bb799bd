/* Two lines of JSON: as stored events, and as two nodes' failures that the coordinator merges. */
#include "fuzzing.h"

#include "job/root_cause.h"
#include "observe/failure_report.h"

#include <string.h>

static void check_failure(struct arena *arena, const struct failure *failure)
{
    require(count_lines(failure_report(arena, failure)) <= 15);
    json_t *written = failure_to_json(failure);
    json_t *again = failure_to_json(failure_copy(arena, failure));
    require(json_equal(written, again));
    json_decref(written);
    json_decref(again);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    const char *second = strchrnul(text, '\n');
    const char *lines[] = {arena_strndup(&arena, text, (size_t)(second - text)), second};
    struct node_failure nodes[COUNT_OF(lines)];
    for (size_t i = 0; i < COUNT_OF(lines); i++) {
        json_t *json = json_loads(lines[i], 0, NULL);
        struct failure failure;
        failure_from_json(&arena, json, &failure);
        check_failure(&arena, &failure);
        node_failure_from_json(&arena, json, &nodes[i]);
        if (!json_object_get(json, "failure"))
            nodes[i].failure = failure;
        json_decref(json);
    }
    if (nodes[0].evidence.priority == CAUSE_NONE)
        nodes[0].evidence.priority = CAUSE_VICTIM;
    struct root_cause root = root_cause_merge(&arena, nodes, COUNT_OF(nodes), NULL);
    check_failure(&arena, &root.failure);
    arena_free(&arena);
    return 0;
}
