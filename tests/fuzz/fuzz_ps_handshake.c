/* A client's hello and a server's welcome, as they come, and behind a good name and version. */
#include "fuzzing.h"

#include "base/buffer.h"
#include "ps/config/settings.h"
#include "ps/wire/handshake.h"

#include <string.h>

enum {
    SHARDS = 3,
    SERVERS = 2,
    PREAMBLE = offsetof(struct wire_hello, shard),
};

static const struct wire_hello good = {.name = WIRE_NAME, .version = WIRE_VERSION};

static void read_both_ways(struct frame frame)
{
    bool is_ours =
        frame.length > sizeof good.name &&
        memcmp(frame.data, &good, frame.length < PREAMBLE ? frame.length : PREAMBLE) == 0;
    struct wire_hello hello;
    if (hello_read(&hello, frame, SHARDS))
        require(is_ours && (hello.shard < SHARDS || hello.shard == NO_SHARD));
    for (int encrypted = 0; encrypted < 2; encrypted++) {
        struct wire_welcome welcome;
        struct error error = {0};
        if (!welcome_read(
                &welcome, frame,
                (struct expected_server){.index = 1, .servers = SERVERS, .encrypted = encrypted},
                &error)) {
            require(error.kind == ERROR_INVALID && *error.message);
            continue;
        }
        require(is_ours && welcome.index == 1 && welcome.servers == SERVERS);
        require(welcome.shards >= 1 && welcome.shards <= MAX_SHARDS);
        require(welcome.encrypted ? !welcome.shares_memory : !encrypted);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct buffer whole = {0};
    read_both_ways((struct frame){(const char *)data, size});
    buffer_append(&whole, &good, PREAMBLE);
    buffer_append(&whole, data, size);
    read_both_ways((struct frame){whole.data, whole.length});
    buffer_free(&whole);
    return 0;
}
