/* PyTorch's TCPStore: its keys, queues and waits, and its wire protocol. It does no I/O.
 *
 * Keys are in a balanced tree. A request is run only when all of it has arrived, and only if the
 * most that it can allocate fits in the memory limit, so none is left half done. */
#pragma once

#include <stddef.h>
#include <sys/uio.h>

/* Each ends the connection of the client that caused it. */
enum tcp_store_error {
    TCP_STORE_OK,
    TCP_STORE_NOT_A_CLIENT,   /* such as a port scanner or a health check */
    TCP_STORE_OTHER_PROTOCOL, /* an older PyTorch's, TLS, or an unknown operation */
    TCP_STORE_NOT_A_NUMBER,   /* the value that was to be added to */
    TCP_STORE_FULL,
};

struct tcp_store;
struct tcp_store_client;

/* The limit covers keys, values, waits, clients, and their unfinished requests and replies. The
 * last eighth takes no data, so that a full store can still be read and emptied. */
struct tcp_store *tcp_store_new(size_t memory_limit);
/* Disconnect all clients first. */
void tcp_store_free(struct tcp_store *store);
size_t tcp_store_memory(const struct tcp_store *store);

/* NULL if the store is full. */
struct tcp_store_client *tcp_store_connect(struct tcp_store *store, void *owner);
void tcp_store_disconnect(struct tcp_store_client *client);

/* Takes the next bytes of a connection, and runs the requests that they complete. */
enum tcp_store_error tcp_store_receive(struct tcp_store_client *client, const char *data,
                                       size_t length);

/* The owner of a client that has got new replies since it was last returned, or NULL. */
void *tcp_store_next_with_replies(struct tcp_store *store);
/* Points `parts` at the bytes that are still to be sent, and returns how many it has used. */
int tcp_store_replies(const struct tcp_store_client *client, struct iovec *parts, int max_count);
void tcp_store_sent(struct tcp_store_client *client, size_t length);
