#include "ps/config/fleet_desc.h"

#include "base/json.h"
#include "base/text.h"
#include "ps/config/fleet_desc_schema.h"

#include <limits.h>
#include <strings.h>

#define SOURCE "fleet_desc"

struct choice {
    const char *name;
    int value;
};

enum {
    ACCESSOR_PLAIN = CTR_UNIT + 1,
    ACCESSOR_DENSE,
};

static const struct choice accessors[] = {
    {"DownpourFeatureValueAccessor", CTR_FEATURE_VALUE},
    {"DownpourCtrAccessor", CTR_CLASSIC},
    {"DownpourCtrDoubleAccessor", CTR_CLASSIC},
    {"DownpourUnitAccessor", CTR_UNIT},
    {"DownpourDoubleUnitAccessor", CTR_UNIT},
    {"DownpourCtrDymfAccessor", CTR_UNIT},
    {"CtrCommonAccessor", CTR_UNIT},
    {"DownpourSparseValueAccessor", ACCESSOR_PLAIN},
    {"DownpourDenseValueAccessor", ACCESSOR_DENSE},
    {"DownpourDenseValueDoubleAccessor", ACCESSOR_DENSE},
    {0},
};

static const struct choice sparse_rules[] = {
    {"naive", SPARSE_NAIVE},
    {"adagrad", SPARSE_ADAGRAD},
    {"std_adagrad", SPARSE_STD_ADAGRAD},
    {"adam", SPARSE_ADAM},
    {"SparseNaiveSGDRule", SPARSE_NAIVE},
    {"SparseAdaGradSGDRule", SPARSE_ADAGRAD},
    {"StdAdaGradSGDRule", SPARSE_STD_ADAGRAD},
    {"SparseAdamSGDRule", SPARSE_ADAM},
    {0},
};

static const struct choice dense_rules[] = {
    {"adam", DENSE_ADAM_D2SUM},
    {"naive", DENSE_SGD},
    {"sum", DENSE_SUM},
    {"summary", DENSE_SUMMARY},
    {"summarydouble", DENSE_SUMMARY_DOUBLE},
    {"moving_average", DENSE_MOVING_AVERAGE},
    {0},
};

static const struct choice table_classes[] = {
    {"DownpourSparseTable", false},
    {"DownpourSparseSSDTable", false},
    {"MemorySparseTable", false},
    {"DownpourDenseTable", true},
    {"DownpourDenseDoubleTable", true},
    {"MemoryDenseTable", true},
    {0},
};

struct reader {
    struct ps_config *config;
    struct arena *arena;
    struct error *error;
    bool is_2018_form; /* of the table that is being read */
};

static bool object_to(struct reader *reader, const json_t *message, const char *field,
                      const char *what)
{
    return fail_invalid(reader->error, SOURCE ", line %d: %s", prototext_line(message, field),
                        what);
}

static void notice(struct reader *reader, const char *text)
{
    if (strlist_find(&reader->config->notices, text) < 0)
        strlist_add(reader->arena, &reader->config->notices, text);
}

/* Leaves `value` alone if the field is not given. */
static bool choose(struct reader *reader, const json_t *message, const char *field,
                   const struct choice *choices, int *value)
{
    const char *name = json_get_text(message, field);
    struct strlist names = {0};
    for (; *name && choices->name; choices++) {
        if (strcasecmp(name, choices->name) == 0) {
            *value = choices->value;
            return true;
        }
        strlist_add(reader->arena, &names, choices->name);
    }
    return !*name || object_to(reader, message, field,
                               arena_printf(reader->arena, "%s must be one of %s", field,
                                            strlist_join(reader->arena, &names, ", ")));
}

static double real_in(const json_t *message, const char *field, double otherwise)
{
    return prototext_real(json_object_get(message, field), otherwise);
}

static void read_float(const json_t *message, const char *field, float *value)
{
    *value = (float)real_in(message, field, *value);
}

static bool read_sparse_numbers(struct reader *reader, const json_t *message,
                                struct sparse_rule *rule)
{
    const json_t *bounds = json_object_get(message, "weight_bounds");
    if (json_array_size(bounds) != 0 && json_array_size(bounds) != 2)
        return object_to(reader, message, "weight_bounds",
                         "weight_bounds needs two values, the lowest weight and the highest");
    read_float(message, "learning_rate", &rule->learning_rate);
    read_float(message, "initial_range", &rule->initial_range);
    read_float(message, "initial_g2sum", &rule->initial_g2sum);
    read_float(message, "beta1_decay_rate", &rule->beta1);
    read_float(message, "beta2_decay_rate", &rule->beta2);
    read_float(message, "ada_epsilon", &rule->epsilon);
    rule->lowest = (float)prototext_real(json_array_get(bounds, 0), rule->lowest);
    rule->highest = (float)prototext_real(json_array_get(bounds, 1), rule->highest);
    return true;
}

