/* The requests that a shard answers. */
#pragma once

#include "ps/server/store.h"

/* Whether doing it twice would differ from doing it once. */
bool operation_changes_rows(uint32_t operation);

/* Rows that a client has had set aside for its next push. */
struct reservation {
    size_t place; /* of the table */
    size_t rows;
};

/* Writes the answer's payload, of up to MAX_PAYLOAD, and its length. A request that is refused
 * has changed nothing. `reservation` is the client's. */
bool store_serve(struct store *store, struct reservation *reservation, const struct header *request,
                 const void *payload, void *answer, uint32_t *length, struct error *error);

void store_release(struct store *store, struct reservation *reservation);
