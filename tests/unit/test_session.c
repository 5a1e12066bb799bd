/* The handshake and its frames, with both ends in memory. */
#include "testing.h"

#include "base/net/session.h"

#include <string.h>

#define SECRET "a token that must never travel"
#define WORDS "words that must not be readable"

enum {
    MAX_FRAME = 100000
};

struct pair {
    struct token tokens[2];
    struct session client, server;
    struct buffer recorded; /* all that the client sent */
};

static void begin(struct pair *pair, const char *clients, const char *servers)
{
    *pair = (struct pair){0};
    token_make(&pair->tokens[0], clients);
    token_make(&pair->tokens[1], servers);
    session_begin(&pair->client, &pair->tokens[0], false, MAX_FRAME);
    session_begin(&pair->server, &pair->tokens[1], true, MAX_FRAME);
}

static void end(struct pair *pair)
{
    session_free(&pair->client);
    session_free(&pair->server);
    buffer_free(&pair->recorded);
}

static enum session_step carry(struct pair *pair, struct session *from, struct frame *frame)
{
    struct session *to = from == &pair->client ? &pair->server : &pair->client;
    if (from == &pair->client)
        buffer_append(&pair->recorded, from->out.data, from->out.length);
    buffer_append(&to->in, from->out.data, from->out.length);
    buffer_consume(&from->out, from->out.length);
    return session_step(to, frame ? frame : &(struct frame){0});
}

static void shake_hands(struct pair *pair, const char *clients, const char *servers)
{
    begin(pair, clients, servers);
    assert_int_equal(carry(pair, &pair->client, NULL), SESSION_OPENED);
    assert_int_equal(carry(pair, &pair->server, NULL), SESSION_OPENED);
    session_send(&pair->client, (struct frame){WORDS, sizeof WORDS});
}

TEST(neither_the_token_nor_the_words_travel)
{
    struct pair pair;
    struct frame frame;
    shake_hands(&pair, SECRET, SECRET);
    assert_int_equal(carry(&pair, &pair.client, &frame), SESSION_FRAME);
    assert_string_equal(frame.data, WORDS);
    const char *const secrets[] = {SECRET, WORDS, (const char *)pair.tokens[0].digest};
    for (size_t i = 0; i < COUNT_OF(secrets); i++)
        assert_null(memmem(pair.recorded.data, pair.recorded.length, secrets[i], 8));
    end(&pair);
}

TEST(both_ends_learn_of_a_wrong_or_missing_token)
{
    struct pair pair;
    shake_hands(&pair, SECRET, SECRET ".");
    assert_int_equal(carry(&pair, &pair.client, NULL), SESSION_OTHER_TOKEN);
    assert_int_equal(carry(&pair, &pair.server, NULL), SESSION_OTHER_TOKEN);
    end(&pair);
    begin(&pair, NULL, SECRET);
    assert_int_equal(carry(&pair, &pair.client, NULL), SESSION_LACKS_TOKEN);
    assert_int_equal(carry(&pair, &pair.server, NULL), SESSION_HAS_TOKEN);
    end(&pair);
}

TEST(a_server_without_the_token_cannot_pass_for_one)
{
    struct pair pair;
    shake_hands(&pair, SECRET, "a guess");
    session_send(&pair.server, (struct frame){WORDS, sizeof WORDS});
    assert_int_equal(carry(&pair, &pair.server, NULL), SESSION_FOREIGN);
    end(&pair);
}

TEST(a_recording_opens_nothing_with_or_without_a_token)
{
    for (int has_token = 0; has_token < 2; has_token++) {
        struct pair first;
        struct pair second;
        shake_hands(&first, has_token ? SECRET : NULL, has_token ? SECRET : NULL);
        size_t frame_length = first.client.out.length;
        assert_int_equal(carry(&first, &first.client, NULL), SESSION_FRAME);
        buffer_append(&first.server.in, first.recorded.data + GREETING_BYTES, frame_length);
        assert_int_equal(session_step(&first.server, &(struct frame){0}), SESSION_FOREIGN);

        begin(&second, NULL, has_token ? SECRET : NULL);
        buffer_append(&second.server.in, first.recorded.data, first.recorded.length);
        assert_int_equal(session_step(&second.server, &(struct frame){0}), SESSION_OPENED);
        assert_true(session_step(&second.server, &(struct frame){0}) >= SESSION_FOREIGN);
        end(&first);
        end(&second);
    }
}

TEST(no_changed_bit_goes_unnoticed)
{
    for (uint64_t seed = 0; seed < 300; seed++) {
        struct pair pair;
        uint64_t chance = seed;
        shake_hands(&pair, SECRET, SECRET);
        unsigned char *bytes = (unsigned char *)pair.client.out.data;
        bytes[pick(&chance, (unsigned)pair.client.out.length)] ^=
            (unsigned char)(1U << pick(&chance, 8));
        assert_int_not_equal(carry(&pair, &pair.client, NULL), SESSION_FRAME);
        end(&pair);
    }
}

