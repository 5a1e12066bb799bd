#include "supervise/failure/collect.h"

#include "base/text.h"
#include "observe/stacks/comparison.h"
#include "rendezvous/member.h"

#include <signal.h>
#include <stdio.h>
#include <string.h>

enum {
    /* So that the report fits in a message, however its lines are escaped. */
    MAX_QUOTE_BYTES = 8192,
    MAX_OTHER_ERROR_BYTES = 400,
    MAX_OTHER_ERRORS = 128,
    MAX_CHECKED_LOGS = 16,
};

static struct logfile *error_log(const struct worker *worker)
{
    return worker->streams[worker->streams[CHANNEL_STDERR] ? CHANNEL_STDERR : CHANNEL_STDOUT]->log;
}

static const char *save_last_output(struct attempt *attempt, int local_rank)
{
    const struct plan *plan = attempt->plan;
    if (text_equal(plan->dirs->own, plan->spec->temp_dir))
        return NULL;
    const char *path = arena_printf(&attempt->arena, "%s/last-output.%d.%d.log", plan->dirs->own,
                                    plan->generation->number, plan->workers[local_rank].rank);
    struct file_queue *queue = attempt->supervisor->writes;
    int earlier_failures = file_queue_failures(queue);
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        const struct stream *stream = attempt->workers[local_rank].streams[channel];
        bool truncates = channel == CHANNEL_STDOUT; /* a report may name one worker twice */
        if (stream)
            file_queue_write_file(queue, path, tail_text(&stream->tail, &attempt->arena), truncates,
                                  0666);
    }
    attempt_await_files(attempt, queue);
    return file_queue_failures(queue) == earlier_failures ? path : NULL;
}

/* Waits for the worker's log to be written, and if that has gaps, saves its last output instead. */
static const char *checked_log(struct attempt *attempt, int local_rank)
{
    struct logfile *log = error_log(&attempt->workers[local_rank]);
    if (log)
        attempt_await_files(attempt, attempt->supervisor->writes);
    if (log && !logfile_state(log).has_gaps)
        return logfile_path(log);
    const char *saved = save_last_output(attempt, local_rank);
    return saved ? saved : logfile_path(log);
}

static struct worker_id identify(struct attempt *attempt, struct arena *arena, int local_rank,
                                 bool checks_log)
{
    const struct worker *worker = &attempt->workers[local_rank];
    const struct job_spec *spec = attempt->plan->spec;
    const char *log =
        checks_log ? checked_log(attempt, local_rank) : logfile_path(error_log(worker));
    /* The temporary directory is gone by the time that the user looks. */
    if (log && text_starts(log, arena_printf(arena, "%s/", spec->temp_dir)))
        log = NULL;
    return (struct worker_id){
        .rank = attempt->plan->workers[local_rank].rank,
        .local_rank = local_rank,
        .node_rank = attempt->generation->node_rank,
        .host = spec->host,
        .pid = worker->pid,
        .log = log ? arena_strdup(arena, log) : NULL,
    };
}

static struct failure_cause describe_end(struct attempt *attempt, struct arena *arena,
                                         int local_rank, enum failure_reason reason)
{
    const struct worker *worker = &attempt->workers[local_rank];
    const struct worker_end *end = &attempt->ends[local_rank];
    return (struct failure_cause){
        .worker =
            identify(attempt, arena, local_rank, attempt->remote_failure || attempt->has_failure),
        .reason = reason,
        .exit_code = end->exit_code,
        .signal = end->signal,
        .oom_kills = worker->oom_kills > 0 ? (int)worker->oom_kills : 0,
        .peak_memory = worker->peak_memory,
        .was_stopped = end->had_raised,
    };
}

static const char *copy_at_most(struct arena *arena, const char *text, size_t max_length)
{
    return text ? arena_strndup(arena, text, strnlen(text, max_length)) : NULL;
}

