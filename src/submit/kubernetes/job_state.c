#include "submit/kubernetes/job_state.h"

#include "base/range.h"
#include "base/text.h"
#include "submit/kubernetes/manifests.h"
#include "submit/kubernetes/pod.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INDEX_ANNOTATION "batch.kubernetes.io/job-completion-index"

enum {
    MAX_MESSAGE_BYTES = 600
};

static const json_t *in_status(const json_t *object, const char *key)
{
    return json_object_get(json_object_get(object, "status"), key);
}

static const json_t *find_item(const json_t *list, const char *key, const char *value)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (text_equal(json_get_text(json_array_get(list, i), key), value))
            return json_array_get(list, i);
    return NULL;
}

/* The condition of that type in an object's status, if it has that value; else NULL. */
static const json_t *find_condition(const json_t *object, const char *type, const char *value)
{
    const json_t *condition = find_item(in_status(object, "conditions"), "type", type);
    return text_equal(json_get_text(condition, "status"), value) ? condition : NULL;
}

/* On one line, and fit for a terminal. */
static const char *message_of(struct arena *arena, const json_t *object)
{
    const char *at =
        json_get_text(object, *json_get_text(object, "message") ? "message" : "reason");
    struct buffer text = {0};
    for (size_t length; *at && text.length < MAX_MESSAGE_BYTES; at += length) {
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
    return latest ? message_of(arena, latest) : NULL;
}

static const char *explain_start_error(struct arena *arena, const json_t *state,
                                       struct kube_pod *pod)
{
    const char *message = message_of(arena, state);
    bool is_missing = strstr(message, "executable file") ||
                      (strstr(message, "exec: ") && strstr(message, "no such file"));
    pod->status = is_missing ? STATUS_NOT_FOUND : STATUS_CANNOT_EXECUTE;
    pod->cannot_start = is_missing || pod->phase == POD_ENDED;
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
    return arena_printf(arena, "cannot pull its image: %s", message_of(arena, state));
}

static const char *explain_wait(struct arena *arena, const json_t *json, struct kube_pod *pod)
{
    static const char *const lists[] = {"initContainerStatuses", "containerStatuses"};
    const json_t *unscheduled = find_condition(json, "PodScheduled", "False");
    if (unscheduled)
        return arena_printf(arena, "cannot be scheduled: %s", message_of(arena, unscheduled));
    const char *problem = NULL;
    for (size_t k = 0; k < COUNT_OF(lists); k++)
        for (size_t i = 0; !problem && i < json_array_size(in_status(json, lists[k])); i++)
            problem =
                explain_container_wait(arena, json_array_get(in_status(json, lists[k]), i), pod);
    return problem;
}

static const char *explain_loss(struct arena *arena, const json_t *json, const json_t *end,
                                struct kube_pod *pod)
{
    const json_t *disruption = find_condition(json, "DisruptionTarget", "True");
    const char *message = message_of(arena, json_object_get(json, "status"));
    if (disruption)
        return arena_printf(arena, "was evicted: %s",
                            *message ? message : message_of(arena, disruption));
    /* A runtime gives that reason even if only a worker was killed, and long before. */
    pod->was_oom_killed =
        pod->status == POD_KILLED && text_equal(json_get_text(end, "reason"), "OOMKilled");
    if (pod->was_oom_killed)
        return "ran out of memory and was killed (OOMKilled); give it more with the key memory";
    if (json_object_get(json_object_get(json, "metadata"), "deletionTimestamp"))
        return "was deleted";
    if (!end)
        return arena_printf(arena, "failed before it ran%s%s", *message ? ": " : "", message);
    if (pod_code_is_from_outside(pod->status))
        return pod->status == POD_STOPPED ? "was stopped" : "was killed";
    pod->is_final = true;
    if (text_equal(json_get_text(end, "reason"), "StartError") ||
        text_equal(json_get_text(end, "reason"), "ContainerCannotRun")) {
        pod->has_log = false;
        return explain_start_error(arena, end, pod);
    }
    return arena_printf(arena,
                        "exited with %d before it had a launcher; is the image's Longboat too old, "
                        "or built for another system?",
                        pod->status);
}

static void read_end(struct arena *arena, const json_t *json, const json_t *end,
                     struct kube_pod *pod)
{
    const char *message = json_get_text(end, "message");
    int code = json_get_int(end, "exitCode");
    pod->phase = POD_ENDED;
    pod->has_log = *json_get_text(end, "startedAt");
    pod->ended_at = arena_strdup(arena, json_get_text(end, "finishedAt"));
    pod->status = end && code >= 0 && code <= UINT8_MAX ? code : STATUS_INTERNAL;
    pod->is_final = pod->status == 0;
    if (!pod->is_final && text_starts(message, POD_STATUS_PREFIX))
        pod->is_final =
            text_to_int(message + strlen(POD_STATUS_PREFIX), 0, UINT8_MAX, &pod->status);
    if (!pod->is_final)
        pod->problem = explain_loss(arena, json, end, pod);
}

/* All but its node. */
static struct kube_pod pod_from_json(struct arena *arena, const json_t *json)
{
    const json_t *state = json_object_get(
        find_item(in_status(json, "containerStatuses"), "name", CONTAINER_NAME), "state");
    const json_t *end = json_object_get(state, "terminated");
    struct kube_pod pod = {
        .name = arena_strdup(arena, json_get_text(json_object_get(json, "metadata"), "name")),
        .ended_at = "",
    };
    if (end || text_equal(json_string_value(in_status(json, "phase")), "Failed")) {
        read_end(arena, json, end, &pod);
    } else if (json_object_get(state, "running")) {
        pod.phase = POD_RUNNING;
        pod.has_log = true;
    } else {
        pod.problem = explain_wait(arena, json, &pod);
    }
    return pod;
}

struct kube_node {
    const struct kube_pod *pod; /* the node's latest, or NULL */
    /* A Job remembers these when the pod is gone. */
    bool has_succeeded, has_failed;
};

struct kube_state_reader {
    struct arena *arena;
    struct kube_state *state;
    const struct topology *topology;
    bool needs_first_node;
    struct kube_node *nodes; /* one for each node */
    const json_t *failure;   /* of a whole Job, such as by a deadline */
};

static const json_t *in_metadata(const json_t *object, const char *key)
{
    return json_object_get(json_object_get(object, "metadata"), key);
}

/* -1 if it is none below `limit`. */
static int number_in(const json_t *object, const char *map, const char *key, int limit)
{
    int number;
    return text_to_int(json_get_text(in_metadata(object, map), key), 0, limit - 1, &number) ? number
                                                                                            : -1;
}

static int compare_ages(const void *left, const void *right)
{
    const json_t *a = json_object_get(*(const json_t *const *)left, "metadata");
    const json_t *b = json_object_get(*(const json_t *const *)right, "metadata");
    int order =
        strcmp(json_get_text(a, "creationTimestamp"), json_get_text(b, "creationTimestamp"));
    return order ? order : strcmp(json_get_text(a, "name"), json_get_text(b, "name"));
}

static void read_pod(struct kube_state_reader *reader, const json_t *json)
{
    struct kube_state *state = reader->state;
    int nodes = reader->topology->nodes;
    int first = number_in(json, "labels", FIRST_NODE_LABEL, nodes);
    int index = number_in(json, "annotations", INDEX_ANNOTATION, nodes - first);
    if (first < 0 || index < 0)
        return;
    struct kube_pod *pod = &state->pods[state->pod_count++];
    *pod = pod_from_json(reader->arena, json);
    pod->node = first + index;
    state->running += pod->phase == POD_RUNNING;
    struct kube_node *entry = &reader->nodes[pod->node];
    entry->pod = pod;
    entry->has_succeeded |= pod->is_final && pod->status == 0;
    entry->has_failed |= pod->is_final && pod->status != 0;
}

static void read_indexes(struct kube_state_reader *reader, const char *list, int first,
                         bool are_failed)
{
    struct strlist ranges = strlist_split(reader->arena, list, ',');
    for (int i = 0, low, high; i < ranges.count; i++) {
        if (!range_parse(ranges.items[i], '-', 0, reader->topology->nodes - first - 1, &low, &high))
            continue;
        for (int node = first + low; node <= first + high; node++) {
            reader->nodes[node].has_failed |= are_failed;
            reader->nodes[node].has_succeeded |= !are_failed;
        }
    }
}

static void read_job(struct kube_state_reader *reader, const json_t *json)
{
    struct kube_state *state = reader->state;
    const json_t *spec = json_object_get(json, "spec"), *status = json_object_get(json, "status");
    const json_t *failure = find_condition(json, "Failed", "True");
    int nodes = reader->topology->nodes;
    int first = number_in(json, "labels", FIRST_NODE_LABEL, nodes);
    if (first < 0 || in_metadata(json, "deletionTimestamp") ||
        state->job_count == COUNT_OF(state->jobs))
        return;
    struct kube_batch_job *job = &state->jobs[state->job_count++];
    job->name =
        arena_strdup(reader->arena, json_get_text(json_object_get(json, "metadata"), "name"));
    bool is_finished = failure || find_condition(json, "Complete", "True");
    job->is_suspended = !is_finished && json_is_true(json_object_get(spec, "suspend"));
    state->is_queued |= job->is_suspended;
    failure = failure ? failure : find_condition(json, "FailureTarget", "True");
    if (failure && !text_equal(json_get_text(failure, "reason"), "FailedIndexes"))
        reader->failure = failure;
    read_indexes(reader, json_get_text(status, "completedIndexes"), first, false);
    read_indexes(reader, json_get_text(status, "failedIndexes"), first, true);
    for (int node = first; node < nodes && node - first < json_get_int(spec, "completions");
         node++) {
        const struct kube_node *entry = &reader->nodes[node];
        bool is_open = !is_finished && !entry->has_succeeded && !entry->has_failed;
        job->is_open |= is_open;
        job->lacks_pods |= is_open && (!entry->pod || entry->pod->phase == POD_ENDED);
    }
}

static void set_outcome(struct kube_state *state, int status, const char *reason)
{
    state->is_decided = true;
    state->status = status;
    state->reason = reason;
}

static void set_outcome_from_node(const struct kube_state_reader *reader, int node)
{
    struct kube_state *state = reader->state;
    const struct kube_pod *pod = reader->nodes[node].pod;
    if (!pod || pod->phase != POD_ENDED)
        set_outcome(state, STATUS_INTERNAL,
                    arena_printf(reader->arena, "node %d has failed, and its pod is gone", node));
    else
        set_outcome(
            state, pod->status,
            pod->problem
                ? arena_printf(reader->arena, "pod %s %s%s", pod->name, pod->problem,
                               pod->is_final ? "" : "; no retry is left (kubernetes.retries)")
                : NULL);
}

static bool failed_earlier(const struct kube_node *entry, const struct kube_node *other)
{
    return entry->pod && (!other->pod || strcmp(entry->pod->ended_at, other->pod->ended_at) < 0);
}

/* Launchers end alike. If one ended alone, the others only time out, so the first has the cause.
 * But an elastic job can go on without it. */
static void decide_outcome(struct kube_state_reader *reader)
{
    struct kube_state *state = reader->state;
    const struct topology *topology = reader->topology;
    const struct kube_node *nodes = reader->nodes;
    int failed = 0, earliest = -1;
    bool has_succeeded = false;
    for (int node = 0; node < topology->nodes; node++) {
        has_succeeded |= nodes[node].has_succeeded;
        failed += nodes[node].has_failed;
        if (nodes[node].has_failed &&
            (earliest < 0 || failed_earlier(&nodes[node], &nodes[earliest])))
            earliest = node;
    }
    state->awaits_pods = state->running + failed < topology->nodes;
    if (has_succeeded)
        set_outcome(state, 0, NULL);
    else if (topology->min_nodes < topology->nodes && reader->needs_first_node &&
             nodes[0].has_failed)
        set_outcome_from_node(reader, 0);
    else if (failed > 0 && topology->nodes - failed < topology->min_nodes)
        set_outcome_from_node(reader, earliest);
    else if (reader->failure)
        set_outcome(state,
                    text_equal(json_get_text(reader->failure, "reason"), "DeadlineExceeded")
                        ? STATUS_TIMED_OUT
                        : STATUS_INTERNAL,
                    message_of(reader->arena, reader->failure));
    else if (state->is_deleted)
        set_outcome(state, STATUS_INTERNAL, "it was deleted from the cluster, or has expired");
}

struct kube_state kube_state_from_json(struct arena *arena, const json_t *list,
                                       const struct topology *topology, bool needs_first_node)
{
    const json_t *array = json_object_get(list, "items");
    size_t count = json_array_size(array);
    const json_t **items = (const json_t **)arena_alloc(arena, count + 1, sizeof(const json_t *));
    struct kube_state state = {.pods = arena_alloc(arena, count + 1, sizeof *state.pods)};
    struct kube_state_reader reader = {
        .arena = arena,
        .state = &state,
        .topology = topology,
        .needs_first_node = needs_first_node,
        .nodes = arena_alloc(arena, (size_t)topology->nodes + 1, sizeof(struct kube_node))};
    for (size_t i = 0; i < count; i++)
        items[i] = json_array_get(array, i);
    qsort((void *)items, count, sizeof(const json_t *), compare_ages);
    for (size_t i = 0; i < count; i++)
        if (text_equal(json_get_text(items[i], "kind"), "Pod"))
            read_pod(&reader, items[i]);
    for (size_t i = 0; i < count; i++)
        if (text_equal(json_get_text(items[i], "kind"), "Job"))
            read_job(&reader, items[i]);
    const struct kube_pod *first = reader.nodes[0].pod;
    state.is_deleted = state.job_count < 1 + topology->roles_apart;
    state.is_short = state.running < topology->min_nodes ||
                     (needs_first_node && (!first || first->phase != POD_RUNNING));
    decide_outcome(&reader);
    return state;
}
