/* One node's directories on its host, and the files that it is sent. Until they are made fast,
 * nothing has its final name and all can be taken back. */
#pragma once

#include "base/error.h"
#include "submit/ssh/wire.h"

/* A file for the working directory, under a name of its own until it is installed. */
struct draft {
    struct draft *next;
    const char *path, *final;
    int64_t modified;
};

struct berth {
    struct arena *arena;
    const char *root, *id;
    int node;
    const char *release, *own; /* the release's directory, and the node's private one */
    const char *work;          /* NULL until it is prepared */

    bool has_own_work; /* which is not the user's `directory` */
    bool made_root, is_fast;
    const char *new_release; /* where that is until then, or NULL if the host had it */
    struct strlist made_dirs;
    struct draft *drafts;
    int draft_count;
    struct strlist newer; /* the files in the user's `directory` that were kept for being so */
    int fd;               /* of the file that is being received, or -1 */
    const char *path;
};

void berth_find(struct berth *berth, struct arena *arena, const char *root, const char *release,
                const char *id, int node, bool made_root);
/* `directory` is the user's own working directory, or NULL. */
bool berth_prepare(struct berth *berth, const char *directory, struct error *error);

bool berth_begin_file(struct berth *berth, struct packet header, struct error *error);
bool berth_write(struct berth *berth, struct packet bytes, struct error *error);
bool berth_end_file(struct berth *berth, struct error *error);

bool berth_make_fast(struct berth *berth, struct error *error);
/* Takes back all that is not fast. */
void berth_leave(struct berth *berth);

const char *berth_path(const struct berth *berth, const char *name);
