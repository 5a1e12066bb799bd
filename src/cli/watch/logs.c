/* `longboat logs`: the output of a job's workers, on all nodes. */
#include "base/files.h"
#include "base/line_splitter.h"
#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "cli/watch/deadline.h"
#include "cli/watch/event_reader.h"
#include "cli/watch/format.h"
#include "cli/watch/log_reader.h"
#include "cli/watch/resolve.h"
#include "cli/watch/submitted.h"
#include "job/dirs.h"
#include "job/secrets.h"
#include "observe/timed_files.h"
#include "supervise/output/console.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    POLL_INTERVAL = 100,
    /* Each poll goes to every node. */
    POLL_INTERVAL_PER_NODE = 2,
    MAX_LINE_BYTES_IN_MEMORY = 16 * 1024 * 1024,
    MAX_REPORTED_GAPS = 8,
    MAX_REPORTED_NODES = 8,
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

/* ---- Printing whole lines, with notices of generations and gaps on standard error ---- */

struct log_printer {
    struct log_reader reader;
    bool allows_prefixes, has_prefixes;
    bool is_live; /* a person watches, and wants to see prompts and progress bars too */
    struct console console;
    int generation; /* the latest that was announced */
    int gaps;
    bool has_rotation_gaps;
    int64_t unreported_bytes; /* in the gaps that were too many to report one by one */
};

/* A line is printed only when it is whole, since other ranks' lines would else land inside it. */
struct printer_stream {
    struct line_splitter lines;
    /* The start of a longer line: in a temporary file or -1, and then what that did not take. */
    int spill_fd;
    struct buffer unspilled;
    int64_t line_length; /* of the unfinished line */

    struct console_source live; /* in place of all those */
    int64_t skipped;            /* bytes that are gone, and not yet reported */
    bool is_in_cut_line;
    char prefix[];
};

static void write_out(void *context, const char *data, size_t length)
{
    (void)context;
    if (length > 0)
        fwrite(data, 1, length, stdout);
}

PRINTF_LIKE(2) static void print_notice(struct log_printer *printer, const char *format, ...)
{
    struct arena arena = {0};
    va_list arguments;
    va_start(arguments, format);
    const char *text = arena_vprintf(&arena, format, arguments);
    va_end(arguments);
    if (printer->is_live) {
        const char *line = arena_printf(&arena, "longboat: %s\n", text);
        console_announce(&printer->console, line, strlen(line));
    } else {
        fflush(stdout);
        log_info("%s", text);
    }
    arena_free(&arena);
}

static void report_gap(struct log_printer *printer, const struct worker_log *log)
{
    int64_t skipped = log->output->skipped;
    if (skipped == 0)
        return;
    log->output->skipped = 0;
    printer->has_rotation_gaps |= log->is_rotating;
    if (printer->gaps++ >= MAX_REPORTED_GAPS) {
        printer->unreported_bytes += skipped;
        return;
    }
    struct arena arena = {0};
    print_notice(printer, "skipping %s from %s in generation %d, %s",
                 format_bytes(&arena, (double)skipped), log->name, log->generation,
                 log->is_rotating ? "which is no longer kept"
                                  : "whose log file has been removed or truncated");
    arena_free(&arena);
}

static void spill(struct printer_stream *stream, struct text_line part)
{
    if (stream->spill_fd < 0) {
        const char *dir = getenv("TMPDIR");
        struct buffer path = {0};
        buffer_printf(&path, "%s/longboat-line-XXXXXX", text_is_blank(dir) ? "/tmp" : dir);
        stream->spill_fd = mkostemp(path.data, O_CLOEXEC);
        if (stream->spill_fd >= 0)
            unlink(path.data);
        buffer_free(&path);
    }
    size_t written = 0;
    if (stream->spill_fd >= 0 && stream->unspilled.length == 0)
        written = write_all(stream->spill_fd, part.text, part.length);
    buffer_append(&stream->unspilled, part.text + written, part.length - written);
}

static void clear_spill(struct printer_stream *stream)
{
    if (stream->spill_fd >= 0)
        close(stream->spill_fd);
    stream->spill_fd = -1;
    buffer_free(&stream->unspilled);
}

static void print_line(const struct log_printer *printer, struct printer_stream *stream,
                       struct text_line line)
{
    if (printer->has_prefixes)
        fputs(stream->prefix, stdout);
    if (stream->spill_fd >= 0) {
        fflush(stdout);
        lseek(stream->spill_fd, 0, SEEK_SET);
        copy_bytes(stream->spill_fd, STDOUT_FILENO);
    }
    write_out(NULL, stream->unspilled.data, stream->unspilled.length);
    write_out(NULL, line.text, line.length);
    putchar('\n');
    clear_spill(stream);
}

