/* What the servers in a process do on a termination signal: they wait for the workers that are
 * ending too, and make their last save. The signal is then raised again, with its earlier
 * disposition. The handler only wakes a thread, which does the work. */
#pragma once

#include "ps/server/server.h"

struct signal_watch {
    struct ps_server *server;
    int index;
    bool saves;
    bool is_embedded; /* so Ctrl-C is the script's business, and the script may continue */
};

void signals_watch(struct signal_watch setup);
/* Waits for a save that has begun. Does nothing for a server that is not watched. */
void signals_unwatch(const struct ps_server *server);

/* It is async-signal-safe. */
bool signals_save_has_failed(void);
