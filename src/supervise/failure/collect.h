/* Writes up what this node knows of an attempt's failure, for the coordinator. */
#pragma once

#include "rendezvous/message.h"
#include "supervise/attempt.h"

/* The worker whose error a report would quote. It is remembered beyond its attempt. */
struct witness {
    int rank; /* -1 for none, or one with no error file */
    char error_file[PATH_MAX];
};

/* This node's account of the attempt. Saves the cause's last output if it has no log. */
struct node_report failure_collect(struct attempt *attempt, struct arena *arena,
                                   struct witness *witness, bool is_hung);
