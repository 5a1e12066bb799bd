#include "base/net/cipher.h"

#include <endian.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "LONGBOAT"

enum {
    VERSION_OFFSET = sizeof MAGIC - 1,
    SIDE_OFFSET = GREETING_PREFIX_BYTES,
    TOKEN_OFFSET,
    KEY_OFFSET,
    NONCE_COUNTER_END = 12, /* which is the size of the shortest nonce */
    MAX_NONCE_BYTES = 16,
    /* AES-GCM is safe for about 350 GB under one key; this many of the largest messages are 17 GB.
     */
    MESSAGES_PER_KEY = 1 << 16,
};

_Static_assert(KEY_OFFSET + crypto_kx_PUBLICKEYBYTES == GREETING_BYTES,
               "a greeting ends with its key");
_Static_assert(CIPHER_TAG_BYTES == crypto_aead_chacha20poly1305_ietf_ABYTES, "the size of a tag");

void token_make(struct token *token, const char *secret)
{
    if (sodium_init() < 0) /* as it does itself where there is no source of randomness */
        abort();
    token->given = secret != NULL;
    crypto_generichash(token->digest, sizeof token->digest,
                       (const unsigned char *)(secret ? secret : ""), secret ? strlen(secret) : 0,
                       NULL, 0);
}

int cipher_version_in(const unsigned char *greeting)
{
    return greeting[VERSION_OFFSET] << 8 | greeting[VERSION_OFFSET + 1];
}

enum greeting cipher_inspect(const struct token *token, bool is_server, const unsigned char *theirs,
                             size_t length)
{
    if (memcmp(theirs, MAGIC, length < VERSION_OFFSET ? length : VERSION_OFFSET) != 0)
        return GREETING_FOREIGN;
    if (length >= GREETING_PREFIX_BYTES && cipher_version_in(theirs) != PROTOCOL_VERSION)
        return GREETING_OTHER_VERSION;
    if (length < GREETING_BYTES)
        return GREETING_INCOMPLETE;
    if (theirs[SIDE_OFFSET] != !is_server || theirs[TOKEN_OFFSET] > 1)
        return GREETING_FOREIGN;
    if (theirs[TOKEN_OFFSET] == token->given)
        return GREETING_GOOD;
    return token->given ? GREETING_LACKS_TOKEN : GREETING_HAS_TOKEN;
}

void cipher_begin(struct cipher *cipher, const struct token *token, bool is_server)
{
    *cipher = (struct cipher){.is_server = is_server, .greeting = MAGIC};
    cipher->greeting[VERSION_OFFSET] = PROTOCOL_VERSION >> 8;
    cipher->greeting[VERSION_OFFSET + 1] = PROTOCOL_VERSION & 0xff;
    cipher->greeting[SIDE_OFFSET] = is_server;
    cipher->greeting[TOKEN_OFFSET] = token->given;
    crypto_kx_keypair(cipher->greeting + KEY_OFFSET, cipher->secret_key);
}

static void bind_key(unsigned char *key, const struct token *token, const unsigned char *client,
                     const unsigned char *server)
{
    crypto_generichash_state hash;
    crypto_generichash_init(&hash, token->digest, sizeof token->digest, CIPHER_KEY_BYTES);
    crypto_generichash_update(&hash, key, CIPHER_KEY_BYTES);
    crypto_generichash_update(&hash, client, GREETING_BYTES);
    crypto_generichash_update(&hash, server, GREETING_BYTES);
    crypto_generichash_final(&hash, key, CIPHER_KEY_BYTES);
}

bool cipher_agree(struct cipher *cipher, const struct token *token, const unsigned char *theirs)
{
    int result =
        (cipher->is_server ? crypto_kx_server_session_keys : crypto_kx_client_session_keys)(
            cipher->in.key, cipher->out.key, cipher->greeting + KEY_OFFSET, cipher->secret_key,
            theirs + KEY_OFFSET);
    sodium_memzero(cipher->secret_key, sizeof cipher->secret_key);
    const unsigned char *client = cipher->is_server ? theirs : cipher->greeting;
    const unsigned char *server = cipher->is_server ? cipher->greeting : theirs;
    bind_key(cipher->in.key, token, client, server);
    bind_key(cipher->out.key, token, client, server);
    return result == 0;
}

