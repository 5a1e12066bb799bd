#include "supervise/attempt.h"

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/range.h"
#include "base/signals.h"
#include "job/command.h"
#include "supervise/event_command.h"
#include "supervise/failure/error_file.h"
#include "supervise/output/log_index.h"
#include "supervise/spawn.h"
#include "supervise/standby/standbys.h"
#include "supervise/startup.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_LOOP_WAIT = 1000,
    /* A node stops its workers when six tenths of its lease have passed with no renewal. */
    LOOP_WAITS_IN_LEASE = 8,
    MAX_SURVIVORS_NAMED = 4,
};

static void record_first(struct attempt *attempt, bool *is_recorded, const char *what)
{
    if (*is_recorded || !attempt->generation)
        return;
    *is_recorded = true;
    events_add(attempt->supervisor->events, "attempt_progressed",
               json_pack("{si ss}", "attempt", attempt->generation->number, "first", what));
}

void attempt_note_heartbeat(struct attempt *attempt)
{
    record_first(attempt, &attempt->has_heartbeats, "heartbeat");
}

static void on_output(void *context, const char *data, size_t length)
{
    struct scanned_output *output = context;
    record_first(output->attempt, &output->attempt->has_output, "output");
    if (scanner_feed(&output->scanner, data, length, clock_now()) && output->attempt->on_error)
        output->attempt->on_error(output->attempt->error_context);
}

static void open_stream(struct attempt *attempt, const struct worker_plan *plan,
                        enum channel channel, int fd, bool is_first)
{
    const struct supervisor_state *supervisor = attempt->supervisor;
    const struct stream_plan *stream_plan = &plan->streams[channel];
    struct stream *stream =
        stream_open(supervisor->loop, (struct stream_request){.plan = stream_plan,
                                                              .channel = channel,
                                                              .display = supervisor->display,
                                                              .filter = &attempt->filters[channel],
                                                              .fd = fd});
    attempt->workers[plan->local_rank].streams[channel] = stream;
    struct scanned_output *output = xcalloc(1, sizeof *output);
    output->attempt = attempt;
    attempt->workers[plan->local_rank].outputs[channel] = output;
    stream->on_data = on_output;
    stream->data_context = output;
    stream->log =
        log_index_open(supervisor->log_index,
                       (struct log_request){.attempt = attempt->generation->number,
                                            .rank = plan->rank,
                                            .channel = channel,
                                            .name = attempt_worker_name(attempt, plan->local_rank),
                                            .path = stream_plan->path,
                                            .truncate = is_first && stream_plan->truncate});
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
    worker->main = (struct main_thread_reading){.read_at = clock_now()};
}

/* Its logs are opened only once it runs, so that a program that cannot start empties none. Until
 * then the process that it replaces keeps its streams too, for the report. */
