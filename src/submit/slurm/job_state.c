#include "submit/slurm/job_state.h"

#include "base/files.h"
#include "base/text.h"
#include "job/rdzv_config.h"

#include <errno.h>
#include <sys/wait.h>
#include <unistd.h>

static const struct {
    const char *state;
    struct slurm_outcome outcome;
} final_states[] = {
    {"COMPLETED", {0, NULL}},
    {"CANCELLED", {STATUS_STOPPED, "it was cancelled"}},
    {"PREEMPTED", {STATUS_STOPPED, "it was pre-empted, and not requeued"}},
    {"TIMEOUT", {STATUS_TIMED_OUT, "it reached its time limit"}},
    {"DEADLINE", {STATUS_TIMED_OUT, "it could not end before its deadline"}},
    {"NODE_FAIL", {STATUS_INTERNAL, "one of its nodes failed"}},
    {"BOOT_FAIL", {STATUS_INTERNAL, "one of its nodes failed to boot"}},
    {"OUT_OF_MEMORY",
     {STATUS_SIGNAL_BASE + SIGKILL, "it ran out of memory; the key memory asks for more"}},
};

static const struct {
    const char *reason, *text;
} wait_reasons[] = {
    {"Resources", "the nodes are busy"},
    {"Priority", "other jobs come first"},
    {"BeginTime", "Slurm will not start it yet"},
    {"JobHeld", "it is held until 'scontrol release'"},
    {"DependencyNeverSatisfied", "it will never start, since a job that it depends on has failed"},
    {"Dependency", "it depends on another job"},
    {"ReqNodeNotAvail", "a node that it needs is down or reserved"},
    {"PartitionTimeLimit", "its time is above the partition's limit, so it may never start"},
    {"PartitionNodeLimit", "the partition allows no such number of nodes, so it may never start"},
    {"PartitionConfig", "the partition cannot give what it asks for, so it may never start"},
    {"QOS", "a limit of its QOS holds it back"},
    {"Assoc", "a limit of its account holds it back"},
};

static void slurm_job_fields(struct fields *fields, struct slurm_job *job)
{
    field_text(fields, "job", &job->id.number);
    field_text(fields, "cluster", &job->id.cluster);
    field_text(fields, "folder", &job->dir.path);
    field_int(fields, "nodes", &job->nodes, 1, MAX_NODES);
    field_text(fields, "home", &job->home);
}

json_t *slurm_job_to_json(const struct slurm_job *job)
{
    struct fields fields = fields_write_json();
    struct slurm_job copy = *job;
    slurm_job_fields(&fields, &copy);
    return fields.object;
}

struct slurm_job slurm_job_load(struct arena *arena, const struct job_record *record)
{
    struct slurm_job job = {.dir = {arena, ""}, .id = {.id = record->id, .number = ""}, .nodes = 1};
    struct fields fields = fields_read_json(record->location, "place", arena, &(struct error){0});
    slurm_job_fields(&fields, &job);
    if (*job.dir.path != '/') /* files are removed from it, so it must not be just any directory */
        job.dir.path = record->dir;
    return job;
}

static const char *where(const struct slurm_job *job)
{
    const char *cluster = job->id.cluster;
    return arena_printf(job->dir.arena, "Slurm job %s%s%s", job->id.number, cluster ? " of " : "",
                        cluster ? cluster : "");
}

static struct submission_state ended_state(const struct slurm_job *job,
                                           struct slurm_outcome outcome)
{
    return (struct submission_state){.stage = SUBMISSION_ENDED,
                                     .status = outcome.status,
                                     .where = where(job),
                                     .detail = outcome.reason};
}

/* True if the job has left its outcome, so that the controller is not needed. */
static bool state_from_dir(const struct slurm_job *job, struct submission_state *state)
{
    struct slurm_outcome outcome;
    if (!slurm_dir_read_outcome(job->dir, &outcome))
        return false;
    *state = ended_state(job, outcome);
    return true;
}

static const char *explain_wait(struct arena *arena, const struct slurm_job_info *info)
{
    if (slurm_state_is(info, "CONFIGURING"))
        return "its nodes are being made ready";
    for (size_t i = 0; i < COUNT_OF(wait_reasons); i++)
        if (text_starts(info->reason, wait_reasons[i].reason))
            return arena_printf(arena, "%s (%s)", wait_reasons[i].text, info->reason);
    return *info->reason ? info->reason : NULL;
}

/* Of a job that has left no outcome. */
static struct slurm_outcome outcome_of_failure(const struct slurm_job *job,
                                               const struct slurm_job_info *info)
{
    struct arena *arena = job->dir.arena;
    if (!info->is_known && slurm_dir_stop_request(job->dir) != SLURM_STOP_NONE)
        return SLURM_CANCELLED;
    if (!info->is_known)
        return (struct slurm_outcome){
            STATUS_INTERNAL, slurm_dir_was_reached(job->dir)
                                 ? "Slurm has forgotten it, and it left no status"
                                 : "Slurm has forgotten it, and it never ran in its directory"};
    if (!slurm_dir_was_reached(job->dir) && info->wait_status == W_EXITCODE(STATUS_INTERNAL, 0))
        return (struct slurm_outcome){
            STATUS_INTERNAL,
            arena_printf(arena,
                         "the first of its nodes (%s) cannot see %s; submit from a directory that "
                         "all nodes share, or name one in slurm.folder",
                         info->nodes, job->dir.path)};
    int status = WIFEXITED(info->wait_status) ? WEXITSTATUS(info->wait_status) : 0;
    return (struct slurm_outcome){status ? status : STATUS_INTERNAL,
                                  arena_printf(arena,
                                               "Slurm says that its batch script failed (%s)",
                                               *info->reason ? info->reason : "no reason")};
}

