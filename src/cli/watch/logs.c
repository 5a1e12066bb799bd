/* `longboat logs`: the output of a job's workers, on all nodes. */
#include "base/log.h"
#include "cli/watch/deadline.h"
#include "cli/watch/event_reader.h"
#include "cli/watch/format.h"
#include "cli/watch/log_printer.h"
#include "cli/watch/resolve.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"
#include "observe/timed_files.h"

#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

enum {
    POLL_INTERVAL = 100,
    /* Each poll goes to every node. */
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

struct logs_session {
    struct log_reader reader;
    struct log_printer printer;
    bool allows_prefixes;
};

static bool is_finished(const struct log_reader *reader, const struct worker_log *log)
{
    return log->position >= log->range.size && (log->has_ended || !reader->is_following);
}

/* Starts at the open log `*next`, and stops at the first that does not fit whole, which keeps the
 * order. False if standard output can take no more. */
static bool print_batch(struct logs_session *session, int *next)
{
    struct log_reader *reader = &session->reader;
    struct log_batch batch;
    log_batch_init(&batch, reader);
    for (; *next < reader->open_count; ++*next) {
        struct worker_log *log = reader->open[*next];
        int64_t left = worker_log_is_reachable(log) ? log->range.size - log->position : 0;
        int64_t length = log_batch_room(&batch, log, left);
        if (length > 0)
            log_batch_add(&batch, log, log->position, length);
        if (length < left)
            break;
        if (batch.count == 0 && is_finished(reader, log))
            log_printer_close_log(&session->printer, log);
    }
    log_batch_read(&batch, reader);
    for (const struct log_slice *slice = batch.slices; slice < batch.slices + batch.count;
         slice++) {
        if (slice->bytes)
            log_printer_write(&session->printer, slice);
        if (is_finished(reader, slice->log))
            log_printer_close_log(&session->printer, slice->log);
    }
    arena_free(&batch.arena);
    return log_printer_flush(&session->printer);
}

/* False if standard output can take no more. */
static bool print_new_output(struct logs_session *session)
{
    struct log_reader *reader = &session->reader;
    session->printer.has_prefixes =
        session->allows_prefixes && reader->lowest_rank < reader->highest_rank;
    for (int next = 0; next < reader->open_count;)
        if (!print_batch(session, &next))
            break;
    int kept = 0;
    for (int i = 0; i < reader->open_count; i++) {
        if (is_finished(reader, reader->open[i]))
            log_printer_close_log(&session->printer, reader->open[i]);
        else
            reader->open[kept++] = reader->open[i];
    }
    reader->open_count = kept;
    return log_printer_flush(&session->printer);
}

static bool follow(struct logs_session *session, struct error *error)
{
    struct log_reader *reader = &session->reader;
    struct retry_timer retry = {0};
    while (print_new_output(session) && job_may_be_running(reader->job)) {
        poll(NULL, 0, POLL_INTERVAL + POLL_INTERVAL_PER_NODE * reader->source_count);
        if (!retry_timer_update(&retry, log_reader_update(reader, error), error))
            return false;
    }
    /* Other nodes end a moment after the first. */
    job_wait_for_launchers(reader->job);
    log_reader_update(reader, error);
    print_new_output(session);
    return true;
}

static void print_once(struct logs_session *session)
{
    struct log_reader *reader = &session->reader;
    if (!print_new_output(session) || reader->open_count == 0)
        return;
    /* A launcher may have exited between the listing and the read. */
    log_reader_list_files(reader);
    print_new_output(session);
    reader->is_incomplete |= reader->open_count > 0;
}

/* Returns the exit status. */
static int finish(struct logs_session *session)
{
    struct log_reader *reader = &session->reader;
    bool is_cut_short = false;
    for (int i = 0; i < reader->open_count; i++) {
        is_cut_short |= !reader->open[i]->range.path;
        log_printer_close_log(&session->printer, reader->open[i]);
    }
    log_printer_finish(&session->printer);
    if (is_cut_short && !ferror(stdout))
        log_warning("the last output may be missing: a node is gone or its disk hangs, and "
                    "its files cannot be read here");
    if (reader->count == 0 && reader->ranks->text && json_object_size(reader->warnings) == 0) {
        log_error("job %s has had no rank %s",
                  text_printable_line(reader->job->arena, reader->job->name), reader->ranks->text);
        return STATUS_USAGE;
    }
    return reader->is_incomplete && !reader->is_following ? STATUS_TIMED_OUT : 0;
}

static void explain_what_is_missing(const struct log_reader *reader)
{
    struct error error;
    struct job *job = reader->job;
    const char *ranks = reader->ranks->text;
    struct event_reader events = {0};
    const struct job_history *history =
        job->is_running ? NULL : event_reader_update(&events, job, &error);
    if (history && !history->is_complete)
        log_warning("some of the job's nodes are left out, since their files are not here");
    if (reader->is_following && !job->is_running)
        log_info("the job is %s, so this follows its files until they record its end",
                 job_state_text(job->arena, job));
    if (reader->is_following && reader->count == 0)
        log_info("waiting for %s%s to start", ranks ? "rank " : "the workers", ranks ? ranks : "");
    event_reader_free(&events);
}

static int print_logs(struct logs_session *session, const struct option_value *tail)
{
    struct error error;
    if (!log_reader_update(&session->reader, &error))
        return error_report(&error);
    explain_what_is_missing(&session->reader);
    if (tail->text)
        log_reader_seek_last_lines(&session->reader, (int)tail->number);
    bool ok = true;
    if (session->reader.is_following)
        ok = follow(session, &error);
    else
        print_once(session);
    int status = finish(session);
    return ok ? status : error_report(&error);
}

static int run(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    struct rank_choice ranks;
    struct job job;
    struct error error;
    if (!rank_choice_read(options, &ranks, &error) ||
        !job_resolve(invocation, JOB_RUNNING_OR_ENDED, &job, &error))
        return error_report(&error);
    struct logs_session session = {.allows_prefixes = !option(options, "no-prefix")->number};
    bool is_following = option(options, "follow")->number && job_may_be_running(&job);
    log_reader_init(&session.reader, &job, &ranks, is_following);
    log_printer_init(&session.printer, is_following && isatty(STDOUT_FILENO));
    int status = print_logs(&session, option(options, "tail"));
    log_reader_free(&session.reader);
    if (status == 0 && !job.is_running && !timed_check_listings(&error))
        return error_report(&error);
    return status;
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
