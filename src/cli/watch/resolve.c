/* Which job an operand means. */
#include "cli/watch/jobs.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/format.h"
#include "job/outcome.h"
#include "job/secrets.h"
#include "observe/timed_files.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_LISTED = 8,
    FEWEST_TELLING_LETTERS = 3,
};

/* An operand is tried as each in turn. */
enum likeness {
    SAME_NAME,
    SAME_SUBMISSION,
    SAME_PID,
    SAME_JOB_ID,
    IN_HUNG_DIR,
    PART_OF_NAME,
    LIKENESS_COUNT,
};

/* A stale pid or a mistyped id, such as "12" or "b", is in many a name by chance. */
static bool is_telling(const char *word)
{
    int letters = 0;
    for (; *word; word++)
        letters += *word >= 'a' && *word <= 'z';
    return letters >= FEWEST_TELLING_LETTERS;
}

static bool is_like(struct arena *arena, const struct launcher *launcher, const char *word,
                    enum likeness likeness)
{
    int pid;
    /* With "@" in front, the id is not taken for that of a receipt. */
    if (likeness == SAME_SUBMISSION)
        return *launcher->submission && text_equal(launcher->submission, word + (*word == '@'));
    if (likeness == SAME_PID)
        return text_to_int(word, 1, INT_MAX, &pid) && pid == launcher->pid;
    if (likeness == IN_HUNG_DIR)
        return timed_is_blocked(word) &&
               text_starts(launcher->events,
                           arena_printf(arena, "%s/", path_absolute(arena, word)));
    if (likeness == PART_OF_NAME)
        return is_telling(word) && strstr(launcher->name, word);
    return text_equal(likeness == SAME_NAME ? launcher->name : launcher->job_id, word);
}

static struct jobs jobs_like(struct arena *arena, const struct jobs *all, const char *word,
                             enum likeness likeness)
{
    struct jobs found = {arena_alloc(arena, (size_t)all->count, sizeof *found.items), 0};
    for (int i = 0; i < all->count; i++) {
        bool matches = false;
        for (int j = 0; j < all->items[i].launchers.count; j++)
            matches |= is_like(arena, all->items[i].launchers.items[j], word, likeness);
        if (matches)
            found.items[found.count++] = all->items[i];
    }
    return found;
}

static struct jobs those_alive(struct arena *arena, const struct jobs *all)
{
    struct jobs found = {arena_alloc(arena, (size_t)all->count, sizeof *found.items), 0};
    for (int i = 0; i < all->count; i++)
        if (launcher_is_alive(job_primary_launcher(&all->items[i])))
            found.items[found.count++] = all->items[i];
    return found;
}

static bool refuse_to_guess(struct arena *arena, const struct jobs *jobs, const char *how,
                            struct error *error)
{
    struct buffer list = {0};
    int first = jobs->count > MAX_LISTED ? jobs->count - MAX_LISTED : 0;
    for (int i = first; i < jobs->count; i++) {
        const struct launcher *launcher = job_primary_launcher(&jobs->items[i]);
        buffer_printf(&list, "\n  %.40s  %s  pid %d  %s", jobs->items[i].name,
                      job_state_text(arena, &jobs->items[i]), launcher->pid,
                      text_printable_line(arena, arena_printf(arena, "%.50s", launcher->script)));
    }
    if (first > 0)
        buffer_printf(&list, "\n  and %d older", first);
    return fail_invalid(error, "%d jobs %s; name one:%s", jobs->count, how,
                        buffer_finish(&list, arena));
}

static bool was_turned_away(const struct job *job, const struct job *earlier)
{
    const struct launcher *launcher = job_primary_launcher(job);
    return text_equal(launcher->outcome, outcome_name(OUTCOME_REFUSED)) &&
           job_primary_launcher(earlier)->last_event > launcher->started;
}

/* A launcher that a running job has refused does not hide that job afterwards. */
static struct job latest_of(const struct jobs *jobs)
{
    int latest = jobs->count - 1;
    for (int earlier = latest - 1; earlier >= 0; earlier--)
        if (was_turned_away(&jobs->items[latest], &jobs->items[earlier]))
            latest = earlier;
    return jobs->items[latest];
}

/* The one that runs, or else the latest. There is at least one. */
static bool choose(struct arena *arena, const struct jobs *jobs, struct job *job,
                   struct error *error)
{
    struct jobs alive = those_alive(arena, jobs);
    if (alive.count > 1)
        return refuse_to_guess(arena, &alive, "are running", error);
    *job = alive.count ? alive.items[0] : latest_of(jobs);
    return true;
}

static struct jobs jobs_of_user(struct arena *arena)
{
    struct launchers launchers = launchers_of_user(arena);
    return jobs_gather(arena, &launchers);
}

static bool find_only(struct arena *arena, enum job_need need, struct job *job, struct error *error)
{
    struct jobs jobs = jobs_of_user(arena);
    if (jobs.count == 0 || (need == JOB_RUNNING && those_alive(arena, &jobs).count == 0))
        return fail_invalid(
            error,
            "you have no %sjob on this machine; name another by its log directory, or by "
            "its coordinator's HOST:PORT",
            need == JOB_RUNNING ? "running " : "");
    return choose(arena, &jobs, job, error);
}

