#include "submit/kubernetes/follow.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/kubernetes/manifests.h"
#include "submit/kubernetes/pod_logs.h"

enum {
    FIRST_NOTICE_AFTER = 5000, /* most waits are shorter */
    /* An explanation can take further requests. */
    EXPLAIN_INTERVAL = 15000,
    IDLE_EXPLAIN_INTERVAL = 120000,
    LINGER = 15000, /* for the other launchers to end once one has */
};

struct kube_follower {
    struct follower *follower;
    struct arena *arena; /* for what outlasts a poll */
    struct kube_job job; /* whose arena is that of the latest poll */
    const struct kube_options *options;
    millis grace_period;
    struct pod_logs *logs;
    struct strlist reported; /* the pods whose problem has been logged */
    int running, pod_count;  /* at the last poll */

    /* Each of these times is NEVER until that begins. */
    millis unreachable_since;
    millis waiting_since; /* for pods */
    millis ending_since;  /* from then on `status` stands */
    millis idle_since;    /* with no pod left running */

    bool was_queued, was_short;
    millis explain_at;
    const char *explanation; /* of the wait, or NULL */

    int status;
    const char *reason; /* or NULL */
    bool is_deleted, is_killed, has_removed_pending;
};

static void *follow_attach(struct follower *follower, struct submission *submission,
                           const struct job_record *record)
{
    struct kube_follower *kube = arena_alloc(submission->arena, 1, sizeof *kube);
    *kube = (struct kube_follower){.follower = follower,
                                   .arena = submission->arena,
                                   .job = kube_job_load(record),
                                   .options = submission->options,
                                   .grace_period = manifests_grace_period(submission),
                                   .unreachable_since = NEVER,
                                   .waiting_since = NEVER,
                                   .ending_since = NEVER,
                                   .idle_since = NEVER};
    kube->logs = pod_logs_new(&kube->job, follower);
    log_info("submitted job %s to %s", record->id, kube_job_where(&kube->job));
    return kube;
}

/* The first call counts. */
static void begin_ending(struct kube_follower *kube, int status, const char *reason)
{
    if (kube->ending_since != NEVER)
        return;
    kube->ending_since = clock_now();
    kube->status = status;
    kube->reason = reason ? arena_strdup(kube->arena, reason) : NULL;
    follower_poll_soon(kube->follower);
}

static bool delete_job(struct kube_follower *kube, int status, const char *reason,
                       struct error *error)
{
    begin_ending(kube, status, reason);
    if (!kube->is_deleted && !kube_delete(&kube->job, error))
        return fail_with_status(error, status, "%s%scannot stop the job: %s", reason ? reason : "",
                                reason ? "; " : "", arena_strdup(kube->job.arena, error->message));
    kube->is_deleted = true;
    return true;
}

static bool follow_stop(void *context, int signal, struct error *error)
{
    struct kube_follower *kube = context;
    if (!delete_job(kube, STATUS_STOPPED, NULL, error))
        return false;
    kube->is_killed = signal == SIGKILL;
    if (kube->is_killed && !kube_kill(&kube->job, error))
        log_error("%s", error->message);
    return true;
}

/* Kubernetes would keep trying. To it, a lack of memory is a SIGKILL like any other. A job that has
 * ended for another reason is short of pods too. */
static bool dooms_the_job(const struct kube_state *state, const struct kube_pod *pod)
{
    return (pod->cannot_start || pod->was_oom_killed) && state->is_short &&
           (!state->is_decided || (state->status != 0 && state->status == pod->status));
}

/* A pod stays listed long after the job has got over its loss. */
static bool check_pods(struct kube_follower *kube, const struct kube_state *state,
                       struct error *error)
{
    for (const struct kube_pod *pod = state->pods; pod < state->pods + state->pod_count; pod++) {
        if (!pod->problem || strlist_find(&kube->reported, pod->name) >= 0)
            continue;
        if (dooms_the_job(state, pod))
            return delete_job(kube, pod->status ? pod->status : STATUS_INTERNAL,
                              arena_printf(kube->job.arena, "pod %s %s", pod->name, pod->problem),
                              error);
        if (pod->phase == POD_ENDED && !state->is_decided) {
            strlist_add(kube->arena, &kube->reported, arena_strdup(kube->arena, pod->name));
            log_warning("pod %s of node %d %s", pod->name, pod->node, pod->problem);
        }
    }
    return true;
}

/* An elastic job that has enough pods can wait for the rest as long as it runs. */
static bool check_wait(struct kube_follower *kube, const struct kube_state *state,
                       struct error *error)
{
    millis now = clock_now();
    if (!state->awaits_pods || kube->waiting_since == NEVER ||
        kube->was_queued != state->is_queued || kube->was_short != state->is_short) {
        kube->waiting_since = state->awaits_pods ? now : NEVER;
        kube->explain_at = now + (state->is_queued ? 0 : FIRST_NOTICE_AFTER);
        kube->explanation = NULL;
        kube->was_queued = state->is_queued;
        kube->was_short = state->is_short;
    }
    const char *key = state->is_queued ? "queue_timeout" : "start_timeout";
    millis timeout = state->is_queued ? kube->options->queue_timeout : kube->options->start_timeout;
    bool has_timed_out = state->is_short && now - kube->waiting_since >= timeout;
    if (!state->awaits_pods || (now < kube->explain_at && !has_timed_out))
        return true;

