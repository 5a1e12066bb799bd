#include "supervise/attempt.h"

#include "base/files.h"
#include "base/json.h"
#include "base/range.h"
#include "job/command.h"
#include "supervise/birth.h"
#include "supervise/failure/error_file.h"
#include "supervise/failure/fault_handler.h"
#include "supervise/output/log_index.h"
#include "supervise/spawn.h"
#include "supervise/standby/standbys.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    FILE_PATIENCE = 1000,
    /* A node stops its workers when six tenths of its lease have passed with no renewal. */
    FILE_PATIENCES_IN_LEASE = 8,
};

static void note_first(struct attempt *attempt, bool *is_noted, const char *sign)
{
    if (*is_noted || !attempt->generation)
        return;
    *is_noted = true;
    events_add(attempt->supervisor->events, "attempt_progressed",
               json_pack("{si ss}", "attempt", attempt->generation->number, "first", sign));
}

static void note_output(void *context)
{
    struct attempt *attempt = context;
    note_first(attempt, &attempt->has_output, "output");
}

void attempt_note_heartbeat(struct attempt *attempt)
{
    note_first(attempt, &attempt->has_heartbeats, "heartbeat");
}

static void scan_output(void *context, const char *data, size_t length)
{
    struct scanned_output *output = context;
    if (scanner_feed(&output->scanner, data, length, clock_now()) && output->attempt->on_error)
        output->attempt->on_error(output->attempt->error_context);
}

static void open_stream(struct attempt *attempt, const struct worker_plan *plan,
                        enum channel channel, int fd, bool is_first)
{
    const struct supervisor_state *context = attempt->supervisor;
    const struct stream_plan *wanted = &plan->streams[channel];
    struct stream *stream =
        stream_open(context->loop, (struct stream_request){wanted, channel, context->display,
                                                           &attempt->filters[channel], fd});
    attempt->workers[plan->local_rank].streams[channel] = stream;
    stream->on_begin = note_output;
    stream->owner = attempt;
    struct scanned_output *output = xcalloc(1, sizeof *output);
    output->attempt = attempt;
    attempt->workers[plan->local_rank].outputs[channel] = output;
    stream->on_data = scan_output;
    stream->data_context = output;
    stream->log = log_index_open(
        context->log_index,
        (struct log_request){.attempt = attempt->generation->number,
                             .rank = plan->rank,
                             .channel = channel,
                             .name = role_rank_name(&attempt->arena, plan->role_rank),
                             .path = wanted->path,
                             .truncate = is_first && wanted->truncate});
}

static void close_streams(struct worker *worker)
{
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        if (!worker->streams[channel])
            continue;
        stream_close(worker->streams[channel]);
        worker->streams[channel] = NULL;
        scanner_free(&worker->outputs[channel]->scanner);
        free(worker->outputs[channel]);
        worker->outputs[channel] = NULL;
    }
    json_decref(worker->main.exception);
    json_decref(worker->main.process);
    worker->main = (struct main_record){.read_at = clock_now()};
}

/* Its logs are opened only once it runs, so that a program that cannot start empties none. Until
 * then the process that it replaces keeps its streams too, for the report. */
static bool start_worker(struct attempt *attempt, int local_rank, bool is_first)
{
    const struct supervisor_state *context = attempt->supervisor;
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    struct arena scratch = {0};
    struct env env = env_layer(&scratch, &attempt->shared, &plan->variables);
    fault_handler_protect(context, &env);
    struct newborn newborn = context->standbys
                                 ? standbys_start_worker(context->standbys, plan, &env)
                                 : give_birth(context, plan, &env, NULL, 0);
    int reason = errno;
    arena_free(&scratch);
    errno = reason;
    if (newborn.pid < 0)
        return false;
    close_streams(&attempt->workers[local_rank]);
    attempt->workers[local_rank].pid = newborn.pid;
    attempt->workers[local_rank].ended_at = 0;
    attempt->ends[local_rank] =
        (struct worker_end){.is_helper = local_rank >= spec_trainers(context->spec)};
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        if (newborn.outputs[channel] >= 0)
            open_stream(attempt, plan, (enum channel)channel, newborn.outputs[channel], is_first);
    return true;
}

