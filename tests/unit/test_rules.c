/* The update rules, against their formulas in float64, and every SIMD variant that this CPU can run
 * against the baseline, bit for bit. It prints which variants those are. */
#include "testing.h"

#include "base/alloc.h"
#include "ps/rules/dense_rule.h"
#include "ps/rules/sparse_rule.h"
#include "ps/table/floats.h"

#include <math.h>
#include <string.h>

enum {
    MAX_WIDTH = 70,
    STEPS = 12,
};

#define assert_near(actual, expected) \
    assert_true(fabs((actual) - (expected)) <= 1e-6 + 1e-4 * fabs(expected))

TEST(paddles_rules_give_the_worked_values)
{
    static const double expected[][2] = {[SPARSE_NAIVE] = {-0.1, 0.3},
                                         [SPARSE_ADAGRAD] = {-0.046004, 0.13801},
                                         [SPARSE_STD_ADAGRAD] = {-0.049019, 0.13169},
                                         [SPARSE_ADAM] = {-0.002, 0.002}};
    for (enum sparse_rule_kind kind = SPARSE_NAIVE; kind <= SPARSE_ADAM; kind++) {
        struct sparse_rule rule = sparse_rule_defaults(kind);
        float row[8] = {0};
        sparse_rule_initial_state(&rule, row, 2);
        for (int step = 0; step < 2; step++)
            sparse_rule_update(&rule, simd_best_level())(&rule, row, (float[]){1, -3}, 2, 2);
        assert_near(row[0], expected[kind][0]);
        assert_near(row[1], expected[kind][1]);
    }
}

struct element {
    double weight, first, second;
};

static double adam_step(const struct sparse_rule *rule, struct element *at, double g, int step)
{
    double bias1 = 1 - pow(rule->beta1, step);
    double bias2 = 1 - pow(rule->beta2, step);
    at->first = rule->beta1 * at->first + (1.0 - rule->beta1) * g;
    at->second = rule->beta2 * at->second + (1.0 - rule->beta2) * g * g;
    if (rule->kind == SPARSE_ADAM)
        return sqrt(bias2) / bias1 * at->first / (sqrt(at->second) + rule->epsilon);
    return at->first / bias1 / (sqrt(at->second / bias2) + rule->epsilon);
}

static double ftrl_weight(const struct sparse_rule *rule, struct element *at, double g)
{
    at->first +=
        g - (sqrt(at->second + g * g) - sqrt(at->second)) / rule->learning_rate * at->weight;
    at->second += g * g;
    double excess = fmax(fabs(at->first) - rule->l1, 0);
    return -copysign(excess, at->first) /
           ((rule->beta1 + sqrt(at->second)) / rule->learning_rate + rule->l2);
}

static double next_weight(const struct sparse_rule *rule, struct element *at, double g, double show,
                          double shared_squares, int step)
{
    double old_squares = rule->kind == SPARSE_ADAGRAD ? shared_squares : at->second;
    switch (rule->kind) {
    case SPARSE_NAIVE:
        return at->weight - rule->learning_rate * g;
    case SPARSE_SUM:
        return at->weight + g;
    case SPARSE_ADAGRAD:
    case SPARSE_STD_ADAGRAD:
        at->second += g / show * g / show;
        return at->weight - rule->learning_rate * g / show *
                                sqrt(rule->initial_g2sum / (rule->initial_g2sum + old_squares));
    case SPARSE_TORCH_ADAGRAD:
        at->second += g * g;
        return at->weight -
               rule->learning_rate * g / (sqrt(rule->initial_g2sum + at->second) + rule->epsilon);
    case SPARSE_FTRL:
        return ftrl_weight(rule, at, g);
    default:
        return at->weight - rule->learning_rate * adam_step(rule, at, g, step);
    }
}

