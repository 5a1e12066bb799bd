/* A parameter server. It has a thread for each shard, one that takes connections, two for
 * errands such as saves, and one for its figures. */
#pragma once

#include "ps/client/launcher.h"
#include "ps/client/reach.h"
#include "ps/config/settings.h"
#include "ps/wire/control.h"

enum server_kind {
    SERVER_OF_JOB,       /* it starts and ends with its workers */
    SERVER_EMBEDDED,     /* in its only worker's process */
    SERVER_STANDS_ALONE, /* it outlives jobs, and workers outlive it */
};

/* What it points to must last. */
struct ps_server_setup {
    const struct ps_settings *settings;
    struct server_list servers; /* with this one among them */
    int index;
    int shards;
    int listener; /* which the server takes over */
    enum server_kind kind;
    struct launcher_address launcher;
    bool has_predecessor; /* in this job, which may also have lost or gained a node */
    /* In the launcher's directory, for an embedded server, which the launcher does not know; or
     * NULL.
     */
    const char *resume_file;
};

struct ps_server;

/* Makes the tables, from the saves that they are to go on from. It serves nobody yet. */
struct ps_server *ps_server_new(const struct ps_server_setup *setup, struct error *error);
bool ps_server_open(struct ps_server *server, struct error *error);
/* First gives the other processes up to `grace` to hang up. Takes NULL too. */
void ps_server_stop(struct ps_server *server, millis grace);

/* In a forked child, closes its copies of the locks on directories. Takes NULL too. */
void ps_server_close_after_fork(struct ps_server *server);

struct resume_report ps_server_describe(struct ps_server *server, struct arena *arena);
