#include "submit/kubernetes/creation.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/kubernetes/bundle.h"
#include "submit/kubernetes/cluster.h"
#include "submit/kubernetes/manifests.h"

enum {
    /* For each object, which may have a megabyte. */
    UPLOAD_TIMEOUT = 30000
};

static bool create_owned(struct job_record *job_record, json_t *objects, const char *uid,
                         struct error *error)
{
    for (size_t i = 0; i < json_array_size(objects); i++)
        json_object_set_new(json_object_get(json_array_get(objects, i), "metadata"),
                            "ownerReferences",
                            json_pack("[{ss ss ss ss}]", "apiVersion", "batch/v1", "kind", "Job",
                                      "name", job_record->id, "uid", uid));
    struct arena arena = {0};
    struct tool_call call = {
        WORDS("create", "--filename=-", "--output=name"),
        json_finish(json_pack("{ss ss sO}", "apiVersion", "v1", "kind", "List", "items", objects),
                    &arena),
        .timeout = KUBECTL_TIMEOUT + UPLOAD_TIMEOUT * (millis)json_array_size(objects),
        .is_interruptible = true,
    };
    bool ok = kubectl_run(&arena, job_record, call, NULL, error);
    arena_free(&arena);
    return ok;
}

/* Suspended, or its pods would look for volumes that are not there yet. This cannot be interrupted,
 * since it could then arrive after the request to delete it. */
static json_t *create_owner(struct job_record *job_record, const json_t *job, struct error *error)
{
    /* An older cluster does not know the field, or drops it and refuses the rule that needs it. */
    static const char *const too_old[] = {"unknown field \"spec.backoffLimitPerIndex\"",
                                          "Unsupported value: \"FailIndex\"",
                                          "requires the backoffLimitPerIndex", NULL};
    json_t *suspended = json_deep_copy(job);
    json_object_set_new(json_object_get(suspended, "spec"), "suspend", json_true());
    struct tool_call call = {WORDS("create", "--filename=-", "--output=json"),
                             json_finish(suspended, job_record->arena)};
    json_t *owner = kubectl_json(job_record, call, error);
    if (!owner && text_has_any(error->message, too_old))
        error_set(error, ERROR_INVALID,
                  "Longboat needs Kubernetes 1.29 or later, and this cluster seems older: %s",
                  arena_strdup(job_record->arena, error->message));
    return owner;
}

/* A cluster may put a Job into a queue unasked. */
static bool is_for_a_queue(const json_t *asked, const json_t *metadata)
{
    return json_is_true(json_object_get(json_object_get(asked, "spec"), "suspend")) ||
           json_object_get(json_object_get(metadata, "labels"), QUEUE_LABEL);
}

/* The owner comes first, so that nothing is ever without one. */
static bool create_all(struct job_record *job_record, json_t *objects, struct error *error)
{
    json_t *owner = create_owner(job_record, json_array_get(objects, 0), error);
    const json_t *metadata = json_object_get(owner, "metadata");
    bool has_owner = owner != NULL,
         is_queued = is_for_a_queue(json_array_get(objects, 0), metadata);
    if (has_owner)
        json_object_set(job_record->place, "namespace", json_object_get(metadata, "namespace"));
    json_array_remove(objects, 0);
    bool ok =
        has_owner && create_owned(job_record, objects, json_get_text(metadata, "uid"), error) &&
        (is_queued || cluster_change_spec(job_record, job_record->id, "\"suspend\":false", error));
    json_decref(owner);
    /* Even a request that failed may have arrived. */
    struct error undoing;
    if (!ok && !cluster_delete(job_record, &undoing) && has_owner)
        log_warning("the Job %s is left in %s: %s", job_record->id, kubectl_where(job_record),
                    undoing.message);
    return ok;
}

bool kube_create(struct submission *submission, struct job_record *job_record, struct error *error)
{
    struct buffer bundle = {0};
    if (!manifests_check(submission, error) ||
        !bundle_pack(&submission->file_set, submission->token, &bundle, error))
        return false;
    json_t *objects = manifests_make(submission, &bundle);
    buffer_free(&bundle);
    cluster_note_terms(submission, job_record->place);
    bool ok = kubectl_pin(submission->settings, job_record, error) &&
              create_all(job_record, objects, error);
    json_decref(objects);
    return ok;
}