/* libsodium gives all its ciphers the same interface. */
static const struct {
    __typeof__(crypto_aead_chacha20poly1305_ietf_encrypt_detached) *seal;
    __typeof__(crypto_aead_chacha20poly1305_ietf_decrypt_detached) *open;
    size_t tag_size;
} suites[SUITE_COUNT] = {
    [SUITE_CHACHA20_POLY1305] = {.seal = crypto_aead_chacha20poly1305_ietf_encrypt_detached,
                                 .open = crypto_aead_chacha20poly1305_ietf_decrypt_detached,
                                 .tag_size = crypto_aead_chacha20poly1305_ietf_ABYTES},
    [SUITE_AES_256_GCM] = {.seal = crypto_aead_aes256gcm_encrypt_detached,
                           .open = crypto_aead_aes256gcm_decrypt_detached,
                           .tag_size = crypto_aead_aes256gcm_ABYTES},
#ifdef crypto_aead_aegis128l_ABYTES /* from libsodium 1.0.19 on */
    [SUITE_AEGIS_128L] = {.seal = crypto_aead_aegis128l_encrypt_detached,
                          .open = crypto_aead_aegis128l_decrypt_detached,
                          .tag_size = crypto_aead_aegis128l_ABYTES},
#endif
};

uint32_t cipher_suites(void)
{
    uint32_t bits = 1U << SUITE_CHACHA20_POLY1305;
    /* The others need the processor's AES instructions. */
    if (sodium_init() < 0 || !crypto_aead_aes256gcm_is_available())
        return bits;
    for (unsigned suite = 0; suite < SUITE_COUNT; suite++)
        if (suites[suite].seal)
            bits |= 1U << suite;
    return bits;
}

enum cipher_suite cipher_choose(uint32_t their_suites)
{
    uint32_t shared = cipher_suites() & their_suites;
    unsigned suite = SUITE_COUNT - 1;
    while (suite > SUITE_CHACHA20_POLY1305 && !(shared >> suite & 1))
        suite--;
    return (enum cipher_suite)suite;
}

static void rekey(struct cipher_direction *direction, enum cipher_suite suite)
{
    unsigned char label = (unsigned char)suite;
    crypto_generichash(direction->key, CIPHER_KEY_BYTES, &label, sizeof label, direction->key,
                       CIPHER_KEY_BYTES);
}

void cipher_switch(struct cipher *cipher, enum cipher_suite suite)
{
    cipher->suite = suite;
    rekey(&cipher->in, suite);
    rekey(&cipher->out, suite);
}

size_t cipher_tag_size(const struct cipher *cipher)
{
    return suites[cipher->suite].tag_size;
}

static void next_nonce(struct cipher_direction *direction, enum cipher_suite suite,
                       unsigned char nonce[MAX_NONCE_BYTES])
{
    if (direction->count > 0 && direction->count % MESSAGES_PER_KEY == 0)
        rekey(direction, suite);
    uint64_t count = htobe64(direction->count++);
    memset(nonce, 0, MAX_NONCE_BYTES);
    memcpy(nonce + NONCE_COUNTER_END - sizeof count, &count, sizeof count);
}

void cipher_seal(struct cipher *cipher, unsigned char *text, size_t length)
{
    unsigned char nonce[MAX_NONCE_BYTES];
    next_nonce(&cipher->out, cipher->suite, nonce);
    suites[cipher->suite].seal(text, text + length, NULL, text, length, NULL, 0, NULL, nonce,
                               cipher->out.key);
}

bool cipher_open(struct cipher *cipher, unsigned char *text, size_t length)
{
    unsigned char nonce[MAX_NONCE_BYTES];
    next_nonce(&cipher->in, cipher->suite, nonce);
    return suites[cipher->suite].open(text, NULL, text, length, text + length, NULL, 0, nonce,
                                      cipher->in.key) == 0;
}
