#include "rendezvous/tcp_store/server.h"

#include "base/alloc.h"
#include "base/log.h"
#include "base/net/ip.h"
#include "base/ports.h"
#include "base/text.h"
#include "base/thread.h"
#include "rendezvous/tcp_store/store.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

enum {
    MEMORY_LIMIT_MIB = 256,
    MAX_LISTENERS = 3,
    ACCEPT_AGAIN_AFTER = 100,
    RECEIVE_BYTES = 256 * 1024,
    EVENTS_AT_ONCE = 256,
    POLL_NANOSECONDS = 50000,
    PARTS_AT_ONCE = 256,
    /* Problems beside those of enum tcp_store_error. */
    OUT_OF_DESCRIPTORS = TCP_STORE_FULL + 1,
    CANNOT_START,
};

#define CANNOT_START_TEXT \
    "cannot start the store, for lack of threads or open files; see `ulimit -u -n`"

struct tcp_store_listeners {
    int fds[MAX_LISTENERS];
    int count;
};

struct tcp_store_connection {
    int fd;
    bool awaits_writable; /* in its socket, for the rest of its replies */
    struct tcp_store_client *client;
    LIST_ENTRY(tcp_store_connection) in_server;
};

struct tcp_store_server {
    uv_loop_t *loop;
    struct tcp_store_listeners listeners;

    /* The loop's. */
    struct io_watcher *listener_watchers[MAX_LISTENERS]; /* until the thread starts */
    struct io_watcher *problem_watcher;
    struct thread thread;
    unsigned logged_problems;

    /* Made before the thread starts, and closed after it has ended. */
    int epoll, problem_event;
    atomic_uint problems; /* a bit for each kind */

    /* The thread's. */
    struct tcp_store *store;
    LIST_HEAD(, tcp_store_connection) connections;
    char *received;
    bool has_unaccepted; /* clients, for lack of descriptors */
};

static void flag_problem(struct tcp_store_server *server, int problem)
{
    if (!(atomic_fetch_or(&server->problems, 1U << problem) & 1U << problem))
        eventfd_write(server->problem_event, 1);
}

static void log_problems(void *context)
{
    struct tcp_store_server *server = context;
    eventfd_read(server->problem_event, &(eventfd_t){0});
    unsigned problems = atomic_load(&server->problems) & ~server->logged_problems;
    server->logged_problems |= problems;
    if (problems & 1U << TCP_STORE_OTHER_PROTOCOL)
        log_warning("the store dropped a client whose protocol it does not know; if that is a "
                    "worker, set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 to have rank 0 host it");
    if (problems & 1U << TCP_STORE_NOT_A_NUMBER)
        log_warning("the store dropped a client that added to a value which is not a number");
    if (problems & 1U << TCP_STORE_FULL)
        log_warning(
            "the store dropped a client whose request did not fit in its %d MiB; delete old keys, "
            "or set TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 to have rank 0 host it with no limit",
            MEMORY_LIMIT_MIB);
    if (problems & 1U << OUT_OF_DESCRIPTORS)
        log_warning("the store cannot accept more clients for now: each needs an open file; "
                    "raise the hard limit of `ulimit -n`");
    if (problems & 1U << CANNOT_START)
        log_error(CANNOT_START_TEXT);
}

static bool watch_fd(struct tcp_store_server *server, int operation, int fd, uint32_t events,
                     void *data)
{
    struct epoll_event event = {.events = events, .data.ptr = data};
    return epoll_ctl(server->epoll, operation, fd, &event) == 0;
}

static void disconnect(struct tcp_store_server *server, struct tcp_store_connection *connection)
{
    /* A worker that is being started may hold a copy of the socket, if the table is shared. */
    watch_fd(server, EPOLL_CTL_DEL, connection->fd, 0, NULL);
    close(connection->fd);
    tcp_store_disconnect(connection->client);
    LIST_REMOVE(connection, in_server);
    free(connection);
}

static void add_connection(struct tcp_store_server *server, int fd)
{
    struct tcp_store_connection *connection = xcalloc(1, sizeof *connection);
    *connection = (struct tcp_store_connection){
        .fd = fd, .client = tcp_store_connect(server->store, connection)};
    if (!connection->client) {
        flag_problem(server, TCP_STORE_FULL);
        socket_abort(fd);
        free(connection);
        return;
    }
    LIST_INSERT_HEAD(&server->connections, connection, in_server);
    if (!watch_fd(server, EPOLL_CTL_ADD, fd, EPOLLIN, connection))
        disconnect(server, connection);
}

