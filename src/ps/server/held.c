#include "ps/server/held.h"

#include <string.h>

enum {
    MOST_HELD_BYTES = 1 << 30, /* for each worker */
    ALIGNMENT = sizeof(uint64_t),
};

static size_t padded(size_t length)
{
    return (length + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

bool held_add(struct store *store, const struct header *request, const void *payload,
              struct error *error)
{
    struct held *held = &store->held;
    if (request->holder > MOST_TRAINERS)
        return refuse(error, "a job has %d workers at most", MOST_TRAINERS);
    if (request->holder > held->workers) {
        held->requests = xrealloc(held->requests, request->holder * sizeof *held->requests);
        while (held->workers < request->holder)
            held->requests[held->workers++] = (struct buffer){0};
    }
    struct buffer *requests = &held->requests[request->holder - 1];
    if (requests->length > MOST_HELD_BYTES)
        return fail(error, STATUS_INTERNAL,
                    "a worker's step may bring 1 GiB to each thread at most");
    buffer_append(requests, request, sizeof *request);
    memcpy(buffer_extend(requests, padded(request->length)), payload, request->length);
    return true;
}

static void tally_request(struct store *store, const struct header *request)
{
    const struct table_config *table = config_find_table(store->setup.config, (int)request->table);
    size_t place = store_place(store, table);
    struct tally *tally = &store->held.tallies[place];
    const struct dense_part *part = &store->dense[place];
    const uint64_t *keys = (const uint64_t *)(request + 1);
    if (table->kind != TABLE_DENSE)
        tally_add_rows(tally, keys, request->count, (const float *)(keys + request->count),
                       table_push_width(table));
    else if (part->size == request->size) /* a load may have come in between */
        tally_add_elements(tally, part->span.count, (struct span){request->offset, request->count},
                           (const float *)(request + 1));
}

static void tally_workers(struct store *store, const uint32_t *absent, size_t absent_count)
{
    struct held *held = &store->held;
    /* One that died while it sent has left part of a step. */
    for (size_t i = 0; i < absent_count; i++)
        if (absent[i] < held->workers)
            held->requests[absent[i]].length = 0;
    for (size_t worker = 0; worker < held->workers; worker++) {
        struct buffer *requests = &held->requests[worker];
        for (size_t at = 0; at < requests->length;) {
            const struct header *request = (const struct header *)(requests->data + at);
            /* A server may outlive a job that died in the middle of a step. */
            if (request->job == held->last_job)
                tally_request(store, request);
            at += sizeof *request + padded(request->length);
        }
        requests->length = 0;
    }
}

/* A CTR push brings its own count of examples, so there the sum is what is wanted. */
static bool prepare(struct store *store, size_t place, float workers, struct error *error)
{
    const struct table_config *table = &store->setup.config->tables[place];
    struct tally *tally = &store->held.tallies[place];
    if (!tally_merge(tally, &store->held.batch, table, error))
        return false;
    size_t count;
    float *values = tally_values(tally, &count);
    for (size_t i = 0; table->kind != TABLE_CTR && i < count; i++)
        values[i] /= workers;
    const uint64_t *keys = tally_keys(tally, &count);
    return table->kind == TABLE_DENSE || shard_make_room(&store->sparse[place], keys, count, error);
}

static void apply(struct store *store, size_t place)
{
    const struct tally *tally = &store->held.tallies[place];
    size_t count;
    const float *values = tally_values(tally, &count);
    const uint64_t *keys = tally_keys(tally, &count);
    if (store->setup.config->tables[place].kind != TABLE_DENSE) {
        shard_push(&store->sparse[place], keys, count, values);
        return;
    }
    store_note_dense_values(store, &store->dense[place]);
    dense_update(&store->dense[place], values);
}

static void take_step(struct store *store, float workers, struct error *outcome)
{
    size_t tables = (size_t)store->setup.config->table_count;
    struct tally *tallies = store->held.tallies;
    outcome->status = 0;
    for (size_t i = 0; i < tables && !outcome->status; i++)
        if (tallies[i].is_used)
            prepare(store, i, workers, outcome);
    for (size_t i = 0; i < tables; i++) {
        if (tallies[i].is_used && !outcome->status)
            apply(store, i);
        tally_empty(&tallies[i]);
    }
}

bool held_apply(struct store *store, const struct header *request, const void *payload,
                struct error *error)
{
    struct held *held = &store->held;
    if (request->count == 0)
        return refuse(error, "a step needs a worker");
    if (request->job != held->last_job || request->size != held->last_step) {
        held->last_job = request->job;
        held->last_step = request->size;
        tally_workers(store, payload, request->length / sizeof(uint32_t));
        take_step(store, (float)request->count, &held->last_outcome);
    }
    return !held->last_outcome.status ||
           fail(error, held->last_outcome.status, "%s", held->last_outcome.message);
}