static void check_sparse(struct sparse_rule rule, size_t dim, uint64_t seed)
{
    float rows[SIMD_AVX512 + 1][3 * MAX_WIDTH + 3] = {0};
    struct element elements[MAX_WIDTH] = {0};
    size_t width = sparse_rule_width(&rule, dim);
    double shared_squares = 0;
    for (int level = 0; level <= SIMD_AVX512; level++) {
        sparse_rule_initial_weights(&rule, (struct row_origin){.seed = 1, .key = 2}, rows[level],
                                    dim);
        sparse_rule_initial_state(&rule, rows[level], dim);
    }
    for (size_t i = 0; i < dim; i++)
        elements[i].weight = rows[0][i];
    for (int step = 1; step <= STEPS; step++) {
        float gradient[MAX_WIDTH];
        float show = 1 + (float)pick(&seed, 3);
        double squares = 0;
        for (size_t i = 0; i < dim; i++) {
            gradient[i] = noise(&seed);
            double weight =
                next_weight(&rule, &elements[i], gradient[i], show, shared_squares, step);
            elements[i].weight = fmin(fmax(weight, rule.lowest), rule.highest);
            squares += pow((double)gradient[i] / show, 2);
        }
        shared_squares += squares / (double)dim;
        for (enum simd_level level = SIMD_BASELINE; level <= simd_best_level(); level++) {
            assert_true(level == SIMD_BASELINE ||
                        sparse_rule_update(&rule, level) != sparse_rule_update(&rule, level - 1));
            sparse_rule_update(&rule, level)(&rule, rows[level], gradient, dim, show);
            assert_memory_equal(rows[level], rows[0], sizeof rows[0]);
        }
        for (size_t i = 0; i < dim; i++)
            assert_near(rows[0][i], elements[i].weight);
        assert_true(rows[0][width] == 0);
    }
}

TEST(each_sparse_rule_follows_its_formula_with_the_same_bits_at_each_simd_level)
{
    for (enum sparse_rule_kind kind = SPARSE_NAIVE; kind < SPARSE_RULE_COUNT; kind++) {
        for (size_t dim = 1; dim <= MAX_WIDTH; dim++) {
            struct sparse_rule rule = sparse_rule_defaults(kind);
            rule.initial_range = 0.1F;
            rule.l1 = rule.l2 = 0.5F;
            rule.epsilon = 0.01F; /* large enough to tell the two Adams apart */
            rule.lowest = dim % 2 ? -0.08F : -INFINITY;
            rule.highest = dim % 2 ? 0.09F : INFINITY;
            check_sparse(rule, dim, dim);
        }
    }
}

static double next_dense_weight(const struct dense_rule *rule, struct element *at, double g,
                                int step)
{
    double steps = (1 - pow(rule->beta2, step)) / (1 - rule->beta2);
    at->first = rule->beta1 * at->first + (1 - rule->beta1) * g;
    at->second =
        rule->beta2 * at->second + (rule->kind == DENSE_ADAM ? 1 - rule->beta2 : 1) * g * g;
    switch (rule->kind) {
    case DENSE_SGD:
        return at->weight - rule->learning_rate * g;
    case DENSE_SUM:
        return at->weight + g;
    case DENSE_MOVING_AVERAGE:
        return at->first;
    case DENSE_ADAM_D2SUM:
        return at->weight -
               rule->learning_rate * at->first *
                   sqrt((steps + rule->epsilon * steps) / (at->second + rule->epsilon * steps));
    case DENSE_ADAM:
        return at->weight - rule->learning_rate * at->first / (1 - pow(rule->beta1, step)) /
                                (sqrt(at->second / (1 - pow(rule->beta2, step))) + rule->epsilon);
    default:
        return at->weight * rule->beta1 + g;
    }
}