static void print_bytes(struct log_printer *printer, struct printer_stream *stream,
                        const char *data, size_t length)
{
    if (printer->is_live) {
        stream->live.console = &printer->console;
        stream->live.prefix = printer->has_prefixes ? stream->prefix : NULL;
        console_feed(&stream->live, data, length, clock_now());
        console_pump(&printer->console, clock_now());
        return;
    }
    const char *newline = memrchr(data, '\n', length);
    stream->line_length =
        newline ? data + length - newline - 1 : stream->line_length + (int64_t)length;
    line_splitter_feed(&stream->lines, data, length);
    for (struct text_line line; line_splitter_next(&stream->lines, &line);) {
        if (line.is_partial)
            spill(stream, line);
        else
            print_line(printer, stream, line);
    }
}

static void drop_unfinished_line(struct printer_stream *stream)
{
    line_splitter_flush(&stream->lines, &(struct text_line){0});
    clear_spill(stream);
    stream->line_length = 0;
    if (stream->live.console)
        console_source_close(&stream->live);
    stream->live = (struct console_source){0};
}

static struct printer_stream *stream_new(const char *name)
{
    size_t prefix_size = strlen(name) + sizeof "[] ";
    struct printer_stream *stream = xcalloc(1, sizeof *stream + prefix_size);
    stream->lines.max_length = MAX_LINE_BYTES_IN_MEMORY;
    stream->spill_fd = -1;
    snprintf(stream->prefix, prefix_size, "[%s] ", name);
    return stream;
}

/* Prints what was read, and advances the log's position. */
static void print_slice(struct log_printer *printer, const struct log_slice *slice)
{
    struct worker_log *log = slice->log;
    if (!log->output)
        log->output = stream_new(log->name);
    struct printer_stream *stream = log->output;
    /* The lines at both edges of a gap are cut, so they are skipped with it. */
    if (slice->offset > log->position) {
        stream->skipped += slice->offset - log->position + stream->line_length;
        stream->is_in_cut_line = true;
        drop_unfinished_line(stream);
    }
    log->position = slice->offset + slice->length;
    const char *start = slice->bytes, *end = slice->bytes + slice->length;
    for (; stream->is_in_cut_line && start < end; start++) {
        stream->is_in_cut_line = *start != '\n' && *start != '\r';
        stream->skipped++;
    }
    if (slice->length == 0 && !log->is_rotating) /* nothing may ever follow */
        report_gap(printer, log);
    if (start == end)
        return;
    if (log->generation > printer->generation) {
        printer->generation = log->generation;
        print_notice(printer, "generation %d", log->generation);
    }
    report_gap(printer, log);
    print_bytes(printer, stream, start, (size_t)(end - start));
}

/* Prints the log's last line, even if it is unfinished. */
static void close_log(struct log_printer *printer, struct worker_log *log)
{
    struct printer_stream *stream = log->output;
    if (!stream)
        return;
    report_gap(printer, log);
    struct text_line line = {0};
    line_splitter_flush(&stream->lines, &line);
    if (stream->line_length > 0)
        print_line(printer, stream, line);
    drop_unfinished_line(stream);
    line_splitter_free(&stream->lines);
    free(stream);
    log->output = NULL;
}

/* False if standard output can take no more. */
static bool flush_output(struct log_printer *printer)
{
    console_pump(&printer->console, clock_now());
    return fflush(stdout) == 0 && !ferror(stdout);
}

static void finish_output(const struct log_printer *printer)
{
    struct arena arena = {0};
    if (printer->console.line_open)
        putchar('\n');
    fflush(stdout);
    if (printer->unreported_bytes > 0)
        log_info("skipped another %s in %d places",
                 format_bytes(&arena, (double)printer->unreported_bytes),
                 printer->gaps - MAX_REPORTED_GAPS);
    if (printer->has_rotation_gaps)
        log_info("a launcher keeps only the newest output, unless it is given a file for it; "
                 "torchrun keeps it all with --log-dir DIR --tee 3");
    arena_free(&arena);
}

/* ---- Saying what is missing ---- */

static void add_number(struct arena *arena, struct strlist *list, int number)
{
    strlist_add(arena, list, arena_printf(arena, "%d", number));
}

/* With none of the job's files, nothing shows that the last generation seen was its last. */
static bool may_have_more(const struct log_reader *reader, const struct worker_log *log)
{
    if (log->source->is_final)
        return false;
    if (!reader->is_following)
        return log->position < log->range.size;
    return !log->has_ended || log->position < log->range.size ||
           (reader->job->launchers.count == 0 && log->generation == reader->last_generation);
}

