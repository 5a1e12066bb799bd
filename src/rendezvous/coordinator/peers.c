/* Sending to peers, and parting with them. */
#include "rendezvous/coordinator/state.h"

#include <stdlib.h>

void peer_send(struct coordinator *coordinator, struct peer *peer, const struct message *message)
{
    coordinator->setup.effects->send(peer->link, message);
}

void send_to_seats(struct coordinator *coordinator, const struct seat *except,
                   const struct message *message)
{
    for (int rank = 0; rank < coordinator->round.size; rank++) {
        const struct seat *seat = &coordinator->round.seats[rank];
        if (seat != except && seat->peer)
            peer_send(coordinator, seat->peer, message);
    }
}

void peer_set_ready(struct coordinator *coordinator, struct peer *peer, bool ready)
{
    if (peer->standing == PEER_ADMITTED)
        coordinator->ready += ready - peer->ready;
    peer->ready = ready;
}

const char *peer_name(struct coordinator *coordinator, const struct peer *peer)
{
    if (peer->seat)
        return peer->seat->name;
    return arena_printf(&coordinator->scratch, "%s (%s)", peer->hello.host, peer->hello.address);
}

void peer_count_in(struct coordinator *coordinator, const struct peer *peer, int change)
{
    coordinator->admitted += change;
    for (int role = 0; role < ROLE_COUNT; role++)
        coordinator->nodes_with.of[role] += peer->hello.counts.of[role] > 0 ? change : 0;
}

enum role missing_role(const struct coordinator *coordinator)
{
    enum role role = ROLE_TRAINER;
    while (role < ROLE_COUNT && (coordinator->nodes_with.of[role] || !coordinator->needed.of[role]))
        role++;
    return role;
}

void sweep_by(struct coordinator *coordinator, millis at)
{
    coordinator->sweep_at = clock_earlier(coordinator->sweep_at, at);
}

void peer_withdraw(struct coordinator *coordinator, struct peer *peer, enum parting parting,
                   millis now)
{
    bool was_admitted = peer->standing == PEER_ADMITTED;
    struct peer *rival = peer->rival;
    peer_set_ready(coordinator, peer, false);
    peer->standing = PEER_DISMISSED;
    if (rival)
        peer->rival = rival->rival = NULL;
    if (!was_admitted)
        return;
    peer_count_in(coordinator, peer, -1);
    if (peer->hello.rank >= 0)
        coordinator->by_rank[peer->hello.rank] = NULL;
    coordinator->farewell = peer->is_veteran ? peer->farewell : (struct decision){0};
    absent_note_loss(coordinator, peer, parting,
                     coordinator->stage == STAGE_RUNNING && peer->seat && peer->seat->awaited, now);
    if (peer->seat)
        running_vacate(coordinator, peer, parting, now);
    if (coordinator->stage == STAGE_OVER)
        return;
    if (rival)
        admission_admit(coordinator, rival, now);
    if (coordinator->stage == STAGE_GATHERING)
        notices_expect(coordinator, now);
    sweep_by(coordinator, now); /* the job may have fallen short, and so have a deadline again */
}

void peer_dismiss(struct coordinator *coordinator, struct peer *peer, struct decision decision,
                  const char *text, millis now)
{
    peer_send(coordinator, peer,
              &(struct message){.kind = MESSAGE_END, .text = text, .decision = decision});
    peer_withdraw(coordinator, peer, PARTING_DISMISSED, now);
    peer->heard_at = now;
    sweep_by(coordinator, now);
}

void peer_drop(struct coordinator *coordinator, struct peer *peer, enum parting parting, millis now)
{
    peer_withdraw(coordinator, peer, parting, now);
    inquiries_forget(coordinator, peer);
    struct peer *last = coordinator->peers[--coordinator->peer_count];
    coordinator->peers[last->index = peer->index] = last;
    void *link = peer->link;
    peer_free(peer);
    if (parting != PARTING_CLOSED)
        coordinator->setup.effects->hang_up(link);
}

void peer_free(struct peer *peer)
{
    free((char *)peer->hello.host);
    free((char *)peer->hello.address);
    free((char *)peer->ports.worker_ports);
    free(peer->reached_at);
    free(peer->quarantine_reason);
    free(peer);
}
