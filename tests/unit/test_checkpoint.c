/* What a save holds, and that a load gives it back. */
#include "ps/saving.h"
#include "scratch.h"
#include "testing.h"

#include "ps/checkpoint/saved_file.h"
#include "ps/checkpoint/snapshot.h"
#include "ps/table/record.h"

#define WHOLE ((struct threads){{1}})
#define NO_LIMIT ((struct table_limit){0})
#define INCREMENTAL ((struct save){.is_incremental = true})

static struct threads pick_threads(uint64_t *seed)
{
    struct threads threads = {0};
    for (size_t i = 1 + pick(seed, SPLIT_SERVERS); i-- > 0;)
        threads.per_server[i] = 1 + pick(seed, SPLIT_PARTITIONS / SPLIT_SERVERS);
    return threads;
}

/* The model is the table in one piece, which is never saved. */
static void check_round_trip(struct table_config table, uint64_t *seed)
{
    struct split_table model = split_new(&table, WHOLE, NO_LIMIT);
    struct split_table before = split_new(&table, pick_threads(seed), NO_LIMIT);
    struct split_table after = split_new(&table, pick_threads(seed), NO_LIMIT);
    for (uint64_t round = 0; round < 2; round++) {
        split_train(&model, round, 800);
        split_train(&before, round, 800);
    }
    split_save(&before, "model", (struct save){0});
    assert_true(split_load(&after, "model"));
    expect_same(&model, &after);
    if (table.kind == TABLE_CTR)
        assert_in_range(model.sparse->ctr.count, 100, split_rows(&model) - 100);
    split_train(&model, 7, 300);
    split_train(&after, 7, 300);
    expect_same(&model, &after);
    split_free(&model);
    split_free(&before);
    split_free(&after);
    arena_free(&arena);
}

TEST(rows_under_every_rule_load_into_any_other_partitions_and_train_on_alike)
{
    uint64_t seed = 1;
    for (enum sparse_rule_kind rule = 0; rule < SPARSE_RULE_COUNT; rule++) {
        check_round_trip(sparse_config(rule, 1 + pick(&seed, 20)), &seed);
        for (enum ctr_layout layout = CTR_FEATURE_VALUE; layout <= CTR_UNIT; layout++)
            check_round_trip(
                ctr_table_config(layout, rule,
                                 ((unsigned)rule + (unsigned)layout) % SPARSE_RULE_COUNT),
                &seed);
    }
}

TEST(so_do_elements_even_if_there_are_fewer_than_partitions)
{
    uint64_t seed = 2;
    for (enum dense_rule_kind rule = 0; rule < DENSE_RULE_COUNT; rule++) {
        check_round_trip(dense_config(rule, 1 + pick(&seed, 4)), &seed);
        check_round_trip(dense_config(rule, 100 + pick(&seed, 1000)), &seed);
    }
}

static void check_large(struct table_config table, int pushes)
{
    struct split_table split = split_new(&table, WHOLE, NO_LIMIT);
    split_train(&split, 1, pushes);
    assert_true(split_save(&split, "model", (struct save){0})->parts->files->bytes >
                2 * FILE_CHUNK);
    expect_to_load_as(&split, "model", (struct threads){{2}});
    split_free(&split);
    arena_free(&arena);
}

TEST(records_may_straddle_the_chunks_of_a_file_or_be_larger_than_one)
{
    struct table_config ctr = ctr_table_config(CTR_UNIT, SPARSE_ADAGRAD, SPARSE_ADAM);
    ctr.dim = 151;
    check_large(ctr, 2000);
    check_large(sparse_config(SPARSE_ADAM, MAX_DIM), 3);
    check_large(dense_config(DENSE_ADAM, 2 * DENSE_CHUNK + 5), 1);
}

TEST(a_table_with_nothing_in_it_loads_as_such)
{
    struct table_config tables[] = {sparse_config(SPARSE_SUM, 1), dense_config(DENSE_SGD, 0)};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        struct split_table split = split_new(&tables[i], (struct threads){{2}}, NO_LIMIT);
        assert_int_equal(split_save(&split, "model", INCREMENTAL)->parts->file_count, 0);
        expect_to_load_as(&split, "model", (struct threads){{3}});
        split_free(&split);
    }
    arena_free(&arena);
}

