#include "submit/kubernetes/options.h"

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define EXPECTED_SIZE "a size with its unit, such as 512Mi or 4Gi"

enum {
    MAX_RETRIES = 1000,
    START_TIMEOUT = 600 * 1000,
    DAY = 24 * 3600 * 1000,
    /* Else the job could be gone before its status has been read. */
    MIN_KEEP = 60 * 1000,
    /* Pods on their hosts' network share ports with other jobs. */
    FIRST_PORT = 20000,
    PORT_COUNT = 9000,
};

/* "4G" and "4gb" are 4Gi, as they are elsewhere. To Kubernetes, "4m" would be 0.004 bytes. */
static const char *as_quantity(struct arena *arena, const char *typed)
{
    const char *text = text_trim(arena_strdup(arena, typed));
    int digits = (int)strspn(text, "0123456789.");
    const char *unit = text + digits + strspn(text + digits, " ");
    int letter = toupper((unsigned char)*unit);
    if (!isdigit((unsigned char)*text) || !letter || !strchr("KMGT", letter))
        return NULL;
    const char *rest = unit + 1 + (tolower((unsigned char)unit[1]) == 'i');
    return !*rest || strcasecmp(rest, "b") == 0
               ? arena_printf(arena, "%.*s%ci", digits, text, letter)
               : NULL;
}

static bool convert_size(const struct submission *submission, const char *key, const char **size,
                         struct error *error)
{
    const char *typed = *size;
    *size = typed ? as_quantity(submission->arena, typed) : NULL;
    if (!typed || *size)
        return true;
    const struct value *source = value_get(submission->file, key);
    if (source)
        return value_fail(source, error, "expected " EXPECTED_SIZE ", not '%.60s'", typed);
    return fail_invalid(error, "the backend file's %s: expected " EXPECTED_SIZE ", not '%.60s'",
                        key, typed);
}

/* A list of maps, which go into the manifest as they are. */
static const struct value *field_maps(struct fields *section, const char *key)
{
    const struct value *list = field_yaml(section, key);
    if (list && list->kind != VALUE_LIST) {
        field_fail(section, key, "a list, as in a pod's manifest");
        return NULL;
    }
    for (int i = 0; list && i < list->count; i++)
        field_item(section, key, (size_t)i);
    return list;
}

static void read_pod_options(struct fields *section, struct kube_pod_options *pod)
{
    struct fields resources = field_object(section, "resources");
    field_has(&resources, "requests");
    field_has(&resources, "limits");
    field_has(&resources, "claims");
    fields_reject_unknown(&resources);
    pod->resources = resources.map;
    struct fields selector = field_object(section, "node_selector");
    for (int i = 0; selector.map && i < selector.map->count; i++)
        field_text(&selector, selector.map->items[i]->key, &(const char *){NULL});
    pod->node_selector = selector.map;
    pod->tolerations = field_maps(section, "tolerations");
    pod->patch = field_object(section, "patch").map;
}

static void read_roles(struct fields *section, struct topology *topology,
                       struct kube_options *options)
{
    struct fields servers = field_object(section, "servers"),
                  trainers = field_object(section, "trainers");
    bool are_apart = true;
    field_bool(section, "roles_apart", &are_apart);
    topology->roles_apart = are_apart && topology->servers > 0;
    read_pod_options(section, &options->all);
    read_pod_options(&servers, &options->servers);
    read_pod_options(&trainers, &options->trainers);
    fields_reject_unknown(&servers);
    fields_reject_unknown(&trainers);
    if (!servers.map || !fields_ok(section))
        return;
    if (!are_apart)
        value_error(servers.map, section->error,
                    "with roles_apart: false, servers have no pods of their own");
    else if (!topology->servers)
        log_warning("%s:%d: kubernetes.servers has no effect, since servers have pods of their own "
                    "only with the key servers at the top of the file",
                    servers.map->file, servers.map->line);
}

static void read_container(struct fields *section, struct kube_options *options)
{
    static const char *const policies[] = {"Always", "IfNotPresent", "Never"};
    int policy = field_choice(section, "pull_policy", -1, policies, COUNT_OF(policies));
    options->pull_policy = policy < 0 ? NULL : policies[policy];
    field_words(section, "pull_secrets", &options->pull_secrets);
    field_text(section, "program", &options->program);
    const char *shm = NULL;
    field_text(section, "shm", &shm);
    options->shm = shm ? as_quantity(section->arena, shm) : NULL;
    if (shm && !options->shm)
        field_fail(section, "shm", EXPECTED_SIZE);
    options->volumes = field_maps(section, "volumes");
    options->mounts = field_maps(section, "mounts");
}

bool kube_options_read(struct submission *submission, struct fields *section, struct error *error)
{
    struct arena *arena = submission->arena;
    struct kube_options *options = submission->options = arena_alloc(arena, 1, sizeof *options);
    *options = (struct kube_options){
        .program = "longboat",
        .retries = 1,
        .port = FIRST_PORT + (int)random_below(PORT_COUNT),
        .start_timeout = START_TIMEOUT,
        .queue_timeout = DAY,
        .keep = DAY,
    };
    submission->job.replaces_nodes = true;
    field_words(section, "kubectl", &options->kubectl);
    if (options->kubectl.count == 0)
        strlist_add(arena, &options->kubectl, "kubectl");
    field_text(section, "context", &options->context);
    field_text(section, "namespace", &options->namespace);
    field_text(section, "service_account", &options->service_account);
    field_text(section, "queue", &options->queue);
    field_text(section, "image", &submission->image);
    read_container(section, options);
    read_roles(section, &submission->job.topology, options);
    field_int(section, "retries", &options->retries, 0, MAX_RETRIES);
    field_duration(section, "start_timeout", &options->start_timeout);
    field_duration(section, "queue_timeout", &options->queue_timeout);
    field_duration(section, "keep", &options->keep);
    if (options->keep < MIN_KEEP)
        field_fail(section, "keep", "60 seconds or more");
    fields_reject_unknown(section);
    if (!fields_ok(section) ||
        !convert_size(submission, "memory", &submission->resources.memory, error) ||
        !convert_size(submission, "storage", &submission->resources.storage, error) ||
        !convert_size(submission, "memory", &submission->server_resources.memory, error) ||
        !convert_size(submission, "storage", &submission->server_resources.storage, error))
        return false;
    if (!text_is_blank(submission->request->image))
        submission->image = submission->request->image;
    if (text_is_blank(submission->image))
        return fail_invalid(error, "Kubernetes needs an image that has Longboat; give --image, or "
                                   "image: under kubernetes: in the backend file");
    return true;
}
