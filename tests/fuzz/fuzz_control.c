/* Control messages from processes that have the token. The input is read as one message, and also
 * as the standings of several processes, which go to a roster. */
#include "fuzzing.h"

#include "base/text.h"
#include "ps/server/roster.h"

#include <limits.h>

enum {
    SERVERS = 2,
    SEATS = SERVERS + 4,
    STEP_BYTES = 4,
};

struct desk {
    struct roster *roster;
    bool is_seated[SEATS];
    uint64_t tickets[SEATS];
    millis now;
};

static void on_answer(void *context, int seat, const struct passage *passage)
{
    const struct desk *desk = context;
    struct arena arena = {0};
    struct passage copy;
    json_t *message = passage_to_json(*passage);
    require(seat < SEATS && desk->is_seated[seat] && passage->ticket == desk->tickets[seat]);
    require(passage_from_json(message, &copy, &arena));
    require(copy.is_open == passage->is_open && copy.absent_count == passage->absent_count);
    json_decref(message);
    arena_free(&arena);
}

static bool assume_ended(void *context, const struct standing *last)
{
    (void)context, (void)last;
    return true;
}

static void on_give_up(void *context, int worker)
{
    require(!((const struct desk *)context)->is_seated[SERVERS + worker]);
}

/* The seats are few so that the input can fill them. */
static void hear(struct desk *desk, json_t *message, struct arena *arena)
{
    struct standing standing;
    struct error error = {0};
    if (!standing_from_json(message, &standing, arena) || standing.workers > SEATS - SERVERS)
        return;
    int seat = roster_hear(desk->roster, &standing, desk->now, &error);
    require(seat < SEATS && (seat >= 0 || error.kind));
    if (seat >= 0) {
        desk->is_seated[seat] = true;
        desk->tickets[seat] = standing.ticket;
    }
}

static void read_message(struct desk *desk, const char *text, struct arena *arena)
{
    struct errand errand;
    struct error error = {0};
    json_t *message = json_loads(text, 0, NULL);
    if (errand_from_json(message, &errand, arena)) {
        json_t *again = errand_to_json(errand);
        require(errand_from_json(again, &errand, arena));
        require(text_equal(json_finish(again, arena), json_finish(errand_to_json(errand), arena)));
    }
    passage_from_json(message, &(struct passage){0}, arena);
    resume_report_from_json(message, &(struct resume_report){0}, arena);
    require(result_from_json(message, &error) || error.kind);
    hear(desk, message, arena);
    json_decref(message);
}

static struct standing standing_in(const uint8_t *step, int seat)
{
    static const int counts[] = {0, 1, 2, INT_MAX - 1};
    return (struct standing){step[1] / 128U,
                             seat < SERVERS,
                             seat < SERVERS ? seat : seat - SERVERS,
                             1 + step[1] % 4,
                             {counts[step[2] % 4], counts[step[2] / 4 % 4]},
                             step[2] / 16U % (BARRIER_NONE + 1),
                             step[3] % 8U,
                             step[3] & 8,
                             step[3] & 64,
                             step[3] & 16,
                             {.kind = step[3] & 32 ? ERROR_FAILED : ERROR_NONE, .message = "news"}};
}

static void take_step(struct desk *desk, const uint8_t *step, struct arena *arena)
{
    int seat = step[0] % SEATS;
    if (step[0] < 192) {
        json_t *message = standing_to_json(standing_in(step, seat));
        hear(desk, message, arena);
        json_decref(message);
    } else if (desk->is_seated[seat]) {
        desk->is_seated[seat] = false;
        roster_lose(desk->roster, seat, desk->now);
    } else {
        desk->now += step[1] * 100;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct desk desk = {0};
    const char *text = as_text(&arena, data, size);
    desk.roster = roster_new(SERVERS, (struct roster_handlers){.answer = on_answer,
                                                               .has_ended = assume_ended,
                                                               .give_up = on_give_up,
                                                               .context = &desk});
    read_message(&desk, text, &arena);
    read_message(&desk,
                 arena_printf(&arena, "{%s\"identity\":\"%016d\",\"errand\":\"save\"}", text, 0),
                 &arena);
    for (size_t at = 0; at + STEP_BYTES <= size && at < 30 * STEP_BYTES; at += STEP_BYTES) {
        require(roster_settle(desk.roster, desk.now) > desk.now);
        take_step(&desk, data + at, &arena);
    }
    require(roster_settle(desk.roster, desk.now + RETURN_GRACE) == NEVER);
    roster_free(desk.roster);
    arena_free(&arena);
    return 0;
}
