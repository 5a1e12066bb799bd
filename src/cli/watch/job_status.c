#include "cli/watch/job_status.h"

#include "base/array.h"
#include "base/text.h"
#include "cli/watch/format.h"

#include <math.h>

enum {
    STATUS_JSON_VERSION = 1
};

static void summary_fields(struct fields *fields, struct job_status *status)
{
    optional_text(fields, "name", &status->name);
    optional_text(fields, "job_name", &status->job_name);
    optional_text(fields, "job_id", &status->job_id);
    optional_text(fields, "script", &status->script);
    optional_text(fields, "host", &status->host);
    optional_double(fields, "started", &status->started);
    optional_double(fields, "ended", &status->ended);
    optional_text(fields, "outcome", &status->outcome);
    optional_int(fields, "status", &status->exit_status);
    status->state = (enum run_state)field_choice(fields, "state", (int)status->state,
                                                 run_state_names, RUN_STATE_COUNT);
    optional_int64(fields, "step", &status->step);
    optional_double(fields, "steps_per_second", &status->steps_per_second);
    optional_int(fields, "generation", &status->generation);
    optional_int(fields, "node_count", &status->active_nodes);
    optional_int(fields, "rank_count", &status->active_ranks);
    optional_double(fields, "progress_age", &status->progress_age);
}

static void restart_fields(struct fields *fields, struct restart_status *restart)
{
    optional_double(fields, "time", &restart->time);
    optional_int(fields, "generation", &restart->generation);
    optional_text(fields, "kind", &restart->kind);
    optional_text(fields, "cause", &restart->cause);
    optional_double(fields, "recovery", &restart->recovery);
    optional_text(fields, "recovery_until", &restart->recovery_until);
    optional_int64(fields, "lost_steps", &restart->lost_steps);
}

static void submission_summary_fields(struct fields *fields, struct submission_status *submission)
{
    optional_text(fields, "id", &submission->id);
    optional_text(fields, "back_end", &submission->back_end);
    optional_text(fields, "script", &submission->script);
    optional_double(fields, "submitted", &submission->submitted);
    optional_int(fields, "status", &submission->exit_status);
}

static void job_status_fields(struct fields *fields, struct job_status *status)
{
    optional_double(fields, "time", &status->time);
    summary_fields(fields, status);
    optional_text(fields, "cause", &status->cause);
    optional_text(fields, "error", &status->error);
    optional_int(fields, "max_restarts", &status->max_restarts);
    optional_double(fields, "restart_window", &status->restart_window);
    optional_text(fields, "node_sizes", &status->node_sizes);
    optional_int(fields, "counted_restarts", &status->counted_restarts);
    optional_double(fields, "training_share", &status->training_share);
    state_status_fields(fields, &status->training_state);
    optional_int64(fields, "lost_steps", &status->lost_steps);
    STATUS_LIST(fields, "restarts", status->restarts, status->restart_count, restart_fields);
    STATUS_LIST(fields, "nodes", status->nodes, status->node_count, node_status_public_fields);
    STATUS_LIST(fields, "ranks", status->ranks, status->rank_count, rank_status_fields);
    field_strings(fields, "missing", &status->missing);
}

json_t *job_status_to_json(const struct job_status *status)
{
    struct fields fields = fields_write_json();
    struct job_status copy = *status;
    optional_int(&fields, "version", &(int){STATUS_JSON_VERSION});
    job_status_fields(&fields, &copy);
    if (optional_object(&fields, "submission", copy.submission)) {
        struct fields submission = field_object(&fields, "submission");
        submission_summary_fields(&submission, copy.submission);
        optional_text(&submission, "stage", &copy.submission->stage);
        optional_text(&submission, "where", &copy.submission->where);
        optional_text(&submission, "detail", &copy.submission->detail);
    }
    return fields.object;
}

struct job_status job_status_from_json(struct arena *arena, json_t *json)
{
    struct error ignored;
    struct fields fields = fields_read_json(json, "status", arena, &ignored);
    struct job_status status = {0};
    job_status_fields(&fields, &status);
    return status;
}

json_t *job_list_to_json(const struct job_list *list)
{
    struct fields fields = fields_write_json();
    struct job_list copy = *list;
    optional_int(&fields, "version", &(int){STATUS_JSON_VERSION});
    optional_double(&fields, "time", &copy.time);
    STATUS_LIST(&fields, "jobs", copy.jobs, copy.job_count, summary_fields);
    STATUS_LIST(&fields, "submissions", copy.submissions, copy.submission_count,
                submission_summary_fields);
    return fields.object;
}