static void open_filters(struct attempt *attempt)
{
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        const struct filter_plan *plan = &attempt->plan->filters[channel];
        attempt->filters[channel].needles = plan->needles;
        if (plan->path)
            attempt->filters[channel].log = log_index_open(
                attempt->supervisor->log_index,
                (struct log_request){
                    .attempt = attempt->generation->number, .rank = -1, .path = plan->path});
    }
}

bool attempt_start(struct attempt *attempt, const struct supervisor_state *context,
                   struct plan *plan, struct error *error)
{
    const struct job_spec *spec = context->spec;
    *attempt = (struct attempt){.supervisor = context,
                                .generation = plan->generation,
                                .plan = plan,
                                .evidence_wait_left = FILE_PATIENCE,
                                .started_at = clock_now(),
                                .oom = oom_count_now()};
    attempt->workers =
        arena_alloc(&attempt->arena, (size_t)spec->workers, sizeof *attempt->workers);
    attempt->ends = arena_alloc(&attempt->arena, (size_t)spec->workers, sizeof *attempt->ends);
    if (spec->rdzv.mode != RDZV_NONE)
        attempt->evidence_wait_left =
            clock_earlier(FILE_PATIENCE, spec->rdzv.node_timeout / FILE_PATIENCES_IN_LEASE);
    attempt->shared = env_layer(&attempt->arena, &spec->inherited, &attempt->plan->variables);
    open_filters(attempt);
    standbys_follow(context->standbys, attempt->plan);
    for (; attempt->started < spec->workers; attempt->started++) {
        if (!start_worker(attempt, attempt->started, true)) {
            command_exec_error(spec->command.path, errno, error);
            return false;
        }
    }
    return true;
}

bool attempt_start_again(struct attempt *attempt, int local_rank)
{
    bool had_exited = !attempt_is_running(attempt, local_rank);
    if (!start_worker(attempt, local_rank, false))
        return false;
    attempt->exited -= had_exited;
    return true;
}

bool attempt_await_files(struct attempt *attempt, struct file_queue *queue)
{
    millis began = clock_now();
    bool is_done = file_queue_wait(queue, attempt->evidence_wait_left);
    attempt->evidence_wait_left -= clock_now() - began;
    return is_done;
}

static void for_each_stream(const struct attempt *attempt, void (*action)(struct stream *stream))
{
    for (int i = 0; attempt->workers && i < attempt->supervisor->spec->workers; i++)
        for (int channel = 0; channel < CHANNEL_COUNT; channel++)
            if (attempt->workers[i].streams[channel])
                action(attempt->workers[i].streams[channel]);
}

void attempt_close(struct attempt *attempt)
{
    attempt->on_error = NULL;
    /* All are drained first, so that closing one does not break off another's last line. */
    for_each_stream(attempt, stream_drain);
    for (int i = 0; i < attempt->started; i++) {
        const struct worker_plan *plan = &attempt->plan->workers[i];
        close_streams(&attempt->workers[i]);
        server_report_free(&attempt->workers[i].report);
        unlink(plan->heartbeat);
        if (plan->error_copy)
            error_file_copy(attempt->supervisor->writes, plan->error_file, plan->error_copy);
    }
    standbys_follow(attempt->supervisor->standbys, NULL);
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        logfile_close(attempt->filters[channel].log);
    plan_free(attempt->plan);

    arena_free(&attempt->arena);
    *attempt = (struct attempt){.supervisor = attempt->supervisor};
}

enum completion attempt_completion(const struct attempt *attempt)
{
    int trainers = spec_trainers(attempt->supervisor->spec);
    int finished = 0;
    for (int i = 0; i < trainers && i < attempt->started; i++)
        finished += attempt->ends[i].order > 0 && !worker_failed(&attempt->ends[i]);
    return finished == 0         ? COMPLETION_NONE
           : finished < trainers ? COMPLETION_FINISHING
                                 : COMPLETION_TRAINED;
}

