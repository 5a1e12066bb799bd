#include "ps/config/config.h"

#include <math.h>

#define NUMBER(field)                                                \
    {                                                                \
        .name = #field, .offset = offsetof(struct ctr_config, field) \
    }

const struct ctr_number ctr_numbers[] = {
    NUMBER(nonclk_coeff),
    NUMBER(click_coeff),
    NUMBER(base_threshold),
    NUMBER(delta_threshold),
    NUMBER(delta_keep_days),
    NUMBER(show_click_decay_rate),
    NUMBER(delete_threshold),
    NUMBER(delete_after_unseen_days),
    {0},
};

struct ctr_config ctr_config_defaults(enum ctr_layout layout, struct sparse_rule embedx_rule)
{
    return (struct ctr_config){
        .layout = layout,
        .embedx_rule = embedx_rule,
        .scales_by_show = true,
        .starts_at_zero = true,
        .embedx_threshold = 10,
        .nonclk_coeff = 0.1,
        .click_coeff = 1,
        .base_threshold = 1.5,
        .delta_threshold = 0.25,
        .delta_keep_days = 16,
        .show_click_decay_rate = 0.98,
        .delete_threshold = 0.8,
        .delete_after_unseen_days = 30,
    };
}

static bool is_decay(double rate)
{
    return rate >= 0 && rate < 1;
}

static bool is_non_negative(double value)
{
    return value >= 0 && isfinite(value);
}

/* Each of these would put a NaN into some row, from which it never recovers. */
static const char *sparse_problem(const struct sparse_rule *rule)
{
    bool is_adagrad = rule->kind == SPARSE_ADAGRAD || rule->kind == SPARSE_STD_ADAGRAD;
    if (!is_non_negative(rule->learning_rate) ||
        (rule->kind == SPARSE_FTRL && rule->learning_rate == 0))
        return "its learning_rate must be a finite number that is not negative, and for ftrl not 0";
    if (!is_non_negative(rule->initial_range))
        return "its initial_range must be a finite number that is not negative";
    if (!(rule->lowest <= rule->highest) || rule->lowest == INFINITY || rule->highest == -INFINITY)
        return "its weight_bounds must be the lowest weight and then the highest";
    if (!is_non_negative(rule->initial_g2sum) || (is_adagrad && rule->initial_g2sum == 0))
        return "its initial_g2sum must be above 0";
    if (sparse_rule_is_adam(rule->kind) && !(is_decay(rule->beta1) && is_decay(rule->beta2)))
        return "its decay rates must be at least 0 and below 1";
    if (!is_non_negative(rule->epsilon) || rule->epsilon == 0)
        return "its epsilon must be above 0";
    if (!is_non_negative(rule->l1) || !is_non_negative(rule->l2) || !is_non_negative(rule->beta1))
        return "its l1, l2 and beta must not be negative";
    return NULL;
}

static const char *dense_problem(const struct dense_rule *rule)
{
    bool is_adam = rule->kind == DENSE_ADAM || rule->kind == DENSE_ADAM_D2SUM;
    if (!is_non_negative(rule->learning_rate))
        return "its learning_rate must be a finite number that is not negative";
    if (rule->kind == DENSE_ADAM
            ? !is_decay(rule->beta1) || !is_decay(rule->beta2)
            : !(rule->beta1 >= 0 && rule->beta1 <= 1 && rule->beta2 >= 0 && rule->beta2 <= 1))
        return "its decay rates must be between 0 and 1";
    return is_adam && !(is_non_negative(rule->epsilon) && (float)rule->epsilon > 0)
               ? "its epsilon must be above 0"
               : NULL;
}

static const char *ctr_problem(const struct ctr_config *ctr)
{
    if (!isfinite(ctr->nonclk_coeff) || !isfinite(ctr->click_coeff))
        return "its nonclk_coeff and click_coeff must be finite";
    if (!(ctr->show_click_decay_rate >= 0 && ctr->show_click_decay_rate <= 1))
        return "its show_click_decay_rate must be between 0 and 1";
    return sparse_problem(&ctr->embedx_rule);
}

const char *table_config_problem(const struct table_config *table)
{
    if (table->kind == TABLE_DENSE)
        return table->dim > MAX_DENSE_SIZE ? "it has more than 2,147,483,647 elements"
                                           : dense_problem(&table->dense_rule);
    if (table->dim < 1 || table->dim > MAX_DIM)
        return "its rows must have from 1 to 65,536 weights";
    const char *problem = sparse_problem(&table->rule);
    return problem || table->kind == TABLE_SPARSE ? problem : ctr_problem(&table->ctr);
}

bool table_configs_match(const struct table_config *a, const struct table_config *b)
{
    if (a->kind == TABLE_DENSE || a->kind != b->kind)
        return a->kind == b->kind && a->dense_rule.kind == b->dense_rule.kind;
    return a->dim == b->dim && a->rule.kind == b->rule.kind &&
           (a->kind == TABLE_SPARSE || a->ctr.embedx_rule.kind == b->ctr.embedx_rule.kind);
}

const struct table_config *config_find_table(const struct ps_config *config, int id)
{
    for (int i = 0; i < config->table_count; i++)
        if (config->tables[i].id == id)
            return &config->tables[i];
    return NULL;
}
