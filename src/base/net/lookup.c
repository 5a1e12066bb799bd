#include "base/net/lookup.h"

#include "base/alloc.h"
#include "base/thread.h"

#include <netdb.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct lookup_request {
    char host[NI_MAXHOST];
    int fd;
};

static void collect(struct addresses *addresses, const struct addrinfo *found, int family)
{
    for (; found && addresses->count < MAX_ADDRESSES; found = found->ai_next)
        if (found->ai_family == family)
            addresses->items[addresses->count++] =
                ip_from_socket_address(found->ai_addr, found->ai_addrlen);
}

static void *resolve(void *argument)
{
    struct lookup_request *request = argument;
    struct addresses addresses = {0};
    struct addrinfo *found;
    if (getaddrinfo(request->host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found) ==
        0) {
        collect(&addresses, found, AF_INET);
        collect(&addresses, found, AF_INET6);
        freeaddrinfo(found);
    }
    int fd = request->fd;
    free(request);
    send(fd, &addresses, sizeof addresses, MSG_NOSIGNAL);
    close(fd);
    return NULL;
}

struct pending_lookup {
    int fd;
    bool has_thread;
    pthread_t thread;
};

static struct pending_lookup begin(const char *host)
{
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) < 0)
        return (struct pending_lookup){.fd = -1};
    struct pending_lookup lookup = {.fd = ends[0]};
    struct lookup_request *request = xcalloc(1, sizeof *request);
    snprintf(request->host, sizeof request->host, "%s", host);
    request->fd = ends[1];
    lookup.has_thread = !ip_is_numeric(host) && thread_create(&lookup.thread, resolve, request);
    if (!lookup.has_thread)
        resolve(request);
    return lookup;
}

int lookup_start(const char *host)
{
    struct pending_lookup lookup = begin(host);
    if (lookup.has_thread)
        pthread_detach(lookup.thread);
    return lookup.fd;
}

struct addresses lookup_finish(int fd)
{
    struct addresses addresses = {0};
    if (recv(fd, &addresses, sizeof addresses, MSG_DONTWAIT) != sizeof addresses)
        addresses.count = 0;
    close(fd);
    return addresses;
}

bool lookup_wait(const char *host, millis timeout, struct addresses *addresses)
{
    struct pending_lookup lookup = begin(host);
    *addresses = (struct addresses){0};
    if (lookup.fd < 0)
        return true;
    bool in_time = poll(&(struct pollfd){.fd = lookup.fd, .events = POLLIN}, 1, (int)timeout) == 1;
    *addresses = lookup_finish(lookup.fd);
    /* The caller may fork next, which is best done with no other thread. */
    if (lookup.has_thread && in_time)
        pthread_join(lookup.thread, NULL);
    else if (lookup.has_thread)
        pthread_detach(lookup.thread);
    return in_time;
}
