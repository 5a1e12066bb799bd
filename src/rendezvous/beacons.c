#include "rendezvous/beacons.h"

#include "base/net/dial.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
    /* A dying process closes its sockets one after another, so the first try may be too early. */
    FIRST_PAUSE = 2,
    MAX_PAUSE = 1000,
    DIAL_TIMEOUT = 2000,
};

struct search {
    LIST_ENTRY(search) neighbours;
    struct beacons *beacons;
    struct beacon beacon;
    millis until;
    struct dial *dial;
    struct timer *timer;
    millis pause;
};

struct beacons {
    uv_loop_t *loop;
    void (*found_dead)(void *context, int64_t identity);
    void *context;
    LIST_HEAD(, search) searches;
};

static void end_search(struct search *search)
{
    LIST_REMOVE(search, neighbours);
    dial_cancel(search->dial);
    timer_free(search->timer);
    free((char *)search->beacon.address);
    free(search);
}

static void on_dialled(void *context, int fd, int reason)
{
    struct search *search = context;
    struct beacons *beacons = search->beacons;
    int64_t identity = search->beacon.identity;
    millis next_try = clock_now() + search->pause;
    search->dial = NULL;
    search->pause = clock_earlier(search->pause * 2, MAX_PAUSE);
    if (fd >= 0)
        socket_abort(fd);
    if (reason == ECONNREFUSED || next_try >= search->until)
        end_search(search);
    else
        timer_set(search->timer, next_try);
    if (reason == ECONNREFUSED)
        beacons->found_dead(beacons->context, identity);
}

static void try_beacon(void *context)
{
    struct search *search = context;
    search->dial = dial_start(search->beacons->loop,
                              (struct dial_request){search->beacon.address, search->beacon.port,
                                                    DIAL_TIMEOUT, search, NULL, on_dialled});
}

struct beacons *beacons_new(uv_loop_t *loop, void (*found_dead)(void *, int64_t identity),
                            void *context)
{
    struct beacons *beacons = xcalloc(1, sizeof *beacons);
    *beacons = (struct beacons){.loop = loop, .found_dead = found_dead, .context = context};
    return beacons;
}

void beacons_watch(struct beacons *beacons, const struct beacon *beacon, millis until)
{
    struct search *search = xcalloc(1, sizeof *search);
    *search = (struct search){
        .beacons = beacons, .beacon = *beacon, .until = until, .pause = FIRST_PAUSE};
    search->beacon.address = xstrdup(beacon->address);
    search->timer = timer_new(beacons->loop, try_beacon, search);
    LIST_INSERT_HEAD(&beacons->searches, search, neighbours);
    try_beacon(search);
}

void beacons_free(struct beacons *beacons)
{
    for (struct search *search = LIST_FIRST(&beacons->searches), *next; search; search = next) {
        next = LIST_NEXT(search, neighbours);
        end_search(search);
    }
    free(beacons);
}
