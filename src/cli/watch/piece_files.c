/* Where the output of a launcher that does not answer is: in logs, or in tails that it saved. */
#include "cli/watch/log_reader.h"

#include "base/files.h"
#include "base/range.h"
#include "base/text.h"
#include "cli/watch/format.h"
#include "cli/watch/log_ranges.h"
#include "observe/timed_files.h"

#include <limits.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    SEARCH_INTERVAL = 1000,
    LAST_WORDS_PATIENCE = 2000,
};

struct search {
    struct pieces *pieces;
    struct arena arena;
    struct strlist unkept, lost; /* ranks */
    struct strlist lost_generations;
};

static bool is_gone(const struct launcher *launcher)
{
    return launcher->state == LAUNCHER_ENDED || launcher->state == LAUNCHER_KILLED;
}

static bool is_sought(const struct source *source)
{
    return !source->is_heard && !source->is_settled;
}

static void use_file(struct search *search, struct piece *piece, const char *path, int64_t first,
                     int64_t start, int64_t length)
{
    if (!text_equal(piece->path, path))
        piece->path = arena_strdup(search->pieces->job->arena, path);
    piece->first = first;
    piece->start = start;
    piece->size = first + length;
}

/* Reads a name such as "tail.0.3.1.4096.log". */
static bool read_name(struct arena *arena, const char *name, const char *kind, int64_t *numbers,
                      int count)
{
    struct strlist parts = strlist_split(arena, name, '.');
    if (parts.count != count + 2 || !text_equal(parts.items[0], kind))
        return false;
    for (int i = 0; i < count; i++) {
        char *end;
        numbers[i] = strtoll(parts.items[i + 1], &end, 10);
        if (*end || numbers[i] < 0 || numbers[i] > (i < 3 ? INT_MAX : INT64_MAX / 8))
            return false;
    }
    return true;
}

static void take_saved(struct search *search, struct piece like, const char *path, int64_t first)
{
    struct stat about;
    struct piece *piece = pieces_claim(search->pieces, like);
    if (piece && !piece->path && stat(path, &about) == 0 && S_ISREG(about.st_mode))
        use_file(search, piece, path, first, 0, about.st_size);
}

/* The file for a failure has both outputs and no offsets, so it serves only if nothing else has. */
static bool has_error_output(const struct search *search, struct piece like)
{
    like.channel = 0;
    const struct piece *out = pieces_find(search->pieces, like);
    like.channel = 1;
    const struct piece *err = pieces_find(search->pieces, like);
    return err ? err->path || err->number >= 0 : out && (out->path || out->number >= 0);
}

static void take_saved_tails(struct search *search, const struct launcher *launcher)
{
    struct arena *arena = &search->arena;
    struct strlist names = timed_dir_list(arena, launcher->dir);
    struct source *source = pieces_source(search->pieces, launcher->name);
    for (int i = names.count - 1; i >= 0; i--) { /* "tail" comes before "last-output" */
        const char *path = arena_printf(arena, "%s/%s", launcher->dir, names.items[i]);
        int64_t numbers[4] = {0};
        bool is_tail = read_name(arena, names.items[i], "tail", numbers, 4);
        if (!is_tail && !read_name(arena, names.items[i], "last-output", numbers, 2))
            continue;
        struct piece like = {source, (int)numbers[0], (int)numbers[1], !is_tail || numbers[2] > 0};
        if (is_tail || !has_error_output(search, like))
            take_saved(search, like, path, numbers[3]);
    }
}

static struct piece like_use(struct search *search, const struct log_use *use)
{
    return (struct piece){pieces_source(search->pieces, use->launcher), use->attempt, use->rank,
                          use->channel, use->name};
}

static void note_rank(struct search *search, struct strlist *ranks, int rank)
{
    if (rank_choice_has(search->pieces->choice, rank))
        strlist_add(&search->arena, ranks, arena_printf(&search->arena, "%d", rank));
}

