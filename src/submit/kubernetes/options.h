/* The `kubernetes` section of a backend file. */
#pragma once

#include "base/fields.h"
#include "submit/submission.h"

/* Any of these may be NULL. */
struct kube_pod_options {
    const struct value *resources, *node_selector, *tolerations, *patch;
};

struct kube_options {
    struct strlist kubectl;
    const char *context, *namespace; /* or NULL */

    const char *program; /* Longboat, in the image */
    struct strlist pull_secrets;
    /* These may be NULL. */
    const char *pull_policy, *service_account, *queue, *shm;
    const struct value *volumes, *mounts;
    struct kube_pod_options all, servers, trainers; /* the last two go on top of the first */

    int retries;
    int port; /* the coordinator's */
    millis start_timeout, queue_timeout, keep;
};

/* Leaves them in the submission's `options`, and rewrites its sizes of memory and storage in
 * Kubernetes' notation. */
bool kube_options_read(struct submission *submission, struct fields *section, struct error *error);
