/* What a job has in the site's directory on a host. Hosts may share that directory.
 *
 *   ID/                     the working directory
 *   .nodes/ID.N/            node N's papers, its console and how it ended
 *   .releases/NAME/         a copy of Longboat; until the job starts, NAME.ID.N
 */
#pragma once

#define NODES_DIR ".nodes"
#define RELEASES_DIR ".releases"

/* In a node's directory. */
#define NODE_CONSOLE "console"
#define NODE_RELEASE "release" /* a link to the one that it uses */
#define NODE_ENDING "ending"
#define NODE_INVENTORY "inventory.json" /* docs/ssh.md has the format */

enum {
    INVENTORY_VERSION = 1
};

/* In a release. liblongboat's run path leads to the last, as it does in a repaired wheel. */
#define RELEASE_BIN "bin"
#define RELEASE_PROGRAM RELEASE_BIN "/longboat"
#define RELEASE_PYTHON "python"
#define RELEASE_PACKAGE RELEASE_PYTHON "/longboat"
#define RELEASE_LIBRARIES RELEASE_PYTHON "/longboat.libs"

#define LIBRARY_NAME "liblongboat.so"
#define LIBRARY_SONAME LIBRARY_NAME ".0"
