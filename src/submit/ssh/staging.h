/* One node's directories on its host, and the files that are uploaded into them. Until they are
 * committed, nothing has its final name and all can be removed again. */
#pragma once

#include "submit/archive.h"

struct staging {
    struct arena *arena;
    const char *root, *id;
    bool made_root;
    const char *release_dir, *node_dir;
    const char *work_dir;  /* NULL until it is prepared */
    bool has_own_work_dir; /* and not the user's `directory` */
    /* The first has no `dir` if the host had the release. */
    struct archive_extractor release, job_files, work_files;
    bool is_committed;
};

/* Takes `arena`, `root`, `id` and `made_root` from `staging`, and touches no file. */
void staging_init(struct staging *staging, const char *release, int node);
/* Makes the directories. `directory` is the user's own working directory, or NULL. */
bool staging_prepare(struct staging *staging, const char *directory, struct error *error);
/* After the last upload. */
bool staging_finish(struct staging *staging, struct error *error);
/* `warning` is as for archive_commit(). */
bool staging_commit(struct staging *staging, const char **warning, struct error *error);
/* Does nothing after a commit. */
void staging_abort(struct staging *staging);

const char *staging_node_file(const struct staging *staging, const char *name);
