/* A checkpoint's manifest: the JSON file that lists its files. They hold either the partitions of
 * a parameter server's tables, or a snapshot of the training state. */
#pragma once

#include "base/fields.h"
#include "ps/table/dense_table.h"
#include "ps/table/sparse_table.h"

#define MANIFEST_NAME "manifest.json"
#define STATE_FORMAT "longboat-state"

enum {
    CHECKPOINT_VERSION = 1,
    STATE_MANIFEST_VERSION = 1,
    MAX_PART_FILES = 16,
    MAX_METADATA_BYTES = 64 * 1024,
    MAX_MANIFEST_BYTES = 256 * 1024 * 1024,
};

struct saved_file {
    const char *name; /* "DIR/FILE", within the checkpoint */
    uint64_t bytes, checksum;
};

/* One partition of a table, as one shard saved it. */
struct saved_part {
    int table;
    struct partition partition;
    uint64_t rows; /* or elements */
    /* Of the table when the save began, for a later incremental save. */
    uint64_t incarnation, epoch;
    uint64_t size; /* of a whole dense table; 0 if it had no values */
    struct dense_progress progress;
    /* A full file and then incremental ones. A row in a later file replaces one in an earlier. */
    struct saved_file files[MAX_PART_FILES];
    int file_count;
};

struct saved_table {
    struct table_config config;
    enum save_mode mode;
    struct saved_part *parts; /* in the order of their partitions */
    int part_count;
};

/* Who requested a save, and so whether a job resumes from it. */
enum save_origin {
    ORIGIN_UNKNOWN, /* a conversion, or a release that did not record it */
    ORIGIN_SCRIPT,
    /* The rest are the servers' own. */
    ORIGIN_AUTOMATIC,
    ORIGIN_FINISHED, /* the last of a finished job whose script saves or loads */
    ORIGIN_EXTRA,    /* not resumed from, since the script resumes from its own save */
};

/* Names a snapshot of the training state. Zeroed, it is none. */
struct snapshot_id {
    int64_t run; /* counts the restores that led to it, from 1 */
    int64_t step;
    uint64_t nonce;       /* tells apart runs with the same number */
    uint64_t fingerprint; /* of the replicated tensors, which must be the same on all ranks */
};

struct saved_snapshot {
    struct snapshot_id id;
    int shared_parts, world_size;
    struct saved_file *files; /* the shared parts, and then each rank's */
    int64_t next_step;        /* the next to be saved by ranks that have no launcher */
};

struct manifest {
    const char *dir; /* where it was read */
    int number;      /* counts the saves to that directory */
    double time;     /* when the save began, in seconds since the epoch */
    struct saved_table *tables;
    int table_count;
    uint64_t checksum;

    enum save_origin origin;
    const char *metadata;         /* the script's, as the text of a JSON object; or NULL */
    uint64_t job, serial;         /* as in the job's resume state, once this save is in it */
    struct saved_file *handovers; /* the servers' state beside the tables, for their successors */
    int handover_count;

    struct saved_snapshot snapshot; /* in place of tables, if it has a `world_size` */
};

enum manifest_state {
    MANIFEST_GOOD,
    MANIFEST_ABSENT,
    MANIFEST_DAMAGED,
    MANIFEST_NEWER,
    MANIFEST_UNREADABLE, /* an I/O error; it may be intact */
};

/* `path` is a checkpoint's directory, or one of the manifests in it. */
enum manifest_state manifest_read(struct manifest *manifest, struct arena *arena, const char *path,
                                  struct error *error);
const char *manifest_dir(struct arena *arena, const char *path);
/* `name` is for messages. */
enum manifest_state manifest_parse(struct manifest *manifest, struct arena *arena, const char *text,
                                   const char *name, struct error *error);
const char *manifest_format(const struct manifest *manifest, struct arena *arena);

/* Fails for a manifest of the training state, which tables must neither load nor replace. */
bool manifest_check_is_of_tables(const struct manifest *manifest, struct error *error);
/* Its time, in the local zone. */
const char *manifest_date(const struct manifest *manifest, struct arena *arena);

const char *save_origin_name(enum save_origin origin);
/* NULL unless `text` is a JSON object. Takes NULL too. */
json_t *metadata_parse(const char *text);
bool metadata_check(const char *text, struct error *error);

/* NULL if there is none. */
const struct saved_table *manifest_find(const struct manifest *manifest, int table);
/* Whether the parts make up one table between them, with nothing twice. */
bool saved_table_is_complete(const struct saved_table *table);

void snapshot_id_fields(struct fields fields, struct snapshot_id *id);
/* The members "parts" and "handovers". */
void handovers_fields(struct fields *fields, struct saved_file **files, int *count);
void saved_parts_fields(struct fields *fields, struct saved_part **parts, int *count);

/* Returns the number in the name of a save's directory, or 0 for any other name. */
int save_dir_number(const char *name);
const char *save_dir_name(struct arena *arena, int number);
