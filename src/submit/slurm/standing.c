#include "submit/slurm/standing.h"

#include "base/text.h"

#include <signal.h>
#include <sys/wait.h>

enum {
    STOPPED = STATUS_SIGNAL_BASE + SIGTERM
};

static const struct {
    const char *state;
    struct outcome_note outcome;
} endings[] = {
    {"COMPLETED", {0, NULL}},
    {"CANCELLED", {STOPPED, "it was cancelled"}},
    {"PREEMPTED", {STOPPED, "it was pre-empted, and not requeued"}},
    {"TIMEOUT", {STATUS_TIMED_OUT, "it reached its time limit"}},
    {"DEADLINE", {STATUS_TIMED_OUT, "it could not end before its deadline"}},
    {"NODE_FAIL", {STATUS_INTERNAL, "one of its nodes failed"}},
    {"BOOT_FAIL", {STATUS_INTERNAL, "one of its nodes failed to boot"}},
    {"OUT_OF_MEMORY",
     {STATUS_SIGNAL_BASE + SIGKILL, "it ran out of memory; the key memory asks for more"}},
};

static const struct {
    const char *reason, *words;
} waits[] = {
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

void slurm_job_note(const struct slurm_job *job, struct job_record *job_record)
{
    json_object_update_new(job_record->place,
                           json_pack("{so so so si so}", "job", json_text(job->ticket.number),
                                     "cluster", json_text(job->ticket.cluster), "folder",
                                     json_text(job->locker.path), "nodes", job->nodes, "home",
                                     json_text(job->home)));
}

struct slurm_job slurm_job_of(struct arena *arena, const struct job_record *job_record)
{
    const char *cluster = json_get_text(job_record->place, "cluster");
    const char *dir = json_get_text(job_record->place, "folder");
    int nodes = json_get_int(job_record->place, "nodes");
    return (struct slurm_job){
        {arena, *dir == '/' ? dir : job_record->dir},
        {job_record->id, json_get_text(job_record->place, "job"), *cluster ? cluster : NULL},
        nodes > 0 ? nodes : 1,
        json_string_value(json_object_get(job_record->place, "home")),
    };
}

static const char *where(const struct slurm_job *job)
{
    const char *cluster = job->ticket.cluster;
    return arena_printf(job->locker.arena, "Slurm job %s%s%s", job->ticket.number,
                        cluster ? " of " : "", cluster ? cluster : "");
}

static struct submission_state ended(const struct slurm_job *job, struct outcome_note outcome)
{
    return (struct submission_state){SUBMISSION_ENDED, outcome.status, where(job), outcome.words};
}

bool standing_by_dir(const struct slurm_job *job, struct submission_state *progress)
{
    struct outcome_note outcome;
    if (!locker_outcome(job->locker, &outcome))
        return false;
    *progress = ended(job, outcome);
    return true;
}

static const char *why_waiting(struct arena *arena, const struct sighting *sighting)
{
    if (sighting_is(sighting, "CONFIGURING"))
        return "its nodes are being made ready";
    for (size_t i = 0; i < COUNT_OF(waits); i++)
        if (text_starts(sighting->reason, waits[i].reason))
            return arena_printf(arena, "%s (%s)", waits[i].words, sighting->reason);
    return *sighting->reason ? sighting->reason : NULL;
}

/* Of a job that has left no outcome. */
static struct outcome_note failure(const struct slurm_job *job, const struct sighting *sighting)
{
    struct arena *arena = job->locker.arena;
    if (!sighting->is_known && locker_order(job->locker) != ORDER_NONE)
        return (struct outcome_note){STOPPED, "it was cancelled"};
    if (!sighting->is_known)
        return (struct outcome_note){
            STATUS_INTERNAL, locker_was_reached(job->locker)
                                 ? "Slurm has forgotten it, and it left no status"
                                 : "Slurm has forgotten it, and it never ran in its directory"};
    if (!locker_was_reached(job->locker) && sighting->wait_status == W_EXITCODE(STATUS_INTERNAL, 0))
        return (struct outcome_note){
            STATUS_INTERNAL,
            arena_printf(
                arena,
                "the first of its nodes (%s) cannot see %s; submit from a directory that all "
                "nodes share, or name one in slurm.folder",
                sighting->nodes, job->locker.path)};
    int status = WIFEXITED(sighting->wait_status) ? WEXITSTATUS(sighting->wait_status) : 0;
    return (struct outcome_note){status ? status : STATUS_INTERNAL,
                                 arena_printf(arena, "Slurm says that its batch script failed (%s)",
                                              *sighting->reason ? sighting->reason : "no reason")};
}

struct submission_state standing_by_sighting(const struct slurm_job *job,
                                             const struct sighting *sighting)
{
    for (size_t i = 0; i < COUNT_OF(endings); i++)
        if (sighting_is(sighting, endings[i].state))
            return ended(job, endings[i].outcome);
    if (!sighting->is_known || sighting_is(sighting, "FAILED"))
        return ended(job, failure(job, sighting));
    struct submission_state progress = {SUBMISSION_RUNNING, .where = where(job)};
    if (sighting_is_queued(sighting)) {
        progress.stage = SUBMISSION_QUEUED;
        progress.detail = why_waiting(job->locker.arena, sighting);
    } else if (sighting_is(sighting, "COMPLETING")) {
        progress.detail =
            arena_printf(job->locker.arena, "Slurm is ending its processes on %s", sighting->nodes);
    } else if (sighting_is(sighting, "SUSPENDED") || sighting_is(sighting, "STOPPED")) {
        progress.detail = "Slurm has suspended it";
    }
    return progress;
}

/* Clusters may share their users' directories, and that another does not know the job says nothing.
 */
static bool is_asked_at_home(const struct slurm_job *job, struct error *error)
{
    if (!job->home)
        return true;
    const char *here = queue_setting(job->locker.arena, "ClusterName", error);
    return here &&
           (text_equal(here, job->home) ||
            fail_invalid(
                error,
                "job %s was submitted to the Slurm cluster %s, and this is %s; run this there",
                job->ticket.id, job->home, here));
}

/* The controller forgets a job within minutes. Accounting may be behind, or list it for ever. */
static void ask_accounting(const struct slurm_job *job, struct submission_state *progress)
{
    struct sighting record;
    if (!queue_recall(job->locker.arena, &job->ticket, &record))
        return;
    struct submission_state recorded = standing_by_sighting(job, &record);
    if (recorded.stage == SUBMISSION_ENDED)
        *progress = recorded;
}

bool standing_find(const struct slurm_job *job, struct sighting *sighting,
                   struct submission_state *progress, struct error *error)
{
    *sighting = (struct sighting){0};
    if (standing_by_dir(job, progress))
        return true;
    if (!queue_look(job->locker.arena, &job->ticket, sighting, error) ||
        (!sighting->is_known && !is_asked_at_home(job, error)))
        return false;
    /* It may have ended in between. */
    if (standing_by_dir(job, progress))
        return true;
    *progress = standing_by_sighting(job, sighting);
    if (!sighting->is_known)
        ask_accounting(job, progress);
    if (progress->stage == SUBMISSION_ENDED)
        locker_shred(job->locker);
    return true;
}

bool slurm_job_cancel(const struct slurm_job *job, bool now, struct error *error)
{
    struct sighting sighting;
    struct submission_state progress;
    locker_give_order(job->locker, now ? ORDER_KILL : ORDER_STOP);
    if (!standing_find(job, &sighting, &progress, error))
        return false;
    if (progress.stage != SUBMISSION_ENDED && !queue_cancel(job->locker.arena, &job->ticket, error))
        return false;
    if (progress.stage == SUBMISSION_QUEUED)
        locker_shred(job->locker);
    return true;
}
