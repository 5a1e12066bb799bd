#include "supervise/output/log_index.h"

#include "base/json.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* Twice what the largest attempt has, so that no piece is forgotten while it is written. */
    MAX_PIECES = 4 * BITSET_SIZE,
    MAX_TAIL_BYTES = 8 * 1024 * 1024,
    FOLLOWER_PATIENCE = 10 * 1000,
};

struct piece {
    int attempt;
    int rank;
    enum channel channel;
    char name[24];
    struct stream *stream; /* until it is retired */
    int64_t size;          /* of all that had been relayed when it was last retired */

    /* NULL if it has only a tail. They differ once a server has started again alone. */
    struct logfile *first_log, *last_log;
    bool is_pruned;

    char *tail; /* of a retired one */
    size_t tail_length;
};

struct log_index {
    char *launcher;
    struct file_queue *writes, *reads;
    struct piece *pieces; /* a ring, once it has grown to MAX_PIECES */
    int64_t capacity;
    int64_t oldest, next;
    int64_t last_retired; /* or -1 */
    int64_t oldest_tail;
    size_t tail_bytes;
    millis followed_until;
};

static struct piece *piece_at(const struct log_index *archive, int64_t number)
{
    return &archive->pieces[number % MAX_PIECES];
}

static void drop_tail(struct log_index *archive, struct piece *piece)
{
    archive->tail_bytes -= piece->tail_length;
    free(piece->tail);
    piece->tail = NULL;
    piece->tail_length = 0;
}

static void empty_piece(struct log_index *archive, struct piece *piece)
{
    drop_tail(archive, piece);
    logfile_release(piece->first_log);
    logfile_release(piece->last_log);
    piece->first_log = piece->last_log = NULL;
    piece->size = 0;
}

static void forget_oldest(struct log_index *archive)
{
    empty_piece(archive, piece_at(archive, archive->oldest++));
}

struct log_index *log_index_new(const char *launcher, struct file_queue *writes,
                                struct file_queue *reads)
{
    struct log_index *archive = xcalloc(1, sizeof *archive);
    *archive = (struct log_index){
        .launcher = xstrdup(launcher), .writes = writes, .reads = reads, .last_retired = -1};
    return archive;
}

void log_index_free(struct log_index *archive)
{
    while (archive && archive->oldest < archive->next)
        forget_oldest(archive);
    if (archive) {
        free(archive->pieces);
        free(archive->launcher);
    }
    free(archive);
}

/* A server that starts again alone carries on its piece, as it does its log. */
static struct piece *find_interrupted(struct log_index *archive,
                                      const struct log_index_label *label)
{
    if (archive->last_retired < archive->oldest ||
        piece_at(archive, archive->last_retired)->attempt != label->attempt)
        return NULL;
    for (int64_t number = archive->next - 1; number >= archive->oldest; number--) {
        struct piece *piece = piece_at(archive, number);
        if (piece->attempt != label->attempt)
            break;
        if (piece->rank == label->rank && piece->channel == label->channel && !piece->stream)
            return piece;
    }
    return NULL;
}

static struct piece *begin_piece(struct log_index *archive, struct logfile *log)
{
    if (archive->next - archive->oldest == MAX_PIECES)
        forget_oldest(archive);
    if (archive->next == archive->capacity && archive->capacity < MAX_PIECES) {
        archive->capacity = archive->capacity ? archive->capacity * 2 : 16;
        archive->pieces =
            xrealloc(archive->pieces, (size_t)archive->capacity * sizeof(struct piece));
    }
    struct piece *piece = piece_at(archive, archive->next++);
    *piece = (struct piece){.first_log = logfile_retain(log)};
    return piece;
}

void log_index_add(struct log_index *archive, struct stream *stream, struct log_index_label label)
{
    struct piece *piece = find_interrupted(archive, &label);
    if (!piece)
        piece = begin_piece(archive, stream->log);
    logfile_release(piece->last_log);
    piece->last_log = logfile_retain(stream->log);
    drop_tail(archive, piece);
    piece->attempt = label.attempt;
    piece->rank = label.rank;
    piece->channel = label.channel;
    piece->stream = stream;
    snprintf(piece->name, sizeof piece->name, "%s", label.name);
}

