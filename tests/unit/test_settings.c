/* Reading an opt_info. Its JSON is written here with single quotes. */
#include "testing.h"

#include "ps/config/settings.h"
#include "ps/config/table_fields.h"

#include <math.h>

#define TABLES "'tables': [{'id': 0, 'dim': 1}]"
#define FLEET_DESC "server_param { downpour_server_param { downpour_table_param { table_id: 3 } } }"

static struct arena arena;
static struct ps_settings settings;
static struct error error;

static bool read_text(const char *quoted)
{
    char *text = arena_strdup(&arena, quoted);
    for (char *quote = text; (quote = strchr(quote, '\''));)
        *quote = '"';
    return ps_settings_read(&settings, &arena, text, &error);
}

static const struct table_config *read_table(const char *members)
{
    return read_text(arena_printf(&arena, "{'tables': [{%s}]}", members)) ? settings.config.tables
                                                                          : NULL;
}

TEST(what_is_left_out_has_its_default)
{
    assert_true(read_text("\xef\xbb\xbf\r\n {'seed': 10, 'mode': null, 'tables': [{'id': 2, "
                          "'dim': 1.6e1}, {'id': 1, 'size': 0}, {'id': 0, 'type': 'ctr', 'dim': 4, "
                          "'rule': 'SGD', 'seed': 5}]}"));
    const struct table_config *tables = settings.config.tables;
    assert_true(settings.mode == MODE_ASYNC && !settings.threads && !settings.memory_limit);
    assert_true(settings.encryption == ENCRYPT_BETWEEN_HOSTS && !settings.evicts);
    assert_true(!settings.checkpoints.dir && settings.checkpoints.resume == RESUME_SCRIPT);
    assert_string_equal(settings.root, ".");
    assert_true(tables[0].kind == TABLE_SPARSE && tables[0].dim == 16 && tables[0].seed == 12);
    assert_true(tables[0].rule.kind == SPARSE_ADAGRAD && tables[0].rule.learning_rate == 0.05F);
    assert_true(tables[1].kind == TABLE_DENSE && tables[1].dense_rule.kind == DENSE_SGD);
    assert_true(tables[2].kind == TABLE_CTR && tables[2].seed == 5);
    assert_true(tables[2].ctr.embedx_rule.kind == SPARSE_NAIVE &&
                tables[2].ctr.embedx_threshold == 10);
    arena_free(&arena);
}

TEST(a_duration_may_have_units)
{
    assert_true(read_text("{" TABLES ", 'timeout': '10m'}"));
    assert_int_equal(settings.timeout, 600000);
    assert_false(read_text("{" TABLES ", 'timeout': 'soon'}"));
    arena_free(&arena);
}

TEST(every_option_is_read)
{
    assert_true(read_text(
        "{" TABLES ", 'mode': 'geo', 'geo_steps': 7, 'threads': 3, 'memory_limit': '2MiB', "
        "'evict': true, 'encrypt': true, 'root': 'a', 'checkpoint_dir': 'b', "
        "'checkpoint_interval': 1.5, 'checkpoint_keep': 4, 'checkpoint_incremental': true, "
        "'resume': 'latest', 'timeout': 1e-9, 'wait_timeout': 1e300}"));
    const struct checkpoint_config *checkpoints = &settings.checkpoints;
    assert_true(settings.mode == MODE_GEO && settings.geo_steps == 7 && settings.threads == 3);
    assert_true(settings.memory_limit == 2 << 20 && settings.evicts);
    assert_true(settings.encryption == ENCRYPT_ALWAYS && checkpoints->resume == RESUME_LATEST);
    assert_string_equal(settings.root, "a");
    assert_string_equal(checkpoints->dir, "b");
    assert_true(checkpoints->interval == 1500 && checkpoints->keep == 4 &&
                checkpoints->incremental);
    assert_true(settings.timeout == 1 && settings.wait_timeout == 1000000000000);
    arena_free(&arena);
}

