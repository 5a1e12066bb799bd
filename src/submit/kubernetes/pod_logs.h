/* Shows the logs of a job's pods, with a `kubectl logs` for each on the submit loop. */
#pragma once

#include "submit/follow.h"
#include "submit/kubernetes/kubectl.h"

enum {
    /* For logs that have not ended, and of which nothing arrives. */
    POD_LOG_TIMEOUT = 60000
};

struct pod_logs;

/* With no `follower`, each log is shown as far as it goes now. The end of one wakes the loop. */
struct pod_logs *pod_logs_new(const struct kube_job *job, struct follower *follower);
/* Starts those that are new, and those that have broken off. */
void pod_logs_update(struct pod_logs *logs, const struct kube_state *state);
/* When a log last moved, and what came had been shown. A slow reader thus causes no time-out. */
millis pod_logs_active_at(const struct pod_logs *logs);
/* Whether all logs of the last update have been shown to their end, or been given up. */
bool pod_logs_are_done(const struct pod_logs *logs);
void pod_logs_free(struct pod_logs *logs);
