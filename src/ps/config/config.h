/* The parameter server's table definitions, from opt_info's JSON or from a fleet_desc. */
#pragma once

#include "base/error.h"
#include "base/strlist.h"
#include "ps/rules/dense_rule.h"
#include "ps/rules/sparse_rule.h"

enum {
    MAX_TABLES = 4096,
    MAX_DIM = 65536,
    DEFAULT_PADDLE_SHARDS = 1000,
};

#define MAX_DENSE_SIZE INT32_MAX

enum table_kind {
    TABLE_SPARSE,
    TABLE_CTR, /* sparse, with shows, clicks, and an embedx that only frequent keys get */
    TABLE_DENSE,
};

/* Paddle's accessors differ in the columns of their text files, and the first has no slot. */
enum ctr_layout {
    CTR_FEATURE_VALUE,
    CTR_CLASSIC,
    CTR_UNIT,
};

struct ctr_config {
    enum ctr_layout layout;
    struct sparse_rule embedx_rule;
    bool scales_by_show;
    bool starts_at_zero; /* a new key's embed_w */
    double embedx_threshold;
    double nonclk_coeff, click_coeff;
    double base_threshold, delta_threshold, delta_keep_days;
    double show_click_decay_rate, delete_threshold, delete_after_unseen_days;
};

struct ctr_config ctr_config_defaults(enum ctr_layout layout, struct sparse_rule embedx_rule);

/* The accessor's numbers by Paddle's names. The list ends with a zeroed entry. */
extern const struct ctr_number {
    const char *name;
    size_t offset;
} ctr_numbers[];

static inline double *ctr_number_in(struct ctr_config *ctr, const struct ctr_number *number)
{
    return (double *)((char *)ctr + number->offset);
}

struct table_config {
    int id;
    enum table_kind kind;
    /* A row's weights, a CTR row's embedx, or a dense table's elements. The last may be 0, for the
     * model to decide. */
    size_t dim;
    uint64_t seed;
    struct sparse_rule rule; /* of a CTR table, that of embed_w */
    struct ctr_config ctr;
    struct dense_rule dense_rule;

    /* For Paddle's text layout. */
    int paddle_shards;
    bool paddle_compresses;
};

struct ps_config {
    struct table_config *tables;
    int table_count;
    struct strlist notices; /* about settings that have no effect here */
};

/* NULL if the table's hyperparameters are valid, or else what is wrong. */
const char *table_config_problem(const struct table_config *table);

/* Whether one can load the other's data: their rows are alike, though rates may differ. */
bool table_configs_match(const struct table_config *a, const struct table_config *b);

/* NULL if there is none. */
const struct table_config *config_find_table(const struct ps_config *config, int id);
