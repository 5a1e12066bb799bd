/* The rows of a click-through-rate table, as Paddle's CTR accessors define them. A key has counters
 * and one weight from its first push on. It gets its embedding, the embedx, only once its score
 * reaches a threshold. Most keys never do, so the embedx are in a pool of their own.
 *
 *   pulled:  show click embed_w embedx...
 *   pushed:  slot show click embed_g embedx_g...    (with no slot in the FeatureValue layout) */
#pragma once

#include "ps/config/config.h"
#include "ps/table/hash_table.h"

typedef double packed_double __attribute__((aligned(4)));

struct ctr_row {
    packed_double show, click; /* a float would stop counting at 2^24 */
    float slot;
    float delta_score;
    uint32_t unseen_days;
    uint32_t embedx; /* its number + 1, or 0 */
    float embed[];   /* the weight and its rule's state */
} __attribute__((may_alias));

static inline struct ctr_row *ctr_counters(const struct sparse_row *row)
{
    return (struct ctr_row *)row->values;
}

/* The pool of embedx. */
struct ctr_pool {
    const struct table_config *config;
    sparse_update *update_embed, *update_embedx;
    size_t embedx_size;
    struct pages embedx;
    uint32_t used;      /* the highest number that was ever allocated */
    uint32_t free_list; /* the head of the free list, as a number + 1; or 0 */
    uint32_t count;
};

size_t ctr_row_floats(const struct table_config *config);
size_t ctr_embedx_bytes(const struct table_config *config);
size_t ctr_pull_width(const struct table_config *config);
size_t ctr_push_width(const struct table_config *config);

void ctr_pool_init(struct ctr_pool *pool, const struct table_config *config);
/* Leaves it empty. */
void ctr_pool_free(struct ctr_pool *pool);
/* Makes room for `more` embedx. */
bool ctr_pool_reserve(struct ctr_pool *pool, size_t more);

void ctr_create(const struct ctr_pool *pool, struct sparse_row *row);
void ctr_destroy(struct ctr_pool *pool, struct sparse_row *row);
/* NULL if the row has none. */
float *ctr_embedx(const struct ctr_pool *pool, const struct sparse_row *row);
/* For a row that has none, with room reserved. The values are not set. */
float *ctr_attach_embedx(struct ctr_pool *pool, struct sparse_row *row);
void ctr_pull(const struct ctr_pool *pool, const struct sparse_row *row, float *values);
void ctr_push(struct ctr_pool *pool, struct sparse_row *row, const float *pushed);

/* Decays the row's counters, and returns whether to keep it. */
bool ctr_decay(const struct ctr_config *ctr, struct sparse_row *row);

enum save_mode {
    SAVE_CHECKPOINT,
    SAVE_DELTA,
    SAVE_BASE,
    SAVE_END_OF_DAY,
};

/* The other two modes leave out the CTR rows with low scores. */
static inline bool save_is_whole(enum save_mode mode)
{
    return mode == SAVE_CHECKPOINT || mode == SAVE_END_OF_DAY;
}

bool ctr_is_saved(const struct ctr_config *ctr, const struct sparse_row *row, enum save_mode mode);