void attempt_set_remote_failure(struct attempt *attempt, enum failure_kind trouble)
{
    if (!attempt->remote_failure)
        attempt->remote_failure_at = clock_now();
    attempt->remote_failure = trouble;
}

const char *attempt_format_ranks(struct attempt *attempt, const struct bitset *local_ranks)
{
    struct strlist ranks = {0};
    for (int i = -1; (i = bitset_next(local_ranks, i + 1)) >= 0;)
        strlist_add(&attempt->arena, &ranks,
                    arena_printf(&attempt->arena, "%d", attempt->generation->ranks[i]));
    return ranges_tidy(&attempt->arena, strlist_join(&attempt->arena, &ranks, ","));
}

void attempt_resize_terminals(const struct attempt *attempt)
{
    for_each_stream(attempt, stream_resize);
}

static void note_activity(struct time_span *activity, millis first, millis last)
{
    if (first && (!activity->first || first < activity->first))
        activity->first = first;
    activity->last = clock_later(activity->last, last);
}

struct worker_activity attempt_activity(const struct attempt *attempt, int first, int count)
{
    struct worker_activity signs = {0};
    for (int i = first; i < first + count; i++) {
        struct stream *const *streams = attempt->workers[i].streams;
        struct heartbeat_summary beats;
        for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
            if (!streams[channel])
                continue;
            note_activity(&signs.output, streams[channel]->began_at,
                          progress_filter_last(&streams[channel]->progress));
            signs.held_at = clock_later(signs.held_at, stream_held_at(streams[channel]));
        }
        struct sections sections;
        attempt_read_sections(attempt, i, &sections);
        signs.section_changed_at = clock_later(signs.section_changed_at, sections.changed_at);
        signs.expects_heartbeats |= sections.expects_beats;
        if (!heartbeats_read(attempt->plan->workers[i].heartbeat, &beats))
            continue;
        if (beats.last_at >= signs.heartbeats.last)
            signs.latest = beats;
        note_activity(&signs.heartbeats, beats.first_at, beats.last_at);
    }
    return signs;
}

int attempt_rank_of_session(const struct attempt *attempt, pid_t session)
{
    for (int i = 0; i < attempt->started; i++)
        if (attempt->workers[i].pid == session)
            return i;
    return -1;
}

static bool is_workers_session(pid_t session, const void *attempt)
{
    return attempt_rank_of_session(attempt, session) >= 0;
}

struct process_list attempt_processes(const struct attempt *attempt, struct arena *arena)
{
    return proctree_list_sessions(arena, is_workers_session, attempt);
}

millis worker_last_output_at(const struct worker *worker)
{
    millis last = 0;
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        if (worker->streams[channel])
            last = clock_later(last, worker->streams[channel]->active_at);
    return last;
}

struct traceback *worker_traceback(const struct worker *worker)
{
    struct traceback *latest = NULL;
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        struct scanned_output *output = worker->outputs[channel];
        struct traceback *found = output ? traceback_find(&output->scanner.tracebacks) : NULL;
        if (found && (!latest || found->is_confirmed ||
                      (!latest->is_confirmed && found->printed_at >= latest->printed_at)))
            latest = found;
    }
    return latest;
}

void attempt_read_sections(const struct attempt *attempt, int local_rank, struct sections *sections)
{
    sections_read(attempt->plan->workers[local_rank].heartbeat, attempt->workers[local_rank].pid,
                  sections);
}

millis attempt_section_progress_at(const struct attempt *attempt, int local_rank,
                                   const struct sections *sections)
{
    struct heartbeat_summary beats;
    heartbeats_read(attempt->plan->workers[local_rank].heartbeat, &beats);
    const struct section *innermost = sections_innermost(sections);
    return clock_later(clock_later(beats.last_at, sections->changed_at),
                       innermost ? innermost->began_at : 0);
}
