#include "ps/server/held.h"

#include <string.h>

enum {
    MAX_HELD_BYTES = 1 << 30, /* for each worker */
    ALIGNMENT = sizeof(uint64_t),
};

size_t held_size(const struct header *request)
{
    return sizeof *request + ((size_t)request->length + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

/* Steps count up to INT_MAX, and then from 1 again. */
static bool is_later(uint32_t step, uint32_t other)
{
    int64_t distance = ((int64_t)step - other + INT32_MAX) % INT32_MAX;
    return distance > 0 && distance < INT32_MAX / 2;
}

static void release_rows(struct store *store)
{
    for (int i = 0; i < store->setup.config->table_count; i++) {
        store->sparse[i].reserved -= store->held.reserved[i];
        store->held.reserved[i] = 0;
    }
}

bool held_join_job(struct store *store, const struct header *request, struct error *error)
{
    struct held *held = &store->held;
    if (request->job == held->job)
        return true;
    for (size_t i = 0; i < held->ended_job_count && i < ENDED_JOBS_REMEMBERED; i++)
        if (held->ended_jobs[i] == request->job)
            return fail(error, ERROR_FAILED, "a later job has taken this one's place");
    if (held->workers > 0)
        held->ended_jobs[held->ended_job_count++ % ENDED_JOBS_REMEMBERED] = held->job;
    for (size_t worker = 0; worker < held->workers; worker++)
        buffer_free(&held->requests[worker]);
    release_rows(store);
    held->job = request->job;
    held->last_step = request->step;
    held->last_outcome.kind = 0;
    return true;
}

bool held_add(struct store *store, const struct header *request, const void *payload,
              struct error *error)
{
    struct held *held = &store->held;
    if (request->holder > MAX_TRAINERS)
        return fail_invalid(error, "a job has %d workers at most", MAX_TRAINERS);
    if (!held_join_job(store, request, error))
        return false;
    if (is_later(request->step, held->last_step)) {
        held->last_step = request->step;
        held->last_outcome.kind = 0;
    }
    if (request->holder > held->workers) {
        held->requests = xrealloc(held->requests, request->holder * sizeof *held->requests);
        while (held->workers < request->holder)
            held->requests[held->workers++] = (struct buffer){0};
    }
    struct buffer *requests = &held->requests[request->holder - 1];
    if (requests->length > MAX_HELD_BYTES)
        return fail(error, ERROR_FAILED, "a worker's step may bring 1 GiB to each thread at most");
    char *copy = buffer_extend(requests, held_size(request));
    memset(copy + held_size(request) - ALIGNMENT, 0, ALIGNMENT);
    memcpy(copy, request, sizeof *request);
    memcpy(copy + sizeof *request, payload, request->length);
    store->has_changed = true;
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
            tally_request(store, request);
            at += held_size(request);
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
    store->has_changed = true;
    const struct tally *tally = &store->held.tallies[place];
    size_t count;
    const float *values = tally_values(tally, &count);
    const uint64_t *keys = tally_keys(tally, &count);
    if (store->setup.config->tables[place].kind != TABLE_DENSE) {
        shard_push(&store->sparse[place], keys, count, values);
        return;
    }
    store_note_dense_values(store, &store->dense[place], true);
    dense_update(&store->dense[place], values);
}

/* A table that is refused does not keep the others from their step. */
static void take_step(struct store *store, float workers, struct error *outcome)
{
    struct tally *tallies = store->held.tallies;
    struct error later;
    outcome->kind = 0;
    release_rows(store);
    for (size_t i = 0; i < (size_t)store->setup.config->table_count; i++) {
        if (tallies[i].is_used && prepare(store, i, workers, outcome->kind ? &later : outcome))
            apply(store, i);
        tally_empty(&tallies[i]);
    }
}

bool held_apply(struct store *store, const struct header *request, const void *payload,
                struct error *error)
{
    struct held *held = &store->held;
    if (request->count == 0)
        return fail_invalid(error, "a step needs a worker");
    if (request->job != held->job)
        return true;
    if (is_later(request->size, held->last_step)) {
        held->last_step = request->size;
        tally_workers(store, payload, request->length / sizeof(uint32_t));
        take_step(store, (float)request->count, &held->last_outcome);
    }
    return request->size != held->last_step || !held->last_outcome.kind ||
           fail(error, held->last_outcome.kind, "%s", held->last_outcome.message);
}
