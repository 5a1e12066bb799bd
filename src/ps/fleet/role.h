/* This process's role in its job and the servers' addresses, from the environment, as Paddle's
 * PaddleCloudRoleMaker reads them. */
#pragma once

#include "base/env.h"
#include "ps/server/setup.h"

struct fleet_role {
    enum role_kind kind;
    bool is_server;
    int index;
    int workers;
    struct endpoint *endpoints;
    int servers;
    const char *token;    /* NULL if the user has asked for none */
    bool binds_host;      /* it must listen on the host of its own endpoint */
    bool has_predecessor; /* it is a restart within its job */
    bool is_on_one_node;  /* with all of its job */
    struct launcher_address launcher;
    const char *resume_file; /* as in a server's setup */
};

bool fleet_role_read(struct fleet_role *role, struct arena *arena, const struct env *env,
                     struct error *error);

/* LONGBOAT_TOKEN, or else the per-user one. */
bool fleet_role_find_token(struct fleet_role *role, struct arena *arena, const struct env *env,
                           struct error *error);

/* `source` names the list in messages. */
bool fleet_role_read_servers(struct fleet_role *role, struct arena *arena, const char *list,
                             const char *source, struct error *error);

/* The default number of shards: the CPUs, divided among the servers on this host. */
int fleet_role_count_threads(const struct fleet_role *role);

/* Listens on the address at which the server is listed, if that is one of this machine's. Port 0
 * becomes a free one. */
int fleet_role_listen(const struct fleet_role *role, struct error *error);
