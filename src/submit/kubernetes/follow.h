/* Kubernetes' part of the follow loop: it streams the pods' logs, explains why pods are missing,
 * and deletes a job that will never run, which the cluster by itself would keep trying. */
#pragma once

#include "submit/follow.h"

extern const struct follow_ops kube_follow_ops;
