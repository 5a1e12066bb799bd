/* `longboat logs`: the output of a job's workers, on all nodes. */
#include "base/log.h"
#include "cli/watch/deadline.h"
#include "cli/watch/format.h"
#include "cli/watch/last_lines.h"
#include "cli/watch/log_printer.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"
#include "observe/timed_files.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

enum {
    POLL_INTERVAL = 100,
    /* Each round asks every node. */
    POLL_INTERVAL_PER_NODE = 2,
};

static const struct option_def definitions[] = {
    {"follow", .letter = 'f', .kind = OPTION_SWITCH,
     .help = "Go on showing what is written, through restarts, until the job ends."},
    {"tail", .letter = 'n', .kind = OPTION_INTEGER, .value = "N", .min = 0, .max = INT_MAX,
     .help = "Begin with the last N lines of each rank's output."},
    {"no-prefix", .kind = OPTION_SWITCH, .help = "Do not start lines with their rank."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {NULL, definitions, TIER_NATIVE};

struct showing {
    struct pieces pieces;
    struct outlets outlets;
    bool may_have_prefixes;
};

static bool is_finished(const struct pieces *pieces, const struct piece *piece)
{
    return piece->at >= piece->size && (piece->has_ended || !pieces->is_followed);
}

/* A batch stops at the first piece that does not fit whole, which keeps the order. */
static bool show_batch(struct showing *showing, int *first)
{
    struct pieces *pieces = &showing->pieces;
    struct batch batch;
    batch_begin(&batch, pieces);
    for (; *first < pieces->count; ++*first) {
        struct piece *piece = pieces->open[*first];
        int64_t left = piece_is_at_hand(piece) ? piece->size - piece->at : 0;
        if (left > 0 && batch_add(&batch, piece, piece->at, left) < left)
            break;
        if (batch.count == 0 && is_finished(pieces, piece))
            outlets_close(&showing->outlets, piece);
    }
    batch_read(&batch, pieces);
    for (int i = 0; i < batch.count; i++) {
        if (batch.readings[i].bytes)
            outlets_show(&showing->outlets, &batch.readings[i]);
        if (is_finished(pieces, batch.readings[i].piece))
            outlets_close(&showing->outlets, batch.readings[i].piece);
    }
    arena_free(&batch.arena);
    return outlets_flush(&showing->outlets);
}

static bool show_new(struct showing *showing)
{
    struct pieces *pieces = &showing->pieces;
    showing->outlets.has_prefixes =
        showing->may_have_prefixes && pieces->lowest_rank < pieces->highest_rank;
    bool writable = true;
    for (int first = 0; writable && first < pieces->count;)
        writable = show_batch(showing, &first);
    int kept = 0;
    for (int i = 0; i < pieces->count; i++) {
        if (is_finished(pieces, pieces->open[i]))
            outlets_close(&showing->outlets, pieces->open[i]);
        else
            pieces->open[kept++] = pieces->open[i];
    }
    pieces->count = kept;
    return outlets_flush(&showing->outlets);
}

static bool follow(struct showing *showing, struct error *error)
{
    struct pieces *pieces = &showing->pieces;
    struct retry_timer silence = {0};
    while (show_new(showing) && job_may_be_running(pieces->job)) {
        poll(NULL, 0, POLL_INTERVAL + POLL_INTERVAL_PER_NODE * pieces->source_count);
        if (!retry_timer_update(&silence, pieces_survey(pieces, error), error))
            return false;
    }
    /* Other nodes end a moment after the first. */
    job_wait_for_launchers(pieces->job);
    pieces_survey(pieces, error);
    show_new(showing);
    return true;
}

/* A node may have gone between the list and the reading, and left its output in files. */
static void show_once(struct showing *showing)
{
    struct pieces *pieces = &showing->pieces;
    if (!show_new(showing) || pieces->count == 0)
        return;
    pieces_search_files(pieces);
    show_new(showing);
    pieces->is_incomplete |= pieces->count > 0;
}

static int finish(struct showing *showing)
{
    struct pieces *pieces = &showing->pieces;
    bool is_cut_short = false;
    for (int i = 0; i < pieces->count; i++) {
        is_cut_short |= !pieces->open[i]->path;
        outlets_close(&showing->outlets, pieces->open[i]);
    }
    outlets_end(&showing->outlets);
    if (is_cut_short && !ferror(stdout))
        log_warning("the last output may be missing: a node is gone or its disk hangs, and "
                    "its files cannot be read here");
    if (pieces->all_count == 0 && pieces->choice->text && json_object_size(pieces->warnings) == 0) {
        log_error("job %s has had no rank %s",
                  text_printable_line(pieces->job->arena, pieces->job->name), pieces->choice->text);
        return STATUS_USAGE;
    }
    return pieces->is_incomplete && !pieces->is_followed ? STATUS_TIMED_OUT : 0;
}

static void tell_of_absences(const struct pieces *pieces)
{
    struct error error;
    json_t *history = pieces->job->is_running ? NULL : job_history(pieces->job, &error);
    if (json_is_false(json_object_get(history, "complete")))
        log_warning("some of the job's nodes are left out, since their files are not here");
    if (pieces->is_followed && !pieces->job->is_running)
        log_info("the job is %s, so this follows its files until they record its end",
                 job_state_text(pieces->job->arena, pieces->job));
    if (pieces->is_followed && pieces->all_count == 0)
        log_info("waiting for %s%s to start", pieces->choice->text ? "rank " : "the workers",
                 pieces->choice->text ? pieces->choice->text : "");
    json_decref(history);
}

static int show(struct showing *showing, const struct options *options)
{
    struct error error;
    if (!pieces_survey(&showing->pieces, &error))
        return error_report(&error);
    tell_of_absences(&showing->pieces);
    if (option(options, "tail")->text)
        pieces_skip_to_last(&showing->pieces, (int)option(options, "tail")->number);
    bool went_well = true;
    if (showing->pieces.is_followed)
        went_well = follow(showing, &error);
    else
        show_once(showing);
    int status = finish(showing);
    return went_well ? status : error_report(&error);
}

static int run(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    struct rank_choice choice;
    struct job job;
    struct error error;
    if (!rank_choice_read(options, &choice, &error) ||
        !job_resolve(invocation, JOB_RUNNING_OR_NOT, &job, &error) ||
        (job_denies_access(&job) && !job_fail_unreachable(&job, &error)))
        return error_report(&error);
    struct showing showing = {.may_have_prefixes = !option(options, "no-prefix")->number};
    bool is_followed = option(options, "follow")->number && job_may_be_running(&job);
    pieces_begin(&showing.pieces, &job, &choice, is_followed);
    outlets_begin(&showing.outlets, is_followed && isatty(STDOUT_FILENO));
    int status = show(&showing, options);
    pieces_free(&showing.pieces);
    return status || job.is_running || timed_check_listings(&error) ? status : error_report(&error);
}

const struct cli_command logs_command = {
    .name = "logs",
    .operands = "[JOB]",
    .takes_options_anywhere = true,
    .summary = "Show the output of a job's workers",
    .description = "It covers all nodes and all generations, in the order of generations and then "
                   "of ranks. " JOB_OPERAND_HELP ", or else the latest.",
    .options = (const struct option_group *const[]){&rank_options, &group, &token_options, NULL},
    .run = run,
    .run_submitted = submitted_logs,
};
