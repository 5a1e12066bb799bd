/* Node 0 says the job's id, the other node the password, and node 0 a welcome. The only byte after
 * that tells of success. */
#include "submit/ssh/host/lifelines.h"

#include "base/address.h"
#include "base/files.h"
#include "base/net/ip.h"
#include "base/ports.h"
#include "base/range.h"
#include "base/text.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sodium.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Room beyond what the job's nodes need. The oldest makes way for the next. */
    STRANGERS = 256,
    OTHER_FILES = 32,
    MAX_PASSWORD = 64,
    PROBES_IN_A_TIMEOUT = 4,
    MAX_PROBE_INTERVAL = 3600,
};

struct lifeline {
    bool is_proven;
    char heard[MAX_PASSWORD];
    size_t length;
    millis since;
};

static void make_room(struct lifelines *lifelines, int count)
{
    lifelines->count = count;
    lifelines->watches = arena_alloc(lifelines->arena, (size_t)count, sizeof *lifelines->watches);
    lifelines->lines = arena_alloc(lifelines->arena, (size_t)count, sizeof *lifelines->lines);
    for (int i = 0; i < count; i++)
        lifelines->watches[i] = (struct pollfd){-1, POLLIN, 0};
}

/* The kernel ends it after that long a silence, whatever the processes are doing. */
static void keep_alive(int fd, millis timeout)
{
    int interval = (int)clock_earlier(clock_later(timeout / 1000 / PROBES_IN_A_TIMEOUT, 1),
                                      MAX_PROBE_INTERVAL);
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &interval, sizeof interval);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &interval, sizeof interval);
    setsockopt(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, &(int){(int)clock_earlier(timeout, INT32_MAX)},
               sizeof(int));
}

void lifelines_hold(struct lifelines *lifelines, int fd)
{
    make_room(lifelines, 2);
    keep_alive(fd, lifelines->timeout);
    lifelines->watches[1].fd = fd;
    lifelines->lines[1].is_proven = true;
}

static void add_address(struct arena *arena, struct strlist *addresses, const char *ip)
{
    if (ip_is_numeric(ip) && !ip_is_loopback(ip) && !text_starts(ip, "fe80") &&
        strlist_find(addresses, ip) < 0)
        strlist_add(arena, addresses, arena_strdup(arena, ip));
}

/* The one that ssh came to is the likeliest. Paddle knows only IPv4, so that goes first. */
static struct strlist own_addresses(struct arena *arena)
{
    struct strlist found = {0}, sorted = {0};
    const char *connection = getenv("SSH_CONNECTION");
    struct strlist ends = strlist_split(arena, connection ? connection : "", ' ');
    struct ifaddrs *all = NULL;
    add_address(arena, &found, ends.count > 2 ? ends.items[2] : "");
    add_address(arena, &found, ip_likeliest().text);
    for (const struct ifaddrs *entry = getifaddrs(&all) == 0 ? all : NULL; entry;
         entry = entry->ifa_next) {
        int family =
            entry->ifa_addr && entry->ifa_flags & IFF_UP ? entry->ifa_addr->sa_family : AF_UNSPEC;
        socklen_t length =
            family == AF_INET ? sizeof(struct sockaddr_in) : sizeof(struct sockaddr_in6);
        if (family == AF_INET || family == AF_INET6)
            add_address(arena, &found, ip_from_socket_address(entry->ifa_addr, length).text);
    }
    if (all)
        freeifaddrs(all);
    for (int wants_ipv6 = 0; wants_ipv6 < 2; wants_ipv6++)
        for (int i = 0; i < found.count; i++)
            if ((strchr(found.items[i], ':') != NULL) == wants_ipv6)
                strlist_add(arena, &sorted, found.items[i]);
    if (sorted.count == 0)
        strlist_add(arena, &sorted, "127.0.0.1");
    return sorted;
}