TEST(a_fleet_desc_may_stand_alone_or_among_paddles_own_options)
{
    assert_true(read_text(FLEET_DESC));
    assert_non_null(config_find_table(&settings.config, 3));
    assert_true(read_text("{'fleet_desc': '" FLEET_DESC "', 'device_worker': 1, 'thread': 2}"));
    assert_int_equal(settings.config.notices.count, 1);
    assert_contains(settings.config.notices.items[0], "did you mean threads?");
    arena_free(&arena);
}

TEST(a_bad_opt_info_is_refused_with_the_reason)
{
    static const char *const cases[][2] = {
        {"", "describes no tables; give it"},
        {"{'tables': []}", "describes no tables; give it"},
        {"[]", "opt_info must be a mapping"},
        {"{\n'tables' []}", "opt_info, line 2"},
        {"{" TABLES ", " TABLES "}", "duplicate"},
        {"{'tables': {}}", "\"tables\" must be a list"},
        {"{'tables': [3]}", "tables[0] must be a mapping"},
        {"{'tables': [{'id': 1, 'dim': 1}, {'id': 1, 'size': 1}]}", "tables[1]: \"id\" must be"},
        {"{" TABLES ", 'fleet_desc': ''}", "give one"},
        {"{'fleet_desc': '\\nnonsense: 1'}", "line 2"},
        {"{'fleet_desc': {}}", "must be text"},
        {"{'fleet_desc': '" FLEET_DESC "', 'mode': 'geo'}", "table 3 is a CTR table"},
        {"{" TABLES ", 'mode': 'fast'}", "one of async, half_async, sync, geo, not \"fast\""},
        {"{" TABLES ", 'thread': 1}", "did you mean threads?"},
        {"{" TABLES ", 'threads': 0}", "from 1 to 256, not 0"},
        {"{" TABLES ", 'threads': 1.5}", "a whole number"},
        {"{" TABLES ", 'threads': true}", "a whole number"},
        {"{" TABLES ", 'seed': 1e300}", "a whole number"},
        {"{" TABLES ", 'encrypt': 1}", "true or false"},
        {"{" TABLES ", 'evict': true}", "needs a \"memory_limit\""},
        {"{" TABLES ", 'memory_limit': 'lots'}", "a size such as"},
        {"{" TABLES ", 'memory_limit': -1}", "\"memory_limit\" must be"},
        {"{" TABLES ", 'checkpoint_interval': 1}", "needs a \"checkpoint_dir\""},
        {"{" TABLES ", 'root': ''}", "must be a directory"},
        {"{" TABLES ", 'timeout': 0}", "seconds above 0"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(read_text(cases[i][0]));
        assert_int_equal(error.kind, ERROR_INVALID);
        assert_contains(error.message, cases[i][1]);
    }
    assert_false(read_text(arena_printf(&arena, "%*s", MAX_OPT_INFO_BYTES + 1, "")));
    assert_contains(error.message, "16 MiB");
    arena_free(&arena);
}

TEST(a_bad_table_is_refused_with_the_reason)
{
    static const char *const cases[][2] = {
        {"'dim': 1", "it needs an \"id\""},
        {"'id': 0", "it needs a \"dim\""},
        {"'id': -1, 'dim': 1", "\"id\" must be"},
        {"'id': 0, 'dim': 65537", "from 1 to 65536"},
        {"'id': 0, 'size': 2147483648", "\"size\" must be"},
        {"'id': 0, 'size': 1, 'dim': 1", "\"dim\" is unknown here"},
        {"'id': 0, 'size': 1, 'rule': 'ftrl'", "\"rule\" must be one of"},
        {"'id': 0, 'size': 1, 'rule': 'summary', 'decay': 2", "between 0 and 1"},
        {"'id': 0, 'size': 1, 'rule': 'adam', 'epsilon': 1e-60", "epsilon must be above 0"},
        {"'id': 0, 'dim': 1, 'learning_rte': 1", "did you mean learning_rate?"},
        {"'id': 0, 'dim': 1, 'learning_rate': '1'", "must be a number"},
        {"'id': 0, 'dim': 1, 'learning_rate': 1e39", "its learning_rate must be"},
        {"'id': 0, 'dim': 1, 'beta1': 0.5", "\"beta1\" is unknown here"},
        {"'id': 0, 'dim': 1, 'rule': 'adam', 'beta1': 1", "below 1"},
        {"'id': 0, 'dim': 1, 'initial_g2sum': 0", "initial_g2sum must be above 0"},
        {"'id': 0, 'dim': 1, 'weight_bounds': [1]", "the lowest weight and the highest"},
        {"'id': 0, 'dim': 1, 'weight_bounds': [1, -1]", "the lowest weight and then"},
        {"'id': 0, 'dim': 1, 'embedx_threshold': 1", "is unknown here"},
        {"'id': 0, 'dim': 1, 'type': 'ctr', 'embedx': 1", "\"embedx\" must be a mapping"},
        {"'id': 0, 'dim': 1, 'type': 'ctr', 'embedx': {'dim': 1}",
         "\"embedx\": \"dim\" is unknown"},
        {"'id': 0, 'dim': 1, 'type': 'ctr', 'show_click_decay_rate': 2", "between 0 and 1"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_null(read_table(cases[i][0]));
        assert_contains(error.message, "opt_info, tables[0]");
        assert_contains(error.message, cases[i][1]);
    }
    arena_free(&arena);
}

TEST(sizes_are_binary_unless_they_end_in_a_plain_b)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } good[] = {{"0", 0},           {"12", 12},          {"12 B", 12},
                {"1k", 1024},       {"1kB", 1000},       {"1.5 MiB", 3 << 19},
                {"4G", 1ULL << 32}, {"4gb", 4000000000}, {"1048576TiB", 1ULL << 60}};
    static const char *const bad[] = {"",   "G",   "-1",  ".5G",   "1e3",     "1iB",
                                      "1P", "1Gi", "1GG", "1.2.3", "1048577T"};
    uint64_t bytes;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(size_parse(good[i].text, &bytes));
        assert_int_equal(bytes, good[i].bytes);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(size_parse(bad[i], &bytes));
}