static bool start_worker(struct attempt *attempt, int local_rank, bool is_first)
{
    const struct supervisor_state *supervisor = attempt->supervisor;
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    struct arena scratch = {0};
    struct env env = env_layer(&scratch, &attempt->shared, &plan->variables);
    startup_add_hooks(supervisor, &env);
    struct worker_process process = supervisor->standbys
                                        ? standbys_start_worker(supervisor->standbys, plan, &env)
                                        : spawn_worker(supervisor, plan, &env, NULL, 0);
    int reason = errno;
    arena_free(&scratch);
    errno = reason;
    if (process.pid < 0)
        return false;
    close_streams(&attempt->workers[local_rank]);
    attempt->workers[local_rank].pid = process.pid;
    attempt->workers[local_rank].ended_at = 0;
    attempt->ends[local_rank] =
        (struct worker_end){.is_helper = local_rank >= spec_trainers(supervisor->spec)};
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        if (process.outputs[channel] >= 0)
            open_stream(attempt, plan, (enum channel)channel, process.outputs[channel], is_first);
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

bool attempt_start(struct attempt *attempt, struct plan *plan, struct error *error)
{
    const struct supervisor_state *supervisor = attempt->supervisor;
    const struct job_spec *spec = supervisor->spec;
    *attempt = (struct attempt){.supervisor = supervisor,
                                .generation = plan->generation,
                                .plan = plan,
                                .started_at = clock_now(),
                                .oom = oom_count_now()};
    attempt->evidence_wait_left = attempt_wait_limit(attempt);
    attempt->workers =
        arena_alloc(&attempt->arena, (size_t)spec->workers, sizeof *attempt->workers);
    attempt->ends = arena_alloc(&attempt->arena, (size_t)spec->workers, sizeof *attempt->ends);
    attempt->shared = env_layer(&attempt->arena, &spec->inherited, &attempt->plan->variables);
    open_filters(attempt);
    standbys_set_plan(supervisor->standbys, attempt->plan);
    for (; attempt->started < spec->workers; attempt->started++) {
        if (!start_worker(attempt, attempt->started, true)) {
            command_exec_error(spec->command.path, errno, error);
            return false;
        }
    }
    return true;
}

bool attempt_restart_worker(struct attempt *attempt, int local_rank)
{
    bool had_exited = !attempt_is_running(attempt, local_rank);
    if (!start_worker(attempt, local_rank, false))
        return false;
    attempt->exited -= had_exited;
    return true;
}

static void record_exit(struct attempt *attempt, int local_rank, int wait_status)
{
    struct worker *worker = &attempt->workers[local_rank];
    struct worker_end *end = &attempt->ends[local_rank];
    worker->ended_at = clock_now();
    end->order = ++attempt->exited;
    /* Its own exit says more than what was seen of it before, but cannot undo a failure. */
    if (!end->sent_signal && (wait_status != 0 || !end->is_overdue))
        end->had_raised = end->may_have_raised = false;
    end->signal = WIFSIGNALED(wait_status) ? WTERMSIG(wait_status) : 0;
    end->exit_code = WIFEXITED(wait_status) ? WEXITSTATUS(wait_status) : 0;
    events_add(attempt->supervisor->events, "worker_exited",
               json_pack("{si si si si si}", "attempt", attempt->generation->number, "rank",
                         attempt->plan->workers[local_rank].rank, "pid", (int)worker->pid,
                         "exit_code", end->exit_code, "signal", end->signal));
}

static bool replace_standby(struct attempt *attempt, int local_rank)
{
    if (!attempt_restart_worker(attempt, local_rank))
        return false;
    events_add(attempt->supervisor->events, "worker_replaced",
               json_pack("{si si si}", "attempt", attempt->generation->number, "rank",
                         attempt->plan->workers[local_rank].rank, "pid",
                         (int)attempt->workers[local_rank].pid));
    return true;
}

static int find_running_worker(const struct attempt *attempt, pid_t pid)
{
    for (int i = 0; i < attempt->started; i++)
        if (attempt->workers[i].pid == pid && attempt_is_running(attempt, i))
            return i;
    return -1;
}

int attempt_reap(struct attempt *attempt, bool replaces_standbys)
{
    struct standbys *standbys = attempt->supervisor->standbys;
    int wait_status;
    struct rusage usage;
    for (pid_t pid; (pid = wait4(-1, &wait_status, WNOHANG | __WALL, &usage)) > 0;) {
        standbys_note_exit(standbys, pid, wait_status);
        event_command_note_exit(attempt->supervisor->event_command, pid, wait_status);
        int local_rank = find_running_worker(attempt, pid);
        if (local_rank < 0)
            continue;
        attempt->workers[local_rank].peak_memory = usage.ru_maxrss * 1024LL;
        bool was_taking_over = standbys_note_worker_exit(standbys, local_rank, wait_status);
        if (was_taking_over && replaces_standbys && replace_standby(attempt, local_rank))
            continue;
        record_exit(attempt, local_rank, wait_status);
        return local_rank;
    }
    return -1;
}

void attempt_warn_of_stopped_workers(struct attempt *attempt)
{
    for (int i = 0; i < attempt->started; i++) {
        pid_t pid = attempt->workers[i].pid;
        siginfo_t stop = {0};
        if (attempt_is_running(attempt, i))
            waitid(P_PID, (id_t)pid, &stop, WSTOPPED | WNOHANG);
        if (stop.si_pid)
            log_warning("%s was stopped by %s; 'kill -CONT %d' lets it go on",
                        attempt_worker_name(attempt, i), signal_name(stop.si_status), (int)pid);
    }
}

static bool parent_catches(const struct process_list *tree, const struct process *child, int signal)
{
    for (int i = 0; i < tree->count; i++)
        if (tree->items[i].pid == child->parent)
            return process_catches(&tree->items[i], signal);
    return false;
}

void attempt_forward_signal(const struct attempt *attempt, int signal)
{
    struct arena arena = {0};
    struct process_list tree = attempt_processes(attempt, &arena);
    struct bitset signalled = {0};
    for (int i = 0; i < tree.count; i++) {
        const struct process *process = &tree.items[i];
        int local_rank = attempt_rank_of_session(attempt, process->session);
        if (local_rank >= 0 && process_catches(process, signal) &&
            !parent_catches(&tree, process, signal)) {
            kill(process->pid, signal);
            bitset_add(&signalled, local_rank);
        }
    }
    for (int i = 0; i < attempt->started; i++)
        if (attempt_is_running(attempt, i) && !bitset_has(&signalled, i) &&
            !attempt->ends[i].is_helper)
            kill(attempt->workers[i].pid, signal);
    arena_free(&arena);
}

millis attempt_wait_limit(const struct attempt *attempt)
{
    const struct rdzv_config *rdzv = &attempt->supervisor->spec->rdzv;
    if (rdzv->mode == RDZV_NONE)
        return MAX_LOOP_WAIT;
    return clock_earlier(MAX_LOOP_WAIT, rdzv->node_timeout / LOOP_WAITS_IN_LEASE);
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
    standbys_set_plan(attempt->supervisor->standbys, NULL);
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

void attempt_set_remote_failure(struct attempt *attempt, enum failure_kind failure)
{
    if (!attempt->remote_failure)
        attempt->remote_failure_at = clock_now();
    attempt->remote_failure = failure;
}

const char *attempt_format_ranks(struct attempt *attempt, const struct bitset *local_ranks)
{
    struct strlist ranks = {0};
    for (int i = -1; (i = bitset_next(local_ranks, i + 1)) >= 0;)
        strlist_add(&attempt->arena, &ranks,
                    arena_printf(&attempt->arena, "%d", attempt->generation->ranks[i]));
    return ranges_normalize(&attempt->arena, strlist_join(&attempt->arena, &ranks, ","));
}

const char *attempt_worker_name(struct attempt *attempt, int local_rank)
{
    return role_rank_name(&attempt->arena, attempt->plan->workers[local_rank].role_rank);
}

const char *attempt_describe_survivors(struct attempt *attempt)
{
    struct bitset running = {0};
    for (int i = 0; i < attempt->started; i++)
        if (attempt_is_running(attempt, i) && attempt->ends[i].sent_signal != SIGKILL)
            bitset_add(&running, i);
    const char *ranks = roles_format_ranks(&attempt->arena, &attempt->generation->roles,
                                           attempt_format_ranks(attempt, &running));
    if (ranks)
        return ranks;
    struct process_list tree = proctree_list(&attempt->arena);
    struct buffer text = {0};
    for (int i = 0; i < tree.count && i < MAX_SURVIVORS_NAMED; i++)
        buffer_printf(&text, "%spid %d (%s%s)", i ? ", " : "", (int)tree.items[i].pid,
                      tree.items[i].name,
                      tree.items[i].state == 'D' ? ", stuck in the kernel" : "");
    if (tree.count > MAX_SURVIVORS_NAMED)
        buffer_printf(&text, " and %d more", tree.count - MAX_SURVIVORS_NAMED);
    return text.length ? buffer_finish(&text, &attempt->arena) : "the workers' children";
}

void attempt_hide_termination(const struct attempt *attempt)
{
    for_each_stream(attempt, stream_hide_termination);
}

void attempt_resize_terminals(const struct attempt *attempt)
{
    for_each_stream(attempt, stream_resize);
}

static void extend_span(struct time_span *span, millis first, millis last)
{
    if (first && (!span->first || first < span->first))
        span->first = first;
    span->last = clock_later(span->last, last);
}

struct worker_activity attempt_activity(const struct attempt *attempt, int first, int count)
{
    struct worker_activity activity = {0};
    for (int i = first; i < first + count; i++) {
        struct stream *const *streams = attempt->workers[i].streams;
        struct heartbeat_summary beats;
        for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
            if (!streams[channel])
                continue;
            extend_span(&activity.output, streams[channel]->began_at,
                        progress_filter_last(&streams[channel]->progress));
            activity.held_at = clock_later(activity.held_at, stream_held_at(streams[channel]));
        }
        struct sections sections;
        attempt_read_sections(attempt, i, &sections);
        activity.section_changed_at = clock_later(activity.section_changed_at, sections.changed_at);
        activity.expects_heartbeats |= sections.expects_beats;
        activity.has_unnumbered_heartbeats |= sections.has_unnumbered_beats;
        if (!heartbeats_read(attempt->plan->workers[i].heartbeat, &beats))
            continue;
        if (beats.last_at >= activity.heartbeats.last)
            activity.latest = beats;
        extend_span(&activity.heartbeats, beats.first_at, beats.last_at);
    }
    return activity;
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
