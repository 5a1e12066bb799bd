/* Kubernetes as a back end: a pod for each node, through the user's kubectl. */
#include "base/files.h"
#include "base/log.h"
#include "submit/back_end.h"
#include "submit/kubernetes/as_yaml.h"
#include "submit/kubernetes/bundle.h"
#include "submit/kubernetes/creation.h"
#include "submit/kubernetes/follow.h"
#include "submit/kubernetes/manifests.h"
#include "submit/kubernetes/streams.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum {
    KEEPING_TIMEOUT = 5000,
    MAX_KEPT = 256 << 20,
};

static void describe(const struct submission *submission)
{
    const struct kube_section *kube = submission->settings;
    struct buffer bundle = {0}, text = {0};
    struct error error;
    if (!manifests_check(submission, &error) ||
        !bundle_pack(&submission->file_set, submission->token, &bundle, &error))
        log_warning("this job would be refused: %s", error.message);
    json_t *objects = manifests_make(submission, &bundle);
    for (size_t i = 0; i < json_array_size(objects); i++)
        as_yaml(&text, json_array_get(objects, i));
    printf("\n# For 'kubectl create' in %s%s. The first Job owns the rest, and waits for them.\n"
           "# The contents of the Secret, and the %zu bytes of the ConfigMaps, are left out.\n%s",
           kube->context ? "the context " : "the current context",
           kube->context ? kube->context : "", bundle.length, buffer_text(&text));
    json_decref(objects);
    buffer_free(&bundle);
    buffer_free(&text);
}

static const char *describe_wait(const struct job_record *job_record, struct survey *survey)
{
    if (survey->is_decided)
        return survey->reason ? survey->reason : "it is ending";
    if (survey->awaits_pods)
        return cluster_explain_wait(job_record, survey);
    for (int i = survey->pod_count - 1; i >= 0; i--)
        if (survey->pods[i].trouble)
            return arena_printf(&survey->arena, "earlier, pod %s %s", survey->pods[i].name,
                                survey->pods[i].trouble);
    return NULL;
}

static bool inspect(const struct job_record *job_record, struct submission_state *progress,
                    struct error *error)
{
    struct survey survey;
    *progress = (struct submission_state){SUBMISSION_ENDED, .where = kubectl_where(job_record)};
    if (!cluster_survey(job_record, false, &survey, error))
        return false;
    bool was_stopped = survey.is_deleted && cluster_was_stopped(job_record);
    const char *detail = was_stopped ? "it was stopped" : survey.reason;
    if (survey.is_decided && survey.running == 0) {
        progress->status = was_stopped ? STATUS_SIGNAL_BASE + SIGTERM : survey.status;
        if (!cluster_sweep(job_record, &survey, error))
            log_warning("some pods may be left waiting: %s", error->message);
    } else {
        progress->stage = survey.running > 0 ? SUBMISSION_RUNNING : SUBMISSION_QUEUED;
        detail = was_stopped ? "it is being stopped" : describe_wait(job_record, &survey);
    }
    progress->detail = detail ? arena_strdup(job_record->arena, detail) : NULL;
    survey_free(&survey);
    return true;
}

static bool reach(const struct job_record *job_record, const struct submission_state *progress,
                  const struct strlist *words, struct strlist *command)
{
    struct survey survey;
    if (progress->stage != SUBMISSION_RUNNING ||
        !cluster_survey(job_record, false, &survey, &(struct error){0}))
        return false;
    bool is_there = cluster_reach(job_record, &survey, words->items, command);
    survey_free(&survey);
    return is_there;
}

static bool show_logs(const struct job_record *job_record, const struct survey *survey,
                      struct error *error)
{
    struct streams *streams = streams_new(job_record, false);
    bool is_moving = true;
    for (streams_update(streams, survey); is_moving && !streams_are_done(streams);
         streams_update(streams, survey))
        is_moving = streams_pump(streams, streams_heard_at(streams) + LOG_PATIENCE) ||
                    clock_now() < streams_heard_at(streams) + LOG_PATIENCE;
    streams_free(streams);
    return is_moving || fail(error, ERROR_TIMED_OUT, "a pod's log has not arrived in %g s",
                             clock_seconds(LOG_PATIENCE));
}

static bool replay(const struct job_record *job_record, struct error *error)
{
    struct survey survey;
    if (!cluster_survey(job_record, false, &survey, error))
        return false;
    const char *kept = file_read(job_record->arena, cluster_stop_file(job_record), MAX_KEPT);
    bool ok = true;
    if (kept && survey.is_deleted)
        fputs(kept, stdout);
    else if (survey.is_deleted && survey.pod_count == 0)
        ok = fail(error, ERROR_FAILED, "the pods of job %s are gone, and their logs with them",
                  job_record->id);
    else
        ok = show_logs(job_record, &survey, error);
    survey_free(&survey);
    return ok;
}

/* A pod's log goes with it. One that has not started must not cost the others theirs. */
static void keep_last_lines(const struct job_record *job_record)
{
    struct tool_call call = {WORDS("logs", kubectl_selector(job_record->arena, job_record),
                                   "--container", CONTAINER_NAME, "--prefix", "--ignore-errors",
                                   "--tail=1000"),
                             .timeout = KEEPING_TIMEOUT};
    const char *lines;
    kubectl_run(job_record->arena, job_record, call, &lines, &(struct error){0});
    file_write(cluster_stop_file(job_record), lines, true, 0600);
}

static bool cancel(const struct job_record *job_record, bool now, struct error *error)
{
    bool is_first_stop = !cluster_was_stopped(job_record);
    if (is_first_stop)
        keep_last_lines(job_record);
    if (cluster_delete(job_record, error))
        return !now || cluster_kill(job_record, error);
    /* The job goes on, and must not be taken for a stopped one when it has expired. */
    if (is_first_stop)
        unlink(cluster_stop_file(job_record));
    return false;
}

const struct back_end kubernetes_back_end = {
    .name = "kubernetes",
    .uploads_files = true,
    .read = kube_section_read,
    .describe = describe,
    .start = kube_create,
    .follow = kube_follow,
    .inspect = inspect,
    .reach = reach,
    .replay = replay,
    .cancel = cancel,
};