static void check_dense_variants(enum dense_rule_kind kind, size_t count)
{
    struct dense_rule rule = {
        .kind = kind, .learning_rate = 0.1, .beta1 = 0.8, .beta2 = 0.95, .epsilon = 0.01};
    struct dense_progress progress = {.decayed_steps = 2, .beta1_power = 0.6, .beta2_power = 0.9};
    float results[SIMD_AVX512 + 1][3 * MAX_WIDTH] = {0};
    for (enum simd_level level = SIMD_BASELINE; level <= simd_best_level(); level++) {
        uint64_t seed = count;
        float gradient[MAX_WIDTH];
        /* A table that named one function twice would pass with a variant that never ran. */
        assert_true(level == SIMD_BASELINE || dense_rule_step(level) != dense_rule_step(level - 1));
        for (int step = 0; step < 3; step++) {
            for (size_t i = 0; i < count; i++)
                gradient[i] = (float)pick(&seed, 1000) / 7 - 70;
            struct dense_slice slice = {
                .count = count, .weights = results[level], .state = results[level] + count};
            dense_rule_step(level)(&rule, &progress, slice, gradient);
        }
        assert_memory_equal(results[level], results[0], sizeof *results);
    }
}

TEST(each_dense_rule_gives_the_same_bits_at_each_simd_level)
{
    for (enum dense_rule_kind kind = DENSE_SGD; kind < DENSE_RULE_COUNT; kind++)
        for (size_t count = 1; count <= MAX_WIDTH; count++)
            check_dense_variants(kind, count);
}

TEST(each_simd_level_finds_a_value_that_is_not_finite_at_any_index)
{
    float values[MAX_WIDTH] = {0};
    for (enum simd_level level = SIMD_BASELINE; level <= simd_best_level(); level++) {
        for (size_t count = 1; count <= MAX_WIDTH; count++) {
            for (size_t i = 0; i < MAX_WIDTH; i++) {
                values[i] = i % 2 ? NAN : -INFINITY;
                assert_int_equal(all_summable_at(level, values, count, 1), i >= count);
                values[i] = FLT_MAX;
                assert_true(all_summable_at(level, values, count, 1));
                assert_int_equal(all_summable_at(level, values, count, 2), i >= count);
                values[i] = 0;
            }
        }
    }
}

static uint64_t add_to_digest(uint64_t digest, const float *values, size_t count)
{
    const unsigned char *bytes = (const unsigned char *)values;
    for (size_t i = 0; i < count * sizeof *values; i++)
        digest = digest * 1000003 + bytes[i];
    return digest;
}

static uint64_t digest_of_sparse_rule(enum sparse_rule_kind kind, uint64_t seed)
{
    struct sparse_rule rule = sparse_rule_defaults(kind);
    float row[3 * MAX_WIDTH + 3], gradient[MAX_WIDTH];
    sparse_rule_initial_weights(&rule, (struct row_origin){.seed = 1, .key = 2}, row, MAX_WIDTH);
    sparse_rule_initial_state(&rule, row, MAX_WIDTH);
    for (int step = 0; step < STEPS; step++) {
        for (size_t i = 0; i < MAX_WIDTH; i++)
            gradient[i] = noise(&seed);
        sparse_rule_update(&rule, simd_best_level())(&rule, row, gradient, MAX_WIDTH, 3);
    }
    return add_to_digest(seed, row, sparse_rule_width(&rule, MAX_WIDTH));
}

static uint64_t digest_of_dense_rule(enum dense_rule_kind kind, uint64_t seed)
{
    struct dense_rule rule = {
        .kind = kind, .learning_rate = 0.1, .beta1 = 0.8, .beta2 = 0.95, .epsilon = 0.01};
    struct dense_progress progress = DENSE_START;
    float values[3 * MAX_WIDTH] = {0}, gradient[MAX_WIDTH];
    for (int step = 0; step < STEPS; step++) {
        for (size_t i = 0; i < MAX_WIDTH; i++)
            gradient[i] = noise(&seed);
        dense_rule_advance(&rule, &progress);
        dense_rule_update(&rule, &progress,
                          (struct dense_slice){
                              .count = MAX_WIDTH, .weights = values, .state = values + MAX_WIDTH},
                          gradient);
    }
    return add_to_digest(seed, values, (1 + dense_rule_state(&rule)) * MAX_WIDTH);
}

