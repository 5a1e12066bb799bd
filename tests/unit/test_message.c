#include "testing.h"

#include "rendezvous/message.h"

#include <sodium.h>
#include <string.h>

static const struct failure failure = {
    .attempt = 1, .status = 2, .cause = {.worker.rank = 3, .exception = "E"}, .stopped = "4-5"};
static const struct node_failure node_failure = {
    .evidence = {.priority = CAUSE_VICTIM, .began_after = -2, .began_by = -1}, .failure.status = 3};

/* Every field has a value of its own, so that a change of their order shows. */
static const struct message samples[] = {
    {MESSAGE_HELLO, .generation = 1, .value = 2, .sent_at = 3, .text = "text",
     .hello = {.config = {.job_id = "id",
                          .dialect = "dialect",
                          .scope = "scope",
                          .min_nodes = 4,
                          .max_nodes = 50,
                          .node_sizes = "4,50",
                          .node_names = "names",
                          .sort_by_address = true,
                          .node_timeout = 6,
                          .last_call = 7,
                          .restarts = {8, 63, true, 9, 60, "10", 11, 12},
                          .max_node_failures = 61},
               .last = {13, 14, 17, 16, 15, true, 62, false},
               .recent = {{{64, 65}, {66, 67}}, 2},
               .identity = 18,
               .devices = "devices",
               .is_reconnect = true,
               .host = "host",
               .address = "address",
               .liveness_port = 19,
               .counts = {{20, 21, 22, 23}},
               .rank = 24,
               .needs_node_list = true,
               .join_timeout = 25,
               .rejoin_timeout = 26}},
    {MESSAGE_READY, .ports = {1, 2, "3,4"}, .resume = {5, 6, 8, 7, "{}"}},
    {MESSAGE_CHECKED, .blocked = "a:1"},
    {MESSAGE_ENDED, .node_report = {.failure = &node_failure,
                                    .server_restarts = 2,
                                    .recent_server_restarts = {{{3, 4}}, 1},
                                    .early = {false, true, {5, "E", 6, 7, 8, 9}, {{10, 11}}},
                                    .holds_state = true,
                                    .lost_save = "lost",
                                    .needs_lost_save = true}},
    {MESSAGE_HUNG, .hang = &failure},
    {MESSAGE_LEASE, .sent_at = 4, .lease = {1, 2, true, false, 3, 5}},
    {MESSAGE_SPARE, .last = {1, 2, 5, 4, 3, false, 6, true}, .resume = {7, 8, 9},
     .recent = {{{10, 11}}, 1}},
    {MESSAGE_PROGRESS, .value = 2, .needs_coordinator = true},
    {MESSAGE_PLAN,
     .placement = {1, 2, 3, 9, 8, 7, 6, {{10, 11, 12, 13}}, {{4, 5, 6, 7}}, "a", "b", "c", "d"},
     .host_rank = 5, .next_node = "e", .resume = {14, 15, 17, 16, "f"},
     .last_error = {18, "g", 19, 20, 21, 22}},
    {MESSAGE_TABLE_EVENT, .value = TABLE_EVENT_TRAINER_FINISHED, .resume = {2, 3, 6, 4, "a"},
     .trainer = 5},
    {MESSAGE_END, .decision = {OUTCOME_PORT_BLOCKED, 2, 3, &failure}},
    {MESSAGE_STOP, .stop_cause = STOP_ON_REQUEST, .decision = {OUTCOME_UNHEALTHY, 4, 5}},
    {MESSAGE_QUERY, .value = 1, .request_id = 2, .payload = "[]"},
};

static struct arena arena;

TEST(the_format_is_that_of_version_5)
{
    struct buffer bytes = {0};
    for (size_t i = 0; i < COUNT_OF(samples); i++)
        message_encode(&samples[i], &bytes);
    unsigned char sum[crypto_hash_sha256_BYTES];
    char hex[17];
    crypto_hash_sha256(sum, (const unsigned char *)bytes.data, bytes.length);
    assert_int_equal(PROTOCOL_VERSION, 5);
    assert_string_equal(sodium_bin2hex(hex, sizeof hex, sum, 8), "00bc2088d2be2b3c");
    buffer_free(&bytes);
}

TEST(a_message_survives_a_longer_frame_and_no_shorter_one)
{
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        struct buffer bytes = {0};
        struct buffer again = {0};
        struct message message;
        message_encode(&samples[i], &bytes);
        size_t length = bytes.length;
        for (size_t cut = 0; cut < length; cut++)
            assert_false(message_decode((struct frame){bytes.data, cut}, &arena, &message));
        buffer_add(&bytes, "from a later release");
        assert_true(message_decode((struct frame){bytes.data, bytes.length}, &arena, &message));
        message_encode(&message, &again);
        assert_int_equal(again.length, length);
        assert_memory_equal(again.data, bytes.data, length);
        buffer_free(&bytes);
        buffer_free(&again);
        arena_free(&arena);
    }
}

TEST(no_text_can_steer_a_terminal)
{
    struct buffer bytes = {0};
    struct message message;
    message_encode(&(struct message){MESSAGE_NOTICE, .text = "a\033[2J\nb"}, &bytes);
    assert_true(message_decode((struct frame){bytes.data, bytes.length}, &arena, &message));
    assert_string_equal(message.text, "a?[2J?b");
    bytes.data[bytes.length - 2] = '\033';
    assert_false(message_decode((struct frame){bytes.data, bytes.length}, &arena, &message));
    buffer_free(&bytes);
}

TEST(a_failure_that_is_too_long_loses_only_its_details)
{
    char *where =
        memset(arena_alloc(&arena, MAX_FRAME_TO_COORDINATOR + 1, 1), 'x', MAX_FRAME_TO_COORDINATOR);
    struct node_failure long_one = node_failure;
    long_one.candidates = &(struct suspect_candidate){.where = where};
    long_one.candidate_count = 1;
    struct buffer bytes = {0};
    struct message message = {.kind = MESSAGE_ENDED, .node_report.failure = &long_one};
    message_encode(&message, &bytes);
    assert_true(message_decode((struct frame){bytes.data, bytes.length}, &arena, &message));
    assert_int_equal(message.node_report.failure->evidence.priority, CAUSE_VICTIM);
    assert_int_equal(message.node_report.failure->failure.status, 3);
    buffer_free(&bytes);
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_format_is_that_of_version_5),
        cmocka_unit_test(a_message_survives_a_longer_frame_and_no_shorter_one),
        cmocka_unit_test(no_text_can_steer_a_terminal),
        cmocka_unit_test(a_failure_that_is_too_long_loses_only_its_details),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
