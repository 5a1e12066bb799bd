/* An Indexed Job, with a pod for each of its nodes. */
#include "submit/kubernetes/manifests.h"

#include "base/text.h"
#include "submit/kubernetes/patch.h"
#include "submit/kubernetes/pod.h"
#include "submit/kubernetes/section.h"
#include "submit/launcher_argv.h"

#define SHARED_MEMORY "/dev/shm"

enum {
    /* Beyond its workers' grace time, for a launcher to kill them and hear from the others. */
    TIME_TO_LEAVE = 15000,
    /* Only so can a pod read a Secret whichever user it runs as. What it reads is encrypted. */
    READABLE = 0444,
};

struct draft {
    const struct submission *submission;
    const struct kube_section *kube;
    const struct pod_wishes *wishes[2]; /* of all pods, and of this role's */
    struct resources resources;
    int first, count; /* of the job's nodes */
    int parts;
};

static json_t *json_of(const struct value *value)
{
    return value ? value_json(value) : NULL;
}

static void extend(json_t *list, const struct value *more)
{
    for (int i = 0; more && i < more->count; i++)
        json_array_append_new(list, value_json(more->items[i]));
}

static json_t *unless_empty(json_t *json)
{
    if (json_object_size(json) > 0 || json_array_size(json) > 0)
        return json;
    json_decref(json);
    return NULL;
}

static const char *job_name(const struct submission *submission, bool of_servers)
{
    return arena_printf(submission->arena, "%s%s", submission->job.id,
                        of_servers ? "-servers" : "");
}

static json_int_t whole_seconds(millis duration)
{
    return clock_earlier(duration / 1000 + (duration % 1000 > 0), INT32_MAX);
}

millis job_manifest_grace(const struct submission *submission)
{
    struct options *options = line_of_job(submission->arena, &submission->job);
    /* A wrong variable is for the launcher to refuse. */
    options_read_variables(options, &submission->job.variables, FLAGS_WIN, &(struct error){0});
    return option(options, "shutdown-timeout")->number + TIME_TO_LEAVE;
}

/* There is no limit on CPUs, which would only throttle the workers. */
static json_t *resources(const struct draft *draft)
{
    const struct resources *resources = &draft->resources;
    json_t *requests =
        json_pack("{so* ss* ss*}", "cpu", resources->cpus ? json_integer(resources->cpus) : NULL,
                  "memory", resources->memory, "ephemeral-storage", resources->storage);
    json_t *limits = json_pack("{ss* so*}", "memory", resources->memory, "nvidia.com/gpu",
                               resources->gpus ? json_integer(resources->gpus) : NULL);
    json_t *all =
        json_pack("{so* so*}", "requests", unless_empty(requests), "limits", unless_empty(limits));
    for (size_t i = 0; i < COUNT_OF(draft->wishes); i++)
        patch_apply(all, json_of(draft->wishes[i]->resources));
    return unless_empty(all);
}

static bool has_own_shared_memory(const struct kube_section *kube)
{
    for (int i = 0; kube->mounts && i < kube->mounts->count; i++) {
        const struct value *path = value_get(kube->mounts->items[i], "mountPath");
        if (path && text_equal(path->text, SHARED_MEMORY))
            return true;
    }
    return false;
}

static void add_volume(json_t *volumes, json_t *mounts, const char *name, const char *path,
                       const char *kind, json_t *source)
{
    json_array_append_new(volumes, json_pack("{ss so}", "name", name, kind, source));
    json_array_append_new(mounts, json_pack("{ss ss}", "name", name, "mountPath", path));
}

static json_t *secret_source(const struct submission *submission)
{
    json_t *items = json_array();
    for (const struct paper *paper = submission_papers(submission); paper->name; paper++)
        if (manifest_mounts_paper(paper->name))
            json_array_append_new(items,
                                  json_pack("{ss ss}", "key", paper->name, "path", paper->name));
    return json_pack("{ss si so}", "secretName", submission->job.id, "defaultMode", READABLE,
                     "items", items);
}

