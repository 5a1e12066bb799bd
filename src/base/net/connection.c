#include "base/net/connection.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    READ_SIZE = 64 * 1024,
    /* A peer that is this far behind is taken not to be reading, and is disconnected. */
    MAX_UNSENT_BYTES = 32 * 1024 * 1024,
};

struct connection {
    int fd;
    struct io_watcher *watcher;
    struct session session;
    const struct connection_handlers *handlers;
    void *context;
    bool in_callback;
    bool closed;
};

/* The watcher then sees the end of the connection, and calls the owner's handler. */
static void abort_connection(struct connection *connection)
{
    buffer_free(&connection->session.out);
    shutdown(connection->fd, SHUT_RDWR);
}

static void flush(struct connection *connection)
{
    struct buffer *out = &connection->session.out;
    ssize_t sent = out->length ? send(connection->fd, out->data, out->length, MSG_NOSIGNAL) : 0;
    if (sent >= 0)
        buffer_consume(out, (size_t)sent);
    else if (errno != EAGAIN && errno != EINTR)
        abort_connection(connection);
    io_watcher_set_events(connection->watcher, UV_READABLE | (out->length ? UV_WRITABLE : 0));
}

/* False once the connection has ended. */
static bool receive(struct connection *connection)
{
    char bytes[READ_SIZE];
    ssize_t length = recv(connection->fd, bytes, sizeof bytes, 0);
    if (length > 0)
        buffer_append(&connection->session.in, bytes, (size_t)length);
    return length > 0 || (length < 0 && (errno == EAGAIN || errno == EINTR));
}

static enum session_step deliver(struct connection *connection)
{
    while (!connection->closed) {
        struct frame frame;
        enum session_step step = session_step(&connection->session, &frame);
        if (step == SESSION_FRAME)
            connection->handlers->received(connection->context, frame);
        else if (step != SESSION_OPENED)
            return step;
        else if (connection->handlers->opened)
            connection->handlers->opened(connection->context);
    }
    return SESSION_WANTS_MORE;
}

static void destroy(struct connection *connection)
{
    session_free(&connection->session);
    free(connection);
}

static void on_ready(void *context)
{
    struct connection *connection = context;
    bool connected = receive(connection);
    connection->in_callback = true;
    enum session_step step = deliver(connection);
    connection->in_callback = false;
    if (connection->closed) {
        destroy(connection);
        return;
    }
    flush(connection);
    if (!connected || step != SESSION_WANTS_MORE)
        connection->handlers->ended(connection->context, step, connection->session.their_version);
}

struct connection *connection_open(uv_loop_t *loop, struct connection_request request)
{
    struct connection *connection = xcalloc(1, sizeof *connection);
    *connection = (struct connection){
        .fd = request.fd, .handlers = request.handlers, .context = request.context};
    setsockopt(request.fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    session_begin(&connection->session, request.token, request.is_server, request.max_frame_bytes);
    connection->watcher = io_watcher_new(loop, request.fd, UV_READABLE, on_ready, connection);
    flush(connection);
    return connection;
}

void connection_send(struct connection *connection, struct frame frame)
{
    if (connection->session.out.length > MAX_UNSENT_BYTES)
        abort_connection(connection);
    session_send(&connection->session, frame);
    flush(connection);
}

int connection_socket(const struct connection *connection)
{
    return connection->fd;
}

void connection_redirect(struct connection *connection, const struct connection_handlers *handlers,
                         void *context)
{
    connection->handlers = handlers;
    connection->context = context;
}

int connection_release(struct connection *connection, struct cipher *cipher)
{
    int fd = connection->fd;
    *cipher = connection->session.cipher;
    io_watcher_free(connection->watcher);
    connection->closed = true;
    if (!connection->in_callback)
        destroy(connection);
    return fd;
}

void connection_close(struct connection *connection)
{
    if (connection)
        close(connection_release(connection, &(struct cipher){0}));
}
