/* Control messages from processes that have the token. The input is read as one message, and also
 * as the barrier requests of several processes. */
#include "fuzzing.h"

#include "base/text.h"
#include "ps/server/barrier.h"

#include <limits.h>

enum {
    SERVERS = 2,
    MEMBERS = SERVERS + 4,
    STEP_BYTES = 4,
};

struct harness {
    struct barrier_set *barriers;
    bool is_connected[MEMBERS];
    uint64_t sequences[MEMBERS];
    millis now;
};

static void on_reply(void *context, int member, const struct barrier_reply *reply)
{
    const struct harness *harness = context;
    struct arena arena = {0};
    struct barrier_reply copy;
    json_t *message = barrier_reply_to_json(*reply);
    require(member < MEMBERS && harness->is_connected[member] &&
            reply->sequence == harness->sequences[member]);
    require(barrier_reply_from_json(message, &copy, &arena));
    require(copy.is_open == reply->is_open && copy.absent_count == reply->absent_count);
    json_decref(message);
    arena_free(&arena);
}

static bool assume_ended(void *context, const struct barrier_request *last)
{
    (void)context, (void)last;
    return true;
}

static void on_give_up(void *context, int worker)
{
    require(!((const struct harness *)context)->is_connected[SERVERS + worker]);
}

/* The members are few, so that the input can reach them all. */
static void deliver(struct harness *harness, json_t *message, struct arena *arena)
{
    struct barrier_request request;
    struct error error = {0};
    if (!barrier_request_from_json(message, &request, arena) || request.workers > MEMBERS - SERVERS)
        return;
    int member = barrier_set_on_request(harness->barriers, &request, harness->now, &error);
    require(member < MEMBERS && (member >= 0 || error.kind));
    if (member >= 0) {
        harness->is_connected[member] = true;
        harness->sequences[member] = request.sequence;
    }
}

static void read_message(struct harness *harness, const char *text, struct arena *arena)
{
    struct admin_request request;
    struct error error = {0};
    json_t *message = json_loads(text, 0, NULL);
    if (admin_request_from_json(message, &request, arena)) {
        json_t *again = admin_request_to_json(request);
        require(admin_request_from_json(again, &request, arena));
        require(text_equal(json_finish(again, arena),
                           json_finish(admin_request_to_json(request), arena)));
    }
    barrier_reply_from_json(message, &(struct barrier_reply){0}, arena);
    resume_report_from_json(message, &(struct resume_report){0}, arena);
    require(result_from_json(message, &error) || error.kind);
    deliver(harness, message, arena);
    json_decref(message);
}

static struct barrier_request request_in(const uint8_t *step, int member)
{
    static const int counts[] = {0, 1, 2, INT_MAX - 1};
    return (struct barrier_request){
        .identity = step[1] / 128U,
        .is_server = member < SERVERS,
        .index = member < SERVERS ? member : member - SERVERS,
        .workers = 1 + step[1] % 4,
        .passed = {counts[step[2] % 4], counts[step[2] / 4 % 4]},
        .at = step[2] / 16U % (BARRIER_NONE + 1),
        .sequence = step[3] % 8U,
        .is_leaving = step[3] & 8,
        .is_standalone = step[3] & 64,
        .wants_missing = step[3] & 16,
        .failure = {.kind = step[3] & 32 ? ERROR_FAILED : ERROR_NONE, .message = "failure"}};
}

static void take_step(struct harness *harness, const uint8_t *step, struct arena *arena)
{
    int member = step[0] % MEMBERS;
    if (step[0] < 192) {
        json_t *message = barrier_request_to_json(request_in(step, member));
        deliver(harness, message, arena);
        json_decref(message);
    } else if (harness->is_connected[member]) {
        harness->is_connected[member] = false;
        barrier_set_on_disconnect(harness->barriers, member, harness->now);
    } else {
        harness->now += step[1] * 100;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct harness harness = {0};
    const char *text = as_text(&arena, data, size);
    harness.barriers = barrier_set_new(SERVERS, (struct barrier_handlers){.reply = on_reply,
                                                                          .has_ended = assume_ended,
                                                                          .give_up = on_give_up,
                                                                          .context = &harness});
    read_message(&harness, text, &arena);
    read_message(&harness,
                 arena_printf(&arena, "{%s\"identity\":\"%016d\",\"admin\":\"save\"}", text, 0),
                 &arena);
    for (size_t at = 0; at + STEP_BYTES <= size && at < 30 * STEP_BYTES; at += STEP_BYTES) {
        require(barrier_set_advance(harness.barriers, harness.now) > harness.now);
        take_step(&harness, data + at, &arena);
    }
    require(barrier_set_advance(harness.barriers, harness.now + RECONNECT_GRACE_MS) == NEVER);
    barrier_set_free(harness.barriers);
    arena_free(&arena);
    return 0;
}
