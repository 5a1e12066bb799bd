/* Gathering the evidence about an attempt's failure, and writing it up as an event. */
#pragma once

#include "rendezvous/message.h"
#include "supervise/attempt.h"

/* Reads the last output and the error file of a worker that has failed. */
void inquest_examine(struct attempt *attempt, int local_rank);

/* Notes which running workers have just raised an exception. Call it before they are signalled. */
void inquest_examine_running(struct attempt *attempt);

/* The worker whose error a report would quote. It is remembered beyond its attempt. */
struct witness {
    int rank; /* -1 for none, or one with no error file */
    char error_file[PATH_MAX];
};

/* This node's account of the attempt. Saves the cause's last output if it has no log. */
struct testimony inquest_testify(struct attempt *attempt, struct arena *arena,
                                 struct witness *witness);
