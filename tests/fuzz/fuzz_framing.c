/* Streams that are cut into messages: a link of the tables, and the line from a standby's shim. The
 * first byte says which, and in what pieces the rest arrives. */
#include "fuzzing.h"

#include "ps/wire/link.h"
#include "supervise/standby/shim.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    FOR_SHIM = 1,
    ENCRYPTED = 2,
    SHARED = 4,
};

struct feed {
    int ends[2];
    const uint8_t *data;
    size_t size, piece, sent;
};

static bool send_piece(struct feed *feed)
{
    size_t left = feed->size - feed->sent, length = left < feed->piece ? left : feed->piece;
    require(write(feed->ends[1], feed->data + feed->sent, length) == (ssize_t)length);
    feed->sent += length;
    return length > 0;
}

/* Returns where the next message starts. */
static size_t check_message(const struct link *link, const struct feed *feed, size_t at)
{
    const struct header *header = &link->header;
    require(!link->encrypted && header->length <= MAX_PAYLOAD);
    require(memcmp(header, feed->data + at, sizeof *header) == 0);
    at += sizeof *header;
    const char *payload = link_payload(link), *shared = link->shared.start;
    if (shared)
        require(payload >= shared && payload + header->length <= shared + SHARED_BYTES);
    else
        require(memcmp(payload, feed->data + at, header->length) == 0);
    return shared ? at : at + header->length;
}

static void feed_link(struct feed *feed, uint8_t kind)
{
    struct link link;
    struct link_setup setup = {dup(feed->ends[0]), &(struct cipher){0}, kind & ENCRYPTED};
    if (kind & SHARED && !setup.encrypted)
        require(pages_grow(&setup.shared, SHARED_BYTES));
    require(link_open(&link, setup));
    enum transfer transfer = TRANSFER_WAITING;
    for (size_t at = 0; transfer != TRANSFER_BROKEN && send_piece(feed);)
        while ((transfer = link_receive(&link)) == TRANSFER_DONE)
            at = check_message(&link, feed, at);
    link_close(&link);
}

static void hear(void *lines, const char *word, const char *rest)
{
    require(!strpbrk(word, " \n") && !strchr(rest, '\n'));
    require(strlen(word) + strlen(rest) < MAX_SHIM_LINE);
    ++*(size_t *)lines;
}

static void feed_shim(struct feed *feed)
{
    size_t lines = 0;
    /* The line never ends here, so its watch only has to be set. */
    struct shim shim = {
        .socket = feed->ends[0], .watch = (void *)feed, .hear = hear, .context = &lines};
    while (send_piece(feed))
        shim_listen(&shim);
    for (size_t i = 0; i < feed->size; i++)
        lines -= feed->data[i] == '\n';
    require(lines == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 1)
        return 0;
    size_t scale = data[0] >> 3;
    struct feed feed = {.data = data + 1, .size = size - 1, .piece = 7 + 2 * scale * scale};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, feed.ends) == 0);
    if (data[0] & FOR_SHIM)
        feed_shim(&feed);
    else
        feed_link(&feed, data[0]);
    close(feed.ends[0]);
    close(feed.ends[1]);
    return 0;
}