/* The digests are x86-64's. `make test-arm64` is held to them too. */
TEST(the_rules_give_the_same_bits_on_any_processor)
{
    uint64_t sparse = 1, dense = 1;
    for (enum sparse_rule_kind kind = SPARSE_NAIVE; kind < SPARSE_RULE_COUNT; kind++)
        sparse = digest_of_sparse_rule(kind, sparse);
    for (enum dense_rule_kind kind = DENSE_SGD; kind < DENSE_RULE_COUNT; kind++)
        dense = digest_of_dense_rule(kind, dense);
    assert_int_equal(sparse, 0x773c30e311077870);
    assert_int_equal(dense, 0xf37f2c85f1d681ac);
}

TEST(a_gradient_whose_square_overflows_leaves_a_row_finite)
{
    for (enum sparse_rule_kind kind = SPARSE_NAIVE; kind < SPARSE_RULE_COUNT; kind++) {
        struct sparse_rule rule = sparse_rule_defaults(kind);
        float row[5] = {0};
        sparse_rule_initial_state(&rule, row, 1);
        for (int step = 0; step < 3; step++)
            sparse_rule_update(&rule, simd_best_level())(&rule, row, &(float){1e25F}, 1, 1);
        for (size_t i = 0; i < sparse_rule_width(&rule, 1); i++)
            assert_true(isfinite(row[i]));
    }
}

TEST(each_dense_rule_follows_its_formula)
{
    for (enum dense_rule_kind kind = DENSE_SGD; kind < DENSE_RULE_COUNT; kind++) {
        struct dense_rule rule = {
            .kind = kind, .learning_rate = 0.1, .beta1 = 0.8, .beta2 = 0.95, .epsilon = 0.01};
        struct dense_progress progress = DENSE_START;
        struct element elements[MAX_WIDTH] = {0};
        float weights[MAX_WIDTH] = {0};
        float moments[2 * MAX_WIDTH + 1] = {0};
        uint64_t seed = kind;
        for (int step = 1; step <= STEPS; step++) {
            float gradient[MAX_WIDTH];
            for (int i = 0; i < MAX_WIDTH; i++) {
                gradient[i] = noise(&seed);
                elements[i].weight = next_dense_weight(&rule, &elements[i], gradient[i], step);
            }
            dense_rule_advance(&rule, &progress);
            dense_rule_update(
                &rule, &progress,
                (struct dense_slice){.count = MAX_WIDTH, .weights = weights, .state = moments},
                gradient);
            for (int i = 0; i < MAX_WIDTH; i++)
                assert_near(weights[i], elements[i].weight);
        }
        assert_true(moments[dense_rule_state(&rule) * MAX_WIDTH] == 0);
    }
}

TEST(a_summary_in_double_counts_on_where_a_float_stops)
{
    struct dense_rule rule = {.kind = DENSE_SUMMARY_DOUBLE, .beta1 = 1};
    float weight = 0x1p25F;
    float lost = 0;
    for (int i = 0; i < 1000; i++)
        dense_rule_update(&rule, &DENSE_START,
                          (struct dense_slice){.count = 1, .weights = &weight, .state = &lost},
                          &(float){1});
    assert_true(weight == 0x1p25F + 1000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(paddles_rules_give_the_worked_values),
        cmocka_unit_test(
            each_sparse_rule_follows_its_formula_with_the_same_bits_at_each_simd_level),
        cmocka_unit_test(each_dense_rule_gives_the_same_bits_at_each_simd_level),
        cmocka_unit_test(each_simd_level_finds_a_value_that_is_not_finite_at_any_index),
        cmocka_unit_test(the_rules_give_the_same_bits_on_any_processor),
        cmocka_unit_test(a_gradient_whose_square_overflows_leaves_a_row_finite),
        cmocka_unit_test(each_dense_rule_follows_its_formula),
        cmocka_unit_test(a_summary_in_double_counts_on_where_a_float_stops),
    };
    static const char *const names[] = {"baseline", "AVX2", "AVX-512"};
    for (enum simd_level level = SIMD_BASELINE; level < COUNT_OF(names); level++)
        print_message("SIMD variant %s: %s\n", names[level],
                      level <= simd_best_level() ? "tested"
                                                 : "not tested, since this CPU lacks it");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
