/* The user's kubectl, held to the cluster and the namespace that a job was submitted to. */
#pragma once

#include "submit/job_record.h"
#include "submit/kubernetes/section.h"
#include "submit/tool.h"

enum {
    KUBECTL_TIMEOUT = 60000
};

#define WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Notes in the receipt what "current" means now, since the user may switch later. */
bool kubectl_pin(const struct kube_section *kube, struct job_record *job_record,
                 struct error *error);

/* `words` end with NULL. It also sets KUBECONFIG, for which no option can stand in. */
struct strlist kubectl_line(struct arena *arena, const struct job_record *job_record,
                            const char *const *words);
/* The call's words are those after "kubectl", and its time-out may be left 0. `output` may be NULL.
 */
bool kubectl_run(struct arena *arena, const struct job_record *job_record, struct tool_call call,
                 const char **output, struct error *error);
/* The same for a call that prints an object. NULL if it fails. */
json_t *kubectl_json(const struct job_record *job_record, struct tool_call call,
                     struct error *error);

/* The option that picks the job's objects. */
const char *kubectl_selector(struct arena *arena, const struct job_record *job_record);
/* Such as "Kubernetes namespace ml of context prod". */
const char *kubectl_where(const struct job_record *job_record);
