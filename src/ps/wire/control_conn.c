#include "ps/wire/control_conn.h"

#include "ps/wire/control_message.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    READ_SIZE = 16 * 1024,
    SEND_TIMEOUT_MS = 60000,
    IDLE_SECONDS = 60,
    PROBE_SECONDS = 10,
};

struct control_conn control_conn_adopt(int fd, const struct cipher *cipher)
{
    return (struct control_conn){.fd = fd,
                                 .session = {.cipher = *cipher,
                                             .opened = true,
                                             .max_frame_bytes = MAX_CONTROL_REQUEST_BYTES}};
}

void control_conn_close(struct control_conn *conn)
{
    struct control_conn closed = *conn;
    *conn = NO_CONTROL_CONN; /* first, for a fork in between */
    if (closed.fd >= 0)
        close(closed.fd);
    session_free(&closed.session);
}

void socket_keep_alive(int fd)
{
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &(int){IDLE_SECONDS}, sizeof(int));
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){PROBE_SECONDS}, sizeof(int));
}

static enum transfer_status poll_until(int fd, short events, millis deadline)
{
    struct pollfd wanted = {.fd = fd, .events = events};
    while (poll(&wanted, 1, (int)clock_later(deadline - clock_now(), 0)) < 0 && errno == EINTR)
        continue;
    return wanted.revents ? TRANSFER_DONE : TRANSFER_WAITING;
}

static enum transfer_status flush(struct control_conn *conn, millis deadline)
{
    struct buffer *out = &conn->session.out;
    size_t done = 0;
    enum transfer_status status = TRANSFER_DONE;
    while (done < out->length &&
           (status = poll_until(conn->fd, POLLOUT, deadline)) == TRANSFER_DONE) {
        ssize_t sent =
            send(conn->fd, out->data + done, out->length - done, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0 && errno != EAGAIN)
            return TRANSFER_BROKEN;
        done += sent > 0 ? (size_t)sent : 0;
    }
    buffer_consume(out, done);
    return status;
}

static enum transfer_status read_more(struct control_conn *conn, millis deadline)
{
    char bytes[READ_SIZE];
    if (poll_until(conn->fd, POLLIN, deadline) != TRANSFER_DONE)
        return TRANSFER_WAITING;
    ssize_t length = recv(conn->fd, bytes, sizeof bytes, MSG_DONTWAIT);
    if (length > 0)
        buffer_append(&conn->session.in, bytes, (size_t)length);
    errno = length == 0 ? ECONNRESET : errno;
    return length > 0 || errno == EAGAIN ? TRANSFER_DONE : TRANSFER_BROKEN;
}

enum transfer_status control_conn_step(struct control_conn *conn, millis timeout,
                                       enum session_step *step, struct frame *frame)
{
    millis deadline = clock_now() + timeout;
    enum transfer_status status = flush(conn, deadline);
    while (status == TRANSFER_DONE &&
           (*step = session_step(&conn->session, frame)) == SESSION_WANTS_MORE)
        status = read_more(conn, deadline);
    return status;
}

void control_conn_send(struct control_conn *conn, json_t *message)
{
    size_t length = json_dumpb(message, NULL, 0, JSON_COMPACT);
    struct buffer text = {0};
    json_dumpb(message, buffer_extend(&text, length), length, JSON_COMPACT);
    json_decref(message);
    if (conn->fd >= 0) {
        session_send(&conn->session, (struct frame){text.data, length});
        flush(conn, clock_now() + SEND_TIMEOUT_MS);
    }
    buffer_free(&text);
}

enum transfer_status control_conn_receive(struct control_conn *conn, millis timeout,
                                          json_t **message)
{
    enum session_step step = SESSION_WANTS_MORE;
    struct frame frame = {0};
    enum transfer_status status = control_conn_step(conn, timeout, &step, &frame);
    if (status != TRANSFER_DONE)
        return status;
    *message = step == SESSION_FRAME ? json_loadb(frame.data, frame.length, 0, NULL) : NULL;
    return *message ? TRANSFER_DONE : TRANSFER_BROKEN;
}

json_t *control_conn_await(struct control_conn *conn, struct long_wait *wait, const char *what,
                           struct error *error)
{
    json_t *message = NULL;
    enum transfer_status status;
    while ((status = control_conn_receive(conn, WAIT_SLICE_MS, &message)) == TRANSFER_WAITING)
        if (!wait_check(wait, what, error))
            return NULL;
    if (status == TRANSFER_BROKEN) {
        control_conn_close(conn);
        error_set(error, ERROR_FAILED, "the connection broke while waiting for %s", what);
    }
    return message;
}