static bool read_rule_choice(struct reader *reader, const json_t *choice, int kind,
                             struct sparse_rule *rule)
{
    if (!choose(reader, choice, "name", sparse_rules, &kind))
        return false;
    *rule = sparse_rule_defaults((enum sparse_rule_kind)kind);
    const char *block = sparse_rule_name(kind == SPARSE_STD_ADAGRAD ? SPARSE_ADAGRAD : rule->kind);
    return read_sparse_numbers(reader, json_object_get(choice, block), rule);
}

static void read_ctr_numbers(const json_t *accessor, struct ctr_config *ctr)
{
    const json_t *numbers = json_object_get(accessor, "ctr_accessor_param");
    numbers = numbers ? numbers : json_object_get(accessor, "downpour_accessor_param");
    ctr->scales_by_show = !json_is_false(json_object_get(numbers, "show_scale"));
    ctr->starts_at_zero = !json_is_false(json_object_get(numbers, "zero_init"));
    ctr->embedx_threshold = real_in(accessor, "embedx_threshold", ctr->embedx_threshold);
    for (const struct ctr_number *number = ctr_numbers; number->name; number++)
        *ctr_number_in(ctr, number) = real_in(numbers, number->name, *ctr_number_in(ctr, number));
}

static size_t size_in(const json_t *message, const char *field, size_t otherwise)
{
    const json_t *value = json_object_get(message, field);
    return value ? (size_t)json_integer_value(value) : otherwise;
}

static bool read_sparse(struct reader *reader, const json_t *accessor, int kind,
                        struct table_config *table)
{
    table->dim = size_in(accessor, "embedx_dim", 8);
    table->kind = kind == ACCESSOR_PLAIN ? TABLE_SPARSE : TABLE_CTR;
    if (kind == ACCESSOR_PLAIN)
        return read_rule_choice(reader, json_object_get(accessor, "sparse_commonsgd_param"),
                                SPARSE_ADAM, &table->rule);
    table->ctr = ctr_config_defaults((enum ctr_layout)kind, table->rule);
    if (reader->is_2018_form) /* which has no defaultsfor these */
        table->ctr = (struct ctr_config){
            table->ctr.layout, .delete_after_unseen_days = table->ctr.delete_after_unseen_days};
    read_ctr_numbers(accessor, &table->ctr);
    if (size_in(accessor, "fea_dim", table->dim + 3) != table->dim + 3)
        notice(reader,
               arena_printf(
                   reader->arena,
                   SOURCE
                   "'s table %d has a fea_dim other than embedx_dim + 3, and embedx_dim counts",
                   table->id));
    if (kind == CTR_UNIT)
        return read_rule_choice(reader, json_object_get(accessor, "embed_sgd_param"),
                                SPARSE_ADAGRAD, &table->rule) &&
               read_rule_choice(reader, json_object_get(accessor, "embedx_sgd_param"),
                                SPARSE_ADAGRAD, &table->ctr.embedx_rule);
    table->rule = sparse_rule_defaults(SPARSE_ADAGRAD);
    bool good =
        read_sparse_numbers(reader, json_object_get(accessor, "sparse_sgd_param"), &table->rule);
    table->ctr.embedx_rule = table->rule;
    return good;
}

static bool read_dense(struct reader *reader, const json_t *accessor, struct table_config *table)
{
    const json_t *choice = json_object_get(accessor, "dense_sgd_param");
    int kind = DENSE_ADAM_D2SUM;
    if (!choose(reader, choice, "name", dense_rules, &kind))
        return false;
    struct dense_rule rule = dense_rule_defaults((enum dense_rule_kind)kind);
    const json_t *numbers = json_object_get(choice, kind == DENSE_SGD ? "naive" : "adam");
    rule.learning_rate = real_in(numbers, "learning_rate", rule.learning_rate);
    if (kind == DENSE_ADAM_D2SUM) {
        rule.beta1 = real_in(numbers, "mom_decay_rate", rule.beta1);
        rule.beta2 = real_in(numbers, "ada_decay_rate", rule.beta2);
        rule.epsilon = real_in(numbers, "ada_epsilon", rule.epsilon);
    } else if (kind == DENSE_MOVING_AVERAGE) {
        rule.beta1 = real_in(json_object_get(choice, "moving_average"), "momentum", rule.beta1);
    } else {
        rule.beta1 = real_in(json_object_get(choice, "summary"), "summary_decay_rate", rule.beta1);
    }
    table->kind = TABLE_DENSE;
    table->dim = size_in(accessor, "fea_dim", 0);
    table->dense_rule = rule;
    return true;
}

