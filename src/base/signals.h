/* Signals by name. */
#pragma once

#include <stdbool.h>

/* Such as "SIGTERM". The text for a signal with no name lasts until the next call. */
const char *signal_name(int number);

/* Takes "SIGTERM" or "TERM" in any letter case. Returns 0 for a name that is not known. */
int signal_number(const char *name);

/* False for those that cannot be caught, or that have another meaning to a launcher. */
bool signal_can_stop_a_job(int signal);
