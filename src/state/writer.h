/* Copies a rank's tensors into the two images of a snapshot, in memory or in files:
 *
 *     writer_plan()             which tensors go where
 *     writer_copy_at_once()     during the commit
 *     writer_copy_background()  on another thread, until the script next changes the tensors
 *     writer_seal()             likewise, but the tensors are no longer read
 *
 * LB_BACKGROUND is a promise that a script can break without knowing, as by clamping a weight in
 * its forward pass. So such a tensor is copied at once until writer_verify() has seen it hold. */
#pragma once

#include "state/cuda.h"
#include "state/image.h"

/* Memory, or else a file. */
struct write_target {
    char *memory;
    int fd;
    const char *name; /* of the file */
};

struct snapshot_writer {
    struct arena tensors_arena;
    struct image_entry *tensors;
    int tensor_count;
    char *metadata;
    json_t *verified; /* by name: whether that tensor has kept the promise of LB_BACKGROUND */

    struct part_id parts[PART_KIND_COUNT];
    bool shares_replicated;

    bool is_planned;
    struct arena plan_arena;
    struct image images[PART_KIND_COUNT];
    uint64_t layout_hash;              /* of the replicated tensors */
    uint64_t largest_background_bytes; /* on the host */
    bool has_unverified;

    struct cuda_copier cuda;
    void *stream;

    /* Of the current snapshot. */
    struct write_target targets[PART_KIND_COUNT];
    uint64_t fingerprint;
    const char *not_finite; /* the name of such a tensor, or NULL */
};

void writer_init(struct snapshot_writer *writer, struct part_id shared, struct part_id own);
void writer_free(struct snapshot_writer *writer);

/* If it fails, the earlier tensors stay. */
bool writer_set_tensors(struct snapshot_writer *writer, const lb_tensor *tensors, size_t count,
                        struct error *error);
void writer_set_metadata(struct snapshot_writer *writer, const char *json);
/* From now on this rank copies all replicated tensors itself. */
void writer_stop_sharing(struct snapshot_writer *writer);
/* For a tensor that an earlier run has verified. */
void writer_trust(struct snapshot_writer *writer, const char *name);

/* Fills in `images`. */
bool writer_plan(struct snapshot_writer *writer, struct error *error);
bool writer_copy_at_once(struct snapshot_writer *writer,
                         const struct write_target targets[PART_KIND_COUNT], struct error *error);
bool writer_copy_background(struct snapshot_writer *writer, struct error *error);
/* Sets the id's fingerprint. */
bool writer_seal(struct snapshot_writer *writer, struct snapshot_id *id, struct error *error);

/* Call it after a snapshot, at the last moment at which its tensors should be unchanged. */
bool writer_verify(struct snapshot_writer *writer, struct error *error);
