/* Streams that are cut into messages: a link of the tables, and the line from a standby's shim. The
 * first byte says which, and in what pieces the rest arrives. */
#include "fuzzing.h"

#include "ps/wire/data_conn.h"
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
    size_t size, chunk, sent;
};

static bool send_piece(struct feed *feed)
{
    size_t left = feed->size - feed->sent, length = left < feed->chunk ? left : feed->chunk;
    require(write(feed->ends[1], feed->data + feed->sent, length) == (ssize_t)length);
    feed->sent += length;
    return length > 0;
}

/* Returns where the next message starts. */
static size_t check_message(const struct data_conn *conn, const struct feed *feed, size_t at)
{
    const struct data_header *header = &conn->header;
    require(!conn->encrypted && header->length <= MAX_PAYLOAD_BYTES);
    require(memcmp(header, feed->data + at, sizeof *header) == 0);
    at += sizeof *header;
    const char *payload = data_conn_payload(conn), *shared = conn->shared.start;
    if (shared)
        require(payload >= shared && payload + header->length <= shared + SHM_BYTES);
    else
        require(memcmp(payload, feed->data + at, header->length) == 0);
    return shared ? at : at + header->length;
}

static void feed_link(struct feed *feed, uint8_t kind)
{
    struct data_conn conn;
    struct data_conn_setup setup = {
        .fd = dup(feed->ends[0]), .cipher = &(struct cipher){0}, .encrypted = kind & ENCRYPTED};
    if (kind & SHARED && !setup.encrypted)
        require(pages_grow(&setup.shared, SHM_BYTES));
    require(data_conn_open(&conn, setup));
    enum transfer_status status = TRANSFER_WAITING;
    for (size_t at = 0; status != TRANSFER_BROKEN && send_piece(feed);)
        while ((status = data_conn_receive(&conn)) == TRANSFER_DONE)
            at = check_message(&conn, feed, at);
    data_conn_close(&conn);
}

static void on_shim_message(void *lines, enum shim_message message, const char *text)
{
    require(message <= SHIM_COLD && !strchr(text, '\n') && strlen(text) < MAX_SHIM_LINE_LENGTH);
    ++*(size_t *)lines;
}

static void feed_shim(struct feed *feed)
{
    size_t lines = 0;
    /* The socket never closes here, so its watcher only has to be set. */
    struct shim shim = {.socket = feed->ends[0],
                        .watcher = (void *)feed,
                        .lines.max_length = MAX_SHIM_LINE_LENGTH,
                        .on_message = on_shim_message,
                        .context = &lines};
    while (send_piece(feed))
        shim_receive(&shim);
    line_splitter_free(&shim.lines);
    for (size_t i = 0; i < feed->size; i++)
        lines -= feed->data[i] == '\n';
    require(lines == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size < 1)
        return 0;
    size_t scale = data[0] >> 3;
    struct feed feed = {.data = data + 1, .size = size - 1, .chunk = 7 + 2 * scale * scale};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, feed.ends) == 0);
    if (data[0] & FOR_SHIM)
        feed_shim(&feed);
    else
        feed_link(&feed, data[0]);
    close(feed.ends[0]);
    close(feed.ends[1]);
    return 0;
}
