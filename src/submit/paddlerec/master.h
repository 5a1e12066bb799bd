/* PaddleRec's master role: what its keys in a backend file ask of a submission. */
#pragma once

#include "submit/paddlerec/flat.h"
#include "submit/paddlerec/runner.h"
#include "submit/paddlerec/table.h"
#include "submit/submission.h"

struct master {
    struct submission *submission;
    const struct runner *runner; /* NULL for a job that has no config.yaml */
    bool is_collective;

    struct flat flat;
    struct table exports, cloud; /* the second is empty unless the file is PaddleCloud's */
    bool is_upstreams;           /* the file has PaddleRec's keys */
    bool splits_data;
};

/* Give it the first three fields. The submission must have been begun. */
bool master_read(struct master *master, struct error *error);
void master_print(const struct master *master);

/* Leaves one alone that the file has set, at its top or in `env`. */
void master_offer_variable(const struct master *master, const char *name, const char *text);

/* Where tables go, so that a detached job's id is alone on standard output. */
FILE *table_stream(const struct submit_request *request);
