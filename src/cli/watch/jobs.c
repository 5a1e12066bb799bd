#include "cli/watch/jobs.h"

#include "base/array.h"
#include "base/text.h"
#include "cli/watch/format.h"

#include <poll.h>
#include <sys/param.h>

enum {
    /* The nodes of a job end within this of each other. */
    END_SLACK_SECONDS = 60,
    LAUNCHER_EXIT_TIMEOUT = 3000,
    LAUNCHER_EXIT_POLL_INTERVAL = 5,
};

/* Grouping launchers into jobs. `groups` has, for each launcher, the index of the oldest that is
 * known to be in its job. */

static void join_groups(const struct launchers *launchers, int *groups, int a, int b)
{
    int older = MIN(groups[a], groups[b]), newer = MAX(groups[a], groups[b]);
    for (int i = newer; i < launchers->count; i++)
        if (groups[i] == newer)
            groups[i] = older;
}

static bool may_have_running_peer(const struct launchers *launchers, const int *groups, int index)
{
    const char *job_id = launchers->items[index]->record->job_id;
    for (int i = index + 1; i < launchers->count; i++)
        if (groups[i] != groups[index] && launchers->items[i]->state == LAUNCHER_RUNNING &&
            text_equal(launchers->items[i]->record->job_id, job_id))
            return true;
    return false;
}

/* A running launcher knows who else is in its job. This query gets only their names. */
static void join_by_query(const struct launchers *launchers, int *groups, int index)
{
    struct job_address address = {.control = launchers->items[index]->record->control};
    json_t *reply = control_client_call(&address, (struct control_request){.query = QUERY_EVENTS},
                                        &(struct error){0});
    const json_t *answers = json_object_get(reply, "answers");
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const char *name = json_get_text(json_array_get(answers, i), "name");
        for (int other = 0; other < launchers->count; other++)
            if (text_equal(name, launchers->items[other]->record->name))
                join_groups(launchers, groups, index, other);
    }
    json_decref(reply);
}

static bool group_is_running(const struct launchers *launchers, const int *groups, int index)
{
    for (int i = 0; i < launchers->count; i++)
        if (groups[i] == groups[index] && launchers->items[i]->state == LAUNCHER_RUNNING)
            return true;
    return false;
}

/* This never joins two running jobs, since stopping one must not seem to stop both. */
static void join_by_events(const struct launchers *launchers, int *groups, int a)
{
    for (int b = 0; b < a; b++)
        if (groups[a] != groups[b] &&
            launcher_records_share_job(launchers->items[a]->record, launchers->items[b]->record) &&
            !(group_is_running(launchers, groups, a) && group_is_running(launchers, groups, b)))
            join_groups(launchers, groups, a, b);
}

struct jobs jobs_from_launchers(struct arena *arena, struct launchers launchers)
{
    int *groups = arena_alloc(arena, (size_t)launchers.count, sizeof *groups);
    for (int i = 0; i < launchers.count; i++)
        groups[i] = i;
    for (int i = 0; i < launchers.count; i++)
        if (launchers.items[i]->state == LAUNCHER_RUNNING && groups[i] == i &&
            may_have_running_peer(&launchers, groups, i))
            join_by_query(&launchers, groups, i);
    for (int i = 0; i < launchers.count; i++)
        join_by_events(&launchers, groups, i);

    struct jobs jobs = {0};
    for (int oldest = 0; oldest < launchers.count; oldest++) {
        if (groups[oldest] != oldest)
            continue;
        struct job *job = ARRAY_ADD(arena, jobs.items, jobs.count);
        job->arena = arena;
        job->name = text_printable_line(arena, launchers.items[oldest]->record->name);
        for (int i = oldest; i < launchers.count; i++)
            if (groups[i] == oldest)
                launchers_add(arena, &job->launchers, launchers.items[i]);
        job->is_running = group_is_running(&launchers, groups, oldest);
    }
    return jobs;
}

/* A job's state. */

/* A live launcher comes first. Among the others the latest does, and a recorded end counts as
 * somewhat later, so that a node that died near the end does not hide the job's outcome. */
static bool takes_precedence(const struct launcher *a, const struct launcher *b)
{
    if (launcher_is_alive(a) || launcher_is_alive(b))
        return a->state > b->state;
    int ended_lead = (a->state == LAUNCHER_ENDED) - (b->state == LAUNCHER_ENDED);
    return a->record->last_event + ended_lead * END_SLACK_SECONDS > b->record->last_event;
}

const struct launcher *job_primary_launcher(const struct job *job)
{
    const struct launcher *best = NULL;
    for (int i = 0; i < job->launchers.count; i++)
        if (!best || takes_precedence(job->launchers.items[i], best))
            best = job->launchers.items[i];
    return best;
}

void job_refresh(struct job *job)
{
    bool is_running = job->address.token && job->is_running;
    for (int i = 0; i < job->launchers.count; i++) {
        launcher_refresh(job->launchers.items[i]);
        is_running |= job->launchers.items[i]->state == LAUNCHER_RUNNING;
    }
    job->is_running = is_running;
}

