#include "supervise/watch/status.h"

#include "base/text.h"
#include "supervise/runner.h"
#include "supervise/standby/standbys.h"

#include <math.h>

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
        .job_id = spec->job_id,
        .script = spec->command.script,
        .started = supervisor->started,
        .generation = member->last.generation,
        .nodes = member->last.nodes,
        .restarts = member->last.restarts + runner->attempt.server_restarts,
        .max_restarts = member->max_restarts,
        .stragglers = runner->watchdog.late,
        .straggler_count = runner->watchdog.late_count,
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
