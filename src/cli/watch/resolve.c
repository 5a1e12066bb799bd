#include "cli/watch/resolve.h"

#include "base/array.h"
#include "base/buffer.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "job/outcome.h"
#include "job/secrets.h"
#include "observe/timed_files.h"

#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_JOBS_LISTED = 8,
    /* A stale pid or a mistyped id, such as "12" or "b", is in many a name by chance. */
    MIN_LETTERS_IN_SUBSTRING = 3,
};

/* An operand is tried as each in turn. */
enum operand_match {
    MATCH_NAME,
    MATCH_JOB_NAME,
    MATCH_SUBMISSION,
    MATCH_PID,
    MATCH_JOB_ID,
    MATCH_HUNG_DIR, /* which cannot be searched, but which a launcher says that it uses */
    MATCH_SUBSTRING,
    MATCH_COUNT,
};

static int count_letters(const char *text)
{
    int letters = 0;
    for (; *text; text++)
        letters += *text >= 'a' && *text <= 'z';
    return letters;
}

static bool launcher_matches(struct arena *arena, const struct launcher *launcher,
                             const char *operand, enum operand_match match)
{
    int pid;
    switch (match) {
    case MATCH_NAME:
        return text_equal(launcher->record->name, operand);
    case MATCH_JOB_NAME:
        return text_equal(launcher->record->job_name, operand);
    case MATCH_SUBMISSION: /* with "@" in front, the id is not looked up as a submitted job's */
        return *launcher->record->submission &&
               text_equal(launcher->record->submission, operand + (*operand == '@'));
    case MATCH_PID:
        return text_to_int(operand, 1, INT_MAX, &pid) && pid == launcher->record->pid;
    case MATCH_JOB_ID:
        return text_equal(launcher->record->job_id, operand);
    case MATCH_HUNG_DIR:
        return timed_is_blocked(operand) &&
               text_starts(launcher->events,
                           arena_printf(arena, "%s/", path_absolute(arena, operand)));
    default:
        return count_letters(operand) >= MIN_LETTERS_IN_SUBSTRING &&
               strstr(launcher->record->name, operand);
    }
}

static struct jobs matching_jobs(struct arena *arena, const struct jobs *all, const char *operand,
                                 enum operand_match match)
{
    struct jobs found = {0};
    for (int i = 0; i < all->count; i++) {
        bool matches = false;
        for (int j = 0; j < all->items[i].launchers.count; j++)
            matches |= launcher_matches(arena, all->items[i].launchers.items[j], operand, match);
        if (matches)
            *ARRAY_ADD(arena, found.items, found.count) = all->items[i];
    }
    return found;
}

static struct jobs live_jobs(struct arena *arena, const struct jobs *all)
{
    struct jobs found = {0};
    for (int i = 0; i < all->count; i++)
        if (job_is_alive(&all->items[i]))
            *ARRAY_ADD(arena, found.items, found.count) = all->items[i];
    return found;
}

static bool fail_ambiguous(struct arena *arena, const struct jobs *jobs, const char *how,
                           struct error *error)
{
    struct buffer list = {0};
    int first = jobs->count > MAX_JOBS_LISTED ? jobs->count - MAX_JOBS_LISTED : 0;
    for (int i = first; i < jobs->count; i++) {
        const struct launcher *launcher = job_primary_launcher(&jobs->items[i]);
        buffer_printf(
            &list, "\n  %.40s  %s  pid %d  %s", jobs->items[i].name,
            job_state_text(arena, &jobs->items[i]), launcher->record->pid,
            text_printable_line(arena, arena_printf(arena, "%.50s", launcher->record->script)));
    }
    if (first > 0)
        buffer_printf(&list, "\n  and %d older", first);
    return fail_invalid(error, "%d jobs %s; name one:%s", jobs->count, how,
                        buffer_finish(&list, arena));
}

/* A launcher that a running job refused does not hide that job afterwards. */
static struct job latest_job(const struct jobs *jobs)
{
    int latest = jobs->count - 1;
    for (int earlier = latest - 1; earlier >= 0; earlier--) {
        const struct launcher *launcher = job_primary_launcher(&jobs->items[latest]);
        if (text_equal(launcher->record->outcome, outcome_name(OUTCOME_REFUSED)) &&
            job_primary_launcher(&jobs->items[earlier])->record->last_event >
                launcher->record->start)
            latest = earlier;
    }
    return jobs->items[latest];
}

/* The one that runs, or else the latest. There is at least one. */
static bool choose_job(struct arena *arena, const struct jobs *jobs, struct job *job,
                       struct error *error)
{
    struct jobs live = live_jobs(arena, jobs);
    if (live.count > 1)
        return fail_ambiguous(arena, &live, "are running", error);
    *job = live.count ? live.items[0] : latest_job(jobs);
    return true;
}

static bool resolve_default(struct arena *arena, enum job_need need, struct job *job,
                            struct error *error)
{
    struct jobs jobs = jobs_from_launchers(arena, launchers_of_user(arena));
    if (jobs.count == 0 || (need == JOB_RUNNING && live_jobs(arena, &jobs).count == 0))
        return fail_invalid(error,
                            "you have no %sjob on this machine; name another by its log "
                            "directory, or by its coordinator's HOST:PORT",
                            need == JOB_RUNNING ? "running " : "");
    return choose_job(arena, &jobs, job, error);
}

