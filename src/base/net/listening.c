#include "base/net/listening.h"

#include "base/array.h"
#include "base/net/ip.h"
#include "base/ports.h"
#include "base/text.h"

#include <arpa/inet.h>
#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <stdalign.h>
#include <string.h>
#include <unistd.h>

#define MAPPED_IPV4 "::ffff:"

struct listening_socket {
    char address[INET6_ADDRSTRLEN];
    int port;
};

/* /proc/net/tcp would go through all connections too, which is slow on a busy machine. */
static bool read_family(int fd, unsigned char family, struct arena *arena,
                        struct listening *sockets)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        {sizeof request, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP},
        {.sdiag_family = family, .sdiag_protocol = IPPROTO_TCP, .idiag_states = 1 << TCP_LISTEN},
    };
    if (send(fd, &request, sizeof request, 0) < 0)
        return false;
    alignas(struct nlmsghdr) char bytes[1 << 15];
    for (ssize_t length; (length = recv(fd, bytes, sizeof bytes, MSG_DONTWAIT)) > 0;) {
        for (size_t at = 0; at + sizeof(struct nlmsghdr) <= (size_t)length;) {
            struct nlmsghdr *header = (struct nlmsghdr *)(bytes + at);
            if (header->nlmsg_type != SOCK_DIAG_BY_FAMILY)
                return header->nlmsg_type == NLMSG_DONE;
            const struct inet_diag_msg *found = NLMSG_DATA(header);
            struct listening_socket *added = ARRAY_ADD(arena, sockets->items, sockets->count);
            inet_ntop(family, found->id.idiag_src, added->address, sizeof added->address);
            added->port = ntohs(found->id.idiag_sport);
            at += NLMSG_ALIGN(header->nlmsg_len);
        }
    }
    return false;
}

struct listening listening_read(struct arena *arena)
{
    struct listening sockets = {0};
    int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (fd < 0)
        return sockets;
    sockets.is_known = read_family(fd, AF_INET, arena, &sockets);
    read_family(fd, AF_INET6, arena, &sockets);
    close(fd);
    return sockets;
}

static bool is_taken(int port)
{
    int fd = port_reserve(port);
    if (fd < 0)
        return errno == EADDRINUSE;
    close(fd);
    return false;
}

bool listening_has(const struct listening *sockets, struct endpoint endpoint)
{
    if (!sockets->is_known)
        return is_taken(endpoint.port);
    for (int i = 0; i < sockets->count; i++) {
        const char *address = sockets->items[i].address;
        address += text_starts(address, MAPPED_IPV4) ? strlen(MAPPED_IPV4) : 0;
        if (sockets->items[i].port == endpoint.port &&
            (!ip_is_numeric(endpoint.host) ||
             text_is_among(address, (const char *const[]){endpoint.host, "0.0.0.0", "::", NULL})))
            return true;
    }
    return false;
}
