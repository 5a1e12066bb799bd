/* What a node keeps in its directory for later logins: a lock that its steward holds while it
 * lives, the steward's pid, the launcher's console, and how it ended. */
#pragma once

#include "submit/ssh/ending.h"
#include "submit/ssh/host/berth.h"

#include <signal.h>

/* A steward that gets this kills its launcher. */
#define SIGNAL_TO_KILL SIGUSR1

struct record {
    const struct berth *berth;
    int console;
    size_t console_size;
};

bool record_open(struct record *record, const struct berth *berth, struct error *error);
void record_console(struct record *record, const char *bytes, size_t length);
void record_end(struct record *record, struct ending ending);

struct ending record_ending(const struct berth *berth);
void record_signal_steward(const struct berth *berth, int number);
void record_replay(const struct berth *berth, struct wire *wire);
