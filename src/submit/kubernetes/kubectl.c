#include "submit/kubernetes/kubectl.h"

#include "base/files.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "job/rdzv_config.h"
#include "submit/interrupts.h"
#include "submit/kubernetes/manifests.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SHORT_TIMEOUT = 10000
};

/* KUBECONFIG as it would be right in any directory. Empty if it is not set. */
static const char *absolute_kubeconfig(struct arena *arena)
{
    const char *variable = getenv("KUBECONFIG");
    struct strlist paths = strlist_split(arena, variable ? variable : "", ':');
    for (int i = 0; i < paths.count; i++)
        paths.items[i] = *paths.items[i] ? path_absolute(arena, paths.items[i]) : "";
    return strlist_join(arena, &paths, ":");
}

static struct kube_job empty_job(const struct job_record *record)
{
    return (struct kube_job){.arena = record->arena,
                             .id = record->id,
                             .stop_file = arena_printf(record->arena, "%s/stopped", record->dir),
                             .kubeconfig = "",
                             .program = "longboat",
                             .topology.nodes = 1};
}

bool kube_job_init(struct kube_job *job, const struct submission *submission,
                   const struct job_record *record, struct error *error)
{
    struct arena *arena = record->arena;
    const struct kube_options *options = submission->options;
    *job = empty_job(record);
    job->kubectl = strlist_copy(arena, &options->kubectl);
    if (strchr(job->kubectl.items[0], '/'))
        job->kubectl.items[0] = path_absolute(arena, job->kubectl.items[0]);
    job->kubeconfig = absolute_kubeconfig(arena);
    job->program = options->program;
    job->topology = submission->job.topology;
    job->needs_first_node = node_job_first_node_coordinates(&submission->job);
    job->context = options->context;
    if (!job->context) {
        /* `config current-context` would overlook a --context in the user's own command. */
        struct strlist argv = kubectl_argv(
            job, ARGV("config", "view", "--minify", "--output=jsonpath={.current-context}"));
        struct subprocess_result result;
        if (!subprocess_run(
                arena, (struct subprocess_options){.argv = argv.items, .timeout = KUBECTL_TIMEOUT},
                &result, error))
            return false;
        if (result.status == 0) /* inside a cluster, kubectl needs none */
            job->context = text_trim(arena_strdup(arena, result.output));
    }
    job->namespace = options->namespace;
    return true;
}

static void kube_job_fields(struct fields *fields, struct kube_job *job)
{
    field_strings(fields, "kubectl", &job->kubectl);
    field_text(fields, "kubeconfig", &job->kubeconfig);
    field_text(fields, "context", &job->context);
    field_text(fields, "namespace", &job->namespace);
    field_text(fields, "program", &job->program);
    field_int(fields, "nodes", &job->topology.nodes, 1, MAX_NODES);
    field_int(fields, "fewest_nodes", &job->topology.min_nodes, 0, MAX_NODES);
    field_bool(fields, "roles_apart", &job->topology.roles_apart);
    field_bool(fields, "needs_first_node", &job->needs_first_node);
}

json_t *kube_job_to_json(const struct kube_job *job)
{
    struct fields fields = fields_write_json();
    struct kube_job copy = *job;
    kube_job_fields(&fields, &copy);
    return fields.object;
}

struct kube_job kube_job_load(const struct job_record *record)
{
    struct kube_job job = empty_job(record);
    struct fields fields =
        fields_read_json(record->location, "place", job.arena, &(struct error){0});
    kube_job_fields(&fields, &job);
    if (job.kubectl.count == 0)
        strlist_add(job.arena, &job.kubectl, "kubectl");
    return job;
}

const char *kube_job_where(const struct kube_job *job)
{
    bool has_context = !text_is_blank(job->context);
    return arena_printf(job->arena, "Kubernetes namespace %s%s%s",
                        job->namespace ? job->namespace : "", has_context ? " of context " : "",
                        has_context ? job->context : "");
}

const char *kube_job_selector(const struct kube_job *job)
{
    return arena_printf(job->arena, "--selector=" JOB_LABEL "=%s", job->id);
}

bool kube_job_was_stopped(const struct kube_job *job)
{
    return access(job->stop_file, F_OK) == 0;
}

struct strlist kubectl_argv(const struct kube_job *job, const char *const *arguments)
{
    struct strlist argv = {0};
    if (!text_equal(job->kubeconfig, absolute_kubeconfig(job->arena)))
        setenv("KUBECONFIG", job->kubeconfig, true);
    strlist_extend(job->arena, &argv, &job->kubectl);
    argv_add_option(job->arena, &argv, "context", job->context);
    argv_add_option(job->arena, &argv, "namespace", job->namespace);
    argv_extend(job->arena, &argv, arguments);
    return argv;
}

bool kubectl_run(const struct kube_job *job, struct subprocess_options options,
                 struct subprocess_result *result, struct error *error)
{
    options.argv = kubectl_argv(job, options.argv).items;
    options.timeout = options.timeout ? options.timeout : KUBECTL_TIMEOUT;
    return subprocess_check(job->arena, options, result, error);
}

json_t *kubectl_json(const struct kube_job *job, struct subprocess_options options,
                     struct error *error)
{
    struct subprocess_result result;
    if (!kubectl_run(job, options, &result, error))
        return NULL;
    json_t *json = json_loads(result.output, JSON_ALLOW_NUL, NULL);
    if (!json)
        error_set(error, ERROR_FAILED, "'kubectl %s' printed no JSON", options.argv[0]);
    return json;
}