static void add_volumes(const struct draft *draft, json_t *volumes, json_t *mounts)
{
    add_volume(volumes, mounts, "longboat", POD_ROOT, "emptyDir", json_object());
    add_volume(volumes, mounts, "longboat-papers", POD_PAPERS, "emptyDir",
               json_pack("{ss}", "medium", "Memory"));
    add_volume(volumes, mounts, "longboat-secret", POD_ENCRYPTED_PAPERS, "secret",
               secret_source(draft->submission));
    if (draft->parts > 0) {
        json_t *sources = json_array();
        for (int part = 0; part < draft->parts; part++)
            json_array_append_new(sources, json_pack("{s{ss}}", "configMap", "name",
                                                     manifest_part_name(draft->submission, part)));
        add_volume(volumes, mounts, "longboat-files", POD_BUNDLE, "projected",
                   json_pack("{so}", "sources", sources));
    }
    /* A container's own has 64 MiB, which is too little for data loaders and NCCL. */
    if (!has_own_shared_memory(draft->kube))
        add_volume(volumes, mounts, "longboat-shm", SHARED_MEMORY, "emptyDir",
                   json_pack("{ss ss*}", "medium", "Memory", "sizeLimit", draft->kube->shm));
    extend(volumes, draft->kube->volumes);
    extend(mounts, draft->kube->mounts);
}

/* None of the job's own text is here, where Kubernetes would expand $(NAME) in it. */
static json_t *command(const struct draft *draft)
{
    const struct submission *submission = draft->submission;
    struct arena *arena = submission->arena;
    return json_pack("[s s s s s s]", draft->kube->program, "pod", "--encrypted",
                     arena_printf(arena, "--first=%d", draft->first),
                     arena_printf(arena, "--master=%s-0.%s",
                                  job_name(submission, submission->job.topology.roles_apart),
                                  submission->job.id),
                     arena_printf(arena, "--port=%d", draft->kube->port));
}

static json_t *container(const struct draft *draft, json_t *mounts)
{
    json_t *variables =
        json_pack("[{ss s{s{ss}}} {ss ss}]", "name", POD_ADDRESS_VARIABLE, "valueFrom", "fieldRef",
                  "fieldPath", "status.podIP", "name", "XDG_STATE_HOME", "value", POD_STATE);
    json_array_append_new(variables, json_pack("{ss s{s{ss ss}}}", "name", POD_TOKEN_VARIABLE,
                                               "valueFrom", "secretKeyRef", "name",
                                               draft->submission->job.id, "key", TOKEN_FILE));
    return json_pack("{ss so ss* so so so* so}", "name", CONTAINER_NAME, "image",
                     json_text(draft->submission->image), "imagePullPolicy",
                     draft->kube->pull_policy, "command", command(draft), "env", variables,
                     "resources", resources(draft), "volumeMounts", mounts);
}

/* A label's value is text, even where YAML sees a number or a truth. */
static json_t *node_selector(const struct draft *draft)
{
    json_t *labels = json_object();
    for (size_t i = 0; i < COUNT_OF(draft->wishes); i++) {
        const struct value *selector = draft->wishes[i]->node_selector;
        for (int k = 0; selector && k < selector->count; k++) {
            const struct value *label = selector->items[k];
            if (label->kind == VALUE_NULL)
                json_object_del(labels, label->key);
            else
                json_object_set_new(labels, label->key, json_text(label->text));
        }
    }
    return unless_empty(labels);
}

static json_t *pod_spec(const struct draft *draft)
{
    const struct kube_section *kube = draft->kube;
    json_t *volumes = json_array(), *mounts = json_array();
    json_t *tolerations = json_array(), *secrets = json_array();
    add_volumes(draft, volumes, mounts);
    for (size_t i = 0; i < COUNT_OF(draft->wishes); i++)
        extend(tolerations, draft->wishes[i]->tolerations);
    for (int i = 0; i < kube->pull_secrets.count; i++)
        json_array_append_new(secrets, json_pack("{ss}", "name", kube->pull_secrets.items[i]));
    return json_pack("{ss ss sI sb ss* so* so* so* s[o] so}", "restartPolicy", "Never", "subdomain",
                     draft->submission->job.id, "terminationGracePeriodSeconds",
                     whole_seconds(job_manifest_grace(draft->submission)), "enableServiceLinks",
                     false, "serviceAccountName", kube->service_account, "imagePullSecrets",
                     unless_empty(secrets), "nodeSelector", node_selector(draft), "tolerations",
                     unless_empty(tolerations), "containers", container(draft, mounts), "volumes",
                     volumes);
}