static void warn_of_unfinished_logs(const struct log_reader *reader)
{
    struct arena *arena = reader->job->arena;
    struct strlist other_ranks = {0};
    int reported = 0;
    for (int i = 0; i < reader->source_count; i++) {
        const struct log_source *source = reader->sources[i];
        const struct launcher *launcher = launchers_find(&reader->job->launchers, source->name);
        bool is_named = reported < MAX_REPORTED_NODES;
        struct strlist ranks = {0};
        for (int j = 0; j < reader->count; j++)
            if (reader->all[j]->source == source && may_have_more(reader, reader->all[j]))
                add_number(arena, is_named ? &ranks : &other_ranks, reader->all[j]->rank);
        if (ranks.count == 0)
            continue;
        reported++;
        const char *location =
            launcher ? arena_printf(arena, "%s:%s", launcher->record->host, launcher->dir)
                     : source->location;
        log_warning("the last output of %s may be missing; see the logs in %s",
                    format_ranks(arena, &ranks), text_printable_line(arena, location));
    }
    if (other_ranks.count > 0)
        log_warning("so may that of %s, on further nodes", format_ranks(arena, &other_ranks));
}

static void add_absent_nodes(struct arena *arena, const struct generation_record *generation,
                             struct strlist *nodes)
{
    const struct attempt_record *next = generation->attempts,
                                *end = next + generation->attempt_count;
    for (int node = 0; node < generation->nodes && node < MAX_NODES; node++) {
        while (next < end && next->node_rank < node)
            next++;
        if (next == end || next->node_rank != node)
            add_number(arena, nodes, node);
    }
}

/* Describes the chosen ranks that ran in some generation, and of which no log was found in it. NULL
 * if there are none. */
static const char *describe_unseen_ranks(const struct log_reader *reader)
{
    struct arena *arena = reader->job->arena;
    const struct job_history *history =
        job_read_history(reader->job, true, arena, &(struct error){0});
    struct strlist ranks = {0}, nodes = {0}, generations = {0};
    for (int i = 0; history && i < history->generation_count; i++) {
        const struct generation_record *generation = &history->generations[i];
        int count_before = ranks.count;
        for (int rank = 0; rank < generation->attempts[0].rank_count; rank++)
            if (rank_choice_has(reader->ranks, rank) &&
                !log_reader_has_rank(reader, generation->number, rank))
                add_number(arena, &ranks, rank);
        if (ranks.count == count_before)
            continue;
        add_number(arena, &generations, generation->number);
        add_absent_nodes(arena, generation, &nodes);
    }
    if (ranks.count == 0)
        return NULL;
    const char *where = ranges_normalize(arena, strlist_join(arena, &nodes, ","));
    return arena_printf(
        arena, "%s ran in generation %s, but the logs are not here; run this on the host of %s%s",
        format_ranks(arena, &ranks),
        ranges_normalize(arena, strlist_join(arena, &generations, ",")),
        nodes.count ? "node " : "each", nodes.count ? where : "");
}

static void warn_of_lost_output(const struct job *job)
{
    for (int i = 0; i < job->launchers.count; i++) {
        const struct launcher *launcher = job->launchers.items[i];
        const char *path = arena_printf(job->arena, "%s/" OUTPUT_LOST_FILE, launcher->dir);
        if (launcher->state == LAUNCHER_ENDED && timed_read(path, &(char){0}, 1, 0, NULL) >= 0)
            log_warning("some output is missing, since %s could not write it; was its disk full, "
                        "or the size of files limited?",
                        text_printable_line(job->arena, launcher->record->name));
    }
}

/* The latest job that left a record may not be the one that the user has in mind. */
static void name_job(const struct job *job)
{
    const struct launcher_record *record = job_primary_launcher(job)->record;
    log_info("showing job %s (%s), started at %s: %s", job->name,
             text_printable_line(job->arena, arena_printf(job->arena, "%.50s", record->script)),
             format_time(job->arena, record->start), job_state_text(job->arena, job));
}

/* ---- The command ---- */

static bool is_finished(const struct log_reader *reader, const struct worker_log *log)
{
    return log->position >= log->range.size && (log->has_ended || !reader->is_following);
}

/* Starts at the open log `*next`, and stops at the first that does not fit whole, which keeps the
 * order. False if standard output can take no more. */
static bool print_batch(struct log_printer *printer, int *next)
{
    struct log_reader *reader = &printer->reader;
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
            close_log(printer, log);
    }
    log_batch_read(&batch, reader);
    for (const struct log_slice *slice = batch.slices; slice < batch.slices + batch.count;
         slice++) {
        if (slice->bytes)
            print_slice(printer, slice);
        if (is_finished(reader, slice->log))
            close_log(printer, slice->log);
    }
    arena_free(&batch.arena);
    return flush_output(printer);
}

