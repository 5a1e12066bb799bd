#include "supervise/output/log_index.h"

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "observe/log_segments.h"

#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* More than the largest attempt has, so that no entry is forgotten while it is written. */
    MAX_ENTRIES = 4 * MAX_WORKERS,
    /* Old jobs are measured file by file, which a job shorter than this should not wait for. */
    TRIM_STATE_DIR_AFTER = 1000,
};

struct log_entry {
    int attempt;
    int rank;
    enum channel channel;
    char name[24];
    bool is_rotating;
    /* They differ once a server has started again alone. Both are NULL once it is removed. */
    struct logfile *first, *last;
};

struct log_index {
    const struct job_spec *spec;
    const struct job_dirs *dirs;
    struct file_queue *writes, *rotating_writes, *reads;
    struct timer *trim_timer;
    struct thread trim_thread;

    struct log_entry *entries; /* by id; a ring, once it has grown to MAX_ENTRIES */
    int64_t capacity;
    int64_t oldest_id, next_id;
    json_t *ids_by_path; /* of the latest entry that has each */
};

static struct log_entry *entry_at(const struct log_index *index, int64_t id)
{
    return &index->entries[id % MAX_ENTRIES];
}

static struct log_entry *latest_entry_with(const struct log_index *index, const char *path)
{
    const json_t *id = json_object_get(index->ids_by_path, path);
    return id ? entry_at(index, json_integer_value(id)) : NULL;
}

static void release_logs(struct log_entry *entry)
{
    logfile_release(entry->first);
    logfile_release(entry->last);
    entry->first = entry->last = NULL;
}

/* The files stay if a later entry continues them. */
static void remove_entry(struct log_index *index, struct log_entry *entry)
{
    const char *path = logfile_path(entry->last);
    if (path && latest_entry_with(index, path) == entry) {
        json_object_del(index->ids_by_path, path);
        if (entry->is_rotating)
            logfile_remove(entry->last);
    }
    release_logs(entry);
}

static struct log_entry *add_entry(struct log_index *index, const char *path)
{
    if (index->next_id - index->oldest_id == MAX_ENTRIES)
        remove_entry(index, entry_at(index, index->oldest_id++));
    if (index->next_id == index->capacity && index->capacity < MAX_ENTRIES) {
        index->capacity = index->capacity ? index->capacity * 2 : 16;
        index->entries = xrealloc(index->entries, (size_t)index->capacity * sizeof *index->entries);
    }
    json_object_set_new_nocheck(index->ids_by_path, path, json_integer(index->next_id));
    return entry_at(index, index->next_id++);
}

/* It can take seconds on NFS, so it has a thread of its own, which no log waits for. */
static void *trim_state_dir(void *state_dir)
{
    thread_take_own_descriptors(NULL, 0);
    dirs_trim_output(state_dir, STATE_DIR_MAX_OUTPUT_BYTES);
    return NULL;
}

static void on_trim_timer(void *context)
{
    struct log_index *index = context;
    if (index->dirs->state && text_starts(index->dirs->own, index->dirs->state))
        thread_start(&index->trim_thread, trim_state_dir, (void *)index->dirs->state);
}

struct log_index *log_index_new(uv_loop_t *loop, const struct job_spec *spec,
                                const struct job_dirs *dirs, struct file_queue *writes,
                                struct file_queue *reads)
{
    struct file_queue_options rotating = {.limits = file_queue_defaults, .reports_to = writes};
    struct log_index *index = xcalloc(1, sizeof *index);
    *index = (struct log_index){.spec = spec,
                                .dirs = dirs,
                                .writes = writes,
                                .rotating_writes = file_queue_open(loop, rotating),
                                .reads = reads,
                                .trim_timer = timer_new(loop, on_trim_timer, index),
                                .ids_by_path = json_object()};
    timer_set(index->trim_timer, clock_now() + TRIM_STATE_DIR_AFTER);
    return index;
}

