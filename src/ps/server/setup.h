/* How a parameter server is to run. All of its modules read this, and none changes it. */
#pragma once

#include "ps/client/connect.h"
#include "ps/client/launcher_client.h"
#include "ps/config/settings.h"

enum server_kind {
    SERVER_OF_JOB,     /* it starts and ends with its workers */
    SERVER_EMBEDDED,   /* in its only worker's process */
    SERVER_STANDALONE, /* it outlives jobs, and workers outlive it */
};

/* What it points to must outlive the server. */
struct ps_server_setup {
    const struct ps_settings *settings;
    struct server_list servers; /* with this one among them */
    int index;
    int shards;
    int listener; /* which the server takes over */
    enum server_kind kind;
    struct launcher_address launcher;
    /* It is a restart within the job, which may also have lost or gained a node. */
    bool has_predecessor;
    /* For an embedded server, which the launcher does not know of: a file in the launcher's
     * directory. Otherwise NULL. */
    const char *resume_file;
};
