/* Connects to a server, with retries, since it may not have started yet or may be restarting. */
#pragma once

#include "base/address.h"
#include "ps/config/settings.h"
#include "ps/wire/control_conn.h"
#include "ps/wire/handshake.h"

/* A job's servers, and how to connect to them. What it points to must outlive it. */
struct server_list {
    const struct endpoint *endpoints;
    int count;
    const char *token;                /* or NULL */
    enum encryption encryption;       /* of table traffic */
    millis timeout;                   /* for a server that cannot be reached, or does not respond */
    const atomic_bool *skips_retries; /* optional: while set, there is one try only */
    bool has_steps;                   /* as in a hello */
    bool is_tcp_only;                 /* no shared memory, even on the same host */
    struct seen_versions *seen;       /* a worker's; or NULL */
};

/* Fails with the server's name in front of `problem`. */
bool fail_for_server(const struct server_list *servers, size_t server, struct error *error,
                     enum error_kind kind, const char *problem);

struct connect_options {
    size_t server;
    uint32_t shard;
    uint64_t client;
    struct long_wait wait;
    struct pages *shared; /* optional: gets the memory that the server shares, if it does */
};

/* Retries while the error is ERROR_UNAVAILABLE, until the wait is over. */
bool server_connect(const struct server_list *servers, struct connect_options options,
                    struct control_conn *conn, struct wire_welcome *welcome, struct error *error);

bool server_connect_control(const struct server_list *servers, size_t server,
                            struct control_conn *conn, struct error *error);

/* ---- Lost updates ----
 *
 * Each response has the number of changes that the server has made in this run of its process. Each
 * save records that number, and the next run sends it in its welcome. A worker that has seen a
 * higher one has lost updates. */

/* The latest that a worker has seen of each server, over all its clients. Any thread may use it. It
 * lasts as long as `arena`. */
struct seen_versions *seen_versions_new(struct arena *arena, int servers);
void seen_versions_note(struct seen_versions *seen, size_t server, struct table_version version);

/* Fails if the server has restarted without changes that it had acknowledged, unless it has a
 * checkpoint_interval. `own` is the last version that the caller itself has seen, or zeroed. It
 * fails only once for each run that was lost, so that a script can load a checkpoint and go on. */
bool server_check_for_loss(const struct server_list *servers, size_t server,
                           struct table_version own, const struct wire_welcome *welcome,
                           struct error *error);

/* The same for all servers, on new connections. With `waits` false, it skips any that cannot be
 * reached at once. */
bool servers_check_for_loss(const struct server_list *servers, bool waits, struct error *error);
