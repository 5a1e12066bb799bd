/* Finding the address of node 0 that works from here. All are tried at once, and the first in the
 * list that answers as this job is taken. */
#include "submit/ssh/host/lifelines.h"

#include "base/files.h"
#include "base/net/lookup.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_TRIED = 32,
    MAX_ID = 64,
    DIAL_TIMEOUT = 5000,
};

static struct strlist numeric_addresses(struct arena *arena, const struct strlist *named,
                                        millis timeout)
{
    struct strlist numeric = {0};
    for (int i = 0; i < named->count; i++) {
        struct addresses found = {0};
        if (ip_is_numeric(named->items[i]))
            strlist_add(arena, &numeric, named->items[i]);
        else
            lookup_wait(named->items[i], timeout, &found);
        for (int j = 0; j < found.count; j++)
            strlist_add(arena, &numeric, arena_strdup(arena, found.items[j].text));
    }
    return numeric;
}

/* Returns 0 or an error number. */
static int expect(int fd, const char *text, millis until)
{
    char heard[MAX_ID];
    size_t wanted = strnlen(text, sizeof heard);
    for (size_t length = 0; length < wanted;) {
        if (poll(&(struct pollfd){fd, POLLIN, 0}, 1, (int)clock_later(until - clock_now(), 0)) <= 0)
            return ETIMEDOUT;
        ssize_t more = read(fd, heard + length, wanted - length);
        if (more <= 0)
            return more < 0 ? errno : ECONNRESET;
        length += (size_t)more;
    }
    return memcmp(heard, text, wanted) == 0 ? 0 : EPROTO;
}

static int shake_hands(const struct lifelines *lifelines, int fd, const char *password,
                       millis until, millis timeout)
{
    int reason = expect(fd, lifelines->id, until);
    if (reason)
        return reason;
    write_all(fd, password, strlen(password));
    return expect(fd, (char[]){LIFELINE_WELCOME, '\0'}, clock_now() + timeout);
}

bool lifelines_dial(struct lifelines *lifelines, const json_t *order, json_t *answer,
                    struct error *error)
{
    struct arena *arena = lifelines->arena;
    /* No beats are sent meanwhile. */
    millis timeout = clock_earlier(DIAL_TIMEOUT, lifelines->timeout / 2);
    struct strlist named = json_get_texts(arena, order, "addresses"), failures = {0};
    struct strlist addresses = numeric_addresses(arena, &named, timeout / 2);
    int port = json_get_int(order, "port"), fds[MAX_TRIED], reasons[MAX_TRIED];
    int count = addresses.count < MAX_TRIED ? addresses.count : MAX_TRIED;
    for (int i = 0; i < count; i++)
        reasons[i] = (fds[i] = socket_connect(addresses.items[i], port)) < 0 ? errno : 0;
    millis until = clock_now() + timeout;
    for (int i = 0; i < count; i++) {
        if (!reasons[i] && lifelines->count == 0 &&
            !(reasons[i] = shake_hands(lifelines, fds[i], json_get_text(order, "password"), until,
                                       timeout))) {
            lifelines_hold(lifelines, fds[i]);
            json_object_set_new(answer, "address", json_text(addresses.items[i]));
            continue;
        }
        if (fds[i] >= 0)
            close(fds[i]);
        strlist_add(arena, &failures,
                    arena_printf(arena, "%s: %s", addresses.items[i], strerror(reasons[i])));
    }
    return lifelines->count > 0 ||
           fail(error, ERROR_FAILED,
                "it cannot reach port %d on node 0, %s (%.600s); give that host an "
                "address=ADDRESS, or "
                "open a firewall's ports and name them with --port-range",
                port, json_get_text(order, "name"),
                count ? strlist_join(arena, &failures, "; ") : "its address does not resolve");
}
