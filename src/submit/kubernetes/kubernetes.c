/* The Kubernetes back end: a pod for each node, through the user's kubectl. It creates the objects
 * of manifests.h, and each pod's first process is the node agent (pod.c). */
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/kubernetes/bundle.h"
#include "submit/kubernetes/follow.h"
#include "submit/kubernetes/manifests.h"
#include "submit/kubernetes/pod_logs.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>
#include <yaml.h>

enum {
    UPLOAD_TIMEOUT = 30000, /* for each object, which may have a megabyte */
    SAVE_LOGS_TIMEOUT = 5000,
    MAX_SAVED_LOG_BYTES = 256 << 20,
};

static bool pack_files(const struct submission *submission, struct buffer *bundle,
                       struct error *error)
{
    if (!manifests_check(submission, error))
        return false;
    return bundle_pack(&submission->file_set, submission->token, bundle, error);
}

/* libyaml quotes what its syntax requires, but not text that would be read as another type. */
static bool is_plain_text(const char *text)
{
    static const char *const special[] = {"y",   "n",    "yes",   "no",  "on",
                                          "off", "true", "false", "null"};
    for (size_t i = 0; i < COUNT_OF(special); i++)
        if (strcasecmp(text, special[i]) == 0)
            return false;
    for (const char *at = text; *at; at++)
        if (!isgraph((unsigned char)*at))
            return false;
    return isalpha((unsigned char)*text) || *text == '/';
}

