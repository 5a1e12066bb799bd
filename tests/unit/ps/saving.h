/* One table, split into the partitions of some servers, which is trained, saved and loaded with no
 * sockets. Whatever fails leaves its reason in `error`. */
#pragma once

#include "ps/checkpoint/manifest.h"

enum {
    SPLIT_SERVERS = 3,
    SPLIT_PARTITIONS = 12,
};

extern struct arena arena;
extern struct error error;

/* Each server's number of threads, up to the first 0. */
struct threads {
    size_t per_server[SPLIT_SERVERS];
};

struct split_table {
    const struct table_config *table;
    size_t count;
    struct partition partitions[SPLIT_PARTITIONS];
    struct sparse_table sparse[SPLIT_PARTITIONS];
    struct dense_table parts[SPLIT_PARTITIONS];
};

struct table_config sparse_config(enum sparse_rule_kind rule, size_t dim);
/* Some keys earn their embedx in a round of training, and a shrink drops some. */
struct table_config ctr_table_config(enum ctr_layout layout, enum sparse_rule_kind rule,
                                     enum sparse_rule_kind embedx_rule);
struct table_config dense_config(enum dense_rule_kind rule, size_t size);

struct split_table split_new(const struct table_config *table, struct threads threads,
                             struct table_limit limit);
void split_free(struct split_table *split);

struct sparse_table *split_shard(struct split_table *split, uint64_t key);
/* NULL if there is none. */
struct sparse_row *split_row(struct split_table *split, uint64_t key);
size_t split_rows(const struct split_table *split);
void split_push(struct split_table *split, uint64_t key, const float *gradient);
/* So many pushes to keys among the first 1000, or one step of a dense table. The seed decides all.
 */
void split_train(struct split_table *split, uint64_t seed, int pushes);

struct save {
    enum save_mode mode;
    bool is_incremental;
    int keep;
    bool is_abandoned; /* with its files written, and no manifest */
};

/* Returns what was written, in `arena`. */
const struct saved_table *split_save(struct split_table *split, const char *path, struct save save);
bool split_load(struct split_table *split, const char *path);

/* Bit for bit, with the rules' state. */
void expect_same(struct split_table *expected, struct split_table *actual);
void expect_to_load_as(struct split_table *expected, const char *path, struct threads threads);
