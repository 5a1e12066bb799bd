#include "submit/kubernetes/follow.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/kubernetes/manifests.h"
#include "submit/kubernetes/streams.h"

#include <signal.h>

enum {
    /* Between two looks at the cluster. They grow rarer while nothing changes. */
    SHORTEST_PAUSE = 250,
    MAX_PAUSE = 5000,
    PAUSE_SHARE = 4,
    /* Most waits are shorter, and are not worth a word. */
    FIRST_REMARK_AFTER = 5000,
    EXPLAIN_EVERY = 15000,
    REPEAT_EVERY = 120000,
    /* For the other launchers to end once one has. */
    TIME_TO_SETTLE = 15000,
};

struct follower {
    struct job_record *job_record;
    const struct kube_section *kube;
    millis grace;
    struct streams *streams;
    struct survey survey;
    struct strlist told; /* the pods whose trouble has been reported */

    millis changed_at;
    millis out_of_touch_since; /* or NEVER */

    millis waiting_since; /* or NEVER */
    bool was_queued, was_short;
    millis explain_at, repeat_at;
    const char *explanation;

    millis ending_since; /* or NEVER; from then on `status` stands */
    millis idle_since;   /* likewise; when no pod was left running */
    int status;
    const char *reason; /* or NULL */
    bool is_cancelled, is_swept, was_interrupted;
    bool is_leaving; /* with `status`, while the job may go on */
};

static void leave(struct follower *follower, int status)
{
    const char *id = follower->job_record->id;
    log_info("job %s is left to the cluster; reach it with 'longboat status %s', logs and stop", id,
             id);
    follower->is_leaving = true;
    follower->status = status;
}

static void note_ending(struct follower *follower, int status, const char *reason)
{
    if (follower->ending_since != NEVER)
        return;
    follower->ending_since = follower->changed_at = clock_now();
    follower->repeat_at = 0;
    follower->status = status;
    follower->reason = reason ? arena_strdup(follower->job_record->arena, reason) : NULL;
}

static void cancel(struct follower *follower, int status, const char *reason)
{
    struct error error;
    note_ending(follower, status, reason);
    follower->is_cancelled = true;
    if (cluster_delete(follower->job_record, &error))
        return;
    log_error("%s%scannot stop the job: %s", reason ? reason : "", reason ? "; " : "",
              error.message);
    leave(follower, status);
}

static void take_interrupt(struct follower *follower, int signal)
{
    struct error error;
    if (signal == SIGHUP) {
        leave(follower, STATUS_SIGNAL_BASE + signal);
    } else if (!follower->was_interrupted) {
        follower->was_interrupted = true;
        log_info("stopping job %s; a second Ctrl-C kills it", follower->job_record->id);
        cancel(follower, STATUS_SIGNAL_BASE + signal, NULL);
    } else if (signal == SIGINT) {
        log_info("killing job %s", follower->job_record->id);
        if (!cluster_kill(follower->job_record, &error))
            log_error("%s", error.message);
        job_record_note_end(follower->job_record, follower->status);
        follower->is_leaving = true;
    }
}

/* Kubernetes would keep trying. To it, a lack of memory is a SIGKILL like any other. A job that has
 * ended for another reason is short of pods too. */
static bool dooms_the_job(const struct survey *survey, const struct kube_pod *pod)
{
    return (pod->cannot_start || pod->lacked_memory) && survey->is_short &&
           (!survey->is_decided || (survey->status != 0 && survey->status == pod->status));
}

/* A pod stays listed long after the job has got over its loss. */
static void attend_to_pod(struct follower *follower, const struct kube_pod *pod)
{
    struct arena *arena = follower->job_record->arena;
    if (!pod->trouble || follower->ending_since != NEVER ||
        strlist_find(&follower->told, pod->name) >= 0)
        return;
    if (dooms_the_job(&follower->survey, pod)) {
        cancel(follower, pod->status ? pod->status : STATUS_INTERNAL,
               arena_printf(arena, "pod %s %s", pod->name, pod->trouble));
    } else if (pod->state == POD_HAS_ENDED && !follower->survey.is_decided) {
        strlist_add(arena, &follower->told, arena_strdup(arena, pod->name));
        log_warning("pod %s of node %d %s", pod->name, pod->node, pod->trouble);
    }
}

