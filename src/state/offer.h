/* How the ranks agree on which steps are kept, with no exchange at the other steps.
 *
 * In each round, every rank makes one offer: its parts of a step, or a reason why it has none, and
 * the step that it proposes for the next round. The merged offers are the round's outcome. The step
 * is whole if all ranks have sealed the same snapshot, and the next round is at the latest step
 * that any has proposed. So a rank needs the outcome only once it reaches its own proposal. */
#pragma once

#include "state/snapshot_id.h"

/* In a merge, a later one takes the place of an earlier. */
enum offer_result {
    OFFER_NONE,
    OFFER_SEALED,
    OFFER_STOPPING, /* the job is stopping, so the rank proposes its very next step instead */
    OFFER_SKIPPED,
    OFFER_NOT_FINITE,
    OFFER_DIVERGED,  /* the replicated tensors differ between ranks, so each keeps its own now */
    OFFER_NO_MEMORY, /* the ranks write to the directory from now on */
    OFFER_LEFT,      /* a rank is gone, so no later step can be whole */
    OFFER_RESULT_COUNT,
};

struct offer {
    enum offer_result result;
    struct snapshot_id id;
    int64_t next_step;
};

static inline void offer_merge(struct offer *merged, struct offer other)
{
    if (merged->result == OFFER_NONE) {
        *merged = other;
        return;
    }
    enum offer_result worst = other.result > merged->result ? other.result : merged->result;
    if (worst == OFFER_SEALED && !snapshot_equal(merged->id, other.id))
        worst = merged->id.step == other.id.step ? OFFER_DIVERGED : OFFER_SKIPPED;
    else if (worst == OFFER_STOPPING && merged->result != other.result)
        worst = OFFER_SKIPPED;
    merged->result = worst;
    if (other.id.step > merged->id.step)
        merged->id = other.id;
    if (other.next_step > merged->next_step)
        merged->next_step = other.next_step;
}
