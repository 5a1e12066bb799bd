/* PaddleRec's engine: from a config.yaml and a backend file to submissions. */
#pragma once

#include "submit/submission.h"

/* Runs the config's modes one after another, and returns the status of the first that fails. */
int engine_submit(const struct submit_request *request);

/* For a job with no config.yaml, whose submission has been begun: takes what PaddleRec's keys in
 * the backend file ask for, and prints the master's table if that is of interest. */
bool master_prepare(struct submission *submission, const struct strlist *line, struct error *error);