static void accept_all(struct tcp_store_server *server)
{
    server->has_unaccepted = false;
    for (int i = 0; i < server->listeners.count; i++) {
        for (;;) {
            int fd = accept4(server->listeners.fds[i], NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
            if (fd >= 0)
                add_connection(server, fd);
            else if (errno != ECONNABORTED)
                break;
        }
        server->has_unaccepted |= errno != EAGAIN;
        if (errno == EMFILE || errno == ENFILE)
            flag_problem(server, OUT_OF_DESCRIPTORS);
    }
}

/* False if the connection has ended. */
static bool send_replies(struct tcp_store_server *server, struct tcp_store_connection *connection)
{
    struct iovec parts[PARTS_AT_ONCE];
    int count;
    while ((count = tcp_store_replies(connection->client, parts, PARTS_AT_ONCE)) > 0) {
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = (size_t)count};
        ssize_t sent = count == 1
                           ? send(connection->fd, parts->iov_base, parts->iov_len, MSG_NOSIGNAL)
                           : sendmsg(connection->fd, &message, MSG_NOSIGNAL);
        if (sent < 0 && errno != EAGAIN)
            return false;
        if (sent < 0)
            break;
        tcp_store_sent(connection->client, (size_t)sent);
    }
    if (connection->awaits_writable == (count > 0))
        return true;
    connection->awaits_writable = count > 0;
    return watch_fd(server, EPOLL_CTL_MOD, connection->fd, count > 0 ? EPOLLIN | EPOLLOUT : EPOLLIN,
                    connection);
}

/* False if the connection has ended. */
static bool receive(struct tcp_store_server *server, struct tcp_store_connection *connection)
{
    ssize_t length = recv(connection->fd, server->received, RECEIVE_BYTES, 0);
    if (length <= 0)
        return length < 0 && errno == EAGAIN;
    enum tcp_store_error error =
        tcp_store_receive(connection->client, server->received, (size_t)length);
    if (error)
        flag_problem(server, (int)error);
    return !error;
}

/* Requests come in bursts, and waking this thread for each would take longer than serving it. */
static int await_events(const struct tcp_store_server *server, struct epoll_event *events)
{
    uint64_t sleep_at = uv_hrtime() + POLL_NANOSECONDS;
    int count;
    while ((count = epoll_wait(server->epoll, events, EVENTS_AT_ONCE, 0)) == 0)
        if (uv_hrtime() >= sleep_at)
            return epoll_wait(server->epoll, events, EVENTS_AT_ONCE,
                              server->has_unaccepted ? ACCEPT_AGAIN_AFTER : -1);
    return count;
}

/* False once it is told to stop. */
static bool serve_events(struct tcp_store_server *server)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = await_events(server, events);
    bool accepts = server->has_unaccepted;
    for (int i = 0; i < count; i++) {
        struct tcp_store_connection *connection = events[i].data.ptr;
        if (events[i].data.ptr == &server->thread)
            return false;
        if (!connection) {
            accepts = true;
            continue;
        }
        bool is_open = events[i].events == EPOLLOUT ? send_replies(server, connection)
                                                    : receive(server, connection);
        if (!is_open)
            disconnect(server, connection);
    }
    /* Only now, since it may free a connection that a later event is about. */
    for (struct tcp_store_connection *connection;
         (connection = tcp_store_next_with_replies(server->store));)
        if (!send_replies(server, connection))
            disconnect(server, connection);
    if (accepts)
        accept_all(server);
    return true;
}

/* Also where a thread or a child has a copy of the sockets. */
static void stop_listening(struct tcp_store_server *server)
{
    for (int i = 0; i < server->listeners.count; i++)
        shutdown(server->listeners.fds[i], SHUT_RDWR);
}

static bool watch_listeners_and_stop(struct tcp_store_server *server)
{
    for (int i = 0; i < server->listeners.count; i++)
        if (!watch_fd(server, EPOLL_CTL_ADD, server->listeners.fds[i], EPOLLIN | EPOLLET, NULL))
            return false;
    return watch_fd(server, EPOLL_CTL_ADD, server->thread.stop_fd, EPOLLIN, &server->thread);
}