bool kube_get_state(const struct kube_job *job, struct kube_state *state, struct error *error)
{
    struct subprocess_options get = {
        .argv = ARGV("get", "jobs.batch,pods", kube_job_selector(job), "--output=json"),
        .cancel_fd = interrupts_fd()};
    json_t *list = kubectl_json(job, get, error);
    if (!list)
        return false;
    *state = kube_state_from_json(job->arena, list, &job->topology, job->needs_first_node);
    json_decref(list);
    return true;
}

static const char *latest_event(const struct kube_job *job, const char *name, const char *filter)
{
    const char *selector =
        arena_printf(job->arena, "--field-selector=involvedObject.name=%s%s", name, filter);
    struct subprocess_options get = {.argv = ARGV("get", "events", "--output=json", selector),
                                     .timeout = SHORT_TIMEOUT,
                                     .cancel_fd = interrupts_fd()};
    json_t *events = kubectl_json(job, get, &(struct error){0});
    const char *message = kube_latest_event(job->arena, events);
    json_decref(events);
    return message;
}

const char *kube_explain_wait(const struct kube_job *job, const struct kube_state *state)
{
    const struct kube_pod *pending = NULL;
    if (state->is_queued)
        return "it is suspended until its queue admits it; 'kubectl get workloads' may say why";
    for (const struct kube_pod *pod = state->pods; pod < state->pods + state->pod_count; pod++) {
        if (pod->phase == POD_PENDING && pod->problem)
            return arena_printf(job->arena, "pod %s %s", pod->name, pod->problem);
        if (pod->phase == POD_PENDING && !pending)
            pending = pod;
    }
    for (int i = 0; i < state->job_count; i++) {
        const char *event = state->jobs[i].lacks_pods
                                ? latest_event(job, state->jobs[i].name, ",reason=FailedCreate")
                                : NULL;
        if (event)
            return arena_printf(job->arena, "a pod was refused: %s", event);
    }
    if (!pending)
        return NULL;
    const char *event = latest_event(job, pending->name, "");
    return event ? arena_printf(job->arena, "pod %s has not started: %s", pending->name, event)
                 : arena_printf(job->arena, "pod %s is being set up, or its image pulled",
                                pending->name);
}

bool kube_exec_argv(const struct kube_job *job, struct strlist *argv)
{
    struct kube_state state;
    const struct kube_pod *best = NULL;
    if (!kube_get_state(job, &state, &(struct error){0}))
        return false;
    for (int i = 0; i < state.pod_count; i++)
        if (state.pods[i].phase == POD_RUNNING && (!best || state.pods[i].node <= best->node))
            best = &state.pods[i];
    if (best)
        *argv = kubectl_argv(
            job, ARGV("exec", best->name, "--container", CONTAINER_NAME, "--", job->program));
    return best != NULL;
}

bool kube_patch_spec(const struct kube_job *job, const char *name, const char *change,
                     struct error *error)
{
    const char *patch = arena_printf(job->arena, "--patch={\"spec\":{%s}}", change);
    struct subprocess_options options = {
        .argv = ARGV("patch", "jobs.batch", name, "--type=merge", patch)};
    return kubectl_run(job, options, NULL, error);
}

/* A kuberc may make kubectl ask first, and with no answer it deletes nothing and succeeds. Before
 * 1.29 it has no option against that. */
static bool delete_objects(const struct kube_job *job, const char *kind, const char *which,
                           bool now, struct error *error)
{
    struct subprocess_options options = {.argv = ARGV("delete", kind, which, "--wait=false",
                                                      "--ignore-not-found", now ? "--now" : NULL),
                                         .input = "y\n"};
    return kubectl_run(job, options, NULL, error);
}

/* A Job that is past its deadline ends, and so expires. A suspended one has no deadline. */
void kube_remove_pending_pods(const struct kube_job *job, const struct kube_state *state)
{
    struct error error;
    bool ok = true;
    for (int i = 0; ok && i < state->job_count; i++) {
        if (state->jobs[i].is_suspended)
            ok = delete_objects(job, "jobs.batch", state->jobs[i].name, false, &error);
        else if (state->jobs[i].is_open)
            ok = kube_patch_spec(job, state->jobs[i].name, "\"activeDeadlineSeconds\":1", &error);
    }
    if (!ok)
        log_warning("some pods may be left waiting: %s", error.message);
}

bool kube_delete(const struct kube_job *job, struct error *error)
{
    return delete_objects(job, "jobs.batch", kube_job_selector(job), false, error);
}

/* A kubelet that has begun to stop a pod keeps to the period that it began with, so the launchers
 * are told too. */
bool kube_kill(const struct kube_job *job, struct error *error)
{
    struct strlist argv;
    if (kube_exec_argv(job, &argv)) {
        argv_extend(job->arena, &argv,
                    ARGV("stop", "--now", arena_printf(job->arena, "@%s", job->id)));
        subprocess_run(job->arena,
                       (struct subprocess_options){.argv = argv.items, .timeout = SHORT_TIMEOUT},
                       NULL, &(struct error){0});
    }
    return delete_objects(job, "pods", kube_job_selector(job), true, error);
}