/* The type, the table's class and the accessor's may each tell, and must not disagree. */
static bool read_kind(struct reader *reader, const json_t *message, int *kind)
{
    const json_t *accessor = json_object_get(message, "accessor");
    bool has_type = json_object_get(message, "type") != NULL;
    int dense = has_type ? json_get_int(message, "type") : -1;
    int class_is_dense = dense;
    if (!choose(reader, message, "table_class", table_classes, &class_is_dense))
        return false;
    *kind = class_is_dense == 1 ? ACCESSOR_DENSE : CTR_CLASSIC;
    if (!choose(reader, accessor, "accessor_class", accessors, kind))
        return false;
    if ((has_type && dense != class_is_dense) ||
        (class_is_dense >= 0 && class_is_dense != (*kind == ACCESSOR_DENSE)))
        return object_to(
            reader, message, NULL,
            "this table's type, table_class and accessor_class disagree on whether it is dense");
    return true;
}

static void note_what_is_not_done(struct reader *reader, const json_t *message)
{
    const json_t *filters =
        json_object_get(json_object_get(message, "accessor"), "table_accessor_save_param");
    for (size_t i = 0; i < json_array_size(filters); i++)
        if (*json_get_text(json_array_get(filters, i), "converter") ||
            *json_get_text(json_array_get(filters, i), "deconverter"))
            notice(reader, SOURCE "'s converters and deconverters are never run");
    if (strcasecmp(json_get_text(message, "table_class"), "DownpourSparseSSDTable") == 0)
        notice(reader, SOURCE "'s SSD tables are kept wholly in memory");
}

static bool read_table(struct reader *reader, const json_t *message, struct table_config *table)
{
    const json_t *accessor = json_object_get(message, "accessor");
    size_t id = size_in(message, "table_id", 0);
    size_t shards = size_in(message, "shard_num", size_in(message, "shared_num", 0));
    int kind;
    if (id > INT_MAX || shards > INT_MAX)
        return object_to(reader, message, id > INT_MAX ? "table_id" : "shard_num",
                         "this number is too large");
    if (config_find_table(reader->config, (int)id))
        return object_to(reader, message, "table_id",
                         arena_printf(reader->arena, "there is a table %zu already", id));
    *table = (struct table_config){
        .id = (int)id,
        .seed = id,
        .paddle_shards = shards ? (int)shards : CUSTOMARY_PADDLE_SHARDS,
        .paddle_compresses = json_is_true(json_object_get(message, "compress_in_save")),
    };
    note_what_is_not_done(reader, message);
    reader->is_2018_form = json_object_get(message, "shared_num") != NULL;
    if (!read_kind(reader, message, &kind) ||
        !(kind == ACCESSOR_DENSE ? read_dense(reader, accessor, table)
                                 : read_sparse(reader, accessor, kind, table)))
        return false;
    const char *objection = table_config_problem(table);
    return !objection || object_to(reader, message, "accessor",
                                   arena_printf(reader->arena, "table %zu: %s", id, objection));
}

static bool read_tables(struct reader *reader, const json_t *root)
{
    const json_t *server =
        json_object_get(json_object_get(root, "server_param"), "downpour_server_param");
    const json_t *tables = json_object_get(server, "downpour_table_param");
    struct ps_config *config = reader->config;
    size_t count = json_array_size(tables);
    if (count == 0)
        return fail_invalid(reader->error,
                            SOURCE " describes no table; give it server_param { "
                                   "downpour_server_param { downpour_table_param { ... } } }");
    if (count > MAX_TABLES)
        return object_to(reader, json_array_get(tables, MAX_TABLES), NULL,
                         "there can be 4,096 tables at most");
    config->tables = arena_alloc(reader->arena, count, sizeof *config->tables);
    for (size_t i = 0; i < count; i++, config->table_count++)
        if (!read_table(reader, json_array_get(tables, i), &config->tables[i]))
            return false;
    if (*json_get_text(json_object_get(root, "fs_client_param"), "hadoop_bin"))
        notice(reader,
               SOURCE "'s hadoop_bin is never run, so checkpoints are in local directories only");
    return true;
}

bool fleet_desc_read(struct ps_config *config, struct arena *arena, const char *text, size_t length,
                     struct error *error)
{
    *config = (struct ps_config){0};
    json_t *root = prototext_parse(fleet_desc_schema, SOURCE, text, length, error);
    bool good = root && read_tables(&(struct reader){config, arena, error}, root);
    json_decref(root);
    return good;
}
