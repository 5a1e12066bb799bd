/* This node and its workers as they are now, for `longboat status` and for metrics. */
#include "supervise/watch/query_handlers.h"

#include "base/json.h"
#include "supervise/runner.h"
#include "supervise/standby/standbys.h"

static const char *state_of_node(const struct runner *runner, const struct member *member)
{
    if (member->state == MEMBER_RUNNING && runner->fsm.is_suspended)
        return "suspended";
    if (member->state == MEMBER_RUNNING)
        return runner_fsm_is_healthy(&runner->fsm) ? "running" : "stopping";
    if (*member->quarantine_reason)
        return "set_aside";
    if (member->state == MEMBER_ENDED)
        return runner->fsm.attempt.signal ? "stopping" : "finished";
    if (member->state >= MEMBER_CHECKING)
        return "starting";
    return member->is_spare && member->is_admitted ? "spare" : "waiting";
}

static json_t *seconds_since(millis at)
{
    return at ? json_real(clock_seconds(clock_later(clock_now() - at, 0))) : json_null();
}

/* Of the worker's whole session, data loaders and all. */
static json_t *describe_use(const struct process_list *processes, pid_t session, bool is_running)
{
    const char *state = is_running ? "running" : "exited";
    millis cpu_time = 0;
    long long memory = 0;
    for (int i = 0; i < processes->count; i++) {
        const struct process *process = &processes->items[i];
        if (process->session != session)
            continue;
        cpu_time += process->cpu_time;
        /* A forked child shares most of its pages with its parent. */
        memory += process_read_number(process->pid, "status",
                                      process->only_forked ? "RssShmem:" : "VmRSS:") *
                  1024;
        if (is_running && process->state == 'T')
            state = "stopped";
        else if (is_running && process->state == 'D' && process->pid == session)
            state = "uninterruptible";
    }
    return json_pack("{ss sf sI}", "state", state, "cpu_seconds", clock_seconds(cpu_time),
                     "memory_bytes", (json_int_t)memory);
}

static json_t *describe_progress(const struct attempt *attempt, int local_rank)
{
    struct worker_activity signs = attempt_activity(attempt, local_rank, 1);
    bool beats = signs.heartbeats.last != 0;
    return json_pack("{so so so so}", "step", beats ? json_integer(signs.latest.step) : json_null(),
                     "steps_per_second",
                     beats ? json_real(signs.latest.steps_per_second) : json_null(),
                     "heartbeat_age", seconds_since(signs.heartbeats.last), "output_age",
                     seconds_since(worker_last_output_at(&attempt->workers[local_rank])));
}

static json_t *describe_section(const struct attempt *attempt, int local_rank)
{
    struct sections sections;
    attempt_read_sections(attempt, local_rank, &sections);
    const struct section *section =
        attempt_is_running(attempt, local_rank) ? sections_innermost(&sections) : NULL;
    return json_pack(
        "{so so so so}", "section", json_text(section ? section->name : NULL), "section_age",
        seconds_since(section ? section->began_at : 0), "section_timeout",
        section && section->timeout ? json_real(clock_seconds(section->timeout)) : json_null(),
        "section_change_age", seconds_since(sections.changed_at));
}

/* As the watchdog counts it, but for this node alone. */
static json_t *progress_age(const struct attempt *attempt)
{
    struct worker_activity signs = attempt_activity(attempt, 0, attempt->started);
    struct hang_clock clock = {.output_at = signs.output.last,
                               .heartbeat_at = signs.heartbeats.last};
    for (int i = 0; i < attempt->started; i++) {
        struct sections sections;
        attempt_read_sections(attempt, i, &sections);
        clock.section_at = clock_later(clock.section_at, sections.changed_at);
    }
    return seconds_since(hang_clock_progress_at(&clock));
}

static json_t *describe_rank(const struct attempt *attempt, const struct process_list *processes,
                             int local_rank)
{
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    const struct worker_end *end = &attempt->ends[local_rank];
    pid_t pid = attempt->workers[local_rank].pid;
    json_t *rank =
        json_pack("{si si ss si si si si ss? so?}", "rank", plan->rank, "local_rank", local_rank,
                  "role", role_name(plan->role_rank.role), "index", plan->role_rank.index, "pid",
                  (int)pid, "exit_code", end->exit_code, "signal", end->signal, "standby",
                  standbys_state(attempt->supervisor->standbys, local_rank), "server",
                  server_report_describe(&attempt->workers[local_rank].report, clock_now()));
    json_object_update_new(rank,
                           describe_use(processes, pid, attempt_is_running(attempt, local_rank)));
    json_object_update_new(rank, describe_progress(attempt, local_rank));
    json_object_update_new(rank, describe_section(attempt, local_rank));
    return rank;
}

static json_t *describe_ranks(const struct attempt *attempt)
{
    struct arena arena = {0};
    struct process_list processes = attempt_processes(attempt, &arena);
    json_t *ranks = json_array();
    for (int i = 0; i < attempt->started; i++)
        json_array_append_new(ranks, describe_rank(attempt, &processes, i));
    arena_free(&arena);
    return ranks;
}

static json_t *describe_standbys(const struct supervisor_state *context)
{
    json_t *states = json_array();
    for (int i = 0; context->standbys && i < context->spec->workers; i++)
        json_array_append_new(states, json_string(standbys_state(context->standbys, i)));
    return states;
}

json_t *query_status(void *context)
{
    struct runner *runner = context;
    const struct job_spec *spec = runner->supervisor->spec;
    const struct member *member = node_member(runner->node);
    const struct last_generation *history = &member->last;
    struct gpu_watch *gpus = runner_gpu_watch(runner);
    const char *why = *member->quarantine_reason                       ? member->quarantine_reason
                      : !member->is_admitted && *member->connect_error ? member->connect_error
                                                                       : NULL;
    json_t *status = json_pack(
        "{ss ss so so so si so so sf so ss so si si si si si so so so so sb}", "name", spec->name,
        "dialect", spec->dialect->name, "log_dir", json_text(runner->supervisor->dirs->logs),
        "submission", json_text(spec->submission), "host", json_text(spec->host), "pid",
        (int)runner->supervisor->launcher, "job_id", json_text(spec->job_id), "script",
        json_text(spec->command.script), "started", runner->supervisor->started, "folder",
        json_text(runner->supervisor->dirs->own), "state", state_of_node(runner, member), "why",
        json_text(why), "generation", history->generation, "node_rank",
        *member->quarantine_reason && member->state != MEMBER_RUNNING ? -1 : history->node_rank,
        "nodes", history->nodes, "restarts", history->restarts + runner->attempt.server_restarts,
        "max_restarts", member->max_restarts, "ranks", describe_ranks(&runner->attempt), "standbys",
        describe_standbys(runner->supervisor), "late", watchdog_late_ranks(&runner->watchdog),
        "gpus", gpus ? gpu_watch_usage(gpus) : json_array(), "has_servers",
        runner->attempt.started > 0 && runner->attempt.generation->roles.of[ROLE_SERVER] > 0);
    json_object_set_new(status, "standby_memory_bytes",
                        runner->supervisor->standbys
                            ? json_integer(standbys_memory_bytes(runner->supervisor->standbys))
                            : json_null());
    json_object_set_new(status, "progress_age", progress_age(&runner->attempt));
    return status;
}