static void add_cause(struct attempt *attempt, struct arena *arena, int local_rank, bool is_hung,
                      struct node_failure *node)
{
    const struct generation *generation = attempt->generation;
    const struct worker *worker = &attempt->workers[local_rank];
    const struct worker_end *end = &attempt->ends[local_rank];
    /* A time-out that a lone worker raises does not explain its hang. */
    bool has_peers = attempt->started > 1 || generation->nodes > 1 || is_hung;
    enum failure_reason reason = worker_failure_reason(end, has_peers);
    int status = worker_failure_status(end);
    millis failed_at = reason == REASON_STUCK_RAISING ? end->began_by : worker->ended_at;
    /* A wrapper script reports its child's death as this status too. */
    if (status == STATUS_SIGNAL_BASE + SIGKILL && worker->oom_kills > 0)
        reason = attempt->oom.whole_machine ? REASON_LIKELY_OUT_OF_MEMORY : REASON_OUT_OF_MEMORY;

    node->evidence = worker_evidence(end);
    node->failure = (struct failure){
        .attempt = generation->number,
        .seconds = clock_seconds((failed_at ? failed_at : clock_now()) - attempt->started_at),
        .status = status,
        .nodes = generation->nodes,
        .roles = generation->roles,
        .cause = describe_end(attempt, arena, local_rank, reason),
        .quoted_rank = attempt->plan->workers[local_rank].rank,
    };
    struct failure_cause *cause = &node->failure.cause;
    const struct strlist *excerpt = &end->diagnosis.excerpt;
    cause->exception = copy_at_most(arena, end->diagnosis.exception, MAX_QUOTE_BYTES);
    for (int i = 0; i < excerpt->count; i++)
        strlist_add(arena, &cause->lines, copy_at_most(arena, excerpt->items[i], MAX_QUOTE_BYTES));
}

/* A victim's broken connection may not have been to a peer, so its error is worth showing. */
static bool has_error_to_show(const struct worker_end *end)
{
    enum worker_fate fate = worker_fate(end);
    return fate == FATE_ALSO_FAILED ||
           (fate == FATE_FOLLOWED && end->diagnosis.exception &&
            end->diagnosis.symptom == SYMPTOM_CONNECTION && (!end->sent_signal || end->had_raised));
}

static void add_other_ranks(struct attempt *attempt, struct arena *arena, int cause,
                            struct failure *failure)
{
    struct bitset by_fate[FATE_COUNT] = {0};
    struct failure_error_groups errors = {0};
    for (int i = 0; i < attempt->started; i++) {
        const struct worker_end *end = &attempt->ends[i];
        if (i == cause)
            continue;
        bitset_add(&by_fate[worker_fate(end)], i);
        const char *exception = errors.count < MAX_OTHER_ERRORS ? end->diagnosis.exception : NULL;
        if (has_error_to_show(end))
            failure_errors_add(&errors, arena_printf(arena, "%d", attempt->generation->ranks[i]),
                               copy_at_most(arena, exception, MAX_OTHER_ERROR_BYTES));
    }
    failure_errors_finish(&errors, arena, failure);
    failure->followed = arena_strdup(arena, attempt_format_ranks(attempt, &by_fate[FATE_FOLLOWED]));
    failure->also_failed =
        arena_strdup(arena, attempt_format_ranks(attempt, &by_fate[FATE_ALSO_FAILED]));
    failure->stopped = arena_strdup(arena, attempt_format_ranks(attempt, &by_fate[FATE_STOPPED]));
}

static const struct collective_sequence *sequence_of(const struct worker *worker)
{
    for (int channel = CHANNEL_COUNT - 1; channel >= 0; channel--)
        if (worker->outputs[channel] && worker->outputs[channel]->scanner.sequence.is_known)
            return &worker->outputs[channel]->scanner.sequence;
    return NULL;
}

/* A rank that comes late to a collective finds its peers gone, and looks like their victim. */
static bool failed_after_time_out(const struct attempt *attempt, const struct node_failure *node,
                                  int local_rank)
{
    const struct main_thread_reading *main = &attempt->workers[local_rank].main;
    millis timed_out_at =
        attempt->remote_failure == FAILURE_LATE_PEER ? attempt->remote_failure_at : NEVER;
    if (node->failure.cause.reason == REASON_TIMED_OUT)
        timed_out_at = clock_earlier(timed_out_at, node->evidence.began_by);
    return attempt->ends[local_rank].diagnosis.symptom == SYMPTOM_PEER_LOST && main->process &&
           main->process_at >= timed_out_at;
}

