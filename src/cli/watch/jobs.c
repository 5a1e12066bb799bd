#include "cli/watch/jobs.h"

#include "base/text.h"
#include "cli/watch/format.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    /* The nodes of a job end within this of each other. */
    END_SLACK_SECONDS = 60,
    LAUNCHER_EXIT_TIMEOUT = 3000,
    LAUNCHER_EXIT_POLL_INTERVAL = 5,
};

/* Grouping launchers into jobs, by union-find over their indexes. The root of each set is its
 * oldest launcher. */

static int find_root(const int *parents, int index)
{
    while (parents[index] != index)
        index = parents[index];
    return index;
}

static void unite(int *parents, int a, int b)
{
    a = find_root(parents, a);
    b = find_root(parents, b);
    parents[a > b ? a : b] = a > b ? b : a;
}

static bool may_have_running_peer(const struct launchers *launchers, const int *parents, int index)
{
    for (int other = index + 1; other < launchers->count; other++)
        if (launchers->items[other]->state == LAUNCHER_RUNNING &&
            text_equal(launchers->items[other]->job_id, launchers->items[index]->job_id) &&
            find_root(parents, other) != find_root(parents, index))
            return true;
    return false;
}

/* A running launcher knows who else is in its job. This query gets only their names. */
static void unite_by_query(const struct launchers *launchers, int *parents, int index)
{
    struct error ignored;
    struct job_address address = {.control = launchers->items[index]->control};
    json_t *reply = control_client_query(&address, QUERY_EVENTS, NULL, false, &ignored);
    const json_t *answers = json_object_get(reply, "answers");
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const char *name = json_get_text(json_array_get(answers, i), "name");
        for (int other = 0; other < launchers->count; other++)
            if (text_equal(name, launchers->items[other]->name))
                unite(parents, index, other);
    }
    json_decref(reply);
}

static bool set_has_running(const struct launchers *launchers, const int *parents, int index)
{
    for (int other = 0; other < launchers->count; other++)
        if (launchers->items[other]->state == LAUNCHER_RUNNING &&
            find_root(parents, other) == find_root(parents, index))
            return true;
    return false;
}

/* This never joins two running jobs, since stopping one must not seem to stop both. */
static void unite_by_events(const struct launchers *launchers, int *parents)
{
    struct launcher_record **records = (struct launcher_record **)xcalloc(
        (size_t)launchers->count, sizeof(struct launcher_record *));
    for (int a = 0; a < launchers->count; a++) {
        records[a] = launcher_read_summary(launchers->items[a]);
        for (int b = 0; records[a] && b < a; b++)
            if (records[b] && find_root(parents, a) != find_root(parents, b) &&
                launcher_records_share_job(records[a], records[b]) &&
                !(set_has_running(launchers, parents, a) && set_has_running(launchers, parents, b)))
                unite(parents, a, b);
    }
    for (int i = 0; i < launchers->count; i++)
        launcher_record_free(records[i]);
    free((void *)records);
}

struct jobs jobs_from_launchers(struct arena *arena, const struct launchers *launchers)
{
    size_t count = (size_t)launchers->count;
    int *parents = arena_alloc(arena, count, sizeof *parents);
    for (int i = 0; i < launchers->count; i++)
        parents[i] = i;
    for (int i = 0; i < launchers->count; i++)
        if (launchers->items[i]->state == LAUNCHER_RUNNING && parents[i] == i &&
            may_have_running_peer(launchers, parents, i))
            unite_by_query(launchers, parents, i);
    unite_by_events(launchers, parents);

