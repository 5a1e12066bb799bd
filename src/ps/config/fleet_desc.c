#include "ps/config/fleet_desc.h"

#include "base/json.h"
#include "ps/config/prototext.h"

#include <limits.h>
#include <strings.h>

/* The schema */

static const struct proto_field sparse_naive_schema[] = {
    {"learning_rate initial_range", PROTO_REAL},
    {"weight_bounds", PROTO_REAL, .repeated = true},
    {0},
};

static const struct proto_field sparse_adagrad_schema[] = {
    {"learning_rate initial_g2sum initial_range", PROTO_REAL},
    {"weight_bounds", PROTO_REAL, .repeated = true},
    {0},
};

static const struct proto_field sparse_adam_schema[] = {
    {"learning_rate initial_range beta1_decay_rate beta2_decay_rate ada_epsilon", PROTO_REAL},
    {"weight_bounds", PROTO_REAL, .repeated = true},
    {0},
};

static const struct proto_field rule_choice_schema[] = {
    {"name", PROTO_STRING},
    {"naive", PROTO_MESSAGE, .message = sparse_naive_schema},
    {"adagrad", PROTO_MESSAGE, .message = sparse_adagrad_schema},
    {"adam", PROTO_MESSAGE, .message = sparse_adam_schema},
    {0},
};

static const struct proto_field dense_adam_schema[] = {
    {"learning_rate avg_decay_rate ada_decay_rate ada_epsilon mom_decay_rate", PROTO_REAL},
    {0},
};
static const struct proto_field dense_naive_schema[] = {
    {"learning_rate avg_decay_rate", PROTO_REAL}, {0}};
static const struct proto_field dense_summary_schema[] = {{"summary_decay_rate", PROTO_REAL}, {0}};
static const struct proto_field dense_average_schema[] = {{"momentum", PROTO_REAL}, {0}};

static const struct proto_field dense_choice_schema[] = {
    {"name", PROTO_STRING},
    {"adam", PROTO_MESSAGE, .message = dense_adam_schema},
    {"naive", PROTO_MESSAGE, .message = dense_naive_schema},
    {"summary", PROTO_MESSAGE, .message = dense_summary_schema},
    {"moving_average", PROTO_MESSAGE, .message = dense_average_schema},
    {0},
};

static const struct proto_field ctr_schema[] = {
    {"nonclk_coeff click_coeff base_threshold delta_threshold delta_keep_days "
     "show_click_decay_rate delete_threshold delete_after_unseen_days",
     PROTO_REAL},
    {"ssd_unseenday_threshold", PROTO_INTEGER},
    {"show_scale zero_init", PROTO_BOOLEAN},
    {0},
};

static const struct proto_field save_filter_schema[] = {
    {"param", PROTO_UNSIGNED},
    {"converter deconverter", PROTO_STRING},
    {0},
};

static const struct proto_field accessor_schema[] = {
    {"accessor_class", PROTO_STRING},
    {"fea_dim embedx_dim embedx_threshold", PROTO_UNSIGNED},
    {"downpour_accessor_param ctr_accessor_param", PROTO_MESSAGE, .message = ctr_schema},
    {"sparse_sgd_param", PROTO_MESSAGE, .message = sparse_adagrad_schema},
    {"dense_sgd_param", PROTO_MESSAGE, .message = dense_choice_schema},
    {"sparse_commonsgd_param embed_sgd_param embedx_sgd_param", PROTO_MESSAGE,
     .message = rule_choice_schema},
    {"table_accessor_save_param", PROTO_MESSAGE, .repeated = true, .message = save_filter_schema},
    {0},
};

static const struct proto_field table_schema[] = {
    {"table_id shard_num shared_num sparse_table_cache_file_num", PROTO_UNSIGNED},
    {"table_class", PROTO_STRING},
    {"type", PROTO_ENUM, .values = "PS_SPARSE_TABLE PS_DENSE_TABLE"},
    {"compress_in_save enable_sparse_table_cache", PROTO_BOOLEAN},
    {"sparse_table_cache_rate", PROTO_REAL},
    {"accessor", PROTO_MESSAGE, .message = accessor_schema},
    {0},
};