TEST(an_incremental_save_writes_just_the_rows_that_have_changed)
{
    struct table_config table = sparse_config(SPARSE_ADAGRAD, 2);
    struct split_table split = split_new(&table, WHOLE, NO_LIMIT);
    split_train(&split, 1, 1000);
    assert_int_equal(split_save(&split, "model", INCREMENTAL)->parts->file_count, 1);
    assert_int_equal(split_save(&split, "model", INCREMENTAL)->parts->file_count, 1);
    for (int layers = 2; layers <= MAX_PART_FILES; layers++) {
        split_push(&split, 5, (float[]){1, 1});
        const struct saved_part *part = split_save(&split, "model", INCREMENTAL)->parts;
        assert_int_equal(part->file_count, layers);
        assert_int_equal(part->files[layers - 1].bytes, record_min_size(&table));
        assert_int_equal(part->rows, split_rows(&split));
    }
    expect_to_load_as(&split, "model", (struct threads){{2, 1}});
    assert_int_equal(split_save(&split, "model", INCREMENTAL)->parts->file_count, 1);
    expect_to_load_as(&split, "model", WHOLE);
    split_free(&split);
    arena_free(&arena);
}

static void disturb(struct split_table *split, uint64_t *seed)
{
    struct sparse_table *sparse = &split->sparse[pick(seed, (unsigned)split->count)];
    switch (pick(seed, 10)) {
    case 0:
        sparse_table_shrink(sparse, &(uint32_t){0}, SIZE_MAX);
        break;
    case 1:
        sparse_table_clear(sparse);
        split_train(split, *seed, 300);
        break;
    case 2:
        split_save(split, "model", (struct save){.is_incremental = true, .is_abandoned = true});
        break;
    case 3:
        split_save(split, "other",
                   (struct save){.mode = pick(seed, SAVE_END_OF_DAY + 1), .is_incremental = true});
        break;
    case 4:
        split_save(split, "model",
                   (struct save){.mode = pick(seed, SAVE_END_OF_DAY + 1), .is_incremental = true});
        break;
    default:
        split_train(split, *seed, (int)pick(seed, 40));
    }
}

static void check_chain(struct table_config table, struct table_limit limit, uint64_t seed)
{
    struct split_table split = split_new(&table, (struct threads){{1, 2}}, limit);
    int layered = 0;
    split_train(&split, seed, 600);
    for (int round = 0; round < 30; round++) {
        disturb(&split, &seed);
        disturb(&split, &seed);
        layered += split_save(&split, "model", INCREMENTAL)->parts[1].file_count > 1;
        expect_to_load_as(&split, "model", pick_threads(&seed));
        arena_free(&arena);
    }
    assert_true(layered > 0);
    assert_int_equal(split.sparse->evicted > 0, limit.evicts);
    split_free(&split);
}

TEST(a_chain_of_incremental_saves_loads_as_the_table_was_whatever_came_between)
{
    struct table_config ctr = ctr_table_config(CTR_CLASSIC, SPARSE_ADAGRAD, SPARSE_ADAM);
    check_chain(sparse_config(SPARSE_FTRL, 2), NO_LIMIT, 1);
    check_chain(sparse_config(SPARSE_NAIVE, 2),
                (struct table_limit){.bytes = 34 * 200, .evicts = true}, 2);
    check_chain(ctr, NO_LIMIT, 3);
    check_chain(ctr, (struct table_limit){.bytes = 25000, .evicts = true}, 4);
}

TEST(no_change_is_lost_when_the_epochs_begin_again)
{
    struct table_config table = sparse_config(SPARSE_SUM, 1);
    struct split_table split = split_new(&table, WHOLE, NO_LIMIT);
    split_train(&split, 0, 1000);
    split.sparse->epoch = MAX_EPOCH - 2;
    for (uint64_t round = 1; round < 7; round++) {
        split_train(&split, round, 10);
        split_save(&split, "model", INCREMENTAL);
        expect_to_load_as(&split, "model", WHOLE);
    }
    split_free(&split);
    arena_free(&arena);
}