static float pick_rate(uint64_t *seed)
{
    return (float)(1 + pick(seed, 999999)) / 1000001;
}

/* Only the numbers that the rule uses are written. */
static struct sparse_rule pick_sparse_rule(uint64_t *seed)
{
    enum sparse_rule_kind kind = pick(seed, SPARSE_RULE_COUNT);
    struct sparse_rule rule = sparse_rule_defaults(kind);
    rule.learning_rate = pick_rate(seed);
    rule.initial_range = pick_rate(seed);
    rule.lowest = pick(seed, 2) ? -pick_rate(seed) : -INFINITY;
    rule.highest = pick(seed, 2) ? pick_rate(seed) : INFINITY;
    if (kind == SPARSE_ADAGRAD || kind == SPARSE_STD_ADAGRAD || kind == SPARSE_TORCH_ADAGRAD)
        rule.initial_g2sum = pick_rate(seed);
    if (sparse_rule_is_adam(kind) || kind == SPARSE_FTRL)
        rule.beta1 = pick_rate(seed);
    if (sparse_rule_is_adam(kind) || kind == SPARSE_TORCH_ADAGRAD)
        rule.epsilon = pick_rate(seed);
    if (sparse_rule_is_adam(kind))
        rule.beta2 = pick_rate(seed);
    if (kind == SPARSE_FTRL) {
        rule.l1 = pick_rate(seed);
        rule.l2 = pick_rate(seed);
    }
    return rule;
}

