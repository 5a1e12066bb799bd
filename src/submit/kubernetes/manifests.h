/* The objects that make up a job: an Indexed Job with a pod for each node, or one such Job for each
 * role; a Secret with the job files; a headless Service; and ConfigMaps with the bundle. */
#pragma once

#include "base/buffer.h"
#include "base/clock.h"
#include "submit/submission.h"

/* On every object and pod, with the job's id. */
#define JOB_LABEL "longboat/job"
/* On a Job and its pods: the node that its index 0 is. */
#define FIRST_NODE_LABEL "longboat/first-node"
#define QUEUE_LABEL "kueue.x-k8s.io/queue-name"
#define CONTAINER_NAME "longboat"

/* Whether the job files fit into a Secret. */
bool manifests_check(const struct submission *submission, struct error *error);
/* An array, whose first is the Job that is to own the others. For a dry run, the Secret's and the
 * ConfigMaps' contents are left out. */
json_t *manifests_make(const struct submission *submission, const struct buffer *bundle);
/* The time that a pod has between SIGTERM and SIGKILL. */
millis manifests_grace_period(const struct submission *submission);