    struct arena *arena = kube->job.arena;
    const char *why = kube_explain_wait(&kube->job, state);
    why = why ? why : "Kubernetes has yet to create a pod";
    if (has_timed_out)
        return delete_job(kube, STATUS_TIMED_OUT,
                          arena_printf(arena, "timed out after %g s (kubernetes.%s): %s",
                                       clock_seconds(timeout), key, why),
                          error);
    if (state->is_short) {
        why = arena_printf(arena, "waiting up to %g s (kubernetes.%s): %s", clock_seconds(timeout),
                           key, why);
        kube->explain_at = now + clock_earlier(now - kube->waiting_since, EXPLAIN_INTERVAL);
    } else {
        why = arena_printf(arena, "going on with %d pod%s: %s", state->running,
                           plural(state->running), why);
        kube->explain_at = now + IDLE_EXPLAIN_INTERVAL;
    }
    if (!text_equal(why, kube->explanation))
        kube->explanation = arena_strdup(kube->arena, why);
    return true;
}

/* Returns whether there is nothing more to wait for; else it may set `detail`. A dead machine's pod
 * and its log never end. */
static bool has_finished(struct kube_follower *kube, const struct kube_state *state,
                         const char **detail)
{
    millis now = clock_now(), waited = now - kube->ending_since;
    if (!kube->is_deleted && !kube->has_removed_pending &&
        (state->running == 0 || waited >= LINGER)) {
        kube->has_removed_pending = true;
        kube_remove_pending_pods(&kube->job, state);
    }
    if (state->running > 0) {
        if (waited >= FIRST_NOTICE_AFTER)
            *detail = arena_printf(kube->job.arena, "waiting for %d pod%s to end", state->running,
                                   plural(state->running));
        if (waited < kube->grace_period + kube->options->start_timeout)
            return false;
        log_warning("gave up on %d pod%s, whose machines may be down", state->running,
                    plural(state->running));
        return true;
    }
    if (pod_logs_are_done(kube->logs))
        return true;
    kube->idle_since = clock_earlier(kube->idle_since, now);
    millis quiet = now - clock_later(kube->idle_since, pod_logs_active_at(kube->logs));
    if (quiet >= FIRST_NOTICE_AFTER)
        *detail = "waiting for the end of the pods' logs";
    if (quiet >= POD_LOG_TIMEOUT)
        log_warning("the end of some pod's log has not arrived");
    return quiet >= POD_LOG_TIMEOUT;
}

/* The time counts from the first failure, since the last answer may be old only because this
 * process was suspended, or held up by its reader. */
static bool fail_to_reach(struct kube_follower *kube, struct error *error)
{
    if (error->kind == ERROR_INTERRUPTED)
        return false;
    if (clock_now() - kube->unreachable_since >= kube->options->start_timeout)
        return fail(error, ERROR_TIMED_OUT, "timed out (kubernetes.start_timeout): %s",
                    arena_strdup(kube->job.arena, error->message));
    kube->unreachable_since = clock_earlier(kube->unreachable_since, clock_now());
    error->kind = ERROR_UNAVAILABLE;
    return false;
}

static bool report_end(const struct kube_follower *kube, struct submission_state *result)
{
    *result = (struct submission_state){
        .stage = SUBMISSION_ENDED, .status = kube->status, .detail = kube->reason};
    return true;
}

static bool follow_poll(void *context, struct arena *arena, struct submission_state *result,
                        struct error *error)
{
    struct kube_follower *kube = context;
    struct kube_state state;
    if (kube->is_killed)
        return report_end(kube, result);
    kube->job.arena = arena;
    if (!kube_get_state(&kube->job, &state, error))
        return fail_to_reach(kube, error);
    kube->unreachable_since = NEVER;
    if (state.running != kube->running || state.pod_count != kube->pod_count)
        follower_poll_soon(kube->follower);
    kube->running = state.running;
    kube->pod_count = state.pod_count;
    pod_logs_update(kube->logs, &state);

    if (kube->ending_since == NEVER && !check_pods(kube, &state, error))
        return false;
    if (state.is_deleted && kube_job_was_stopped(&kube->job))
        begin_ending(kube, STATUS_STOPPED, NULL);
    if (state.is_decided)
        begin_ending(kube, state.status, state.reason);
    result->stage = SUBMISSION_RUNNING;
    if (kube->ending_since == NEVER) {
        bool ok = check_wait(kube, &state, error);
        result->detail = kube->explanation;
        return ok;
    }
    if (has_finished(kube, &state, &result->detail))
        return report_end(kube, result);
    return true;
}

static void follow_detach(void *context)
{
    pod_logs_free(((struct kube_follower *)context)->logs);
}

const struct follow_ops kube_follow_ops = {
    .min_poll_interval = 250,
    .max_poll_interval = 5000,
    .outlives_terminal = true,
    .attach = follow_attach,
    .poll = follow_poll,
    .stop = follow_stop,
    .detach = follow_detach,
};
