#include "rendezvous/liveness_probe.h"

#include "base/net/dial.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>

enum {
    /* A dying process closes its sockets one after another, so the first try may be too early. */
    FIRST_PAUSE = 2,
    MAX_PAUSE = 1000,
    DIAL_TIMEOUT = 2000,
};

struct liveness_probe {
    LIST_ENTRY(liveness_probe) in_prober;
    struct liveness_prober *prober;
    struct liveness_address launcher;
    millis until;
    struct dial *dial;
    struct timer *timer;
    millis pause;
};

struct liveness_prober {
    uv_loop_t *loop;
    void (*on_dead)(void *context, int64_t identity);
    void *context;
    LIST_HEAD(, liveness_probe) probes;
};

static void probe_free(struct liveness_probe *probe)
{
    LIST_REMOVE(probe, in_prober);
    dial_cancel(probe->dial);
    timer_free(probe->timer);
    free((char *)probe->launcher.address);
    free(probe);
}

static void on_dialled(void *context, int fd, int reason)
{
    struct liveness_probe *probe = context;
    struct liveness_prober *prober = probe->prober;
    int64_t identity = probe->launcher.identity;
    millis next_try = clock_now() + probe->pause;
    probe->dial = NULL;
    probe->pause = clock_earlier(probe->pause * 2, MAX_PAUSE);
    if (fd >= 0)
        socket_abort(fd);
    if (reason == ECONNREFUSED || next_try >= probe->until)
        probe_free(probe);
    else
        timer_set(probe->timer, next_try);
    if (reason == ECONNREFUSED)
        prober->on_dead(prober->context, identity);
}

static void try_port(void *context)
{
    struct liveness_probe *probe = context;
    struct dial_request request = {.host = probe->launcher.address,
                                   .port = probe->launcher.port,
                                   .timeout = DIAL_TIMEOUT,
                                   .context = probe,
                                   .done = on_dialled};
    probe->dial = dial_start(probe->prober->loop, request);
}

struct liveness_prober *liveness_prober_new(uv_loop_t *loop,
                                            void (*on_dead)(void *context, int64_t identity),
                                            void *context)
{
    struct liveness_prober *prober = xcalloc(1, sizeof *prober);
    *prober = (struct liveness_prober){.loop = loop, .on_dead = on_dead, .context = context};
    return prober;
}

void liveness_probe(struct liveness_prober *prober, const struct liveness_address *launcher,
                    millis until)
{
    struct liveness_probe *probe = xcalloc(1, sizeof *probe);
    *probe = (struct liveness_probe){
        .prober = prober, .launcher = *launcher, .until = until, .pause = FIRST_PAUSE};
    probe->launcher.address = xstrdup(launcher->address);
    probe->timer = timer_new(prober->loop, try_port, probe);
    LIST_INSERT_HEAD(&prober->probes, probe, in_prober);
    try_port(probe);
}

void liveness_prober_free(struct liveness_prober *prober)
{
    for (struct liveness_probe *probe = LIST_FIRST(&prober->probes), *next; probe; probe = next) {
        next = LIST_NEXT(probe, in_prober);
        probe_free(probe);
    }
    free(prober);
}
