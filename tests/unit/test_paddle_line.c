/* Lines of Paddle's text checkpoints. */
#include "ps/saving.h"
#include "testing.h"

#include "ps/convert/paddle_line.h"

#include <float.h>
#include <math.h>

enum {
    MAX_FLOATS = 64
};

static struct table_config table;

static struct row_record *new_record(void)
{
    return arena_alloc(&arena, record_max_size(&table), 1);
}

static const char *format_row(const struct row_record *record)
{
    struct buffer text = {0};
    paddle_format_row(&table, record, &text);
    return buffer_finish(&text, &arena);
}

static const char *format_element(const struct dense_progress *progress, const float *record)
{
    struct buffer text = {0};
    paddle_format_element(&table, progress, record, &text);
    return buffer_finish(&text, &arena);
}

/* The line must stand for a row with these values, whatever its order. */
static void expect_ctr_columns(enum ctr_layout layout, const char *line, bool has_embedx)
{
    table = ctr_table_config(layout, SPARSE_ADAGRAD, SPARSE_ADAGRAD);
    struct row_record *record = new_record();
    const struct ctr_row *row = (const struct ctr_row *)record->values;
    assert_int_equal(paddle_parse_row(&table, line, record, &error),
                     (has_embedx ? record_max_size : record_min_size)(&table));
    assert_true(record->key == 77 && row->slot == (layout == CTR_FEATURE_VALUE ? -1 : 1));
    assert_true(row->unseen_days == 2 && row->delta_score == 3 && row->show == 4 &&
                row->click == 5 && row->embedx == has_embedx);
    assert_memory_equal(row->embed, ((float[]){6, 7, 8, 9, 10, 11}),
                        (has_embedx ? 6 : 2) * sizeof(float));
    assert_string_equal(format_row(record), line);
    arena_free(&arena);
}

TEST(each_accessor_has_paddles_order_of_columns)
{
    expect_ctr_columns(CTR_UNIT, "77 1 2 3 4 5 6 7\n", false);
    expect_ctr_columns(CTR_UNIT, "77 1 2 3 4 5 6 7 8 9 10 11\n", true);
    expect_ctr_columns(CTR_CLASSIC, "77 2 3 4 5 6 7 1\n", false);
    expect_ctr_columns(CTR_CLASSIC, "77 2 3 4 5 6 7 1 11 8 9 10\n", true);
    expect_ctr_columns(CTR_FEATURE_VALUE, "77 2 3 4 5 6 7\n", false);
    expect_ctr_columns(CTR_FEATURE_VALUE, "77 2 3 4 5 6 7 11 8 9 10\n", true);
}

/* After one step from 0 with a gradient of 2, so that each column is known by its value. */
static void expect_dense_columns(struct dense_rule rule, const char *ending)
{
    float record[MAX_FLOATS] = {0};
    float copy[MAX_FLOATS];
    struct dense_progress progress = DENSE_START;
    struct dense_progress read = DENSE_START;
    table = (struct table_config){.kind = TABLE_DENSE, .dense_rule = rule};
    dense_rule_advance(&rule, &progress);
    dense_rule_update(&rule, &progress,
                      (struct dense_slice){.count = 1, .weights = record, .state = record + 1},
                      (float[]){2});
    const char *line = format_element(&progress, record);
    assert_string_equal(line, arena_printf(&arena, "%.9g%s\n", record[0], ending));
    size_t size = dense_record_floats(&table) * sizeof(float);
    assert_int_equal(paddle_parse_element(&table, line, copy, &read, &error), size);
    assert_memory_equal(copy, record, size);
    assert_true(rule.kind != DENSE_ADAM_D2SUM || read.decayed_steps == 1);
    assert_false(paddle_parse_element(&table, "1 2", copy, &read, &error));
    arena_free(&arena);
}

TEST(so_has_each_dense_rule)
{
    expect_dense_columns(dense_rule_defaults(DENSE_SGD), "");
    expect_dense_columns(dense_rule_defaults(DENSE_SUM), "");
    expect_dense_columns(dense_rule_defaults(DENSE_SUMMARY), "");
    expect_dense_columns((struct dense_rule){.kind = DENSE_ADAM_D2SUM,
                                             .learning_rate = 1,
                                             .beta1 = 0.75,
                                             .beta2 = 0.5,
                                             .epsilon = 1e-8},
                         " 0 1 4 0.5");
    expect_dense_columns(
        (struct dense_rule){
            .kind = DENSE_ADAM, .learning_rate = 1, .beta1 = 0.75, .beta2 = 0.5, .epsilon = 1e-8},
        " 0.5 2");
}