static void explain_wait(struct follower *follower, millis deadline, const char *key)
{
    struct survey *survey = &follower->survey;
    const char *why = cluster_explain_wait(follower->job_record, survey);
    millis now = clock_now();
    why = why ? why : "Kubernetes has yet to create a pod";
    follower->explain_at = now + clock_earlier(now - follower->waiting_since, EXPLAIN_EVERY);
    if (now >= deadline) {
        cancel(follower, STATUS_TIMED_OUT,
               arena_printf(&survey->arena, "timed out after %g s (kubernetes.%s): %s",
                            clock_seconds(deadline - follower->waiting_since), key, why));
    } else if (!text_equal(why, follower->explanation) || now >= follower->repeat_at) {
        follower->explanation = arena_strdup(follower->job_record->arena, why);
        follower->repeat_at = now + REPEAT_EVERY;
        if (deadline == NEVER)
            log_info("going on with %d pod%s: %s", survey->running, plural(survey->running), why);
        else
            log_info("waiting %.0f s more (kubernetes.%s): %s", clock_seconds(deadline - now), key,
                     why);
    }
}

/* An elastic job that has enough pods can wait for the rest as long as it runs. */
static void attend_to_wait(struct follower *follower)
{
    const struct survey *survey = &follower->survey;
    millis now = clock_now();
    if (!survey->awaits_pods) {
        follower->waiting_since = NEVER;
        return;
    }
    if (follower->waiting_since == NEVER || follower->was_queued != survey->is_queued ||
        follower->was_short != survey->is_short) {
        follower->waiting_since = now;
        follower->explain_at = now + (survey->is_queued ? 0 : FIRST_REMARK_AFTER);
        follower->was_queued = survey->is_queued;
        follower->was_short = survey->is_short;
        follower->repeat_at = 0;
    }
    millis patience =
        survey->is_queued ? follower->kube->queue_timeout : follower->kube->start_timeout;
    millis deadline = survey->is_short ? follower->waiting_since + patience : NEVER;
    if (now >= clock_earlier(follower->explain_at, deadline))
        explain_wait(follower, deadline, survey->is_queued ? "queue_timeout" : "start_timeout");
    if (!survey->is_short)
        follower->explain_at = clock_later(follower->explain_at, follower->repeat_at);
}

/* Returns whether there is nothing more to wait for. A dead machine's log never ends. */
static bool attend_to_logs(struct follower *follower)
{
    millis now = clock_now();
    if (follower->idle_since == NEVER) {
        follower->idle_since = now;
        follower->repeat_at = 0;
    }
    millis quiet = now - clock_later(follower->idle_since, streams_heard_at(follower->streams));
    if (streams_are_done(follower->streams))
        return true;
    if (quiet >= LOG_PATIENCE) {
        log_warning("the end of some pod's log has not arrived");
    } else if (quiet >= FIRST_REMARK_AFTER && now >= follower->repeat_at) {
        follower->repeat_at = now + REPEAT_EVERY;
        log_info("waiting %.0f s more for the pods' logs", clock_seconds(LOG_PATIENCE - quiet));
    }
    return quiet >= LOG_PATIENCE;
}

