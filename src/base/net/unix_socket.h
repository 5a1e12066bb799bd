/* A launcher's control socket: a Unix socket in its temporary directory, whose path may be of any
 * length. Both ends are non-blocking. Each function returns a socket, or -1 with errno set. */
#pragma once

/* A launcher that has moved to another job has a file of this name beside its socket, followed
 * by the earlier job's id in 16 hex digits. */
#define LEFT_JOB_PREFIX "left-job-"

#include <stdbool.h>
#include <sys/types.h>

int unix_socket_listen(const char *dir);
/* Drops connections from other users, root excepted. */
int unix_socket_accept(int listener);
/* Fails with EACCES if another user's launcher listens there, unless this is root. */
int unix_socket_connect(const char *dir);

enum {
    MAX_PASSED_FDS = 2
};

/* For any Unix socket, and without blocking: bytes with up to MAX_PASSED_FDS descriptors. */
bool unix_socket_send(int socket, const void *data, size_t length, const int *fds, int count);
/* As recv(). Sets `count` descriptors, with -1 for those that did not come. */
ssize_t unix_socket_receive(int socket, void *data, size_t size, int *fds, int count);

/* The user at the other end of any Unix socket. */
uid_t unix_socket_peer_uid(int fd);