void job_wait_for_launchers(struct job *job)
{
    millis deadline = clock_now() + LAUNCHER_EXIT_TIMEOUT;
    for (int i = 0; i < job->launchers.count; i++)
        while (launcher_process_exists(job->launchers.items[i]) && clock_now() < deadline)
            poll(NULL, 0, LAUNCHER_EXIT_POLL_INTERVAL);
    job_refresh(job);
}

bool job_is_alive(const struct job *job)
{
    const struct launcher *launcher = job_primary_launcher(job);
    return launcher && launcher_is_alive(launcher);
}

bool job_may_be_running(const struct job *job)
{
    const struct launcher *launcher = job_primary_launcher(job);
    if (job->is_running)
        return true;
    /* One that has answered for its other nodes, and no longer does, has ended on those too. */
    if (!launcher || job->address.token || job->searched.count > 0)
        return false;
    return launcher->state == LAUNCHER_REMOTE || launcher->state == LAUNCHER_INACCESSIBLE;
}

const char *job_state_text(struct arena *arena, const struct job *job)
{
    const struct launcher *launcher = job_primary_launcher(job);
    if (!launcher)
        return job->is_running ? "running" : "ended";
    switch (launcher->state) {
    case LAUNCHER_KILLED:
        return "killed";
    case LAUNCHER_REMOTE:
        return arena_printf(arena, "on %s", text_printable_line(arena, launcher->record->host));
    case LAUNCHER_ENDED:
        return format_outcome(arena, launcher->record->outcome, launcher->record->status);
    case LAUNCHER_INACCESSIBLE:
    case LAUNCHER_RUNNING:
        break;
    }
    return "running";
}

/* Queries and actions. */

/* Tries the coordinator and then each launcher. An action is not sent again after it may have
 * arrived, since it must not take effect twice. */
static json_t *send_request(struct job *job, struct control_request request, struct error *error)
{
    bool is_running = false;
    error_set(error, ERROR_NOT_FOUND, "job %s has ended", job->name);
    if (job->address.token) {
        json_t *reply = control_client_call(&job->address, request, error);
        is_running = reply || error->kind != ERROR_NOT_FOUND;
        job->is_running |= reply != NULL;
        if (reply || (is_running && request.action))
            return reply;
    }
    for (int i = 0; i < job->launchers.count; i++) {
        struct launcher *launcher = job->launchers.items[i];
        struct job_address address = {.control = launcher->record->control};
        struct error launcher_error;
        if (launcher->state != LAUNCHER_RUNNING)
            continue;
        json_t *reply = control_client_call(&address, request, &launcher_error);
        if (reply)
            return reply;
        launcher_refresh(launcher);
        if (launcher->state != LAUNCHER_RUNNING)
            continue;
        is_running = true;
        *error = launcher_error;
        if (request.action)
            break;
    }
    job->is_running = is_running;
    return NULL;
}

/* The user's, and those that share the job's log directory. */
static struct launchers launchers_nearby(const struct job *job)
{
    struct launchers nearby = launchers_of_user(job->arena);
    const char *logs =
        job->launchers.count ? launcher_log_dir(job->arena, job->launchers.items[0]) : NULL;
    struct launchers logged = logs ? launchers_under(job->arena, logs) : (struct launchers){0};
    for (int i = 0; i < logged.count; i++)
        launchers_add(job->arena, &nearby, logged.items[i]);
    return nearby;
}

void job_add_late_launchers(struct job *job)
{
    if (job->launchers.count == 0 || job->launchers.items[0]->record->max_nodes <= 1)
        return;
    struct jobs nearby = jobs_from_launchers(job->arena, launchers_nearby(job));
    for (int i = 0; i < nearby.count; i++) {
        const struct launchers *group = &nearby.items[i].launchers;
        if (!launchers_find(group, job->launchers.items[0]->record->name))
            continue;
        for (int j = 0; j < group->count; j++)
            launchers_add(job->arena, &job->launchers, group->items[j]);
    }
}

/* They give another way in when a node leaves, and their files show how the job ended. */
static void add_answering_launchers(struct job *job, const json_t *answers)
{
    struct launchers nearby = {0};
    bool has_searched = false;
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const char *name = json_get_text(json_array_get(answers, i), "name");
        if (launchers_find(&job->launchers, name) || strlist_find(&job->searched, name) >= 0)
            continue;
        strlist_add(job->arena, &job->searched, arena_strdup(job->arena, name));
        if (!has_searched)
            nearby = launchers_nearby(job);
        has_searched = true;
        struct launcher *launcher = launchers_find(&nearby, name);
        if (launcher)
            launchers_add(job->arena, &job->launchers, launcher);
    }
}

json_t *job_query(struct job *job, enum query_kind kind, const json_t *params, struct error *error)
{
    json_t *reply =
        send_request(job, (struct control_request){.query = kind, .params = params}, error);
    add_answering_launchers(job, json_object_get(reply, "answers"));
    return reply;
}

const struct status_reply *job_query_status(struct job *job, struct arena *arena,
                                            struct error *error)
{
    json_t *json = job_query(job, QUERY_STATUS, NULL, error);
    const struct status_reply *reply = json ? status_reply_from_json(arena, json) : NULL;
    json_decref(json);
    return reply;
}

bool job_send_action(struct job *job, enum control_action action, struct error *error)
{
    json_t *reply = send_request(job, (struct control_request){.action = &action}, error);
    json_decref(reply);
    return reply != NULL;
}
