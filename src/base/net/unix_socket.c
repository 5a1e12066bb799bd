#include "base/net/unix_socket.h"

#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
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

struct fd_control {
    _Alignas(struct cmsghdr) char bytes[CMSG_SPACE(MAX_PASSED_FDS * sizeof(int))];
};

bool unix_socket_send(int socket, const void *data, size_t length, const int *fds, int count)
{
    struct fd_control control = {0};
    struct iovec bytes = {.iov_base = (void *)data, .iov_len = length};
    struct msghdr message = {.msg_iov = &bytes, .msg_iovlen = 1};
    size_t size = (size_t)count * sizeof *fds;
    if (count > 0) {
        message.msg_control = control.bytes;
        message.msg_controllen = CMSG_SPACE(size);
        struct cmsghdr *header = CMSG_FIRSTHDR(&message);
        *header = (struct cmsghdr){
            .cmsg_len = CMSG_LEN(size), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(header), fds, size);
    }
    return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) == (ssize_t)length;
}

ssize_t unix_socket_receive(int socket, void *data, size_t size, int *fds, int count)
{
    struct fd_control control;
    struct iovec bytes = {.iov_base = data, .iov_len = size};
    struct msghdr message = {.msg_iov = &bytes,
                             .msg_iovlen = 1,
                             .msg_control = control.bytes,
                             .msg_controllen = CMSG_LEN((size_t)count * sizeof *fds)};
    for (int i = 0; i < count; i++)
        fds[i] = -1;
    ssize_t length = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    const struct cmsghdr *header = length < 0 ? NULL : CMSG_FIRSTHDR(&message);
    if (header && header->cmsg_type == SCM_RIGHTS)
        memcpy(fds, CMSG_DATA(header), header->cmsg_len - CMSG_LEN(0));
    return length;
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
