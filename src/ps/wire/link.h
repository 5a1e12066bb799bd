/* A connection between a client and one shard, after its handshake. It never blocks.
 *
 * A message is a header and a payload, both little-endian, and each followed by a tag if the link
 * is encrypted. Payloads are built and read in the link's own buffers, so a row is copied only
 * once. */
#pragma once

#include "base/net/cipher.h"
#include "ps/table/pages.h"

enum {
    WIRE_VERSION = 1,
    /* A batch goes in pieces of about this size. They stay in the cache, and the two ends then work
     * on different pieces at once. */
    PIECE_BYTES = 256 * 1024,
    /* With room for one row of the largest kind. */
    LARGEST_PAYLOAD = PIECE_BYTES + 4096,
    DENSE_PIECE = PIECE_BYTES / sizeof(float),
    /* Of one client's requests to a shard. The shard remembers how so many went. */
    MOST_IN_FLIGHT = 64,
};

enum operation {
    /* The payload is `count` keys, and for a push their gradients. `size` is the table's dim. */
    OPERATION_PULL = 1,
    OPERATION_PEEK,
    OPERATION_PUSH,
    /* These are for `count` of a shard's elements from `offset` on, of `size` in the whole table.
     */
    OPERATION_DENSE_PULL,
    OPERATION_DENSE_PUSH,
    OPERATION_DENSE_SET,
    OPERATION_SHRINK,
    OPERATION_CLEAR,
    OPERATION_STATISTICS,
    /* The answers. A refusal has its reason in words, and an exit status in `count`. */
    OPERATION_DONE,
    OPERATION_REFUSED,
};

struct header {
    uint64_t sequence; /* counts a client's requests to a shard, over all its connections */
    uint32_t operation;
    uint32_t table;
    uint32_t count;
    uint32_t offset;
    uint32_t size;
    uint32_t length; /* of the payload */
};

/* The first frame of the handshake, and its answer. */
struct wire_hello {
    char name[8];
    uint32_t version;
    uint32_t shard; /* on that server */
    uint64_t client;
    uint64_t encrypted;
};

struct wire_welcome {
    char name[8];
    uint32_t version;
    uint32_t shards; /* on this server */
    uint32_t encrypted;
    uint32_t index, servers;
};

#define WIRE_NAME "lb-rows"

struct statistics {
    uint64_t rows;
    uint64_t embedx_rows;
    uint64_t bytes;
    uint64_t evicted;
};

struct link {
    int fd; /* -1 for none */
    bool encrypted;
    struct cipher cipher;
    struct pages in, out;
    size_t received, sent, to_send;
    struct header header; /* of the message that is being received */
};

/* Takes over `fd`, even if it fails for want of memory. */
bool link_open(struct link *link, int fd, const struct cipher *cipher, bool encrypted);
void link_close(struct link *link);

/* Where to build the next payload, once all before it is sent. */
void *link_payload_to_send(const struct link *link);
void link_post(struct link *link, struct header header);

enum transfer {
    TRANSFER_DONE,
    TRANSFER_WAITING,
    TRANSFER_BROKEN,
};

enum transfer link_flush(struct link *link);

/* When done, the link's header and payload are valid until the next call. */
enum transfer link_receive(struct link *link);
const void *link_payload(const struct link *link);

/* Where a shard's run of a dense table begins. The shards are numbered over all servers. */
static inline size_t dense_boundary(size_t size, size_t shard, size_t shards)
{
    return size * shard / shards;
}

bool all_finite(const float *values, size_t count);
