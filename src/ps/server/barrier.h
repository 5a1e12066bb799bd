/* The barrier state machine, which server 0 runs for the job. It does no I/O: it takes requests and
 * the time, and gives replies through callbacks.
 *
 * It is a central barrier with soft state. Each request has a process's whole state, so a restarted
 * server 0 rebuilds this from the next requests. A barrier does not wait for a worker that has left
 * or died. Members are numbered with the servers first, and then the workers. */
#pragma once

#include "base/clock.h"
#include "ps/wire/control_message.h"

enum {
    /* Once a worker has been disconnected for this long, has_ended() is called for it. */
    DISCONNECT_GRACE_MS = 3000,
    /* The same for a worker that has not reconnected to a new server 0. */
    RECONNECT_GRACE_MS = 15000,
};

struct barrier_handlers {
    void (*reply)(void *context, int member, const struct barrier_reply *reply);
    /* `last` is NULL for a worker that has sent no request. After false, it is called again
     * later. */
    bool (*has_ended)(void *context, const struct barrier_request *last);
    void (*give_up)(void *context, int worker);
    void *context;
};

struct barrier_set;

struct barrier_set *barrier_set_new(int servers, struct barrier_handlers handlers);
void barrier_set_free(struct barrier_set *barriers);

/* Returns the process's member number, or -1 if it is refused. */
int barrier_set_on_request(struct barrier_set *barriers, const struct barrier_request *request,
                           millis now, struct error *error);
/* The member's connection has ended. */
void barrier_set_on_disconnect(struct barrier_set *barriers, int member, millis now);
/* These workers are known to have ended, unless they are still connected. */
void barrier_set_on_exits(struct barrier_set *barriers, int first, int last);
bool barrier_set_has_connected_worker(const struct barrier_set *barriers);

/* Opens the barriers that can open, and sends the replies that are due. Call it after any of the
 * above, and again at the time that it returns. */
millis barrier_set_advance(struct barrier_set *barriers, millis now);