struct submission_state slurm_job_state_from_info(const struct slurm_job *job,
                                                  const struct slurm_job_info *info)
{
    for (size_t i = 0; i < COUNT_OF(final_states); i++)
        if (slurm_state_is(info, final_states[i].state))
            return ended_state(job, final_states[i].outcome);
    if (!info->is_known || slurm_state_is(info, "FAILED"))
        return ended_state(job, outcome_of_failure(job, info));
    struct submission_state state = {.stage = SUBMISSION_RUNNING, .where = where(job)};
    if (slurm_state_is_queued(info)) {
        state.stage = SUBMISSION_QUEUED;
        state.detail = explain_wait(job->dir.arena, info);
    } else if (slurm_state_is(info, "COMPLETING")) {
        state.detail =
            arena_printf(job->dir.arena, "Slurm is ending its processes on %s", info->nodes);
    } else if (slurm_state_is(info, "SUSPENDED") || slurm_state_is(info, "STOPPED")) {
        state.detail = "Slurm has suspended it";
    }
    return state;
}

/* Clusters may share their users' directories, and only the job's own can know it. */
static bool check_same_cluster(const struct slurm_job *job, struct error *error)
{
    if (!job->home)
        return true;
    const char *here = slurm_config_value(job->dir.arena, "ClusterName", error);
    if (here && !text_equal(here, job->home))
        return fail_invalid(
            error, "job %s was submitted to the Slurm cluster %s, and this is %s; run this there",
            job->id.id, job->home, here);
    return here != NULL;
}

/* The controller forgets a job within minutes. Accounting may be behind, or list it for ever. */
static void query_accounting(const struct slurm_job *job, struct submission_state *state)
{
    struct slurm_job_info info;
    if (!slurm_sacct(job->dir.arena, &job->id, &info))
        return;
    struct submission_state recorded = slurm_job_state_from_info(job, &info);
    if (recorded.stage == SUBMISSION_ENDED)
        *state = recorded;
}

bool slurm_job_inspect(const struct slurm_job *job, struct slurm_job_info *info,
                       struct submission_state *state, struct error *error)
{
    *info = (struct slurm_job_info){0};
    if (state_from_dir(job, state))
        return true;
    if (!slurm_squeue(job->dir.arena, &job->id, info, error) ||
        (!info->is_known && !check_same_cluster(job, error)))
        return false;
    /* It may have ended in between. */
    if (state_from_dir(job, state))
        return true;
    *state = slurm_job_state_from_info(job, info);
    if (!info->is_known)
        query_accounting(job, state);
    if (state->stage == SUBMISSION_ENDED)
        slurm_dir_retire(job->dir);
    return true;
}

bool slurm_job_cancel(const struct slurm_job *job, bool now, struct error *error)
{
    struct slurm_job_info info;
    struct submission_state state;
    slurm_dir_request_stop(job->dir, now ? SLURM_STOP_KILL : SLURM_STOP_GRACEFUL);
    if (!slurm_job_inspect(job, &info, &state, error))
        return false;
    if (state.stage != SUBMISSION_ENDED && !slurm_scancel(job->dir.arena, &job->id, error))
        return false;
    if (state.stage == SUBMISSION_QUEUED)
        slurm_dir_retire(job->dir);
    return true;
}

/* The directory may have the only trace of the job's status, so that goes into its record. After
 * one query that Slurm has not answered, `may_query` spares the submission the wait for the others.
 */
static bool has_ended(struct slurm_dir dir, const char *id, bool *may_query)
{
    struct job_record record;
    struct submission_state state = {0};
    struct error error;
    /* The copy of the program is removed when a job has ended, and none can start without it. */
    if (!job_record_load(dir.arena, id, &record, &error))
        return access(slurm_dir_file(dir, PROGRAM_FILE), F_OK) < 0 && errno == ENOENT;
    struct slurm_job job = slurm_job_load(dir.arena, &record);
    job.dir = dir;
    bool is_known = state_from_dir(&job, &state);
    if (!is_known && *may_query) {
        is_known = slurm_job_inspect(&job, &(struct slurm_job_info){0}, &state, &error);
        *may_query = is_known || error.kind == ERROR_INVALID; /* that is another cluster's job */
    }
    bool is_over = is_known && state.stage == SUBMISSION_ENDED;
    if (is_over)
        job_record_update(&record, true, state.status);
    job_record_free(&record);
    return is_over;
}

void slurm_prune(const char *parent)
{
    struct arena arena = {0};
    struct strlist ids = dir_list(&arena, parent);
    bool may_query = true;
    for (int i = 0; i < ids.count; i++) {
        struct arena scratch = {0};
        struct slurm_dir dir = {&scratch, arena_printf(&scratch, "%s/%s", parent, ids.items[i])};
        if (slurm_dir_has_expired(dir) && has_ended(dir, ids.items[i], &may_query))
            slurm_dir_prune(dir);
        arena_free(&scratch);
    }
    arena_free(&arena);
}