void log_index_wait(struct log_index *index)
{
    file_queue_wait(index->rotating_writes, file_queue_defaults.late_after);
}

static void create_file_task(void *context, const void *path, size_t length)
{
    (void)context, (void)length;
    int fd = file_open_log(path, false, 0666);
    if (fd >= 0)
        close(fd);
}

static void record_gaps(struct log_index *index)
{
    bool has_gaps = false;
    for (int64_t id = index->oldest_id; id < index->next_id; id++)
        has_gaps |= logfile_state(entry_at(index, id)->last).has_gaps;
    if (!has_gaps)
        return;
    const char *path = arena_printf(index->spec->arena, "%s/" OUTPUT_LOST_FILE, index->dirs->own);
    file_queue_add(index->writes, create_file_task, NULL, path, strlen(path));
}

bool log_index_close(struct log_index *index)
{
    timer_free(index->trim_timer);
    if (!file_queue_drain(index->rotating_writes))
        log_warning("the logs in %s may lack the last output, since its disk is slow or hangs",
                    index->dirs->own);
    record_gaps(index);
    bool is_closed = file_queue_close(index->rotating_writes);
    return thread_stop_within(&index->trim_thread, 0) && is_closed;
}

void log_index_free(struct log_index *index)
{
    for (int64_t id = index->oldest_id; id < index->next_id; id++)
        release_logs(entry_at(index, id));
    json_decref(index->ids_by_path);
    free(index->entries);
    free(index);
}

/* ---- Opening and removing logs ---- */

static struct logfile *open_rotating(struct log_index *index, const char *path,
                                     const struct logfile *previous)
{
    /* Each stream has two segments. */
    int64_t share = LOG_MAX_ATTEMPT_BYTES / (2 * CHANNEL_COUNT * index->spec->workers);
    return logfile_open_rotating(index->rotating_writes, path,
                                 share < LOG_MAX_SEGMENT_BYTES ? share : LOG_MAX_SEGMENT_BYTES,
                                 previous);
}

struct logfile *log_index_open(struct log_index *index, struct log_request request)
{
    const struct job_dirs *dirs = index->dirs;
    bool is_rotating = !request.path || !dirs->logs;
    if (is_rotating && !dirs->has_temp && text_equal(dirs->own, index->spec->temp_dir))
        return NULL;
    struct arena arena = {0};
    const char *path = request.path;
    if (!path)
        path = arena_printf(&arena, "%s/" OUTPUT_DIR_PREFIX "%d/rank%d%s.log", dirs->own,
                            request.attempt, request.rank,
                            request.channel == CHANNEL_STDERR ? ".stderr" : "");
    struct log_entry *entry = latest_entry_with(index, path);
    struct logfile *log = is_rotating ? open_rotating(index, path, entry ? entry->last : NULL)
                                      : logfile_open(index->writes, path, request.truncate, 0666);
    if (!entry || entry->attempt != request.attempt || entry->rank != request.rank) {
        entry = add_entry(index, path);
        *entry = (struct log_entry){.attempt = request.attempt,
                                    .rank = request.rank,
                                    .channel = request.channel,
                                    .is_rotating = is_rotating,
                                    .first = logfile_retain(log)};
        snprintf(entry->name, sizeof entry->name, "%s", request.name ? request.name : "");
    }
    logfile_release(entry->last);
    entry->last = logfile_retain(log);
    arena_free(&arena);
    return log;
}

void log_index_begin_attempt(struct log_index *index, int current)
{
    int64_t total = 0;
    for (int64_t id = index->next_id - 1; id >= index->oldest_id; id--) {
        struct log_entry *entry = entry_at(index, id);
        if (entry->is_rotating && entry->attempt == current)
            logfile_create(entry->last);
        if (!entry->is_rotating || entry->attempt == current)
            continue;
        total += logfile_kept_bytes(entry->last);
        if (total > LOG_MAX_ATTEMPT_BYTES)
            remove_entry(index, entry);
    }
}