    struct jobs jobs = {.items = arena_alloc(arena, count, sizeof *jobs.items)};
    int *job_of_root = arena_alloc(arena, count, sizeof *job_of_root);
    for (int i = 0; i < launchers->count; i++) {
        struct launcher *launcher = launchers->items[i];
        if (parents[i] == i) {
            job_of_root[i] = jobs.count;
            jobs.items[jobs.count++] =
                (struct job){.arena = arena, .name = text_printable_line(arena, launcher->name)};
        }
        struct job *job = &jobs.items[job_of_root[find_root(parents, i)]];
        launchers_add(arena, &job->launchers, launcher);
        job->is_running |= launcher->state == LAUNCHER_RUNNING;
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
    return a->last_event + ended_lead * END_SLACK_SECONDS > b->last_event;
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
        launcher_refresh(job->arena, job->launchers.items[i]);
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

bool job_denies_access(const struct job *job)
{
    const struct launcher *launcher = job_primary_launcher(job);
    return !job->is_running && launcher && launcher->state == LAUNCHER_INACCESSIBLE;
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
        return arena_printf(arena, "on %s", text_printable_line(arena, launcher->host));
    case LAUNCHER_ENDED:
        return format_outcome(arena, launcher->outcome, launcher->status);
    case LAUNCHER_INACCESSIBLE:
    case LAUNCHER_RUNNING:
        break;
    }
    return "running";
}

bool job_fail_unreachable(const struct job *job, struct error *error)
{
    const struct launcher *launcher = job_primary_launcher(job);
    const char *remedy = "its coordinator's HOST:PORT and its token (--token-file)";
    struct stat process;
    if (!launcher)
        return fail_invalid(error, "the job %s has ended", job->name);
    if (launcher->state == LAUNCHER_ENDED)
        return fail_invalid(error, "job %s has ended: %s", job->name,
                            job_state_text(job->arena, job));
    if (launcher->state == LAUNCHER_KILLED)
        return fail_invalid(error, "job %s is not running: its launcher was killed", job->name);
    if (launcher->state == LAUNCHER_REMOTE)
        return fail_invalid(error, "job %s was started on %s; run this there, or give %s",
                            job->name, text_printable_line(job->arena, launcher->host), remedy);
    if (stat(arena_printf(job->arena, "/proc/%d", launcher->pid), &process) == 0 &&
        process.st_uid != geteuid())
        return fail_invalid(
            error, "job %s is another user's; only its owner gets in, or someone who gives %s",
            job->name, remedy);
    return fail_invalid(error, "job %s runs as pid %d, but does not listen in %s", job->name,
                        launcher->pid, text_printable_line(job->arena, launcher->control));
}

/* Queries and actions. */

struct job_request {
    const enum control_action *action; /* NULL for a query */
    enum query_kind kind;
    const json_t *params;
    json_t *reply;
};

static bool send_to(const struct job_address *address, struct job_request *request,
                    struct error *error)
{
    if (request->action)
        return control_client_send_action(address, *request->action, error);
    request->reply = control_client_query(address, request->kind, request->params, false, error);
    return request->reply != NULL;
}

/* Tries the coordinator and then each launcher. An action is not sent again after it may have
 * arrived, since it must not take effect twice. */
static bool send_request(struct job *job, struct job_request *request, struct error *error)
{
    bool is_running = false;
    error_set(error, ERROR_NOT_FOUND, "job %s has ended", job->name);
    if (job->address.token) {
        if (send_to(&job->address, request, error)) {
            job->is_running = true;
            return true;
        }
        is_running = error->kind != ERROR_NOT_FOUND;
        if (is_running && request->action)
            return false;
    }
    for (int i = 0; i < job->launchers.count; i++) {
        struct launcher *launcher = job->launchers.items[i];
        struct error launcher_error;
        if (launcher->state != LAUNCHER_RUNNING)
            continue;
        if (send_to(&(struct job_address){.control = launcher->control}, request, &launcher_error))
            return true;
        launcher_refresh(job->arena, launcher);
        if (launcher->state != LAUNCHER_RUNNING)
            continue;
        is_running = true;
        *error = launcher_error;
        if (request->action)
            break;
    }
    job->is_running = is_running;
    return false;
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
    struct job_request request = {.kind = kind, .params = params};
    if (send_request(job, &request, error))
        add_answering_launchers(job, json_object_get(request.reply, "answers"));
    return request.reply;
}

const struct status_reply *job_query_status(struct job *job, struct arena *arena,
                                            struct error *error)
{
    json_t *json = job_query(job, QUERY_STATUS, NULL, error);
    const struct status_reply *reply = json ? status_reply_from_json(arena, json) : NULL;
    json_decref(json);
    return reply;
}

bool job_ping(struct job *job, struct error *error)
{
    json_t *reply = job_query(job, QUERY_EVENTS, NULL, error);
    bool ok = reply != NULL;
    json_decref(reply);
    return ok;
}

bool job_send_action(struct job *job, enum control_action action, struct error *error)
{
    return send_request(job, &(struct job_request){.action = &action}, error);
}

json_t *missing_nodes(const json_t *reply)
{
    struct arena arena = {0};
    struct strlist missing = json_get_texts(&arena, reply, "missing");
    json_t *array = json_texts(&missing);
    arena_free(&arena);
    return array;
}
