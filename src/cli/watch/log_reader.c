#include "cli/watch/log_reader.h"

#include "base/log.h"
#include "cli/watch/format.h"
#include "job/plan.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* Far more than 10,000 restarts of 100 ranks would have. */
    MAX_PIECES = 4 * 1000 * 1000,
};

void pieces_begin(struct pieces *pieces, struct job *job, const struct rank_choice *choice,
                  bool is_followed)
{
    *pieces = (struct pieces){.job = job,
                              .choice = choice,
                              .is_followed = is_followed,
                              .lowest_rank = -1,
                              .highest_rank = -1,
                              .source_places = json_object(),
                              .known = json_object(),
                              .warnings = json_object()};
}

void pieces_free(struct pieces *pieces)
{
    free((void *)pieces->open);
    free((void *)pieces->all);
    free((void *)pieces->sources);
    json_decref(pieces->source_places);
    json_decref(pieces->known);
    json_decref(pieces->warnings);
}

void pieces_warn(struct pieces *pieces, const char *format, ...)
{
    struct arena arena = {0};
    va_list arguments;
    va_start(arguments, format);
    const char *text = text_printable_line(&arena, arena_vprintf(&arena, format, arguments));
    va_end(arguments);
    if (!json_object_get(pieces->warnings, text)) {
        json_object_set_new(pieces->warnings, text, json_true());
        fflush(stdout);
        log_warning("%s", text);
    }
    arena_free(&arena);
}

struct source *pieces_source(struct pieces *pieces, const char *launcher)
{
    const json_t *place = json_object_get(pieces->source_places, launcher);
    if (place)
        return pieces->sources[json_integer_value(place)];
    struct source *source = arena_alloc(pieces->job->arena, 1, sizeof *source);
    source->name = arena_strdup(pieces->job->arena, launcher);
    json_object_set_new(pieces->source_places, launcher, json_integer(pieces->source_count));
    pieces->sources = (struct source **)xrealloc(
        (void *)pieces->sources, (size_t)(pieces->source_count + 1) * sizeof(struct source *));
    return pieces->sources[pieces->source_count++] = source;
}

struct key {
    char text[64];
};

static struct key key_of(const struct piece *piece)
{
    struct key key;
    snprintf(key.text, sizeof key.text, "%p %d %d %d", (void *)piece->source, piece->attempt,
             piece->rank, piece->channel);
    return key;
}

struct piece *pieces_find(const struct pieces *pieces, struct piece like)
{
    struct key key = key_of(&like);
    const json_t *place = json_object_get(pieces->known, key.text);
    return place ? pieces->all[json_integer_value(place)] : NULL;
}

static void make_room(struct pieces *pieces)
{
    if (pieces->all_count < pieces->capacity)
        return;
    pieces->capacity = pieces->capacity * 2 + 64;
    size_t size = (size_t)pieces->capacity * sizeof(struct piece *);
    pieces->all = (struct piece **)xrealloc((void *)pieces->all, size);
    pieces->open = (struct piece **)xrealloc((void *)pieces->open, size);
}

struct piece *pieces_claim(struct pieces *pieces, struct piece like)
{
    if (like.rank < 0 || !rank_choice_has(pieces->choice, like.rank))
        return NULL;
    struct piece *piece = pieces_find(pieces, like);
    if (piece || pieces->all_count == MAX_PIECES)
        return piece;
    struct arena *arena = pieces->job->arena;
    struct key key = key_of(&like);
    piece = arena_alloc(arena, 1, sizeof *piece);
    *piece = like;
    piece->number = -1;
    piece->name = like.name ? text_printable_line(arena, like.name)
                            : arena_printf(arena, "rank %d", like.rank);
    make_room(pieces);
    json_object_set_new(pieces->known, key.text, json_integer(pieces->all_count));
    pieces->all[pieces->all_count++] = pieces->open[pieces->count++] = piece;
    if (pieces->lowest_rank < 0 || like.rank < pieces->lowest_rank)
        pieces->lowest_rank = like.rank;
    if (like.rank > pieces->highest_rank)
        pieces->highest_rank = like.rank;
    return piece;
}

/* Bounded, so that sums of a few cannot overflow. */
static int64_t amount_at(const json_t *array, size_t index)
{
    json_int_t amount = json_integer_value(json_array_get(array, index));
    return amount < 0 ? 0 : amount > INT64_MAX / 8 ? INT64_MAX / 8 : amount;
}

