/* Collects how this node's workers ended into the report that it sends to the coordinator. */
#pragma once

#include "rendezvous/message.h"
#include "supervise/attempt.h"

/* This node's worker whose error the failure report may quote. It outlives its attempt. */
struct error_source {
    int rank; /* -1 for none, or one with no error file */
    char error_file[PATH_MAX];
};

/* The report is in `arena`, and outlives the attempt. */
struct node_report failure_collect(struct attempt *attempt, struct arena *arena,
                                   struct error_source *source, bool is_hung);