/* The first of these that any node is in. */
static enum run_state state_of_nodes(const struct status_reply *reply)
{
    static const enum run_state states[] = {RUN_STOPPING, RUN_SUSPENDED, RUN_STARTING, RUN_RUNNING,
                                            RUN_FINISHED};
    for (size_t i = 0; i < COUNT_OF(states); i++)
        for (int j = 0; j < reply->node_count; j++)
            if (reply->nodes[j].state == states[i])
                return states[i] == RUN_FINISHED ? RUN_STOPPING : states[i];
    return RUN_WAITING;
}

/* Of one that has not answered. */
static enum run_state state_of_launcher(const struct launcher *launcher)
{
    static const enum run_state states[] = {
        [LAUNCHER_KILLED] = RUN_KILLED,        [LAUNCHER_REMOTE] = RUN_ELSEWHERE,
        [LAUNCHER_ENDED] = RUN_ENDED,          [LAUNCHER_INACCESSIBLE] = RUN_RUNNING,
        [LAUNCHER_RUNNING] = RUN_UNRESPONSIVE,
    };
    return states[launcher->state];
}

static enum run_state state_of_job(const struct job *job, const struct status_reply *reply)
{
    const struct launcher *launcher = job_primary_launcher(job);
    if (reply)
        return state_of_nodes(reply);
    if (job->is_running)
        return RUN_UNRESPONSIVE;
    return launcher ? state_of_launcher(launcher) : RUN_ENDED;
}

static void identify_by_launchers(struct job_status *status, const struct job *job)
{
    const struct launcher_record *first = job->launchers.items[0]->record;
    const struct launcher_record *primary = job_primary_launcher(job)->record;
    for (int i = 1; i < job->launchers.count; i++)
        if (job->launchers.items[i]->record->start < first->start)
            first = job->launchers.items[i]->record;
    status->name = first->name;
    for (int i = 0; i < job->launchers.count && !status->job_name; i++)
        status->job_name = job->launchers.items[i]->record->job_name;
    status->job_id = first->job_id;
    status->script = first->script;
    status->started = first->start;
    status->host = primary->host;
    if (status->state == RUN_ENDED || status->state == RUN_KILLED)
        status->ended = primary->last_event;
    if (status->state == RUN_ENDED) {
        status->outcome = *primary->outcome ? primary->outcome : NULL;
        status->exit_status = primary->status;
    }
}

/* For a job that was named by its address, and has no files here. */
static void identify_by_answers(struct job_status *status, const struct status_reply *reply,
                                const struct job_history *history)
{
    if (reply && reply->node_count > 0) {
        status->name = reply->nodes[0].name;
        status->job_name = reply->nodes[0].job_name;
        status->job_id = reply->nodes[0].job_id;
        status->script = reply->nodes[0].script;
        status->started = reply->nodes[0].started;
        status->host = reply->nodes[0].host;
    }
    if (history) {
        status->name = history->launchers[0].name;
        status->job_name = history->launchers[0].job_name;
        status->job_id = history->launchers[0].job_id;
        status->script = history->launchers[0].script;
        status->started = history->start;
    }
}

/* The job is as far, and as fast, as its slowest rank. */
static void add_progress(struct job_status *status, const struct status_reply *reply)
{
    double heartbeat_age = NAN, section_change_age = NAN;
    status->active_nodes = status->active_ranks = 0;
    for (int i = 0; i < reply->node_count; i++) {
        const struct node_status *node = &reply->nodes[i];
        if (node->generation > status->generation)
            status->generation = node->generation;
        status->active_nodes += node->rank_count > 0;
        status->active_ranks += node->rank_count;
        status->progress_age = fmin(status->progress_age, node->progress_age);
        section_change_age = fmin(section_change_age, node->section_change_age);
        for (int j = 0; j < node->rank_count; j++) {
            const struct rank_status *rank = &node->ranks[j];
            if (rank->step >= 0 && (status->step < 0 || rank->step < status->step))
                status->step = rank->step;
            status->steps_per_second = fmin(status->steps_per_second, rank->steps_per_second);
            heartbeat_age = fmin(heartbeat_age, rank->heartbeat_age);
        }
    }
    /* Once any rank has sent a heartbeat, output is no progress, on any node. */
    if (!isnan(heartbeat_age))
        status->progress_age = fmin(heartbeat_age, section_change_age);
}

