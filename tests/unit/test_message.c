#include "testing.h"

#include "rendezvous/message.h"

#include <sodium.h>
#include <string.h>

/* Every field has a value of its own, so that a change of their order shows. */
static const struct message samples[] = {
    {MESSAGE_HELLO, 1, 2, 3, "text",
     .hello = {{"id",
                "dialect",
                "scope",
                4,
                50,
                "names",
                true,
                false,
                6,
                7,
                {8, 9, 60, "10", 11, 12},
                61},
               {13, 14, 17, 16, 15, true, 62, false},
               18,
               true,
               "host",
               "address",
               false,
               19,
               {{20, 21, 22, 23}},
               24,
               true,
               25}},
    {MESSAGE_READY, .offer = {1, 2, "3,4", {5, 6, 7, "{}"}}},
    {MESSAGE_CHECKED, .blocked = "a:1"},
    {MESSAGE_ENDED, .node_report = {1, 2, "{}", "lost"}},
    {MESSAGE_LEASE, .lease = {1, 2, true, false, 3}},
    {MESSAGE_SPARE, .history = {1, 2, 5, 4, 3, false, 6, true}},
    {MESSAGE_PROGRESS, .value = 2, .needs_coordinator = true},
    {MESSAGE_PLAN,
     .placement = {1, 2, 3, 9, 8, 7, 6, {{10, 11, 12, 13}}, {{4, 5, 6, 7}}, "a", "b", "c", "d"},
     .host_rank = 5, .neighbour = "e", .resume = {14, 15, 16, "f"}},
    {MESSAGE_TABLES, .value = TABLE_EVENT_TRAINER_FINISHED, .resume = {2, 3, 4, "a"}, .trainer = 5},
    {MESSAGE_END, .decision = {OUTCOME_PORT_BLOCKED, 2, 3, "{}"}},
    {MESSAGE_STOP, .stop_cause = STOP_ON_REQUEST, .decision = {OUTCOME_UNHEALTHY, 4, 5, ""}},
    {MESSAGE_QUERY, .value = 1, .stamp = 2, .document = "[]"},
};

TEST(the_format_is_that_of_version_3)
{
    struct buffer bytes = {0};
    for (size_t i = 0; i < COUNT_OF(samples); i++)
        message_encode(&samples[i], &bytes);
    unsigned char sum[crypto_hash_sha256_BYTES];
    char hex[17];
    crypto_hash_sha256(sum, (const unsigned char *)bytes.data, bytes.length);
    assert_int_equal(PROTOCOL_VERSION, 3);
    assert_string_equal(sodium_bin2hex(hex, sizeof hex, sum, 8), "1612436900feca23");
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
            assert_false(message_decode((struct frame){bytes.data, cut}, &message));
        buffer_add(&bytes, "from a later release");
        assert_true(message_decode((struct frame){bytes.data, bytes.length}, &message));
        message_encode(&message, &again);
        assert_int_equal(again.length, length);
        assert_memory_equal(again.data, bytes.data, length);
        buffer_free(&bytes);
        buffer_free(&again);
    }
}

TEST(no_text_can_steer_a_terminal)
{
    struct buffer bytes = {0};
    struct message message;
    message_encode(&(struct message){MESSAGE_NOTICE, .text = "a\033[2J\nb"}, &bytes);
    assert_true(message_decode((struct frame){bytes.data, bytes.length}, &message));
    assert_string_equal(message.text, "a?[2J?b");
    bytes.data[bytes.length - 2] = '\033';
    assert_false(message_decode((struct frame){bytes.data, bytes.length}, &message));
    buffer_free(&bytes);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_format_is_that_of_version_3),
        cmocka_unit_test(a_message_survives_a_longer_frame_and_no_shorter_one),
        cmocka_unit_test(no_text_can_steer_a_terminal),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
