/* Passing on what the nodes say of a job's parameter servers. */
#include "rendezvous/coordinator/state.h"

/* A node that is left over from an earlier job may come with the note of that. */
void tables_take_note(struct coordinator *coordinator, const struct resume_info *note)
{
    if (!coordinator->has_planned || note->job == coordinator->resume.job)
        resume_info_update(&coordinator->resume, note);
}

struct resume_info tables_settle_note(struct coordinator *coordinator)
{
    const struct peer *first = coordinator->round.seats[0].peer;
    if (!coordinator->resume.job)
        coordinator->resume = (struct resume_info){.job = first->hello.identity, .run = first->run};
    return coordinator->resume;
}

static void send_to_servers(struct coordinator *coordinator, const struct seat *except,
                            const struct message *news)
{
    for (int rank = 0; rank < coordinator->round.size; rank++) {
        const struct seat *seat = &coordinator->round.seats[rank];
        if (seat != except && seat->peer && seat->peer->hello.counts.of[ROLE_SERVER] > 0)
            peer_send(coordinator, seat->peer, news);
    }
}

void tables_take_news(struct coordinator *coordinator, const struct seat *seat,
                      const struct message *news)
{
    if (news->value == TABLE_EVENT_RESUME_INFO)
        tables_take_note(coordinator, &news->resume);
    else if (news->value == TABLE_EVENT_TRAINER_FINISHED)
        send_to_servers(coordinator, seat, news);
    else
        send_to_seats(coordinator, seat, news);
}
