/* `longboat submit -m config.yaml`: PaddleRec's engine. For each runner that the file's `mode`
 * names:
 *
 *     config.c       validates its keys, and selects single, local cluster or cluster
 *     master.c       applies PaddleRec's keys in the backend file, for a cluster
 *     command.c      chooses what its processes run
 *     engine.c       checks that the data, models and command exist
 *     uploads.c      chooses the files that go to the nodes
 *     worker.c       sets the processes' variables
 *     config_json.c  writes the configuration that they read
 *
 * The result is an ordinary submission of `longboat run --compat paddlerec`. */
#pragma once

#include "submit/submission.h"

/* Runs the config's modes one after another, and returns the status of the first that fails. */
int engine_submit(const struct submit_request *request);

/* For a job with no config.yaml, after submission_read_backend_file(): applies PaddleRec's keys in
 * the backend file, and prints the master's tables if the file has such keys or this is a dry run.
 */
bool master_prepare(struct submission *submission, const struct strlist *argv, struct error *error);
