/* Two nodes' accounts of a failure, separated by a newline, as their coordinator merges them. */
#include "fuzzing.h"

#include "observe/failure_report.h"
#include "rendezvous/findings.h"

#include <string.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    const char *second = strchrnul(text, '\n');
    struct node_report testimonies[] = {
        {.claim = CAUSE_VICTIM, .findings = arena_strndup(&arena, text, (size_t)(second - text))},
        {.claim = (int)(size % (CAUSE_NONE + 1)), .findings = second},
    };
    struct evidence evidence[] = {findings_evidence(&testimonies[0]),
                                  findings_evidence(&testimonies[1])};
    int best = evidence_choose(evidence, 2);
    require(best >= 0);
    json_t *event = findings_merge(testimonies, 2, best);
    require(count_lines(failure_report(&arena, event)) <= 15);
    json_decref(event);
    arena_free(&arena);
    return 0;
}
