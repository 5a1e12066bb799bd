/* Who this process is in its job, and where the servers are. */
#pragma once

#include "base/env.h"
#include "ps/client/launcher.h"
#include "ps/client/reach.h"

enum company {
    COMPANY_JOB,      /* a launcher has given it a role */
    COMPANY_EMBEDDED, /* it is the only worker, and has the only server within it */
    COMPANY_GUEST,    /* it is a lone worker for servers that others have started */
};

struct fleet_role {
    enum company company;
    bool is_server;
    int index;
    int workers;
    struct endpoint *endpoints;
    int servers;
    const char *token;    /* NULL if the user has asked for none */
    bool binds_host;      /* of its own endpoint, or fails */
    bool has_predecessor; /* in its job */
    bool is_on_one_node;  /* with all of its job */
    struct launcher_address launcher;
    const char *resume_file; /* as in a server's setup */
};

bool fleet_role_read(struct fleet_role *casting, struct arena *arena, const struct env *env,
                     struct error *error);

/* LONGBOAT_TOKEN, or else the per-user one. */
bool fleet_role_find_token(struct fleet_role *casting, struct arena *arena, const struct env *env,
                           struct error *error);

/* `source` names the list in messages. */
bool fleet_role_read_servers(struct fleet_role *casting, struct arena *arena, const char *list,
                             const char *source, struct error *error);

/* This server's share of the machine's cores. */
int fleet_role_count_threads(const struct fleet_role *casting);

/* On the address at which the server is listed, if that is one of this machine's. Port 0 becomes a
 * free one. */
int fleet_role_listen(const struct fleet_role *casting, struct error *error);