/* Not until its log has been opened. The tail serves meanwhile. */
static bool has_file(const struct piece *piece)
{
    return logfile_state(piece->first_log).is_regular;
}

static int64_t size_relayed(const struct piece *piece)
{
    return piece->size + (piece->stream ? (int64_t)piece->stream->tail.total : 0);
}

static int64_t size_in_file(const struct piece *piece)
{
    struct log_state first = logfile_state(piece->first_log), last = logfile_state(piece->last_log);
    int64_t end = last.is_regular ? last.end : first.end;
    return end > first.start ? end - first.start : 0;
}

static int64_t size_of(const struct piece *piece)
{
    return has_file(piece) ? size_in_file(piece) : size_relayed(piece);
}

static bool has_ended(const struct piece *piece)
{
    return !piece->stream && (!piece->last_log || logfile_state(piece->last_log).is_closed);
}

static size_t tail_length_of(const struct piece *piece)
{
    if (!piece->stream)
        return piece->tail_length;
    return piece->stream->tail.total < TAIL_SIZE ? piece->stream->tail.total : TAIL_SIZE;
}

/* `back` is how far before the end of the piece to begin. */
static void copy_from_tail(const struct piece *piece, size_t back, char *out, size_t length)
{
    if (length == 0)
        return;
    if (!piece->stream) {
        memcpy(out, piece->tail + piece->tail_length - back, length);
        return;
    }
    const struct tail *tail = &piece->stream->tail;
    size_t at = (tail->total - back) % TAIL_SIZE;
    size_t before_wrap = length < TAIL_SIZE - at ? length : TAIL_SIZE - at;
    memcpy(out, tail->ring + at, before_wrap);
    memcpy(out + before_wrap, tail->ring, length - before_wrap);
}

static void keep_tail(struct log_index *archive, struct piece *piece)
{
    size_t length = tail_length_of(piece);
    if (length == 0)
        return;
    piece->tail = xrealloc(NULL, length);
    copy_from_tail(piece, length, piece->tail, length);
    piece->tail_length = length;
    archive->tail_bytes += length;
    if (archive->oldest_tail < archive->oldest)
        archive->oldest_tail = archive->oldest;
    for (int64_t number = archive->oldest_tail;
         number < archive->next && archive->tail_bytes > MAX_TAIL_BYTES; number++) {
        struct piece *old = piece_at(archive, number);
        drop_tail(archive, old);
        archive->oldest_tail += number == archive->oldest_tail && !old->stream;
    }
}

void log_index_retire(struct log_index *archive, struct stream *stream)
{
    int64_t count = archive->next - archive->oldest;
    /* Streams are mostly retired in the order in which they came. */
    int64_t skip =
        archive->last_retired < archive->oldest ? 0 : archive->last_retired - archive->oldest;
    for (int64_t i = 0; i < count; i++) {
        int64_t number = archive->oldest + (skip + i) % count;
        struct piece *piece = piece_at(archive, number);
        if (piece->stream != stream)
            continue;
        piece->size += (int64_t)stream->tail.total;
        if (!has_file(piece))
            keep_tail(archive, piece);
        piece->stream = NULL;
        archive->last_retired = number;
        return;
    }
}

void log_index_forget_logs(struct log_index *archive, int attempt)
{
    for (int64_t number = archive->oldest; number < archive->next; number++) {
        struct piece *piece = piece_at(archive, number);
        if (piece->attempt != attempt || !piece->first_log)
            continue;
        empty_piece(archive, piece);
        piece->is_pruned = true;
    }
}

