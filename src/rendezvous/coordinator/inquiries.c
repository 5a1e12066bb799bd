/* Passing questions to all nodes, and their answers back. It reads neither. */
#include "rendezvous/coordinator/state.h"

#include "base/json.h"
#include "job/query.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* For one asker at a time. More would look to its connection like a peer that does not read. */
    MAX_RELAYED_BYTES = 24 * 1024 * 1024,
    MAX_NAMED = 1000,
};

static void api_status(struct coordinator *coordinator, struct peer *asker, millis stamp,
                       const char *refusal, const char *missing)
{
    peer_send(coordinator, asker,
              &(struct message){
                  .kind = MESSAGE_DONE, .request_id = stamp, .text = refusal, .payload = missing});
}

/* With no token, anybody could come as a visitor or a spare. */
static bool is_trusted(const struct coordinator *coordinator, const struct peer *peer)
{
    return coordinator->setup.has_token || peer->hosts || peer->has_worked;
}

static uint32_t bit_of(const struct coordinator *coordinator, const struct inquiry *inquiry)
{
    return UINT32_C(1) << (inquiry - coordinator->inquiries);
}

static void note_missing(struct coordinator *coordinator, struct inquiry *inquiry,
                         const struct peer *peer)
{
    if (json_array_size(inquiry->missing) < MAX_NAMED)
        json_array_append_new(inquiry->missing, json_text(peer_name(coordinator, peer)));
}

static void close_inquiry(struct coordinator *coordinator, struct inquiry *inquiry,
                          bool tells_asker)
{
    uint32_t bit = bit_of(coordinator, inquiry);
    for (int i = 0; i < coordinator->peer_count; i++) {
        if (coordinator->peers[i]->owed_answers & bit)
            note_missing(coordinator, inquiry, coordinator->peers[i]);
        coordinator->peers[i]->owed_answers &= ~bit;
    }
    const char *missing = json_finish(inquiry->missing, &coordinator->scratch);
    if (tells_asker)
        api_status(coordinator, inquiry->asker, inquiry->their_stamp, NULL, missing);
    *inquiry = (struct inquiry){0};
}

static void settle_debt(struct coordinator *coordinator, struct inquiry *inquiry, struct peer *peer)
{
    peer->owed_answers &= ~bit_of(coordinator, inquiry);
    if (--inquiry->awaited == 0)
        close_inquiry(coordinator, inquiry, true);
}

static void ask_all(struct coordinator *coordinator, struct peer *asker,
                    const struct message *question, millis now)
{
    struct inquiry *inquiry = coordinator->inquiries;
    while (inquiry < coordinator->inquiries + MAX_INQUIRIES && inquiry->asker)
        inquiry++;
    if (inquiry == coordinator->inquiries + MAX_INQUIRIES) {
        api_status(coordinator, asker, question->request_id,
                   "the job is being asked too much at once", NULL);
        return;
    }
    *inquiry = (struct inquiry){asker, question->request_id, ++coordinator->inquiries_made,
                                now + QUERY_NODE_TIMEOUT, .missing = json_array()};
    struct message passed = *question;
    passed.request_id = inquiry->stamp;
    for (int i = 0; i < coordinator->peer_count; i++) {
        struct peer *peer = coordinator->peers[i];
        if (!is_node(peer))
            continue;
        peer->owed_answers |= bit_of(coordinator, inquiry);
        inquiry->awaited++;
        peer_send(coordinator, peer, &passed);
    }
    if (inquiry->awaited == 0)
        close_inquiry(coordinator, inquiry, true);
}

static size_t relayed_to(const struct coordinator *coordinator, const struct peer *asker)
{
    size_t bytes = 0;
    for (int i = 0; i < MAX_INQUIRIES; i++)
        bytes += coordinator->inquiries[i].asker == asker ? coordinator->inquiries[i].relayed : 0;
    return bytes;
}

static void take_answer(struct coordinator *coordinator, struct peer *peer, struct message answer)
{
    for (int i = 0; i < MAX_INQUIRIES; i++) {
        struct inquiry *inquiry = &coordinator->inquiries[i];
        if (inquiry->stamp != answer.request_id ||
            !(peer->owed_answers & bit_of(coordinator, inquiry)))
            continue;
        answer.request_id = inquiry->their_stamp;
        inquiry->relayed += strlen(answer.payload);
        if (relayed_to(coordinator, inquiry->asker) <= MAX_RELAYED_BYTES)
            peer_send(coordinator, inquiry->asker, &answer);
        else
            note_missing(coordinator, inquiry, peer);
        settle_debt(coordinator, inquiry, peer);
        return;
    }
}

static void take_order(struct coordinator *coordinator, struct peer *peer,
                       const struct message *order, millis now)
{
    /* A stop may dismiss everybody at once, so it is acknowledged first. */
    if (order->value != CONTROL_RESTART)
        api_status(coordinator, peer, order->request_id, NULL, NULL);
    const char *refusal = running_take_order(coordinator, order->value, now);
    if (order->value == CONTROL_RESTART)
        api_status(coordinator, peer, order->request_id, refusal, NULL);
}

void inquiries_receive(struct coordinator *coordinator, struct peer *peer,
                       const struct message *message, millis now)
{
    if (message->kind == MESSAGE_QUERY_REPLY)
        take_answer(coordinator, peer, *message);
    else if (coordinator->stage == STAGE_OVER)
        api_status(coordinator, peer, message->request_id, "the job is over", NULL);
    else if (!is_trusted(coordinator, peer))
        api_status(
            coordinator, peer, message->request_id,
            "the job has no token, so it answers only to its owner on a node that runs its workers",
            NULL);
    else if (message->kind == MESSAGE_QUERY)
        ask_all(coordinator, peer, message, now);
    else if (message->kind == MESSAGE_CONTROL && message->value < CONTROL_ACTION_COUNT)
        take_order(coordinator, peer, message, now);
}

void inquiries_forget(struct coordinator *coordinator, struct peer *peer)
{
    for (int i = 0; i < MAX_INQUIRIES; i++) {
        struct inquiry *inquiry = &coordinator->inquiries[i];
        if (inquiry->asker == peer) {
            close_inquiry(coordinator, inquiry, false);
        } else if (peer->owed_answers & bit_of(coordinator, inquiry)) {
            note_missing(coordinator, inquiry, peer);
            settle_debt(coordinator, inquiry, peer);
        }
    }
}

void inquiries_expire(struct coordinator *coordinator, millis now)
{
    for (int i = 0; i < MAX_INQUIRIES; i++)
        if (coordinator->inquiries[i].asker && now >= coordinator->inquiries[i].deadline)
            close_inquiry(coordinator, &coordinator->inquiries[i], true);
}

millis inquiries_due_at(const struct coordinator *coordinator)
{
    millis at = NEVER;
    for (int i = 0; i < MAX_INQUIRIES; i++)
        if (coordinator->inquiries[i].asker)
            at = clock_earlier(at, coordinator->inquiries[i].deadline);
    return at;
}
