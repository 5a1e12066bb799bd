#include "ps/client/greeting.h"

#include "base/net/dial.h"
#include "base/net/session.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum {
    STEP_TIMEOUT = 5000
};

static bool await(int fd, short events)
{
    errno = ETIMEDOUT;
    return poll(&(struct pollfd){fd, events}, 1, STEP_TIMEOUT) == 1;
}

/* What is sent here always fits in a new socket's buffer. */
static bool exchange(int fd, struct session *session)
{
    char bytes[LARGEST_FIRST_FRAME];
    struct buffer *out = &session->out;
    if (out->length && !(await(fd, POLLOUT) &&
                         send(fd, out->data, out->length, MSG_NOSIGNAL) == (ssize_t)out->length))
        return false;
    buffer_consume(out, out->length);
    ssize_t length = await(fd, POLLIN) ? recv(fd, bytes, sizeof bytes, 0) : -1;
    if (length > 0)
        buffer_append(&session->in, bytes, (size_t)length);
    errno = length == 0 ? ECONNRESET : errno;
    return length > 0;
}

static bool read_welcome(struct frame frame, struct wire_welcome *welcome, struct error *error)
{
    *welcome = (struct wire_welcome){0};
    memcpy(welcome, frame.data, frame.length < sizeof *welcome ? frame.length : sizeof *welcome);
    if (memcmp(welcome->name, WIRE_NAME, sizeof welcome->name) != 0)
        return refuse(error, "it is no parameter server");
    if (welcome->version != WIRE_VERSION)
        return refuse(error,
                      "it speaks version %u of the tables' protocol, and this Longboat version %d",
                      welcome->version, WIRE_VERSION);
    return true;
}

static bool shake_hands(int fd, struct session *session, const struct wire_hello *hello,
                        struct wire_welcome *welcome, struct error *error)
{
    struct frame frame;
    enum session_step step;
    while ((step = session_step(session, &frame)) < SESSION_FRAME) {
        if (step == SESSION_OPENED)
            session_send(session, (struct frame){(const char *)hello, sizeof *hello});
        else if (!exchange(fd, session))
            return fail(error, STATUS_TIMED_OUT, "%s", strerror(errno));
    }
    if (step == SESSION_FRAME)
        return read_welcome(frame, welcome, error);
    struct arena arena = {0};
    const char *objection = session_objection(&arena, step, session->their_version);
    error_set(error, STATUS_USAGE, "%s", objection ? objection : "it is not Longboat's");
    arena_free(&arena);
    return false;
}

static bool greet_at(struct link *link, const char *ip, int port, const struct token *token,
                     const struct wire_hello *hello, struct wire_welcome *welcome,
                     struct error *error)
{
    int fd = socket_connect(ip, port);
    if (fd < 0)
        return fail(error, STATUS_TIMED_OUT, "%s", strerror(errno));
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    struct session session;
    session_begin(&session, token, false, LARGEST_FIRST_FRAME);
    bool greeted = shake_hands(fd, &session, hello, welcome, error);
    session_free(&session);
    if (!greeted)
        close(fd);
    return greeted && (link_open(link, fd, &session.cipher, welcome->encrypted) ||
                       fail(error, STATUS_INTERNAL, "out of memory"));
}

bool greet_shard(struct link *link, struct endpoint server, const struct token *token,
                 struct wire_hello hello, struct wire_welcome *welcome, struct error *error)
{
    struct addresses found;
    lookup_wait(server.host, STEP_TIMEOUT, &found);
    error_set(error, STATUS_TIMED_OUT, "%s", dial_explain(DIAL_UNKNOWN_NAME));
    for (int i = 0; i < found.count && error->status != STATUS_USAGE; i++)
        if (greet_at(link, found.items[i].text, server.port, token, &hello, welcome, error))
            return true;
    return false;
}
