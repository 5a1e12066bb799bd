/* What the servers in a process do on a termination signal: they wait for the workers that are
 * ending too, and make their last save. The signal is then raised again, with its earlier
 * disposition. The handler only wakes a thread, which does the work. */
#pragma once

#include "ps/server/server.h"

void signals_watch(struct ps_server *server);
/* Waits for a save that has begun. Does nothing for a server that is not watched. */
void signals_unwatch(const struct ps_server *server);

/* It is async-signal-safe. */
bool signals_save_has_failed(void);