static bool resolve_address(const struct invocation *invocation, struct endpoint endpoint,
                            struct job *job, struct error *error)
{
    struct arena *arena = invocation->arena;
    struct env env = env_from(arena, environ);
    *job = (struct job){
        .arena = arena,
        .name = arena_printf(arena, "at %s", endpoint_format(arena, endpoint.host, endpoint.port)),
        .address.coordinator = endpoint};
    if (!secret_read_token(&invocation->options, &env, &job->address.token, error))
        return false;
    if (!job->address.token)
        return fail_invalid(error,
                            "the job %s answers only to a token; for a job with none, run this "
                            "as its owner on one of its nodes",
                            job->name);
    /* The cheapest query, to which each node gives only its name. */
    json_t *reply = job_query(job, QUERY_EVENTS, NULL, error);
    json_decref(reply);
    return reply != NULL;
}

static bool fail_unknown(struct arena *arena, const char *operand, struct error *error)
{
    const char *shown = text_printable_line(arena, operand);
    if (timed_is_blocked(operand))
        return fail(error, ERROR_TIMED_OUT,
                    "'%s' is none of the jobs that can be found while that file system hangs",
                    shown);
    if (access(operand, F_OK) < 0 && errno != EACCES)
        return fail_invalid(error,
                            "'%s' is no directory, and none of your jobs on this machine; "
                            "'longboat status --all' lists them",
                            shown);
    if (access(operand, R_OK) < 0)
        return fail_invalid(error, "cannot read %s: %s", shown, strerror(errno));
    return fail_invalid(
        error, "%s holds no job's events; a log directory has them in longboat/*/events.jsonl",
        shown);
}

/* As a path, then as one of the user's jobs, and then as an address. */
static bool resolve_operand(const struct invocation *invocation, const char *operand,
                            struct job *job, struct error *error)
{
    struct arena *arena = invocation->arena;
    struct launchers logged = launchers_under(arena, operand);
    if (logged.error && logged.count == 0)
        return fail_invalid(error, "%s", text_printable_line(arena, logged.error));
    if (logged.error)
        log_warning("passing over a job: %s", text_printable_line(arena, logged.error));
    if (logged.count > 0) {
        struct jobs jobs = jobs_from_launchers(arena, logged);
        return choose_job(arena, &jobs, job, error);
    }
    struct jobs all = jobs_from_launchers(arena, launchers_of_user(arena));
    for (enum operand_match match = 0; *operand && match < MATCH_COUNT; match++) {
        struct jobs found = matching_jobs(arena, &all, operand, match);
        if (found.count > 1 && match == MATCH_SUBSTRING)
            return fail_ambiguous(arena, &found, "have that in their names", error);
        if (found.count > 0)
            return choose_job(arena, &found, job, error);
    }
    struct endpoint endpoint;
    if (endpoint_parse(arena, operand, &endpoint) && endpoint.port > 0 &&
        host_is_valid_or_ipv6(endpoint.host))
        return resolve_address(invocation, endpoint, job, error);
    return fail_unknown(arena, operand, error);
}

static bool resolve_once(const struct invocation *invocation, enum job_need need, struct job *job,
                         struct error *error)
{
    const struct strlist *operands = &invocation->options.operands;
    if (operands->count == 0)
        return resolve_default(invocation->arena, need, job, error);
    return resolve_operand(invocation, operands->items[0], job, error);
}

/* For a job that is not `is_running`. */
static bool fail_unreachable(const struct job *job, struct error *error)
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
                            job->name, text_printable_line(job->arena, launcher->record->host),
                            remedy);
    if (stat(arena_printf(job->arena, "/proc/%d", launcher->record->pid), &process) == 0 &&
        process.st_uid != geteuid())
        return fail_invalid(
            error, "job %s is another user's; only its owner gets in, or someone who gives %s",
            job->name, remedy);
    return fail_invalid(error, "job %s runs as pid %d, but does not listen in %s", job->name,
                        launcher->record->pid,
                        text_printable_line(job->arena, launcher->record->control));
}

bool job_resolve(const struct invocation *invocation, enum job_need need, struct job *job,
                 struct error *error)
{
    const struct strlist *operands = &invocation->options.operands;
    if (operands->count > 1)
        return fail_invalid(error, "expected one job, and not '%s' as well",
                            text_printable_line(invocation->arena, operands->items[1]));
    bool found = resolve_once(invocation, need, job, error);
    /* The job that is meant may be on a file system that is only slow. */
    if (!(found && job->is_running) && timed_is_blocked(NULL) && timed_await_blocked())
        found = resolve_once(invocation, need, job, error);
    if (found && job->is_running)
        return true;
    if (!timed_check_listings(error) || !found)
        return false;
    if (need == JOB_RUNNING || (need == JOB_RUNNING_OR_ENDED && job_is_alive(job)))
        return fail_unreachable(job, error);
    return true;
}
