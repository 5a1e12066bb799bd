#include "submit/kubernetes/cluster.h"

#include "job/rdzv_config.h"
#include "submit/kubernetes/manifests.h"

#include <unistd.h>

enum {
    BRIEF_TIMEOUT = 10000
};

void cluster_note_terms(const struct submission *submission, json_t *place)
{
    const struct kube_section *kube = submission->settings;
    const struct node_job *job = &submission->job;
    json_object_update_new(place,
                           json_pack("{ss si si sb sb}", "program", kube->program, "nodes",
                                     job->topology.nodes, "fewest_nodes", job->topology.min_nodes,
                                     "roles_apart", job->topology.roles_apart, "needs_first_node",
                                     !job->uses_etcd && !job->lists_nodes));
}

static struct survey_terms terms_in(const json_t *place)
{
    int nodes = json_get_int(place, "nodes");
    return (struct survey_terms){
        .topology = {.nodes = nodes > 0 && nodes <= MAX_NODES ? nodes : 1,
                     .min_nodes = json_get_int(place, "fewest_nodes"),
                     .roles_apart = json_is_true(json_object_get(place, "roles_apart"))},
        .needs_first_node = json_is_true(json_object_get(place, "needs_first_node")),
    };
}

bool cluster_change_spec(const struct job_record *job_record, const char *job, const char *change,
                         struct error *error)
{
    const char *patch = arena_printf(job_record->arena, "--patch={\"spec\":{%s}}", change);
    return kubectl_run(job_record->arena, job_record,
                       (struct tool_call){WORDS("patch", "jobs.batch", job, "--type=merge", patch)},
                       NULL, error);
}

bool cluster_survey(const struct job_record *job_record, bool is_interruptible,
                    struct survey *survey, struct error *error)
{
    struct arena arena = {0};
    struct tool_call call = {
        WORDS("get", "jobs.batch,pods", kubectl_selector(&arena, job_record), "--output=json"),
        .is_interruptible = is_interruptible};
    json_t *list = kubectl_json(job_record, call, error);
    struct survey_terms terms = terms_in(job_record->place);
    bool ok = list != NULL;
    if (ok)
        survey_read(survey, list, &terms);
    json_decref(list);
    arena_free(&arena);
    return ok;
}

static const char *latest_event(struct arena *arena, const struct job_record *job_record,
                                const char *name, const char *filter)
{
    struct tool_call call = {
        WORDS("get", "events", "--output=json",
              arena_printf(arena, "--field-selector=involvedObject.name=%s%s", name, filter)),
        .timeout = BRIEF_TIMEOUT, .is_interruptible = true};
    json_t *events = kubectl_json(job_record, call, &(struct error){0});
    const char *message = kube_latest_event(arena, events);
    json_decref(events);
    return message;
}

const char *cluster_explain_wait(const struct job_record *job_record, struct survey *survey)
{
    struct arena *arena = &survey->arena;
    const struct kube_pod *silent = NULL;
    if (survey->is_queued)
        return "it is suspended until its queue admits it; 'kubectl get workloads' may say why";
    for (int i = 0; i < survey->pod_count; i++) {
        const struct kube_pod *pod = &survey->pods[i];
        if (pod->state == POD_WAITS && pod->trouble)
            return arena_printf(arena, "pod %s %s", pod->name, pod->trouble);
        silent = !silent && pod->state == POD_WAITS ? pod : silent;
    }
    const char *event;
    for (int i = 0; i < survey->job_count; i++)
        if (survey->jobs[i].lacks_pods &&
            (event = latest_event(arena, job_record, survey->jobs[i].name, ",reason=FailedCreate")))
            return arena_printf(arena, "a pod was refused: %s", event);
    if (silent && (event = latest_event(arena, job_record, silent->name, "")))
        return arena_printf(arena, "pod %s has not started: %s", silent->name, event);
    return silent ? arena_printf(arena, "pod %s is being set up, or its image pulled", silent->name)
                  : NULL;
}

/* A kuberc may make kubectl ask first, and with no answer it deletes nothing and succeeds. Before
 * 1.29 it has no option against that. */
static bool run_deletion(const struct job_record *job_record, const char *const *words,
                         struct error *error)
{
    return kubectl_run(job_record->arena, job_record, (struct tool_call){words, "y\n"}, NULL,
                       error);
}

static bool delete_job(const struct job_record *job_record, const char *which, struct error *error)
{
    return run_deletion(job_record,
                        WORDS("delete", "jobs.batch", which, "--wait=false", "--ignore-not-found"),
                        error);
}

/* A Job that is past its deadline ends, and so expires. A suspended one has no deadline. */
bool cluster_sweep(const struct job_record *job_record, const struct survey *survey,
                   struct error *error)
{
    bool ok = true;
    for (int i = 0; ok && i < survey->job_count; i++) {
        const struct kube_job *job = &survey->jobs[i];
        if (job->is_suspended)
            ok = delete_job(job_record, job->name, error);
        else if (job->is_open)
            ok = cluster_change_spec(job_record, job->name, "\"activeDeadlineSeconds\":1", error);
    }
    return ok;
}

bool cluster_delete(const struct job_record *job_record, struct error *error)
{
    return delete_job(job_record, kubectl_selector(job_record->arena, job_record), error);
}

/* A kubelet that has begun to stop a pod keeps to the time that it began with, so the launchers are
 * told too. */
bool cluster_kill(const struct job_record *job_record, struct error *error)
{
    struct arena *arena = job_record->arena;
    struct survey survey;
    struct strlist command = {0};
    if (!cluster_survey(job_record, false, &survey, error))
        return false;
    if (cluster_reach(job_record, &survey,
                      WORDS("stop", "--now", arena_printf(arena, "@%s", job_record->id)), &command))
        tool_run(arena, (struct tool_call){command.items, .timeout = BRIEF_TIMEOUT},
                 &(struct tool_result){0}, &(struct error){0});
    survey_free(&survey);
    return run_deletion(job_record,
                        WORDS("delete", "pods", kubectl_selector(arena, job_record), "--now",
                              "--wait=false", "--ignore-not-found"),
                        error);
}

const char *cluster_stop_file(const struct job_record *job_record)
{
    return arena_printf(job_record->arena, "%s/stopped", job_record->dir);
}

bool cluster_was_stopped(const struct job_record *job_record)
{
    return access(cluster_stop_file(job_record), F_OK) == 0;
}

bool cluster_reach(const struct job_record *job_record, const struct survey *survey,
                   const char *const *words, struct strlist *command)
{
    struct arena *arena = job_record->arena;
    const struct kube_pod *best = NULL;
    for (int i = 0; i < survey->pod_count; i++)
        if (survey->pods[i].state == POD_RUNS && (!best || survey->pods[i].node <= best->node))
            best = &survey->pods[i];
    if (!best)
        return false;
    *command =
        kubectl_line(arena, job_record,
                     WORDS("exec", arena_strdup(arena, best->name), "--container", CONTAINER_NAME,
                           "--", arena_strdup(arena, json_get_text(job_record->place, "program"))));
    for (; *words; words++)
        strlist_add(arena, command, *words);
    return true;
}
