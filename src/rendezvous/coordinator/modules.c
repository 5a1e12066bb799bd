/* Telling spares what the workers import, so that they can prepare standbys. */
#include "rendezvous/coordinator/state.h"

#include <stdlib.h>

void modules_offer(struct coordinator *coordinator, struct peer *peer)
{
    if (!coordinator->modules || peer->has_modules)
        return;
    peer->has_modules = true;
    peer_send(coordinator, peer,
              &(struct message){.kind = MESSAGE_MODULES, .payload = coordinator->modules});
}

void modules_take(struct coordinator *coordinator, const char *modules)
{
    free(coordinator->modules);
    coordinator->modules = xstrdup(modules);
    for (int i = 0; i < coordinator->peer_count; i++) {
        struct peer *peer = coordinator->peers[i];
        peer->has_modules = false;
        if (peer->standing == PEER_ADMITTED && !peer->seat)
            modules_offer(coordinator, peer);
    }
}
