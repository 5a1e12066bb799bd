/* Numeric IPv4 and IPv6 addresses, and the sockets that go with them. Nothing here looks up names.
 */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

/* Empty for none. An IPv4 address that is mapped into IPv6 is written as IPv4. */
struct ip {
    char text[64];
};

struct ip ip_from_socket_address(const struct sockaddr *address, socklen_t length);
bool ip_is_numeric(const char *host);
/* Whether it means another machine to each that reads it: loopback, or the wildcard. */
bool ip_is_loopback(const char *host);
/* Whether it is a link-local IPv6 address that does not name its interface. */
bool ip_lacks_scope(const char *host);
bool ip_is_local(const char *ip);
/* Orders by number, with IPv4 first. Names come last, in the order of their text. */
int ip_compare(const char *a, const char *b);

/* This machine's address on the route to `ip`. No packet is sent. */
struct ip ip_routing_to(const char *ip);
/* Its address on the default route, or else on its first real network, or else loopback. */
struct ip ip_default(void);
/* Writes the name of the interface that has `ip`. */
bool ip_interface(const char *ip, char *name, size_t size);

/* Begins to connect without blocking. Returns -1 with errno set if that fails at once. */
int socket_connect(const char *ip, int port);
/* Of the two ends of a connection. */
struct ip socket_own_ip(int fd);
struct ip socket_peer_ip(int fd);
/* Whether the other end is on this machine. */
bool socket_is_local(int fd);
/* Closes a connection so that its port is free at once. */
void socket_abort(int fd);