bool lifelines_listen(struct lifelines *lifelines, const json_t *order, json_t *answer,
                      struct error *error)
{
    const char *text = json_get_text(order, "range");
    struct port_range range = {0};
    int port = 0;
    if (*text &&
        !range_parse(text, strchr(text, ':') ? ':' : '-', 1, MAX_PORT, &range.low, &range.high))
        return fail_invalid(error, "--port-range: expected LOW:HIGH, such as 40000:40100, not '%s'",
                            text);
    int most = (int)sysconf(_SC_OPEN_MAX) - OTHER_FILES;
    lifelines->others = json_get_int(order, "others");
    if (lifelines->others >= most)
        return fail(error, ERROR_FAILED,
                    "its limit of open files is too low to coordinate %d others; see 'ulimit -Hn'",
                    lifelines->others);
    int listener = port_listen(range, &port);
    if (listener < 0)
        return fail(error, ERROR_FAILED, "it has no free port for the coordinator: %s",
                    strerror(errno));
    lifelines->password = arena_strdup(lifelines->arena, json_get_text(order, "password"));
    struct strlist addresses = own_addresses(lifelines->arena);
    /* Each node tries all addresses at once, and poll() takes no more than the limit of files. */
    int wanted = 1 + lifelines->others * addresses.count + STRANGERS;
    make_room(lifelines, wanted < most ? wanted : most);
    lifelines->watches[0].fd = listener;
    json_object_update_new(answer,
                           json_pack("{si so}", "port", port, "addresses", json_texts(&addresses)));
    return true;
}

static void drop(struct lifelines *lifelines, int index)
{
    if (lifelines->watches[index].fd >= 0)
        close(lifelines->watches[index].fd);
    lifelines->watches[index] = (struct pollfd){-1, POLLIN, 0};
    lifelines->lines[index] = (struct lifeline){0};
}

static void admit(struct lifelines *lifelines)
{
    int fd = accept4(lifelines->watches[0].fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK),
        oldest = 0;
    if (fd < 0)
        return;
    for (int i = 1; i < lifelines->count; i++)
        if (!lifelines->lines[i].is_proven &&
            (!oldest || lifelines->lines[i].since < lifelines->lines[oldest].since))
            oldest = i;
    if (!oldest) {
        close(fd);
        return;
    }
    drop(lifelines, oldest);
    lifelines->watches[oldest].fd = fd;
    lifelines->lines[oldest].since = clock_now();
    write_all(fd, lifelines->id, strlen(lifelines->id));
}

static void hear_stranger(struct lifelines *lifelines, int index)
{
    struct lifeline *line = &lifelines->lines[index];
    int fd = lifelines->watches[index].fd;
    size_t wanted = strnlen(lifelines->password, MAX_PASSWORD);
    ssize_t length = read(fd, line->heard + line->length, wanted - line->length);
    line->length += length > 0 ? (size_t)length : 0;
    if (length > 0 && line->length < wanted)
        return;
    if (length <= 0 || sodium_memcmp(line->heard, lifelines->password, wanted) != 0) {
        drop(lifelines, index);
        return;
    }
    line->is_proven = true;
    keep_alive(fd, lifelines->timeout);
    write_all(fd, &(char){LIFELINE_WELCOME}, 1);
}

static void hear_peer(struct lifelines *lifelines, int index)
{
    if (read(lifelines->watches[index].fd, &(char){0}, 1) > 0)
        lifelines->succeeded++;
    lifelines->lost++;
    drop(lifelines, index);
}

void lifelines_tend(struct lifelines *lifelines)
{
    for (int i = 1; i < lifelines->count; i++)
        if (lifelines->watches[i].revents)
            (lifelines->lines[i].is_proven ? hear_peer : hear_stranger)(lifelines, i);
    if (lifelines->count > 0 && lifelines->watches[0].revents)
        admit(lifelines);
}

void lifelines_stop_listening(struct lifelines *lifelines)
{
    for (int i = 0; i < lifelines->count; i++)
        if (!lifelines->lines[i].is_proven)
            drop(lifelines, i);
}

void lifelines_close(struct lifelines *lifelines, bool has_succeeded)
{
    for (int i = 0; i < lifelines->count; i++) {
        if (has_succeeded && lifelines->lines[i].is_proven)
            write_all(lifelines->watches[i].fd, &(char){LIFELINE_WELCOME}, 1);
        drop(lifelines, i);
    }
}
