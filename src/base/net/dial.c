#include "base/net/dial.h"

#include "base/alloc.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Long enough for the resolver to go on to its second and third server. */
    LOOKUP_TIMEOUT = 20000
};

struct dial {
    uv_loop_t *loop;
    struct dial_request request;
    struct addresses addresses;
    int next;
    int fd; /* of the look-up, and then of each connection */
    struct io_watcher *watcher;
    struct timer *timer;
    int reason;
};

static int take_descriptor(struct dial *dial)
{
    int fd = dial->fd;
    io_watcher_free(dial->watcher);
    dial->watcher = NULL;
    dial->fd = -1;
    return fd;
}

static void drop_descriptor(struct dial *dial)
{
    if (dial->fd >= 0)
        close(take_descriptor(dial));
}

void dial_cancel(struct dial *dial)
{
    if (!dial)
        return;
    drop_descriptor(dial);
    timer_free(dial->timer);
    free(dial);
}

static void finish(struct dial *dial, int fd)
{
    struct dial_request request = dial->request;
    int reason = fd < 0 ? dial->reason : 0;
    dial_cancel(dial);
    request.done(request.context, fd, reason);
}

/* ECONNREFUSED tells the caller that the host is up, so it is reported only if all addresses gave
 * it. */
static void note_failure(struct dial *dial, int reason)
{
    if (dial->next == 1 || (reason != ECONNREFUSED && reason != EADDRNOTAVAIL))
        dial->reason = reason;
}

static void on_connected(void *context);

static void try_next_address(struct dial *dial)
{
    drop_descriptor(dial);
    while (dial->next < dial->addresses.count) {
        const char *ip = dial->addresses.items[dial->next++].text;
        dial->fd = socket_connect(ip, dial->request.port);
        if (dial->fd >= 0) {
            dial->watcher = io_watcher_new(dial->loop, dial->fd, UV_WRITABLE, on_connected, dial);
            timer_set(dial->timer, clock_now() + dial->request.timeout);
            return;
        }
        int reason = errno;
        note_failure(dial, ip_lacks_scope(ip) ? DIAL_NO_SCOPE : reason);
    }
    finish(dial, -1);
}

static void on_connected(void *context)
{
    struct dial *dial = context;
    int reason = 0;
    getsockopt(dial->fd, SOL_SOCKET, SO_ERROR, &reason, &(socklen_t){sizeof reason});
    /* A reset comes only after the connection was made. */
    if (reason == 0 || reason == ECONNRESET) {
        finish(dial, take_descriptor(dial));
        return;
    }
    note_failure(dial, reason);
    try_next_address(dial);
}

static void on_timeout(void *context)
{
    struct dial *dial = context;
    if (dial->next > 0)
        dial->reason = ETIMEDOUT;
    try_next_address(dial);
}

static void on_looked_up(void *context)
{
    struct dial *dial = context;
    dial->addresses = lookup_finish(take_descriptor(dial));
    if (dial->request.resolved && !dial->request.resolved(dial->request.context, &dial->addresses))
        dial_cancel(dial);
    else
        try_next_address(dial);
}

struct dial *dial_start(uv_loop_t *loop, struct dial_request request)
{
    struct dial *dial = xcalloc(1, sizeof *dial);
    *dial = (struct dial){.loop = loop, .request = request, .fd = lookup_start(request.host)};
    dial->reason = dial->fd < 0 ? errno : DIAL_UNKNOWN_NAME;
    dial->timer = timer_new(loop, on_timeout, dial);
    timer_set(dial->timer, clock_now() + (dial->fd < 0 ? 0 : LOOKUP_TIMEOUT));
    if (dial->fd >= 0)
        dial->watcher = io_watcher_new(loop, dial->fd, UV_READABLE, on_looked_up, dial);
    return dial;
}

const char *dial_explain(int reason)
{
    if (reason == DIAL_NO_SCOPE)
        return "Its address is link-local and has no scope, such as %eth0";
    return reason == DIAL_UNKNOWN_NAME ? "Its name does not resolve" : strerror(reason);
}
