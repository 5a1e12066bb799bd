#include "base/net/unix_socket.h"

#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define SOCKET_NAME "control"

static int open_at_address(const struct sockaddr_un *address, bool listens)
{
    int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return -1;
    const struct sockaddr *generic = (const struct sockaddr *)address;
    if (!listens)
        return connect(fd, generic, sizeof *address) == 0 ? fd : close_and_fail(fd);
    if (bind(fd, generic, sizeof *address) != 0 || listen(fd, SOMAXCONN) != 0)
        return close_and_fail(fd);
    return fd;
}

static int open_socket(const char *dir, bool listens)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    size_t size = sizeof address.sun_path;
    if ((size_t)snprintf(address.sun_path, size, "%s/" SOCKET_NAME, dir) < size)
        return open_at_address(&address, listens);
    /* An address holds 107 bytes, so a longer path goes by way of a descriptor. */
    int dir_fd = open(dir, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (dir_fd < 0)
        return -1;
    snprintf(address.sun_path, size, "/proc/self/fd/%d/" SOCKET_NAME, dir_fd);
    int fd = open_at_address(&address, listens);
    if (fd < 0)
        return close_and_fail(dir_fd);
    close(dir_fd);
    return fd;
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
    errno = EACCES;
    return close_and_fail(fd);
}