/* Returns whether there is nothing more to wait for. */
static bool attend_to_end(struct follower *follower)
{
    const struct survey *survey = &follower->survey;
    millis now = clock_now(), waited = now - follower->ending_since;
    struct error error;
    if (!follower->is_cancelled && !follower->is_swept &&
        (survey->running == 0 || waited >= TIME_TO_SETTLE)) {
        follower->is_swept = true;
        if (!cluster_sweep(follower->job_record, survey, &error))
            log_warning("some pods may be left waiting: %s", error.message);
    }
    if (survey->running == 0)
        return attend_to_logs(follower);
    if (waited >= FIRST_REMARK_AFTER && now >= follower->repeat_at) {
        follower->repeat_at = now + REPEAT_EVERY;
        log_info("waiting for %d pod%s to end", survey->running, plural(survey->running));
    }
    if (waited < follower->grace + follower->kube->start_timeout)
        return false;
    log_warning("gave up on %d pod%s, whose machines may be down", survey->running,
                plural(survey->running));
    return true;
}

/* The last answer may be old only because this process was suspended, or held up by its reader. */
static void lose_touch(struct follower *follower, const struct error *error)
{
    millis patience = follower->kube->start_timeout;
    if (follower->out_of_touch_since == NEVER) {
        follower->out_of_touch_since = clock_now();
        log_warning("cannot see the job, and trying for %.0f s more: %s", clock_seconds(patience),
                    error->message);
    } else if (clock_now() - follower->out_of_touch_since >= patience) {
        log_error("timed out (kubernetes.start_timeout): %s", error->message);
        leave(follower, STATUS_TIMED_OUT);
    }
}

/* Returns whether the job has ended. */
static bool look(struct follower *follower)
{
    struct survey *survey = &follower->survey, fresh;
    struct error error;
    if (!cluster_survey(follower->job_record, true, &fresh, &error)) {
        if (!interrupts_pending())
            lose_touch(follower, &error);
        return false;
    }
    follower->out_of_touch_since = NEVER;
    if (fresh.running != survey->running || fresh.pod_count != survey->pod_count)
        follower->changed_at = clock_now();
    survey_free(survey);
    *survey = fresh;
    streams_update(follower->streams, survey);
    for (int i = 0; i < survey->pod_count; i++)
        attend_to_pod(follower, &survey->pods[i]);
    if (survey->is_deleted && cluster_was_stopped(follower->job_record))
        note_ending(follower, STATUS_SIGNAL_BASE + SIGTERM, NULL);
    if (survey->is_decided)
        note_ending(follower, survey->status, survey->reason);
    if (follower->ending_since != NEVER)
        return attend_to_end(follower);
    attend_to_wait(follower);
    return false;
}

/* When all pods end together, that is no reason to look once for each. */
static void pump_until_next_look(struct follower *follower)
{
    millis now = clock_now(), earliest = now + SHORTEST_PAUSE;
    millis until = earliest + clock_earlier((now - follower->changed_at) / PAUSE_SHARE, MAX_PAUSE);
    while (clock_now() < until && !interrupts_pending()) {
        if (streams_pump(follower->streams, until)) {
            follower->changed_at = clock_now();
            until = earliest;
        }
    }
}

int kube_follow(struct submission *submission, struct job_record *job_record)
{
    struct follower follower = {
        .job_record = job_record,
        .kube = submission->settings,
        .grace = job_manifest_grace(submission),
        .streams = streams_new(job_record, true),
        .changed_at = clock_now(),
        .out_of_touch_since = NEVER,
        .waiting_since = NEVER,
        .ending_since = NEVER,
        .idle_since = NEVER,
    };
    log_info("submitted job %s to %s", job_record->id, kubectl_where(job_record));
    while (!follower.is_leaving && !look(&follower)) {
        if (!follower.is_leaving)
            pump_until_next_look(&follower);
        for (int signal; !follower.is_leaving && (signal = interrupts_take());)
            take_interrupt(&follower, signal);
    }
    streams_free(follower.streams);
    survey_free(&follower.survey);
    if (follower.is_leaving)
        return follower.status;
    if (follower.reason)
        log_error("job %s failed: %s", job_record->id, follower.reason);
    job_record_note_end(job_record, follower.status);
    return follower.status;
}
