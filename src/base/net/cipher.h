/* The handshake and the encryption of a connection, with no I/O. The format is in
 * docs/internals/launcher-protocols.md.
 *
 * Each side greets the other with a fresh X25519 key. The session's keys depend on that exchange,
 * on both greetings and on the token, so only a holder of the token can read or write a frame, and
 * a recording is of no use later. Without a token the same steps run on an empty one. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    PROTOCOL_VERSION = 5,
    CIPHER_KEY_BYTES = 32,
    CIPHER_TAG_BYTES = 16, /* of a frame, which has ChaCha20-Poly1305 */
    CIPHER_MAX_TAG_BYTES = 32,
    /* Every version begins its greeting with the same name and its own number. */
    GREETING_PREFIX_BYTES = 10,
    GREETING_BYTES = 44,
};

struct token {
    bool given;
    unsigned char digest[CIPHER_KEY_BYTES];
};

/* `secret` is NULL for no token. */
void token_make(struct token *token, const char *secret);

/* From the slowest up. The numbers are part of the protocol. */
enum cipher_suite {
    SUITE_CHACHA20_POLY1305,
    SUITE_AES_256_GCM,
    SUITE_AEGIS_128L,
    SUITE_COUNT,
};

struct cipher_direction {
    unsigned char key[CIPHER_KEY_BYTES];
    uint64_t count;
};

struct cipher {
    bool is_server;
    enum cipher_suite suite;
    unsigned char greeting[GREETING_BYTES]; /* ours */
    unsigned char secret_key[CIPHER_KEY_BYTES];
    struct cipher_direction out, in;
};

enum greeting {
    GREETING_GOOD,
    GREETING_INCOMPLETE,
    GREETING_FOREIGN,
    GREETING_OTHER_VERSION,
    GREETING_LACKS_TOKEN,
    GREETING_HAS_TOKEN, /* and we have none */
};

/* Checks as much of the other side's greeting as has come. */
enum greeting cipher_inspect(const struct token *token, bool is_server, const unsigned char *theirs,
                             size_t length);
int cipher_version_in(const unsigned char *greeting);

/* Makes our greeting. */
void cipher_begin(struct cipher *cipher, const struct token *token, bool is_server);
/* Takes a good greeting, and makes the keys. */
bool cipher_agree(struct cipher *cipher, const struct token *token, const unsigned char *theirs);

/* A bit for each suite that this libsodium has, and that is fast on this processor. */
uint32_t cipher_suites(void);
/* The fastest that both sides have. */
enum cipher_suite cipher_choose(uint32_t their_suites);
/* Goes on with that suite, under keys of its own. Both sides do so after the same frame. */
void cipher_switch(struct cipher *cipher, enum cipher_suite suite);
size_t cipher_tag_size(const struct cipher *cipher);

/* Both work in place. The tag follows the text, and sealing needs room for it. */
void cipher_seal(struct cipher *cipher, unsigned char *text, size_t length);
bool cipher_open(struct cipher *cipher, unsigned char *text, size_t length);
