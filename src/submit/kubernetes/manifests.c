#include "submit/kubernetes/manifests.h"

#include "base/text.h"
#include "submit/kubernetes/bundle.h"
#include "submit/kubernetes/options.h"
#include "submit/kubernetes/pod.h"
#include "submit/launcher_argv.h"

#include <sodium.h>
#include <stdlib.h>

#define SHARED_MEMORY "/dev/shm"

enum {
    /* Beyond its workers' grace time, for a launcher to kill them and hear from the others. */
    EXIT_MARGIN = 15000,
    /* Only so can a pod read a Secret whichever user it runs as. What it reads is encrypted. */
    WORLD_READABLE = 0444,
    MAX_SECRET_BYTES = 1 << 20,
};

static void merge(json_t *object, json_t *patch);

static bool has_names(const json_t *list)
{
    for (size_t i = 0; i < json_array_size(list); i++)
        if (!json_is_string(json_object_get(json_array_get(list, i), "name")))
            return false;
    return json_array_size(list) > 0;
}

/* One volume can be mounted in several places. */
static bool is_same_item(const json_t *ours, const json_t *theirs)
{
    const char *key = json_object_get(theirs, "mountPath") ? "mountPath" : "name";
    return json_equal(json_object_get(ours, key), json_object_get(theirs, key));
}

/* NOLINTNEXTLINE(misc-no-recursion): as deep as the document, which is limited */
static void merge_by_name(json_t *list, const json_t *patch)
{
    for (size_t i = 0; i < json_array_size(patch); i++) {
        json_t *item = json_array_get(patch, i);
        size_t at = 0;
        while (at < json_array_size(list) && !is_same_item(json_array_get(list, at), item))
            at++;
        if (at == json_array_size(list))
            json_array_append_new(list, json_object());
        merge(json_array_get(list, at), item);
    }
}

/* NOLINTNEXTLINE(misc-no-recursion) */
static void merge(json_t *object, json_t *patch)
{
    for (void *at = json_object_iter(patch); at; at = json_object_iter_next(patch, at)) {
        const char *key = json_object_iter_key(at);
        json_t *theirs = json_object_iter_value(at), *ours = json_object_get(object, key);
        if (json_is_object(theirs) && !json_is_object(ours))
            json_object_set_new(object, key, ours = json_object());
        if (json_is_null(theirs))
            json_object_del(object, key);
        else if (json_is_object(theirs))
            merge(ours, theirs);
        else if (has_names(ours) && has_names(theirs))
            merge_by_name(ours, theirs);
        else
            json_object_set(object, key, theirs);
    }
}

/* Maps are merged, and null removes a key. Lists of maps with a name, such as containers and
 * variables, are merged by that name. Anything else is replaced. Frees `patch`, which may be NULL.
 */
static void patch_apply(json_t *object, json_t *patch)
{
    merge(object, patch);
    json_decref(patch);
}

static json_t *new_object(const struct submission *submission, const char *version,
                          const char *kind, const char *name)
{
    const struct kube_options *options = submission->options;
    return json_pack("{ss ss s{ss ss* s{ss ss}}}", "apiVersion", version, "kind", kind, "metadata",
                     "name", name, "namespace", options->namespace, "labels",
                     "app.kubernetes.io/managed-by", "longboat", JOB_LABEL, submission->job.id);
}

static const char *part_name(const struct submission *submission, int part)
{
    return arena_printf(submission->arena, "%s-files-%d", submission->job.id, part);
}

