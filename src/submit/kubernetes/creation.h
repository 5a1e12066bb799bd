/* Putting a job on its cluster. */
#pragma once

#include "submit/job_record.h"
#include "submit/submission.h"

/* Creates the job's objects, or none. */
bool kube_create(struct submission *submission, struct job_record *job_record, struct error *error);
