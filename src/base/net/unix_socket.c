#include "base/net/unix_socket.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_NAME "control"

static int close_for(int fd, int reason)
{
    if (fd >= 0)
        close(fd);
    errno = reason;
    return -1;
}

static int open_socket(const char *dir, bool listens)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t room = sizeof address.sun_path;
    int handle = -1;
    /* An address holds 107 bytes, so a longer path goes by way of a descriptor. */
    if ((size_t)snprintf(address.sun_path, room, "%s/" SOCKET_NAME, dir) >= room) {
        if ((handle = open(dir, O_PATH | O_DIRECTORY | O_CLOEXEC)) < 0)
            return -1;
        snprintf(address.sun_path, room, "/proc/self/fd/%d/" SOCKET_NAME, handle);
    }
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    const struct sockaddr *generic = (const struct sockaddr *)&address;
    bool done =
        fd >= 0 && (listens ? bind(fd, generic, sizeof address) == 0 && listen(fd, SOMAXCONN) == 0
                            : connect(fd, generic, sizeof address) == 0);
    int reason = errno;
    close_for(handle, 0);
    return done ? fd : close_for(fd, reason);
}

uid_t unix_socket_peer_uid(int fd)
{
    struct ucred other = {.uid = (uid_t)-1};
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){sizeof other});
    return other.uid;
}

int unix_socket_listen(const char *dir)
{
    return open_socket(dir, true);
}

int unix_socket_accept(int listener)
{
    for (;;) {
        int fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        uid_t caller = fd < 0 ? 0 : unix_socket_peer_uid(fd);
        if (caller == 0 || caller == geteuid())
            return fd;
        close(fd);
    }
}

int unix_socket_connect(const char *dir)
{
    int fd = open_socket(dir, false);
    if (fd < 0 || geteuid() == 0 || unix_socket_peer_uid(fd) == geteuid())
        return fd;
    return close_for(fd, EACCES);
}
