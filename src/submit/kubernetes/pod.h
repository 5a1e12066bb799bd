/* `longboat pod`, the node agent that is a pod's first process, and what it and the job's manifests
 * agree on. */
#pragma once

#include "base/error.h"
#include "submit/node_job.h"

/* An empty directory that any user can write to, with the Secret and the ConfigMaps mounted below.
 */
#define POD_ROOT "/longboat"
#define POD_JOB_DIR POD_ROOT "/papers" /* in memory, for the job files */
#define POD_SECRET_DIR POD_ROOT "/secret"
#define POD_BUNDLE_DIR POD_ROOT "/files"
#define POD_WORK_DIR POD_ROOT "/work"
#define POD_STATE_DIR POD_ROOT "/state"

#define POD_TOKEN_VARIABLE "LONGBOAT_TOKEN"
#define POD_ADDRESS_VARIABLE "LONGBOAT_POD_IP"
/* Kubernetes keeps this file's text with the pod. The launcher's status follows the prefix. */
#define POD_TERMINATION_LOG "/dev/termination-log"
#define POD_STATUS_PREFIX "longboat ended with status "

/* Kubernetes decides by the exit code whether to replace a pod, so these three always mean that it
 * was ended from outside. A job that ends with one of them by itself exits with 1 instead. */
enum {
    POD_KILLED = 137,
    POD_STOPPED = 143,
    POD_VANISHED = 255, /* what a runtime says of a container after its machine has restarted */
};

static inline bool pod_code_is_from_outside(int code)
{
    return code == POD_KILLED || code == POD_STOPPED || code == POD_VANISHED;
}

/* Unpacks the job's files, runs the launcher, and returns the pod's exit code. `token` is
 * NULL for an older release's job, which has nothing encrypted and its Secret at POD_JOB_DIR. */
int pod_run(struct arena *arena, struct node_assignment assignment, const char *token);