/* Returns a bit for each of the keys 1 and 2 that the save holds. */
static int save_in_mode(struct split_table *split, enum save_mode mode, float delta_score_of_2)
{
    struct split_table loaded = split_new(split->table, WHOLE, NO_LIMIT);
    split_save(split, "model", (struct save){.mode = mode});
    assert_true(split_load(&loaded, "model"));
    const struct sparse_row *second = split_row(&loaded, 2);
    int keys = (split_row(&loaded, 1) ? 1 : 0) | (second ? 2 : 0);
    assert_true(!second || ctr_counters(second)->delta_score == delta_score_of_2);
    split_free(&loaded);
    return keys;
}

TEST(the_save_modes_choose_and_mark_rows)
{
    struct table_config table = ctr_table_config(CTR_FEATURE_VALUE, SPARSE_NAIVE, SPARSE_NAIVE);
    table.ctr.nonclk_coeff = 0.25;
    table.ctr.delta_keep_days = 1;
    struct split_table split = split_new(&table, WHOLE, NO_LIMIT);
    split_push(&split, 1, (float[6]){1, 1});
    split_push(&split, 2, (float[6]){2, 2});
    assert_int_equal(save_in_mode(&split, SAVE_CHECKPOINT, 2), 1 | 2);
    split_save(&split, "model", (struct save){.mode = SAVE_BASE, .is_abandoned = true});
    assert_int_equal(save_in_mode(&split, SAVE_DELTA, 2), 2);
    assert_int_equal(save_in_mode(&split, SAVE_DELTA, 0), 0);
    assert_int_equal(save_in_mode(&split, SAVE_END_OF_DAY, 0), 1 | 2);
    assert_int_equal(save_in_mode(&split, SAVE_BASE, 0), 2);
    assert_int_equal(save_in_mode(&split, SAVE_END_OF_DAY, 0), 1 | 2);
    assert_int_equal(save_in_mode(&split, SAVE_BASE, 0), 0);
    split_push(&split, 2, (float[6]){2});
    assert_int_equal(save_in_mode(&split, SAVE_DELTA, 0.5F), 2);
    split_push(&split, 2, (float[6]){2});
    assert_int_equal(save_in_mode(&split, SAVE_BASE, 0), 2);
    assert_int_equal(save_in_mode(&split, SAVE_DELTA, 0), 0);
    split_free(&split);
    arena_free(&arena);
}

TEST(a_key_that_is_evicted_during_a_save_and_comes_back_is_in_the_next_delta)
{
    struct table_config table = ctr_table_config(CTR_FEATURE_VALUE, SPARSE_NAIVE, SPARSE_NAIVE);
    struct split_table split = split_new(&table, WHOLE, (struct table_limit){.evicts = true});
    pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct buffer deltas = {0};
    struct table_snapshot snapshot = {.checkpoint = ".",
                                      .dir = ".",
                                      .mode = SAVE_DELTA,
                                      .lock = &lock,
                                      .earlier = NULL,
                                      .arena = &arena,
                                      .deltas = &deltas};
    split.sparse->max_rows = 1;
    split_push(&split, 2, (float[6]){100, 100});
    assert_true(snapshot_rows(&snapshot, split.sparse, &(struct saved_part){0}, &error));
    split_push(&split, 1, (float[6]){1});
    split_push(&split, 2, (float[6]){1});
    snapshot_apply_mode(&snapshot, split.sparse);
    split_push(&split, 2, (float[6]){2, 2});
    assert_int_equal(save_in_mode(&split, SAVE_DELTA, 2), 2);
    buffer_free(&deltas);
    split_free(&split);
    arena_free(&arena);
}

static void expect_mismatch(struct table_config saved, struct table_config table, size_t limit,
                            const char *text)
{
    struct split_table before = split_new(&saved, WHOLE, NO_LIMIT);
    struct split_table after = split_new(&table, WHOLE, (struct table_limit){.bytes = limit});
    split_train(&before, 1, 500);
    split_save(&before, "model", (struct save){0});
    assert_false(split_load(&after, "model"));
    assert_contains(error.message, text);
    split_free(&before);
    split_free(&after);
    arena_free(&arena);
}

