#include "ps/wire/handshake.h"

#include "base/net/cipher.h"
#include "ps/config/settings.h"

#include <string.h>

/* Another version's message may have any length, and its version must still be read. */
static void copy_padded(void *message, size_t size, struct frame frame)
{
    memset(message, 0, size);
    memcpy(message, frame.data, frame.length < size ? frame.length : size);
}

bool hello_read(struct wire_hello *hello, struct frame frame, uint32_t shards)
{
    copy_padded(hello, sizeof *hello, frame);
    return memcmp(hello->name, WIRE_NAME, sizeof hello->name) == 0 &&
           hello->version == WIRE_VERSION && (hello->shard < shards || hello->shard == NO_SHARD);
}

bool welcome_read(struct wire_welcome *welcome, struct frame frame, struct expected_server wanted,
                  struct error *error)
{
    copy_padded(welcome, sizeof *welcome, frame);
    if (memcmp(welcome->name, WIRE_NAME, sizeof welcome->name) != 0)
        return fail_invalid(error, "it is no parameter server");
    if (welcome->version != WIRE_VERSION)
        return fail_invalid(
            error, "it speaks version %u of the tables' protocol, and this Longboat version %d",
            welcome->version, WIRE_VERSION);
    if (welcome->index != wanted.index || welcome->servers != wanted.servers)
        return fail_invalid(error, "it is server %u of %u, and this list of servers has %u",
                            welcome->index, welcome->servers, wanted.servers);
    if (welcome->shares_memory && welcome->encrypted)
        return fail_invalid(error, "it claims to encrypt the memory that it shares");
    if (welcome->shards == 0 || welcome->shards > MAX_SHARDS)
        return fail_invalid(error, "it claims to have %u threads", welcome->shards);
    if (welcome->suite >= SUITE_COUNT || !(cipher_suites() >> welcome->suite & 1))
        return fail_invalid(error, "it has chosen a cipher that was not offered");
    if (welcome->ancestor_count > MAX_ANCESTORS)
        return fail_invalid(error, "it claims to follow %u runs", welcome->ancestor_count);
    if (!welcome->encrypted && wanted.encrypted)
        return fail_invalid(error, "it does not encrypt");
    return true;
}
