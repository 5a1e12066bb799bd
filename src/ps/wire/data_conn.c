#include "ps/wire/data_conn.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rows travel as they lie in memory");

enum {
    /* The payload starts on a cache line, with the header just before it. On AMD's processors the
     * kernel copies ten times as slowly to an address that is less than 32 bytes further into its
     * page than the source, and the kernel's side tends to be at the start of one. */
    PAYLOAD_OFFSET = 2048,
    BUFFER_SIZE = PAYLOAD_OFFSET + MAX_PAYLOAD_BYTES + CIPHER_MAX_TAG_BYTES,
};

_Static_assert(sizeof(struct data_header) + CIPHER_MAX_TAG_BYTES <= PAYLOAD_OFFSET,
               "the header must fit");

static size_t tag_size(const struct data_conn *conn)
{
    return conn->encrypted ? cipher_tag_size(&conn->cipher) : 0;
}

static size_t header_size(const struct data_conn *conn)
{
    return sizeof(struct data_header) + tag_size(conn);
}

static unsigned char *message_start(const struct data_conn *conn, const struct pages *buffer)
{
    return (unsigned char *)buffer->start + PAYLOAD_OFFSET - header_size(conn);
}

bool data_conn_open(struct data_conn *conn, struct data_conn_setup setup)
{
    *conn = (struct data_conn){.fd = setup.fd,
                               .encrypted = setup.encrypted,
                               .cipher = *setup.cipher,
                               .shared = setup.shared,
                               .is_client = setup.is_client};
    cipher_switch(&conn->cipher, setup.suite);
    if (pages_grow(&conn->in, BUFFER_SIZE) && pages_grow(&conn->out, BUFFER_SIZE))
        return true;
    data_conn_close(conn);
    return false;
}

void data_conn_close(struct data_conn *conn)
{
    if (conn->fd >= 0)
        close(conn->fd);
    pages_free(&conn->in);
    pages_free(&conn->out);
    pages_free(&conn->shared);
    *conn = (struct data_conn){.fd = -1};
}

size_t data_conn_max_in_flight(const struct data_conn *conn)
{
    return conn->shared.start ? SHM_IN_FLIGHT : MAX_IN_FLIGHT;
}

static char *shm_slot(const struct data_conn *conn, uint64_t sequence, bool is_response)
{
    size_t slot = sequence % SHM_IN_FLIGHT + (is_response ? SHM_IN_FLIGHT : 0);
    return conn->shared.start + slot * MAX_PAYLOAD_BYTES;
}

/* What of a message goes through the socket. */
static size_t size_on_wire(const struct data_conn *conn, const struct data_header *header)
{
    return header_size(conn) + (conn->shared.start ? 0 : header->length + tag_size(conn));
}

void *data_conn_payload_to_send(const struct data_conn *conn, uint64_t sequence)
{
    return conn->shared.start ? shm_slot(conn, sequence, !conn->is_client)
                              : conn->out.start + PAYLOAD_OFFSET;
}

void data_conn_queue(struct data_conn *conn, struct data_header header)
{
    unsigned char *start = message_start(conn, &conn->out);
    memcpy(start, &header, sizeof header);
    if (conn->encrypted) {
        cipher_seal(&conn->cipher, start, sizeof header);
        cipher_seal(&conn->cipher, data_conn_payload_to_send(conn, header.sequence), header.length);
    }
    conn->sent = 0;
    conn->to_send = size_on_wire(conn, &header);
}

static enum transfer_status status_of_errno(void)
{
    return errno == EAGAIN || errno == EINTR ? TRANSFER_WAITING : TRANSFER_BROKEN;
}

enum transfer_status data_conn_flush(struct data_conn *conn)
{
    while (conn->sent < conn->to_send) {
        ssize_t sent = send(conn->fd, message_start(conn, &conn->out) + conn->sent,
                            conn->to_send - conn->sent, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0)
            return status_of_errno();
        conn->sent += (size_t)sent;
    }
    return TRANSFER_DONE;
}

static enum transfer_status receive_up_to(struct data_conn *conn, size_t size)
{
    while (conn->received < size) {
        ssize_t length = recv(conn->fd, message_start(conn, &conn->in) + conn->received,
                              size - conn->received, MSG_DONTWAIT);
        if (length <= 0)
            return length == 0 ? TRANSFER_BROKEN : status_of_errno();
        conn->received += (size_t)length;
    }
    return TRANSFER_DONE;
}

static enum transfer_status receive_header(struct data_conn *conn)
{
    unsigned char *start = message_start(conn, &conn->in);
    enum transfer_status status = receive_up_to(conn, header_size(conn));
    if (status != TRANSFER_DONE)
        return status;
    if (conn->encrypted && !cipher_open(&conn->cipher, start, sizeof conn->header))
        return TRANSFER_BROKEN;
    memcpy(&conn->header, start, sizeof conn->header);
    return conn->header.length <= MAX_PAYLOAD_BYTES ? TRANSFER_DONE : TRANSFER_BROKEN;
}

enum transfer_status data_conn_receive(struct data_conn *conn)
{
    enum transfer_status status =
        conn->received < header_size(conn) ? receive_header(conn) : TRANSFER_DONE;
    if (status == TRANSFER_DONE)
        status = receive_up_to(conn, size_on_wire(conn, &conn->header));
    if (status != TRANSFER_DONE)
        return status;
    conn->received = 0;
    if (conn->encrypted &&
        !cipher_open(&conn->cipher, (unsigned char *)conn->in.start + PAYLOAD_OFFSET,
                     conn->header.length))
        return TRANSFER_BROKEN;
    return TRANSFER_DONE;
}

const void *data_conn_payload(const struct data_conn *conn)
{
    return conn->shared.start ? shm_slot(conn, conn->header.sequence, conn->is_client)
                              : conn->in.start + PAYLOAD_OFFSET;
}
