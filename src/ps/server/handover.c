#include "ps/server/handover.h"

#include "ps/server/held.h"
#include "ps/server/requests.h"

#include <string.h>

struct handover_head {
    uint32_t wire_version;
    uint32_t shards;
    uint64_t ancestor_count;
};

struct handover_shard {
    uint64_t record_bytes, held_bytes;
};

static void write_shard(struct buffer *bytes, struct store *store, const struct keeper *keeper)
{
    struct buffer records = {0};
    pthread_mutex_lock(&store->lock);
    keeper_list_records(keeper, &records);
    struct handover_shard shard = {.record_bytes = records.length};
    for (size_t i = 0; i < store->held.workers; i++)
        shard.held_bytes += store->held.requests[i].length;
    buffer_append(bytes, &shard, sizeof shard);
    buffer_append(bytes, records.data, records.length);
    for (size_t i = 0; i < store->held.workers; i++)
        buffer_append(bytes, store->held.requests[i].data, store->held.requests[i].length);
    pthread_mutex_unlock(&store->lock);
    buffer_free(&records);
}

void handover_write(struct buffer *bytes, const struct recovery *recovery, uint64_t version,
                    struct store *stores, struct keeper *const *keepers)
{
    size_t earlier =
        recovery->ancestor_count < MAX_ANCESTORS ? recovery->ancestor_count : MAX_ANCESTORS - 1;
    struct handover_head head = {.wire_version = WIRE_VERSION,
                                 .shards = (uint32_t)recovery->setup->shards,
                                 .ancestor_count = earlier + 1};
    struct table_version own = {.run = recovery->run, .version = version};
    buffer_append(bytes, &head, sizeof head);
    buffer_append(bytes, &own, sizeof own);
    buffer_append(bytes, recovery->ancestors, earlier * sizeof own);
    for (uint32_t i = 0; i < head.shards; i++)
        write_shard(bytes, &stores[i], keepers[i]);
}

struct cursor {
    const char *at;
    size_t left;
};

/* NULL if so many bytes are not left. */
static const char *skip(struct cursor *cursor, uint64_t length)
{
    const char *start = cursor->at;
    if (length > cursor->left)
        return NULL;
    cursor->at += length;
    cursor->left -= length;
    return start;
}

static bool take(struct cursor *cursor, void *value, size_t size)
{
    const char *start = skip(cursor, size);
    if (start)
        memcpy(value, start, size);
    return start != NULL;
}

/* Each goes through the checks of a request that has come over the network. */
static bool hold_again(struct store *store, struct cursor held)
{
    struct header request;
    while (take(&held, &request, sizeof request)) {
        const char *payload = skip(&held, held_size(&request) - sizeof request);
        bool is_push =
            request.operation == OPERATION_PUSH || request.operation == OPERATION_DENSE_PUSH;
        if (!payload || !is_push || !request.holder ||
            !store_serve(store, &(struct reservation){0}, &request, payload, NULL, &(uint32_t){0},
                         &(struct error){0}))
            return false;
    }
    store->has_changed = false;
    return held.left == 0;
}

static bool read_shard(struct cursor *cursor, struct store *store, struct buffer *records)
{
    struct handover_shard shard;
    if (!take(cursor, &shard, sizeof shard) || shard.record_bytes % sizeof(struct client_record))
        return false;
    const char *record_bytes = skip(cursor, shard.record_bytes);
    const char *held_bytes = skip(cursor, shard.held_bytes);
    if (!record_bytes || !held_bytes)
        return false;
    buffer_append(records, record_bytes, shard.record_bytes);
    return hold_again(store, (struct cursor){.at = held_bytes, .left = shard.held_bytes});
}

bool handover_read(const struct buffer *bytes, struct recovery *recovery, struct store *stores,
                   struct buffer *records)
{
    struct cursor cursor = {.at = bytes->data, .left = bytes->length};
    struct handover_head head;
    if (!take(&cursor, &head, sizeof head))
        return false;
    if (head.wire_version != WIRE_VERSION || head.shards != (uint32_t)recovery->setup->shards)
        return true;
    if (head.ancestor_count > MAX_ANCESTORS ||
        !take(&cursor, recovery->ancestors, head.ancestor_count * sizeof *recovery->ancestors))
        return false;
    recovery->ancestor_count = (uint32_t)head.ancestor_count;
    for (uint32_t i = 0; i < head.shards; i++)
        if (!read_shard(&cursor, &stores[i], &records[i]))
            return false;
    return cursor.left == 0;
}
