/* A worker's restore: it tries one source after another, until all ranks have read the same step.
 *
 * Under a launcher the leader names each source, and collects the ranks' verdicts. With none, each
 * rank goes through the directory's saves, and checks all of a save's files so that all ranks come
 * to the same verdict. */
#pragma once

#include "state/directory.h"
#include "state/launcher_link.h"
#include "state/saved_parts.h"

struct restore {
    const struct launcher_link *link;
    const char *dir;
    struct part_id rank;
    struct arena arena;
    struct directory_saves saves;
    int saves_tried;

    /* The source that is being tried. */
    bool has_plan;
    struct holding source; /* with no `id` if there is nothing to restore */
    struct manifest manifest;
    struct saved_parts saved;
    struct memory_source **in_memory;
    int memory_count;
    int *nodes[PART_KIND_COUNT]; /* from which each part is read */
    struct snapshot_reader reader;
    struct error damage; /* has no kind unless some was found */

    struct snapshot_id run; /* the new one, with the restored step */
};

/* `open` has the options that the launcher needs. Free it even if this fails. */
bool restore_open(struct restore *restore, const struct launcher_link *link, const char *dir,
                  struct part_id rank, struct state_message open, struct error *error);
void restore_free(struct restore *restore);

/* As the functions of longboat/state.h. */
bool restore_begin(struct restore *restore, const lb_saved_state **saved, struct error *error);
bool restore_read(struct restore *restore, const lb_tensor *tensors, size_t count,
                  struct error *error);
bool restore_end(struct restore *restore, bool *is_restored, struct error *error);