void log_index_remove_attempt(struct log_index *index, int attempt, bool forget_plain)
{
    for (int64_t id = index->oldest_id; id < index->next_id; id++) {
        struct log_entry *entry = entry_at(index, id);
        if (entry->attempt == attempt && (entry->is_rotating || forget_plain))
            remove_entry(index, entry);
    }
}

/* ---- Queries ---- */

struct log_read {
    int64_t id;
    struct log_range range;
    int64_t offset; /* as requested, and then as found */
    size_t length;  /* likewise */
    char *bytes;
};

struct log_query {
    struct file_waiter waiter;
    struct log_index *index;
    void (*reply)(void *context, json_t *response);
    void *context;
    int64_t first_id; /* to list */

    struct arena arena;
    struct log_read *reads;
    int read_count;
};

/* As far as it is on disk. A truncation moves its start back, so that offsets keep growing. */
static struct log_range range_of(const struct log_entry *entry)
{
    struct log_state last = logfile_state(entry->last);
    struct log_state first = entry->first == entry->last ? last : logfile_state(entry->first);
    int64_t start =
        first.start - first.truncated - (entry->first == entry->last ? 0 : last.truncated);
    int64_t end = last.is_regular ? last.end : first.end;
    return (struct log_range){.path = logfile_path(entry->first),
                              .inode = first.inode,
                              .start = start,
                              .size = first.is_regular && end > start ? end - start : 0};
}

static json_t *list_logs(const struct log_index *index, int64_t first_id)
{
    json_t *logs = json_array();
    bool has_removed = false, has_failed = false;
    int64_t id = first_id > index->oldest_id ? first_id : index->oldest_id;
    for (; id < index->next_id && json_array_size(logs) < LOG_QUERY_MAX_LISTED; id++) {
        const struct log_entry *entry = entry_at(index, id);
        /* Before its size, which is final once it is closed. */
        struct log_state state = logfile_state(entry->last);
        has_removed |= !entry->last;
        has_failed |= state.has_gaps;
        struct log_range range = range_of(entry);
        json_array_append_new(logs,
                              json_pack("[I i i o i I b b I]", (json_int_t)id, entry->attempt,
                                        entry->rank, json_text(entry->name), (int)entry->channel,
                                        (json_int_t)range.size, !entry->last || state.is_closed,
                                        entry->is_rotating, (json_int_t)range.start));
    }
    bool is_stalled = file_queue_is_late(index->writes) || file_queue_is_late(index->reads) ||
                      file_queue_is_late(index->rotating_writes);
    return json_pack("{ss so so sI sb sb sb sb so}", "name", index->spec->name, "host",
                     json_text(index->spec->host), "dir", json_text(index->dirs->own), "oldest",
                     (json_int_t)index->oldest_id, "more", id < index->next_id, "stalled",
                     is_stalled, "removed", has_removed, "failed", has_failed, "logs", logs);
}

static void on_all_written(void *context, bool is_done)
{
    (void)is_done;
    struct log_query *query = context;
    query->reply(query->context, list_logs(query->index, query->first_id));
    free(query);
}

static void on_rotating_written(void *context, bool is_done)
{
    (void)is_done;
    struct log_query *query = context;
    query->waiter.callback = on_all_written;
    file_queue_flush(query->index->writes, &query->waiter);
}

/* Waits for the queues, so that the list covers all that has been relayed. */
static void handle_list(struct log_query *query, const json_t *first_id)
{
    query->first_id = json_integer_value(first_id);
    query->waiter = (struct file_waiter){.callback = on_rotating_written, .context = query};
    file_queue_flush(query->index->rotating_writes, &query->waiter);
}

