#include "cli/watch/jobs.h"

#include "base/text.h"
#include "cli/watch/format.h"
#include "observe/history.h"

enum {
    /* The nodes of a job end within this of each other. */
    END_SLACK_SECONDS = 60,
};

static bool is_later(const struct launcher *a, const struct launcher *b)
{
    if (launcher_is_alive(a) || launcher_is_alive(b))
        return a->state > b->state;
    double lead = a->state == b->state         ? 0
                  : a->state == LAUNCHER_ENDED ? END_SLACK_SECONDS
                  : b->state == LAUNCHER_ENDED ? -END_SLACK_SECONDS
                                               : 0;
    return a->last_event + lead > b->last_event;
}

const struct launcher *job_primary_launcher(const struct job *job)
{
    const struct launcher *best = NULL;
    for (int i = 0; i < job->launchers.count; i++)
        if (!best || is_later(job->launchers.items[i], best))
            best = job->launchers.items[i];
    return best;
}

/* Sets of launchers, each of which is known by its oldest. */
static int oldest_of(const int *older, int index)
{
    while (older[index] != index)
        index = older[index];
    return index;
}

static void unite(int *older, int a, int b)
{
    a = oldest_of(older, a);
    b = oldest_of(older, b);
    older[a > b ? a : b] = a > b ? b : a;
}

/* Those that run know who else is in their job. */
static void unite_by_asking(const struct launchers *launchers, int *older, int index)
{
    struct error error;
    json_t *question = query_names_only();
    json_t *reply =
        control_client_query(&(struct job_address){.control = launchers->items[index]->control},
                             QUERY_EVENTS, question, false, &error);
    const json_t *answers = json_object_get(reply, "answers");
    for (size_t i = 0; i < json_array_size(answers); i++)
        for (int other = 0; other < launchers->count; other++)
            if (text_equal(json_get_text(json_array_get(answers, i), "name"),
                           launchers->items[other]->name))
                unite(older, index, other);
    json_decref(reply);
    json_decref(question);
}

static bool may_have_running_peer(const struct launchers *launchers, const int *older, int index)
{
    const struct launcher *launcher = launchers->items[index];
    for (int other = index + 1; other < launchers->count; other++)
        if (launchers->items[other]->state == LAUNCHER_RUNNING &&
            text_equal(launchers->items[other]->job_id, launcher->job_id) &&
            oldest_of(older, other) != oldest_of(older, index))
            return true;
    return false;
}

static bool has_running(const struct launchers *launchers, const int *older, int index)
{
    for (int other = 0; other < launchers->count; other++)
        if (launchers->items[other]->state == LAUNCHER_RUNNING &&
            oldest_of(older, other) == oldest_of(older, index))
            return true;
    return false;
}

/* A likeness never joins two jobs that run, since an order to one must not seem to reach both. */
static void unite_by_likeness(const struct launchers *launchers, int *older)
{
    json_t *records = json_array();
    for (int i = 0; i < launchers->count; i++) {
        json_t *record = launcher_read_summary(launchers->items[i]);
        json_array_append_new(records, record ? record : history_record_new());
    }
    for (int a = 0; a < launchers->count; a++)
        for (int b = 0; b < a; b++)
            if (oldest_of(older, a) != oldest_of(older, b) &&
                history_same_job(json_array_get(records, (size_t)a),
                                 json_array_get(records, (size_t)b)) &&
                !(has_running(launchers, older, a) && has_running(launchers, older, b)))
                unite(older, a, b);
    json_decref(records);
}

struct jobs jobs_gather(struct arena *arena, const struct launchers *launchers)
{
    int *older = arena_alloc(arena, (size_t)launchers->count, sizeof *older);
    for (int i = 0; i < launchers->count; i++)
        older[i] = i;
    for (int i = 0; i < launchers->count; i++)
        if (launchers->items[i]->state == LAUNCHER_RUNNING && older[i] == i &&
            may_have_running_peer(launchers, older, i))
            unite_by_asking(launchers, older, i);
    unite_by_likeness(launchers, older);

    struct jobs jobs = {arena_alloc(arena, (size_t)launchers->count, sizeof *jobs.items), 0};
    int *places = arena_alloc(arena, (size_t)launchers->count, sizeof *places);
    for (int i = 0; i < launchers->count; i++) {
        struct launcher *launcher = launchers->items[i];
        if (older[i] == i) {
            places[i] = jobs.count++;
            jobs.items[places[i]] =
                (struct job){.arena = arena, .name = text_printable_line(arena, launcher->name)};
        }
        struct job *job = &jobs.items[places[oldest_of(older, i)]];
        launchers_add(arena, &job->launchers, launcher);
        job->is_running |= launcher->state == LAUNCHER_RUNNING;
    }
    return jobs;
}

void job_refresh(struct job *job)
{
    bool heard = job->coordinator.token && job->is_running;
    for (int i = 0; i < job->launchers.count; i++) {
        launcher_refresh(job->arena, job->launchers.items[i]);
        heard |= job->launchers.items[i]->state == LAUNCHER_RUNNING;
    }
    job->is_running = heard;
}

bool job_may_be_running(const struct job *job)
{
    const struct launcher *launcher = job_primary_launcher(job);
    return job->is_running ||
           (launcher && !job->coordinator.token && job->sought.count == 0 &&
            (launcher->state == LAUNCHER_REMOTE || launcher->state == LAUNCHER_INACCESSIBLE));
}

bool job_denies_access(const struct job *job)
{
    return !job->is_running && job->launchers.count > 0 &&
           job_primary_launcher(job)->state == LAUNCHER_INACCESSIBLE;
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
