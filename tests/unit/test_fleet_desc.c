/* Reading Paddle's fleet_desc, and through it protocol buffers' text format. */
#include "testing.h"

#include "ps/config/fleet_desc.h"

#include <math.h>
#include <string.h>

static struct arena arena;
static struct ps_config config;
static struct error error;

static bool read_text(const char *text)
{
    return fleet_desc_read(&config, &arena, text, strlen(text), &error);
}

/* The table's own text starts on line 2. */
static bool read_table(const char *table)
{
    return read_text(arena_printf(
        &arena, "server_param { downpour_server_param { downpour_table_param {\n%s\n} } }", table));
}

TEST(the_later_form_is_read_with_its_defaults)
{
    assert_true(read_text(
        "server_param { downpour_server_param {\n"
        "  downpour_table_param { table_id: 4 shard_num: 12 compress_in_save: true\n"
        "    accessor { accessor_class: 'DownpourUnitAccessor' embedx_dim: 5\n"
        "      embed_sgd_param { name: 'naive' naive { learning_rate: 0.5 } adam { learning_rate: "
        "9 } }\n"
        "      embedx_sgd_param { name: 'std_adagrad' adagrad { weight_bounds: [-2, inf] } }\n"
        "      table_accessor_save_param { param: 1 converter: 'squeeze' } } }\n"
        "  downpour_table_param { table_id: 1 type: PS_DENSE_TABLE\n"
        "    accessor { dense_sgd_param { name: 'summarydouble' summary { summary_decay_rate: .5 } "
        "} } }\n"
        "} } fs_client_param { hadoop_bin: 'hadoop' }"));
    const struct table_config *sparse = config_find_table(&config, 4);
    const struct table_config *dense = config_find_table(&config, 1);
    assert_true(sparse->kind == TABLE_CTR && sparse->dim == 5 && sparse->paddle_shards == 12);
    assert_true(sparse->rule.kind == SPARSE_NAIVE && sparse->rule.learning_rate == 0.5F);
    const struct sparse_rule *embedx = &sparse->ctr.embedx_rule;
    assert_true(embedx->kind == SPARSE_STD_ADAGRAD && embedx->lowest == -2 &&
                isinf(embedx->highest));
    assert_true(embedx->initial_g2sum == 3 && sparse->ctr.embedx_threshold == 10);
    assert_true(dense->kind == TABLE_DENSE && dense->dim == 0 && dense->paddle_shards == 1000);
    assert_true(dense->dense_rule.kind == DENSE_SUMMARY_DOUBLE && dense->dense_rule.beta1 == 0.5);
    assert_int_equal(config.notices.count, 2);
    arena_free(&arena);
}

TEST(the_2018_form_is_read)
{
    assert_true(
        read_table("shared_num: 7 accessor { accessor_class: \"DownpourFeatureValueAccessor\""
                   "sparse_sgd_param { initial_g2sum: 2 weight_bounds: -1 weight_bounds: 1 } }"));
    assert_true(config.tables->paddle_shards == 7 &&
                config.tables->ctr.layout == CTR_FEATURE_VALUE);
    assert_true(config.tables->ctr.embedx_rule.initial_g2sum == 2 &&
                config.tables->rule.highest == 1);
    assert_true(config.tables->ctr.embedx_threshold == 0 &&
                config.tables->ctr.delete_threshold == 0);
    arena_free(&arena);
}

TEST(every_spelling_of_the_format_reads_alike)
{
    static const char *const spellings[] = {
        "\xef\xbb\xbf# \xe8\xa1\xa8\r\n\r\nserver_param: {\r\n downpour_server_param <\r\n"
        "downpour_table_param { table_id: 0x10, accessor { embedx_dim: 3; } } > }\r\n",
        "Server_Param{DOWNPOUR_SERVER_PARAM{downpour_table_param:[{table_id:1},{table_id:020 "
        "type:ps_sparse_table accessor{embedx_dim:3 accessor_class:'downpour\\x43tr' "
        "\"\\101cc\\u0065ssor\"}}]}}",
        "server_param { downpour_server_param { downpour_table_param { table_id: 2 table_id: 16\r"
        "accessor { embedx_dim: 3 } # no end\r accessor { sparse_sgd_param { learning_rate: 5E-2f "
        "} } } } }"
        "server_param { } trainer_param: [] trainer_param { skip_op: ['a', 'b'] }",
    };
    for (size_t i = 0; i < COUNT_OF(spellings); i++) {
        assert_true(read_text(spellings[i]));
        const struct table_config *table = config_find_table(&config, 16);
        assert_true(table && table->kind == TABLE_CTR && table->dim == 3 &&
                    table->rule.learning_rate == 0.05F);
    }
    arena_free(&arena);
}

TEST(an_error_names_its_line)
{
    static const char *const cases[][2] = {
        {"\nshards: 1", "line 3: there is no field shards"},
        {"table_id 1", "line 2: expected a colon for table_id"},
        {"table_id: -1", "line 2: expected a whole number that is not negative for table_id"},
        {"table_id: 4294967296", "line 2: this number is too large"},
        {"type: SPARSE", "line 2: expected one of PS_SPARSE_TABLE PS_DENSE_TABLE for type"},
        {"table_class: Mine", "line 2: expected a string in quotes"},
        {"table_class: 'a\nb'", "line 2: a string is not closed"},
        {"table_class: '\\q'", "line 2: a string has a backslash"},
        {"\n\ntable_class: 'Mine'", "line 4: table_class must be one of DownpourSparseTable, "},
        {"type: 1 table_class: 'DownpourSparseTable'",
         "line 1: this table's type, table_class and"},
        {"accessor { sparse_sgd_param {\nweight_bounds: 1 } }", "line 3: weight_bounds needs two"},
        {"accessor { sparse_sgd_param { learning_rate: nan } }", "line 2: expected a number"},
        {"accessor { sparse_sgd_param { initial_g2sum: 0 } }",
         "line 2: table 0: its initial_g2sum"},
        {"accessor { embedx_dim: 0 }", "line 2: table 0: its rows must have from 1"},
        {"}\ndownpour_table_param { table_id: 0", "line 3: there is a table 0 already"},
        {"accessor {", "line 3: expected a field's name, or the end of a block, and the text ends"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_false(read_table(cases[i][0]));
        assert_contains(error.message, cases[i][1]);
    }
    assert_false(read_text(""));
    assert_non_null(strstr(error.message, "describes no table"));
    assert_false(read_text("fs_client_param { passwd: hunter2 }"));
    assert_null(strstr(error.message, "hunter2"));
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_later_form_is_read_with_its_defaults),
        cmocka_unit_test(the_2018_form_is_read),
        cmocka_unit_test(every_spelling_of_the_format_reads_alike),
        cmocka_unit_test(an_error_names_its_line),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