/* False if standard output can take no more. */
static bool print_new_output(struct log_printer *printer)
{
    struct log_reader *reader = &printer->reader;
    printer->has_prefixes = printer->allows_prefixes && reader->lowest_rank < reader->highest_rank;
    for (int next = 0; next < reader->open_count;)
        if (!print_batch(printer, &next))
            break;
    int kept = 0;
    for (int i = 0; i < reader->open_count; i++) {
        if (is_finished(reader, reader->open[i]))
            close_log(printer, reader->open[i]);
        else
            reader->open[kept++] = reader->open[i];
    }
    reader->open_count = kept;
    return flush_output(printer);
}

static bool follow(struct log_printer *printer, struct error *error)
{
    struct log_reader *reader = &printer->reader;
    struct retry_timer retry = {0};
    int recorded_generation = -1;
    while (print_new_output(printer) && job_may_be_running(reader->job)) {
        /* The events say which ranks to expect, and from afar they go with the job. */
        if (reader->job->launchers.count == 0 && recorded_generation < reader->last_generation) {
            recorded_generation = reader->last_generation;
            job_read_history(reader->job, false, reader->job->arena, error);
        }
        poll(NULL, 0, POLL_INTERVAL + POLL_INTERVAL_PER_NODE * reader->source_count);
        if (!retry_timer_update(&retry, log_reader_update(reader, error), error))
            return false;
    }
    /* Other nodes end a moment after the first. */
    job_add_late_launchers(reader->job);
    job_wait_for_launchers(reader->job);
    log_reader_update(reader, error);
    print_new_output(printer);
    return true;
}

static void print_once(struct log_printer *printer)
{
    struct log_reader *reader = &printer->reader;
    if (!print_new_output(printer) || reader->open_count == 0)
        return;
    /* A launcher may have exited between the listing and the read. */
    log_reader_list_files(reader);
    print_new_output(printer);
    reader->is_incomplete |= reader->open_count > 0;
}

/* Returns the exit status. */
static int finish(struct log_printer *printer)
{
    struct log_reader *reader = &printer->reader;
    for (int i = 0; i < reader->open_count; i++)
        close_log(printer, reader->open[i]);
    finish_output(printer);
    if (ferror(stdout))
        return 0;
    warn_of_lost_output(reader->job);
    warn_of_unfinished_logs(reader);
    bool has_no_rank =
        reader->count == 0 && reader->ranks->text && json_object_size(reader->warnings) == 0;
    const char *unseen = reader->is_following || has_no_rank ? describe_unseen_ranks(reader) : NULL;
    if (has_no_rank) {
        if (unseen)
            log_error("%s", unseen);
        else
            log_error("job %s has had no rank %s", reader->job->name, reader->ranks->text);
        return STATUS_USAGE;
    }
    if (unseen)
        log_warning("%s", unseen);
    else if (reader->is_following && reader->count == 0 && reader->job->launchers.count == 0)
        log_warning("the job ended before any output was read; its logs are on its nodes");
    return reader->is_incomplete && !reader->is_following ? STATUS_TIMED_OUT : 0;
}

static void explain_what_is_missing(const struct log_reader *reader)
{
    struct error error;
    struct job *job = reader->job;
    const char *ranks = reader->ranks->text;
    const struct job_history *history =
        job->is_running ? NULL : job_read_history(job, false, job->arena, &error);
    if (history && !history->is_complete)
        log_warning("some of the job's nodes are left out, since their files are not here");
    if (reader->is_following && !job->is_running)
        log_info("the job is %s, so this follows its files until they record its end",
                 job_state_text(job->arena, job));
    if (reader->is_following && reader->count == 0)
        log_info("waiting for %s%s to start", ranks ? "rank " : "the workers", ranks ? ranks : "");
}

static int print_logs(struct log_printer *printer, const struct option_value *tail)
{
    struct error error;
    if (!log_reader_update(&printer->reader, &error))
        return error_report(&error);
    explain_what_is_missing(&printer->reader);
    if (tail->text)
        log_reader_seek_last_lines(&printer->reader, (int)tail->number);
    bool ok = true;
    if (printer->reader.is_following)
        ok = follow(printer, &error);
    else
        print_once(printer);
    int status = finish(printer);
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
    if (options->operands.count == 0 && !job.is_running)
        name_job(&job);
    bool is_following = option(options, "follow")->number && job_may_be_running(&job);
    struct log_printer printer = {.allows_prefixes = !option(options, "no-prefix")->number,
                                  .is_live = is_following && isatty(STDOUT_FILENO),
                                  .console = {.write = write_out, .terminal = true}};
    log_reader_init(&printer.reader, &job, &ranks, is_following);
    int status = print_logs(&printer, option(options, "tail"));
    log_reader_free(&printer.reader);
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
