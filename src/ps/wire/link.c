#include "ps/wire/link.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "rows travel as they lie in memory");

enum {
    /* The payload starts on a cache line, with the header just before it. On AMD's processors the
     * kernel copies ten times as slowly to a place that is less than 32 bytes further into its page
     * than the source, and the kernel's side tends to be at the start of one. */
    PAYLOAD_AT = 2048,
    BUFFER_SIZE = PAYLOAD_AT + MAX_PAYLOAD + CIPHER_MAX_TAG_BYTES,
};

_Static_assert(sizeof(struct header) + CIPHER_MAX_TAG_BYTES <= PAYLOAD_AT, "the header must fit");

static size_t tag_size(const struct link *link)
{
    return link->encrypted ? cipher_tag_size(&link->cipher) : 0;
}

static size_t header_size(const struct link *link)
{
    return sizeof(struct header) + tag_size(link);
}

static unsigned char *start_in(const struct link *link, const struct pages *buffer)
{
    return (unsigned char *)buffer->start + PAYLOAD_AT - header_size(link);
}

bool link_open(struct link *link, struct link_setup setup)
{
    *link = (struct link){.fd = setup.fd,
                          .encrypted = setup.encrypted,
                          .cipher = *setup.cipher,
                          .shared = setup.shared,
                          .is_client = setup.is_client};
    cipher_switch(&link->cipher, setup.suite);
    if (pages_grow(&link->in, BUFFER_SIZE) && pages_grow(&link->out, BUFFER_SIZE))
        return true;
    link_close(link);
    return false;
}

void link_close(struct link *link)
{
    if (link->fd >= 0)
        close(link->fd);
    pages_free(&link->in);
    pages_free(&link->out);
    pages_free(&link->shared);
    *link = (struct link){.fd = -1};
}

size_t link_most_in_flight(const struct link *link)
{
    return link->shared.start ? SHARED_IN_FLIGHT : MAX_IN_FLIGHT;
}

static char *shared_place(const struct link *link, uint64_t sequence, bool is_answer)
{
    size_t place = sequence % SHARED_IN_FLIGHT + (is_answer ? SHARED_IN_FLIGHT : 0);
    return link->shared.start + place * MAX_PAYLOAD;
}

/* What of a message goes through the socket. */
static size_t size_on_wire(const struct link *link, const struct header *header)
{
    return header_size(link) + (link->shared.start ? 0 : header->length + tag_size(link));
}

void *link_payload_to_send(const struct link *link, uint64_t sequence)
{
    return link->shared.start ? shared_place(link, sequence, !link->is_client)
                              : link->out.start + PAYLOAD_AT;
}

void link_post(struct link *link, struct header header)
{
    unsigned char *start = start_in(link, &link->out);
    memcpy(start, &header, sizeof header);
    if (link->encrypted) {
        cipher_seal(&link->cipher, start, sizeof header);
        cipher_seal(&link->cipher, link_payload_to_send(link, header.sequence), header.length);
    }
    link->sent = 0;
    link->to_send = size_on_wire(link, &header);
}

static enum transfer failure(void)
{
    return errno == EAGAIN || errno == EINTR ? TRANSFER_WAITING : TRANSFER_BROKEN;
}

enum transfer link_flush(struct link *link)
{
    while (link->sent < link->to_send) {
        ssize_t sent = send(link->fd, start_in(link, &link->out) + link->sent,
                            link->to_send - link->sent, MSG_NOSIGNAL | MSG_DONTWAIT);
        if (sent < 0)
            return failure();
        link->sent += (size_t)sent;
    }
    return TRANSFER_DONE;
}

static enum transfer receive_up_to(struct link *link, size_t size)
{
    while (link->received < size) {
        ssize_t length = recv(link->fd, start_in(link, &link->in) + link->received,
                              size - link->received, MSG_DONTWAIT);
        if (length <= 0)
            return length == 0 ? TRANSFER_BROKEN : failure();
        link->received += (size_t)length;
    }
    return TRANSFER_DONE;
}

static enum transfer receive_header(struct link *link)
{
    unsigned char *start = start_in(link, &link->in);
    enum transfer transfer = receive_up_to(link, header_size(link));
    if (transfer != TRANSFER_DONE)
        return transfer;
    if (link->encrypted && !cipher_open(&link->cipher, start, sizeof link->header))
        return TRANSFER_BROKEN;
    memcpy(&link->header, start, sizeof link->header);
    return link->header.length <= MAX_PAYLOAD ? TRANSFER_DONE : TRANSFER_BROKEN;
}

enum transfer link_receive(struct link *link)
{
    enum transfer transfer =
        link->received < header_size(link) ? receive_header(link) : TRANSFER_DONE;
    if (transfer == TRANSFER_DONE)
        transfer = receive_up_to(link, size_on_wire(link, &link->header));
    if (transfer != TRANSFER_DONE)
        return transfer;
    link->received = 0;
    bool genuine =
        !link->encrypted || cipher_open(&link->cipher, (unsigned char *)link->in.start + PAYLOAD_AT,
                                        link->header.length);
    return genuine ? TRANSFER_DONE : TRANSFER_BROKEN;
}

const void *link_payload(const struct link *link)
{
    return link->shared.start ? shared_place(link, link->header.sequence, link->is_client)
                              : link->in.start + PAYLOAD_AT;
}