static float pick_float(uint64_t *seed)
{
    static const float edges[] = {FLT_MAX, -FLT_MAX, FLT_MIN, FLT_TRUE_MIN, -0.0F};
    uint32_t bits = pick(seed, 1U << 16) << 16;
    float value;
    bits |= pick(seed, 1U << 16);
    memcpy(&value, &bits, sizeof value);
    return isfinite(value) && pick(seed, 4) ? value : edges[pick(seed, COUNT_OF(edges))];
}

static void check_round_trip(uint64_t *seed)
{
    struct row_record *record = new_record();
    struct row_record *copy = new_record();
    struct ctr_row *row = (struct ctr_row *)record->values;
    size_t size = record_max_size(&table);
    record->key = pick(seed, 2) ? UINT64_MAX - pick(seed, 3) : pick(seed, 3);
    for (size_t i = 0; i < (size - sizeof *record) / sizeof(float); i++)
        record->values[i] = pick_float(seed);
    if (table.kind == TABLE_CTR) {
        row->show = pick_float(seed) / 3.0;
        row->click = pick_float(seed) / 7.0;
        row->slot = table.ctr.layout == CTR_FEATURE_VALUE ? -1 : row->slot;
        row->embedx = pick(seed, 2);
        size = row->embedx ? size : record_min_size(&table);
    }
    assert_int_equal(paddle_parse_row(&table, format_row(record), copy, &error), size);
    assert_memory_equal(copy, record, size);
    arena_free(&arena);
}

TEST(any_row_reads_back_bit_for_bit)
{
    for (uint64_t round = 0, seed = 1; round < 2000; round++) {
        enum sparse_rule_kind rule = round % SPARSE_RULE_COUNT;
        table = sparse_config(rule, 1 + pick(&seed, 5));
        check_round_trip(&seed);
        table = ctr_table_config(round % 3, rule, pick(&seed, SPARSE_RULE_COUNT));
        check_round_trip(&seed);
    }
}

TEST(any_blanks_may_part_the_fields)
{
    table = sparse_config(SPARSE_NAIVE, 2);
    struct row_record *record = new_record();
    assert_true(paddle_parse_row(&table, " 5\t1e-01  -2 \r\n", record, &error));
    assert_true(record->key == 5 && record->values[0] == 0.1F && record->values[1] == -2);
    arena_free(&arena);
}

TEST(a_bad_line_names_its_field)
{
    static const char *const cases[][2] = {
        {"", "field 1 is no key"},
        {"-1 0 0 0 0 0", "field 1 is no key"},
        {"1.5 0 0 0 0 0", "field 1 is no key"},
        {"18446744073709551616 0 0 0 0 0", "field 1 is no key"},
        {"1 -1 0 0 0 0", "field 2 is no number of days"},
        {"1 1e10 0 0 0 0", "field 2 is no number of days"},
        {"1 0 1e39 0 0 0", "field 3 is no finite number"},
        {"1 0 0 inf 0 0", "field 4 is no finite number"},
        {"1 0 0 0 nan 0", "field 5 is no finite number"},
        {"1 0 0 0 0 1,5", "field 6 is no finite number"},
        {"1 0 0 0 0\n", "field 6 is missing"},
        {"1 0 0 0 0 0 1 2", "field 9 is missing"},
        {"1 0 0 0 0 0 1 2 3 4", "field 10 is one too many"},
    };
    table = ctr_table_config(CTR_FEATURE_VALUE, SPARSE_NAIVE, SPARSE_NAIVE);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(paddle_parse_row(&table, cases[i][0], new_record(), &error), 0);
        assert_contains(error.message, cases[i][1]);
    }
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_accessor_has_paddles_order_of_columns),
        cmocka_unit_test(so_has_each_dense_rule),
        cmocka_unit_test(any_row_reads_back_bit_for_bit),
        cmocka_unit_test(any_blanks_may_part_the_fields),
        cmocka_unit_test(a_bad_line_names_its_field),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
