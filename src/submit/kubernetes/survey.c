#include "submit/kubernetes/survey.h"

#include "base/error.h"
#include "base/range.h"
#include "base/strlist.h"
#include "base/text.h"
#include "submit/kubernetes/manifests.h"

#include <stdlib.h>
#include <string.h>

#define INDEX_ANNOTATION "batch.kubernetes.io/job-completion-index"

struct berth {
    const struct kube_pod *pod; /* the node's latest, or NULL */
    /* A Job remembers these when the pod is gone. */
    bool has_succeeded, has_failed;
};

struct reading {
    struct survey *survey;
    const struct survey_terms *terms;
    struct berth *berths;  /* one for each node */
    const json_t *failure; /* of a whole Job, such as by a deadline */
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

static int by_age(const void *left, const void *right)
{
    const json_t *a = json_object_get(*(const json_t *const *)left, "metadata");
    const json_t *b = json_object_get(*(const json_t *const *)right, "metadata");
    int order =
        strcmp(json_get_text(a, "creationTimestamp"), json_get_text(b, "creationTimestamp"));
    return order ? order : strcmp(json_get_text(a, "name"), json_get_text(b, "name"));
}

static void read_pod(struct reading *reading, const json_t *json)
{
    struct survey *survey = reading->survey;
    int nodes = reading->terms->topology.nodes;
    int first = number_in(json, "labels", FIRST_NODE_LABEL, nodes);
    int index = number_in(json, "annotations", INDEX_ANNOTATION, nodes - first);
    if (first < 0 || index < 0)
        return;
    struct kube_pod *pod = &survey->pods[survey->pod_count++];
    *pod = pod_status_read(&survey->arena, json);
    pod->node = first + index;
    survey->running += pod->state == POD_RUNS;
    struct berth *berth = &reading->berths[pod->node];
    berth->pod = pod;
    berth->has_succeeded |= pod->is_final && pod->status == 0;
    berth->has_failed |= pod->is_final && pod->status != 0;
}

static void read_indexes(struct reading *reading, const char *list, int first, bool are_failed)
{
    struct strlist ranges = strlist_split(&reading->survey->arena, list, ',');
    for (int i = 0, low, high; i < ranges.count; i++) {
        if (!range_parse(ranges.items[i], '-', 0, reading->terms->topology.nodes - first - 1, &low,
                         &high))
            continue;
        for (int node = first + low; node <= first + high; node++) {
            reading->berths[node].has_failed |= are_failed;
            reading->berths[node].has_succeeded |= !are_failed;
        }
    }
}

static void read_job(struct reading *reading, const json_t *json)
{
    struct survey *survey = reading->survey;
    const json_t *spec = json_object_get(json, "spec"), *status = json_object_get(json, "status");
    const json_t *failure = kube_condition(json, "Failed", "True");
    int nodes = reading->terms->topology.nodes;
    int first = number_in(json, "labels", FIRST_NODE_LABEL, nodes);
    if (first < 0 || in_metadata(json, "deletionTimestamp") ||
        survey->job_count == COUNT_OF(survey->jobs))
        return;
    struct kube_job *job = &survey->jobs[survey->job_count++];
    job->name =
        arena_strdup(&survey->arena, json_get_text(json_object_get(json, "metadata"), "name"));
    job->is_finished = failure || kube_condition(json, "Complete", "True");
    job->is_suspended = !job->is_finished && json_is_true(json_object_get(spec, "suspend"));
    survey->is_queued |= job->is_suspended;
    failure = failure ? failure : kube_condition(json, "FailureTarget", "True");
    if (failure && !text_equal(json_get_text(failure, "reason"), "FailedIndexes"))
        reading->failure = failure;
    read_indexes(reading, json_get_text(status, "completedIndexes"), first, false);
    read_indexes(reading, json_get_text(status, "failedIndexes"), first, true);
    for (int node = first; node < nodes && node - first < json_get_int(spec, "completions");
         node++) {
        const struct berth *berth = &reading->berths[node];
        bool is_open = !job->is_finished && !berth->has_succeeded && !berth->has_failed;
        job->is_open |= is_open;
        job->lacks_pods |= is_open && (!berth->pod || berth->pod->state == POD_HAS_ENDED);
    }
}

static void decide(struct survey *survey, int status, const char *reason)
{
    survey->is_decided = true;
    survey->status = status;
    survey->reason = reason;
}

static void decide_by_node(struct survey *survey, const struct berth *berth, int node)
{
    const struct kube_pod *pod = berth->pod;
    if (!pod || pod->state != POD_HAS_ENDED)
        decide(survey, STATUS_INTERNAL,
               arena_printf(&survey->arena, "node %d has failed, and its pod is gone", node));
    else
        decide(survey, pod->status,
               pod->trouble
                   ? arena_printf(&survey->arena, "pod %s %s%s", pod->name, pod->trouble,
                                  pod->is_final ? "" : "; no retry is left (kubernetes.retries)")
                   : NULL);
}

static bool failed_earlier(const struct berth *berth, const struct berth *other)
{
    return berth->pod && (!other->pod || strcmp(berth->pod->ended, other->pod->ended) < 0);
}

/* Launchers end alike. If one ended alone, the others only time out, so the first has the cause.
 * But an elastic job can go on without it. */
static void judge(struct reading *reading)
{
    struct survey *survey = reading->survey;
    const struct topology *topology = &reading->terms->topology;
    const struct berth *berths = reading->berths;
    int failed = 0, earliest = -1;
    bool has_succeeded = false;
    for (int node = 0; node < topology->nodes; node++) {
        has_succeeded |= berths[node].has_succeeded;
        failed += berths[node].has_failed;
        if (berths[node].has_failed &&
            (earliest < 0 || failed_earlier(&berths[node], &berths[earliest])))
            earliest = node;
    }
    survey->awaits_pods = survey->running + failed < topology->nodes;
    if (has_succeeded)
        decide(survey, 0, NULL);
    else if (topology->min_nodes < topology->nodes && reading->terms->needs_first_node &&
             berths[0].has_failed)
        decide_by_node(survey, &berths[0], 0);
    else if (failed > 0 && topology->nodes - failed < topology->min_nodes)
        decide_by_node(survey, &berths[earliest], earliest);
    else if (reading->failure)
        decide(survey,
               text_equal(json_get_text(reading->failure, "reason"), "DeadlineExceeded")
                   ? STATUS_TIMED_OUT
                   : STATUS_INTERNAL,
               kube_message(&survey->arena, reading->failure));
    else if (survey->is_deleted)
        decide(survey, STATUS_INTERNAL, "it was deleted from the cluster, or has expired");
}

void survey_read(struct survey *survey, const json_t *list, const struct survey_terms *terms)
{
    const json_t *array = json_object_get(list, "items");
    size_t count = json_array_size(array);
    *survey = (struct survey){0};
    struct arena *arena = &survey->arena;
    const json_t **items = (const json_t **)arena_alloc(arena, count + 1, sizeof(const json_t *));
    struct reading reading = {
        survey, terms, arena_alloc(arena, (size_t)terms->topology.nodes + 1, sizeof(struct berth))};
    survey->pods = arena_alloc(arena, count + 1, sizeof *survey->pods);
    for (size_t i = 0; i < count; i++)
        items[i] = json_array_get(array, i);
    qsort((void *)items, count, sizeof(const json_t *), by_age);
    for (size_t i = 0; i < count; i++)
        if (text_equal(json_get_text(items[i], "kind"), "Pod"))
            read_pod(&reading, items[i]);
    for (size_t i = 0; i < count; i++)
        if (text_equal(json_get_text(items[i], "kind"), "Job"))
            read_job(&reading, items[i]);
    const struct kube_pod *first = reading.berths[0].pod;
    survey->is_deleted = survey->job_count < 1 + terms->topology.roles_apart;
    survey->is_short = survey->running < terms->topology.min_nodes ||
                       (terms->needs_first_node && (!first || first->state != POD_RUNS));
    judge(&reading);
}

void survey_free(struct survey *survey)
{
    arena_free(&survey->arena);
    *survey = (struct survey){0};
}
