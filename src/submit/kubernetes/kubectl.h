/* A job on its cluster, through the user's kubectl, which is held to the cluster and the namespace
 * that the job was submitted to. */
#pragma once

#include "base/subprocess.h"
#include "submit/job_record.h"
#include "submit/kubernetes/job_state.h"
#include "submit/kubernetes/options.h"

enum {
    KUBECTL_TIMEOUT = 60000
};

struct kube_job {
    struct arena *arena;
    const char *id;
    const char *stop_file; /* has the last lines of a job that `longboat stop` has deleted */

    /* The job's record keeps these. */
    struct strlist kubectl;
    const char *kubeconfig;          /* KUBECONFIG, or empty */
    const char *context, *namespace; /* or NULL */
    const char *program;
    struct topology topology;
    bool needs_first_node; /* which coordinates */
};

/* It notes what "current" means now, since the user may switch contexts later. */
bool kube_job_init(struct kube_job *job, const struct submission *submission,
                   const struct job_record *record, struct error *error);
json_t *kube_job_to_json(const struct kube_job *job);
struct kube_job kube_job_load(const struct job_record *record);
/* Such as "Kubernetes namespace ml of context prod". */
const char *kube_job_where(const struct kube_job *job);
/* The option that selects the job's objects. */
const char *kube_job_selector(const struct kube_job *job);
bool kube_job_was_stopped(const struct kube_job *job);

/* `arguments` end with NULL. It also sets KUBECONFIG, for which no option can stand in. */
struct strlist kubectl_argv(const struct kube_job *job, const char *const *arguments);
/* The options' `argv` is what follows "kubectl", and their time-out may be left 0. `result` may be
 * NULL. */
bool kubectl_run(const struct kube_job *job, struct subprocess_options options,
                 struct subprocess_result *result, struct error *error);
/* The same for a call that prints an object. NULL if it fails. */
json_t *kubectl_json(const struct kube_job *job, struct subprocess_options options,
                     struct error *error);

/* The state lives in the job's arena. */
bool kube_get_state(const struct kube_job *job, struct kube_state *state, struct error *error);
/* Why the job lacks running pods, from its events if its pods do not say. NULL if nothing does. */
const char *kube_explain_wait(const struct kube_job *job, const struct kube_state *state);
/* The start of a command line that runs `longboat` in a pod. False if none runs. */
bool kube_exec_argv(const struct kube_job *job, struct strlist *argv);

/* `change` is a key of that Job's spec with its value, in JSON. */
bool kube_patch_spec(const struct kube_job *job, const char *name, const char *change,
                     struct error *error);
/* Removes the pods that an ended job has left pending, and keeps those with its logs. */
void kube_remove_pending_pods(const struct kube_job *job, const struct kube_state *state);
/* Deletes all of the job. Its pods get SIGTERM and their grace period. */
bool kube_delete(const struct kube_job *job, struct error *error);
/* Cuts that period short. */
bool kube_kill(const struct kube_job *job, struct error *error);
