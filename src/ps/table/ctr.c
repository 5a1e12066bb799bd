#include "ps/table/ctr.h"

#include <string.h>

enum {
    PULLED_BEFORE_EMBEDX = 3
};

static float *embedx_at(const struct ctr_pool *pool, uint32_t number)
{
    return (float *)(pool->embedx.start + (number - 1) * pool->embedx_size);
}

static double score(const struct ctr_config *ctr, double show, double click)
{
    return (show - click) * ctr->nonclk_coeff + click * ctr->click_coeff;
}

static double score_of(const struct ctr_config *ctr, const struct sparse_row *row)
{
    return score(ctr, ctr_counters(row)->show, ctr_counters(row)->click);
}

size_t ctr_row_floats(const struct table_config *config)
{
    return sizeof(struct ctr_row) / sizeof(float) + sparse_rule_width(&config->rule, 1);
}

size_t ctr_embedx_bytes(const struct table_config *config)
{
    return sparse_rule_width(&config->ctr.embedx_rule, config->dim) * sizeof(float);
}

size_t ctr_pull_width(const struct table_config *config)
{
    return PULLED_BEFORE_EMBEDX + config->dim;
}

size_t ctr_push_width(const struct table_config *config)
{
    return (config->ctr.layout != CTR_FEATURE_VALUE) + ctr_pull_width(config);
}

void ctr_pool_init(struct ctr_pool *pool, const struct table_config *config)
{
    *pool = (struct ctr_pool){
        .config = config,
        .update_embed = sparse_rule_update(&config->rule, simd_best_level()),
        .update_embedx = sparse_rule_update(&config->ctr.embedx_rule, simd_best_level()),
        .embedx_size = ctr_embedx_bytes(config),
    };
}

void ctr_pool_free(struct ctr_pool *pool)
{
    pages_free(&pool->embedx);
    pool->used = pool->free_list = pool->count = 0;
}

bool ctr_pool_reserve(struct ctr_pool *pool, size_t more)
{
    return pages_reserve(&pool->embedx, (pool->count + more) * pool->embedx_size);
}

void ctr_create(const struct ctr_pool *pool, struct sparse_row *row)
{
    const struct table_config *config = pool->config;
    struct ctr_row *counters = ctr_counters(row);
    *counters = (struct ctr_row){.slot = -1};
    counters->embed[0] = 0;
    if (!config->ctr.starts_at_zero)
        sparse_rule_initial_weights(&config->rule,
                                    (struct row_origin){.seed = config->seed, .key = row->key},
                                    counters->embed, 1);
    sparse_rule_initial_state(&config->rule, counters->embed, 1);
}

void ctr_destroy(struct ctr_pool *pool, struct sparse_row *row)
{
    uint32_t number = ctr_counters(row)->embedx;
    if (!number)
        return;
    memcpy(embedx_at(pool, number), &pool->free_list, sizeof pool->free_list);
    pool->free_list = number;
    pool->count--;
}

float *ctr_embedx(const struct ctr_pool *pool, const struct sparse_row *row)
{
    return ctr_counters(row)->embedx ? embedx_at(pool, ctr_counters(row)->embedx) : NULL;
}

float *ctr_attach_embedx(struct ctr_pool *pool, struct sparse_row *row)
{
    uint32_t number = pool->free_list ? pool->free_list : ++pool->used;
    float *embedx = embedx_at(pool, number);
    if (pool->free_list)
        memcpy(&pool->free_list, embedx, sizeof pool->free_list);
    pool->count++;
    ctr_counters(row)->embedx = number;
    return embedx;
}

static void create_embedx(struct ctr_pool *pool, struct sparse_row *row)
{
    const struct table_config *config = pool->config;
    float *embedx = ctr_attach_embedx(pool, row);
    sparse_rule_initial_weights(
        &config->ctr.embedx_rule,
        (struct row_origin){.seed = config->seed, .key = row->key, .first_column = 1}, embedx,
        config->dim);
    sparse_rule_initial_state(&config->ctr.embedx_rule, embedx, config->dim);
}

void ctr_pull(const struct ctr_pool *pool, const struct sparse_row *row, float *values)
{
    const struct ctr_row *counters = ctr_counters(row);
    size_t bytes = pool->config->dim * sizeof(float);
    values[0] = (float)counters->show;
    values[1] = (float)counters->click;
    values[2] = counters->embed[0];
    if (counters->embedx)
        memcpy(values + PULLED_BEFORE_EMBEDX, embedx_at(pool, counters->embedx), bytes);
    else
        memset(values + PULLED_BEFORE_EMBEDX, 0, bytes);
}

void ctr_push(struct ctr_pool *pool, struct sparse_row *row, const float *pushed)
{
    const struct table_config *config = pool->config;
    const struct ctr_config *ctr = &config->ctr;
    struct ctr_row *counters = ctr_counters(row);
    if (ctr->layout != CTR_FEATURE_VALUE)
        counters->slot = *pushed++;
    float show = pushed[0];
    float click = pushed[1];
    counters->show += show;
    counters->click += click;
    counters->delta_score += (float)score(ctr, show, click);
    counters->unseen_days = 0;
    /* Dividing by a show of 0 would ruin the row permanently. */
    float scale = ctr->scales_by_show && show > 0 ? show : 1;
    pool->update_embed(&config->rule, counters->embed, pushed + 2, 1, scale);
    if (counters->embedx)
        pool->update_embedx(&ctr->embedx_rule, embedx_at(pool, counters->embedx),
                            pushed + PULLED_BEFORE_EMBEDX, config->dim, scale);
    else if (score_of(ctr, row) >= ctr->embedx_threshold)
        create_embedx(pool, row);
}

bool ctr_decay(const struct ctr_config *ctr, struct sparse_row *row)
{
    struct ctr_row *counters = ctr_counters(row);
    counters->show *= ctr->show_click_decay_rate;
    counters->click *= ctr->show_click_decay_rate;
    return score_of(ctr, row) >= ctr->delete_threshold &&
           counters->unseen_days <= ctr->delete_after_unseen_days;
}

bool ctr_is_saved(const struct ctr_config *ctr, const struct sparse_row *row, enum save_mode mode)
{
    const struct ctr_row *counters = ctr_counters(row);
    if (save_is_whole(mode))
        return true;
    return score_of(ctr, row) >= ctr->base_threshold &&
           counters->delta_score >= (mode == SAVE_DELTA ? ctr->delta_threshold : 0) &&
           counters->unseen_days <= ctr->delta_keep_days;
}