static json_t *on_exit_codes(const char *action, const char *test, json_t *codes)
{
    return json_pack("{ss s{ss ss so}}", "action", action, "onExitCodes", "containerName",
                     CONTAINER_NAME, "operator", test, "values", codes);
}

/* A pod that was evicted or deleted is replaced, and one whose launcher has ended is not. Any other
 * costs a retry. To fail the whole Job would delete the pods that are a moment behind, and their
 * logs. */
static json_t *failure_policy(void)
{
    return json_pack(
        "{s[{ss s[{ss ss} {ss ss}]} o o]}", "rules", "action", "Ignore", "onPodConditions", "type",
        "DisruptionTarget", "status", "True", "type", "PodScheduled", "status", "False",
        on_exit_codes("Ignore", "In", json_pack("[i]", POD_STOPPED)),
        on_exit_codes("FailIndex", "NotIn", json_pack("[i i]", POD_KILLED, POD_VANISHED)));
}

static json_t *job_spec(const struct draft *draft, json_t *pod_labels)
{
    const struct kube_section *kube = draft->kube;
    return json_pack("{so* ss si si si so sI s{s{so} so}}", "suspend",
                     kube->queue ? json_true() : NULL, "completionMode", "Indexed", "completions",
                     draft->count, "parallelism", draft->count, "backoffLimitPerIndex",
                     kube->retries, "podFailurePolicy", failure_policy(), "ttlSecondsAfterFinished",
                     whole_seconds(kube->keep), "template", "metadata", "labels", pod_labels,
                     "spec", pod_spec(draft));
}

/* Servers have no use for a GPU. */
static struct resources servers_needs(const struct submission *submission)
{
    struct resources resources = submission->server_resources;
    resources.cpus = resources.cpus ? resources.cpus : submission->resources.cpus;
    resources.memory = resources.memory ? resources.memory : submission->resources.memory;
    resources.storage = resources.storage ? resources.storage : submission->resources.storage;
    return resources;
}

json_t *job_manifest(const struct submission *submission, bool of_servers, int parts)
{
    const struct kube_section *kube = submission->settings;
    const struct topology *topology = &submission->job.topology;
    int servers = topology->roles_apart ? topology->servers : 0;
    struct draft draft = {
        .submission = submission,
        .kube = kube,
        .wishes = {&kube->of_all, of_servers ? &kube->of_servers : &kube->of_trainers},
        .resources = of_servers ? servers_needs(submission) : submission->resources,
        .first = of_servers ? 0 : servers,
        .count = of_servers ? servers : topology->nodes - servers,
        .parts = parts,
    };
    json_t *job = manifest_begin(submission, "batch/v1", "Job", job_name(submission, of_servers));
    json_t *labels = json_object_get(json_object_get(job, "metadata"), "labels");
    json_object_set_new(labels, FIRST_NODE_LABEL, json_sprintf("%d", draft.first));
    json_object_set_new(job, "spec", job_spec(&draft, json_copy(labels)));
    if (kube->queue)
        json_object_set_new(labels, QUEUE_LABEL, json_text(kube->queue));
    /* The job is found again by these, so no patch may change them. */
    json_t *metadata = json_deep_copy(json_object_get(job, "metadata"));
    for (size_t i = 0; i < COUNT_OF(draft.wishes); i++)
        patch_apply(job, json_of(draft.wishes[i]->patch));
    json_t *ours = json_copy(json_object_get(metadata, "labels"));
    json_object_del(ours, QUEUE_LABEL);
    patch_apply(job, json_pack("{so s{s{s{so}}}}", "metadata", metadata, "spec", "template",
                               "metadata", "labels", ours));
    return job;
}
