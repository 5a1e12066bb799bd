/* Lists of hosts, as Open MPI, MPICH, DeepSpeed and PBS write them. */
#pragma once

#include "base/error.h"

struct host {
    const char *name;    /* for ssh, so perhaps an alias; it never starts with '-' */
    const char *user;    /* or NULL */
    int port;            /* of its sshd, or 0 */
    const char *address; /* for the other nodes to use, or NULL */
    int slots;           /* 0 if the list does not give them */
    bool is_repeated;    /* in the list */
    const char *devices; /* those of its slots that a job has chosen, such as "0,2"; or NULL */
};

struct hosts {
    struct host *items;
    int count;
};

/* Lines and commas separate the entries. A repeated host keeps its first position and adds up its
 * slots, and one with no slots is left out. `source` names the text in errors, and with `has_lines`
 * the line's number follows it. */
bool hosts_parse(struct arena *arena, const char *source, bool has_lines, const char *text,
                 size_t length, struct hosts *hosts, struct error *error);
bool hosts_read_file(struct arena *arena, const char *path, struct hosts *hosts,
                     struct error *error);

/* The entry that is read as this host. */
const char *host_entry(struct arena *arena, const struct host *host);
/* What messages call it. */
const char *host_label(struct arena *arena, const struct host *host);
