#include "supervise/failure/collect.h"

#include "base/json.h"
#include "base/text.h"
#include "rendezvous/findings.h"
#include "rendezvous/suspects.h"
#include "supervise/failure/examination.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* So that the findings fit in a message, however their lines are escaped. */
    MAX_QUOTE = 8192,
    MAX_OTHER_ERROR = 400,
    MAX_OTHER_ERRORS = 128,
    MAX_CANDIDATES = 512,
    MAX_SAVED_OUTPUTS = 16,
};

static const struct stream *error_stream(const struct worker *worker)
{
    return worker->streams[worker->streams[CHANNEL_STDERR] ? CHANNEL_STDERR : CHANNEL_STDOUT];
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
        bool is_first = channel == CHANNEL_STDOUT; /* the findings may name one worker twice */
        if (stream)
            file_queue_write_file(queue, path, tail_text(&stream->tail, &attempt->arena), is_first,
                                  0666);
    }
    attempt_await_files(attempt, queue);
    return file_queue_failures(queue) == earlier_failures ? path : NULL;
}

/* The log that has the worker's standard error, if it is whole as far as is known. */
static const char *log_of(struct attempt *attempt, int local_rank)
{
    struct logfile *log = error_stream(&attempt->workers[local_rank])->log;
    if (log)
        attempt_await_files(attempt, attempt->supervisor->writes);
    if (log && !logfile_state(log).has_gaps)
        return logfile_path(log);
    const char *saved = save_last_output(attempt, local_rank);
    return saved ? saved : logfile_path(log);
}

static const char *reason_name(const struct attempt *attempt, const struct verdict *verdict)
{
    static const char *const names[] = {
        [REASON_EXIT] = "exit",
        [REASON_STUCK_RAISING] = "stuck_raising",
        [REASON_LEFT_EARLY] = "left_early",
        [REASON_LOST_PEER] = "lost_peer",
        [REASON_TIMED_OUT] = "timed_out",
    };
    /* A wrapper script reports its child's death as this status too. */
    if (verdict->status == STATUS_SIGNAL_BASE + SIGKILL &&
        attempt->workers[verdict->cause].oom_kills > 0)
        return attempt->oom.whole_machine ? "likely_out_of_memory" : "out_of_memory";
    return names[verdict->reason];
}

static json_t *describe_worker(struct attempt *attempt, int local_rank, const char *reason)
{
    const struct worker *worker = &attempt->workers[local_rank];
    const struct worker_end *end = &attempt->ends[local_rank];
    return json_pack("{si si si so si ss si si sI so}", "rank",
                     attempt->plan->workers[local_rank].rank, "local_rank", local_rank, "node_rank",
                     attempt->generation->node_rank, "host", json_text(attempt->plan->spec->host),
                     "pid", (int)worker->pid, "reason", reason, "exit_code", end->exit_code,
                     "signal", end->signal, "oom_kills",
                     (json_int_t)(worker->oom_kills > 0 ? worker->oom_kills : 0), "log",
                     json_text(attempt->remote_failure || attempt->has_failure
                                   ? log_of(attempt, local_rank)
                                   : logfile_path(error_stream(worker)->log)));
}

static json_t *quote(struct attempt *attempt, const char *line)
{
    return json_text(line ? arena_strndup(&attempt->arena, line, strnlen(line, MAX_QUOTE)) : NULL);
}

static json_t *describe_cause(struct attempt *attempt, const struct verdict *verdict)
{
    const struct diagnosis *diagnosis = &attempt->ends[verdict->witness].diagnosis;
    json_t *cause = describe_worker(attempt, verdict->cause, reason_name(attempt, verdict));
    json_t *lines = json_array();
    for (int i = 0; i < diagnosis->excerpt.count; i++)
        json_array_append_new(lines, quote(attempt, diagnosis->excerpt.items[i]));
    json_object_set_new(cause, "exception", quote(attempt, diagnosis->exception));
    json_object_set_new(cause, "lines", lines);
    if (attempt->workers[verdict->cause].peak_memory > 0)
        json_object_set_new(cause, "peak_memory",
                            json_integer(attempt->workers[verdict->cause].peak_memory));
    if (attempt->ends[verdict->cause].had_raised)
        json_object_set_new(cause, "was_stopped", json_true());
    return cause;
}

static bool has_own_error(const struct attempt *attempt, const struct verdict *verdict, int rank)
{
    const struct diagnosis *diagnosis = &attempt->ends[rank].diagnosis;
    return bitset_has(&verdict->also_failed, rank) ||
           (bitset_has(&verdict->followed, rank) && diagnosis->exception &&
            diagnosis->symptom == SYMPTOM_CONNECTION &&
            (!attempt->ends[rank].sent_signal || attempt->ends[rank].had_raised));
}

static json_t *describe_errors(struct attempt *attempt, const struct verdict *verdict)
{
    json_t *errors = json_array();
    for (int i = 0; i < attempt->started; i++) {
        if (!has_own_error(attempt, verdict, i))
            continue;
        const char *text = attempt->ends[i].diagnosis.exception;
        if (text)
            text = arena_strndup(&attempt->arena, text, strnlen(text, MAX_OTHER_ERROR));
        findings_add_error(errors,
                           arena_printf(&attempt->arena, "%d", attempt->generation->ranks[i]),
                           json_array_size(errors) < MAX_OTHER_ERRORS ? text : NULL);
    }
    return errors;
}

static const struct sequence *sequence_of(const struct worker *worker)
{
    for (int channel = CHANNEL_COUNT - 1; channel >= 0; channel--)
        if (worker->outputs[channel] && worker->outputs[channel]->scanner.sequence.is_known)
            return &worker->outputs[channel]->scanner.sequence;
    return NULL;
}