TEST(a_stranger_is_held_to_a_small_frame)
{
    static const char large[MAX_FIRST_FRAME + 1];
    struct pair pair;
    shake_hands(&pair, SECRET, SECRET);
    buffer_free(&pair.client.out);
    session_send(&pair.client, (struct frame){large, sizeof large});
    buffer_append(&pair.server.in, pair.client.out.data, sizeof(uint32_t));
    assert_int_equal(session_step(&pair.server, &(struct frame){0}), SESSION_FOREIGN);
    end(&pair);
}

TEST(the_first_answer_may_be_as_large_as_any)
{
    static const char large[MAX_FRAME + 1];
    for (size_t excess = 0; excess < 2; excess++) {
        struct pair pair;
        shake_hands(&pair, SECRET, SECRET);
        assert_int_equal(carry(&pair, &pair.client, NULL), SESSION_FRAME);
        session_send(&pair.server, (struct frame){large, MAX_FRAME + excess});
        assert_int_equal(carry(&pair, &pair.server, NULL),
                         excess ? SESSION_FOREIGN : SESSION_FRAME);
        end(&pair);
    }
}

TEST(frames_survive_any_way_of_cutting_the_bytes)
{
    static char text[5000];
    uint64_t seed = 1;
    struct pair pair;
    shake_hands(&pair, NULL, NULL);
    assert_int_equal(carry(&pair, &pair.client, NULL), SESSION_FRAME);
    for (size_t length = 1; length < sizeof text; length += 97)
        session_send(&pair.client,
                     (struct frame){memset(text, (int)(length % 251), length), length});
    size_t expected = 1;
    for (struct buffer *out = &pair.client.out; out->length > 0;) {
        size_t piece = 1 + pick(&seed, out->length < 900 ? (unsigned)out->length : 900);
        buffer_append(&pair.server.in, out->data, piece);
        buffer_consume(out, piece);
        for (struct frame frame; session_step(&pair.server, &frame) == SESSION_FRAME;
             expected += 97) {
            assert_int_equal(frame.length, expected);
            assert_memory_equal(frame.data, memset(text, (int)(expected % 251), expected),
                                expected);
        }
    }
    assert_true(expected >= sizeof text);
    end(&pair);
}

/* More messages than one key is used for. */
TEST(every_suite_that_is_offered_seals_and_opens_and_notices_a_changed_bit)
{
    uint64_t seed = 3;
    for (enum cipher_suite suite = 0; suite < SUITE_COUNT; suite++) {
        if (!(cipher_suites() >> suite & 1))
            continue;
        assert_int_equal(cipher_choose(1U | 1U << suite), suite);
        struct pair pair;
        begin(&pair, SECRET, SECRET);
        assert_int_equal(carry(&pair, &pair.client, NULL), SESSION_OPENED);
        assert_int_equal(carry(&pair, &pair.server, NULL), SESSION_OPENED);
        struct cipher *from = &pair.server.cipher;
        struct cipher *to = &pair.client.cipher;
        cipher_switch(from, suite);
        cipher_switch(to, suite);
        unsigned char text[sizeof WORDS + CIPHER_MAX_TAG_BYTES] = WORDS;
        for (int i = 0; i < 70000; i++) {
            cipher_seal(from, text, sizeof WORDS);
            assert_memory_not_equal(text, WORDS, sizeof WORDS);
            assert_true(cipher_open(to, text, sizeof WORDS));
            assert_memory_equal(text, WORDS, sizeof WORDS);
        }
        cipher_seal(from, text, sizeof WORDS);
        text[pick(&seed, (unsigned)(sizeof WORDS + cipher_tag_size(from)))] ^= 1;
        assert_false(cipher_open(to, text, sizeof WORDS));
        end(&pair);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(neither_the_token_nor_the_words_travel),
        cmocka_unit_test(both_ends_learn_of_a_wrong_or_missing_token),
        cmocka_unit_test(a_server_without_the_token_cannot_pass_for_one),
        cmocka_unit_test(a_recording_opens_nothing_with_or_without_a_token),
        cmocka_unit_test(no_changed_bit_goes_unnoticed),
        cmocka_unit_test(a_stranger_is_held_to_a_small_frame),
        cmocka_unit_test(the_first_answer_may_be_as_large_as_any),
        cmocka_unit_test(frames_survive_any_way_of_cutting_the_bytes),
        cmocka_unit_test(every_suite_that_is_offered_seals_and_opens_and_notices_a_changed_bit),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