/* One Job, with a pod for each of its nodes. */
struct job_builder {
    const struct submission *submission;
    const struct kube_options *options;
    const struct kube_pod_options *pod_options[2]; /* of all pods, and of this role's */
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

millis manifests_grace_period(const struct submission *submission)
{
    struct options *options = launcher_options_of(submission->arena, &submission->job);
    /* A wrong variable is for the launcher to refuse. */
    options_read_variables(options, &submission->job.variables, FLAGS_WIN, &(struct error){0});
    return option(options, "shutdown-timeout")->number + EXIT_MARGIN;
}

/* There is no limit on CPUs, which would only throttle the workers. */
static json_t *resources(const struct job_builder *builder)
{
    const struct resources *resources = &builder->resources;
    json_t *requests =
        json_pack("{so* ss* ss*}", "cpu", resources->cpus ? json_integer(resources->cpus) : NULL,
                  "memory", resources->memory, "ephemeral-storage", resources->storage);
    json_t *limits = json_pack("{ss* so*}", "memory", resources->memory, "nvidia.com/gpu",
                               resources->gpus ? json_integer(resources->gpus) : NULL);
    json_t *all =
        json_pack("{so* so*}", "requests", unless_empty(requests), "limits", unless_empty(limits));
    for (size_t i = 0; i < COUNT_OF(builder->pod_options); i++)
        patch_apply(all, json_of(builder->pod_options[i]->resources));
    return unless_empty(all);
}

static bool has_own_shared_memory(const struct kube_options *options)
{
    for (int i = 0; options->mounts && i < options->mounts->count; i++) {
        const struct value *path = value_get(options->mounts->items[i], "mountPath");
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
    struct file_set files = submission_job_files(submission);
    for (const struct file_entry *file = files.items; file < files.items + files.count; file++)
        if (!text_equal(file->name, TOKEN_FILE))
            json_array_append_new(items,
                                  json_pack("{ss ss}", "key", file->name, "path", file->name));
    return json_pack("{ss si so}", "secretName", submission->job.id, "defaultMode", WORLD_READABLE,
                     "items", items);
}

static void add_volumes(const struct job_builder *builder, json_t *volumes, json_t *mounts)
{
    add_volume(volumes, mounts, "longboat", POD_ROOT, "emptyDir", json_object());
    add_volume(volumes, mounts, "longboat-papers", POD_JOB_DIR, "emptyDir",
               json_pack("{ss}", "medium", "Memory"));
    add_volume(volumes, mounts, "longboat-secret", POD_SECRET_DIR, "secret",
               secret_source(builder->submission));
    if (builder->parts > 0) {
        json_t *sources = json_array();
        for (int part = 0; part < builder->parts; part++)
            json_array_append_new(sources, json_pack("{s{ss}}", "configMap", "name",
                                                     part_name(builder->submission, part)));
        add_volume(volumes, mounts, "longboat-files", POD_BUNDLE_DIR, "projected",
                   json_pack("{so}", "sources", sources));
    }
    /* A container's own has 64 MiB, which is too little for data loaders and NCCL. */
    if (!has_own_shared_memory(builder->options))
        add_volume(volumes, mounts, "longboat-shm", SHARED_MEMORY, "emptyDir",
                   json_pack("{ss ss*}", "medium", "Memory", "sizeLimit", builder->options->shm));
    extend(volumes, builder->options->volumes);
    extend(mounts, builder->options->mounts);
}

/* None of the job's own text is here, where Kubernetes would expand $(NAME) in it. */
static json_t *command(const struct job_builder *builder)
{
    const struct submission *submission = builder->submission;
    struct arena *arena = submission->arena;
    return json_pack("[s s s s s s]", builder->options->program, "pod", "--encrypted",
                     arena_printf(arena, "--first=%d", builder->first),
                     arena_printf(arena, "--master=%s-0.%s",
                                  job_name(submission, submission->job.topology.roles_apart),
                                  submission->job.id),
                     arena_printf(arena, "--port=%d", builder->options->port));
}

static json_t *container(const struct job_builder *builder, json_t *mounts)
{
    json_t *variables =
        json_pack("[{ss s{s{ss}}} {ss ss}]", "name", POD_ADDRESS_VARIABLE, "valueFrom", "fieldRef",
                  "fieldPath", "status.podIP", "name", "XDG_STATE_HOME", "value", POD_STATE_DIR);
    json_array_append_new(variables, json_pack("{ss s{s{ss ss}}}", "name", POD_TOKEN_VARIABLE,
                                               "valueFrom", "secretKeyRef", "name",
                                               builder->submission->job.id, "key", TOKEN_FILE));
    return json_pack("{ss so ss* so so so* so}", "name", CONTAINER_NAME, "image",
                     json_text(builder->submission->image), "imagePullPolicy",
                     builder->options->pull_policy, "command", command(builder), "env", variables,
                     "resources", resources(builder), "volumeMounts", mounts);
}

/* A label's value is text, even where YAML sees a number or a boolean. */
static json_t *node_selector(const struct job_builder *builder)
{
    json_t *labels = json_object();
    for (size_t i = 0; i < COUNT_OF(builder->pod_options); i++) {
        const struct value *selector = builder->pod_options[i]->node_selector;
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

static json_t *pod_spec(const struct job_builder *builder)
{
    const struct kube_options *options = builder->options;
    json_t *volumes = json_array(), *mounts = json_array();
    json_t *tolerations = json_array(), *secrets = json_array();
    add_volumes(builder, volumes, mounts);
    for (size_t i = 0; i < COUNT_OF(builder->pod_options); i++)
        extend(tolerations, builder->pod_options[i]->tolerations);
    for (int i = 0; i < options->pull_secrets.count; i++)
        json_array_append_new(secrets, json_pack("{ss}", "name", options->pull_secrets.items[i]));
    return json_pack("{ss ss sI sb ss* so* so* so* s[o] so}", "restartPolicy", "Never", "subdomain",
                     builder->submission->job.id, "terminationGracePeriodSeconds",
                     whole_seconds(manifests_grace_period(builder->submission)),
                     "enableServiceLinks", false, "serviceAccountName", options->service_account,
                     "imagePullSecrets", unless_empty(secrets), "nodeSelector",
                     node_selector(builder), "tolerations", unless_empty(tolerations), "containers",
                     container(builder, mounts), "volumes", volumes);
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

static json_t *job_spec(const struct job_builder *builder, json_t *pod_labels)
{
    const struct kube_options *options = builder->options;
    return json_pack("{so* ss si si si so sI s{s{so} so}}", "suspend",
                     options->queue ? json_true() : NULL, "completionMode", "Indexed",
                     "completions", builder->count, "parallelism", builder->count,
                     "backoffLimitPerIndex", options->retries, "podFailurePolicy", failure_policy(),
                     "ttlSecondsAfterFinished", whole_seconds(options->keep), "template",
                     "metadata", "labels", pod_labels, "spec", pod_spec(builder));
}

/* Servers have no use for a GPU. */
static struct resources server_resources(const struct submission *submission)
{
    struct resources resources = submission->server_resources;
    resources.cpus = resources.cpus ? resources.cpus : submission->resources.cpus;
    resources.memory = resources.memory ? resources.memory : submission->resources.memory;
    resources.storage = resources.storage ? resources.storage : submission->resources.storage;
    return resources;
}

/* The servers' Job, or else that of all other nodes. */
static json_t *job_manifest(const struct submission *submission, bool of_servers, int parts)
{
    const struct kube_options *options = submission->options;
    const struct topology *topology = &submission->job.topology;
    int servers = topology->roles_apart ? topology->servers : 0;
    struct job_builder builder = {
        .submission = submission,
        .options = options,
        .pod_options = {&options->all, of_servers ? &options->servers : &options->trainers},
        .resources = of_servers ? server_resources(submission) : submission->resources,
        .first = of_servers ? 0 : servers,
        .count = of_servers ? servers : topology->nodes - servers,
        .parts = parts,
    };
    json_t *job = new_object(submission, "batch/v1", "Job", job_name(submission, of_servers));
    json_t *labels = json_object_get(json_object_get(job, "metadata"), "labels");
    json_object_set_new(labels, FIRST_NODE_LABEL, json_sprintf("%d", builder.first));
    json_object_set_new(job, "spec", job_spec(&builder, json_copy(labels)));
    if (options->queue)
        json_object_set_new(labels, QUEUE_LABEL, json_text(options->queue));
    /* The job is found again by these, so no patch may change them. */
    json_t *metadata = json_deep_copy(json_object_get(job, "metadata"));
    for (size_t i = 0; i < COUNT_OF(builder.pod_options); i++)
        patch_apply(job, json_of(builder.pod_options[i]->patch));
    json_t *ours = json_copy(json_object_get(metadata, "labels"));
    json_object_del(ours, QUEUE_LABEL);
    patch_apply(job, json_pack("{so s{s{s{so}}}}", "metadata", metadata, "spec", "template",
                               "metadata", "labels", ours));
    return job;
}

static json_t *to_base64(const char *bytes, size_t length)
{
    size_t size = sodium_base64_encoded_len(length, sodium_base64_VARIANT_ORIGINAL);
    char *text = xcalloc(size, 1);
    json_t *json = json_string(sodium_bin2base64(text, size, (const unsigned char *)bytes, length,
                                                 sodium_base64_VARIANT_ORIGINAL));
    free(text);
    return json;
}

static json_t *with_contents(json_t *object, const char *key, json_t *contents)
{
    json_object_set_new(object, "immutable", json_true());
    json_object_set_new(object, key, contents);
    return object;
}

static json_t *secret(const struct submission *submission)
{
    bool is_masked = submission->request->dry_run;
    json_t *data = json_object();
    struct file_set files = submission_job_files(submission);
    for (const struct file_entry *file = files.items; file < files.items + files.count; file++) {
        struct buffer bytes = {0};
        buffer_add(&bytes, file->bytes);
        if (!text_equal(file->name, TOKEN_FILE)) /* the others are mounted */
            encrypt_with_token(&bytes, submission->token);
        json_object_set_new(data, file->name,
                            is_masked ? json_string("***") : to_base64(bytes.data, bytes.length));
        buffer_free(&bytes);
    }
    return with_contents(new_object(submission, "v1", "Secret", submission->job.id),
                         is_masked ? "stringData" : "data", data);
}

static json_t *config_map(const struct submission *submission, const struct buffer *bundle,
                          int part)
{
    size_t start = (size_t)part * BUNDLE_PART_BYTES, left = bundle->length - start;
    size_t length = submission->request->dry_run ? 0
                    : left < BUNDLE_PART_BYTES   ? left
                                                 : BUNDLE_PART_BYTES;
    return with_contents(new_object(submission, "v1", "ConfigMap", part_name(submission, part)),
                         "binaryData",
                         json_pack("{so}", arena_printf(submission->arena, "part-%02d", part),
                                   to_base64(bundle->data + start, length)));
}

/* It gives each pod a name, from the moment that it has an address. */
static json_t *service(const struct submission *submission)
{
    json_t *object = new_object(submission, "v1", "Service", submission->job.id);
    json_object_set_new(object, "spec",
                        json_pack("{ss sb s{ss}}", "clusterIP", "None", "publishNotReadyAddresses",
                                  true, "selector", JOB_LABEL, submission->job.id));
    return object;
}

json_t *manifests_make(const struct submission *submission, const struct buffer *bundle)
{
    int parts = (int)((bundle->length + BUNDLE_PART_BYTES - 1) / BUNDLE_PART_BYTES);
    json_t *objects =
        json_pack("[o o]", job_manifest(submission, false, parts), secret(submission));
    if (submission->job.topology.nodes > 1)
        json_array_append_new(objects, service(submission));
    for (int part = 0; part < parts; part++)
        json_array_append_new(objects, config_map(submission, bundle, part));
    if (submission->job.topology.roles_apart)
        json_array_append_new(objects, job_manifest(submission, true, parts));
    return objects;
}

bool manifests_check(const struct submission *submission, struct error *error)
{
    struct file_set files = submission_job_files(submission);
    size_t size = (size_t)files.size + (size_t)files.count * ENCRYPTION_OVERHEAD;
    if (size > MAX_SECRET_BYTES)
        return fail_invalid(
            error,
            "the job's line, variables and configuration have %zu bytes, and a Secret holds "
            "1 MiB; send what is long as a file",
            size);
    return true;
}
