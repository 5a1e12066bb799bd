#include "base/ports.h"

#include "base/files.h"
#include "base/random.h"

#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

union any_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

static void allow_reuse(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
}

/* PyTorch listens on both families, so where there is IPv6 the port must be free in both. */
static int bind_wildcard(int port, bool shared)
{
    union any_address address = {
        .v6 = {.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)port)}};
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0) {
        setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
    } else {
        address.v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons((uint16_t)port)};
        fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    }
    if (fd < 0)
        return -1;
    if (shared)
        allow_reuse(fd);
    if (bind(fd, &address.any, sizeof address) < 0)
        return close_and_fail(fd);
    /* Allowed only now, so that the bind above has failed on another launcher's reservation. */
    allow_reuse(fd);
    return fd;
}

static int bound_port(int fd)
{
    union any_address address = {0};
    getsockname(fd, &address.any, &(socklen_t){sizeof address});
    return ntohs(address.any.sa_family == AF_INET6 ? address.v6.sin6_port : address.v4.sin_port);
}

static int reserve_in_range(struct port_range range, int *port)
{
    int size = range.high - range.low + 1;
    int start = (int)random_below((unsigned)size);
    for (int step = 0; step < size; step++) {
        *port = range.low + (start + step) % size;
        int fd = bind_wildcard(*port, false);
        if (fd >= 0 || (errno != EADDRINUSE && errno != EACCES))
            return fd;
    }
    errno = EADDRINUSE;
    return -1;
}

static int reserve_any(struct port_range range, int *port)
{
    if (range.high)
        return reserve_in_range(range, port);
    int fd = bind_wildcard(0, false);
    if (fd >= 0)
        *port = bound_port(fd);
    return fd;
}

int port_reserve_free(struct port_range range, int avoid, int *port)
{
    int fd = reserve_any(range, port);
    if (fd < 0 || *port != avoid)
        return fd;
    int other_port;
    int other = reserve_any(range, &other_port);
    if (other < 0)
        return fd;
    close(fd);
    *port = other_port;
    return other;
}

int port_reserve(int port)
{
    return bind_wildcard(port, true);
}

static int start_listening(int fd)
{
    /* The kernel cuts this down to its own limit, which may be above SOMAXCONN. */
    if (fd >= 0 && (listen(fd, INT_MAX) < 0 || fcntl(fd, F_SETFL, O_NONBLOCK) < 0))
        return close_and_fail(fd);
    return fd;
}

int port_listen(struct port_range range, int *port)
{
    return start_listening(*port ? port_reserve(*port) : reserve_any(range, port));
}

int port_listen_at(const char *ip, int *port)
{
    union any_address address = {.v4 = {.sin_family = AF_INET, .sin_port = htons((uint16_t)*port)}};
    if (inet_pton(AF_INET, ip, &address.v4.sin_addr) != 1) {
        address.v6 =
            (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons((uint16_t)*port)};
        errno = EINVAL;
        if (inet_pton(AF_INET6, ip, &address.v6.sin6_addr) != 1)
            return -1;
    }
    int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    if (*port) /* or the kernel could choose one that a launcher has reserved */
        allow_reuse(fd);
    if (bind(fd, &address.any, sizeof address) < 0)
        return close_and_fail(fd);
    *port = bound_port(fd);
    return start_listening(fd);
}

const char *port_explain(int number)
{
    return number == EADDRNOTAVAIL || number == EINVAL ? "that is no address of this machine"
                                                       : strerror(number);
}

int port_lock(int port)
{
    /* An abstract name has the same scope as a port, and goes away with its process. */
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path + 1, sizeof name.sun_path - 1, "longboat/port/%d", port);
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd >= 0 && bind(fd, (struct sockaddr *)&name, sizeof name) < 0)
        return close_and_fail(fd);
    return fd;
}
