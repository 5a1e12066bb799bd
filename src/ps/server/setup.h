/* How a parameter server is to run. All of its modules read this, and none changes it. */
#pragma once

#include "ps/client/connect.h"
#include "ps/client/launcher_client.h"
#include "ps/config/settings.h"

/* How a server or a worker was started. */
enum role_kind {
    ROLE_IN_JOB,     /* a launcher starts and ends the servers with their workers */
    ROLE_EMBEDDED,   /* the only server is in the only worker's process */
    ROLE_STANDALONE, /* a server that outlives jobs, or a lone worker for such servers */
};

/* What it points to must outlive the server. */
struct ps_server_setup {
    const struct ps_settings *settings;
    struct server_list servers; /* with this one among them */
    int index;
    int shards;
    int listener; /* which the server takes over */
    enum role_kind kind;
    struct launcher_address launcher;
    /* It is a restart within the job, which may also have lost or gained a node. */
    bool has_predecessor;
    /* For an embedded server, which the launcher does not know of: a file in the launcher's
     * directory. Otherwise NULL. */
    const char *resume_file;
};