struct job_status job_status_summary(struct arena *arena, const struct job *job,
                                     const struct status_reply *reply,
                                     const struct job_history *history)
{
    struct job_status status = job_status_from_json(arena, NULL);
    status.time = clock_wall();
    status.state = state_of_job(job, reply);
    if (job->launchers.count > 0)
        identify_by_launchers(&status, job);
    else
        identify_by_answers(&status, reply, history);
    if (reply)
        add_progress(&status, reply);
    status.training_state =
        state_status_of_job(reply, history ? history->state : state_status_none());
    if (status.step < 0)
        status.step = status.training_state.step;
    return status;
}

static void add_restarts(struct arena *arena, struct job_status *status,
                         const struct job_history *history)
{
    const struct incidents *servers = &history->incidents[INCIDENT_SERVER_RESTART];
    int next = 0;
    for (int i = 0; i < history->generation_count; i++) {
        const struct generation_record *generation = &history->generations[i];
        for (; next < servers->count && servers->items[next].generation <= generation->number;
             next++)
            *ARRAY_ADD(arena, status->restarts, status->restart_count) = (struct restart_status){
                .time = servers->items[next].time,
                .generation = servers->items[next].generation,
                .kind = "server",
                .cause = arena_printf(arena, "server %d died, and started again alone",
                                      servers->items[next].subject),
                .recovery = NAN,
                .lost_steps = -1};
        if (i + 1 < history->generation_count)
            *ARRAY_ADD(arena, status->restarts, status->restart_count) = (struct restart_status){
                .time = generation->stopped,
                .generation = generation->number,
                .kind = generation_end_names[generation->ending],
                .cause = generation->cause,
                .recovery = generation->recovery,
                .recovery_until = progress_sign_names[generation->recovery_until],
                .lost_steps = generation->state.lost_steps};
    }
}

static void add_history(struct arena *arena, struct job_status *status,
                        const struct job_history *history)
{
    const struct generation_record *last = history_last_generation(history);
    status->error = history->error;
    status->training_share = history_training_share(history);
    status->lost_steps = history->lost_steps;
    status->max_restarts = history->launchers[0].max_restarts;
    status->node_sizes = history->launchers[0].node_sizes;
    if (history->launchers[0].restart_window > 0)
        status->restart_window = history->launchers[0].restart_window;
    if (!last)
        return;
    if (*last->cause && last->ending != GENERATION_SUCCEEDED &&
        last->ending != GENERATION_SIGNALLED && last->ending != GENERATION_END_UNKNOWN)
        status->cause = last->cause;
    add_restarts(arena, status, history);
    /* A generation's own count is as of its start, and so lacks the servers restarted during it. */
    const struct incidents *servers = &history->incidents[INCIDENT_SERVER_RESTART];
    status->counted_restarts = last->restarts;
    for (int i = 0; i < servers->count; i++)
        status->counted_restarts += servers->items[i].generation == last->number;
}

/* Both `reply` and the result may be NULL. */
static const struct node_status *find_node(const struct status_reply *reply, const char *name)
{
    for (int i = 0; reply && i < reply->node_count; i++)
        if (text_equal(reply->nodes[i].name, name))
            return &reply->nodes[i];
    return NULL;
}

/* `earlier` is its node's answer `interval` ago, or NULL. */
static double cpu_percent(const struct rank_status *rank, const struct node_status *earlier,
                          millis interval)
{
    for (int i = 0; earlier && interval > 0 && i < earlier->rank_count; i++) {
        if (earlier->ranks[i].pid != rank->pid)
            continue;
        /* The sum falls when a process leaves the session unreaped. */
        double cores =
            (rank->cpu_seconds - earlier->ranks[i].cpu_seconds) / clock_seconds(interval);
        return isnan(cores) ? NAN : round(fmin(fmax(cores, 0), 1e6) * 100);
    }
    return NAN;
}

static void mark_stragglers(struct job_status *status, const struct node_status *node)
{
    for (int i = 0; i < node->straggler_count; i++)
        for (int j = 0; j < status->rank_count; j++)
            if (status->ranks[j].rank == node->stragglers[i].rank)
                status->ranks[j].late_seconds = node->stragglers[i].seconds;
}

