#include "base/net/ip.h"

#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum {
    MAPPED_PREFIX_BYTES = 12,
    DISCARD_PORT = 9,
};

struct socket_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    socklen_t length;
};

static bool parse(const char *ip, int port, struct socket_address *address)
{
    struct addrinfo hints = {.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
    struct addrinfo *found;
    if (getaddrinfo(ip, NULL, &hints, &found) != 0)
        return false;
    *address = (struct socket_address){.length = found->ai_addrlen};
    memcpy(&address->v6, found->ai_addr, found->ai_addrlen);
    freeaddrinfo(found);
    address->v4.sin_port = htons((uint16_t)port); /* at the same place in both families */
    return true;
}

struct ip ip_from_socket_address(const struct sockaddr *address, socklen_t length)
{
    struct socket_address plain = {.length = length};
    struct ip ip = {0};
    if (length > sizeof plain.v6)
        return ip;
    memcpy(&plain.v6, address, length);
    if (address->sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&plain.v6.sin6_addr)) {
        struct sockaddr_in v4 = {.sin_family = AF_INET};
        memcpy(&v4.sin_addr, plain.v6.sin6_addr.s6_addr + MAPPED_PREFIX_BYTES, sizeof v4.sin_addr);
        plain = (struct socket_address){.v4 = v4, .length = sizeof v4};
    }
    getnameinfo(&plain.any, plain.length, ip.text, sizeof ip.text, NULL, 0, NI_NUMERICHOST);
    return ip;
}

bool ip_is_numeric(const char *host)
{
    return parse(host, 0, &(struct socket_address){0});
}

bool ip_is_loopback(const char *host)
{
    struct socket_address address;
    if (!parse(host, 0, &address))
        return strcasecmp(host, "localhost") == 0 || text_equal(host, "localhost.localdomain");
    if (address.any.sa_family == AF_INET6)
        return IN6_IS_ADDR_LOOPBACK(&address.v6.sin6_addr) ||
               IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr);
    uint32_t number = ntohl(address.v4.sin_addr.s_addr);
    return number >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET || number == INADDR_ANY;
}

bool ip_lacks_scope(const char *host)
{
    struct socket_address address;
    return parse(host, 0, &address) && address.any.sa_family == AF_INET6 &&
           IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr) && address.v6.sin6_scope_id == 0;
}

int ip_compare(const char *a, const char *b)
{
    struct socket_address left;
    struct socket_address right;
    bool left_is_name = !parse(a, 0, &left);
    bool right_is_name = !parse(b, 0, &right);
    if (left_is_name || right_is_name)
        return left_is_name == right_is_name ? strcmp(a, b) : left_is_name - right_is_name;
    if (left.length != right.length)
        return left.length < right.length ? -1 : 1;
    return memcmp(&left.v6, &right.v6, left.length);
}

struct ip ip_routing_to(const char *ip)
{
    struct socket_address address;
    struct ip own = {0};
    if (!parse(ip, DISCARD_PORT, &address))
        return own;
    int fd = socket(address.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return own;
    if (connect(fd, &address.any, address.length) == 0)
        own = socket_own_ip(fd);
    close(fd);
    return own;
}

/* The first address of an interface that `wanted` accepts. `name` gets the interface's. */
static struct ip find_address(bool (*wanted)(const struct ifaddrs *, const char *ip,
                                             const char *target),
                              const char *target, char *name, size_t size)
{
    struct ifaddrs *all;
    struct ip found = {0};
    if (getifaddrs(&all) < 0)
        return found;
    for (const struct ifaddrs *entry = all; entry && !*found.text; entry = entry->ifa_next) {
        int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
        if (family != AF_INET && family != AF_INET6)
            continue;
        struct ip ip = ip_from_socket_address(entry->ifa_addr, family == AF_INET
                                                                   ? sizeof(struct sockaddr_in)
                                                                   : sizeof(struct sockaddr_in6));
        if (wanted(entry, ip.text, target)) {
            found = ip;
            snprintf(name, size, "%s", entry->ifa_name);
        }
    }
    freeifaddrs(all);
    return found;
}

static bool is_external(const struct ifaddrs *entry, const char *ip, const char *target)
{
    static const char *const containers_bridges[] = {"docker", "br-", "virbr", "cni", "lxc", NULL};
    (void)target;
    return (entry->ifa_flags & IFF_UP) && !ip_is_loopback(ip) && !text_starts(ip, "fe80") &&
           !text_starts_any(entry->ifa_name, containers_bridges);
}

struct ip ip_default(void)
{
    struct ip own = ip_routing_to("192.0.2.1"); /* TEST-NET-1, so on no local network */
    if (!*own.text)
        own = find_address(is_external, NULL, (char[1]){0}, 1);
    return *own.text ? own : (struct ip){"127.0.0.1"};
}

static bool is_address(const struct ifaddrs *entry, const char *ip, const char *target)
{
    (void)entry;
    return ip_compare(ip, target) == 0;
}

bool ip_interface(const char *ip, char *name, size_t size)
{
    return find_address(is_address, ip, name, size).text[0] != '\0';
}

/* bind() would do, but a host with ip_nonlocal_bind set takes any address. */
bool ip_is_local(const char *ip)
{
    char name[1];
    return ip_is_loopback(ip) || ip_interface(ip, name, sizeof name);
}

int socket_connect(const char *ip, int port)
{
    struct socket_address address;
    errno = EINVAL;
    if (!parse(ip, port, &address))
        return -1;
    int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    /* The kernel may lend this socket a port that a coordinator or a worker is about to bind. */
    if (fd >= 0)
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (fd < 0 || connect(fd, &address.any, address.length) == 0 || errno == EINPROGRESS)
        return fd;
    return close_and_fail(fd);
}

static struct ip socket_end_ip(int fd, bool own)
{
    struct socket_address address = {.length = sizeof address.v6};
    int result = own ? getsockname(fd, &address.any, &address.length)
                     : getpeername(fd, &address.any, &address.length);
    return result == 0 ? ip_from_socket_address(&address.any, address.length) : (struct ip){0};
}

struct ip socket_own_ip(int fd)
{
    return socket_end_ip(fd, true);
}

struct ip socket_peer_ip(int fd)
{
    return socket_end_ip(fd, false);
}

bool socket_is_local(int fd)
{
    struct ip peer = socket_peer_ip(fd);
    return *peer.text &&
           (ip_is_loopback(peer.text) || text_equal(peer.text, socket_own_ip(fd).text));
}

void socket_abort(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){.l_onoff = 1}, sizeof(struct linger));
    close(fd);
}
