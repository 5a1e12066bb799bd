/* What the submitter and `longboat ssh-host` agree on: how a login becomes that command, the
 * packets that follow, and the files on a host. A new job's ends are of one release, so it has no
 * version. But a job's record leads a newer submitter to the release that the job was sent, so
 * the boot script and the requests about an existing job must stay as they are. */
#pragma once

#include "base/buffer.h"
#include "base/subprocess.h"
#include "submit/ssh/config.h"

/* The root directory on a host, which hosts may share:
 *
 *   ID/                the job's working directory
 *   .nodes/ID.N/       node N's job files, console and exit status
 *   .releases/NAME/    a copy of Longboat; until the job starts, NAME.ID.N
 */
#define NODES_DIR ".nodes"
#define RELEASES_DIR ".releases"

/* In a node's directory. */
#define NODE_CONSOLE "console"
#define NODE_CANCELLED "cancelled"      /* `longboat stop` has signalled the launcher */
#define NODE_RELEASE "release"          /* a link to the one that it uses */
#define NODE_INVENTORY "inventory.json" /* the uploaded files, for pruning */
#define INVENTORY_VERSION 1

/* In a release. liblongboat's run path leads to the libraries, as it does in a repaired wheel. */
#define RELEASE_BIN "bin"
#define RELEASE_PROGRAM RELEASE_BIN "/longboat"
#define RELEASE_PYTHON "python"
#define RELEASE_PACKAGE RELEASE_PYTHON "/longboat"
#define RELEASE_LIBRARIES RELEASE_PYTHON "/longboat.libs"
#define LIBRARY_NAME "liblongboat.so"
#define LIBRARY_SONAME LIBRARY_NAME ".0"

/* The host's shell is sent a boot script. That prints a greeting, and then waits for one line: the
 * node's number, and BOOT_GO or the size of a program whose bytes follow. */
#define BOOT_GO "go"

struct host_facts {
    const char *system, *machine; /* from uname */
    const char *libc;             /* such as "glibc 2.36", or empty if it is another */
    bool has_release;
};

const char *boot_script(struct arena *arena, const struct ssh_config *config);
/* Finds the greeting among what a login prints. False if it is not yet complete. */
bool boot_parse_greeting(struct arena *arena, const char *bytes, size_t length,
                         struct host_facts *facts);
/* Why a program for `machine` that needs glibc 2.`glibc` cannot run there, or NULL. */
const char *boot_check_host(struct arena *arena, const struct host_facts *facts,
                            const char *machine, int glibc);

/* A packet is a byte for its kind, four bytes of length, and its contents, which are JSON unless
 * noted. The requests for a new job come in the order in which they are listed. */
enum packet_kind {
    PACKET_HEARTBEAT = 'b', /* empty, in both directions */

    /* To the host. These get no response but a failure. */
    PACKET_PREPARE = 'p',
    PACKET_RELEASE_FILES = 'x', /* these three: part of an archive stream */
    PACKET_JOB_FILES = 'j',
    PACKET_WORK_FILES = 'w',
    PACKET_SIGNAL = 'g', /* one byte, for the launcher */

    /* Each of these gets a response or a failure. */
    PACKET_UPLOADED = 's',
    PACKET_LISTEN = 'l', /* to node 0 */
    PACKET_PROBE = 'd',  /* to the others */
    PACKET_LAUNCH = 'u',
    PACKET_DETACH = 'o', /* the job is to outlive the session */
    /* For a job that is there already. */
    PACKET_INSPECT = 'i',
    PACKET_CANCEL = 'c',
    PACKET_REPLAY = 'r',
    PACKET_EXEC = 'v',

    /* From the host. */
    PACKET_RESPONSE = 'A',
    PACKET_FAILURE = 'F', /* text */
    PACKET_STDOUT = 'O',  /* bytes */
    PACKET_STDERR = 'R',  /* bytes */
    PACKET_EXITED = 'E',
};

enum {
    ABORT_DELAY = 2000, /* launchers that end together do so within this time */
    /* No more is read from a file or a process while this much is unsent. */
    MAX_BACKLOG_BYTES = 256 << 10,
    /* Each end sends this many in a link time-out, and gives up after it has sent as many with
     * nothing received. A count, unlike a deadline, stands still while a process is suspended. */
    HEARTBEATS_PER_TIMEOUT = 10,
};

struct packet {
    enum packet_kind kind;
    const char *data;
    size_t length;
};

void packet_send(struct pipe_writer *out, enum packet_kind kind, const void *data, size_t length);
/* Frees `json`, which may be NULL. */
void packet_send_json(struct pipe_writer *out, enum packet_kind kind, json_t *json);
/* An empty object if it holds none. */
json_t *packet_json(struct packet packet);

/* Start it zeroed, and append to `received`. */
struct packet_reader {
    struct buffer received;
    size_t taken;
    bool is_damaged; /* it has met bytes that are no packet */
};

/* The next whole packet that is no heartbeat, which is valid until the next call. */
bool packet_next(struct packet_reader *reader, struct packet *packet);

json_t *launcher_status_to_json(struct launcher_status launcher);
/* LAUNCHER_LOST if it is none. */
struct launcher_status launcher_status_from_json(const json_t *json);