static const struct proto_field service_schema[] = {
    {"server_class client_class service_class", PROTO_STRING},
    {"start_server_port server_thread_num", PROTO_UNSIGNED},
    {0},
};

static const struct proto_field downpour_server_schema[] = {
    {"downpour_table_param", PROTO_MESSAGE, .repeated = true, .message = table_schema},
    {"service_param", PROTO_MESSAGE, .message = service_schema},
    {0},
};
static const struct proto_field server_schema[] = {
    {"downpour_server_param", PROTO_MESSAGE, .message = downpour_server_schema},
    {0},
};

static const struct proto_field downpour_worker_schema[] = {
    {"downpour_table_param", PROTO_MESSAGE, .repeated = true, .message = table_schema},
    {0},
};
static const struct proto_field worker_schema[] = {
    {"downpour_worker_param", PROTO_MESSAGE, .message = downpour_worker_schema},
    {0},
};

static const struct proto_field trainers_dense_table_schema[] = {
    {"table_id fea_dim", PROTO_INTEGER},
    {"dense_variable_name dense_gradient_variable_name", PROTO_STRING, .repeated = true},
    {0},
};

static const struct proto_field trainers_sparse_table_schema[] = {
    {"table_id feature_dim fea_dim", PROTO_INTEGER},
    {"slot_key slot_value slot_gradient", PROTO_STRING, .repeated = true},
    {0},
};

static const struct proto_field program_schema[] = {
    {"program_id", PROTO_STRING},
    {"push_sparse_table_id push_dense_table_id pull_sparse_table_id pull_dense_table_id",
     PROTO_INTEGER, .repeated = true},
    {0},
};

static const struct proto_field trainer_schema[] = {
    {"dense_table", PROTO_MESSAGE, .repeated = true, .message = trainers_dense_table_schema},
    {"sparse_table", PROTO_MESSAGE, .repeated = true, .message = trainers_sparse_table_schema},
    {"push_sparse_per_batch push_dense_per_batch pull_dense_per_batch", PROTO_INTEGER},
    {"skip_op", PROTO_STRING, .repeated = true},
    {"program_config", PROTO_MESSAGE, .repeated = true, .message = program_schema},
    {0},
};

static const struct proto_field file_system_schema[] = {
    {"fs_type", PROTO_ENUM, .values = "HDFS AFS"},
    {"uri user passwd hadoop_bin afs_conf", PROTO_STRING},
    {"buffer_size", PROTO_INTEGER},
    {0},
};

/* PSParameter, with the fields of its 2018 form, of the later one, and of Paddle's open server. */
static const struct proto_field fleet_desc_schema[] = {
    {"worker_class server_class instance_class init_gflags", PROTO_STRING},
    {"server_param", PROTO_MESSAGE, .message = server_schema},
    {"worker_param", PROTO_MESSAGE, .message = worker_schema},
    {"trainer_param", PROTO_MESSAGE, .repeated = true, .message = trainer_schema},
    {"fs_client_param", PROTO_MESSAGE, .message = file_system_schema},
    {0},
};

/* From the parsed message to tables */

#define SOURCE "fleet_desc"

struct fleet_desc_choice {
    const char *name;
    int value;
};

enum {
    ACCESSOR_PLAIN = CTR_UNIT + 1,
    ACCESSOR_DENSE,
};

