#include "submit/kubernetes/kubectl.h"

#include "base/files.h"
#include "base/text.h"
#include "submit/kubernetes/manifests.h"

#include <stdlib.h>
#include <string.h>

/* KUBECONFIG as it would be right in any directory. Empty if it is not set. */
static const char *configuration_files(struct arena *arena)
{
    const char *variable = getenv("KUBECONFIG");
    struct strlist paths = strlist_split(arena, variable ? variable : "", ':');
    for (int i = 0; i < paths.count; i++)
        paths.items[i] = *paths.items[i] ? path_absolute(arena, paths.items[i]) : "";
    return strlist_join(arena, &paths, ":");
}

bool kubectl_pin(const struct kube_section *kube, struct job_record *job_record,
                 struct error *error)
{
    struct arena *arena = job_record->arena;
    json_t *command = json_array();
    for (int i = 0; i < kube->kubectl.count; i++) {
        const char *word = kube->kubectl.items[i];
        bool is_path = i == 0 && strchr(word, '/');
        json_array_append_new(command, json_text(is_path ? path_absolute(arena, word) : word));
    }
    json_object_set_new(job_record->place, "kubectl", command);
    json_object_set_new(job_record->place, "kubeconfig", json_text(configuration_files(arena)));
    const char *context = kube->context;
    if (!context) {
        /* `config current-context` would overlook a --context in the user's own command. */
        struct strlist line = kubectl_line(
            arena, job_record,
            WORDS("config", "view", "--minify", "--output=jsonpath={.current-context}"));
        struct tool_result result;
        if (!tool_run(arena, (struct tool_call){line.items, .timeout = KUBECTL_TIMEOUT}, &result,
                      error))
            return false;
        /* Inside a cluster, kubectl needs none. */
        context = result.status == 0 ? text_trim(arena_strdup(arena, result.output)) : NULL;
    }
    json_object_set_new(job_record->place, "context", json_text(context));
    json_object_set_new(job_record->place, "namespace", json_text(kube->namespace));
    return true;
}

struct strlist kubectl_line(struct arena *arena, const struct job_record *job_record,
                            const char *const *words)
{
    static const char *const pinned[] = {"context", "namespace"};
    const json_t *command = json_object_get(job_record->place, "kubectl");
    const char *files = json_get_text(job_record->place, "kubeconfig");
    struct strlist line = {0};
    if (!text_equal(files, configuration_files(arena)))
        setenv("KUBECONFIG", files, 1);
    for (size_t i = 0; i == 0 || i < json_array_size(command); i++) {
        const char *word = json_string_value(json_array_get(command, i));
        strlist_add(arena, &line, word ? arena_strdup(arena, word) : "kubectl");
    }
    for (size_t i = 0; i < COUNT_OF(pinned); i++) {
        const char *value = json_get_text(job_record->place, pinned[i]);
        if (*value)
            strlist_add(arena, &line, arena_printf(arena, "--%s=%s", pinned[i], value));
    }
    for (; *words; words++)
        strlist_add(arena, &line, *words);
    return line;
}

bool kubectl_run(struct arena *arena, const struct job_record *job_record, struct tool_call call,
                 const char **output, struct error *error)
{
    struct tool_result result = {.output = ""};
    call.words = kubectl_line(arena, job_record, call.words).items;
    call.timeout = call.timeout ? call.timeout : KUBECTL_TIMEOUT;
    bool ok = tool_succeeds(arena, call, &result, error);
    if (output)
        *output = result.output;
    return ok;
}

json_t *kubectl_json(const struct job_record *job_record, struct tool_call call,
                     struct error *error)
{
    struct arena arena = {0};
    const char *output;
    json_t *json = NULL;
    if (kubectl_run(&arena, job_record, call, &output, error) &&
        !(json = json_loads(output, JSON_ALLOW_NUL, NULL)))
        error_set(error, ERROR_FAILED, "'kubectl %s' printed no JSON", call.words[0]);
    arena_free(&arena);
    return json;
}

const char *kubectl_selector(struct arena *arena, const struct job_record *job_record)
{
    return arena_printf(arena, "--selector=" JOB_LABEL "=%s", job_record->id);
}

const char *kubectl_where(const struct job_record *job_record)
{
    const char *context = json_get_text(job_record->place, "context");
    return arena_printf(job_record->arena, "Kubernetes namespace %s%s%s",
                        json_get_text(job_record->place, "namespace"),
                        *context ? " of context " : "", context);
}
