/* Checks before a runner starts: that its data, models and command exist, as far as this machine
 * can tell. A problem is an error only if the job is certain to fail on it. */
#pragma once

#include "submit/paddlerec/command.h"
#include "submit/submission.h"

enum preflight_mode {
    PREFLIGHT_WARN,      /* in a dry run: every problem is a warning */
    PREFLIGHT_SKIP_DATA, /* an earlier runner, which has not run yet, may produce the data */
    PREFLIGHT_STRICT,
};

struct rec_preflight {
    struct submission *submission;
    struct rec_runner *runner;
    const struct rec_command *command;
    enum preflight_mode mode;
};

/* Also lowers a local cluster's workers to the number of its data files. */
bool rec_preflight_check(const struct rec_preflight *check, struct error *error);
