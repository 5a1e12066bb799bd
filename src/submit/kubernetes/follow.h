/* Seeing a job through on Kubernetes, for the process that has submitted it. */
#pragma once

#include "submit/job_record.h"
#include "submit/submission.h"

int kube_follow(struct submission *submission, struct job_record *job_record);
