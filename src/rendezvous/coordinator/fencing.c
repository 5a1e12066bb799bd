#include "rendezvous/coordinator/fencing.h"

#include "base/text.h"

#include <stdlib.h>

static millis deadline_of(const struct absent_node *node)
{
    return node->lease_end ? node->lease_end : node->expected_until;
}

static void probe(const struct fencing *fencing, struct absent_node *node, millis until)
{
    const struct coordinator_setup *setup = fencing->setup;
    if (!node->is_probed && node->launcher.port && setup->effects->probe)
        setup->effects->probe(setup->context, &node->launcher, until);
    node->is_probed = true;
}

millis fencing_add(struct fencing *fencing, struct absent_node node, millis probe_until)
{
    if (fencing->count == fencing->capacity) {
        fencing->capacity = fencing->capacity * 2 + 4;
        fencing->nodes = xrealloc(fencing->nodes, (size_t)fencing->capacity * sizeof node);
    }
    node.name = xstrdup(node.name);
    node.launcher.address = xstrdup(node.launcher.address ? node.launcher.address : "");
    if (probe_until)
        probe(fencing, &node, probe_until);
    fencing->nodes[fencing->count++] = node;
    fencing->unfenced += node.lease_end != 0;
    return deadline_of(&node);
}

/* The last takes its index, so a loop that removes must go backwards. */
static void remove_node(struct fencing *fencing, int index)
{
    struct absent_node removed = fencing->nodes[index];
    fencing->nodes[index] = fencing->nodes[--fencing->count];
    fencing->unfenced -= removed.lease_end != 0;
    free((char *)removed.name);
    free((char *)removed.launcher.address);
}

void fencing_on_return(struct fencing *fencing, const struct hello *hello, bool is_ready,
                       int former_rank, millis now)
{
    for (int i = fencing->count - 1; i >= 0; i--) {
        struct absent_node *node = &fencing->nodes[i];
        bool is_same_node =
            node->rank < 0 ? node->launcher.identity == hello->identity : node->rank == former_rank;
        if (is_same_node) {
            node->expected_until = 0;
            if (is_ready || !node->lease_end)
                remove_node(fencing, i);
        } else if (text_equal(node->launcher.address, hello->address)) {
            /* A launcher whose port another has taken is dead. Otherwise, its machine is in reach,
             * so a refused connection would be no partition's doing. */
            if (node->launcher.port == hello->liveness_port)
                remove_node(fencing, i);
            else
                probe(fencing, node, clock_later(node->lease_end, now));
        }
    }
}

void fencing_on_death(struct fencing *fencing, int64_t identity)
{
    for (int i = fencing->count - 1; i >= 0; i--)
        if (fencing->nodes[i].rank < 0 && fencing->nodes[i].launcher.identity == identity)
            remove_node(fencing, i);
}

void fencing_forget_ranks(struct fencing *fencing)
{
    for (int i = fencing->count - 1; i >= 0; i--)
        if (fencing->nodes[i].rank >= 0)
            remove_node(fencing, i);
}

millis fencing_expire(struct fencing *fencing, millis now)
{
    millis next = NEVER;
    for (int i = fencing->count - 1; i >= 0; i--) {
        struct absent_node *node = &fencing->nodes[i];
        if (node->lease_end && now >= node->lease_end) {
            node->lease_end = 0;
            fencing->unfenced--;
            fencing->has_expired_lease = true;
        }
        if (now >= deadline_of(node))
            remove_node(fencing, i);
        else
            next = clock_earlier(next, deadline_of(node));
    }
    return next;
}

void fencing_free(struct fencing *fencing)
{
    while (fencing->count > 0)
        remove_node(fencing, fencing->count - 1);
    free(fencing->nodes);
}
