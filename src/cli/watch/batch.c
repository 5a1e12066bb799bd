/* Reading from many pieces at once, with one question for all nodes. */
#include "cli/watch/log_reader.h"

#include "base/text.h"
#include "supervise/output/log_index.h"

#include <fcntl.h>
#include <sodium.h>
#include <unistd.h>

enum {
    MAX_READINGS = 8192,
    /* Of all nodes together, whose answers pass through the coordinator. */
    MAX_BYTES = 2 * 1024 * 1024,
};

static bool is_asked_for(const struct piece *piece)
{
    return piece->source->is_heard && piece->number >= 0;
}

bool piece_is_at_hand(const struct piece *piece)
{
    return is_asked_for(piece) || piece->path || piece->source->is_settled;
}

void batch_begin(struct batch *batch, const struct pieces *pieces)
{
    *batch = (struct batch){.room = MAX_BYTES};
    size_t most = pieces->count < MAX_READINGS ? (size_t)pieces->count : MAX_READINGS;
    batch->readings = arena_alloc(&batch->arena, most, sizeof *batch->readings);
    for (int i = 0; i < pieces->source_count; i++) {
        pieces->sources[i]->room = LOG_INDEX_MAX_BYTES;
        pieces->sources[i]->reads = 0;
    }
}

int64_t batch_add(struct batch *batch, struct piece *piece, int64_t offset, int64_t length)
{
    struct source *source = piece->source;
    length = length < source->room ? length : source->room;
    length = length < batch->room ? length : batch->room;
    if (length <= 0 || batch->count == MAX_READINGS || source->reads == LOG_INDEX_MAX_READS)
        return 0;
    batch->readings[batch->count++] = (struct reading){piece, offset, length, NULL};
    batch->room -= length;
    source->room -= length;
    source->reads++;
    return length;
}

static void read_file(struct arena *arena, struct reading *reading)
{
    const struct piece *piece = reading->piece;
    int64_t from = reading->offset > piece->first ? reading->offset : piece->first;
    int64_t wanted = reading->length < piece->size - from ? reading->length : piece->size - from;
    int fd = piece->path && wanted > 0
                 ? open(piece->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)
                 : -1;
    reading->bytes = arena_alloc(arena, (size_t)reading->length, 1);
    ssize_t length =
        fd < 0 ? 0 : pread(fd, reading->bytes, (size_t)wanted, piece->start + from - piece->first);
    reading->offset = length > 0 ? from : piece->size;
    reading->length = length > 0 ? length : 0;
    if (fd >= 0)
        close(fd);
}

/* A part that would not get the reader any further counts as no answer. */
static void take_part(struct arena *arena, struct reading *reading, const json_t *part)
{
    json_int_t offset = json_integer_value(json_array_get(part, 1));
    const json_t *text = json_array_get(part, 2);
    unsigned char *bytes = arena_alloc(arena, (size_t)reading->length, 1);
    size_t length;
    if (!json_is_string(text) || offset < reading->offset || offset > INT64_MAX / 8 ||
        sodium_base642bin(bytes, (size_t)reading->length, json_string_value(text),
                          json_string_length(text), NULL, &length, NULL,
                          sodium_base64_VARIANT_ORIGINAL) != 0 ||
        (length == 0 && offset == reading->offset))
        return;
    *reading = (struct reading){reading->piece, offset, (int64_t)length, (char *)bytes};
}

static void batch_take_answer(struct batch *batch, const json_t *answer)
{
    const json_t *parts = json_object_get(answer, "parts");
    size_t next = 0;
    for (int i = 0; i < batch->count && next < json_array_size(parts); i++) {
        const struct piece *piece = batch->readings[i].piece;
        const json_t *part = json_array_get(parts, next);
        if (batch->readings[i].bytes ||
            piece->number != json_integer_value(json_array_get(part, 0)) ||
            !text_equal(piece->source->name, json_get_text(answer, "name")))
            continue;
        take_part(&batch->arena, &batch->readings[i], part);
        next++;
    }
}

static void add_request(json_t *requests, const struct reading *reading)
{
    const char *name = reading->piece->source->name;
    if (!json_object_get(requests, name))
        json_object_set_new(requests, name, json_array());
    json_array_append_new(json_object_get(requests, name),
                          json_pack("[III]", (json_int_t)reading->piece->number,
                                    (json_int_t)reading->offset, (json_int_t)reading->length));
}

void batch_read(struct batch *batch, struct pieces *pieces)
{
    json_t *requests = json_object();
    for (int i = 0; i < batch->count; i++) {
        if (is_asked_for(batch->readings[i].piece))
            add_request(requests, &batch->readings[i]);
        else
            read_file(&batch->arena, &batch->readings[i]);
    }
    struct error error;
    json_t *question = json_pack("{sb so}", "following", pieces->is_followed, "read", requests);
    json_t *reply = json_object_size(requests) > 0
                        ? job_query(pieces->job, QUERY_LOGS, question, &error)
                        : NULL;
    const json_t *answers = json_object_get(reply, "answers");
    for (size_t i = 0; i < json_array_size(answers); i++)
        batch_take_answer(batch, json_array_get(answers, i));
    for (int i = 0; i < batch->count; i++)
        batch->readings[i].piece->source->is_heard &= batch->readings[i].bytes != NULL;
    json_decref(question);
    json_decref(reply);
}