void log_index_flush_tails(const struct log_index *archive, const char *dir)
{
    if (clock_now() >= archive->followed_until)
        return;
    struct arena arena = {0};
    /* The follower has had the time to fetch earlier ones, unless attempts are very short. */
    int since = archive->next > 0 ? piece_at(archive, archive->next - 1)->attempt - 2 : 0;
    for (int64_t number = archive->oldest; number < archive->next; number++) {
        const struct piece *piece = piece_at(archive, number);
        if (!piece->tail || has_file(piece) || piece->attempt < since)
            continue;
        const char *path = arena_printf(&arena, "%s/tail.%d.%d.%d.%lld.log", dir, piece->attempt,
                                        piece->rank, (int)piece->channel,
                                        (long long)piece->size - (long long)piece->tail_length);
        struct logfile *log = logfile_open(archive->writes, path, false, 0600);
        logfile_write(log, piece->tail, piece->tail_length);
        logfile_close(log);
    }
    arena_free(&arena);
}

static json_t *list(const struct log_index *archive, int64_t from)
{
    json_t *pieces = json_array();
    bool has_logs = false, has_pruned = false;
    int64_t number = from > archive->oldest ? from : archive->oldest;
    for (; number < archive->next && json_array_size(pieces) < ARCHIVE_MOST_LISTED; number++) {
        const struct piece *piece = piece_at(archive, number);
        bool is_whole = has_ended(piece); /* before its size, which is then final */
        has_pruned |= piece->is_pruned;
        has_logs |= piece->last_log != NULL;
        json_array_append_new(pieces,
                              json_pack("[I i i o i I b]", (json_int_t)number, piece->attempt,
                                        piece->rank, json_text(piece->name), (int)piece->channel,
                                        (json_int_t)size_of(piece), is_whole));
    }
    bool is_stalled =
        has_logs && (file_queue_is_late(archive->writes) || file_queue_is_late(archive->reads));
    return json_pack("{ss sI sb sb sb so}", "name", archive->launcher, "oldest",
                     (json_int_t)archive->oldest, "more", number < archive->next, "stalled",
                     is_stalled, "pruned", has_pruned, "pieces", pieces);
}

/* The bytes of a piece that are wanted, and then those that were found. */
struct span {
    int64_t from, to;
};

struct part_read {
    int64_t number;
    struct span span;
    char *bytes;
    struct logfile *log; /* if they are yet to be read from that */
};

struct query {
    struct file_waiter waiter;
    struct log_index *archive;
    void (*reply)(void *context, json_t *answer);
    void *context;
    int64_t list_from;

    struct arena arena;
    struct part_read *parts;
    int count;
    bool needs_files;
};