static struct table_config write_and_read(struct table_config table)
{
    struct fields fields = fields_write_json();
    table_fields(&fields, &table, 0);
    assert_true(
        read_text(arena_printf(&arena, "{'tables': [%s]}", json_finish(fields.object, &arena))));
    struct table_config copy = *settings.config.tables;
    assert_true(copy.id == table.id && copy.kind == table.kind && copy.dim == table.dim &&
                copy.paddle_compresses == table.paddle_compresses);
    arena_free(&arena);
    return copy;
}

static void expect_same_accessor(struct ctr_config a, struct ctr_config b)
{
    assert_memory_equal(&a.embedx_rule, &b.embedx_rule, sizeof a.embedx_rule);
    assert_true(a.layout == b.layout && a.scales_by_show == b.scales_by_show &&
                a.starts_at_zero == b.starts_at_zero && a.embedx_threshold == b.embedx_threshold);
    for (const struct ctr_number *number = ctr_numbers; number->name; number++)
        assert_true(*ctr_number_in(&a, number) == *ctr_number_in(&b, number));
}

TEST(a_sparse_table_that_is_written_reads_back_the_same)
{
    for (uint64_t round = 0, seed = 1; round < 400; round++) {
        struct table_config table = {.id = (int)round,
                                     .kind = round % 2 ? TABLE_CTR : TABLE_SPARSE,
                                     .dim = 1 + round,
                                     .seed = INT64_MAX - round,
                                     .rule = pick_sparse_rule(&seed),
                                     .paddle_shards = 7,
                                     .paddle_compresses = round % 3};
        table.ctr = (struct ctr_config){.layout = round % 3,
                                        .embedx_rule = pick_sparse_rule(&seed),
                                        .scales_by_show = round % 5,
                                        .starts_at_zero = round % 7,
                                        .embedx_threshold = (double)round};
        for (const struct ctr_number *number = ctr_numbers; number->name; number++)
            *ctr_number_in(&table.ctr, number) = pick_rate(&seed) / 3.0;
        struct table_config copy = write_and_read(table);
        assert_true(copy.seed == table.seed && copy.paddle_shards == 7);
        assert_memory_equal(&copy.rule, &table.rule, sizeof table.rule);
        if (table.kind == TABLE_CTR)
            expect_same_accessor(copy.ctr, table.ctr);
    }
}

TEST(a_dense_table_that_is_written_reads_back_the_same)
{
    for (enum dense_rule_kind kind = 0; kind < DENSE_RULE_COUNT; kind++) {
        struct dense_rule rule = dense_rule_defaults(kind);
        rule.learning_rate = 1.0 / 3;
        if (kind != DENSE_SGD && kind != DENSE_SUM)
            rule.beta1 = 1.0 / 7;
        if (kind == DENSE_ADAM || kind == DENSE_ADAM_D2SUM)
            rule = (struct dense_rule){.kind = kind,
                                       .learning_rate = 1.0 / 3,
                                       .beta1 = 1.0 / 7,
                                       .beta2 = 1.0 / 9,
                                       .epsilon = 1.0 / 11};
        struct dense_rule copy =
            write_and_read((struct table_config){
                               .id = 1, .kind = TABLE_DENSE, .dim = kind, .dense_rule = rule})
                .dense_rule;
        assert_true(copy.kind == kind && copy.learning_rate == rule.learning_rate &&
                    copy.beta1 == rule.beta1 && copy.beta2 == rule.beta2 &&
                    copy.epsilon == rule.epsilon);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_is_left_out_has_its_default),
        cmocka_unit_test(a_duration_may_have_units),
        cmocka_unit_test(every_option_is_read),
        cmocka_unit_test(a_fleet_desc_may_stand_alone_or_among_paddles_own_options),
        cmocka_unit_test(a_bad_opt_info_is_refused_with_the_reason),
        cmocka_unit_test(a_bad_table_is_refused_with_the_reason),
        cmocka_unit_test(sizes_are_binary_unless_they_end_in_a_plain_b),
        cmocka_unit_test(a_sparse_table_that_is_written_reads_back_the_same),
        cmocka_unit_test(a_dense_table_that_is_written_reads_back_the_same),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
