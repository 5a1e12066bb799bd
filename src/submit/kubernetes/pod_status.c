/* A pod's status, in words. */
#include "submit/kubernetes/survey.h"

#include "base/buffer.h"
#include "base/text.h"
#include "submit/kubernetes/manifests.h"
#include "submit/kubernetes/pod.h"

#include <string.h>

enum {
    MAX_MESSAGE = 600,
    HIGHEST_STATUS = 255,
};

static const json_t *in_status(const json_t *object, const char *key)
{
    return json_object_get(json_object_get(object, "status"), key);
}

static const json_t *item_with(const json_t *list, const char *key, const char *value)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (text_equal(json_get_text(json_array_get(list, i), key), value))
            return json_array_get(list, i);
    return NULL;
}

const json_t *kube_condition(const json_t *object, const char *type, const char *value)
{
    const json_t *condition = item_with(in_status(object, "conditions"), "type", type);
    return text_equal(json_get_text(condition, "status"), value) ? condition : NULL;
}

const char *kube_message(struct arena *arena, const json_t *holder)
{
    const char *at =
        json_get_text(holder, *json_get_text(holder, "message") ? "message" : "reason");
    struct buffer text = {0};
    for (size_t length; *at && text.length < MAX_MESSAGE; at += length) {
        length = text_utf8_length(at) ? text_utf8_length(at) : 1;
        if (utf8_is_printable(at) && (unsigned char)*at >= ' ')
            buffer_append(&text, at, length);
        else
            buffer_add(&text, " ");
    }
    return text_trim(buffer_finish(&text, arena));
}

const char *kube_latest_event(struct arena *arena, const json_t *list)
{
    const json_t *events = json_object_get(list, "items"), *latest = NULL;
    for (size_t i = 0; i < json_array_size(events); i++) {
        const json_t *event = json_array_get(events, i);
        if (strcmp(json_get_text(event, "lastTimestamp"), json_get_text(latest, "lastTimestamp")) >=
            0)
            latest = event;
    }
    return latest ? kube_message(arena, latest) : NULL;
}

static const char *explain_start_error(struct arena *arena, const json_t *state,
                                       struct kube_pod *pod)
{
    const char *message = kube_message(arena, state);
    bool is_missing = strstr(message, "executable file") ||
                      (strstr(message, "exec: ") && strstr(message, "no such file"));
    pod->status = is_missing ? STATUS_NOT_FOUND : STATUS_CANNOT_EXECUTE;
    pod->cannot_start = is_missing || pod->state == POD_HAS_ENDED;
    return is_missing ? arena_printf(arena,
                                     "has no Longboat in its image; add it with Longboat's "
                                     "Containerfile, or give its path as kubernetes.program (%s)",
                                     message)
                      : arena_printf(arena, "cannot start: %s", message);
}

static const char *explain_container_wait(struct arena *arena, const json_t *container,
                                          struct kube_pod *pod)
{
    const json_t *state = json_object_get(json_object_get(container, "state"), "waiting");
    const char *reason = json_get_text(state, "reason");
    if (strstr(reason, "Error") && !strstr(reason, "Image"))
        return explain_start_error(arena, state, pod);
    if (!strstr(reason, "Image") && !strstr(reason, "Registry"))
        return NULL;
    pod->cannot_start =
        text_equal(reason, "ErrImageNeverPull") || text_equal(reason, "InvalidImageName");
    return arena_printf(arena, "cannot pull its image: %s", kube_message(arena, state));
}

static const char *explain_wait(struct arena *arena, const json_t *json, struct kube_pod *pod)
{
    static const char *const lists[] = {"initContainerStatuses", "containerStatuses"};
    const json_t *unscheduled = kube_condition(json, "PodScheduled", "False");
    if (unscheduled)
        return arena_printf(arena, "cannot be scheduled: %s", kube_message(arena, unscheduled));
    const char *trouble = NULL;
    for (size_t k = 0; k < COUNT_OF(lists); k++)
        for (size_t i = 0; !trouble && i < json_array_size(in_status(json, lists[k])); i++)
            trouble =
                explain_container_wait(arena, json_array_get(in_status(json, lists[k]), i), pod);
    return trouble;
}

static const char *explain_loss(struct arena *arena, const json_t *json, const json_t *end,
                                struct kube_pod *pod)
{
    const json_t *disruption = kube_condition(json, "DisruptionTarget", "True");
    const char *said = kube_message(arena, json_object_get(json, "status"));
    if (disruption)
        return arena_printf(arena, "was evicted: %s",
                            *said ? said : kube_message(arena, disruption));
    /* A runtime gives that reason even if only a worker was killed, and long before. */
    pod->lacked_memory =
        pod->status == POD_KILLED && text_equal(json_get_text(end, "reason"), "OOMKilled");
    if (pod->lacked_memory)
        return "ran out of memory and was killed (OOMKilled); give it more with the key memory";
    if (json_object_get(json_object_get(json, "metadata"), "deletionTimestamp"))
        return "was deleted";
    if (!end)
        return arena_printf(arena, "failed before it ran%s%s", *said ? ": " : "", said);
    if (pod_code_is_from_outside(pod->status))
        return pod->status == POD_STOPPED ? "was stopped" : "was killed";
    pod->is_final = true;
    if (text_equal(json_get_text(end, "reason"), "StartError") ||
        text_equal(json_get_text(end, "reason"), "ContainerCannotRun")) {
        pod->has_log = false;
        return explain_start_error(arena, end, pod);
    }
    return arena_printf(arena,
                        "exited with %d before it had a launcher; is the image's Longboat "
                        "too old, or built for another system?",
                        pod->status);
}

static void read_end(struct arena *arena, const json_t *json, const json_t *end,
                     struct kube_pod *pod)
{
    const char *last_words = json_get_text(end, "message");
    int code = json_get_int(end, "exitCode");
    pod->state = POD_HAS_ENDED;
    pod->has_log = *json_get_text(end, "startedAt");
    pod->ended = arena_strdup(arena, json_get_text(end, "finishedAt"));
    pod->status = end && code >= 0 && code <= HIGHEST_STATUS ? code : STATUS_INTERNAL;
    pod->is_final = pod->status == 0 || (text_starts(last_words, POD_LAST_WORDS) &&
                                         text_to_int(last_words + strlen(POD_LAST_WORDS), 0,
                                                     HIGHEST_STATUS, &pod->status));
    if (!pod->is_final)
        pod->trouble = explain_loss(arena, json, end, pod);
}

struct kube_pod pod_status_read(struct arena *arena, const json_t *json)
{
    const json_t *state = json_object_get(
        item_with(in_status(json, "containerStatuses"), "name", CONTAINER_NAME), "state");
    const json_t *end = json_object_get(state, "terminated");
    struct kube_pod pod = {
        .name = arena_strdup(arena, json_get_text(json_object_get(json, "metadata"), "name")),
        .ended = "",
    };
    if (end || text_equal(json_string_value(in_status(json, "phase")), "Failed")) {
        read_end(arena, json, end, &pod);
    } else if (json_object_get(state, "running")) {
        pod.state = POD_RUNS;
        pod.has_log = true;
    } else {
        pod.trouble = explain_wait(arena, json, &pod);
    }
    return pod;
}
