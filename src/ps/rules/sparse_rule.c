#include "ps/rules/sparse_rule.h"

#include "ps/rules/keys.h"

#include <math.h>

const char *sparse_rule_name(enum sparse_rule_kind kind)
{
    static const char *const names[SPARSE_RULE_COUNT] = {
        [SPARSE_NAIVE] = "naive",
        [SPARSE_ADAGRAD] = "adagrad",
        [SPARSE_STD_ADAGRAD] = "std_adagrad",
        [SPARSE_ADAM] = "adam",
        [SPARSE_TORCH_ADAGRAD] = "torch_adagrad",
        [SPARSE_TEXTBOOK_ADAM] = "textbook_adam",
        [SPARSE_FTRL] = "ftrl",
        [SPARSE_SUM] = "sum",
    };
    return names[kind];
}

struct sparse_rule sparse_rule_defaults(enum sparse_rule_kind kind)
{
    return (struct sparse_rule){
        .kind = kind,
        .learning_rate = sparse_rule_is_adam(kind) ? 0.001F : 0.05F,
        .initial_range = 0.0001F,
        .lowest = -INFINITY,
        .highest = INFINITY,
        .initial_g2sum = kind == SPARSE_ADAGRAD || kind == SPARSE_STD_ADAGRAD ? 3 : 0,
        .beta1 = kind == SPARSE_FTRL ? 1 : 0.9F,
        .beta2 = 0.999F,
        .epsilon = kind == SPARSE_TORCH_ADAGRAD ? 1e-10F : 1e-8F,
    };
}

size_t sparse_rule_width(const struct sparse_rule *rule, size_t dim)
{
    switch (rule->kind) {
    case SPARSE_ADAGRAD:
        return dim + 1;
    case SPARSE_STD_ADAGRAD:
    case SPARSE_TORCH_ADAGRAD:
        return 2 * dim;
    case SPARSE_FTRL:
        return 3 * dim;
    case SPARSE_ADAM:
    case SPARSE_TEXTBOOK_ADAM:
        return 3 * dim + 2;
    default:
        return dim;
    }
}

void sparse_rule_initial_weights(const struct sparse_rule *rule, struct row_origin origin,
                                 float *weights, size_t dim)
{
    uint64_t source = key_random_state(origin.seed, origin.key);
    for (uint32_t i = 0; i < dim; i++) /* adding 0 turns the -0 of an empty range into 0 */
        weights[i] = sparse_rule_bound(
            rule, rule->initial_range * key_random_float(source, origin.first_column + i) + 0);
}

void sparse_rule_initial_state(const struct sparse_rule *rule, float *row, size_t dim)
{
    size_t width = sparse_rule_width(rule, dim);
    for (size_t i = dim; i < width; i++)
        row[i] = rule->kind == SPARSE_TORCH_ADAGRAD ? rule->initial_g2sum : 0;
    if (sparse_rule_is_adam(rule->kind)) {
        row[width - 2] = rule->beta1;
        row[width - 1] = rule->beta2;
    }
}

/* Each update is written once and compiled for each SIMD level. The build forbids fused
 * multiply-adds, and sums use a fixed number of lanes, so the vector width changes no result. */
#define STEP(name)                                                  \
    INLINED void name(struct sparse_rule rule, float *restrict row, \
                      const float *restrict gradient, size_t dim,   \
                      float show __attribute__((unused)))

enum {
    LANES = 8
};

typedef double four_doubles __attribute__((vector_size(4 * sizeof(double))));

STEP(naive)
{
    for (size_t i = 0; i < dim; i++)
        row[i] = sparse_rule_bound(&rule, row[i] - rule.learning_rate * gradient[i]);
}

STEP(sum)
{
    for (size_t i = 0; i < dim; i++)
        row[i] = sparse_rule_bound(&rule, row[i] + gradient[i]);
}

INLINED double sum_of_squares(const float *values, size_t count)
{
    four_doubles low = {0};
    four_doubles high = {0};
    size_t i = 0;
    for (; i + LANES <= count; i += LANES) {
        const float *at = values + i;
        four_doubles first = {at[0], at[1], at[2], at[3]};
        four_doubles second = {at[4], at[5], at[6], at[7]};
        low += first * first;
        high += second * second;
    }
    double rest = 0;
    for (; i < count; i++)
        rest += (double)values[i] * values[i];
    low += high;
    return (low[0] + low[2]) + (low[1] + low[3]) + rest;
}

STEP(adagrad)
{
    float rate =
        rule.learning_rate / show * sqrtf(rule.initial_g2sum / (rule.initial_g2sum + row[dim]));
    for (size_t i = 0; i < dim; i++)
        row[i] = sparse_rule_bound(&rule, row[i] - rate * gradient[i]);
    double squares = row[dim] + sum_of_squares(gradient, dim) / ((double)show * show * (double)dim);
    row[dim] = squares < FLT_MAX ? (float)squares : FLT_MAX;
}

