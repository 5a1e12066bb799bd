/* A launcher's traffic with the memory of other nodes: it sends replicas, receives them, and lets
 * restoring workers read. All bytes move on threads, so that no copy delays a lease. */
#pragma once

#include "base/inbox.h"
#include "job/generation.h"
#include "state/holder.h"

struct memory_peers_setup {
    uv_loop_t *loop;
    struct inbox *inbox;
    const struct job_spec *spec;
    /* The holder for a checkpoint directory, or NULL. */
    struct holder *(*find_holder)(void *context, uint64_t key);
    void *context;
};

struct memory_peers;

/* It listens for the rest of the launcher's life. If it cannot, it says so and has no port. */
struct memory_peers *memory_peers_open(struct memory_peers_setup setup, const char *address);
/* Call it once the inbox is closed. Takes NULL too. */
void memory_peers_close(struct memory_peers *peers);

/* "host:port", or empty. */
const char *memory_peers_address(const struct memory_peers *peers, struct arena *arena,
                                 const char *host);
/* Adds what a worker needs in order to connect to another node. */
void memory_peers_add_token(const struct memory_peers *peers, struct arena *arena,
                            struct state_message *location);

/* holder_replicated() follows, whether it works or not. */
void memory_peers_replicate(struct memory_peers *peers, uint64_t key, const struct slot *slot,
                            const char *address);
/* Drops the replicas that are not sent yet. */
void memory_peers_cancel(struct memory_peers *peers);