static void take_log(struct search *search, const struct log_use *use)
{
    struct piece like = like_use(search, use);
    struct piece *piece = is_sought(like.source) ? pieces_claim(search->pieces, like) : NULL;
    if (piece && use->is_lost) {
        note_rank(search, &search->lost, use->rank);
        strlist_add(&search->arena, &search->lost_generations,
                    arena_printf(&search->arena, "%d", use->attempt));
    } else if (piece) {
        use_file(search, piece, use->path, 0, use->start, use->end - use->start);
    }
}

static void check_unlogged(struct search *search, const struct log_use *use)
{
    struct piece like = like_use(search, use);
    const struct piece *piece = pieces_find(search->pieces, like);
    like.channel = 0;
    const struct piece *out = pieces_find(search->pieces, like);
    /* One that was listed has its gaps told of as it is shown. Its two outputs may share it. */
    bool was_listed = (piece && piece->number >= 0) || (out && out->number >= 0);
    if (is_sought(like.source) && !was_listed && (use->wrote || !search->pieces->is_followed))
        note_rank(search, &search->unkept, use->rank);
}

static void tell_of_losses(struct search *search)
{
    if (search->unkept.count > 0)
        pieces_warn(search->pieces,
                    "output of %s was not kept, but for the last lines of one that failed; "
                    "torchrun keeps it all with --log-dir DIR --tee 3",
                    format_ranks(&search->arena, &search->unkept));
    if (search->lost.count == 0)
        return;
    const char *generations =
        ranges_tidy(&search->arena, strlist_join(&search->arena, &search->lost_generations, ","));
    pieces_warn(search->pieces,
                "logs of %s in generation%s %s have been removed or overwritten since",
                format_ranks(&search->arena, &search->lost), strpbrk(generations, ",-") ? "s" : "",
                generations);
}

/* A launcher saves its tails after it has recorded its end. */
static void await_last_words(const struct launcher *launcher)
{
    millis deadline = clock_now() + LAST_WORDS_PATIENCE;
    while (*launcher->control && control_client_can_connect(launcher->control) &&
           clock_now() < deadline)
        poll(NULL, 0, 5);
}

static bool prepare(struct pieces *pieces)
{
    bool is_wanted = false;
    for (int i = 0; i < pieces->job->launchers.count; i++) {
        struct launcher *launcher = pieces->job->launchers.items[i];
        if (!is_sought(pieces_source(pieces, launcher->name)))
            continue;
        launcher_refresh(pieces->job->arena, launcher);
        if (is_gone(launcher) && pieces->is_followed)
            await_last_words(launcher);
        is_wanted |= is_gone(launcher) ||
                     (launcher->state != LAUNCHER_RUNNING && clock_now() >= pieces->files_due);
    }
    return is_wanted;
}

static void settle(struct pieces *pieces)
{
    for (int i = 0; i < pieces->job->launchers.count; i++) {
        struct source *source = pieces_source(pieces, pieces->job->launchers.items[i]->name);
        source->is_settled |= !source->is_heard && is_gone(pieces->job->launchers.items[i]);
    }
    for (int i = 0; i < pieces->count; i++)
        pieces->open[i]->has_ended |= pieces->open[i]->source->is_settled;
}

void pieces_search_files(struct pieces *pieces)
{
    if (!prepare(pieces))
        return;
    const struct launchers *launchers = &pieces->job->launchers;
    struct search search = {.pieces = pieces};
    struct log_uses uses = log_uses_find(&search.arena, pieces->job);
    if (uses.trouble)
        pieces_warn(pieces, "some logs cannot be found: %s", uses.trouble);
    for (size_t i = 0; i < uses.count; i++)
        if (uses.items[i].is_this_jobs && uses.items[i].path)
            take_log(&search, &uses.items[i]);
    for (size_t i = 0; i < uses.count; i++)
        if (uses.items[i].is_this_jobs && !uses.items[i].path)
            check_unlogged(&search, &uses.items[i]);
    tell_of_losses(&search);
    for (int i = 0; i < launchers->count; i++)
        if (is_sought(pieces_source(pieces, launchers->items[i]->name)))
            take_saved_tails(&search, launchers->items[i]);
    settle(pieces);
    pieces->files_due = clock_now() + SEARCH_INTERVAL;
    free(uses.items);
    arena_free(&search.arena);
}
