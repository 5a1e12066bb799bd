#include "submit/kubernetes/section.h"

#include "base/log.h"
#include "base/random.h"
#include "base/text.h"
#include "submit/settings.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define WISH_KEYS "resources", "node_selector", "tolerations", "patch"
#define EXPECTED_SIZE "expected a size with its unit, such as 512Mi or 4Gi, not '%.60s'"

enum {
    MAX_RETRIES = 1000,
    START_TIMEOUT = 600 * 1000,
    DAY = 24 * 3600 * 1000,
    /* Else the job could be gone before its status has been read. */
    SHORTEST_KEEP = 60 * 1000,
    /* Pods on their hosts' network share ports with other jobs. */
    FIRST_PORT = 20000,
    PORTS = 9000,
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

static bool settle_size(const struct submission *submission, const char *key, const char **size,
                        struct error *error)
{
    const char *typed = *size;
    if (!typed || (*size = as_quantity(submission->arena, typed)))
        return true;
    const struct value *source = value_get(submission->file, key);
    return source ? value_refuse(source, error, EXPECTED_SIZE, typed)
                  : fail_invalid(error, "the backend file's %s: " EXPECTED_SIZE, key, typed);
}

static bool settle_needs(const struct submission *submission, struct resources *resources,
                         struct error *error)
{
    return settle_size(submission, "memory", &resources->memory, error) &&
           settle_size(submission, "storage", &resources->storage, error);
}

static bool read_maps(const struct value *section, const char *key, const struct value **list,
                      struct error *error)
{
    const struct value *value = *list = value_get(section, key);
    if (value && value->kind != VALUE_LIST)
        return value_refuse(value, error, "expected a list, as in a pod's manifest");
    for (int i = 0; value && i < value->count; i++)
        if (value->items[i]->kind != VALUE_MAP)
            return value_refuse(value->items[i], error, "expected a map, as in a pod's manifest");
    return true;
}

static bool read_wishes(const struct value *section, struct pod_wishes *wishes, struct error *error)
{
    static const char *const resource_keys[] = {"requests", "limits", "claims", NULL};
    if (!setting_section(section, "resources", &wishes->resources, error) ||
        !settings_refuse_others(wishes->resources, resource_keys, error) ||
        !setting_section(section, "node_selector", &wishes->node_selector, error))
        return false;
    const struct value *selector = wishes->node_selector;
    for (int i = 0; selector && i < selector->count; i++)
        if (!setting_text(selector, selector->items[i]->key, &(const char *){NULL}, error))
            return false;
    return read_maps(section, "tolerations", &wishes->tolerations, error) &&
           setting_section(section, "patch", &wishes->patch, error);
}

static bool read_role(const struct value *section, const char *key, struct pod_wishes *wishes,
                      struct error *error)
{
    static const char *const known[] = {WISH_KEYS, NULL};
    const struct value *role = NULL;
    return setting_section(section, key, &role, error) &&
           settings_refuse_others(role, known, error) && read_wishes(role, wishes, error);
}

static bool read_roles(struct topology *topology, const struct value *section,
                       struct kube_section *kube, struct error *error)
{
    bool are_apart = true;
    if (!setting_switch(section, "roles_apart", &are_apart, error))
        return false;
    if (!are_apart && value_get(section, "servers"))
        return value_refuse(value_get(section, "servers"), error,
                            "with roles_apart: false, servers have no pods of their own");
    const struct value *servers = value_get(section, "servers");
    if (servers && !topology->servers)
        log_warning(
            "%s:%d: kubernetes.servers has no effect, since servers have pods of their own only "
            "with the key servers at the top of the file",
            servers->file, servers->line);
    topology->roles_apart = are_apart && topology->servers > 0;
    return read_wishes(section, &kube->of_all, error) &&
           read_role(section, "servers", &kube->of_servers, error) &&
           read_role(section, "trainers", &kube->of_trainers, error);
}

static bool read_pull_policy(const struct value *section, const char **policy, struct error *error)
{
    static const char *const policies[] = {"Always", "IfNotPresent", "Never"};
    const char *typed = NULL;
    if (!setting_text(section, "pull_policy", &typed, error))
        return false;
    for (size_t i = 0; typed && i < COUNT_OF(policies); i++)
        *policy = strcasecmp(typed, policies[i]) == 0 ? policies[i] : *policy;
    return !typed || *policy ||
           value_refuse(value_get(section, "pull_policy"), error,
                        "expected Always, IfNotPresent or Never, not '%.60s'", typed);
}

static bool read_image(struct submission *submission, const struct value *section,
                       struct kube_section *kube, struct error *error)
{
    if (!setting_text(section, "image", &submission->image, error))
        return false;
    if (!text_is_blank(submission->request->image))
        submission->image = submission->request->image;
    if (text_is_blank(submission->image))
        return fail_invalid(error, "Kubernetes needs an image that has Longboat; give --image, or "
                                   "image: under kubernetes: in the backend file");
    return read_pull_policy(section, &kube->pull_policy, error) &&
           setting_words(submission->arena, section, "pull_secrets", &kube->pull_secrets, error) &&
           setting_text(section, "program", &kube->program, error);
}

static bool read_storage(struct arena *arena, const struct value *section,
                         struct kube_section *kube, struct error *error)
{
    const char *shm = NULL;
    if (!setting_text(section, "shm", &shm, error))
        return false;
    if (shm && !(kube->shm = as_quantity(arena, shm)))
        return value_refuse(value_get(section, "shm"), error, EXPECTED_SIZE, shm);
    return read_maps(section, "volumes", &kube->volumes, error) &&
           read_maps(section, "mounts", &kube->mounts, error);
}

static bool read_limits(const struct value *section, struct kube_section *kube, struct error *error)
{
    if (!setting_int(section, "retries", 0, MAX_RETRIES, &kube->retries, error) ||
        !setting_seconds(section, "start_timeout", &kube->start_timeout, error) ||
        !setting_seconds(section, "queue_timeout", &kube->queue_timeout, error) ||
        !setting_seconds(section, "keep", &kube->keep, error))
        return false;
    return kube->keep >= SHORTEST_KEEP ||
           value_refuse(value_get(section, "keep"), error, "expected 60 seconds or more");
}

static bool read_access(struct arena *arena, const struct value *section, struct kube_section *kube,
                        struct error *error)
{
    if (!setting_words(arena, section, "kubectl", &kube->kubectl, error))
        return false;
    if (kube->kubectl.count == 0)
        strlist_add(arena, &kube->kubectl, "kubectl");
    return setting_text(section, "context", &kube->context, error) &&
           setting_text(section, "namespace", &kube->namespace, error) &&
           setting_text(section, "service_account", &kube->service_account, error) &&
           setting_text(section, "queue", &kube->queue, error);
}

bool kube_section_read(struct submission *submission, const struct value *section,
                       struct error *error)
{
    /* clang-format off */
    static const char *const known[] = {
        "kubectl", "context", "namespace", "service_account", "queue", "image", "pull_policy",
        "pull_secrets", "program", "volumes", "mounts", "shm", WISH_KEYS, "servers", "trainers",
        "roles_apart", "retries", "start_timeout", "queue_timeout", "keep", NULL};
    /* clang-format on */
    struct arena *arena = submission->arena;
    struct kube_section *kube = submission->settings = arena_alloc(arena, 1, sizeof *kube);
    *kube = (struct kube_section){
        .program = "longboat",
        .retries = 1,
        .port = FIRST_PORT + (int)random_below(PORTS),
        .start_timeout = START_TIMEOUT,
        .queue_timeout = DAY,
        .keep = DAY,
    };
    submission->job.replaces_nodes = true;
    return settings_refuse_others(section, known, error) &&
           read_access(arena, section, kube, error) && read_storage(arena, section, kube, error) &&
           read_roles(&submission->job.topology, section, kube, error) &&
           read_limits(section, kube, error) &&
           settle_needs(submission, &submission->resources, error) &&
           settle_needs(submission, &submission->server_resources, error) &&
           read_image(submission, section, kube, error);
}
