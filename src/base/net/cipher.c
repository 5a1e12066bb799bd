#include "base/net/cipher.h"

#include <endian.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "LONGBOAT"

enum {
    VERSION_AT = sizeof MAGIC - 1,
    SIDE_AT = GREETING_PREFIX_BYTES,
    TOKEN_AT,
    KEY_AT,
    NONCE_BYTES = crypto_aead_chacha20poly1305_ietf_NPUBBYTES,
};

_Static_assert(KEY_AT + crypto_kx_PUBLICKEYBYTES == GREETING_BYTES, "a greeting ends with its key");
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
    return greeting[VERSION_AT] << 8 | greeting[VERSION_AT + 1];
}

enum greeting cipher_inspect(const struct token *token, bool is_server, const unsigned char *theirs,
                             size_t length)
{
    if (memcmp(theirs, MAGIC, length < VERSION_AT ? length : VERSION_AT) != 0)
        return GREETING_FOREIGN;
    if (length >= GREETING_PREFIX_BYTES && cipher_version_in(theirs) != PROTOCOL_VERSION)
        return GREETING_OTHER_VERSION;
    if (length < GREETING_BYTES)
        return GREETING_INCOMPLETE;
    if (theirs[SIDE_AT] != !is_server || theirs[TOKEN_AT] > 1)
        return GREETING_FOREIGN;
    if (theirs[TOKEN_AT] == token->given)
        return GREETING_GOOD;
    return token->given ? GREETING_LACKS_TOKEN : GREETING_HAS_TOKEN;
}

void cipher_begin(struct cipher *cipher, const struct token *token, bool is_server)
{
    *cipher = (struct cipher){.is_server = is_server, .greeting = MAGIC};
    cipher->greeting[VERSION_AT] = PROTOCOL_VERSION >> 8;
    cipher->greeting[VERSION_AT + 1] = PROTOCOL_VERSION & 0xff;
    cipher->greeting[SIDE_AT] = is_server;
    cipher->greeting[TOKEN_AT] = token->given;
    crypto_kx_keypair(cipher->greeting + KEY_AT, cipher->secret_key);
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
            cipher->in.key, cipher->out.key, cipher->greeting + KEY_AT, cipher->secret_key,
            theirs + KEY_AT);
    sodium_memzero(cipher->secret_key, sizeof cipher->secret_key);
    const unsigned char *client = cipher->is_server ? theirs : cipher->greeting;
    const unsigned char *server = cipher->is_server ? cipher->greeting : theirs;
    bind_key(cipher->in.key, token, client, server);
    bind_key(cipher->out.key, token, client, server);
    return result == 0;
}

static void next_nonce(struct cipher_direction *direction, unsigned char nonce[NONCE_BYTES])
{
    uint64_t count = htobe64(direction->count++);
    memset(nonce, 0, NONCE_BYTES);
    memcpy(nonce + NONCE_BYTES - sizeof count, &count, sizeof count);
}

void cipher_seal(struct cipher *cipher, unsigned char *text, size_t length)
{
    unsigned char nonce[NONCE_BYTES];
    next_nonce(&cipher->out, nonce);
    crypto_aead_chacha20poly1305_ietf_encrypt_detached(text, text + length, NULL, text, length,
                                                       NULL, 0, NULL, nonce, cipher->out.key);
}

bool cipher_open(struct cipher *cipher, unsigned char *text, size_t length)
{
    unsigned char nonce[NONCE_BYTES];
    next_nonce(&cipher->in, nonce);
    return crypto_aead_chacha20poly1305_ietf_decrypt_detached(
               text, NULL, text, length, text + length, NULL, 0, nonce, cipher->in.key) == 0;
}