static int add_yaml_scalar(yaml_document_t *document, const char *text, bool is_plain)
{
    return yaml_document_add_scalar(document, NULL, (yaml_char_t *)text, (int)strlen(text),
                                    is_plain ? YAML_PLAIN_SCALAR_STYLE
                                             : YAML_DOUBLE_QUOTED_SCALAR_STYLE);
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the backend file, which is limited */
static int add_yaml_node(yaml_document_t *document, json_t *json)
{
    int node;
    if (json_is_object(json)) {
        node = yaml_document_add_mapping(document, NULL, YAML_BLOCK_MAPPING_STYLE);
        for (void *at = json_object_iter(json); at; at = json_object_iter_next(json, at)) {
            const char *name = json_object_iter_key(at);
            int key = add_yaml_scalar(document, name, is_plain_text(name));
            yaml_document_append_mapping_pair(document, node, key,
                                              add_yaml_node(document, json_object_iter_value(at)));
        }
    } else if (json_is_array(json)) {
        node = yaml_document_add_sequence(document, NULL, YAML_BLOCK_SEQUENCE_STYLE);
        for (size_t i = 0; i < json_array_size(json); i++)
            yaml_document_append_sequence_item(document, node,
                                               add_yaml_node(document, json_array_get(json, i)));
    } else if (json_is_string(json)) {
        node = add_yaml_scalar(document, json_string_value(json),
                               is_plain_text(json_string_value(json)));
    } else {
        char *text = json_dumps(json, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
        node = add_yaml_scalar(document, text ? text : "null", true);
        free(text);
    }
    return node;
}

/* For a dry run; kubectl itself is sent JSON. Any YAML reader takes it for the same as `object`. */
static void print_as_yaml(json_t *object)
{
    yaml_emitter_t emitter;
    yaml_document_t document;
    yaml_emitter_initialize(&emitter);
    yaml_emitter_set_output_file(&emitter, stdout);
    yaml_emitter_set_unicode(&emitter, true);
    yaml_emitter_set_width(&emitter, -1);
    yaml_document_initialize(&document, NULL, NULL, NULL, false, true);
    add_yaml_node(&document, object);
    yaml_emitter_dump(&emitter, &document); /* frees the document */
    yaml_emitter_close(&emitter);
    yaml_emitter_delete(&emitter);
}

static void print(const struct submission *submission)
{
    const struct kube_options *options = submission->options;
    struct buffer bundle = {0};
    struct error error;
    if (!pack_files(submission, &bundle, &error))
        log_warning("this job would be refused: %s", error.message);
    printf("\n# For 'kubectl create' in %s%s. The first Job owns the rest, and waits for them.\n"
           "# The contents of the Secret, and the %zu bytes of the ConfigMaps, are left out.\n",
           options->context ? "the context " : "the current context",
           options->context ? options->context : "", bundle.length);
    json_t *objects = manifests_make(submission, &bundle);
    for (size_t i = 0; i < json_array_size(objects); i++)
        print_as_yaml(json_array_get(objects, i));
    json_decref(objects);
    buffer_free(&bundle);
}

/* Suspended, or its pods would look for volumes that are not there yet. This cannot be interrupted,
 * since it could then arrive after the request to delete it. */
static json_t *create_owner(const struct kube_job *job, const json_t *manifest, struct error *error)
{
    /* An older cluster does not know the field, or drops it and refuses the rule that needs it. */
    static const char *const too_old[] = {"unknown field \"spec.backoffLimitPerIndex\"",
                                          "Unsupported value: \"FailIndex\"",
                                          "requires the backoffLimitPerIndex", NULL};
    json_t *suspended = json_deep_copy(manifest);
    json_object_set_new(json_object_get(suspended, "spec"), "suspend", json_true());
    struct subprocess_options create = {.argv = ARGV("create", "--filename=-", "--output=json"),
                                        .input = json_finish(suspended, job->arena)};
    json_t *owner = kubectl_json(job, create, error);
    if (!owner && text_has_any(error->message, too_old))
        error_set(error, ERROR_INVALID,
                  "Longboat needs Kubernetes 1.29 or later, and this cluster seems older: %s",
                  arena_strdup(job->arena, error->message));
    return owner;
}

/* Creates all objects but the first, which `owner` has become, and lets that start. */
static bool create_owned(struct kube_job *job, const json_t *owner, json_t *objects,
                         struct error *error)
{
    const json_t *metadata = json_object_get(owner, "metadata");
    const json_t *spec = json_object_get(json_array_get(objects, 0), "spec");
    /* A cluster may put a Job into a queue unasked. */
    bool is_queued = json_is_true(json_object_get(spec, "suspend")) ||
                     json_object_get(json_object_get(metadata, "labels"), QUEUE_LABEL);
    if (*json_get_text(metadata, "namespace"))
        job->namespace = arena_strdup(job->arena, json_get_text(metadata, "namespace"));
    json_array_remove(objects, 0);
    for (size_t i = 0; i < json_array_size(objects); i++)
        json_object_set_new(json_object_get(json_array_get(objects, i), "metadata"),
                            "ownerReferences",
                            json_pack("[{ss ss ss ss}]", "apiVersion", "batch/v1", "kind", "Job",
                                      "name", job->id, "uid", json_get_text(metadata, "uid")));
    struct arena arena = {0};
    struct subprocess_options create = {
        .argv = ARGV("create", "--filename=-", "--output=name"),
        .input = json_finish(
            json_pack("{ss ss sO}", "apiVersion", "v1", "kind", "List", "items", objects), &arena),
        .timeout = KUBECTL_TIMEOUT + UPLOAD_TIMEOUT * (millis)json_array_size(objects),
        .cancel_fd = interrupts_fd()};
    bool ok = kubectl_run(job, create, NULL, error);
    arena_free(&arena);
    if (!ok || is_queued)
        return ok;
    return kube_patch_spec(job, job->id, "\"suspend\":false", error);
}

/* The owner comes first, so that nothing is ever without one. */
static bool start(struct submission *submission, struct job_record *record, struct error *error)
{
    struct buffer bundle = {0};
    struct kube_job job;
    if (!pack_files(submission, &bundle, error) ||
        !kube_job_init(&job, submission, record, error)) {
        buffer_free(&bundle);
        return false;
    }
    json_t *objects = manifests_make(submission, &bundle);
    buffer_free(&bundle);
    json_t *owner = create_owner(&job, json_array_get(objects, 0), error);
    bool ok = owner ? create_owned(&job, owner, objects, error) : false;
    /* Even a request that failed may have arrived. */
    struct error undo_error;
    if (!ok && !kube_delete(&job, &undo_error) && owner)
        log_warning("the Job %s is left in %s: %s", job.id, kube_job_where(&job),
                    undo_error.message);
    json_decref(owner);
    json_decref(objects);
    record->location = kube_job_to_json(&job);
    return ok;
}

static const char *explain_state(const struct kube_job *job, const struct kube_state *state)
{
    if (state->is_decided)
        return state->reason ? state->reason : "it is ending";
    if (state->awaits_pods)
        return kube_explain_wait(job, state);
    for (int i = state->pod_count - 1; i >= 0; i--)
        if (state->pods[i].problem)
            return arena_printf(job->arena, "earlier, pod %s %s", state->pods[i].name,
                                state->pods[i].problem);
    return NULL;
}

static bool inspect(const struct job_record *record, struct submission_state *result,
                    struct error *error)
{
    struct kube_job job = kube_job_load(record);
    struct kube_state state;
    if (!kube_get_state(&job, &state, error))
        return false;
    bool was_stopped = state.is_deleted && kube_job_was_stopped(&job);
    *result = (struct submission_state){.where = kube_job_where(&job)};
    if (state.is_decided && state.running == 0) {
        result->stage = SUBMISSION_ENDED;
        result->status = was_stopped ? STATUS_STOPPED : state.status;
        result->detail = was_stopped ? "it was stopped" : state.reason;
        kube_remove_pending_pods(&job, &state);
    } else {
        result->stage = state.running > 0 ? SUBMISSION_RUNNING : SUBMISSION_QUEUED;
        result->detail = was_stopped ? "it is being stopped" : explain_state(&job, &state);
    }
    return true;
}

static bool remote_command(const struct job_record *record, const struct submission_state *state,
                           struct strlist *argv)
{
    struct kube_job job = kube_job_load(record);
    return state->stage == SUBMISSION_RUNNING ? kube_exec_argv(&job, argv) : false;
}

static bool replay(const struct job_record *record, struct error *error)
{
    struct kube_job job = kube_job_load(record);
    struct kube_state state;
    if (!kube_get_state(&job, &state, error))
        return false;
    const char *saved =
        state.is_deleted ? file_read(job.arena, job.stop_file, MAX_SAVED_LOG_BYTES) : NULL;
    if (saved) {
        fputs(saved, stdout);
        return true;
    }
    if (state.is_deleted && state.pod_count == 0)
        return fail(error, ERROR_FAILED, "the pods of job %s are gone, and their logs with them",
                    job.id);

    struct pod_logs *logs = pod_logs_new(&job, NULL);
    pod_logs_update(logs, &state);
    while (!pod_logs_are_done(logs) && clock_now() < pod_logs_active_at(logs) + POD_LOG_TIMEOUT) {
        submit_loop_run(pod_logs_active_at(logs) + POD_LOG_TIMEOUT, false);
        pod_logs_update(logs, &state);
    }
    bool is_done = pod_logs_are_done(logs);
    pod_logs_free(logs);
    if (!is_done)
        return fail(error, ERROR_TIMED_OUT, "a pod's log has not arrived in %g s",
                    clock_seconds(POD_LOG_TIMEOUT));
    return true;
}

/* A pod's log goes with it. One that has not started must not cost the others theirs. */
static void save_last_lines(const struct kube_job *job)
{
    struct subprocess_options logs = {.argv = ARGV("logs", kube_job_selector(job), "--container",
                                                   CONTAINER_NAME, "--prefix", "--ignore-errors",
                                                   "--tail=1000"),
                                      .timeout = SAVE_LOGS_TIMEOUT};
    struct subprocess_result result;
    kubectl_run(job, logs, &result, &(struct error){0});
    file_write(job->stop_file, result.output, true, 0600);
}

static bool cancel(const struct job_record *record, bool now, struct error *error)
{
    struct kube_job job = kube_job_load(record);
    bool is_first_stop = !kube_job_was_stopped(&job);
    if (is_first_stop)
        save_last_lines(&job);
    if (kube_delete(&job, error))
        return now ? kube_kill(&job, error) : true;
    /* The job goes on, and must not be taken for a stopped one when it has expired. */
    if (is_first_stop)
        unlink(job.stop_file);
    return false;
}

const struct back_end kubernetes_back_end = {
    .name = "kubernetes",
    .uploads_files = true,
    .read_options = kube_options_read,
    .print = print,
    .start = start,
    .follow = &kube_follow_ops,
    .inspect = inspect,
    .remote_command = remote_command,
    .replay = replay,
    .cancel = cancel,
};
