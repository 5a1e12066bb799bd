/* A job's output as pieces, each of which is one output of one rank in one generation. A piece is
 * read from its launcher while that answers, and else from a file, at the same offsets. */
#pragma once

#include "cli/watch/jobs.h"
#include "cli/watch/ranks.h"

/* What is known of one launcher. */
struct source {
    const char *name;
    bool is_heard;   /* it answered the last question */
    bool is_settled; /* it is gone, and its files have been looked at since */
    int64_t listed;  /* every piece below this number is known, and has ended */
    int64_t room;    /* for one batch of reads */
    int reads;
};

struct piece {
    struct source *source;
    int attempt, rank, channel;
    const char *name;
    int64_t number; /* at its launcher, or -1 */
    int64_t size;
    bool has_ended;

    const char *path; /* or NULL */
    int64_t first;    /* the earliest of its bytes that the file has */
    int64_t start;    /* where that is in the file */

    int64_t at;            /* how far it has been shown */
    struct outlet *outlet; /* while it is being shown */
};

struct pieces {
    struct job *job;
    const struct rank_choice *choice;
    bool is_followed;
    struct piece **open; /* those that are not finished with, in the order in which to show them */
    int count, capacity;
    int lowest_rank, highest_rank; /* of all that were chosen so far; -1 before any */
    bool is_incomplete;            /* some node did not answer */

    struct source **sources;
    int source_count;
    json_t *source_places, *known, *warnings;
    struct piece **all;
    int all_count;
    millis files_due;
};

void pieces_begin(struct pieces *pieces, struct job *job, const struct rank_choice *choice,
                  bool is_followed);
void pieces_free(struct pieces *pieces);

/* Finds new pieces, and how long each is by now. False if a running job gave no answer. */
bool pieces_survey(struct pieces *pieces, struct error *error);

struct reading {
    struct piece *piece;
    int64_t offset, length; /* as wanted, and then as found: later or shorter, or both */
    char *bytes;            /* NULL if its launcher did not answer */
};

struct batch {
    struct arena arena;
    struct reading *readings;
    int count;
    int64_t room;
};

void batch_begin(struct batch *batch, const struct pieces *pieces);
/* Returns how much of it was added, which is 0 if there is no room. Add a piece only once. */
int64_t batch_add(struct batch *batch, struct piece *piece, int64_t offset, int64_t length);
void batch_read(struct batch *batch, struct pieces *pieces);

/* Whether it can be read now, or at least be known for lost. */
bool piece_is_at_hand(const struct piece *piece);

/* For the files that find pieces. */

struct source *pieces_source(struct pieces *pieces, const char *launcher);
/* The piece with the source, attempt, rank and channel of `like`, or NULL. */
struct piece *pieces_find(const struct pieces *pieces, struct piece like);
/* The same, but it is made if need be. NULL for a rank that was not chosen. */
struct piece *pieces_claim(struct pieces *pieces, struct piece like);
/* Says it unless it has been said before. */
void pieces_warn(struct pieces *pieces, const char *format, ...) PRINTF_LIKE(2);
/* Finds the pieces of launchers that do not answer, in their files. */
void pieces_search_files(struct pieces *pieces);
