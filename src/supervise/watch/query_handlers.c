#include "supervise/watch/query_handlers.h"

#include "base/text.h"
#include "supervise/output/log_index.h"
#include "supervise/runner.h"
#include "supervise/standby/standbys.h"
#include "supervise/watch/progress.h"
#include "supervise/watch/stack_reading.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Escaping at most doubles it. */
    MAX_EVENT_CHUNK_BYTES = MAX_QUERY_REPLY_BYTES / 2 - 1024
};

static enum run_state state_of_node(const struct runner *runner, const struct member *member)
{
    if (member->state == MEMBER_RUNNING && runner->fsm.is_suspended)
        return RUN_SUSPENDED;
    if (member->state == MEMBER_RUNNING)
        return runner_fsm_is_healthy(&runner->fsm) ? RUN_RUNNING : RUN_STOPPING;
    if (*member->quarantine_reason)
        return RUN_SET_ASIDE;
    if (member->state == MEMBER_ENDED)
        return runner->fsm.attempt.signal ? RUN_STOPPING : RUN_FINISHED;
    if (member->state >= MEMBER_CHECKING)
        return RUN_STARTING;
    return member->is_spare && member->is_admitted ? RUN_SPARE : RUN_WAITING;
}

/* NAN for 0, which is never. */
static double seconds_since(millis at)
{
    return at ? clock_seconds(clock_later(clock_now() - at, 0)) : NAN;
}

/* Of the worker's whole session, data loaders and all. */
static void add_usage(struct rank_status *rank, const struct process_list *processes)
{
    millis cpu_time = 0;
    rank->memory_bytes = 0;
    for (int i = 0; i < processes->count; i++) {
        const struct process *process = &processes->items[i];
        if (process->session != rank->pid)
            continue;
        cpu_time += process->cpu_time;
        /* A forked child shares most of its pages with its parent. */
        const char *measure = process->only_forked ? "RssShmem:" : "VmRSS:";
        rank->memory_bytes += process_read_number(process->pid, "status", measure) * 1024;
        if (rank->state == RANK_EXITED)
            continue;
        if (process->state == 'T')
            rank->state = RANK_STOPPED;
        else if (process->state == 'D' && process->pid == rank->pid)
            rank->state = RANK_UNINTERRUPTIBLE;
    }
    rank->cpu_seconds = clock_seconds(cpu_time);
}

static void add_section(struct arena *arena, struct rank_status *rank,
                        const struct attempt *attempt)
{
    struct sections sections;
    attempt_read_sections(attempt, rank->local_rank, &sections);
    const struct section *section = sections_innermost(&sections);
    if (!section)
        return;
    rank->section = arena_strdup(arena, section->name);
    rank->section_age = seconds_since(section->began_at);
    rank->section_timeout = section->timeout ? clock_seconds(section->timeout) : NAN;
}

static struct rank_status collect_rank(struct arena *arena, const struct attempt *attempt,
                                       const struct process_list *processes, int local_rank)
{
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    const struct worker *worker = &attempt->workers[local_rank];
    struct worker_activity activity = attempt_activity(attempt, local_rank, 1);
    struct rank_status rank = rank_status_unknown(arena);
    rank.rank = plan->rank;
    rank.local_rank = local_rank;
    rank.role = role_name(plan->role_rank.role);
    rank.index = plan->role_rank.index;
    rank.pid = worker->pid;
    rank.standby = standbys_state(attempt->supervisor->standbys, local_rank);
    rank.server = server_report_status(&worker->report, arena, clock_now());
    rank.output_age = seconds_since(worker_last_output_at(worker));
    if (activity.heartbeats.last) {
        rank.heartbeat_age = seconds_since(activity.heartbeats.last);
        rank.step = activity.latest.step;
        rank.steps_per_second = activity.latest.steps_per_second;
    }
    if (attempt_is_running(attempt, local_rank)) {
        rank.state = RANK_RUNNING;
        add_section(arena, &rank, attempt);
    } else {
        rank.state = RANK_EXITED;
        rank.exit_code = attempt->ends[local_rank].exit_code;
        rank.signal = attempt->ends[local_rank].signal;
    }
    add_usage(&rank, processes);
    return rank;
}

static void add_attempt(struct arena *arena, struct node_status *node,
                        const struct attempt *attempt)
{
    struct process_list processes = attempt_processes(attempt, arena);
    node->rank_count = attempt->started;
    node->ranks = arena_alloc(arena, (size_t)node->rank_count, sizeof *node->ranks);
    for (int i = 0; i < node->rank_count; i++) {
        node->ranks[i] = collect_rank(arena, attempt, &processes, i);
        node->restart_drops_updates |=
            server_report_restart_drops_updates(&attempt->workers[i].report);
    }
    node->has_servers = attempt->started > 0 && attempt->generation->roles.of[ROLE_SERVER] > 0;

    /* Progress as the watchdog counts it, but for this node alone. */
    struct worker_activity activity = attempt_activity(attempt, 0, attempt->started);
    struct hang_clock clock = {.output_at = activity.output.last,
                               .heartbeat_at = activity.heartbeats.last,
                               .section_at = activity.section_changed_at};
    node->progress_age = seconds_since(hang_clock_progress_at(&clock));
    node->section_change_age = seconds_since(activity.section_changed_at);
}

