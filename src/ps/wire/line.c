#include "ps/wire/line.h"

#include "base/log.h"
#include "ps/wire/control.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    READ_SIZE = 16 * 1024,
    SEND_TIMEOUT = 60000,
    IDLE_SECONDS = 60,
    PROBE_SECONDS = 10,
};

struct line line_adopt(int fd, const struct cipher *cipher)
{
    return (struct line){fd,
                         {.cipher = *cipher, .opened = true, .largest_frame = MAX_CONTROL_REQUEST}};
}

void line_close(struct line *line)
{
    struct line closed = *line;
    *line = NO_LINE; /* first, for a fork in between */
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

static enum transfer await(int fd, short events, millis deadline)
{
    struct pollfd wanted = {fd, events};
    while (poll(&wanted, 1, (int)clock_later(deadline - clock_now(), 0)) < 0 && errno == EINTR)
        continue;
    return wanted.revents ? TRANSFER_DONE : TRANSFER_WAITING;
}

static enum transfer flush(struct line *line, millis deadline)
{
    struct buffer *out = &line->session.out;
    size_t done = 0;
    enum transfer transfer = TRANSFER_DONE;
    while (done < out->length && (transfer = await(line->fd, POLLOUT, deadline)) == TRANSFER_DONE) {
        ssize_t sent =
            send(line->fd, out->data + done, out->length - done, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0 && errno != EAGAIN)
            return TRANSFER_BROKEN;
        done += sent > 0 ? (size_t)sent : 0;
    }
    buffer_consume(out, done);
    return transfer;
}

static enum transfer fill(struct line *line, millis deadline)
{
    char bytes[READ_SIZE];
    if (await(line->fd, POLLIN, deadline) != TRANSFER_DONE)
        return TRANSFER_WAITING;
    ssize_t length = recv(line->fd, bytes, sizeof bytes, MSG_DONTWAIT);
    if (length > 0)
        buffer_append(&line->session.in, bytes, (size_t)length);
    errno = length == 0 ? ECONNRESET : errno;
    return length > 0 || errno == EAGAIN ? TRANSFER_DONE : TRANSFER_BROKEN;
}

enum transfer line_step(struct line *line, millis timeout, enum session_step *step,
                        struct frame *frame)
{
    millis deadline = clock_now() + timeout;
    enum transfer transfer = flush(line, deadline);
    while (transfer == TRANSFER_DONE &&
           (*step = session_step(&line->session, frame)) == SESSION_WANTS_MORE)
        transfer = fill(line, deadline);
    return transfer;
}

bool line_send(struct line *line, json_t *message)
{
    size_t length = json_dumpb(message, NULL, 0, JSON_COMPACT);
    struct buffer text = {0};
    json_dumpb(message, buffer_extend(&text, length), length, JSON_COMPACT);
    json_decref(message);
    if (line->fd >= 0)
        session_send(&line->session, (struct frame){text.data, length});
    buffer_free(&text);
    return line->fd >= 0 && flush(line, clock_now() + SEND_TIMEOUT) == TRANSFER_DONE;
}

enum transfer line_receive(struct line *line, millis timeout, json_t **message)
{
    enum session_step step = SESSION_WANTS_MORE;
    struct frame frame = {0};
    enum transfer transfer = line_step(line, timeout, &step, &frame);
    if (transfer != TRANSFER_DONE)
        return transfer;
    *message = step == SESSION_FRAME ? json_loadb(frame.data, frame.length, 0, NULL) : NULL;
    return *message ? TRANSFER_DONE : TRANSFER_BROKEN;
}

json_t *line_await(struct line *line, struct wait *wait, const char *what, struct error *error)
{
    json_t *message = NULL;
    enum transfer transfer;
    while ((transfer = line_receive(line, WAIT_SLICE, &message)) == TRANSFER_WAITING) {
        if (wait_is_over(wait)) {
            error_set(error, ERROR_TIMED_OUT, "gave up waiting for %s after %g s (wait_timeout)",
                      what, clock_seconds(wait->patience));
            return NULL;
        }
        if (wait_is_news(wait))
            log_info("waiting for %s", what);
        if (!waiting_goes_on(error))
            return NULL;
    }
    if (transfer == TRANSFER_BROKEN) {
        line_close(line);
        error_set(error, ERROR_FAILED, "the connection broke while waiting for %s", what);
    }
    return message;
}