static void add_answers(struct arena *arena, struct job_status *status,
                        const struct status_sample *before, const struct status_sample *now)
{
    for (int i = 0; i < now->reply->node_count; i++) {
        const struct node_status *node = &now->reply->nodes[i];
        const struct node_status *earlier = find_node(before->reply, node->name);
        *ARRAY_ADD(arena, status->nodes, status->node_count) = *node;
        if (node->restarts > status->counted_restarts)
            status->counted_restarts = node->restarts;
        for (int j = 0; j < node->rank_count; j++) {
            struct rank_status *rank = ARRAY_ADD(arena, status->ranks, status->rank_count);
            *rank = node->ranks[j];
            rank->host = node->host;
            rank->node_rank = node->node_rank;
            rank->cpu_percent = cpu_percent(rank, earlier, now->at - before->at);
        }
    }
    for (int i = 0; i < now->reply->node_count; i++)
        mark_stragglers(status, &now->reply->nodes[i]);
    strlist_extend(arena, &status->missing, &now->reply->missing);
}

/* For a job that gives no answer: its last generation, as the events left it. */
static void add_recorded_ranks(struct arena *arena, struct job_status *status,
                               const struct job_history *history)
{
    const struct generation_record *last = history_last_generation(history);
    if (!last)
        return;
    struct rank_status unknown = rank_status_unknown(arena);
    for (int i = 0; i < last->attempt_count; i++) {
        const struct attempt_record *attempt = &last->attempts[i];
        for (int j = 0; j < attempt->worker_count; j++) {
            const struct worker_record *worker = &attempt->workers[j];
            struct rank_status *rank = ARRAY_ADD(arena, status->ranks, status->rank_count);
            *rank = unknown;
            rank->rank = worker->rank;
            rank->local_rank = j;
            rank->role = role_name(worker->role.role);
            rank->index = worker->role.index;
            rank->pid = worker->pid;
            rank->host = history->launchers[attempt->launcher].host;
            rank->node_rank = attempt->node_rank;
            if (isnan(worker->exited_at))
                continue;
            rank->state = RANK_EXITED;
            rank->exit_code = worker->exit_code;
            rank->signal = worker->signal;
        }
    }
    status->generation = last->number;
    if (last->step != NO_STEP)
        status->step = last->step;
    status->active_nodes = last->nodes;
    if (status->rank_count > 0 && last->attempt_count >= last->nodes)
        status->active_ranks = status->rank_count;
}

/* For the history's launcher number `index`, which gives no answer. */
static struct node_status recorded_node(struct arena *arena, const struct job *job,
                                        const struct job_history *history, int index)
{
    const struct launcher_record *record = &history->launchers[index];
    const struct launcher *launcher = launchers_find(&job->launchers, record->name);
    const struct generation_record *last = history_last_generation(history);
    struct node_status node = {.name = record->name,
                               .host = record->host,
                               .pid = record->pid,
                               .node_rank = -1,
                               .state = launcher ? state_of_launcher(launcher) : RUN_UNRESPONSIVE,
                               .dir = launcher ? launcher->dir : NULL,
                               .standbys_ready = -1,
                               .standby_memory_bytes = -1};
    if (record->outcome) {
        node.state = RUN_ENDED;
        node.why = format_outcome(arena, record->outcome, record->status);
    }
    if (record->why_set_aside)
        node.why = arena_printf(arena, "set aside: %s", record->why_set_aside);
    for (int i = 0; last && i < last->attempt_count; i++)
        if (last->attempts[i].launcher == index)
            node.node_rank = last->attempts[i].node_rank;
    return node;
}

/* As unsigned numbers, so that the unknown ones come last. */
static int compare_nodes(const void *left, const void *right)
{
    const struct node_status *a = left, *b = right;
    return COMPARE((unsigned)a->node_rank, (unsigned)b->node_rank);
}

static int compare_ranks(const void *left, const void *right)
{
    const struct rank_status *a = left, *b = right;
    return COMPARE((unsigned)a->rank, (unsigned)b->rank);
}

struct job_status job_status_build(struct arena *arena, const struct job *job,
                                   const struct status_sample *before,
                                   const struct status_sample *now,
                                   const struct job_history *history)
{
    struct job_status status = job_status_summary(arena, job, now->reply, history);
    status.counted_restarts = 0;
    if (history)
        add_history(arena, &status, history);
    if (now->reply)
        add_answers(arena, &status, before, now);
    else
        add_recorded_ranks(arena, &status, history);
    for (int i = 0; history && i < history->launcher_count; i++)
        if (!find_node(now->reply, history->launchers[i].name))
            *ARRAY_ADD(arena, status.nodes, status.node_count) =
                recorded_node(arena, job, history, i);
    array_sort(status.nodes, status.node_count, sizeof *status.nodes, compare_nodes);
    array_sort(status.ranks, status.rank_count, sizeof *status.ranks, compare_ranks);
    if (!job->is_running && history && !history->is_complete)
        strlist_add(arena, &status.missing, "some nodes, whose files are not here");
    return status;
}
