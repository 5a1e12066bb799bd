#include "cli/watch/last_lines.h"

#include <stdlib.h>
#include <string.h>

enum {
    FIRST_STRIDE = 4096,
    MAX_STRIDE = 256 * 1024,
};

/* Walks back through one output of one rank, from its latest generation. */
struct seeker {
    struct piece **piece, **end;
    int lines; /* that are still to be passed */
    int64_t stride;
    int64_t asked_from;
};

static int by_output_latest_first(const void *left, const void *right)
{
    const struct piece *a = *(struct piece *const *)left, *b = *(struct piece *const *)right;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    if (a->channel != b->channel)
        return a->channel - b->channel;
    return (a->attempt < b->attempt) - (a->attempt > b->attempt);
}

static bool has_work(struct seeker *seeker)
{
    while (seeker->lines > 0 && seeker->piece < seeker->end &&
           ((*seeker->piece)->at == 0 || !piece_is_at_hand(*seeker->piece)))
        seeker->piece++;
    return seeker->lines > 0 && seeker->piece < seeker->end;
}

/* With `between_lines`, a newline at the very end counts, since the next line starts after it. */
static void step_back(struct seeker *seeker, const struct reading *reading, bool between_lines)
{
    struct piece *piece = reading->piece;
    int64_t end = piece->at < piece->size || between_lines ? piece->at : piece->size - 1;
    int64_t length =
        end - reading->offset < reading->length ? end - reading->offset : reading->length;
    for (const char *newline;
         length > 0 && (newline = memrchr(reading->bytes, '\n', (size_t)length));) {
        length = newline - reading->bytes;
        if (--seeker->lines == 0) {
            piece->at = reading->offset + length + 1;
            return;
        }
    }
    piece->at = seeker->asked_from;
    seeker->lines -= piece->at == 0;
    if (reading->offset > seeker->asked_from) { /* the rest is lost, which showing it will tell */
        piece->at = 0;
        seeker->lines = 0;
    }
    seeker->stride = seeker->stride < MAX_STRIDE ? seeker->stride * 2 : MAX_STRIDE;
}

static bool join_batch(struct batch *batch, struct seeker *seeker)
{
    struct piece *piece = *seeker->piece;
    int64_t length = piece->at < seeker->stride ? piece->at : seeker->stride;
    length = batch_add(batch, piece, 0, length);
    seeker->asked_from = piece->at - length;
    if (length > 0)
        batch->readings[batch->count - 1].offset = seeker->asked_from;
    return length > 0;
}

static bool step_all(struct pieces *pieces, struct seeker *seekers, int count, bool between_lines)
{
    struct batch batch;
    batch_begin(&batch, pieces);
    int *joined = arena_alloc(&batch.arena, (size_t)count, sizeof *joined);
    for (int i = 0; i < count; i++)
        if (has_work(&seekers[i]) && join_batch(&batch, &seekers[i]))
            joined[batch.count - 1] = i;
    batch_read(&batch, pieces);
    for (int i = 0; i < batch.count; i++)
        if (batch.readings[i].bytes)
            step_back(&seekers[joined[i]], &batch.readings[i], between_lines);
    arena_free(&batch.arena);
    return batch.count > 0;
}

void pieces_skip_to_last(struct pieces *pieces, int lines)
{
    struct arena arena = {0};
    struct piece **sorted =
        (struct piece **)arena_alloc(&arena, (size_t)pieces->count, sizeof(struct piece *));
    struct seeker *seekers = arena_alloc(&arena, (size_t)pieces->count, sizeof *seekers);
    int count = 0;
    for (int i = 0; i < pieces->count; i++) {
        sorted[i] = pieces->open[i];
        sorted[i]->at = sorted[i]->size;
    }
    qsort((void *)sorted, (size_t)pieces->count, sizeof(struct piece *), by_output_latest_first);
    for (int i = 0; i < pieces->count; i++) {
        if (i > 0 && sorted[i]->rank == sorted[i - 1]->rank &&
            sorted[i]->channel == sorted[i - 1]->channel) {
            seekers[count - 1].end += lines > 0;
            continue;
        }
        /* Even with no lines wanted, one that is being written is shown from its start. */
        bool is_midway = pieces->is_followed && !sorted[i]->has_ended;
        seekers[count++] =
            (struct seeker){&sorted[i], &sorted[i + 1], lines ? lines : is_midway, FIRST_STRIDE};
    }
    while (step_all(pieces, seekers, count, lines == 0))
        continue;
    arena_free(&arena);
}
