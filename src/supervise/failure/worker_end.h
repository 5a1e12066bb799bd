/* How a worker ended, and what that is evidence of: is it a cause or a victim? It does no I/O. */
#pragma once

#include "job/failure.h"
#include "supervise/failure/diagnosis.h"

struct worker_end {
    bool is_helper;               /* it is no trainer */
    int order;                    /* 1 for the first to exit; 0 while it has not */
    int exit_code;                /* if `signal` is 0 */
    int signal;                   /* that killed it */
    int sent_signal;              /* the last that Longboat sent it, or 0 */
    bool had_raised;              /* an exception was ending it when it was last examined alive */
    bool may_have_raised;         /* it had printed one then, and perhaps survived it */
    bool is_overdue;              /* it has raised, and not exited within --exit-timeout */
    millis began_after, began_by; /* bounds on when it began to fail */
    struct diagnosis diagnosis;
};

bool worker_failed(const struct worker_end *end);

/* These are for a worker that has failed, or had raised. */
enum failure_kind worker_failure_kind(const struct worker_end *end);
struct evidence worker_evidence(const struct worker_end *end);
/* `has_peers`: it is not the job's only worker. */
enum failure_reason worker_failure_reason(const struct worker_end *end, bool has_peers);
int worker_failure_status(const struct worker_end *end);

/* The local rank of the likeliest cause among a node's workers, or -1. Unless the attempt has
 * `failed_elsewhere`, there is none before some worker has failed by itself. */
int worker_find_cause(const struct worker_end *ends, int count, bool failed_elsewhere);

/* The local rank of the first trainer that exited with 0 by itself, or -1. */
int worker_find_early_exit(const struct worker_end *ends, int count);

/* How a report lists a worker that is not the cause. */
enum worker_fate {
    FATE_SUCCEEDED,
    FATE_FOLLOWED,
    FATE_ALSO_FAILED,
    FATE_STOPPED,
    FATE_COUNT,
};

enum worker_fate worker_fate(const struct worker_end *end);
