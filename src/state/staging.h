/* How several writers make one save, with no connection between them and any of them liable to die.
 *
 * Each writes its parts into the snapshot's staging directory, and renames each file once it is
 * synced. The new name carries the file's checksum and the writer's offer. Whoever then finds all
 * parts there moves them into a save, and commits that as a table checkpoint is committed. */
#pragma once

#include "state/offer.h"

struct staged_file {
    const char *dir, *temporary_path;
    struct part_id part;
    int fd;
};

bool staged_file_open(struct staged_file *file, struct arena *arena, const char *dir,
                      struct snapshot_id id, struct part_id part, struct error *error);
/* Syncs, names and closes it. Unless the offer is sealed, only the name counts. */
bool staged_file_finish(struct staged_file *file, struct offer offer, uint64_t checksum,
                        struct error *error);
void staged_file_abort(struct staged_file *file);

struct save_policy {
    int keep;
    bool is_extra; /* it is kept beside the last save, and is not restored from */
};

struct staging_view {
    /* Once all ranks have offered. It is sealed only if the directory has this or a newer save. */
    struct offer outcome;
    struct part_id *parts; /* that are staged so far */
    int part_count;
    uint64_t activity; /* changes whenever any writer makes progress */
};

/* Looks at what is staged, and commits the save if it is complete. */
bool staging_advance(struct staging_view *view, struct arena *arena, const char *dir,
                     struct snapshot_id id, struct save_policy policy, struct error *error);
bool staging_view_has(const struct staging_view *view, struct part_id part);

/* Returns false, for a snapshot whose outcome is OFFER_DIVERGED and that none will follow. */
bool fail_for_divergence(struct snapshot_id id, struct error *error);

void staging_remove(const char *dir, struct snapshot_id id);
/* Removes what an earlier process of this rank has staged with that nonce. */
void staging_forget_rank(const char *dir, uint64_t nonce, int rank);