static bool find_at_address(const struct invocation *invocation, struct endpoint endpoint,
                            struct job *job, struct error *error)
{
    struct arena *arena = invocation->arena;
    struct env env = env_from(arena, environ);
    *job = (struct job){
        .arena = arena,
        .name = arena_printf(arena, "at %s", endpoint_format(arena, endpoint.host, endpoint.port)),
        .coordinator.coordinator = endpoint};
    if (!secret_read_token(&invocation->options, &env, &job->coordinator.token, error))
        return false;
    if (!job->coordinator.token)
        return fail_invalid(
            error,
            "the job %s answers only to a token; for a job with none, run this as its "
            "owner on one of its nodes",
            job->name);
    json_t *question = query_names_only();
    json_t *reply = job_query(job, QUERY_EVENTS, question, error);
    json_decref(question);
    json_decref(reply);
    return job->is_running && reply;
}

static bool refuse_unknown(struct arena *arena, const char *word, struct error *error)
{
    const char *shown = text_printable_line(arena, word);
    if (timed_is_blocked(word))
        return fail(error, ERROR_TIMED_OUT,
                    "'%s' is none of the jobs that can be found while that file system hangs",
                    shown);
    if (access(word, F_OK) < 0 && errno != EACCES)
        return fail_invalid(error,
                            "'%s' is no directory, and none of your jobs on this machine; "
                            "'longboat status --all' lists them",
                            shown);
    if (access(word, R_OK) < 0)
        return fail_invalid(error, "cannot read %s: %s", shown, strerror(errno));
    return fail_invalid(
        error, "%s holds no job's events; a log directory has them in longboat/*/events.jsonl",
        shown);
}

static bool find_named(const struct invocation *invocation, const char *word, struct job *job,
                       struct error *error)
{
    struct arena *arena = invocation->arena;
    struct launchers logged = launchers_under(arena, word);
    struct endpoint endpoint;
    if (logged.trouble && logged.count == 0)
        return fail_invalid(error, "%s", text_printable_line(arena, logged.trouble));
    if (logged.trouble)
        log_warning("passing over a job: %s", text_printable_line(arena, logged.trouble));
    if (logged.count > 0) {
        struct jobs jobs = jobs_gather(arena, &logged);
        return choose(arena, &jobs, job, error);
    }
    struct jobs all = jobs_of_user(arena);
    for (enum likeness likeness = 0; *word && likeness < LIKENESS_COUNT; likeness++) {
        struct jobs found = jobs_like(arena, &all, word, likeness);
        if (found.count > 1 && likeness == PART_OF_NAME)
            return refuse_to_guess(arena, &found, "have that in their names", error);
        if (found.count > 0)
            return choose(arena, &found, job, error);
    }
    if (endpoint_parse(arena, word, &endpoint) && endpoint.port > 0 &&
        host_is_valid_or_ipv6(endpoint.host))
        return find_at_address(invocation, endpoint, job, error);
    return refuse_unknown(arena, word, error);
}

bool job_fail_unreachable(const struct job *job, struct error *error)
{
    const struct launcher *launcher = job_primary_launcher(job);
    const char *way_in = "its coordinator's HOST:PORT and its token (--token-file)";
    struct stat status;
    if (!launcher)
        return fail_invalid(error, "the job %s has ended", job->name);
    if (launcher->state == LAUNCHER_ENDED)
        return fail_invalid(error, "job %s has ended: %s", job->name,
                            job_state_text(job->arena, job));
    if (launcher->state == LAUNCHER_KILLED)
        return fail_invalid(error, "job %s is not running: its launcher was killed", job->name);
    if (launcher->state == LAUNCHER_REMOTE)
        return fail_invalid(error, "job %s was started on %s; run this there, or give %s",
                            job->name, text_printable_line(job->arena, launcher->host), way_in);
    if (stat(arena_printf(job->arena, "/proc/%d", launcher->pid), &status) == 0 &&
        status.st_uid != geteuid())
        return fail_invalid(
            error, "job %s is another user's; only its owner gets in, or someone who gives %s",
            job->name, way_in);
    return fail_invalid(error, "job %s runs as pid %d, but does not listen in %s", job->name,
                        launcher->pid, text_printable_line(job->arena, launcher->control));
}

static bool find_meant(const struct invocation *invocation, enum job_need need, struct job *job,
                       struct error *error)
{
    const struct strlist *operands = &invocation->options.operands;
    return operands->count ? find_named(invocation, operands->items[0], job, error)
                           : find_only(invocation->arena, need, job, error);
}

bool job_resolve(const struct invocation *invocation, enum job_need need, struct job *job,
                 struct error *error)
{
    const struct strlist *operands = &invocation->options.operands;
    if (operands->count > 1)
        return fail_invalid(error, "expected one job, and not '%s' as well",
                            text_printable_line(invocation->arena, operands->items[1]));
    bool is_found = find_meant(invocation, need, job, error);
    /* The job that is meant may be on a file system that is only slow. */
    if (!(is_found && job->is_running) && timed_is_blocked(NULL) && timed_await_blocked())
        is_found = find_meant(invocation, need, job, error);
    if (!(is_found && job->is_running) && !timed_check_listings(error))
        return false;
    if (!is_found)
        return false;
    return job->is_running || need == JOB_RUNNING_OR_NOT || job_fail_unreachable(job, error);
}