static void *serve(void *context)
{
    struct tcp_store_server *server = context;
    if (!watch_listeners_and_stop(server)) {
        flag_problem(server, CANNOT_START);
        stop_listening(server);
        return NULL;
    }
    int kept[3 + MAX_LISTENERS] = {server->epoll, server->thread.stop_fd, server->problem_event};
    memcpy(kept + 3, server->listeners.fds, sizeof server->listeners.fds);
    thread_take_own_descriptors(kept, 3 + server->listeners.count);
    server->store = tcp_store_new((size_t)MEMORY_LIMIT_MIB << 20);
    server->received = xrealloc(NULL, RECEIVE_BYTES);
    while (serve_events(server))
        continue;
    struct tcp_store_connection *next;
    for (struct tcp_store_connection *each = LIST_FIRST(&server->connections); each; each = next) {
        next = LIST_NEXT(each, in_server);
        disconnect(server, each);
    }
    tcp_store_free(server->store);
    free(server->received);
    return NULL;
}

static void stop_watching_listeners(struct tcp_store_server *server)
{
    for (int i = 0; i < server->listeners.count; i++) {
        io_watcher_free(server->listener_watchers[i]);
        server->listener_watchers[i] = NULL;
    }
}

static void start_thread(void *context)
{
    struct tcp_store_server *server = context;
    stop_watching_listeners(server);
    server->epoll = epoll_create1(EPOLL_CLOEXEC);
    server->problem_event = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (server->epoll < 0 || server->problem_event < 0 ||
        !thread_start(&server->thread, serve, server)) {
        log_error(CANNOT_START_TEXT);
        stop_listening(server);
        return;
    }
    server->problem_watcher =
        io_watcher_new(server->loop, server->problem_event, UV_READABLE, log_problems, server);
}

static void close_listeners(struct tcp_store_listeners *listeners)
{
    int reason = errno;
    while (listeners->count > 0)
        close(listeners->fds[--listeners->count]);
    errno = reason;
}

static bool add_listener(struct tcp_store_listeners *listeners, int fd)
{
    if (fd >= 0)
        listeners->fds[listeners->count++] = fd;
    return fd >= 0;
}

static bool open_listeners(struct tcp_store_listeners *listeners, const char *ip, int port)
{
    if (ip &&
        (text_equal(ip, "0.0.0.0") || text_equal(ip, "::") || strchr(ip, '%') || !ip_is_local(ip)))
        return add_listener(listeners, port_listen((struct port_range){0}, &port));
    const char *addresses[] = {"127.0.0.1", "::1", ip};
    bool is_other = ip && !text_equal(ip, addresses[0]) && !text_equal(ip, addresses[1]);
    for (int i = 0; i < 2 + is_other; i++) {
        /* A machine may have no IPv6. */
        if (add_listener(listeners, port_listen_at(addresses[i], &port)) ||
            (i == 1 && errno != EADDRINUSE))
            continue;
        close_listeners(listeners);
        return false;
    }
    return true;
}

struct tcp_store_server *tcp_store_server_open(uv_loop_t *loop, const char *ip, int port)
{
    struct tcp_store_listeners listeners = {0};
    if (!open_listeners(&listeners, ip, port))
        return NULL;
    struct tcp_store_server *server = xcalloc(1, sizeof *server);
    server->loop = loop;
    server->listeners = listeners;
    server->epoll = server->problem_event = -1;
    for (int i = 0; i < listeners.count; i++) {
        /* Accepted sockets inherit it. */
        setsockopt(listeners.fds[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        server->listener_watchers[i] =
            io_watcher_new(loop, listeners.fds[i], UV_READABLE, start_thread, server);
    }
    return server;
}

void tcp_store_server_close(struct tcp_store_server *server)
{
    if (!server)
        return;
    if (server->thread.is_running) {
        thread_stop(&server->thread);
        log_problems(server);
    }
    stop_watching_listeners(server);
    io_watcher_free(server->problem_watcher);
    stop_listening(server);
    close_listeners(&server->listeners);
    if (server->epoll >= 0)
        close(server->epoll);
    if (server->problem_event >= 0)
        close(server->problem_event);
    free(server);
}