STEP(std_adagrad)
{
    float *restrict squares = row + dim;
    for (size_t i = 0; i < dim; i++) {
        float mean = gradient[i] / show;
        float damping = sqrtf(rule.initial_g2sum / (rule.initial_g2sum + squares[i]));
        row[i] = sparse_rule_bound(&rule, row[i] - rule.learning_rate * mean * damping);
        squares[i] = saturate(squares[i] + mean * mean);
    }
}

STEP(torch_adagrad)
{
    float *restrict squares = row + dim;
    for (size_t i = 0; i < dim; i++) {
        squares[i] = saturate(squares[i] + gradient[i] * gradient[i]);
        row[i] = sparse_rule_bound(&rule, row[i] - rule.learning_rate * gradient[i] /
                                                       (sqrtf(squares[i]) + rule.epsilon));
    }
}

/* The state is the two moments, and then beta1 and beta2 to the power of the next step's number. */
STEP(adam)
{
    float *restrict first = row + dim;
    float *restrict second = row + 2 * dim;
    float *powers = row + 3 * dim;
    float correction = sqrtf(1 - powers[1]);
    float rate = rule.learning_rate * correction / (1 - powers[0]);
    float epsilon = rule.kind == SPARSE_TEXTBOOK_ADAM ? rule.epsilon * correction : rule.epsilon;
    for (size_t i = 0; i < dim; i++) {
        first[i] = rule.beta1 * first[i] + (1 - rule.beta1) * gradient[i];
        second[i] = saturate(rule.beta2 * second[i] + (1 - rule.beta2) * gradient[i] * gradient[i]);
        row[i] = sparse_rule_bound(&rule, row[i] - rate * first[i] / (sqrtf(second[i]) + epsilon));
    }
    /* They would otherwise end as denormal numbers, which are slow, and stay there. */
    powers[0] = powers[0] > 1e-20F ? powers[0] * rule.beta1 : 0;
    powers[1] = powers[1] > 1e-20F ? powers[1] * rule.beta2 : 0;
}

/* FTRL-Proximal. A weight follows from its linear term and its sum of squares. */
STEP(ftrl)
{
    float *restrict linear = row + dim;
    float *restrict squares = row + 2 * dim;
    for (size_t i = 0; i < dim; i++) {
        float old_root = sqrtf(squares[i]);
        squares[i] = saturate(squares[i] + gradient[i] * gradient[i]);
        float root = sqrtf(squares[i]);
        linear[i] += gradient[i] - (root - old_root) / rule.learning_rate * row[i];
        float shrunk = copysignf(rule.l1, linear[i]) - linear[i];
        float weight = shrunk / ((rule.beta1 + root) / rule.learning_rate + rule.l2);
        row[i] = sparse_rule_bound(&rule, fabsf(linear[i]) > rule.l1 ? weight : 0);
    }
}

/* Common widths get unrolled copies: setting up a general loop costs as much as running it. */
#define COMPILE(step, level, attributes)                                                 \
    attributes static void step##_##level(const struct sparse_rule *rule, float *row,    \
                                          const float *gradient, size_t dim, float show) \
    {                                                                                    \
        if (dim == 16)                                                                   \
            step(*rule, row, gradient, 16, show);                                        \
        else if (dim == 8)                                                               \
            step(*rule, row, gradient, 8, show);                                         \
        else                                                                             \
            step(*rule, row, gradient, dim, show);                                       \
    }

COMPILE_FOR_EACH_LEVEL(sparse_update, naive)
COMPILE_FOR_EACH_LEVEL(sparse_update, sum)
COMPILE_FOR_EACH_LEVEL(sparse_update, adagrad)
COMPILE_FOR_EACH_LEVEL(sparse_update, std_adagrad)
COMPILE_FOR_EACH_LEVEL(sparse_update, torch_adagrad)
COMPILE_FOR_EACH_LEVEL(sparse_update, adam)
COMPILE_FOR_EACH_LEVEL(sparse_update, ftrl)

sparse_update *sparse_rule_update(const struct sparse_rule *rule, enum simd_level level)
{
    static sparse_update *const *const by_kind[SPARSE_RULE_COUNT] = {
        [SPARSE_NAIVE] = naive_by_level,
        [SPARSE_ADAGRAD] = adagrad_by_level,
        [SPARSE_STD_ADAGRAD] = std_adagrad_by_level,
        [SPARSE_ADAM] = adam_by_level,
        [SPARSE_TORCH_ADAGRAD] = torch_adagrad_by_level,
        [SPARSE_TEXTBOOK_ADAM] = adam_by_level,
        [SPARSE_FTRL] = ftrl_by_level,
        [SPARSE_SUM] = sum_by_level,
    };
    return by_kind[rule->kind][level];
}
