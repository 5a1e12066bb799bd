#include "ps/rules/dense_rule.h"

#include <math.h>

const char *dense_rule_name(enum dense_rule_kind kind)
{
    static const char *const names[DENSE_RULE_COUNT] = {
        [DENSE_SGD] = "sgd",
        [DENSE_SUM] = "sum",
        [DENSE_SUMMARY] = "summary",
        [DENSE_SUMMARY_DOUBLE] = "summarydouble",
        [DENSE_MOVING_AVERAGE] = "moving_average",
        [DENSE_ADAM_D2SUM] = "adam_d2sum",
        [DENSE_ADAM] = "adam",
    };
    return names[kind];
}

struct dense_rule dense_rule_defaults(enum dense_rule_kind kind)
{
    if (kind == DENSE_ADAM_D2SUM)
        return (struct dense_rule){
            .kind = kind, .learning_rate = 5e-6, .beta1 = 0.99, .beta2 = 0.9999, .epsilon = 1e-8};
    if (kind == DENSE_ADAM)
        return (struct dense_rule){
            .kind = kind, .learning_rate = 0.001, .beta1 = 0.9, .beta2 = 0.999, .epsilon = 1e-8};
    return (struct dense_rule){.kind = kind,
                               .learning_rate = 0.0002,
                               .beta1 = kind == DENSE_MOVING_AVERAGE ? 0 : 0.999999};
}

size_t dense_rule_state(const struct dense_rule *rule)
{
    if (rule->kind == DENSE_ADAM_D2SUM || rule->kind == DENSE_ADAM)
        return 2;
    return rule->kind == DENSE_SUMMARY_DOUBLE;
}

void dense_rule_advance(const struct dense_rule *rule, struct dense_progress *progress)
{
    progress->decayed_steps = rule->beta2 * progress->decayed_steps + 1;
    progress->beta1_power *= rule->beta1;
    progress->beta2_power *= rule->beta2;
}

INLINED void blend(struct dense_slice slice, float old_factor, const float *gradient,
                   float gradient_factor)
{
    for (size_t i = 0; i < slice.count; i++)
        slice.weights[i] = old_factor * slice.weights[i] + gradient_factor * gradient[i];
}

/* The state holds the weight's rounding error, so that the weights stay floats for all readers. */
INLINED void summarise_in_double(double decay, struct dense_slice slice, const float *gradient)
{
    for (size_t i = 0; i < slice.count; i++) {
        double sum = ((double)slice.weights[i] + slice.state[i]) * decay + gradient[i];
        slice.weights[i] = (float)sum;
        slice.state[i] = (float)(sum - slice.weights[i]);
    }
}

INLINED void step_d2sum(const struct dense_rule *rule, double steps, struct dense_slice slice,
                        const float *gradient)
{
    float *squares = slice.state;
    float *momentum = slice.state + slice.count;
    float floor = (float)(rule->epsilon * steps);
    float scale = (float)steps + floor;
    for (size_t i = 0; i < slice.count; i++) {
        squares[i] = saturate((float)rule->beta2 * squares[i] + gradient[i] * gradient[i]);
        momentum[i] = (float)rule->beta1 * momentum[i] + (float)(1 - rule->beta1) * gradient[i];
        slice.weights[i] -=
            (float)rule->learning_rate * momentum[i] * sqrtf(scale / (squares[i] + floor));
    }
}

INLINED void step_adam(const struct dense_rule *rule, const struct dense_progress *progress,
                       struct dense_slice slice, const float *gradient)
{
    float *first = slice.state;
    float *second = slice.state + slice.count;
    double correction = sqrt(1 - progress->beta2_power);
    float rate = (float)(rule->learning_rate * correction / (1 - progress->beta1_power));
    float epsilon = (float)(rule->epsilon * correction);
    for (size_t i = 0; i < slice.count; i++) {
        first[i] = (float)rule->beta1 * first[i] + (float)(1 - rule->beta1) * gradient[i];
        second[i] = saturate((float)rule->beta2 * second[i] +
                             (float)(1 - rule->beta2) * gradient[i] * gradient[i]);
        slice.weights[i] -= rate * first[i] / (sqrtf(second[i]) + epsilon);
    }
}

INLINED void step(const struct dense_rule *rule, const struct dense_progress *progress,
                  struct dense_slice slice, const float *gradient)
{
    switch (rule->kind) {
    case DENSE_SGD:
        blend(slice, 1, gradient, (float)-rule->learning_rate);
        break;
    case DENSE_SUMMARY:
        blend(slice, (float)rule->beta1, gradient, 1);
        break;
    case DENSE_SUMMARY_DOUBLE:
        summarise_in_double(rule->beta1, slice, gradient);
        break;
    case DENSE_MOVING_AVERAGE:
        blend(slice, (float)rule->beta1, gradient, (float)(1 - rule->beta1));
        break;
    case DENSE_ADAM_D2SUM:
        step_d2sum(rule, progress->decayed_steps, slice, gradient);
        break;
    case DENSE_ADAM:
        step_adam(rule, progress, slice, gradient);
        break;
    default:
        blend(slice, 1, gradient, 1);
    }
}

#define COMPILE(name, level, attributes)                                                   \
    attributes static void name##_##level(const struct dense_rule *rule,                   \
                                          const struct dense_progress *progress,           \
                                          struct dense_slice slice, const float *gradient) \
    {                                                                                      \
        name(rule, progress, slice, gradient);                                             \
    }

COMPILE_FOR_EACH_LEVEL(dense_step, step)

dense_step *dense_rule_step(enum simd_level level)
{
    return step_by_level[level];
}

void dense_rule_update(const struct dense_rule *rule, const struct dense_progress *progress,
                       struct dense_slice slice, const float *gradient)
{
    dense_rule_step(simd_best_level())(rule, progress, slice, gradient);
}
