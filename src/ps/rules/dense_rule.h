/* Optimisers for dense tables: how the weights change with a gradient. */
#pragma once

#include "ps/rules/simd.h"

#include <stddef.h>

enum dense_rule_kind {
    DENSE_SGD,
    DENSE_SUM,
    DENSE_SUMMARY,        /* a decaying sum, for data-norm statistics */
    DENSE_SUMMARY_DOUBLE, /* the same, carried in float64 */
    DENSE_MOVING_AVERAGE,
    DENSE_ADAM_D2SUM, /* what a fleet_desc calls adam */
    DENSE_ADAM,       /* the textbook's */
    DENSE_RULE_COUNT,
};

struct dense_rule {
    enum dense_rule_kind kind;
    double learning_rate;
    double beta1; /* the decay of the momentum, or of a summary or an average */
    double beta2; /* that of the squares */
    double epsilon;
};

const char *dense_rule_name(enum dense_rule_kind kind);
struct dense_rule dense_rule_defaults(enum dense_rule_kind kind);

/* All elements have had the same number of steps, so what depends only on that is kept once. */
struct dense_progress {
    double decayed_steps;
    double beta1_power, beta2_power;
};

#define DENSE_START ((struct dense_progress){.beta1_power = 1, .beta2_power = 1})

/* Consecutive elements of a table. The optimiser state starts as zeros. */
struct dense_slice {
    size_t count;
    float *weights;
    float *state; /* dense_rule_state() floats for each element, one kind after another */
};

size_t dense_rule_state(const struct dense_rule *rule);

/* Call it once for each step, and then update each slice. */
void dense_rule_advance(const struct dense_rule *rule, struct dense_progress *progress);
typedef void dense_step(const struct dense_rule *rule, const struct dense_progress *progress,
                        struct dense_slice slice, const float *gradient);
dense_step dense_rule_update;

/* The variant that dense_rule_update() runs at `level`. All give the same bits. */
dense_step *dense_rule_step(enum simd_level level);