static void take_entry(struct pieces *pieces, struct source *source, const json_t *entry)
{
    struct piece *piece =
        pieces_claim(pieces, (struct piece){.source = source,
                                            .attempt = (int)(amount_at(entry, 1) & INT_MAX),
                                            .rank = (int)(amount_at(entry, 2) & INT_MAX),
                                            .name = json_string_value(json_array_get(entry, 3)),
                                            .channel = amount_at(entry, 4) > 0});
    if (!piece)
        return;
    piece->number = amount_at(entry, 0);
    piece->size = amount_at(entry, 5);
    piece->has_ended = json_is_true(json_array_get(entry, 6));
}

/* Takes in one launcher's list. Returns whether it has more, which begins at `*next`. */
static bool pieces_take_list(struct pieces *pieces, const json_t *answer, int64_t *next)
{
    struct source *source = pieces_source(pieces, json_get_text(answer, "name"));
    const json_t *entries = json_object_get(answer, "pieces");
    int64_t asked = *next, oldest = json_integer_value(json_object_get(answer, "oldest"));
    source->is_heard = true;
    if (json_is_true(json_object_get(answer, "stalled"))) {
        pieces_warn(pieces, "the log directory of %s is slow or hangs, so some output is held up",
                    source->name);
        pieces->is_incomplete = true;
    }
    if (json_is_true(json_object_get(answer, "pruned")))
        pieces_warn(pieces,
                    "some logs have been removed, since a launcher keeps those of its first "
                    "generation and its latest %d",
                    KEPT_ATTEMPTS);
    if (oldest > source->listed) {
        pieces_warn(pieces, "the earliest generations are left out, since a launcher remembers "
                            "only so many; their logs can be read once the job has ended");
        source->listed = oldest;
    }
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const json_t *entry = json_array_get(entries, i);
        take_entry(pieces, source, entry);
        *next = amount_at(entry, 0) + 1;
        if (*next - 1 == source->listed && json_is_true(json_array_get(entry, 6)))
            source->listed = *next;
    }
    return json_is_true(json_object_get(answer, "more")) && *next > asked && *next < INT_MAX;
}

static void note_missing(struct pieces *pieces, const json_t *reply)
{
    const json_t *missing = json_object_get(reply, "missing");
    for (size_t i = 0; i < json_array_size(missing); i++) {
        const char *node = json_string_value(json_array_get(missing, i));
        pieces_warn(pieces, "no answer from %s", node ? node : "a node");
        pieces->is_incomplete = true;
    }
}

static bool ask_for_lists(struct pieces *pieces, struct error *error)
{
    json_t *starts = json_object();
    for (int i = 0; i < pieces->source_count; i++)
        json_object_set_new(starts, pieces->sources[i]->name,
                            json_integer(pieces->sources[i]->listed));
    json_t *question = json_pack("{sb so}", "following", pieces->is_followed, "list", starts);
    bool answered = true;
    for (bool more = true; more;) {
        json_t *reply = job_query(pieces->job, QUERY_LOGS, question, error);
        const json_t *answers = json_object_get(reply, "answers");
        answered = reply != NULL;
        more = false;
        for (size_t i = 0; i < json_array_size(answers); i++) {
            const char *name = json_get_text(json_array_get(answers, i), "name");
            int64_t next = json_integer_value(json_object_get(starts, name));
            more |= pieces_take_list(pieces, json_array_get(answers, i), &next);
            json_object_set_new(starts, name, json_integer(next));
        }
        note_missing(pieces, reply);
        json_decref(reply);
    }
    json_decref(question);
    return answered;
}

static int in_order(const void *left, const void *right)
{
    const struct piece *a = *(struct piece *const *)left, *b = *(struct piece *const *)right;
    if (a->attempt != b->attempt)
        return a->attempt < b->attempt ? -1 : 1;
    if (a->rank != b->rank)
        return a->rank < b->rank ? -1 : 1;
    return a->channel != b->channel ? a->channel - b->channel
                                    : strcmp(a->source->name, b->source->name);
}

bool pieces_survey(struct pieces *pieces, struct error *error)
{
    int before = pieces->all_count;
    for (int i = 0; i < pieces->source_count; i++)
        pieces->sources[i]->is_heard = false;
    bool answered = pieces->job->is_running && ask_for_lists(pieces, error);
    pieces_search_files(pieces);
    if (pieces->all_count > before)
        qsort((void *)pieces->open, (size_t)pieces->count, sizeof(struct piece *), in_order);
    return answered || !pieces->job->is_running;
}