static void read_task(void *context, const void *data, size_t length)
{
    (void)data, (void)length;
    struct log_query *query = context;
    for (struct log_read *read = query->reads; read < query->reads + query->read_count; read++) {
        if (read->offset >= read->range.size) /* the log has been removed since it was listed */
            read->offset += (int64_t)read->length;
        read->length = log_range_read(&read->range, &read->offset, read->bytes, read->length);
    }
}

static void free_query_task(void *context, const void *data, size_t length)
{
    (void)data, (void)length;
    struct log_query *query = context;
    arena_free(&query->arena);
    free(query);
}

/* Ignores a request that is malformed or too large. */
static void add_read(struct log_query *query, const json_t *request, int64_t *room)
{
    const struct log_index *index = query->index;
    json_int_t id = json_integer_value(json_array_get(request, 0));
    json_int_t offset = json_integer_value(json_array_get(request, 1));
    json_int_t length = json_integer_value(json_array_get(request, 2));
    if (id < 0 || id >= index->next_id || offset < 0 || offset > INT64_MAX / 2 || length <= 0 ||
        length > *room)
        return;
    *room -= length;
    struct log_read *read = &query->reads[query->read_count++];
    *read = (struct log_read){.id = id,
                              .offset = offset,
                              .length = (size_t)length,
                              .bytes = arena_alloc(&query->arena, (size_t)length, 1)};
    if (id >= index->oldest_id)
        read->range = range_of(entry_at(index, id));
    if (read->range.path)
        read->range.path = arena_strdup(&query->arena, read->range.path);
}

static json_t *to_base64(const char *bytes, size_t length)
{
    size_t size = sodium_base64_ENCODED_LEN(length, sodium_base64_VARIANT_ORIGINAL);
    char *text = xrealloc(NULL, size);
    json_t *string = json_string_nocheck(sodium_bin2base64(text, size, (const unsigned char *)bytes,
                                                           length, sodium_base64_VARIANT_ORIGINAL));
    free(text);
    return string;
}

static void reply_with_data(const struct log_query *query, int count)
{
    json_t *data = json_array();
    for (const struct log_read *read = query->reads; read < query->reads + count; read++)
        json_array_append_new(data,
                              json_pack("[I I o]", (json_int_t)read->id, (json_int_t)read->offset,
                                        to_base64(read->bytes, read->length)));
    query->reply(query->context,
                 json_pack("{ss so}", "name", query->index->spec->name, "data", data));
}

/* The queue frees the query, since a read that has timed out may still return. */
static void on_read(void *context, bool is_done)
{
    struct log_query *query = context;
    reply_with_data(query, is_done ? query->read_count : 0);
    file_queue_add(query->index->reads, free_query_task, query, NULL, 0);
}

static void handle_read(struct log_query *query, const json_t *requests)
{
    struct file_queue *queue = query->index->reads;
    size_t count = json_array_size(requests);
    count = count < LOG_QUERY_MAX_READS ? count : LOG_QUERY_MAX_READS;
    query->reads = arena_alloc(&query->arena, count, sizeof *query->reads);
    int64_t room = LOG_QUERY_MAX_BYTES;
    for (size_t i = 0; i < count; i++)
        add_read(query, json_array_get(requests, i), &room);
    if (query->read_count == 0 || file_queue_is_late(queue)) {
        reply_with_data(query, 0);
        free_query_task(query, NULL, 0);
        return;
    }
    query->waiter = (struct file_waiter){.callback = on_read, .context = query};
    file_queue_add(queue, read_task, query, NULL, 0);
    file_queue_flush(queue, &query->waiter);
}

void log_index_query(struct log_index *index, const json_t *request,
                     void (*reply)(void *context, json_t *response), void *context)
{
    struct log_query *query = xcalloc(1, sizeof *query);
    *query = (struct log_query){.index = index, .reply = reply, .context = context};
    const char *name = index->spec->name;
    const json_t *reads = json_object_get(request, "read");
    if (reads)
        handle_read(query, json_object_get(reads, name));
    else
        handle_list(query, json_object_get(json_object_get(request, "list"), name));
}
