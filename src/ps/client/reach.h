/* Connecting to a server, which may not have started yet or may be starting again. */
#pragma once

#include "base/address.h"
#include "ps/client/versions.h"
#include "ps/config/settings.h"
#include "ps/wire/greeting.h"
#include "ps/wire/line.h"

/* A job's servers. What it points to must last. */
struct server_list {
    const struct endpoint *endpoints;
    int count;
    const char *token;             /* or NULL */
    enum encryption encryption;    /* of table traffic */
    millis patience;               /* with a server that cannot be reached, or does not answer */
    const atomic_bool *is_hurried; /* optional: while it is set, there is one try only */
    bool takes_steps;              /* as in a hello */
    bool keeps_to_tcp;             /* and shares no memory with an end on the same host */
    struct seen_versions *seen;    /* a worker's; or NULL */
};

/* Puts the server's name before `problem`, and is false. */
bool server_blame(const struct server_list *servers, size_t server, struct error *error,
                  enum error_kind kind, const char *problem);

struct approach {
    size_t server;
    uint32_t shard;
    uint64_t client;
    struct wait wait;
    struct pages *shared; /* optional: gets the memory that the server shares, if it does */
};

/* Tries until the wait is over, unless the server is one that will never do. */
bool server_reach(const struct server_list *servers, struct approach approach, struct line *line,
                  struct wire_welcome *welcome, struct error *error);

bool server_reach_control(const struct server_list *servers, size_t server, struct line *line,
                          struct error *error);

/* Fails if the server has come back without changes that it had acknowledged, unless it has a
 * checkpoint_interval. `own` is what the caller has seen by itself. */
bool server_check_for_loss(const struct server_list *servers, size_t server,
                           struct table_version own, const struct wire_welcome *welcome,
                           struct error *error);

/* The same for all servers, on new connections. With `waits` false, it passes over any that cannot
 * be reached at once. */
bool servers_check_for_loss(const struct server_list *servers, bool waits, struct error *error);
