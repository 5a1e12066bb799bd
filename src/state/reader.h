/* Reads tensors out of a snapshot's images, wherever those are, and checks each against its
 * checksum. A sharded tensor is put together from the pieces that overlap it, so the world size may
 * differ from the snapshot's. Parts are opened only when they are needed.
 *
 * A function fails with ERROR_INVALID if the state does not fit, and otherwise for damage. */
#pragma once

#include "state/image.h"

struct reader_setup {
    struct snapshot_id id;
    int part_counts[PART_KIND_COUNT];
    int rank, world_size; /* of the reader */
    /* Several threads may call the source's `read` at once. */
    bool (*open_part)(void *context, struct part_id part, struct image_source *source,
                      struct error *error);
    void *context;
};

struct snapshot_reader {
    struct reader_setup setup;
    struct arena arena;
    struct open_part **parts[PART_KIND_COUNT]; /* each NULL until it is opened */
    lb_saved_state saved;
    struct part_id failed_part; /* after damage */
};

/* Fills in `saved`. Close the reader even if this fails. */
bool reader_open(struct snapshot_reader *reader, struct reader_setup setup, struct error *error);
void reader_close(struct snapshot_reader *reader);

bool reader_read(struct snapshot_reader *reader, const lb_tensor *tensors, size_t count,
                 struct error *error);

/* An image in a file or in a memory file. */
struct image_file {
    int fd;
    const char *name;
};

/* A source's `read`, whose context is one of those. */
bool image_read_file(void *context, void *to, uint64_t length, uint64_t at, struct error *error);