/* A rank that comes late to a collective finds its peers gone, and looks like their victim. */
static bool failed_after_time_out(const struct attempt *attempt, const struct verdict *verdict,
                                  int local_rank)
{
    const struct main_record *main = &attempt->workers[local_rank].main;
    millis timed_out_at =
        attempt->remote_failure == FAILURE_LATE_PEER ? attempt->remote_failure_at : NEVER;
    if (verdict->reason == REASON_TIMED_OUT)
        timed_out_at = clock_earlier(timed_out_at, verdict->evidence.began_by);
    return attempt->ends[local_rank].diagnosis.symptom == SYMPTOM_PEER_LOST && main->process &&
           main->process_at >= timed_out_at;
}

/* With only victims to go by, the coordinator picks the suspects from these. */
static json_t *describe_candidates(struct attempt *attempt, const struct verdict *verdict)
{
    json_t *candidates = json_array();
    for (int i = 0, saved = 0; i < attempt->started && i < MAX_CANDIDATES; i++) {
        const struct worker *worker = &attempt->workers[i];
        const struct sequence *sequence = sequence_of(worker);
        bool was_stopped = bitset_has(&verdict->stopped, i);
        bool has_stack = was_stopped || failed_after_time_out(attempt, verdict, i);
        if (!has_stack && !sequence)
            continue;
        json_t *candidate =
            json_pack("{si so si sb si}", "rank", attempt->plan->workers[i].rank, "host",
                      json_text(attempt->plan->spec->host), "pid", (int)worker->pid, "was_stopped",
                      was_stopped, "suspicion", has_stack ? SUSPICION_UNKNOWN : SUSPICION_WAITING);
        if (worker->main.process && (has_stack || !sequence_is_waiting(sequence)))
            examine_stack(attempt, i, candidate);
        if (sequence)
            json_object_update_new(candidate,
                                   json_pack("{so sI sI}", "group", json_text(sequence->group),
                                             "entered", (json_int_t)sequence->entered, "completed",
                                             (json_int_t)sequence->completed));
        bool is_likely = saved == 0 || json_get_int(candidate, "suspicion") != SUSPICION_WAITING;
        json_object_set_new(candidate, "log",
                            json_text(is_likely && saved++ < MAX_SAVED_OUTPUTS
                                          ? log_of(attempt, i)
                                          : logfile_path(error_stream(worker)->log)));
        json_array_append_new(candidates, candidate);
    }
    return candidates;
}

static bool is_unexplained(const struct attempt *attempt, const struct verdict *verdict)
{
    if (verdict->cause < 0)
        return attempt->remote_failure && attempt->remote_failure != FAILURE_OWN;
    return verdict->reason == REASON_LOST_PEER || verdict->reason == REASON_TIMED_OUT;
}

static void add_cause(json_t *findings, struct attempt *attempt, const struct verdict *verdict)
{
    millis failed_at = verdict->reason == REASON_STUCK_RAISING
                           ? verdict->evidence.began_by
                           : attempt->workers[verdict->witness].ended_at;
    json_object_update_new(
        findings,
        json_pack("{si sf si so si si so}", "attempt", attempt->generation->number, "seconds",
                  clock_seconds((failed_at ? failed_at : clock_now()) - attempt->started_at),
                  "status", verdict->status, "cause", describe_cause(attempt, verdict), "witness",
                  attempt->plan->workers[verdict->witness].rank, "nodes",
                  attempt->generation->nodes, "roles", roles_to_json(&attempt->generation->roles)));
}

static json_t *write_findings(struct attempt *attempt, const struct verdict *verdict)
{
    json_t *findings = json_object();
    if (verdict->cause >= 0)
        add_cause(findings, attempt, verdict);
    if (attempt->server_restarts > 0)
        json_object_set_new(findings, "revivals", json_integer(attempt->server_restarts));
    if (verdict->leaver >= 0 && attempt->generation->nodes > 1)
        json_object_set_new(findings, "leaver",
                            describe_worker(attempt, verdict->leaver, "left_early"));
    if (is_unexplained(attempt, verdict))
        json_object_set_new(findings, "candidates", describe_candidates(attempt, verdict));
    json_object_update_new(
        findings, json_pack("{so ss ss ss}", "errors", describe_errors(attempt, verdict),
                            "followed", attempt_format_ranks(attempt, &verdict->followed),
                            "also_failed", attempt_format_ranks(attempt, &verdict->also_failed),
                            "stopped", attempt_format_ranks(attempt, &verdict->stopped)));
    if (verdict->cause >= 0) /* last, since the rest may have waited for files */
        findings_set_evidence(findings, &verdict->evidence, clock_now());
    return findings;
}

struct node_report failure_collect(struct attempt *attempt, struct arena *arena,
                                   struct witness *witness, bool is_hung)
{
    enum company company = attempt->remote_failure || is_hung ? COMPANY_IN_TROUBLE
                           : attempt->generation->nodes > 1   ? COMPANY_QUIET
                                                              : COMPANY_NONE;
    struct verdict verdict = verdict_reach(attempt->ends, attempt->started, company);
    const char *error_file =
        verdict.witness < 0 ? NULL : attempt->plan->workers[verdict.witness].error_file;
    witness->rank = error_file ? attempt->generation->ranks[verdict.witness] : -1;
    snprintf(witness->error_file, sizeof witness->error_file, "%s", error_file ? error_file : "");
    return (struct node_report){(int)verdict.evidence.claim, verdict.status,
                                json_finish(write_findings(attempt, &verdict), arena)};
}
