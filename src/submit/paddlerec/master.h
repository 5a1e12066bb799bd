/* PaddleRec's master role, which submits a job: reads PaddleRec's keys in a backend file, in their
 * PaddleCloud, Kubernetes and early (`engine:`) forms, and applies them to a submission. Longboat's
 * own keys take precedence. Nothing is ever sent to PaddleCloud: its file is validated and printed,
 * and its counts serve another back end. */
#pragma once

#include "submit/paddlerec/config.h"
#include "submit/paddlerec/env_table.h"
#include "submit/submission.h"

struct rec_master {
    struct submission *submission;
    const struct rec_runner *runner; /* NULL for a job that has no config.yaml */
    bool is_collective;

    /* The file, flattened to a variable for each value that is not a map, in the file's order. */
    struct flat_entry *entries;
    int entry_count;

    struct env_table exports, cloud; /* the second is empty unless the file is PaddleCloud's */
    bool has_paddlerec_keys;
    bool splits_data;
};

/* Set the first three fields, and call submission_read_backend_file(), first. */
bool rec_master_read(struct rec_master *master, struct error *error);
void rec_master_print(const struct rec_master *master);

/* Where tables are printed, so that a detached job's id is alone on standard output. */
FILE *rec_table_stream(const struct submit_request *request);