static void read_file(struct part_read *part)
{
    struct log_state log = logfile_state(part->log);
    struct span *span = &part->span;
    struct stat status;
    int fd = open(logfile_path(part->log), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    bool same = fd >= 0 && fstat(fd, &status) == 0 && status.st_ino == log.inode;
    ssize_t length =
        same ? pread(fd, part->bytes, (size_t)(span->to - span->from), log.start + span->from) : 0;
    if (length > 0)
        span->to = span->from + length;
    else
        span->from = span->to;
    if (fd >= 0)
        close(fd);
}

static void read_files_task(void *context, const void *data, size_t length)
{
    (void)data, (void)length;
    struct query *query = context;
    for (int i = 0; i < query->count; i++)
        if (query->parts[i].log)
            read_file(&query->parts[i]);
}

static void free_query(void *context, const void *data, size_t length)
{
    (void)data, (void)length;
    struct query *query = context;
    for (int i = 0; i < query->count; i++)
        logfile_release(query->parts[i].log);
    arena_free(&query->arena);
    free(query);
}

static void read_tail(const struct piece *piece, int64_t size, struct span *span, char *out)
{
    int64_t length = span->to - span->from;
    int64_t first = size - (int64_t)tail_length_of(piece);
    span->from = span->from > first ? span->from : first;
    span->to = span->from + length < size ? span->from + length : size;
    copy_from_tail(piece, (size_t)(size - span->from), out, (size_t)(span->to - span->from));
}

static json_t *encode(const char *bytes, size_t length)
{
    size_t size = sodium_base64_ENCODED_LEN(length, sodium_base64_VARIANT_ORIGINAL);
    char *text = xrealloc(NULL, size);
    json_t *string = json_string_nocheck(sodium_bin2base64(text, size, (const unsigned char *)bytes,
                                                           length, sodium_base64_VARIANT_ORIGINAL));
    free(text);
    return string;
}

/* Passes over a request that makes no sense. */
static void add_part(struct query *query, const json_t *request, int64_t *room)
{
    const struct log_index *archive = query->archive;
    json_int_t number = json_integer_value(json_array_get(request, 0));
    json_int_t offset = json_integer_value(json_array_get(request, 1));
    json_int_t length = json_integer_value(json_array_get(request, 2));
    if (number < 0 || number >= archive->next || offset < 0 || offset > INT64_MAX / 2 ||
        length <= 0 || length > *room)
        return;
    *room -= length;
    const struct piece *piece = number >= archive->oldest ? piece_at(archive, number) : NULL;
    struct part_read *part = &query->parts[query->count++];
    *part = (struct part_read){.number = number,
                               .span = {offset, offset + length},
                               .bytes = arena_alloc(&query->arena, (size_t)length, 1)};
    bool is_in_file = piece && has_file(piece);
    int64_t size = !piece ? 0 : is_in_file ? size_in_file(piece) : size_relayed(piece);
    if (piece && offset >= size && !has_ended(piece) && is_in_file) {
        query->count--; /* it was listed by its tail, and the file has yet to catch up */
    } else if (offset >= size) {
        part->span.from = part->span.to;
    } else if (is_in_file) {
        part->span.to = part->span.to < size ? part->span.to : size;
        part->log = logfile_retain(piece->first_log);
        query->needs_files = true;
    } else {
        read_tail(piece, size, &part->span, part->bytes);
    }
}

static void reply_with_parts(const struct query *query, int count)
{
    json_t *parts = json_array();
    for (const struct part_read *part = query->parts; part < query->parts + count; part++)
        json_array_append_new(
            parts, json_pack("[I I o]", (json_int_t)part->number, (json_int_t)part->span.from,
                             encode(part->bytes, (size_t)(part->span.to - part->span.from))));
    query->reply(query->context,
                 json_pack("{ss so}", "name", query->archive->launcher, "parts", parts));
}

/* The queue frees the query, since reads that were given up on may still return. */
static void on_read(void *context, bool is_done)
{
    struct query *query = context;
    reply_with_parts(query, is_done ? query->count : 0);
    file_queue_add(query->archive->reads, free_query, query, NULL, 0);
}

static void answer_reads(struct query *query, const json_t *requests)
{
    struct file_queue *queue = query->archive->reads;
    size_t count = json_array_size(requests);
    count = count < LOG_INDEX_MAX_READS ? count : LOG_INDEX_MAX_READS;
    query->parts = arena_alloc(&query->arena, count, sizeof *query->parts);
    int64_t room = LOG_INDEX_MAX_BYTES;
    for (size_t i = 0; i < count; i++)
        add_part(query, json_array_get(requests, i), &room);
    if (!query->needs_files || file_queue_is_late(queue)) {
        reply_with_parts(query, query->needs_files ? 0 : query->count);
        free_query(query, NULL, 0);
        return;
    }
    query->waiter = (struct file_waiter){.callback = on_read, .context = query};
    file_queue_add(queue, read_files_task, query, NULL, 0);
    file_queue_flush(queue, &query->waiter);
}

static void on_written(void *context, bool is_done)
{
    (void)is_done;
    struct query *query = context;
    query->reply(query->context, list(query->archive, query->list_from));
    free(query);
}

void log_index_query(struct log_index *archive, const json_t *question,
                     void (*reply)(void *context, json_t *answer), void *context)
{
    if (json_is_true(json_object_get(question, "following")))
        archive->followed_until = clock_now() + FOLLOWER_PATIENCE;
    struct query *query = xcalloc(1, sizeof *query);
    *query = (struct query){.archive = archive, .reply = reply, .context = context};
    const json_t *reads = json_object_get(question, "read");
    if (reads) {
        answer_reads(query, json_object_get(reads, archive->launcher));
        return;
    }
    query->list_from =
        json_integer_value(json_object_get(json_object_get(question, "list"), archive->launcher));
    query->waiter = (struct file_waiter){.callback = on_written, .context = query};
    file_queue_flush(archive->writes, &query->waiter);
}
