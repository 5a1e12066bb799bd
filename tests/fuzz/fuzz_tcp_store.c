/* Three clients of a small TCPStore. The input is in pieces, each with a byte that says whose it is
 * and how long, and whether that client first reads some replies or connects anew. */
#include "fuzzing.h"

#include "rendezvous/tcp_store/store.h"

#include <stdbool.h>

enum {
    CLIENTS = 3,
    MEMORY_LIMIT = 8192,
    MAX_PARTS = 4,
};

static void read_replies(struct tcp_store_client *client, size_t most)
{
    struct iovec parts[MAX_PARTS];
    size_t length = 0;
    volatile char last;
    for (int i = tcp_store_replies(client, parts, MAX_PARTS) - 1; i >= 0; i--) {
        require(parts[i].iov_len > 0);
        last = ((const char *)parts[i].iov_base)[parts[i].iov_len - 1];
        (void)last;
        length += parts[i].iov_len;
    }
    tcp_store_sent(client, length < most ? length : most);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char validate[] = {0, '\xCE', '\xF7', '\x85', '\x3C'};
    struct tcp_store *store = tcp_store_new(MEMORY_LIMIT);
    struct tcp_store_client *clients[CLIENTS] = {0};
    while (size > 0) {
        unsigned head = *data++;
        size_t length = (head >> 3) < --size ? (head >> 3) : size;
        struct tcp_store_client **client = &clients[(head & 3) % CLIENTS];
        bool is_new = !*client;
        if (is_new)
            *client = tcp_store_connect(store, (void *)client);
        if (*client && is_new && head & 3)
            tcp_store_receive(*client, validate, sizeof validate);
        if (*client && head & 4)
            read_replies(*client, head >> 3);
        if (*client && (head == 3 || tcp_store_receive(*client, (const char *)data, length))) {
            tcp_store_disconnect(*client);
            *client = NULL;
        }
        require(tcp_store_memory(store) <= MEMORY_LIMIT);
        for (void *owner; head & 4 && (owner = tcp_store_next_with_replies(store));)
            require(*(struct tcp_store_client **)owner != NULL);
        data += length;
        size -= length;
    }
    for (int i = 0; i < CLIENTS; i++)
        if (clients[i])
            tcp_store_disconnect(clients[i]);
    tcp_store_free(store);
    return 0;
}