static void add_stack(const struct attempt *attempt, struct arena *arena, int local_rank,
                      struct suspect_candidate *candidate)
{
    struct arena scratch = {0};
    struct buffer where = {0};
    json_t *ranks = json_pack("[O]", attempt->workers[local_rank].main.process);
    struct rank_group group =
        rank_groups_build(&scratch, ranks, &attempt->generation->roles).items[0];
    if (group.kind < STACK_OUTSIDE)
        candidate->suspicion = SUSPICION_STUCK;
    else if (group.kind == STACK_OUTSIDE)
        candidate->suspicion = SUSPICION_OUTSIDE;
    else
        candidate->suspicion = group.kind >= STACK_WAITING ? SUSPICION_WAITING : SUSPICION_UNKNOWN;
    if (group.stack.count > 0 || candidate->suspicion == SUSPICION_STUCK)
        rank_group_format_state(&where, &group, true);
    candidate->where = text_trim(buffer_finish(&where, arena));
    json_decref(ranks);
    arena_free(&scratch);
}

static void add_candidates(struct attempt *attempt, struct arena *arena, int cause,
                           struct node_failure *node)
{
    int count =
        attempt->started < MAX_CANDIDATES_PER_NODE ? attempt->started : MAX_CANDIDATES_PER_NODE;
    int checked_logs = 0;
    node->candidates = arena_alloc(arena, (size_t)count, sizeof *node->candidates);
    for (int i = 0; i < count; i++) {
        const struct collective_sequence *sequence = sequence_of(&attempt->workers[i]);
        bool was_stopped = i != cause && worker_fate(&attempt->ends[i]) == FATE_STOPPED;
        bool was_running = was_stopped || failed_after_time_out(attempt, node, i);
        if (!was_running && !sequence)
            continue;
        struct suspect_candidate *candidate = &node->candidates[node->candidate_count++];
        candidate->was_stopped = was_stopped;
        candidate->suspicion = was_running ? SUSPICION_UNKNOWN : SUSPICION_WAITING;
        if (attempt->workers[i].main.process && (was_running || !sequence_is_waiting(sequence)))
            add_stack(attempt, arena, i, candidate);
        if (sequence) {
            /* A log line that names no group means the default one. */
            candidate->group = arena_strdup(arena, *sequence->group ? sequence->group : "0");
            candidate->entered = sequence->entered;
            candidate->completed = sequence->completed;
        }
        bool checks_log = (checked_logs == 0 || candidate->suspicion != SUSPICION_WAITING) &&
                          checked_logs < MAX_CHECKED_LOGS;
        checked_logs += checks_log;
        candidate->worker = identify(attempt, arena, i, checks_log);
    }
}

struct node_report failure_collect(struct attempt *attempt, struct arena *arena,
                                   struct error_source *source, bool is_hung)
{
    struct node_failure *node = arena_alloc(arena, 1, sizeof *node);
    int cause =
        worker_find_cause(attempt->ends, attempt->started, attempt->remote_failure || is_hung);
    int early_exit = worker_find_early_exit(attempt->ends, attempt->started);
    const char *error_file = cause < 0 ? NULL : attempt->plan->workers[cause].error_file;
    source->rank = error_file ? attempt->generation->ranks[cause] : -1;
    snprintf(source->error_file, sizeof source->error_file, "%s", error_file ? error_file : "");

    if (cause >= 0)
        add_cause(attempt, arena, cause, is_hung, node);
    add_other_ranks(attempt, arena, cause, &node->failure);
    /* With only victims to go by, the coordinator looks for an early exit, then for suspects. */
    bool has_only_victims = cause >= 0 ? failure_is_unexplained(&node->failure)
                                       : attempt->remote_failure == FAILURE_LOST_PEER ||
                                             attempt->remote_failure == FAILURE_LATE_PEER;
    if (early_exit >= 0 && (has_only_victims || attempt->generation->nodes > 1))
        node->early_exit = describe_end(attempt, arena, early_exit, REASON_LEFT_EARLY);
    else if (has_only_victims)
        add_candidates(attempt, arena, cause, node);

    /* Last, since the rest may have waited for files. */
    millis now = clock_now();
    node->evidence.began_after -= now;
    node->evidence.began_by -= now;
    const struct member *member = attempt->supervisor->member;
    return (struct node_report){.failure = node,
                                .server_restarts = attempt->server_restarts,
                                .recent_server_restarts =
                                    recent_restarts_export(&member->recent_server_restarts, now)};
}
