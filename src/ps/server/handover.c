#include "ps/server/handover.h"

#include <string.h>

struct handover_header {
    uint32_t wire_version;
    uint32_t shards;
    uint64_t ancestor_count;
};

struct handover_shard {
    uint64_t record_bytes, push_bytes;
};

static void write_shard(struct buffer *bytes, struct shard *shard, const struct io_thread *io)
{
    struct buffer records = {0};
    pthread_mutex_lock(&shard->lock);
    io_thread_list_records(io, &records);
    struct handover_shard sizes = {.record_bytes = records.length};
    for (size_t i = 0; i < shard->sync.workers; i++)
        sizes.push_bytes += shard->sync.requests[i].length;
    buffer_append(bytes, &sizes, sizeof sizes);
    buffer_append(bytes, records.data, records.length);
    for (size_t i = 0; i < shard->sync.workers; i++)
        buffer_append(bytes, shard->sync.requests[i].data, shard->sync.requests[i].length);
    pthread_mutex_unlock(&shard->lock);
    buffer_free(&records);
}

void handover_write(struct buffer *bytes, const struct save_tracker *tracker, uint64_t version,
                    struct shard *shards, struct io_thread *const *io_threads)
{
    size_t earlier =
        tracker->ancestor_count < MAX_ANCESTORS ? tracker->ancestor_count : MAX_ANCESTORS - 1;
    struct handover_header header = {.wire_version = WIRE_VERSION,
                                     .shards = (uint32_t)tracker->setup->shards,
                                     .ancestor_count = earlier + 1};
    struct table_version own = {.run = tracker->run, .version = version};
    buffer_append(bytes, &header, sizeof header);
    buffer_append(bytes, &own, sizeof own);
    buffer_append(bytes, tracker->ancestors, earlier * sizeof own);
    for (uint32_t i = 0; i < header.shards; i++)
        write_shard(bytes, &shards[i], io_threads[i]);
}

struct handover_cursor {
    const char *at;
    size_t left;
};

/* NULL if fewer bytes are left. */
static const char *skip(struct handover_cursor *cursor, uint64_t length)
{
    const char *start = cursor->at;
    if (length > cursor->left)
        return NULL;
    cursor->at += length;
    cursor->left -= length;
    return start;
}

static bool read_value(struct handover_cursor *cursor, void *value, size_t size)
{
    const char *start = skip(cursor, size);
    if (start)
        memcpy(value, start, size);
    return start != NULL;
}

/* Each goes through the checks of a request that has come over the network. */
static bool replay_pushes(struct shard *shard, struct handover_cursor pushes)
{
    struct data_header request;
    while (read_value(&pushes, &request, sizeof request)) {
        const char *payload = skip(&pushes, buffered_push_size(&request) - sizeof request);
        bool is_push =
            request.operation == OPERATION_PUSH || request.operation == OPERATION_DENSE_PUSH;
        if (!payload || !is_push || !request.sync_worker ||
            !shard_serve(shard, &(struct row_reservation){0}, &request, payload, NULL,
                         &(uint32_t){0}, &(struct error){0}))
            return false;
    }
    shard->has_changed = false;
    return pushes.left == 0;
}

static bool read_shard(struct handover_cursor *cursor, struct shard *shard, struct buffer *records)
{
    struct handover_shard sizes;
    if (!read_value(cursor, &sizes, sizeof sizes) ||
        sizes.record_bytes % sizeof(struct dedup_record))
        return false;
    const char *record_bytes = skip(cursor, sizes.record_bytes);
    const char *push_bytes = skip(cursor, sizes.push_bytes);
    if (!record_bytes || !push_bytes)
        return false;
    buffer_append(records, record_bytes, sizes.record_bytes);
    return replay_pushes(shard,
                         (struct handover_cursor){.at = push_bytes, .left = sizes.push_bytes});
}

bool handover_read(const struct buffer *bytes, struct save_tracker *tracker, struct shard *shards,
                   struct buffer *records)
{
    struct handover_cursor cursor = {.at = bytes->data, .left = bytes->length};
    struct handover_header header;
    if (!read_value(&cursor, &header, sizeof header))
        return false;
    if (header.wire_version != WIRE_VERSION || header.shards != (uint32_t)tracker->setup->shards)
        return true;
    if (header.ancestor_count > MAX_ANCESTORS ||
        !read_value(&cursor, tracker->ancestors,
                    header.ancestor_count * sizeof *tracker->ancestors))
        return false;
    tracker->ancestor_count = (uint32_t)header.ancestor_count;
    for (uint32_t i = 0; i < header.shards; i++)
        if (!read_shard(&cursor, &shards[i], &records[i]))
            return false;
    return cursor.left == 0;
}

const char *handover_name(struct arena *arena, const char *dir, const struct ps_server_setup *setup)
{
    return arena_printf(arena, "%s/server-%d-of-%d", dir, setup->index, setup->servers.count);
}
