/* Optimisers for sparse tables: how one row's weights change with a gradient.
 *
 * A row is its weights, followed by the optimiser's state. */
#pragma once

#include "ps/rules/simd.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum sparse_rule_kind {
    SPARSE_NAIVE,
    SPARSE_ADAGRAD,       /* Paddle's, with one sum of squares for the row */
    SPARSE_STD_ADAGRAD,   /* Paddle's, with one for each weight */
    SPARSE_ADAM,          /* Paddle's, whose epsilon is not corrected for bias */
    SPARSE_TORCH_ADAGRAD, /* PyTorch's */
    SPARSE_TEXTBOOK_ADAM,
    SPARSE_FTRL,
    SPARSE_SUM, /* adds what it is given, as geo training needs */
    SPARSE_RULE_COUNT,
};

struct sparse_rule {
    enum sparse_rule_kind kind;
    float learning_rate;
    float initial_range;
    float lowest, highest; /* of a weight */
    float initial_g2sum;
    float beta1, beta2; /* of Adam; FTRL has the first as its beta */
    float epsilon;
    float l1, l2;
};

static inline bool sparse_rule_is_adam(enum sparse_rule_kind kind)
{
    return kind == SPARSE_ADAM || kind == SPARSE_TEXTBOOK_ADAM;
}

const char *sparse_rule_name(enum sparse_rule_kind kind);
struct sparse_rule sparse_rule_defaults(enum sparse_rule_kind kind);

static inline __attribute__((always_inline)) float sparse_rule_bound(const struct sparse_rule *rule,
                                                                     float weight)
{
    weight = weight < rule->lowest ? rule->lowest : weight;
    return weight > rule->highest ? rule->highest : weight;
}

/* The number of floats in a row of `dim` weights. */
size_t sparse_rule_width(const struct sparse_rule *rule, size_t dim);

struct row_origin {
    uint64_t seed;
    uint64_t key;
    uint32_t first_column; /* so that two parts of one row differ */
};

void sparse_rule_initial_weights(const struct sparse_rule *rule, struct row_origin origin,
                                 float *weights, size_t dim);
/* Sets the state that follows the weights. */
void sparse_rule_initial_state(const struct sparse_rule *rule, float *row, size_t dim);

/* `show`, above 0, is the number of examples in the gradient. Only Paddle's AdaGrads divide by it.
 */
typedef void sparse_update(const struct sparse_rule *rule, float *row, const float *gradient,
                           size_t dim, float show);

/* The variants for all levels give the same bits, so a job's result does not depend on the CPU. */
sparse_update *sparse_rule_update(const struct sparse_rule *rule, enum simd_level level);