static const struct fleet_desc_choice accessors[] = {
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

static const struct fleet_desc_choice sparse_rules[] = {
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

static const struct fleet_desc_choice dense_rules[] = {
    {"adam", DENSE_ADAM_D2SUM},
    {"naive", DENSE_SGD},
    {"sum", DENSE_SUM},
    {"summary", DENSE_SUMMARY},
    {"summarydouble", DENSE_SUMMARY_DOUBLE},
    {"moving_average", DENSE_MOVING_AVERAGE},
    {0},
};

static const struct fleet_desc_choice table_classes[] = {
    {"DownpourSparseTable", false},
    {"DownpourSparseSSDTable", false},
    {"MemorySparseTable", false},
    {"DownpourDenseTable", true},
    {"DownpourDenseDoubleTable", true},
    {"MemoryDenseTable", true},
    {0},
};

struct fleet_desc_reader {
    struct ps_config *config;
    struct arena *arena;
    struct error *error; /* keeps the first */
};

static void fail_at(struct fleet_desc_reader *reader, const json_t *message, const char *field,
                    const char *what)
{
    if (reader->error->kind == ERROR_NONE)
        error_set(reader->error, ERROR_INVALID, SOURCE ", line %d: %s",
                  prototext_line(message, field), what);
}

static void add_notice(struct fleet_desc_reader *reader, const char *text)
{
    if (strlist_find(&reader->config->notices, text) < 0)
        strlist_add(reader->arena, &reader->config->notices, text);
}

static int get_choice(struct fleet_desc_reader *reader, const json_t *message, const char *field,
                      const struct fleet_desc_choice *choices, int fallback)
{
    const char *name = json_get_text(message, field);
    struct strlist names = {0};
    for (; *name && choices->name; choices++) {
        if (strcasecmp(name, choices->name) == 0)
            return choices->value;
        strlist_add(reader->arena, &names, choices->name);
    }
    if (*name)
        fail_at(reader, message, field,
                arena_printf(reader->arena, "%s must be one of %s", field,
                             strlist_join(reader->arena, &names, ", ")));
    return fallback;
}

static double get_real(const json_t *message, const char *field, double fallback)
{
    return prototext_real(json_object_get(message, field), fallback);
}

static struct sparse_rule read_sparse_rule(struct fleet_desc_reader *reader, const json_t *message,
                                           int kind)
{
    struct sparse_rule rule = sparse_rule_defaults((enum sparse_rule_kind)kind);
    const json_t *bounds = json_object_get(message, "weight_bounds");
    if (json_array_size(bounds) != 0 && json_array_size(bounds) != 2)
        fail_at(reader, message, "weight_bounds",
                "weight_bounds needs two values, the lowest weight and the highest");
    rule.learning_rate = (float)get_real(message, "learning_rate", rule.learning_rate);
    rule.initial_range = (float)get_real(message, "initial_range", rule.initial_range);
    rule.initial_g2sum = (float)get_real(message, "initial_g2sum", rule.initial_g2sum);
    rule.beta1 = (float)get_real(message, "beta1_decay_rate", rule.beta1);
    rule.beta2 = (float)get_real(message, "beta2_decay_rate", rule.beta2);
    rule.epsilon = (float)get_real(message, "ada_epsilon", rule.epsilon);
    rule.lowest = (float)prototext_real(json_array_get(bounds, 0), rule.lowest);
    rule.highest = (float)prototext_real(json_array_get(bounds, 1), rule.highest);
    return rule;
}

/* The accessor's `field` names a rule, and has a block of numbers for each kind. */
static struct sparse_rule read_rule_choice(struct fleet_desc_reader *reader, const json_t *accessor,
                                           const char *field, int fallback)
{
    const json_t *choice = json_object_get(accessor, field);
    int kind = get_choice(reader, choice, "name", sparse_rules, fallback);
    const char *block =
        sparse_rule_name(kind == SPARSE_STD_ADAGRAD ? SPARSE_ADAGRAD : (enum sparse_rule_kind)kind);
    return read_sparse_rule(reader, json_object_get(choice, block), kind);
}

static void read_ctr_numbers(const json_t *accessor, struct ctr_config *ctr)
{
    const json_t *numbers = json_object_get(accessor, "ctr_accessor_param");
    numbers = numbers ? numbers : json_object_get(accessor, "downpour_accessor_param");
    ctr->scales_by_show = !json_is_false(json_object_get(numbers, "show_scale"));
    ctr->starts_at_zero = !json_is_false(json_object_get(numbers, "zero_init"));
    ctr->embedx_threshold = get_real(accessor, "embedx_threshold", ctr->embedx_threshold);
    for (const struct ctr_number *number = ctr_numbers; number->name; number++)
        *ctr_number_in(ctr, number) = get_real(numbers, number->name, *ctr_number_in(ctr, number));
}

static size_t get_size(const json_t *message, const char *field, size_t fallback)
{
    const json_t *value = json_object_get(message, field);
    return value ? (size_t)json_integer_value(value) : fallback;
}

static void read_sparse(struct fleet_desc_reader *reader, const json_t *message, int kind,
                        struct table_config *table)
{
    const json_t *accessor = json_object_get(message, "accessor");
    struct ctr_config *ctr = &table->ctr;
    table->dim = get_size(accessor, "embedx_dim", 8);
    table->kind = kind == ACCESSOR_PLAIN ? TABLE_SPARSE : TABLE_CTR;
    if (kind == ACCESSOR_PLAIN) {
        table->rule = read_rule_choice(reader, accessor, "sparse_commonsgd_param", SPARSE_ADAM);
        return;
    }
    *ctr = ctr_config_defaults((enum ctr_layout)kind, table->rule);
    if (json_object_get(message, "shared_num")) /* the 2018 form, which has no other defaults */
        *ctr = (struct ctr_config){.layout = ctr->layout,
                                   .delete_after_unseen_days = ctr->delete_after_unseen_days};
    read_ctr_numbers(accessor, ctr);
    if (get_size(accessor, "fea_dim", table->dim + 3) != table->dim + 3)
        add_notice(reader, arena_printf(reader->arena,
                                        SOURCE "'s table %d has a fea_dim other than "
                                               "embedx_dim + 3, and embedx_dim counts",
                                        table->id));
    if (kind == CTR_UNIT) {
        table->rule = read_rule_choice(reader, accessor, "embed_sgd_param", SPARSE_ADAGRAD);
        ctr->embedx_rule = read_rule_choice(reader, accessor, "embedx_sgd_param", SPARSE_ADAGRAD);
    } else {
        table->rule = ctr->embedx_rule =
            read_sparse_rule(reader, json_object_get(accessor, "sparse_sgd_param"), SPARSE_ADAGRAD);
    }
}

static void read_dense(struct fleet_desc_reader *reader, const json_t *accessor,
                       struct table_config *table)
{
    const json_t *choice = json_object_get(accessor, "dense_sgd_param");
    int kind = get_choice(reader, choice, "name", dense_rules, DENSE_ADAM_D2SUM);
    struct dense_rule rule = dense_rule_defaults((enum dense_rule_kind)kind);
    const json_t *numbers = json_object_get(choice, kind == DENSE_SGD ? "naive" : "adam");
    rule.learning_rate = get_real(numbers, "learning_rate", rule.learning_rate);
    if (kind == DENSE_ADAM_D2SUM) {
        rule.beta1 = get_real(numbers, "mom_decay_rate", rule.beta1);
        rule.beta2 = get_real(numbers, "ada_decay_rate", rule.beta2);
        rule.epsilon = get_real(numbers, "ada_epsilon", rule.epsilon);
    } else if (kind == DENSE_MOVING_AVERAGE) {
        rule.beta1 = get_real(json_object_get(choice, "moving_average"), "momentum", rule.beta1);
    } else {
        rule.beta1 = get_real(json_object_get(choice, "summary"), "summary_decay_rate", rule.beta1);
    }
    table->kind = TABLE_DENSE;
    table->dim = get_size(accessor, "fea_dim", 0);
    table->dense_rule = rule;
}

/* The type, the table's class and the accessor's can each give the kind, and must agree. */
static int read_kind(struct fleet_desc_reader *reader, const json_t *message)
{
    /* Each is 1 for dense, 0 for sparse, or -1 if it is not given. */
    int by_type = json_object_get(message, "type") ? json_get_int(message, "type") : -1;
    int by_class = get_choice(reader, message, "table_class", table_classes, by_type);
    int kind = get_choice(reader, json_object_get(message, "accessor"), "accessor_class", accessors,
                          by_class == 1 ? ACCESSOR_DENSE : CTR_CLASSIC);
    if ((by_type >= 0 && by_type != by_class) ||
        (by_class >= 0 && by_class != (kind == ACCESSOR_DENSE)))
        fail_at(
            reader, message, NULL,
            "this table's type, table_class and accessor_class disagree on whether it is dense");
    return kind;
}

static void note_unsupported(struct fleet_desc_reader *reader, const json_t *message)
{
    const json_t *filters =
        json_object_get(json_object_get(message, "accessor"), "table_accessor_save_param");
    for (size_t i = 0; i < json_array_size(filters); i++)
        if (*json_get_text(json_array_get(filters, i), "converter") ||
            *json_get_text(json_array_get(filters, i), "deconverter"))
            add_notice(reader, SOURCE "'s converters and deconverters are never run");
    if (strcasecmp(json_get_text(message, "table_class"), "DownpourSparseSSDTable") == 0)
        add_notice(reader, SOURCE "'s SSD tables are kept wholly in memory");
}

static void read_table(struct fleet_desc_reader *reader, const json_t *message,
                       struct table_config *table)
{
    size_t id = get_size(message, "table_id", 0);
    size_t shards = get_size(message, "shard_num", get_size(message, "shared_num", 0));
    if (id > INT_MAX || shards > INT_MAX)
        fail_at(reader, message, id > INT_MAX ? "table_id" : "shard_num",
                "this number is too large");
    if (config_find_table(reader->config, (int)id))
        fail_at(reader, message, "table_id",
                arena_printf(reader->arena, "there is a table %zu already", id));
    *table = (struct table_config){
        .id = (int)id,
        .seed = id,
        .paddle_shards = shards ? (int)shards : DEFAULT_PADDLE_SHARDS,
        .paddle_compresses = json_is_true(json_object_get(message, "compress_in_save")),
    };
    note_unsupported(reader, message);
    int kind = read_kind(reader, message);
    if (kind == ACCESSOR_DENSE)
        read_dense(reader, json_object_get(message, "accessor"), table);
    else
        read_sparse(reader, message, kind, table);
    const char *problem = table_config_problem(table);
    if (problem)
        fail_at(reader, message, "accessor",
                arena_printf(reader->arena, "table %zu: %s", id, problem));
}

static bool read_tables(struct fleet_desc_reader *reader, const json_t *root)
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
        fail_at(reader, json_array_get(tables, MAX_TABLES), NULL,
                "there can be 4,096 tables at most");
    config->tables =
        arena_alloc(reader->arena, count > MAX_TABLES ? 0 : count, sizeof *config->tables);
    for (size_t i = 0; i < count && reader->error->kind == ERROR_NONE; i++, config->table_count++)
        read_table(reader, json_array_get(tables, i), &config->tables[i]);
    if (*json_get_text(json_object_get(root, "fs_client_param"), "hadoop_bin"))
        add_notice(reader, SOURCE
                   "'s hadoop_bin is never run, so checkpoints are in local directories only");
    return reader->error->kind == ERROR_NONE;
}

bool fleet_desc_read(struct ps_config *config, struct arena *arena, const char *text, size_t length,
                     struct error *error)
{
    *config = (struct ps_config){0};
    error->kind = ERROR_NONE;
    json_t *root = prototext_parse(fleet_desc_schema, SOURCE, text, length, error);
    if (!root)
        return false;
    struct fleet_desc_reader reader = {.config = config, .arena = arena, .error = error};
    bool ok = read_tables(&reader, root);
    json_decref(root);
    return ok;
}