TEST(a_table_that_the_rows_do_not_fit_is_refused)
{
    struct table_config plain = sparse_config(SPARSE_ADAM, 3);
    struct table_config ctr = ctr_table_config(CTR_UNIT, SPARSE_ADAM, SPARSE_ADAM);
    struct table_config dense = dense_config(DENSE_SGD, 3);
    struct table_config other = plain;
    other.id++;
    expect_mismatch(plain, other, 0, "at model has no table 5");
    expect_mismatch(plain, sparse_config(SPARSE_ADAM, 4), 0, "a sparse table of 4 weights");
    expect_mismatch(plain, sparse_config(SPARSE_TEXTBOOK_ADAM, 3), 0, "3 weights under adam in");
    expect_mismatch(plain, ctr, 0, "a CTR table");
    expect_mismatch(ctr, ctr_table_config(CTR_UNIT, SPARSE_ADAM, SPARSE_FTRL), 0,
                    "under ftrl here");
    expect_mismatch(plain, dense, 0, "a dense table");
    expect_mismatch(dense, dense_config(DENSE_ADAM, 3), 0, "a dense table under adam here");
    expect_mismatch(dense, dense_config(DENSE_SGD, 4), 0, "has 3 elements in the checkpoint");
    expect_mismatch(plain, plain, 1000, "does not fit within the memory limit");
}

static struct split_table load_first_formats_table(int id)
{
    static const char path[] = FIXTURES "/checkpoint-v1";
    struct manifest manifest;
    assert_int_equal(manifest_read(&manifest, &arena, path, &error), MANIFEST_GOOD);
    struct split_table split = split_new(&manifest_find(&manifest, id)->config, WHOLE, NO_LIMIT);
    assert_true(split_load(&split, path));
    return split;
}

/* It was written on x86-64, and this test runs on arm64 too. */
TEST(the_first_formats_checkpoint_loads_on_any_processor)
{
    struct split_table plain = load_first_formats_table(0);
    assert_int_equal(split_rows(&plain), 12);
    assert_memory_equal(split_row(&plain, 0)->values, ((float[]){1, 2}), 2 * sizeof(float));
    assert_memory_equal(split_row(&plain, UINT64_MAX)->values, ((float[]){8, 10}),
                        2 * sizeof(float));
    split_free(&plain);

    struct split_table ctr = load_first_formats_table(1);
    const struct ctr_row *row = ctr_counters(split_row(&ctr, 5));
    assert_true(row->show == 4 && row->click == 2 && row->embed[0] == 0.5F);
    assert_true(*ctr_embedx(&ctr.sparse->ctr, split_row(&ctr, 5)) == 1);
    split_free(&ctr);

    struct split_table dense = load_first_formats_table(2);
    float record[3];
    assert_int_equal(dense_record_floats(dense.table), 3);
    dense_pack(dense.parts, 2, record);
    assert_float_equal(record[0], 2.9F, 1e-6F);
    split_free(&dense);
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(rows_under_every_rule_load_into_any_other_partitions_and_train_on_alike),
        TEST_WITH_DIR(so_do_elements_even_if_there_are_fewer_than_partitions),
        TEST_WITH_DIR(records_may_straddle_the_chunks_of_a_file_or_be_larger_than_one),
        TEST_WITH_DIR(a_table_with_nothing_in_it_loads_as_such),
        TEST_WITH_DIR(an_incremental_save_writes_just_the_rows_that_have_changed),
        TEST_WITH_DIR(a_chain_of_incremental_saves_loads_as_the_table_was_whatever_came_between),
        TEST_WITH_DIR(no_change_is_lost_when_the_epochs_begin_again),
        TEST_WITH_DIR(the_save_modes_choose_and_mark_rows),
        TEST_WITH_DIR(a_key_that_is_evicted_during_a_save_and_comes_back_is_in_the_next_delta),
        TEST_WITH_DIR(a_table_that_the_rows_do_not_fit_is_refused),
        cmocka_unit_test(the_first_formats_checkpoint_loads_on_any_processor),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
