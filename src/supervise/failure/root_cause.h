/* Telling the cause of a failure from its victims. It does no I/O. */
#pragma once

#include "base/bitset.h"
#include "job/outcome.h"
#include "supervise/failure/diagnosis.h"

/* How one worker ended. */
struct worker_end {
    bool helper;                  /* it is no trainer */
    int order;                    /* 1 for the first to exit; 0 while it has not */
    int exit_code;                /* if `signal` is 0 */
    int signal;                   /* that killed it */
    int sent_signal;              /* the last that Longboat sent it, or 0 */
    bool had_raised;              /* an exception was ending it when it was last examined alive */
    bool may_have_raised;         /* it had printed one then, and perhaps survived it */
    bool is_overdue;              /* it has raised, and not exited within --exit-timeout */
    millis began_after, began_by; /* its failure */
    struct diagnosis diagnosis;
};

enum reason {
    REASON_EXIT,          /* it failed by itself */
    REASON_STUCK_RAISING, /* it raised an exception, and then failed to exit */
    REASON_LEFT_EARLY,    /* it exited with 0, and the others failed for want of it */
    REASON_LOST_PEER,     /* no rank showed a cause, so this is the first victim */
    REASON_TIMED_OUT,     /* the same, for a victim of a time-out */
};

struct verdict {
    int cause;                /* a local rank, or -1 if no worker failed */
    int witness;              /* whose error the report quotes */
    int leaver;               /* the first trainer that exited with 0 unasked, or -1 */
    struct evidence evidence; /* about the witness */
    enum reason reason;
    int status;
    /* The other workers, by local rank. */
    struct bitset followed;    /* died of a lost connection or a time-out */
    struct bitset also_failed; /* for reasons of their own */
    struct bitset stopped;     /* by Longboat */
};

bool worker_failed(const struct worker_end *end);
/* Of one that has failed, or had raised. */
bool worker_is_victim(const struct worker_end *end);
enum failure_kind worker_failure_kind(const struct worker_end *end);

/* What is known of the job's other nodes. */
enum company {
    COMPANY_NONE,
    COMPANY_QUIET,
    COMPANY_IN_TROUBLE,
};

/* Over this node's workers. The coordinator weighs it against those of the other nodes. */
struct verdict verdict_reach(const struct worker_end *ends, int count, enum company company);