static void add_standbys(struct node_status *node, const struct supervisor_state *supervisor)
{
    node->standby_memory_bytes = standbys_memory_bytes(supervisor->standbys);
    node->standbys_ready = 0;
    for (int i = 0; i < supervisor->spec->workers; i++)
        node->standbys_ready += text_equal(standbys_state(supervisor->standbys, i), "ready");
}

struct node_status node_status_collect(void *context, struct arena *arena)
{
    struct runner *runner = context;
    const struct supervisor_state *supervisor = runner->supervisor;
    const struct job_spec *spec = supervisor->spec;
    const struct member *member = node_member(runner->node);
    struct node_status node = {
        .name = spec->name,
        .host = spec->host,
        .pid = supervisor->launcher,
        .node_rank = member->last.node_rank,
        .state = state_of_node(runner, member),
        .dir = supervisor->dirs->own,
        .standbys_ready = -1,
        .standby_memory_bytes = -1,
        .job_name = spec->job_name,
        .job_id = spec->job_id,
        .script = spec->command.script,
        .started = supervisor->started,
        .generation = member->last.generation,
        .nodes = member->last.nodes,
        .restarts = member->last.restarts + runner->attempt.server_restarts,
        .max_restarts = member->max_restarts,
        .stragglers = runner->watchdog.late,
        .straggler_count = runner->watchdog.late_count,
        .training_state = state_service_status(runner->states),
    };
    if (*member->quarantine_reason)
        node.why = member->quarantine_reason;
    else if (!member->is_admitted && *member->connect_error)
        node.why = member->connect_error;
    if (node.state == RUN_SET_ASIDE)
        node.node_rank = -1;
    add_attempt(arena, &node, &runner->attempt);
    if (supervisor->standbys)
        add_standbys(&node, supervisor);
    struct gpu_watch *gpus = runner_gpu_watch(runner);
    if (gpus)
        node.gpus = gpu_watch_usage(gpus, arena, &node.gpu_count);
    return node;
}

static json_t *answer_progress(struct runner *runner, const json_t *params)
{
    const struct attempt *attempt = &runner->attempt;
    struct worker_activity activity =
        attempt->started ? attempt_activity(attempt, 0, attempt->started) : runner->last_activity;
    millis paused_at = runner->fsm.is_suspended ? clock_now() : runner->fsm.resumed_at;
    watchdog_note_query(&runner->watchdog, params);
    return progress_to_json(attempt, &activity, paused_at,
                            json_object_get(params, "beats") != NULL);
}

/* The whole lines from this node's offset on. A query with no "offsets" gets only the name. */
static json_t *answer_events(const struct supervisor_state *supervisor, const json_t *params)
{
    const char *name = supervisor->spec->name;
    const json_t *offsets = json_object_get(params, "offsets");
    if (!offsets)
        return json_pack("{ss}", "name", name);
    json_int_t offset = json_integer_value(json_object_get(offsets, name));
    char *text = xcalloc(MAX_EVENT_CHUNK_BYTES + 1, 1);
    ssize_t length = pread(supervisor->events->copy, text, MAX_EVENT_CHUNK_BYTES, offset);
    char *newline = strrchr(text, '\n');
    if (newline) {
        newline[1] = '\0';
        offset += newline + 1 - text;
    } else if (length > 0) { /* a line that is too long to send is skipped */
        *text = '\0';
        offset += length;
    }
    json_t *answer =
        json_pack("{ss so so sI sb}", "name", name, "dir", json_text(supervisor->dirs->own), "text",
                  json_text(text), "offset", offset, "more", length == MAX_EVENT_CHUNK_BYTES);
    free(text);
    return answer;
}

struct deferred_answer {
    struct file_waiter waiter;
    json_t *answer;
    json_callback *reply;
    void *context;
};

static void on_writes_flushed(void *context, bool is_done)
{
    (void)is_done;
    struct deferred_answer *deferred = context;
    deferred->reply(deferred->context, deferred->answer);
    free(deferred);
}

/* The answer waits for queued writes, so that whoever has seen a state finds the events that led to
 * it on disk, unless the disk is slow. */
static void answer_status(struct runner *runner, json_callback *reply, void *reply_context)
{
    struct arena arena = {0};
    struct node_status status = node_status_collect(runner, &arena);
    struct deferred_answer *deferred = xcalloc(1, sizeof *deferred);
    *deferred =
        (struct deferred_answer){.waiter = {.callback = on_writes_flushed, .context = deferred},
                                 .answer = node_status_to_json(&status),
                                 .reply = reply,
                                 .context = reply_context};
    arena_free(&arena);
    file_queue_flush(runner->supervisor->writes, &deferred->waiter);
}

void query_handle(void *context, enum query_kind kind, const json_t *params, json_callback *reply,
                  void *reply_context)
{
    struct runner *runner = context;
    if (kind == QUERY_STACKS)
        stack_reading_start(&runner->attempt, reply, reply_context);
    else if (kind == QUERY_STATUS)
        answer_status(runner, reply, reply_context);
    else if (kind == QUERY_LOGS)
        log_index_query(runner->supervisor->log_index, params, reply, reply_context);
    else if (kind == QUERY_EVENTS)
        reply(reply_context, answer_events(runner->supervisor, params));
    else if (kind == QUERY_PROGRESS)
        reply(reply_context, answer_progress(runner, params));
    else
        reply(reply_context, json_object());
}
