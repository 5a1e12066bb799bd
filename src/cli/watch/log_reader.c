#include "cli/watch/log_reader.h"

#include "base/array.h"
#include "base/log.h"
#include "base/range.h"
#include "cli/watch/format.h"
#include "cli/watch/recorded_logs.h"
#include "supervise/output/log_index.h"

#include <limits.h>
#include <poll.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* So that a sum of a few cannot overflow. */
#define MAX_OFFSET (INT64_MAX / 8)

enum {
    /* Far more than 10,000 restarts of 100 ranks would have. */
    MAX_LOGS = 4 * 1000 * 1000,
    FILE_LISTING_INTERVAL = 1000,
    LAUNCHER_EXIT_TIMEOUT = 2000,
    MAX_BATCH_SLICES = 8192,
    /* Of all nodes together, whose responses pass through the coordinator. */
    MAX_BATCH_BYTES = 2 * 1024 * 1024,
    /* Of a read backwards, in search of the last lines. */
    FIRST_SEEK_BYTES = 4096,
    MAX_SEEK_BYTES = 256 * 1024,
};

static int64_t smaller(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

void log_reader_init(struct log_reader *reader, struct job *job, const struct rank_choice *ranks,
                     bool is_following)
{
    *reader = (struct log_reader){.job = job,
                                  .ranks = ranks,
                                  .is_following = is_following,
                                  .lowest_rank = -1,
                                  .highest_rank = -1,
                                  .last_generation = -1,
                                  .source_indices = json_object(),
                                  .log_indices = json_object(),
                                  .seen_ranks = json_object(),
                                  .warnings = json_object()};
}

void log_reader_free(struct log_reader *reader)
{
    json_decref(reader->source_indices);
    json_decref(reader->log_indices);
    json_decref(reader->seen_ranks);
    json_decref(reader->warnings);
}

PRINTF_LIKE(2) static void warn_once(struct log_reader *reader, const char *format, ...)
{
    struct arena arena = {0};
    va_list arguments;
    va_start(arguments, format);
    const char *text = text_printable_line(&arena, arena_vprintf(&arena, format, arguments));
    va_end(arguments);
    if (!json_object_get(reader->warnings, text)) {
        json_object_set_new(reader->warnings, text, json_true());
        fflush(stdout);
        log_warning("%s", text);
    }
    arena_free(&arena);
}

static struct log_source *get_source(struct log_reader *reader, const char *launcher)
{
    const json_t *index = json_object_get(reader->source_indices, launcher);
    if (index && reader->source_count > 0)
        return reader->sources[json_integer_value(index)];
    struct log_source *source = arena_alloc(reader->job->arena, 1, sizeof *source);
    source->name = arena_strdup(reader->job->arena, launcher);
    json_object_set_new(reader->source_indices, launcher, json_integer(reader->source_count));
    *ARRAY_ADD(reader->job->arena, reader->sources, reader->source_count) = source;
    return source;
}

/* The log with the source, generation, rank and channel of `key`, which is added if it is new. NULL
 * for a rank that was not chosen. */
static struct worker_log *get_log(struct log_reader *reader, struct worker_log key)
{
    if (key.rank < 0 || !rank_choice_has(reader->ranks, key.rank))
        return NULL;
    char text[64];
    snprintf(text, sizeof text, "%p %d %d %d", (void *)key.source, key.generation, key.rank,
             key.channel);
    const json_t *index = json_object_get(reader->log_indices, text);
    if (index)
        return reader->all[json_integer_value(index)];
    if (reader->count == MAX_LOGS)
        return NULL;
    struct arena *arena = reader->job->arena;
    struct worker_log *log = arena_alloc(arena, 1, sizeof *log);
    *log = key;
    log->id = -1;
    log->name =
        key.name ? text_printable_line(arena, key.name) : arena_printf(arena, "rank %d", key.rank);
    json_object_set_new(reader->log_indices, text, json_integer(reader->count));
    *ARRAY_ADD(arena, reader->all, reader->count) = log;
    *ARRAY_ADD(arena, reader->open, reader->open_count) = log;
    if (reader->lowest_rank < 0 || key.rank < reader->lowest_rank)
        reader->lowest_rank = key.rank;
    if (key.rank > reader->highest_rank)
        reader->highest_rank = key.rank;
    if (key.generation > reader->last_generation)
        reader->last_generation = key.generation;
    snprintf(text, sizeof text, "%d %d", key.generation, key.rank);
    json_object_set_new(reader->seen_ranks, text, json_true());
    return log;
}

bool log_reader_has_rank(const struct log_reader *reader, int generation, int rank)
{
    char text[32];
    snprintf(text, sizeof text, "%d %d", generation, rank);
    return json_object_get(reader->seen_ranks, text) != NULL;
}

/* ---- Listing through launchers; log_index.h has the format ---- */

/* Returns the entry's id, or -1 if it is malformed. */
static int64_t add_listed_log(struct log_reader *reader, struct log_source *source, json_t *entry)
{
    struct worker_log key = {.source = source};
    json_int_t id, size, start;
    int has_ended, is_rotating;
    if (json_unpack(entry, "[I i i s i I b b I]", &id, &key.generation, &key.rank, &key.name,
                    &key.channel, &size, &has_ended, &is_rotating, &start) < 0 ||
        id < 0 || id > MAX_OFFSET || size < 0 || size > MAX_OFFSET || start < -MAX_OFFSET ||
        start > MAX_OFFSET)
        return -1;
    key.channel = key.channel > 0;
    if (id == source->first_open_id && has_ended)
        source->first_open_id++;
    struct worker_log *log = get_log(reader, key);
    if (log) {
        log->id = id;
        log->range.start = start;
        log->range.size = size;
        log->is_rotating = is_rotating;
        log->has_ended = has_ended;
    }
    return id;
}

static void warn_of_listing(struct log_reader *reader, struct log_source *source,
                            const json_t *response)
{
    if (json_is_true(json_object_get(response, "stalled"))) {
        warn_once(reader, "the log directory of %s is slow or hangs, so some output is held up",
                  source->name);
        reader->is_incomplete = true;
    }
    if (json_is_true(json_object_get(response, "failed")))
        warn_once(reader, "some output is missing, since %s could not write it; is its disk full?",
                  source->name);
    if (json_is_true(json_object_get(response, "removed")))
        warn_once(reader,
                  "some logs have been removed: a launcher keeps those of its first generation and "
                  "its latest %d, and %d MiB of the earlier output that the user gave no file",
                  KEPT_ATTEMPTS, LOG_MAX_ATTEMPT_BYTES >> 20);
    int64_t oldest = json_integer_value(json_object_get(response, "oldest"));
    if (oldest > source->first_open_id) {
        warn_once(reader, "the earliest generations are left out, since a launcher remembers only "
                          "so many; what is kept of them can be read once the job has ended");
        source->first_open_id = oldest;
    }
}

/* Returns whether the launcher has more to list, and sets where that starts in `first_ids`. */
static bool add_listing(struct log_reader *reader, const json_t *response, json_t *first_ids)
{
    struct log_source *source = get_source(reader, json_get_text(response, "name"));
    source->is_online = true;
    if (!source->location)
        source->location =
            arena_printf(reader->job->arena, "%s:%s", json_get_text(response, "host"),
                         json_get_text(response, "dir"));
    warn_of_listing(reader, source, response);
    const json_t *entries = json_object_get(response, "logs");
    int64_t last_id = -1;
    for (size_t i = 0; i < json_array_size(entries); i++)
        last_id = add_listed_log(reader, source, json_array_get(entries, i));
    if (last_id < json_integer_value(json_object_get(first_ids, source->name)))
        return false;
    json_object_set_new(first_ids, source->name, json_integer(last_id + 1));
    return json_is_true(json_object_get(response, "more")) && last_id < INT_MAX;
}

static bool list_through_launchers(struct log_reader *reader, struct error *error)
{
    json_t *first_ids = json_object();
    for (int i = 0; i < reader->source_count; i++)
        json_object_set_new(first_ids, reader->sources[i]->name,
                            json_integer(reader->sources[i]->first_open_id));
    json_t *request = json_pack("{so}", "list", first_ids);
    bool ok = true;
    for (bool has_more = true; has_more;) {
        json_t *reply = job_query(reader->job, QUERY_LOGS, request, error);
        const json_t *responses = json_object_get(reply, "answers");
        json_t *missing = json_incref(json_object_get(reply, "missing"));
        ok = reply != NULL;
        has_more = false;
        for (size_t i = 0; i < json_array_size(responses); i++)
            has_more |= add_listing(reader, json_array_get(responses, i), first_ids);
        for (size_t i = 0; i < json_array_size(missing); i++)
            warn_once(reader, "no answer from %s", json_string_value(json_array_get(missing, i)));
        reader->is_incomplete |= json_array_size(missing) > 0;
        json_decref(missing);
        json_decref(reply);
    }
    json_decref(request);
    return ok;
}

/* ---- Listing from files ---- */

static bool is_gone(const struct launcher *launcher)
{
    return launcher && (launcher->state == LAUNCHER_ENDED || launcher->state == LAUNCHER_KILLED);
}

static bool needs_files(const struct log_source *source)
{
    return !source->is_online && !source->is_final;
}

/* A launcher may record its end before the last output is on disk, but closes its socket after. */
static void wait_for_socket_to_close(const struct launcher *launcher)
{
    millis deadline = clock_now() + LAUNCHER_EXIT_TIMEOUT;
    while (*launcher->record->control && control_client_can_connect(launcher->record->control) &&
           clock_now() < deadline)
        poll(NULL, 0, 5);
}

/* Returns whether the files of some launcher are due to be listed. */
static bool refresh_offline_launchers(struct log_reader *reader)
{
    bool is_due = false;
    for (int i = 0; i < reader->job->launchers.count; i++) {
        struct launcher *launcher = reader->job->launchers.items[i];
        if (!needs_files(get_source(reader, launcher->record->name)))
            continue;
        launcher_refresh(launcher);
        if (is_gone(launcher))
            wait_for_socket_to_close(launcher);
        is_due |= is_gone(launcher) ||
                  (launcher->state != LAUNCHER_RUNNING && clock_now() >= reader->next_file_listing);
    }
    return is_due;
}

/* Keeps the start that the launcher has listed, which allows for truncations up to then. */
static void use_file(struct log_reader *reader, struct worker_log *log,
                     const struct recorded_log *found)
{
    int64_t end = found->range.start + found->range.size;
    if (!log->range.path) {
        log->range.path = arena_strdup(reader->job->arena, found->range.path);
        log->range.start = log->range.size > 0 ? log->range.start : found->range.start;
    }
    log->is_rotating = text_starts(found->range.path, found->launcher->dir);
    /* The file of a launcher that was lost may be short for want of a flush instead. */
    bool was_truncated = end - log->range.start < log->range.size && !log->is_rotating &&
                         !log->has_ended && found->launcher->state == LAUNCHER_ENDED;
    if (was_truncated)
        log->range.start = -log->range.size;
    log->range.size = end - log->range.start;
}

static void add_recorded_logs(struct log_reader *reader, struct arena *arena,
                              const struct recorded_logs *recorded)
{
    struct strlist lost_ranks = {0}, lost_generations = {0};
    for (int i = 0; i < recorded->count; i++) {
        const struct recorded_log *found = &recorded->items[i];
        if (!found->is_this_job || !needs_files(get_source(reader, found->launcher->record->name)))
            continue;
        struct worker_log *log = get_log(
            reader, (struct worker_log){.source = get_source(reader, found->launcher->record->name),
                                        .generation = found->generation,
                                        .rank = found->rank,
                                        .channel = found->channel,
                                        .name = found->name});
        if (log && !found->is_lost) {
            use_file(reader, log, found);
        } else if (log && (is_gone(found->launcher) || !reader->is_following)) {
            /* A launcher that still runs may be about to create the file. */
            strlist_add(arena, &lost_ranks, arena_printf(arena, "%d", found->rank));
            strlist_add(arena, &lost_generations, arena_printf(arena, "%d", found->generation));
        }
    }
    if (lost_ranks.count == 0)
        return;
    const char *generations = ranges_normalize(arena, strlist_join(arena, &lost_generations, ","));
    warn_once(reader,
              "logs of %s in generation%s %s have been removed or overwritten, or cannot be read",
              format_ranks(arena, &lost_ranks), strpbrk(generations, ",-") ? "s" : "", generations);
}

static int by_generation_and_rank(const void *left, const void *right)
{
    const struct worker_log *a = *(struct worker_log *const *)left;
    const struct worker_log *b = *(struct worker_log *const *)right;
    if (a->generation != b->generation)
        return COMPARE(a->generation, b->generation);
    if (a->rank != b->rank)
        return COMPARE(a->rank, b->rank);
    return a->channel != b->channel ? a->channel - b->channel
                                    : strcmp(a->source->name, b->source->name);
}

void log_reader_list_files(struct log_reader *reader)
{
    if (!refresh_offline_launchers(reader))
        return;
    struct arena arena = {0};
    struct recorded_logs recorded = recorded_logs_find(&arena, &reader->job->launchers);
    if (recorded.error)
        warn_once(reader, "some logs cannot be found: %s", recorded.error);
    add_recorded_logs(reader, &arena, &recorded);
    for (int i = 0; i < reader->job->launchers.count; i++) {
        const struct launcher *launcher = reader->job->launchers.items[i];
        struct log_source *source = get_source(reader, launcher->record->name);
        source->is_final |= !source->is_online && is_gone(launcher);
    }
    for (int i = 0; i < reader->open_count; i++)
        reader->open[i]->has_ended |= reader->open[i]->source->is_final;
    reader->next_file_listing = clock_now() + FILE_LISTING_INTERVAL;
    arena_free(&arena);
}

bool log_reader_update(struct log_reader *reader, struct error *error)
{
    int count_before = reader->count;
    for (int i = 0; i < reader->source_count; i++)
        reader->sources[i]->is_online = false;
    bool ok = reader->job->is_running ? list_through_launchers(reader, error) : true;
    log_reader_list_files(reader);
    if (reader->count > count_before)
        qsort((void *)reader->open, (size_t)reader->open_count, sizeof(struct worker_log *),
              by_generation_and_rank);
    return ok || !reader->job->is_running;
}

/* ---- Reading ---- */

static bool is_read_by_launcher(const struct worker_log *log)
{
    return log->source->is_online && log->id >= 0;
}

bool worker_log_is_reachable(const struct worker_log *log)
{
    return is_read_by_launcher(log) || log->range.path || log->source->is_final;
}

void log_batch_init(struct log_batch *batch, const struct log_reader *reader)
{
    *batch = (struct log_batch){0};
    batch->slices =
        arena_alloc(&batch->arena, (size_t)smaller(reader->open_count, MAX_BATCH_SLICES),
                    sizeof *batch->slices);
    for (int i = 0; i < reader->source_count; i++) {
        reader->sources[i]->batch_bytes = 0;
        reader->sources[i]->batch_reads = 0;
    }
}

int64_t log_batch_room(const struct log_batch *batch, const struct worker_log *log, int64_t wanted)
{
    if (batch->count == MAX_BATCH_SLICES || log->source->batch_reads == LOG_QUERY_MAX_READS)
        return 0;
    return smaller(wanted, smaller(LOG_QUERY_MAX_BYTES - log->source->batch_bytes,
                                   MAX_BATCH_BYTES - batch->bytes));
}

void log_batch_add(struct log_batch *batch, struct worker_log *log, int64_t offset, int64_t length)
{
    batch->slices[batch->count++] =
        (struct log_slice){.log = log, .offset = offset, .length = length};
    batch->bytes += length;
    log->source->batch_bytes += length;
    log->source->batch_reads++;
}

static void read_from_file(struct arena *arena, struct log_slice *slice)
{
    const struct log_range *range = &slice->log->range;
    slice->bytes = arena_alloc(arena, (size_t)slice->length, 1);
    if (range->path) {
        slice->length =
            (int64_t)log_range_read(range, &slice->offset, slice->bytes, (size_t)slice->length);
    } else {
        slice->offset = range->size;
        slice->length = 0;
    }
}

/* Data that would not get the reader any further counts as no response. */
static void decode_slice(struct arena *arena, struct log_slice *slice, const json_t *data)
{
    json_int_t offset = json_integer_value(json_array_get(data, 1));
    const json_t *text = json_array_get(data, 2);
    if (!json_is_string(text) || offset < slice->offset || offset > MAX_OFFSET)
        return;
    unsigned char *bytes = arena_alloc(arena, (size_t)slice->length, 1);
    size_t length;
    if (sodium_base642bin(bytes, (size_t)slice->length, json_string_value(text),
                          json_string_length(text), NULL, &length, NULL,
                          sodium_base64_VARIANT_ORIGINAL) != 0)
        return;
    if (length == 0 && offset == slice->offset)
        return;
    slice->offset = offset;
    slice->length = (int64_t)length;
    slice->bytes = (char *)bytes;
}

/* A launcher's data is in the order of the requests, but may leave some out. */
static void decode_response(struct log_batch *batch, const json_t *response)
{
    const json_t *items = json_object_get(response, "data");
    const char *launcher = json_get_text(response, "name");
    size_t next = 0;
    for (int i = 0; i < batch->count && next < json_array_size(items); i++) {
        struct log_slice *slice = &batch->slices[i];
        const json_t *data = json_array_get(items, next);
        if (slice->bytes || slice->log->id != json_integer_value(json_array_get(data, 0)) ||
            !text_equal(slice->log->source->name, launcher))
            continue;
        decode_slice(&batch->arena, slice, data);
        next++;
    }
}

static void add_read_request(json_t *reads, const struct log_slice *slice)
{
    const char *launcher = slice->log->source->name;
    if (!json_object_get(reads, launcher))
        json_object_set_new(reads, launcher, json_array());
    json_array_append_new(json_object_get(reads, launcher),
                          json_pack("[III]", (json_int_t)slice->log->id, (json_int_t)slice->offset,
                                    (json_int_t)slice->length));
}

void log_batch_read(struct log_batch *batch, struct log_reader *reader)
{
    json_t *reads = json_object();
    for (int i = 0; i < batch->count; i++) {
        if (is_read_by_launcher(batch->slices[i].log))
            add_read_request(reads, &batch->slices[i]);
        else
            read_from_file(&batch->arena, &batch->slices[i]);
    }
    struct error error;
    json_t *request = json_pack("{so}", "read", reads);
    json_t *reply =
        json_object_size(reads) > 0 ? job_query(reader->job, QUERY_LOGS, request, &error) : NULL;
    const json_t *responses = json_object_get(reply, "answers");
    for (size_t i = 0; i < json_array_size(responses); i++)
        decode_response(batch, json_array_get(responses, i));
    for (int i = 0; i < batch->count; i++)
        if (!batch->slices[i].bytes)
            batch->slices[i].log->source->is_online = false;
    json_decref(request);
    json_decref(reply);
}

/* ---- Finding the last lines ---- */

/* Walks back through one stream of one rank, from its latest generation. */
struct line_seeker {
    struct worker_log **log, **end;
    int lines;      /* that are still to be passed */
    int64_t stride; /* the length of the next read */
    int64_t offset; /* at which the current read was requested */
};

static int by_stream_latest_first(const void *left, const void *right)
{
    const struct worker_log *a = *(struct worker_log *const *)left;
    const struct worker_log *b = *(struct worker_log *const *)right;
    if (a->rank != b->rank)
        return COMPARE(a->rank, b->rank);
    if (a->channel != b->channel)
        return a->channel - b->channel;
    return COMPARE(b->generation, a->generation);
}

/* Adds the seeker's next read to the batch. False if it is done, or there is no room. */
static bool request_step(struct line_seeker *seeker, struct log_batch *batch)
{
    while (seeker->log < seeker->end &&
           ((*seeker->log)->position == 0 || !worker_log_is_reachable(*seeker->log)))
        seeker->log++;
    if (seeker->lines == 0 || seeker->log == seeker->end)
        return false;
    struct worker_log *log = *seeker->log;
    int64_t length = log_batch_room(batch, log, smaller(log->position, seeker->stride));
    if (length == 0)
        return false;
    seeker->offset = log->position - length;
    log_batch_add(batch, log, seeker->offset, length);
    return true;
}

/* A newline at the very end of a log starts no line, and counts only with `counts_last_newline`. */
static void step_back(struct line_seeker *seeker, const struct log_slice *slice,
                      bool counts_last_newline)
{
    struct worker_log *log = slice->log;
    int64_t end = log->position - (log->position >= log->range.size && !counts_last_newline);
    int64_t length = smaller(end - slice->offset, slice->length);
    for (const char *newline;
         length > 0 && (newline = memrchr(slice->bytes, '\n', (size_t)length));) {
        length = newline - slice->bytes;
        if (--seeker->lines == 0) {
            log->position = slice->offset + length + 1;
            return;
        }
    }
    log->position = seeker->offset;
    seeker->lines -= log->position == 0;
    if (slice->offset > seeker->offset) { /* the rest is gone, which the printer will report */
        log->position = 0;
        seeker->lines = 0;
    }
    seeker->stride = smaller(seeker->stride * 2, MAX_SEEK_BYTES);
}

/* False once all are done. */
static bool step_all_back(struct log_reader *reader, struct line_seeker *seekers, int count,
                          bool counts_last_newline)
{
    struct log_batch batch;
    log_batch_init(&batch, reader);
    int *seeker_of_slice = arena_alloc(&batch.arena, (size_t)count, sizeof *seeker_of_slice);
    for (int i = 0; i < count; i++)
        if (request_step(&seekers[i], &batch))
            seeker_of_slice[batch.count - 1] = i;
    log_batch_read(&batch, reader);
    for (int i = 0; i < batch.count; i++)
        if (batch.slices[i].bytes)
            step_back(&seekers[seeker_of_slice[i]], &batch.slices[i], counts_last_newline);
    arena_free(&batch.arena);
    return batch.count > 0;
}

void log_reader_seek_last_lines(struct log_reader *reader, int lines)
{
    struct arena arena = {0};
    size_t log_count = (size_t)reader->open_count;
    struct worker_log **logs =
        (struct worker_log **)arena_alloc(&arena, log_count, sizeof(struct worker_log *));
    struct line_seeker *seekers = arena_alloc(&arena, log_count, sizeof *seekers);
    for (size_t i = 0; i < log_count; i++) {
        logs[i] = reader->open[i];
        logs[i]->position = logs[i]->range.size;
    }
    qsort((void *)logs, log_count, sizeof(struct worker_log *), by_stream_latest_first);
    int count = 0;
    for (size_t i = 0; i < log_count; i++) {
        if (i > 0 && logs[i]->rank == logs[i - 1]->rank &&
            logs[i]->channel == logs[i - 1]->channel) {
            seekers[count - 1].end += lines > 0;
            continue;
        }
        /* Even with no lines wanted, one that is being written is printed from its start. */
        bool is_mid_line = reader->is_following && !logs[i]->has_ended;
        seekers[count++] = (struct line_seeker){.log = &logs[i],
                                                .end = &logs[i + 1],
                                                .lines = lines ? lines : is_mid_line,
                                                .stride = FIRST_SEEK_BYTES};
    }
    while (step_all_back(reader, seekers, count, lines == 0))
        continue;
    arena_free(&arena);
}
