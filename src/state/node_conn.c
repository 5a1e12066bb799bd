#include "state/node_conn.h"

#include "base/address.h"
#include "base/net/dial.h"
#include "ps/wire/control_conn.h"
#include "state/reader.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

enum {
    STALL_TIMEOUT = 10000
};

/* Each side's first frame: the ciphers that the client has, and the one that the server picks. */
struct node_hello {
    char name[8];
    uint32_t suites;
};

#define HELLO_NAME "lb-state"

static struct node_hello make_hello(uint32_t suites)
{
    struct node_hello hello = {.suites = suites};
    memcpy(hello.name, HELLO_NAME, sizeof hello.name);
    return hello;
}

static bool read_hello(struct frame frame, enum cipher_suite *suite)
{
    struct node_hello hello;
    if (frame.length != sizeof hello || memcmp(frame.data, HELLO_NAME, sizeof hello.name) != 0)
        return false;
    memcpy(&hello, frame.data, sizeof hello);
    *suite = cipher_choose(hello.suites);
    return true;
}

static bool shake_hands(struct control_conn *conn, enum cipher_suite *suite, struct error *error)
{
    struct node_hello hello = make_hello(cipher_suites());
    for (struct long_wait wait = wait_begin(STALL_TIMEOUT); !wait_timed_out(&wait);) {
        struct frame frame = {0};
        enum session_step step = SESSION_WANTS_MORE;
        if (control_conn_step(conn, WAIT_SLICE_MS, &step, &frame) == TRANSFER_BROKEN)
            return fail(error, ERROR_UNAVAILABLE, "%s", strerror(errno));
        if (!wait_may_continue(error))
            return false;
        if (step == SESSION_OPENED)
            session_send(&conn->session, (struct frame){(const char *)&hello, sizeof hello});
        else if (step == SESSION_FRAME && read_hello(frame, suite))
            return true;
        else if (step != SESSION_WANTS_MORE)
            return fail(error, ERROR_UNAVAILABLE, "it is no node of this job");
    }
    return fail(error, ERROR_UNAVAILABLE, "it does not answer");
}

static bool open_data_conn(struct data_conn *conn, int fd, const struct cipher *cipher,
                           enum cipher_suite suite)
{
    socket_keep_alive(fd);
    return data_conn_open(conn, (struct data_conn_setup){
                                    .fd = fd, .cipher = cipher, .encrypted = true, .suite = suite});
}

static bool connect_to(struct data_conn *conn, const char *ip, int port, const struct token *token,
                       struct error *error)
{
    struct control_conn opening = {.fd = socket_connect(ip, port)};
    if (opening.fd < 0)
        return fail(error, ERROR_UNAVAILABLE, "%s", strerror(errno));
    setsockopt(opening.fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    session_begin(&opening.session, token, false, MAX_FIRST_FRAME);
    enum cipher_suite suite;
    bool ok = shake_hands(&opening, &suite, error);
    if (ok) {
        if (!open_data_conn(conn, opening.fd, &opening.session.cipher, suite))
            ok = fail(error, ERROR_FAILED, "out of memory");
        opening.fd = -1;
    }
    control_conn_close(&opening);
    return ok;
}

bool node_conn_connect(struct data_conn *conn, const char *address, const struct token *token,
                       struct error *error)
{
    struct arena arena = {0};
    struct endpoint endpoint = {0};
    struct addresses found = {0};
    if (endpoint_parse(&arena, address, &endpoint))
        lookup_wait(endpoint.host, STALL_TIMEOUT, &found);
    arena_free(&arena);
    error_set(error, ERROR_UNAVAILABLE, "%s",
              *address ? dial_explain(DIAL_UNKNOWN_NAME) : "it has no port");
    for (int i = 0; i < found.count && error->kind == ERROR_UNAVAILABLE; i++)
        if (connect_to(conn, found.items[i].text, endpoint.port, token, error))
            return true;
    return false;
}

bool node_conn_accept(struct data_conn *conn, struct connection *connection, struct frame hello)
{
    enum cipher_suite suite;
    if (!read_hello(hello, &suite)) {
        connection_close(connection);
        return false;
    }
    struct node_hello reply = make_hello(1U << suite);
    struct cipher cipher;
    connection_send(connection, (struct frame){(const char *)&reply, sizeof reply});
    int fd = connection_release(connection, &cipher);
    return open_data_conn(conn, fd, &cipher, suite);
}

static bool transfer(struct data_conn *conn, short events, struct error *error)
{
    for (millis moved_at = clock_now(); wait_may_continue(error);) {
        enum transfer_status status =
            events == POLLOUT ? data_conn_flush(conn) : data_conn_receive(conn);
        if (status == TRANSFER_DONE)
            return true;
        if (status == TRANSFER_BROKEN)
            return fail(error, ERROR_UNAVAILABLE, "the connection broke");
        if (poll(&(struct pollfd){.fd = conn->fd, .events = events}, 1, WAIT_SLICE_MS) > 0)
            moved_at = clock_now();
        else if (clock_now() - moved_at > STALL_TIMEOUT)
            return fail(error, ERROR_UNAVAILABLE, "it has stopped answering");
    }
    return false;
}

static bool send_payload(struct data_conn *conn, size_t length, struct error *error)
{
    data_conn_queue(conn, (struct data_header){.length = (uint32_t)length});
    return transfer(conn, POLLOUT, error);
}

bool node_conn_send(struct data_conn *conn, const struct state_message *message,
                    struct error *error)
{
    struct arena arena = {0};
    const char *text = state_message_format(message, &arena);
    size_t length = strnlen(text, MAX_STATE_PACKET_BYTES);
    memcpy(data_conn_payload_to_send(conn, 0), text, length);
    arena_free(&arena);
    return send_payload(conn, length, error);
}

bool node_conn_receive(struct data_conn *conn, struct state_message *message, struct arena *arena,
                       struct error *error)
{
    if (!transfer(conn, POLLIN, error))
        return false;
    if (!state_message_parse(message, arena, data_conn_payload(conn), conn->header.length))
        return fail(error, ERROR_FAILED, "it has sent a bad message");
    if (message->text)
        return fail(error, ERROR_FAILED, "%s", message->text);
    return true;
}

bool node_conn_send_file(struct data_conn *conn, int fd, uint64_t at, uint64_t length,
                         struct error *error)
{
    struct image_file file = {.fd = fd, .name = "a snapshot in memory"};
    for (uint64_t done = 0; done < length; done += CHUNK_BYTES) {
        size_t chunk = length - done < CHUNK_BYTES ? length - done : CHUNK_BYTES;
        if (!image_read_file(&file, data_conn_payload_to_send(conn, 0), chunk, at + done, error) ||
            !send_payload(conn, chunk, error))
            return false;
    }
    return true;
}

bool node_conn_receive_bytes(struct data_conn *conn, char *memory, int fd, uint64_t length,
                             struct error *error)
{
    for (uint64_t done = 0; done < length; done += conn->header.length) {
        if (!transfer(conn, POLLIN, error))
            return false;
        size_t chunk = conn->header.length;
        if (chunk == 0 || chunk > length - done)
            return fail(error, ERROR_FAILED, "it has sent a bad message");
        if (memory)
            memcpy(memory + done, data_conn_payload(conn), chunk);
        else if (pwrite(fd, data_conn_payload(conn), chunk, (off_t)done) != (ssize_t)chunk)
            return fail(error, ERROR_FAILED, "out of memory");
    }
    return true;
}
