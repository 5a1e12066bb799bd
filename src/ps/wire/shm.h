/* Shared memory between a client and a shard on the same host, so that payloads bypass the socket.
 *
 * The client listens on an abstract Unix socket, which only its own network namespace can reach,
 * and names it in its hello. The server passes it a memfd there, if both belong to one user.
 * Both ends must give the same `size`. */
#pragma once

#include "ps/table/pages.h"

#include <stdint.h>

/* For the client. Returns a listening socket and its name; or -1, and a name of 0. */
int shm_listen(uint64_t *name);
/* Maps the memory, once the welcome has said that the server sent it. */
bool shm_receive(int listener, size_t size, struct pages *memory);

/* For the server: makes, maps and sends the memory. It never blocks. */
bool shm_send(uint64_t name, size_t size, struct pages *memory);
